"""A backward sweep that carries an estimate of its own error.

Appendix C bounds the error of a layer by the discounted error of the one before, plus the layer's
own defect. The same recursion runs here at each node instead of in the sup norm: errors pass
through the very stages that the values do, so a defect counts only where the process can meet it.
Each source of error has a channel of its own, which tells the planner what to refine.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._bellman.plan import Plan
from .._bellman.stage import FULL_TRAVEL, Held, Stage
from .._bellman.sweep import backwards, crop
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._representations.axis import Axis
from .._representations.grid import along, encode
from . import defects

# The channels after those of the state axes.
SOURCES = ("actions", "substeps", "quadrature", "rounding", "padding")
ACTIONS, SUBSTEPS, QUADRATURE, ROUNDING, PADDING = range(-len(SOURCES), 0)

# An error is twice its change under doubling at order 1, and less at any higher order.
_RICHARDSON = 2

Errors = Float[Array, "#actions *grid channels"]


class Marks(NamedTuple):
    """What one step shows. A profile is a pair: the defect at each node, and its smooth part."""

    error: Array
    node: Array  # The flat index of the (action, state) with that error.
    terms: Array  # The largest error in each channel.
    extremes: Array
    slopes: Array
    value_profiles: list[Array]
    q_profiles: list[Array]
    action_profiles: list[Array]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host. Its lists run forward in time."""

    plan: Plan
    table: Float[np.ndarray, "times *box actions"]
    values: list[Float[np.ndarray, "*grid"]]  # Ends with the terminal reward.
    policies: list[Float[np.ndarray, "m *grid"]]
    marks: Marks  # With time as the first axis.

    @property
    def error(self) -> float:
        return float(self.marks.error.max())


def estimate(
    model: Model,
    plan: Plan,
    schedule: Schedule,
    importance: Sequence[np.ndarray],
    tick: Callable[[], None],
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box."""
    more_steps = dataclasses.replace(plan, substeps=2 * plan.substeps)
    more_nodes = dataclasses.replace(plan, quadrature=2 * plan.quadrature - 1)
    operators = [backwards(model, p, schedule) for p in (plan, more_steps, more_nodes)]

    def apply(stage: Stage, carry: tuple[Held, Errors]) -> tuple[Held, Errors]:
        return _pass_back(stage, plan._axes, carry[0], _charge(stage, plan._axes, *carry))

    weights = jax.device_put(list(importance))
    v = encode(model.terminal, plan._axes)
    channels = len(plan.shape) + len(SOURCES)
    carry = jax.device_put((np.asarray(v)[None], np.zeros((1, *plan.shape, channels))))
    results = []
    for (t, backup), (_, finer), (_, fuller) in zip(*operators, strict=True):
        q, errors = backup.pull_back(apply, carry, t)
        rivals = finer.held(carry[0], t), fuller.held(carry[0], t) if model.noise_parts else q
        carry, result = _decide(
            _bare(plan), carry[0], q, errors, rivals, backup.stage_count, weights
        )
        results.append(jax.device_get(result))
        tick()
    tables, values, policies, marks = zip(*reversed(results), strict=True)
    stacked = jax.tree.map(lambda *steps: np.stack(steps), *marks)
    return Estimate(plan, np.stack(tables), [*values, np.asarray(v)], list(policies), stacked)


def _bare(plan: Plan) -> Plan:
    """The plan's nodes alone, so that a change in the rest compiles nothing."""
    return dataclasses.replace(plan, substeps=0, quadrature=0, max_memory=0)


@jax.jit
def _charge(stage: Stage, axes: tuple[Axis, ...], u: Held, errors: Errors) -> Errors:
    """Add what the stage loses by decoding `u`. A flow that stays near its node loses less."""
    defect = defects.average if stage.reward is None else defects.largest
    for i, travel in stage.travel.items():
        errors = _add(errors, i, travel / FULL_TRAVEL * defects.on_axis(defect, axes[i], u, 1 + i))
    return errors


@jax.jit
def _pass_back(
    stage: Stage, axes: tuple[Axis, ...], u: Held, errors: Errors
) -> tuple[Held, Errors]:
    errors = jnp.maximum(stage.expect(errors), 0)
    for i, overshoots in stage.overshoot.items():
        for (outer, inner), overshoot in zip(((0, 1), (-1, -2)), overshoots, strict=True):
            rise = jax.lax.index_in_dim(u, outer, 1 + i) - jax.lax.index_in_dim(u, inner, 1 + i)
            slope = jnp.abs(rise / (axes[i].nodes[outer] - axes[i].nodes[inner]))
            # The function may steepen past the end of the grid, where the decoder is flat.
            errors = _add(errors, PADDING, 2 * slope * overshoot)
    return stage(u), errors if stage.discount is None else stage.discount * errors


@jax.jit
def _decide(
    plan: Plan,
    previous: Held,
    q: Held,
    errors: Errors,
    rivals: tuple[Held, Held],
    stages: int,
    importance: list[Array],
) -> tuple[tuple[Held, Errors], tuple[Array, Array, Array, Marks]]:
    """End a step: add its remaining defects, take the sup, and mark what a query would miss."""
    axes, actions = plan._axes, plan._actions
    v, policy = actions.sup(q)
    slopes = [_slope(axis, previous, 1 + i) for i, axis in enumerate(axes)]
    # Positions are rounded as well as values.
    places = [along(jnp.abs(axis.nodes), 1 + i, q.ndim) for i, axis in enumerate(axes)]
    ulp = jnp.finfo(q.dtype).eps * (jnp.abs(q) + sum(map(jnp.multiply, places, slopes)))
    rounding = (stages + 2) / 4 * ulp
    errors = _add(errors, ROUNDING, rounding)
    for channel, rival in zip((SUBSTEPS, QUADRATURE), rivals, strict=True):
        errors = _add(errors, channel, _RICHARDSON * jnp.maximum(jnp.abs(rival - q) - rounding, 0))

    by_action = q.reshape(*actions.shape, *plan.shape)
    action_misses = [_misses(axis, by_action, j) for j, axis in enumerate(actions.axes)]
    for miss, _ in action_misses:
        errors = _add(errors, ACTIONS, miss.reshape(q.shape))
    carry = v[None], _error_of_value(plan, q, errors, v, policy)[None]

    box = (..., *(slice(first, last + 1) for first, last in plan._box))
    q_misses = [_misses(axis, q, 1 + i) for i, axis in enumerate(axes)]
    for i, (miss, _) in enumerate(q_misses):
        errors = _add(errors, i, miss)
    errors = _add(errors, ROUNDING, 2 * ulp)[*box, :]
    total = errors.sum(axis=-1)

    weights = [along(weight, 1 + i, q.ndim) for i, weight in enumerate(importance)]

    def weigh(x: Array, leave: int = -1) -> Array:
        return functools.reduce(jnp.multiply, [w for i, w in enumerate(weights) if i != leave], x)

    marks = Marks(
        error=total.max(),
        node=total.argmax(),
        terms=errors.reshape(-1, errors.shape[-1]).max(axis=0),
        extremes=jnp.stack([v.min(), v.max()]),
        slopes=jnp.stack([weigh(slope).max() for slope in slopes]),
        value_profiles=[
            _profile([weigh(miss, i) for miss in _misses(axis, previous, 1 + i)], 1 + i)
            for i, axis in enumerate(axes)
        ],
        q_profiles=[_profile([x[box] for x in pair], 1 + i) for i, pair in enumerate(q_misses)],
        action_profiles=[
            _profile([x[box] for x in pair], j) for j, pair in enumerate(action_misses)
        ],
    )
    return carry, (crop(plan, q), v, policy, marks)


def _error_of_value(plan: Plan, q: Held, errors: Errors, v: Array, policy: Array) -> Array:
    """The error at the chosen action, or more if another action might truly be better."""
    chosen = jnp.maximum(plan._actions.decode(errors, policy), 0)
    # Padding is left out: every action that runs off the grid would seem worth a try.
    errors = errors.at[..., PADDING].set(0)
    doubt = errors.sum(axis=-1)
    hope = q + doubt
    excess = jnp.maximum(hope.max(axis=0) - v - chosen[..., :PADDING].sum(axis=-1), 0)
    rival = jnp.take_along_axis(errors, hope.argmax(axis=0)[None, ..., None], axis=0)[0]
    shares = rival / jnp.maximum(rival.sum(axis=-1, keepdims=True), jnp.finfo(q.dtype).tiny)
    return chosen + excess[..., None] * shares


def _add(errors: Errors, channel: int, amount: Held) -> Errors:
    count = errors.shape[-1]
    return errors + jnp.where(jnp.arange(count) == channel % count, amount[..., None], 0)


def _misses(axis: Axis, u: Array, position: int) -> list[Array]:
    return [defects.on_axis(kind, axis, u, position) for kind in (defects.largest, defects.smooth)]


def _profile(fields: list[Array], position: int) -> Array:
    others = tuple(i for i in range(fields[0].ndim) if i != position)
    return jnp.stack([field.max(axis=others) for field in fields])


def _slope(axis: Axis, u: Array, position: int) -> Array:
    slope = jnp.abs(jnp.diff(u, axis=position)) / along(jnp.diff(axis.nodes), position, u.ndim)
    return jnp.concatenate([slope, jax.lax.index_in_dim(slope, -1, position)], axis=position)

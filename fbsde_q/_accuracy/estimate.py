"""A backward sweep that carries an estimate of its own error.

Appendix C bounds the error of a layer by the discounted error of the one before, plus the layer's
own defect. The same recursion runs here at each node instead of in the sup norm: errors pass
through the very stages that the values do, so a defect counts only where the process can meet it.
Each source of error has a channel of its own, which tells the planner what to refine.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from .._arrays import Array, along, floats, kernel, namespace
from .._bellman.cost import Cost, rounds
from .._bellman.plan import Plan
from .._bellman.stage import Held
from .._bellman.sweep import backwards, crop
from .._dynamics.flows import Flows
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._representations.grid import encode
from .defects import Gauge, Miss
from .transport import ACTIONS, PADDING, QUADRATURE, ROUNDING, SOURCES, SUBSTEPS
from .transport import Errors, Tracked, TrackedStage, add

# An error is twice its change under doubling at order 1, and less at any higher order.
_RICHARDSON = 2


class Marks(NamedTuple):
    """What one step shows. A profile is a `Miss` along one axis, at its worst over the others."""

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
    cost = Cost.of(model, plan, schedule.steps)
    judge = cost.placed(_Judge.of(plan, importance))
    placed, flows = cost.placed(plan), Flows(model, plan._region)
    track = functools.partial(TrackedStage.of, judge.gauges, rounds(model, plan.substeps))
    steps = zip(
        backwards(flows, placed, schedule, track),
        backwards(flows, dataclasses.replace(placed, substeps=2 * plan.substeps), schedule),
        backwards(flows, dataclasses.replace(placed, quadrature=2 * plan.quadrature - 1), schedule),
        strict=True,
    )
    values = [np.asarray(encode(model.terminal, plan._axes))]
    no_errors = floats(np.zeros((len(plan.shape) + len(SOURCES), 1, *plan.shape)))
    v, errors, zero = cost.placed((values[0][None], no_errors, no_errors[0]))
    table, policies, marks = None, [], []
    for k, ((t, backup), (_, finer), (_, fuller)) in enumerate(steps):
        q, errors, fresh = backup(Tracked(v, errors, zero), t)
        rivals = finer(v, t), fuller(v, t) if model.noise_parts else q
        value, policy = judge.plan._actions.sup(q)
        errors, slopes, action_misses = judge.close(v, q, errors, fresh, rivals, backup.stage_count)
        kept, step_marks = judge.mark(v, q, errors, value, slopes, action_misses)
        v, errors = judge.decide(q, errors, value, policy)
        if table is None:
            table = np.empty((schedule.steps, *kept.shape), kept.dtype)
        table[-1 - k] = kept
        values.append(np.asarray(value))
        policies.append(np.asarray(policy))
        marks.append(jax.device_get(step_marks))
        tick()
    stacked = jax.tree.map(lambda *steps: np.stack(steps), *marks[::-1])
    return Estimate(plan, table, values[::-1], policies[::-1], stacked)


class _Judge(eqx.Module):
    """What the estimate does at the end of each step."""

    plan: Plan
    gauges: tuple[Gauge, ...]
    action_gauges: tuple[Gauge, ...]
    importance: list[Array]

    @staticmethod
    def of(plan: Plan, importance: Sequence[np.ndarray]) -> "_Judge":
        gauges = (tuple(map(Gauge.of, axes)) for axes in (plan._axes, plan._actions.axes))
        weights = [along(floats(x), i, len(importance)) for i, x in enumerate(importance)]
        # Only the nodes are kept, so that a change in the rest compiles nothing.
        bare = dataclasses.replace(plan, substeps=0, quadrature=0, max_memory=0)
        return _Judge(bare, *gauges, weights)

    @kernel
    def close(
        self, v: Held, q: Held, errors: Errors, fresh: Held, rivals: tuple[Held, Held], stages: int
    ) -> tuple[Errors, list[Held], list[Array]]:
        """Add the defects that belong to a whole step."""
        xp, axes = namespace(q), self.plan._axes
        slopes = [_slope(axis.nodes, v, 1 + i) for i, axis in enumerate(axes)]
        # Positions are rounded as well as values.
        places = [along(abs(axis.nodes), i, len(axes)) for i, axis in enumerate(axes)]
        ulp = xp.finfo(q.dtype).eps * (abs(q) + sum(map(xp.multiply, places, slopes)))
        defects = {ROUNDING: (stages + 2) / 4 * ulp}
        finer, fuller = (xp.maximum(abs(rival - q) - defects[ROUNDING], 0) for rival in rivals)
        # Both rivals also decode at other points, and more sub-steps change the quadrature too.
        # The part of a change that this explains is charged to its cause.
        explained = xp.minimum(finer, fresh), xp.minimum(fuller, fresh / 2)
        finer, fuller = finer - explained[0], fuller - explained[1]
        defects[SUBSTEPS] = _RICHARDSON * xp.maximum(finer - 2 * fuller, 0)
        defects[QUADRATURE] = _RICHARDSON * fuller + xp.minimum(finer, 2 * fuller)
        share = sum(explained) / errors[: len(axes)].sum(axis=0)
        defects |= {i: share * errors[i] for i in range(len(axes))}
        by_action = q.reshape(*self.plan._actions.shape, *self.plan.shape)
        misses = [gauge.miss(by_action, j) for j, gauge in enumerate(self.action_gauges)]
        defects[ACTIONS] = sum(miss.largest.reshape(q.shape) for miss in misses)
        profiles = [_profile([self._in_box(x) for x in miss], j) for j, miss in enumerate(misses)]
        return add(errors, defects), slopes, profiles

    @kernel
    def mark(
        self,
        v: Held,
        q: Held,
        errors: Errors,
        value: Array,
        slopes: list[Held],
        actions: list[Array],
    ) -> tuple[Array, Marks]:
        """Q on the box, and what a query there would miss."""
        xp, n = namespace(q), len(self.gauges)
        misses = [Miss(*map(self._in_box, g.miss(q, 1 + i))) for i, g in enumerate(self.gauges)]
        decoding = {i: miss.largest for i, miss in enumerate(misses)}
        decoding[ROUNDING] = 2 * xp.finfo(q.dtype).eps * abs(self._in_box(q))
        errors = add(self._in_box(errors), decoding).reshape(n + len(SOURCES), -1)
        total = errors.sum(axis=0)

        def weigh(x: Array, leave: int | None = None) -> Array:
            return x * math.prod(w for i, w in enumerate(self.importance) if i != leave)

        marks = Marks(
            error=total.max(),
            node=total.argmax(),
            terms=errors.max(axis=1),
            extremes=xp.stack([value.min(), value.max()]),
            slopes=xp.stack([weigh(slope).max() for slope in slopes]),
            value_profiles=[
                _profile([weigh(x, i) for x in gauge.miss(v, 1 + i)], 1 + i)
                for i, gauge in enumerate(self.gauges)
            ],
            q_profiles=[_profile(miss, 1 + i) for i, miss in enumerate(misses)],
            action_profiles=actions,
        )
        return crop(self.plan, q), marks

    @kernel
    def decide(self, q: Held, errors: Errors, value: Array, policy: Array) -> tuple[Held, Errors]:
        """V and its error: that at the chosen action, or more if another might truly be better."""
        xp = namespace(q)
        chosen = xp.maximum(self.plan._actions.decode(xp.moveaxis(errors, 1, 0), policy), 0)
        # Padding is left out: every action that runs off the grid would seem worth a try.
        hope = q + errors[:PADDING].sum(axis=0)
        excess = xp.maximum(hope.max(axis=0) - value - chosen[:PADDING].sum(axis=0), 0)
        rival = xp.take_along_axis(errors[:PADDING], hope.argmax(axis=0)[None, None], axis=1)[:, 0]
        doubts = excess * (rival / rival.sum(axis=0))
        return value[None], xp.concatenate([chosen[:PADDING] + doubts, chosen[PADDING:]])[:, None]

    def _in_box(self, x: Array) -> Array:
        return x[..., *(slice(first, last + 1) for first, last in self.plan._box)]


def _profile(fields: Sequence[Array], position: int) -> Array:
    others = tuple(i for i in range(fields[0].ndim) if i != position)
    return namespace(fields).stack([field.max(axis=others) for field in fields])


def _slope(nodes: Array, u: Array, position: int) -> Array:
    xp = namespace(u)
    lines = xp.moveaxis(u, position, -1)
    slope = abs(xp.diff(lines)) / xp.diff(nodes)
    return xp.moveaxis(xp.concatenate([slope, slope[..., -1:]], axis=-1), -1, position)

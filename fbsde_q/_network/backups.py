"""Sample the Bellman targets on which `KernelBlock` ends its training.

A sample holds an action for one decision, with one draw of the quadrature for each stage of noise.
Its target is y = r + gamma V(s'), as in a DQN, for the reward r, the discount factor gamma, the end
s' and a value iterate V. The block computes the same sum from its own moves, and the residual is
the difference, to first order in the error of each stage's move:

    sum over the stages of  dy/d(move) . (the block's move - diffrax's move).

The block ends so near diffrax that the first order is enough. The loss then depends neither on the
grid nor on the number of stages, so it compiles once.

Training is by teacher forcing: each stage is shown the state that diffrax reached, so the user's
functions are never differentiated. Jumps and exits are not learned, and the samples leave them out.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._bellman.cost import passes
from .._bellman.splitting import stage_length, strang_order
from .._problem.model import Sparsity
from .._sde.flows import Diffrax, Field, Flows, Move, Start
from .._sde.quadrature import normal_rule
from .._spaces.perceptron import Perceptron
from .kernel import Frame, Inputs
from .targets import Targets

_ITERATES = 8
_STAGES = 2**13  # In all the samples together, which sets the cost of a step of training.
_FEWEST, _BATCH = 2**8, 2**11


class Shares(NamedTuple):
    """The weighted share of each stage in its sample's residual, for one part of the SDE.

    A share is affine in the two outputs of the perceptron: offset + gains . (gate, shift).
    """

    inputs: Float[AnyArray, "stages inputs"]
    offset: Float[AnyArray, "stages n+integrals"]
    gains: Float[AnyArray, "2 stages n+integrals"]
    sample: Int[AnyArray, " stages"]


def bellman_residuals(
    mlps: tuple[Perceptron, ...], data: tuple[Shares, ...]
) -> Float[Array, " residuals"]:
    """Return the residual of each sample, and then each stage's share in it.

    Without the shares, errors could grow that cancel under teacher forcing, but not in the block.
    """
    whole, shares = jnp.zeros(len(data[0].sample)), []
    for mlp, part in zip(mlps, data, strict=True):
        gate, shift = jnp.split(mlp(part.inputs), 2, axis=1)
        shares.append(part.offset + part.gains[0] * gate + part.gains[1] * shift)
        whole = whole.at[part.sample].add(shares[-1].sum(axis=1), mode="promise_in_bounds")
    return jnp.concatenate([whole, *(x.ravel() for x in shares)])


def sampled_shares(
    targets: Targets, frames: Mapping[Sparsity, Frame], reads: int, rng: np.random.Generator
) -> tuple[Shares, ...]:
    """Sample Bellman targets, and return the shares of the parts that have one of the `frames`."""
    order = _order(targets)
    size = max(_STAGES // max(len(targets.model.parts), 2), _FEWEST)
    count = max(size // max(map(order.count, frames)), _FEWEST)
    paths = _simulated(targets, order, count, reads, rng)
    v, gradient = _later(targets, paths.ends, rng)
    weight = paths.weight / ((paths.rewards + paths.discount * v).std() or 1)

    def shares(part: Sparsity, frame: Frame) -> Shares:
        # If there are too many stages, some are left out. If too few, copies of no weight fill up.
        stages = paths.stages[part]
        chosen = np.sort(rng.permutation(len(stages.moves))[:size])
        is_real, chosen = np.arange(size) < len(chosen), np.resize(chosen, size)
        inputs, moves, discount = jax.tree.map(lambda x: x[chosen], stages)
        k = chosen % count
        at_end = paths.discount[k, None]
        slopes = np.column_stack([at_end * gradient[k], discount, -at_end * v[k, None]])
        slopes = (is_real * weight[k])[:, None] * slopes[:, : moves.shape[1]]
        # In float64, as the skip connection and the move agree in most of their digits.
        fields = inputs.fields.astype(float)
        offset = slopes * (frame.skip @ fields - moves)
        gains = frame.scales[:, None] * np.stack([fields[:, -1:].sum(axis=1) * slopes, slopes])
        x = frame.standardised(inputs.coordinates)
        x, offset, gains = (np.nan_to_num(floats(y)) for y in (x, offset, gains))
        return Shares(x, offset, gains, k.astype(np.int32))

    with np.errstate(all="ignore"):
        return tuple(shares(*pair) for pair in frames.items())


def _later(targets: Targets, s: np.ndarray, rng: np.random.Generator) -> tuple[AnyArray, AnyArray]:
    """Return V and its gradient at each state, where V is one of a few iterates."""
    space, iterates = targets.inputs(rng.choice(targets.rows, _ITERATES), rng)
    iterate = rng.integers(_ITERATES, size=(len(s), 1))
    axes = None, *range(s.shape[1])
    v, *gradient = (space.decode(iterates, iterate, s, axis)[:, 0, 0] for axis in axes)
    return v, np.column_stack(gradient)


def stage(
    flows: Flows, part: Sparsity, reads: int, start: Start, duration: AnyArray
) -> tuple[Inputs, Move, AnyArray]:
    """Run a stage from each start. Return the network's inputs, diffrax's move, and the end."""
    run = Partial(_Stage(part, reads), flows)
    return map_rows(run, start.t, start.s, start.a, start.length, duration, batch=_BATCH)


@dataclasses.dataclass(frozen=True)
class _Stage:
    part: Sparsity
    reads: int

    def __call__(self, flows: Flows, *point: Array) -> tuple[Inputs, Move, Array]:
        start, seen = Start(*point[:-1]), []

        def integrator(field: Field, part: Sparsity, start: Start) -> Move:
            seen.extend([Inputs.at(field, part, start, self.reads), Diffrax()(field, part, start)])
            return seen[-1]  # type: ignore[return-value]

        if self.part.column is None:
            moved = integrator(flows.field(self.part), self.part, start)
            return *seen, flows.region.clip(start.s + moved[: start.s.size])  # type: ignore[return-value]
        moved = Flows(flows.model, flows.region, integrator).noise(self.part, start, point[-1])
        return *seen, flows.region.fold(start.s + moved)  # type: ignore[return-value]


class _Stages(NamedTuple):
    """The stages of one part of the SDE: the first of every sample, then the second, and so on."""

    inputs: Inputs
    moves: Float[AnyArray, "stages n+integrals"]
    discount: Float[AnyArray, " stages"]  # The factor at the start of the stage.


class _Paths(NamedTuple):
    """Sample paths over one decision."""

    stages: dict[Sparsity, _Stages]
    ends: Float[np.ndarray, "count n"]
    rewards: Float[np.ndarray, " count"]
    discount: Float[np.ndarray, " count"]
    weight: Float[np.ndarray, " count"]


def _order(targets: Targets) -> list[Sparsity]:
    """List the stages of the splitting over one decision."""
    model, steps = targets.model, targets.scheme.steps
    drift, *noise = model.parts
    pieces = stage_length(model, steps, drift, 1.0)[1]
    return strang_order(noise, [drift] * pieces) * passes(model, steps.substeps)


def _simulated(
    targets: Targets, order: list[Sparsity], count: int, reads: int, rng: np.random.Generator
) -> _Paths:
    model, scheme, n = targets.model, targets.scheme, targets.scheme.mesh.states.dim
    drift, row = model.drift_part, rng.choice(targets.rows, count)
    s, a, weight = targets.points(row, rng)
    t, duration = (floats(x[row]) for x in scheme.mesh.time_grid.rows[1:3])
    flows, (nodes, odds) = Flows(model, scheme.mesh.region), normal_rule(scheme.steps.quadrature)
    rewards, discount, by_part = 0 * t, 1 + 0 * t, {part: list[_Stages]() for part in model.parts}
    for part in order:
        span = duration / order.count(part)
        length = (
            span if part is drift else rng.choice(nodes, len(t), p=odds / odds.sum()) * span**0.5
        )
        inputs, moves, s = stage(flows, part, reads, Start(*map(floats, (t, s, a, length))), span)
        by_part[part].append(_Stages(inputs, moves, discount))
        if part is drift:
            t, rewards = t + span, rewards + discount * moves[:, n]
            discount = discount * np.exp(-model.discount * span - moves[:, n + 1 :].sum(axis=1))
    stages = {part: jax.tree.map(_joined, *each) for part, each in by_part.items()}
    # A sample that overflows, far outside the box, counts for nothing.
    is_finite = np.isfinite(s).all(axis=1) & np.isfinite(rewards + discount)
    return _Paths(stages, *map(np.nan_to_num, (s, rewards, discount, weight * is_finite)))


def _joined(*arrays: AnyArray) -> np.ndarray:
    return np.nan_to_num(np.concatenate(arrays))

"""Sampled Bellman targets, on which `KernelBlock` ends its training.

A sample holds an action for one decision, with one draw of the quadrature for each stage of noise.
Its target is the reward plus the discounted value iterate where it ends, as in a DQN. The block is
asked for the same sum, from its own offsets and rewards. Training is by teacher forcing: each stage
is shown the state that diffrax reached, so the user's functions are never differentiated. Jumps and
exits are not learned, and the samples leave them out.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._bellman.cost import passes
from .._bellman.splitting import stage_length
from .._problem.model import Sparsity
from .._sde.flows import Diffrax, Field, Flows, Move, Start
from .._sde.quadrature import normal_rule
from .._spaces.grid import Tensor
from .._spaces.space import Space
from .kernel import Frame, Inputs, move
from .perceptron import Perceptron
from .targets import Targets

_ITERATES = 8
_STAGES = 2**13  # In all the samples together, which sets the cost of a step of training.
_FEWEST, _BATCH = 2**8, 2**11


class Stages(NamedTuple):
    """Those of one part, along each sample."""

    inputs: Inputs
    moves: Float[AnyArray, "stages count n+integrals"]
    discount: Float[AnyArray, "stages count"]  # At the start of each.


class Backups(NamedTuple):
    stages: tuple[Stages, ...]
    ends: Float[AnyArray, "count n"]
    rewards: Float[AnyArray, " count"]
    discount: Float[AnyArray, " count"]
    weight: Float[AnyArray, " count"]
    later: Partial  # The V of each sample, which is one of a few iterates, at some end.
    targets: Float[AnyArray, " count"]
    slopes: Float[AnyArray, "count n+2"]  # Of the target, in each entry of a move.

    @staticmethod
    def of(targets: Targets, reads: int, rng: np.random.Generator) -> "Backups":
        stages, ends, rewards, discount, weight = _sampled(targets, reads, rng)
        space, iterates = targets.inputs(rng.choice(targets.rows, _ITERATES), rng)
        iterate = rng.integers(_ITERATES, size=(len(ends), 1))
        v, *gradient = (
            _decoded(space, iterates, iterate, ends, axis) for axis in (None, *range(ends.shape[1]))
        )
        later = Partial(_decoded, space, iterates, iterate)
        if not isinstance(space, Tensor):
            later = Partial(_tangent, ends, v, np.column_stack(gradient))
        wanted = rewards + discount * v
        sample = stages, ends, rewards, discount, floats(weight / (wanted.std() or 1))
        slopes = [*(discount * x for x in gradient), np.ones_like(v), -discount * v]
        return Backups(*sample, later, wanted, np.column_stack(slopes))


def _decoded(
    space: Space, iterates: AnyArray, iterate: AnyArray, s: AnyArray, slope: int | None = None
) -> AnyArray:
    return space.decode(iterates, iterate, s, slope)[:, 0, 0]


def _tangent(ends: AnyArray, v: AnyArray, gradient: AnyArray, s: AnyArray) -> AnyArray:
    """For a space that is dear to decode. The block ends so near diffrax that this is enough."""
    return v + (gradient * (s - ends)).sum(axis=1)


def bellman_residuals(
    mlps: tuple[Perceptron, ...], data: tuple[Backups, tuple[Frame, ...]]
) -> Float[Array, " residuals"]:
    """That of each sample, and then each stage's share in it.

    Without those, errors could grow that cancel under teacher forcing, but not in the block.
    """
    found, frames = data
    (ends, rewards, discount), n, shares = found[1:4], found.ends.shape[1], []
    for mlp, frame, stages in zip(mlps, frames, found.stages, strict=True):
        change = jax.vmap(jax.vmap(Partial(move, mlp, frame)))(stages.inputs) - stages.moves
        ends += change[..., :n].sum(axis=0)
        rewards += (stages.discount * change[..., n]).sum(axis=0)
        discount *= jnp.exp(-change[..., n + 1 :].sum(axis=(0, 2)))
        shares.append(found.weight[:, None] * found.slopes[:, : change.shape[-1]] * change)
    whole = found.weight * (rewards + discount * found.later(ends) - found.targets)
    return jnp.concatenate([whole, *(x.ravel() for x in shares)])


def stage(
    flows: Flows, part: Sparsity, reads: int, start: Start, duration: AnyArray
) -> tuple[Inputs, Move, AnyArray]:
    """From each start: the inputs of the network, diffrax's move, and the state after the stage."""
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
            moved = integrator(flows.field(self.part, start), self.part, start)
            return *seen, flows.region.clip(start.s + moved[: start.s.size])  # type: ignore[return-value]
        moved = Flows(flows.model, flows.region, integrator).noise(self.part, start, point[-1])
        return *seen, flows.region.fold(start.s + moved)  # type: ignore[return-value]


def _sampled(targets: Targets, reads: int, rng: np.random.Generator) -> tuple[Any, ...]:
    """The first five fields of `Backups`."""
    model, scheme, n = targets.model, targets.scheme, targets.scheme.mesh.states.dim
    substeps, (drift, *noise) = passes(model, scheme.steps.substeps), model.parts
    pieces = stage_length(model, scheme.steps, drift, 1.0)[1]
    order = [*noise, *[drift] * pieces, *reversed(noise)] * substeps
    row = rng.choice(targets.rows, max(_STAGES // len(order), _FEWEST))
    s, a, weight = targets.points(row, rng)
    t, duration = (floats(x[row]) for x in scheme.mesh.timetable.rows[1:3])
    flows, (nodes, odds) = Flows(model, scheme.mesh.region), normal_rule(scheme.steps.quadrature)
    rewards, discount, found = 0 * t, 1 + 0 * t, {part: list[Stages]() for part in model.parts}
    for part in order:
        span = duration / substeps / (pieces if part is drift else 2)
        length = (
            span if part is drift else rng.choice(nodes, len(t), p=odds / odds.sum()) * span**0.5
        )
        inputs, moves, s = stage(flows, part, reads, Start(*map(floats, (t, s, a, length))), span)
        found[part].append(Stages(inputs, moves, discount))
        if part is drift:
            t, rewards = t + span, rewards + discount * moves[:, n]
            discount = discount * np.exp(-model.discount * span - moves[:, n + 1 :].sum(axis=1))
    stages = tuple(jax.tree.map(lambda *x: np.stack(x), *each) for each in found.values())
    # A sample that overflows, far out in the padding, counts for nothing.
    is_finite = np.isfinite(s).all(axis=1) & np.isfinite(rewards + discount)
    return jax.tree.map(np.nan_to_num, (stages, s, rewards, discount, weight * is_finite))

"""Where the flow of one part of the SDE takes each node, under each held action."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float

from .._arrays import Array, Record, along, filter_jit, floats, kernel, namespace
from .._devices import Layout
from .._dynamics.flows import Flows, Scalar, Start
from .._dynamics.quadrature import normal_rule
from .._dynamics.region import Interval, amended
from .._mapping import map_product
from .._problem.model import Footprint
from .._representations.space import Space

# Functions of the held action and the state. The action axis has length 1 until a stage reads the
# action, so that noise is applied once for all actions. A stage also takes a stack of them.
Held = Float[Array, "#actions *grid"]
Moves = dict[int, Float[Array, "quadrature #actions *#grid"]]


class Landings(Record):
    part: Footprint = eqx.field(static=True)
    weights: Float[Array, " quadrature"]
    moves: Moves  # Along each axis that the part moves.
    # If it may cross an absorbing face: the moves that stop there, where `moves` are mirrored.
    halted: Moves | None
    reward: Held | None
    loss: Held | Scalar | None  # 1 less the discount factor, whose own rounding would add up.
    layout: Layout = eqx.field(static=True)

    def signed(self) -> tuple[Array, Moves]:
        """Weights and moves that read u past an absorbing face as 2 u(face) - u(mirror image)."""
        if self.halted is None:
            return self.weights, self.moves
        xp = namespace(self.moves)
        moves = {i: xp.concatenate([self.halted[i], x]) for i, x in self.moves.items()}
        return xp.concatenate([2 * self.weights, -self.weights]), moves


class Flight(Record):
    """The flow of one part over a stage, from one point."""

    flows: Flows
    part: Footprint = eqx.field(static=True)
    t: Scalar
    duration: Scalar
    steps: int

    def __call__(self, length: Scalar, a: Array, *s: Array) -> Array:
        start = Start(self.t, jnp.hstack(s), a, length)
        if self.part.column is not None:
            return self.flows.noise(self.part, start, self.duration)
        end, model = self.flows.drift(start, self.steps), self.flows.model
        if model.exits:  # Then there follows the variance that the noise adds meanwhile.
            return jnp.append(end, length * (model.diffusion(self.t, start.s, a) ** 2).sum(axis=1))
        return end


def land(
    flight: Flight,
    space: Space,
    actions: Float[Array, "actions m"],
    quadrature: int,
    layout: Layout,
) -> Landings:
    model, part, duration = flight.flows.model, flight.part, flight.duration
    (starts, places), n = space.starts(part.spans), len(flight.flows.region.intervals)
    held, is_noise = actions if part.reads_action else actions[:1], part.column is not None
    nodes, weights = map(floats, normal_rule(quadrature) if is_noise else ([1], [1]))
    factors = [nodes * (duration**0.5 if is_noise else duration), held, *starts]
    ends = _unstack(
        map_product(flight, factors) if layout.mesh is None else _shared(flight, factors, layout)
    )
    shaken = {i for noise in model.noise_parts for i in noise.moves}
    crosses = any(face.axis in shaken & {*part.moves} for face in model.exits)
    moves, halted = {}, {}
    for i in part.moves:
        interval, x = flight.flows.region.intervals[i], places[i]
        free = _fair(interval, x, ends[i], weights) if is_noise else ends[i]
        if is_noise:
            moves[i], halted[i] = _confined(interval, x, free)
        elif "absorb" in interval.faces:
            moves[i], halted[i] = _damped(*_confined(interval, x, free), free, ends[i - n])
        else:
            moves[i] = halted[i] = free
    reward = loss = None
    if not is_noise:
        reward, decay = (
            ends[n][0],
            ends[n + 1][0] if part.tallies > 1 else model.discount * duration,
        )
        loss = -namespace(decay).expm1(-decay)
    return Landings(part, weights, moves, halted if crosses else None, reward, loss, layout)


@filter_jit
def _shared(flight: Flight, factors: list[Array], layout: Layout) -> Array:
    lengths, held, first, *rest = factors
    return layout.share_out(lambda x: map_product(flight, [lengths, held, x, *rest]), first, 2)


@kernel
def _unstack(x: Array) -> list[Array]:
    return [x[..., i].copy() for i in range(x.shape[-1])]


@kernel
def _fair(interval: Interval, x: Array, moves: Array, weights: Array) -> Array:
    """Ito noise has no mean. Holding to that keeps the step true where the noise is not smooth."""
    return interval.fair(x, moves, along(weights, 0, moves.ndim))


@kernel
def _confined(interval: Interval, x: Array, moves: Array) -> tuple[Array, Array]:
    mirrored = amended(interval.fold, x, moves)
    return mirrored, amended(interval.halt, x, moves) if "absorb" in interval.faces else mirrored


@kernel
def _damped(mirrored: Array, halted: Array, drift: Array, variance: Array) -> tuple[Array, Array]:
    """Without noise to smooth it, what the drift mirrored would ring at the face. So it halts."""
    xp = namespace(drift)
    peclet = drift**2 / xp.maximum(variance, 1e-4 * drift**2 + xp.finfo(drift.dtype).tiny ** 0.4)
    return halted + (mirrored - halted) / (1 + peclet**2), halted

"""The feet of the characteristics: where one part of the SDE takes each node, under each action."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, add_up, along, floats, formula, stack
from .._batching import map_elements, map_product
from .._compiling import filter_jit
from .._devices import Layout
from .._problem.model import Model, Sparsity
from .._sde.flows import Flows, Scalar, Start
from .._sde.quadrature import normal_rule
from .._sde.region import Interval, Region, amended
from .scheme import Scheme

# A function of the action, which is constant over the step, and of the state. The action axis has
# length 1 until a stage depends on the action, so that noise is applied once for all actions. A
# stage also accepts a stack of such functions.
ByAction = Float[AnyArray, "#actions *grid"]


class Feet(Record):
    """The stage u(s) -> reward + (1 - loss) sum_k weights_k u(s + moves_k), as data.

    Past an absorbing boundary, u is extended by odd reflection, as 2 u(boundary) - u(mirror image).
    The moves that stop on the boundary then come first, and the mirrored moves follow with negative
    weights.
    """

    part: Sparsity = eqx.field(static=True)
    weights: Float[AnyArray, "feet ..."]
    moves: dict[int, Float[AnyArray, "feet #actions *#grid"]]  # For each state that changes.
    quadrature: int = eqx.field(static=True)  # The number of feet, before any are mirrored.
    reward: ByAction | None
    loss: ByAction | None  # 1 - the discount factor. Rounding the factor itself would add up.
    layout: Layout = eqx.field(static=True)
    # The boundaries (axis, side) past which u is extrapolated linearly. Only an infeasible action
    # crosses a state constraint, and its Q must join that of the feasible actions smoothly.
    passable: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())

    def of_points(self, part: slice) -> "Feet":
        """Select the feet of a slice of the nodes, in a space whose nodes form a flat list."""
        return jax.tree.map(lambda x: x[..., part] if x.ndim > 1 else x, self)


class Characteristic(Record):
    """The flow of one part over a stage, from one point."""

    flows: Flows
    part: Sparsity = eqx.field(static=True)
    t: Scalar
    duration: Scalar
    steps: int

    def __call__(self, length: Scalar, a: Array, *s: Array) -> Array:
        return self.ends(length, a, jnp.hstack(s))

    def ends(self, length: Array, a: Array, s: Array) -> Array:
        """Follow the flow from one point, or from many along the last axis of each array."""
        start, model = Start(self.t, s, a, length), self.flows.model
        if self.part.column is not None:
            return self.flows.noise(self.part, start, self.duration)
        end = self.flows.drift(start, self.steps)
        if model.exits:  # Append the variance that the noise adds meanwhile, which `damped` needs.
            sigma = start.at_each(lambda x: model.diffusion(x.t, x.s, x.a))
            return jnp.concatenate([end, length * (sigma**2).sum(axis=1)])
        return end


def feet_of(flow: Characteristic, scheme: Scheme, actions: Float[AnyArray, "actions m"]) -> Feet:
    """Find each node's feet: one for the drift, or one for each quadrature node of a noise."""
    model, part, duration, layout = (
        flow.flows.model,
        flow.part,
        flow.duration,
        scheme.resources.layout,
    )
    (starts, places), intervals = scheme.mesh.space.starts(part.spans), flow.flows.region.intervals
    each_action, is_noise, n = (
        actions if part.reads_action else actions[:1],
        part.column is not None,
        len(intervals),
    )
    nodes, weights = map(floats, normal_rule(scheme.steps.quadrature) if is_noise else ([1], [1]))
    factors = [nodes * (duration**0.5 if is_noise else duration), each_action, *starts]
    ends = _unstack(
        map_product(flow, factors) if layout.mesh is None else _shared(flow, factors, layout)
    )
    crosses = reaches_an_exit(model, part)
    moves = {}
    for i in part.moves:
        interval, x = intervals[i], places[i]
        free = centred(interval, x, ends[i], weights) if is_noise else ends[i]
        if is_noise and interval.has_ends:
            pair = map_elements(Partial(confined, interval), x, free)
        elif "absorb" in interval.faces:
            pair = map_elements(Partial(damped, interval), x, free, ends[i - n])
        else:
            pair = stack([free, free]) if crosses else free[None]
        moves[i] = pair.reshape(-1, *free.shape[1:]) if crosses else pair[-1]
    signed = np.concatenate([2 * weights, -weights]) if crosses else weights
    if is_noise:
        return Feet(part, signed, moves, len(weights), None, None, layout)
    decay = ends[n + 1][0] if part.integrals > 1 else model.discount * duration
    loss, passable = map_elements(Partial(_loss), decay), passable_faces(flow.flows.region, part)
    return Feet(part, signed, moves, 1, ends[n][0], loss, layout, passable)


def reaches_an_exit(model: Model, part: Sparsity) -> bool:
    """Say whether `part` changes a state that has both noise and an absorbing boundary."""
    noisy = {i for noise in model.noise_parts for i in noise.moves}
    return any(face.axis in noisy & {*part.moves} for face in model.exits)


def passable_faces(region: Region, part: Sparsity) -> tuple[tuple[int, int], ...]:
    """List the state constraints (axis, side) that the drift of an infeasible action may pass."""
    faces = ((i, side) for i in part.moves for side in (0, 1) if part.column is None)
    return tuple((i, side) for i, side in faces if region.intervals[i].faces[side] == "constrain")


@formula
def centred(interval: Interval, x: AnyArray, moves: AnyArray, weights: AnyArray) -> AnyArray:
    weights = along(weights, 0, moves.ndim)
    return interval.centred(x, moves, interval.centring(x, lambda f: add_up(weights * f(moves))))


@filter_jit
def _shared(flow: Characteristic, factors: list[AnyArray], layout: Layout) -> AnyArray:
    lengths, each_action, first, *rest = factors
    return layout.share_out(lambda x: map_product(flow, [lengths, each_action, x, *rest]), first, 2)


@formula
def _unstack(x: AnyArray) -> list[AnyArray]:
    return [x[..., i].copy() for i in range(x.shape[-1])]


def _loss(decay: Array) -> Array:
    return -jnp.expm1(-decay)


def confined(interval: Interval, x: Array, moves: Array) -> Float[Array, "2 ..."]:
    """Stack the moves stopped at an absorbing boundary, and the moves mirrored at the boundary."""
    return jnp.stack([amended(rule, x, moves) for rule in (interval.halt, interval.fold)])


def damped(interval: Interval, x: Array, drift: Array, variance: Array) -> Float[Array, "2 ..."]:
    """Confine the drift's moves, but mirror them less as the Peclet number grows.

    Without noise to smooth it, a mirrored drift would make u oscillate at the boundary.
    """
    halted, mirrored = confined(interval, x, drift)
    floor = 1e-4 * drift**2 + jnp.finfo(drift.dtype).tiny ** 0.4
    peclet = drift**2 / jnp.maximum(variance, floor)
    return jnp.stack([halted, halted + (mirrored - halted) / (1 + peclet**2)])

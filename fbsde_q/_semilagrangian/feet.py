"""Tables of the feet of the characteristics, which diffrax fills on the device.

These are the only kernels of a step that hold the user's functions. The stages read the tables.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._bellman.feet import Characteristic, confined, damped, passable_faces, reaches_an_exit
from .._problem.model import Sparsity
from .._sde.quadrature import normal_rule
from .._sde.region import Interval
from .far_axis import FarAxis, shortened
from .grid import FlatGrid
from .kernels import gathered, tiled
from .tiles import Flat, Tile, pick
from .workspace import Field, Span


class Starts:
    """The layout of a table with some feet for each node, under each action if they depend on it.

    Foot k of start j is entry k `pitch` + j. A row runs on for a tile, so it reads as periodic.
    """

    def __init__(self, grid: FlatGrid, reads_action: bool) -> None:
        self.grid, self.results = grid, grid.pairs if reads_action else grid.states
        self.count, self.home = self.results.size, grid.home(self.results)
        self.pitch, self._known = self.count + grid.workspace.tile, dict[Any, Any]()

    def span(self, feet: int = 1) -> Span:
        return self._kept(("span", feet), lambda: self.grid.workspace.span(feet * self.pitch))

    def by_foot(self, values: np.ndarray) -> Field:
        """Spread a value for each foot over the table."""
        span = self.span(feet := len(values))
        foot = self._kept(("foot", feet), lambda: self.grid.count(self.pitch, feet, span))
        return self.grid.looked_up(values, foot, span)

    def states(self, feet: int = 1) -> list[Field]:
        return self._kept(("states", feet), lambda: self.repeated(self.grid.points, feet))

    def actions(self, feet: int = 1) -> list[Field]:
        return self._kept(("actions", feet), lambda: self.repeated(self.grid.action_values, feet))

    def repeated(self, fields: list[Field], feet: int) -> list[Field]:
        if feet == 1:
            return fields
        start = self.grid.count(1, self.count, self.span(feet), self.pitch)
        return [gathered(self.span(feet), x, start) for x in fields]

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


class FeetTable(NamedTuple):
    """The stage u(s) -> reward + (1 - loss) sum_k weights_k u(s + moves_k), as in `Feet`."""

    starts: Starts
    feet: int
    weights: Field
    moves: dict[int, Field]
    halted: int = 0  # How many of the feet, the first ones, stop on an absorbing face.
    reward: Field | None = None
    loss: Field | None = None
    passable: tuple[tuple[int, int], ...] = ()


def flow_table(flow: Characteristic, starts: Starts, quadrature: int) -> FeetTable:
    """Find the foot of the drift from each start, or that of each quadrature node of a noise."""
    model, part, region = flow.flows.model, flow.part, flow.flows.region
    is_noise, crosses = part.column is not None, reaches_an_exit(model, part)
    nodes, weights = normal_rule(quadrature) if is_noise else np.ones((2, 1))
    increments = starts.by_foot(nodes * float(flow.duration) ** 0.5) if is_noise else None
    feet, halted = len(weights) * (1 + crosses), len(weights) * crosses
    points = starts.actions(len(weights)), starts.states(len(weights))
    ends = _flowed(starts.span(len(weights)), flow, increments, *points)
    signed = starts.by_foot(np.concatenate([2 * weights, -weights]) if crosses else weights)
    moves, pitch = dict(ends.moves), np.int32(starts.pitch)
    for i in part.moves:
        interval, span = region.intervals[i], starts.span(len(weights))
        if is_noise and isinstance(line := starts.grid.mesh.axes[i], FarAxis):
            cells = starts.grid.looked_up(line.far_cells, starts.grid.axes[i].coordinate)
            moves[i] = _shortened(span, moves[i], *starts.repeated([cells], len(weights)))
        if is_noise and (part.is_multiplicative or interval.has_ends):
            rule = starts.by_foot(weights), np.int32(len(weights)), pitch
            centring = _centring(starts.span(), interval, starts.states()[i], moves[i], *rule)
            moves[i] = _centred(span, interval, points[1][i], moves[i], centring, pitch)
        if crosses or (interval.has_ends if is_noise else "absorb" in interval.faces):
            given = points[1][i], moves[i], ends.variances.get(i), np.int32(halted * starts.pitch)
            moves[i] = _confined(starts.span(feet), interval, *given, is_noise=is_noise)
    faces = passable_faces(region, part)
    return FeetTable(starts, feet, signed, moves, halted, ends.reward, ends.loss, faces)


def jump_table(
    outcome: Callable[..., Array], marks: int, starts: Starts
) -> tuple[FeetTable, Field, Field]:
    """Tabulate where jumps land. Also return the rate of them all, and that of their rewards.

    `outcome(a, *s)` has a row for each mark: the rate of going on, the whole rate, the rate of the
    reward, and then the destination. The weights of the table are the rates of going on.
    """
    span, points = starts.span(marks), (starts.actions(), starts.states())
    going, rate, paid, *moves = _landed(span, outcome, *points, marks=marks)
    order = _transposition(span, np.int32(starts.pitch), np.int32(marks))
    going, *moves = (gathered(span, x, order) for x in (going, *moves))
    rate, paid = (gathered(starts.span(), x, order) for x in (rate, paid))
    return FeetTable(starts, marks, going, dict(enumerate(moves))), rate, paid


class _Ends(NamedTuple):
    moves: dict[int, Any]
    variances: dict[int, Any]  # What the noise adds meanwhile, along axes with an absorbing face.
    reward: Any
    loss: Any


@tiled
def _flowed(
    tile: Tile, flow: Characteristic, dw: Flat | None, a: list[Flat], s: list[Flat]
) -> _Ends:
    model, n = flow.flows.model, len(s)
    part: Sparsity = flow.part
    length = flow.duration if dw is None else tile(dw)
    ends = flow.ends(length, jnp.stack(list(map(tile, a))), jnp.stack(list(map(tile, s))))
    moves = {i: ends[i] for i in part.moves}
    if part.column is not None:
        return _Ends(moves, {}, None, None)
    decay = ends[n + 1] if part.integrals > 1 else jnp.full(tile.length, model.discount * length)
    variances = {face.axis: ends[face.axis - n] for face in model.exits}
    return _Ends(moves, variances, ends[n], -jnp.expm1(-decay))


@tiled
def _shortened(tile: Tile, moves: Flat, cells: Flat) -> Any:
    return shortened(tile(moves), tile(cells))


@tiled
def _centring(
    tile: Tile,
    interval: Interval,
    x: Flat,
    moves: Flat,
    weights: Flat,
    feet: Array,
    pitch: Array,
) -> Any:
    def mean(function: Callable[[Array], Array]) -> Array:
        def add(k: Array, total: Array) -> Array:
            foot = tile.shifted(k * pitch)
            return total + foot(weights) * function(foot(moves))

        return jax.lax.fori_loop(jnp.int32(0), feet, add, jnp.zeros(tile.length))

    return interval.centring(tile(x), mean)


@tiled
def _centred(
    tile: Tile, interval: Interval, x: Flat, moves: Flat, centring: Any, pitch: Array
) -> Array:
    start = jax.lax.rem(tile.entries, pitch)
    return interval.centred(tile(x), tile(moves), jax.tree.map(lambda y: pick(y, start), centring))


@tiled
def _confined(
    tile: Tile,
    interval: Interval,
    starts: Flat,
    free_moves: Flat,
    variance: Flat | None,
    halted: Array,
    *,
    is_noise: bool,
) -> Array:
    """Give the first `halted` entries the moves that stop on a face, and the rest mirrored ones."""
    is_halted = tile.entries < halted
    free = jnp.where(is_halted, tile.entries, tile.entries - halted)
    x, moves = pick(starts, free), pick(free_moves, free)
    if is_noise:
        stopped, mirrored = confined(interval, x, moves)
    elif variance is not None:
        stopped, mirrored = damped(interval, x, moves, pick(variance, free))
    else:
        return moves
    return jnp.where(is_halted, stopped, mirrored)


@tiled
def _landed(
    tile: Tile,
    outcome: Callable[..., Array],
    action_values: list[Flat],
    at: list[Flat],
    *,
    marks: int,
) -> list[Array]:
    """Its entries run over the marks of one start, and then those of the next."""
    starts = tile.start // marks + jnp.arange(-(-tile.length // marks) + 1)
    a, s = ([pick(x, starts) for x in columns] for columns in (action_values, at))
    going, rate, paid, *to = jnp.moveaxis(jax.vmap(outcome)(jnp.stack(a, 1), *s), -1, 0)
    totals = (jnp.broadcast_to(x.sum(axis=1, keepdims=True), x.shape) for x in (rate, paid))
    columns = going, *totals, *(y - x[:, None] for x, y in zip(s, to, strict=True))
    return [tile.wrapped(jnp.int32(marks))(Flat(x.ravel(), 0)) for x in columns]


@tiled
def _transposition(tile: Tile, pitch: Array, marks: Array) -> Array:
    return jax.lax.rem(tile.entries, pitch) * marks + jax.lax.div(tile.entries, pitch)

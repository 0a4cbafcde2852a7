"""Error propagation through the stages of a step: e <- E[e + interpolation error] at the feet."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._bellman.feet import Characteristic
from .._bellman.jumps import slowed
from .channels import FRESH, OF_PADDING, OF_STATES
from .differences import StateError
from .expectation import Finish, Interpolation, Located
from .feet import FeetTable
from .grid import FlatAxis, FlatGrid, Stencil, interpolate
from .kernels import tiled, tiled_stencil
from .stages import BandStage, ExitStage, FlatStep, FlowStage, JumpStage
from .tiles import Flat, Tile, pick, stored
from .workspace import Field

# The cubic interpolation error grows as 1/12 of the distance from a node, up to 3/128.
_FULL_TRAVEL = 12 * 3 / 128
# The padding error is this many times the chord's. An eighth of it covers a V that steepens. The
# rest covers the errors that `explained_by_padding` takes from the other terms.
_PADDING_MARGIN = 16

Estimates = Sequence[StateError | None]  # For each state axis. A discrete one has no error.


class Tracked(NamedTuple):
    u: Field
    errors: Field


def floored(errors: Any) -> Any:
    """The floor keeps out subnormal numbers, on which processors are slow."""
    return errors.clip(min=np.finfo(errors.dtype).tiny ** 0.6)


def in_rows(count: int, amounts: Sequence[tuple[int, Array]]) -> Any:
    """Return `count` rows, with each of some amounts in the row of its number."""
    rows = np.arange(count)[:, None]
    return sum(jnp.where(rows == row % count, x, 0) for row, x in amounts)


class _Reach(NamedTuple):
    """How far the feet of each start go along one axis, as means under their weights."""

    share: Any  # Of the interpolation error, which is less for a foot near its node.
    near: Any  # The part of that share from the feet within a cell.
    past: Any  # How many end cells the feet lie past the grid. It is negative if mostly below.

    @staticmethod
    def of(mean: Callable[..., Any], x: Any, cell: Any, ends: Any) -> "_Reach":
        """`mean(f)` is that of a function of the move. For each end, `ends` has its place, and the
        inverse of its outward cell, or 0 if nothing is lost there."""

        def met(move: Any) -> Any:
            return (abs(move) / (_FULL_TRAVEL * cell)).clip(max=1)

        shares = mean(met), mean(lambda move: met(move) * (abs(move) < cell))
        below, above = (
            mean(lambda move, end=end: ((x + move - end[0]) * end[1]).clip(min=0)) for end in ends
        )
        return _Reach(*shares, (below + above) * (1 - 2 * (below > above)))


class _Travel:
    """What the errors of any stage need to know of its feet."""

    def __init__(self, grid: FlatGrid, estimates: Estimates, lookup: Field) -> None:
        self.grid, self.estimates, self.lookup = grid, estimates, lookup
        self.reaches: dict[int, _Reach] = {}

    @staticmethod
    def of_table(
        table: FeetTable, estimates: Estimates, is_open: Callable[[int, int], bool]
    ) -> "_Travel":
        """`is_open(i, side)` says whether anything is lost past that end of an axis."""
        starts, grid = table.starts, table.starts.grid
        travel = _Travel(grid, estimates, starts.home)
        rows = [np.int32(k * starts.pitch) for k in (table.halted, table.feet, 1)]
        for i in (i for i in table.moves if estimates[i]):
            cells = grid.looked_up(np.gradient(grid.mesh.space.nodes[i]), grid.axes[i].coordinate)
            given = grid.points[i], cells, travel._ends(i, is_open), table.moves[i], table.weights
            travel.reaches[i] = _reach(starts.results, *given, *rows)
        return travel

    @staticmethod
    def of_band(stage: BandStage, estimates: Estimates) -> "_Travel":
        travel, i = _Travel(stage.grid, estimates, stage.mean.lookup), stage.axis
        x, ends = stage.grid.mesh.space.nodes[i], travel._ends(i, lambda i, side: True)
        weights, moves = (np.asarray(y[-stage.quadrature :]) for y in stage.feet)
        reach = _Reach.of(lambda f: (f(moves).T @ abs(weights)).T, x, np.gradient(x), ends)
        travel.reaches[i] = _Reach(*(stage.grid.workspace.table(floats(y.ravel())) for y in reach))
        return travel

    def overshoot(self, u: Field) -> "_Overshoot":
        axes, wraps = self.grid.axes, [x.period is not None for x in self.grid.mesh.axes]
        past = [(axes[i], reach.past) for i, reach in self.reaches.items() if not wraps[i]]
        return _Overshoot(u, self.grid.home(u), self.lookup, past)

    def _ends(self, i: int, is_open: Callable[[int, int], bool]) -> np.ndarray:
        x, pairs = self.grid.mesh.space.nodes[i], enumerate([(0, 1), (-1, -2)])
        return floats([(x[k], is_open(i, side) / (x[k] - x[inner])) for side, (k, inner) in pairs])


class _Overshoot(NamedTuple):
    u: Any
    home: Any
    lookup: Any
    past: list[tuple[FlatAxis, Any]]

    def lost(self, tile: Tile) -> Array:
        """Estimate what is lost past the grid, where the decoder is flat and u may steepen."""
        total = jnp.zeros(tile.length)
        for axis, past in self.past:
            cells, own = pick(past, tile(self.lookup)), tile(axis.coordinate)
            end = tile(self.home) + (jnp.where(cells < 0, 0, axis.size - 2) - own) * axis.stride
            total += _PADDING_MARGIN * abs(
                cells * (pick(self.u, end + axis.stride) - pick(self.u, end))
            )
        return stored(total)


class TrackedDrift:
    def __init__(self, stage: FlowStage, estimates: Estimates, passes: int) -> None:
        self.stage, self.grid, table = stage, stage.mean.grid, stage.mean.table
        self.travel = _Travel.of_table(table, estimates, lambda *face: face not in table.passable)
        self.passes = passes

    def __call__(self, tracked: Tracked) -> Tracked:
        (u, errors), mean = tracked, self.stage.mean
        defects = _defects_at_feet(mean, u, self.travel.estimates, self.passes)
        given = defects, self.travel.overshoot(u), mean.table.loss, mean.rows.period
        return Tracked(self.stage(u), mean(errors, Finish(_discounted, given), is_monotone=True))


class TrackedNoise:
    """Noise averages the interpolation error, so each node adds the mean of its own cells."""

    def __init__(self, stage: FlowStage | BandStage, estimates: Estimates) -> None:
        self.stage, self.grid = stage, stage.mean.grid
        if isinstance(stage, BandStage):
            self.travel = _Travel.of_band(stage, estimates)
        else:
            self.travel = _Travel.of_table(stage.mean.table, estimates, lambda *face: True)

    def __call__(self, tracked: Tracked) -> Tracked:
        grid, mean, travel = self.grid, self.stage.mean, self.travel
        u, errors = (grid.spread(x, mean.span) for x in tracked)
        for i, reach in travel.reaches.items():
            if estimate := travel.estimates[i]:
                errors = estimate.add_mean(errors, u, reach[:2], travel.lookup)
        finish = Finish(_discounted, ({}, travel.overshoot(u), None, None))
        # Negative weights would hide the ripples in which a large error travels.
        return Tracked(mean(u), mean(errors, finish, is_monotone=True))


class TrackedJumps:
    """For the errors, one pass of the jumps is enough."""

    def __init__(self, stage: JumpStage, estimates: Estimates) -> None:
        self.stage, self.grid = stage, stage.mean.grid
        faces = self.grid.mesh.states.boundary
        # A face that is not open stops a jump, so nothing is lost there.
        self.travel = _Travel.of_table(
            stage.mean.table, estimates, lambda i, side: faces[i][side] == "open"
        )

    def __call__(self, tracked: Tracked) -> Tracked:
        stage, travel, mean = self.stage, self.travel, self.stage.mean
        u, errors = (self.grid.spread(x, mean.span) for x in tracked)
        defects = _defects_at_feet(mean, u, travel.estimates)
        given = errors, defects, travel.overshoot(u), stage.rate, mean.rows.period, stage.length
        return Tracked(stage(u), mean(errors, Finish(_jumped, given), is_monotone=True))


def _defects_at_feet(
    mean: Interpolation, u: Field, estimates: Estimates, passes: int = 1
) -> dict[int, Field]:
    """Estimate the error of `mean(u)` from interpolating along each continuous axis.

    A step of several `passes` incurs the extra error at a kink once, so each pass bears a share.
    """
    grid = mean.grid
    errors = [x.largest(u) if (x := estimates[i]) else None for i in mean.table.moves]
    span, feet = grid.span(mean.span, u), mean.located(u, is_monotone=True)
    defects = [x and grid.zeros for x in errors]
    defects = _met(span, defects, [x and x.largest for x in errors], feet, floats([0, 1 / passes]))
    if passes > 1:
        defects = _met(
            span, defects, [x and x.smooth for x in errors], feet, floats([1 / passes, 1])
        )
    return {i: x for i, x in zip(mean.table.moves, defects, strict=True) if x is not None}


class TrackedStep(FlatStep):
    """A step that passes the errors of V through the same stages as V."""

    def __init__(self, estimates: Estimates, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.estimates = estimates

    def settled(self, carry: Any) -> Any:
        return Tracked(*map(super().settled, carry))

    def flow_stage(self, flow: Characteristic) -> TrackedDrift | TrackedNoise:
        stage = super().flow_stage(flow)
        if flow.part.column is None:
            return TrackedDrift(stage, self.estimates, self.passes)
        return TrackedNoise(stage, self.estimates)

    def stage_from_table(self, table: FeetTable, *rest: Any) -> TrackedJumps:
        return TrackedJumps(JumpStage(table, *rest), self.estimates)

    def exit_stage(self, t: float, length: float) -> Callable[[Tracked, Tracked], Tracked]:
        return functools.partial(_absorbed, super().exit_stage(t, length), self.grid)


def _absorbed(stage: ExitStage, grid: FlatGrid, before: Tracked, after: Tracked) -> Tracked:
    """A path that exits leaves its errors behind."""
    errors = stage(before.errors, after.errors, worth=0)
    return Tracked(stage(before.u, after.u), _floored(grid.span(errors), errors))


@tiled
def no_errors(tile: Tile, *, rows: int) -> Array:
    return jnp.zeros((rows, tile.length))


@tiled
def _floored(tile: Tile, errors: Flat) -> Array:
    return floored(tile(errors))


@tiled
def _reach(
    tile: Tile,
    x: Flat,
    cell: Flat,
    ends: Array,
    moves: Flat,
    weights: Flat,
    first: Array,
    last: Array,
    pitch: Array,
) -> _Reach:
    """Add up over the rows of a table from the entry `first` until `last`."""

    def add(state: tuple[Array, _Reach]) -> tuple[Array, _Reach]:
        foot = tile.shifted(state[0])
        own = _Reach.of(lambda f: abs(foot(weights)) * f(foot(moves)), tile(x), tile(cell), ends)
        share, near, past = state[1]
        size = abs(past) + abs(own.past)
        past = jnp.where(past + own.past < 0, -size, size)
        return state[0] + pitch, _Reach(share + own.share, near + own.near, past)

    none = _Reach(*jnp.zeros((3, tile.length)))
    return jax.lax.while_loop(lambda x: x[0] < last, add, (first, none))[1]


@tiled_stencil
def _met(
    tile: Tile, totals: list[Flat | None], errors: list[Flat | None], feet: Located, part: Array
) -> list[Array | None]:
    """Add to the total of each continuous axis its interpolation error, read at the feet.

    Across a cell the error follows 4 x (1 - x), at a kink too. Only the `part` of that factor
    between two bounds counts. Each end of a cell has a figure that covers it, so the lesser does.
    """

    def along(k: int, corner: Array, stencils: list[Stencil]) -> Array:
        share = jnp.abs(4 * math.prod(stencils[k].weights)).clip(*part) - part[0]
        nodes = (Stencil(stencils[k].first + j, ()) for j in (0, 1))
        ends = ([*stencils[:k], x, *stencils[k + 1 :]] for x in nodes)
        return share * jnp.minimum(*(interpolate(errors[k], corner, feet.strides, x) for x in ends))  # type: ignore[arg-type]

    return [
        None if total is None else tile(total) + feet.mean(tile, functools.partial(along, k))
        for k, total in enumerate(totals)
    ]


def _added(tile: Tile, rows: int, defects: dict[int, Flat], overshoot: _Overshoot) -> Array:
    fresh = [(k, tile(x).clip(min=0)) for i, x in defects.items() for k in (FRESH, OF_STATES + i)]
    return in_rows(rows, [*fresh, (OF_PADDING, overshoot.lost(tile))])


def _discounted(
    tile: Tile,
    mean: Array,
    defects: dict[int, Flat],
    overshoot: _Overshoot,
    loss: Flat | None,
    period: Array,
) -> Array:
    errors = floored(mean) + _added(tile, len(mean), defects, overshoot)
    return errors if loss is None else (1 - tile.wrapped(period)(loss)) * errors


def _jumped(
    tile: Tile,
    mean: Array,
    errors: Flat,
    defects: dict[int, Flat],
    overshoot: _Overshoot,
    rates: Flat,
    period: Array,
    length: Array,
) -> Array:
    """The weights of the feet are rates here, and so are `mean` and what is added to it."""
    rate = tile.wrapped(period)(rates)
    change = mean + _added(tile, len(mean), defects, overshoot) - rate * tile(errors)
    return floored(tile(errors) + slowed(length, rate) * change)

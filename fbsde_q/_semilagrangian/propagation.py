"""Error propagation through the stages of a step: e <- E[e + interpolation error] at the feet."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._bellman.feet import Characteristic
from .._bellman.jumps import slowed
from .._error.interpolation import KINK_MARGIN, InterpolationError
from .channels import FRESH, OF_STATES, OF_SUBSTEPS
from .differences import StateError
from .expectation import Finish, Interpolation, Located
from .feet import FeetTable
from .grid import FlatGrid, Stencil, interpolate
from .kernels import tiled
from .stages import BandStage, ExitStage, FlatStep, FlowStage, JumpStage
from .tiles import Flat, Tile, stored
from .workspace import Field

# The cubic interpolation error grows as 1/12 of the distance from a node, up to 3/128.
_FULL_TRAVEL = 12 * 3 / 128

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
    """How far the feet of a noise go along one axis, as means under their weights."""

    share: Any  # Of the interpolation error, which is less for a foot near its node.
    near: Any  # The part of that share from the feet within a cell.

    @staticmethod
    def of(move: Any, cell: Any) -> "_Reach":
        """Return the figures of a single foot."""
        share = (abs(move) / (_FULL_TRAVEL * cell)).clip(max=1)
        return _Reach(share, share * (abs(move) < cell))


def _reach_of_table(table: FeetTable, i: int) -> _Reach:
    starts, grid = table.starts, table.starts.grid
    rows = [np.int32(k * starts.pitch) for k in (table.halted, table.feet, 1)]
    cells = grid.looked_up(np.gradient(grid.mesh.space.nodes[i]), grid.axes[i].coordinate)
    return _reach(starts.results, cells, table.moves[i], table.weights, *rows)


def _reach_of_band(stage: BandStage) -> _Reach:
    grid, (weights, moves) = stage.grid, stage.free_feet
    each = _Reach.of(moves, np.gradient(grid.mesh.space.nodes[stage.axis]))
    return _Reach(*(grid.workspace.table(np.tensordot(abs(weights), x, 1).ravel()) for x in each))


class TrackedDrift:
    def __init__(
        self, stage: FlowStage, estimates: Estimates, passes: int, sharp: set[int]
    ) -> None:
        """Along the `sharp` axes, too little noise acts to flatten the peaks of the error."""
        self.stage, self.estimates = stage, estimates
        self.count = stage.mean.grid.workspace.put(floats(passes))
        self.sharp = [i in sharp for i in stage.mean.table.moves]

    def __call__(self, tracked: Tracked) -> Tracked:
        (u, errors), mean = tracked, self.stage.mean
        passes = _Passes(self.count, errors)
        defects = _defects_at_feet(mean, u, self.estimates, passes)
        feet = mean.located(errors, is_monotone=True)
        each = zip(self.sharp, mean.stencils, mean.linear, strict=True)
        sharp = [x if is_sharp else y for is_sharp, x, y in each] if any(self.sharp) else None
        span = mean.grid.span(mean.span, errors)
        return Tracked(self.stage(u), _drifted(span, errors, feet, sharp, defects, mean.table.loss))


class TrackedNoise:
    """Noise averages the interpolation error, so each node adds the mean of its own cells."""

    def __init__(self, stage: FlowStage | BandStage, estimates: Estimates) -> None:
        self.mean, self.estimates = stage.mean, estimates
        if isinstance(stage, BandStage):
            self.lookup, self.reaches = stage.mean.lookup, {stage.axis: _reach_of_band(stage)}
        else:
            table, self.lookup = stage.mean.table, stage.mean.table.starts.home
            self.reaches = {i: _reach_of_table(table, i) for i in table.moves if estimates[i]}
        self.stage = stage  # `Tables` shares a stage for as long as something holds it.

    def __call__(self, tracked: Tracked) -> Tracked:
        u, errors = (self.mean.grid.spread(x, self.mean.span) for x in tracked)
        for i, reach in self.reaches.items():
            if estimate := self.estimates[i]:
                errors = estimate.add_mean(errors, u, reach, self.lookup)
        # Negative weights would hide the ripples in which a large error travels.
        return Tracked(self.mean(u), self.mean(errors, Finish(_above_zero), is_monotone=True))


class TrackedJumps:
    """The errors take two passes, the fewest that give the count of jumps its variance."""

    def __init__(self, stage: JumpStage, estimates: Estimates) -> None:
        self.stage, self.estimates = stage, estimates

    def __call__(self, tracked: Tracked) -> Tracked:
        stage, mean = self.stage, self.stage.mean
        u, errors = (mean.grid.spread(x, mean.span) for x in tracked)
        defects = _defects_at_feet(mean, u, self.estimates)
        after, partial_sum, rates = stage(u), errors, (stage.rate, mean.rows.period, stage.length)
        for share in floats(stage.shares[-2:]):
            given = errors, partial_sum, defects, (u, after), *rates, share
            partial_sum = mean(partial_sum, Finish(_jumped, given), is_monotone=True)
        return Tracked(after, partial_sum)


class _Passes(NamedTuple):
    """What a step of several passes knows of the kinks that it has met."""

    count: Any  # type: ignore[assignment]
    errors: Any  # Those so far.


def _defects_at_feet(
    mean: Interpolation, u: Field, estimates: Estimates, passes: _Passes | None = None
) -> dict[int, Field]:
    """Estimate the error of `mean(u)` from interpolating along each continuous axis."""
    errors = [x.largest(u) if (x := estimates[i]) else None for i in mean.table.moves]
    span, feet = mean.grid.span(mean.span, u), mean.located(u, is_monotone=True)
    defects = _met(span, errors, feet, passes)
    return {i: x for i, x in zip(mean.table.moves, defects, strict=True) if x is not None}


class TrackedStep(FlatStep):
    """A step that passes the errors of V through the same stages as V."""

    def __init__(self, estimates: Estimates, faint: Collection[int], *arguments: Any) -> None:
        self.estimates, self.faint = estimates, faint
        super().__init__(*arguments)

    def settled(self, carry: Any) -> Any:
        return Tracked(*map(super().settled, carry))

    def flow_stage(self, flow: Characteristic) -> TrackedDrift | TrackedNoise:
        stage = super().flow_stage(flow)
        if flow.part.column is None:
            noisy = {i for part in self.flows.model.noise_parts for i in part.moves}
            # Noise that comes through another state has little effect within one decision.
            quiet = {*flow.part.moves} - noisy if self.passes > 1 else set()
            return TrackedDrift(stage, self.estimates, self.passes, {*quiet, *self.faint})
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
    tile: Tile, cell: Flat, moves: Flat, weights: Flat, first: Array, last: Array, pitch: Array
) -> _Reach:
    """Add up over the rows of a table from the entry `first` until `last`."""

    def add(state: tuple[Array, _Reach]) -> tuple[Array, _Reach]:
        foot = tile.shifted(state[0])
        pairs = zip(state[1], _Reach.of(foot(moves), tile(cell)), strict=True)
        return state[0] + pitch, _Reach(*(x + abs(foot(weights)) * y for x, y in pairs))

    none = _Reach(*jnp.zeros((2, tile.length)))
    return jax.lax.while_loop(lambda x: x[0] < last, add, (first, none))[1]


@tiled
def _met(
    tile: Tile, errors: list[InterpolationError | None], feet: Located, passes: _Passes | None
) -> list[Array | None]:
    """Read the interpolation error of each continuous axis at the feet.

    Across a cell the error follows 4 x (1 - x), at a kink too. Each end of a cell has a figure that
    covers it, so the lesser does. Several `passes` incur the extra error at a kink only once. The
    first that sees the kink adds all of it, with a margin, as the later ones see it smoothed.
    """

    def along(k: int, passes: _Passes | None, corner: Array, stencils: list[Stencil]) -> Array:
        error: Any = errors[k]
        nodes = (Stencil(stencils[k].first + j, ()) for j in (0, 1))
        ends = [[*stencils[:k], x, *stencils[k + 1 :]] for x in nodes]

        def lesser(figures: Flat) -> Array:
            return jnp.minimum(*(interpolate(figures, corner, feet.strides, x) for x in ends))

        share, largest = jnp.abs(4 * math.prod(stencils[k].weights)), lesser(error.largest)
        if passes is None:
            return share * largest
        counted = interpolate(passes.errors[FRESH], corner, feet.strides, stencils)
        smooth = lesser(error.smooth)
        at_a_kink = (share * passes.count).clip(max=1) * (largest - smooth)
        return share * smooth + jnp.maximum(
            at_a_kink / passes.count, KINK_MARGIN * at_a_kink - counted
        )

    def each(passes: _Passes | None) -> list[Array | None]:
        reads = (functools.partial(along, k, passes) for k in range(len(errors)))
        return [x and feet.mean(tile, read) for x, read in zip(errors, reads, strict=True)]

    if passes is None:
        return each(None)
    # One program serves for any number of passes, so that more sub-steps compile nothing.
    return jax.lax.cond(passes.count > 1, lambda: each(passes), lambda: each(None))


def _added(tile: Tile, rows: int, defects: dict[int, Flat]) -> Array:
    fresh = [(k, tile(x).clip(min=0)) for i, x in defects.items() for k in (FRESH, OF_STATES + i)]
    return in_rows(rows, fresh)


def _above_zero(_: Tile, mean: Array) -> Array:
    return floored(mean)


@tiled
def _drifted(
    tile: Tile,
    errors: Flat,
    feet: Located,
    sharp: list[Stencil] | None,
    defects: dict[int, Flat],
    loss: Flat,
) -> Array:
    """Read the errors at the feet, add the `defects`, and discount the sum.

    Over many passes, linear interpolation would flatten the peaks of the error. The `sharp`
    stencils keep that peak, but never raise it above their highest node.
    """

    def read(corner: Array, stencils: list[Stencil], *join: Any) -> Array:
        return interpolate(errors, corner, feet.strides, stencils, *join)

    def highest(corner: Array, stencils: list[Stencil]) -> Array:
        top = read(corner, stencils, lambda _, near: functools.reduce(jnp.maximum, near))
        return jnp.minimum(read(corner, stencils), top)

    mean = feet.mean(tile, read)
    if sharp is not None:
        mean = jnp.maximum(mean, feet._replace(stencils=sharp).mean(tile, highest))
    kept = 1 - tile.wrapped(feet.rows.period)(loss)
    return kept * (floored(stored(mean)) + _added(tile, len(mean), defects))


def _jumped(
    tile: Tile,
    mean: Array,
    errors: Flat,
    last: Flat,
    defects: dict[int, Flat],
    values: tuple[Flat, Flat],
    rates: Flat,
    period: Array,
    length: Array,
    share: Array,
) -> Array:
    """Take one pass of Horner's rule. The weights of the feet are rates here, and so is `mean`.

    Where the jumps are slowed, neither V nor its errors learn where the process would have gone.
    So the share of the jumps that is left out counts as that share of the `values`.
    """
    rate, (before, after) = tile.wrapped(period)(rates), map(tile, values)
    skipped = (1 - slowed(1, rate * length)) * jnp.maximum(abs(before), abs(after))
    change = mean + _added(tile, len(mean), defects) - rate * tile(last)
    change = slowed(length, rate) * change + in_rows(len(mean), [(OF_SUBSTEPS, skipped)])
    return floored(tile(errors) + share * change)

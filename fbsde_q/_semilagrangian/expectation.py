"""The linear maps of a step: the mean of u over the feet of a stage, and differences of u.

Each also takes a field with several rows, as the errors are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import floats
from .far_axis import FarAxis, widened
from .feet import FeetTable
from .grid import NO_PERIOD, FlatAxis, FlatGrid, Stencil, Stride, interpolate
from .kernels import tiled, tiled_stencil
from .memory import ROOM_OF_A_BAND
from .tiles import Flat, Tile, pick, stored
from .workspace import SPARE_TILES, Field

# The diagonals of a band that one pass over a tile adds up. A GPU waits for the host after each
# pass, so it reads many in one gather. Other devices are faster with a slice for each.
_GATHERED_DIAGONALS, _SLICED_DIAGONALS = 16, 4


class Finish(NamedTuple):
    """What a kernel does last, in the same pass: `function(tile, mean, *arguments)`."""

    function: Callable[..., Array] | None = None
    arguments: tuple[Any, ...] = ()


_NOTHING = Finish()


class _Rows(NamedTuple):
    """How to read a table: the entries from one row to the next, those of all, and their period."""

    pitch: Any
    size: Any
    period: Any


def _added(term: Callable[[Array], Array], step: Any, end: Any, first: Array) -> Array:
    """Add to `first` the `term` at each multiple of `step` that is below `end`."""

    def add(state: tuple[Any, Array]) -> tuple[Any, Array]:
        return state[0] + step, state[1] + term(state[0])

    return jax.lax.while_loop(lambda x: x[0] < end, add, (np.int32(0), first))[1]


class Located(NamedTuple):
    """The feet of a table among the nodes, as a kernel reads them."""

    corner: Any  # The entry of each start, moved to the first node of each axis that moves.
    strides: list[Stride]
    stencils: list[Stencil]
    weights: Any  # None if each start has one foot.
    rows: _Rows

    def mean(self, tile: Tile, read: Callable[[Array, list[Stencil]], Any]) -> Any:
        """Add up `read(corner, stencils)` over the feet of each start, under their weights."""

        def at_foot(offset: Any) -> Any:
            foot = tile.wrapped(self.rows.period).shifted(offset)
            value = read(tile(self.corner), jax.tree.map(foot, self.stencils))
            return value if self.weights is None else foot(self.weights) * value

        if self.weights is None:
            return at_foot(0)
        none = jnp.zeros(jax.eval_shape(at_foot, 0).shape)
        return _added(at_foot, self.rows.pitch, self.rows.size, none)


class Interpolation:
    """The general case: interpolate at each foot."""

    def __init__(self, table: FeetTable) -> None:
        starts, self.grid, self.table = table.starts, table.starts.grid, table
        self.span, self.strides, self.stencils, self.linear = starts.results, [], [], []
        for i, moves in table.moves.items():
            axis, line = self.grid.axes[i], self.grid.mesh.axes[i]
            sides = tuple(side for k, side in table.passable if k == i)
            inner = line.inner if isinstance(line, FarAxis) else (0, NO_PERIOD)
            feet = axis, np.array(inner, np.int32), starts.states(table.feet)[i], moves
            own, linear = _located(starts.span(table.feet), *feet, degree=line.degree, sides=sides)
            self.strides.append(self.grid.stride(i))
            self.stencils.append(own)
            self.linear.append(linear)
        counts = starts.pitch, table.feet * starts.pitch, starts.count
        self.rows = self.grid.workspace.put(_Rows(*map(np.int32, counts)))

    def __call__(self, u: Field, finish: Finish = _NOTHING, is_monotone: bool = False) -> Field:
        span, feet = self.grid.span(self.span, u), self.located(u, is_monotone)
        return _interpolated(span, u, feet, finish.arguments, finish=finish.function)

    def located(self, u: Field, is_monotone: bool) -> Located:
        """Multilinear interpolation is cheaper than cubic, and it keeps errors positive."""
        table, stencils = self.table, self.linear if is_monotone else self.stencils
        weights = table.weights if table.feet > 1 or table.loss is None else None
        corner = self.grid.corner(u, tuple(table.moves))
        return Located(corner, self.strides, stencils, weights, self.rows)


class Diagonals(NamedTuple):
    """A square matrix, without its main diagonal and without those that are all zero."""

    steps: Int[np.ndarray, " diagonals"]  # From a node to its source.
    weights: Float[np.ndarray, "diagonals size"]

    @staticmethod
    def of(sources: Int[np.ndarray, "k size"], weights: Float[np.ndarray, "k size"]) -> "Diagonals":
        """Add up the `weights` that each node gives to its `sources`."""
        size = sources.shape[1]
        numbers = sources - np.arange(size) + size
        is_used = np.bincount(numbers.ravel(), (weights != 0).ravel(), 2 * size) > 0
        is_used[size] = False
        steps, row = np.flatnonzero(is_used) - size, np.cumsum(is_used) - 1
        entries, count = row.clip(0)[numbers] * size + np.arange(size), len(steps) * size
        sums = np.bincount(entries.ravel(), (weights * is_used[numbers]).ravel(), count)
        return Diagonals(steps, sums[:count].reshape(-1, size))


class Band:
    """The map u -> `own` u + sum_k weights_k (u(sources_k) - u), for sources along state axis `i`.

    It takes one contiguous read for each diagonal of its matrix, however many sources there are.
    The host assembles the `matrices`: one for each action, or one for all.
    """

    def __init__(self, grid: FlatGrid, i: int, matrices: list[Diagonals], own: float) -> None:
        work, stride = grid.workspace, grid.strides[i]
        actions, size = len(matrices), grid.mesh.shape[i]
        self.gathers = work.layout.platform == "gpu"
        a_pass = _GATHERED_DIAGONALS if self.gathers else _SLICED_DIAGONALS
        used = np.unique(np.concatenate([x.steps for x in matrices]))
        steps = np.pad(used, (0, -len(used) % a_pass))
        matrix = floats(np.zeros((len(steps), actions, size)))
        for k, x in enumerate(matrices):
            matrix[np.searchsorted(used, x.steps), k] = x.weights
        matrix = matrix.ravel()

        self.grid, self.span = grid, grid.pairs if actions > 1 else grid.states
        self.lookup, period = grid.axes[i].coordinate, size * stride
        if actions > 1:
            self.lookup = _numbered(grid.continued, grid.action, np.int32(size), self.lookup)
            period = grid.pairs.size
        # A kernel is fastest if each diagonal is spread over one period of the entries, and a tile
        # more. A wide band has no room for that, so its kernel looks up each weight.
        pitch, count = period + work.tile, actions * size
        has_room = len(steps) * pitch + SPARE_TILES * work.tile <= ROOM_OF_A_BAND * work.capacity
        if has_room and not self.gathers:
            span = work.span(len(steps) * pitch, row=pitch, room=ROOM_OF_A_BAND)
            given = work.argument(matrix), self.lookup, np.int32(pitch), np.int32(count)
            self.diagonals: Any = _spread(span, *given), None
        else:
            self.diagonals, pitch = (work.table(matrix), self.lookup), count
        self.shifts = work.table((steps * stride).astype(np.int32))
        sizes = np.array([len(steps), pitch, period], np.int32)
        self.sizes, self.own = work.put((sizes, floats(own)))

    def __call__(self, u: Field, finish: Finish = _NOTHING, is_monotone: bool = False) -> Field:
        """Apply the map. If it `is_monotone`, it leaves out the negative weights."""
        u = self.grid.spread(u, self.span)
        given = self.diagonals, self.shifts, self.sizes, self.own, finish.arguments
        static = {"finish": finish.function, "is_monotone": is_monotone, "gathers": self.gathers}
        return _banded(self.grid.span(u), u, *given, **static)


@tiled
def _located(
    tile: Tile,
    axis: FlatAxis,
    inner: Array,
    x: Flat,
    moves: Flat,
    *,
    degree: int,
    sides: tuple[int, ...],
) -> tuple[Stencil, Stencil]:
    """Find the stencil of each foot, and its linear one. They are alike past the `inner` nodes.

    Past the ends on the given `sides`, u goes on along the chord of the last cell.
    """
    start, move = stored(axis.brought_on(tile(x), tile(moves)))
    below = axis.knot_below(start + move)
    stencil = linear = axis.stencil(below, start, move, min(degree, 1))
    weights = linear.weights
    if degree > 1:
        is_far = (linear.first < inner[0]) | (linear.first >= inner[1])
        within = below.clip(inner[0] + degree // 2, inner[1] - degree + degree // 2)
        stencil = axis.stencil(jnp.where(is_far, below, within), start, move, degree)
        chord = widened(linear.first - stencil.first, weights[0], weights[1], degree)
        weights = [jnp.where(is_far, *pair) for pair in zip(chord, stencil.weights, strict=True)]
    for side in sides:
        end, inner = (axis.node(k) for k in ((axis.size - 1, axis.size - 2) if side else (0, 1)))
        cells = (((tile(x) - end) + tile(moves)) / (end - inner)).clip(min=0)
        weights[-1 if side else 0] += cells
        weights[-2 if side else 1] -= cells
    return Stencil(stencil.first, tuple(weights[1:])), linear


@tiled
def _interpolated(
    tile: Tile, u: Flat, feet: Located, arguments: tuple[Any, ...], *, finish: Any
) -> Array:
    mean = feet.mean(tile, lambda corner, stencils: interpolate(u, corner, feet.strides, stencils))
    return mean if finish is None else finish(tile, stored(mean), *arguments)


@tiled_stencil
def _banded(
    tile: Tile,
    source: Flat,
    diagonals: tuple[Flat, Flat | None],
    shifts: Flat,
    sizes: Array,
    own: Array,
    arguments: tuple[Any, ...],
    *,
    finish: Any,
    is_monotone: bool,
    gathers: bool,
) -> Array:
    """The `sizes` are the number of diagonals, the entries from one to the next, and a period."""
    u, (matrix, lookup), (count, pitch, period) = tile(source), diagonals, sizes
    periodic = tile.wrapped(period)

    def term(weight: Array, change: Array) -> Array:
        is_used = weight > 0 if is_monotone else weight != 0  # A margin may hold NaN.
        return jnp.where(is_used, weight * change, 0)

    def weights(offset: Array) -> Array:
        if lookup is None:
            return periodic.shifted(offset)(matrix)
        return pick(matrix, offset + tile(lookup))

    def some_diagonals(first: Array) -> Array:
        total = jnp.zeros(())
        if gathers:
            k = first + jnp.arange(_GATHERED_DIAGONALS, dtype=jnp.int32)[:, None]
            changes = pick(source, tile.entries + pick(shifts, k)) - u[..., None, :]
            return term(weights(k * pitch), changes).sum(axis=-2)
        for k in (first + j for j in range(_SLICED_DIAGONALS)):
            total += term(weights(k * pitch), tile.shifted(pick(shifts, k))(source) - u)
        return total

    a_pass = _GATHERED_DIAGONALS if gathers else _SLICED_DIAGONALS
    mean = own * u + _added(some_diagonals, a_pass, count, jnp.zeros_like(u))
    return mean if finish is None else finish(tile, mean, *arguments)


@tiled
def _spread(tile: Tile, matrix: Flat, lookup: Flat, pitch: Array, count: Array) -> Array:
    return pick(matrix, jax.lax.div(tile.start, pitch) * count + tile.wrapped(pitch)(lookup))


@tiled
def _numbered(tile: Tile, outer: Flat, stride: Array, inner: Flat) -> Array:
    return tile(outer) * stride + tile(inner)

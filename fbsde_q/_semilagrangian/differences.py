"""The interpolation error of a field along one axis of a flat grid, from its high differences."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.ndimage import maximum_filter1d

from .._arrays import floats
from .._error.interpolation import (
    Cells,
    Differences,
    InterpolationError,
    largest_error,
    mean_error,
)
from .channels import FRESH, OF_STATES, rows_of_errors
from .expectation import Band, Diagonals
from .grid import FlatAxis, FlatGrid
from .kernels import tiled
from .tiles import Flat, Tile, pick, stored
from .workspace import Field

# The action nodes that the differences at one node and at its two neighbours can reach.
_WINDOW = 9


class StateError:
    """Estimates along the continuous state axis `i`, for values after so many `stages`."""

    def __init__(self, grid: FlatGrid, i: int, stages: int) -> None:
        self.grid, self.i, self.known = grid, i, Differences.of(grid.mesh.axes[i], stages)
        nodes = slice(self.known.ghosts, self.known.ghosts + grid.mesh.shape[i])
        # A cell has the lesser figure of its two nodes, so both nodes of an end cell are marked.
        cells = self.known.cells._replace(is_end=maximum_filter1d(self.known.cells.is_end, 3))
        spread = (grid.looked_up(x[nodes], grid.axes[i].coordinate) for x in cells)
        self.cells, self.axis = Cells(*spread), grid.axes[i]
        rows = np.isin(np.arange(rows_of_errors(len(grid.axes))), [FRESH, OF_STATES + i])
        self.noise, self.rows = grid.workspace.put((self.known.noise, rows))
        self._bands: dict[int, Band] = {}

    def largest(self, u: Field) -> InterpolationError:
        degree, given = self.known.degree, (self.axis, self.noise, self.cells)
        lower, higher = (self._band(degree + k)(u) for k in (1, 3))
        return _largest(self.grid.span(u), u, lower, higher, *given, degree=degree)

    def add_mean(
        self, errors: Field, u: Field, shares: tuple[Field, Field], lookup: Field
    ) -> Field:
        """Add to the rows of `errors` what is left once noise has averaged over the cells.

        At its `lookup`, each entry has the `shares` of that error that all its feet meet, and that
        the feet in its own cells meet.
        """
        degree, given = self.known.degree, (self.axis, self.noise, shares, lookup, self.rows)
        second, lower = self._band(2)(u), self._band(degree + 1)(u)
        return _with_mean(self.grid.span(u), errors, u, second, lower, *given, degree=degree)

    def _band(self, order: int) -> Band:
        if order not in self._bands:
            matrix = Diagonals.of(*self.known.by_node(order))
            self._bands[order] = Band(self.grid, self.i, [matrix], own=0)
        return self._bands[order]


class ActionError:
    """The estimate along the continuous action axis `j`, for values after so many `stages`."""

    def __init__(self, grid: FlatGrid, j: int, stages: int) -> None:
        axis, work = grid.mesh.actions.axes[j], grid.workspace
        known, own = Differences.of(axis, stages), np.arange(axis.size)
        # For each node: six differences, as weights in its window, and the shape of its cells.
        table = np.zeros((axis.size, 7, _WINDOW))
        first = (own - _WINDOW // 2).clip(0, max(axis.size - _WINDOW, 0))
        for k, (order, step) in enumerate((x, y) for x in (4, 6) for y in (-1, 0, 1)):
            nodes, weights = (x[:, (own + step).clip(0, own[-1])] for x in known.by_node(order))
            table[own, k, nodes - first] = weights
        table[:, -1, : len(Cells._fields)] = np.transpose(known.cells)
        self.span = work.span(grid.pairs.size, row=grid.states.size)
        self.tables = grid.action_axes[j], work.table(table.ravel()), work.put(floats(known.noise))

    def added(self, total: Field, q: Field) -> Field:
        """Add the estimate to `total`."""
        return _in_the_action(self.span, total, q, *self.tables)


@tiled
def _largest(
    tile: Tile,
    u: Flat,
    lower: Flat,
    higher: Flat,
    axis: FlatAxis,
    noise: Array,
    cells: Cells,
    *,
    degree: int,
) -> InterpolationError:
    triples = (axis.around(tile, x) for x in (lower, higher))
    return largest_error(degree, *triples, noise * abs(tile(u)), Cells(*map(tile, cells)))  # type: ignore[call-arg, arg-type]


@tiled
def _with_mean(
    tile: Tile,
    errors: Flat,
    u: Flat,
    second: Flat,
    lower: Flat,
    axis: FlatAxis,
    noise: Array,
    shares: tuple[Flat, Flat],
    lookup: Flat,
    rows: Array,
    *,
    degree: int,
) -> Array:
    met, near = stored([pick(x, tile(lookup)) for x in shares])
    given = axis.around(tile, second), tile(lower), noise * abs(tile(u))
    mean = met * mean_error(degree, *given, near / met.clip(min=np.finfo(met.dtype).tiny))
    return tile(errors) + jnp.where(rows[:, None], stored(mean), 0)


@tiled
def _in_the_action(
    tile: Tile,
    total: Flat,
    q: Flat,
    axis: FlatAxis,
    table: Flat,
    noise: Array,
) -> Array:
    """All the entries of its tile have one action, so each weight is one number."""
    own = pick(axis.coordinate, tile.start)
    first = (own - _WINDOW // 2).clip(0, jnp.maximum(axis.size - _WINDOW, 0))
    nodes = (jnp.minimum(first + j, axis.size - 1) for j in range(_WINDOW))
    window = [tile.shifted((k - own) * axis.stride) for k in nodes]
    weights = stored(Tile(own * 7 * _WINDOW, 7 * _WINDOW)(table)).reshape(7, -1)
    rises = [x(q) - tile(q) for x in window]
    differences: Any = tuple(
        sum(row[j] * rise for j, rise in enumerate(rises)) for row in weights[:-1]
    )
    cells = Cells(*weights[-1, : len(Cells._fields)])
    given = differences[:3], differences[3:], noise * abs(tile(q)), cells
    return tile(total) + largest_error(3, *given).largest

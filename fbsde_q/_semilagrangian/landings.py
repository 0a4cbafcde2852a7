"""The test of one axis for features of V that a move takes in between its nodes.

The test is made where such features land. V after the move from there is compared with the
interpolant of V after the moves from the nodes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._arrays import floats, outer_product
from .._error.interpolation import KINK_MARGIN, Differences
from .._error.probes import WIDE, cells_of, stencils
from .._error.truncation import Truncation
from .._problem.sampler import Columns, Sampler
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid, decode
from .._spaces.placement import with_samples


class Landings(NamedTuple):
    """What the moves hide along one axis."""

    errors: np.ndarray  # At each end of a cell.
    places: np.ndarray = np.zeros(0)  # Where the features land, at one time or another.
    sources: np.ndarray = np.zeros(0)  # Where they come from.
    scales: np.ndarray = np.zeros(0)  # Their widths at the places, over those at the sources.
    sizes: np.ndarray = np.zeros(0)  # The errors that they cause.

    def joined(self, other: "Landings") -> "Landings":
        lists = map(np.append, self[1:], other[1:])
        return Landings(np.maximum(self.errors, other.errors), *lists)

    def resolving(
        self, x: np.ndarray, widths: np.ndarray, allowed: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add samples to the `widths` at `x`, which resolve each feature as at its source."""
        is_needed, own = self.sizes > allowed, self.scales * np.interp(self.sources, x, widths)
        return with_samples(x, widths, self.places[is_needed], own[is_needed])


class AxisTest:
    def __init__(self, sampler: Sampler, grid: TensorGrid, truncation: Truncation, i: int) -> None:
        self.sampler, self.grid, self.truncation, self.i = sampler, grid, truncation, i
        self.x, self.degree = grid.axes[i].edges, grid.axes[i].degree
        self.extent = np.array([x.edges[[0, -1]] for x in grid.axes]).T

    def width(self, x: np.ndarray) -> np.ndarray:
        return np.diff(self.x)[cells_of(self.x, x)]

    def chance(self, points: Columns) -> np.ndarray:
        states = enumerate(points[1 : 1 + self.sampler.n])
        return np.prod([self.truncation.importance(*x) for x in states], axis=0)

    def beside(self, points: Columns, widths: np.ndarray) -> Columns:
        """Add to the `points` those that lie these `widths` nearer to the middle of the axis."""
        moved = points.copy()
        moved[1 + self.i] += np.where(points[1 + self.i] < self.x.mean(), widths, -widths)
        return np.hstack([points, moved])

    def cells(self, pairs: Columns, widths: np.ndarray) -> tuple[Columns, np.ndarray]:
        """Read pairs of points, which were these `widths` apart, as places and their new widths."""
        own, other = np.split(pairs, 2, axis=1)
        gaps = abs(own - other)[1 + self.i]
        # Points that have run into an end of the grid show no squeeze.
        is_cut = np.isin([own[1 + self.i], other[1 + self.i]], self.x[[0, -1]]).any(axis=0)
        return own, np.where(is_cut & (gaps < widths) | (gaps == 0), widths, gaps)

    def roughest(
        self, values: Sequence[np.ndarray], times: np.ndarray, nodes: np.ndarray, count: int
    ) -> tuple[np.ndarray, Columns]:
        """Pick up to `count` rows of `values`, and points, where they bend most at these nodes."""
        axes, found = [np.asarray(x) for x in self.grid.nodes], []
        chance = outer_product([self.truncation.importance(*x) for x in enumerate(axes)])
        chance = np.moveaxis(chance, self.i, 0)[nodes]
        middle = nodes.clip(1, self.grid.shape[self.i] - 2)
        for v in (np.moveaxis(x, self.i, 0) for x in values):
            bend = abs(v[middle - 1] - 2 * v[middle] + v[middle + 1]) * chance
            bend = bend.reshape(len(nodes), -1)
            found.append((bend.max(axis=1), bend.argmax(axis=1)))
        bends, lines = map(np.array, zip(*found, strict=True))
        # Each peak of the bends comes before the flanks of any, which are spread along the axis.
        best = bends.max(axis=0)
        (peaks,) = np.nonzero((best > 0) & (best == ndimage.maximum_filter1d(best, 3)))
        peaks = peaks[np.argsort(-best[peaks])[: 3 * count // 4]]
        k = np.union1d(peaks, np.linspace(0, len(nodes) - 1, count - len(peaks)).astype(int))
        rows = bends.argmax(axis=0)[k]
        index = list(np.unravel_index(lines[rows, k], (1, *chance.shape[1:])))[1:]
        index.insert(self.i, nodes[k])
        points = self.sampler.draw(count, on_faces=0.3)[:, : len(rows)]
        points[: 1 + len(axes)] = [times[rows], *map(np.take, axes, index)]
        return rows, points

    def read(self, values: Sequence[np.ndarray], rows: np.ndarray, points: Columns) -> np.ndarray:
        """Interpolate the `values` of each point's row."""
        used, layers = np.unique(rows, return_inverse=True)
        located = {i: x.locate(floats(points[1 + i])) for i, x in enumerate(self.grid.axes)}
        return np.asarray(
            decode(np.stack([values[k] for k in used]), self.grid.axes, layers, located)
        )

    def errors(
        self, starts: Columns, after: Callable[[np.ndarray, Columns], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors in the cells of the `starts` that differences miss, and that they show.

        `after` gives V after the move, from the number of a start and any point on its line.
        """
        x, numbers = self.x, np.arange(len(self.x))
        cells = cells_of(x, starts[1 + self.i])
        near = stencils(numbers, cells, min(len(x), WIDE))
        tested = np.stack([starts[1 + self.i], (x[cells] + x[cells + 1]) / 2])
        places = np.vstack([tested, x[near]])
        points = starts[:, k := np.tile(np.arange(len(cells)), len(places))]
        points[1 + self.i] = places.ravel()
        exact, u = np.split(after(k, points).reshape(places.shape), [len(tested)])
        shown = Differences.at(x, self.degree).within(near).error(u, 0).largest.max(axis=0)
        first, weights = Axis(x, None, self.degree).locate(tested)
        each = (np.take_along_axis(u, first + j - near[0], 0) * y for j, y in enumerate(weights))
        misfit = abs(sum(each) - exact)
        return np.nan_to_num(KINK_MARGIN * misfit.max(axis=0) - shown).clip(0), np.nan_to_num(shown)

    def profile(self, starts: Columns, errors: np.ndarray) -> np.ndarray:
        """Put the error of each start on both ends of its cell."""
        profile, cells = np.zeros(len(self.x)), cells_of(self.x, starts[1 + self.i])
        np.maximum.at(profile, [cells, cells + 1], [errors, errors])
        return profile

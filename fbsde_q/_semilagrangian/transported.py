"""Features of V that the drift transports in between the nodes, where no difference shows them.

With little noise, a step moves a narrow peak back along the drift, perhaps into wider cells. Where
the drift draws paths apart, it also narrows the peak. So the test is made where such peaks land:
the drift's step from there is compared with the interpolant of its steps from the nodes.
"""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import floats, outer_product
from .._bellman.scheme import Mesh
from .._error.drift_flow import flowed, spreads
from .._error.interpolation import KINK_MARGIN, Differences
from .._error.probes import WIDE, cells_of, stencils
from .._error.truncation import Truncation
from .._problem.sampler import Columns, Sampler
from .._spaces.grid import decode
from .._spaces.placement import with_samples
from .estimate import Estimate

_SKIP = 3  # A cell whose image spans this many cells may step over a feature that they resolve.
_MOST_TESTED = 128
_MOST_HOPS = 64  # The stops on the way to time 0 at which a feature gets cells of its own.


class Transported(NamedTuple):
    """What the drift hides along one axis."""

    errors: np.ndarray  # At each end of a cell.
    places: np.ndarray = np.zeros(0)  # Where the features land, at one time or another.
    sources: np.ndarray = np.zeros(0)  # Where they come from.
    scales: np.ndarray = np.zeros(0)  # Their widths at the places, over those at the sources.
    sizes: np.ndarray = np.zeros(0)  # The errors that they cause.

    def resolving(
        self, x: np.ndarray, widths: np.ndarray, allowed: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add samples to the `widths` at `x`, which resolve each feature as at its source."""
        is_needed, own = self.sizes > allowed, self.scales * np.interp(self.sources, x, widths)
        return with_samples(x, widths, self.places[is_needed], own[is_needed])


def transported(
    sampler: Sampler, swept: Estimate, truncation: Truncation, negligible: float
) -> list[Transported]:
    tests = (_Test(sampler, swept, truncation, i) for i in range(sampler.n))
    return [x.run(negligible) for x in tests]


def faint_axes(sampler: Sampler, mesh: Mesh) -> list[int]:
    """List the states that the noise spreads less, over the sweep, than linear interpolation."""
    steps = 0 if mesh.is_stationary else mesh.time_grid.depth - 1
    cells = {i: np.median(np.diff(mesh.grid.box_axes[i].edges)) for i in mesh.states._moving}
    spread = sampler.spread(steps * mesh.delta)
    # A step that ends in the middle of a cell adds the variance of half a cell either way.
    return [i for i, cell in cells.items() if spread[i] < math.sqrt(steps) * cell / 2]


class _Test:
    """The test along axis `i`. Each of its points belongs to one of the decisions, by `rows`."""

    def __init__(self, sampler: Sampler, swept: Estimate, truncation: Truncation, i: int) -> None:
        self.sampler, self.iterates, self.truncation, self.i = (
            sampler,
            swept.iterates,
            truncation,
            i,
        )
        self.grid, self.time_grid = swept.scheme.mesh.grid, swept.scheme.mesh.time_grid
        self.x, self.degree = self.grid.axes[i].edges, self.grid.axes[i].degree
        self.extent = np.array([x.edges[[0, -1]] for x in self.grid.axes]).T

    def run(self, negligible: float) -> Transported:
        errors, i, time_grid = np.zeros(len(self.x)), self.i, self.time_grid
        if not len(suspects := self._suspects()):
            return Transported(errors)
        rows, ends = self._roughest(suspects)
        starts, widths = self._back(ends, self._width(ends[1 + i]), time_grid.rows.duration[rows])
        cells, near = cells_of(self.x, starts[1 + i]), self._around(starts)
        is_sharp = 2 * spreads(self.sampler, starts, time_grid.shortest)[i] < np.diff(self.x)[cells]
        weight = is_sharp * self._chance(starts[1 : 1 + self.sampler.n])
        if not weight.any():
            return Transported(errors)
        tested = np.stack([starts[1 + i], (self.x[cells] + self.x[cells + 1]) / 2])
        u = self._stepped(rows, starts, np.vstack([tested, self.x[near]]))
        exact, at_nodes = np.split(u, [len(tested)])
        differences = Differences.at(self.x, self.degree).within(near)
        shown = differences.error(at_nodes, 0).largest.max(axis=0)
        misfit = abs(self._interpolated(tested, cells, near, at_nodes) - exact).max(axis=0)
        hidden = weight * np.nan_to_num(KINK_MARGIN * misfit - shown).clip(0)
        is_skipped = np.diff(self.x)[cells] > _SKIP * widths
        # An error that is narrower than its cell, or is squeezed until it is, reaches no node.
        earlier = np.minimum(time_grid.rows.t[rows], self.truncation.lifetime) / time_grid.longest
        squeeze = np.log(self._width(ends[1 + i]) / widths)
        fading = weight * shown * (is_skipped | (earlier * squeeze > math.log(_SKIP)))
        for side in (0, 1):
            np.maximum.at(errors, cells + side, hidden + fading * ~time_grid.covered[rows])
        top = (sizes := hidden + fading) > negligible
        places, widths = self._followed(starts[:, top], widths[top])
        sources, sizes = (np.resize(x[top], len(places)) for x in (ends[1 + i], sizes))
        return Transported(errors, places, sources, widths / self._width(sources), sizes)

    def _suspects(self) -> np.ndarray:
        """List the nodes whose features might land between nodes, without taking any step."""
        sampler, i, step = self.sampler, self.i, self.time_grid.longest
        if i not in sampler.model.drift_part.moves or not self.degree:
            return np.zeros(0, int)
        x, (low, high) = self.x[: self.grid.shape[i]], self.truncation.box[:, i]
        growth, reach = sampler.expansion[i], abs(sampler.in_box.drift[i]).max() * step
        stretch = math.exp(min(growth * step, 50))
        starts = (x + reach * np.linspace(-1, 1, 5)[:, None]).clip(low, high)
        is_skipped = stretch * self._width(starts) > _SKIP * self._width(x)
        is_skipped |= growth * self.truncation.lifetime > math.log(_SKIP)
        is_skipped &= abs(x - x.clip(low, high)) <= stretch * reach
        if is_skipped.any() and any(i in part.moves for part in sampler.model.noise_parts):
            blur = (self.time_grid.shortest / (1 + 2 * growth * step)) ** 0.5
            blur *= sampler.volatility(i, self.x)
            is_sharp = 2 * np.minimum(blur[1:], blur[:-1]) < np.diff(self.x)
            is_sharp &= (low < self.x[1:]) & (self.x[:-1] < high)
            is_skipped &= is_sharp.any()
        return np.flatnonzero(is_skipped.any(axis=0))

    def _roughest(self, suspects: np.ndarray) -> tuple[np.ndarray, Columns]:
        """Find where V bends most, at each suspect and at the end of each decision."""
        time_grid, nodes, found = self.time_grid, [np.asarray(x) for x in self.grid.nodes], []
        chance = outer_product([self.truncation.importance(*x) for x in enumerate(nodes)])
        chance = np.moveaxis(chance, self.i, 0)[suspects]
        middle = suspects.clip(1, self.grid.shape[self.i] - 2)
        for row in map(time_grid.row, range(time_grid.size)):
            v = np.moveaxis(self.iterates.later(row), self.i, 0)
            bend = abs(v[middle - 1] - 2 * v[middle] + v[middle + 1]) * chance
            bend = bend.reshape(len(suspects), -1)
            found.append((bend.max(axis=1), bend.argmax(axis=1)))
        bends, lines = map(np.array, zip(*found, strict=True))
        # Half of the points are spread along the axis, as V may bend far more in one part of it.
        is_top = (bends == bends.max(axis=0)) | (bends == bends.max(axis=1, keepdims=True))
        highest = np.argsort(-np.where(is_top, bends, -1), axis=None)[: _MOST_TESTED // 2]
        spread = np.linspace(0, len(suspects) - 1, _MOST_TESTED // 2).astype(int)
        top = np.union1d(highest, bends.argmax(axis=0)[spread] * len(suspects) + spread)
        rows, k = np.unravel_index(top, bends.shape)
        index = list(np.unravel_index(lines[rows, k], (1, *chance.shape[1:])))[1:]
        index.insert(self.i, suspects[k])
        points = self.sampler.draw(_MOST_TESTED, on_faces=0.3)[:, : len(rows)]
        points[0] = (time_grid.rows.t + time_grid.rows.duration)[rows]
        points[1 : 1 + len(nodes)] = list(map(np.take, nodes, index))
        return rows, points

    def _back(
        self, points: Columns, widths: np.ndarray, durations: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        """Follow cells of these `widths` back in time. Return their places and their widths."""
        beside = points.copy()
        beside[1 + self.i] += np.where(points[1 + self.i] < self.x.mean(), widths, -widths)
        both = np.hstack([points, beside]), -np.tile(durations, 2)
        own, other = np.split(flowed(self.sampler, *both, self.extent).points, 2, axis=1)
        gaps = abs(own - other)[1 + self.i]
        # Paths that have both run into an end of the grid show no squeeze.
        is_cut = np.isin([own[1 + self.i], other[1 + self.i]], self.x[[0, -1]]).any(axis=0)
        return own, np.where(is_cut & (gaps < widths) | (gaps == 0), widths, gaps)

    def _around(self, points: Columns) -> np.ndarray:
        cells = cells_of(self.x, points[1 + self.i])
        return stencils(np.arange(len(self.x)), cells, min(len(self.x), WIDE))

    def _stepped(self, rows: np.ndarray, points: Columns, places: np.ndarray) -> np.ndarray:
        """Take the drift's part of a step from the `points`, moved to each row of `places`."""
        points, rows = np.tile(points, len(places)), np.tile(rows, len(places))
        points[1 + self.i] = places.ravel()
        end = flowed(self.sampler, points, self.time_grid.rows.duration[rows], self.extent)
        used, layers = np.unique(rows, return_inverse=True)
        later = np.stack([self.iterates.later(self.time_grid.row(k)) for k in used])
        located = {i: x.locate(floats(end.points[1 + i])) for i, x in enumerate(self.grid.axes)}
        values = decode(later, self.grid.axes, layers, located)
        return (end.earned + end.discount * values).reshape(places.shape)

    def _interpolated(
        self, x: np.ndarray, cells: np.ndarray, near: np.ndarray, u: np.ndarray
    ) -> np.ndarray:
        """Interpolate, at places `x` in the `cells`, the values `u` at the nodes `near` them."""
        own = stencils(np.arange(len(self.x)), cells, self.degree + 1)
        nodes, values = self.x[own], np.take_along_axis(u, own - near[0], axis=0)
        each = range(len(nodes))
        weights = (
            math.prod((x - nodes[k]) / (nodes[j] - nodes[k]) for k in each if k != j) for j in each
        )
        return np.sum([x * y for x, y in zip(weights, values, strict=True)], axis=0)

    def _followed(self, points: Columns, widths: np.ndarray) -> np.ndarray:
        """List the places and the widths of features, as far back as no action changes them."""
        found, step = [(points[1 + self.i], widths)], self.time_grid.longest
        span = min(points[0].max(initial=0), self.truncation.lifetime)
        decisions = round(span / step) * (not self.sampler.is_steered)
        stride = math.ceil(decisions / _MOST_HOPS) or 1
        for _ in range(0, decisions, stride):
            points, widths = self._back(points, widths, np.minimum(points[0], stride * step))
            found.append((points[1 + self.i], widths))
        return np.hstack(found)

    def _width(self, x: np.ndarray) -> np.ndarray:
        return np.diff(self.x)[cells_of(self.x, x)]

    def _chance(self, s: np.ndarray) -> np.ndarray:
        return np.prod([self.truncation.importance(*x) for x in enumerate(s)], axis=0)

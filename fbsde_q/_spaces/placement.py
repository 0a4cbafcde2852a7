"""Graded meshes on one axis, by equidistribution: every cell has the same integral of 1 / width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import rounding

# A cell may be this fraction wider than its neighbour, which keeps cubic stencils well conditioned.
_GRADATION = 0.3
_SAMPLES_A_CELL = 16
FEWEST_NODES = 7  # The error estimate needs a sixth difference.

Span = tuple[float, float]


class CellCount(NamedTuple):
    """The integral of 1 / width, for a width that is linear between its samples at `x`."""

    x: np.ndarray
    cells: np.ndarray  # From the first sample to each.
    growth: np.ndarray  # The change in the logarithm of the width, from each sample to the next.

    @staticmethod
    def of(x: np.ndarray, widths: np.ndarray) -> "CellCount":
        growth = np.log(widths[1:] / widths[:-1])
        growth = np.where(growth == 0, 1e-12, growth)
        each = np.diff(x) / widths[:-1] * growth / np.expm1(growth)
        return CellCount(x, np.append(0, np.cumsum(each)), growth)

    def up_to(self, samples: ArrayLike) -> np.ndarray:
        return np.interp(samples, self.x, self.cells)  # type: ignore[arg-type]

    def divided(self, corners: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Place nodes on the `corners`, with `counts` cells between each two.

        Also number the nodes, from 0 at each corner.
        """
        marks, stretch = self.up_to(corners), np.repeat(np.arange(len(counts)), counts)
        k = np.arange(counts.sum()) - (counts.cumsum() - counts)[stretch]
        nodes = self._reached_at(marks[stretch] + np.diff(marks)[stretch] * k / counts[stretch])
        return np.append(np.where(k == 0, corners[stretch], nodes), corners[-1]), np.append(k, 0)

    def _reached_at(self, cells: np.ndarray) -> np.ndarray:
        """Find the points at which the integral equals `cells`."""
        j = (np.searchsorted(self.cells, cells, "right") - 1).clip(0, len(self.x) - 2)
        share = (cells - self.cells[j]) / np.maximum(np.diff(self.cells)[j], 1e-300)
        growth = self.growth[j]
        return self.x[j] + np.diff(self.x)[j] * np.expm1(growth * share) / np.expm1(growth)


def place_nodes(
    x: np.ndarray,
    widths: np.ndarray,
    box: Span,
    extent: Span,
    periodic: bool,
    multiple: int = 1,
    widest: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, tuple[int, int]]:
    """Place cell edges over `extent`, with spacings of about `widths` at the points `x`.

    Returns the edges, and the indices of the first and last nodes in `box`. The box gets extra
    cells if needed, to make the number of nodes a multiple of `multiple`. `widest` maps places to a
    further limit on the cells there.
    """
    corners = [extent[0], *box, extent[1]]
    pads = [(face, abs(face - end)) for face, end in zip(box, extent, strict=True) if face != end]
    samples = _samples(x, corners)
    allowed = np.interp(samples, x, widths, left=np.inf, right=np.inf)
    if extent[0] > 0:  # New outer cells shrink towards zero, where a function may have a pole.
        allowed = np.where(samples < x[0], samples / 2, allowed)
    allowed = allowed if widest is None else np.minimum(allowed, widest(samples))
    inside = (box[0] <= samples) & (samples <= box[1])
    allowed[inside] = np.minimum(allowed[inside], (box[1] - box[0]) / (FEWEST_NODES - 1))
    for face, pad in pads:  # A thin extension is one cell, which its neighbours must not dwarf.
        allowed[samples == face] = np.minimum(allowed[samples == face], 2 * pad)
    # Keep nodes apart in floating point.
    at_zero = 1e-3 * np.ptp(box) * (extent[0] <= 0 <= extent[1])
    finest = 64 * rounding() * np.maximum(np.abs(samples), at_zero)
    cells = CellCount.of(samples, graded(samples, np.maximum(allowed, finest), periodic))
    needed = np.diff(cells.up_to(corners))
    counts = np.maximum(np.ceil(needed - 1e-6), needed > 0).astype(int)
    counts[1] += -(counts.sum() + (not periodic)) % multiple
    edges, (first, last, _) = cells.divided(np.array(corners), counts)[0], counts.cumsum().tolist()
    return edges, (first, last - periodic)


def with_samples(
    x: np.ndarray, widths: np.ndarray, places: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add to the `widths` at `x` those `own` widths at other `places` that are narrower."""
    is_added = own < np.interp(places, x, widths)
    x, widths = np.append(x, places[is_added]), np.append(widths, own[is_added])
    order = np.lexsort([widths, x])
    x, first = np.unique(x[order], return_index=True)
    return x, widths[order][first]


def _samples(x: np.ndarray, corners: list[float]) -> np.ndarray:
    low, *box, high = corners
    spread = np.geomspace(1e-6, 1, 64)
    beyond = [x[0] + (low - x[0]) * spread, x[-1] + (high - x[-1]) * spread]
    beyond += [np.geomspace(low, x[0], 64)] if min(low, x[0]) > 0 else []
    # Sample outward geometrically, or a tiny box would impose its density on the cells around it.
    steps = (box[1] - box[0]) * 4.0 ** np.arange(40)
    for face, outward in zip(box, (-1, 1), strict=True):
        gaps = outward * (x - face)
        beyond.append(face + outward * steps[4 * steps < min(gaps[gaps > 0], default=0)])
    coarse = np.unique(np.clip(np.concatenate([x, corners, *beyond]), low, high))
    index = np.arange((len(coarse) - 1) * _SAMPLES_A_CELL + 1) / _SAMPLES_A_CELL
    return np.interp(index, np.arange(len(coarse)), coarse)


def graded(
    x: np.ndarray, widths: np.ndarray, periodic: bool, gradation: Any = _GRADATION
) -> np.ndarray:
    """Reduce `widths` as little as possible, so that they change no faster than `gradation`."""
    if periodic:
        copies = np.concatenate([x - np.ptp(x), x, x + np.ptp(x)])
        return graded(copies, np.tile(widths, 3), False, np.min(gradation))[len(x) : 2 * len(x)]
    # The ramp starts at the narrowest cell, where cancellation would otherwise lose the widths.
    rises, k = gradation * np.diff(x, prepend=x[0]), widths.argmin()
    ramp = np.concatenate([-rises[k:0:-1].cumsum()[::-1], [0], rises[k + 1 :].cumsum()])
    from_left = np.minimum.accumulate(widths - ramp) + ramp
    from_right = np.minimum.accumulate((widths + ramp)[::-1])[::-1] - ramp
    return np.minimum(from_left, from_right).clip(widths.min())

"""Find switches and narrow features by dense samples, where interval arithmetic cannot."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from .._arrays import floats, rounding
from .._problem.sampler import Columns, Sampler
from .._spaces.axis import Axis
from .lines import Found, Span
from .parts import sampled
from .scales import Scales

_SAMPLES, _ZOOM, _MOST_BENDS = 4096, 64, 1024
_CELLS_IN_A_PIECE = 8


def by_samples(sampler: Sampler, scales: Scales, axis: Span, through: Columns) -> Found:
    """Search the lines along `axis` that pass `through` some points."""
    share, index = np.linspace(0, len(axis.nodes) - 1, _SAMPLES + 1)[:-1], range(len(axis.nodes))
    x = np.unique(floats(np.interp(share, index, axis.nodes))).astype(float)
    least = axis.least_at(x)

    def on(through: Columns, x: np.ndarray) -> Columns:
        points = np.repeat(through[:, :, None], x.shape[-1], axis=2)
        points[axis.row] = x
        return points

    f = sampled(sampler, scales, points := on(through, x))
    entries, lines = np.nonzero(f.max(axis=2) > f.min(axis=2))
    f = f[entries, lines]
    noise = 16 * rounding() * (abs(f) + abs(x) * abs(np.gradient(f, axis=1)) / np.gradient(x))
    owners, cells = _isolated_bends(x, f, noise, least)
    # A break whose place depends on the other coordinates is on one line only, and gets no node.
    seen = np.unique_counts(np.unique([cells, lines[owners]], axis=1)[0]).counts
    first = np.unique(cells, return_index=True)[1][seen > 1][:_MOST_BENDS]
    entries, lines, cells = entries[owners[first]], lines[owners[first]], cells[first]

    def near(x: np.ndarray) -> np.ndarray:
        return sampled(sampler, scales, on(through[:, lines], x))[entries, np.arange(len(x))]

    brackets = np.column_stack([x[cells - 1], x[cells + 2]])
    places, widths = _surprises(x, f, noise, least)
    if sampler.model.domain is not None:
        inside = sampler(points.reshape(len(points), -1)).domain.reshape(-1, len(x)) > 0
        line, cell = np.nonzero(np.diff(inside))
        pieces = np.stack([x[cell[:-1]], x[cell[1:] + 1]])[:, np.diff(line) == 0]
        places = np.append(places, pieces)
        widths = np.append(widths, np.tile(np.ptp(pieces, axis=0), 2) / _CELLS_IN_A_PIECE)
    return Found(_zoomed(near, brackets) if len(first) else brackets, lines, places, widths, False)


def _isolated_bends(
    x: np.ndarray, f: np.ndarray, noise: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows of `f` and the cells in which the slope changes far more than nearby."""
    gaps = np.diff(x)
    bends = abs(np.diff(np.diff(f) / gaps))
    pairs = (bends[:, 1:] + bends[:, :-1]) * gaps[1:-1]  # Sums over both ends of each cell.
    own, inner = pairs[:, 3:-3], slice(4, -5)
    is_peak = (own >= pairs[:, 2:-4]) & (own > pairs[:, 4:-2])
    is_alone = own > 8 * np.maximum(pairs[:, :-6], pairs[:, 6:]) + noise[:, inner]
    rows, cells = np.nonzero(is_peak & is_alone & (32 * own > least[inner]))
    return rows, cells + 4


def _zoomed(near: Callable[[np.ndarray], np.ndarray], brackets: np.ndarray) -> np.ndarray:
    """Narrow each bracket to the samples on either side of its sharpest bend, repeatedly."""
    for _ in range(3 if rounding() > 1e-10 else 9):
        x = floats(np.linspace(brackets[:, 0], brackets[:, 1], _ZOOM, axis=1)).astype(float)
        k = abs(np.diff(near(x), 2)).argmax(axis=1)
        brackets = np.take_along_axis(x, k[:, None] + [0, 2], axis=1)
    return brackets


def _surprises(
    x: np.ndarray, f: np.ndarray, noise: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the places where a finer sample reveals new detail, and cell widths that resolve it.

    The test uses hierarchical surpluses: what each halving of the spacing adds to the cubic
    interpolant of the coarser sample. Surpluses fall where `f` is smooth and do not rise at a kink
    or a discontinuity, so a rise marks a spike.
    """
    places, widths, coarser = [np.zeros(0)], [np.zeros(0)], None
    for level in range(4, len(x).bit_length()):
        step = 2 ** (len(x).bit_length() - 1 - level)
        known, new = slice(None, None, 2 * step), slice(step, len(x) - step, 2 * step)
        first, weights = Axis(x[known], None, 3).locate(x[new])
        guess = sum(w * f[:, known][:, first + j] for j, w in enumerate(weights))
        surplus = abs(f[:, new] - guess)
        if coarser is not None:
            expected = coarser.repeat(2, axis=1).take(np.arange(surplus.shape[1]), 1, mode="clip")
            (surprising,) = np.nonzero(
                (surplus > 2 * expected + noise[:, new] + least[new]).any(axis=0)
            )
            places.append(x[new][surprising])
            widths.append((x[new][surprising] - x[known][surprising]) / 2)
        coarser = ndimage.maximum_filter1d(surplus, 5, axis=1)
    return np.concatenate(places), np.concatenate(widths)

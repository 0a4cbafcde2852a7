"""Graded meshes on one axis, by equidistribution: every cell has the same integral of 1 / width."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays import rounding
from .._error.interpolation import FEWEST_NODES

# A cell may be this fraction wider than its neighbour, which keeps cubic stencils well conditioned.
_GRADATION = 0.3
_SAMPLES_A_CELL = 16

Span = tuple[float, float]


def place_nodes(
    x: np.ndarray, widths: np.ndarray, box: Span, extent: Span, periodic: bool, multiple: int = 1
) -> tuple[np.ndarray, tuple[int, int]]:
    """Place cell edges over `extent`, with spacings of about `widths` at the points `x`.

    Returns the edges, and the indices of the first and last nodes in `box`. The box gets extra
    cells if needed, to make the number of nodes a multiple of `multiple`.
    """
    corners = [extent[0], *box, extent[1]]
    pads = [(face, abs(face - end)) for face, end in zip(box, extent, strict=True) if face != end]
    samples = _samples(x, corners)
    allowed = np.interp(samples, x, widths, left=np.inf, right=np.inf)
    if extent[0] > 0:  # New outer cells shrink towards zero, where a function may have a pole.
        allowed = np.where(samples < x[0], samples / 2, allowed)
    inside = (box[0] <= samples) & (samples <= box[1])
    allowed[inside] = np.minimum(allowed[inside], (box[1] - box[0]) / (FEWEST_NODES - 1))
    for face, pad in pads:  # A thin extension is one cell, which its neighbours must not dwarf.
        allowed[samples == face] = np.minimum(allowed[samples == face], 2 * pad)
    # Keep nodes apart in floating point.
    finest = 64 * rounding() * np.maximum(np.abs(samples), 1e-3 * np.ptp(box))
    density = 1 / graded(samples, np.maximum(allowed, finest), periodic)
    cells = np.append(0, np.cumsum(np.diff(samples) * (density[1:] + density[:-1]) / 2))

    spans = list(pairwise(np.interp(corners, samples, cells)))
    counts = [max(math.ceil(end - start - 1e-6), int(end > start)) for start, end in spans]
    counts[1] += -(sum(counts) + (not periodic)) % multiple
    pieces = [
        np.interp(np.linspace(*span, count, endpoint=False), cells, samples)
        for span, count in zip(spans, counts, strict=True)
    ]
    first, last = len(pieces[0]), len(pieces[0]) + len(pieces[1])
    edges = np.concatenate([*pieces, extent[1:]])
    edges[[first, last]] = box
    return edges, (first, last - periodic)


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
    ramp = np.cumsum(gradation * np.diff(x, prepend=x[0]))
    from_left = np.minimum.accumulate(widths - ramp) + ramp
    from_right = np.minimum.accumulate((widths + ramp)[::-1])[::-1] - ramp
    # If `ramp` is huge, cancellation can lose the widths, so they are bounded below.
    return np.minimum(from_left, from_right).clip(widths.min())

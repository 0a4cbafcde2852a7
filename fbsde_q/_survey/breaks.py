"""Evaluate the compiled functions at each switch, to find if it is a kink or a discontinuity."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from .._arrays import floats, rounding
from .._problem.sampler import Columns, Sampler
from .lines import Span
from .parts import sampled
from .scales import Scales

# The most kinks, and the most discontinuities, that get a node of a state. Time has no such limit.
_MOST_BREAKS = 64
# Slopes are measured this share of a first cell away from a switch, on either side.
_BESIDE = 1 / 64
# The points across a bracket, and those on each side that lead up to the three for the slopes. The
# compiled functions differ from NumPy's in their last digits, so a switch may lie among those.
_ACROSS, _LEADING = 10, 4
POINTS = _ACROSS + 2 * (_LEADING + 3)
_ZOOM = 64


def breaks(
    sampler: Sampler, scales: Scales, span: Span, brackets: np.ndarray, through: Columns
) -> tuple[np.ndarray, Float[np.ndarray, "count 2"]]:
    """Find the kinks and the discontinuities at the `brackets`, on the lines `through` some points.

    A discontinuity is given by its two sides, and the function is larger on the first.
    """

    def on(through: Columns, x: np.ndarray) -> np.ndarray:
        points = np.stack(np.broadcast_arrays(*through, x))
        points[span.row] = x
        return sampled(sampler, scales, points[:-1])

    middle = brackets.mean(axis=1)
    cell, least = np.interp(middle, span.nodes, np.gradient(span.nodes)), span.least_at(middle)
    x, most = _around(brackets, span.nodes, _BESIDE * cell), _MOST_BREAKS if span.row else None
    f = on(through[..., None, None], x)
    entries, lines = np.nonzero((f != f[..., :1]).any(axis=(2, 3)))
    if not len(entries):
        return middle[:0], brackets[:0]
    rises, bends = _rises_and_bends(x, f[entries, lines], least)

    owners = abs(rises).argmax(axis=0)
    rises = np.take_along_axis(rises, owners[None], axis=0)[0]
    which, k = np.nonzero(rises)
    largest = np.argsort(-abs(rises[which, k]) / least[which], kind="stable")[:most]
    bends = np.take_along_axis(bends, abs(bends).argmax(axis=0)[None], axis=0)[0]
    sizes = abs(bends) * cell / least * ~rises.any(axis=1)
    which, k = which[largest], k[largest]
    owners, each = owners[which, k], np.arange(len(k))
    sides = _narrowed(
        lambda x: on(through[:, lines[owners], None], x)[entries[owners], each],
        np.column_stack([x[which, k], x[which, k + 1]]),
        np.ptp(brackets, axis=1)[which] / 2,
    )
    sides = np.where(rises[which, k, None] > 0, sides[:, ::-1], sides)
    # What differs only at an end of the axis, as a state constraint does, needs no further node.
    sides = sides[~np.isin(sides, floats(span.nodes[[0, -1]])).any(axis=1)]
    largest = np.argsort(-sizes, kind="stable")[:most]
    # A node on the steeper side of a kink would miss its corner by that slope times the rounding.
    kinks = np.where(bends > 0, brackets[:, 1], brackets[:, 0])[largest[sizes[largest] > 1]]
    return np.sort(kinks), sides[np.argsort(sides[:, 0])]


def _around(brackets: np.ndarray, nodes: np.ndarray, beside: np.ndarray) -> np.ndarray:
    """Place `POINTS` points at each bracket, which stay clear of the next bracket and the ends."""
    margin = np.maximum(rounding() * abs(brackets).max(axis=1), np.ptp(brackets, axis=1) / 4)
    low, high = (brackets.T + np.outer([-1, 1], margin)).clip(nodes[0], nodes[-1])
    gaps = (np.append(low, nodes[-1]) - np.append(nodes[0], high)).clip(0)

    def outward(gap: np.ndarray) -> np.ndarray:
        last = np.minimum(beside, gap / 7)
        shares = np.geomspace(np.minimum(margin / np.maximum(last, margin), 1), 1, _LEADING + 2)[1:]
        return last * np.vstack([shares, 2 + 0 * last, 3 + 0 * last])

    parts = (
        low - outward(gaps[:-1])[::-1],
        np.linspace(low, high, _ACROSS),
        high + outward(gaps[1:]),
    )
    return floats(np.vstack(parts).T).astype(float)


def _rises_and_bends(
    x: np.ndarray, f: np.ndarray, least: np.ndarray
) -> tuple[Float[np.ndarray, "lines brackets steps"], Float[np.ndarray, "lines brackets"]]:
    """Return the steps of `f` that are discontinuities, and the changes of slope that are kinks.

    A change is positive if the function is flatter above the kink.
    """
    steps, gaps, outer = np.diff(f), np.diff(x), [0, 1, -2, -1]
    with np.errstate(all="ignore"):
        slopes, reach = (steps / gaps)[..., outer], gaps[:, [1, -2]]
        steepest = np.fmax.reduce(abs(slopes), axis=2, initial=0)
        # Rounding a function's argument changes it by its slope times that rounding.
        noise = 16 * rounding() * (abs(f).max(axis=2) + abs(x).max(axis=1) * steepest)
        # A continuous function may rise like a square root, from its slope further out.
        root = np.fmax.reduce(abs(steps[..., [1, -2]]) / reach**0.5, axis=2, initial=0)
        is_jump = abs(steps) > (least + noise)[..., None] + 3 * root[..., None] * gaps**0.5
        is_jump[..., outer] = False
        bends = abs(np.diff(slopes))
        is_kink = bends[..., 1] > 4 * bends[..., ::2].max(axis=2) + noise / reach.min(axis=1)
        way = np.where(abs(slopes[..., 2]) < abs(slopes[..., 1]), 1, -1)
    return steps * is_jump, np.where(is_kink, way * bends[..., 1], 0)


def _narrowed(
    on: Callable[[np.ndarray], np.ndarray], sides: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Narrow the sides of each discontinuity around its largest step, to `width` or to rounding."""
    while (np.ptp(sides, axis=1) > np.maximum(width, rounding() * abs(sides).max(axis=1))).any():
        x = floats(np.linspace(sides[:, 0], sides[:, 1], _ZOOM, axis=1)).astype(float)
        sides = np.take_along_axis(x, abs(np.diff(on(x))).argmax(axis=1)[:, None] + [0, 1], axis=1)
    return sides

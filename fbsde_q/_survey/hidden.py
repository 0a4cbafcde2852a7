"""Find the small features that depend on several coordinates at once, by branch and bound.

A disc, an oblique wall or a moving spike has no place on any one axis. A cell may hide one if the
function's bounds there are much wider than its range at the corners. Such cells are halved until a
point shows the feature, which is then measured along the axes through that point.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._problem.sets import Box
from .enclosure import Unbounded
from .lines import NOTHING, Found, Span, bisected
from .parts import OTHER, Cells, Part, bit

# Every rough cell is halved _LEAST_DEPTH times, and one that may hide something _MOST_DEPTH times.
_LEAST_DEPTH, _MOST_DEPTH = 6, 20
_MOST_POINTS, _MOST_WITNESSES = 2**15, 256
_MOST_AXES = 5  # A cell takes 3 points along each axis.
# The bounds of a cell that hides nothing may exceed its range at the corners by this factor.
_LOOSENESS = 1.5
_CELLS_IN_A_CHORD = 8


def hidden(
    part: Part, states: Box, ends: np.ndarray, axes: Sequence[Span]
) -> tuple[dict[int, Found], Float[np.ndarray, "coordinates count"]]:
    """Find, by the row of each axis, the places and the cell widths that resolve such features.

    Also returns a point within each of them.
    """
    points, is_complete = witnesses_in(part, states, ends, axes)
    bits = part.slabs(states, ends, True, [x.row for x in axes])[1]
    findings = {x.row: [NOTHING._replace(is_complete=is_complete)] for x in axes}
    # The chords through a point near a curved edge are short, however large the region. So each
    # point first moves to the middle of its chords.
    for is_centred, axis in itertools.product((False, True), axes if points.size else ()):
        lines = np.stack([points, points])
        along = bisected(part, lines, bits, axis, functools.partial(_reads, bit(axis.row)))
        low, high = _chords(along, points[axis.row], axis.nodes)
        is_cut = np.isin(np.arange(len(low)), along.lines)
        points[axis.row] = np.where(is_cut, floats((low + high) / 2), points[axis.row])
        findings[axis.row].append(NOTHING._replace(places=along.places, widths=along.widths))
        if is_centred:
            chords = np.stack([low, high])[:, (axis.nodes[0] < low) & (high < axis.nodes[-1])]
            widths = np.tile(np.ptp(chords, axis=0), 2) / _CELLS_IN_A_CHORD
            findings[axis.row].append(NOTHING._replace(places=chords.ravel(), widths=widths))
    return {row: Found.joined(x) for row, x in findings.items()}, points


def witnesses_in(
    part: Part, states: Box, ends: np.ndarray, axes: Sequence[Span]
) -> tuple[Float[np.ndarray, "coordinates count"], bool]:
    """Find a point on each such feature, and tell whether the search was complete.

    Raises:
        Unbounded: the function is rough in more coordinates at once than can be searched.
    """
    slabs, bits = part.slabs(states, ends, True, [x.row for x in axes])
    whole = part.bounds(slabs, bits, _reads_several)
    if not (whole.switches.any() or whole.swing.any()):
        return np.zeros((len(bits), 0)), True
    if len(axes) > _MOST_AXES:
        raise Unbounded("many coordinates")
    if not np.bitwise_or.reduce(whole.reads, axis=None) & OTHER:
        slabs = slabs[..., :: len(part.examples)]
    return _witnesses(part, slabs, bits, axes)


def _reads(coordinate: np.uint64, reads: np.ndarray) -> np.ndarray:
    return reads & coordinate > 0


def _reads_several(reads: np.ndarray) -> np.ndarray:
    return np.bitwise_count(reads) > 1


def _witnesses(
    part: Part, slabs: Cells, bits: np.ndarray, axes: Sequence[Span]
) -> tuple[Float[np.ndarray, "coordinates count"], bool]:
    """Find points at which the function is far outside its range at the corners of their cell.

    Also tells whether every cell that might hide a feature was followed to the end.
    """
    lattice = np.array([*itertools.product((0, 0.5, 1), repeat=len(axes))]).T
    is_corner, halves = (lattice != 0.5).all(axis=0), lattice[:, (lattice < 1).all(axis=0)]
    # A cell is a slab, and a cube of this side in the shares of each axis's nodes.
    slab, start, side = np.arange(slabs.shape[-1]), np.zeros((len(axes), slabs.shape[-1])), 1.0
    witnesses, is_complete = [np.zeros((len(bits), 0))], True

    def at(share: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.interp(share, np.linspace(0, 1, len(values)), values)

    def placed(base: np.ndarray, shares: np.ndarray) -> np.ndarray:
        spread = np.repeat(base[:, :, None], shares.shape[-1], axis=-1)
        for axis, share in zip(axes, shares, strict=True):
            spread[axis.row] = floats(at(share, axis.nodes))
        return spread

    for depth in range(_MOST_DEPTH):
        shares = start[..., None] + side * lattice[:, None]
        pairs = zip(axes, shares, strict=True)
        least = np.max([axis.least_at(at(x, axis.nodes)).min(axis=1) for axis, x in pairs], axis=0)
        cells = np.stack([placed(slabs[k][:, slab], shares[..., [-k]])[..., 0] for k in (0, 1)])
        bounds = part.bounds(cells, bits, _reads_several)
        is_rough = bounds.switches.any(axis=0) | (part.effect(bounds.swing) > least)
        (rough,) = np.nonzero(is_rough & (part.effect(bounds.width) > least))
        if not len(rough):
            break
        points = placed(cells.mean(axis=0)[:, rough], shares[:, rough])
        flat = points.reshape(len(points), -1)
        values = part.bounds(np.stack([flat, flat]), bits, np.zeros_like).low
        values = values.reshape(-1, *points.shape[1:])
        with np.errstate(invalid="ignore"):
            spread = np.ptp(values[..., is_corner], axis=-1)
            unseen = part.effect(bounds.width[:, rough] - _LOOSENESS * spread) / least[rough]
            excess = _excess(values, is_corner, bounds.switches[:, rough, None])
            surprise = part.effect(excess) / least[rough, None]
        (shown,) = np.nonzero(surprise.max(axis=1) > 1)
        witnesses.append(points[:, shown, surprise[shown].argmax(axis=1)])
        kept = np.argsort(-unseen, kind="stable")[: _MOST_POINTS // lattice.size]
        is_complete &= (unseen > 1).sum() <= len(kept)
        rough = rough[kept[(unseen[kept] > 1) | (depth < _LEAST_DEPTH)]]
        start = (start[:, rough, None] + side * halves[:, None]).reshape(len(axes), -1)
        slab, side = slab[rough].repeat(halves.shape[1]), side / 2
        if not len(slab):
            break
    points = np.unique(np.hstack(witnesses), axis=1)
    return points[:, :: 1 + points.shape[1] // _MOST_WITNESSES], is_complete


def _excess(values: np.ndarray, is_corner: np.ndarray, switches: np.ndarray) -> np.ndarray:
    """Measure how far each value lies outside the range at its cell's corners, less that range.

    A small feature may lie on a corner. So in a cell that `switches`, a corner is left out of the
    range against which it is measured.
    """
    corners, is_apart = np.sort(values[..., is_corner])[..., None], is_corner & switches
    low, high = (
        np.where(is_apart & (values == corners[:, :, k]), corners[:, :, j], corners[:, :, k])
        for k, j in ((0, 1), (-1, -2))
    )
    return np.maximum(low - values, values - high) - (high - low)


def _chords(findings: Found, x: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest switch on either side of each line's `x`, or else the end of the axis."""
    low, high = np.full(len(x), nodes[0]), np.full(len(x), nodes[-1])
    below, above = (
        findings.brackets[:, 1] < x[findings.lines],
        findings.brackets[:, 0] > x[findings.lines],
    )
    np.maximum.at(low, findings.lines[below], findings.brackets[below, 1])
    np.minimum.at(high, findings.lines[above], findings.brackets[above, 0])
    return low, high

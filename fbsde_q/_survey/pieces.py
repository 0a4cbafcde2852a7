"""Cuts of a box of actions into pieces, so that separate peaks are climbed separately.

A scan ranks two peaks by its own points, which may lie far below the top of one. The plainest case
is a fixed cost: doing nothing beats every point of the scan, but not the best action between them.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from .._arrays import floats, rounding
from .._problem.choices import Choices
from .._problem.sampler import Sampler
from .._problem.sets import Box
from .features import Features
from .lines import Span
from .parts import sampled
from .scales import Scales

_LINES, _POINTS = 16, 64
_ROUNDINGS = 32  # A smaller bend may be noise.
_RESOLVED = 1.5  # The first scan resolves a stretch that is so many of its cells long.

Cuts = Float[np.ndarray, "count 2"]  # Where one piece ends, and where the next begins.


def pieces_of(
    sampler: Sampler, scales: Scales, spans: Sequence[Span], features: Sequence[Features]
) -> Float[np.ndarray, "count 2 continuous"] | None:
    """Cut at the discontinuities, and at the inflections that a scan may step over."""
    choices, by_axis = Choices.of(sampler.problem.actions), []
    for j, span in enumerate(spans):
        scan, own = np.unique(choices.blocks[0, j]), features[span.row]
        jumps = _discontinuities(sampler, scales, span, own)
        bends = _inflections(sampler, scales, span, scan, np.append(jumps, own.places))
        # An axis has no more pieces than the first scan has points.
        cuts = _filled(sampler, scales, span, _thinned(jumps, len(scan) - 1))
        is_new = ~((bends[:, :1] <= cuts[:, 1]) & (cuts[:, 0] <= bends[:, 1:])).any(axis=1)
        places = _thinned(_one_in_each(bends[is_new]), max(len(scan) - 1 - len(cuts), 0) // 2)
        ends = np.concatenate([scan[[0, -1]], cuts, places, places], axis=None)
        by_axis.append(np.sort(ends.clip(*scan[[0, -1]])).reshape(-1, 2))
    pieces = np.array([*itertools.product(*by_axis)]).swapaxes(1, 2)
    return pieces if len(pieces) > 1 else None


def _discontinuities(sampler: Sampler, scales: Scales, span: Span, features: Features) -> Cuts:
    """List the jumps. A value that is special by itself has one on each side."""
    low, high = features.switches.T
    halves = np.column_stack([low, features.centres, features.centres, high]).reshape(-1, 2)
    if not len(halves := _thinned(halves, 2 * _POINTS)):
        return halves
    f = _on_lines(sampler, scales, span.row, halves.ravel())
    return halves[(abs(f[:, 1::2] - f[:, ::2]) > _noise(f[:, ::2], span)).any(0)]


def _filled(sampler: Sampler, scales: Scales, span: Span, cuts: Cuts) -> Cuts:
    """Make a piece of the actions within a cut, if a function varies among them.

    Only a cut that ends at zero holds any. A low power of the action is far from 0 there.
    """
    (k,) = np.nonzero((cuts == 0).any(axis=1))
    if not len(k):
        return cuts
    outer = cuts[k].sum(axis=1)
    inner = np.sign(outer) * np.finfo(floats(0).dtype).tiny ** 0.75
    f = _on_lines(sampler, scales, span.row, np.column_stack([inner, outer]).ravel())
    varies = (abs(f[:, 1::2] - f[:, ::2]) > _noise(f[:, ::2], span)).any(axis=0)
    parts = [np.sort(np.outer(x[varies], y)) for x, y in ((inner, [0, 1]), (outer, [1, 1]))]
    return np.vstack([np.delete(cuts, k[varies], axis=0), *parts])


def _inflections(
    sampler: Sampler, scales: Scales, span: Span, scan: np.ndarray, rough: np.ndarray
) -> Cuts:
    """Bracket the changes between convex and concave that bound a short stretch, on some lines."""
    idle, shares = np.clip(0, scan[0], scan[-1]), np.geomspace(1e-10, 1, _POINTS)
    even = np.interp(np.linspace(0, len(scan) - 1, _POINTS), range(len(scan)), scan)
    near = idle + np.outer(scan[[0, -1]] - idle, shares)
    marked = _thinned(np.sort(rough), 2 * _POINTS)
    x = np.unique(floats(np.concatenate([even, near, marked], axis=None))).astype(float)
    f = _on_lines(sampler, scales, span.row, x)
    f = np.where(f == 0, np.nan, f)[np.ptp(f, axis=1) > 0]  # A pole is sampled as 0.
    bends = f[:, :-2] + (f[:, 2:] - f[:, :-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2]) - f[:, 1:-1]
    noise = _noise(abs(f[:, :-2]) + abs(f[:, 2:]), span)
    found = [np.zeros((0, 2))]
    for signs in np.unique(np.where(abs(bends) > noise, np.sign(bends), 0), axis=0):
        places, signs = x[1:-1][signs != 0], signs[signs != 0]
        brackets = np.column_stack([places[:-1], places[1:]])[signs[:-1] != signs[1:]]
        middles = brackets.mean(axis=1)
        stretches = np.diff(middles, prepend=scan[0], append=scan[-1])
        cells = np.diff(scan)[np.searchsorted(scan[1:-1], middles)]
        found.append(brackets[np.minimum(stretches[:-1], stretches[1:]) < _RESOLVED * cells])
    return np.vstack(found)


def _on_lines(sampler: Sampler, scales: Scales, row: int, x: np.ndarray) -> np.ndarray:
    """Sample along one action. On half of the lines the others are idle, as a fixed cost needs."""
    lines, actions = sampler.draw(_LINES), sampler.problem.actions
    assert isinstance(actions, Box)
    lines[1 + sampler.n :, ::2] = np.clip(0, actions.low, actions.high)[:, None]
    points = np.repeat(lines[..., None], len(x), axis=2)
    points[row] = x
    return sampled(sampler, scales, points).reshape(-1, len(x))


def _noise(f: np.ndarray, span: Span) -> np.ndarray:
    return _ROUNDINGS * rounding() * abs(f) + span.least.min()


def _one_in_each(brackets: Cuts) -> np.ndarray:
    """Choose the fewest places so that each bracket holds one."""
    places: list[float] = []
    for low, high in brackets[np.argsort(brackets[:, 1])]:
        if not places or low > places[-1]:
            places.append(high)
    return np.array(places)


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.unique(np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int))]

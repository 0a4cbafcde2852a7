"""Estimate the weighted maximum of a function of many states, by sampling and line searches.

Errors along many axes add up only at a few points, which random sampling misses. The search
therefore scans each axis through the worst samples, and then combines the best moves along the
axes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._spaces.train import Function, Trains, combination
from .recursion import UNSAMPLED

# The lines pass through this many of the worst samples, and this many others.
_WORST, _OTHERS = 3, 2
_CUTS = 4  # The test points per cell on a line. A kink may lie anywhere in a cell.
_SAMPLES = 2**10

# Maps an axis and positions on it to the probability that the process reaches each position.
Importance = Callable[[int, np.ndarray], np.ndarray]


class Sample(NamedTuple):
    points: Float[np.ndarray, "count n+1"]  # The state, and then the index of an action.
    chance: Float[np.ndarray, " count"]

    @staticmethod
    def of_box(space: Trains, actions: int, count: int, rng: np.random.Generator) -> "Sample":
        s = np.vstack([space.box._draw(rng, count // 3, share) for share in (0, 0.3, 0.8)])
        return Sample(np.column_stack([s, rng.integers(actions, size=len(s))]), np.ones(len(s)))

    def __add__(self, other: "Sample") -> "Sample":  # type: ignore[override]
        return Sample(*map(np.concatenate, zip(self, other, strict=True)))

    def at(self, index: np.ndarray | slice) -> "Sample":
        return Sample(self.points[index], self.chance[index])

    def weighted(self, function: Function) -> np.ndarray:
        return self.chance * function(self.points[:, :-1], self.points[:, -1].astype(int))


class Peak(NamedTuple):
    height: float
    worst: Sample  # The points with the largest values, in decreasing order.
    sampled: np.ndarray  # The weighted absolute values at the given sample.
    # For each axis and cell, the function's largest distance from its chord across the cell.
    bumps: list[np.ndarray]

    def plus(self, other: "Peak") -> "Peak":
        """Bound the peak of the sum of two functions that were searched from the same sample."""
        lower, higher = sorted((self, other), key=lambda x: x.height)
        sampled, bumps = self.sampled + other.sampled, list(map(np.add, self.bumps, other.bumps))
        return Peak(self.height + other.height, higher.worst + lower.worst, sampled, bumps)


def peak(
    function: Function, space: Trains, actions: int, sample: Sample, importance: Importance
) -> Peak:
    sampled = abs(sample.weighted(function))
    anchors = np.append(np.argsort(-sampled)[:_WORST], np.arange(_OTHERS))
    start, n = sample.at(anchors), len(space.splines)
    lines = [
        np.interp(np.arange(_CUTS * (len(x.edges) - 1) + 1) / _CUTS, range(len(x.edges)), x.edges)
        for x in space.axes
    ]
    lines.append(np.arange(actions))
    # The probability of reaching each point of a line, relative to the line's starting point.
    odds = [
        importance(i, x) / np.maximum(importance(i, start.points[:, i, None]), 1e-30)
        for i, x in enumerate(lines[:n])
    ]
    odds = [np.minimum(x, 1) for x in (*odds, np.ones((len(anchors), actions)))]
    axis = np.repeat(np.arange(n + 1), [len(x) for x in lines])
    moved = np.where(
        axis[:, None] == np.arange(n + 1), np.hstack(lines)[:, None], start.points[:, None]
    )
    values = Sample(moved.reshape(-1, n + 1), start.chance.repeat(len(axis))).weighted(function)
    by_axis = np.split(values.reshape(len(anchors), -1), np.flatnonzero(np.diff(axis)) + 1, axis=1)
    bumps = [_bumps(x, odd) for x, odd in zip(by_axis[:n], odds, strict=False)]
    # Combine moves only inside the box. Outside it, a product of per-axis probabilities would count
    # corners that no path reaches.
    ends = zip(lines, space.box.low, space.box.high, strict=False)
    in_box = [*(np.isclose(x, x.clip(low, high)) for x, low, high in ends), True]
    alone = Sample(moved.reshape(-1, n + 1), (start.chance[:, None] * np.hstack(odds)).ravel())
    tried = start + alone.at(np.argsort(-abs(values * np.hstack(odds).ravel()))[:1])
    for sign in (1, -1):
        heights = [
            np.where(keeps, sign * x, -np.inf) for x, keeps in zip(by_axis, in_box, strict=True)
        ]
        tops = np.transpose([x[y.argmax(axis=1)] for x, y in zip(lines, heights, strict=True)])
        # From each starting point, try its best move, its best two together, and so on.
        order = np.argsort(-np.transpose([x.max(axis=1) for x in heights])).argsort()
        points = np.where(
            order[:, None] <= np.arange(n + 1)[:, None], tops[:, None], start.points[:, None]
        )
        tried += Sample(points.reshape(-1, n + 1), start.chance.repeat(n + 1))
    sizes = abs(tried.weighted(function))
    order = np.argsort(-sizes)
    # Drop the one move that was free to leave the box, or later searches would drift into such a
    # corner.
    worst = tried.at(order[order != len(anchors)][: n + 1])
    return Peak(UNSAMPLED * float(sizes.max()), worst, sampled, bumps)


def _bumps(values: np.ndarray, odds: np.ndarray) -> Float[np.ndarray, " cells"]:
    cells, share = values[:, :-1].reshape(len(values), -1, _CUTS), np.arange(_CUTS) / _CUTS
    chords = (1 - share) * cells[..., :1] + share * values[:, _CUTS::_CUTS, None]
    return (odds[:, :-1].reshape(cells.shape) * abs(cells - chords)).max(axis=(0, 2))


def largest(function: Function, space: Trains, actions: int) -> float:
    """Estimate the sup norm of `function` over the box, with the safety factor `UNSAMPLED`."""

    def in_box(i: int, x: np.ndarray) -> np.ndarray:
        slack = 1e-6 * (space.box.high[i] - space.box.low[i])
        return (space.box.low[i] - slack <= x) * (x <= space.box.high[i] + slack) * 1.0

    sample = Sample.of_box(space, actions, _SAMPLES, np.random.default_rng(0))
    return peak(function, space, actions, sample, in_box).height


def distance(space: Trains, first: np.ndarray, second: np.ndarray) -> float:
    """Estimate the sup-norm distance between two tables of trains, over the box and all times."""

    def apart(*rows: np.ndarray) -> float:
        x, y = map(space.unpacked, rows)
        return largest(combination([(x, 1), (y, -1)]), space, len(x.last))

    return max(map(apart, first, second))

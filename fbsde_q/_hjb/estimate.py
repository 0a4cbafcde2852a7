"""The error of a march, by Richardson's comparison with coarser ones; and where it arises.

The grid is solved again with every other node, and then with every fourth on one axis at a time.
The changes give the error, its order and each axis's part in it. The coarse march also carries
bounds on what all those grids would share: see `step`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from .._arrays import along
from .._spaces.axis import Axis
from .._spaces.grid import decode
from .march import Marched

_SAFETY = 1.5
# The factor by which halving the cells is trusted to cut the error: order 1/3 to order 1.2. A
# higher order may show while a lower one is about to take over.
_LEAST_RATIO, _MOST_RATIO = 1.25, 2.3
_MOST_ROWS = 24  # That the indicators look at, with more than one state.

Index = tuple[Int[np.ndarray, " nodes"], ...]


class Change(NamedTuple):
    error: float
    shares: Float[np.ndarray, " axes"]  # Time comes first.
    order: float
    where: tuple[int, ...]  # The node of the largest change.


def richardson(
    wanted: Sequence[np.ndarray], fine: np.ndarray, coarse: Sequence[tuple[Index, np.ndarray]]
) -> Change:
    """From V on the whole grid, and on coarser ones with the nodes of those `Index`es.

    The first of `coarse` is halved on all axes, and the others once more on one axis each. `wanted`
    marks on each axis the nodes whose error counts.
    """

    def at(index: Index, values: np.ndarray, shared: Index) -> np.ndarray:
        return values[np.ix_(*map(np.searchsorted, index, shared))]

    def counted(index: Index) -> Index:
        return tuple(k[mask[k]] for k, mask in zip(index, wanted, strict=True))

    half, *quarters = coarse
    first = abs(fine[np.ix_(*counted(half[0]))] - at(*half, counted(half[0])))
    parts = np.array(
        [abs(at(*x, counted(x[0])) - at(*half, counted(x[0]))).max() for x in quarters]
    )
    common = counted(tuple(min(x, key=len) for x in zip(*(x[0] for x in quarters), strict=True)))
    second = abs(sum(at(*x, common) - at(*half, common) for x in quarters)).max()
    ratio = second / max(first.max(), 1e-300)
    # A change can be small by accident, or because those of two axes cancel.
    size = max(first.max(), parts.sum() / 5)
    error = _SAFETY * size / (np.clip(ratio, _LEAST_RATIO, _MOST_RATIO) - 1)
    place = np.unravel_index(first.argmax(), first.shape)
    where = tuple(int(k[j]) for k, j in zip(counted(half[0]), place, strict=True))
    shares = np.append(np.zeros(fine.ndim - len(parts)), parts + 1e-300)
    return Change(float(error), shares / shares.sum(), math.log2(max(ratio, 1e-9)), where)


def interpolation_error(
    values: np.ndarray, position: int, axis: Axis, known: np.ndarray
) -> np.ndarray:
    """At each node of an axis, the most by which the `known` nodes alone would miss `values`."""
    lines = np.moveaxis(values, position, 0)
    coarse = dataclasses.replace(axis, nodes=axis.nodes[known])
    guess = decode(lines[None, known], [coarse], 0, {0: coarse.locate(axis.nodes)})
    return abs(guess - lines).reshape(len(lines), -1).max(axis=1)


def truncation_shares(
    times: np.ndarray, axes: Sequence[np.ndarray], found: Marched, importance: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """For the time and each state, about how much of its error the cell at each node causes.

    That is the local truncation error, by divided differences, times how long the process stays.
    """
    n, shares = len(axes), []
    # The chance of getting to a place is spread over a length that grows with its distance.
    spans = [
        np.ptp(x[w == 1]) + abs(x - x.clip(*x[w == 1][[0, -1]]))
        for x, w in zip(axes, importance, strict=True)
    ]
    stay = [w * np.gradient(x) / span for x, w, span in zip(axes, importance, spans, strict=True)]
    weight = math.prod(along(x, i, n) for i, x in enumerate(stay))
    rows = np.unique(np.linspace(0, max(len(times) - 2, 0), _MOST_ROWS).round().astype(int))
    lengths = np.diff(np.append(times[rows], times[-1])) + (len(times) == 1)
    if len(times) > 1:
        thinned = (slice(None), *[slice(None, None, 1 if n == 1 else 3)] * n)
        third = _derivatives(times, found.values[thinned], 0, 3)[-1] * ~found.stops[thinned]
        shares.append(
            (third * weight[thinned[1:]]).reshape(len(times), -1).sum(axis=1)
            * np.gradient(times) ** 3
        )
    else:
        shares.append(np.zeros(1))
    v, goes_on = found.values[rows], along(lengths, 0, 1 + n) * ~found.stops[rows]
    for i, x in enumerate(axes):
        third, fourth = ((y * goes_on).sum(axis=0) for y in _derivatives(x, v, 1 + i, 4)[-2:])
        h, skew = (along(y, i, n) for y in (np.gradient(x), abs(np.gradient(np.gradient(x)))))
        drift, variance = abs(found.drift[i]), found.variance[i]
        local = third * (drift * h**2 / 3 + variance * skew / 6) + fourth * variance * h**2 / 24
        shares.append(np.nan_to_num(local * weight).sum(axis=tuple(j for j in range(n) if j != i)))
    return [ndimage.uniform_filter1d(x, 3).clip(0) for x in shares]


def _derivatives(x: np.ndarray, values: np.ndarray, position: int, most: int) -> list[np.ndarray]:
    """The sizes of those of order 1 to `most`, at the nodes."""
    found, lines = [], values
    for k in range(1, most + 1):
        lines = k * np.diff(lines, axis=position) / along(x[k:] - x[:-k], position, values.ndim)
        found.append(lines)
    nodes = np.arange(len(x))
    return [
        abs(y).take(nodes - k // 2, position, mode="clip")
        for k, y in enumerate(found[-2:], most - 1)
    ]

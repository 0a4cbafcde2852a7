"""Refinement indicators: the local truncation error, weighted by the adjoint solution.

The adjoint is the time that the process spends at each node, from starts all over the box. The
indicators only steer refinement, and are no part of the reported error.
"""

import numpy as np
from scipy import ndimage

from .._arrays import along
from .._spaces.grid import TensorGrid
from .backward import BackwardSolution

# The indicators use at least _FEWEST_ROWS time indices, or as many as hold _MOST_NUMBERS values. A
# front that moves further than its width between two of those times would be refined in patches.
_FEWEST_ROWS, _MOST_NUMBERS = 24, 1e5


def marginals(weight: np.ndarray) -> list[np.ndarray]:
    return [weight.sum(axis=tuple({*range(weight.ndim)} - {i})) for i in range(weight.ndim)]


def importance_of(weight: np.ndarray, grid: TensorGrid) -> tuple[np.ndarray, ...]:
    """Estimate the chance of reaching each node of each axis, by the time spent beyond the node."""
    chances = []
    for mass, (first, last) in zip(marginals(weight), grid.box, strict=True):
        chances.append(np.ones(len(mass)))
        chances[-1][:first], chances[-1][:last:-1] = mass[:first].cumsum(), mass[:last:-1].cumsum()
    return tuple(chances)


def truncation_shares(
    times: np.ndarray, grid: TensorGrid, solution: BackwardSolution, weight: np.ndarray
) -> list[np.ndarray]:
    """Estimate each cell's share of the error along its axis, for the time and each state."""
    n, local, smooth = len(grid.axes), [np.ones(1)], [np.ones(1)]
    count = max(_FEWEST_ROWS, int(_MOST_NUMBERS / weight.size))
    rows = np.unique(np.linspace(0, max(len(times) - 2, 0), count).round().astype(int))
    lengths = np.diff(np.append(times[rows], times[-1])) + (len(times) == 1)
    if len(times) > 1:
        thinned = (
            slice(None),
            *(slice(None, None, 1 if n == 1 or x.is_discrete else 3) for x in grid.axes),
        )
        third = _derivatives(times, solution.values[thinned], 0, 3)[-1] * ~solution.stops[thinned]
        smooth = [np.gradient(times) ** 3]
        local = [(third * weight[thinned[1:]]).reshape(len(times), -1).sum(axis=1) * smooth[0]]
    v, goes_on = (
        solution.values[rows],
        along(lengths, 0, 1 + n) * (solution.inside & ~solution.stops[rows]),
    )
    for i, (nodes, (first, last)) in enumerate(zip(grid.nodes, grid.box, strict=True)):
        x = np.asarray(nodes, float)
        if grid.axes[i].is_discrete:
            local, smooth = [*local, 0 * x], [*smooth, 0 * x]
            continue
        second, third, fourth = ((y * goes_on).sum(axis=0) for y in _derivatives(x, v, 1 + i, 4))
        h, skew = (along(y, i, n) for y in (np.gradient(x), abs(np.gradient(np.gradient(x)))))
        drift, variance = solution.motion[:2, i].sum(axis=0), solution.motion[2, i]
        error = third * (drift * h**2 / 3 + variance * skew / 6) + fourth * variance * h**2 / 24
        local.append(marginals(np.nan_to_num(error * weight))[i])
        # No higher derivative reveals the error that remains after the deferred correction.
        span = x[last] - x[first] + abs(x - x.clip(x[first], x[last]))
        left = second * (drift + variance / along(span, i, n)) * h**2 / along(span, i, n)
        smooth.append(marginals(np.nan_to_num(left * weight))[i])
    return [
        ndimage.uniform_filter1d(2 * x / (x.sum() or 1) + y / (y.sum() or 1), 3).clip(0)
        for x, y in zip(local, smooth, strict=True)
    ]


def _derivatives(x: np.ndarray, values: np.ndarray, position: int, most: int) -> list[np.ndarray]:
    """Estimate the absolute derivatives of orders 2 to `most`, by divided differences."""
    derivatives, lines, nodes = [], values, np.arange(len(x))
    for k in range(1, most + 1):
        lines = k * np.diff(lines, axis=position) / along(x[k:] - x[:-k], position, values.ndim)
        derivatives += [abs(lines).take(nodes - k // 2, position, mode="clip")] if k > 1 else []
    return derivatives

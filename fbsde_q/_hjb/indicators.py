"""Refinement indicators: the local truncation error, weighted by the adjoint solution.

The adjoint is the time that the process spends at each node, from starts all over the box. It is
computed on a thinned grid, for an upwind chain with the policy's mean drift and variance. The
indicators only steer refinement, and are no part of the reported error.
"""

import itertools
import math

import numpy as np
from jaxtyping import Float
from scipy import ndimage, sparse
from scipy.sparse import linalg

from .._arrays import along
from .._problem.sampler import Sampler
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .._survey.scales import Scales
from .backward import BackwardSolution

# The indicators use at least _FEWEST_ROWS time indices, or as many as hold _MOST_NUMBERS values. A
# front that moves further than its width between two of those times would be refined in patches.
_FEWEST_ROWS, _MOST_NUMBERS = 24, 1e5
_AT_ONCE = 100  # The rate of an impulse, as a multiple of the process's usual speed.
# The nodes on an axis of the adjoint's grid, by the number of continuous states.
_MOST_NODES = {1: 512, 2: 48, 3: 18}


def occupation(
    solution: BackwardSolution, grid: TensorGrid, scales: Scales, sampler: Sampler
) -> Float[np.ndarray, "*grid"]:
    """Compute the share of discounted time that the process spends in the cell of each node."""
    n, nodes = len(grid.axes), [np.asarray(x, float) for x in grid.nodes]
    if not (moving := sampler.problem.states._moving):
        return np.full(grid.shape, 1 / math.prod(grid.shape))
    counts = [
        min(k, _MOST_NODES[len(moving)]) if i in moving else k for i, k in enumerate(grid.shape)
    ]
    kept = [
        np.union1d(np.linspace(0, size - 1, count).round().astype(int), box)
        for size, count, box in zip(grid.shape, counts, grid.box, strict=True)
    ]
    shape, motion = (
        tuple(map(len, kept)),
        solution.motion[np.ix_(np.arange(3), np.arange(n), *kept)],
    )
    number, targets, rates = np.arange(math.prod(shape)).reshape(shape), [], []
    for i, step in itertools.product(moving, (-1, 1)):
        x, k = nodes[i][kept[i]], np.arange(shape[i]) + step
        gaps = np.pad(np.diff(x), 1, "edge")
        gap, width = along(gaps[1:] if step > 0 else gaps[:-1], i, n), along(np.gradient(x), i, n)
        targets.append(number.take(k, i, mode="clip" if grid.axes[i].period is None else "wrap"))
        rates.append((motion[int(step > 0), i] + motion[2, i] / (2 * width)) / gap)
    for rate, to in _jumps(solution, kept, nodes, scales, sampler):
        each = zip(grid.axes, nodes, kept, to, strict=True)
        nearest = [Axis(x[k], None, 0).locate(axis.wrap(y))[0] for axis, x, k, y in each]
        targets.append(number[*nearest])
        rates.append(rate)
    # Three implicit steps stand for a finite horizon.
    count = 1 if scales.horizon == math.inf else 3
    decay = max(scales.rate + count / scales.horizon, 1e-3 / scales.lifetime)
    entries = np.ravel([sum(rates) + decay, *(-x for x in rates)])
    places = np.ravel([number, *targets]), np.tile(number.ravel(), 1 + len(targets))
    solve = linalg.splu(sparse.csc_array((entries, places))).solve

    def start(i: int) -> np.ndarray:
        """Put mass over the box, and as much on its boundaries, from which paths go furthest."""
        (first, last), k = grid.box[i], kept[i]
        even = np.gradient(nodes[i][k]) * ((first <= k) & (k <= last))
        return along(even / even.sum() + np.isin(k, [first, last]) / 2, i, n)

    mass = np.ravel(math.prod(map(start, range(n))))
    steps = [mass := decay * solve(mass) for _ in range(count)]
    density = np.reshape(sum(steps), shape).clip(1e-300)
    for i, x in enumerate(nodes):
        density = density / along(np.gradient(x[kept[i]]), i, n)
        place = np.interp(x, x[kept[i]], np.arange(shape[i]))
        low, share = place.astype(int), along(place % 1, i, n)
        below, above = (density.take(low + k, i, mode="clip") for k in (0, 1))
        density = below ** (1 - share) * above**share * along(np.gradient(x), i, n)
    return density / density.sum()


def _jumps(
    solution: BackwardSolution,
    kept: list[np.ndarray],
    nodes: list[np.ndarray],
    scales: Scales,
    sampler: Sampler,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rates and destinations of jumps and impulses from the `kept` nodes, at t = 0."""
    if not sampler.model.terms:
        return []
    s = np.stack(np.meshgrid(*map(np.take, nodes, kept), indexing="ij"))
    a, impulses = (
        x[np.ix_(np.arange(len(x)), *kept)] for x in (solution.actions, solution.impulses)
    )
    points = np.vstack([0 * s[:1], s, a])
    there = sampler(points.reshape(len(points), -1))
    rates, moves = (
        np.nan_to_num(x).reshape(*x.shape[:-1], *s.shape[1:])
        for x in (there.jump_rate, there.jump_move)
    )
    at_once = np.full(s.shape[1:], _AT_ONCE * max(scales.speed, 1 / scales.lifetime))
    return [*zip(rates.clip(0), s + moves, strict=True), (at_once, impulses)]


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

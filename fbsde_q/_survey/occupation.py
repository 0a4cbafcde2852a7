"""The time that the process spends at each node, from starts all over the box.

It is computed on a thinned grid, for an upwind chain with the policy's mean drift and variance. It
steers the cut-off and the refinement, and is no part of the reported error.
"""

import itertools
import math
from typing import Protocol

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse import linalg

from .._arrays import along
from .._problem.sampler import Sampler
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .scales import Scales

_AT_ONCE = 100  # The rate of an impulse, as a multiple of the process's usual speed.
# The nodes on an axis of the chain, by the number of continuous states. The last serves for more.
_MOST_NODES = (512, 48, 18, 7, 2)


class Policy(Protocol):
    """What a policy does at each node."""

    @property
    def motion(self) -> Float[np.ndarray, "3 n *grid"]:
        """The means over time of the downward drift, the upward drift and the variance."""

    @property
    def actions(self) -> Float[np.ndarray, "m *grid"]:
        """The actions at time 0."""

    @property
    def impulses(self) -> Float[np.ndarray, "n *grid"]:
        """Where an impulse leads at time 0, or else the node itself."""


def occupation(
    policy: Policy, grid: TensorGrid, scales: Scales, sampler: Sampler
) -> Float[np.ndarray, "*grid"]:
    """Compute the share of discounted time that the process spends in the cell of each node."""
    n, nodes = len(grid.axes), [np.asarray(x, float) for x in grid.nodes]
    if not (moving := sampler.problem.states._moving):
        return np.full(grid.shape, 1 / math.prod(grid.shape))
    most = _MOST_NODES[min(len(moving), len(_MOST_NODES)) - 1]
    counts = [min(k, most) if i in moving else k for i, k in enumerate(grid.shape)]
    kept = [
        np.union1d(np.linspace(0, size - 1, count).round().astype(int), box)
        for size, count, box in zip(grid.shape, counts, grid.box, strict=True)
    ]
    shape, motion = (
        tuple(map(len, kept)),
        policy.motion[np.ix_(np.arange(3), np.arange(n), *kept)],
    )
    number, targets, rates = np.arange(math.prod(shape)).reshape(shape), [], []
    for i, step in itertools.product(moving, (-1, 1)):
        x, k = nodes[i][kept[i]], np.arange(shape[i]) + step
        gaps = np.pad(np.diff(x), 1, "edge")
        gap, width = along(gaps[1:] if step > 0 else gaps[:-1], i, n), along(np.gradient(x), i, n)
        targets.append(number.take(k, i, mode="clip" if grid.axes[i].period is None else "wrap"))
        rates.append((motion[int(step > 0), i] + motion[2, i] / (2 * width)) / gap)
    for rate, to in _jumps(policy, kept, nodes, scales, sampler):
        each = zip(grid.axes, nodes, kept, to, strict=True)
        nearest = [Axis(x[k], None, 0).locate(axis.wrap(y))[0] for axis, x, k, y in each]
        targets.append(number[*nearest])
        rates.append(rate)
    # Three implicit steps stand for a finite horizon.
    count = 1 if scales.horizon == math.inf else 3
    decay = max(scales.rate + count / scales.horizon, 1e-3 / scales.lifetime)
    rates = [rate * (to != number) for rate, to in zip(rates, targets, strict=True)]
    # Far out the rates may be so large that the decay would be lost to rounding.
    entries = np.ravel([(1 + 1e-14) * sum(rates) + decay, *(-x for x in rates)])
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
    policy: Policy,
    kept: list[np.ndarray],
    nodes: list[np.ndarray],
    scales: Scales,
    sampler: Sampler,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rates and destinations of jumps and impulses from the `kept` nodes, at t = 0."""
    if not sampler.model.terms:
        return []
    s = np.stack(np.meshgrid(*map(np.take, nodes, kept), indexing="ij"))
    a, impulses = (x[np.ix_(np.arange(len(x)), *kept)] for x in (policy.actions, policy.impulses))
    points = np.vstack([0 * s[:1], s, a])
    there = sampler(points.reshape(len(points), -1))
    rates, moves = (
        np.nan_to_num(x).reshape(*x.shape[:-1], *s.shape[1:])
        for x in (there.jump_rate, there.jump_move)
    )
    at_once = np.full(s.shape[1:], _AT_ONCE * max(scales.speed, 1 / scales.lifetime))
    return [*zip(rates.clip(0), s + moves, strict=True), (at_once, impulses)]

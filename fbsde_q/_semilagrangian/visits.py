"""Where the process goes under the policy of a sweep, and so how much an error there matters."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._error.truncation import LIKELY, Truncation
from .._problem.sampler import Sampler
from .._spaces.grid import TensorGrid
from .._survey.occupation import occupation
from .._survey.scales import Scales
from .estimate import Estimate

_MOST_ROWS = 8  # The time indices that stand for a whole sweep.


class _Policy(NamedTuple):
    motion: np.ndarray
    actions: np.ndarray
    impulses: np.ndarray


def visits(
    sampler: Sampler, grid: TensorGrid, times: np.ndarray, policies: np.ndarray
) -> Float[np.ndarray, "*grid"]:
    """Compute the share of its time that the process spends at each node, under the `policies`."""
    s, motions = np.asarray(grid.points).T, []
    for t, a in zip(times, policies, strict=True):
        sample = sampler(np.vstack([t + 0 * s[0], s, a.reshape(len(a), -1)]))
        variance = (sample.diffusion.astype(float) ** 2).sum(axis=1)
        motions.append(np.nan_to_num([-sample.drift, sample.drift, variance], posinf=0).clip(0))
    motion = np.mean(motions, axis=0).reshape(3, -1, *grid.shape)
    policy = _Policy(motion, policies[0], s.reshape(-1, *grid.shape))
    return occupation(policy, grid, Scales.of(sampler), sampler)


def spread_rows(rows: np.ndarray) -> np.ndarray:
    return np.unique(rows[np.linspace(0, len(rows) - 1, _MOST_ROWS).round().astype(int)])


def weights_of(sampler: Sampler, swept: Estimate, truncation: Truncation) -> list[np.ndarray]:
    """Return, by axis, the share of an error at each node that reaches the box.

    The pilot paths give it, unless the far field has found that the value lies beyond them.
    """
    mesh = swept.scheme.mesh
    weights = [truncation.importance(i, x) for i, x in enumerate(mesh.space.nodes)]
    if not truncation.sides:
        return weights
    rows = spread_rows(np.arange(len(swept.policies)))
    mass = visits(sampler, mesh.grid, mesh.times[rows], swept.policies[rows])
    sizes = abs(np.nan_to_num(swept.iterates.values[rows], neginf=0)).max(axis=0)
    # A place where V is far larger than in the box must be as much rarer.
    largest = sizes[mesh.grid.in_box].max() or 1.0
    for i, (first, last) in enumerate(mesh.box):
        others = tuple(np.delete(np.arange(mass.ndim), i))
        share, chance = mass.sum(axis=others), np.ones(mesh.shape[i])
        below, above = share[: first + 1].cumsum(), share[last:][::-1].cumsum()[::-1]
        chance[: first + 1], chance[last:] = below / below[-1], above / above[0]
        chance = np.minimum(chance, largest / sizes.min(axis=others).clip(largest))
        weights[i] = np.where(weights[i] < np.exp(-LIKELY), chance, weights[i])
    return weights

"""A Markov chain between neighbouring nodes, which preconditions the evaluation of a policy.

The chain has the discount of one Bellman step, and the mean and the variance of its move along each
axis. They are measured in nodes, by applying the step P to 1, to the index and to its square. For a
diffusion with generator -A, (1 + 1 / A) (1 - exp(-A)) lies between 1 and 1.3, whatever the cells.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from .._arrays import along, rounding
from .._spaces.grid import TensorGrid
from .scheme import Mesh

# The incomplete factors hold so many times the matrix's entries, but not more than the second
# number in all. A larger chain keeps only its diagonal.
_FILL, _MOST_ENTRIES = 10, 10**7


class Surrogate(NamedTuple):
    inverse: Callable[[np.ndarray], np.ndarray] = np.asarray  # About that of 1 + `damping` - P.
    damping: Any = 0.0  # An extra discount at each node.

    @staticmethod
    def of(transition: Callable[[Any], Any], mesh: Mesh, damping: float = 0.0) -> "Surrogate":
        """Fit the chain. The `damping` is a share of the chance that a step leaves its node."""
        if not isinstance(mesh.space, TensorGrid):
            return Surrogate(damping=damping)
        shape, size = mesh.shape, math.prod(mesh.shape)
        kept, number = np.nan_to_num(transition(np.ones(shape))), np.arange(size).reshape(shape)
        links = [
            (number.take(np.arange(shape[i]) + step, i, mode="clip"), rate)
            for i in range(len(shape))
            for step, rate in zip((-1, 1), _rates(transition, kept, i), strict=True)
        ]
        rates = [rate * (to != number) for to, rate in links]
        moving, lost = sum(rates), abs(1 - kept)
        least = rounding() ** 0.5
        extra = damping * np.clip(moving + lost, least, 1)
        own = moving + np.maximum(lost + extra, least * np.clip(moving, least, 1))
        if _FILL * size * (1 + len(links)) > _MOST_ENTRIES:
            return Surrogate(lambda y: y + y / own, extra)
        places = np.tile(number.ravel(), 1 + len(links)), np.ravel([number, *(x for x, _ in links)])
        entries = np.ravel([own / own, *(-x / own for x in rates)])
        factors = linalg.spilu(
            sparse.csc_array((entries, places)),
            drop_tol=least,
            fill_factor=_FILL,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
        )
        return Surrogate(lambda y: y + factors.solve((y / own).ravel()).reshape(shape), extra)


def _rates(transition: Callable[[Any], Any], kept: np.ndarray, i: int) -> list[np.ndarray]:
    """Return the rates down and up axis `i`. They are upwind where the mean outweighs the noise."""
    k = along(np.arange(kept.shape[i]) - kept.shape[i] / 2, i, kept.ndim) + np.zeros(kept.shape)
    first, second = (np.nan_to_num(transition(x)) for x in (k, k**2))
    mean = first - k * kept
    square = second - 2 * k * first + k**2 * kept
    variance = np.maximum(square - mean**2, abs(mean))
    return [(variance - mean) / 2, (variance + mean) / 2]

"""The error from a better policy that every grid misses.

A coarse grid may undervalue a far place so much that its policy never goes there. Then the grids
agree in the box, and all are wrong. So the half grid is solved once more, with the right to stop
far away for the most that V may be there. Whatever that adds in the box counts as error.
"""

from collections.abc import Sequence

import numpy as np

from .._arrays import along

MISSED = "policy"  # The name of the term.
# A smaller change between the grids, as a multiple of the error, is within Richardson's estimate.
_DOUBTFUL = 10


def hopeful_payoff(
    fine: np.ndarray, half: np.ndarray, asked: Sequence[np.ndarray], error: float
) -> np.ndarray | None:
    """Return the most that V may be where it is in doubt, and -inf elsewhere.

    The arrays are by time and node of the half grid. Return None if V is nowhere in doubt.
    """
    change, is_asked = abs(fine - half), np.ones(half.shape, bool)
    for i, mask in enumerate(asked):
        is_asked &= along(mask, 1 + i, half.ndim)
    is_doubtful = (change > _DOUBTFUL * error) & ~is_asked
    return np.where(is_doubtful, half + 2 * change, -np.inf) if is_doubtful.any() else None

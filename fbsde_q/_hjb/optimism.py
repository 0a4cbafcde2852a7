"""The error from a better policy that every grid misses.

A coarse grid may undervalue a far place so much that its policy never goes there. Then the grids
agree in the box, and all are wrong. So the half grid is solved once more, with the right to stop
far away for the most that V may be there. Whatever that adds in the box counts as error.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .._arrays import outer_product

MISSED = "policy"  # The name of the term.
# A smaller change between the grids, as a multiple of the error, is within Richardson's estimate.
_DOUBTFUL = 10
_NEAR = 9  # The nodes within two cells of the quarter grid, on either side.


def hopeful_payoff(
    fine: np.ndarray,
    half: np.ndarray,
    asked: Sequence[np.ndarray],
    moving: Sequence[int],
    error: float,
) -> np.ndarray | None:
    """Return the most that V may be where it is in doubt, and -inf elsewhere.

    V on the `fine` grid and on the `half` grid are given by time and node of the second. Return
    None if V is nowhere in doubt.
    """
    change = abs(fine - half)
    is_doubtful = (change > _DOUBTFUL * error) & (outer_product(asked) == 0)
    if not is_doubtful.any():
        return None
    # Beside a pole or a dead end the change is vast, but V is no better there than nearby.
    nearby = ndimage.maximum_filter(np.maximum(fine, half), _NEAR, axes=[1 + i for i in moving])
    return np.where(is_doubtful, np.minimum(half + 2 * change, nearby), -np.inf)

"""Far prizes: the peaks of V, and the rims of its plateaus, that are higher than V at the box.

The far field's cells are wide, so it may undervalue a prize or overstate the cost of getting there.
The real grid must hold each prize that would pay at twice its height. That grid then decides.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from .._arrays import outer_product

NEAR = 2  # A node is compared with those within so many cells.
_FLAT = 4  # At a prize, V falls to one side by this many times what it rises to the other.


def doubled_prizes(
    values: Float[np.ndarray, "times *grid"],
    in_box: Sequence[np.ndarray],
    is_kept: Sequence[np.ndarray],
    moving: Sequence[int],
    least: float,
) -> Float[np.ndarray, "times *grid"]:
    """Return V with each prize twice as high above the box, and -inf at all other nodes.

    For each node of each axis, `in_box` numbers the nearest node of the box, and `is_kept` tells
    whether the real grid may hold it. A prize that is lower than `least` is ignored.
    """
    height = values - values[np.ix_(np.arange(len(values)), *in_box)]
    near = {"size": 2 * NEAR + 1, "axes": [1 + i for i in moving], "mode": "nearest"}
    rise = ndimage.maximum_filter(values, **near) - values
    fall = values - ndimage.minimum_filter(values, **near)
    is_prize = outer_product(is_kept) & (_FLAT * rise < fall) & (np.minimum(fall, height) > least)
    return np.where(is_prize, values + height, -np.inf)

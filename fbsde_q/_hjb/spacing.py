"""Nodes along one axis, placed by equidistribution, with two coarser grids nested among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from .._arrays import floats, rounding
from .._spaces.placement import CellCount, graded

# The largest factors by which one refinement narrows a cell, and widens it.
_FINER, _COARSER = 16, 1.5
# A share of the box. If an axis holds zero, a nearer node gets the rounding of one this far away.
NEAREST = 1e-9


class Nested(NamedTuple):
    """The nodes `x`, and how many halvings of the grid each node survives: 0, 1 or 2."""

    x: np.ndarray
    depth: Int[np.ndarray, " nodes"]
    is_corner: Any = True  # The nodes that every coarser grid must keep.

    def coarse(self, halvings: int) -> Int[np.ndarray, " fewer"]:
        return np.flatnonzero(self.depth >= halvings)

    @property
    def widths(self) -> np.ndarray:
        """Return the width of the wider of the two cells beside each node."""
        gaps = np.diff(self.x)
        return np.maximum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1]))


def nested(
    corners: np.ndarray,
    x: np.ndarray,
    widths: np.ndarray,
    gradation: Callable[[np.ndarray], Any],
    periodic: bool = False,
    least: float = 32,
    size: float | None = None,
) -> Nested:
    """Place nodes at all the `corners`, and between them at most about `widths` apart at `x`.

    The width may grow with distance at the rate `gradation(x)`, and is at least `least` units of
    rounding. Two corners that are almost within rounding of each other get no nodes between them.
    `size` is the width of the box, if the axis goes on past it.
    """
    corners = np.unique(floats(corners)).astype(float)
    lengths, span = np.diff(corners), np.ptp(corners)
    nearest, size = NEAREST * (corners[0] <= 0 <= corners[-1]), size or span
    sizes = np.maximum(abs(corners[1:]), abs(corners[:-1])).clip(nearest * size)
    is_whole = lengths > 256 * rounding() * sizes
    x = np.concatenate([x, corners[:-1][is_whole], corners[1:][is_whole], corners])
    quarters = lengths[is_whole] / 4
    widths = np.concatenate([widths, quarters, quarters, np.full(len(corners), span)])
    order = np.lexsort([widths, x])
    order = order[(corners[0] <= x[order]) & (x[order] <= corners[-1])]
    order = order[np.append(True, np.diff(x[order]) > 0)]
    x = x[order]
    finest = least * rounding() * abs(x).clip(nearest * lengths.min(where=is_whole, initial=size))
    h = np.maximum(graded(x, np.maximum(widths[order], finest), periodic, gradation(x)), finest)
    cells = CellCount.of(x, h)
    counts = 4 * np.ceil(np.diff(cells.up_to(corners)) / 4 - 1e-6).clip(1)
    nodes, k = cells.divided(corners, np.where(is_whole, counts, 1).astype(int))
    return Nested(floats(nodes).astype(float), (k % 2 == 0) * (1 + (k % 4 == 0)), k == 0)


def equidistributed(widths: np.ndarray, shares: np.ndarray, cut: float, order: float) -> np.ndarray:
    """Find the widths that cut an error by the factor `cut` with the fewest cells.

    The cell at each node causes its share of the error, which scales as its width to the power
    `order`.
    """
    shares = shares + shares.max() * 1e-12 + 1e-300
    ideal = (shares / shares.max()) ** (-1 / (order + 1))
    scales = np.geomspace(1 / _FINER, _COARSER, 24)
    errors = (scales[:, None] * ideal).clip(1 / _FINER, _COARSER) ** order @ shares / shares.sum()
    scale = np.exp(np.interp(-math.log(cut), np.log(errors), np.log(scales)))
    return widths * (scale * ideal).clip(1 / _FINER, _COARSER)

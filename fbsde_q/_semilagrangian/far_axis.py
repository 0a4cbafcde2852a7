"""An axis that goes on into the far field, where its cells are too wide for cubic interpolation."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray
from .._spaces.axis import Axis, Stencil


class FarAxis(Axis):
    """Between its two `inner` nodes this is a grid's own axis. Beyond them it is linear.

    A step is then monotone in the far field, so no policy can profit from an overshoot there.
    """

    inner: tuple[int, int] = eqx.field(static=True)

    @property
    def far_cells(self) -> Float[np.ndarray, " size"]:
        """Return the mean width of the two cells at each far node, and 0 at the other nodes."""
        cells = np.gradient(np.asarray(self.nodes))
        cells[self.inner[0] : self.inner[1] + 1] = 0
        return cells

    def locate(self, x: AnyArray, move: AnyArray | None = None) -> Stencil:
        (low, high), degree = self.inner, self.degree
        first, weights = Axis(self.nodes[low : high + 1], None, degree).locate(x, move)
        below, (left, right) = self.linear.locate(x, move)
        is_far, start = (below < low) | (below >= high), below.clip(max=self.size - 1 - degree)
        chord = widened(below - start, left, right, degree)
        pairs = zip(chord, weights, strict=True)
        return np.where(is_far, start, low + first), [np.where(is_far, *pair) for pair in pairs]


def widened(offset: AnyArray, left: AnyArray, right: AnyArray, degree: int) -> list[AnyArray]:
    """Write the two weights of a chord as those of a wider stencil, from its node `offset` on."""
    return [(offset == j) * left + (offset == j - 1) * right for j in range(degree + 1)]


def shortened(moves: AnyArray, cells: AnyArray) -> AnyArray:
    """Shorten the moves of a noise, so that linear interpolation leaves their variance as it is.

    Within one cell, the stage is then the Markov chain of Kushner and Dupuis.
    """
    size: Any = abs(moves)  # mypy cannot type `abs` of either kind of array.
    return moves * (size / (size.clip(min=cells) + (size == 0)))

"""The hierarchical functions of one axis, as tables that evaluate them."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from .._arrays import Array, Record, namespace, search, take

# Small enough that a complex step gives the derivative to rounding, as a share of the box.
_STEP = 1e-9


class Line(Record):
    """Functions whose supports do not overlap share a slot, so a point has one function a slot.

    The `breaks` cut the axis into cells, of which the first and the last have no end. In a cell
    each function is a polynomial of low degree or, if it is spectral, a sum of modes.
    """

    breaks: Float[Array, " cells-1"]
    origins: Float[Array, " cells"]
    widths: Float[Array, " cells"]
    powers: Float[Array, "degree+1 cells slots"]  # Of the share of the cell.
    branches: Int[Array, "cells slots"]  # Which child of its parent each function is.
    modes: Float[Array, "functions modes"] | None
    spectral: Int[Array, "cells slots"] | None  # The row of `modes`. Row 0 is zero.
    wraps: bool = eqx.field(static=True)
    is_log: bool = eqx.field(static=True)

    def __call__(self, x: Float[Array, " b"], slope: bool = False) -> tuple[Array, Array]:
        """The branch, and the value or the slope, of each slot. Both have shape (slots, b)."""
        xp, y = namespace(self, x), self.warped(self.wrapped(x))
        cell = search(self.breaks[:-1], y) + (y > self.breaks[-1])
        width = take(self.widths, cell)
        share = (y - take(self.origins, cell)) / width
        values = self._values(cell, share + 1j * _STEP if slope else share)
        if slope:
            values = values.imag / (_STEP * width * (x if self.is_log else 1))
        return xp.transpose(take(self.branches, cell)), values

    def wrapped(self, x: Array) -> Array:
        if not self.wraps:
            return x
        low, period = self.breaks[0], self.breaks[-1] - self.breaks[0]
        return x - period * namespace(self, x).floor((x - low) / period)

    def warped(self, x: Array) -> Array:
        xp = namespace(self, x)
        return xp.log(xp.maximum(x, np.finfo(np.float32).tiny)) if self.is_log else x

    def _values(self, cell: Array, share: Array) -> Array:
        xp, values = namespace(self, cell), 0 * share[:, None]
        for power in self.powers[::-1]:
            values = values * share[:, None] + take(power, cell)
        if self.modes is None:
            return values.T
        share = xp.where(abs(share.real - 0.5) <= 1, share, 0)  # Far out, modes would overflow.
        modes = (fourier if self.wraps else chebyshev)(share, self.modes.shape[1])
        sums = self.modes @ modes if xp is np else xp.matmul(self.modes, modes, precision="highest")
        return values.T + xp.take_along_axis(sums, take(self.spectral, cell).T, axis=0)


def chebyshev(share: Array, count: int) -> Float[Array, "count b"]:
    """T_0, T_1 and so on, on [0, 1]. Each pass doubles the degree."""
    xp = namespace(share)
    found = xp.stack([xp.ones_like(share), 2 * share - 1])
    while len(found) < count:
        found = xp.concatenate([found, 2 * found[-1] * found[1:] - found[-2::-1]])
    return found[:count]


def fourier(share: Array, count: int) -> Float[Array, "count b"]:
    """1, and then the cosine and the sine of each frequency, with period 1."""
    k = np.arange(count)[:, None]
    lag = np.pi / 2 * (k % 2 == 0) * (k > 0)
    return namespace(share).cos(2 * np.pi * ((k + 1) // 2) * share - lag)

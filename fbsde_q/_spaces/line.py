"""The hierarchical functions of one axis, as tables, and their evaluation in JAX."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray, Record, search, take

BRANCHES = 4  # The most children that a function has along one axis.
# Small enough that a complex step gives the derivative to rounding, as a share of the box.
_STEP = 1e-9


class Line(Record):
    """Functions whose supports do not overlap share a slot, so a point has one function a slot.

    The `breaks` cut the axis into cells, of which the first and the last have no end. In a cell
    each function is a polynomial of low degree or, if it is spectral, a sum of modes.
    """

    breaks: Float[AnyArray, " cells-1"]
    origins: Float[AnyArray, " cells"]
    widths: Float[AnyArray, " cells"]
    powers: Float[AnyArray, "degree+1 cells slots"]  # Of the share of the cell.
    branches: Int[AnyArray, "cells slots"]  # Which child of its parent each function is.
    modes: Float[AnyArray, "functions modes"] | None
    spectral: Int[AnyArray, "cells slots"] | None  # The row of `modes`. Row 0 is zero.
    wraps: bool = eqx.field(static=True)
    is_log: bool = eqx.field(static=True)

    def __call__(self, x: Float[Array, " b"], slope: bool) -> tuple[AnyArray, AnyArray]:
        """The branch, and the value or the slope, of each slot. Both have shape (slots, b)."""
        y = jnp.log(jnp.maximum(x, jnp.finfo(jnp.float32).tiny)) if self.is_log else self.wrapped(x)
        cell, share, values = self.polynomials(y, slope)
        if self.modes is not None and self.spectral is not None:
            share = jnp.where(abs(share.real - 0.5) <= 1, share, 0)  # Far out, modes overflow.
            modes = (_fourier if self.wraps else _chebyshev)(share, self.modes.shape[1])
            sums = jnp.matmul(self.modes, modes, precision="highest")
            values += jnp.take_along_axis(sums, take(self.spectral, cell).T, axis=0)
        return self.by_slot(x, cell, values, slope)

    def wrapped(self, x: AnyArray) -> AnyArray:
        low, period = self.breaks[0], self.breaks[-1] - self.breaks[0]
        return x - period * ((x - low) // period) if self.wraps else x

    def polynomials(self, y: AnyArray, slope: bool) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The cell of each point, the share of that cell, and the polynomial of each slot there.

        For a `slope` the share takes an imaginary step (complex-step differentiation).
        """
        cell = search(self.breaks[:-1], y) + (y > self.breaks[-1])
        share = (y - take(self.origins, cell)) / take(self.widths, cell)
        share = share + 1j * _STEP if slope else share
        values = 0 * share[:, None]
        for power in self.powers[::-1]:
            values = values * share[:, None] + take(power, cell)
        return cell, share, values.T

    def by_slot(
        self, x: AnyArray, cell: AnyArray, values: AnyArray, slope: bool
    ) -> tuple[AnyArray, AnyArray]:
        if slope:
            values = values.imag / (_STEP * take(self.widths, cell) * x**self.is_log)
        return take(self.branches, cell).T, values


def _chebyshev(share: Array, count: int) -> Float[Array, "count b"]:
    """T_0, T_1, ... on [0, 1]. Each pass doubles the degree: T_(n+k) = 2 T_n T_k - T_(n-k)."""
    found = jnp.stack([jnp.ones_like(share), 2 * share - 1])
    while len(found) < count:
        found = jnp.concatenate([found, 2 * found[-1] * found[1:] - found[-2::-1]])
    return found[:count]


def _fourier(share: Array, count: int) -> Float[Array, "count b"]:
    return jnp.cos(fourier_angles(share, count))


def fourier_angles(share: AnyArray, count: int) -> Float[AnyArray, "count b"]:
    """Their cosines are 1, and then the cosine and the sine of each frequency, with period 1."""
    k = np.arange(count)[:, None]
    return 2 * math.pi * ((k + 1) // 2) * share - math.pi / 2 * (k % 2 == 0) * (k > 0)

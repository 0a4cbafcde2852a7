"""The hierarchical functions of one axis, as tables, and their evaluation in JAX."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from .._arrays import AnyArray, Record, search, take

BRANCHES = 4  # The most children that a function has along one axis.


class Line(Record):
    """The basis functions of one axis, tabulated by cell and by slot.

    A slot is a set of functions with disjoint supports, so at most one function per slot is nonzero
    at a point. The `breaks` cut the axis into cells, of which the first and the last are unbounded.
    In a cell each function is a polynomial of low degree or, if it is spectral, a sum of modes.
    """

    breaks: Float[AnyArray, " cells-1"]
    origins: Float[AnyArray, " cells"]
    widths: Float[AnyArray, " cells"]
    powers: Float[AnyArray, "degree+1 cells slots"]  # Coefficients in (x - origin) / width.
    branches: Int[AnyArray, "cells slots"]  # Which child of its parent each function is.
    modes: Float[AnyArray, "functions modes"] | None
    spectral: Int[AnyArray, "cells slots"] | None  # The row of `modes`. Row 0 is zero.
    wraps: bool = eqx.field(static=True)
    is_log: bool = eqx.field(static=True)

    def __call__(self, x: Float[Array, " b"], slope: bool) -> tuple[AnyArray, AnyArray]:
        """Return the branch, and the value or the slope, of each slot. Both are (slots, b)."""
        if slope:
            _, values, cell = jax.jvp(self._values, (x,), (jnp.ones_like(x),), has_aux=True)
        else:
            values, cell = self._values(x)
        return take(self.branches, cell).T, values

    def _values(self, x: Float[Array, " b"]) -> tuple[AnyArray, AnyArray]:
        y = jnp.log(jnp.maximum(x, jnp.finfo(jnp.float32).tiny)) if self.is_log else self.wrapped(x)
        cell, share = self.located(y)
        values = self.polynomials(cell, share)
        if self.modes is not None and self.spectral is not None:
            share = jnp.where(abs(share - 0.5) <= 1, share, 0)  # Far out, modes overflow.
            modes = (_fourier if self.wraps else _chebyshev)(share, self.modes.shape[1])
            sums = jnp.matmul(self.modes, modes, precision="highest")
            values += jnp.take_along_axis(sums, take(self.spectral, cell).T, axis=0)
        return values, cell

    def wrapped(self, x: AnyArray) -> AnyArray:
        low, period = self.breaks[0], self.breaks[-1] - self.breaks[0]
        return x - period * ((x - low) // period) if self.wraps else x

    def located(self, y: AnyArray) -> tuple[AnyArray, Any]:
        """Return each point's cell, and its share of that cell."""
        cell = search(self.breaks[:-1], y) + (y > self.breaks[-1])
        return cell, (y - take(self.origins, cell)) / take(self.widths, cell)

    def polynomials(self, cell: AnyArray, share: AnyArray) -> Inexact[AnyArray, "slots b"]:
        values = 0 * share[:, None]
        for power in self.powers[::-1]:
            values = values * share[:, None] + take(power, cell)
        return values.T


def _chebyshev(share: Array, count: int) -> Float[Array, "count b"]:
    """Evaluate T_0, T_1, ... on [0, 1], doubling the degree by T_(n+k) = 2 T_n T_k - T_(n-k)."""
    polynomials = jnp.stack([jnp.ones_like(share), 2 * share - 1])
    while len(polynomials) < count:
        polynomials = jnp.concatenate(
            [polynomials, 2 * polynomials[-1] * polynomials[1:] - polynomials[-2::-1]]
        )
    return polynomials[:count]


def _fourier(share: Array, count: int) -> Float[Array, "count b"]:
    return jnp.cos(fourier_angles(share, count))


def fourier_angles(share: AnyArray, count: int) -> Float[AnyArray, "count b"]:
    """Return angles whose cosines are the Fourier modes 1, cos(2 pi x), sin(2 pi x), and so on."""
    k = np.arange(count)[:, None]
    return 2 * math.pi * ((k + 1) // 2) * share - math.pi / 2 * (k % 2 == 0) * (k > 0)

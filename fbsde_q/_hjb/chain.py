"""The Markov chain that approximates the process under a fixed policy, and its matrix.

The rates are Kushner and Dupuis's: central differences along each axis, and the seven-point stencil
for a covariance. They are nonnegative wherever the covariance matrix, measured in cells, is
diagonally dominant. Elsewhere the scheme is not monotone, but is still consistent and of order 2.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .destinations import Destinations
from .geometry import Field, StencilGeometry
from .hamiltonian import Generator

Offset = tuple[int, ...]


class Chain(NamedTuple):
    """The matrix A u = decay u - sum_k rate_k (u(target k) - u). A `fixed` node has no rates."""

    rates: dict[Offset, Field]  # Toward each neighbour.
    axial: dict[int, tuple[Field, Field]]  # Down and up each axis, without the covariances' share.
    jumps: tuple[tuple[Field, Destinations], ...]  # Each with a factor on its rates.
    decay: Field
    fixed: Bool[Array, "*grid"]

    @staticmethod
    def of(geometry: StencilGeometry, found: Generator, decay: Field, fixed: Array) -> "Chain":
        axial, rates = {}, collections.defaultdict[Offset, Any](float)

        def offset(*steps: tuple[int, int]) -> Offset:
            return tuple(dict(steps).get(i, 0) for i in range(len(geometry.axes)))

        for i in geometry.moving:
            axial[i] = found.axial_rates(geometry, i)
            rates[offset((i, -1))], rates[offset((i, 1))] = axial[i]
        for (i, j), p, q in itertools.product(geometry.pairs, (-1, 1), (-1, 1)):
            rate = jnp.maximum(p * q * found.covariance[i, j], 0) * geometry.corner_weight(
                i, j, p, q
            )
            rates[offset((i, p), (j, q))] = rate
            rates[offset((i, p))] -= rate
            rates[offset((j, q))] -= rate
        free, axial = jax.tree.map(lambda x: jnp.where(fixed, 0, x), (dict(rates), axial))
        jumps = tuple((jnp.where(fixed, 0.0, factor), x) for factor, x in found.jumps)
        return Chain(free, axial, jumps, jnp.where(fixed, 1, decay), fixed)

    @property
    def jump_rate(self) -> Field | float:
        return sum((factor * landing.total for factor, landing in self.jumps), 0.0)

    @property
    def total_rate(self) -> Field:
        """Return the diagonal of A, leaving out the terms from correlated noise."""
        return sum((down + up for down, up in self.axial.values()), self.decay + self.jump_rate)

    def times(self, geometry: StencilGeometry, u: Field) -> Field:
        total = self.decay * u
        for offset, rate in self.rates.items():
            total -= rate * (_neighbour(geometry, u, offset) - u)
        for factor, landing in self.jumps:
            total -= factor * landing.change(u)
        return total

    def links(self, geometry: StencilGeometry) -> Iterator[tuple[Array, Array]]:
        """Yield the flat indices of targets and the rates toward them, both as (count, *grid)."""
        numbers = jnp.arange(self.decay.size).reshape(geometry.shape)
        for offset, rate in self.rates.items():
            yield _neighbour(geometry, numbers, offset)[None], rate[None]
        for factor, landing in self.jumps:
            yield from ((index, factor * rate) for index, rate in landing.links())


def _neighbour(geometry: StencilGeometry, u: Field, offset: Offset) -> Field:
    for i, step in enumerate(offset):
        u = geometry.shifted(u, i, step)
    return u

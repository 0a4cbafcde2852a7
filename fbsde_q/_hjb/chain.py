"""The Markov chain that approximates the process under a fixed policy, and its matrix.

The rates are Kushner and Dupuis's: central differences along each axis, and the seven-point stencil
for a covariance. They are nonnegative wherever the covariance matrix, measured in cells, is
diagonally dominant. Elsewhere the scheme is not monotone, but is still consistent and of order 2.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._arrays import add_up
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
    def of(geometry: StencilGeometry, generator: Generator, decay: Field, fixed: Array) -> "Chain":
        axial, rates = {}, collections.defaultdict[Offset, Any](float)
        offset = functools.partial(_offset, geometry)
        for i in geometry.moving:
            axial[i] = generator.axial_rates(geometry, i)
            rates[offset((i, -1))], rates[offset((i, 1))] = axial[i]
        for (i, j), p, q in itertools.product(geometry.pairs, (-1, 1), (-1, 1)):
            weight = geometry.corner_weight(i, j, p * q)
            rate = jnp.maximum(p * q * generator.covariance[i, j], 0) * weight
            rates[offset((i, p), (j, q))] = rate
            rates[offset((i, p))] -= rate
            rates[offset((j, q))] -= rate
        free, axial = jax.tree.map(lambda x: jnp.where(fixed, 0, x), (dict(rates), axial))
        jumps = tuple((jnp.where(fixed, 0.0, factor), x) for factor, x in generator.jumps)
        return Chain(free, axial, jumps, jnp.where(fixed, 1, decay), fixed)

    @property
    def jump_rate(self) -> Field | float:
        return sum((factor * destinations.total for factor, destinations in self.jumps), 0.0)

    @property
    def axial_totals(self) -> dict[int, Field]:
        return {i: down + up for i, (down, up) in self.axial.items()}

    @property
    def total_rate(self) -> Field:
        """Return the diagonal of A, leaving out the terms from correlated noise."""
        return sum(self.axial_totals.values(), self.decay + self.jump_rate)

    def times(self, geometry: StencilGeometry, u: Field) -> Field:
        total = self.decay * u
        for offset, rate in self.rates.items():
            total -= rate * (_neighbour(geometry, u, offset) - u)
        for factor, destinations in self.jumps:
            total -= factor * destinations.change(u)
        return total

    def lumped(self, geometry: StencilGeometry) -> "Chain":
        """Approximate the chain by one with no jumps.

        The part of a jump that lands on its own node cancels, and the part that lands on the next
        node of an axis is a move along that axis. On cells that are wider than the jumps, that is
        all of it. The rest keeps only its rate, as a decay.
        """
        numbers = jnp.arange(self.decay.size).reshape(geometry.shape)
        links = [(to, factor * rate) for factor, x in self.jumps for to, rate in x.links()]

        def rate_toward(targets: Array) -> Field:
            return sum((add_up(jnp.where(to == targets, x, 0)) for to, x in links), 0 * self.decay)

        rates, axial = dict(self.rates), dict(self.axial)
        rest = self.jump_rate - rate_toward(numbers)
        for i, (down, up) in self.axial.items():
            # At a boundary, the neighbour inside stands for the ghost node too.
            below, above = (
                rate_toward(geometry.shifted(numbers, i, step)) * ~is_end
                for step, is_end in zip((-1, 1), geometry.axes[i].faces, strict=True)
            )
            axial[i], rest = (down + below, up + above), rest - below - above
            rates[_offset(geometry, (i, -1))] += below
            rates[_offset(geometry, (i, 1))] += above
        return Chain(rates, axial, (), self.decay + jnp.maximum(rest, 0), self.fixed)

    def links(self, geometry: StencilGeometry) -> Iterator[tuple[Array, Array]]:
        """Yield the flat indices of targets and the rates toward them, both as (count, *grid)."""
        numbers = jnp.arange(self.decay.size).reshape(geometry.shape)
        for offset, rate in self.rates.items():
            yield _neighbour(geometry, numbers, offset)[None], rate[None]
        for factor, destinations in self.jumps:
            yield from ((index, factor * rate) for index, rate in destinations.links())


def _offset(geometry: StencilGeometry, *steps: tuple[int, int]) -> Offset:
    return tuple(dict(steps).get(i, 0) for i in range(len(geometry.axes)))


def _neighbour(geometry: StencilGeometry, u: Field, offset: Offset) -> Field:
    for i, step in enumerate(offset):
        u = geometry.shifted(u, i, step)
    return u

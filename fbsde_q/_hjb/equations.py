"""Policy evaluation: the linear system of a Markov chain, and its solver."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._arrays import AnyArray, Record
from .chain import Chain
from .geometry import Field, StencilGeometry
from .linear import Solve, bicgstab
from .lines import factorised
from .preconditioners import preconditioner

# With no discount A is singular, so the preconditioner gets a discount of this share of the speed.
_SHIFT = 1e-4


class Equations(Record):
    """The system A u = b, solved directly if tridiagonal and else by preconditioned BiCGStab.

    For the long-run average, the gain is stored as the value at the `origin`. The gain is
    subtracted from the reward wherever time passes, which adds a matrix of rank one to A.
    """

    geometry: StencilGeometry
    tolerance: Field  # For the residual.
    speed: AnyArray
    origin: tuple[Array, ...] | None
    is_stationary: bool = eqx.field(static=True)
    is_differentiable: bool = eqx.field(static=True)

    def gain(self, u: Field) -> Array | float:
        return 0.0 if self.origin is None else u[self.origin]

    def times(self, chain: Chain, clock: Field, u: Field) -> Field:
        product = chain.times(self.geometry, u)
        return product if self.origin is None else product + clock * ~chain.fixed * self.gain(u)

    def solver(self, chain: Chain, clock: Field, reduction: Any) -> Solve:
        """Make a solver that cuts the residual by `reduction`, or to the tolerance."""
        frozen, tolerance = jax.lax.stop_gradient((chain, self.tolerance))
        inverse, axes = self._inverse(frozen, clock * ~chain.fixed), self.geometry.axes
        is_banded = len(self.geometry.moving) == 1 and all(x.period is None for x in axes)
        is_exact = is_banded and not chain.jumps and self.origin is None

        def solve(times: Solve, b: Field) -> Field:
            return inverse(b) if is_exact else bicgstab(times, inverse, b, tolerance, reduction)

        def transposed(times: Solve, b: Field) -> Field:
            adjoint = jax.vjp(inverse, b)[1]
            if is_exact:
                return adjoint(b)[0]
            least = 1e-6 * abs(b).max() + jnp.finfo(b.dtype).tiny
            return bicgstab(times, lambda r: adjoint(r)[0], b, least, 0)

        times = functools.partial(self.times, chain, clock)
        if not self.is_differentiable:  # `custom_linear_solve` would trace the transpose even so.
            return functools.partial(solve, times)
        return lambda b: jax.lax.custom_linear_solve(times, b, solve, transposed)

    def swept_solver(self, chain: Chain, reduction: Any) -> Solve:
        """Make a solver that follows the iteration by one sweep of Douglas's ADI.

        A few iterations damp the residual at all scales. What they leave is mostly smooth, and
        would add up over the time steps. The sweep removes that.
        """
        iterated = self.solver(chain, jnp.ones(()), reduction)
        swept = factorised(self.geometry, chain, chain.decay, chain.axial_totals)

        def solve(b: Field) -> Field:
            x = iterated(b)
            return x + swept(b - chain.times(self.geometry, x))

        return solve

    def _inverse(self, chain: Chain, clock: Field) -> Solve:
        geometry, speed = jax.lax.stop_gradient((self.geometry, self.speed))
        if self.origin is None:
            return preconditioner(geometry, chain, self.is_stationary)
        shifted = chain._replace(decay=chain.decay + _SHIFT * speed * clock)
        inverse = preconditioner(geometry, shifted, self.is_stationary)
        z = inverse(clock)

        def by_sherman_and_morrison(b: Field) -> Field:
            x = inverse(b)
            return x - z * self.gain(x) / (1 + self.gain(z))

        return by_sherman_and_morrison

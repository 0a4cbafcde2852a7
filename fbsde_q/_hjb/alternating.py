"""The alternating direction implicit (ADI) method, which takes a time step in several states.

The matrix of a step is A = decay + A_1 + ... + A_n, plus the covariances. A sweep
inverts only the product of the tridiagonal factors (shift + A_i), as in Douglas's method, and the
next sweep corrects the residual. Two sweeps leave a splitting error of order 2 in the length of the
step. That is part of the error in time, which the comparison of nested grids measures.

Those sweeps barely damp what is rough along two axes at once, like a kink on a diagonal, and a
shorter step would not show it. Further sweeps remove it, with shifts that double, as Peaceman and
Rachford's do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .chain import Chain
from .geometry import Field, StencilGeometry
from .lines import factorised, second_largest

_Carry = TypeVar("_Carry")

_FEWEST_SWEEPS, _MOST_SWEEPS = 2, 24


class _Swept(NamedTuple):
    count: Any  # type: ignore[assignment]
    x: Field
    residual: Field


def swept(
    geometry: StencilGeometry,
    chain: Chain,
    b: Field,
    allowance: Field,
    is_thorough: Any,
    is_differentiable: bool,
) -> Field:
    """Solve A x = b but for the splitting error.

    If it `is_thorough`, go on until the rough part of that error is within the `allowance`.
    """
    rates = chain.axial_totals
    # The roughest mode decays at twice its node's rate, and shifts on both sides of that damp it.
    largest = 8 * second_largest(rates)

    def shift(last: _Swept) -> Field:
        return chain.decay * jnp.where(last.count < _FEWEST_SWEEPS, 1, 2.0**last.count)

    def sweep(last: _Swept) -> _Swept:
        x = last.x + factorised(geometry, chain, shift(last), rates)(last.residual)
        return _Swept(last.count + 1, x, b - chain.times(geometry, x))

    def goes_on(last: _Swept) -> Any:
        is_rough = (abs(last.residual) > shift(last) * allowance) & (shift(last) < largest)
        return (last.count < _FEWEST_SWEEPS) | is_rough.any()

    most = jnp.where(is_thorough, _MOST_SWEEPS, _FEWEST_SWEEPS)
    first = _Swept(jnp.zeros((), int), jnp.zeros_like(b), b)
    if not is_differentiable:
        return jax.lax.while_loop(lambda x: goes_on(x) & (x.count < most), sweep, first).x

    @jax.checkpoint
    def if_needed(last: _Swept) -> _Swept:
        return jax.lax.cond(goes_on(last), sweep, lambda x: x, last)

    return repeated(if_needed, most, _MOST_SWEEPS, first).x


def repeated(step: Callable[[_Carry], _Carry], count: Any, most: int, carry: _Carry) -> _Carry:
    """Apply `step` `count` times, which is at most `most`, in a loop that has a derivative."""
    return jax.lax.fori_loop(
        0, most, lambda k, x: jax.lax.cond(k < count, step, lambda x: x, x), carry
    )

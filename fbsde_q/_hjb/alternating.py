"""The alternating direction implicit (ADI) method, which takes a time step in several states.

The matrix of a step is A = decay + A_1 + ... + A_n, plus the covariances and the jumps. A sweep
inverts only the product of the tridiagonal factors (shift + A_i), as in Douglas's method, and the
next sweep corrects the residual. Two sweeps leave a splitting error of order 2 in the length of the
step. That is part of the error in time, which the comparison of nested grids measures.

Those sweeps barely damp what is rough along two axes at once, like a kink on a diagonal, and a
shorter step would not show it. Further sweeps remove it, with shifts that double, as Peaceman and
Rachford's do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .chain import Chain
from .geometry import Field, StencilGeometry
from .lines import factorised, second_largest

_FEWEST_SWEEPS, _MOST_SWEEPS = 2, 24


class _Swept(NamedTuple):
    count: Any  # type: ignore[assignment]
    x: Field
    residual: Field


def swept(
    geometry: StencilGeometry, chain: Chain, allowance: Field, b: Field, is_differentiable: bool
) -> Field:
    """Solve A x = b but for the splitting error. What is rough may err by its `allowance`."""
    # A jump needs its rate on the diagonal only as far as stability does.
    least = chain.decay + jnp.maximum(chain.jump_rate - chain.decay / 2, 0)
    rates = {i: down + up for i, (down, up) in chain.axial.items()}
    # The roughest mode decays at twice its node's rate, and shifts on both sides of that damp it.
    largest = 8 * second_largest(rates)

    def shift(last: _Swept) -> Field:
        return least * jnp.where(last.count < _FEWEST_SWEEPS, 1, 2.0**last.count)

    def sweep(last: _Swept) -> _Swept:
        x = last.x + factorised(geometry, chain, shift(last), rates)(last.residual)
        return _Swept(last.count + 1, x, b - chain.times(geometry, x))

    def goes_on(last: _Swept) -> Any:
        allowed = shift(last) * allowance
        is_rough = (abs(last.residual) > allowed) & (shift(last) < largest)
        return (last.count < _FEWEST_SWEEPS) | is_rough.any() & (last.count < _MOST_SWEEPS)

    first = _Swept(jnp.zeros((), int), jnp.zeros_like(b), b)
    if not is_differentiable:
        return jax.lax.while_loop(goes_on, sweep, first).x

    @jax.checkpoint
    def if_needed(last: _Swept, _: None) -> tuple[_Swept, None]:
        return jax.lax.cond(goes_on(last), sweep, lambda x: x, last), None

    return jax.lax.scan(if_needed, first, length=_MOST_SWEEPS)[0].x

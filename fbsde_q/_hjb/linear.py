"""Linear solvers: tridiagonal, block tridiagonal and BiCGStab.

docs/architecture.md says why the package does not use JAX's own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._platform import platform

Solve = Callable[[Array], Array]
Blocks = Float[Array, "rows size size"]

_MOST_ITERATIONS = 200
_MOST_UNROLLED = 8


def is_sequential() -> bool:
    """Tell whether to loop over the nodes of an axis, which is fastest on a CPU.

    An accelerator launches a kernel for each pass of a loop, so it gets methods of logarithmic
    depth. Either form is correct on any device. `lax.platform_dependent` would trace both.
    """
    return platform() == "cpu"


def tridiagonal(lower: Array, own: Array, upper: Array) -> Solve:
    """Factorise lower_k x_(k-1) + own_k x_k + upper_k x_(k+1) = b_k, and return a solver.

    k is the first axis, and any further axes hold independent systems. A CPU uses the Thomas
    algorithm. The systems must be diagonally dominant, since there is no pivoting.
    """
    if not is_sequential():
        return _cyclic_reduction(lower, own, upper, jnp.multiply, jnp.reciprocal)

    def eliminate(ratio: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        inverse = 1 / (row[1] - row[0] * ratio)
        return row[2] * inverse, inverse

    def substitute(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        x = row[1] - row[0] * x
        return x, x

    zero = jnp.zeros_like(own[0])
    inverse = jax.lax.scan(eliminate, zero, (lower, own, upper))[1]
    down, up = lower * inverse, upper * inverse

    def solve(b: Array) -> Array:
        y = jax.lax.scan(substitute, zero, (down, b * inverse))[1]
        return jax.lax.scan(substitute, zero, (up, y), reverse=True)[1]

    return solve


def block_cyclic_reduction(lower: Blocks, own: Blocks, upper: Blocks) -> Solve:
    """Factorise a block tridiagonal matrix, and return a solver for b of shape (rows, size)."""
    times = functools.partial(jnp.matmul, precision="highest")
    solve = _cyclic_reduction(lower, own, upper, times, jax.vmap(block_inverse))
    return lambda b: solve(b[..., None])[..., 0]


def _cyclic_reduction(
    lower: Array, own: Array, upper: Array, times: Callable[[Array, Array], Array], invert: Solve
) -> Solve:
    """Eliminate all the odd rows at once, and recurse on the tridiagonal system of the even rows.

    The work is linear in the number of rows, and the depth is logarithmic. The entries may be
    numbers or blocks: `times` multiplies two stacks of entries, and `invert` inverts one stack.
    """
    if len(own) == 1:
        return functools.partial(times, invert(own))
    inverse, below, above = invert(own[1::2]), lower[::2], upper[::2]
    left, right = times(inverse, lower[1::2]), times(inverse, upper[1::2])

    def window(x: Array, first: int, count: int = len(below)) -> Array:
        """Take `count` rows of x from the row `first` on, with zeros past either end."""
        ends = -first, first + count - len(x), 0
        return jax.lax.pad(x, jnp.zeros((), x.dtype), [ends, *[(0, 0, 0)] * (x.ndim - 1)])

    def eliminated(even: Array, before: Array, after: Array) -> Array:
        return even - times(below, window(before, -1)) - times(above, window(after, 0))

    bands = -times(below, window(left, -1)), -times(above, window(right, 0))
    reduced = _cyclic_reduction(
        bands[0], eliminated(own[::2], right, left), bands[1], times, invert
    )

    def solve(b: Array) -> Array:
        y = times(inverse, b[1::2])
        even = reduced(eliminated(b[::2], y, y))
        odd = y - times(left, even[: len(y)]) - times(right, window(even, 1, len(y)))
        return jnp.stack([even, window(odd, 0)], axis=1).reshape(-1, *b.shape[1:])[: len(b)]

    return solve


def block_inverse(block: Array) -> Array:
    """Invert a matrix. For a small one, Gauss-Jordan elimination is far faster than LAPACK."""
    if len(block) > _MOST_UNROLLED:
        return jnp.linalg.inv(block)
    both = jnp.hstack([block, jnp.eye(len(block))])
    for k in range(len(block)):  # The block is diagonally dominant, so it needs no pivoting.
        pivot = both[k] / both[k, k]
        both = jnp.where(
            np.arange(len(block))[:, None] == k, pivot, both - both[:, k, None] * pivot
        )
    return both[:, len(block) :]


class _Krylov(NamedTuple):
    """The state of BiCGStab, in the notation of van der Vorst (1992)."""

    halves: Any
    x: Array
    r: Array
    p: Array
    v: Array
    rho: Array
    alpha: Array
    size: Array  # The largest absolute entry of `r`.


def bicgstab(times: Solve, inverse: Solve, b: Array, tolerance: Array, reduction: Any) -> Array:
    """Solve A x = b by preconditioned BiCGStab, where `times` applies A.

    The iteration stops when every residual is within its `tolerance`, or when the largest has
    fallen by the factor `reduction`. The two halves of an iteration share one loop body, so the
    preconditioner `inverse` is compiled once, and the loop can end after either half.
    """
    size = abs(b / tolerance).max()
    unit = tolerance * (size + 1)  # Keeps the inner products within float32.
    shadow, goal = b / unit, jnp.maximum(reduction * size, 1) / (size + 1)

    def half(last: _Krylov) -> _Krylov:
        is_first = last.halves % 2 == 0
        y = inverse(jnp.where(is_first, last.p, last.r) * unit)
        w = times(y) / unit
        test = jnp.where(is_first, shadow, w)
        length = (test * last.r).sum() / (test * w).sum()
        length = jnp.where(jnp.isfinite(length), length, 1)
        r = last.r - length * w
        rho = (shadow * r).sum()
        beta = jnp.nan_to_num(rho / last.rho * last.alpha / length, posinf=0, neginf=0)
        first = last.p, w, last.rho, length
        second = r + beta * (last.p - length * last.v), last.v, rho, last.alpha
        p, v, rho, alpha = (jnp.where(is_first, *x) for x in zip(first, second, strict=True))
        return _Krylov(last.halves + 1, last.x + length * y, r, p, v, rho, alpha, abs(r).max())

    def goes_on(last: _Krylov) -> Array:
        return (last.halves < 2 * _MOST_ITERATIONS) & (last.size > goal)

    # Small residuals add up over many time steps, so any nonzero b gets half an iteration.
    none, rho = jnp.zeros_like(b), (shadow**2).sum()
    start = _Krylov(0, none, shadow, shadow, none, rho, rho, jnp.where(size > 0, jnp.inf, size))
    return jax.lax.while_loop(goes_on, half, start).x

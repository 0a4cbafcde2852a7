"""The tridiagonal parts of a chain's matrix, one along each axis, and their inverses."""

import jax.numpy as jnp

from .._arrays import along
from .chain import Chain
from .geometry import Field, StencilGeometry
from .linear import Solve, tridiagonal


def bands(geometry: StencilGeometry, chain: Chain, i: int) -> tuple[Field, Field]:
    """Return the subdiagonal and the superdiagonal of A along axis `i`.

    They leave out the two entries that wrap around a periodic axis.
    """
    (down, up), axis, n = chain.axial[i], geometry.axes[i], len(geometry.axes)
    k, (first, last) = along(jnp.arange(down.shape[i]), i, n), axis.faces
    # At a boundary, the ghost node mirrors the one neighbour.
    return (
        -(down + last * up) * (along(axis.lower, i, n) < k),
        -(up + first * down) * (along(axis.upper, i, n) > k),
    )


def factorised(
    geometry: StencilGeometry, chain: Chain, shift: Field, diagonals: dict[int, Field]
) -> Solve:
    """Invert the product of (shift + A_i) / shift over the axes, times the shift.

    A_i has the chain's rates along axis i, and its entry of `diagonals`.
    """
    solvers = [_along_axis(geometry, chain, i, shift + x) for i, x in diagonals.items()]

    def solve(b: Field) -> Field:
        for k, solver in enumerate(solvers):
            b = solver(shift * b if k else b)
        return b

    return solve


def _along_axis(geometry: StencilGeometry, chain: Chain, i: int, own: Field) -> Solve:
    lower, upper = bands(geometry, chain, i)
    by_rows = tridiagonal(*(jnp.moveaxis(x, i, 0) for x in (lower, own, upper)))

    def solve(b: Field) -> Field:
        return jnp.moveaxis(by_rows(jnp.moveaxis(b, i, 0)), 0, i)

    return solve if geometry.axes[i].period is None else _closed(geometry, chain, i, solve)


def _closed(geometry: StencilGeometry, chain: Chain, i: int, solve: Solve) -> Solve:
    """Add the two entries that wrap around the periodic axis `i`, by Woodbury's formula."""
    (down, up), last = chain.axial[i], geometry.axes[i].lower[0]
    k = along(jnp.arange(down.shape[i]), i, down.ndim)

    def ends(x: Field) -> tuple[Field, Field]:
        return x.take(jnp.array([0]), i), x.take(last[None], i)

    # The responses to a value of 1 at the last node and at the first, through those entries.
    p, q = solve(down * (k == 0)), solve(up * (k == last))
    (p_first, p_last), (q_first, q_last) = ends(p), ends(q)
    determinant = (1 - q_first) * (1 - p_last) - p_first * q_last

    def closed(b: Field) -> Field:
        first, last = ends(x := solve(b))
        at_first, at_last = (
            (1 - p_last) * first + p_first * last,
            (1 - q_first) * last + q_last * first,
        )
        return x + (p * at_last + q * at_first) / determinant

    return closed

"""Approximate inverses of the matrix A of a Markov chain.

A jump that a preconditioner cannot represent contributes only its rate, on the diagonal.
"""

import collections
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import along
from .chain import Chain
from .geometry import Field, StencilGeometry
from .linear import Solve, block_cyclic_reduction, block_inverse, is_sequential
from .lines import bands, factorised

# Limits on the size of a dense block. They count the nodes on a grid line in two continuous states;
# the values of the discrete states beside one continuous state; and the values of the discrete
# states when there is no continuous state.
_MOST_ON_A_LINE, _MOST_REGIMES, _MOST_VALUES = 260, 32, 1024


def preconditioner(geometry: StencilGeometry, chain: Chain, is_stationary: bool) -> Solve:
    """Choose and factorise a preconditioner for the chain's matrix.

    A time step makes the diagonal large. So beside a continuous state, dense blocks repay their
    cost only in a stationary problem.
    """
    n, moving = len(geometry.shape), len(geometry.moving)
    regimes = math.prod(k for i, k in enumerate(geometry.shape) if i not in geometry.moving)
    most = {(0, True): _MOST_VALUES, (0, False): _MOST_REGIMES, (1, True): _MOST_REGIMES}
    if chain.jumps and 1 < regimes <= most.get((moving, is_stationary), 0):
        return _by_regimes(geometry, chain)
    if is_stationary and chain.jumps:
        chain = chain.lumped(geometry)
    if is_stationary and n == moving == 2 and min(geometry.shape) <= _MOST_ON_A_LINE:
        return _by_blocks(geometry, chain)
    return _by_lines(geometry, chain, is_stationary)


def _by_lines(geometry: StencilGeometry, chain: Chain, is_stationary: bool) -> Solve:
    """Factorise A approximately as in ADI methods, by prod_i (shift + A_i) / shift^(n-1).

    A_i is the tridiagonal part along axis i. The product is exact if only one axis is stiff.
    Otherwise the shift is Peaceman and Rachford's: the geometric mean of the least and the largest
    rate. That shift suits diffusion only. So in a stationary problem, every factor keeps the whole
    diagonal of the transport terms, which makes the iteration follow the flow.
    """
    totals, shift = chain.axial_totals, chain.decay + chain.jump_rate
    if not totals:
        return lambda b: b / shift
    if len(totals) > 1:
        least = jnp.maximum(shift, 1e-6 * sum(totals.values()))
        one_way = {i: abs(down - up) * is_stationary for i, (down, up) in chain.axial.items()}
        totals = {i: x - one_way[i] for i, x in totals.items()}
        shift = jnp.sqrt(least * (least + _second_largest(totals) / 2)) + sum(one_way.values())
    return factorised(geometry, chain, shift, totals)


def _second_largest(rates: dict[int, Field]) -> Field:
    """Return at each node the rate above which at most one axis is stiff."""
    pairs = itertools.combinations(rates.values(), 2)
    return functools.reduce(jnp.maximum, itertools.starmap(jnp.minimum, pairs))


def _by_regimes(geometry: StencilGeometry, chain: Chain) -> Solve:
    """Factorise A as a block tridiagonal matrix along at most one continuous axis.

    A block has a row for each value of the discrete states, and holds the jumps between the values.
    """
    shape, i = geometry.shape, next(iter(geometry.moving), None)
    length, stride = (1, 1) if i is None else (shape[i], math.prod(shape[i + 1 :]))
    size = math.prod(shape) // length

    def by_line(x: Array) -> Array:
        return (x if i is None else jnp.moveaxis(x, i, 0)).reshape(length, size)

    def split(index: Array) -> tuple[Array, Array]:
        return index // stride % length, index // (stride * length) * stride + index % stride

    line, row = split(jnp.arange(math.prod(shape)).reshape(shape))
    own = by_line(chain.total_rate)[..., None] * jnp.eye(size)
    for factor, destinations in chain.jumps:
        for index, rate in destinations.links():
            target, column = split(index)
            own = own.at[line, row, column].add(-factor * rate * (target == line))
    lower, upper = map(by_line, (0 * chain.decay,) * 2 if i is None else bands(geometry, chain, i))
    if is_sequential():
        by_rows = _block_thomas(lower, own, upper)
    else:
        eye = jnp.eye(size)
        by_rows = block_cyclic_reduction(lower[..., None] * eye, own, upper[..., None] * eye)

    def solve(b: Field) -> Field:
        x = by_rows(by_line(b))
        if i is None:
            return x.reshape(shape)
        return jnp.moveaxis(x.reshape(length, *shape[:i], *shape[i + 1 :]), 0, i)

    return solve


def _block_thomas(lower: Array, own: Array, upper: Array) -> Solve:
    """Factorise by the block Thomas algorithm, where the off-diagonal blocks are diagonal.

    `own` has shape (rows, size, size). `lower`, `upper` and b have shape (rows, size).
    """

    def factorise(coupling: Array, entries: tuple[Array, ...]) -> tuple[Array, Array]:
        inverse = block_inverse(entries[1] - entries[0][:, None] * coupling)
        return inverse * entries[2], inverse

    inverses = jax.lax.scan(factorise, jnp.zeros(own.shape[1:]), (lower, own, upper))[1]
    down, up = inverses * lower[:, None], inverses * upper[:, None]

    def substitute(x: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        x = entries[1] - (entries[0] * x).sum(axis=1)
        return x, x

    def solve(b: Array) -> Array:
        y = jax.lax.scan(substitute, 0 * lower[0], (down, (inverses * b[:, None]).sum(2)))[1]
        return jax.lax.scan(substitute, 0 * lower[0], (up, y), reverse=True)[1]

    return solve


def _by_blocks(geometry: StencilGeometry, chain: Chain) -> Solve:
    """Factorise A in two continuous states as a block tridiagonal matrix.

    Each grid line along the shorter axis is a dense block. A CPU uses the block Thomas algorithm.
    """
    outer, inner = (0, 1) if geometry.shape[0] >= geometry.shape[1] else (1, 0)
    size, spacing = geometry.shape[inner], geometry.axes[outer]
    eye, k = jnp.eye(size), jnp.arange(len(spacing.lower))[:, None]
    columns = {-1: eye[geometry.axes[inner].lower], 0: eye, 1: eye[geometry.axes[inner].upper]}
    # entries[p][q] couples a node to the node that is p lines away and q nodes along the line.
    entries = collections.defaultdict[int, Any](lambda: collections.defaultdict(float))
    entries[0][0] = jnp.moveaxis(sum(chain.rates.values(), chain.decay + chain.jump_rate), outer, 0)
    for offset, rate in chain.rates.items():
        line = {-1: spacing.lower[:, None], 0: k, 1: spacing.upper[:, None]}[offset[outer]]
        for step in (-1, 1) if offset[outer] else (0,):
            entries[step][offset[inner]] -= jnp.moveaxis(rate, outer, 0) * (line == k + step)
    before, own, after = (dict(entries[step]) for step in (-1, 0, 1))

    def applied(block: dict[int, Array], x: Array) -> Array:
        rows = {-1: geometry.axes[inner].lower, 0: slice(None), 1: geometry.axes[inner].upper}
        return sum(along(rate, 0, x.ndim) * x[rows[step]] for step, rate in block.items())  # type: ignore[return-value]

    def dense(block: dict[int, Array]) -> Array:
        return sum(rate[:, None] * columns[step] for step, rate in block.items())  # type: ignore[return-value]

    if not is_sequential():
        by_rows = block_cyclic_reduction(*map(jax.vmap(dense), (before, own, after)))
        return lambda b: jnp.moveaxis(by_rows(jnp.moveaxis(b, outer, 0)), 0, outer)

    # Unused nodes only add the identity to a block, so a coarse grid inverts just a corner of it.
    corners = np.array([0, size // 4 + 1, size // 2 + 1, size])
    counts = spacing.is_used.ravel() * geometry.axes[inner].is_used.sum()

    def inverted(count: int, block: Array) -> Array:
        return eye.at[:count, :count].set(jnp.linalg.inv(block[:count, :count]))

    def factorise(coupling: Array, blocks: tuple[Any, ...]) -> tuple[Array, Array]:
        block = dense(blocks[1]) - applied(blocks[0], coupling)
        inverse = jax.lax.switch(
            blocks[3], [functools.partial(inverted, k) for k in corners], block
        )
        if len(blocks[2]) == 1:
            return inverse * blocks[2][0], inverse
        return jnp.matmul(inverse, dense(blocks[2]), precision="highest"), inverse

    inverses = jax.lax.scan(
        factorise, 0 * eye, (before, own, after, jnp.searchsorted(corners, counts))
    )[1]

    def solve(b: Field) -> Field:
        def forward(y: Array, line: tuple[Any, ...]) -> tuple[Array, Array]:
            y = jnp.matmul(line[0], line[2] - applied(line[1], y), precision="highest")
            return y, y

        def back(x: Array, line: tuple[Any, ...]) -> tuple[Array, Array]:
            x = line[2] - jnp.matmul(line[0], applied(line[1], x), precision="highest")
            return x, x

        y = jax.lax.scan(forward, jnp.zeros(size), (inverses, before, jnp.moveaxis(b, outer, 0)))[1]
        x = jax.lax.scan(back, jnp.zeros(size), (inverses, after, y), reverse=True)[1]
        return jnp.moveaxis(x, 0, outer)

    return solve

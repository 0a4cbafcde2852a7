"""Evaluate a function of one point at many, compiling it as seldom as can be."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._arrays import Array, filter_jit, is_traced, jit, namespace, take

# Points evaluated at a time. On CPU a batch that stays in cache is 3 to 4 times faster.
_HOST_BATCH = 2**12
_ACCELERATOR_BATCH = 2**20


def map_rows(function: Callable[..., Array], *columns: Array, batch: int = _HOST_BATCH) -> Array:
    """`function`, a pytree, of each row of the `columns`.

    Rows on the host go in batches of one size, so that another number of them compiles nothing.
    """
    if namespace(columns) is jnp or is_traced(function):
        return _map_rows_on_device(function, columns)
    count, results = len(columns[0]), []
    leaves, tree = jax.tree.flatten(jax.device_put(function) if count > 4 * batch else function)
    for start in range(0, max(count, 1), batch):
        rows = [x[start : start + batch] for x in columns]
        if len(rows[0]) < batch:
            rows = [np.resize(x, (batch, *x.shape[1:])) for x in rows]
        results.append(_map_batch(tree, leaves, rows))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *results)


def map_product(function: Callable[..., Array], factors: Sequence[Array]) -> Array:
    """`function`, a pytree, of each combination of one row from every factor."""
    if namespace(factors) is jnp:
        return _map_product_on_device(function, factors)
    shape, columns = tuple(map(len, factors)), []
    for factor, index in zip(factors, np.indices(shape, sparse=True), strict=True):
        each = factor.shape[1:]
        columns.append(np.broadcast_to(factor[index], (*shape, *each)).reshape(-1, *each))
    results = map_rows(function, *columns)
    return results.reshape(*shape, *results.shape[1:])


@functools.partial(jit, static_argnums=0)
def _map_batch(tree: Any, leaves: list[Array], rows: Sequence[Array]) -> Array:
    function = tree.unflatten(leaves)
    return jax.vmap(lambda *point: function(*point))(*rows)


@filter_jit
def _map_rows_on_device(function: Callable[..., Array], columns: Sequence[Array]) -> Array:
    return _in_batches(lambda i: function(*(take(x, i) for x in columns)), len(columns[0]))


@filter_jit
def _map_product_on_device(function: Callable[..., Array], factors: Sequence[Array]) -> Array:
    shape = tuple(map(len, factors))
    results = _in_batches(
        lambda i: function(*map(take, factors, jnp.unravel_index(i, shape))), math.prod(shape)
    )
    return results.reshape(*shape, *results.shape[1:])


def _in_batches(function: Callable[[Array], Array], count: int) -> Array:
    batch = min(count, _HOST_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH)

    def run(start: Array) -> Array:
        # Past the end the last point repeats: a short batch would be traced again.
        return jax.vmap(function)(jnp.minimum(start + jnp.arange(batch), count - 1))

    results = jax.lax.map(run, jnp.arange(0, count, batch))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

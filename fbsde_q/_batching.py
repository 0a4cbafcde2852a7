"""Evaluate JAX code at many points.

Points on the host go in padded batches of one size, so that a new number of points needs no new
compilation. Their results come back to the host.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._arrays import AnyArray, on_host, take
from ._compiling import FOR_STENCILS, filter_jit, is_tracing, jit
from ._devices import Layout
from ._platform import platform

# Points evaluated at a time. On CPU a batch that stays in cache is 3 to 4 times faster.
_HOST_BATCH = 2**12
_ACCELERATOR_BATCH = 2**20
_ONE_DEVICE = Layout()


def map_rows(
    function: Callable[..., Any],
    *columns: AnyArray,
    batch: int = _HOST_BATCH,
    layout: Layout = _ONE_DEVICE,
) -> Any:
    """Apply the pytree `function` to each row of the `columns`. Each device takes a batch."""
    if not on_host(columns) or is_tracing():
        return _map_rows_on_device(function, columns)

    def run(tree: Any, leaves: list[Array], rows: Sequence[AnyArray]) -> Any:
        return _map_batch(tree, leaves, [layout.dealt(x) for x in rows])

    return _in_padded_batches(run, function, columns, batch * layout.count, 0)


def map_columns(function: Callable[..., Any], *rows: AnyArray, batch: int = _HOST_BATCH) -> Any:
    """Apply the pytree `function`, which takes and returns arrays with a point in each column."""
    if not on_host(rows) or is_tracing():
        return _call(*jax.tree.flatten(function)[::-1], rows)
    return _in_padded_batches(_call, function, rows, batch, -1)


def map_elements(function: Callable[..., Any], *arrays: AnyArray) -> Any:
    """Apply the elementwise pytree `function` to `arrays`, which broadcast together."""
    if not on_host(arrays) or is_tracing():
        return map_columns(function, *arrays)
    arrays = tuple(np.broadcast_arrays(*arrays))
    flat = map_columns(function, *(x.ravel() for x in arrays))
    return flat.reshape((*flat.shape[:-1], *arrays[0].shape))


def map_product(function: Callable[..., Array], factors: Sequence[AnyArray]) -> AnyArray:
    """Apply the pytree `function` to each combination of one row from every factor."""
    if not on_host(factors):
        return _map_product_on_device(function, factors)
    shape, columns = tuple(map(len, factors)), []
    for factor, index in zip(factors, np.indices(shape, sparse=True), strict=True):
        each = factor.shape[1:]
        columns.append(np.broadcast_to(factor[index], (*shape, *each)).reshape(-1, *each))
    results = map_rows(function, *columns)
    return results.reshape(*shape, *results.shape[1:])


def _in_padded_batches(
    run: Callable[..., Any], function: Any, arrays: Sequence[AnyArray], batch: int, axis: int
) -> Any:
    count, results = arrays[0].shape[axis], []
    leaves, tree = jax.tree.flatten(jax.device_put(function) if count > 4 * batch else function)

    def part(x: Any, start: int, size: int) -> Any:
        return x[start : start + size] if axis == 0 else x[..., start : start + size]

    for start in range(0, max(count, 1), batch):
        parts = [part(x, start, batch) for x in arrays]
        if count - start < batch:  # With no points at all, zeros stand in.
            parts = [x if count else x.sum(axis, x.dtype, keepdims=True) for x in parts]
            parts = [x.take(np.arange(batch), axis, mode="clip") for x in parts]
        results.append(run(tree, leaves, parts))
    return jax.tree.map(lambda *pieces: part(np.concatenate(pieces, axis), 0, count), *results)


@functools.partial(jit, static_argnums=0, on_cpu=FOR_STENCILS)
def _map_batch(tree: Any, leaves: list[Array], rows: Sequence[AnyArray]) -> Any:
    function = tree.unflatten(leaves)
    return jax.vmap(lambda *point: function(*point))(*rows)


@functools.partial(jit, static_argnums=0)
def _call(tree: Any, leaves: list[Array], arrays: Sequence[AnyArray]) -> Any:
    return tree.unflatten(leaves)(*arrays)


@filter_jit
def _map_rows_on_device(function: Callable[..., Any], columns: Sequence[AnyArray]) -> Any:
    return _in_batches(lambda i: function(*(take(x, i) for x in columns)), len(columns[0]))


@filter_jit
def _map_product_on_device(function: Callable[..., Array], factors: Sequence[AnyArray]) -> Array:
    shape = tuple(map(len, factors))
    results = _in_batches(
        lambda i: function(*map(take, factors, jnp.unravel_index(i, shape))), math.prod(shape)
    )
    return results.reshape(*shape, *results.shape[1:])


def _in_batches(function: Callable[[Array], Any], count: int) -> Any:
    batch = min(count, _HOST_BATCH if platform() == "cpu" else _ACCELERATOR_BATCH)

    def run(start: Array) -> Any:
        # Past the end the last point repeats: a short batch would be traced again.
        return jax.vmap(function)(jnp.minimum(start + jnp.arange(batch), count - 1))

    results = jax.lax.map(run, jnp.arange(0, count, batch))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

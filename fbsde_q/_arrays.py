"""The boundary between NumPy on the host and JAX on the device.

Each round of a basis has new shapes, and so may each query of a solution. Compiling for them would
take longer than computing, so they run on the host. A formula that JAX code needs too is written
once, on `AnyArray`. It calls neither library by name: only operators, methods, the array's own
namespace and this file.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from ._compiling import is_tracing, jit
from ._platform import platform

_P = ParamSpec("_P")
_R = TypeVar("_R")

AnyArray: TypeAlias = jax.Array | np.ndarray

_MOST_UNROLLED = 16


class Record(eqx.Module):
    """A module whose methods are plain. Equinox would make a pytree of one at every call."""

    __getattribute__ = object.__getattribute__


def on_host(*trees: Any) -> bool:
    leaves = (x for x in jax.tree.leaves(trees) if type(x) is not np.ndarray)  # It is quicker.
    return not any(isinstance(leaf, jax.Array) for leaf in leaves)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def kernel(function: Callable[..., _R]) -> Callable[..., _R]:
    """Jit JAX code. Given only host arrays, it returns host arrays."""
    compiled = jit(function)

    @functools.wraps(function)
    def call(*args: Any) -> _R:
        result = compiled(*args)
        return jax.device_get(result) if on_host(args) and not is_traced(result) else result

    return call


def formula(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Jit a formula for device arrays. For host arrays it runs as it stands."""
    compiled = jit(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not on_host(args, kwargs):
            return compiled(*args, **kwargs)
        with np.errstate(all="ignore"):  # As in JAX, overflow shows in the result.
            return function(*args, **kwargs)

    return call


def floats(x: Any) -> Any:
    """Cast `x` to JAX's working precision. It stays on the host unless it is a JAX array."""
    return (np.asarray if on_host(x) else jnp.asarray)(x, canonicalize_dtype(float))


def in_float64() -> Any:
    """Enter float64. A TPU keeps the caller's precision, and the user's functions their own."""
    return jax.enable_x64(platform() != "tpu" or is_float64())


def is_float64() -> bool:
    return canonicalize_dtype(float) == np.float64


def rounding() -> float:
    """Return the working precision's machine epsilon. `jnp.finfo(float)` is always float64's."""
    return float(np.finfo(canonicalize_dtype(float)).eps)


def along(vector: AnyArray, axis: int, ndim: int) -> Any:
    """Reshape `vector` to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])


def outer_product(vectors: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.multiply.outer, vectors)


def moveaxis(x: AnyArray, source: int, destination: int) -> Any:
    order = [i for i in range(x.ndim) if i != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return x.transpose(order)


def stack(arrays: Sequence[AnyArray], axis: int = 0) -> Any:
    """Broadcast the `arrays` against each other, and stack them along a new axis."""
    if on_host(arrays):
        return np.stack(np.broadcast_arrays(*arrays), axis)
    return jnp.stack(jnp.broadcast_arrays(*arrays), axis)


def concatenate(arrays: Sequence[AnyArray], axis: int = 0) -> Any:
    return (np.concatenate if on_host(arrays) else jnp.concatenate)(arrays, axis)


def stop_gradient(tree: _R) -> _R:
    return tree if on_host(tree) else jax.lax.stop_gradient(tree)


def add_up(terms: AnyArray) -> Any:
    """Sum over the first axis, in a form that XLA's faulty fusion leaves alone."""
    if isinstance(terms, np.ndarray):
        return terms.sum(axis=0)
    if 0 < len(terms) <= _MOST_UNROLLED:
        return functools.reduce(jnp.add, list(terms))
    return jax.lax.optimization_barrier(terms).sum(axis=0)


def take(rows: AnyArray, index: AnyArray | int) -> Any:
    """Return `rows[index]` without the bounds checks, which cost more than the load."""
    if on_host(rows, index):
        return rows.take(index, axis=0, mode="clip")
    return jnp.asarray(rows).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def search(knots: AnyArray, x: AnyArray) -> Any:
    """Count how many of the rising `knots` lie at or below each `x`."""
    if on_host(knots, x):
        return knots.searchsorted(x, side="right")
    # Half the work of jnp.searchsorted, which carries both ends of each interval.
    bits = len(knots).bit_length()
    padded = jnp.pad(knots, (1, 2**bits - len(knots) - 1), constant_values=jnp.inf)

    def halve(k: jax.Array, count: jax.Array) -> jax.Array:
        further = count + (2 ** (bits - 1) >> k)
        return jnp.where(take(padded, further) <= x, further, count)

    return jax.lax.fori_loop(0, bits, halve, jnp.zeros(x.shape, int))


def fold(step: Callable[[Any, _R], _R], count: int, carry: _R) -> _R:
    """Apply `step(k, carry)` for each k under `count`. Under a trace it is one JAX loop."""
    if is_traced(carry) and count > 0:
        return jax.lax.fori_loop(0, count, step, carry)
    for k in range(count):
        carry = step(k, carry)
    return carry


def while_loop(goes_on: Callable[[_R], Any], step: Callable[[_R], _R], carry: _R) -> _R:
    if is_tracing():
        return jax.lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def cond(holds: Any, then: Callable[[], _R], otherwise: Callable[[], _R]) -> _R:
    if is_traced(holds):
        return jax.lax.cond(holds, then, otherwise)
    return then() if holds else otherwise()

"""Write array code once, and compile it only where that pays.

Every new grid shape costs seconds of compilation, which is more than a whole sweep of a small
grid. So a `kernel` follows its arguments: it is jitted for JAX arrays, and runs as it stands for
NumPy arrays. This file holds the few operations that the two libraries spell differently.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax.extend.core import get_opaque_trace_state

_P = ParamSpec("_P")
_R = TypeVar("_R")

# A JAX or a NumPy array.
Array = Any

# On CPU, jaxlib 0.10.2 can silently get a sum of broadcast products wrong, in a fusion that has
# faults in 0.11.0 too. Only an outermost jit can turn it off, so `add_up` also keeps out of it.
_HAS_FAULTY_FUSION = (0, 10, 2) <= jaxlib.version.__version_info__ < (0, 11, 2)
_COMPILER_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""} if _HAS_FAULTY_FUSION else None
_UNTRACED = get_opaque_trace_state()
_MOST_UNROLLED = 16
# The metadata of a field that files leave out.
UNSTORED = {"stored": False}


class Record(eqx.Module):
    """A module whose methods are plain. Equinox would make a pytree of one at every call."""

    __getattribute__ = object.__getattribute__


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, or else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def jit(function: Callable[_P, _R], transform: Any = jax.jit, **options: Any) -> Callable[_P, _R]:
    nested = transform(function, **options)
    outermost = transform(function, compiler_options=_COMPILER_OPTIONS, **options)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (outermost if get_opaque_trace_state() == _UNTRACED else nested)(*args, **kwargs)

    return call


def filter_jit(function: Callable[_P, _R]) -> Callable[_P, _R]:
    return jit(function, eqx.filter_jit)


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    compiled = jit(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if namespace(args, kwargs) is jnp:
            return compiled(*args, **kwargs)
        with np.errstate(all="ignore"):  # As in JAX, overflow shows in the result.
            return function(*args, **kwargs)

    return call


def floats(x: Any) -> Array:
    """`x` in JAX's working precision: on the host, unless it is a JAX array already."""
    return namespace(x).asarray(x, jnp.result_type(float))


def rounding() -> float:
    """The machine epsilon of that precision. `jnp.finfo(float)` is always that of float64."""
    return float(np.finfo(jnp.result_type(float)).eps)


def along(vector: Array, axis: int, ndim: int) -> Array:
    """`vector`, shaped to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])


def add_up(terms: Array) -> Array:
    """The sum over the first axis."""
    if namespace(terms) is np:
        return terms.sum(axis=0)
    if 0 < len(terms) <= _MOST_UNROLLED:
        return functools.reduce(jnp.add, list(terms))
    return jax.lax.optimization_barrier(terms).sum(axis=0)


def take(rows: Array, index: Array) -> Array:
    """`rows[index]` without the bounds checks, which cost more than the load."""
    if namespace(rows, index) is np:
        return rows.take(index, axis=0, mode="clip")
    return jnp.asarray(rows).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def search(knots: Array, x: Array) -> Array:
    """How many of the rising `knots` lie at or below each `x`."""
    if namespace(knots, x) is np:
        return knots.searchsorted(x, side="right")
    # Half the work of jnp.searchsorted, which carries both ends of each interval.
    bits = len(knots).bit_length()
    padded = jnp.pad(knots, (1, 2**bits - len(knots) - 1), constant_values=jnp.inf)

    def halve(k: Array, count: Array) -> Array:
        further = count + (2 ** (bits - 1) >> k)
        return jnp.where(take(padded, further) <= x, further, count)

    return jax.lax.fori_loop(0, bits, halve, jnp.zeros(x.shape, int))


def scatter_sum(index: Array, values: Array, size: int) -> Array:
    if namespace(index, values) is np:
        return np.bincount(index.ravel(), values.ravel(), size).astype(values.dtype)
    return jnp.bincount(index.ravel(), values.ravel(), length=size)


def fold(step: Callable[[Any, _R], _R], count: int, carry: _R) -> _R:
    """`step(k, carry)` for each k under `count`. A trace holds the step once."""
    if is_traced(carry) and count > 0:
        return jax.lax.fori_loop(0, count, step, carry)
    for k in range(count):
        carry = step(k, carry)
    return carry


def stop_gradient(tree: _R) -> _R:
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree

"""The operations of a stored program, implemented with the public functions of `jax.lax`.

They have the names that JAX's primitives had in jax 0.10. They are part of the file format: an
entry may be added, but none may change its name, its options or its meaning.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.dtypes import canonicalize_dtype

from .footprint import Refused

_MOST_PIECES = 2**10  # Each piece is an object on the host, even while the program is only traced.


class Operation(NamedTuple):
    function: Callable[..., Any]  # Takes the operands, and then the options as keywords.
    options: tuple[str, ...] = ()  # The primitive's parameters that `function` needs.


def _of(function: Callable[..., Any], options: str = "") -> Operation:
    return Operation(function, tuple(options.split()))


def _gather(x: Any, index: Any, dimension_numbers: Any, **options: Any) -> Any:
    return lax.gather(x, index, lax.GatherDimensionNumbers(*dimension_numbers), **options)


def _scatter(function: Any, *operands: Any, dimension_numbers: Any, mode: str) -> Any:
    return function(*operands, lax.ScatterDimensionNumbers(*dimension_numbers), mode=mode)


def _typed(function: Any) -> Callable[..., Any]:
    return lambda x, new_dtype: function(x, canonicalize_dtype(new_dtype))


def _index_of(function: Any) -> Callable[..., Any]:
    return lambda x, axes, index_dtype: function(x, axes[0], canonicalize_dtype(index_dtype))


def _fft(x: Any, fft_type: int, fft_lengths: Any) -> Any:
    return lax.fft(x, lax.FftType(fft_type), fft_lengths)


def _unstack(x: Any, axis: int) -> Any:
    if x.shape[axis] > _MOST_PIECES:
        raise Refused(f"splits an array into more than {_MOST_PIECES:,} variables")
    return jnp.unstack(x, axis=axis)


_WITHOUT_OPTIONS = """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos cosh
    digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac is_finite le lgamma
    log log1p logistic lt max min mul ne neg nextafter polygamma pow rem rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    zeta complex conj imag real
"""
_REDUCTIONS = "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_RUNNING = "cumlogsumexp cummax cummin cumprod cumsum"

OPERATIONS = {
    **{x: _of(getattr(lax, x)) for x in _WITHOUT_OPTIONS.split()},
    **{x: _of(getattr(lax, f"bitwise_{x}")) for x in ("and", "not", "or", "xor")},
    **{x: _of(getattr(lax, x), "axes") for x in _REDUCTIONS.split()},
    **{x: _of(getattr(lax, x), "axis reverse") for x in _RUNNING.split()},
    **{x: _of(_index_of(getattr(lax, x)), "axes index_dtype") for x in ("argmax", "argmin")},
    "add_any": _of(lax.add),
    "copy": _of(jnp.asarray),
    "lt_to": _of(lax.lt),
    "le_to": _of(lax.le),
    "integer_pow": _of(lax.integer_pow, "y"),
    "polynomial": _of(lambda x, *terms: functools.reduce(lambda y, c: y * x + c, terms[::-1])),
    "regularized_incomplete_beta": _of(lax.betainc),
    "round": _of(lambda x, rounding_method: lax.round(x, rounding_method), "rounding_method"),
    "convert_element_type": _of(_typed(lax.convert_element_type), "new_dtype"),
    "bitcast_convert_type": _of(_typed(lax.bitcast_convert_type), "new_dtype"),
    "dot_general": _of(lax.dot_general, "dimension_numbers"),
    "fft": _of(_fft, "fft_type fft_lengths"),
    "reduce_precision": _of(lax.reduce_precision, "exponent_bits mantissa_bits"),
    "sort": _of(lambda *x, **options: lax.sort(x, **options), "dimension is_stable num_keys"),
    # Operations that rearrange or index entries.
    "broadcast_in_dim": _of(lax.broadcast_in_dim, "shape broadcast_dimensions"),
    "concatenate": _of(lambda *x, dimension: lax.concatenate(x, dimension), "dimension"),
    "pad": _of(lax.pad, "padding_config"),
    "reshape": _of(lax.reshape, "new_sizes dimensions"),
    "rev": _of(lax.rev, "dimensions"),
    "slice": _of(lax.slice, "start_indices limit_indices strides"),
    "split": _of(lax.split, "sizes axis"),
    "squeeze": _of(lax.squeeze, "dimensions"),
    "stack": _of(lambda *x, axis: jnp.stack(x, axis), "axis"),
    "tile": _of(jnp.tile, "reps"),
    "transpose": _of(lax.transpose, "permutation"),
    "unstack": _of(_unstack, "axis"),
    "dynamic_slice": _of(
        lambda x, *at, slice_sizes: lax.dynamic_slice(x, at, slice_sizes), "slice_sizes"
    ),
    "dynamic_update_slice": _of(lambda x, y, *at: lax.dynamic_update_slice(x, y, at)),
    "gather": _of(_gather, "dimension_numbers slice_sizes mode fill_value"),
    **{
        x: _of(
            functools.partial(_scatter, getattr(lax, x.replace("-", "_"))), "dimension_numbers mode"
        )
        for x in ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul")
    },
}

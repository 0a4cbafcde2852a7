"""Sparsity detection: which inputs each output entry can depend on, read from the jaxpr.

The fast paths rest on this, so it errs one way only: a primitive that it does not know makes
every output depend on every input. Each entry is tracked as a mask of bits.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .tracing import Traced

NONZERO, TIME, ACTION = 1, 2, 4

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_KEEP_ZERO = {"add", "add_any", "sub", "neg", "abs", "sqrt", "square", "convert_element_type"}
_ELEMENTWISE = _KEEP_ZERO | {
    *("acos", "acosh", "and", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp"),
    *("cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt"),
    *("integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "not"),
    *("or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh", "tan", "tanh"),
}
# Primitives that only move entries about, and which of their operands hold those entries.
_MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "concatenate", "copy", "pad", "reshape"), slice(None)),
    **dict.fromkeys(("rev", "slice", "split", "squeeze", "stack", "tile"), slice(None)),
    **dict.fromkeys(("transpose", "unstack"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}


def state_bit(axis: int) -> int:
    return 8 << axis


def dependence(function: Traced, n: int, m: int) -> np.ndarray:
    """The mask of each entry of `function(t, s, a)` or `function(t, s)`; 0 if it is always 0."""
    masks = (TIME, [state_bit(axis) for axis in range(n)], [ACTION] * m)
    inputs = [_Entries(np.array(np.array(mask, object) | NONZERO, object)) for mask in masks]
    with jax.ensure_compile_time_eval():
        operands = [*map(_constant, function.captured), *inputs[: len(function.inputs)]]
        return _run(function.code.jaxpr, [], operands)[0].mask


def union(masks: np.ndarray) -> int:
    return functools.reduce(int.__or__, map(int, np.ravel(masks)), 0)


class _Entries(NamedTuple):
    mask: Any  # Python integers, which hold any number of states.
    value: Any = None  # The array itself, if it is a known constant.


def _constant(value: Any) -> _Entries:
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced or jax.dtypes.issubdtype(jnp.result_type(value), jax.dtypes.extended):
        return _Entries(np.full(value.shape, NONZERO, dtype=object))
    return _Entries(np.where(np.asarray(value) != 0, NONZERO, 0).astype(object), value)


def _run(jaxpr: Any, captured: Sequence[Any], inputs: list[_Entries]) -> list[_Entries]:
    known = dict(zip(jaxpr.constvars, map(_constant, captured), strict=True))
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> _Entries:
        aval = atom.aval
        if isinstance(atom, Literal):
            return _constant(np.asarray(atom.val, aval.dtype))
        return known[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        for var, (mask, value) in zip(equation.outvars, results, strict=True):
            known[var] = _Entries(np.broadcast_to(np.array(mask, object), var.aval.shape), value)
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, operands: list[_Entries]) -> list[_Entries]:
    name, masks = equation.primitive.name, [operand.mask for operand in operands]
    if name in _CALLS:
        inner = equation.params[_CALLS[name]]
        return _run(inner.jaxpr, inner.consts, operands)
    foldable = name in _ELEMENTWISE or name in _MOVES or name == "iota"
    if foldable and all(operand.value is not None for operand in operands):
        return [_constant(x) for x in _bind(equation, [operand.value for operand in operands])]
    if name in _MOVES and (moved := _move(equation, operands)) is not None:
        return moved
    if name in _ELEMENTWISE:
        mask = functools.reduce(np.bitwise_or, masks)
        if name in ("mul", "div"):
            factors = masks if name == "mul" else masks[:1]
            zero = functools.reduce(np.logical_or, [factor == 0 for factor in factors])
            return [_Entries(np.where(zero, 0, mask))]
        return [_Entries(mask if name in _KEEP_ZERO else mask | NONZERO)]
    if name == "dot_general":
        return [_Entries(_product(masks[0], masks[1], equation.params["dimension_numbers"]))]
    if name == "reduce_sum":
        return [_Entries(_reduce(masks[0], equation.params["axes"]))]
    everything = union(np.array([NONZERO, *map(union, masks)], object))
    return [_Entries(everything)] * len(equation.outvars)


def _bind(equation: Any, operands: list[Any]) -> list[Any]:
    result = equation.primitive.bind(*operands, **equation.params)
    return list(result) if equation.primitive.multiple_results else [result]


def _move(equation: Any, operands: list[_Entries]) -> list[_Entries] | None:
    """Run the primitive on numbered tags, to see where each entry ends up."""
    fill = equation.params.get("fill_value")
    if fill is not None and not np.isnan(fill):
        return None
    table, arguments = [NONZERO], [operand.value for operand in operands]
    for i in range(len(operands))[_MOVES[equation.primitive.name]]:
        mask = operands[i].mask
        arguments[i] = np.arange(len(table), len(table) + mask.size, dtype="f").reshape(mask.shape)
        table.extend(mask.flat)
    if any(argument is None for argument in arguments) or len(table) > 2**24:
        return None
    lookup = np.array(table, object)
    moved = (np.nan_to_num(np.asarray(tags)).astype(int) for tags in _bind(equation, arguments))
    return [_Entries(lookup[tags]) for tags in moved]


def _product(left: np.ndarray, right: np.ndarray, dimensions: Any) -> np.ndarray:
    def spread(mask: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(mask.ndim) if axis not in (*summed, *batch)]
        sizes = [int(np.prod([mask.shape[i] for i in group])) for group in (batch, free, summed)]
        return mask.transpose(*batch, *free, *summed).reshape(sizes)

    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    x = spread(left, left_summed, left_batch)[:, :, None]
    y = spread(right, right_summed, right_batch)[:, None]
    shape = [left.shape[i] for i in left_batch]
    shape += [k for i, k in enumerate(left.shape) if i not in (*left_summed, *left_batch)]
    shape += [k for i, k in enumerate(right.shape) if i not in (*right_summed, *right_batch)]
    return _reduce(np.where((x == 0) | (y == 0), 0, x | y), (-1,)).reshape(shape)


def _reduce(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.array(np.bitwise_or.reduce(mask, axis=tuple(axes), initial=0), object)

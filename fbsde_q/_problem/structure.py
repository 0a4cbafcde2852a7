"""Sparsity detection: find from the jaxpr which inputs each output entry can depend on.

The fast paths rely on the result, so the analysis is conservative. Every output of an unknown
primitive is taken to depend on every input. The same holds for a primitive that contains its own
computation, or that reads a mutable array. The dependencies of each entry are a bit mask.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .jaxprs import CALLS, inner_jaxprs, opened
from .moves import MOVES, applied, origins
from .tracing import Traced

# STRAY marks the result of a constant index that is out of range, for which JAX raises no error.
NONZERO, TIME, ACTION, STRAY = 1, 2, 4, 8

_KEEP_ZERO = {"add", "add_any", "sub", "neg", "abs", "sqrt", "square", "convert_element_type"}
_ELEMENTWISE = _KEEP_ZERO | {
    *("acos", "acosh", "and", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp"),
    *("cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt"),
    *("integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "not"),
    *("or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh", "tan", "tanh"),
}


def state_bit(axis: int) -> int:
    return 16 << axis


def dependence(function: Traced, n: int) -> np.ndarray:
    """Return the dependency mask of each output entry. A mask of 0 means that the entry is 0.

    `function` takes s alone, or the first two or more of (t, s, a, mark).
    """
    masks = (TIME, [state_bit(axis) for axis in range(n)], ACTION, 0)[len(function.inputs) == 1 :]
    each = zip(function.inputs, masks, strict=False)
    inputs = [_Entries(np.full(x.shape, np.array(y, object) | NONZERO, object)) for x, y in each]
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        operands = [*map(_constant, function.captured), *inputs]
        return _run(function.code.jaxpr, [], operands, _joint(inputs))[0].mask


def union(masks: np.ndarray) -> int:
    return functools.reduce(int.__or__, map(int, np.ravel(masks)), 0)


class _Entries(NamedTuple):
    mask: Any  # Python integers, so that there is a bit for any number of states.
    value: Any = None  # The array itself, if it is a known constant.


def _joint(operands: list[_Entries]) -> int:
    return union(np.array([NONZERO, *(union(x.mask) for x in operands)], object))


def _constant(value: Any) -> _Entries:
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced or jax.dtypes.issubdtype(jnp.result_type(value), jax.dtypes.extended):
        return _Entries(np.full(value.shape, NONZERO, dtype=object))
    return _Entries(np.where(np.asarray(value) != 0, NONZERO, 0).astype(object), value)


def _run(jaxpr: Any, captured: Sequence[Any], inputs: list[_Entries], point: int) -> list[_Entries]:
    """Propagate masks through a jaxpr. `point` joins the masks of the function's arguments."""
    known = dict(zip(jaxpr.constvars, map(_constant, captured), strict=True))
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> _Entries:
        aval = atom.aval
        if isinstance(atom, Literal):
            return _constant(np.asarray(atom.val, aval.dtype))
        return known[atom]

    for equation in jaxpr.eqns:
        operands, name = [read(atom) for atom in equation.invars], equation.primitive.name
        if name in CALLS:
            results = _run(*opened(equation.params[CALLS[name]]), operands, point)
        elif not all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars):
            results = [_Entries(point)] * len(equation.outvars)
        elif inner_jaxprs(equation):
            results = [_Entries(_joint(operands))] * len(equation.outvars)
        else:
            results = _apply(equation, operands)
        for var, (mask, value) in zip(equation.outvars, results, strict=True):
            known[var] = _Entries(np.broadcast_to(np.array(mask, object), var.aval.shape), value)
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, operands: list[_Entries]) -> list[_Entries]:
    name, masks = equation.primitive.name, [operand.mask for operand in operands]
    if _is_stray(equation, [operand.value for operand in operands]):
        return [_Entries(_joint(operands) | STRAY)]
    foldable = name in _ELEMENTWISE or name in MOVES or name == "iota"
    if foldable and all(operand.value is not None for operand in operands):
        results = zip(applied(equation, [x.value for x in operands]), equation.outvars, strict=True)
        return [_constant(x.astype(var.aval.dtype)) for x, var in results]
    if name in MOVES and (moved := _move(equation, operands)) is not None:
        return moved
    if name in _ELEMENTWISE:
        mask = np.array(functools.reduce(np.bitwise_or, masks), object)
        if name in ("mul", "div"):
            factors = masks if name == "mul" else masks[:1]
            zero = functools.reduce(np.logical_or, [factor == 0 for factor in factors])
            return [_Entries(np.where(zero, 0, mask))]
        return [_Entries(mask if name in _KEEP_ZERO else mask | NONZERO)]
    if name == "dot_general":
        return [_Entries(_product(masks[0], masks[1], equation.params["dimension_numbers"]))]
    if name == "reduce_sum":
        return [_Entries(_reduce(masks[0], equation.params["axes"]))]
    return [_Entries(_joint(operands))] * len(equation.outvars)


def _is_stray(equation: Any, values: list[Any]) -> bool:
    """Tell whether the equation is plain indexing with a known index that is out of range."""
    name, given = equation.primitive.name, equation.params
    if name == "dynamic_slice":
        places = zip(values[1:], equation.invars[0].aval.shape, given["slice_sizes"], strict=True)
        return any(x is not None and not 0 <= x <= size - part for x, size, part in places)
    if name == "gather" and values[1] is not None and given["mode"].name == "PROMISE_IN_BOUNDS":
        room = np.subtract(equation.invars[0].aval.shape, given["slice_sizes"])
        index, last = np.asarray(values[1]), room[[*given["dimension_numbers"].start_index_map]]
        return bool(((index < 0) | (index > last)).any())
    if name == "scatter" and values[1] is not None and np.ndim(values[1]) == 1:
        axes = [*given["dimension_numbers"].scatter_dims_to_operand_dims]
        index, sizes = np.asarray(values[1]), np.array(equation.invars[0].aval.shape)[axes]
        return bool(((index < 0) | (index >= sizes)).any())
    return False


def _move(equation: Any, operands: list[_Entries]) -> list[_Entries] | None:
    if (sources := origins(equation, [x.value for x in operands])) is None:
        return None
    masks = (x.mask.ravel() for x in operands[MOVES[equation.primitive.name]])
    lookup = np.concatenate([np.array([NONZERO], object), *masks])
    return [_Entries(lookup[x]) for x in sources]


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

"""The primitives that only rearrange entries, and where each entry of their results comes from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .jaxprs import bound

# For each primitive, the operands that hold the entries. The others are indices.
MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "concatenate", "copy", "pad", "reshape"), slice(None)),
    **dict.fromkeys(("rev", "slice", "split", "squeeze", "stack", "tile"), slice(None)),
    **dict.fromkeys(("transpose", "unstack"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
# NumPy's forms of the commonest primitives. JAX would compile a program for each new shape.
_OPERATORS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "copy": np.copy},
    **{"eq": np.equal, "lt": np.less, "select_n": lambda k, *cases: np.choose(k, cases)},
}
_WITH_OPTIONS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.expand_dims(
        x, [i for i in range(len(shape)) if i not in broadcast_dimensions]
    ),
    "concatenate": lambda *x, dimension, **_: np.concatenate(x, dimension),
    "convert_element_type": lambda x, **_: x,
    "iota": lambda shape, dimension, **_: np.indices(shape, sparse=True)[dimension],
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "slice": lambda x, start_indices, limit_indices, strides, **_: x[
        *map(slice, start_indices, limit_indices, strides or [1] * x.ndim)
    ],
    "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
    "stack": lambda *x, axis, **_: np.stack(x, axis),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
}


def origins(equation: Any, values: list[Any]) -> list[np.ndarray] | None:
    """Number the entries that an equation moves from 1, and return the numbers in each result.

    An entry that comes from nowhere gets 0. `values` has each operand's value, or None if that is
    unknown. The result is None if an index is unknown.
    """
    fill = equation.params.get("fill_value")
    if fill is not None and not np.isnan(fill):
        return None
    count, arguments = 1, list(values)
    for i in range(len(values))[MOVES[equation.primitive.name]]:
        like = equation.invars[i].aval
        arguments[i] = np.arange(count, count := count + like.size, dtype="f").reshape(like.shape)
    if any(x is None for x in arguments) or count > 2**24:
        return None
    return [np.fmax(np.asarray(x), 0).astype(int) for x in applied(equation, arguments)]


def applied(equation: Any, values: list[Any]) -> list[Any]:
    """Apply an equation to known values, without compiling it if NumPy has the primitive."""
    name = equation.primitive.name
    if name in _OPERATORS:
        result = _OPERATORS[name](*map(np.asarray, values))
    elif name in _WITH_OPTIONS:
        result = _WITH_OPTIONS[name](*map(np.asarray, values), **equation.params)
    elif name == "unstack":
        return list(np.moveaxis(np.asarray(values[0]), equation.params["axis"], 0))
    else:
        return bound(equation, values)
    return [np.broadcast_to(result, equation.outvars[0].aval.shape)]

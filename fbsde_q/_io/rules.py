"""Custom derivative rules: how one is taken out of a jaxpr, and put back on a stored function.

Differentiating the function's own operations would not do. Softplus, for example, is built from
`max` and `abs`, whose slopes at a tie add up to 0 instead of 1/2.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._arrays import is_traced
from .._problem.jaxprs import bound, opened

_Function = Callable[..., list[Array]]

# From jax 0.12 on, a primitive that expands into others may also have a derivative of its own.
_KINDS = {
    "custom_jvp_call": "custom_jvp",
    "call_hi_primitive": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
}


class Rule(NamedTuple):
    """Two jaxprs of the variable operands x. Only floats have tangents and cotangents.

    A "custom_jvp" rule maps x and its tangents to the results and their tangents. A "custom_vjp"
    rule maps x and the results' cotangents to the cotangents of x.
    """

    kind: str
    function: Any
    rule: Any


def rule_of(equation: Any, callee: Any, fixed: Mapping[int, Any]) -> Rule | None:
    """Trace the custom rule of an equation, if it has one that can be used.

    `callee` is the jaxpr of the function, and `fixed` has the constant operands by position.
    """
    if (kind := _KINDS.get(equation.primitive.name)) is None:
        return None
    inputs = [_spec(x) for k, x in enumerate(equation.invars) if k not in fixed]
    outputs = [*map(_spec, equation.outvars)]
    if not (_floats(inputs) and _floats(outputs)):
        return None

    def operands(variables: Sequence[Any]) -> list[Any]:
        rest = iter(variables)
        return [fixed[k] if k in fixed else next(rest) for k in range(len(equation.invars))]

    def of_floats(x: Sequence[Any]) -> Callable[..., Any]:
        return lambda *floats: bound(equation, operands(_with_floats(x, floats)))

    def forward(x: list[Any], tangents: list[Any]) -> Any:
        results, changes = jax.jvp(of_floats(x), _floats(x), tangents)
        return results, _floats(changes)

    def backward(x: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(lambda *floats: _floats(of_floats(x)(*floats)), *_floats(x))[1](cotangents)

    function = jax.make_jaxpr(lambda x: jax.core.eval_jaxpr(*opened(callee), *operands(x)))(inputs)
    derivative, seeds = (forward, inputs) if kind == "custom_jvp" else (backward, outputs)
    try:
        rule = jax.make_jaxpr(derivative)(inputs, _floats(seeds))
    except Exception:  # The rule is the user's code. If it fails, no derivative could be taken.
        return None
    # Nor could one be taken if the rule closes over a variable of a trace that has ended.
    return None if is_traced(opened(rule)[1]) else Rule(kind, function, rule)


def with_jvp(*operands: Array, function: _Function, rule: _Function) -> list[Array]:
    """Apply `function`, with `rule` for its forward-mode derivative."""
    joined = jax.custom_jvp(lambda *x: function(*x))

    @joined.defjvp
    def forward(x: Sequence[Array], tangents: Sequence[Array]) -> Any:
        outputs = rule(*x, *_floats(tangents))
        count = len(outputs) - len(_floats(outputs)) // 2
        zeros = [np.zeros(y.shape, jax.dtypes.float0) for y in outputs[:count]]
        changes = iter(outputs[count:])
        pairs = zip(outputs, zeros, strict=False)
        return outputs[:count], [next(changes) if _is_float(y) else zero for y, zero in pairs]

    return joined(*operands)


def with_vjp(*operands: Array, function: _Function, rule: _Function) -> list[Array]:
    """Apply `function`, with `rule` for its reverse-mode derivative."""
    joined: Any = jax.custom_vjp(lambda *x: function(*x))

    def backward(x: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Any, ...]:
        pulled_back = iter(rule(*x, *_floats(cotangents)))
        return tuple(next(pulled_back) if _is_float(y) else None for y in x)

    joined.defvjp(lambda *x: (joined(*x), x), backward)
    return joined(*operands)


def _spec(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)


def _is_float(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, np.inexact)


def _floats(values: Sequence[Any]) -> list[Any]:
    return list(filter(_is_float, values))


def _with_floats(values: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
    rest = iter(floats)
    return [next(rest) if _is_float(x) else x for x in values]

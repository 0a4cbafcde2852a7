"""Inspect jaxprs: their equations at any depth, and a cache key that identifies a computation."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Split a jaxpr, which may be closed, into an open jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def callee(equation: Any) -> Any:
    """Return the jaxpr that an equation only calls, or None if the equation does more."""
    if (name := equation.primitive.name) in CALLS:
        return equation.params[CALLS[name]]
    if name == "call_hi_primitive":  # From jax 0.12 on; a table search is one example.
        specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expand)(*specs)
    return None


def inner_jaxprs(equation: Any) -> list[Any]:
    leaves = jax.tree.leaves(list(equation.params.values()))
    return [opened(x)[0] for x in leaves if isinstance(x, Jaxpr | ClosedJaxpr)]


def primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in inner_jaxprs(equation):
            yield from primitives(inner)


def pruned(jaxpr: Any) -> Any:
    """Remove the equations that have no effects and that the outputs do not need."""
    needed, kept = {x for x in jaxpr.outvars if not isinstance(x, Literal)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed |= {x for x in equation.invars if not isinstance(x, Literal)}
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1])


def bound(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Apply an equation to its operands, and return its results."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def scan_counts(equation: Any) -> tuple[int, int]:
    """Count the constant operands of a scan, and the operands in its carry."""
    inner = opened(equation.params["jaxpr"])[0]
    pairs = (equation.invars, inner.invars), (equation.outvars, inner.outvars)
    # An operand that is not scanned over has the same shape inside the loop.
    whole, carried = (
        sum(x.aval.shape == y.aval.shape for x, y in zip(*pair, strict=True)) for pair in pairs
    )
    return whole - carried, carried


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def identity(jaxpr: Any) -> Any:
    """Return a key that is equal for two jaxprs only if they compute the same function.

    A jaxpr that holds a tracer or an unhashable object gets a key that equals no other. The rule of
    a `custom_jvp` is a new object in every trace, so the key uses the first two derivatives of the
    jaxpr instead. A gradient of `solve_fixed` takes no higher derivative.
    """
    if "custom_jvp_call" not in primitives(jaxpr):
        return _key(jaxpr)
    specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.invars]

    def slope(function: Any) -> Any:
        def change(*x: Any) -> Any:
            moves = [np.zeros(y.shape, jax.dtypes.float0) if _is_fixed(y) else y for y in x]
            return jax.jvp(function, x, tuple(moves))

        return change

    twice = slope(slope(lambda *x: jax.core.eval_jaxpr(jaxpr, [], *x)))
    try:
        return _key(jaxpr), _key(jax.make_jaxpr(twice)(*specs))
    except Exception:  # The jaxpr cannot be differentiated.
        return object()


def _is_fixed(x: Any) -> bool:
    return not jax.dtypes.issubdtype(x.dtype, np.inexact)


def _hashes(x: Any) -> bool:
    """Tell whether `x` can be hashed. Its `__hash__` may exist and still fail on its contents."""
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _key(x: Any) -> Any:
    if isinstance(x, ClosedJaxpr) and x.jaxpr is not x:
        return _key(x.jaxpr), _key(x.consts)
    if isinstance(x, Jaxpr):
        made = (*x.constvars, *x.invars, *(v for equation in x.eqns for v in equation.outvars))
        names = {v: (k, v.aval) for k, v in enumerate(made)}

        def read(atoms: Any) -> Any:
            return tuple(
                (v.aval, _key(np.asarray(v.val))) if isinstance(v, Literal) else names[v]
                for v in atoms
            )

        equations = ((e.primitive, read(e.invars), _key(e.params)) for e in x.eqns)
        return read(x.invars), tuple(equations), read(x.outvars), _key(getattr(x, "consts", ()))
    if isinstance(x, dict):
        return tuple((name, _key(y)) for name, y in x.items() if name != "jvp_jaxpr_fun")
    if isinstance(x, tuple | list):
        return type(x), *map(_key, x)
    if isinstance(x, jax.core.Tracer) or not (hasattr(x, "__array__") or _hashes(x)):
        return object()
    if hasattr(x, "__array__") and not isinstance(x, type):
        return x.dtype, x.shape, np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()
    return repr(x) if isinstance(x, int | float) else x  # In Python, 0 == 0.0 == -0.0.

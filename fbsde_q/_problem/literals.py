"""Turn the float literals of a jaxpr into its arguments.

A function that differs only in those floats then has the same jaxpr, and reuses the compiled code.
A literal stays in the code only inside a primitive that this module does not rebuild, such as a
custom derivative rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from .jaxprs import bound, opened, scan_counts

# A function from the values of all the lifted floats, and a list of operands, to a list of results.
_Rebuilt = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]

_INLINED = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def lifted(jaxpr: Any, constants: Sequence[Any]) -> tuple[Any, list[float]]:
    """Return a closed jaxpr whose first inputs replace the floats of `jaxpr`, and their values.

    Nested calls are inlined, so the arrays that they captured become constants of the result.
    """
    literals: list[Any] = []
    run = _rebuilt(jaxpr, constants, literals)
    specs = [
        [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in atoms]
        for atoms in (literals, jaxpr.invars)
    ]
    return jax.make_jaxpr(run)(*specs), [float(x.val) for x in literals]


def _rebuilt(jaxpr: Any, constants: Sequence[Any], literals: list[Literal]) -> _Rebuilt:
    """Append the floats of `jaxpr` to `literals`, and return a function that evaluates it."""

    def numbered(atom: Any) -> Any:
        aval = atom.aval
        if (
            not isinstance(atom, Literal)
            or aval.shape
            or not jnp.issubdtype(aval.dtype, jnp.floating)
        ):
            return atom
        literals.append(atom)
        return len(literals) - 1

    steps = [([*map(numbered, x.invars)], _equation(x, literals), x.outvars) for x in jaxpr.eqns]
    outputs = [*map(numbered, jaxpr.outvars)]

    def run(floats: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, int):
                return floats[atom]
            return atom.val if isinstance(atom, Literal) else known[atom]

        for inputs, apply, results in steps:
            known.update(zip(results, apply(floats, [*map(read, inputs)]), strict=True))
        return [*map(read, outputs)]

    return run


def _equation(equation: Any, literals: list[Literal]) -> _Rebuilt:
    name, given = equation.primitive.name, equation.params

    def inner(closed: Any) -> _Rebuilt:
        return _rebuilt(*opened(closed), literals)

    if name in _INLINED:
        return inner(given[_INLINED[name]])
    if name == "cond" and given.get("branches_platforms") is None:
        return _cond([*map(inner, given["branches"])])
    if name == "while":
        test, body = inner(given["cond_jaxpr"]), inner(given["body_jaxpr"])
        return _while(test, body, given["cond_nconsts"], given["body_nconsts"])
    if name == "scan":
        options = {key: given[key] for key in ("length", "reverse", "unroll")}
        return _scan(inner(given["jaxpr"]), *scan_counts(equation), options)
    return lambda floats, operands: bound(equation, operands)


def _cond(branches: Sequence[_Rebuilt]) -> _Rebuilt:
    return lambda floats, operands: lax.switch(
        operands[0], [lambda branch=branch: branch(floats, operands[1:]) for branch in branches]
    )


def _while(test: _Rebuilt, body: _Rebuilt, tested: int, fixed: int) -> _Rebuilt:
    return lambda floats, operands: lax.while_loop(
        lambda carry: test(floats, [*operands[:tested], *carry])[0],
        lambda carry: body(floats, [*operands[tested : tested + fixed], *carry]),
        operands[tested + fixed :],
    )


def _scan(body: _Rebuilt, fixed: int, carried: int, options: dict[str, Any]) -> _Rebuilt:
    def run(floats: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        def step(carry: Sequence[Any], row: Sequence[Any]) -> tuple[Any, Any]:
            results = body(floats, [*operands[:fixed], *carry, *row])
            return results[:carried], results[carried:]

        first, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
        last, stacked = lax.scan(step, first, rows, **options)
        return [*last, *stacked]

    return run

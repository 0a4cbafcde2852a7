"""A user's function as data: a list of operations on arrays, which any version of JAX can run.

A program is translated from the function's jaxpr, with calls inlined and constants folded. Running
it calls only `OPERATIONS`, conditionals and loops.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Literal
from jaxtyping import Array

from .._problem.jaxprs import CALLS, bound, inner_jaxprs, opened, scan_counts
from .._problem.tracing import Traced, trace
from .files import Unknown
from .operations import OPERATIONS


class Untranslatable(Exception):
    """A function uses a primitive or type that a program cannot hold. The argument names it."""


class Constant(NamedTuple):
    value: Any  # A number or an array.
    dtype: str


# An int numbers a variable: first the inputs, then the results of each instruction in turn.
Operand = int | Constant


class Instruction(NamedTuple):
    operation: str
    operands: tuple[Operand, ...]
    options: dict[str, Any]


class Program(NamedTuple):
    inputs: tuple[tuple[tuple[int, ...], str], ...]  # The shape and dtype of each input.
    instructions: tuple[Instruction, ...]
    outputs: tuple[Operand, ...]

    @staticmethod
    def of(function: Traced) -> "Program":
        with jax.enable_x64(function.inputs[0].dtype == np.float64):
            return _translated(function.code.jaxpr, function.captured)

    def traced(self) -> Traced:
        return trace(lambda *point: self(*point)[0], tuple(shape for shape, _ in self.inputs))

    def __call__(self, *inputs: Any) -> list[Array]:
        known = [_array(x, dtype) for x, (_, dtype) in zip(inputs, self.inputs, strict=True)]

        def read(operands: Sequence[Operand]) -> list[Array]:
            return [_array(*x) if isinstance(x, Constant) else known[x] for x in operands]

        for name, operands, options in self.instructions:
            if name not in _LOOPS and name not in OPERATIONS:
                raise Unknown(name)
            function = _LOOPS.get(name) or OPERATIONS[name].function
            known += jax.tree.leaves(function(*read(operands), **options))
        return read(self.outputs)


def _array(value: Any, dtype: str) -> Array:
    return jnp.asarray(value, canonicalize_dtype(dtype))


def _translated(given: Any, fixed: Sequence[Any] = ()) -> Program:
    """Translate the jaxpr `given` into a program, with its first inputs set to `fixed`."""
    variables = [x.aval for x in opened(given)[0].invars[len(fixed) :]]
    inputs = tuple((tuple(x.shape), str(x.dtype)) for x in variables)
    instructions: list[Instruction] = []

    def inline(closed: Any, arguments: list[Any]) -> list[Any]:
        """Translate a jaxpr and return its outputs. A value is a variable's number or an array."""
        jaxpr, constants = opened(closed)
        values = [*map(jnp.asarray, constants), *arguments]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if (callee := _callee(equation)) is not None:
                results = inline(callee, operands)
            elif not (equation.effects or any(type(x) is int for x in operands)):
                results = bound(equation, operands)
            elif not equation.outvars and "debug" in equation.primitive.name:
                continue
            else:
                name, options = equation.primitive.name, _options(equation)
                instructions.append(Instruction(name, tuple(map(_operand, operands)), options))
                results = [len(variables) + k for k in range(len(equation.outvars))]
                variables.extend(equation.outvars)
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    outputs = inline(given, [*fixed, *range(len(inputs))])
    return Program(inputs, tuple(instructions), tuple(map(_operand, outputs)))


def _callee(equation: Any) -> Any:
    if (name := equation.primitive.name) in CALLS:
        return equation.params[CALLS[name]]
    if name == "call_hi_primitive":  # From jax 0.12 on; a table search is one example.
        specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expand)(*specs)
    return None


def _operand(value: Any) -> Operand:
    if type(value) is int:
        return value
    if not any(jax.dtypes.issubdtype(value.dtype, x) for x in (np.number, np.bool_)):
        raise Untranslatable(str(value.dtype))
    return Constant(np.asarray(value) if value.ndim else value.item(), str(value.dtype))


def _options(equation: Any) -> dict[str, Any]:
    name, given = equation.primitive.name, equation.params
    if name == "cond":
        return {"branches": tuple(map(_translated, given["branches"]))}
    if name == "while":
        test, body = _translated(given["cond_jaxpr"]), _translated(given["body_jaxpr"])
        return {
            "test": test,
            "body": body,
            "counts": (given["cond_nconsts"], given["body_nconsts"]),
        }
    if name == "scan":
        loop = {key: _plain(given[key]) for key in ("length", "reverse")}
        return {"body": _translated(given["jaxpr"]), "counts": scan_counts(equation), **loop}
    applies = name == "scatter" and inner_jaxprs(equation)
    # The bits of a float64 mean nothing in float32.
    is_wide = name == "bitcast_convert_type" and given["new_dtype"].itemsize > 4
    if name not in OPERATIONS or applies or is_wide:
        raise Untranslatable(name)
    return {key: _plain(given[key]) for key in OPERATIONS[name].options}


def _plain(option: Any) -> Any:
    """Convert a primitive's parameter to a value that JSON can hold."""
    match option:
        case tuple() | list():
            return tuple(map(_plain, option))
        case enum.IntEnum() | np.generic() | np.ndarray():
            return np.asarray(option).item()
        case enum.Enum():
            return {"FILL_OR_DROP": "fill"}.get(option.name, option.name.lower())
    return str(option) if isinstance(option, np.dtype) else option


def _cond(index: Array, *operands: Array, branches: Sequence[Program]) -> Any:
    return lax.switch(index, [x.__call__ for x in branches], *operands)


def _while(*operands: Array, test: Program, body: Program, counts: tuple[int, int]) -> Any:
    tested, fixed, first = _parts(operands, counts)
    return lax.while_loop(lambda x: test(*tested, *x)[0], lambda x: body(*fixed, *x), first)


def _scan(*operands: Array, body: Program, counts: tuple[int, int], **options: Any) -> Any:
    fixed, first, rows = _parts(operands, counts)

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        found = body(*fixed, *carry, *row)
        return found[: len(first)], found[len(first) :]

    return lax.scan(step, first, rows, **options)


def _parts(x: Sequence[Array], counts: tuple[int, int]) -> tuple[list[Array], ...]:
    return [*x[: counts[0]]], [*x[counts[0] : sum(counts)]], [*x[sum(counts) :]]


_LOOPS: dict[str, Any] = {"cond": _cond, "while": _while, "scan": _scan}

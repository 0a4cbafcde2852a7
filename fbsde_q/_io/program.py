"""A user's function as data: a list of operations on arrays, which any version of JAX can run.

A program is translated from the function's jaxpr, with calls inlined and constants folded. Running
it calls only `OPERATIONS`, conditionals, loops and the programs of custom derivative rules.
"""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Literal
from jaxtyping import Array

from .._problem.jaxprs import bound, callee, inner_jaxprs, opened, scan_counts
from .._problem.tracing import Traced, trace
from . import footprint, rules
from .files import Unknown
from .operations import OPERATIONS, Operation

# A rule may call its own function, so rules nest without end. This covers the slope of a Hessian.
_DEEPEST_RULE = 3


class Untranslatable(Exception):
    """A function uses a primitive or type that a program cannot hold. The argument names it."""


class Constant(NamedTuple):
    value: Any  # A number or an array. For a dtype that NumPy lacks, the array holds raw bytes.
    dtype: str

    @staticmethod
    def of(value: Any) -> "Constant":
        if not any(jax.dtypes.issubdtype(value.dtype, x) for x in (np.number, np.bool_)):
            raise Untranslatable(str(value.dtype))
        array = np.asarray(value)
        if array.ndim and not issubclass(array.dtype.type, np.number | np.bool_):
            array = array.view(f"V{array.itemsize}")
        return Constant(array if array.ndim else array.item(), str(value.dtype))

    def array(self) -> Array:
        is_raw = isinstance(self.value, np.ndarray) and self.value.dtype.type is np.void
        return _array(self.value.view(self.dtype) if is_raw else self.value, self.dtype)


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
        """Trace the program. Raises `Refused` if it or one of its rules needs too much memory."""
        programs, shapes = list(self._nested()), tuple(shape for shape, _ in self.inputs)
        operands = (x for part in programs for step in part.instructions for x in step.operands)
        outputs = (x for part in programs for x in part.outputs)
        stored = sum(np.size(x.value) for x in (*operands, *outputs) if isinstance(x, Constant))
        for part in programs:
            specs = (jax.ShapeDtypeStruct(x, canonicalize_dtype(y)) for x, y in part.inputs)
            needed = footprint.of_jaxpr(jax.make_jaxpr(part.__call__)(*specs).jaxpr)
            footprint.check(needed, footprint.allowance(stored, shapes))
        return trace(lambda *point: self(*point)[0], shapes)

    def __call__(self, *inputs: Any) -> list[Array]:
        known = [_array(x, dtype) for x, (_, dtype) in zip(inputs, self.inputs, strict=True)]
        if [x.shape for x in known] != [shape for shape, _ in self.inputs]:
            raise ValueError("A program was checked for inputs of other shapes.")

        def read(operands: Sequence[Operand]) -> list[Array]:
            return [x.array() if isinstance(x, Constant) else known[x] for x in operands]

        for name, operands, options in self.instructions:
            if (operation := _NESTING.get(name) or OPERATIONS.get(name)) is None:
                raise Unknown(name)
            for key in sorted(options.keys() - operation.options)[:1]:
                raise Unknown(key)
            known += jax.tree.leaves(operation.function(*read(operands), **options))
        return read(self.outputs)

    def _nested(self) -> Iterator["Program"]:
        """List this program and, at any depth, those in its instructions."""
        yield self
        options = [x.options for x in self.instructions]
        for x in jax.tree.leaves(options, is_leaf=lambda x: type(x) not in (tuple, list, dict)):
            if isinstance(x, Program):
                yield from x._nested()
            elif not isinstance(x, str | int | float | complex | None):
                raise ValueError("An option is neither plain data nor a program.")


def _array(value: Any, dtype: str) -> Array:
    return jnp.asarray(value, canonicalize_dtype(dtype))


def _translated(given: Any, fixed: Sequence[Any] = (), depth: int = 0) -> Program:
    """Translate the jaxpr `given` into a program, with its first inputs set to `fixed`.

    `depth` counts the derivative rules in which the jaxpr lies.
    """
    variables = [x.aval for x in opened(given)[0].invars[len(fixed) :]]
    inputs = tuple((tuple(x.shape), str(x.dtype)) for x in variables)
    instructions: list[Instruction] = []
    numbers = itertools.count(len(inputs))

    def emit(name: str, operands: Sequence[Any], options: dict[str, Any], count: int) -> list[Any]:
        """Append an instruction with `count` results, and return their numbers."""
        instructions.append(Instruction(name, tuple(map(_operand, operands)), options))
        return list(itertools.islice(numbers, count))

    def cast(operand: Any, dtype: Any) -> int:
        return emit("convert_element_type", [operand], {"new_dtype": str(dtype)}, 1)[0]

    def inline(closed: Any, arguments: list[Any]) -> list[Any]:
        """Translate a jaxpr and return its outputs. A value is a variable's number or an array."""
        jaxpr, constants = opened(closed)
        values = [*map(jnp.asarray, constants), *arguments]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            operands, name = list(map(read, equation.invars)), equation.primitive.name
            count, inner = len(equation.outvars), callee(equation)
            fixed = {k: x for k, x in enumerate(operands) if type(x) is not int}
            if depth < _DEEPEST_RULE and (rule := rules.rule_of(equation, inner, fixed)):
                options = {
                    "function": _translated(rule.function, (), depth),
                    "rule": _translated(rule.rule, (), depth + 1),
                }
                results = emit(rule.kind, [x for x in operands if type(x) is int], options, count)
            elif inner is not None:
                results = inline(inner, operands)
            elif len(fixed) == len(operands) and not equation.effects:
                results = bound(equation, operands)
            elif not count and "debug" in name:
                continue
            else:
                if name == "dot_general":  # A product may have a wider type than its factors.
                    dtype = equation.outvars[0].aval.dtype
                    pairs = zip(operands, equation.invars, strict=True)
                    operands = [x if y.aval.dtype == dtype else cast(x, dtype) for x, y in pairs]
                results = emit(name, operands, _options(equation, depth), count)
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    outputs = inline(given, [*fixed, *range(len(inputs))])
    return Program(inputs, tuple(instructions), tuple(map(_operand, outputs)))


def _operand(value: Any) -> Operand:
    return value if type(value) is int else Constant.of(value)


def _options(equation: Any, depth: int) -> dict[str, Any]:
    translated = functools.partial(_translated, depth=depth)
    name, given = equation.primitive.name, equation.params
    if name == "cond":
        return {"branches": tuple(map(translated, given["branches"]))}
    if name == "while":
        test, body = translated(given["cond_jaxpr"]), translated(given["body_jaxpr"])
        return {
            "test": test,
            "body": body,
            "counts": (given["cond_nconsts"], given["body_nconsts"]),
        }
    if name == "scan":
        loop = {key: _plain(given[key]) for key in ("length", "reverse")}
        return {"body": translated(given["jaxpr"]), "counts": scan_counts(equation), **loop}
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
        outputs = body(*fixed, *carry, *row)
        return outputs[: len(first)], outputs[len(first) :]

    return lax.scan(step, first, rows, **options)


def _parts(x: Sequence[Array], counts: tuple[int, int]) -> tuple[list[Array], ...]:
    return [*x[: counts[0]]], [*x[counts[0] : sum(counts)]], [*x[sum(counts) :]]


# The operations whose options are programs.
_NESTING = {
    "cond": Operation(_cond, ("branches",)),
    "while": Operation(_while, ("test", "body", "counts")),
    "scan": Operation(_scan, ("body", "counts", "length", "reverse")),
    "custom_jvp": Operation(rules.with_jvp, ("function", "rule")),
    "custom_vjp": Operation(rules.with_vjp, ("function", "rule")),
}

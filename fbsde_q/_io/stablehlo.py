"""Clean and check the StableHLO module inside the code of `jax.export`."""

import dataclasses
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import export
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from . import footprint
from .footprint import Refused, Step

# Of the operations in these dialects, only those in `_OUTWARD` reach beyond their operands.
_DIALECTS = "builtin", "chlo", "func", "sdy", "stablehlo"
_OUTWARD = re.compile(r"send|recv|infeed|outfeed|all_|collective|cross-replica|reduce_scatter")
# The custom calls to which JAX lowers linear algebra, random bits and shapes of unknown size.
_CUSTOM_CALLS = re.compile(
    r"""
    (lapack_[sdcz]|cusolver_|hipsolver_)
        (geev|gees|gehrd|geqp3|geqrf|gesdd|gesvdj?|getrf|gtsv|heevd|hetrd|orgqr|ormqr|potrf|syevd
        |sytrd|trsm|ungqr|unmqr)_ffi
    | (cu|hip)_(lu_pivots_to_permutation|threefry2x32_ffi) | (cu|hip)sparse_gtsv2_ffi
    | Eigh | LuDecomposition | Qr | ProductOfElementaryHouseholderReflectors | ApproxTopK
    | stablehlo\.dynamic_(approx_top_k|reduce_window|rng_bit_generator|top_k)
    | mhlo\.(erf|tan|topk) | AllocateBuffer | Sharding | shape_assertion
    """,
    re.VERBOSE,
)
# XLA inlines every call, so a few functions that each call the next twice could fill the memory.
_MOST_OPERATIONS = 2**17


def without_locations(made: export.Exported) -> export.Exported:
    """Remove the source locations, which name the user's files and folders."""
    with make_ir_context():
        module = mlir.deserialize_portable_artifact(made.mlir_module_serialized)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        age = stablehlo.StablehloCompatibilityRequirement.WEEK_4  # As `jax.export` chooses.
        version = stablehlo.get_version_from_compatibility_requirement(age)
        code = mlir.serialize_portable_artifact(module, version, True)
    return dataclasses.replace(made, mlir_module_serialized=code)


def check_operations(made: export.Exported) -> None:
    """Raise `Refused` unless the code is array arithmetic of a bounded length."""
    with make_ir_context():
        module = mlir.deserialize_portable_artifact(made.mlir_module_serialized)
        for operation in _nested(module.operation):
            if (name := operation.name) == "stablehlo.custom_call":
                name = ir.StringAttr(operation.attributes["call_target_name"]).value
                is_allowed = bool(_CUSTOM_CALLS.fullmatch(name))
            else:
                is_allowed = name.split(".")[0] in _DIALECTS and not _OUTWARD.search(name)
            if not is_allowed:
                raise Refused(f"calls {name[:80]!r}, which is not known to be array arithmetic")
        if _measured(module, _length) > _MOST_OPERATIONS:
            raise Refused(f"has more than {_MOST_OPERATIONS:,} operations")


def check_memory(made: export.Exported, rows: int, shapes: Sequence[Sequence[int]]) -> None:
    """Raise `Refused` if a call on `rows` points, with those input shapes, needs too much memory.

    The shapes inside the code may be any function of `rows`, so each count needs its own check.
    """
    pairs = zip(shapes, made.in_avals, strict=True)
    specs = (jax.ShapeDtypeStruct((rows, *shape), x.dtype) for shape, x in pairs)
    with jax.enable_x64(made.in_avals[0].dtype.itemsize == 8):
        lowered: Any = jax.jit(made.call).lower(*specs).compiler_ir()
    lowered.operation.write_bytecode(code := io.BytesIO())
    with make_ir_context():
        refined = mlir.refine_polymorphic_shapes(code.getvalue(), enable_shardy=True)
        needed = _measured(ir.Module.parse(refined), _peak)
    # The code also computes a derivative along each entry of the point.
    directions = max(map(footprint.size, shapes))
    allowed = directions * footprint.allowance(len(made.mlir_module_serialized) // 4, shapes)
    footprint.check(needed // rows, allowed)


_Measure = Callable[[Any, Callable[[Any], list[int]]], int]


def _measured(module: Any, measure: _Measure) -> int:
    """Apply `measure(block, inner)` to the functions of a module, and return the largest result.

    `inner(operation)` measures each block that the operation holds or calls.
    """
    functions = {
        ir.StringAttr(x.attributes["sym_name"]).value: x
        for x in _nested(module.operation)
        if x.name == "func.func"
    }

    @functools.cache
    def of_function(name: str) -> int:
        return max(inner(functions[name]), default=0)

    def inner(operation: Any) -> list[int]:
        called = (of_function(x) for x in _symbols(operation) if x in functions)
        return [*(measure(x, inner) for x in _blocks(operation)), *called]

    return max(map(of_function, functions))


def _length(block: Any, inner: Callable[[Any], list[int]]) -> int:
    return sum(1 + sum(inner(x.operation)) for x in block)


def _peak(block: Any, inner: Callable[[Any], list[int]]) -> int:
    def step(operation: Any) -> Step:
        operands = [x for part in _nested(operation) for x in part.operands]
        results = {x: _size(x.type) for x in operation.results}
        return Step(operands, results, max(inner(operation), default=0))

    return footprint.peak([step(x.operation) for x in block])


def _size(kind: Any) -> int:
    if isinstance(kind, ir.TupleType):
        return sum(_size(kind.get_type(k)) for k in range(kind.num_types))
    return footprint.size(ir.RankedTensorType(kind).shape)


def _symbols(operation: Any) -> Iterator[str]:
    """List the names to which an operation refers, such as the function that it calls."""
    for name in operation.attributes:
        value = operation.attributes[name]
        parts = value if isinstance(value, ir.ArrayAttr) else [value]
        yield from (x.value for x in parts if isinstance(x, ir.FlatSymbolRefAttr))


def _blocks(operation: Any) -> Iterator[Any]:
    return (block for region in operation.regions for block in region)


def _nested(operation: Any) -> Iterator[Any]:
    yield operation
    for block in _blocks(operation):
        for inner in block:
            yield from _nested(inner.operation)

"""Kernels that serve grids of any shape, so that refining a grid compiles nothing.

XLA compiles a program for each shape of its arguments, which takes longer than a sweep of most
grids. So the last axis of every array here is flat and has one of a few capacities, of which only
the first entries are in use. A kernel is written for one tile of consecutive entries. It runs in a
loop whose length is an argument, and so its work follows the size of the grid, not the capacity.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._compiling import (
    FOR_ELEMENTWISE,
    FOR_STENCILS,
    FOR_TINY_TILES,
    Programs,
    compiler_options,
    kind_of,
)
from .._threads import in_background
from .tiles import Flat, Tile, pick
from .workspace import Field, Kind, Span


def tiled(function: Callable[..., Any], on_cpu: Any = FOR_ELEMENTWISE) -> Callable[..., Any]:
    """Turn `function(tile, *arguments)` into a kernel `(span, *arguments)` that returns fields.

    The function returns a pytree of arrays whose last axis is the tile. Its keyword arguments are
    static. The kernel waits neither for the device nor for the compiler.
    """
    programs = Programs()

    @functools.wraps(function)
    def kernel(span: Span, *arguments: Any, **static: Any) -> Any:
        work = span.workspace
        is_in_turn, (leaves, tree) = not work.backlog, jax.tree.flatten(arguments)
        kinds = [x.kind if type(x) is Field else kind_of(x) for x in leaves]
        key = span.capacity, span.tile, work.settings, *static.items(), *kinds
        build = functools.partial(_built, function, span, tree, leaves, static, on_cpu)
        program = programs.get(tree, key, build)
        results = [Field(x, kind, span.size, work.backlog) for x, kind in program.results]
        # Processes must send arrays and launch programs in one order, whichever compiles first.
        if is_in_turn and (program.is_compiled() or work.layout.spans_processes):
            _launch(program, span, leaves, results)
        else:
            work.backlog.add(functools.partial(_launch, program, span, leaves, results))
        return program.tree.unflatten(results)

    return kernel


# For a kernel that spends its time reading shifted tiles of a field, in a loop.
tiled_stencil = functools.partial(tiled, on_cpu=FOR_STENCILS)


@dataclasses.dataclass
class _Program:
    """A kernel for one kind of arguments. It starts to compile when it is made."""

    traced: jax.stages.Traced
    results: list[tuple[jax.ShapeDtypeStruct, Kind]]
    tree: Any  # Of the results.

    def __post_init__(self) -> None:
        self._compiling = in_background(self.traced.lower().compile)

    def is_compiled(self) -> bool:
        return "compiled" in vars(self) or self._compiling.done()  # The first is far quicker.

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self._compiling.result()


def _arrays(leaves: list[Any]) -> list[Any]:
    return [x.array if type(x) is Field else x for x in leaves]


def _launch(program: _Program, span: Span, leaves: list[Any], results: list[Field]) -> None:
    work = span.workspace
    if span.earlier is None:
        targets = [work.blank(x.kind) for x in results]
    else:
        targets, span.earlier.spare = [span.earlier.array], None
    with work.ordering():
        arrays = program.compiled(targets, span.bounds, *_arrays(leaves))
    # A table much larger than the fields is rare, and would hold on to its memory.
    is_reused = span.capacity <= 2 * work.capacity
    for field, array in zip(results, arrays, strict=True):
        field.array, field.spare = array, work.spare[field.kind] if is_reused else None


def _built(
    function: Callable[..., Any], span: Span, tree: Any, leaves: list[Any], static: Any, on_cpu: Any
) -> tuple[_Program, Any]:
    """Trace the loop over the tiles, and start to compile it."""
    length, margin, layout = span.tile, span.workspace.tile, span.workspace.layout
    margins = [x.kind.margin if type(x) is Field else None for x in leaves]

    @jax.jit  # The loop reuses its trace.
    def one_tile(start: Array, *arrays: Array) -> Any:
        each = zip(arrays, margins, strict=True)
        given = tree.unflatten(x if margin is None else Flat(x, margin) for x, margin in each)
        return function(Tile(start, length), *given, **static)

    traced = one_tile.trace(np.int32(0), *_arrays(leaves))

    def run(results: list[Array], bounds: Array, *leaves: Array) -> list[Array]:
        def step(state: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
            start, results = state
            tiles = jax.tree.leaves(one_tile(start, *leaves))
            # The devices share the work of a tile, and then each has all of it.
            tiles = [layout.split(layout.split(x, -1), None) for x in tiles]
            write = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, axis=-1, allow_negative_indices=False
            )
            place = margin + bounds[2] + start
            results = [write(x, y, place) for x, y in zip(results, tiles, strict=True)]
            return start + jnp.minimum(length, bounds[1] - jax.lax.rem(start, bounds[1])), results

        return jax.lax.while_loop(lambda x: x[0] < bounds[0], step, (np.int32(0), results))[1]

    run.__name__ = function.__name__
    shapes, structure = jax.tree.flatten(traced.out_info)
    results = [
        jax.ShapeDtypeStruct((*x.shape[:-1], span.capacity), x.dtype, sharding=layout.replicated)
        for x in shapes
    ]
    placed: Any = {} if layout.mesh is None else {"out_shardings": layout.replicated}
    for_its_size = FOR_TINY_TILES if span.tile < 64 else {}
    options = compiler_options(on_cpu | for_its_size, layout.platform)
    jitted = jax.jit(run, donate_argnums=0, compiler_options=options, **placed)
    loop = jitted.trace(results, span.bounds, *_arrays(leaves))
    fields = [(x, Kind(x.shape, x.dtype, margin)) for x in results]
    return _Program(loop, fields, structure), traced.jaxpr.jaxpr


@tiled
def gathered(tile: Tile, values: Flat, index: Flat) -> Array:
    return pick(values, tile(index))


@tiled
def counted(tile: Tile, stride: Array, size: Array, period: Array) -> Array:
    """Count to `size` over and over, once each `stride` entries. Start again each `period`."""
    return jax.lax.rem(jax.lax.div(jax.lax.rem(tile.entries, period), stride), size)


@tiled
def mapped(tile: Tile, function: Callable[..., Any], *vectors: list[Flat]) -> Any:
    """Apply `function`, a pytree, at each entry. A list of fields gives it each of its vectors."""
    columns = (jnp.stack(list(map(tile, x))) for x in vectors)
    return jax.vmap(lambda *point: function(*point), in_axes=-1, out_axes=-1)(*columns)

"""Kernels that serve grids of any shape, so that refining a grid compiles nothing.

XLA compiles a program for each shape of its arguments, which takes longer than a sweep of most
grids. So the last axis of every array here is flat and has one of a few capacities, of which only
the first entries are in use. A kernel is written for one tile of consecutive entries. It runs in a
loop whose length is an argument, and so its work follows the size of the grid, not the capacity.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._compiling import FOR_ELEMENTWISE, FOR_STENCILS, Programs, compiler_options
from .._devices import Layout, fetch
from .._threads import Backlog, in_background, out_of_order

_Tree = TypeVar("_Tree")

# A kernel is compiled again for each capacity, so a small array takes one of only these.
CAPACITIES = (2**12, 2**16, 2**19)
# Up to here a larger capacity is a power of two. Past it, memory counts for more than compiling.
_LARGE = 2**21
# Beside its entries a field has a margin, and room for the tiles that run on past its end.
SPARE_TILES = 3

# Arrays that are free, the oldest first: a kernel may not have finished reading the newest.
Spare = collections.deque[Array]


def capacity_for(size: int, is_tight: bool = False) -> int:
    """Round a size up to a capacity. If memory `is_tight`, any power of two will do."""
    step = 1 << ((size - 1).bit_length() - 3 * (size > _LARGE))
    return next((x for x in CAPACITIES if x >= size and not is_tight), -(-size // step) * step)


def tile_length(capacity: int, layout: Layout) -> int:
    """A CPU is fastest on a tile that stays in its cache. An accelerator needs a large one."""
    length = min(capacity // 64, 2**12) if layout.platform == "cpu" else min(capacity // 8, 2**22)
    return max(length // layout.count, 8) * layout.count


@dataclasses.dataclass(frozen=True)
class Flat:
    """A `Field` as a kernel sees it. An index selects some of its rows.

    Its entries follow a `margin` of one tile, so that a tile which starts before them is still a
    slice of the array. Further back, a tile holds no entry, and may read anything.
    """

    array: Array
    margin: int

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: int | slice) -> "Flat":
        return Flat(self.array[rows], self.margin)

    def __iter__(self) -> Iterator["Flat"]:
        return (self[row] for row in range(len(self)))


def pick(field: Flat, index: Any) -> Array:
    """Read the entries `index` of `field`, in each of its rows if it has several."""
    return pick_run(field, index, 1)[0]


def pick_run(field: Flat, first: Any, count: int) -> list[Array]:
    """Read `count` consecutive entries from each `first`. XLA then checks only one index."""
    room, index = field.array.shape[-1] - count + 1, first + field.margin
    runs = (jax.lax.slice_in_dim(field.array, j, j + room, axis=-1) for j in range(count))
    return [
        x.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in runs
    ]


def stored(tiles: _Tree) -> _Tree:
    """Have `tiles` computed once, in loops of their own.

    XLA would fuse them into each row of each result. A loop with a gather is not vectorised.
    """
    return jax.lax.optimization_barrier(tiles)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The consecutive entries that a kernel computes in one pass of its loop."""

    start: Any
    length: int

    @property
    def entries(self) -> Array:
        return self.start + jnp.arange(self.length, dtype=jnp.int32)

    def __call__(self, field: Flat) -> Array:
        """Read the entries of `field` that lie in this tile."""
        start = self.start + field.margin
        return jax.lax.dynamic_slice_in_dim(
            field.array, start, self.length, axis=-1, allow_negative_indices=False
        )

    def shifted(self, offset: Any) -> "Tile":
        return Tile(self.start + offset, self.length)

    def wrapped(self, period: Any) -> "Tile":
        """Return this tile in a periodic table, which must run on for a tile past its period."""
        return Tile(jax.lax.rem(self.start, period), self.length)


class Workspace:
    """The arrays of a sweep, on the devices of `layout`.

    A kernel overwrites an array that is no longer needed. Clearing a new one would take time in
    proportion to its capacity.
    """

    def __init__(self, capacity: int, is_tight: bool, layout: Layout) -> None:
        self.capacity_for = functools.partial(capacity_for, is_tight=is_tight)
        self.capacity, self.layout, self.tile = capacity, layout, tile_length(capacity, layout)
        self.settings = layout, floats(0).dtype, jax.default_device.value
        self.backlog, self.spare = Backlog(), _spare_arrays(capacity, self.settings)
        # Several devices must run their programs in the same order.
        is_one_cpu = layout.platform == "cpu" and layout.mesh is None
        self.ordering = out_of_order if is_one_cpu else contextlib.nullcontext

    def span(self, size: int, *, row: int = 0, room: int = 1) -> "Span":
        """Describe results of `size` entries, with `room` for as many of the usual arrays.

        No tile runs on from one `row` of entries into the next.
        """
        needed, usual = size + SPARE_TILES * self.tile, room * min(self.capacity, CAPACITIES[-1])
        bounds = self.put(np.array([size, row or size, 0], np.int32))
        return Span(
            self, size, bounds, usual if needed <= usual else self.capacity_for(needed), self.tile
        )

    def put(self, tree: Any) -> Any:
        """Send small arrays to every device."""
        return jax.device_put(tree, self.layout.replicated)

    def table(self, values: np.ndarray, span: "Span | None" = None) -> "Field":
        """Send an array from the host. With a `span`, kernels take it as they do its results."""
        values, size = floats(values) if values.dtype.kind == "f" else values, values.shape[-1]
        small = self.capacity_for(max(size, min(self.capacity, CAPACITIES[1])))
        capacity, margin = (span.capacity, self.tile) if span else (small, 0)
        padded = np.zeros((*values.shape[:-1], capacity), values.dtype)
        padded[..., margin : margin + size] = values
        return Field(self.put(padded), size, margin, self.backlog)

    def blank(self, kind: tuple[tuple[int, ...], Any]) -> Array:
        """Return an array of that shape and type, whose entries may be anything."""
        try:
            return self.spare[kind].popleft()
        except IndexError:
            return jax.device_put(np.zeros(*kind), self.layout.replicated, may_alias=False)


def _spare_arrays(capacity: int, settings: Any) -> dict[Any, Spare]:
    """Small arrays outlive their solve, which would spend a tenth of its time on new pages."""
    is_small = capacity <= CAPACITIES[-1]
    return _kept_arrays(capacity, settings) if is_small else collections.defaultdict(Spare)


@functools.lru_cache(maxsize=1)
def _kept_arrays(capacity: int, settings: Any) -> dict[Any, Spare]:
    return collections.defaultdict(Spare)


class Span(NamedTuple):
    """The entries that a kernel computes."""

    workspace: Workspace
    size: int
    bounds: Any  # The number of entries to compute, the length of a row and the first place.
    capacity: int  # Of the results.
    tile: int
    earlier: "Field | None" = None  # A result that gives up its array to this one.

    def after(self, origin: int, earlier: "Field") -> "Span":
        """Describe a result that goes on from the first `origin` entries of an `earlier` one."""
        bounds = np.array([self.size, self.size, origin], np.int32)
        return self._replace(size=origin + self.size, bounds=bounds, earlier=earlier)


class Field:
    """A flat array on the device whose first `size` entries are in use.

    A kernel receives it as a `Flat`. When the field is dropped, its workspace takes the array back.
    While its own kernel is in the `backlog`, the array is only a shape and a type.
    """

    __slots__ = "array", "backlog", "margin", "size", "spare"

    def __init__(self, array: Any, size: int, margin: int, backlog: Backlog) -> None:
        self.array, self.size, self.margin, self.backlog = array, size, margin, backlog
        self.spare: Spare | None = None

    def __del__(self) -> None:
        if self.spare is not None:
            self.spare.append(self.array)

    @property
    def nbytes(self) -> int:
        return self.array.size * self.array.dtype.itemsize

    def wait(self) -> None:
        """Return once the device has computed this field."""
        self.backlog.work_off()
        self.array.block_until_ready()

    def fetch(self) -> np.ndarray:
        """Copy the entries in use to the host."""
        self.wait()
        array, end = self.array, self.margin + self.size
        if next(iter(array.devices())).platform != "cpu":  # A CPU shares the array, for nothing.
            array = array[..., : capacity_for(end)]
        return np.array(fetch(array)[..., self.margin : end])


jax.tree_util.register_pytree_node(
    Field, lambda x: ((x.array,), x.margin), lambda margin, x: cast(Field, Flat(x[0], margin))
)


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
        settings = span.capacity, span.tile, work.settings, *static.items()

        def build() -> tuple[_Program, Any]:
            return _built(function, span, tree, leaves, static, on_cpu)

        program = programs.get(tree, leaves, settings, build)
        results = [Field(x, span.size, work.tile, work.backlog) for x in program.results]
        if is_in_turn and program.compiled.done():
            _launch(program, span, leaves, results)
        else:
            held = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, Field))
            work.backlog.add(
                program.compiled, lambda: _launch(program, span, jax.tree.leaves(held), results)
            )
        return program.tree.unflatten(results)

    return kernel


# For a kernel that spends its time reading the stencils of a field.
tiled_stencil = functools.partial(tiled, on_cpu=FOR_STENCILS)


class _Program(NamedTuple):
    traced: jax.stages.Traced
    compiled: Future[jax.stages.Compiled]
    results: list[jax.ShapeDtypeStruct]
    tree: Any


def _launch(program: _Program, span: Span, leaves: list[Any], results: list[Field]) -> None:
    work, kinds = span.workspace, [(x.shape, x.dtype) for x in program.results]
    if span.earlier is None:
        targets = list(map(work.blank, kinds))
    else:
        targets, span.earlier.spare = [span.earlier.array], None
    with work.ordering():
        arrays = program.compiled.result()(targets, span.bounds, *leaves)
    # A table much larger than the fields is rare, and would hold on to its memory.
    is_reused = span.capacity <= 2 * work.capacity
    for field, array, kind in zip(results, arrays, kinds, strict=True):
        field.array, field.spare = array, work.spare[kind] if is_reused else None


def _built(
    function: Callable[..., Any], span: Span, tree: Any, leaves: list[Any], static: Any, on_cpu: Any
) -> tuple[_Program, Any]:
    """Trace the loop over the tiles, and start to compile it."""
    length, margin, layout = span.tile, span.workspace.tile, span.workspace.layout

    def one_tile(start: Array, *leaves: Array) -> Any:
        return function(Tile(start, length), *tree.unflatten(leaves), **static)

    traced, shapes = jax.make_jaxpr(one_tile, return_shape=True)(np.int32(0), *leaves)

    def run(results: list[Array], bounds: Array, *leaves: Array) -> list[Array]:
        def step(state: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
            start, results = state
            tiles = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, start, *leaves)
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
    shapes, structure = jax.tree.flatten(shapes)
    results = [
        jax.ShapeDtypeStruct((*x.shape[:-1], span.capacity), x.dtype, sharding=layout.replicated)
        for x in shapes
    ]
    placed: Any = {} if layout.mesh is None else {"out_shardings": layout.replicated}
    options = compiler_options(on_cpu, layout.platform)
    jitted = jax.jit(run, donate_argnums=0, compiler_options=options, **placed)
    loop = jitted.trace(results, span.bounds, *leaves)
    return _Program(loop, in_background(loop.lower().compile), results, structure), traced.jaxpr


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

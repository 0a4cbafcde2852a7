"""The flat arrays of a sweep. Each has one of a few capacities, and is used over and over."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array

from .._arrays import floats
from .._compiling import jit
from .._devices import Layout, fetch
from .._threads import Backlog, out_of_order

# A kernel is compiled again for each capacity, so a small array takes one of only these.
CAPACITIES = (2**12, 2**16, 2**19)
# An accelerator also takes these, if it has the memory. It sweeps them faster than it compiles.
LARGER_CAPACITIES = (2**22, 2**24)
# Up to here a larger capacity is a power of two. Past it, memory counts for more than compiling.
_LARGE = 2**21
# Beside its entries a field has a margin, and room for the tiles that run on past its end.
SPARE_TILES = 3

# Arrays that are free, the oldest first: a kernel may not have finished reading the newest.
Spare = collections.deque[Array]


def capacity_for(size: int, preferred: Sequence[int] = CAPACITIES) -> int:
    """Round a size up to a capacity, which is one of the `preferred` if any is large enough."""
    step = 1 << ((size - 1).bit_length() - 3 * (size > _LARGE))
    return next((x for x in preferred if x >= size), -(-size // step) * step)


def least_capacity(capacity: int, preferred: Sequence[int]) -> int:
    """Return what the smaller fields of a sweep take, so that they share kernels with the rest."""
    return min(capacity, max(preferred, default=CAPACITIES[-1]))


def tile_length(capacity: int, layout: Layout) -> int:
    """A CPU is fastest on a tile that stays in its cache. An accelerator needs a large one."""
    length = min(capacity // 64, 2**12) if layout.platform == "cpu" else min(capacity // 8, 2**22)
    return max(length // layout.count, 8) * layout.count


class Workspace:
    """The arrays of a sweep, on the devices of `layout`.

    A kernel overwrites an array that is no longer needed. Clearing a new one would take time in
    proportion to its capacity.
    """

    def __init__(self, capacity: int, preferred: Sequence[int], layout: Layout) -> None:
        self.capacity_for = functools.partial(capacity_for, preferred=preferred)
        self._least = least_capacity(capacity, preferred)
        self.capacity, self.layout, self.tile = capacity, layout, tile_length(capacity, layout)
        self.settings = layout.mesh, floats(0).dtype, jax.default_device.value
        self._bounds: dict[tuple[int, int], Array] = {}
        self.backlog, self.spare = Backlog(), _spare_arrays(capacity, self.settings)
        # Several devices must run their programs in the same order.
        self._is_one_cpu = layout.platform == "cpu" and layout.mesh is None
        self.ordering = out_of_order if self._is_one_cpu else contextlib.nullcontext

    def span(self, size: int, *, row: int = 0, room: int = 1) -> "Span":
        """Describe results of `size` entries, with `room` for as many of the usual arrays.

        No tile runs on from one `row` of entries into the next.
        """
        needed, usual = size + SPARE_TILES * self.tile, room * self._least
        if (key := (size, row or size)) not in self._bounds:
            self._bounds[key] = self.put(np.array([*key, 0], np.int32))
        capacity = usual if needed <= usual else self.capacity_for(needed)
        return Span(self, size, self._bounds[key], capacity, self.tile)

    def put(self, tree: Any) -> Any:
        """Send small arrays to every device."""
        return jax.device_put(tree, self.layout.replicated)

    def table(self, values: np.ndarray, span: "Span | None" = None) -> "Field":
        """Send an array from the host. With a `span`, kernels take it as they do its results."""
        field = self.argument(values, span)
        field.array = self.put(field.array)
        return field

    def argument(self, values: np.ndarray, span: "Span | None" = None) -> "Field":
        """Return a `table` for one launch only. That sends it, more quickly than `put` does."""
        values, size = floats(values) if values.dtype.kind == "f" else values, values.shape[-1]
        small = self.capacity_for(max(size, min(self.capacity, CAPACITIES[1])))
        capacity, margin = (span.capacity, self.tile) if span else (small, 0)
        padded = np.zeros((*values.shape[:-1], capacity), values.dtype)
        padded[..., margin : margin + size] = values
        return Field(padded, Kind(padded.shape, padded.dtype, margin), size, self.backlog)

    def blank(self, kind: "Kind") -> Array:
        """Return an array of that shape and type, whose entries may be anything."""
        try:
            return self.spare[kind].popleft()
        except IndexError:
            if self._is_one_cpu:
                return _untouched(kind.shape, kind.dtype)
            return jnp.zeros(kind.shape, kind.dtype, device=self.layout.replicated)


@functools.partial(jit, static_argnums=(0, 1))
def _untouched(shape: tuple[int, ...], dtype: Any) -> Array:
    """Allocate an array without writing to it, so that only the pages in use are ever mapped."""
    return buffer_callback(lambda context, out: None, jax.ShapeDtypeStruct(shape, dtype))()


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


class Kind(NamedTuple):
    """All that the code of a kernel knows of a field."""

    shape: tuple[int, ...]
    dtype: Any
    margin: int  # The place of the first entry.


class Field:
    """A flat array on the device whose first `size` entries are in use.

    A kernel receives it as a `Flat`. When the field is dropped, its workspace takes the array back.
    While its own kernel is in the `backlog`, the array is only a shape and a type.
    """

    __slots__ = "array", "backlog", "kind", "size", "spare"

    def __init__(self, array: Any, kind: Kind, size: int, backlog: Backlog) -> None:
        self.array, self.kind, self.size, self.backlog = array, kind, size, backlog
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
        return np.array(self.viewed())

    def viewed(self) -> np.ndarray:
        """Return the entries in use, which may be overwritten once this field is dropped."""
        self.wait()
        array, start = self.array, self.kind.margin
        if next(iter(array.devices())).platform != "cpu":  # A CPU shares the array, for nothing.
            array, start = array[..., start : start + capacity_for(self.size)], 0
        return fetch(array)[..., start : start + self.size]

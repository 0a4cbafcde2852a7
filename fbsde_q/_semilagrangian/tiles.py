"""How a kernel reads its fields: by a tile of consecutive entries, or by gathering."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._platform import platform

_Tree = TypeVar("_Tree")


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
    places = field.array.at[..., index + field.margin]
    return places.get(mode="promise_in_bounds", wrap_negative_indices=False)


def loads_vectors(count: int) -> bool:
    """A CPU is quickest if it copies a cubic's run of entries whole, in a loop of its own."""
    return count > 2 and platform() == "cpu"


def pick_run(field: Flat, first: Array, count: int) -> list[Array]:
    """Read `count` consecutive entries from each `first`. XLA then checks only one index."""
    if loads_vectors(count):
        (*rows, _), last = field.array.shape, field.array.ndim - 1
        layout = jax.lax.GatherDimensionNumbers((*range(last), last + 1), (), (last,))
        places = stored(first + field.margin)[:, None]
        runs = jax.lax.gather(field.array, places, layout, (*rows, count), mode="promise_in_bounds")
        return list(jnp.unstack(stored(runs), axis=-1))
    room, first = field.array.shape[-1] - count + 1, stored(first + field.margin)
    shifted = (jax.lax.slice_in_dim(field.array, j, j + room, axis=-1) for j in range(count))
    return [pick(Flat(x, 0), first) for x in shifted]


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

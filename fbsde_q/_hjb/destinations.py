"""Jumps on a lattice: V where they land is multilinear in the nodes around that point.

Those weights are not negative, so the scheme stays monotone.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import add_up, search, take
from .geometry import Field, Spacing, StencilGeometry

ByMark = Float[Array, "marks *grid"]


class Cell(NamedTuple):
    """Along one continuous axis, where the jumps land."""

    rise: Int[Array, "marks *grid"]  # From the flat index of its lower node to that of its upper.
    share: ByMark
    width: ByMark
    beyond: ByMark  # How far past the grid: negative below it, and positive above.


class Destinations(NamedTuple):
    rate: ByMark  # Of the jumps after which the process goes on.
    ends: ByMark  # Of the others.
    paid: ByMark  # The rate of their rewards.
    corner: Int[Array, "marks *grid"]  # The flat index of the lowest node of the cell.
    cells: dict[int, Cell]
    total: Field  # The sum of `rate`.

    @staticmethod
    def of(
        geometry: StencilGeometry,
        rate: ByMark,
        ends: ByMark,
        paid: ByMark,
        to: Float[Array, "marks n *grid"],
    ) -> "Destinations":
        corner, cells = jnp.zeros(rate.shape, jnp.int32), {}
        for i, axis in enumerate(geometry.axes):
            stride, x, nodes = math.prod(geometry.shape[i + 1 :]), to[:, i], axis.x.ravel()
            if i in geometry.moving:
                low, high, *place = _located(axis, x)
                cells[i] = Cell((stride * (high - low)).astype(jnp.int32), *place)
            else:
                low = search((nodes[1:] + nodes[:-1]) / 2, x)
            corner += stride * low.astype(jnp.int32)
        if geometry.inside is not None:
            cells = {i: _kept_inside(geometry.inside.ravel(), corner, cells, i) for i in cells}
        return Destinations(rate, ends, paid, corner, cells, add_up(rate))

    def values(self, u: Field) -> ByMark:
        """`u` where each jump lands."""
        flat = u.ravel()

        def between(index: Array, cells: list[Cell]) -> Array:
            if not cells:
                return take(flat, index)
            low, high = (between(index + k, cells[1:]) for k in (0, cells[0].rise))
            return low + cells[0].share * (high - low)

        return between(self.corner, list(self.cells.values()))

    def change(self, u: Field) -> Field:
        """The rate at which the jumps that go on change `u`."""
        return add_up(self.rate * (self.values(u) - u))

    def gain(self, v: Field) -> Field:
        """Their term in the Hamiltonian."""
        return self.change(v) + add_up(self.paid - self.ends * v)

    def links(self) -> Iterator[tuple[Int[Array, "marks *grid"], ByMark]]:
        """For each corner of the cell, its flat index and the rate of jumps to it."""
        for sides in itertools.product((0, 1), repeat=len(self.cells)):
            index, rate = self.corner, self.rate
            for side, cell in zip(sides, self.cells.values(), strict=True):
                index, rate = (
                    index + side * cell.rise,
                    rate * (cell.share if side else 1 - cell.share),
                )
            yield index, rate

    def bends(self, i: int, second: Field) -> tuple[ByMark, ByMark]:
        """The `second` derivative along axis `i` at both ends of a cell, times its width^2."""
        cell, ends = self.cells[i], []
        for side in (0, 1):
            on_side = self.cells | {i: cell._replace(share=jnp.full_like(cell.share, side))}
            ends.append(self._replace(cells=on_side).values(second) * cell.width**2)
        return ends[0], ends[1]


def _kept_inside(inside: Array, corner: Array, cells: dict[int, Cell], i: int) -> Cell:
    """V may jump at the edge of the domain, so a cell across it is read at its inner end."""
    low = corner + sum(x.rise * (x.share > 0.5) for j, x in cells.items() if j != i)
    first, second = (take(inside, low + k) for k in (0, cells[i].rise))
    return cells[i]._replace(share=jnp.where(first == second, cells[i].share, second))


def _located(axis: Spacing, x: Array) -> tuple[Any, ...]:
    """The nodes on either side of `x`, and the last three fields of its `Cell`."""
    nodes, last = axis.x.ravel(), axis.is_used.sum() - 1
    if axis.period is None:
        inside = jnp.nan_to_num(x).clip(nodes[0], nodes[last])
        beyond, last = jnp.nan_to_num(x - inside, posinf=0, neginf=0), last - 1
    else:
        inside, beyond = nodes[0] + jnp.nan_to_num((x - nodes[0]) % axis.period), jnp.zeros_like(x)
    low = (search(nodes, jax.lax.stop_gradient(inside)) - 1).clip(0, last)
    high = take(axis.upper, low)
    width = take(nodes, high) - take(nodes, low)
    width = width if axis.period is None else width % axis.period
    return low, high, (inside - take(nodes, low)) / width, width, beyond

"""The destinations of jumps on a grid, at which V is interpolated multilinearly.

The weights are nonnegative, so the scheme stays monotone.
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
    """The cells in which the jumps land, along one continuous axis."""

    rise: Int[Array, "marks *grid"]  # The flat index of the upper node minus that of the lower.
    share: ByMark
    width: ByMark
    beyond: ByMark  # How far past the grid: negative below it, and positive above.


class Destinations(NamedTuple):
    rate: ByMark  # The rate of the jumps after which the process continues.
    ends: ByMark  # The rate of the jumps that end the process.
    paid: ByMark  # The reward per unit time from both kinds of jump.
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
        """Interpolate `u` at the destination of each jump."""
        flat = u.ravel()

        def between(index: Array, cells: list[Cell]) -> Array:
            if not cells:
                return take(flat, index)
            low, high = (between(index + k, cells[1:]) for k in (0, cells[0].rise))
            return low + cells[0].share * (high - low)

        return between(self.corner, list(self.cells.values()))

    def change(self, u: Field) -> Field:
        """Return the sum over the marks of rate * (u(destination) - u)."""
        return add_up(self.rate * (self.values(u) - u))

    def gain(self, v: Field) -> Field:
        """Return the jumps' term in the Hamiltonian, including rewards and exits."""
        return self.change(v) + add_up(self.paid - self.ends * v)

    def links(self) -> Iterator[tuple[Int[Array, "marks *grid"], ByMark]]:
        """Yield the flat index of each corner of the cell, and the rate of jumps to that corner."""
        for sides in itertools.product((0, 1), repeat=len(self.cells)):
            index, rate = self.corner, self.rate
            for side, cell in zip(sides, self.cells.values(), strict=True):
                index, rate = (
                    index + side * cell.rise,
                    rate * (cell.share if side else 1 - cell.share),
                )
            yield index, rate

    def bends(self, i: int, second: Field) -> tuple[ByMark, ByMark]:
        """Return the `second` derivative at both ends of each cell on axis `i`, times width^2."""
        cell, ends = self.cells[i], []
        for side in (0, 1):
            on_side = self.cells | {i: cell._replace(share=jnp.full_like(cell.share, side))}
            ends.append(self._replace(cells=on_side).values(second) * cell.width**2)
        return ends[0], ends[1]


def _kept_inside(inside: Array, corner: Array, cells: dict[int, Cell], i: int) -> Cell:
    """Move a destination to the inner node of its cell, if the cell crosses the domain's edge.

    V may be discontinuous at the edge, so it must not be interpolated across.
    """
    low = corner + sum(x.rise * (x.share > 0.5) for j, x in cells.items() if j != i)
    first, second = (take(inside, low + k) for k in (0, cells[i].rise))
    return cells[i]._replace(share=jnp.where(first == second, cells[i].share, second))


def _located(axis: Spacing, x: Array) -> tuple[Any, ...]:
    """Return the nodes on either side of `x`, then its cell's `share`, `width` and `beyond`."""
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

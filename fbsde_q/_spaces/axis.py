"""One axis of a tensor grid, and piecewise Lagrange interpolation along it."""

import functools
import itertools
import math
import operator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from .._arrays import AnyArray, Record, along, floats, search, take

# The first of the knots that a point is interpolated from, and the weight of each.
Stencil = tuple[Int[AnyArray, "*b"], list[Float[AnyArray, "*b"]]]


class Axis(Record):
    """Increasing nodes, at any spacing, interpolated by polynomials of `degree` 1 or 3.

    A point in a cell takes the degree + 1 nearest nodes x_j, with Lagrange's weights
    prod_(k != j) (x - x_k) / (x_j - x_k). On a periodic axis the nodes stop short of
    `nodes[0] + period`. A discrete axis has degree 0, and takes the nearest node.
    """

    nodes: Float[AnyArray, " size"]
    period: Float[AnyArray, ""] | None
    degree: int = eqx.field(static=True)

    @staticmethod
    def between(edges: np.ndarray, periodic: bool, degree: int) -> "Axis":
        if periodic:
            return Axis(floats(edges[:-1]), floats(edges[-1] - edges[0]), degree)
        return Axis(floats(edges), None, degree)

    @property
    def size(self) -> int:
        return self.nodes.shape[-1]

    @property
    def is_discrete(self) -> bool:
        return self.degree == 0

    @property
    def linear(self) -> "Axis":
        return Axis(self.nodes, self.period, min(self.degree, 1))

    @property
    def edges(self) -> np.ndarray:
        """The ends of the cells, on the host: the nodes and, if they wrap, the first again."""
        nodes = np.asarray(self.nodes, dtype=float)
        return nodes if self.period is None else np.append(nodes, nodes[0] + float(self.period))

    @property
    def ghosts(self) -> tuple[int, int]:
        """How many wrapped nodes a stencil can need, before the first node and after the last."""
        return (0, 0) if self.period is None else (self.degree // 2, self.degree // 2 + 1)

    def extended(self, before: int, after: int) -> Float[AnyArray, " knots"]:
        """The nodes, continued around the period if there is one."""
        if self.period is None:
            return self.nodes
        turns, index = divmod(np.arange(-before, self.size + after), self.size)
        return take(self.nodes, index) + self.period * turns.astype(self.nodes.dtype)

    def wrap(self, x: Float[AnyArray, "*b"]) -> Float[AnyArray, "*b"]:
        """`x` brought onto the axis: around it if it is periodic, or else to its nearer end."""
        if self.period is not None:
            return x - self._whole_periods(x)
        end = x.clip(self.nodes[0], self.nodes[-1])
        return x + (end - x) * (end != x)  # Unlike `end`, this has the whole derivative on a face.

    def locate(self, x: Float[AnyArray, "*b"], move: AnyArray | None = None) -> Stencil:
        """The stencil at `x`, or at a `move` from nodes `x`. Past the ends it extends flat."""
        if self.is_discrete:
            x = x if move is None else x + move
            nearest = search((self.nodes[1:] + self.nodes[:-1]) / 2, x)
            return nearest, [floats(0 * nearest + 1)]
        gaps, first, near = self._stencil(x, move)
        weights = lagrange_weights(gaps, near)
        # Weights whose sum is off 1 by a rounding error would bias each of many stages alike.
        total: Any = sum(weights)
        return first, [1 - total, *weights]

    def continued(self, stencil: Stencil, x: AnyArray, move: AnyArray, side: int) -> Stencil:
        """The `stencil` of a `move` from `x`, going on past one end along the chord of its cell."""
        (first, weights), (end, inner) = stencil, (-1, -2) if side else (0, 1)
        cells = (((x - self.nodes[end]) + move) / (self.nodes[end] - self.nodes[inner])).clip(min=0)
        weights = list(weights)
        weights[end], weights[inner] = weights[end] + cells, weights[inner] - cells
        return first, weights

    def derivative(self, x: Float[AnyArray, "*b"], order: int) -> Stencil:
        """As `locate`, with the weights of the derivative of that order, by the product rule."""
        if order == 0:
            return self.locate(x)
        if self.is_discrete:
            nearest, (one,) = self.locate(x)
            return nearest, [0 * one]
        gaps, first, near = self._stencil(x, None)

        def weight(j: int) -> Any:
            others = [k for k in range(len(near)) if k != j]
            terms = (
                _lagrange(gaps, near, j, {j, *ks}) / math.prod(near[j] - near[k] for k in ks)
                for ks in itertools.combinations(others, order)
            )
            return math.factorial(order) * sum(terms)

        weights = [weight(j) for j in range(1, len(near))]
        return first, [-sum(weights[1:], weights[0]), *weights]

    def dense(self, first: AnyArray, weights: list[AnyArray]) -> Float[AnyArray, "size *b"]:
        """A stencil as the weight of every node at each point."""
        offset = along(np.arange(self.size), 0, 1 + first.ndim) - first
        offset = offset if self.period is None else (offset + self.ghosts[0]) % self.size
        return functools.reduce(operator.add, ((offset == j) * w for j, w in enumerate(weights)))

    def _whole_periods(self, x: AnyArray) -> AnyArray:
        assert self.period is not None
        return self.period * ((x - self.nodes[0]) / self.period - 0.5).round()

    def _stencil(
        self, x: AnyArray, move: AnyArray | None
    ) -> tuple[list[AnyArray], AnyArray, list[AnyArray]]:
        if move is None:
            x, move = self.wrap(x), floats(0)
        elif self.period is None:
            move = move.clip(self.nodes[0] - x, self.nodes[-1] - x)
        else:
            x = x - self._whole_periods(x + move)
        knots, width = self.extended(*self.ghosts), self.degree + 1
        first = (search(knots, x + move) - 1 - self.degree // 2).clip(0, knots.size - width)
        near = [take(knots[j:], first) for j in range(width)]
        # Far from zero, x + move would lose the last digits of the move, alike at every step.
        return [(x - y) + move for y in near], first, near


def lagrange_weights(gaps: list[Any], near: list[Any]) -> list[Any]:
    """Return the weight of each of the nodes `near` but the first, at those distances past them."""
    return [_lagrange(gaps, near, j, {j}) for j in range(1, len(near))]


def _lagrange(gaps: list[AnyArray], near: list[AnyArray], j: int, left_out: set[int]) -> Any:
    return math.prod(gaps[k] / (near[j] - y) for k, y in enumerate(near) if k not in left_out)

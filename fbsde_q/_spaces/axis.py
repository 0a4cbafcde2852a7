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

# The index of the first knot in each point's stencil, and the weight of each knot in the stencil.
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
        """The cell edges, on the host: the nodes and, if periodic, the first plus the period."""
        nodes = np.asarray(self.nodes, dtype=float)
        return nodes if self.period is None else np.append(nodes, nodes[0] + float(self.period))

    @property
    def ghosts(self) -> tuple[int, int]:
        """How many periodic ghost nodes a stencil can need, before and after the real nodes."""
        return (0, 0) if self.period is None else (self.degree // 2, self.degree // 2 + 1)

    def extended(self, before: int, after: int) -> Float[AnyArray, " knots"]:
        """Return the nodes, with that many ghost nodes at each end if the axis is periodic."""
        if self.period is None:
            return self.nodes
        turns, index = divmod(np.arange(-before, self.size + after), self.size)
        return take(self.nodes, index) + self.period * turns.astype(self.nodes.dtype)

    def wrap(self, x: Float[AnyArray, "*b"]) -> Float[AnyArray, "*b"]:
        """Bring `x` onto the axis: wrap it if the axis is periodic, or else clip it."""
        if self.period is not None:
            return x - self._whole_periods(x)
        end = x.clip(self.nodes[0], self.nodes[-1])
        return x + (end - x) * (end != x)  # Unlike `end`, this has derivative 1 on a boundary.

    def locate(self, x: Float[AnyArray, "*b"], move: AnyArray | None = None) -> Stencil:
        """Return the stencil at `x`, or at `x + move` for nodes `x`.

        Beyond the ends of the axis, the interpolant is constant.
        """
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
        """Amend the `stencil` at `x + move` to extrapolate linearly beyond the end `side`."""
        (first, weights), (end, inner) = stencil, (-1, -2) if side else (0, 1)
        cells = (((x - self.nodes[end]) + move) / (self.nodes[end] - self.nodes[inner])).clip(min=0)
        weights = list(weights)
        weights[end], weights[inner] = weights[end] + cells, weights[inner] - cells
        return first, weights

    def derivative(self, x: Float[AnyArray, "*b"], order: int) -> Stencil:
        """Return the stencil of the interpolant's derivative of that `order`, at `x`."""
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
        """Expand a stencil into the weight of every node at each point."""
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
    """Return Lagrange's weight for each node of `near` but the first. `gaps[k]` is x - near[k]."""
    return [_lagrange(gaps, near, j, {j}) for j in range(1, len(near))]


def _lagrange(gaps: list[AnyArray], near: list[AnyArray], j: int, left_out: set[int]) -> Any:
    return math.prod(gaps[k] / (near[j] - y) for k, y in enumerate(near) if k not in left_out)

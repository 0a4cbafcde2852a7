"""One axis of a tensor grid, and Lagrange interpolation along it."""

import math

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from .._arrays import Array, Record, along, floats, namespace, search, take

# The first of the knots that a point is decoded from, and the weight of each.
Stencil = tuple[Int[Array, "*b"], list[Float[Array, "*b"]]]


class Axis(Record):
    """Increasing nodes, at any spacing, decoded piecewise by polynomials of `degree` 1 or 3.

    On a periodic axis the nodes stop short of `nodes[0] + period`.
    """

    nodes: Float[Array, " size"]
    period: Float[Array, ""] | None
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
    def edges(self) -> np.ndarray:
        """The ends of the cells, on the host: the nodes and, if they wrap, the first again."""
        nodes = np.asarray(self.nodes, dtype=float)
        return nodes if self.period is None else np.append(nodes, nodes[0] + float(self.period))

    @property
    def ghosts(self) -> tuple[int, int]:
        """How many wrapped nodes a stencil can need, before the first node and after the last."""
        return (0, 0) if self.period is None else (self.degree // 2, self.degree // 2 + 1)

    def extended(self, before: int, after: int) -> Float[Array, " knots"]:
        """The nodes, continued around the period if there is one."""
        if self.period is None:
            return self.nodes
        head, tail = self.nodes[self.size - before :], self.nodes[:after]
        return namespace(self).concatenate([head - self.period, self.nodes, tail + self.period])

    def wrap(self, x: Float[Array, "*b"]) -> Float[Array, "*b"]:
        """`x` brought onto the axis: around it if it is periodic, or else to its nearer end."""
        xp, low, high = namespace(self, x), self.nodes[0], self.nodes[-1]
        if self.period is None:
            # Unlike clip, this keeps the whole derivative on a face.
            return xp.where(x < low, low, xp.where(x > high, high, x))
        return x - self.period * xp.floor((x - low) / self.period)

    def locate(self, x: Float[Array, "*b"], move: Array = 0) -> Stencil:
        """At `x + move`. Ends extend flat."""
        gaps, first, near = self._stencil(x, move)
        weights = [_lagrange(gaps, near, j, {j}) for j in range(1, len(near))]
        # Weights that miss 1 by a rounding error would bias every one of many stages alike.
        return first, [1 - sum(weights), *weights]

    def slope(self, x: Float[Array, "*b"]) -> Stencil:
        """As `locate`, with the weights of the derivative."""
        gaps, first, near = self._stencil(x, 0)
        weights = [
            sum(
                _lagrange(gaps, near, j, {j, k}) / (near[j] - y)
                for k, y in enumerate(near)
                if k != j
            )
            for j in range(1, len(near))
        ]
        return first, [-sum(weights), *weights]

    def basis(self, x: Float[Array, "*b"]) -> Float[Array, "size *b"]:
        """The weight of every node at each point."""
        return self.spread(*self.locate(x))

    def spread(self, first: Array, weights: list[Array]) -> Float[Array, "size *b"]:
        """The same, from what `locate` returned."""
        xp = namespace(first)
        offset = along(xp.arange(self.size), 0, 1 + first.ndim) - first
        offset = offset if self.period is None else (offset + self.ghosts[0]) % self.size
        return sum(xp.where(offset == j, weight, 0) for j, weight in enumerate(weights))

    def _stencil(self, x: Array, move: Array) -> tuple[list[Array], Array, list[Array]]:
        xp, knots, width = namespace(self, x, move), self.extended(*self.ghosts), self.degree + 1
        place = self.wrap(x + move)
        cell = search(knots, place) - 1
        first = xp.clip(cell - self.degree // 2, 0, knots.size - width)
        near = [take(knots[j:], first) for j in range(width)]
        # Far from zero, the sum would lose the last digits of the move, alike at every step.
        is_plain = place == x + move
        x, move = xp.where(is_plain, x, place), xp.where(is_plain, move, 0 * place)
        return [(x - y) + move for y in near], first, near


def _lagrange(gaps: list[Array], near: list[Array], j: int, left_out: set[int]) -> Array:
    return math.prod(gaps[k] / (near[j] - y) for k, y in enumerate(near) if k not in left_out)

"""One axis of a tensor grid, and Lagrange interpolation along it."""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Axis(eqx.Module):
    """Increasing nodes, at any spacing, decoded piecewise by polynomials of `degree` 1 or 3.

    On a periodic axis the nodes stop short of `nodes[0] + period`.
    """

    nodes: Float[Array, " size"]
    period: Float[Array, ""] | None
    degree: int = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.nodes.shape[-1]

    @property
    def ghosts(self) -> tuple[int, int]:
        """How many wrapped nodes `knots` has before and after, so that no stencil wraps."""
        return (0, 0) if self.period is None else (self.degree // 2, self.degree // 2 + 1)

    @property
    def knots(self) -> Float[Array, " knots"]:
        if self.period is None:
            return self.nodes
        before, after = self.ghosts
        head, tail = self.nodes[self.size - before :], self.nodes[:after]
        return jnp.concatenate([head - self.period, self.nodes, tail + self.period])

    def wrap(self, x: Float[Array, "*b"]) -> Float[Array, "*b"]:
        """`x` brought onto the axis: around it if it is periodic, or else to its nearer end."""
        low, high = self.nodes[0], self.nodes[-1]
        if self.period is None:
            # Unlike jnp.clip, this keeps the whole derivative on a face.
            return jnp.where(x < low, low, jnp.where(x > high, high, x))
        return x - self.period * jnp.floor((x - low) / self.period)

    def locate(self, x: Float[Array, "*b"]) -> tuple[Int[Array, "*b"], Float[Array, "width *b"]]:
        """The first knot of each point's stencil, and its weights. Ends extend as constants."""
        knots, width = self.knots, self.degree + 1
        x = self.wrap(x)
        cell = jnp.searchsorted(knots, x, side="right") - 1
        first = jnp.clip(cell - self.degree // 2, 0, knots.size - width).astype(jnp.int32)
        near = [take(knots[j:], first) for j in range(width)]
        weights = [
            math.prod((x - near[k]) / (near[j] - near[k]) for k in range(width) if k != j)
            for j in range(1, width)
        ]
        # Weights that miss 1 by a rounding error would bias every one of many stages alike.
        return first, jnp.stack([1 - sum(weights), *weights])

    def basis(self, x: Float[Array, "*b"]) -> Float[Array, "size *b"]:
        """The weight of every node at each point, on an axis that does not wrap."""
        first, weights = self.locate(x)
        offset = jnp.arange(self.size).reshape(-1, *[1] * x.ndim) - first
        return jnp.asarray(sum(jnp.where(offset == j, w, 0) for j, w in enumerate(weights)))


def take(rows: Array, index: Int[Array, "..."]) -> Array:
    """`rows[index]` without the bounds checks, which cost more than the load."""
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

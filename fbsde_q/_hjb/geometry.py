"""The stencil geometry of a tensor grid: the neighbours of each node, and their distances."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arrays import Record, along, stack
from .._problem.model import Model
from .._spaces.axis import Axis

Field = Float[Array, "*grid"]


class Spacing(NamedTuple):
    """The neighbours along one axis. Its arrays of floats and flags broadcast against the grid.

    The ghost node outside a boundary mirrors the neighbour inside, so central differences reflect
    there. Nodes that are not `is_used` only pad the axis to a size that is already compiled.
    """

    x: Array
    lower: Int[Array, " size"]
    upper: Int[Array, " size"]
    below: Array  # The distance to the lower neighbour.
    above: Array
    faces: tuple[Array, Array]  # Whether a node is the first, and the last. Neither, if periodic.
    is_used: Array
    period: Any  # None unless the axis is periodic.

    @staticmethod
    def of(axis: Axis, count: Any, i: int, n: int) -> "Spacing":
        x, k = jnp.asarray(axis.nodes), jnp.arange(axis.size)
        is_first, is_last, is_used = k == 0, k == count - 1, k < count
        ends = (1, count - 2) if axis.period is None else (count - 1, 0)
        lower = jnp.where(is_used, jnp.where(is_first, ends[0], k - 1), k)
        upper = jnp.where(is_used, jnp.where(is_last, ends[1], k + 1), k)
        signed = x - x[lower], x[upper] - x
        gaps = (abs(y) if axis.period is None else y % axis.period for y in signed)
        below, above = (along(jnp.where(is_used, y, 1), i, n) for y in gaps)
        first, last = (along(y & (axis.period is None), i, n) for y in (is_first, is_last))
        rest = below, above, (first, last), along(is_used, i, n), axis.period
        return Spacing(along(x, i, n), lower, upper, *rest)


class Quotients(NamedTuple):
    """The difference quotients of a function, by continuous axis."""

    first: dict[int, Field]
    second: dict[int, Field]
    # For a pair of axes, the mixed quotient along the rising diagonal, and along the falling one.
    mixed: dict[tuple[int, int], tuple[Field, Field]]


class StencilGeometry(Record):
    axes: tuple[Spacing, ...]
    # The pairs of axes whose noise may be correlated.
    pairs: tuple[tuple[int, int], ...] = eqx.field(static=True)
    # The continuous axes. Only jumps move along the others.
    moving: tuple[int, ...] = eqx.field(static=True)
    inside: Bool[Array, "*grid"] | None = None  # The problem's domain, if it has one.

    @staticmethod
    def of(model: Model, axes: Sequence[Axis], counts: Sequence[Any]) -> "StencilGeometry":
        each = enumerate(zip(axes, counts, strict=True))
        moving = tuple(i for i, axis in enumerate(axes) if not axis.is_discrete)
        return StencilGeometry(
            tuple(Spacing.of(*x, i, len(axes)) for i, x in each), correlated(model), moving
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.lower) for axis in self.axes)

    @property
    def points(self) -> Float[Array, "n *grid"]:
        return stack([axis.x for axis in self.axes])

    @property
    def is_used(self) -> Bool[Array, "*grid"]:
        return functools.reduce(jnp.logical_and, (axis.is_used for axis in self.axes))

    def shifted(self, u: Field, i: int, step: int) -> Field:
        """Return `u` at the lower (`step` = -1) or the upper (`step` = 1) neighbour on axis `i`."""
        index = self.axes[i].lower if step < 0 else self.axes[i].upper
        return jnp.take(u, index, axis=i, mode="clip") if step else u

    def gap(self, i: int, step: int) -> Array:
        return self.axes[i].below if step < 0 else self.axes[i].above

    def differences(self, u: Field) -> Quotients:
        """Take central differences, which have order 2 on a smoothly graded grid."""
        first, second = {}, {}
        for i, axis in ((i, self.axes[i]) for i in self.moving):
            down = (u - self.shifted(u, i, -1)) / axis.below
            up = (self.shifted(u, i, 1) - u) / axis.above
            first[i] = (axis.above * down + axis.below * up) / (axis.below + axis.above)
            second[i] = 2 * (up - down) / (axis.below + axis.above)

        def quadrant(i: int, j: int, p: int, q: int) -> Field:
            rise = self.shifted(u, i, p) - u
            return self.shifted(rise, j, q) - rise

        def diagonal(i: int, j: int, way: int) -> Field:
            both = quadrant(i, j, 1, way) + quadrant(i, j, -1, -way)
            return way * both * self.corner_weight(i, j, way)

        mixed = {(i, j): (diagonal(i, j, 1), diagonal(i, j, -1)) for i, j in self.pairs}
        return Quotients(first, second, mixed)

    def area(self, i: int, j: int, way: int) -> Array:
        """Add the areas of the two cells on the rising (`way` = 1) or the falling diagonal."""
        return self.gap(i, 1) * self.gap(j, way) + self.gap(i, -1) * self.gap(j, -way)

    def corner_weight(self, i: int, j: int, way: int) -> Array:
        """Return the weight of both corners on a diagonal in the mixed difference of axes i and j.

        The weight is 0 on a boundary, where reflection cancels the mixed term. It is also 0 beside
        the edge of the domain, in a layer that is too thin to lower the order.
        """
        on_face = functools.reduce(jnp.logical_or, (*self.axes[i].faces, *self.axes[j].faces))
        if self.inside is not None:
            for a, b in itertools.product((-1, 0, 1), repeat=2):
                on_face |= ~self.shifted(self.shifted(self.inside, i, a), j, b)
        return ~on_face / self.area(i, j, way)


def correlated(model: Model) -> tuple[tuple[int, int], ...]:
    pairs = (itertools.combinations(part.moves, 2) for part in model.noise_parts)
    return tuple(sorted({*itertools.chain.from_iterable(pairs)}))

"""Sparse-grid (Smolyak) interpolation in a hierarchical basis, local or spectral.

This is section 5.2.1 of the paper. u = sum_j c_j phi_j, where each phi_j is a product over the
axes. The hierarchical surplus c_j is u minus the interpolant by the earlier functions, at the node
of phi_j. The host computes in float64, because a sum over hundreds of functions would magnify
rounding.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record, floats, fold, on_host, stack, take
from .._batching import map_rows
from .._problem.sets import Box
from . import host_basis
from .line import BRANCHES, Line
from .products import Products, products_of

_SAMPLES = 2**11
# With more entries per row, a sparse matrix is no faster to apply than its factors, and far larger.
_MOST_FILL = 1000
# A safety factor on a maximum that is taken over a sample of the box.
_UNSAMPLED = 1.25


class Ellpack(Record):
    """A sparse matrix with the same number of entries in every row (the ELLPACK format)."""

    index: Int[AnyArray, "width rows"]
    weights: Float[AnyArray, "width rows"]

    def __matmul__(
        self, x: Float[AnyArray, "columns channels"]
    ) -> Float[AnyArray, "rows channels"]:
        def term(k: int) -> AnyArray:
            return self.weights[k][:, None] * take(x, self.index[k])

        return fold(lambda k, total: total + term(k + 1), len(self.index) - 1, term(0))


def applied(matrices: list[Any], values: Float[AnyArray, "size channels"]) -> AnyArray:
    """Multiply `values` by each of the `matrices` in turn, starting with the first."""
    return functools.reduce(lambda x, matrix: matrix @ x, matrices, values)


class Basis(Record):
    """The `Space` of `Chebyshev` and of `SparseGrid`.

    A slot is a set of functions of one axis with disjoint supports (see `Line`). A choice of one
    slot on each axis is a subspace. At any point, at most one function of a subspace is nonzero.
    """

    lines: tuple[Line, ...]
    # The nodes. The error estimate appends test points, so that characteristics start there too.
    points: Float[AnyArray, "points n"]
    hierarchise: tuple[Ellpack, ...]  # From values to surpluses, one axis at a time.
    # Each node's child along each axis and branch, or `size` if it has none.
    children: Int[AnyArray, " size+1*n*4"]
    # The tree of subspaces, one array per depth: the index of each subspace's parent at the depth
    # before, and the slot in which the subspace differs from that parent.
    waves: tuple[Int[AnyArray, "2 subspaces"], ...]
    # The non-constant slots of each subspace. Slots are numbered consecutively through all axes.
    factors: Int[AnyArray, "order subspaces"]
    box: Box
    name: str = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.hierarchise[0].index.shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.points),)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def nodes(self) -> tuple[AnyArray, ...]:
        return tuple(self.points.T)

    @property
    def inside(self) -> Float[np.ndarray, "count n"]:
        points = np.asarray(self.points)
        return points[self.holds(points)]

    def holds(self, s: np.ndarray) -> Bool[np.ndarray, " count"]:
        slack = 1e-9 * (self.box.high - self.box.low)
        return ((self.box.low - slack <= s) & (s <= self.box.high + slack)).all(axis=1)

    def starts(self, spans: tuple[int, ...]) -> tuple[list[AnyArray], list[AnyArray]]:
        points = floats(self.points)
        return [points], list(points.T)

    def encode(self, function: Callable[[Array], Array]) -> Float[AnyArray, " points"]:
        return map_rows(function, floats(self.points))

    def kept(self, values: Float[AnyArray, "points channels"]) -> Float[AnyArray, "size channels"]:
        return applied(self.hierarchising(), values)

    def cropped(self) -> "Basis":
        return self

    def wrapped(self, s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b n"]:
        wrapped = [line.wrapped(s[:, i]) for i, line in enumerate(self.lines)]
        return floats(stack(wrapped, axis=1))

    def decode(
        self, kept: AnyArray, rows: Int[AnyArray, "b w"], s: AnyArray, slope: int | None = None
    ) -> Float[AnyArray, "b w actions"]:
        if on_host(self, kept, rows, s):
            decoded = np.empty((*rows.shape, kept.shape[-1]))
            for each in np.unique(rows, axis=0):
                here, tables = (rows == each).all(axis=1), np.hstack(list(kept[each]))
                read = self.reader(s[None, here], None, slope) @ tables
                decoded[here] = read.reshape(-1, *decoded.shape[1:])
            return floats(decoded)
        matrix, flat = (
            self.reader(jnp.asarray(s)[None], None, slope),
            kept.reshape(-1, kept.shape[-1]),
        )
        shifted = (Ellpack(matrix.index + row * self.size, matrix.weights) for row in rows.T)
        return floats(stack([x @ flat for x in shifted], axis=1))

    def heights(self, kept: AnyArray) -> Any:
        return kept

    def largest(self, kept: Float[np.ndarray, "... size actions"]) -> float:
        rng = np.random.default_rng(0)
        nodes = rng.permutation(self.inside)[:_SAMPLES]
        matrix = self.reader(np.vstack([nodes, self.box._draw(rng, _SAMPLES, 0.3)])[None])
        rows = kept.reshape(-1, *kept.shape[-2:])
        return _UNSAMPLED * float(np.max([np.abs(matrix @ row).max() for row in rows]))

    def hierarchising(self) -> list[Any]:
        """Return the matrices that, applied in turn, take values at the nodes to surpluses."""
        if on_host(self):
            return [host_basis.csr(x.index, x.weights, self.size) for x in self.hierarchise]
        return list(self.hierarchise)

    @property
    def products(self) -> Products:
        """The basis in the form that the host uses for sum factorisation."""
        return products_of(self)

    @property
    def is_factored(self) -> bool:
        """Whether the host evaluates the basis by sum factorisation."""
        return len(self.lines) > 1 and self.factors.shape[1] > _MOST_FILL and self.fill > _MOST_FILL

    def reader(
        self,
        s: Float[AnyArray, "feet b n"],
        weights: Float[AnyArray, " feet"] | None = None,
        slope: int | None = None,
    ) -> Any:
        """Build the evaluation matrix, from surpluses c to sum_k weights[k] u(s[k]).

        If `slope` is an axis, the matrix evaluates the derivative of u along that axis.
        """
        if on_host(self, s) and self.is_factored:
            return self.products.reader(np.asarray(s), weights, slope)
        if on_host(self, s):
            return host_basis.reader(self, np.asarray(s), weights, slope)
        flat = jnp.asarray(s, float).reshape(-1, len(self.lines))
        slots = [line(flat[:, i], i == slope) for i, line in enumerate(self.lines)]
        codes = jnp.concatenate([BRANCHES * i + branches for i, (branches, _) in enumerate(slots)])
        values = jnp.concatenate([*(x for _, x in slots), jnp.ones((1, len(flat)))])
        index = jnp.concatenate(self.descend(codes, self.waves))
        return Ellpack(*self.entries(index, values, self.factors, len(s), weights, slope))

    def descend(self, codes: Int[AnyArray, "slots b"], waves: Sequence[Any]) -> list[AnyArray]:
        """Find the node of each subspace at each point, by descending the tree from its root.

        `codes` gives the branch to take for each slot. The result has one array per depth.
        """
        reached = [0 * codes[:1]]
        for parents, slots in waves:
            places = take(reached[-1], parents) * (BRANCHES * len(self.lines)) + take(codes, slots)
            reached.append(take(self.children, places))
        return reached

    def entries(
        self,
        index: Int[AnyArray, "subspaces points"],
        values: Float[AnyArray, "slots+1 points"],
        factors: Int[AnyArray, "order subspaces"],
        count: int,
        weights: AnyArray | None,
        slope: int | None,
    ) -> tuple[AnyArray, AnyArray]:
        """Return the column indices and the entries of `reader`, for `count` quadrature nodes."""
        exists = index < self.size  # A subspace with no node at a point weighs 0.
        if slope is not None:  # Only the subspaces that vary along that axis have a slope.
            ends = [0, *itertools.accumulate(line.branches.shape[1] for line in self.lines)]
            varies = (ends[slope] < factors) & (factors < ends[slope + 1])
            exists = exists & varies.any(axis=0).reshape(-1, 1)
        products = functools.reduce(operator.mul, (take(values, row) for row in factors)) * exists
        shape = len(index) * count, index.shape[1] // count
        if weights is not None:
            products = products.reshape(len(products), count, -1) * weights[:, None]
        return (index * exists).reshape(shape), products.reshape(shape)

    @property
    def fill(self) -> float:
        """The approximate number of basis functions that are nonzero at a point."""
        return self.products.fill if on_host(self) else self.factors.shape[1]

    def __str__(self) -> str:
        return f"{self.size} {self.name} nodes"

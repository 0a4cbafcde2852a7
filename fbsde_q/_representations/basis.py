"""Products of hierarchical functions: the encoder and the decoder of a sparse or spectral basis.

The coefficient of a function is its surplus: what the functions before it miss at its node. On the
host all of this is in float64, because a sum over hundreds of them would magnify rounding.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from .._arrays import Array, Record, floats, fold, namespace, take
from .._mapping import map_rows
from .._problem.spaces import Box
from .line import Line

BRANCHES = 4
# The entries of a matrix that are built at a time, so that they stay in cache.
_CHUNK = 2**18
_NOTHING = 1e-14
_SAMPLES = 2**11
# A sample of the box can miss this much of the largest difference.
_UNSAMPLED = 1.25

# Anything that multiplies a matrix of shape (size, channels) from the left.
Matrix = Any


class Stencil(Record):
    """A sparse matrix with as many entries in every row."""

    index: Int[Array, "width rows"]
    weights: Float[Array, "width rows"]

    def __matmul__(self, x: Float[Array, "columns channels"]) -> Float[Array, "rows channels"]:
        def term(k: int) -> Array:
            return self.weights[k][:, None] * take(x, self.index[k])

        return fold(lambda k, total: total + term(k + 1), len(self.index) - 1, term(0))

    def matrix(self, columns: int) -> Matrix:
        """On the host, without the zeros."""
        if namespace(self) is jnp:
            return self
        index, weights = np.ascontiguousarray(self.index.T), np.ascontiguousarray(self.weights.T)
        kept = ~(abs(weights) <= _NOTHING)
        starts = np.append(0, kept.sum(axis=1).cumsum()).astype(index.dtype)
        found = np.flatnonzero(kept)
        return sparse.csr_array(
            (weights.take(found), index.take(found), starts), (len(index), columns)
        )


def surpluses(matrices: list[Matrix], values: Float[Array, "size channels"]) -> Array:
    return functools.reduce(lambda x, matrix: matrix @ x, matrices, values)


class Basis(Record):
    """The `Space` of `Chebyshev` and of `SparseGrid`.

    A choice of one slot on each axis is a subspace. At a point it has one function, or none.
    """

    lines: tuple[Line, ...]
    # The nodes. Any further points are only watched: a sweep computes them, and reads none of them.
    points: Float[Array, "points n"]
    hierarchise: tuple[Stencil, ...]  # From values to surpluses, an axis at a time.
    # Each node's child along each axis and branch, or `size` if it has none.
    children: Int[Array, " size+1*n*4"]
    # By depth: each subspace's parent in the wave before, and the slot that it adds to that.
    waves: tuple[Int[Array, "2 subspaces"], ...]
    factors: Int[Array, "order subspaces"]  # Slots are numbered through all the axes.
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
    def nodes(self) -> tuple[Array, ...]:
        return tuple(self.points.T)

    @property
    def inside(self) -> Float[np.ndarray, "count n"]:
        return self.points[self.holds(self.points)]

    def holds(self, s: np.ndarray) -> Bool[np.ndarray, " count"]:
        slack = 1e-9 * (self.box.high - self.box.low)
        return ((self.box.low - slack <= s) & (s <= self.box.high + slack)).all(axis=1)

    def starts(self, spans: tuple[int, ...]) -> tuple[list[Array], list[Array]]:
        points = floats(self.points)
        return [points], list(points.T)

    def encode(self, function: Callable[[Array], Array]) -> Float[Array, " points"]:
        return map_rows(function, floats(self.points))

    def kept(self, values: Float[Array, "points channels"]) -> Float[Array, "size channels"]:
        return surpluses(self.hierarchising(), values[: self.size])

    def cropped(self) -> "Basis":
        return self

    def wrapped(self, s: Float[Array, "b n"]) -> Float[Array, "b n"]:
        wrapped = [line.wrapped(s[:, i]) for i, line in enumerate(self.lines)]
        return floats(namespace(self, s).stack(wrapped, axis=1))

    def decode(
        self, kept: Array, rows: Int[Array, "b w"], s: Array, slope: int | None = None
    ) -> Float[Array, "b w actions"]:
        flat, columns = kept.reshape(-1, kept.shape[-1]), len(kept) * self.size
        found = [self.reader(s[None], None, slope, row * self.size, columns) for row in rows.T]
        return floats(namespace(kept, s).stack([matrix @ flat for matrix in found], axis=1))

    def largest(self, kept: Float[np.ndarray, "... size actions"]) -> float:
        rng = np.random.default_rng(0)
        nodes = rng.permutation(self.inside)[:_SAMPLES]
        matrix = self.reader(np.vstack([nodes, self.box._draw(rng, _SAMPLES, 0.3)])[None])
        rows = kept.reshape(-1, *kept.shape[-2:])
        return _UNSAMPLED * float(np.max([np.abs(matrix @ row).max() for row in rows]))

    def hierarchising(self) -> list[Matrix]:
        return [stencil.matrix(self.size) for stencil in self.hierarchise]

    def reader(
        self,
        s: Float[Array, "quadrature b n"],
        weights: Float[Array, " quadrature"] | None = None,
        slope: int | None = None,
        offsets: Int[Array, " b"] | None = None,
        columns: int | None = None,
    ) -> Matrix:
        """From surpluses to the weighted sums of the values at `s`."""
        xp, (count, size, n) = namespace(self, s, offsets), s.shape

        def matrix(part: slice) -> Matrix:
            index, found = self._stencil(s[:, part].reshape(-1, n), slope)
            if weights is not None:
                found = found.reshape(len(found), count, -1) * weights[:, None]
            index, found = (
                x.reshape(len(index) * count, s[0, part].shape[0]) for x in (index, found)
            )
            index = index if offsets is None else index + offsets[part]
            return Stencil(index, found).matrix(columns or self.size)

        if xp is jnp:
            return matrix(slice(None))
        step = max(_CHUNK // (count * self.factors.shape[1]), 64)
        pieces = (matrix(slice(k, k + step)) for k in range(0, max(size, 1), step))
        if count > 1:  # A product adds up repeated entries, and needs no sorting to do so.
            identity = sparse.eye_array(self.size, format="csr")
            pieces = (piece @ identity for piece in pieces)
        return sparse.vstack(list(pieces), format="csr")

    def _stencil(self, s: Array, slope: int | None) -> tuple[Array, Array]:
        """The node and the weight of each subspace at each point. One that has none weighs 0."""
        xp, n = namespace(self, s), len(self.lines)
        found = [line(s[:, i].astype(float), i == slope) for i, line in enumerate(self.lines)]
        codes = xp.concatenate([BRANCHES * i + branches for i, (branches, _) in enumerate(found)])
        values = xp.concatenate([values for _, values in found] + [xp.ones((1, len(s)))])
        waves, (steps, factors) = [xp.zeros((1, len(s)), np.int32)], (self.waves, self.factors)
        if xp is np and slope is None:
            steps, factors = self._living((~(abs(values) <= _NOTHING)).any(axis=1))
        for parents, slots in steps:
            places = take(waves[-1], parents) * (BRANCHES * n) + take(codes, slots)
            waves.append(take(self.children, places))
        index = xp.concatenate(waves)
        exists = index < self.size
        if slope is not None:  # Only the subspaces that vary along that axis have a slope.
            first = sum(len(values) for _, values in found[:slope])
            varies = (first < self.factors) & (self.factors < first + len(found[slope][1]))
            exists = exists & varies.any(axis=0)[:, None]
        weights = functools.reduce(xp.multiply, (take(values, row) for row in factors))
        return index * exists, weights * exists

    def _living(self, slots: Bool[np.ndarray, " slots"]) -> tuple[Any, Array]:
        """The waves and factors of the subspaces with only these slots. Near nodes they are few."""
        lives = slots[self.factors].all(axis=0) | (np.arange(self.factors.shape[1]) == 0)
        parts = np.split(lives, np.cumsum([1, *(wave.shape[1] for wave in self.waves)]))
        steps = []
        for k, (parents, added) in enumerate(self.waves):
            parts[k + 1] &= parts[k][parents]
            steps.append(((parts[k].cumsum() - 1)[parents[parts[k + 1]]], added[parts[k + 1]]))
        return steps, self.factors[:, lives]

    @property
    def fill(self) -> float:
        """About how many functions are not zero at a point."""
        if namespace(self) is jnp:
            return self.factors.shape[1]
        return self.reader(self.box._draw(np.random.default_rng(0), 16)[None]).nnz / 16

    def __str__(self) -> str:
        return f"{self.size} {self.name} nodes"

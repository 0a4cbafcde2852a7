"""Oseledets's tensor trains: u(s, a) = G_1(s_1) G_2(s_2) ... G_n(s_n) g(a).

See section 5.2.2 of the paper. Each G_i is a matrix of splines, and g has a column for each action
node. With ranks up to r and K nodes per axis, a train takes n K r^2 numbers, where a grid takes
K^n.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from .._arrays import AnyArray, Record, add_up, floats, moveaxis, on_host, stack, take
from .._problem.sets import Box
from .axis import Axis
from .spline import Spline

# How many entries of the matrices G_i(s_i) are held at a time, so that they stay in cache.
_CHUNK = 2**17
_SAMPLES = 2**11

# A function of states and of the indices of action nodes.
Function: TypeAlias = "Callable[[np.ndarray, np.ndarray], Any] | Train"
# A train in a table: the matrices of all cores, padded to one rank, and then the columns of g.
Packed = Float[AnyArray, "slices rank rank"]


class Train(NamedTuple):
    """One tensor train, on the host in float64. g has one column if u does not depend on a."""

    splines: Sequence[Spline]
    cores: list[Float[np.ndarray, "size left right"]]  # The coefficients of each G_i.
    last: Float[np.ndarray, "actions left"]

    @property
    def rank(self) -> int:
        return max(core.shape[2] for core in self.cores)

    def __call__(self, s: Float[np.ndarray, "b n"], a: Int[np.ndarray, " b"]) -> np.ndarray:
        return self.read(self.readers(s), a)

    def by_action(self, s: AnyArray, slope: int | None = None) -> Float[np.ndarray, "actions b"]:
        return self.last @ self._product(self.readers(s, slope)).T

    def readers(self, s: Float[AnyArray, "b n"], slope: int | None = None) -> list[np.ndarray]:
        return [spline.reader(s[:, i], i == slope) for i, spline in enumerate(self.splines)]

    def read(self, readers: Sequence[Any], a: Int[np.ndarray, " b"]) -> Float[np.ndarray, " b"]:
        """Contract the train with `readers`, which give a linear functional per axis and point.

        A functional may be a value, a slope or a mean.
        """
        return np.einsum("pr,pr->p", self._product(readers), self.last[a % len(self.last)])

    def gradient(self, s: Float[np.ndarray, "b n"]) -> Float[np.ndarray, "b n"]:
        """Return the gradient at the first action, reusing the partial products of the cores."""
        values, slopes = (
            [
                _matrices(x.reader(y, slope), core)
                for x, y, core in zip(self.splines, s.T, self.cores, strict=True)
            ]
            for slope in (False, True)
        )
        lefts = accumulate(values, np.matmul, initial=np.ones((1, 1)))
        rights = [*accumulate(values[:0:-1], lambda x, y: y @ x, initial=self.last[:1].T)]
        each = zip(lefts, slopes, rights[::-1], strict=False)
        return np.hstack([(left @ slope @ right)[:, 0] for left, slope, right in each])

    def _product(self, readers: Sequence[Any]) -> Float[np.ndarray, "b rank"]:
        count, step, chunks = readers[0].shape[0], max(_CHUNK // self.rank**2, 2**8), []
        for k in range(0, max(count, 1), step):
            row = np.ones((min(step, count - k), 1, 1))
            for reader, core in zip(readers, self.cores, strict=True):
                row = row @ _matrices(reader[k : k + step], core)
            chunks.append(row[:, 0])
        return np.concatenate(chunks)


def _matrices(reader: Any, core: np.ndarray) -> Float[np.ndarray, "b left right"]:
    return (reader @ core.reshape(len(core), -1)).reshape(-1, *core.shape[1:])


def combination(terms: Sequence[tuple[Train, float]], constant: float = 0.0) -> Function:
    """Return the function `constant + sum(c * u for u, c in terms)`, for trains on one basis."""

    def function(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        readers = terms[0][0].readers(s)
        return np.sum([share * u.read(readers, a) for u, share in terms], axis=0) + constant

    return function


def packed(trains: Sequence[Train], actions: int = 1) -> Float[np.ndarray, "rows slices rank rank"]:
    rank, ends = max(x.rank for x in trains), np.cumsum([0, *map(len, trains[0].cores)])
    table = floats(np.zeros((len(trains), ends[-1] + actions, rank, rank), np.float32))
    for row, train in zip(table, trains, strict=True):
        for start, core in zip(ends, train.cores, strict=False):
            row[start : start + len(core), : core.shape[1], : core.shape[2]] = core
        row[ends[-1] :, : train.last.shape[1], 0] = train.last
    return table


class Trains(Record):
    """The `Space` of `TensorTrain`, and all that a cross approximation in it needs.

    Attributes:
        weights: for each axis, the weight of an error at each node. The weight is 1 in the box.
        pivots: points that every cross approximation samples. The last column indexes an action.
        visits: states outside the box that the process reaches. A cross samples some of them.
        tolerance: the weighted error allowed in truncating the rank between two cores.
    """

    splines: tuple[Spline, ...]
    box: Box
    weights: tuple[Float[np.ndarray, " size"], ...]
    pivots: Float[np.ndarray, "count n+1"]
    visits: Float[np.ndarray, "visits n"]
    tolerance: float = eqx.field(static=True)
    max_rank: int = eqx.field(static=True)
    rank: int = eqx.field(static=True, default=1)  # The largest rank that a sweep used.

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(x.axis for x in self.splines)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.splines)

    @property
    def nodes(self) -> tuple[AnyArray, ...]:
        return tuple(x.nodes for x in self.axes)

    @property
    def extent(self) -> Float[np.ndarray, "2 n"]:
        return np.transpose([x.edges[[0, -1]] for x in self.axes])

    @property
    def inside(self) -> Float[np.ndarray, "count n"]:
        """Random points of the box, because the grid has too many nodes to list."""
        return self.box._draw(np.random.default_rng(0), _SAMPLES, on_faces=0.5)

    def cropped(self) -> "Trains":
        return self

    def wrapped(self, s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b n"]:
        each = (
            x if axis.period is None else axis.wrap(x)
            for axis, x in zip(self.axes, s.T, strict=True)
        )
        return floats(stack(list(each), axis=1))

    def heights(self, kept: Packed) -> Any:
        return kept[..., sum(self.shape) :, :, :]

    def unpacked(self, kept: Packed) -> Train:
        """Convert a packed train to a `Train`, and drop the zeros that pad its ranks."""
        *cores, last = np.split(np.asarray(kept, float), np.cumsum(self.shape))
        ranks = [1, *(1 + np.flatnonzero(x.any(axis=(0, 1))).max(initial=0) for x in cores)]
        cores = [x[:, :i, :j].copy() for x, i, j in zip(cores, ranks, ranks[1:], strict=False)]
        return Train(self.splines, cores, last[:, : ranks[-1], 0])

    def decode(
        self, kept: AnyArray, rows: Int[AnyArray, "b w"], s: AnyArray, slope: int | None = None
    ) -> Float[AnyArray, "b w actions"]:
        if on_host(kept, rows, s):
            decoded = np.zeros((*rows.shape, kept.shape[1] - sum(self.shape)))
            for row in np.unique(rows):
                point, column = np.nonzero(rows == row)
                decoded[point, column] = self.unpacked(kept[row]).by_action(s[point], slope).T
            return floats(decoded)
        flat, start, product = kept.reshape(-1, *kept.shape[2:]), rows * kept.shape[1], None
        for i, spline in enumerate(self.splines):
            first, weights = spline.locate(s[:, i], i == slope)
            core: Any = sum(
                weight[:, None, None, None] * take(flat, start + (first[:, None] + k) % spline.size)
                for k, weight in enumerate(weights)
            )
            product = core[..., 0, :] if product is None else _times(product, core)
            start = start + spline.size
        return _times(product, moveaxis(take(self.heights(kept)[..., 0], rows), -1, -2))

    def __str__(self) -> str:
        return f"rank {self.rank} on {'x'.join(map(str, self.shape))} nodes"


def _times(vector: Any, matrix: AnyArray) -> AnyArray:
    """Multiply a vector by a matrix elementwise, as an accelerator's matmul loses precision."""
    return add_up(moveaxis(vector[..., None] * matrix, -2, 0))

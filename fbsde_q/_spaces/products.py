"""A `Basis` on the host, as products of numbered functions of one state."""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, spatial

from . import host_basis
from .factored import Batch, Factored, Factors, panels
from .line import BRANCHES

# How many points stay in cache together, and at how many the 1-D functions are evaluated per call.
_BATCH, _CHUNK = 2**8, 2**11
_KNOWN: dict[int, "Products"] = {}

Feet = Float[np.ndarray, "feet b"]


class Half(NamedTuple):
    """The distinct products over some axes, the most used first."""

    axes: Sequence[int]
    members: Int[np.ndarray, "axes products"]  # The function of each axis.
    of_function: Int[np.ndarray, " size"]

    @staticmethod
    def of(index: Int[np.ndarray, "n size"], axes: Sequence[int]) -> "Half":
        _, firsts, key, counts = np.unique(column_keys(index[axes]), True, True, True)
        order = np.argsort(-counts, kind="stable")
        return Half(axes, index[axes][:, firsts[order]], np.argsort(order)[key])


def column_keys(index: Int[np.ndarray, "axes size"]) -> Int[np.ndarray, " size"]:
    """Give each column an integer key that sorts as the columns do, but far faster.

    Two keys are equal only if their columns are equal.
    """
    keys = np.zeros(index.shape[1], np.int64)
    for row in index:
        if keys.max() > 2**31:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * (row.max() + 1) + row
    return keys


def products_of(basis: Any) -> "Products":
    """Return the `Products` of a basis, from a cache, as a pytree cannot store them itself."""
    if (key := id(basis.children)) not in _KNOWN:
        _KNOWN[key] = Products(basis)
        weakref.finalize(basis.children, _KNOWN.pop, key)
    return _KNOWN[key]


class Products:
    """The functions of a `Basis`, each as a product of one 1-D function per axis.

    `index[i, j]` is the factor of basis function j along axis i. The 1-D functions of an axis are
    numbered in the order of their `nodes`.
    """

    def __init__(self, basis: Any) -> None:
        self.lines = basis.lines
        each = (np.unique(x[: basis.size], return_inverse=True) for x in basis.nodes)
        self.nodes, index = zip(*each, strict=True)
        self.index = np.stack(index)
        ends = (np.append(x, x.max() + 1) for x in index)
        self.owners = [x[k] for x, k in zip(ends, _owners(basis), strict=True)]
        self.fill = self._fill(basis.box._draw(np.random.default_rng(0), 16))

    def reader(
        self,
        s: Float[np.ndarray, "feet b n"],
        weights: Any = None,
        slope: int | None = None,
    ) -> Factored:
        """Build the matrix of `Basis.reader` in factored form.

        Each batch takes points from nearby cells, so that few functions are nonzero on it.
        """
        if not s.size:
            return Factored([], 0)
        s, weights = np.asarray(s, float), np.ones(1) if weights is None else weights
        cells = [host_basis.cells(*x) for x in zip(self.lines, s[len(s) // 2].T, strict=True)]
        order = spatial.KDTree(np.transpose(cells), _BATCH // 2).indices
        # Quadrature points that differ along only one axis are summed in that axis's factor.
        differ = np.flatnonzero((s != s[0]).any(axis=(0, 1)))
        groups = np.split(np.arange(len(s)), len(s) if len(differ) > 1 else 1)
        summed, batches = int(max(differ, default=0)), list[Batch]()
        for points in np.split(order, range(_CHUNK, len(order), _CHUNK)):
            for k in groups:
                batches += self._batches(points, s[np.ix_(k, points)], weights[k], summed, slope)
        return Factored(batches, len(order))

    def unidirectional(self, i: int, feet: Any, weights: Any) -> list[sparse.csr_array]:
        """Factor `reader` into one sparse matrix per axis (the unidirectional principle).

        This applies when the nodes are displaced along axis `i` alone, by amounts that do not
        depend on their other coordinates. The factor of axis `i` comes first. Along the other axes,
        the value at a node depends only on the node's ancestors, which are all in the basis.
        """
        firsts = np.unique(self.index[i], return_index=True)[1]
        rest = (x for j, x in enumerate(self._dehierarchise) if j != i)
        return [self._along(i, feet[:, firsts], weights), *rest]

    def _along(self, i: int, feet: Feet, weights: np.ndarray) -> sparse.csr_array:
        """Build the matrix from surpluses along axis `i` to weighted sums at each node's `feet`."""
        own = self.index[i]
        line = np.unique(column_keys(np.delete(self.index, i, 0)), return_inverse=True)[1]
        # The basis function, counted from 1, that each line has for each function of the axis.
        members = sparse.csr_array((1 + np.arange(len(own)), (line, own)))
        read = self._sums(i, feet, weights)[own]
        columns = members[line.repeat(np.diff(read.indptr)), read.indices]
        entries = read.data * (columns > 0), (columns - 1).clip(min=0), read.indptr
        pairs = sparse.csr_array(entries, (len(own), len(own)))
        pairs.eliminate_zeros()
        return pairs

    def _sums(self, i: int, feet: Feet, weights: np.ndarray) -> sparse.csr_array:
        """Return the transpose of `_values` as a sparse matrix, for an axis with many functions."""
        cell, values = host_basis.slots(self.lines[i], feet.ravel())
        count, points = len(self.nodes[i]), feet.shape[1]
        each = host_basis.csr(self.owners[i][:, cell], values, count + 1)[:, :count]
        return sparse.kron(weights[None], sparse.eye_array(points), "csr") @ each

    @functools.cached_property
    def _halves(self) -> list[Half]:
        axes = [*range(len(self.lines))]
        splits = ([Half.of(self.index, x) for x in (axes[:k], axes[k:])] for k in axes[1:])
        return min(splits, key=lambda pair: sum(x.members.size for x in pair))

    @functools.cached_property
    def _dehierarchise(self) -> list[sparse.csr_array]:
        """The matrices that take surpluses to values at the nodes, one axis at a time."""
        return [self._along(i, x[None], np.ones(1)) for i, x in enumerate(self.nodes)]

    def _values(
        self, i: int, feet: Feet, weights: np.ndarray, slope: bool = False
    ) -> Float[np.ndarray, "functions b"]:
        """Return the weighted sum over the `feet` of each function of axis `i`."""
        x, repeats = np.unique(feet, return_inverse=True)
        cell, values = host_basis.slots(self.lines[i], x, slope)
        values[abs(values) <= host_basis.NEGLIGIBLE] = 0
        shape, places = (len(self.nodes[i]) + 1, len(x)), self.owners[i][:, cell] * len(x)
        table = np.bincount((places + np.arange(len(x))).ravel(), values.ravel(), math.prod(shape))
        by_foot = table.reshape(shape)[:-1].take(repeats.reshape(feet.shape), axis=1)
        return np.einsum("fkb,k->fb", by_foot, weights)

    def _batches(
        self, points: np.ndarray, s: np.ndarray, weights: np.ndarray, summed: int, slope: int | None
    ) -> Iterator[Batch]:
        shares = [weights if i == summed else np.ones(1) for i in range(len(s.T))]
        each = enumerate(zip(s.T, shares, strict=True))
        values = [self._values(i, x.T[: len(w)], w, i == slope) for i, (x, w) in each]
        for k in range(0, len(points), _BATCH):
            yield self._batch(points[k : k + _BATCH], [x[:, k : k + _BATCH] for x in values])

    def _batch(self, points: np.ndarray, values: list[np.ndarray]) -> Batch:
        """Build a batch from the constant and the functions that are nonzero at some point."""
        seen = [np.asarray(x.any(axis=1)) for x in values]
        for x, root in zip(seen, self.index[:, 0], strict=True):
            x[root] = True
        sides, places = [], []
        for axes, members, of_function in self._halves:
            lives = np.logical_and.reduce([seen[i][k] for i, k in zip(axes, members, strict=True)])
            ranks = [seen[i].cumsum()[k[lives]] - 1 for i, k in zip(axes, members, strict=True)]
            sides.append(Factors([values[i][seen[i]] for i in axes], ranks))
            places.append(np.where(lives, lives.cumsum() - 1, -1)[of_function])
        if len(sides[0].members[0]) < len(sides[1].members[0]):  # The longer sum goes to BLAS.
            sides, places = sides[::-1], places[::-1]
        functions = np.flatnonzero(np.minimum(*places) >= 0)
        (left, right), (row, column) = sides, (x[functions] for x in places)
        return Batch(points, left, right, panels(row, column, functions))

    def _fill(self, s: np.ndarray) -> float:
        each = enumerate(s.T)
        seen = ((self._values(i, x[None], np.ones(1)) != 0)[self.index[i]] for i, x in each)
        return float(functools.reduce(np.logical_and, seen).sum() / len(s))


def _owners(basis: Any) -> list[Int[np.ndarray, "slots cells"]]:
    """Return, by axis, the node of the function in each slot and cell, or `basis.size` if none."""
    tables = [line.branches.T for line in basis.lines]
    cells, counts = max(x.shape[1] for x in tables), np.cumsum([len(x) for x in tables])
    padded = (np.pad(x, [(0, 0), (0, cells - x.shape[1])]) for x in tables)
    codes = np.concatenate([BRANCHES * i + x for i, x in enumerate(padded)])
    nodes, owners = (
        np.concatenate(basis.descend(codes, basis.waves)),
        np.zeros((counts[-1] + 1, cells), int),
    )
    is_alone = (basis.factors[1:] == counts[-1]).all(axis=0)  # It varies along one axis at most.
    owners[basis.factors[0, is_alone]] = nodes[is_alone]
    return np.split(owners, counts)[:-1]

"""A `Basis` evaluated on the host: in float64, as SciPy's sparse matrices."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.polynomial import chebyshev
from scipy import sparse

from .._arrays import AnyArray
from .line import BRANCHES, Line, fourier_angles

# The entries of a matrix that are built at a time, so that they stay in cache.
_CHUNK = 2**18
_NEGLIGIBLE = 1e-14


def csr(index: Int[AnyArray, "width rows"], weights: AnyArray, columns: int) -> sparse.csr_array:
    """The matrix with those entries in each row, without the zeros."""
    index, weights = np.ascontiguousarray(index.T), np.ascontiguousarray(weights.T)
    kept = ~(abs(weights) <= _NEGLIGIBLE)
    starts, found = np.append(0, kept.sum(axis=1).cumsum()), np.flatnonzero(kept)
    entries = weights.take(found), index.take(found), starts.astype(index.dtype)
    return sparse.csr_array(entries, (len(index), columns))


def modes(share: np.ndarray, count: int, wraps: bool) -> Float[np.ndarray, "count b"]:
    """The first Fourier modes or Chebyshev polynomials, on [0, 1]."""
    if wraps:
        return np.cos(fourier_angles(share, count))
    return chebyshev.chebvander(2 * share - 1, count - 1).T


def slots(line: Line, x: np.ndarray, slope: bool = False) -> tuple[Any, Any]:
    """As `Line.__call__`."""
    y = np.log(np.maximum(x, np.finfo(np.float32).tiny)) if line.is_log else line.wrapped(x)
    cell, share, values = line.polynomials(y, slope)
    if line.modes is not None and line.spectral is not None:
        near = np.where(abs(share.real - 0.5) <= 1, share, 0)
        sums = line.modes @ modes(near, line.modes.shape[1], line.wraps)
        values = values + np.take_along_axis(np.asarray(sums), np.asarray(line.spectral[cell]).T, 0)
    return line.by_slot(x, cell, values, slope)


def reader(
    basis: Any, s: AnyArray, weights: AnyArray | None, slope: int | None, offsets: Any, columns: int
) -> sparse.csr_array:
    """As `Basis.reader`, a chunk of the points at a time."""
    count, size, n = s.shape

    def matrix(part: slice) -> sparse.csr_array:
        flat = np.asarray(s[:, part], float).reshape(-1, n)
        found = [slots(line, flat[:, i], i == slope) for i, line in enumerate(basis.lines)]
        codes = np.concatenate([BRANCHES * i + branches for i, (branches, _) in enumerate(found)])
        values = np.concatenate([*(x for _, x in found), np.ones((1, len(flat)))])
        used = np.any(~(abs(values) <= _NEGLIGIBLE), axis=1) | (slope is not None)
        waves, factors = _active(basis, np.asarray(used))
        index = np.concatenate(basis.descend(codes, waves))
        shifts = None if offsets is None else offsets[part]
        index, entries = basis.entries(index, values, factors, count, weights, slope, shifts)
        return csr(index, entries, columns)

    step = max(_CHUNK // (count * basis.factors.shape[1]), 64)
    pieces = (matrix(slice(k, k + step)) for k in range(0, max(size, 1), step))
    if count > 1:  # A product adds up repeated entries, and needs no sorting to do so.
        identity = sparse.eye_array(basis.size, format="csr")
        pieces = (piece @ identity for piece in pieces)
    return sparse.vstack(list(pieces), format="csr")


def _active(basis: Any, used: Bool[np.ndarray, " slots"]) -> tuple[list[Any], np.ndarray]:
    """The waves and factors of the subspaces with only these slots. Near nodes they are few."""
    lives = used[basis.factors].all(axis=0) | (np.arange(basis.factors.shape[1]) == 0)
    parts = np.split(lives, np.cumsum([1, *(wave.shape[1] for wave in basis.waves)]))
    waves = []
    for k, (parents, added) in enumerate(basis.waves):
        parts[k + 1] &= parts[k][parents]
        waves.append(((parts[k].cumsum() - 1)[parents[parts[k + 1]]], added[parts[k + 1]]))
    return waves, basis.factors[:, lives]

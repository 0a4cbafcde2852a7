"""Evaluate a `Basis` on the host, in float64, with SciPy's sparse matrices."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.polynomial import chebyshev
from scipy import sparse

from .._arrays import AnyArray
from .._threads import map_in_threads
from .line import BRANCHES, Line, fourier_angles

# The number of matrix entries that are built at a time, so that they stay in cache.
_CHUNK = 2**18
NEGLIGIBLE = 1e-14
# The complex step, as a fraction of a cell. It is small enough to give the derivative to rounding.
_STEP = 1e-9


def csr(index: Int[AnyArray, "width rows"], weights: AnyArray, columns: int) -> sparse.csr_array:
    """Convert a matrix from the ELLPACK format to CSR, and drop its negligible entries."""
    index, weights = np.ascontiguousarray(index.T), np.ascontiguousarray(weights.T)
    kept = ~(abs(weights) <= NEGLIGIBLE)
    starts, places = np.append(0, kept.sum(axis=1).cumsum()), np.flatnonzero(kept)
    entries = weights.take(places), index.take(places), starts.astype(index.dtype)
    return sparse.csr_array(entries, (len(index), columns))


def modes(share: np.ndarray, count: int, wraps: bool) -> Float[np.ndarray, "count b"]:
    """Evaluate the first `count` Fourier modes or Chebyshev polynomials on [0, 1]."""
    if wraps:
        return np.cos(fourier_angles(share, count))
    return chebyshev.chebvander(2 * share - 1, count - 1).T


def slots(line: Line, x: np.ndarray, slope: bool = False) -> tuple[Any, Any]:
    """Return the cell of each point, and each slot's value or slope as in `Line.__call__`."""
    cell, share = line.located(_warped(line, x))
    share = share + 1j * _STEP if slope else share
    values = line.polynomials(cell, share)
    if line.modes is not None and line.spectral is not None:
        near = np.where(abs(share.real - 0.5) <= 1, share, 0)
        sums = line.modes @ modes(near, line.modes.shape[1], line.wraps)
        values = values + np.take_along_axis(np.asarray(sums), np.asarray(line.spectral[cell]).T, 0)
    return cell, values.imag / (_STEP * line.widths[cell] * x**line.is_log) if slope else values


def cells(line: Line, x: np.ndarray) -> Int[np.ndarray, " b"]:
    return np.searchsorted(line.breaks, _warped(line, x))


def logarithm(x: np.ndarray) -> np.ndarray:
    """Return the coordinate of a price. The axis ends where float32 does."""
    return np.log(np.maximum(x, np.finfo(np.float32).tiny))


def _warped(line: Line, x: np.ndarray) -> AnyArray:
    return logarithm(x) if line.is_log else line.wrapped(x)


def reader(basis: Any, s: np.ndarray, weights: Any, slope: int | None) -> sparse.csr_array:
    """Build the matrix of `Basis.reader` in the CSR format, by descending the hierarchy."""
    (count, size, _), codes, rows = s.shape, [], []
    for i, line in enumerate(basis.lines):
        x, repeats = np.unique(s[..., i].astype(float), return_inverse=True)
        cell, read = slots(line, x, i == slope)
        codes.append((BRANCHES * i + line.branches[cell].T, repeats.reshape(count, size)))
        rows.append((read, codes[-1][1]))

    def matrix(start: int) -> sparse.csr_array:
        part = slice(start, start + step)
        own, values = (np.vstack([x[:, k[:, part].ravel()] for x, k in y]) for y in (codes, rows))
        values = np.vstack([values, np.ones(values.shape[1])])
        used = np.any(~(abs(values) <= NEGLIGIBLE), axis=1) | (slope is not None)
        waves, factors = _active(basis, np.asarray(used))
        index = np.concatenate(basis.descend(own, waves))
        index, entries = basis.entries(index, values, factors, count, weights, slope)
        read = csr(index, entries, basis.size)
        # Multiplying by the identity sums duplicate entries without sorting them.
        return read @ sparse.eye_array(basis.size, format="csr") if count > 1 else read

    step = max(_CHUNK // (count * basis.factors.shape[1]), 64)
    return sparse.vstack(map_in_threads(matrix, range(0, max(size, 1), step)), format="csr")


def _active(basis: Any, used: Bool[np.ndarray, " slots"]) -> tuple[list[Any], np.ndarray]:
    """Restrict `waves` and `factors` to the subspaces whose slots are all `used`.

    For points near the nodes, few subspaces remain.
    """
    lives = used[basis.factors].all(axis=0) | (np.arange(basis.factors.shape[1]) == 0)
    parts = np.split(lives, np.cumsum([1, *(wave.shape[1] for wave in basis.waves)]))
    waves = []
    for k, (parents, added) in enumerate(basis.waves):
        parts[k + 1] &= parts[k][parents]
        waves.append(((parts[k].cumsum() - 1)[parents[parts[k + 1]]], added[parts[k + 1]]))
    return waves, basis.factors[:, lives]

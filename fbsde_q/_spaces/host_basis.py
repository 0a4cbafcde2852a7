"""The functions of one axis of a `Basis`, and its matrices, on the host and in float64."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.polynomial import chebyshev
from scipy import sparse

from .._arrays import AnyArray
from .line import Line, fourier_angles

NEGLIGIBLE = 1e-14


def csr(index: Int[AnyArray, "width #rows"], weights: AnyArray, columns: int) -> sparse.csr_array:
    """The matrix with those entries in each row, without the zeros."""
    kept = np.ascontiguousarray(~(abs(weights) <= NEGLIGIBLE).T)
    starts = np.append(0, kept.sum(axis=1).cumsum()).astype(index.dtype)
    entries = weights.T[kept], np.broadcast_to(index.T, kept.shape)[kept], starts
    return sparse.csr_array(entries, (len(kept), columns))


def modes(share: np.ndarray, count: int, wraps: bool) -> Float[np.ndarray, "count b"]:
    """The first Fourier modes or Chebyshev polynomials, on [0, 1]."""
    if wraps:
        return np.cos(fourier_angles(share, count))
    return chebyshev.chebvander(2 * share - 1, count - 1).T


def slots(line: Line, x: np.ndarray, slope: bool = False) -> tuple[Any, Any]:
    """The cell of each point, and as in `Line.__call__` the value or the slope of each slot."""
    cell, share, values = line.polynomials(_warped(line, x), slope)
    if line.modes is not None and line.spectral is not None:
        near = np.where(abs(share.real - 0.5) <= 1, share, 0)
        sums = line.modes @ modes(near, line.modes.shape[1], line.wraps)
        values = values + np.take_along_axis(np.asarray(sums), np.asarray(line.spectral[cell]).T, 0)
    return cell, line.by_slot(x, cell, values, slope)[1]


def cells(line: Line, x: np.ndarray) -> Int[np.ndarray, " b"]:
    return np.searchsorted(line.breaks, _warped(line, x))


def _warped(line: Line, x: np.ndarray) -> AnyArray:
    return np.log(np.maximum(x, np.finfo(np.float32).tiny)) if line.is_log else line.wrapped(x)

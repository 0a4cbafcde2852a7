"""Cross approximation: build a tensor train from a function's values on a few lines of nodes.

Core k is computed from the values at (rows) x (all nodes of axis k) x (columns), where a row fixes
the axes before k and a column fixes the axes after k. Some columns are chosen to span a similar
train, and others are random. An SVD sets the rank, and the next rows are chosen for nearly maximal
volume, as in Oseledets and Tyrtyshnikov's TT-cross. Rows and columns are both oversampled, so one
pass is enough.

The function is multiplied by a product of one-dimensional weights. This changes no rank, and avoids
spending accuracy on far corners that the process does not reach.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

from .._spaces.train import Function, Train, Trains

# Rows and columns exceed the rank by this fraction of the rank, and by at least the margin.
_OVERSAMPLING, _MARGIN = 0.4, 3

Index = Int[np.ndarray, "count axes"]


class RankTooHigh(Exception):
    """A rank exceeds its limit, which cancels the sweep. The argument is the core's axis."""


class NotFinite(Exception):
    """A value is not finite, which cancels the sweep. The argument holds the states at fault."""


def cross(
    function: Function,
    space: Trains,
    actions: int,
    like: Train | None,
    rng: np.random.Generator,
    noise: float,
) -> Train:
    """Approximate `function` by a tensor train, on the nodes of `space` and `actions` actions.

    `like` is a train of a similar function, and supplies the first columns. Without one, an extra
    pass builds it. Components under `noise` times the function's magnitude are dropped.
    """
    if like is None:
        like = cross(function, space, actions, _constant(space), rng, noise)
    weights, n = [*space.weights, np.ones(actions)], len(space.splines)
    pivots = nearest(space, space.pivots[:, :-1], space.pivots[:, -1] % actions)
    spanning = _spanning_columns(like, space)

    def sampled(rows: Index, k: int, columns: Index) -> Float[np.ndarray, "rows nodes columns"]:
        index = np.empty((len(rows), len(weights[k]), len(columns), n + 1), int)
        index[..., :k], index[..., k + 1 :] = rows[:, None, None], columns
        index[..., k] = np.arange(len(weights[k]))[:, None]
        s = places(space, flat := index.reshape(-1, n + 1))
        if not np.isfinite(entries := function(s, flat[:, -1])).all():
            raise NotFinite(s[~np.isfinite(entries)])
        by_row, by_column = _weight(weights, rows), _weight(weights[k + 1 :], columns)
        return (
            entries.reshape(index.shape[:-1])
            * by_row[:, None, None]
            * weights[k][:, None]
            * by_column
        )

    rows, basis, cores = np.zeros((1, 0), int), np.ones((1, 1)), []
    for k, spline in enumerate(space.splines):
        q, r = np.linalg.qr(basis)
        known = spanning[k].copy()
        if len(like.last) != actions:
            known[:, -1] = rng.integers(actions, size=len(known))
        drawn = _drawn(space, actions, _spare(len(known)), rng)
        columns = np.unique(np.vstack([known, pivots[:, k + 1 :], drawn[:, k + 1 :]]), axis=0)
        values, count = (
            sampled(rows, k, columns),
            np.prod([*map(len, weights[k + 1 :])], dtype=float),
        )
        while True:
            u = _leading(q, values, max(space.tolerance, noise * abs(values).max()))
            if (rank := u.shape[-1]) > space.max_rank:
                raise RankTooHigh(k)
            if len(columns) >= min(rank + _MARGIN, count):
                break
            more = _drawn(space, actions, 2 * _spare(rank), rng)[:, k + 1 :]
            columns, values = (
                np.vstack([columns, more]),
                np.dstack([values, sampled(rows, k, more)]),
            )
        whole = np.tensordot(q, u, 1).reshape(-1, rank)
        scale = abs(whole).max(axis=0)  # So that the last core has the size of the function.
        core = np.linalg.solve(r, (u / scale).reshape(len(r), -1)).reshape(u.shape)
        cores.append(spline.coefficients(core.swapaxes(0, 1) / weights[k][:, None, None]))
        chosen = _largest_volume(whole, rank + _spare(rank))
        rows = np.column_stack([rows[chosen // spline.size], chosen % spline.size])
        basis = whole[chosen] / scale
    last = np.linalg.lstsq(basis, sampled(rows, n, np.zeros((1, 0), int))[..., 0])[0]
    return Train(space.splines, cores, last.T)


def places(space: Trains, index: Index) -> Float[np.ndarray, "count n"]:
    return np.stack([x[k] for x, k in zip(space.nodes, index.T, strict=False)], axis=1)


def nearest(space: Trains, s: Float[np.ndarray, "count n"], a: Int[np.ndarray, " count"]) -> Index:
    each = zip(space.nodes, s.T, strict=True)
    return np.column_stack(
        [*(np.searchsorted((x[1:] + x[:-1]) / 2, y) for x, y in each), a.astype(int)]
    )


def _constant(space: Trains) -> Train:
    return Train(space.splines, [np.ones((size, 1, 1)) for size in space.shape], np.ones((1, 1)))


def _spare(rank: int) -> int:
    return max(round(_OVERSAMPLING * rank), _MARGIN)


def _weight(weights: list[np.ndarray], index: Index) -> Float[np.ndarray, " count"]:
    each = (x[k] for x, k in zip(weights, index.T, strict=False))
    return np.prod([np.ones(len(index)), *each], axis=0)


def _drawn(space: Trains, actions: int, count: int, rng: np.random.Generator) -> Index:
    """Draw random nodes: up to half near `space.visits`, and the rest in the box.

    Many lie on the boundary of the box, where polynomials are largest.
    """
    s = np.vstack([rng.permutation(space.visits)[: count // 2], space.box._draw(rng, count, 0.5)])
    return nearest(space, s[:count], rng.integers(actions, size=count))


def _leading(q: np.ndarray, values: np.ndarray, tolerance: float) -> np.ndarray:
    """Project `values` on `q`, and return the leading left singular vectors of the result.

    The rank is the smallest that leaves no entry of the truncation error above `tolerance`.
    """
    projected = np.tensordot(q.T, values, 1)
    u, sizes, v = np.linalg.svd(projected.reshape(-1, values.shape[-1]), full_matrices=False)
    u, left = u.reshape(*projected.shape[:2], -1), np.tensordot(q, projected, 1)
    rank = 0
    while rank < len(sizes) and (not rank or abs(left).max() > tolerance):
        left -= (q @ u[..., rank])[..., None] * (sizes[rank] * v[rank])
        rank += 1
    return u[..., :rank]


def _largest_volume(
    matrix: Float[np.ndarray, "rows rank"], count: int
) -> Int[np.ndarray, " count"]:
    """Choose `count` rows of nearly maximal volume by pivoted QR, `rank` rows at a time."""
    order, done = np.arange(len(matrix)), 0
    while done < min(count, len(matrix)):
        order[done:] = order[done:][linalg.qr(matrix[order[done:]].T, mode="r", pivoting=True)[1]]
        done += matrix.shape[1]
    return order[:count]


def _spanning_columns(train: Train, space: Trains) -> list[Index]:
    """Choose for each core the nodes of the later axes at which `train` has maximal volume."""
    columns, basis, spanning = np.arange(len(train.last))[:, None], train.last, []
    for k in reversed(range(len(train.cores))):
        chosen = _largest_volume(np.linalg.qr(basis)[0], basis.shape[1])
        spanning.append(columns := columns[chosen])
        values = np.tensordot(train.splines[k].reader(space.nodes[k]), train.cores[k], 1)
        basis = np.einsum("k,klr,cr->kcl", space.weights[k], values, basis[chosen])
        node, column = np.indices(basis.shape[:2]).reshape(2, -1)
        columns, basis = np.column_stack([node, columns[column]]), basis.reshape(len(node), -1)
    return spanning[::-1]

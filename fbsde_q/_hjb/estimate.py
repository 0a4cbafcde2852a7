"""The error of a finite-difference solution, by Richardson's comparison with coarser grids.

The problem is solved again on the half grid, which has every other node, and on the quarter grids,
which have every fourth node along one axis. The changes give the error, its order and each axis's
share. The solve on the half grid also bounds the errors that all the grids share: see `carried`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from .._arrays import along, moveaxis, rounding
from .._bellman.scheme import Mesh
from .._error.interpolation import Differences
from .._error.scope import LocalErrors, Scope
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid, decode, resample
from .._spaces.placement import FEWEST_NODES

_SAFETY = 1.5
# The range of factors by which halving the cells is trusted to cut the error: order 1/3 to order
# 1.2. A higher order may be observed just before a lower-order term takes over.
_LEAST_RATIO, _MOST_RATIO = 1.25, 2.3

Index = tuple[Int[np.ndarray, " nodes"], ...]


class Change(NamedTuple):
    error: float
    shares: Float[np.ndarray, " axes"]  # Time comes first.
    order: float
    where: tuple[int, ...]  # The node of the largest change.
    # What is added to the `error` by a place whose changes fall more slowly than the largest.
    slow: Float[np.ndarray, " axes"]

    @property
    def total(self) -> float:
        return self.error + float(self.slow.sum())


def richardson(
    wanted: Sequence[np.ndarray],
    fine: np.ndarray,
    coarse: Sequence[tuple[Index, np.ndarray]],
    upwind_order: float | None,
) -> Change:
    """Estimate the error of V on the `fine` grid, from its values on coarser grids.

    Each entry of `coarse` pairs the indices of a grid's nodes with V at those nodes. The first grid
    is halved on all axes, and each of the others is halved once more on one axis. `wanted` marks,
    on each axis, the nodes whose error counts. If the differences are upwind, the order is taken to
    be at most `upwind_order`, whatever order is observed.
    """

    def at(index: Index, values: np.ndarray, shared: Index) -> np.ndarray:
        return values[np.ix_(*map(np.searchsorted, index, shared))]

    def counted(index: Index) -> Index:
        return tuple(k[mask[k]] for k, mask in zip(index, wanted, strict=True))

    half, *quarters = coarse
    first = abs(fine[np.ix_(*counted(half[0]))] - at(*half, counted(half[0])))
    parts = np.array(
        [abs(at(*x, counted(x[0])) - at(*half, counted(x[0]))).max() for x in quarters]
    )
    common = counted(tuple(min(x, key=len) for x in zip(*(x[0] for x in quarters), strict=True)))
    seconds = np.array([at(*x, common) - at(*half, common) for x in quarters])
    second = seconds.sum(axis=0)
    ratio = np.abs(second).max() / max(first.max(), 1e-300)
    # A change can be small by accident, or because those of two axes cancel.
    size = max(first.max(), parts.sum() / 5)
    # An order above the scheme's own shows a coarse grid that is not yet asymptotic.
    trusted = min(ratio, max(12 / max(ratio, 1), 1.5))
    factor = 1 / (np.clip(trusted, _LEAST_RATIO, _MOST_RATIO) - 1)
    if upwind_order is not None:
        # Numerical diffusion hides more of a feature than any of the grids shows.
        factor *= 2 / (np.clip(ratio, _LEAST_RATIO, 3) - 1)
        factor = max(factor, 1 / (max(2**upwind_order, _LEAST_RATIO) - 1))
    error = _SAFETY * size * factor
    if upwind_order is None:
        # Let d1 be the change from the fine grid to the half, and d2 the next change. At order 2
        # the error is d1 / 3 and d2 = 4 d1. A term of another order, if at least 1, adds at most
        # abs(d2 - 4 d1) / 3.
        defect = abs(second - 4 * (at(*half, common) - fine[np.ix_(*common)])).max()
        error = max(_SAFETY * (first.max() + defect) / 3, error * (ratio < _MOST_RATIO))
    place = np.unravel_index(first.argmax(), first.shape)
    where = tuple(int(k[j]) for k, j in zip(counted(half[0]), place, strict=True))

    def shares(sizes: np.ndarray) -> np.ndarray:
        return np.append(np.zeros(fine.ndim - len(sizes)), (sizes + 1e-300) / sum(sizes + 1e-300))

    # Each place also sums its own series, at its own ratio.
    near = at(counted(half[0]), _beside(first, 2), common) + 1e-300
    before = _beside(abs(seconds).max(axis=0).clip(abs(second)), 1)
    sums = _SAFETY * near / ((before / near).clip(_LEAST_RATIO) - 1)
    at_worst = abs(seconds).reshape(len(seconds), -1)[:, sums.argmax()]
    slow = max(sums.max() - error, 0) * shares(at_worst)
    return Change(float(error), shares(parts), math.log2(np.clip(ratio, 1, 16)), where, slow)


def resting_error(
    wanted: Sequence[np.ndarray],
    half: tuple[Index, np.ndarray],
    staggered: Sequence[tuple[Index, np.ndarray]],
) -> float:
    """Estimate what a policy loses by coming to rest on a node, and not between two.

    The nested grids may all have that node, and a long life multiplies the loss. The best place
    is within half a cell of it, and so at least a cell and a half from the `staggered` nodes. A
    smooth reward loses 9 times as much there.
    """
    largest = 0.0
    for index, values in staggered:
        change = values - half[1][np.ix_(*map(np.searchsorted, half[0], index))]
        largest = max(largest, abs(change[np.ix_(*map(np.take, wanted, index))]).max(initial=0))
    return _SAFETY * float(largest) / (9 - 1)


def _beside(changes: np.ndarray, radius: int) -> np.ndarray:
    """Take the largest within so many nodes in each state, as a change may pass through 0."""
    return ndimage.maximum_filter(
        changes.astype(float), 2 * radius + 1, axes=range(1, changes.ndim)
    )


def asked_nodes(scope: Scope, grid: TensorGrid, is_average: bool) -> list[np.ndarray]:
    """Mark, along each state axis, the nodes at which the error counts.

    Nodes near the requested ones count too, since the change between grids may pass through 0.
    So does the box's lowest corner, if it holds the gain of a long-run average.
    """
    masks = [np.zeros(size, bool) for size in grid.shape]
    for i, (axis, part) in enumerate(zip(grid.box_axes, grid.in_box, strict=True)):
        masks[i][part] = _nearby(scope.nodes(i, axis), 0)
        masks[i][part.start] |= is_average
    return masks


def local_errors(
    times: np.ndarray,
    grid: TensorGrid,
    rows: np.ndarray,
    asked: Sequence[np.ndarray],
    error: float,
    fine: np.ndarray,
    half: tuple[Index, np.ndarray],
    between: Sequence[np.ndarray],
) -> LocalErrors:
    """Estimate the error at each node of the box.

    Richardson's `error` is distributed in proportion to the change from the `half` grid, and the
    interpolation errors `between` the nodes are added.
    """
    (kept_rows, *kept), n = half[0], len(asked)
    shape = abs(fine[np.ix_(*half[0])] - half[1])[rows[kept_rows]]
    for i, (k, (first, last)) in enumerate(zip(kept, grid.box, strict=True)):
        shape = shape.take(np.searchsorted(k, np.arange(first, last + 1)), 1 + i, mode="clip")
    masks = (mask[part] for mask, part in zip(asked, grid.in_box, strict=True))
    largest = shape[:, *np.ix_(*masks)].max() + 1e-300
    for i in range(n):
        shape = _nearby(shape, 1 + i)
    values = error * shape / largest
    values += sum(along(x[grid.in_box[i]], i, n) for i, x in enumerate(between[1:]))
    return LocalErrors(times[kept_rows][rows[kept_rows]], grid.box_axes, values)


def _nearby(x: np.ndarray, position: int) -> np.ndarray:
    """Take a running maximum, within a sixteenth of the axis or two cells of the coarsest grid."""
    radius = max(8, x.shape[position] // 16)
    return ndimage.maximum_filter1d(x, 2 * radius + 1, position)


def smearing_step(mesh: Mesh, motion: np.ndarray) -> float:
    """Find the time step past which numerical diffusion outweighs the noise at most nodes.

    Only nodes in the box count. The step is 0 if the cell Peclet number is over 1, and infinite if
    there is no drift.
    """
    steps = []
    for i, x in enumerate(mesh.space.nodes):
        drift, variance = motion[:2, i].sum(axis=0), motion[2, i]
        step = np.divide(variance, drift**2, np.full(drift.shape, np.inf), where=drift > 1e-100)
        step[drift * along(np.gradient(x), i, drift.ndim) > variance] = 0
        steps.append(np.quantile(step[mesh.grid.in_box], 0.5, method="lower"))
    return float(min(steps))


def interpolation_errors(
    times: np.ndarray,
    mesh: Mesh,
    values: np.ndarray,
    inside: np.ndarray,
    rows: np.ndarray,
    half: Index,
    quarter: Index,
) -> list[np.ndarray]:
    """Estimate the error of interpolation beside each node, for the time and each state.

    Interpolating from the quarter grid and from the half grid shows the rate at which the error
    falls. The estimate is twice the sum of the rest of that geometric series. The position of a
    kink can hide it from both grids, so divided differences give a second estimate, and the larger
    one counts.
    """
    errors, box = [np.zeros(len(values))], mesh.grid.in_box
    if mesh.time_grid.is_whole and len(values) > 1:
        errors[0] = _missed(values[:, *box], inside[box], 0, Axis(times, None, 1), half[0])
        errors[0][:-2] /= 2  # Near T, V changes like the square root of the time left.
    for i, axis in enumerate(mesh.axes):
        across = *box[:i], slice(None), *box[i + 1 :]
        lines, counts = values[rows][:, *across], inside[across]
        exact = dataclasses.replace(axis, nodes=axis.nodes.astype(float))
        errors.append(np.zeros(axis.size))
        if rows.any() and not axis.is_discrete:
            error, coarser = (
                _missed(lines, counts, 1 + i, exact, k[1 + i]) for k in (half, quarter)
            )
            near, far = (ndimage.maximum_filter1d(x, 9) for x in (error, coarser))
            error *= np.maximum(2 * near / np.maximum(far - near, near / 4 + 1e-300), 0.5)
            # Only the box counts, and no stencil there reaches further out than this.
            first, last = mesh.grid.box[i]
            part = slice(max(first - 2 * FEWEST_NODES, 0), last + 2 * FEWEST_NODES)
            part = part if axis.period is None else slice(None)
            own = dataclasses.replace(exact, nodes=exact.nodes[part])
            lines, counts = moveaxis(lines, 1 + i, 0)[part], moveaxis(counts[None], 1 + i, 0)[part]
            largest = Differences.of(own, 1).error(lines, 0).largest * counts
            error[part] = np.maximum(error[part], _SAFETY * largest.reshape(len(lines), -1).max(1))
            errors[-1][box[i]] = error[box[i]]
    return errors


def rounding_error(mesh: Mesh, asked: Sequence[np.ndarray], values: np.ndarray) -> float:
    """Bound the error from rounding the payoffs, a query's result, and the states in both."""
    size = 4 * abs(values).max()
    for i in mesh.states._moving:
        x, part = mesh.space.nodes[i], asked[i]
        slopes = np.abs(np.diff(values[0], axis=i)) / along(np.diff(x[part]), i, values.ndim - 1)
        size += (slopes * along(np.abs(x[part][1:]), i, values.ndim - 1)).max()
    return float(rounding() * size)


def date_rounding_error(times: np.ndarray, jumps: np.ndarray, values: np.ndarray) -> float:
    """Bound the error from rounding the dates of discontinuities, by V's rate of change nearby."""
    total = 0.0
    for k in (across := np.searchsorted(times, jumps.min(axis=1))):
        beside = [j for j in (k - 1, k + 1) if 0 <= j < len(times) - 1 and j not in across]
        rates = [abs(values[j + 1] - values[j]).mean() / (times[j + 1] - times[j]) for j in beside]
        total += max(rates, default=0) * (times[k + 1] - times[k])
    return float(total)


def edge_error(
    grid: TensorGrid, fine: np.ndarray, half: np.ndarray, index: Index, inside: np.ndarray
) -> float:
    """Measure how far the half grid misses beside the domain's edge, where V is extrapolated."""
    is_near = inside & ~ndimage.binary_erosion(inside, iterations=2, border_value=1)
    coarse = [
        dataclasses.replace(x, nodes=x.nodes[k]) for x, k in zip(grid.axes, index[1:], strict=True)
    ]
    missed = abs(resample(half, coarse, grid.axes) - fine) * is_near
    return float(missed[:, *grid.in_box].max(initial=0))


def _missed(
    values: np.ndarray, counts: np.ndarray, position: int, axis: Axis, known: np.ndarray
) -> np.ndarray:
    """Return, at each node of an axis, the largest error of interpolation from `known` nodes."""
    lines, counts = (np.moveaxis(x, position, 0) for x in np.broadcast_arrays(values, counts))
    coarse = dataclasses.replace(axis, nodes=axis.nodes[known])
    guess = decode(lines[None, known], [coarse], 0, {0: coarse.locate(axis.nodes)})
    return (np.abs(guess - lines) * counts).reshape(len(lines), -1).max(axis=1)

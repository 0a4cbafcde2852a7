"""Where eps must hold, and the pointwise error estimate that `Solution.error_at` returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from .._arrays import AnyArray, Record, along, floats, rounding, search, stack
from .._bellman.time_grid import SLACK
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid

# A safety factor on pointwise errors, as a defect and its estimate have slightly different zeros.
POINTWISE = 2
# An estimate is checked only where it is large, so none is below this share of the largest.
_LEAST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Scope:
    """What eps must cover: the arguments `covers` and `where` of `solve`."""

    has_q: bool = True  # If False, eps covers Q only at the best action.
    # The low and the high corners of some boxes, which may be points. None stands for all states.
    corners: Float[np.ndarray, "2 boxes n"] | None = None

    def nodes(self, i: int, axis: Axis) -> Bool[np.ndarray, " size"]:
        """Mark the nodes of state `i` that bound a cell in which eps must hold."""
        if self.corners is None:
            return np.ones(axis.size, bool)
        edges, (low, high) = axis.edges, self.corners[..., i]
        slack = SLACK * np.maximum(abs(low), abs(high))
        first = np.searchsorted(edges[1:], low - slack)
        last = np.searchsorted(edges[:-1], high + slack, "right")
        opened, closed = (np.bincount(k, minlength=len(edges) + 1) for k in (first, last + 1))
        is_asked = np.cumsum(opened - closed)[:-1] > 0
        is_asked[0] |= axis.period is not None and is_asked[-1]
        return is_asked[: axis.size]

    def asked(self, grid: TensorGrid) -> list[Bool[np.ndarray, " size"]]:
        """Mark on each axis the nodes of the box at which eps must hold."""
        masks = [self.nodes(i, axis) for i, axis in enumerate(grid.axes)]
        for line, (first, last) in zip(masks, grid.box, strict=True):
            line[:first] = line[last + 1 :] = False
        return masks

    def __str__(self) -> str:
        what = "Q and the value" if self.has_q else "the value, and Q at the best action"
        where = "all over the box" if self.corners is None else "at the states of `where`"
        return f"{what}, {where}, at the covered times"


class ErrorTable(Record):
    """The error estimate at the nodes of the box.

    It is interpolated linearly in the state. Between two times it takes the larger value.
    """

    times: Float[AnyArray, " rows"]
    grid: TensorGrid
    values: Float[AnyArray, "rows *box 1"]

    def at(self, t: Float[AnyArray, " b"], s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b 1"]:
        slack = SLACK * self.times[-1]
        rows = search(self.times[1:], t + slack), search(self.times[:-1], t - slack)
        return self.grid.decode(self.values, stack(rows, axis=1), s).max(axis=1)


class LocalErrors(NamedTuple):
    """The part of a refinement level's error that is known node by node."""

    times: Float[np.ndarray, " rows"]
    axes: Sequence[Axis]
    values: Float[AnyArray, "rows *box"]

    def table(self, scope: Scope, error: float) -> ErrorTable:
        """Build the pointwise estimate, with the rest of the total `error` added at every node."""
        n, order = len(self.axes), np.argsort(self.times)
        masks = (along(scope.nodes(i, axis), i, n) for i, axis in enumerate(self.axes))
        is_asked = np.broadcast_to(math.prod(masks), self.values.shape) > 0
        largest = self.values.max(where=is_asked, initial=0)
        # A cell has the error of its worst corner.
        modes = ["nearest" if x.period is None else "wrap" for x in self.axes]
        worst = ndimage.maximum_filter(self.values, 3, mode=modes, axes=range(1, 1 + n))
        values = max(error - largest, 0) + POINTWISE * worst.clip(min=_LEAST_SHARE * largest)
        values = np.where(is_asked, values.clip(max=error * (1 - 8 * rounding())), values)
        axes = tuple(Axis(floats(x.nodes), x.period, min(x.degree, 1)) for x in self.axes)
        grid = TensorGrid(axes, tuple((0, x.size - 1) for x in axes))
        return ErrorTable(floats(self.times[order]), grid, floats(values[order, ..., None]))

"""Quintic splines through the nodes of one axis: not-a-knot at its ends, or periodic."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, Record, search, take
from .axis import Axis, Stencil

DEGREE = 5


class Spline(Record):
    """A basis with one B-spline per node of `axis`. Beyond the ends, a function is constant.

    If `continues` is set, the host instead extrapolates along the parabola through the end and two
    inner points. A flow from a far corner of the grid may leave the grid, and a kink at its end
    would raise the rank of a tensor train.
    """

    axis: Axis
    knots: Float[AnyArray, " knots"]
    continues: bool = eqx.field(static=True, default=False)

    @staticmethod
    def between(edges: np.ndarray, periodic: bool, continues: bool = False) -> "Spline":
        axis = Axis.between(edges, periodic, degree=3)
        if periodic:
            return Spline(axis, axis.extended(DEGREE, DEGREE + 1))
        x, skipped = np.asarray(axis.nodes), (DEGREE + 1) // 2
        return Spline(
            axis,
            np.hstack([x[[0] * (DEGREE + 1)], x[skipped:-skipped], x[[-1] * (DEGREE + 1)]]),
            continues,
        )

    @property
    def size(self) -> int:
        return self.axis.size

    def locate(self, x: Float[AnyArray, " b"], slope: bool = False) -> Stencil:
        """Evaluate the B-splines that are nonzero at `x`, or their slopes (de Boor's recurrence).

        Returns the index of the first, and all their values. The indices are consecutive modulo
        `size`.
        """
        x = self.axis.wrap(x)
        cell = (search(self.knots, x) - 1).clip(DEGREE, len(self.knots) - DEGREE - 2)
        behind = [x - take(self.knots, cell - k) for k in range(DEGREE)]
        ahead = [take(self.knots, cell + k + 1) - x for k in range(DEGREE)]
        values: list[Any] = [1]
        for order in range(DEGREE):
            is_slope, carried = slope and order == DEGREE - 1, 0
            for k, value in enumerate(values):
                share = value / (ahead[k] + behind[order - k])
                values[k] = carried + share * (-DEGREE if is_slope else ahead[k])
                carried = share * (DEGREE if is_slope else behind[order - k])
            values.append(carried)
        return cell - DEGREE, values

    def reader(self, x: Float[AnyArray, " b"], slope: bool = False) -> Float[np.ndarray, "b size"]:
        """Build, on the host, the matrix from coefficients to the values or slopes at `x`."""
        first, weights = self.locate(np.asarray(x, float), slope)
        matrix, starts = np.zeros((len(x), self.size)), np.arange(len(x)) * self.size
        for k, weight in enumerate(weights):
            matrix.ravel()[starts + (first + k) % self.size] = weight
        if self.continues and not slope:
            ends = np.asarray(self.axis.nodes, float)[[0, -1]]
            for end, other in (ends, ends[::-1]):
                step = (end - other) / 4
                (past,) = np.nonzero((u := (x - end) / step) > 0)
                if len(past):
                    u, three = u[past], self.reader(end - step * np.arange(3))
                    matrix[past] = (
                        np.transpose([(u + 1) * (u + 2) / 2, -u * (u + 2), u * (u + 1) / 2]) @ three
                    )
        return matrix

    def coefficients(self, values: Float[np.ndarray, "size *rest"]) -> np.ndarray:
        """Solve for the coefficients of the spline that takes `values` at the nodes."""
        collocation = self.reader(np.asarray(self.axis.nodes))
        return np.linalg.solve(collocation, values.reshape(self.size, -1)).reshape(values.shape)

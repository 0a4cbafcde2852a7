"""The paper's Appendix C for bases and trains: the error is the discounted sum of the residuals."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.time_grid import Row
from .._error.interpolation import Differences
from .._spaces.placement import FEWEST_NODES

# A safety factor, as the test points may miss the peak of a residual.
UNSAMPLED = 1.5
# The cubic interpolation error is 1/24 of the fourth difference, or up to this fraction at a kink.
_AT_A_KINK = 1 / 4

AtPairs = Float[np.ndarray, "actions points"]


class Tested(NamedTuple):
    """One step's Q and its decision, at the test points."""

    q: AtPairs
    best: Float[np.ndarray, " points"]
    policy: Float[np.ndarray, "m points"]
    chance: Float[np.ndarray, " points"]  # That the process gets there from the box.
    is_inside: Bool[np.ndarray, " points"]


class ErrorRecursion:
    """e <- gamma e + the step's largest weighted residual, for each source of error.

    The sources are the `own` ones of the state space, and then each axis of a box of actions.
    """

    def __init__(self, mesh: Mesh, least_rate: float, has_q: bool, own: int) -> None:
        """If `has_q`, the error covers Q at every action, and otherwise only at the best."""
        self.mesh, self.least_rate, self.has_q = mesh, least_rate, has_q
        self.carried = np.zeros(own + len(mesh.actions.axes))
        self.largest = self.carried.copy()  # Of a query, at the times that eps covers.

    def later(self, row: Row) -> np.ndarray:
        """Return the errors of the V that `row` is backed up from."""
        return self.carried * bool(row.depth)

    def accumulated(self, row: Row, later: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Add the `residuals` of `row` to the sums so far. With no horizon they recur for ever."""
        gamma = math.exp(-self.least_rate * row.duration)
        if self.mesh.is_stationary:
            return residuals / (1 - gamma)
        return gamma * later * bool(row.depth) + residuals

    def step(
        self, row: Row, residuals: list[float], tested: Tested, defects: AtPairs | float = 0.0
    ) -> Bool[np.ndarray, "actions points"]:
        """Add one step, and return the pairs at which a query counts.

        A query also meets the `defects` of the first source, unless the `residuals` hold them.
        """
        actions, (q, best, policy, chance, is_inside) = self.mesh.actions, tested
        by_axis = _action_errors(actions, q)
        chosen = [(chance * actions.decode_error(x, policy)).max() for x in by_axis]
        self.carried = self.accumulated(row, self.carried, np.append(residuals, chosen))
        might_be_best = q + defects + sum(by_axis) + self.carried.sum() >= best
        counts = is_inside & (self.has_q | might_be_best)
        if self.mesh.time_grid.covered[row.number]:
            local = UNSAMPLED * defects, *[0.0] * (len(residuals) - 1), *by_axis
            queried = [np.broadcast_to(x, q.shape).max(where=counts, initial=0) for x in local]
            self.largest = np.maximum(self.largest, self.carried + queried)
        return counts


def _action_errors(actions: ActionGrid, q: AtPairs) -> list[AtPairs]:
    """Estimate the interpolation error along each evenly spaced action axis, at each node."""
    cube, by_axis = q.reshape(*actions.shape, -1), []
    for j, axis in enumerate(actions.axes):
        padding = [(2 * (i == j),) * 2 for i in range(cube.ndim)]
        error = np.pad(_AT_A_KINK * np.abs(np.diff(cube, 4, axis=j)), padding, "edge")
        if axis.size >= FEWEST_NODES:  # The probes leave to the sweep what this estimate shows.
            error = np.maximum(error, Differences.of(axis, 1).error(cube, j).largest)
        by_axis.append(error.reshape(q.shape))
    return by_axis

"""The error budget of one level of finite differences, term by term."""

import functools
from typing import NamedTuple

import numpy as np

from .._bellman.scheme import Mesh
from .._error.marks import unseen_by_marks
from .._error.scope import LocalErrors
from .backward import BackwardSolution, compared
from .estimate import (
    Change,
    Index,
    date_rounding_error,
    edge_error,
    interpolation_errors,
    local_errors,
    resting_error,
    richardson,
    rounding_error,
    smearing_step,
)
from .grids import Grids
from .layout import grid_of, index_of
from .system import CONTACT, DEAD_ENDS, MARKS, PEAKS, SEARCH
from .time_stepping import FiniteDifferences

_LIKELY = 0.05  # A node is likely to be reached if its importance is above this.
_RESOLVED = 1.5  # A lower observed order means that the grid smears what the drift transports.


class NestedSolutions(NamedTuple):
    fine: BackwardSolution
    # The first is the half grid, whose solve carries the error bounds.
    coarse: list[tuple[Index, BackwardSolution]]
    staggered: list[tuple[Index, BackwardSolution]]  # Quarter grids of the other nodes, if any.
    shapes: tuple[tuple[int, ...], ...]
    cutoff_error: float  # From ending the grid, and from capping an infinite action.


class Budget:
    """The errors of a solve, at the times that are `counted` and the nodes that are `asked`.

    An array by axis has an entry for the time, and then one for each state.
    """

    def __init__(
        self,
        grids: Grids,
        mesh: Mesh,
        scheme: FiniteDifferences,
        nested: NestedSolutions,
        counted: np.ndarray,
        asked: list[np.ndarray],
    ) -> None:
        self.grids, self.mesh, self.scheme, self.model = grids, mesh, scheme, grids.sampler.model
        self.fine, (self.half_index, self.half) = nested.fine, nested.coarse[0]
        self.times, self.counted, self.asked = grids.lines[0].x, counted, asked
        self._values = compared(self.model, mesh.grid, self.fine)
        self._coarse, self._staggered = (
            [(k, compared(self.model, grid_of(grids, k), x)) for k, x in each]
            for each in (nested.coarse, nested.staggered)
        )
        steps = np.diff(self.times, append=self.times[-1])
        self._smears = steps >= smearing_step(mesh, self.fine.motion)

    @property
    def is_upwind(self) -> bool:
        """Tell whether numerical diffusion outweighs the noise in any time step."""
        return bool(self._smears.any())

    @property
    def on_the_half_grid(self) -> tuple[np.ndarray, np.ndarray]:
        """Return V of the whole grid and of the half grid, at the nodes of the second."""
        return self._values[np.ix_(*self.half_index)], self._coarse[0][1]

    @functools.cached_property
    def change(self) -> Change:
        """Estimate the discretisation error by Richardson's comparison of the nested grids."""
        times, order = self.times, self.grids.upwind_order if self.is_upwind else None
        change = richardson([self.counted, *self.asked], self._values, self._coarse, order)
        if not self.is_upwind or len(times) == 1:
            return change
        # A feature that every grid has smeared away by a covered time is still visible at the
        # times that are stepped through first.
        on_the_way = self._smears & (times[self.counted][0] < times) & (times < times[-1])
        likely = (np.asarray(x) > _LIKELY for x in self.scheme.settings.importance)
        wanted = [np.asarray(self.counted | on_the_way), *likely]
        later = richardson(wanted, self._values, self._coarse, order)
        is_smeared = min(later.order, self.grids.upwind_order) < _RESOLVED
        return later if is_smeared and later.total > change.total else change

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """Return the largest of each bound that the half grid carried, indexed as in `system`."""
        rows = self.counted[self.half_index[0]]
        bounds = np.append(np.zeros(CONTACT), self.half.bounds[rows].max(axis=0))
        # A relative value has the error at the origin too.
        return bounds * (1 + self.model.is_average)

    @functools.cached_property
    def discretisation(self) -> np.ndarray:
        """Split among the axes the error at the nodes: Richardson's, and what all grids share."""
        by_axis = self.change.error * self.change.shares + self.change.slow
        by_axis[0] += self.bounds[PEAKS]
        shared = self.bounds[CONTACT]
        resting = resting_error([self.counted, *self.asked], self._coarse[0], self._staggered)
        shared += max(resting - self.change.total, 0)
        if self.model.domain is not None:
            index, rows = self.half_index, self.counted[self.half_index[0]]
            fine, half = self.fine.values[index[0][rows]], self.half.values[rows]
            shared += edge_error(self.mesh.grid, fine, half, index, self.fine.inside)
        shares = (by_axis[1:] + 1e-300) * [not x.is_discrete for x in self.mesh.axes]
        by_axis[1:] += shared * shares / (shares.sum() or 1)
        return by_axis

    @property
    def interpolation(self) -> list[np.ndarray]:
        """Estimate, along each axis, the error between the asked nodes."""
        in_time, *in_states = self._between
        return [in_time, *map(np.multiply, in_states, self.asked)]

    @property
    def local(self) -> LocalErrors:
        where = self.times, self.mesh.grid, self.counted, self.asked
        return local_errors(*where, self.change.total, self._values, self._coarse[0], self._between)

    def terms(self) -> dict[str, float]:
        """Return the error by source, as the report lists it, but for the cut-off."""
        grids, mesh, fine, has_time = self.grids, self.mesh, self.fine, len(self.times) > 1
        sizes = self.discretisation + [x.max() for x in self.interpolation]
        terms = {f"state {i}": float(sizes[1 + i]) for i in mesh.states._moving}
        terms |= {"time": float(sizes[0])} if has_time else {}
        if any(x.marks.is_continuous for x in self.model.jumps):
            unseen = unseen_by_marks(grids.sampler, self.scheme.marks)
            terms["marks"] = float(self.bounds[MARKS]) + unseen
        terms |= {"actions": grids.scan.missed} if grids.scan.missed else {}
        residual = 1 + fine.excess / 2 / (grids.scales.lifetime if has_time else 1)
        inside = (fine.values[self.counted] * fine.inside)[:, *np.ix_(*self.asked)]
        in_box = fine.values[:, *mesh.grid.in_box]
        if has_time and self.model.stopping is not None:  # V may jump at T, which is no rate.
            in_box = np.concatenate([in_box[:-1], in_box[-2:-1]])
        of_dates = date_rounding_error(self.times, grids.features[0].jumps, in_box)
        return terms | {
            "iteration": float(self.bounds[SEARCH] * residual),
            "rounding": rounding_error(mesh, self.asked, inside) + of_dates,
            "padding": float(self.bounds[DEAD_ENDS]),
        }

    @functools.cached_property
    def _between(self) -> list[np.ndarray]:
        grids, fine = self.grids, self.fine
        rows = self.counted & (self.times < grids.scales.horizon)
        nested = self.half_index, index_of(grids, [2] * len(grids.lines))
        return interpolation_errors(self.times, self.mesh, fine.values, fine.inside, rows, *nested)

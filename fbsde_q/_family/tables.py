"""A member's table, as a weighted sum of tables that hold the covered times only."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from .._arrays import AnyArray, floats
from .._bellman.time_grid import Row, TimeGrid
from .._plan import Plan
from .._problem.model import Model
from .._results.table import Table, table_of
from .._results.value_table import ValueTable
from .._spaces.grid import TensorGrid


def covered_rows(plan: Plan) -> Bool[np.ndarray, " rows"]:
    """Mark the time indices that eps covers, except T, where the terminal reward is used."""
    time_grid = plan._mesh.time_grid
    if plan._differences is None:
        return time_grid.covered
    times = np.asarray(plan._differences.times)
    is_covered = time_grid.covers(times) & (times < times[-1])
    # Exclude time steps that match a listed time only up to rounding.
    if time_grid.listed and not time_grid.is_whole:
        is_covered &= np.isin(times, floats(time_grid.listed))
    return is_covered if is_covered.any() else times == 0


def weighted_table(
    model: Model,
    plan: Plan,
    rows: np.ndarray,
    trunk: Sequence[AnyArray],
    weights: Float[AnyArray, " k"],
) -> Table | ValueTable:
    """Return the table sum_k weights[k] trunk_k, which holds only the time indices `rows`.

    A query interpolates the trunk first and takes the sum afterwards. Members queried at the same
    states therefore share all the work except one matrix product.
    """

    def weighted(table: Any) -> Any:
        grid, whole = table.mesh.grid, table.mesh.time_grid
        mesh = dataclasses.replace(table.mesh, space=_Weighted(grid.axes, grid.box, weights))
        if isinstance(table, ValueTable):
            kept = np.union1d(rows, len(table.times) - 1)
            return dataclasses.replace(table, mesh=mesh, times=floats(table.times)[kept])
        time_grid = _Covered(*(getattr(whole, x.name) for x in dataclasses.fields(whole)))
        coarser = {"coarser": weighted(table.coarser)} if hasattr(table, "coarser") else {}
        mesh = dataclasses.replace(mesh, time_grid=time_grid)
        return dataclasses.replace(table, mesh=mesh, **coarser)

    return weighted(table_of(model, plan, trunk))


class _Weighted(TensorGrid):
    weights: Float[AnyArray, " k"]

    def derivative(
        self, kept: AnyArray, rows: AnyArray, s: AnyArray, axes: tuple[int, ...]
    ) -> Float[AnyArray, "b w channels"]:
        slopes = super().derivative(kept, rows.clip(max=len(kept) - 1), s, axes)
        return slopes.reshape(*slopes.shape[:-1], -1, len(self.weights)) @ self.weights


class _Covered(TimeGrid):
    """A time grid restricted to the time indices that eps covers."""

    @functools.cached_property
    def rows(self) -> Row:
        whole = TimeGrid(self.decisions, self.listed, self.phases, self.is_limit, self.is_whole)
        return Row(*(x[whole.covered] for x in whole.rows))

    @property
    def size(self) -> int:
        return len(self.rows.t)

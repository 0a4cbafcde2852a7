"""Backward induction on flat arrays. The host only queues the kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting, Untied
from .._bellman.stationary import Greedy, stationary_value
from .._bellman.time_grid import Row
from .._limits import Tick, no_tick
from .._problem.model import Model
from .._sde.flows import Flows
from .decision import Decider
from .grid import FlatGrid
from .kernels import gathered, mapped
from .stages import FlatStep, Tables
from .workspace import Field

_Carry = TypeVar("_Carry")


class GridBackups:
    """V a step later, and a row -> Q at that row. A step of the usual duration is built once."""

    def __init__(
        self,
        operator: Splitting | Untied,
        model: Model,
        scheme: Scheme,
        tick: Tick = no_tick,
        tables: Tables | None = None,
        kind: Callable[..., FlatStep] = FlatStep,
    ) -> None:
        self.tables = tables or Tables(FlatGrid(scheme.mesh, scheme.resources))
        self.grid = self.tables.grid
        self.operator, self.model, self.tick, self.kind = operator, model, tick, kind
        self.scheme, self.mesh = scheme, self.grid.mesh
        self.decide = Decider(model, self.grid)
        self._last: tuple[tuple[float, int], FlatStep] | None = None

    def __call__(self, v: Any, row: Row) -> Any:
        return self.step_to(row)(v, row.t)

    def step_to(self, row: Row) -> FlatStep:
        """Return the step to `row`. A new one starts to fill the tables that it keeps."""
        key = row.duration, row.depth if isinstance(self.operator, Untied) else 0
        if self._last is None or self._last[0] != key:
            self._last = key, self._built(*key)
        return self._last[1]

    def like(self, scheme: Scheme, kind: Callable[..., FlatStep] = FlatStep) -> "GridBackups":
        """Return backups with other steps on the same grid. They share tables with these."""
        return GridBackups(self.operator, self.model, scheme, self.tick, self.tables, kind)

    def decided(self, q: Field, t: float) -> Field:
        """Return V at the time of `q`."""
        return self.decide.value(self.decide(q, t))

    def terminal(self, guess: np.ndarray | None = None, tolerance: float = 0.0) -> Field:
        """Return what the last row is backed up from: g, or else the stationary V."""
        if not self.mesh.is_stationary:
            return mapped(self.grid.states, self.model.terminal, self.grid.points)
        return self.grid.put(stationary_value(self.greedy, self.mesh, guess, tolerance))

    def stationary_q(self, v: np.ndarray) -> Field:
        self.tick()
        return self(self.grid.put(v), self.mesh.time_grid.row(0))

    def greedy(self, v: np.ndarray) -> Greedy:
        decision, fetch = self.decide(self.stationary_q(v), 0.0), self.grid.fetch
        return Greedy(
            fetch(self.decide.value(decision))[0],
            lambda w: fetch(self.decide.applied(decision, self.stationary_q(w)))[0],
        )

    def _built(self, duration: float, layer: int) -> FlatStep:
        operator: Any = self.operator
        if isinstance(operator, Untied):
            operator, self.tables = operator.layer(layer), Tables(self.grid)
        flows = Flows(self.model, self.mesh.region, operator.integrator)
        return self.kind(flows, self.scheme, duration, self.tick, self.tables)


class KeptQ:
    """Collects the part of Q that a solution keeps, in the order of its table."""

    def __init__(self, grid: FlatGrid) -> None:
        mesh, work, rows = grid.mesh, grid.workspace, grid.mesh.time_grid.size
        kept = mesh.crop(np.arange(mesh.size, dtype=np.int32).reshape(-1, *mesh.shape))
        self.table = np.empty((rows, *kept.shape), floats(0).dtype)
        backwards = self.table.reshape(rows, -1)[::-1]
        self.archive = grid.archive(work.span(kept.size), backwards.__setitem__)
        self.entries = work.table(np.ravel(kept), self.archive.span)

    def add(self, q: Field) -> None:
        self.archive.add(gathered, q, self.entries)

    def fetch(self) -> Float[np.ndarray, "rows *box actions"]:
        self.archive.unload()
        return self.table


def backward(
    step: Callable[[_Carry, Row], _Carry], terminal: _Carry, grid: FlatGrid, tick: Tick
) -> None:
    """Run backward induction. `step` takes what the next row left, or `terminal`, to this row's.

    The host keeps one row ahead of the device. Further ahead, `tick` would be too early.
    """
    later, time_grid = terminal, grid.mesh.time_grid
    for row in map(time_grid.row, reversed(range(time_grid.size))):
        queued, later = later, step(later if row.depth else terminal, row)
        for field in jax.tree.leaves(queued):
            field.wait()
        tick()


def sweep(
    backups: GridBackups, guess: np.ndarray | None = None, tolerance: float = 0.0
) -> Float[np.ndarray, "rows *box actions"]:
    """Compute Q at every row, on the user's box."""
    table = KeptQ(backups.grid)

    def step(v: Field, row: Row) -> Field:
        table.add(q := backups(v, row))
        return backups.decided(q, row.t)

    backward(step, backups.terminal(guess, tolerance), backups.grid, backups.tick)
    return table.fetch()

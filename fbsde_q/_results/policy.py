"""The policy for simulation. Paths leave the box, so Q is recomputed on the extended domain."""

import dataclasses
import math
from typing import Any

import jax

from .._bellman.cost import check_whole
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.time_grid import TimeGrid
from .._hjb.backward import shape_for, solve_backward
from .._hjb.time_stepping import table_rows
from .._network.dqn import DQN
from .._plan import Plan, scheme_of
from .._problem.model import Model
from .._sde.degenerate import roots_of
from .._sde.flows import Flows
from .._sde.paths import Policy, Stepper
from .._smooth import train_sweep
from .._spaces.train import Trains
from .fitted import Fitted
from .table import Table
from .value_function import ValueFunction
from .value_table import ValueTable

# At a boundary the paths have only weak order 1, so they take at least this many sub-steps in all.
_SUBSTEPS_WITH_FACES = 256


def whole_table(model: Model, plan: Plan, network: DQN | None) -> tuple[Scheme, Table]:
    """Recompute Q on the whole extended domain, and return the scheme and the table.

    The scheme's first time indices are the decision times.
    """
    mesh, time_grid = jax.device_get(plan._mesh).uncropped(), plan._mesh.time_grid
    if time_grid.schedules[0] != time_grid.decisions:
        time_grid = TimeGrid(time_grid.decisions, is_limit=time_grid.is_limit)
    scheme = dataclasses.replace(scheme_of(plan), mesh=mesh).with_mesh(time_grid=time_grid)
    check_whole(model, scheme, tables=1)
    values = (network or DQN(Splitting()))._table(model, scheme)
    return scheme, Table.of(model, scheme.mesh, values)


def rule_of(table: ValueFunction, plan: Plan, network: DQN | None) -> Policy:
    if isinstance(table, Fitted):
        return table.rule()
    if isinstance(plan._mesh.space, Trains):
        return _train_table(jax.device_get(table), plan, network).rule()
    if plan._differences is None:
        return whole_table(table.model, plan, network)[1].rule()
    mesh, scheme = jax.device_get((plan._mesh, plan._differences))
    solution = solve_backward(table.model, mesh, scheme, shape_for(table.model, mesh, scheme))
    values = table_rows(table.model, solution.values, solution.stops, solution.kinds)
    return ValueTable.of(table.model, mesh.uncropped(), scheme, values).rule()


def _train_table(table: Any, plan: Plan, network: DQN | None) -> Table:
    """Return Q at the decision times, with a new sweep only if `table` lacks those times.

    A tensor train already covers the extended domain.
    """
    time_grid = table.mesh.time_grid
    if time_grid.decisions in time_grid.schedules:
        return table
    scheme = jax.device_get(scheme_of(plan)).with_mesh(time_grid=TimeGrid(time_grid.decisions))
    backups = train_sweep.TrainBackups(
        Splitting() if network is None else network._block, table.model, scheme
    )
    return Table.of(table.model, scheme.mesh, train_sweep.sweep(backups).table)


def stepper_of(model: Model, plan: Plan, substeps: int | None) -> Stepper:
    """Build the time stepper for simulated paths.

    By default it takes at least twice the plan's sub-steps, so that its bias is well within eps.
    """
    mesh = plan._mesh
    roots = roots_of(
        model, mesh.region, mesh.states, mesh.choices, mesh.time_grid.decisions.horizon
    )
    if substeps is None:
        steps = 64 if mesh.is_stationary else mesh.time_grid.decisions.steps
        at_faces = math.ceil(_SUBSTEPS_WITH_FACES / steps / 2) * bool(
            mesh.region.has_ends or roots or model.domain
        )
        substeps = 2 * max(plan.substeps, at_faces)
    flow_steps = math.ceil(plan.flow_steps * plan.substeps / substeps / 2)
    return Stepper(
        Flows(model, mesh.region), substeps, flow_steps, roots, plan._differences is not None
    )

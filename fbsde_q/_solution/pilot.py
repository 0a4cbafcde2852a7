"""The policy wherever paths go. The table of a solution stops at the box, and paths do not."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from .._bellman.cost import check_whole
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.sweep import Slice, crop, empty_table, stepwise
from .._bellman.timetable import Timetable
from .._dynamics.flows import Flows
from .._dynamics.rollout import Pilot, Stepper
from .._network.dqn import DQN
from .._problem.model import Model
from .table import Table

# At a face the paths have weak order 1, and take at least so many sub-steps in all.
_SUBSTEPS_WITH_FACES = 256


def whole_rows(
    model: Model, plan: Plan, network: DQN | None
) -> tuple[Plan, Iterator[tuple[int, Slice]]]:
    """A plan with no padding, whose first rows are the decision times; and Q on it, swept anew."""
    timetable = plan._timetable
    if timetable.schedules[0] != timetable.decisions:
        timetable = Timetable(timetable.decisions, is_limit=timetable.is_limit)
    plan = jax.device_get(dataclasses.replace(plan, _timetable=timetable)._uncropped())
    check_whole(model, plan, tables=1)
    rows = stepwise(Splitting(), model, plan) if network is None else network._rows(model, plan)
    return plan, rows


def pilot_of(model: Model, plan: Plan, network: DQN | None) -> Pilot:
    plan, rows = whole_rows(model, plan, network)
    values = empty_table(plan)
    for index, q in rows:
        values[index] = crop(plan, np.asarray(q))
    return Table.of(plan, values, model).pilot(plan._timetable)


def stepper_of(model: Model, plan: Plan, substeps: int | None) -> Stepper:
    """By default with twice the sub-steps of the plan, so that the bias is well within eps."""
    if substeps is None:
        steps = 64 if plan._is_stationary else plan._timetable.decisions.steps
        at_faces = math.ceil(_SUBSTEPS_WITH_FACES / steps / 2) * plan._region.has_ends
        substeps = 2 * max(plan.substeps, at_faces)
    flow_steps = math.ceil(plan.flow_steps * plan.substeps / substeps / 2)
    return Stepper(Flows(model, plan._region), substeps, flow_steps)

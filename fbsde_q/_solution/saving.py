"""A solution in a file."""

import dataclasses
from typing import Any

from .._accuracy.ladder import Attempt
from .._accuracy.limits import more_precision
from .._arrays import rounding
from .._bellman.operator import Splitting, Untied
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.timetable import Timetable
from .._dynamics.region import Interval, Region
from .._meshfree.agent import Rule, Search
from .._meshfree.fit import Fit
from .._network import deeponet_block, dense_block, field_block, fourier_block, kernel
from .._network.dqn import DQN
from .._network.perceptron import Perceptron
from .._problem.errors import StorageError
from .._problem.model import Footprint, Model, model_of
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from .._problem.spaces import Box, Discrete, Face
from .._representations.axis import Axis
from .._representations.basis import Basis, Stencil
from .._representations.cloud import Cloud
from .._representations.grid import Tensor
from .._representations.line import Line
from .._storage import files, fingerprint, trees
from .._storage.functions import Exported, exported
from .fitted import Fitted
from .report import Layer, Report
from .table import Table

_KIND = "solution"
# The names of these and of their fields are part of the format. To rename one takes a migration.
_RECORDS = (
    *(Box, Discrete, Face, Model, Footprint, Exported),
    *(Plan, Axis, ActionGrid, Region, Interval, Timetable, Schedule),
    *(Tensor, Basis, Line, Stencil),
    *(Cloud, Fitted, Rule, Fit, Search),
    *(Report, Attempt, Layer, Table),
    *(DQN, Untied, Splitting, Perceptron, kernel.Kernel, kernel.Frame, dense_block.Dense),
    *(field_block.FieldOperator, field_block.Heads, field_block.Scaling),
    *(fourier_block.FourierLayers, deeponet_block.Branch),
)


@dataclasses.dataclass(frozen=True)
class Saved:
    sign: int
    plan: Plan
    network: DQN | None
    report: Report | None
    model: Model
    tables: list[Table | Fitted]  # Without their model. For continuous control there may be two.


def save(path: Any, saved: Saved) -> None:
    path, plan = files.path_of(path), saved.plan
    decisions = plan._timetable.decisions
    delta = None if plan._timetable.is_limit else decisions.delta
    mark = fingerprint.of(
        saved.model, plan._states, plan._choices, decisions.horizon, delta, saved.sign
    )
    saved = dataclasses.replace(saved, model=exported(saved.model))
    files.replace(path, _KIND, trees.dumped({"problem": mark, "solution": saved}))


def load(path: Any, problem: Problem | None) -> Saved:
    path = files.path_of(path)
    with files.failing_as("read", path), open(path, "rb") as file:
        body = files.read(file, _KIND)
        if file.read(1):
            raise StorageError(f"{path} has been altered: it goes on past its end.")
    try:
        stored = trees.loaded(body, [Saved, *_RECORDS])
    except KeyError as unknown:
        raise StorageError(
            f"{path} is from a newer release: this one does not know {unknown}. Upgrade fbsde_q."
        ) from None
    saved, mark = stored["solution"], stored["problem"]
    if mark["rounding"] < rounding():
        raise StorageError(f"{path} is in float64, and would lose its accuracy. {more_precision()}")
    if problem is None:
        return saved
    model = model_of(problem)
    fingerprint.check(mark, fingerprint.of_problem(problem, model), f"{path} is the solution of")
    return dataclasses.replace(saved, model=model)

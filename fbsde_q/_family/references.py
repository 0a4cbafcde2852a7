"""References: members solved on their own grids, to choose the shared plan and to check it."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from .._adaptive.level import Level
from .._arrays import floats
from .._batching import map_rows
from .._error.scope import Scope
from .._plan import Plan
from .._problem.sets import Box
from .._results.queries import Points, answered
from .._results.value_function import ValueFunction
from .._solution import Solution
from .tables import covered_rows, weighted_table
from .targets import MemberTargets

_PROBES = 2**13


class Reference(NamedTuple):
    """A member, the plan that `solve` chose for it, and its answers at some points."""

    p: Float[np.ndarray, " d"]
    plan: Plan
    kinks: tuple[np.ndarray, ...]  # `kinks` and `shapes` come from the member's `Level`.
    shapes: tuple[tuple[int, ...], ...]
    error: float
    cause: str | None  # Why `solve` missed its tolerance.
    probes: Points
    answers: Float[np.ndarray, "kinds probes"]

    @staticmethod
    def of(p: np.ndarray, solution: Solution, level: Level, scope: Scope, seed: int) -> "Reference":
        assert solution.report is not None
        probes = _probes(solution.plan, scope, np.random.default_rng(seed))
        answers = _answers(solution._table_on_the_host, probes, scope)
        facts = level.kinks, level.shapes, solution.error, solution.report.cause
        return Reference(p, solution.plan, *facts, probes, answers)

    def gap(self, targets: MemberTargets, vector: np.ndarray, scope: Scope) -> float:
        """Return the largest difference at the probes between the answers and targets `vector`."""
        if not np.isfinite(vector[targets.counted(scope)]).all():
            return math.inf
        model, plan = targets.model.at(floats(self.p)), targets.plan
        rows, tables = (
            np.flatnonzero(covered_rows(plan)),
            targets.tables(np.nan_to_num(vector[None])),
        )
        table = weighted_table(model, plan, rows, tables, floats(np.ones(1)))
        answers = _answers(table, Points(*self.probes), scope)
        with np.errstate(invalid="ignore"):
            gaps = np.where(answers == self.answers, 0, abs(answers - self.answers))
        return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())


def corners(d: int) -> Float[np.ndarray, "count d"]:
    """Return the 2^d corners of the unit cube."""
    return np.array(list(itertools.product([0.0, 1.0], repeat=d)))


def screening_design(d: int) -> Float[np.ndarray, "count d"]:
    """Return a two-level orthogonal design: all corners up to d = 3, then Hadamard rows.

    Each pair of parameters takes its four combinations of low and high equally often.
    """
    return corners(d) if d <= 3 else (1 + linalg.hadamard(8 * (1 + d // 8))[:, -d:]) / 2


def worst_corner(units: Float[np.ndarray, "count d"], gaps: Sequence[float]) -> np.ndarray:
    """Predict the corner with the largest gap, by regressing log(gap) on the parameters."""
    logs = np.log(np.clip(gaps, 1e-30, 1e30))
    return 1.0 * (np.linalg.lstsq(units - units.mean(axis=0), logs - logs.mean())[0] > 0)


def _probes(plan: Plan, scope: Scope, rng: np.random.Generator) -> Points:
    """Draw the points at which a reference is compared with the targets.

    Half of the states are uniform. The others follow the density of the member's own nodes, so they
    gather at narrow features.
    """
    mesh, count = plan._mesh, _PROBES
    low, high = (
        (mesh.states.low, mesh.states.high)
        if scope.corners is None
        else scope.corners[:, np.arange(count) % scope.corners.shape[1]]
    )
    unit, places = Box([0] * mesh.states.dim, [1] * mesh.states.dim)._draw(rng, count, 0.1), []
    for axis, u in zip(mesh.grid.box_axes, unit.T, strict=True):
        places.append(np.interp(u, np.linspace(0, 1, len(axis.edges)), axis.edges))
    even = low * (1 - unit) + high * unit
    s = np.where(rng.random((count, 1)) < 0.5, np.clip(np.transpose(places), low, high), even)
    times, time_grid = plan.times, mesh.time_grid
    t = rng.choice(time_grid.listed or times[covered_rows(plan)], count)
    if time_grid.is_whole or time_grid.phases:
        times = np.union1d(times, time_grid.decisions.horizon if not mesh.is_stationary else 0)
        t = np.interp(rng.random(count), np.linspace(0, 1, len(times)), times)
    return Points(t, floats(mesh.states._snapped(s)), floats(mesh.choices._draw(rng, count, 0.2)))


def _answers(table: ValueFunction, at: Points, scope: Scope) -> Float[np.ndarray, "kinds probes"]:
    """Evaluate the value, any long-run gain and, if eps covers it, Q at feasible actions."""
    answers = [answered(table, "value", at)[:, 0]]
    if table.model.is_average:
        answers.append(np.full(len(at.t), table.gain))  # type: ignore[attr-defined]
    if scope.has_q and not table.mesh.time_grid.is_limit:
        q, feasible = answered(table, "q", at)[:, 0], table.model.feasible
        answers.append(
            q if feasible is None else np.where(map_rows(feasible, floats(at.t), at.s, at.a), q, 0)
        )
    return np.array(answers)

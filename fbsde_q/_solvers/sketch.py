"""A quick, coarse answer for a solve whose time or memory ran out before its first level."""

import dataclasses
import math
from typing import Any

from .._adaptive.level import Level
from .._adaptive.loop import Run, attempt
from .._adaptive.solver import AbstractSolver
from .._bellman.time_grid import TimeGrid
from .._hjb.solver import FiniteDifferenceSolver
from .._limits import Failure
from .._meshfree.solver import RegressionSolver
from .._problem.sampler import Sampler
from .._problem.schedule import Schedule
from .._spaces.kinds import TensorTrain
from .extrapolation import first_times
from .halving import piecewise_solver

_MOST_SUBSTEPS = 150  # Of a sweep that takes about a second.


def with_a_sketch(solver: AbstractSolver[Any, Any], run: Run, eps: float) -> Run:
    """Add a first level to a `run` that has none. No limit on the time interrupts it."""
    began, limits = solver.limits.elapsed, dataclasses.replace(solver.limits, max_seconds=math.inf)
    sampler = Sampler(solver.sampler.problem, solver.model, solver.sampler.allows_forbidden)
    request = dataclasses.replace(solver.request, limits=limits)
    solver = dataclasses.replace(solver, sampler=sampler, request=request)
    level = solver.sketch(eps) if _has_few_steps(solver) else _with_other_steps(solver, eps)
    if isinstance(level, Failure):
        return run
    return run._replace(best=level, history=(attempt(level, began, limits.elapsed),))


def _has_few_steps(solver: Any) -> bool:
    if isinstance(solver, FiniteDifferenceSolver | RegressionSolver):  # They choose their own.
        return True
    grid = solver.time_grid
    substeps = grid.size * (1 + solver.sampler.stiffness * grid.longest)
    # Policy iteration repeats its step many times, and so does the search for a train's ranks.
    repeats = grid.decisions.is_stationary or isinstance(solver.request.representation, TensorTrain)
    return substeps < _MOST_SUBSTEPS and not repeats


def _with_other_steps(solver: AbstractSolver[Any, Any], eps: float) -> Level | Failure:
    """Let continuous control stand in, or else a long delta. Either takes few steps."""
    sampler, problem = solver.sampler, solver.sampler.problem
    if problem._has_few_axes:
        direct = FiniteDifferenceSolver(Sampler(problem, solver.model, True), solver.request)
        return direct.sketch(eps)
    delta = max(first_times(sampler, None).decisions.delta, problem.delta or 0)
    decisions = Schedule.of(problem.horizon, delta)
    time_grid = TimeGrid(decisions, is_limit=problem.delta is None, is_whole=True)
    level = piecewise_solver(sampler, solver.request, time_grid).sketch(eps)
    return Level.unjudged(level.plan, level.values) if isinstance(level, Level) else level

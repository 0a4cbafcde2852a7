"""The adaptive loop that every scheme shares."""

import dataclasses
from typing import Any, NamedTuple

from .._limits import Failure, OutOfTime
from .level import Attempt, History, Level
from .solver import AbstractSolver
from .stalling import largest


class Run(NamedTuple):
    """What the adaptive loop has found, and why it ended early if it did."""

    best: Level | None = None
    last: Level | None = None
    history: History = ()
    failure: Failure | None = None


def refine_until(solver: AbstractSolver[Any, Any], eps: float, run: Run) -> Run:
    """Solve, estimate and refine, until the error is within `eps` or the solver gives up.

    A first level that is quick is finished even if the time runs out, so that there is an answer.
    """
    best, level, history, limits = run.best, run.last, run.history, solver.limits
    try:
        while level is None or not level.error <= eps:
            with limits.postponed(level is None and solver.starts_quickly):
                limits.check()
                setup = solver.start(eps) if level is None else solver.refine(level, history, eps)
                began = limits.elapsed
                result = setup if isinstance(setup, Failure) else solver.solve(setup, eps)
                if isinstance(result, Failure):
                    return Run(best, level, history, result)
                level, now = solver.estimate(setup, result, eps), limits.elapsed
            terms = level.own_terms or level.terms
            plan = dataclasses.replace(level.plan, _coarser=None, _gain=0.0)
            history = (*history, Attempt(plan, sum(terms.values()), terms, now - began, now))
            best = best if best is not None and best.error < level.error else level
    except OutOfTime as late:
        cause = f"{late} {largest(best)}" if best else str(late)
        return Run(best, level, history, Failure(cause, is_late=True))
    return Run(best, level, history)

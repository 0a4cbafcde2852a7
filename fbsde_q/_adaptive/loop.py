"""The adaptive loop that every scheme shares."""

import dataclasses
import math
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
    """Solve, estimate and refine, until the error is within `eps` or the solver gives up."""
    best, level, history, limits = run.best, run.last, run.history, solver.limits

    def rank(x: Level) -> tuple[float, ...]:
        """Of the levels that miss eps, prefer one whose error was measured."""
        return x.error > eps, x.error == math.inf, x.is_guessed, x.error

    try:
        while level is None or not level.error <= eps:
            limits.check()
            setup = solver.start(eps) if level is None else solver.refine(level, history, eps)
            began = limits.elapsed
            if isinstance(result := solver.level(setup, eps), Failure):
                return Run(best, level, history, result)
            level, history = result, (*history, attempt(result, began, limits.elapsed))
            best = min(level, best or level, key=rank)
    except OutOfTime as late:
        cause = f"{late} {largest(best)}" if best else str(late)
        return Run(best, level, history, Failure(cause, is_late=True))
    return Run(best, level, history)


def attempt(level: Level, began: float, ended: float) -> Attempt:
    terms = level.own_terms or level.terms
    plan = dataclasses.replace(level.plan, _coarser=None, _gain=0.0)
    return Attempt(plan, sum(terms.values()), terms, ended - began, ended)

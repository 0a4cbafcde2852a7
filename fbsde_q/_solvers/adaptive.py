"""The adaptive loop that every scheme shares, and the training that follows it."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .._limits import Failure, OutOfTime, more_precision
from .._network.training import Training, train
from .._options import Options
from .._results.report import Attempt
from .interface import AbstractSolver, History, Level, largest


class Run(NamedTuple):
    """What the adaptive loop has found, and why it ended early if it did."""

    best: Level | None = None
    last: Level | None = None
    history: History = ()
    failure: Failure | None = None
    trained: tuple[Training, ...] = ()  # One for each of the best level's targets.

    @property
    def cause(self) -> str | None:
        return self.failure.cause if self.failure else None

    def adding(self, rounding: float, eps: float) -> "Run":
        """Add a `rounding` error that no refinement removes. Fail if the total exceeds `eps`."""
        if not (rounding and self.best):
            return self
        terms = self.best.terms | {"rounding": self.best.terms.get("rounding", 0) + rounding}
        error = sum(terms.values()) + (self.network_error if self.trained else 0)
        failure = Failure(f"Rounding alone is {terms['rounding']:.2g}. {more_precision()}")
        best = dataclasses.replace(self.best, terms=terms)
        return self._replace(best=best, failure=self.failure or (failure if error > eps else None))

    @property
    def network_error(self) -> float:
        """The error of the trained network, or infinity if there is none."""
        errors = [x.fit.error if x.fit else math.inf for x in self.trained]
        return float(np.dot(self.best.plan._weights, errors)) if self.best and errors else math.inf


def refine_until(solver: AbstractSolver[Any, Any], eps: float, run: Run) -> Run:
    """Solve, estimate and refine, until the error is within `eps` or the solver gives up."""
    best, level, history = run[:3]
    try:
        while level is None or not level.error <= eps:
            setup = solver.start(eps) if level is None else solver.refine(level, history, eps)
            began = solver.limits.elapsed
            result = setup if isinstance(setup, Failure) else solver.solve(setup, eps)
            if isinstance(result, Failure):
                return Run(best, level, history, result)
            level, now = solver.estimate(setup, result, eps), solver.limits.elapsed
            terms = level.own_terms or level.terms
            plan = dataclasses.replace(level.plan, _coarser=None, _gain=0.0)
            history = (*history, Attempt(plan, sum(terms.values()), terms, now - began, now))
            best = best if best is not None and best.error < level.error else level
    except OutOfTime as late:
        cause = f"{late} {largest(best)}" if best else str(late)
        return Run(best, level, history, Failure(cause, is_late=True))
    return Run(best, level, history)


def train_network(run: Run, options: Options) -> Run:
    """Train a network on the best level, if that is within eps, to the rest of the tolerance."""
    level, block, limits = run.best, options.block, options.limits
    if level is None or not level.error <= options.eps:
        return run
    budget = (options.eps - level.error) / sum(level.plan._weights)
    trained = tuple(train(block, x, budget, options.rng, limits) for x in level.targets if block)
    failure = next((x.failure for x in trained if x.failure), None)
    return run._replace(failure=failure, trained=trained)

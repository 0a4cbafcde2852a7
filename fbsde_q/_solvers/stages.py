"""The stages of a solve: choose a scheme, refine its targets, and train the network on them."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.loop import Run, refine_until
from .._adaptive.solver import AbstractSolver
from .._error.explosion import explosion
from .._error.functions import function_error
from .._limits import Failure, more_precision
from .._network.training import Training, targets_of, train
from .._options import Options
from .._problem.model import Model
from .._problem.problem import Problem
from .._problem.sampler import Sampler
from .._survey.units import with_action_units
from .choice import by_halving_delta, first_run, with_a_sketch


class Outcome(NamedTuple):
    """The refinement, and the networks that were trained on its best level."""

    sampler: Sampler
    run: Run
    trained: tuple[Training, ...] = ()  # One for each sweep of the best level.

    @property
    def failure(self) -> Failure | None:
        return self.run.failure or next((x.failure for x in self.trained if x.failure), None)

    @property
    def network_error(self) -> float:
        """The error of the trained network, or infinity if there is none."""
        best, errors = self.run.best, [x.fit.error if x.fit else math.inf for x in self.trained]
        return float(np.dot(best.plan._weights, errors)) if best and errors else math.inf

    def with_run(self, **changes: Any) -> "Outcome":
        return self._replace(run=self.run._replace(**changes))


def solved(problem: Problem, model: Model, asked: Options) -> Outcome:
    """Survey the problem, refine the targets to a share of eps, and train to within the rest."""
    if problem.delta is None:
        problem = with_action_units(Sampler(problem, model), asked.eps)
    inexact = function_error(Sampler(problem, model, asked.uses_differences))
    options = dataclasses.replace(asked, eps=max(asked.eps - inexact, asked.eps / 2))

    (solver, run), eps = first_run(problem, model, options), options.eps
    if run.failure and run.failure.is_slow:
        solver, run = by_halving_delta(solver, run)
    if run.failure and run.failure.is_late and run.best is None:
        run = with_a_sketch(solver, run, eps)

    outcome = _trained(solver, run, options)
    if outcome.failure and outcome.network_error <= eps / 3:
        # The network's error is small, perhaps only rounding, so refine the targets to make room.
        run = refine_until(solver, eps - 1.5 * outcome.network_error, run)
        outcome = _trained(solver, run, options)

    if outcome.failure and (cause := explosion(solver.sampler)):
        outcome = outcome.with_run(failure=Failure(cause))
    return _with_rounding(outcome, inexact, asked.eps)


def _trained(solver: AbstractSolver[Any, Any], run: Run, options: Options) -> Outcome:
    """Train a network on the best level, if that is within eps, to the rest of the tolerance."""
    level, block, limits = run.best, options.block, options.limits
    if level is None or not level.error <= options.eps:
        return Outcome(solver.sampler, run)
    budget = (options.eps - level.error) / sum(level.plan._weights)
    targets = (targets_of(solver.model, x, limits.checkpointed) for x in level.sweeps)
    trained = tuple(train(block, x, budget, options.rng, limits) for x in targets if block)
    # The level may have missed its share of eps. That is no failure if the network fits the rest.
    return Outcome(solver.sampler, run._replace(failure=None), trained)


def _with_rounding(outcome: Outcome, rounding: float, eps: float) -> Outcome:
    """Add a `rounding` error that no refinement removes. Fail if the total exceeds `eps`."""
    best = outcome.run.best
    if not (rounding and best):
        return outcome
    terms = best.terms | {"rounding": best.terms.get("rounding", 0) + rounding}
    error = sum(terms.values()) + (outcome.network_error if outcome.trained else 0)
    failure = Failure(f"Rounding alone is {terms['rounding']:.2g}. {more_precision()}")
    return outcome.with_run(
        best=dataclasses.replace(best, terms=terms),
        failure=outcome.failure or (failure if error > eps else None),
    )

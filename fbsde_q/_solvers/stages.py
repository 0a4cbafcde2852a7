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
from .._survey.features import NEGLIGIBLE
from .._survey.units import with_action_units
from .choice import by_halving_delta, first_run
from .endless import endless
from .sketch import with_a_sketch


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

    @property
    def error(self) -> float:
        of_targets = self.run.best.error if self.run.best else math.inf
        return of_targets + (self.network_error if self.trained else 0)

    def with_term(self, name: str, error: float) -> "Outcome":
        """Add an `error` to one term of the best level."""
        best = self.run.best
        assert best is not None
        terms = best.terms | {name: best.terms.get(name, 0) + error}
        return self.with_run(best=dataclasses.replace(best, terms=terms))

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
    if run.best is None and run.failure and (run.failure.is_late or run.failure.is_large):
        run = with_a_sketch(solver, run, eps)

    outcome = _trained(solver, run, options)
    if outcome.failure and outcome.network_error <= eps / 3:
        # The network's error is small, perhaps only rounding, so refine the targets to make room.
        run = refine_until(solver, eps - 1.5 * outcome.network_error, run)
        outcome = _trained(solver, run, options)

    if outcome.run.best and (missed := endless(problem, model, outcome.run.best, options)):
        outcome = outcome.with_term("never ending", missed.gain)
        outcome = outcome.with_run(failure=missed.failure) if outcome.error > eps else outcome
    if outcome.failure and (cause := explosion(solver.sampler)):
        outcome = outcome.with_run(failure=Failure(cause))
    return _with_ignored(_with_rounding(outcome, inexact, asked.eps), NEGLIGIBLE * asked.eps)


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
    if not (rounding and (best := outcome.run.best)):
        return outcome
    total, outcome = (
        best.terms.get("rounding", 0) + rounding,
        outcome.with_term("rounding", rounding),
    )
    failure = Failure(f"Rounding alone is {total:.2g}. {more_precision()}")
    return outcome.with_run(failure=outcome.failure or (failure if outcome.error > eps else None))


def _with_ignored(outcome: Outcome, least: float) -> Outcome:
    """Raise the error to the `least` change in V that the survey and the cut-off look for."""
    return outcome.with_term("ignored", least - outcome.error) if outcome.error < least else outcome

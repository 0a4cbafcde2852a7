"""The work of `solve`: at the problem's delta; at ever smaller ones; or on sample paths."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._accuracy import continuum
from ._accuracy.adaptation import Adaptation
from ._accuracy.coefficients import Sampler
from ._accuracy.haste import gain_of_haste
from ._accuracy.ladder import Attempt, Ladder, Measured
from ._accuracy.limits import Progress, Stop
from ._accuracy.refinement import Refinement
from ._bellman.cost import Cost
from ._bellman.timetable import Timetable
from ._meshfree.rounds import Rounds
from ._network.audit import Audit, audit
from ._network.block import Block
from ._network.dqn import Fit, train
from ._network.targets import BasisTargets, Targets
from ._options import Options
from ._problem.errors import DomainError, ProblemError, show
from ._problem.model import Model
from ._problem.problem import Problem
from ._representations.kinds import Grid, MeshFree
from ._solution import queries
from ._solution.fitted import Fitted
from ._solution.report import Report
from ._solution.solution import Opaque, Solution

_MOST_HALVINGS = 12
# The most states at which the values of two deltas are compared.
_MOST_COMPARED = 2**13
# A solve whose distance to the limit is so many times its error will do to measure the order.
_FAR = 15
# The first delta to count takes at most so many sub-steps, and is chosen to take about so many.
_MOST_SUBSTEPS, _USUAL_SUBSTEPS = 8, 4


class TooLong(Exception):
    """A decision would need so many sub-steps."""


class Held:
    """The search at one delta. It keeps the best that it has found, also after a `Stop`."""

    def __init__(
        self,
        sampler: Sampler,
        options: Options,
        timetable: Timetable,
        seed: Any = None,
        most_substeps: float = math.inf,
    ) -> None:
        self.sampler, self.options = sampler, options

        def admit(cost: Cost) -> None:
            options.admit(timetable.depth, cost)
            if cost.substeps > most_substeps:
                raise TooLong(cost.substeps)

        self.is_grid = isinstance(options.representation, Grid)
        self.refinement: Ladder[Any] = (Refinement if self.is_grid else Adaptation)(
            sampler, timetable, options.representation, options.limits, admit, seed
        )
        self.trained_on: Measured | None = None
        self.fit: Fit | None = None
        self.audit: Audit | None = None

    @property
    def level(self) -> Measured:
        assert self.refinement.best is not None
        return self.trained_on or self.refinement.best

    @property
    def has_answer(self) -> bool:
        return self.refinement.best is not None

    def run(self, bar: Progress) -> None:
        eps, block = self.options.eps, self.options.block
        # Value iteration, on a grid fine enough to leave part of eps for the network.
        level = self.refinement.run(eps, self.options.targets_share, bar)
        if block is None:
            return
        try:
            self.train(block, level, eps - level.error, bar)
        except Stop:
            if self.audit is None or self.fit is None or self.fit.error > eps / 3:
                raise
            # The network is good, as when only rounding is left. The targets must make room.
            level = self.refinement.run(eps - 1.5 * self.fit.error, 1, bar)
            self.train(block, level, eps - level.error, bar)

    def train(self, block: Block, level: Measured, budget: float, bar: Progress) -> None:
        """Until the network is within `budget` of its targets."""
        self.trained_on, self.fit, self.audit = level, None, None
        rng, limits = self.options.rng, self.options.limits
        targets = (Targets if self.is_grid else BasisTargets)(
            self.sampler.model, level.plan, *level.iterates, level.reach.importance, limits.recall
        )
        for fit in train(block, targets, rng, limits.timed(bar("training", None))):
            if self.fit is None or fit.error < self.fit.error:
                self.fit = fit
            if fit.error <= budget:
                break
        assert self.fit is not None
        self.audit = audit(self.fit.network, targets, rng, bar("measuring", len(targets.values)))
        if self.fit.error > budget:
            raise Stop(
                f"The network stays {self.fit.error:.2g} from its targets, and may use "
                f"{budget:.2g}. Try a wider block, tied=False, another key, or method='grid'."
            )

    def report(self, cause: str | None) -> Report:
        found = self.level, self.refinement.history, self.fit, self.audit
        return Report.of(
            self.options.eps, *found, self.contraction, self.options.limits.elapsed, cause
        )

    @property
    def contraction(self) -> float:
        return float(np.exp(-self.sampler.rates.min() * self.level.plan.delta))

    def solution(self, cause: str | None = None) -> Solution:
        level, fit, sampler = self.level, self.fit, self.sampler
        table, network = (level.iterates[0], None) if fit is None else (fit.table, fit.network)
        return Solution._of(
            sampler.problem._sign, sampler.model, level.plan, table, network, self.report(cause)
        )


class Continuous:
    """A `Held` search for each delta, until their limit is known well enough."""

    def __init__(self, sampler: Sampler, options: Options) -> None:
        self.sampler, self.options = sampler, options
        self.solves: list[Held] = []
        self.skipped: list[Attempt] = []
        self.limit = continuum.limit_of([], [])

    @property
    def has_answer(self) -> bool:
        return bool(self.solves)

    def run(self, bar: Progress) -> None:
        eps, block = self.options.eps, self.options.block
        wanted = eps * max(self.options.targets_share, 0.7)
        timetables, seed = continuum.timetables(self.sampler, self.options.listed), None
        for timetable in timetables:
            most = math.inf if self.solves else _MOST_SUBSTEPS
            held = Held(self.sampler, self.options, timetable, seed, most)
            enough = functools.partial(_is_enough, wanted, [*self.solves, held])
            try:
                seed = held.refinement.run(wanted / 2, 2 * self.limit.share, bar, enough)
            except TooLong as needed:  # Shorter decisions cost no more, and are nearer the limit.
                self.skipped += held.refinement.history
                seed = held.refinement.best or seed
                for _ in range(round(math.log2(needed.args[0] / _USUAL_SUBSTEPS)) - 1):
                    next(timetables)
                continue
            self.solves.append(held)
            self.limit = _checked_limit(self.solves)
            if (error := self.limit.error([x.level.error for x in self.solves])) <= wanted:
                break
            if len(self.solves) > _MOST_HALVINGS:
                raise Stop(
                    f"At delta={held.level.plan.delta:.2g} the value still changes, at order "
                    f"{self.limit.order:.2g}. Give a delta, or raise eps."
                )
        if block is not None:
            for held in self.solves[-2 if self.limit.gain else -1 :]:
                held.train(block, held.level, (eps - error) / (1 + 2 * self.limit.gain), bar)

    def solution(self, cause: str | None = None) -> Solution:
        fine, (gain, term, order, *_) = self.solves[-1].solution(cause), self.limit
        report = self.solves[-1].report(cause)
        terms = {name: (1 + gain) * x for name, x in report.terms.items()}
        if gain:
            coarse = self.solves[-2].solution()
            for name, x in self.solves[-2].report(None).terms.items():
                terms[name] = terms.get(name, 0) + gain * x
            fine = fine._extrapolated(coarse, gain)
        history = (*self.skipped, *(x for solve in self.solves for x in solve.refinement.history))
        report = dataclasses.replace(
            report,
            terms=terms | {"delta": term},
            history=history,
            order=float(order),
            extrapolated=bool(gain),
        )
        return fine._reporting(report)


class Sampled:
    """The search of `MeshFree`."""

    def __init__(self, problem: Problem, model: Model, options: Options, start: ArrayLike) -> None:
        self.problem, self.options = problem, options
        try:
            self.start = np.asarray(queries.point("start", start, problem.states))
        except DomainError as fault:
            raise ProblemError(str(fault)) from None
        seed = int(options.rng.integers(2**31))
        self.rounds = Rounds(problem, model, self.start, options.limits, seed)

    @property
    def has_answer(self) -> bool:
        return self.rounds.best is not None

    def run(self, bar: Progress) -> None:
        self.rounds.run(self.options.eps, bar)

    def solution(self, cause: str | None = None) -> Solution:
        best, sign = self.rounds.best, self.problem._sign
        assert best is not None
        report = Report(
            "mesh-free",
            self.options.eps,
            best.terms,
            f"t=0, s={show(self.start)}",
            tuple(self.rounds.history),
            {"targets": self.options.limits.elapsed},
            cause,
            scope="the value at the start at time 0 only. Other answers are fits, with no bound",
            simulated=(sign * best.simulated[0], best.simulated[1]),
            bounds=(sign * best.value - best.error, sign * best.value + best.error),
        )
        table = Fitted.of(best.agent, self.start, best.value)
        return Solution(best.plan, None, table, None, sign, Opaque(report))


def search_for(problem: Problem, model: Model, options: Options) -> Held | Continuous | Sampled:
    if isinstance(options.representation, MeshFree):
        return Sampled(problem, model, options, options.representation.start)
    if options.timetable is None:
        return Continuous(Sampler(problem, model), options)
    return Held(Sampler(problem, model), options, options.timetable)


def _limit(solves: list[Held]) -> tuple[continuum.Limit, float]:
    """And its error in all. The solves are compared at the covered times, on the last's nodes."""
    s = np.random.default_rng(0).permutation(solves[-1].level.plan._space.inside)[:_MOST_COMPARED]
    if not solves[-1].is_grid:  # A sparse grid has no nodes in the corners.
        s = np.vstack([s[:1000], solves[-1].sampler.draw(2000, 0.3)[1 : 1 + s.shape[1]].T])
    solutions = [solve.solution() for solve in solves[-4:]]
    values = [np.asarray(sol.value(sol.times[:, None], s)) for sol in solutions]
    errors = [solve.level.error for solve in solves]
    limit = continuum.limit_of(values, errors)
    return limit, limit.error(errors)


def _checked_limit(solves: list[Held]) -> continuum.Limit:
    limit, level = _limit(solves)[0], solves[-1].level
    if limit.term == np.inf:
        return limit
    haste = gain_of_haste(solves[-1].sampler.model, level)
    return limit.allowing(haste, level.error, level.reach.lifetime / level.plan.delta)


def _is_enough(wanted: float, solves: list[Held], level: Measured) -> bool:
    """Whether the limit is known well enough, or this delta is too far from it to be worth more."""
    if len(solves) > 2 and level.error <= wanted / 2 and _limit(solves)[1] <= wanted:
        return True
    return gain_of_haste(solves[-1].sampler.model, level) > _FAR * level.error

"""Refine until the error is within eps, or say why it never will be."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from .._bellman.cost import Cost
from .._bellman.plan import Plan
from .._bellman.timetable import Timetable
from .._dynamics.region import Region
from .._problem.errors import ProblemError, show
from .coefficients import BATCH, Sampler
from .level import NEGLIGIBLE, Level, measure
from .limits import Limits, Progress, Stop, more_precision
from .planner import Draft, Planner
from .probes import fading_exit, noise_jump
from .scouts import Scouts
from .transport import PADDING, ROUNDING
from .walls import bounds, find_walls

MOST_STEPS = 10**6
_MOST_LEVELS = 16
# Levels in a row that may fail to cut the error by a fifth.
_PATIENCE = 3
# The factors by which one level tries to cut a term, until a plan fits the limits.
_STRIDES = (30, 8, 3)
_ALL_THE_WAY = 1e4


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One level of refinement, as `sol.report.history` lists it."""

    plan: Plan
    error: float
    terms: dict[str, float]
    seconds: float
    ended: float  # In seconds since the solve began.


class Refinement:
    """The loop over levels. `best` and `history` hold what it has found, also after a `Stop`."""

    def __init__(
        self,
        sampler: Sampler,
        timetable: Timetable,
        degree: int,
        limits: Limits,
        admit: Callable[[Cost], None],
        seed: Level | None = None,
    ) -> None:
        """`admit` raises `Stop` for a grid that is of no use to the caller.

        `seed` is a solution with twice the delta, to start from.
        """
        self.sampler, self.timetable, self.seed = sampler, timetable, seed
        self.degree, self.limits, self.admit = degree, limits, admit
        self.best: Level | None = None
        self.history: list[Attempt] = []

    def run(
        self, eps: float, share: float, bar: Progress, enough: Callable[[], bool] = lambda: False
    ) -> Level:
        """A level within that `share` of eps; or within eps, if that is `enough` or the best."""
        try:
            return self._refine(share * eps, bar, lambda level: level.error <= eps and enough())
        except Stop:
            if self.best is None or self.best.error > eps:
                raise
            return self.best

    def _refine(self, eps: float, bar: Progress, enough: Callable[[Level], bool]) -> Level:
        self._refuse_at_once()
        self.first = len(self.history)  # A second run starts its count afresh.
        walls = find_walls(self.sampler)
        scouts = Scouts(self.sampler, self.timetable.schedules[0], walls)
        region = Region.of(self.sampler.problem.states, bounds(self.sampler, walls))
        decisions, seed = self.timetable.decisions, self.seed
        step = min(decisions.delta, decisions.horizon)
        planner = Planner(self.sampler, region, self.degree, self.limits, step)
        if self.sampler.model.feasible is not None:
            points = self.sampler.draw(BATCH // 8, on_faces=0.3)
            points[0] = np.resize(self.timetable.rows.t, len(points[0]))
            scouts.legality.refuse(points[: 1 + self.sampler.n])
        reach = seed.reach if seed else scouts.reach(NEGLIGIBLE * eps)
        if (point := noise_jump(self.sampler, reach)) is not None:
            raise Stop(
                f"diffusion jumps at s={show(point[1 : 1 + self.sampler.n])}, along a state that "
                "it moves. Smooth the jump, with jnp.tanh for example."
            )
        draft = (
            planner.resumed(self.timetable, seed, eps)
            if seed
            else planner.first(self.timetable, reach)
        )
        overflows, earlier = 0, seed
        self._refuse_size(planner, draft, "Even the first grid")
        while True:
            self.admit(planner.cost(draft))
            plan, began = planner.plan(draft), self.limits.elapsed
            tick = bar(
                f"{'x'.join(map(str, plan.shape))} states",
                None if decisions.is_stationary else draft.timetable.size,
            )
            level = measure(
                scouts, plan, reach, eps, self.limits.timed(tick), earlier, self.limits.recall
            )
            if level is None:
                self._explain_overflow(plan, overflows := overflows + 1)
                draft = dataclasses.replace(draft, substeps=4 * draft.substeps)
                continue
            now, earlier = self.limits.elapsed, level
            self.history.append(Attempt(plan, level.error, level.named_terms, now - began, now))
            if self.best is None or level.error < self.best.error:
                self.best = level
            if level.error <= eps or enough(self.best):
                return self.best
            self._refuse_stall(level, eps)
            if level.terms[PADDING] - level.reach.shortfall > eps / 10:
                wider = scouts.bolder(NEGLIGIBLE * eps, level.estimate)
                level = dataclasses.replace(level, reach=wider)
            draft, reach = self._affordable(planner, level, draft, eps), level.reach

    def _refuse_at_once(self) -> None:
        if (steps := self.timetable.decisions.steps) > MOST_STEPS:
            raise Stop(
                f"horizon / delta is {steps:.3g} steps, and the limit is "
                f"{MOST_STEPS:.0e}. Use a larger delta."
            )
        box = self.sampler.problem.states
        if (
            np.spacing(np.abs(box.high).astype(jnp.result_type(float))) * 1024 > box.high - box.low
        ).any():
            raise Stop(
                f"The box is too narrow for so far from zero. Shift the state. {more_precision()}"
            )
        for on_faces in (0.0, 0.5):
            self.sampler.checked(self.sampler.draw(BATCH, on_faces), "That point is in the box.")
        model = self.sampler.model
        if (face := fading_exit(self.sampler)) is not None:
            raise ProblemError(
                f"The noise of state {face.axis} fades like a square root at its absorbing face, "
                "where the drift points inward. That is not supported: move the face a little."
            )
        is_endless = self.timetable.decisions.is_stationary and not (model.exits or model.stopping)
        if is_endless and self.sampler.rates.max() <= 0:
            raise ProblemError(
                "horizon=inf has no finite value, as discount is nowhere above 0 and nothing ends "
                "the process."
            )

    def _refuse_size(self, planner: Planner, draft: Draft, subject: str, slack: float = 1) -> None:
        cost = planner.cost(draft)
        if cost.least_memory > slack * self.limits.max_memory:
            raise Stop(
                f"{subject} needs about {cost.least_memory / 1e9:.3g} GB ({cost}), "
                f"and max_memory is {self.limits.max_memory / 1e9:.3g} GB. Raise "
                "max_memory or eps, or use a smaller box, fewer states or a larger delta."
            )

    def _refuse_stall(self, level: Level, eps: float) -> None:
        rounding = level.peaks[ROUNDING]
        errors = [attempt.error for attempt in self.history[self.first :]]
        stalled = len(errors) >= _MOST_LEVELS or (
            len(errors) > _PATIENCE + 1
            and min(errors[-_PATIENCE:]) > 0.8 * min(errors[1:-_PATIENCE])
        )
        if rounding > eps or (stalled and rounding > level.error / 4):
            raise Stop(f"At its worst, rounding alone is {rounding:.2g}. {more_precision()}")
        if stalled:
            name = max(level.named_terms, key=level.named_terms.__getitem__)
            raise Stop(
                f"Refining has stopped helping. The largest term is '{name}', and the error sits "
                f"at {level.where}. If a function jumps or is singular there, smooth it or move "
                "the box off it; otherwise raise eps."
            )

    def _affordable(self, planner: Planner, level: Level, current: Draft, eps: float) -> Draft:
        """The boldest next draft within the limits."""
        # A level that helped little was refined in the wrong places.
        broadly = len(self.history) > 1 and level.error > 0.6 * self.history[-2].error
        draft_for = functools.partial(planner.next, level, eps, broadly=broadly)
        if len(self.history) > 1 or self.sampler.n > 3:
            # Predictions from a coarse grid overshoot, so only a wide miss is hopeless.
            hoped = draft_for(_ALL_THE_WAY)
            self._refuse_size(planner, hoped, "Reaching eps", slack=30)
        pace = self.history[-1].seconds / max(planner.cost(current).work, 5e8)
        for stride in _STRIDES:
            draft = draft_for(stride)
            cost = planner.cost(draft)
            late = self.limits.elapsed + pace * cost.work > self.limits.max_seconds
            # The more a prediction costs, the less it is trusted.
            rash = cost.work > max(12 * planner.cost(current).work, 1e9) and stride > _STRIDES[-1]
            if cost.least_memory <= self.limits.max_memory and not (late or rash):
                return draft
        self._refuse_size(planner, draft_for(_ALL_THE_WAY), "Reaching eps")
        self._refuse_size(planner, draft, "The next grid")
        raise Stop(
            f"The next grid would take about {math.ceil(pace * cost.work)} s, which passes "
            f"max_seconds={self.limits.max_seconds:g}. Raise it, or raise eps."
        )

    def _explain_overflow(self, plan: Plan, count: int) -> None:
        points, rng = self.sampler.draw(16 * BATCH, on_faces=0.2), np.random.default_rng(0)
        n, size = self.sampler.n, points.shape[1]
        times = np.append(plan.times, self.sampler.problem.horizon)
        points[0, ::2] = rng.choice(times[times < np.inf], size // 2)
        points[1 : 1 + n] = [rng.choice(np.asarray(x), size) for x in plan.nodes]
        points[1 + n :] = rng.choice(np.asarray(plan.action_nodes), size).T
        self.sampler.checked(points, "The grid has to cover that point.")
        if count > 2:
            raise Stop(
                f"The values overflow, even with {plan.substeps} sub-steps. The process or its "
                "reward may grow without bound: shorten the horizon, or reflect at the faces."
            )

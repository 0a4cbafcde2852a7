"""Refine a tensor grid."""

import dataclasses
import functools
import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from .._bellman.plan import Plan
from .._representations.kinds import DEGREES
from .coefficients import BATCH
from .ladder import NEGLIGIBLE, Ladder
from .level import Level, measure
from .limits import Progress, Stop
from .planner import Draft, Planner
from .transport import PADDING, ROUNDING

# The factors by which one level tries to cut a term, until a plan fits the limits.
_STRIDES = (30, 8, 3)
_ALL_THE_WAY = 1e4
# The most states for which a sparse grid is worth suggesting.
_MOST_SPARSE = 7


class Refinement(Ladder[Level]):
    @property
    def degree(self) -> int:
        return DEGREES[self.representation.decoder]

    def _refine(self, eps: float, bar: Progress, enough: Callable[[Level], bool]) -> Level:
        if 4 * 4**self.sampler.n > self.limits.max_memory:
            raise Stop(
                f"Even 4 nodes on each axis make 4^{self.sampler.n}, which max_memory cannot "
                f"hold. Use fewer states. {self._other_ways}"
            )
        scouts, region, reach = self._survey(eps)
        seed, decisions = self.seed, self.timetable.decisions
        planner = Planner(self.sampler, region, self.degree, self.limits, self._step)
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
            best, earlier = self._record(level, began), level
            if level.error <= eps or enough(best):
                return best
            self._refuse_stall(level, level.peaks[ROUNDING], eps)
            if level.terms[PADDING] - level.reach.shortfall > eps / 10:
                wider = scouts.bolder(NEGLIGIBLE * eps, level.estimate.guide)
                level = dataclasses.replace(level, reach=wider)
            draft, reach = self._affordable(planner, level, draft, eps), level.reach

    def _refuse_size(self, planner: Planner, draft: Draft, subject: str, slack: float = 1) -> None:
        cost = planner.cost(draft)
        if cost.least_memory > slack * self.limits.max_memory:
            raise Stop(
                f"{subject} needs about {cost.least_memory / 1e9:.3g} GB ({cost}), "
                f"and max_memory is {self.limits.max_memory / 1e9:.3g} GB. Raise "
                "max_memory or eps, or use a smaller box, fewer states or a larger delta. "
                + self._other_ways
            )

    @property
    def _other_ways(self) -> str:
        n = self.sampler.n
        smooth = "Chebyshev()" if n <= 3 else "SparseGrid()"
        ways = [f"representation={smooth} if the problem is smooth"] * (n <= _MOST_SPARSE)
        ways += ["representation=MeshFree(start=s0) for the value at one state"] * (n > 2)
        return f"Or try {', or '.join(ways)}."

    def _affordable(self, planner: Planner, level: Level, current: Draft, eps: float) -> Draft:
        """The boldest next draft within the limits."""
        # A level that helped little was refined in the wrong places.
        broadly = len(self.history) > 1 and level.error > 0.6 * self.history[-2].error
        # Once a level has been worse than the one before, taking nodes away is not risked again.
        coarsen = all(x.error > y.error for x, y in pairwise(self.history)) and not self.seed
        draft_for = functools.partial(planner.next, level, eps, broadly=broadly, coarsen=coarsen)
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

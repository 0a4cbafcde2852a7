"""Refine a sparse or spectral basis."""

import copy
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from .._arrays import floats, rounding
from .._bellman.cost import Cost
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._dynamics.quadrature import LARGEST_RULE
from .._dynamics.region import Region
from .._problem.errors import ProblemError, show
from .._problem.spaces import Discrete
from .._representations.axis import Axis
from .._representations.hierarchy import Hierarchy
from .._representations.kinds import SparseGrid
from .._representations.selection import Selection
from .ladder import NEGLIGIBLE, Iterates, Ladder
from .limits import Progress, Stop, Tick
from .lookouts import Lookouts
from .planner import fewest_substeps, flow_steps, grown_rule
from .reach import Reach
from .residual import Residuals, rival_gap, watch
from .scouts import Guide, Scouts

# Random states that a sweep watches, each with all actions: for a glance, and for a verdict.
_FEW, _MANY, _MOST_PAIRS = 1200, 10_200, 40_000
# The factor by which a level tries to cut the error, and the rounds of growth that it may take.
_STRIDE = 30
_MOST_ROUNDS = 12
# On a basis so many times too coarse, the other terms say little of what they will be.
_STALE = 20
# The shares of eps that these terms may take. The basis has the rest.
_SHARES = {"substeps": 0.35, "quadrature": 0.08, "actions": 0.12}
_FEWEST_ACTIONS, _MOST_ACTIONS = 5, 2**12


@dataclasses.dataclass(frozen=True)
class BasisLevel:
    plan: Plan
    iterates: Iterates
    reach: Reach
    named_terms: dict[str, float]
    where: str
    selection: Selection

    @property
    def error(self) -> float:
        return sum(self.named_terms.values())


class Adaptation(Ladder[BasisLevel]):
    """Rounds of cheap sweeps grow the basis. Then rivals with finer steps make a level of it."""

    def _refine(
        self, eps: float, bar: Progress, enough: Callable[[BasisLevel], bool]
    ) -> BasisLevel:
        scouts, region, reach = self._survey(eps)
        if self.timetable.decisions.is_stationary and self.sampler.rates.min() <= 0:
            raise ProblemError(
                f"With horizon=inf, {self._name} needs a discount above 0 everywhere. Use Grid()."
            )
        selection, plan = self._first(region, reach)
        goal = math.inf
        while True:
            began = self.limits.elapsed
            selection.cover(reach.extent())
            plan, lookouts, found = self._grown(selection, plan, reach, goal, eps, bar)
            tick = self.limits.timed(bar(f"checking {plan._space}", None))
            level = self._checked(scouts, plan, lookouts, found, eps, tick)
            best = self._record(level, began)
            if level.error <= eps or enough(best):
                return best
            self._refuse_stall(level, level.named_terms["rounding"], eps)
            terms, aim = level.named_terms, max(level.error / _STRIDE, eps)
            aim = eps if aim < 8 * eps else aim
            plan, reach = self._finer(plan, terms, found.actions, aim, eps), level.reach
            rest = min(sum(terms[name] for name in _SHARES), aim * sum(_SHARES.values()))
            goal = 0.95 * aim - rest - min(terms["rounding"], aim / 4)
            if found.basis > _STALE * aim:
                goal = 2 * aim  # Measure the other terms again, before the dearest rounds.
            if found.basis > goal:
                selection.add(lookouts.wanted(found.scores, found.basis / goal))

    @property
    def _name(self) -> str:
        return type(self.representation).__name__

    def _first(self, region: Region, reach: Reach) -> tuple[Selection, Plan]:
        problem, limits, earlier = self.sampler.problem, self.limits, self.best or self.seed
        if earlier is not None:
            plan, selection = earlier.plan, copy.copy(earlier.selection)
            substeps = math.ceil(plan.substeps * self.timetable.decisions.delta / plan.delta)
            return selection, self._stepped(
                dataclasses.replace(plan, _timetable=self.timetable), substeps
            )
        degree = self.representation.degree if isinstance(self.representation, SparseGrid) else None
        box, bounds, extent = reach.box.T, reach.bounds.T, reach.extent().T
        axes = [
            Hierarchy(box[i], bounds[i], extent[i], degree, "periodic" in faces, self._is_price(i))
            for i, faces in enumerate(problem.states.boundary)
        ]
        selection = Selection(axes, problem.states, "spectral" if degree is None else "sparse")
        actions = self._actions([_FEWEST_ACTIONS] * problem.actions.dim)
        domain = region, problem.states, problem.actions, self.timetable
        plan = Plan(selection.basis(), actions, *domain, 1, 1, 3, limits.max_memory)
        return selection, self._stepped(plan, fewest_substeps(self.sampler.stiffness * self._step))

    def _is_price(self, i: int) -> bool:
        """Whether its noise shrinks in proportion to it, so that its logarithm suits it better."""
        low = self.sampler.problem.states.low[i]
        if low <= 0 or "periodic" in self.sampler.problem.states.boundary[i]:
            return False
        near_zero, usual = self.sampler.volatility(i, np.array([1e-3, 1]) * low)
        return bool(0 < near_zero < 2e-3 * usual)

    def _grown(
        self, selection: Selection, plan: Plan, reach: Reach, goal: float, eps: float, bar: Progress
    ) -> tuple[Plan, Lookouts, Residuals]:
        """The plan once its basis is within `goal`, or has had its rounds."""
        enough = min(_MOST_PAIRS / plan._actions.size, _FEW * self.sampler.n**2)
        count, many = _FEW, int(np.clip(enough, _FEW + 6, _MANY))
        for number in range(_MOST_ROUNDS + 1):
            plan = dataclasses.replace(plan, _space=selection.basis())
            lookouts = Lookouts(selection, reach, count)
            found = self._watched(plan, lookouts, bar)
            if found.basis <= goal and count == _FEW and goal <= eps:
                lookouts = Lookouts(selection, reach, count := many)
                found = self._watched(plan, lookouts, bar)
            more = lookouts.wanted(found.scores, found.basis / goal) if found.basis > goal else []
            if not more or number == _MOST_ROUNDS:
                break
            selection.add(more)
        if found.basis <= eps and count == _FEW:
            lookouts = Lookouts(selection, reach, many)
            found = self._watched(plan, lookouts, bar)
        return plan, lookouts, found

    def _watched(self, plan: Plan, lookouts: Lookouts, bar: Progress) -> Residuals:
        model, points = self.sampler.model, lookouts.points
        cost = Cost.of(model, plan)
        cost = dataclasses.replace(cost, shape=(cost.shape[0] + len(points),))
        if cost.least_memory > self.limits.max_memory:
            raise Stop(
                f"The next basis needs about {cost.least_memory / 1e9:.3g} GB ({cost}), and "
                f"max_memory is {self.limits.max_memory / 1e9:.3g} GB. Raise max_memory or eps. "
                f"{self._name} needs a smooth value: at kinks Grid() does better, and with many "
                "states MeshFree(start=s0)."
            )
        self.admit(cost)
        tick = self.limits.timed(bar(str(plan._space), None))

        def sweep() -> tuple[object, ...]:
            with np.errstate(all="ignore"):
                return tuple(watch(model, plan, lookouts, self.sampler.rates.min(), tick))

        inputs = dataclasses.replace(plan, max_memory=0), points, lookouts.chance
        found = Residuals(*self.limits.recall(inputs, sweep))
        if not np.isfinite(found.basis):
            s = np.vstack([plan._space.points, points])
            everywhere = self.sampler.draw(len(s), on_faces=0.3)
            everywhere[1 : 1 + s.shape[1]] = s.T
            self.sampler.checked(everywhere, "The basis has to cover that point.")
            raise Stop(f"The values overflow with {self._name}. Use Grid(), or a smaller delta.")
        return found

    def _checked(
        self,
        scouts: Scouts,
        plan: Plan,
        lookouts: Lookouts,
        found: Residuals,
        eps: float,
        tick: Tick,
    ) -> BasisLevel:
        model, space = self.sampler.model, plan._space

        def gap(**changes: int) -> float:
            rival = dataclasses.replace(plan, **changes)  # type: ignore[arg-type]
            inputs = dataclasses.replace(rival, max_memory=0), found.table
            return self.limits.recall(inputs, lambda: rival_gap(model, rival, found, tick))

        def choice(row: int, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            s = np.nan_to_num(s.T).clip(*lookouts.reach.extent())
            return plan._actions.sup(
                space.decode(found.table, np.full((len(s), 1), row), s)[:, 0].T
            )

        size = space.largest(found.table)
        stake = 2 * size if plan._is_stationary else np.ptp(np.append(found.values, found.terminal))
        rules = (lambda row, s: choice(row, s)[1]), (lambda row, s: choice(row, s)[0])
        reach = scouts.reach(NEGLIGIBLE * eps, Guide(lookouts.reach.extent(), stake, *rules))
        # An error is twice its change under doubling at order 1, which a face may not yet show.
        richardson = 3 if plan._region.has_ends else 2
        fuller = min(2 * plan.quadrature - 1, LARGEST_RULE)
        terms = {
            "basis": found.basis,
            "actions": float(found.actions.sum()),
            "substeps": richardson * gap(substeps=2 * plan.substeps),
            "quadrature": 2 * gap(quadrature=fuller) if model.noise_parts else 0.0,
            "rounding": rounding() * size * (2 + Cost.of(model, plan).fill ** 0.5 / 4),  # type: ignore[attr-defined]
            "padding": reach.shortfall,
        }
        where = f"s={show(lookouts.points[(found.scores * lookouts.chance).argmax()])}"
        selection = copy.copy(lookouts.selection)
        return BasisLevel(plan, found[:3], reach, terms, where, selection)

    def _finer(
        self, plan: Plan, terms: dict[str, float], actions: np.ndarray, aim: float, eps: float
    ) -> Plan:
        # A coarse basis makes Q look rough in every other way too.
        blamed = 0.75 * terms["basis"] * (terms["basis"] > eps)
        if sum(max(terms[name] - blamed, 0) for name in _SHARES) <= sum(_SHARES.values()) * aim:
            return plan

        def excess(name: str, term: float) -> float:
            return (term - blamed) / (_SHARES[name] * aim)

        most = 8 if blamed else 27
        counts = [
            1 + math.ceil((k - 1) * np.cbrt(np.clip(excess("actions", x * len(actions)), 1, most)))
            for k, x in zip(plan._actions.shape, actions, strict=False)
        ]
        quadrature = grown_rule(plan.quadrature, excess("quadrature", terms["quadrature"]))
        plan = dataclasses.replace(plan, _actions=self._actions(counts), quadrature=quadrature)
        # More sub-steps also bring more quadrature nodes, which are the cheaper way to get those.
        splitting = max(terms["substeps"] - 2 * terms["quadrature"], terms["substeps"] / 8)
        more = np.clip(excess("substeps", splitting), 1, 400) ** 0.5
        return self._stepped(plan, math.ceil(plan.substeps * more))

    def _stepped(self, plan: Plan, substeps: int) -> Plan:
        steps = flow_steps(self.sampler.stiffness * self._step, substeps)
        return dataclasses.replace(plan, substeps=substeps, flow_steps=steps)

    def _actions(self, counts: list[int]) -> ActionGrid:
        given = self.sampler.problem.actions
        if isinstance(given, Discrete):
            return ActionGrid(floats(given.values))
        if math.prod(counts) > _MOST_ACTIONS:
            raise Stop(
                f"Q would need {math.prod(counts):,} action nodes, and the limit is "
                f"{_MOST_ACTIONS:,}. Raise eps, or for many actions use MeshFree(start=s0)."
            )
        lines = map(np.linspace, given.low, given.high, counts)
        return ActionGrid.product([Axis.between(x, False, 3) for x in lines])

"""Value iteration on a sparse or spectral basis, refined where the Bellman residual is large."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .._adapt.planner import fewest_substeps, grown_rule, steps_for
from .._arrays import rounding
from .._bellman.actions import ActionGrid
from .._bellman.cost import Cost
from .._bellman.scheme import Mesh, Scheme
from .._bellman.sweep import Iterates
from .._bellman.timetable import Timetable
from .._error.pilot_paths import Approximation, PilotPaths
from .._error.preconditions import survey
from .._error.probes import probe
from .._error.residual import Residuals, reference_gap, watch
from .._error.residual_points import TestPoints
from .._error.truncation import NEGLIGIBLE, Truncation
from .._limits import Failure
from .._network.targets import BasisTargets
from .._plan import plan_of
from .._problem.errors import ProblemError, show
from .._problem.sets import Discrete
from .._sde.quadrature import LARGEST_RULE
from .._spaces.basis import Basis
from .._spaces.hierarchy import Hierarchy
from .._spaces.kinds import SparseGrid
from .._spaces.selection import Selection
from .interface import AbstractSolver, History, Level, stalled

# Random test points of a sweep, each with all actions: to steer by, and for the estimate.
_FEW, _MANY, _MOST_PAIRS = 1200, 10_200, 40_000
# The factor by which a level tries to cut the error, and the rounds of growth that it may take.
_STRIDE = 30
_MOST_ROUNDS = 12
# On a basis so many times too coarse, the other terms say little of what they will be.
_STALE = 20
# The shares of eps that these terms may take. The basis has the rest.
_SHARES = {"substeps": 0.35, "quadrature": 0.08, "actions": 0.12}
_FEWEST_ACTIONS, _MOST_ACTIONS = 5, 2**12


class BasisSetup(NamedTuple):
    scheme: Scheme
    pilots: PilotPaths
    truncation: Truncation
    selection: Selection
    goal: float = math.inf  # For the error that the basis causes.
    grown: "Grown | None" = None  # In the state of a level, what its sweep found.


class Grown(NamedTuple):
    scheme: Scheme
    tests: TestPoints
    residuals: Residuals


@dataclasses.dataclass(frozen=True)
class BasisSolver(AbstractSolver[BasisSetup, Grown]):
    timetable: Timetable

    def start(self, eps: float, seed: BasisSetup | None = None) -> BasisSetup | Failure:
        """`seed` is the state of a level with a longer delta, to start from."""
        problem, kind = self.sampler.problem, self.options.representation
        found = survey(self.sampler, self.timetable, eps, seed.truncation if seed else None)
        if isinstance(found, Failure):
            return found
        if problem.horizon == math.inf and self.sampler.rates.min() <= 0:
            raise ProblemError(
                f"With horizon=inf, {self._name} needs a discount above 0 everywhere. Use Grid()."
            )
        pilots, region, truncation = found
        if seed is not None:
            ratio = self.timetable.decisions.delta / seed.scheme.mesh.delta
            scheme = seed.scheme.with_mesh(timetable=self.timetable)
            scheme = self._stepped(scheme, math.ceil(scheme.steps.substeps * ratio))
            return BasisSetup(scheme, pilots, truncation, seed.selection)
        degree = kind.degree if isinstance(kind, SparseGrid) else None
        box, bounds, extent = truncation.box.T, truncation.bounds.T, truncation.extent().T
        axes = [
            Hierarchy(box[i], bounds[i], extent[i], degree, "periodic" in faces, self._is_price(i))
            for i, faces in enumerate(problem.states.boundary)
        ]
        selection = Selection.first(axes, problem.states, "sparse" if degree else "spectral")
        actions = self._actions([_FEWEST_ACTIONS] * problem.actions.dim)
        if isinstance(actions, Failure):
            return actions
        mesh = Mesh(
            problem.states,
            problem.actions,
            region,
            selection.basis(),
            actions,
            self.timetable,
            self.options.breaks,
        )
        steps = steps_for(self._bending, fewest_substeps(self._bending), quadrature=3)
        return BasisSetup(Scheme(mesh, steps, self.limits.resources), pilots, truncation, selection)

    def solve(self, setup: BasisSetup, eps: float) -> Grown | Failure:
        """Cheap sweeps add basis functions until the goal is met, or they have had their rounds."""
        scheme, truncation, goal = setup.scheme, setup.truncation, setup.goal
        enough = min(_MOST_PAIRS / scheme.mesh.actions.size, _FEW * self.sampler.n**2)
        count, many = _FEW, int(np.clip(enough, _FEW + 6, _MANY))
        selection, rounds = setup.selection.covering(truncation.extent()), 0
        scheme = scheme.with_mesh(space=selection.basis())
        while True:
            tests = TestPoints(selection, truncation, count)
            found = self._residuals(scheme, tests)
            if isinstance(found, Failure):
                return found
            is_short = found.basis > goal and rounds < _MOST_ROUNDS
            if more := is_short and tests.wanted(found.scores, found.basis / goal):
                selection, rounds = selection.adding(more), rounds + 1
                scheme = scheme.with_mesh(space=selection.basis())
            elif found.basis <= eps and count == _FEW:
                count = many
            else:
                return Grown(scheme, tests, found)

    def estimate(self, setup: BasisSetup, result: Grown, eps: float) -> Level:
        """The residuals, and the changes under more sub-steps and more quadrature nodes."""
        model, (scheme, tests, found), mesh = self.model, result, result.scheme.mesh
        (table, terminal, values), (substeps, _, quadrature) = found.iterates, scheme.steps
        tick, extent = self.limits.phase(f"checking {mesh.space}"), tests.truncation.extent()

        def gap(**changes: int) -> float:
            reference = scheme.with_steps(**changes)
            inputs = mesh, reference.steps, table
            return self.limits.recall(
                inputs, lambda: reference_gap(model, reference, found.iterates, tick)
            )

        def choice(row: int, s: np.ndarray) -> tuple[Any, Any]:
            s = np.nan_to_num(s.T).clip(*extent)
            return mesh.actions.sup(mesh.space.decode(table, np.full((len(s), 1), row), s)[:, 0].T)

        size = mesh.space.largest(table)
        spread = 2 * size if mesh.is_stationary else np.ptp(np.append(values, terminal))
        rules = (lambda row, s: choice(row, s)[1]), (lambda row, s: choice(row, s)[0])
        known = Approximation(extent, spread, *rules)
        truncation = setup.pilots.truncation(NEGLIGIBLE * eps, known, setup.truncation)
        fuller = min(2 * quadrature - 1, LARGEST_RULE)
        assert isinstance(mesh.space, Basis)
        slopes = spread / np.ptp(extent, axis=0)
        hidden = probe(self.sampler, scheme, truncation, slopes, size, NEGLIGIBLE * eps)
        by_action = found.actions + [x.max() for x in hidden.actions]
        found = found._replace(actions=by_action)
        # An error is twice its change under doubling at order 1, which a face may not yet show.
        splitting = (3 if mesh.region.has_ends else 2) * gap(substeps=2 * substeps)
        terms = {
            "basis": found.basis,
            "actions": float(by_action.sum()),
            "substeps": splitting + float(hidden.time.max()),
            "quadrature": 2 * gap(quadrature=fuller) if model.noise_parts else 0.0,
            "rounding": rounding() * size * (2 + mesh.space.fill**0.5 / 4),
            "padding": truncation.shortfall,
        }
        where = f"s={show(tests.points[(found.scores * tests.chance).argmax()])}"
        state = BasisSetup(
            scheme, setup.pilots, truncation, tests.selection, grown=Grown(scheme, tests, found)
        )
        recall = self.limits.recall
        targets = BasisTargets(model, scheme, found.iterates, truncation.importance, recall)
        return Level(plan_of(scheme), (table,), terms, where, state, (targets,))

    def refine(self, level: Level, history: History, eps: float) -> BasisSetup | Failure:
        terms, selection = level.terms, level.state.selection
        scheme, tests, found = level.state.grown
        aim = max(level.error / _STRIDE, eps)
        aim = eps if aim < 8 * eps else aim
        failure = stalled(level, history, terms["rounding"], eps)
        finer = failure or self._finer(scheme, terms, found.actions, aim, eps)
        if isinstance(finer, Failure):
            return finer
        rest = min(sum(terms[name] for name in _SHARES), aim * sum(_SHARES.values()))
        goal = 0.95 * aim - rest - min(terms["rounding"], aim / 4)
        if found.basis > _STALE * aim:
            goal = 2 * aim  # Measure the other terms again, before the dearest rounds.
        if found.basis > goal:
            selection = selection.adding(tests.wanted(found.scores, found.basis / goal))
        return level.state._replace(scheme=finer, selection=selection, goal=goal, grown=None)

    @property
    def _name(self) -> str:
        return type(self.options.representation).__name__

    @property
    def _bending(self) -> float:
        return self.sampler.stiffness * self.timetable.longest

    def _is_price(self, i: int) -> bool:
        """Whether its noise shrinks in proportion to it, so that its logarithm suits it better."""
        low = self.sampler.problem.states.low[i]
        if low <= 0 or "periodic" in self.sampler.problem.states.boundary[i]:
            return False
        near_zero, usual = self.sampler.volatility(i, np.array([1e-3, 1]) * low)
        return bool(0 < near_zero < 2e-3 * usual)

    def _residuals(self, scheme: Scheme, tests: TestPoints) -> Residuals | Failure:
        mesh, points, cost = scheme.mesh, tests.points, Cost.of(self.model, scheme)
        cost = dataclasses.replace(cost, shape=(cost.shape[0] + len(points),))
        if lack := self.limits.lacks(cost.least_memory):
            return Failure(
                f"The next basis ({cost}) needs {lack}. Raise max_memory or eps. {self._name} "
                "needs a smooth value: at kinks Grid() does better, and with many states "
                "MeshFree(start=s0)."
            )
        if failure := self.options.refusal(cost, self.timetable.depth):
            return failure
        tick = self.limits.phase(str(mesh.space))

        has_q = self.options.scope.has_q

        def compute() -> tuple[object, ...]:
            with np.errstate(all="ignore"):
                iterates, *rest = watch(
                    self.model, scheme, tests, self.sampler.rates.min(), has_q, tick
                )
            return tuple(iterates), *rest

        iterates, *rest = self.limits.recall(
            (mesh, scheme.steps, points, tests.chance, has_q), compute
        )
        if np.isfinite((found := Residuals(Iterates(*iterates), *rest)).basis):
            return found
        s = np.vstack([mesh.space.points, points])
        everywhere = self.sampler.draw(len(s), on_faces=0.3)
        everywhere[1 : 1 + s.shape[1]] = s.T
        self.sampler.checked(everywhere, "The basis has to cover that point.")
        return Failure(f"The values overflow with {self._name}. Use Grid(), or a smaller delta.")

    def _finer(
        self, scheme: Scheme, terms: dict[str, float], by_axis: np.ndarray, aim: float, eps: float
    ) -> Scheme | Failure:
        """With more actions, quadrature nodes and sub-steps, where their terms call for them."""
        # A coarse basis makes Q look rough in every other way too.
        pollution = 0.75 * terms["basis"] * (terms["basis"] > eps)
        if sum(max(terms[name] - pollution, 0) for name in _SHARES) <= sum(_SHARES.values()) * aim:
            return scheme

        def excess(name: str, term: float) -> float:
            return (term - pollution) / (_SHARES[name] * aim)

        most, (substeps, _, quadrature) = 8 if pollution else 27, scheme.steps
        counts = [
            1 + math.ceil((k - 1) * np.cbrt(np.clip(excess("actions", x * len(by_axis)), 1, most)))
            for k, x in zip(scheme.mesh.actions.shape, by_axis, strict=False)
        ]
        if isinstance(actions := self._actions(counts), Failure):
            return actions
        quadrature = grown_rule(quadrature, excess("quadrature", terms["quadrature"]))
        scheme = scheme.with_mesh(actions=actions).with_steps(quadrature=quadrature)
        # More sub-steps also bring more quadrature nodes, which are the cheaper way to get those.
        splitting = max(terms["substeps"] - 2 * terms["quadrature"], terms["substeps"] / 8)
        more = np.clip(excess("substeps", splitting), 1, 400) ** 0.5
        return self._stepped(scheme, math.ceil(substeps * more))

    def _stepped(self, scheme: Scheme, substeps: int) -> Scheme:
        steps = steps_for(self._bending, substeps, scheme.steps.quadrature)
        return dataclasses.replace(scheme, steps=steps)

    def _actions(self, counts: list[int]) -> ActionGrid | Failure:
        given = self.sampler.problem.actions
        if isinstance(given, Discrete):
            return ActionGrid.product(given, [])
        if math.prod(counts) > _MOST_ACTIONS:
            return Failure(
                f"Q would need {math.prod(counts):,} action nodes, and the limit is "
                f"{_MOST_ACTIONS:,}. Raise eps, or for many actions use MeshFree(start=s0)."
            )
        return ActionGrid.product(given, map(np.linspace, given.low, given.high, counts))

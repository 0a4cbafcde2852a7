"""Value iteration on a sparse or spectral basis, refined where the Bellman residual is large."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from .._adaptive.level import History, Level, Sweep
from .._arrays import rounding
from .._bellman.cost import Cost
from .._bellman.scheme import Scheme
from .._bellman.sweep import Iterates
from .._error.pilot_paths import PilotPaths
from .._error.truncation import Truncation
from .._limits import Failure
from .._plan import plan_of
from .._problem.errors import show
from .._semilagrangian.short_steps import short_step_gain
from .._spaces.basis import Basis
from .._spaces.hierarchy import Hierarchy
from .._spaces.kinds import SparseGrid
from .._spaces.selection import Selection
from .basis_residual import Residuals, reference_gap, sweep_with_residuals
from .preimages import with_preimages
from .residual_points import TestPoints
from .solver import ResidualSolver, Swept

# The random test points of a sweep: few to guide refinement, and many for the final estimate. Each
# is tested with all actions, so the number of (point, action) pairs is limited too.
_FEW, _MANY, _MOST_PAIRS = 1200, 10_200, 40_000
# Past this many nodes, the many test points cost little more. Nor does a quadrature rule of this
# size, if each noise involves one axis.
_LARGE, _FULL_RULE = 2**13, 17
_NEAR = 2  # Within this factor of the goal, the next sweep is likely to be the last.
_MOST_ROUNDS = 12  # The most times that the basis grows in one level.


class BasisSetup(NamedTuple):
    scheme: Scheme
    pilots: PilotPaths
    truncation: Truncation
    selection: Selection
    goal: float = math.inf  # The goal for the error that the basis causes.
    last: float = math.inf  # That error, in the sweep before.
    grown: "Grown | None" = None  # The result of the sweep, once this is a `Level.state`.


class Grown(NamedTuple):
    scheme: Scheme
    tests: TestPoints
    residuals: Residuals


@dataclasses.dataclass(frozen=True)
class BasisSolver(ResidualSolver[BasisSetup, Grown]):
    def start(self, eps: float, seed: BasisSetup | None = None) -> BasisSetup | Failure:
        """Build the first setup, or continue from `seed`, a level's state at a longer delta."""
        problem, kind = self.sampler.problem, self.request.representation
        surveyed = self._surveyed(eps, seed.truncation if seed else None)
        if isinstance(surveyed, Failure):
            return surveyed
        pilots, region, truncation = surveyed
        if seed is not None:
            return BasisSetup(self._resumed(seed.scheme), pilots, truncation, seed.selection)
        degree = kind.degree if isinstance(kind, SparseGrid) else None
        box, bounds, extent = truncation.box.T, truncation.bounds.T, truncation.extent().T
        axes = [
            Hierarchy(box[i], bounds[i], extent[i], degree, "periodic" in faces, self._is_price(i))
            for i, faces in enumerate(problem.states.boundary)
        ]
        selection = Selection.first(axes, problem.states, "sparse" if degree else "spectral")
        if isinstance(scheme := self._first(region, selection.basis()), Failure):
            return scheme
        return BasisSetup(scheme, pilots, truncation, selection)

    def solve(self, setup: BasisSetup, eps: float) -> Grown | Failure:
        """Sweep and add basis functions in turn, until the goal is met or the rounds run out."""
        scheme, goal = setup.scheme, setup.goal
        truncation = with_preimages(setup.truncation, self.sampler, scheme, eps)
        enough = min(_MOST_PAIRS / scheme.mesh.actions.size, _FEW * self.sampler.n**2)
        count, many = _FEW, int(np.clip(enough, _FEW + 6, _MANY))
        selection, rounds, last = setup.selection.covering(truncation.extent()), 0, setup.last
        scheme = scheme.with_mesh(space=selection.basis())
        while True:
            if scheme.mesh.shape[0] > _LARGE:
                count, scheme = many, self._with_full_rule(scheme)
            if last < _NEAR * goal and goal < eps:
                count = many
            tests = TestPoints(selection, truncation, count)
            residuals = self._residuals(scheme, tests)
            if isinstance(residuals, Failure):
                return residuals
            last = residuals.basis
            is_short = residuals.basis > goal and rounds < _MOST_ROUNDS
            if more := is_short and tests.wanted(residuals.scores, residuals.basis / goal):
                selection, rounds = selection.adding(more), rounds + 1
                scheme = scheme.with_mesh(space=selection.basis())
            elif residuals.basis <= eps and count == _FEW:
                count = many
            else:
                return Grown(scheme, tests, residuals)

    def estimate(self, setup: BasisSetup, result: Grown, eps: float) -> Level:
        model, (scheme, tests, residuals), mesh = self.model, result, result.scheme.mesh
        (table, terminal, values), basis = residuals.iterates, mesh.space
        assert isinstance(basis, Basis)
        size, tick = basis.largest(table), self.limits.phase(f"checking {basis}")
        spread = 2 * size if mesh.is_stationary else np.ptp(np.append(values, terminal))
        gap = functools.partial(reference_gap, model, iterates=residuals.iterates, tick=tick)
        swept = Swept(
            scheme, table, tests.truncation.extent(), size, spread, residuals.actions, gap
        )
        terms, truncation, _, by_action = self._checked(swept, setup.pilots, setup.truncation, eps)
        terms = {"basis": residuals.basis, **terms}
        terms["rounding"] += rounding() * size * (2 + basis.fill**0.5 / 4)
        where = f"s={show(tests.points[(residuals.scores * tests.chance).argmax()])}"
        grown = Grown(scheme, tests, residuals._replace(actions=by_action))
        state = BasisSetup(scheme, setup.pilots, truncation, tests.selection, grown=grown)
        sweeps = (Sweep(scheme, residuals.iterates, truncation.importance),)
        return Level(plan_of(scheme), (table,), terms, where, state, sweeps)

    def refine(self, level: Level, history: History, eps: float) -> BasisSetup | Failure:
        (_, tests, residuals), selection = level.state.grown, level.state.selection
        refined = self._refined(level, history, residuals.basis, residuals.actions, eps)
        if isinstance(refined, Failure):
            return refined
        scheme, goal = refined
        if residuals.basis > goal:
            selection = selection.adding(tests.wanted(residuals.scores, residuals.basis / goal))
        pilots, truncation = level.state.pilots, level.state.truncation
        return BasisSetup(scheme, pilots, truncation, selection, goal, residuals.basis)

    def short_step_gain(self, level: Level) -> float:
        return short_step_gain(self.model, level.state.scheme, level.sweeps[0].iterates)

    def _with_full_rule(self, scheme: Scheme) -> Scheme:
        """Use many quadrature nodes, if the basis is factored and each noise involves one axis.

        With few, the kinks between elements would be copied into Q, which would then need more
        nodes.
        """
        space, parts = scheme.mesh.space, self.model.noise_parts
        if isinstance(space, Basis) and space.is_factored and {len(x.spans) for x in parts} == {1}:
            return scheme.with_steps(quadrature=max(scheme.steps.quadrature, _FULL_RULE))
        return scheme

    def _is_price(self, i: int) -> bool:
        """Say whether the noise of state `i` is proportional to it, which suits a log scale."""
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
                "TensorTrain() or MeshFree(start=s0)."
            )
        if failure := self.request.refusal(cost, self.time_grid.depth):
            return failure
        tick = self.limits.phase(str(mesh.space))

        has_q = self.request.scope.has_q

        def compute() -> tuple[object, ...]:
            with np.errstate(all="ignore"):
                iterates, *rest = sweep_with_residuals(
                    self.model, scheme, tests, self.sampler.rates.min(), has_q, tick
                )
            return tuple(iterates), *rest

        iterates, *rest = self.limits.checkpointed(
            (mesh, scheme.steps, points, tests.chance, has_q), compute
        )
        if np.isfinite((residuals := Residuals(Iterates(*iterates), *rest)).basis):
            return residuals
        return self._overflow(np.vstack([mesh.space.points, points]))

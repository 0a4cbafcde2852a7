"""Value iteration on a tensor grid, refined where its error budget points."""

import dataclasses
import functools
import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.level import History, Level, Sweep
from .._adaptive.solver import AbstractSolver
from .._adaptive.stalling import largest, stalled
from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.cost import Cost, passes
from .._bellman.scheme import Mesh, Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._bellman.time_grid import TimeGrid
from .._bellman.viable import ViableSet
from .._error.pilot_paths import PilotPaths
from .._error.preconditions import survey
from .._error.substeps import richardson_factor, steps_for
from .._error.truncation import NEGLIGIBLE, Truncation
from .._limits import NOT_CONVERGED, Failure, has_stalled
from .._plan import needs_grid, plan_of
from .._problem.sampler import BATCH
from .._sde.region import Region
from .._spaces.kinds import DEGREES, Grid
from .budget import Budget, budget_of
from .channels import OF_ROUNDING
from .dead_ends import band_fault, dead_bands, dead_end_in_the_box, viable_set
from .estimate import Estimate, estimate
from .memory import memory_of
from .planner import Draft, Planner
from .precision import has_wider_floats, precise_estimate, rounding_left
from .profiles import Profiles
from .record import Indicators
from .scout import FarField, GridScout, Loss
from .short_steps import short_step_gain
from .sweep import GridBackups, sweep
from .transported import faint_axes

# The factors by which one level tries to cut a term, until a scheme fits the limits.
_STRIDES, _LAST_STRIDE = (30, 8, 3), 1.5
_ALL_THE_WAY = 1e4
_POOR = 0.6  # A level is poor if it keeps more than this share of the error.
_MOST_OVERFLOWS = 3
# Past this share of eps, rounding costs more nodes than float64 costs time.
_MOST_ROUNDING = 0.2
_SKETCHY = 1e-2  # The relative residual that a sketch may leave in a stationary V.
_DEAD_ENDS = Failure(
    "V is minus infinity at some states, and it is too steep beside them for how closely their "
    "edge is known. Raise eps, or ask with where= for states clear of them."
)


class GridSetup(NamedTuple):
    scheme: Scheme
    pilots: PilotPaths
    truncation: Truncation
    budget: Budget | None  # The error budget of the level before.
    may_coarsen: bool
    is_precise: bool  # Whether to sweep in float64, though JAX works in float32.
    far: FarField
    loss: Loss | None = None  # The last that the far field has measured.


@dataclasses.dataclass(frozen=True)
class GridSolver(AbstractSolver[GridSetup, Estimate]):
    time_grid: TimeGrid

    def start(self, eps: float, seed: GridSetup | None = None) -> GridSetup | Failure:
        """Survey the problem and lay a first grid, or adapt the `seed` from a longer delta."""
        if self.limits.lacks(4 * 4 ** len(self.sampler.problem.states._moving)):
            return Failure(
                f"Even 4 nodes on each axis make 4^{self.sampler.n}, which max_memory cannot "
                f"hold. Use fewer states. {self._other_ways}"
            )
        known = seed.truncation if seed else None
        surveyed = survey(self.sampler, self.time_grid, eps, known, self.request.scope)
        if isinstance(surveyed, Failure):
            return surveyed
        (pilots, region, truncation), budget = surveyed, seed.budget if seed else None
        fault, viable = dead_end_in_the_box(pilots, self.time_grid), None
        bands = dead_bands(pilots, self.time_grid, truncation, eps)
        if (fault or truncation.penalty or bands.size) and self.request.finds_dead_ends:
            viable = viable_set(self.sampler, region, self.time_grid, truncation, bands)
        if viable is not None:
            pilots, truncation = pilots.within(viable), dataclasses.replace(truncation, penalty=0.0)
        elif fault := fault or next(map(band_fault, bands.T), None):
            raise fault
        far = seed.far if seed else FarField.of(self.sampler, pilots.boundaries, eps)
        planner = self._planner(region, viable, far)
        if budget:
            draft = planner.resumed(self.time_grid, budget, eps)
        else:
            draft = planner.first(self.time_grid, truncation)
        too_large = self._too_large(planner.cost(draft), "Even the first grid")
        is_precise = seed.is_precise if seed else self.time_grid.decisions.is_stationary
        flags = not seed, is_precise and has_wider_floats()
        return too_large or GridSetup(
            planner.scheme(draft), pilots, truncation, budget, *flags, far
        )

    def solve(self, setup: GridSetup, eps: float) -> Estimate | Failure:
        """Sweep once, propagating the errors. If the values overflow, try more sub-steps."""
        scheme = setup.scheme.with_mesh(penalty=setup.truncation.penalty)
        stiffness = self.sampler.stiffness * self.time_grid.longest
        if failure := self.request.refusal(Cost.of(self.model, scheme), self.time_grid.depth):
            return failure
        for _ in range(_MOST_OVERFLOWS):
            swept = self._swept(scheme, setup)
            if np.isfinite([swept.error, *swept.extremes]).all():
                return NOT_CONVERGED if swept.iteration_error == np.inf else swept
            self._check_nodes(scheme.mesh)
            substeps, _, quadrature = scheme.steps
            steps = steps_for(stiffness, 4 * substeps, quadrature)
            scheme = dataclasses.replace(scheme, steps=steps)
        return Failure(
            f"The values overflow, even with {substeps} sub-steps. The process or its reward may "
            "grow without bound: shorten the horizon, or reflect at the faces."
        )

    def estimate(self, setup: GridSetup, result: Estimate, eps: float) -> Level:
        scheme, scope = result.scheme, self.request.scope
        profiles = Profiles(self.model, result, scope, _importance(setup.truncation, scheme.mesh))
        loss, truncation = setup.loss, setup.truncation
        is_measured = loss is not None and loss.holds_for(result, eps)
        if not (is_measured and setup.pilots.only_lay_out):
            truncation = setup.pilots.truncation(NEGLIGIBLE * eps, result.approximation, truncation)
        budget = budget_of(profiles, self.sampler, truncation, eps, setup.budget)
        if not is_measured:
            scout = GridScout(self.sampler, setup.far, budget, setup.is_precise, self.limits)
            loss = scout.loss(eps) if scout.can_tell(self.request.eps) else None
        if loss is not None:
            budget = budget.with_loss(loss.error, loss.sides, loss.holds_for(result, eps))
        state = setup._replace(
            scheme=scheme, truncation=budget.truncation, budget=budget, loss=loss
        )
        iterates = Iterates(*map(floats, result.iterates))
        kept = Sweep(scheme, iterates, budget.truncation.importance)
        # The feasible actions of a box are found by scans.
        is_scanned = self.model.feasible is not None and bool(scheme.mesh.actions.axes)
        is_bounded = budget.hidden.surveyed.survey.is_bounded and not is_scanned
        facts = {"survey": "bounded" if is_bounded else "sampled"}
        judged = budget.named_terms, budget.where, state, (kept,), facts
        plan, tables = plan_of(scheme), (result.iterates.table,)
        return Level(plan, tables, *judged, local=result.local, is_guessed=loss is None)

    def refine(self, level: Level, history: History, eps: float) -> GridSetup | Failure:
        """Cut the error by the largest of the `_STRIDES` that the limits allow."""
        last: GridSetup = level.state
        assert last.budget is not None
        budget, limits, mesh = last.budget, self.limits, last.scheme.mesh
        planner = self._planner(mesh.region, mesh.viable, last.far)
        if last.loss and (failure := last.loss.failure(level.error, eps)):
            return failure
        if (eps := eps - budget.of_dead_ends) <= 0:
            return _DEAD_ENDS

        def is_cut_by_float64(rounding: float) -> bool:
            can_widen = has_wider_floats() and not last.is_precise
            return can_widen and rounding > _MOST_ROUNDING * eps and rounding > if_widened()

        if_widened = functools.cache(functools.partial(rounding_left, budget.estimate))
        rounding = budget.peaks[OF_ROUNDING]
        least = if_widened() if is_cut_by_float64(rounding) else rounding
        if failure := stalled(level, history, least, eps):
            return failure
        if last.loss and last.loss.error > eps / 10 and not last.loss.sides:
            # More is lost than the pilot paths foresaw, and the far field has found no better cut.
            further = dataclasses.replace(budget.truncation, scale=1.25 * budget.truncation.scale)
            wider = last.pilots.truncation(NEGLIGIBLE * eps, budget.estimate.approximation, further)
            budget = dataclasses.replace(budget, truncation=wider)
        # A level that helped little was refined in the wrong places, as the next would be.
        is_poor = [y.error > _POOR * x.error for x, y in pairwise(history)]
        # After one of those, taking nodes away is not risked again.
        coarsen = last.may_coarsen and not any(is_poor)
        # A small cut would trim only the peaks of a sum over all cells, and so be a poor one too.
        broadly = any(is_poor[-2:]) or eps > _POOR * level.error
        # A change under twice the sub-steps is put down to the cells, if they could explain it. If
        # two finer grids have not cut it, it was the splitting's.
        errors = [x.error for x in history]
        is_misread = passes(self.model, 2) > 1 and has_stalled(errors[-2:], errors[1:-2])

        @functools.cache
        def draft_for(stride: float) -> Draft:
            draft = planner.next(budget, eps, stride, broadly, coarsen)
            substeps = max(draft.substeps, 2 * level.plan.substeps * is_misread)
            return dataclasses.replace(draft, substeps=substeps)

        def unaffordable(slack: float) -> Failure | None:
            is_near = level.error <= _STRIDES[0] * eps
            cost = planner.cost(draft_for(_STRIDES[0] if is_near else _ALL_THE_WAY))
            return self._too_large(cost, f"{largest(level)} Reaching eps", slack)

        # With no limit on the time, a search that cannot end well is not worth the wait.
        # Predictions from a coarse grid overshoot, so only a large excess ends it.
        is_timed = limits.max_seconds < math.inf
        if (
            not is_timed
            and (len(history) > 1 or self.sampler.n > 3)
            and (failure := unaffordable(30))
        ):
            return failure
        work = Cost.of(self.model, last.scheme).work
        pace = history[-1].seconds / max(work, 5e8)
        for stride in (*_STRIDES, *[_LAST_STRIDE] * is_timed):
            cost = planner.cost(draft := draft_for(stride))
            is_late = limits.elapsed + pace * cost.work > limits.max_seconds
            # The more a prediction costs, the less it is trusted.
            is_rash = cost.work > max(12 * work, 1e9) and stride > _STRIDES[-1]
            if not (limits.lacks(memory_of(cost, limits.resources)) or is_late or is_rash):
                more = passes(self.model, draft.substeps) / passes(self.model, level.plan.substeps)
                widens = is_cut_by_float64(more * rounding)
                setup = last._replace(scheme=planner.scheme(draft), truncation=budget.truncation)
                return setup._replace(is_precise=last.is_precise or bool(widens))
        late = Failure(
            f"{largest(level)} The next grid would take about {math.ceil(pace * cost.work)} s, "
            f"which passes max_seconds={limits.max_seconds:g}. Raise it, or raise eps."
        )
        return unaffordable(1) or self._too_large(cost, "The next grid") or late

    def sketch(self, eps: float) -> Level | Failure:
        """Solve the first level. With many axes, make it cheaper, and leave out its estimate."""
        problem = self.sampler.problem
        if problem._has_few_axes:
            return super().sketch(eps)
        request = dataclasses.replace(self.request, representation=Grid("linear"))
        if isinstance(setup := dataclasses.replace(self, request=request).start(eps), Failure):
            return setup
        actions = ActionGrid.even(problem.actions, 4)  # The fewest for a cubic.
        scheme = setup.scheme.with_mesh(actions=actions, penalty=setup.truncation.penalty)
        tick = self.limits.phase(str(scheme.mesh.space))
        table = sweep(GridBackups(Splitting(), self.model, scheme, tick), tolerance=_SKETCHY)
        is_finite = np.isfinite(table).all()
        return Level.unjudged(plan_of(scheme), (table,)) if is_finite else NOT_CONVERGED

    def short_step_gain(self, level: Level) -> float:
        return short_step_gain(self.model, level.state.scheme, level.sweeps[0].iterates)

    def _planner(self, region: Region, viable: ViableSet | None, far: FarField) -> Planner:
        assert isinstance(self.request.representation, Grid)
        degree = DEGREES[self.request.representation.decoder]
        covers_q = self.request.scope.has_q and not self.time_grid.is_limit
        resources, step = self.limits.resources, self.time_grid.longest
        asked = covers_q, self.request.breaks, self.request.lost, self.request.eps, viable
        return Planner(self.sampler, region, degree, resources, step, *asked, far.sides, far.bands)

    def _swept(self, scheme: Scheme, setup: GridSetup) -> Estimate:
        mesh, earlier = scheme.mesh, setup.budget.estimate if setup.budget else None
        importance = _importance(setup.truncation, mesh)
        tick = self.limits.phase(str(mesh.space), None if mesh.is_stationary else len(mesh.times))
        scope, factor = self.request.scope, richardson_factor(self.sampler, scheme)
        faint = faint_axes(self.sampler, mesh)

        def compute() -> tuple[Any, ...]:
            swept = precise_estimate if setup.is_precise else estimate
            x = swept(self.model, scheme, scope, importance, factor, tick, earlier, faint)
            return tuple(x.iterates), x.policies, x.errors, tuple(x.indicators), x.iteration_error

        key = mesh, scheme.steps, importance, setup.is_precise, scope.has_q, scope.corners
        iterates, policies, errors, indicators, left = self.limits.checkpointed(key, compute)
        return Estimate(
            scheme, Iterates(*iterates), policies, errors, Indicators(*indicators), left
        )

    def _too_large(self, cost: Cost, subject: str, slack: float = 1) -> Failure | None:
        if lack := self.limits.lacks(memory_of(cost, self.limits.resources), slack):
            return Failure(
                f"{subject} ({cost}) needs {lack}. Raise max_memory or eps, or use a smaller box, "
                f"fewer states or a larger delta. {self._other_ways}"
            )
        return None

    @property
    def _other_ways(self) -> str:
        problem, n, scope = self.sampler.problem, self.sampler.n, self.request.scope
        ways = ["where= for fewer states"] * (scope.corners is None)
        ways += ['covers="value"'] * (scope.has_q and problem.delta is not None)
        if not needs_grid(problem, layout := self.limits.resources.layout):
            smooth = "Chebyshev()" if n <= 2 else "TensorTrain()"
            may_be_smooth = problem.stopping is None
            ways += [f"representation={smooth} if the problem is smooth"] * may_be_smooth
        if n > 2 and problem.horizon < math.inf and not needs_grid(problem, layout, is_free=True):
            ways.append("representation=MeshFree(start=s0) for the value at one state")
        return f"Or try {', or '.join(ways)}." if ways else ""

    def _check_nodes(self, mesh: Mesh) -> None:
        """Name a function that is undefined at a node, if that is why a sweep overflowed."""
        points, rng = self.sampler.draw(16 * BATCH, on_faces=0.2), np.random.default_rng(0)
        n, size = self.sampler.n, points.shape[1]
        times = np.append(mesh.times, self.sampler.problem.horizon)
        points[0, ::2] = rng.choice(times[times < np.inf], size // 2)
        points[1 : 1 + n] = [rng.choice(np.asarray(x), size) for x in mesh.space.nodes]
        points[1 + n :] = rng.choice(np.asarray(mesh.actions.nodes), size).T
        self.sampler.checked(points, "The grid has to cover that point.")


def _importance(truncation: Truncation, mesh: Mesh) -> list[np.ndarray]:
    return [truncation.importance(i, x) for i, x in enumerate(mesh.space.nodes)]

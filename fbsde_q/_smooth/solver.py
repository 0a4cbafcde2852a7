"""The error checks and the refinement that the basis and tensor-train solvers share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._adaptive.level import History, Level
from .._adaptive.solver import AbstractSolver
from .._adaptive.stalling import stalled
from .._bellman.actions import ActionGrid
from .._bellman.cost import doublings
from .._bellman.scheme import Mesh, Scheme
from .._bellman.time_grid import TimeGrid
from .._error.pilot_paths import Approximation, PilotPaths
from .._error.preconditions import survey
from .._error.probes import Unresolved, probe
from .._error.scope import Scope
from .._error.substeps import RICHARDSON, fewest_substeps, richardson_factor, steps_for
from .._error.truncation import NEGLIGIBLE, Extent, Truncation
from .._limits import Failure
from .._problem.errors import ProblemError
from .._problem.sets import Discrete
from .._sde.quadrature import LARGEST_RULE, grown_rule
from .._sde.region import Region
from .corners import with_corners
from .exploring import ExploringPaths

_Setup = TypeVar("_Setup")
_Result = TypeVar("_Result")

# The factor by which a level tries to cut the error.
_STRIDE = 30
# If the state space's error is this many times the aim, the other terms are unreliable.
_STALE = 20
# The shares of eps that these terms may take. The approximation in the states has the rest.
_SHARES = {"substeps": 0.35, "quadrature": 0.08, "actions": 0.12}
_FEWEST_ACTIONS, _MOST_ACTIONS = 5, 2**12


class Swept(NamedTuple):
    """The results of a sweep that the error checks need."""

    scheme: Scheme
    table: np.ndarray
    extent: Extent
    size: float  # The largest |Q| in the box.
    spread: float  # The range of V.
    by_action: np.ndarray  # The error of each action axis.
    gap: Callable[[Scheme], float]  # The distance, in the box, to the sweep of a reference.


class Checked(NamedTuple):
    terms: dict[str, float]
    truncation: Truncation
    hidden: Unresolved
    by_action: np.ndarray


@dataclasses.dataclass(frozen=True)
class ResidualSolver(AbstractSolver[_Setup, _Result]):
    time_grid: TimeGrid

    def _surveyed(
        self, eps: float, known: Truncation | None
    ) -> tuple[PilotPaths, Region, Truncation] | Failure:
        surveyed = survey(self.sampler, self.time_grid, eps, known, Scope(), ExploringPaths)
        if isinstance(surveyed, Failure):
            return surveyed
        if self.sampler.problem.horizon == math.inf and self.sampler.rates.min() <= 0:
            raise ProblemError(
                f"With horizon=inf, {self._name} needs a discount above 0 everywhere. Use Grid()."
            )
        pilots, region, truncation = surveyed
        return pilots, region, truncation if known else with_corners(truncation, self.sampler)

    def _first(self, region: Region, space: Any) -> Scheme | Failure:
        problem = self.sampler.problem
        actions = self._actions([_FEWEST_ACTIONS] * problem.actions.dim)
        if isinstance(actions, Failure):
            return actions
        sets = problem.states, problem.actions, region
        mesh = Mesh(*sets, space, actions, self.time_grid, self.request.breaks)
        substeps = fewest_substeps(self.sampler, self.time_grid.longest)
        steps = steps_for(self._step_stiffness, substeps, quadrature=3)
        return Scheme(mesh, steps, self.limits.resources)

    def _resumed(self, scheme: Scheme) -> Scheme:
        """Adapt a scheme with a longer delta to this solver's time grid."""
        substeps = scheme.steps.substeps * self.time_grid.decisions.delta / scheme.mesh.delta
        return self._stepped(scheme.with_mesh(time_grid=self.time_grid), math.ceil(substeps))

    def _checked(self, swept: Swept, pilots: PilotPaths, last: Truncation, eps: float) -> Checked:
        """Estimate the error terms of the actions, sub-steps, quadrature and extended domain.

        They come from sweeps with more sub-steps and more quadrature nodes, from probes between the
        nodes, and from pilot paths.
        """
        scheme, table, extent, size, spread, by_action, _ = swept
        mesh, (substeps, _, quadrature) = scheme.mesh, scheme.steps

        def gap(**changes: int) -> float:
            reference = scheme.with_steps(**changes)
            return self.limits.checkpointed(
                (mesh, reference.steps, table), lambda: swept.gap(reference)
            )

        def choice(row: int, s: np.ndarray) -> tuple[Any, Any]:
            s = np.nan_to_num(s.T).clip(*extent)
            return mesh.actions.sup(mesh.space.decode(table, np.full((len(s), 1), row), s)[:, 0].T)

        rules = (lambda row, s: choice(row, s)[1]), (lambda row, s: choice(row, s)[0])
        truncation = pilots.truncation(
            NEGLIGIBLE * eps, Approximation(extent, spread, *rules), last
        )
        slopes = spread / np.ptp(extent, axis=0)
        scales = slopes, lambda s: np.full(s.shape[1], size)
        hidden = probe(self.sampler, scheme, truncation, *scales, NEGLIGIBLE * eps)
        by_action = by_action + [x.max() for x in hidden.actions]
        finer = (2, 4)[: doublings(self.model, mesh.region)]
        change = max(gap(substeps=k * substeps) for k in finer)
        splitting = richardson_factor(self.sampler, scheme) * change
        fuller = min(2 * quadrature - 1, LARGEST_RULE)
        terms = {
            "actions": float(by_action.sum()),
            "substeps": splitting + float(hidden.time.max()),
            "quadrature": RICHARDSON * gap(quadrature=fuller) if self.model.noise_parts else 0.0,
            "padding": truncation.shortfall + truncation.unsettled,
            "rounding": hidden.dates,
        }
        return Checked(terms, with_corners(truncation, self.sampler), hidden, by_action)

    def _refined(
        self, level: Level, history: History, own: float, by_action: np.ndarray, eps: float
    ) -> tuple[Scheme, float] | Failure:
        """Return the next scheme, and the goal for its state space's error, which is now `own`."""
        terms, aim = level.terms, max(level.error / _STRIDE, eps)
        aim = eps if aim < 8 * eps else aim
        failure = stalled(level, history, terms["rounding"], eps)
        finer = failure or self._finer(level.state.scheme, terms, own * (own > eps), by_action, aim)
        if isinstance(finer, Failure):
            return finer
        if own > _STALE * aim:
            return finer, 2 * aim  # Measure the other terms again before the costliest rounds.
        rest = min(sum(terms[name] for name in _SHARES), aim * sum(_SHARES.values()))
        return finer, 0.95 * aim - rest - min(terms["rounding"], aim / 4)

    @property
    def _name(self) -> str:
        return type(self.request.representation).__name__

    @property
    def _step_stiffness(self) -> float:
        """The fastest rate of the drift or the discount, times the longest decision."""
        return self.sampler.stiffness * self.time_grid.longest

    def _overflow(self, s: np.ndarray) -> Failure:
        """Raise if a function is undefined at one of the states `s`, or else report an overflow."""
        everywhere = self.sampler.draw(len(s), on_faces=0.3)
        everywhere[1 : 1 + s.shape[1]] = s.T
        self.sampler.checked(everywhere, f"{self._name} has to cover that point.")
        return Failure(f"The values overflow with {self._name}. Use Grid(), or a smaller delta.")

    def _finer(
        self, scheme: Scheme, terms: dict[str, float], own: float, by_axis: np.ndarray, aim: float
    ) -> Scheme | Failure:
        """Add action nodes, quadrature nodes and sub-steps where their errors are too large."""
        # A coarse space makes Q look rough in every other way too.
        pollution = 0.75 * own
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
        # The sub-step term includes quadrature error, which more quadrature nodes cut more cheaply.
        splitting = max(terms["substeps"] - 2 * terms["quadrature"], terms["substeps"] / 8)
        more = np.clip(excess("substeps", splitting), 1, 400) ** 0.5
        return self._stepped(scheme, math.ceil(substeps * more))

    def _stepped(self, scheme: Scheme, substeps: int) -> Scheme:
        steps = steps_for(self._step_stiffness, substeps, scheme.steps.quadrature)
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

"""Continuous control as the limit of piecewise-constant control, with Richardson extrapolation.

Each level is one level of an inner solver, which holds each action for delta. Once that is accurate
enough, the next level halves delta and starts from the same grid.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.level import History, Level
from .._adaptive.request import Request
from .._adaptive.solver import AbstractSolver
from .._bellman.time_grid import TimeGrid
from .._error.scope import Scope
from .._limits import Failure
from .._problem.sampler import Sampler
from .._results.queries import Points, answered
from .._results.table import table_of
from .._results.value_function import ValueFunction
from .._semilagrangian.solver import GridSolver
from .._smooth.basis_solver import BasisSolver
from .._smooth.train_solver import TrainSolver
from .._spaces.grid import TensorGrid
from .._spaces.kinds import Grid, TensorTrain
from .extrapolation import UNKNOWN, Limit, first_times, halved, limit_of

PiecewiseSolver = GridSolver | BasisSolver | TrainSolver

_MOST_HALVINGS = 12
# The most states at which the values of two deltas are compared.
_MOST_COMPARED = 2**13
# A solve is accurate enough to measure the order if its distance from the limit is this many times
# its error.
_FAR = 15
# The most sub-steps that the first delta may need, and how many a replacement should need.
_MOST_SUBSTEPS, _USUAL_SUBSTEPS = 8, 4


class HalvingSetup(NamedTuple):
    halvings: int
    inner: Any  # The inner solver's setup, or its `Level` once this is in a `Level.state`.
    done: tuple[Level, ...]  # The best level of each longer delta.
    share: float  # The fraction of eps for the error at this delta.
    best: Level | None = None  # The best level at this delta.
    is_enough: bool = False


@dataclasses.dataclass(frozen=True)
class HalvingSolver(AbstractSolver[HalvingSetup, Any]):
    # A solution by finite differences, as a check. All the halved deltas share their decision
    # times, so all may miss the same event.
    reference: Level | None

    def start(self, eps: float) -> HalvingSetup | Failure:
        return self._begun(0, (), UNKNOWN.share, None, eps)

    def solve(self, setup: HalvingSetup, eps: float) -> Any:
        return self._inner(setup.halvings).solve(setup.inner, setup.share * eps)

    def estimate(self, setup: HalvingSetup, result: Any, eps: float) -> Level:
        level = self._inner(setup.halvings).estimate(setup.inner, result, setup.share * eps)
        best = level if setup.best is None or level.error < setup.best.error else setup.best
        levels = *setup.done, best
        limit, is_enough = self._judged(setup, levels, eps)
        parts = levels[:-3:-1] if limit.gain else (best,)
        terms = collections.Counter[str]()
        for weight, part in zip((1 + limit.gain, limit.gain), parts, strict=False):
            terms.update({name: weight * x for name, x in part.terms.items()})
        coarser = parts[1].plan if limit.gain else None
        plan = dataclasses.replace(best.plan, _coarser=coarser, _gain=limit.gain)
        values, term = tuple(x.values[0] for x in parts), limit.term
        if term < math.inf:
            term = max(
                term,
                self._shown_error(table_of(self.model, plan, values), eps) - sum(terms.values()),
            )
        return Level(
            plan,
            values,
            {**terms, "delta": term},
            best.where,
            (setup._replace(inner=level, best=best, is_enough=is_enough), limit),
            tuple(x.sweeps[0] for x in parts),
            {**best.facts, "order": float(limit.order), "extrapolated": bool(limit.gain)},
            level.terms,
        )

    def refine(self, level: Level, history: History, eps: float) -> HalvingSetup | Failure:
        last, limit = level.state
        if not last.is_enough:
            own = tuple(x for x in history if x.plan.delta == level.plan.delta)
            inner = self._inner(last.halvings).refine(last.inner, own, last.share * eps)
            if not isinstance(inner, Failure):
                return self._admitted(last._replace(inner=inner), last.best.state, eps)
            if last.best.error > eps / 2:
                return inner
        if len(last.done) >= _MOST_HALVINGS:
            return Failure(
                f"At delta={level.plan.delta:.2g} the value has still not settled. Give a delta, "
                "or raise eps."
            )
        done = (*last.done, last.best)
        return self._begun(last.halvings + 1, done, limit.share, last.best.state, eps)

    def sketch(self, eps: float) -> Level | Failure:
        level = self._inner(0).sketch(eps)
        if not isinstance(level, Level):
            return level
        return dataclasses.replace(level, terms=level.terms | {"delta": math.inf}, local=None)

    def _judged(
        self, setup: HalvingSetup, levels: Sequence[Level], eps: float
    ) -> tuple[Limit, bool]:
        """Estimate the limit, and tell whether the last of the `levels` is accurate enough."""
        best = levels[-1]
        is_enough = best.error <= setup.share * eps
        gain = self._inner(setup.halvings).short_step_gain(best)
        is_enough |= gain > _FAR * best.error
        limit = self._limit(levels) if is_enough or best.error <= eps / 2 else UNKNOWN
        is_enough |= limit.error([x.error for x in levels]) <= eps
        if limit.term < math.inf:
            decisions = best.state.truncation.lifetime / best.plan.delta
            limit = limit.allowing(gain, best.error, decisions)
        return limit, is_enough

    @functools.cached_property
    def time_grid(self) -> TimeGrid:
        return first_times(self.sampler, self.request.listed)

    def _inner(self, halvings: int) -> PiecewiseSolver:
        time_grid = halved(self.time_grid, halvings)
        # The changes under halving are taken all over the box.
        return piecewise_solver(
            self.sampler, dataclasses.replace(self.request, scope=Scope()), time_grid
        )

    def _begun(
        self, halvings: int, done: tuple[Level, ...], share: float, seed: Any, eps: float
    ) -> HalvingSetup | Failure:
        inner = self._inner(halvings).start(share * eps, seed)
        if isinstance(inner, Failure):
            return inner
        return self._admitted(HalvingSetup(halvings, inner, done, share), seed, eps)

    def _admitted(self, setup: HalvingSetup, seed: Any, eps: float) -> HalvingSetup | Failure:
        """Shorten a first delta that needs many sub-steps, which is more accurate at no cost."""
        substeps = setup.inner.scheme.steps.substeps
        if setup.done or substeps <= _MOST_SUBSTEPS:
            return setup
        halvings = setup.halvings + round(math.log2(substeps / _USUAL_SUBSTEPS))
        return self._begun(halvings, (), setup.share, seed, eps)

    def _shown_error(self, table: ValueFunction, eps: float) -> float:
        """Estimate the error from the distance to the reference, at the reference's nodes."""
        if (known := self.reference) is None:
            return 0.0
        mesh = known.plan._mesh
        s = np.random.default_rng(0).permutation(mesh.space.inside)[:_MOST_COMPARED]
        at = Points(np.array(mesh.time_grid.listed or [0.0])[:, None], s, np.zeros(1))
        tables = table, table_of(self.model, known.plan, known.values)
        own, other = (answered(x, "value", at) for x in tables)
        distance = float(np.abs(own - other).max())
        # A coarse reference bounds the error only from below.
        return distance + known.error if known.error < eps / 2 else 2 * (distance - known.error)

    def _limit(self, levels: Sequence[Level]) -> Limit:
        return limit_of(self._compared(levels), [x.error for x in levels])

    def _compared(self, levels: Sequence[Level]) -> list[Any]:
        """Return the last four values at the covered times, on the last level's nodes."""
        mesh = levels[-1].plan._mesh
        s = np.random.default_rng(0).permutation(mesh.space.inside)[:_MOST_COMPARED]
        if not isinstance(mesh.space, TensorGrid):  # A sparse grid has no nodes in the corners.
            s = np.vstack([s[:1000], self.sampler.draw(2000, 0.3)[1 : 1 + s.shape[1]].T])
        at = Points(np.array(mesh.time_grid.listed or [0.0])[:, None], s, np.zeros(1))
        tables = [table_of(self.model, x.plan, x.values) for x in levels[-4:]]
        return [answered(x, "value", at) for x in tables]


def piecewise_solver(sampler: Sampler, request: Request, time_grid: TimeGrid) -> PiecewiseSolver:
    """Return the solver for piecewise-constant control, with decisions on `time_grid`."""
    kinds: dict[type, type[PiecewiseSolver]] = {Grid: GridSolver, TensorTrain: TrainSolver}
    return kinds.get(type(request.representation), BasisSolver)(sampler, request, time_grid)

"""Continuous control by finite differences on the HJB equation, refined where its error arises."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.level import History, Level
from .._adaptive.solver import AbstractSolver
from .._adaptive.stalling import stalled
from .._arrays import floats
from .._bellman.scheme import Mesh, Steps
from .._bellman.time_grid import covered_by_default
from .._error.preconditions import unsolvable
from .._limits import Failure, Tick
from .._plan import Plan
from .._problem.choices import Choices
from .._problem.errors import show
from .._survey.cutoff import TOO_FAR, Cutoff, cut_off
from .._survey.scouting import FarSolution
from .._threads import Beside
from .backward import BackwardSolution, compared, solve_backward
from .budget import Budget, NestedSolutions
from .diagnosis import WITHOUT_LIMIT, check_dead_ends, failure_of, past_the_cap, unreachable
from .estimate import Index, asked_nodes, smearing_step
from .grids import Grids
from .layout import first_scheme, grid_of, index_of, mesh_of, staggered_index
from .linear import is_sequential
from .optimism import MISSED, hopeful_payoff
from .padding import STEPS_IF_STATIONARY, WORTH_A_COMPILATION, reused_shape
from .refinement import Solved, refined
from .scout import DifferenceScout
from .system import DEAD_ENDS
from .time_stepping import FiniteDifferences, table_rows, tabulated

# The share of eps that a refinement aims for, and the largest factor by which it tries to cut the
# error. In two or three states the aim is lower, since a near miss costs another compilation.
_AIM, _STRIDE = {1: 0.75, 2: 0.6, 3: 0.6}, {1: 100, 2: 30, 3: 8}
_LEAST_STRIDE = 2
_PER_NODE = 28  # The bytes for each node in the tables of this solve and of the best so far.


class FiniteDifferenceSetup(NamedTuple):
    grids: Grids
    scheme: FiniteDifferences
    shapes: tuple[tuple[int, ...], ...]  # The padded shapes that are already compiled.
    cutoff_error: float
    is_first: bool = False


class _State(NamedTuple):
    solved: Solved
    cutoff_error: float
    is_upwind: bool
    stranded: Failure | None  # If some states that eps must cover cannot reach an exit.


@dataclasses.dataclass(frozen=True)
class FiniteDifferenceSolver(AbstractSolver[FiniteDifferenceSetup, NestedSolutions]):
    # The padded shape of each pass that has begun. A sketch has no time to compile another.
    begun: list[tuple[int, ...]] = dataclasses.field(default_factory=list)

    def start(self, eps: float) -> FiniteDifferenceSetup | Failure:
        sampler = self.sampler
        if failure := unsolvable(sampler, steps=1):
            return failure
        far, shapes = Grids.far(sampler, self._listed or (), eps), self.request.shapes
        cutoff: Cutoff | Failure = Cutoff(far.sides, 0.0)
        if far.is_open:
            tick = self.limits.phase("the far field")
            solve = functools.partial(self._backward, bounded=None, tick=tick)
            scout = DifferenceScout(far, self.request.scope, solve, eps)
            solution, shapes = FarSolution.first(scout, eps), (*shapes, scout.shape)
            cutoff = solution if isinstance(solution, Failure) else cut_off(solution, eps)
        if isinstance(cutoff, Failure):
            return cutoff
        grids = far.first(cutoff.sides, eps)
        scheme = first_scheme(grids, eps)
        return self._admitted(FiniteDifferenceSetup(grids, scheme, shapes, cutoff.error, True))

    def solve(self, setup: FiniteDifferenceSetup, eps: float) -> NestedSolutions | Failure:
        """Solve on the quarter grids, the half grid and the whole grid.

        In a stationary problem, each solve starts from the one before. Otherwise the whole grid,
        which costs as much as the others together, is solved beside them on another core.
        """
        grids, scheme, shapes, cutoff_error, is_first = setup
        states, whole = self.sampler.problem.states, self._mesh(grids)
        rows = [0] * (scheme.guess is None) + [1 + i for i in states._moving]
        halvings = [[1 + (j == row) for j in range(len(grids.lines))] for row in rows]
        tick = self.limits.phase(str(whole.space))
        halved, steps = index_of(grids, [1] * len(grids.lines)), len(scheme.times)
        large = _padded(grids, whole.shape, steps, shapes)
        small = _padded(
            grids, tuple(map(len, halved[1:])), len(halved) * steps // 2, (*shapes, large)
        )

        def on_the_whole_grid(tick: Tick) -> BackwardSolution:
            return self._backward(whole, scheme, large, None, tick)

        coarse = []
        with Beside(on_the_whole_grid, tick) as beside:
            for each in (*halvings, [1] * len(grids.lines)):
                index = index_of(grids, each)
                mesh, part = _coarser(grids, whole, scheme, index)
                bounded = self._asked_ends(mesh) if {*each} == {1} else None
                solved = self._backward(mesh, part, small, bounded, tick)
                if failure := failure_of(self.sampler, mesh, solved):
                    return failure
                coarse.append((index, solved))
                scheme = scheme.starting_from(
                    solved.values[0], self._kinds(solved), mesh.axes, whole.axes
                )
                if scheme.guess is None:  # Not before, or both might compile the same program.
                    beside.start()
            fine = beside.result()
        if failure := failure_of(self.sampler, whole, fine):
            return failure
        *quarters, half = coarse
        if is_first:
            cutoff_error += past_the_cap(self.model, whole, scheme, large, fine, eps)
        if cutoff_error == math.inf:
            return WITHOUT_LIMIT
        # A discrete axis has no coarser form.
        by_row = dict(zip(rows, quarters, strict=True))
        quarters = [by_row.get(k, half) for k in range(scheme.guess is not None, len(grids.lines))]
        shapes, staggered = tuple(sorted({*shapes, large, small})), []
        for row in rows if self._may_rest(whole, fine) else ():
            mesh, part = _coarser(grids, whole, scheme, index := staggered_index(grids, row))
            solved = self._backward(mesh, part, small, None, tick)
            staggered += [] if failure_of(self.sampler, mesh, solved) else [(index, solved)]
        return NestedSolutions(fine, [half, *quarters], staggered, shapes, cutoff_error)

    def estimate(self, setup: FiniteDifferenceSetup, result: NestedSolutions, eps: float) -> Level:
        grids, scheme, fine = setup.grids, setup.scheme, result.fine
        mesh, times = self._mesh(grids), grids.lines[0].x
        asked = asked_nodes(self.request.scope, mesh.grid, self.model.is_average)
        budget = Budget(grids, mesh, scheme, result, self._counted(times), asked)
        terms, change, stranded = budget.terms(), budget.change, None
        if budget.bounds[DEAD_ENDS] > eps:
            stranded = unreachable(self.model, mesh, scheme, fine, asked)
        if stranded is None:
            check_dead_ends(grids, mesh, fine, budget.bounds, eps)
        if scheme.guess is not None:
            scheme = dataclasses.replace(scheme, guess=fine.values[0], kinds=self._kinds(fine))
        if self.sampler.problem._has_decisions and not self.model.is_average:
            terms |= self._missed_gain(budget, scheme, result.shapes, sum(terms.values()))
        s = [x[k] for x, k in zip(mesh.space.nodes, change.where[1:], strict=True)]
        # On a first grid some place always seems slow, which says little of the next grid.
        planned = budget.discretisation - setup.is_first * change.slow
        errors = terms, planned, budget.interpolation, change.order
        solved = Solved(grids, mesh, scheme, fine, *errors)
        return Level(
            *self._tabled(mesh, scheme, fine),
            terms | {"padding": terms["padding"] + result.cutoff_error},
            f"t={times[change.where[0]]:.6g}, s={show(s)}",
            _State(solved, result.cutoff_error, budget.is_upwind, stranded),
            facts={"order": change.order, "survey": "bounded" if grids.is_bounded else "sampled"},
            local=budget.local,
            shapes=result.shapes,
            kinks=tuple(np.append(x.kinks, x.jumps[:, 0]) for x in grids.features[1:]),
        )

    def refine(self, level: Level, history: History, eps: float) -> FiniteDifferenceSetup | Failure:
        last: _State = level.state
        rounding = level.terms["rounding"]
        if last.stranded and len(history) > 1:
            return last.stranded
        if last.cutoff_error > max(eps, level.error / 2):
            return TOO_FAR
        if failure := stalled(level, history, rounding, eps):
            return dataclasses.replace(failure, is_slow=last.is_upwind and rounding < eps)
        if last.is_upwind and (failure := self._too_slow(level, history, eps)):
            return failure
        n, errors = last.solved.grids.dimension, [x.error for x in history]
        stride, left = float(_STRIDE[n]), self.limits.max_seconds - self.limits.elapsed
        # The time so far went to one compilation for each shape, and mostly to the last level.
        done = _work(last.solved.grids) + len(level.shapes) * WORTH_A_COMPILATION
        affordable = left * done / self.limits.elapsed
        # No refinement changes the cut-off, so the other terms share what it leaves.
        room, error = eps - last.cutoff_error, level.error - last.cutoff_error
        while True:
            aim = _AIM[n] * max(room, error / stride)
            setup = self._admitted(
                FiniteDifferenceSetup(
                    *refined(last.solved, errors, aim), level.shapes, last.cutoff_error
                )
            )
            fits = not isinstance(setup, Failure) and _work_with_compiling(setup) < affordable
            if fits or stride <= _LEAST_STRIDE:
                return setup
            stride **= 0.5  # A smaller step may fit the limits, and still improve the answer.

    def sketch(self, eps: float) -> Level | Failure:
        """Solve once, on a first grid that has no nodes for the features of the functions."""
        if failure := unsolvable(self.sampler, steps=1):
            return failure
        grids, compiled = Grids.far(self.sampler, self._listed or (), eps).plain(), self.begun[:1]
        grids = grids.filled(tuple(np.min([grids.shape, *compiled], axis=0)))
        mesh, scheme = mesh_of(grids, is_all=True), first_scheme(grids, eps)
        if isinstance(
            setup := self._admitted(FiniteDifferenceSetup(grids, scheme, (), 0)), Failure
        ):
            return setup
        shape = _padded(grids, mesh.shape, len(scheme.times), compiled)
        solution = self._backward(mesh, scheme, shape, None, self.limits.phase(str(mesh.space)))
        failure = failure_of(self.sampler, mesh, solution)
        return failure or Level.unjudged(*self._tabled(mesh, scheme, solution))

    def _tabled(
        self, mesh: Mesh, scheme: FiniteDifferences, solution: BackwardSolution
    ) -> tuple[Plan, tuple[Any]]:
        """Return the plan and the table of a solution."""
        # `simulate` and `Bellman` hold each action for the mesh's delta, with the default steps.
        plan = Plan(mesh, *Steps(), self.limits.resources.max_memory, _differences=scheme)
        grid = tabulated(self.model, mesh.grid)
        fields = solution.values, solution.stops, solution.kinds
        return plan, (table_rows(self.model, *(grid.kept(x[..., None])[..., 0] for x in fields)),)

    def _may_rest(self, mesh: Mesh, solution: BackwardSolution) -> bool:
        """Tell whether a policy may choose to stay on one node for ever, along some state."""
        has_choices = mesh.is_stationary and not Choices.of(mesh.choices).is_single
        return has_choices and smearing_step(mesh, solution.motion) == 0

    def _missed_gain(
        self,
        budget: Budget,
        scheme: FiniteDifferences,
        shapes: Sequence[tuple[int, ...]],
        error: float,
    ) -> dict[str, float]:
        """Return the term for a better policy that every grid misses: see `optimism`."""
        index, (fine, half) = budget.half_index, budget.on_the_half_grid
        wanted = [x[k] for x, k in zip([budget.counted, *budget.asked], index, strict=True)]
        floor = hopeful_payoff(fine, half, wanted[1:], budget.mesh.states._moving, error)
        if floor is None:
            return {}
        mesh, part = _coarser(budget.grids, budget.mesh, scheme, index)
        shape = _padded(budget.grids, mesh.shape, len(part.times), shapes)
        tick = self.limits.phase("the far places")
        hope = self._backward(mesh, dataclasses.replace(part, floor=floor), shape, None, tick)
        gain = compared(self.model, mesh.grid, hope) - np.maximum(fine, half)
        # The paths that the policy takes already are part of the gain, and of the `error`.
        return {MISSED: max(float(gain[np.ix_(*wanted)].max()) - error, 0.0)}

    @property
    def _listed(self) -> tuple[float, ...] | None:
        return covered_by_default(self.sampler.problem.horizon, self.request.listed)

    def _counted(self, times: np.ndarray) -> np.ndarray:
        """Mark the `times` at which eps must hold."""
        if self.request.is_all or len(times) == 1:
            return (times < times[-1]) | (len(times) == 1)
        return np.isin(times, floats(self._listed))

    def _asked_ends(self, mesh: Mesh) -> list[list[int]]:
        masks = asked_nodes(self.request.scope, mesh.grid, self.model.is_average)
        ends = [np.flatnonzero(x)[[0, -1]].tolist() for x in masks]
        return [list(x) for x in mesh.box] if self.model.is_average else ends

    def _backward(
        self,
        mesh: Mesh,
        scheme: FiniteDifferences,
        shape: tuple[int, ...],
        bounded: Any,
        tick: Tick,
    ) -> BackwardSolution:
        self.begun.append(shape)
        compute = functools.partial(solve_backward, self.model, mesh, scheme, shape, bounded, tick)
        return BackwardSolution(
            *self.limits.checkpointed((mesh, scheme, bounded), lambda: tuple(compute()))
        )

    def _kinds(self, solution: BackwardSolution) -> np.ndarray | None:
        return solution.kinds[0] if self.model.interventions else None

    def _mesh(self, grids: Grids) -> Mesh:
        return mesh_of(grids, self.request.is_all)

    def _too_slow(self, level: Level, history: History, eps: float) -> Failure | None:
        """Return a failure if even convergence at order 2 would need more memory than there is."""
        last: _State = level.state
        values, finer = last.solved.fine.values, (last.solved.discretisation.sum() / eps) ** 0.5
        lack = self.limits.lacks(_PER_NODE * values.size * finer**values.ndim)
        if not lack or len(history) < 2 or len(values) == 1:
            return None
        return Failure(
            f"The drift outweighs the noise, and finite differences converge at order "
            f"{last.solved.order:.1f}. They would need {lack}. Give a delta, or raise eps.",
            is_slow=True,
        )

    def _admitted(self, setup: FiniteDifferenceSetup) -> FiniteDifferenceSetup | Failure:
        """Return the setup if it fits in memory, and otherwise a failure."""
        grids, scheme = setup[:2]
        sizes = [len(line.x) for line in grids.lines]
        tries = Choices.of(self.sampler.problem.actions).block(0).shape[-1]
        # A stationary problem in two states keeps dense blocks. Cyclic reduction keeps more.
        copies = 2 if is_sequential() else 10
        blocks = copies * min(sizes[1:]) * (sizes[0] == 1 and len(sizes) == 3)
        marks = sum(len(x.marks.thinned(scheme.marks).values) for x in self.model.jumps)
        # The bytes for each node: the tables, and the working arrays of one step.
        each = _PER_NODE * sizes[0] + 8 * (150 + 8 * tries + blocks + 8 * marks * len(sizes))
        if lack := self.limits.lacks(math.prod(sizes[1:]) * each):
            return Failure(
                f"The next grid ({'x'.join(map(str, sizes[1:]))} states, {sizes[0]} times) needs "
                f"{lack}. Raise max_memory or eps, or use a smaller box.",
                is_large=True,
            )
        return setup


def _coarser(
    grids: Grids, whole: Mesh, scheme: FiniteDifferences, index: Index
) -> tuple[Mesh, FiniteDifferences]:
    """Keep only the times and the nodes in `index`."""
    mesh = dataclasses.replace(whole, space=grid_of(grids, index))
    times, restarts = scheme.times[index[0]], scheme.restarts[index[0]]
    part = dataclasses.replace(scheme, times=times, restarts=restarts)
    return mesh, part.moved(whole.axes, mesh.axes)


def _work(grids: Grids) -> float:
    steps = max(len(grids.lines[0].x), STEPS_IF_STATIONARY)
    return math.prod(grids.shape) * steps * grids.work_at_a_node


def _work_with_compiling(setup: FiniteDifferenceSetup) -> float:
    """Add the compilation of a new shape, which the coarser grids of the estimate may need too."""
    grids = setup.grids
    shape = _padded(grids, grids.shape, len(setup.scheme.times), setup.shapes)
    return _work(grids) + 2 * WORTH_A_COMPILATION * (shape not in setup.shapes)


def _padded(
    grids: Grids, shape: tuple[int, ...], steps: int, known: Sequence[tuple[int, ...]]
) -> tuple[int, ...]:
    return reused_shape(grids.sampler.problem.states, shape, grids.work_at_a_node, steps, known)

"""Finite differences on the far field, from which the cut-off is chosen."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import floats
from .._bellman.scheme import Mesh
from .._error.scope import Scope
from .._limits import Failure
from .._survey.far_field import Side, far_nodes, marks_of
from .._survey.occupation import occupation
from .._survey.scouting import FINER, Scout, Scouted
from .backward import BackwardSolution, compared, solve_backward
from .diagnosis import failure_of
from .estimate import asked_nodes
from .grids import Grids
from .layout import first_scheme, mesh_of
from .spacing import Nested
from .time_stepping import FiniteDifferences

# The nodes on an axis, by the number of continuous states. Each fits the shape of a first grid.
_NODES = {1: 769, 2: 65, 3: 33}
_MOST_WORK = 2**18  # The most node updates of one solve, if its steps are refined.
# The scout's iteration stops at this share of the usual tolerance, so as not to hide the cut-off.
# A path that is never discounted may last 1e12 times as long as in the box, and it gathers the
# residual for all that time.
_TIGHTER, _UNDISCOUNTED = 0.03, 1e-12

Solve = Callable[[Mesh, FiniteDifferences, tuple[int, ...]], BackwardSolution]


class DifferenceScout(Scout):
    """Finite differences on the far field. A path that leaves for ever is paid `when_lost`."""

    def __init__(
        self, far: Grids, scope: Scope, backward: Solve, eps: float, when_lost: float = 0.0
    ) -> None:
        box, self.count = far.sampler.problem.states, _NODES[far.dimension]
        self.far, self.scope, self.backward = far, scope, backward
        self.eps, self.when_lost = eps, when_lost
        self.sampler, self.scales, self.sides = far.sampler, far.scales, far.sides
        self.ends = np.stack([box.low, box.high])
        each = enumerate(far.features[1:])
        self.marks = [marks_of(box, i, far.sides, x, self.count // 4) for i, x in each]
        self.times = far.lines[0].x[far.lines[0].coarse(2)]

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the padded shape. One program serves every cut."""
        levels = self.sampler.problem.states._levels
        return self.far.padded(tuple(self.count if x is None else len(x) for x in levels))

    def finer(self) -> "DifferenceScout | None":
        """Cut each time step in four. With no horizon and one state, cut each cell instead."""
        finer, steps = copy.copy(self), len(self.times) - 1
        if not steps:
            finer.count = FINER * self.count
            return finer if self.count == _NODES[1] else None
        times = np.interp(np.arange(FINER * steps + 1) / FINER, range(steps + 1), self.times)
        finer.times = np.unique(floats(times)).astype(float)
        work = len(finer.times) * math.prod(self.shape) * self.far.work_at_a_node
        return finer if work <= _MOST_WORK else None

    def nodes(self, sides: Sequence[Side]) -> list[np.ndarray]:
        box = self.sampler.problem.states
        return [far_nodes(box, i, sides, x, self.count) for i, x in enumerate(self.marks)]

    def solve(
        self, sides: Sequence[Side], nodes: Sequence[np.ndarray], guess: Any, floor: Any = None
    ) -> Scouted | Failure:
        sampler, times = self.sampler, self.times
        lines = tuple(Nested(x, np.full(len(x), 2)) for x in (times, *nodes))
        grids = dataclasses.replace(self.far, sides=tuple(sides), lines=lines)
        share = _UNDISCOUNTED if any(x.absorbs for x in sides) else _TIGHTER
        mesh, scheme = mesh_of(grids, False), first_scheme(grids, share * self.eps)
        settings = dataclasses.replace(
            scheme.settings,
            is_scout=np.True_,
            is_monotone=np.bool_(sampler.problem._has_decisions),
            when_lost=np.float64(self.when_lost),
        )
        guess = guess if mesh.is_stationary and guess is not None else scheme.guess
        scheme = dataclasses.replace(scheme, settings=settings, guess=guess, floor=floor)
        solution = self.backward(mesh, scheme, self.shape)
        # Only a residual that would fail at the usual tolerance counts as a failure.
        solution = solution._replace(residual=_TIGHTER * solution.residual)
        if failure := failure_of(sampler, mesh, solution):
            return failure
        values = compared(sampler.model, mesh.grid, solution)
        asked = asked_nodes(self.scope, mesh.grid, sampler.model.is_average)
        return Scouted(
            values,
            solution.actions,
            values[np.ix_(np.arange(len(values)), *asked)],
            asked,
            np.isclose(solution.values[0], -settings.penalty, rtol=1e-5),
            functools.partial(occupation, solution, mesh.grid, self.scales, sampler),
        )


def loss_to_infinity(far: Grids, scope: Scope, eps: float) -> float:
    """Measure how far V depends on the paths that leave for ever, with no discount.

    That is the change in V when such a path is charged the value's scale, instead of nothing.
    """
    backward = functools.partial(solve_backward, far.sampler.model)
    scouts = (DifferenceScout(far, scope, backward, eps, x) for x in (0, -far.scales.value))
    sides = [x.surveyed for x in far.sides]
    free, charged = (x.solve(sides, x.nodes(sides), None) for x in scouts)
    if isinstance(free, Failure) or isinstance(charged, Failure):
        return math.inf
    return free.distance(charged) + free.rounding

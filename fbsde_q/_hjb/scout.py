"""Finite differences on the far field, from which the cut-off is chosen."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._bellman.scheme import Mesh
from .._error.scope import Scope
from .._limits import Failure
from .._survey.cutoff import Cutoff, Scouted, cut_off
from .._survey.far_field import Side, far_nodes
from .backward import BackwardSolution, compared, padded_shape, solve_backward
from .diagnosis import failure_of
from .estimate import asked_nodes
from .grids import Grids
from .indicators import occupation
from .layout import first_scheme, mesh_of
from .spacing import Nested
from .time_stepping import FiniteDifferences

# The nodes on an axis, by the number of continuous states. Each fits the shape of a first grid.
_NODES = {1: 769, 2: 65, 3: 33}
# The scout's iteration stops at this share of the usual tolerance, so as not to hide the cut-off.
# A path that is never discounted may last 1e12 times as long as in the box, and it gathers the
# residual for all that time.
_TIGHTER, _UNDISCOUNTED = 0.03, 1e-12

Solve = Callable[[Mesh, FiniteDifferences, tuple[int, ...]], BackwardSolution]


def scouted(
    far: Grids, scope: Scope, solve: Solve, eps: float
) -> tuple[Cutoff, list[tuple[int, ...]]] | Failure:
    """Choose the cut-off, and return it with the padded shape that was compiled for it."""
    count, on = _NODES[far.dimension], functools.partial(_solved, far, scope, solve, eps, 0.0)
    cutoff = cut_off(far.sampler, far.scales, far.sides, far.features[1:], count, on, eps)
    return cutoff if isinstance(cutoff, Failure) else (cutoff, [_shape(far)])


def loss_to_infinity(far: Grids, scope: Scope, eps: float) -> float:
    """Measure how far V depends on the paths that leave for ever, with no discount.

    That is the change in V when such a path is charged the value's scale, instead of nothing.
    """
    sampler, count = far.sampler, _NODES[far.dimension]
    nodes = [
        far_nodes(sampler.problem.states, i, far.sides, np.zeros(0), count)
        for i in range(sampler.n)
    ]
    solve = functools.partial(solve_backward, sampler.model)
    free, charged = (
        _solved(far, scope, solve, eps, x, far.sides, nodes, None) for x in (0, -far.scales.value)
    )
    if isinstance(free, Failure) or isinstance(charged, Failure):
        return math.inf
    return free.largest(free.values - charged.values)


def _shape(far: Grids) -> tuple[int, ...]:
    box = far.sampler.problem.states
    sizes = (_NODES[far.dimension] if x is None else len(x) for x in box._levels)
    return padded_shape(box, tuple(sizes))


def _solved(
    far: Grids,
    scope: Scope,
    solve: Solve,
    eps: float,
    when_lost: float,
    sides: Sequence[Side],
    nodes: Sequence[np.ndarray],
    guess: Any,
    floor: Any = None,
) -> Scouted | Failure:
    sampler, times = far.sampler, far.lines[0].x[far.lines[0].coarse(2)]
    lines = tuple(Nested(x, np.full(len(x), 2)) for x in (times, *nodes))
    grids = dataclasses.replace(far, sides=tuple(sides), lines=lines)
    share = _UNDISCOUNTED if any(x.absorbs for x in sides) else _TIGHTER
    mesh, scheme = mesh_of(grids, False), first_scheme(grids, share * eps)
    settings = dataclasses.replace(
        scheme.settings,
        is_scout=np.True_,
        is_monotone=np.bool_(sampler.problem._has_decisions),
        when_lost=np.float64(when_lost),
    )
    guess = guess if mesh.is_stationary and guess is not None else scheme.guess
    scheme = dataclasses.replace(scheme, settings=settings, guess=guess, floor=floor)
    solution = solve(mesh, scheme, _shape(far))
    # Only a residual that would fail at the usual tolerance counts as a failure.
    solution = solution._replace(residual=_TIGHTER * solution.residual)
    return failure_of(sampler, mesh, solution) or Scouted(
        compared(sampler.model, mesh.grid, solution),
        solution.actions,
        asked_nodes(scope, mesh.grid, sampler.model.is_average),
        np.isclose(solution.values[0], -settings.penalty, rtol=1e-5),
        functools.partial(occupation, solution, mesh.grid, far.scales, sampler),
    )

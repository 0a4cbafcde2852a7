"""Conversion of `Grids` to the meshes and arrays that time stepping and a plan need."""

import math
from collections.abc import Sequence

import numpy as np

from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.time_grid import TimeGrid
from .._problem.choices import Choices
from .._problem.schedule import Schedule
from .._sde.region import Region
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .estimate import Index
from .grids import Grids
from .system import PENALTY, Settings
from .time_stepping import FiniteDifferences

# A simulation makes this many decisions for each jump, but halves its step at most so many times.
_PER_JUMP, _MOST_HALVINGS = 16, 4
# By the number of continuous states, the share of eps that policy iteration may leave. In one state
# a tighter tolerance costs nothing.
_ITERATION = {1: 0.005, 2: 0.02, 3: 0.02}


def nodes_of(grids: Grids) -> list[np.ndarray]:
    index = index_of(grids)
    return [line.x[k] for line, k in zip(grids.lines[1:], index[1:], strict=True)]


def index_of(grids: Grids, halvings: Sequence[int] | None = None) -> Index:
    """Index the nodes that remain on each axis, time first, after the given `halvings`.

    A periodic axis leaves out its last node, which repeats the first.
    """
    wraps = (False, *("periodic" in x for x in grids.sampler.problem.states.boundary))
    each = zip(grids.lines, halvings or [0] * len(wraps), wraps, strict=True)
    return tuple(line.coarse(k)[: -1 if wrap else None] for line, k, wrap in each)


def staggered_index(grids: Grids, row: int) -> Index:
    """Index the half grid, but along one axis swap the nodes of the quarter grid for the rest."""
    index, line = list(index_of(grids, [1] * len(grids.lines))), grids.lines[row]
    index[row] = index[row][((line.depth == 1) | line.is_corner)[index[row]]]
    return tuple(index)


def grid_of(grids: Grids, index: Index) -> TensorGrid:
    problem, axes, box = grids.sampler.problem, [], []
    for i, (line, k) in enumerate(zip(grids.lines[1:], index[1:], strict=True)):
        wraps = "periodic" in problem.states.boundary[i]
        degree = 3 if i in problem.states._moving else 0
        axes.append(Axis(floats(line.x[k]), floats(np.ptp(line.x)) if wraps else None, degree))
        box.append(grids.box(i, line.x[k]))
    return TensorGrid(tuple(axes), tuple(box))


def mesh_of(grids: Grids, is_all: bool) -> Mesh:
    problem = grids.sampler.problem
    bounds = problem.states._bounds
    for side in grids.sides:
        bounds[side.side, side.axis] = (
            side.edge.place if side.edge else bounds[side.side, side.axis]
        )
    # Simulated paths hold each action for a time that is short beside the steps.
    scales, steps = grids.scales, len(grids.lines[0].x)
    if steps == 1:
        delta = min(scales.lifetime / 64, 1 / (32 * scales.speed))
        delta /= 4 if grids.sampler.model.stopping or grids.sampler.model.interventions else 1
    else:
        delta = scales.horizon / 2 ** max(7, steps.bit_length())
    if grids.sampler.model.jumps:  # A constant action cannot react to the first of two jumps.
        often = np.median(grids.sampler.in_box.jump_rate.sum(axis=0))
        delta /= (
            2
            ** np.clip(np.ceil(np.log2(_PER_JUMP * often * delta + 1e-9)), 0, _MOST_HALVINGS).item()
        )
    time_grid = TimeGrid(
        Schedule.of(scales.horizon, delta), grids.covered or None, None, True, is_all
    )
    # These nodes are used only if the plan is reused for a problem with a delta.
    actions = (
        ActionGrid.even(problem.actions, 7)
        if problem.actions._is_bounded
        else ActionGrid(floats(Choices.of(problem.actions).block(0).T))
    )
    domain = problem.states, problem.actions, Region.of(problem.states, bounds)
    return Mesh(*domain, grid_of(grids, index_of(grids)), actions, time_grid)


def times_of(grids: Grids) -> tuple[np.ndarray, np.ndarray]:
    times, features = grids.lines[0].x, grids.features[0]
    return times, np.isin(times, [times[-1], *features.kinks, *grids.dates.ravel()])


def first_scheme(grids: Grids, eps: float) -> FiniteDifferences:
    scales, chances = grids.scales, [grids.importance(*x) for x in enumerate(nodes_of(grids))]
    walls, absorbs = np.zeros((2, grids.sampler.n, 2), bool)
    for x in grids.sides:
        walls[x.axis, x.side] = x.is_wall
        absorbs[x.axis, x.side] = x.absorbs
    settings = Settings(
        blocks=np.array(grids.scan.blocks),
        tolerance=np.array(_ITERATION[grids.dimension] * eps / scales.lifetime),
        importance=tuple(chances),
        walls=walls,
        penalty=np.array(PENALTY * scales.value),
        speed=np.array(scales.speed),
        absorbs=absorbs,
    )
    guess = np.zeros([len(x) for x in chances]) if scales.horizon == math.inf else None
    candidates, pieces = grids.scan.candidates, grids.scan.pieces
    return FiniteDifferences(
        *times_of(grids), settings, guess, candidates=candidates, pieces=pieces
    )

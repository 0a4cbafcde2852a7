"""Build one plan for all members from the plans that `solve` chose for a few."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh, Steps
from .._hjb.spacing import nested
from .._hjb.system import Settings
from .._hjb.time_stepping import FiniteDifferences, differences_of
from .._plan import Plan
from .._sde.quadrature import LARGEST_RULE
from .._sde.region import Interval, Region
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid

_GRADATION = 0.4
_FEWEST_NODES = 7  # Coarsening never cuts a quadrature rule below this many nodes.


def merged(plans: Sequence[Plan], kinks: Sequence[np.ndarray], coarsening: float) -> Plan:
    """Merge `plans` into one plan whose grid covers all of their grids.

    At each place the cell width is the smallest among the plans, times `coarsening`. The `kinks` of
    each state that are nodes of the first plan remain nodes.
    """
    # If finite differences were too slow for one member, all use piecewise-constant controls.
    plans = [x for x in plans if x._differences is None] or plans
    base, meshes = max(plans, key=lambda x: x._mesh.time_grid.size), [x._mesh for x in plans]
    ends = np.array([[axis.edges[[0, -1]] for axis in x.axes] for x in meshes])
    # At each end of an axis, the plan that reaches farthest sets the boundary condition.
    farthest = (ends * [-1, 1]).argmax(axis=0)
    intervals = (
        Interval(meshes[low].region.intervals[i].low, meshes[high].region.intervals[i].high, faces)
        for i, ((low, high), faces) in enumerate(
            zip(farthest, meshes[0].states.boundary, strict=True)
        )
    )
    mesh = dataclasses.replace(
        base._mesh,
        space=_grid(meshes, kinks, coarsening),
        region=Region(tuple(intervals)),
        penalty=max(x.penalty for x in meshes),
    )
    if base._differences is not None:
        scheme = _differences(plans, mesh, farthest, coarsening)
        return dataclasses.replace(base, _mesh=mesh, _differences=scheme)
    lines = zip(*(x.actions.axes for x in meshes), strict=True)
    nodes = [_nodes([axis.edges for axis in line], [], coarsening) for line in lines]
    mesh = dataclasses.replace(mesh, actions=ActionGrid.product(mesh.choices, nodes))
    plan = Plan(mesh, *_steps(plans, coarsening), base.max_memory)
    if base._coarser is None:
        return plan
    mesh = dataclasses.replace(mesh, time_grid=base._coarser._mesh.time_grid)
    coarser = dataclasses.replace(plan, _mesh=mesh)
    return dataclasses.replace(plan, _coarser=coarser, _gain=base._gain)


def _steps(plans: Sequence[Plan], coarsening: float) -> Steps:
    """Coarsen the sub-steps and the quadrature, but keep the drift's steps, which are cheap."""
    each = [(x.substeps, x.substeps * x.flow_steps, x.quadrature) for x in plans]
    substeps, flow_steps, quadrature = np.max(each, axis=0).tolist()
    substeps, scaled = math.ceil(substeps / coarsening), math.ceil(quadrature / coarsening) | 1
    quadrature = min(max(scaled, min(quadrature, _FEWEST_NODES)), LARGEST_RULE)
    return Steps(substeps, math.ceil(flow_steps / substeps), quadrature)


def _grid(meshes: Sequence[Mesh], kinks: Sequence[np.ndarray], coarsening: float) -> TensorGrid:
    states, axes, box = meshes[0].states, [], []
    for i, first in enumerate(meshes[0].axes):
        faces, wraps = floats([states.low[i], states.high[i]]), first.period is not None
        nodes = first.edges
        if not first.is_discrete:
            fixed = np.intersect1d(floats(kinks[i] if kinks else []), nodes)
            nodes = _nodes([x.axes[i].edges for x in meshes], [*faces, *fixed], coarsening, wraps)
        low, high = (int(abs(nodes - face).argmin()) for face in faces)
        axes.append(Axis.between(nodes, wraps, first.degree))
        box.append((low, high - wraps))
    return TensorGrid(tuple(axes), tuple(box))


def _nodes(
    lines: Sequence[np.ndarray], fixed: Sequence[float], coarsening: float, wraps: bool = False
) -> np.ndarray:
    x = np.unique(np.concatenate(lines))
    if len(x) == 1:
        return x
    widths = np.min([np.interp(x, y, np.gradient(y), np.inf, np.inf) for y in lines], axis=0)
    corners = np.array([*fixed] if wraps else [x[0], x[-1], *fixed])
    gradation = _GRADATION * max(coarsening, 1)
    return nested(corners, x, coarsening * widths, lambda x: gradation, wraps, least=3).x


def _differences(
    plans: Sequence[Plan], mesh: Mesh, farthest: np.ndarray, coarsening: float
) -> FiniteDifferences:
    each = [own.moved(x._mesh.axes, mesh.axes) for x in plans if (own := differences_of(x))]
    first, stacked = each[0], jax.tree.map(lambda *x: np.array(x), *(x.settings for x in each))
    settings = Settings(
        blocks=np.array(np.max(stacked.blocks)),
        tolerance=np.array(np.median(stacked.tolerance) * coarsening**2),
        importance=tuple(np.max(x, axis=0) for x in stacked.importance),
        walls=np.take_along_axis(stacked.walls, farthest[None], 0)[0],
        penalty=np.array(np.max(stacked.penalty)),
        speed=np.array(np.median(stacked.speed)),
        absorbs=np.any(stacked.absorbs, axis=0),
    )
    scheme = dataclasses.replace(first, settings=settings, marks=max(x.marks for x in each))
    if mesh.time_grid.decisions.horizon == math.inf:
        return scheme
    restarts = first.times[first.restarts]
    fixed = [*restarts, *floats(mesh.time_grid.listed or ())]
    times = _nodes([np.asarray(x.times) for x in each], fixed, coarsening)
    return dataclasses.replace(scheme, times=times, restarts=np.isin(times, restarts))

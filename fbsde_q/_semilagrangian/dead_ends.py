"""Find out whether a problem has dead ends, and if so compute its viability kernel."""

import dataclasses
import math

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float
from scipy import ndimage

from .._arrays import along, floats, outer_product
from .._batching import map_rows
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.time_grid import TimeGrid
from .._bellman.viability import blank, misplaced, narrowed
from .._bellman.viable import MOST_AXES, ViableActions, ViableSet, evaluations
from .._error.pilot_paths import PilotPaths
from .._error.scope import Scope
from .._error.truncation import NEGLIGIBLE, Truncation
from .._problem.errors import ProblemError, show
from .._problem.sampler import BATCH, Sampler
from .._sde.region import Region
from .._spaces.placement import FEWEST_NODES
from .._survey.features import survey_of, time_span, witnesses_of
from .._survey.lines import Span
from .._survey.parts import parts_of
from .._survey.scales import Scales

# The most cells on an axis, the fewest that are of use, and the most tries of an action in all.
_MOST_CELLS, _FEWEST_CELLS, _MOST_WORK = 2**12, 2**4, 1e8
_STEPS_IF_STATIONARY = 64
_DELTAS = 16  # Under continuous control, the kernels of many deltas share that work.
_FIRST_NODES = 5  # Of the search for bands.
_ACROSS = 4.0 ** -np.arange(6)  # Shares of the way from a dead point to the end of the grid.
_MOST_MOMENTS = 8  # The decisions at which a band that moves is searched for.
MOST_ERROR = 0.02  # As a share of the extent. Past it, the kernel is not used.
_CELLS_IN_A_MOVE = 4  # The whole stencil of a cubic.
_CELLS_ACROSS = 6  # The solver's grid has so many cells across the kernel, however thin that is.


def dead_end_in_the_box(pilots: PilotPaths, time_grid: TimeGrid) -> ProblemError | None:
    """Describe a state of the box that has no feasible action, if samples show one."""
    if pilots.sampler.model.feasible is None:
        return None
    points = pilots.sampler.draw(BATCH // 8, on_faces=0.3)
    points[0] = np.resize(time_grid.rows.t[::-1], len(points[0]))
    return pilots.feasibility.dead_end(points[: 1 + pilots.sampler.n])


def dead_bands(
    pilots: PilotPaths, time_grid: TimeGrid, truncation: Truncation, eps: float
) -> Float[np.ndarray, "1+n count"]:
    """Find dead ends in thin bands, fixed or slanting, which samples would miss."""
    sampler, extent, found = pilots.sampler, truncation.extent(), []
    if sampler.model.feasible is not None and sampler.model.stopping is None:
        scales, axes = Scales.of(sampler), sampler.problem.states._moving
        nodes = np.linspace(extent[0], extent[1], _FIRST_NODES).T
        spans = [Span(1 + i, nodes[i], np.full(_FIRST_NODES, NEGLIGIBLE * eps)) for i in axes]
        parts = [x for x in parts_of(sampler, scales) if x.name == "feasible"]

        def dead(points: np.ndarray) -> np.ndarray:
            if not points.size:
                return points
            return points[:, pilots.feasibility.has_no_action(points[0], points[1:].T)]

        def witnesses(*times: Span) -> np.ndarray:
            return dead(witnesses_of(sampler, scales, [*spans, *times], parts)[0][: 1 + sampler.n])

        times = [time_span(scales.horizon, eps)] if sampler.model.decision_reads_time else []
        features = survey_of(sampler, scales, [*spans, *times], parts, is_separate=True).features
        found.append(witnesses(*times))
        if times and not time_grid.is_limit:  # Only a decision can meet a band.
            moments = _decisions_beside(found.pop()[0], time_grid)
            found += [witnesses(Span(0, np.full(2, t), times[0].least[:2])) for t in moments]
        for i in axes:
            if len(places := features[1 + i].pieces[0]):
                points = sampler.draw(BATCH // 8, on_faces=0.3)[: 1 + sampler.n]
                points[0] = np.resize(time_grid.rows.t[::-1], len(points[0]))
                points[1 + i] = np.random.default_rng(0).choice(places, len(points[0]))
                found.append(dead(points))
    points = np.hstack([np.zeros((1 + sampler.n, 0)), *found])
    return points[:, _is_in_a_band(pilots, points, extent)] if points.size else points


def _is_in_a_band(pilots: PilotPaths, points: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Mark the dead `points` with a feasible state on either side. The grid sees the others."""
    t, s = np.tile(points[0], len(_ACROSS)), np.tile(points[1:], len(_ACROSS))

    def way_out(i: int, end: float) -> np.ndarray:
        moved = s.copy()
        moved[i] += (end - s[i]) * _ACROSS.repeat(points.shape[1])
        return ~pilots.feasibility.has_no_action(t, moved.T).reshape(len(_ACROSS), -1).min(axis=0)

    axes = pilots.sampler.problem.states._moving
    return np.max([way_out(i, extent[0, i]) & way_out(i, extent[1, i]) for i in axes], axis=0)


def _decisions_beside(times: np.ndarray, time_grid: TimeGrid) -> np.ndarray:
    """List some decision times that are just before or after the `times`, spread among them."""
    decisions = np.unique(time_grid.rows.t)
    later = np.searchsorted(decisions, times)
    beside = np.unique(decisions.take(np.append(later - 1, later), mode="clip"))
    return beside[:: math.ceil(len(beside) / _MOST_MOMENTS) or 1]


def band_fault(point: np.ndarray) -> ProblemError:
    return ProblemError(
        f"No action is feasible at t={point[0]:.6g}, s={show(point[1:])}, in a thin band of states "
        "that cannot be resolved. Widen the band, or allow an action there."
    )


def viable_set(
    sampler: Sampler, region: Region, time_grid: TimeGrid, truncation: Truncation, dead: np.ndarray
) -> ViableSet | None:
    """Compute the kernel over the states that only the drift moves.

    Its error is its distance from two coarser ones, for which the other states are at their
    extremes. The result is None if that is large, as when noise can lead to a dead end, or if no
    state of the box is viable, or if it surely holds a point that is known to be `dead`.
    """
    axes, extent = steered_axes(sampler), truncation.extent()
    if not 0 < len(axes) <= MOST_AXES or time_grid.phases:
        return None
    actions = ActionGrid.even(sampler.problem.actions, FEWEST_NODES)
    is_stationary = time_grid.decisions.is_stationary
    work = evaluations(actions) * (_STEPS_IF_STATIONARY if is_stationary else time_grid.size)
    work *= _DELTAS if time_grid.is_limit else 1
    cells = 2 ** math.floor(math.log2(_MOST_WORK / work) / len(axes))
    cells = min(max(cells, _FEWEST_CELLS), _MOST_CELLS // len(axes) ** 4)
    steps = np.array(2 * max(math.ceil(2 * sampler.stiffness * time_grid.longest), 2))
    rule = ViableActions(sampler.model, region, blank(axes, extent, time_grid, cells + 1, steps))

    def kernel(base: np.ndarray, is_coarse: bool) -> ViableSet:
        given = floats(sampler.problem.states._snapped(base)), np.bool_(is_coarse), is_stationary
        return jax.device_get(narrowed(rule, actions, *given, sampler.check_time))

    viable = kernel(truncation.box.mean(axis=0), False)
    coarse = (kernel(x, True).depths for x in extent[: 1 + (len(axes) < sampler.n)])
    error = viable.error + max(misplaced(viable.depths, x) for x in coarse)
    if error > MOST_ERROR or not _meets_the_box(viable, truncation.box):
        return None
    viable = dataclasses.replace(viable, error=floats(error))
    holds = Partial(ViableSet.surely_holds, viable)
    if dead.size and map_rows(holds, floats(dead[0]), floats(dead[1:].T)).any():
        return None
    return viable


def widths_across(viable: ViableSet, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return places on an axis, and the cell widths there that resolve thin parts and gaps."""
    if axis not in viable.axes:
        return np.zeros(0), np.zeros(0)
    own, is_inside = 1 + viable.axes.index(axis), np.asarray(viable.depths)[:-1] >= 0
    is_met = np.max(is_inside, axis=tuple(k for k in range(1, is_inside.ndim) if k != own))
    x = _nodes(viable, axis)
    tracks = np.array([x[np.flatnonzero(row)[[0, -1]]] for row in is_met])
    ends = np.unique(tracks, axis=0)
    widths = (np.ptp(ends, axis=1) + x[1] - x[0]) / _CELLS_ACROSS
    # Each earlier decision copies a gap in the kernel into V, as a notch at some other place.
    flips = [x[np.flatnonzero(np.diff(row))[int(not row[0]) :]] for row in is_met]
    gap = min((np.diff(y)[::2].min(initial=np.inf) for y in flips), default=np.inf)
    places = np.append(ends, x[:: 1 if gap < np.inf else len(x)])
    widths = np.append(widths.repeat(2), np.full(len(places) - ends.size, gap / 2))
    found = np.hstack([[places, widths], *map(_along_a_track, tracks.T)])
    return found[0], found[1]


def _along_a_track(track: np.ndarray) -> np.ndarray:
    """Return places on the way of an edge, and cells so narrow that it passes several in a step.

    Nodes that it passes one by one would each take V from a line through the last two. An error in
    that slope would never die out. However slow the edge, this takes only a few nodes a step.
    """
    # On the kernel's grid a slow edge seems to rest, and then to move by a cell.
    steps = np.flatnonzero(np.diff(track))
    places = track[steps[1:]]
    moves = abs(places - track[steps[:-1]]) / np.diff(steps)
    # It may also truly rest, or leap on a date.
    return np.stack([places, ndimage.median_filter(moves, 3, mode="mirror") / _CELLS_IN_A_MOVE])


def edge_error(mesh: Mesh, values: Float[np.ndarray, "rows *grid"], scope: Scope) -> float:
    """Estimate the error from misplacing the kernel's edge, by V's steepest slope where asked."""
    if (viable := mesh.viable) is None:
        return 0.0
    s, slopes, n = floats(mesh.space.points), np.zeros(len(mesh.shape)), len(mesh.shape)
    is_asked = outer_product(scope.asked(mesh.grid)) > 0
    for t, v in zip(mesh.times, values, strict=True):
        holds = map_rows(Partial(ViableSet.holds, viable), floats(np.full(len(s), t)), s)
        v = np.where(holds.reshape(mesh.shape) & is_asked, v, np.nan)
        for i in viable.axes:
            cells = along(np.diff(mesh.space.nodes[i]), i, n)
            slopes[i] = np.nanmax(abs(np.diff(v, axis=i)) / cells, initial=slopes[i])
    return float(viable.slack * slopes @ np.ptp(viable.extent, axis=0))


def steered_axes(sampler: Sampler) -> tuple[int, ...]:
    """List the continuous states that no noise, jump or event moves."""
    noisy = {i for part in sampler.model.noise_parts for i in part.moves}
    noisy |= {*np.nonzero(sampler.in_box.jump_move)[1].tolist()}
    return tuple(i for i in sampler.problem.states._moving if i not in noisy)


def _meets_the_box(viable: ViableSet, box: np.ndarray) -> bool:
    """Tell whether each decision has a viable state, and some decision has one in the box."""
    is_inside, lines = (
        np.asarray(viable.depths)[:-1] >= 0,
        {i: _nodes(viable, i) for i in viable.axes},
    )
    in_box = is_inside[:, *np.ix_(*((box[0, i] <= x) & (x <= box[1, i]) for i, x in lines.items()))]
    return all(map(np.any, is_inside)) and bool(in_box.any())


def _nodes(viable: ViableSet, axis: int) -> np.ndarray:
    low, high = np.asarray(viable.extent)[:, axis]
    return np.linspace(low, high, viable.depths.shape[-1])

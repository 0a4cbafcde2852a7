"""Data oscillation: features of the user's functions that fall between the nodes.

Two coarse grids can agree and both step over a spike. So the functions are compared with their
interpolants, at the points where the survey has found them rough: in time, along the drift, and
along each state and action.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, rounding
from .._bellman.scheme import Scheme
from .._problem.sampler import BATCH, Coefficients, Columns, Sampler
from .._problem.sets import SLACK
from .._spaces.axis import Axis
from .._spaces.placement import FEWEST_NODES
from .interpolation import Differences, masked_step
from .probe_points import GridSurvey
from .substeps import is_rough
from .truncation import Truncation
from .washout import washed_out

_WHY = "The grid has to cover that point."
# The nodes around a test point that show how much of its error the sweep's differences detect.
WIDE = FEWEST_NODES + 5
_THROUGH_A_JUMP = 64  # The lines on which a discontinuity is measured.
_ROUNDINGS = 16  # A change over so many roundings of the time outweighs the function's own.
_PAYOFFS = "terminal", "stopping", "exit_value"  # The other functions are rates.
_OF_THE_FLOW = "reward", "drift", "discount"
_CENTRES = 8
_WIDE_IN_TIME = 4  # A sub-step and its reference may misplace a discontinuity by this many cells.


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """The change in Q that features between the nodes could cause, at each node of each axis."""

    time: (
        np.ndarray
    )  # From features that the sub-steps skip: in time, along the drift or the noise.
    states: list[np.ndarray]
    actions: list[np.ndarray]
    dates: float  # From rounding the times, and above all the dates of discontinuities.
    worst: np.ndarray  # The test point with the largest hidden error.
    surveyed: GridSurvey


class _Lines(NamedTuple):
    """Lines to interpolate along. Each passes through a test point, and all share their nodes."""

    tested: np.ndarray  # The indices of those points.
    at: np.ndarray  # Where each lies on its line.
    nodes: np.ndarray
    degree: int
    # Shifts some of the points along their lines.
    moved: Callable[[np.ndarray, np.ndarray], Columns]
    counts: Callable[[str], bool] = lambda function: True
    # How far one step's noise spreads along the line, given the indices of test points.
    spread: Callable[[np.ndarray], np.ndarray] = lambda k: np.zeros(len(k))
    # About how far the process gets along the line in its whole lifetime.
    roams: Callable[[np.ndarray], np.ndarray] = lambda k: np.full(len(k), np.inf)
    # The sweep takes no differences in time, so a kink or a discontinuity in time is counted here,
    # for the length of its cell.
    is_time: bool = False
    # The error of an action may count only if that action could be best. So the differences must
    # show it at both ends of its own cell, and not merely nearby.
    is_action: bool = False


def probe(
    sampler: Sampler,
    scheme: Scheme,
    truncation: Truncation,
    slopes: AnyArray,
    size_at: Callable[[np.ndarray], np.ndarray],
    negligible: float,
    earlier: Unresolved | None = None,
    known_error: float = math.inf,
) -> Unresolved:
    """Estimate by how much features between the nodes could change Q.

    `size_at` bounds |V| at states, given as columns, and `slopes` holds V's largest slope along
    each state. A test point is skipped if its interpolation error changes Q by less than
    `negligible`, and by little beside the `known_error`. The survey of an `earlier` level is used
    again if it covers the grid.
    """
    mesh, n, steps = scheme.mesh, sampler.n, scheme.steps
    schedule, axes = mesh.time_grid.decisions, getattr(mesh.space, "axes", ())
    # A basis has test points of its own for the states.
    edges = [axis.edges for axis in axes] or list(truncation.extent().T)
    surveyed = earlier and earlier.surveyed
    if not (surveyed and surveyed.covers(edges)):
        surveyed = GridSurvey.of(sampler, edges, truncation.bounds, negligible)
    points, negligible = surveyed.points(sampler, edges), min(negligible, known_error / 10)
    exact = sampler.checked(points, _WHY)
    lifetime = min(schedule.horizon, truncation.lifetime)
    sizes = size_at(points[1 : 1 + n])
    by_function = sensitivities_of(exact, lifetime, slopes, sizes.max())
    # The discount acts only on the value where it applies, which may be far below the largest.
    is_discount = np.concatenate([np.full(len(x), k == "discount") for k, x in by_function.items()])
    shares = sizes / (sizes.max() or 1)
    rows, most, worst = exact.rows, 0.0, points[:, 0]

    def hidden(lines: _Lines) -> np.ndarray:
        """Estimate, at each node of the lines, the error that the sweep's differences miss."""
        nonlocal most, worst
        tested, at, nodes, degree = lines[:4]
        sensitivities = np.concatenate([x * lines.counts(name) for name, x in by_function.items()])
        profile = np.zeros(len(nodes))
        if not len(tested):
            return profile
        pieces = [slice(k, k + BATCH) for k in range(0, len(tested), BATCH)]  # Each fits the cache.
        shifted = (_misfit(sampler, lines, k, rows.take(tested[k], axis=1)) for k in pieces)
        error = np.concatenate([*shifted], axis=1)
        # With many states, most entries of the functions do not vary along any one line.
        used = error.any(axis=1)
        error, sensitivities = error[used], sensitivities[used]
        error[is_discount[used]] *= shares[tested]
        effect = sensitivities @ error
        top = np.flatnonzero(effect > negligible)  # No weight is above 1.
        if not top.size:
            return profile
        cell = cells_of(nodes, at[top])
        cells = lines.spread(tested[top]) / np.diff(nodes)[cell]
        chance = math.prod(truncation.importance(i, points[1 + i, tested[top]]) for i in range(n))
        weight = chance / np.maximum(2 * cells, 1)
        effect = weight * effect[top]
        kept = np.flatnonzero(effect > negligible)
        if len(kept) > BATCH:
            kept = kept[np.argpartition(effect[kept], -BATCH)[-BATCH:]]
        top, cell, cells, weight = (x[kept] for x in (top, cell, cells, weight))
        error, rough = error[:, top], np.zeros(len(nodes))
        if top.size and len(nodes) >= FEWEST_NODES:
            near = stencils(np.arange(len(nodes)), cell, min(len(nodes), WIDE))
            x, known = nodes[near], Differences.at(nodes, degree).within(near[:, None])
            u = np.stack([sampler.checked_rows(lines.moved(tested[top], y), _WHY)[used] for y in x])
            u[:, is_discount[used]] *= shares[tested[top]]
            shown_at = known.error(u, 0)
            largest, smooth = (m.max(0) for m in shown_at)
            if lines.is_action:
                is_own = (near == cell) | (near == cell + 1)
                largest = shown_at.largest.min(0, where=is_own[:, None], initial=np.inf)
            if lines.is_time:
                shown = weight * (sensitivities @ (np.minimum(error, largest) - 2 * smooth).clip(0))
                np.maximum.at(rough, cell, shown * np.diff(nodes)[cell] / schedule.horizon)
            # Where noise spans the cell, the sweep counts the mean error, with or without a kink.
            counted = np.maximum(largest, 16 * smooth * (cells > 1 / 2))
            # An error that stays in its cell reaches no node, and fades from the differences.
            error -= counted * (lines.roams(tested[top]) > np.diff(nodes)[cell])
        unseen = weight * (sensitivities @ np.maximum(error, 0))
        for side in (0, 1):
            np.maximum.at(profile, cell + side, unseen)
        if unseen.max(initial=0) > most:
            most, worst = unseen.max(), points[:, tested[top[unseen.argmax()]]]
        return profile + _WIDE_IN_TIME * rough.sum()

    def along(row: int, tested: np.ndarray, nodes: np.ndarray, degree: int = 3) -> _Lines:
        def moved(k: np.ndarray, x: np.ndarray) -> Columns:
            shifted = points.take(k, axis=1)
            shifted[row] = x
            return shifted

        return _Lines(tested, points[row, tested], nodes, degree, moved)

    def hidden_along(row: int, axis: Axis) -> np.ndarray:
        """Probe a state or an action."""
        nodes, sensitivities = axis.edges, np.concatenate([*by_function.values()])
        if not axis.degree:  # A discrete axis has nothing between its nodes.
            return np.zeros(len(nodes))
        lines = along(row, np.arange(points.shape[1]), nodes, axis.degree)
        lines = lines._replace(is_action=row > n)
        if row <= n:
            noise, speed = np.linalg.norm(exact.diffusion[row - 1], axis=0), exact.drift[row - 1]
            lines = lines._replace(
                spread=lambda k: mesh.time_grid.shortest**0.5 * noise[k],
                roams=lambda k: lifetime**0.5 * noise[k] + lifetime * abs(speed[k]),
            )
        profile = hidden(lines)
        return np.maximum(profile, masked(row, lines, sensitivities)) if row <= n else profile

    def masked(row: int, lines: _Lines, sensitivities: np.ndarray) -> np.ndarray:
        """Estimate, at each node of a state, the error of discontinuities that look like kinks."""
        nodes, profile, k = lines.nodes, np.zeros(len(lines.nodes)), np.arange(_THROUGH_A_JUMP)
        jumps = surveyed.survey.features[row].jumps
        is_on_grid = ((nodes[0] < jumps) & (jumps < nodes[-1])).all(axis=1)
        for sides in jumps[is_on_grid] if len(nodes) >= FEWEST_NODES else ():
            cell = cells_of(nodes, sides.max(keepdims=True))
            x = np.append(sides, stencils(nodes, cell, 4))
            u = sampler.checked_rows(lines.moved(np.tile(k, len(x)), x.repeat(len(k))), _WHY)
            u = u.reshape(len(u), len(x), -1).swapaxes(0, 1).astype(float)
            unseen = sensitivities @ masked_step(lines.degree, u[0] - u[1], x[2:], u[2:])
            unseen /= np.maximum(2 * lines.spread(k) / np.diff(nodes)[cell], 1)
            chance = truncation.importance(row - 1, sides[:1])
            np.maximum.at(profile, cell + np.arange(2), chance * unseen.max())
        return profile

    # Runge-Kutta evaluates the functions at the ends and in the middle of each step.
    stride = exact.drift * mesh.time_grid.longest / (2 * steps.substeps * steps.flow_steps)
    # A stride of under two cells skips nothing that the cells resolve.
    is_fast = np.zeros(points.shape[1], bool)
    for i, x in enumerate(edges):
        widths = 2 * np.diff(x) * bool(axes)
        k = np.flatnonzero(abs(stride[i]) > widths.min())
        is_fast[k] |= abs(stride[i, k]) > widths[cells_of(x, points[1 + i, k])]
    time = [hidden(_along_the_drift(points, np.flatnonzero(is_fast), stride, edges))]
    length = mesh.time_grid.longest / steps.substeps
    if sampler.model.noise_parts and is_rough(sampler, length):
        # The first points are scattered over the box, and the last are the survey's.
        centres = np.hstack([points[:, :_CENTRES], points[:, -_CENTRES:]])
        weights = np.concatenate([x * (k in _OF_THE_FLOW) for k, x in by_function.items()])
        given = centres, weights / lifetime, truncation.extent(), length
        time[0] += washed_out(sampler, *given)
    if sampler.model.step_reads_time:
        for nodes in _times_read(scheme):
            (tested,) = np.nonzero((nodes[0] < points[0]) & (points[0] < nodes[-1]))
            lines = along(0, tested, nodes)._replace(is_time=True)
            # The stopping payoff is evaluated at the decision times only, so it has no such error.
            time.append(hidden(lines._replace(counts=lambda x: x != "stopping")))
    states = [hidden_along(1 + i, axis) for i, axis in enumerate(axes)]
    actions = [hidden_along(1 + n + j, axis) for j, axis in enumerate(mesh.actions.axes)]
    of_rates = np.concatenate([x * (name not in _PAYOFFS) for name, x in by_function.items()])
    of_rates[is_discount] *= shares.min()  # These are read in the box.
    jumps = surveyed.survey.features[0].jumps
    dates = of_rates @ _misdated(sampler, jumps) / lifetime if len(jumps) else 0
    if sampler.model.step_reads_time:
        # The roundings within one decision are independent, but the next may repeat them.
        dates += of_rates @ _mistimed(sampler) / math.sqrt(2 * steps.substeps * steps.flow_steps)
    return Unresolved(np.concatenate(time), states, actions, float(dates), worst, surveyed)


def _misdated(
    sampler: Sampler, jumps: Float[np.ndarray, "dates 2"]
) -> Float[np.ndarray, " entries"]:
    """Integrate each function's change across the `jumps`, which lie between adjacent floats."""
    points = np.tile(sampler.draw(_THROUGH_A_JUMP, on_faces=0.5), jumps.size)
    points[0] = jumps.repeat(_THROUGH_A_JUMP)
    u = sampler.checked_rows(points, _WHY).reshape(-1, *jumps.shape, _THROUGH_A_JUMP)
    return np.ptp(u, axis=2).max(axis=-1) @ np.ptp(jumps, axis=1)


def _mistimed(sampler: Sampler) -> Float[np.ndarray, " entries"]:
    """Measure each function's mean change over one rounding of the time."""
    points = np.tile(sampler.draw(_THROUGH_A_JUMP), 2)
    points[0, _THROUGH_A_JUMP:] *= 1 - _ROUNDINGS * rounding()
    now, before = np.split(sampler.checked_rows(points, _WHY), 2, axis=1)
    return abs(now - before).mean(axis=1) / _ROUNDINGS


def _misfit(sampler: Sampler, lines: _Lines, part: slice, known: np.ndarray) -> np.ndarray:
    """Measure by how much more than rounding the interpolants miss the `known` values.

    `known` has a row for each entry of the functions, and a column for each line in `part`.
    """
    tested, at = lines.tested[part], lines.at[part]
    x = stencils(lines.nodes, cells_of(lines.nodes, at), lines.degree + 1)
    u = [sampler.checked_rows(lines.moved(tested, y), _WHY) for y in x]
    # Lagrange's weights add up to 1. Applied to differences, they need only single precision.
    offsets, miss = ((x - at) / (x[-1] - x[0])).astype(known.dtype), np.zeros_like(known)
    for j, own in enumerate(offsets):
        weight = math.prod(y / (y - own) for k, y in enumerate(offsets) if k != j)
        miss += weight * (u[j] - known)
    size = np.maximum(abs(u[0]), abs(u[-1]))
    return np.maximum(np.abs(miss) - 8 * np.finfo(known.dtype).eps * size, 0)


def cells_of(nodes: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.searchsorted(nodes[1:-1], x)


def stencils(nodes: np.ndarray, cell: np.ndarray, width: int) -> Float[np.ndarray, "width count"]:
    """Take the `width` nodes around each cell."""
    first = np.clip(cell - (width - 1) // 2, 0, len(nodes) - width)
    return np.stack([nodes[j:].take(first) for j in range(width)])


def _times_read(scheme: Scheme) -> list[np.ndarray]:
    """List the times at which the sweep evaluates the functions, split at discontinuities.

    If an interval has too few for taking differences, use twice the sub-steps, as the reference
    sweep does.
    """
    schedule, intervals = scheme.mesh.time_grid.decisions, []
    ends = np.unique([schedule.start, *scheme.mesh.breaks, schedule.horizon]).clip(schedule.start)
    for start, end in itertools.pairwise(ends):
        inset = SLACK * schedule.horizon
        inner = schedule.times[
            (start + 8 * inset < schedule.times) & (schedule.times < end - 8 * inset)
        ]
        edges, count = np.hstack([start + inset, inner, end - inset]), 2 * scheme.steps.substeps
        count *= 1 + (count * (len(edges) - 1) < FEWEST_NODES)
        if end - start > 64 * count * inset:
            intervals.append(
                np.interp(np.arange(count * (len(edges) - 1) + 1) / count, range(len(edges)), edges)
            )
    return intervals


def _along_the_drift(
    points: Columns, tested: np.ndarray, stride: np.ndarray, edges: list[np.ndarray]
) -> _Lines:
    low, high = np.transpose([x[[0, -1]] for x in edges])[..., None]

    def moved(k: np.ndarray, x: np.ndarray) -> Columns:
        shifted, states = points.take(k, axis=1), slice(1, 1 + len(stride))
        shifted[states] = np.clip(shifted[states] + (x - WIDE // 2 + 0.5) * stride[:, k], low, high)
        return shifted

    at, nodes = np.full(len(tested), WIDE // 2 - 0.5), np.arange(WIDE, dtype=float)
    return _Lines(tested, at, nodes, 3, moved, lambda x: x in _OF_THE_FLOW)


def sensitivities_of(
    like: Coefficients, horizon: float, slopes: Any, size: float
) -> dict[str, np.ndarray]:
    """Bound the change in Q from a unit change in each entry of each function."""
    return {
        "terminal": np.ones(1),
        "reward": np.full(1, horizon),
        "drift": horizon * slopes,
        "diffusion": np.repeat(math.sqrt(horizon) * slopes, like.diffusion.shape[1]),
        "discount": np.full(len(like.discount), horizon * size),
        "stopping": np.ones(len(like.stopping)),
        "exit_value": np.ones(len(like.exit_value)),
        "domain": np.zeros(len(like.domain)),
        "jump_rate": np.full(len(like.jump_rate), horizon * size),
        "jump_move": np.outer(np.maximum(horizon * like.jump_rate.mean(axis=1), 0), slopes).ravel(),
        "jump_reward": horizon * like.jump_rate.mean(axis=1),
        "intervention_move": np.tile(slopes, len(like.intervention_move)),
        "intervention_reward": np.ones(len(like.intervention_reward)),
    }

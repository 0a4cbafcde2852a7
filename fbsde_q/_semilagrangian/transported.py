"""Features of V that the drift or a jump takes between the nodes, where no difference shows them.

With little noise, a step moves a narrow peak back along the drift, perhaps into wider cells. Where
the drift draws paths apart, it also narrows the peak. A jump makes a copy of it, a jump away.
"""

import math

import numpy as np

from .._bellman.cost import passes
from .._bellman.scheme import Mesh
from .._bellman.time_grid import TimeGrid
from .._error.drift_flow import blur, flowed
from .._error.truncation import Truncation
from .._problem.sampler import Columns, Sampler
from .._survey.copies import landing_on, moves
from .estimate import Estimate
from .landings import AxisTest, Landings

_SKIP = 3  # A cell whose image spans this many cells may step over a feature that they resolve.
_MOST_TESTED, _FOR_EACH_JUMP = 128, 64
_MOST_HOPS = 64  # The stops on the way to time 0 at which a feature gets cells of its own.


def transported(
    sampler: Sampler, swept: Estimate, truncation: Truncation, negligible: float
) -> list[Landings]:
    def along(i: int) -> Landings:
        test = AxisTest(sampler, swept.scheme.mesh.grid, truncation, i)
        if not test.degree:
            return Landings(0 * test.x)
        return _by_the_drift(test, swept, negligible).joined(_by_the_jumps(test, swept, negligible))

    return [along(i) for i in range(sampler.n)]


def faint_axes(sampler: Sampler, mesh: Mesh) -> list[int]:
    """List the states that the noise spreads less, over the sweep, than linear interpolation."""
    steps = 0 if mesh.is_stationary else mesh.time_grid.depth - 1
    cells = {i: np.median(np.diff(mesh.grid.box_axes[i].edges)) for i in mesh.states._moving}
    spread = sampler.spread(steps * mesh.delta)
    # A step that ends in the middle of a cell adds the variance of half a cell either way.
    return [i for i, cell in cells.items() if spread[i] < math.sqrt(steps) * cell / 2]


def _by_the_drift(test: AxisTest, swept: Estimate, negligible: float) -> Landings:
    sampler, i, time_grid = test.sampler, test.i, swept.scheme.mesh.time_grid
    if not len(suspects := _suspects(test, time_grid)):
        return Landings(0 * test.x)
    times, later = (
        time_grid.rows.t,
        [*map(swept.iterates.later, map(time_grid.row, time_grid.rows.number))],
    )
    rows, ends = test.roughest(later, times + time_grid.rows.duration, suspects, _MOST_TESTED)
    # Each sub-step lands on the grid. The first, the last and some between them are tested.
    shares = _stops(passes(sampler.model, swept.scheme.steps.substeps), len(rows))
    rows, ends = (np.tile(x, len(shares)) for x in (rows, ends))
    durations = time_grid.rows.duration[rows] * shares.ravel()
    starts, widths = _back(test, ends, test.width(ends[1 + i]), durations)
    cells = test.width(starts[1 + i])
    weight = test.chance(starts) * (2 * blur(sampler, starts, time_grid.shortest)[i] < cells)
    if not weight.any():
        return Landings(0 * test.x)

    def after(k: np.ndarray, points: Columns) -> np.ndarray:
        end = flowed(sampler, points, durations[k], test.extent)
        return end.earned + end.discount * test.read(later, rows[k], end.points)

    hidden, shown = weight * test.errors(starts, after)
    # An error that is narrower than its cell, or is squeezed until it is, reaches no node.
    earlier = np.minimum(times[rows], test.truncation.lifetime) / durations
    squeeze = earlier * np.log(test.width(ends[1 + i]) / widths)
    is_skipped = (cells > _SKIP * widths) & ~time_grid.covered[rows]
    fading = shown * (is_skipped | (squeeze > math.log(_SKIP)))
    errors = test.profile(starts, hidden + fading * ~time_grid.covered[rows])
    if not len(top := np.flatnonzero(hidden + fading > negligible)):
        return Landings(errors)
    owners, places, scales = _track(test, ends[:, top], time_grid.rows.duration[rows[top]])
    return Landings(
        errors, places, ends[1 + i, top][owners], scales, (hidden + fading)[top][owners]
    )


def _by_the_jumps(test: AxisTest, swept: Estimate, negligible: float) -> Landings:
    sampler, i, time_grid = test.sampler, test.i, swept.scheme.mesh.time_grid
    if not len(moving := np.flatnonzero(sampler.in_box.jump_move[:, i].any(axis=1))):
        return Landings(0 * test.x)
    values = [*swept.iterates.values, swept.iterates.terminal]
    times = np.append(time_grid.rows.t, (time_grid.rows.t + time_grid.rows.duration).max())
    rows, ends = test.roughest(values, times, np.arange(test.grid.shape[i]), _FOR_EACH_JUMP)
    kinds, rows, ends = moving.repeat(len(rows)), *(np.tile(x, len(moving)) for x in (rows, ends))
    sources, cells = ends[1 + i], test.width(ends[1 + i])
    pairs = landing_on(sampler, test.beside(ends, cells), np.tile(kinds, 2), test.extent)
    starts, widths = test.cells(pairs, cells)

    def after(k: np.ndarray, points: Columns) -> np.ndarray:
        points[1 : 1 + sampler.n] += moves(sampler, points)[kinds[k], :, np.arange(len(k))].T
        return test.read(values, rows[k], points)

    rates = sampler(starts).jump_rate[kinds, np.arange(len(kinds))]
    blurred = 2 * blur(sampler, starts, time_grid.shortest)[i] / test.width(starts[1 + i])
    weight = np.nan_to_num((rates * test.truncation.lifetime).clip(0, 1) / blurred.clip(1))
    weight *= test.chance(starts) * (test.width(starts[1 + i]) > _SKIP * widths)
    sizes = weight * test.errors(starts, after)[0] if weight.any() else weight
    lists = (x[sizes > negligible] for x in (starts[1 + i], sources, widths / cells, sizes))
    return Landings(test.profile(starts, sizes), *lists)


def _suspects(test: AxisTest, time_grid: TimeGrid) -> np.ndarray:
    """List the nodes whose features might land between nodes, without taking any step."""
    sampler, i, step = test.sampler, test.i, time_grid.longest
    if i not in sampler.model.drift_part.moves:
        return np.zeros(0, int)
    x, (first, last) = test.x[: test.grid.shape[i]], test.grid.box[i]
    growth, reach = sampler.expansion[i], abs(sampler.in_box.drift[i]).max() * step
    stretch = math.exp(min(growth * step, 50))
    starts = x + reach * np.linspace(-1, 1, 5)[:, None]
    is_skipped = stretch * test.width(starts) > _SKIP * test.width(x)
    is_skipped |= growth * test.truncation.lifetime > math.log(_SKIP)
    if is_skipped.any() and any(i in part.moves for part in sampler.model.noise_parts):
        deviation = (time_grid.shortest / (1 + 2 * growth * step)) ** 0.5
        deviation *= sampler.volatility(i, test.x)
        is_sharp = 2 * np.minimum(deviation[1:], deviation[:-1]) < np.diff(test.x)
        is_skipped &= is_sharp[first:last].any()
    return np.flatnonzero(is_skipped.any(axis=0))


def _back(
    test: AxisTest, points: Columns, widths: np.ndarray, durations: np.ndarray
) -> tuple[Columns, np.ndarray]:
    """Follow cells of these `widths` back in time. Return their places and their widths."""
    pairs = flowed(test.sampler, test.beside(points, widths), -np.tile(durations, 2), test.extent)
    return test.cells(pairs.points, widths)


def _stops(count: int, points: int) -> np.ndarray:
    """Choose some of `count` passes for each point, as rows of shares of the decision."""
    between = np.random.default_rng(0).integers(1, count + 1, points)
    return np.stack([np.full(points, count), np.ones(points), between][:count]) / count


def _track(test: AxisTest, points: Columns, durations: np.ndarray) -> tuple[np.ndarray, ...]:
    """Follow features back for a decision, or to time 0 if no action changes their way.

    Return, for each place that one must be resolved at, its number, the place and its scale there.
    """
    sampler, i, own = test.sampler, test.i, test.width(points[1 + test.i])
    span, step = min(points[0].max(), test.truncation.lifetime), durations.max()
    decisions = 1 if sampler.is_steered else max(round(span / step), 1)
    stride = math.ceil(decisions / _MOST_HOPS)
    # Sub-steps may stop anywhere on the way, and so may the decisions within a long stride.
    is_unbroken = stride > 1 or passes(sampler.model, 2) > 1
    found, widths = [], own
    for _ in range(0, decisions, stride):
        before, wider = points[1 + i], widths
        points, widths = _back(test, points, widths, np.minimum(points[0], stride * durations))
        found.append((np.arange(len(own)), points[1 + i], widths / own))
        if is_unbroken:
            k, node = np.nonzero((test.x - before[:, None]) * (test.x - points[1 + i, :, None]) < 0)
            share = (test.x[node] - before[k]) / (points[1 + i] - before)[k]
            found.append((k, test.x[node], (wider[k] + share * (widths - wider)[k]) / own[k]))
    return tuple(map(np.concatenate, zip(*found, strict=True)))

"""Features of V that the drift or a jump takes between the nodes, where no difference shows them.

With little noise, a step moves a narrow peak back along the drift, perhaps into wider cells. Where
the drift draws paths apart, it also narrows the peak. A jump makes a copy of it, a jump away.
"""

import math

import numpy as np

from .._bellman.scheme import Mesh
from .._bellman.sweep import Iterates
from .._bellman.time_grid import TimeGrid
from .._error.drift_flow import flowed, spreads
from .._error.truncation import Truncation
from .._problem.sampler import Columns, Sampler
from .._survey.copies import landing_on, moves
from .landings import AxisTest, Landings

_SKIP = 3  # A cell whose image spans this many cells may step over a feature that they resolve.
_MOST_TESTED, _FOR_EACH_JUMP = 128, 64
_MOST_HOPS = 64  # The stops on the way to time 0 at which a feature gets cells of its own.


def transported(
    sampler: Sampler, mesh: Mesh, iterates: Iterates, truncation: Truncation, negligible: float
) -> list[Landings]:
    def along(i: int) -> Landings:
        test = AxisTest(sampler, mesh.grid, truncation, i)
        if not test.degree:
            return Landings(0 * test.x)
        given = test, mesh.time_grid, iterates, negligible
        return _by_the_drift(*given).joined(_by_the_jumps(*given))

    return [along(i) for i in range(sampler.n)]


def faint_axes(sampler: Sampler, mesh: Mesh) -> list[int]:
    """List the states that the noise spreads less, over the sweep, than linear interpolation."""
    steps = 0 if mesh.is_stationary else mesh.time_grid.depth - 1
    cells = {i: np.median(np.diff(mesh.grid.box_axes[i].edges)) for i in mesh.states._moving}
    spread = sampler.spread(steps * mesh.delta)
    # A step that ends in the middle of a cell adds the variance of half a cell either way.
    return [i for i, cell in cells.items() if spread[i] < math.sqrt(steps) * cell / 2]


def _by_the_drift(
    test: AxisTest, time_grid: TimeGrid, iterates: Iterates, negligible: float
) -> Landings:
    sampler, i, (_, times, durations, _) = test.sampler, test.i, time_grid.rows
    if not len(suspects := _suspects(test, time_grid)):
        return Landings(0 * test.x)
    later = [iterates.later(time_grid.row(k)) for k in range(time_grid.size)]
    rows, ends = test.roughest(later, times + durations, suspects, _MOST_TESTED)
    starts, widths = _back(test, ends, test.width(ends[1 + i]), durations[rows])
    cells = test.width(starts[1 + i])
    weight = test.chance(starts) * (2 * spreads(sampler, starts, time_grid.shortest)[i] < cells)
    if not weight.any():
        return Landings(0 * test.x)

    def after(k: np.ndarray, points: Columns) -> np.ndarray:
        end = flowed(sampler, points, durations[rows[k]], test.extent)
        return end.earned + end.discount * test.read(later, rows[k], end.points)

    hidden, shown = weight * test.errors(starts, after)
    # An error that is narrower than its cell, or is squeezed until it is, reaches no node.
    earlier = np.minimum(times[rows], test.truncation.lifetime) / time_grid.longest
    squeeze = earlier * np.log(test.width(ends[1 + i]) / widths)
    fading = shown * ((cells > _SKIP * widths) | (squeeze > math.log(_SKIP)))
    top = hidden + fading > negligible
    places, widths = _followed(test, starts[:, top], widths[top], time_grid.longest)
    sources, sizes = (np.resize(x[top], len(places)) for x in (ends[1 + i], hidden + fading))
    errors = test.profile(starts, hidden + fading * ~time_grid.covered[rows])
    return Landings(errors, places, sources, widths / test.width(sources), sizes)


def _by_the_jumps(
    test: AxisTest, time_grid: TimeGrid, iterates: Iterates, negligible: float
) -> Landings:
    sampler, i = test.sampler, test.i
    if not len(moving := np.flatnonzero(sampler.in_box.jump_move[:, i].any(axis=1))):
        return Landings(0 * test.x)
    values = [*iterates.values, iterates.terminal]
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
    blurred = 2 * spreads(sampler, starts, time_grid.shortest)[i] / test.width(starts[1 + i])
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
    x, (low, high) = test.x[: test.grid.shape[i]], test.truncation.box[:, i]
    growth, reach = sampler.expansion[i], abs(sampler.in_box.drift[i]).max() * step
    stretch = math.exp(min(growth * step, 50))
    starts = (x + reach * np.linspace(-1, 1, 5)[:, None]).clip(low, high)
    is_skipped = stretch * test.width(starts) > _SKIP * test.width(x)
    is_skipped |= growth * test.truncation.lifetime > math.log(_SKIP)
    is_skipped &= abs(x - x.clip(low, high)) <= stretch * reach
    if is_skipped.any() and any(i in part.moves for part in sampler.model.noise_parts):
        blur = (time_grid.shortest / (1 + 2 * growth * step)) ** 0.5
        blur *= sampler.volatility(i, test.x)
        is_sharp = 2 * np.minimum(blur[1:], blur[:-1]) < np.diff(test.x)
        is_sharp &= (low < test.x[1:]) & (test.x[:-1] < high)
        is_skipped &= is_sharp.any()
    return np.flatnonzero(is_skipped.any(axis=0))


def _back(
    test: AxisTest, points: Columns, widths: np.ndarray, durations: np.ndarray
) -> tuple[Columns, np.ndarray]:
    """Follow cells of these `widths` back in time. Return their places and their widths."""
    pairs = flowed(test.sampler, test.beside(points, widths), -np.tile(durations, 2), test.extent)
    return test.cells(pairs.points, widths)


def _followed(test: AxisTest, points: Columns, widths: np.ndarray, step: float) -> np.ndarray:
    """List the places and the widths of features, as far back as no action changes them."""
    found = [(points[1 + test.i], widths)]
    span = min(points[0].max(initial=0), test.truncation.lifetime)
    decisions = round(span / step) if span and not test.sampler.is_steered else 0
    stride = math.ceil(decisions / _MOST_HOPS) or 1
    for _ in range(0, decisions, stride):
        points, widths = _back(test, points, widths, np.minimum(points[0], stride * step))
        found.append((points[1 + test.i], widths))
    return np.hstack(found)

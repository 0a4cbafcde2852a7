"""The kinks, discontinuities and spikes of the user's functions, found before a grid is laid.

Grids that all step over a spike agree with each other, and so do grids that share the node beside a
kink. So the functions are sampled along lines, far more densely than any grid would sample them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float
from scipy import ndimage

from .._arrays import floats, rounding
from .._batching import map_product
from .._error.escape import Scales
from .._problem.sampler import Columns, Sampler
from .._problem.sets import Discrete
from .._problem.tracing import Traced
from .._spaces.axis import Axis

_MOST_BREAKS, _MOST_GAPS, _ZOOM = 64, 12, 64
_MOST_DATES, _MOMENT = 2048, 2e-5  # _MOMENT is a share of the horizon.
# What changes the value by less than this share of eps is ignored.
_NEGLIGIBLE = 0.01
_DOMAIN_SAMPLES, _CELLS_IN_A_PIECE = 2**18, 8


class Features(NamedTuple):
    places: np.ndarray  # Where a function varies in a way that a coarser sample missed.
    widths: np.ndarray  # The cell width that resolves each of the places.
    kinks: np.ndarray
    # The two sides of each discontinuity. The function is larger on the first side.
    jumps: Float[np.ndarray, "count 2"]


NO_FEATURES = Features(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros((0, 2)))


def features_along(
    sampler: Sampler,
    scales: Scales,
    row: int,
    nodes: np.ndarray,
    chance: np.ndarray,
    reach: Float[np.ndarray, "2 n"],
    eps: float,
) -> Features:
    """Find the features of the user's functions along one axis.

    `row` is 0 for the time, or 1 plus the index of a state. The samples are spaced like the
    `nodes`. Half the sampled lines go through the box, and half through the whole region within
    `reach` of the process. Further lines pass close to the numerical constants in the functions.
    """
    problem = sampler.problem
    choices = len(problem.actions.values) if isinstance(problem.actions, Discrete) else 2
    others = sampler.n - (row > 0) + (row > 0 and sampler.model.reads_time)
    lines = max(16, choices) if others or choices > 2 else 4 if choices > 1 else 1
    through, count = sampler.draw(lines), 2048 if lines > 4 else 4096
    for i, ends in enumerate(zip(problem.states.low, problem.states.high, strict=True)):
        through[1 + i, lines // 2 :] = np.interp(through[1 + i, lines // 2 :], ends, reach[:, i])
    sites = np.arange(lines)
    if others:
        further, labels = _lines_by_numbers(sampler, row, reach)
        through, sites = np.hstack([through, further]), np.append(sites, lines + labels)
    if isinstance(problem.actions, Discrete):
        lines = through.shape[1]
        through[1 + sampler.n :] = np.resize(problem.actions.values, (lines, problem.actions.dim)).T
    share = np.linspace(0, len(nodes) - 1, count + 1)[:-1]
    x, weight = (np.interp(share, np.arange(len(nodes)), y) for y in (nodes, chance))
    x = floats(x).astype(float)

    def sampled(through: Columns, x: np.ndarray) -> np.ndarray:
        points = np.repeat(through[:, :, None], x.shape[-1], axis=2)
        points[row] = x
        return _entries(sampler, scales, points.reshape(len(points), -1)).reshape(
            -1, *points.shape[1:]
        )

    f, (keep,) = sampled(through, x), np.nonzero(np.append(True, np.diff(x) > 0))
    entries, on_line = np.nonzero(f.max(axis=2) > f.min(axis=2))
    f, x, least = f[entries, on_line][:, keep], x[keep], _NEGLIGIBLE * eps / weight[keep]
    noise = 16 * rounding() * (abs(f) + abs(x) * abs(np.gradient(f, axis=1)) / np.gradient(x))

    owners, cells = _isolated_bends(x, f, noise, least)
    # A break whose position depends on the other coordinates cannot be given a node.
    pairs = np.unique([cells, sites[on_line[owners]]], axis=1)
    first, seen = np.unique(cells, return_index=True)[1], np.unique_counts(pairs[0]).counts
    first = first[seen >= min(lines, 2)][:_MOST_BREAKS]
    kinks, jumps = np.zeros(0), np.zeros((0, 2))
    if len(first):
        owners, cells = owners[first], cells[first]

        def near(x: np.ndarray) -> np.ndarray:
            return sampled(through[:, on_line[owners]], x)[entries[owners], np.arange(len(x))]

        kinks, jumps = _located(near, x[cells - 1], x[cells + 2])
    places, widths = _surprises(x, f, noise, least)
    if row == 0:
        dates = _brief_events(sampler, functools.partial(sampled, through), jumps.ravel(), eps)
        places, kinks = np.append(places, dates), np.append(kinks, dates)
        widths = np.append(widths, np.full(len(dates), _MOMENT * problem.horizon))
    return Features(places, widths, kinks, jumps)


def jumps_in_time(sampler: Sampler, eps: float) -> tuple[float, ...]:
    """Find the first moment after each discontinuity in time, for piecewise-constant control."""
    if not sampler.model.step_reads_time:
        return ()
    box = sampler.problem.states
    nodes, reach = np.array([0, sampler.problem.horizon]), np.stack([box.low, box.high])
    found = features_along(sampler, Scales.of(sampler), 0, nodes, np.ones(2), reach, eps)
    return tuple(np.unique(found.jumps.max(axis=1)).tolist())


def pieces_of_domain(
    sampler: Sampler, nodes: Sequence[np.ndarray]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find, for each state, places and cell widths that resolve the domain's pieces and holes.

    The pieces are the connected components of a fine sample, which is spaced like the `nodes`.
    """
    states, domain = sampler.problem.states, sampler.model.domain
    assert domain is not None
    count = round(_DOMAIN_SAMPLES ** (1 / (len(states._moving) or 1)))
    lines = [
        np.interp(np.linspace(0, len(x) - 1, count), np.arange(len(x)), x)
        if i in states._moving
        else x
        for i, x in enumerate(nodes)
    ]
    inside = map_product(Partial(_of_stack, domain), [floats(x) for x in lines]) > 0
    links = ndimage.generate_binary_structure(inside.ndim, inside.ndim)
    pieces = [
        k for x in (inside, ~inside) for k in ndimage.find_objects(ndimage.label(x, links)[0])
    ]
    found = []
    for i, x in enumerate(lines):
        ends = x.take([[k[i].start - 1, k[i].stop] for k in pieces], mode="clip")
        found.append((ends.ravel(), np.diff(ends).repeat(2) / _CELLS_IN_A_PIECE))
    return found


def _of_stack(function: Traced, *s: jax.Array) -> jax.Array:
    return function(jax.numpy.stack(s))


def _brief_events(
    sampler: Sampler, sampled: Callable[[np.ndarray], np.ndarray], known: np.ndarray, eps: float
) -> np.ndarray:
    """Find discontinuities in time that are not yet `known`, by trying the functions' constants.

    No sampling would hit an exercise date that is written as `t == 0.3`.
    """
    horizon, dates = sampler.problem.horizon, _numbers(sampler)
    moment = _MOMENT * horizon
    dates = dates[(2 * moment < dates) & (dates < horizon - 2 * moment)][:_MOST_DATES]
    dates = dates[abs(dates[:, None] - known).min(axis=1, initial=np.inf) > moment]
    if not len(dates):
        return dates
    f = sampled((dates[:, None] + moment * np.arange(-2, 3)).ravel())
    steps = abs(np.diff(f.reshape(-1, len(dates), 5)))
    inner, outer = steps[..., 1:3].max(axis=2), steps[..., ::3].min(axis=2)
    least = _NEGLIGIBLE * eps + 64 * rounding() * abs(f).max(axis=2).reshape(-1, 1)
    return dates[(inner > 8 * outer + least).any(axis=0)].astype(float)


def _lines_by_numbers(sampler: Sampler, row: int, reach: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Place two lines in each of the shortest gaps between the functions' numerical constants.

    A narrow window would lie in such a gap. Returns a point on each line, and labels that are equal
    for lines that nearly coincide.
    """
    numbers, found = _numbers(sampler), sampler.draw(2 * _MOST_GAPS)
    nearest: list[np.ndarray] = []
    last = sampler.problem.horizon if sampler.model.reads_time else 0.0
    for i, (low, high) in enumerate([(0, last), *reach.T]):
        x = np.unique([low, high, *numbers[(low < numbers) & (numbers < high)]])
        if i != row and len(x) > 2:
            k = np.argsort(np.diff(x))[:_MOST_GAPS]
            found[i] = np.resize(x[k, None] + np.diff(x)[k, None] * [1e-3, 0.999], found.shape[1])
            nearest.append(np.resize(k[:, None] + [0, 1], found.shape[1]))
        elif i != row and high > low:
            nearest.append(np.arange(found.shape[1]))
    return found, np.unique(nearest, axis=1, return_inverse=True)[1].ravel()


def _numbers(sampler: Sampler) -> np.ndarray:
    leaves = jax.tree.leaves(sampler.model, lambda x: isinstance(x, Traced))
    return np.unique(floats(np.concatenate([x.numbers for x in leaves if isinstance(x, Traced)])))


def _entries(
    sampler: Sampler, scales: Scales, points: Columns
) -> Float[np.ndarray, "entries count"]:
    """Evaluate the user's functions, each scaled by the rough sensitivity of the value to it."""
    found, box = sampler(points), sampler.problem.states
    slope = (scales.value / (box.high - box.low))[:, None]
    noise = slope[..., None] * scales.lifetime**0.5 * found.diffusion
    rows = [
        found.terminal[None],
        found.stopping,
        found.exit_value,
        noise.reshape(-1, points.shape[1]),
    ]
    rows += [
        scales.lifetime * x
        for x in (found.reward[None], slope * found.drift, scales.value * found.discount)
    ]
    often = scales.lifetime * sampler.in_box.jump_rate.mean(axis=1, keepdims=True)
    rows.append(scales.lifetime * scales.value * found.jump_rate)
    rows += [often * found.jump_reward, found.intervention_reward]
    for count, move in ((often[..., None], found.jump_move), (1, found.intervention_move)):
        rows.append(
            (count * slope * (points[1 : 1 + sampler.n] + move)).reshape(-1, points.shape[1])
        )
    rows.append(scales.value * sampler.is_feasible(points)[None])
    return np.nan_to_num(np.concatenate(rows, dtype=float), posinf=0, neginf=0)


def _isolated_bends(
    x: np.ndarray, f: np.ndarray, noise: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows of `f` and the cells in which the slope changes far more than nearby."""
    gaps = np.diff(x)
    bends = abs(np.diff(np.diff(f) / gaps))
    pairs = (bends[:, 1:] + bends[:, :-1]) * gaps[1:-1]  # Sums over both ends of each cell.
    own, inner = pairs[:, 3:-3], slice(4, -5)
    is_peak = (own >= pairs[:, 2:-4]) & (own > pairs[:, 4:-2])
    is_alone = own > 8 * np.maximum(pairs[:, :-6], pairs[:, 6:]) + noise[:, inner]
    rows, cells = np.nonzero(is_peak & is_alone & (32 * own > least[inner]))
    return rows, cells + 4


def _located(
    near: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Locate the kinks and discontinuities in the brackets [low, high], by repeated zooming."""
    each, rises = np.arange(len(low)), []
    for _ in range(3 if rounding() > 1e-10 else 7):
        x = floats(np.linspace(low, high, _ZOOM, axis=1)).astype(float)
        f = near(x)
        steps = np.diff(f)
        # Samples that round to one number would look like a bend.
        trend = np.median(steps, axis=1, keepdims=True)
        rises.append(abs(steps - trend).max(axis=1))
        k = abs(np.diff(steps)).argmax(axis=1) + 1
        low, high = x[each, k - 1], x[each, k + 1]
    is_jump = rises[-1] > np.maximum(rises[0] / 2, 64 * rounding() * abs(f).max(axis=1))
    cell = abs(steps).argmax(axis=1)
    sides = np.column_stack([x[each, cell], x[each, cell + 1]])
    sides = np.where((steps[each, cell] > 0)[:, None], sides[:, ::-1], sides)
    return np.unique(x[each, k][~is_jump]), sides[is_jump]


def _surprises(
    x: np.ndarray, f: np.ndarray, noise: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the places where a finer sample reveals new detail, and cell widths that resolve it.

    The test uses hierarchical surpluses: what each halving of the spacing adds to the cubic
    interpolant of the coarser sample. Surpluses fall where `f` is smooth and do not rise at a kink
    or a discontinuity, so a rise marks a spike.
    """
    places, widths, coarser = [np.zeros(0)], [np.zeros(0)], None
    for level in range(4, len(x).bit_length()):
        step = 2 ** (len(x).bit_length() - 1 - level)
        known, new = slice(None, None, 2 * step), slice(step, len(x) - step, 2 * step)
        first, weights = Axis(x[known], None, 3).locate(x[new])
        guess = sum(w * f[:, known][:, first + j] for j, w in enumerate(weights))
        surplus = abs(f[:, new] - guess)
        if coarser is not None:
            expected = coarser.repeat(2, axis=1).take(np.arange(surplus.shape[1]), 1, mode="clip")
            (found,) = np.nonzero((surplus > 2 * expected + noise[:, new] + least[new]).any(axis=0))
            places.append(x[new][found])
            widths.append((x[new][found] - x[known][found]) / 2)
        coarser = ndimage.maximum_filter1d(surplus, 5, axis=1)
    return np.concatenate(places), np.concatenate(widths)

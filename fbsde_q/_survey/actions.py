"""What an even scan of the actions would miss: narrow peaks, thin feasible sets and special values.

A fixed cost of acting, such as `a != 0`, makes one single action better than all its neighbours.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._problem.choices import MOST_BLOCKS, Choices
from .._problem.sampler import Columns, Sampler
from .features import NEGLIGIBLE, Features, action_spans, survey_of, time_span, witnesses_of
from .lines import Span
from .parts import parts_of, sampled
from .pieces import pieces_of
from .scales import Scales

_MOST_CANDIDATE_BLOCKS, _LINES = 16, 64
_WIDE = 10  # A cell of so many units may hold all the actions that matter.
_OVERSTATED = 4  # The most by which halving overstates the width of a window.
_HALVINGS = 20  # Of a first cell of the scan, in search of a peak's width.


class Scan(NamedTuple):
    """The scan that finds every peak in the action."""

    # The features that have a fixed place in the action get points of their own.
    candidates: Float[np.ndarray, "few continuous tries"] | None = None
    blocks: int = 1  # With the candidates. A peak that moves with the state needs many.
    missed: float = 0.0  # The effect on V of the moving peaks that are too narrow for any scan.
    is_bounded: bool = True
    pieces: Float[np.ndarray, "count 2 continuous"] | None = None  # Each is climbed apart.


def scan_of(sampler: Sampler, scales: Scales, eps: float) -> Scan:
    if not (spans := action_spans(sampler, eps)):
        return Scan()
    choices, parts = Choices.of(sampler.problem.actions), parts_of(sampler, scales)
    fixed = survey_of(sampler, scales, spans, parts, is_separate=True)
    marks = _marks(sampler, scales, spans, fixed.features)
    candidates = _candidates(choices, [*map(np.union1d, marks, _decades(choices))])
    kept = candidates[:_MOST_CANDIDATE_BLOCKS]

    # The search follows the edge of a feasible set itself, but cannot cross a gap in that set.
    parts = [x for x in parts if x.actions and x.name != "feasible"]
    witnesses, is_bounded = witnesses_of(sampler, scales, _with_states(sampler, spans, eps), parts)
    witnesses = np.hstack([witnesses, _detached(sampler, scales, spans, eps)])
    heights, widths = _peaks(sampler, scales, choices, spans, witnesses)
    needed = 1 / widths.prod(axis=0)
    is_scanned = needed <= MOST_BLOCKS // 2 - len(kept)
    return Scan(
        kept if len(kept) else None,
        len(kept) + int(needed.max(initial=1, where=is_scanned & (heights > NEGLIGIBLE * eps))),
        float(heights.max(initial=0, where=~is_scanned)),
        fixed.is_bounded and is_bounded and len(kept) == len(candidates),
        pieces_of(sampler, scales, spans, fixed.features),
    )


def feasible_windows(sampler: Sampler, eps: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find along each action the `pieces` between the places where `feasible` changes."""
    scales, spans = Scales.of(sampler), action_spans(sampler, eps)
    parts = [x for x in parts_of(sampler, scales) if x.name == "feasible"]
    features = survey_of(sampler, scales, spans, parts, is_separate=True).features
    return [x._replace(switches=np.sort(x.jumps)).pieces for x in features[1 + sampler.n :]]


def feasible_bands(
    sampler: Sampler, spans: list[Span], eps: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find along each state the `pieces` between the places where the feasible set changes at once.

    A window of actions that moves with the state is no such band, however thin.
    """
    scales = Scales.of(sampler)
    times = [time_span(scales.horizon, eps)] if sampler.model.decision_reads_time else []
    parts = [
        x._replace(ignores_others=True) for x in parts_of(sampler, scales) if x.name == "feasible"
    ]
    features = survey_of(sampler, scales, [*times, *spans], parts).features[1 : 1 + sampler.n]
    return [x._replace(switches=np.sort(x.jumps)).pieces for x in features]


def moving_windows(sampler: Sampler, eps: float) -> np.ndarray:
    """Find the cells that meet each detached piece of the feasible set, wherever that moves.

    Each is a share of the axis of a continuous action. With no such piece, the result is empty.
    """
    if sampler.model.feasible is None or not (spans := action_spans(sampler, eps)):
        return np.zeros(0)
    scales, choices = Scales.of(sampler), Choices.of(sampler.problem.actions)
    if not (points := _detached(sampler, scales, spans, eps)).size:
        return np.zeros(0)
    widths = _peaks(sampler, scales, choices, spans, points)[1].min(axis=1)
    return widths / (len(np.unique(choices.blocks[0, 0])) - 1) / _OVERSTATED


def _with_states(sampler: Sampler, spans: list[Span], eps: float) -> list[Span]:
    """Put the spans of the time and of the box before those of the actions."""
    box, least = sampler.problem.states, spans[0].least[:2]
    others = [time_span(sampler.problem.horizon, eps)] if sampler.model.reads_time else []
    others += [Span(1 + i, np.array([box.low[i], box.high[i]]), least) for i in box._moving]
    return [*others, *spans]


def _detached(sampler: Sampler, scales: Scales, spans: list[Span], eps: float) -> Columns:
    """Find points in thin pieces of the feasible set, from which a gap leads to another piece."""
    parts = [x for x in parts_of(sampler, scales) if x.name == "feasible"]
    points = witnesses_of(sampler, scales, _with_states(sampler, spans, eps), parts)[0]
    is_detached = np.zeros(points.shape[1], bool)
    for span, way in itertools.product(spans if points.size else (), (-1, 1)):
        x = np.interp(
            np.linspace(0, len(span.nodes) - 1, _LINES), range(len(span.nodes)), span.nodes
        )
        lines = np.repeat(points[..., None], _LINES, axis=2)
        lines[span.row] = x = x[::way]
        is_allowed = sampler.is_feasible(lines).reshape(-1, _LINES)
        is_gap = ~is_allowed & (way * (x - points[span.row, :, None]) > 0)
        is_detached |= (is_allowed & np.maximum.accumulate(is_gap, axis=1)).any(axis=1)
    return points[:, is_detached & sampler.is_feasible(points)] if points.size else points


def _marks(
    sampler: Sampler, scales: Scales, spans: list[Span], features: tuple[Features, ...]
) -> list[np.ndarray]:
    """List both sides of each discontinuity, and each switch or narrow place that is an extremum.

    A function that is steep but monotone, as at a pole, hides nothing from a local search.
    """
    rough = [floats(np.append(features[x.row].centres, features[x.row].pieces[0])) for x in spans]
    lines, rng, marks = sampler.draw(_LINES, on_faces=0.1), np.random.default_rng(0), []
    for span, x in zip(spans, rough, strict=True):
        if len(x):  # A feature may show only where another action is special too.
            lines[span.row, _LINES // 4 :] = rng.choice(x, _LINES - _LINES // 4)
    for span, own in zip(spans, rough, strict=True):
        x = np.union1d(span.nodes, own)
        if len(own):
            points = np.repeat(lines[..., None], len(x), axis=2)
            points[span.row] = x
            f = sampled(sampler, scales, points)
            ways = np.sign(np.diff(f[np.ptp(f, axis=2) > span.least.min()]))
            own = np.intersect1d(own, x[1:-1][(ways[:, 1:] * ways[:, :-1] < 0).any(axis=0)])
        marks.append(np.union1d(features[span.row].jumps, own))
    return marks


def _decades(choices: Choices) -> Iterator[np.ndarray]:
    """List each action's powers of ten, in its units, if they fall within one cell of the scan."""
    for x, unit in zip(map(np.unique, choices.blocks[0]), choices.units, strict=True):
        idle = np.clip(0, x[0], x[-1])
        cell = np.diff(x)[np.searchsorted(x[1:-1], idle)]
        steps = unit * 10.0 ** np.arange(-2, np.log10(cell / unit)) if cell > _WIDE * unit else []
        places = idle + np.outer([-1, 1], steps)
        yield places[(x[0] < places) & (places < x[-1])]


def _candidates(choices: Choices, marks: list[np.ndarray]) -> Float[np.ndarray, "few moving tries"]:
    """Group in blocks the points that the `marks` add to the lattice of the scan's first block."""
    first = np.asarray(choices.blocks[0])
    lattice = np.array([*itertools.product(*map(np.union1d, first, marks))])
    points = lattice[np.any([*map(np.isin, lattice.T, marks)], axis=0)]
    shape = -(-len(points) // first.shape[1]), *first.shape[::-1]
    return np.resize(np.random.default_rng(0).permutation(points), shape).swapaxes(1, 2)


def _peaks(
    sampler: Sampler, scales: Scales, choices: Choices, spans: list[Span], witnesses: Columns
) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "continuous count"]]:
    """Measure the height of the peak at each witness, and its widths in cells of a first scan.

    A height is how far a function lies outside its values at some distance on either side. The
    peak's width is twice the least distance that leaves half of the height.
    """
    heights, widths = np.zeros(witnesses.shape[1]), np.ones((len(spans), witnesses.shape[1]))
    shares = 0.5 ** np.arange(_HALVINGS)
    for j, span in enumerate(spans if witnesses.size else ()):
        x = np.unique(np.asarray(choices.blocks)[:, j])
        rank, cells = np.linspace(0, 1, len(x)), len(np.unique(choices.blocks[0, j])) - 1
        moves = np.outer([0, -1, 1], shares / cells)[..., None]
        points = np.tile(witnesses[:, None, None], (1, *moves.shape))
        points[span.row] = np.interp(np.interp(witnesses[span.row], x, rank) + moves, rank, x)
        own, *beside = np.moveaxis(sampled(sampler, scales, points), 1, 0)
        height = np.maximum(own - np.maximum(*beside), np.minimum(*beside) - own).max(axis=0)
        width = 2 * np.where(height >= height.max(axis=0) / 2, shares[:, None], 1).min(axis=0)
        matters = height.max(axis=0) > span.least.min()
        heights = np.maximum(heights, 2 * height.max(axis=0) * matters)
        widths[j] = np.where(matters, np.minimum(width, 1), 1)
    return heights, widths

"""The kinks, discontinuities and spikes of the user's functions, found before a grid is laid.

Grids that all step over a spike agree with each other, and so do grids that share the node beside a
kink. Interval arithmetic finds each place where a function may have one. The compiled functions are
then evaluated there, since most switches of a table or of a special function leave no trace.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._problem.choices import LARGEST_ACTION
from .._problem.sampler import BATCH, Columns, Sampler
from .._problem.sets import Box
from .breaks import POINTS, breaks
from .enclosure import Unbounded
from .hidden import hidden, witnesses_in
from .lines import CELLS_IN_A_FEATURE, Found, Span, bisected, merged
from .parts import OTHER, Part, bit, parts_of
from .sampling import by_samples
from .scales import Scales

# What changes the value by less than this share of eps is ignored.
NEGLIGIBLE = 0.01
_FEWEST_LINES = 16
_ALL_BITS = ~np.uint64(0)
_TIME_CELLS, _ACTION_CELLS = 8, 4
# The functions that act at the decision times only, if there are any.
_AT_DECISIONS = "stopping", "feasible"


class Features(NamedTuple):
    """What the survey has found along one axis."""

    places: np.ndarray  # Where a function has a narrow feature.
    widths: np.ndarray  # The cell width that resolves each of the places.
    kinks: np.ndarray
    # The two sides of each discontinuity. The function is larger on the first side.
    jumps: Float[np.ndarray, "count 2"]
    switches: Float[np.ndarray, "count 2"]  # The brackets of all switches, with or without a trace.
    is_bounded: bool = True  # False if some function was only sampled along this axis.

    @property
    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """List the `places` and `widths`, and those of the window between each two switches."""
        low, high = self.switches[:-1, 1], self.switches[1:, 0]
        widths = (high - low) / CELLS_IN_A_FEATURE
        return np.append(self.places, (low + high) / 2), np.append(self.widths, widths)

    @property
    def centres(self) -> np.ndarray:
        """List a point for each switch. At zero, floats are too dense for its bracket's middle."""
        low, high = self.switches.T
        return np.where(low * high > 0, (low + high) / 2, 0)


NO_FEATURES = Features(*np.zeros((3, 0)), *np.zeros((2, 0, 2)))  # type: ignore[call-arg]


class Survey(NamedTuple):
    features: tuple[Features, ...]  # Along the time, each state, and then each action.
    witnesses: Columns  # A point in each small feature that depends on several axes at once.

    @property
    def is_bounded(self) -> bool:
        return all(x.is_bounded for x in self.features)


def features_of(sampler: Sampler, scales: Scales, spans: Sequence[Span]) -> tuple[Features, ...]:
    """Find the features along the time, and then along each state. Only `spans` are searched."""
    return survey_of(sampler, scales, spans, parts_of(sampler, scales)).features[: 1 + sampler.n]


def may_be_rough(sampler: Sampler, spans: Sequence[Span], states: Iterable[int]) -> bool:
    """Tell quickly whether a survey of the `spans` could find anything along the `states`."""
    scales, wanted = Scales.of(sampler), sum({bit(1 + i) for i in states}, np.uint64(0))
    ends = _ends(sampler, scales, spans)
    try:
        return any(_rough_spans(sampler, x, ends, spans, wanted) for x in parts_of(sampler, scales))
    except Unbounded:
        return True


def survey_of(
    sampler: Sampler,
    scales: Scales,
    spans: Sequence[Span],
    parts: Sequence[Part],
    is_separate: bool = False,
) -> Survey:
    """Search the `spans` of some functions, and tell their kinks from their discontinuities.

    If the search `is_separate`, it finds only the features that depend on one axis alone.
    """
    ends = _ends(sampler, scales, spans)
    each: dict[int, list[Found]] = {x.row: [] for x in spans}
    witnesses, is_bounded = [sampler.draw(0)], True
    for part in parts:
        try:
            if not (own := _rough_spans(sampler, part, ends, spans)):
                continue
            if part.name != "domain":  # The scheme finds the edge of a domain itself.
                for row, findings in _along_each_axis(sampler, part, ends, own):
                    each[row].append(findings)
            if not is_separate:
                by_row, points = hidden(part, sampler.problem.states, ends, own)
                witnesses.append(_as_columns(sampler, part, points))
                for row, findings in by_row.items():
                    each[row].append(findings)
        except Unbounded:
            is_bounded = False
    by_row = {row: Found.joined(x) for row, x in each.items()}
    brackets = {row: merged(x.brackets) for row, x in by_row.items()}
    features = [NO_FEATURES] * len(ends.T)
    for span in spans:
        findings = by_row[span.row]
        if not (is_bounded and findings.is_complete):
            through = _lines(sampler, ends, brackets, _FEWEST_LINES)
            findings = Found.joined([findings, by_samples(sampler, scales, span, through)])
        kinks, jumps = NO_FEATURES.kinks, NO_FEATURES.jumps
        if len(switches := merged(findings.brackets)):
            count = max(BATCH // POINTS // len(switches), _FEWEST_LINES)
            through = _lines(sampler, ends, brackets, count)
            kinks, jumps = breaks(sampler, scales, span, switches, through)
        narrow = findings.places, findings.widths
        features[span.row] = Features(*narrow, kinks, jumps, switches, findings.is_complete)
    return Survey(tuple(features), np.hstack(witnesses))


def witnesses_of(
    sampler: Sampler, scales: Scales, spans: Sequence[Span], parts: Sequence[Part]
) -> tuple[Columns, bool]:
    """Find only the witnesses of `survey_of`, and tell whether the search was complete."""
    ends, witnesses, is_bounded = _ends(sampler, scales, spans), [sampler.draw(0)], True
    for part in parts:
        try:
            if own := _rough_spans(sampler, part, ends, spans):
                points, is_complete = witnesses_in(part, sampler.problem.states, ends, own)
                witnesses.append(_as_columns(sampler, part, points))
                is_bounded &= is_complete
        except Unbounded:
            is_bounded = False
    return np.hstack(witnesses), is_bounded


def time_span(horizon: float, eps: float) -> Span:
    nodes = np.linspace(0, horizon, _TIME_CELLS + 1)
    return Span(0, nodes, np.full(len(nodes), NEGLIGIBLE * eps))


def action_spans(sampler: Sampler, eps: float) -> list[Span]:
    """Return a span for each continuous action. Its cells widen toward an infinite end."""
    actions = sampler.problem.actions
    if not isinstance(actions, Box):
        return []
    unit = np.linspace(0, 1, _ACTION_CELLS + 1)
    nodes = actions._at(np.outer(unit, np.ones(actions.dim)), LARGEST_ACTION).T
    least = np.full(len(unit), NEGLIGIBLE * eps)
    return [Span(1 + sampler.n + j, nodes[j], least) for j in actions._moving]


def jumps_in_time(sampler: Sampler, eps: float) -> tuple[float, ...]:
    """Find the first moment after each discontinuity in time, for piecewise-constant control."""
    if not sampler.model.step_reads_time:
        return ()
    jumps = features_in_time(sampler, eps, _AT_DECISIONS).jumps
    return tuple(merged(np.sort(jumps))[:, 1].tolist())


def features_in_time(sampler: Sampler, eps: float, skipped: Sequence[str] = ()) -> Features:
    """Find the features that depend on the time alone, in all but the `skipped` functions."""
    scales, spans = Scales.of(sampler), [time_span(sampler.problem.horizon, eps)]
    parts = [x for x in parts_of(sampler, scales) if x.name not in skipped]
    return survey_of(sampler, scales, spans, parts, is_separate=True).features[0]


def _ends(sampler: Sampler, scales: Scales, spans: Sequence[Span]) -> Float[np.ndarray, "2 rows"]:
    """Return the ends of each span, and those of the box or of time where there is none."""
    box, last = sampler.problem.states, scales.horizon if sampler.model.reads_time else 0
    of_actions = np.zeros((2, sampler.problem.actions.dim))
    ends = np.column_stack([[0, last], [box.low, box.high], of_actions])
    for span in spans:
        ends[:, span.row] = span.nodes[[0, -1]]
    return ends


def _rough_spans(
    sampler: Sampler, part: Part, ends: np.ndarray, spans: Sequence[Span], wanted: Any = _ALL_BITS
) -> list[Span]:
    """Keep the spans that a function depends on, unless it is nearly linear over all of them.

    An operation counts as rough only if it depends on a coordinate whose bit is `wanted`.
    """
    spans = [x for x in spans if x.row <= sampler.n + part.actions]
    if part.is_polynomial or not spans:
        return []
    slabs, bits = part.slabs(sampler.problem.states, ends, False, [x.row for x in spans])
    whole = part.bounds(slabs, bits, lambda reads: reads & wanted > 0)
    is_rough = whole.switches | (whole.swing > 0)
    reads = np.bitwise_or.reduce(whole.reads, axis=None, where=is_rough, initial=0)
    return [x for x in spans if reads & bits[x.row] & ~OTHER]


def _along_each_axis(
    sampler: Sampler, part: Part, ends: np.ndarray, spans: Sequence[Span]
) -> Iterator[tuple[int, Found]]:
    """Search each axis for what depends on it alone, over all of the other axes at once."""
    slabs, bits = part.slabs(sampler.problem.states, ends, False, [x.row for x in spans])
    for span in spans:
        is_alone = functools.partial(np.equal, bit(span.row))
        yield span.row, bisected(part, slabs, bits, span, is_alone)


def _as_columns(sampler: Sampler, part: Part, points: np.ndarray) -> Columns:
    """Give random actions to the points of a function that takes none, and drop any mark."""
    columns, own = sampler.draw(points.shape[1]), slice(1 + sampler.n + part.actions)
    columns[own] = points[own]
    return columns


def _lines(
    sampler: Sampler, ends: np.ndarray, brackets: dict[int, np.ndarray], count: int
) -> Columns:
    """Draw points that lie in the box, or else on the switches of each axis and between them.

    A narrow window between two switches is then as likely to be met as a wide one.
    """
    points, rng = sampler.draw(count, on_faces=0.1), np.random.default_rng(0)
    for row, own in brackets.items():
        marks = np.concatenate([ends[:1, row], own.mean(axis=1), ends[1:, row]])
        places = np.append(marks[1:-1], (marks[1:] + marks[:-1]) / 2)
        if len(own):
            points[row, count // 4 :] = rng.choice(places, count - count // 4)
    return points

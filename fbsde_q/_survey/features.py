"""The kinks, discontinuities and spikes of the user's functions, found before a grid is laid.

Grids that all step over a spike agree with each other, and so do grids that share the node beside a
kink. Interval arithmetic finds each place where a function may have one. The compiled functions are
then evaluated there, since most switches of a table or of a special function leave no trace.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._problem.sampler import BATCH, Columns, Sampler
from .._problem.sets import Box
from .breaks import POINTS, breaks
from .enclosure import Unbounded
from .hidden import hidden
from .lines import Found, Span, bisected, merged
from .parts import Part, bit, parts_of
from .sampling import by_samples
from .scales import Scales

# What changes the value by less than this share of eps is ignored.
NEGLIGIBLE = 0.01
_FEWEST_LINES = 16
_TIME_CELLS = 8
# The functions that act at the decision times only, if there are any.
_AT_DECISIONS = "stopping", "feasible"


class Features(NamedTuple):
    places: np.ndarray  # Where a function has a narrow feature.
    widths: np.ndarray  # The cell width that resolves each of the places.
    kinks: np.ndarray
    # The two sides of each discontinuity. The function is larger on the first side.
    jumps: Float[np.ndarray, "count 2"]
    is_bounded: bool = True  # False if some function was only sampled along this axis.


NO_FEATURES = Features(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros((0, 2)))


def features_of(sampler: Sampler, scales: Scales, spans: Sequence[Span]) -> tuple[Features, ...]:
    """Find the features along the time, and then along each state. Only `spans` are searched."""
    return _surveyed(sampler, scales, spans, parts_of(sampler, scales), _all_features)


def discontinuities(
    sampler: Sampler, spans: Sequence[Span], ignored: Sequence[str]
) -> list[np.ndarray]:
    """Find only the `jumps` of `features_of`, in the functions whose names are not `ignored`."""
    scales = Scales.of(sampler)
    parts = [x for x in parts_of(sampler, scales) if x.name not in ignored]
    return [x.jumps for x in _surveyed(sampler, scales, spans, parts, _switches)]


def _surveyed(
    sampler: Sampler, scales: Scales, spans: Sequence[Span], parts: Sequence[Part], search: Any
) -> tuple[Features, ...]:
    box, last = sampler.problem.states, scales.horizon if sampler.model.reads_time else 0
    ends = np.column_stack([[0, last], [box.low, box.high]])
    for span in spans:
        ends[:, span.row] = span.nodes[[0, -1]]
    each: dict[int, list[Found]] = {x.row: [] for x in spans}
    is_bounded = True
    for part in (x for x in parts if not x.is_polynomial):
        try:
            for row, findings in search(part, box, ends, spans):
                each[row].append(findings)
        except Unbounded:
            is_bounded = False
    by_row = {row: Found.joined(x) for row, x in each.items()}
    brackets = {row: merged(x.brackets) for row, x in by_row.items()}
    result = [NO_FEATURES] * (1 + sampler.n)
    for span in spans:
        findings = by_row[span.row]
        if not (is_bounded and findings.is_complete):
            through = _lines(sampler, ends, brackets, _FEWEST_LINES)
            findings = Found.joined([findings, by_samples(sampler, scales, span, through)])
        kinks, jumps = NO_FEATURES.kinks, NO_FEATURES.jumps
        if len(own := merged(findings.brackets)):
            count = max(BATCH // POINTS // len(own), _FEWEST_LINES)
            kinks, jumps = breaks(
                sampler, scales, span, own, _lines(sampler, ends, brackets, count)
            )
        result[span.row] = Features(
            findings.places, findings.widths, kinks, jumps, findings.is_complete
        )
    return tuple(result)


def time_span(horizon: float, eps: float) -> Span:
    nodes = np.linspace(0, horizon, _TIME_CELLS + 1)
    return Span(0, nodes, np.full(len(nodes), NEGLIGIBLE * eps))


def jumps_in_time(sampler: Sampler, eps: float) -> tuple[float, ...]:
    """Find the first moment after each discontinuity in time, for piecewise-constant control."""
    if not sampler.model.step_reads_time:
        return ()
    jumps = discontinuities(sampler, [time_span(sampler.problem.horizon, eps)], _AT_DECISIONS)[0]
    return tuple(merged(np.sort(jumps))[:, 1].tolist())


def _switches(
    part: Part, box: Box, ends: np.ndarray, spans: Sequence[Span]
) -> Iterator[tuple[int, Found]]:
    """Search a function that has a switch, for what depends on one axis alone."""
    if part.bounds(
        *part.slabs(box, ends, by_example=False), lambda reads: reads > 0
    ).switches.any():
        yield from _along_each_axis(part, box, ends, spans)


def _all_features(
    part: Part, box: Box, ends: np.ndarray, spans: Sequence[Span]
) -> Iterator[tuple[int, Found]]:
    if part.name != "domain":  # The scheme finds the edge of a domain itself.
        yield from _along_each_axis(part, box, ends, spans)
    yield from hidden(part, box, ends, spans).items()


def _along_each_axis(
    part: Part, box: Box, ends: np.ndarray, spans: Sequence[Span]
) -> Iterator[tuple[int, Found]]:
    """Search each axis for what depends on it alone, over all of the other axes at once."""
    slabs, bits = part.slabs(box, ends, by_example=False)
    for span in spans:
        yield (
            span.row,
            bisected(part, slabs, bits, span, functools.partial(np.equal, bit(span.row))),
        )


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

"""The points at which the probes compare the user's functions with their interpolants.

Interval arithmetic finds where a function may be rough, however narrow the place. Those places are
tested, with a few quasi-random points for the wide features. Where it cannot bound a function, many
quasi-random points stand in.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import qmc

from .._arrays import floats
from .._problem.sampler import BATCH, SMALL_BATCH, Columns, Sampler
from .._survey.features import NEGLIGIBLE, Features, Survey, action_spans, survey_of, time_span
from .._survey.lines import CELLS_IN_A_FEATURE, Span
from .._survey.parts import parts_of
from .._survey.scales import Scales
from .truncation import OUTWARD, Extent, inner

_MOST_POINTS = 16 * BATCH
# Wide first cells make the survey report every feature that is narrower than them.
_FIRST_CELLS = 4
# The places across a narrow feature that are tested, in units of the cell that resolves it.
_ACROSS = CELLS_IN_A_FEATURE * np.array([-3, -1, 0, 1, 3]) / 8


class GridSurvey(NamedTuple):
    """A survey of more than one grid covers, so that the next grids can use it too."""

    extent: Extent
    survey: Survey

    @staticmethod
    def of(
        sampler: Sampler, edges: Sequence[np.ndarray], bounds: Extent, negligible: float
    ) -> "GridSurvey":
        ends = _ends(edges)
        wider = ends + OUTWARD * np.ptp(ends, axis=0) / 2
        # A function may have a pole at zero, so a state that stays on one side does so here too.
        extent = inner(np.where(OUTWARD * ends < 0, inner(wider, ends / 16), wider), bounds)
        spans, scales = spans_over(sampler, extent, edges, negligible), Scales.of(sampler)
        parts = [x for x in parts_of(sampler, scales) if x.name != "feasible"]
        return GridSurvey(extent, survey_of(sampler, scales, spans, parts))

    def covers(self, edges: Sequence[np.ndarray]) -> bool:
        return bool((OUTWARD * floats(_ends(edges)) <= OUTWARD * floats(self.extent)).all())

    def points(self, sampler: Sampler, edges: Sequence[np.ndarray]) -> Columns:
        """Place the test points on the grid with these `edges`."""
        count = SMALL_BATCH if self.survey.is_bounded else _MOST_POINTS
        return np.hstack([_scattered(sampler, edges, count), self.rough_points(sampler, edges)])

    def rough_points(self, sampler: Sampler, edges: Sequence[np.ndarray]) -> Columns:
        rough = floats(np.hstack([self.survey.witnesses, _marked(sampler, self.survey.features)]))
        if not rough.size:
            return rough
        s, (low, high) = rough[1 : 1 + sampler.n], _ends(edges)[..., None]
        # A formula such as x log(abs(x)) is undefined at its switch only, which no path meets.
        is_tested = ((low <= s) & (s <= high)).all(axis=0) & sampler(rough).finite
        return rough[:, is_tested]


def spans_over(
    sampler: Sampler, extent: Extent, edges: Sequence[np.ndarray], negligible: float
) -> list[Span]:
    """Cover the time, the actions and the `extent`, in a few cells that follow the `edges`."""
    eps = negligible / NEGLIGIBLE
    spans = [time_span(sampler.problem.horizon, eps)] if sampler.model.reads_time else []
    for i in sampler.problem.states._moving:
        shares = np.linspace(0, len(edges[i]) - 1, _FIRST_CELLS + 1)[1:-1]
        x = np.union1d(extent[:, i], np.interp(shares, range(len(edges[i])), edges[i]))
        spans.append(Span(1 + i, x, np.full(len(x), negligible)))
    return spans + action_spans(sampler, eps)


def _ends(edges: Sequence[np.ndarray]) -> Extent:
    return np.array([x[[0, -1]] for x in edges], float).T


def _marked(sampler: Sampler, features: Sequence[Features]) -> Columns:
    """Draw points of which most coordinates lie on a switch or in a narrow feature of their axis.

    A window that is narrow along several axes is then as likely to be met as a wide one.
    """
    marks = []
    for along in features:
        places, widths = along.pieces
        across = places + np.outer(_ACROSS, widths)
        marks.append(np.concatenate([along.centres, along.switches, along.jumps, across], None))
    each, together = max(map(len, marks)), math.prod(len(x) or 1 for x in marks)
    wanted = max(4 * each, min(4 * together, BATCH)) if each else 0
    count = min(SMALL_BATCH * -(-wanted // SMALL_BATCH), _MOST_POINTS)
    points, rng = sampler.draw(count), np.random.default_rng(0)
    for row, x in enumerate(marks):
        if len(x):
            chosen = rng.permutation(count)[count // 4 :]
            points[row, chosen] = np.resize(rng.permutation(x), len(chosen))
    return points


def _scattered(sampler: Sampler, edges: Sequence[np.ndarray], count: int) -> Columns:
    """Place quasi-random points. Three quarters fill the box evenly, and the rest the grid."""
    points, box, wide = sampler.draw(count), sampler.problem.states, slice(3 * count // 4, None)
    for i, (unit, nodes) in enumerate(zip(_sobol(box.dim, count), edges, strict=True)):
        points[1 + i] = box.low[i] + unit * (box.high[i] - box.low[i])
        points[1 + i, wide] = np.interp(unit[wide] * (len(nodes) - 1), range(len(nodes)), nodes)
    points[1 : 1 + box.dim] = box._snapped(points[1 : 1 + box.dim].T).T
    return np.ascontiguousarray(floats(points))


@functools.lru_cache(maxsize=2)
def _sobol(dim: int, count: int) -> Float[np.ndarray, "dim count"]:
    return np.ascontiguousarray(qmc.Sobol(dim, seed=0).random(count).T)

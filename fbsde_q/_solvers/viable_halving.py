"""Continuous control with dead ends, as the limit of piecewise-constant control.

Differences would smear the edge of the viability kernel, where V drops to minus infinity. Steps
along the drift keep it sharp. They test a constraint at the decisions alone, so the first delta is
short enough that no path can step over one, and every date is a decision time.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np
from jax.tree_util import Partial

from .._adaptive.level import Level
from .._arrays import floats
from .._batching import map_rows
from .._bellman.time_grid import TimeGrid
from .._bellman.viability import misplaced
from .._bellman.viable import ViableSet
from .._error.scope import Scope
from .._limits import Failure
from .._problem.errors import DeadEnd
from .._problem.sampler import BATCH, Sampler
from .._problem.schedule import Schedule
from .._problem.sets import SLACK
from .._semilagrangian.dead_ends import MOST_ERROR, edge_error
from .._survey.features import NEGLIGIBLE, features_in_time, survey_of, time_span
from .._survey.lines import CELLS_IN_A_FEATURE, Span
from .._survey.parts import parts_of
from .._survey.scales import Scales
from .extrapolation import UNKNOWN, Limit, first_times, unextrapolated
from .halving import HalvingSetup, HalvingSolver

_MOST_STEPS = 2**11  # Of the first delta.
_ROUNDED = 1e-3  # Of a step, by which a rounded date may miss it.
_FIRST_NODES = 5  # Of the search for narrow zones.


@dataclasses.dataclass(frozen=True)
class ViableHalvingSolver(HalvingSolver):
    fault: DeadEnd  # What finite differences met. It is raised if the kernel cannot be found.

    @functools.cached_property
    def time_grid(self) -> TimeGrid:
        sampler, eps = self.sampler, self.request.eps
        usual, horizon = first_times(sampler, self.request.listed), sampler.problem.horizon
        longest = min(usual.decisions.delta, _time_to_cross_a_zone(sampler, eps) / 2)
        if horizon < math.inf:
            in_time = features_in_time(sampler, eps)
            dates = np.array([*in_time.jumps[:, 0], *sampler.problem._dates])
            multiple = _common_denominator(np.append(dates, usual.listed or ()) / horizon)
            # Each window between two dates must have a decision inside it.
            windows = np.diff(np.sort([0, *dates, horizon]))
            brief = *windows[windows > SLACK * horizon], *CELLS_IN_A_FEATURE * in_time.widths
            longest = min(longest, min(brief) / 2)
            if max(multiple, horizon / longest) > _MOST_STEPS:
                raise DeadEnd(
                    f"{self.fault} With delta=None, dead ends need at most {_MOST_STEPS} equal "
                    "steps to meet every date and resolve every constraint. Give a delta."
                )
            longest = horizon / (multiple * math.ceil(horizon / longest / multiple - _ROUNDED))
        return dataclasses.replace(usual, decisions=Schedule.of(horizon, longest))

    def _admitted(self, setup: HalvingSetup, seed: object, eps: float) -> HalvingSetup | Failure:
        if setup.inner.scheme.mesh.viable is None:
            raise self.fault
        return super()._admitted(setup, seed, eps)

    def _limit(self, levels: Sequence[Level]) -> Limit:
        """Sum the changes to come in V, where it is finite, and in the kernel's edge.

        V is not extrapolated, since beside the edge only one delta may give it a finite value.
        """
        if len(levels) < 3:
            return UNKNOWN
        values = np.array(self._compared(levels))
        finite = values[:, np.isfinite(values).all(axis=0)]
        limit = unextrapolated(np.diff(finite, axis=0), sum(x.error for x in levels[-2:]))
        kernels = [y for x in levels[-4:] if (y := x.plan._mesh.viable)]
        times = self.time_grid.listed or [0.0]
        moves = [[_moved(x, y, t) for t in times] for x, y in pairwise(kernels)]
        distance = unextrapolated(np.array(moves), sum(float(x.slack) for x in kernels[-2:])).term
        if distance > MOST_ERROR:
            return UNKNOWN
        unsure = dataclasses.replace(kernels[-1], error=floats(distance))
        mesh = dataclasses.replace(levels[-1].plan._mesh, viable=unsure)
        of_the_edge = edge_error(mesh, levels[-1].sweeps[0].iterates.values, Scope())
        return limit._replace(term=limit.term + of_the_edge)


def _common_denominator(shares: np.ndarray) -> float:
    """Find the fewest equal parts of 1 that end at all the `shares`, or infinity if too many."""
    nearest = [Fraction(float(x)).limit_denominator(_MOST_STEPS) for x in shares]
    is_met = np.allclose(np.array(nearest, float), shares, rtol=0, atol=SLACK)
    return math.lcm(*(x.denominator for x in nearest)) if is_met else math.inf


def _time_to_cross_a_zone(sampler: Sampler, eps: float) -> float:
    """Find the least time in which a path crosses a narrow zone that forbids some actions."""
    box, scales, times = sampler.problem.states, Scales.of(sampler), [math.inf]
    # The process can go about this far, and a zone out there counts too.
    reach = (box.high - box.low) / sampler.crossing_time * scales.lifetime
    ends = np.clip([box.low - reach, box.high + reach], *box._bounds)
    nodes = np.linspace(ends[0], ends[1], _FIRST_NODES).T
    least = np.full(_FIRST_NODES, NEGLIGIBLE * eps)
    spans = [Span(1 + i, nodes[i], least) for i in box._moving]
    spans += [time_span(scales.horizon, eps)] if sampler.model.decision_reads_time else []
    parts = [x for x in parts_of(sampler, scales) if x.name == "feasible"]
    features = survey_of(sampler, scales, spans, parts).features
    for i in box._moving:
        speed = abs(sampler.in_box.drift[i]).max()
        variance = (sampler.in_box.diffusion[i] ** 2).sum(axis=0).max()
        for place, cell in zip(*features[1 + i].pieces, strict=True):
            if not _only_allows_more(sampler, i, place, width := CELLS_IN_A_FEATURE * cell):
                times.append(1 / (speed / width + variance / width**2 + 1e-30))
    return min(times)


def _only_allows_more(sampler: Sampler, axis: int, place: float, width: float) -> bool:
    """Tell whether a zone is a target, such as the states at which a delivery may end."""
    points = np.stack([sampler.draw(BATCH // 8, on_faces=0.1)] * 3, axis=1)
    points[1 + axis] = place + width * np.array([[0], [-1], [1]])
    within, *beside = sampler.is_feasible(points).reshape(3, -1)
    return bool((within >= np.max(beside, axis=0)).all() and (within > beside).any())


def _moved(before: ViableSet, after: ViableSet, t: float) -> float:
    """Measure how far the kernel's edge has moved at a time, as a share of the extent."""
    axes, (low, high) = list(after.axes), np.asarray(after.extent)
    shape = after.depths.shape[1:]
    s = np.tile(low, (math.prod(shape), 1))
    s[:, axes] += (high - low)[axes] * np.indices(shape).reshape(len(axes), -1).T / (shape[0] - 1)
    own, other = (
        map_rows(Partial(ViableSet.depth, x, x.row(floats(t))), floats(s)).reshape(shape)
        for x in (after, before)
    )
    return float(misplaced(own, other))

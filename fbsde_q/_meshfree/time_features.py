"""What the user's functions do between the times at which a path reads them.

Paths with twice the sub-steps can step over the same brief event, so comparing them cannot show it.
"""

from typing import NamedTuple

import numpy as np

from .._error.probes import sensitivities_of
from .._problem.sampler import Sampler
from .._problem.schedule import Schedule
from .._problem.sets import SLACK
from .._survey.features import features_in_time
from .._survey.scales import Scales

_LINES = 16  # The states and actions at which the functions are read.


class TimeFeatures(NamedTuple):
    """The `times` of the kinks, discontinuities and narrow peaks that the survey has found."""

    sampler: Sampler
    times: np.ndarray

    @staticmethod
    def of(sampler: Sampler, eps: float) -> "TimeFeatures":
        if not sampler.model.reads_time:
            return TimeFeatures(sampler, np.zeros(0))
        found = features_in_time(sampler, eps)
        return TimeFeatures(
            sampler, np.concatenate([found.pieces[0], found.kinks, found.jumps], None)
        )

    def missed_by_substeps(self, schedule: Schedule, substeps: int) -> float:
        """Count each function's distance from its chord for the whole sub-step that holds it."""
        if not len(self.times):
            return 0.0
        box, scales, decisions = (
            self.sampler.problem.states,
            Scales.of(self.sampler),
            schedule.times,
        )
        shares = np.arange(schedule.steps * substeps + 1) / substeps
        edges = np.interp(shares, range(schedule.steps + 1), np.append(decisions, schedule.horizon))
        cells, share, (before, here, after) = self._around(edges)
        slopes = scales.value / np.where(box.high > box.low, box.high - box.low, 1)
        each = sensitivities_of(self.sampler.in_box, schedule.horizon, slopes, scales.value)
        # A payoff is read at the decisions only.
        weights = np.concatenate([x * (name != "stopping") for name, x in each.items()])
        misses = np.tensordot(weights, abs(here - before - share * (after - before)), 1)
        largest = np.zeros(len(edges) - 1)
        np.maximum.at(largest, cells, misses.max(axis=0))
        return float(largest @ np.diff(edges)) / schedule.horizon

    def missed_by_decisions(self, schedule: Schedule) -> float:
        """Return the most by which the stopping payoff peaks between two decisions."""
        if not len(self.times) or self.sampler.model.stopping is None:
            return 0.0
        edges = np.append(schedule.times, schedule.horizon)
        before, here, after = self._around(edges, "stopping")[2]
        return float((here - np.maximum(before, after)).max(initial=0))

    def _around(
        self, edges: np.ndarray, name: str = "rows"
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find the cell of each date and its share of it. Read the functions there and at its ends.

        The values have the shape (3, entries, lines, dates). A date on an edge hides nothing.
        """
        inset, cells = 2 * SLACK * edges[-1], np.searchsorted(edges[1:-1], self.times)
        first, last = edges[cells] + inset, edges[cells + 1] - inset
        t = self.times.clip(first, last)
        points = np.repeat(self.sampler.draw(_LINES, on_faces=0.5), 3 * len(t), axis=1)
        points[0] = np.tile(np.concatenate([first, t, last]), _LINES)
        values = np.nan_to_num(getattr(self.sampler(points), name)).astype(float)
        values = np.moveaxis(values.reshape(-1, _LINES, 3, len(t)), 2, 0)
        return cells, (t - first) / (last - first), values

"""The decision times of a piecewise-constant control."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`steps` decisions, `delta` apart, of which the last is `last_duration` before `horizon`.

    With an infinite horizon all decisions are alike, so the schedule has one step.
    """

    horizon: float
    delta: float
    steps: int
    last_duration: float

    @staticmethod
    def of(horizon: float, delta: float) -> "Schedule":
        """Return the schedule whose first decision is at time 0."""
        if horizon == math.inf:
            return Schedule(horizon, delta, 1, delta)
        ratio = horizon / delta
        # 0.3 / 0.1 is three steps, even when either number has been through float32.
        steps = max(1, math.ceil(ratio - min(1e-6 * ratio, 1e-3)))
        last = horizon - delta * (steps - 1)
        return Schedule(horizon, delta, steps, delta if abs(last / delta - 1) < 1e-11 else last)

    @property
    def is_stationary(self) -> bool:
        return self.horizon == math.inf

    @property
    def start(self) -> float:
        start = self.horizon - self.last_duration - self.delta * (self.steps - 1)
        return start if start > 1e-10 * self.horizon else 0.0

    @property
    def times(self) -> np.ndarray:
        # Rounded, so that a rule such as t >= 0.9 holds at 3 times 0.3.
        digits = 14 - math.ceil(math.log10(self.delta * self.steps))
        return np.round(self.start + self.delta * np.arange(self.steps), digits)

    def intervals(self, first: int = 0) -> Iterator[tuple[float, float]]:
        """Iterate over the time and the duration of each decision, from the index `first` on.

        With an infinite horizon the iterator starts at time 0 and never ends.
        """
        if self.is_stationary:
            return ((k * self.delta, self.delta) for k in itertools.count())
        return zip(self.times[first:].tolist(), self.durations[first:].tolist(), strict=True)

    @property
    def durations(self) -> np.ndarray:
        return np.append(np.full(self.steps - 1, self.delta), self.last_duration)


def most_within(dates: np.ndarray, length: float) -> int:
    """Return the largest number of `dates` that lie in any time interval of that `length`."""
    dates = np.sort(dates)
    return int((np.searchsorted(dates, dates + length) - np.arange(len(dates))).max(initial=0))

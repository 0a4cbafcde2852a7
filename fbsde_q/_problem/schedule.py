"""When decisions are taken."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Decisions at `start`, `start + delta`, ... before `horizon`."""

    horizon: float
    delta: float
    start: float = 0.0

    @property
    def steps(self) -> int:
        ratio = (self.horizon - self.start) / self.delta
        # 0.3 / 0.1 is three steps, even when either number has been through float32.
        return max(1, math.ceil(ratio - min(1e-6 * ratio, 1e-3)))

    @property
    def times(self) -> np.ndarray:
        return self.start + self.delta * np.arange(self.steps)

    @property
    def last_duration(self) -> float:
        duration = self.horizon - self.start - self.delta * (self.steps - 1)
        return self.delta if math.isclose(duration, self.delta, rel_tol=1e-11) else duration

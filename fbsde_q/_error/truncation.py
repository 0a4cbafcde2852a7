"""The truncated domain: how far past its open faces the grid must go."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

# Room beyond the farthest pilot path, as a share of its distance from the box.
MARGIN = 0.15
GROWTH = 2
OUTWARD = np.array([[-1.0], [1.0]])

Extent = Float[np.ndarray, "2 n"]  # The low ends, then the high ends.


@dataclasses.dataclass(frozen=True)
class Truncation:
    box: Extent
    bounds: Extent
    bursts: Float[np.ndarray, " bursts"]
    farthest: Float[np.ndarray, "bursts 2 n"]
    # What the grid that was scouted may have missed by being too small. Usually 0.
    shortfall: float
    lifetime: float  # About how long the process matters.
    # States outside the box that pilots were seen at. Each follows its earliest time and chance.
    visits: Float[np.ndarray, "count 2+n"] | None = None
    # What earlier estimates found. Paths that once met a large reward count from then on, or the
    # grid would shrink again. The bursts are scaled up, and a stationary grid grows by so many widths.
    attracted: Bool[np.ndarray, " paths"] | bool = False
    scale: float = 1.0
    growth: float = GROWTH

    def afresh(self) -> "Truncation":
        return dataclasses.replace(self, attracted=False, scale=1.0, growth=GROWTH)

    def extent(self, margin: float = MARGIN, room: Extent | float = 0.0) -> Extent:
        """What a grid must cover, with `room` to spare on each side that the process leaves by."""
        far = self.farthest[-1]
        wanted = far + margin * (far - self.box) + np.where(far == self.box, 0, OUTWARD * room)
        # A state that stays on one side of zero gets no node on the other.
        wanted = np.where(OUTWARD * far < 0, inner(wanted, far / (1 + 4 * margin)), wanted)
        return outer(inner(wanted, self.bounds), self.box)

    def importance(self, axis: int, x: np.ndarray) -> np.ndarray:
        """Roughly, the chance that the process gets to `x` from the worst start in the box."""
        low, high = self.farthest[:, :, axis].T
        z = np.maximum(np.interp(-x, -low, self.bursts), np.interp(x, high, self.bursts))
        return np.where((low[0] <= x) & (x <= high[0]), 1, np.exp(-(z**2) / 2))


def outer(first: Extent, second: Extent) -> Extent:
    return OUTWARD * np.maximum(OUTWARD * first, OUTWARD * second)


def inner(first: Extent, second: Extent) -> Extent:
    return OUTWARD * np.minimum(OUTWARD * first, OUTWARD * second)

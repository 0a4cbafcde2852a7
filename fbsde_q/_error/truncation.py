"""Describe the truncated domain: how far the grid must extend past the box's open boundaries."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from .._arrays import AnyArray
from .._survey.far_field import Side

# The room beyond the farthest pilot path, as a fraction of that path's distance from the box.
MARGIN = 0.15
GROWTH = 2
# A share of eps too small to plan for.
NEGLIGIBLE = 0.01
_USUAL, LIKELY = 0.5, 3  # Minus the logarithms of the chances of such places.
OUTWARD = np.array([[-1.0], [1.0]])

Extent = Float[np.ndarray, "2 n"]  # The low ends, then the high ends.


@dataclasses.dataclass(frozen=True)
class Truncation:
    box: Extent
    bounds: Extent
    levels: Float[np.ndarray, " levels"]  # The noise levels, in standard deviations.
    farthest: Float[np.ndarray, "levels 2 n"]  # The extent of the pilot paths up to each level.
    # By these paths, the error that the last grid had because it was too small. It is usually 0.
    shortfall: float
    lifetime: float  # About how long the process matters.
    # Pilot states outside the box, as rows of (earliest time, chance, state).
    visits: Float[np.ndarray, "count 2+n"] | None = None
    # These carry over between estimates. `attracted` marks paths that met a large reward, which
    # keep counting so that the grid does not shrink again. `scale` multiplies the noise levels and
    # the margin. `growth` is by how many of its widths a stationary grid may grow.
    attracted: Bool[np.ndarray, " paths"] | bool = False
    scale: float = 1.0
    growth: float = GROWTH
    # The mesh's penalty for dead ends, and for how many levels in a row the policy has met one.
    penalty: float = 0.0
    trapped: int = 0
    prizes: Extent | None = None  # The extent of the narrow prizes, which no path may have met.
    unsettled: float = 0.0  # An error that keeps a level from passing while the penalty changes.
    sides: tuple[Side, ...] = ()  # What the far field has shown that a grid must hold.

    def afresh(self) -> "Truncation":
        return dataclasses.replace(self, attracted=False, scale=1.0, growth=GROWTH)

    def holding(self, sides: tuple[Side, ...]) -> "Truncation":
        """Extend the domain to the end of each side, and each level to places of its rarity.

        Only the likely places count for that, as the pilot paths know the rare ones better.
        """
        farthest, rarities = self.farthest.copy(), (self.levels**2 / 2).clip(_USUAL, LIKELY)
        for x in sides:
            ends, further = farthest[:, x.side, x.axis], np.maximum if x.side else np.minimum
            further(ends, np.append(x.reached(rarities[:-1]), x.end), out=ends)
        return dataclasses.replace(self, farthest=farthest, sides=(*self.sides, *sides))

    def within(self, ends: Extent) -> "Truncation":
        """Let the `extent` go no further than these `ends`."""
        return dataclasses.replace(self, bounds=inner(self.bounds, ends))

    def extent(self, margin: float = MARGIN, room: Extent | float = 0.0) -> Extent:
        """Return what a grid must cover, plus `room` where the process leaves the box."""
        far, margin = self.farthest[-1], margin and margin + self.scale - 1
        wanted = far + margin * (far - self.box) + np.where(far == self.box, 0, OUTWARD * room)
        # A state that stays on one side of zero gets no node on the other.
        wanted = np.where(OUTWARD * far < 0, inner(wanted, far / (1 + 4 * margin)), wanted)
        return outer(inner(wanted, self.bounds), self.box)

    def importance(self, axis: int, x: AnyArray) -> np.ndarray:
        """Estimate the chance that the process gets to `x` from the worst start in the box."""
        low, high = self.farthest[:, :, axis].T
        z = np.maximum(np.interp(-x, -low, self.levels), np.interp(x, high, self.levels))
        return np.where((low[0] <= x) & (x <= high[0]), 1, np.exp(-(z**2) / 2))

    def chance_of_leaving(self, grid: Extent) -> float:
        """Estimate the discounted chance that the process gets to an open end of a `grid`.

        V is flat past the grid, so a policy stops short of the end. Coming close counts too.
        """
        each = (dataclasses.replace(self, farthest=x[None]) for x in self.farthest)
        near = dataclasses.replace(self, farthest=np.stack([x.extent(MARGIN / 3) for x in each]))
        passed = np.argwhere(OUTWARD * (near.farthest[-1] - grid) > 1e-6 * np.abs(grid))
        return min(sum(float(near.importance(i, grid[side, i])) for side, i in passed), 1)


def outer(first: Extent, second: Extent) -> Extent:
    return OUTWARD * np.maximum(OUTWARD * first, OUTWARD * second)


def inner(first: Extent, second: Extent) -> Extent:
    return OUTWARD * np.minimum(OUTWARD * first, OUTWARD * second)

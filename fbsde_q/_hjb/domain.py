"""The extended domain: how far the grid goes past each open boundary of the box.

The large-deviation rate function of `_error/escape` only guides the first grid, and says how much
each node matters. Time stepping then bounds the error from the truncation.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._error.boundaries import Boundary, domain_edge
from .._error.escape import Outlook, Scales
from .._problem.sampler import BATCH, Sampler
from .._problem.sets import Box

_STOPS = 64
# The share of eps that the first grid's truncation is meant to cost.
_NEGLIGIBLE = 1e-3
_LEAST_PADDING = 0.1  # The least extension, as a share of the box's width.


class Side(NamedTuple):
    """The extension of the grid past one open boundary."""

    axis: int
    side: int
    end: float  # Where the grid ends.
    edge: Boundary | None  # A limit to the extension, as where a function becomes undefined.
    # Places from the boundary outward, and the rate function there under typical actions.
    places: Float[np.ndarray, " stops"]
    rate_function: Float[np.ndarray, " stops"]
    keeps_sign: bool = False  # Whether the state never reaches zero, like a price.

    @property
    def is_wall(self) -> bool:
        """Tell whether the grid ends at an edge that the process does not avoid by itself."""
        return self.edge is not None and not self.edge.natural and self.end == self.edge.place

    def further(self, box: Box) -> "Side":
        """Extend the grid three times as far, in the logarithm for a state that keeps its sign."""
        face, outward = self.places[0], 2 * self.side - 1
        width, limit = (
            (box.high - box.low)[self.axis],
            self.edge.place if self.edge else outward * np.inf,
        )
        end = face + outward * max(3 * abs(self.end - face), width / 2)
        scaled = self.end * np.clip((self.end / (face or 1)) ** 2, 1e-3, 1e3)
        if self.keeps_sign or (
            self.edge is not None and face * limit > 0 and abs(limit) < abs(face) / 1e3
        ):
            end = scaled if abs(scaled) < abs(self.end) / 2 else self.end / 2
        elif outward * face > 0 and box.low[self.axis] * box.high[self.axis] > 0:
            end = outward * max(outward * end, outward * scaled)
        return self._replace(end=float(outward * min(outward * end, outward * limit)))


def first_side(
    sampler: Sampler, scales: Scales, axis: int, side: int, eps: float, roots: list[Boundary]
) -> Side:
    """Extend the grid far enough for typical actions, and for any that reach a larger reward."""
    box, outward = sampler.problem.states, 2 * side - 1
    face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
    edge = _nearest_edge(sampler, axis, side, roots)
    distances: np.ndarray = width * np.geomspace(1e-2, 1e6, _STOPS // 2 + 3)
    # A state often ends at zero or at an edge, so the places approach either one geometrically.
    gap = outward * (edge.place - face) if edge else max(-outward * face, 0)
    near = gap * (1 - np.append(np.geomspace(0.8, 1e-9, _STOPS - len(distances) - 2), 0))
    distances = np.concatenate([[0], distances, near if gap > 0 else []])
    places = face + outward * np.unique(distances.clip(max=max(gap, 0) if edge else np.inf))
    places = floats(places).astype(float)
    places[-1] = edge.place if edge and gap > 0 else places[-1]
    if len(places) == 1:
        return Side(
            axis, side, face, edge and dataclasses.replace(edge, place=face), places, np.zeros(1)
        )

    if scales.rate == 0 and scales.horizon == math.inf and sampler.problem._can_exit:
        # Under a constant action the process may wander for ever, but a policy heads for the exit.
        scales = scales._replace(rate=1 / scales.lifetime)
    found = Outlook.of(sampler, scales, axis, side, places)
    points, drift, variance, rate_function, best = found
    typical, any_action = found.typical.min(axis=0), rate_function.min(axis=(0, 1))
    size = np.maximum.accumulate(abs(best).max(axis=(0, 1))) + scales.value
    gain = (best - best[..., :1]).max(axis=(0, 1))
    at_stake = np.maximum(size * np.exp(-typical), gain * np.exp(-any_action))
    last = np.flatnonzero(at_stake > _NEGLIGIBLE * eps).max(initial=0)
    least = np.searchsorted(abs(places - face), _LEAST_PADDING * width)
    # With no noise, no path passes a place where the drift is not outward, and no path reaches a
    # place where the drift is 0.
    stays = ((variance == 0) & (drift <= 0)) | ~sampler.is_feasible(points).reshape(drift.shape)
    shut = np.flatnonzero(stays.all(axis=(0, 1)) & ~variance.any(axis=(0, 1)))
    shut = shut.min(initial=len(places) - 1)
    keeps_sign = bool(shut > 0 and places[shut] == 0 and not (drift + variance)[..., shut].any())
    end = places[min(max(last + 1, least), shut - keeps_sign)]
    end = outward * max(outward * end, outward * _landings(sampler, scales, axis, side, eps))
    if edge is not None:
        end = outward * min(outward * end, outward * places[-1])
    keeps_sign &= bool(end * face > 0)
    return Side(axis, side, float(floats(end)), edge, places, typical, keeps_sign)


def _nearest_edge(sampler: Sampler, axis: int, side: int, roots: list[Boundary]) -> Boundary | None:
    """Find the nearest degenerate boundary, or else the place past which a function is undefined.

    A degenerate boundary that the process can reach needs a node exactly on it. A grid that ended
    just short of the boundary would reflect the process.
    """
    own, outward = [x for x in roots if (x.axis, x.side) == (axis, side)], 2 * side - 1
    root = min(own, key=lambda x: outward * x.place, default=None)
    if root is not None:
        points = sampler.draw(BATCH, on_faces=0.2)
        points[1 + axis] += np.linspace(1, 0, BATCH) ** 4 * (root.place - points[1 + axis])
        points[1 + axis, : BATCH // 16] = root.place
        if sampler(points).finite.all():
            return root
    return domain_edge(sampler, axis, side) or root


def _landings(sampler: Sampler, scales: Scales, axis: int, side: int, eps: float) -> float:
    """Find the farthest destination from the box of one impulse or one likely enough jump."""
    box, points, outward = sampler.problem.states, sampler.draw(BATCH, 0.5), 2 * side - 1
    face, moved = (box.low, box.high)[side][axis], []
    if sampler.model.terms:
        found = sampler(points)
        is_likely = found.jump_rate * scales.lifetime * scales.value > _NEGLIGIBLE * eps
        moved = [found.jump_move[:, axis] * is_likely, found.intervention_move[:, axis]]
    ends = (
        outward * np.nan_to_num(points[1 + axis] + x, nan=face, posinf=face, neginf=face)
        for x in moved
    )
    return outward * max([outward * face, *(x.max(initial=-np.inf) for x in ends)])

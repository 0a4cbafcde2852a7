"""Where, beyond an open face, one of the user's functions stops being defined."""

import dataclasses

import numpy as np

from .._arrays import rounding
from .coefficients import BATCH, Points, Sampler

_LINES = 64
_STOPS = BATCH // _LINES


@dataclasses.dataclass(frozen=True)
class Wall:
    axis: int
    side: int  # 0 below the box, 1 above.
    place: float
    # Whether the process stays off it by itself, as a price or a variance stays off zero.
    natural: bool
    undefined: Points  # One point past it.


def find_walls(sampler: Sampler) -> list[Wall]:
    faces = np.array(sampler.problem.states.boundary)
    found = (_wall(sampler, int(i), int(side)) for i, side in np.argwhere(faces == "open"))
    return [wall for wall in found if wall is not None]


def bounds(sampler: Sampler, walls: list[Wall]) -> np.ndarray:
    """The lowest and highest state that the process can take, as rows."""
    result = sampler.problem.states._bounds
    for wall in walls:
        result[wall.side, wall.axis] = wall.place
    return result


def _wall(sampler: Sampler, axis: int, side: int) -> Wall | None:
    box, outward = sampler.problem.states, 2 * side - 1
    face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
    lines = sampler.draw(_LINES, on_faces=0.5)

    def at(stops: np.ndarray) -> Points:
        points = np.tile(lines, len(stops))
        points[1 + axis] = np.repeat(stops, _LINES)
        return points

    # Zero is the usual place for a pole, which the other stops would step over.
    distances = np.append(width * np.geomspace(1e-4, 1e5, _STOPS - 2), max(-outward * face, 0))
    stops, undefined = face + outward * np.sort(np.append(distances, 0)), None
    for _ in range(8):
        points = at(stops)
        bad = np.flatnonzero(~sampler(points).finite)
        if bad.size == 0:
            return None
        first = max(bad[0] // _LINES, 1)
        undefined = points[:, bad[0], None] if undefined is None else undefined
        stops = np.linspace(stops[first - 1], stops[first], _STOPS)
    assert undefined is not None

    # Stand a little inside, where derivatives are finite too.
    gap = abs(stops[0] - face)
    inset = max(1e-6 * min(gap, width) or 1e-12 * width, 2 * rounding() * abs(stops[0]))
    place = float(stops[0] - outward * inset)
    near, inside = sampler(at(np.array([place]))), sampler(lines)
    quiet = np.abs(near.diffusion[axis]).max() <= 0.05 * np.abs(inside.diffusion[axis]).max()
    inward = (outward * near.drift[axis]).max() <= 1e-3 * np.abs(inside.drift[axis]).max()
    return Wall(axis, side, place, bool(quiet and inward), undefined)

"""Find natural boundaries outside the box, and where a function becomes undefined."""

import dataclasses

import numpy as np

from .._arrays import floats, rounding
from .._problem.sampler import BATCH, Columns, Sampler
from .._sde.degenerate import DegenerateBoundary, roots_of
from .._sde.region import Region

_LINES = 64
_PLACES = BATCH // _LINES
_INSET = 1e-6  # The share of the way to an edge that is left out, as derivatives may be infinite.
# With a delta, the states and the functions stay within this factor of their sizes in the box,
# because a step squares them in float32.
WITH_A_DELTA = 1e18


@dataclasses.dataclass(frozen=True)
class Boundary:
    axis: int
    side: int  # 0 below the box, 1 above.
    place: float
    # Whether the process cannot cross it, as a price or a variance cannot cross zero.
    natural: bool
    undefined: Columns  # One point past the boundary, for the error message.
    # A natural boundary further on, at which a function is undefined, if `place` stands for one.
    # The process may linger between the two, as a price does near zero.
    short_of: float | None = None


def find_boundaries(sampler: Sampler) -> list[Boundary]:
    faces = np.array(sampler.problem.states.boundary)
    sides = [(int(i), int(side)) for i, side in np.argwhere(faces == "open")]
    edges = [domain_edge(sampler, *side, WITH_A_DELTA) for side in sides]
    others = (side for edge, side in zip(edges, sides, strict=True) if edge is None)
    natural = [x for side in others if (x := _natural_boundary(sampler, *side))]
    # A price needs no boundary at 0, as no node is put past it. A proportion in [0, 1] needs both.
    shares = {boundary.axis for boundary in natural if boundary.place != 0}
    boundaries = [*filter(None, edges), *(x for x in natural if x.axis in shares)]
    for new in closing_roots(
        sampler, Region.of(sampler.problem.states, bounds(sampler, boundaries))
    ):
        boundaries = [*(x for x in boundaries if (x.axis, x.side) != (new.axis, new.side)), new]
    return boundaries


def closing_roots(sampler: Sampler, region: Region) -> list[Boundary]:
    """Find the degenerate boundaries outside the box that the process cannot cross.

    There the noise vanishes like a square root and the drift does not point outward. Boundaries
    that `region` already has are left out. `domain_edge` misses such a boundary if the user has
    defined the noise past it, with `abs` or a floor.
    """
    box, closing = sampler.problem.states, []
    for axis, inward, place in roots(sampler, region):
        side, points = int(inward < 0), sampler.draw(_LINES, on_faces=0.5)
        face, end = (box.low, box.high)[side][axis], region.intervals[axis]
        points[1 + axis] = place
        slack = 1e-5 * np.abs(sampler.in_box.drift[axis]).max()
        is_past = box.boundary[axis][side] == "open" and inward * (floats(face) - place) >= 0
        is_held = (inward * sampler(points).drift[axis] >= -slack).all()
        if is_past and is_held and (end.low, end.high)[side] != place:
            place = face if floats(face) == place else place
            closing.append(Boundary(axis, side, place, True, points[:, :1]))
    return closing


def roots(sampler: Sampler, region: Region) -> tuple[DegenerateBoundary, ...]:
    problem = sampler.problem
    return roots_of(sampler.model, region, problem.states, problem.actions, problem.horizon)


def bounds(sampler: Sampler, boundaries: list[Boundary]) -> np.ndarray:
    """Return the lowest and the highest state that the process can take, as rows."""
    result = sampler.problem.states._bounds
    for boundary in boundaries:
        result[boundary.side, boundary.axis] = boundary.place
    return result


def _natural_boundary(sampler: Sampler, axis: int, side: int) -> Boundary | None:
    """Find where the noise first changes sign, provided that the drift does not point outward."""
    box, outward = sampler.problem.states, 2 * side - 1
    face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
    lines = sampler.draw(_LINES, on_faces=0.5)
    # The other states may leave the box too.
    low, high = sampler.problem.states._bounds[..., None]
    wide = 5 * lines[1 : 1 + box.dim] - 2 * (box.low + box.high)[:, None]
    lines[1 : 1 + box.dim, ::2] = wide.clip(low, high)[:, ::2]

    def at(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.tile(lines, len(places))
        points[1 + axis] = np.repeat(places, _LINES)
        sample = sampler(points)
        noise = np.nan_to_num(sample.diffusion[axis].T).reshape(len(places), -1)
        return noise, np.nan_to_num(sample.drift[axis])

    places = face + outward * width * np.append(-1e-3, np.geomspace(1e-4, 1e2, _PLACES - 1))
    usual = at(places[:1])[0]
    for _ in range(5):
        (turned,) = np.nonzero((np.sign(at(places)[0]) * np.sign(usual) <= 0).all(axis=1))
        if not (turned.size and turned[0]):
            return None
        places = np.linspace(places[turned[0] - 1], places[turned[0]], _PLACES)
    place = float(floats(places[-1])) if abs(places[-1]) > 1e-6 * (abs(face) + width) else 0.0
    place = outward * max(outward * place, outward * face)
    (noise, drift), inside = at(np.array([place])), sampler(sampler.draw(_LINES))
    quiet = np.abs(noise).max() <= 1e-5 * np.abs(inside.diffusion[axis]).max()
    inward = (outward * drift).max() <= 1e-5 * np.abs(inside.drift[axis]).max()
    return Boundary(axis, side, place, True, lines[:, :1]) if quiet and inward else None


def domain_edge(sampler: Sampler, axis: int, side: int, factor: float) -> Boundary | None:
    """Find how far outside the box all the functions stay finite, by repeated subdivision.

    A natural boundary at zero is put this `factor` nearer than the face, if no function grows more.
    """
    box, outward = sampler.problem.states, 2 * side - 1
    face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
    lines = sampler.draw(_LINES, on_faces=0.5)

    def at(places: np.ndarray) -> Columns:
        points = np.tile(lines, len(places))
        points[1 + axis] = np.repeat(places, _LINES)
        return points

    # A pole is usually at zero, which the geometric spacing would step over.
    distances = np.append(width * np.geomspace(1e-4, 1e5, _PLACES - 2), max(-outward * face, 0))
    places, undefined = face + outward * np.sort(np.append(distances, 0)), None
    for _ in range(8):
        points = at(places)
        bad = np.flatnonzero(~sampler(points).finite)
        if bad.size == 0:
            return None
        first = max(bad[0] // _LINES, 1)
        undefined = points[:, bad[0], None] if undefined is None else undefined
        places = np.linspace(places[first - 1], places[first], _PLACES)
    assert undefined is not None

    # Put the boundary a little inside, where the derivatives are finite too.
    gap = abs(places[0] - face)
    inset = max(_INSET * min(gap, width) or _INSET**2 * width, 2 * rounding() * abs(places[0]))
    place = float(places[0] - outward * inset)
    near, inside = sampler(at(np.array([place]))), sampler(lines)
    quiet = np.abs(near.diffusion[axis]).max() <= 0.05 * np.abs(inside.diffusion[axis]).max()
    inward = (outward * near.drift[axis]).max() <= 1e-3 * np.abs(inside.drift[axis]).max()
    is_natural = bool(quiet and inward)
    short_of = float(places[0]) if is_natural and gap > 0 else None
    if is_natural and abs(places[0]) < _INSET * inset < gap:
        short_of, nearer = 0.0, np.geomspace(place, face / factor, _PLACES)
        sizes = abs(sampler(at(nearer)).rows).reshape(-1, _PLACES, _LINES).max(axis=(0, 2))
        is_tame = np.logical_and.accumulate(sizes / factor <= abs(inside.rows).max())
        place = float(floats(nearer[max(is_tame.sum() - 1, 0)]))
    return Boundary(axis, side, place, is_natural, undefined, short_of)

"""Where the grid may end, and what ending it there costs.

The problem is solved on the far field, and again on the same nodes cut short. The two solves share
their discretisation error, so their difference is the error of the cut-off. Both use the scheme's
own operator in all states at once, so they know of every coupling, jump and intervention.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from .._limits import Failure
from .far_field import Side
from .features import NEGLIGIBLE
from .scouting import KEPT, SLOWEST, FarSolution, Ray, Scouted, rest_of_series

_AIM = 1e-3  # The share of eps that the first guess at a cut aims for.
_NOISY = 0.2  # The most that a cut may cost if the far field's own iteration leaves that much.
# Even where V is flat, the grid covers all but this share of the process's time, since
# `simulate` and `distribution` follow it there.
_VISITED = 1e-5
# A cut that fails moves out by this share of its limit, and then by twice as much each time.
_FIRST_STRIDE = 1 / 32
# The grid ends this many times as far out as the cut that was tested, and at least this share of
# the box's width from its face, since a finer grid has a slightly different policy.
_MARGIN, _LEAST_PADDING = 1.25, 0.1
INFINITE = Failure(
    "The value is infinite: it keeps growing as the grid goes further past an open face. The "
    "rewards grow faster than the discount, the cost of an action or the tails of a jump allow."
)
TOO_FAR = Failure(
    "Too much of the value comes from too far outside the box, as when the marks "
    "of a jump have heavy tails. The value may even be infinite. Raise eps, or bound the rewards."
)

Block = tuple[slice, ...]
Lengths = Int[np.ndarray, " sides"]  # The cells that a cut keeps past each face.


class Cutoff(NamedTuple):
    sides: tuple[Side, ...]
    error: float
    beyond: float = 0.0  # The part of the error that lies past the far field, and past the marks.
    largest: float = 0.0  # The largest answer on that far field.


def cut_off(far: FarSolution, eps: float) -> Cutoff | Failure:
    """Choose the end of each side. The far field goes further while too much lies past it."""
    while True:
        plain, hope, tolerance = far.plain, far.hope, far.tolerance
        mass = plain.occupation() if hope is plain else (plain.occupation() + hope.occupation()) / 2
        if far.noise > tolerance / 2:
            tolerance = max(min(2 * far.noise, _NOISY * eps), tolerance)
        search = _Search(far, plain, None)
        guess = np.array([x.least or _needed(x, hope.values, mass, eps) for x in far.rays])
        lengths = guess
        if (gain := hope.distance(plain)) > 2 * tolerance:  # The cut must hold what attracts.
            lengths = _Search(far, hope, far.floor).outward(guess, gain / 2, mass).lengths
        cut = search.outward(lengths, tolerance, mass)
        last, rest = search.remainder(cut, tolerance)
        if max(cut.error, rest) <= tolerance:
            break
        is_blamed = search.blamed(cut if cut.error > tolerance else last, mass)
        grows = is_blamed & (far.reach < [x.remoteness[-1] for x in far.scout.sides])
        if not ((finer := far.scout.finer()) or grows.any()):
            if cut.error > tolerance:  # No cut is good enough, so the grid takes all there is.
                cut = search.cut(np.where(is_blamed, search.reaching(1), cut.lengths))
            break
        further = FarSolution.of(finer or far.scout, far.reach * (1 + grows), eps)
        if isinstance(further, Failure):
            return further
        far = further
    if isinstance(cut.solution, Failure):
        return cut.solution
    rest += far._replace(tolerance=tolerance).past_the_marks()
    each = zip(far.rays, cut.lengths, cut.lengths > guess, strict=True)
    sides = tuple(_ended(far, ray, length, mass, is_far) for ray, length, is_far in each)
    return Cutoff(sides, cut.error + rest, rest, far.largest) if rest < math.inf else INFINITE


def past_the_far_field(far: FarSolution, change: float) -> float:
    """Estimate what lies past the far field, if the shortest cut makes this `change`."""
    search = _Search(far, far.plain, None)
    return search.remainder(_Cut(search.shortest, (), TOO_FAR, change), far.tolerance)[1]


class _Cut(NamedTuple):
    lengths: Lengths
    block: Block
    solution: Scouted | Failure
    error: float


@dataclasses.dataclass(frozen=True)
class _Search:
    """The search for a cut that keeps the `whole` solution, which has that `floor`."""

    far: FarSolution
    whole: Scouted
    floor: np.ndarray | None

    def outward(self, guess: Lengths, tolerance: float, mass: np.ndarray) -> _Cut:
        """Move a cut outward from a `guess`, until it meets `tolerance` or its limits."""
        limits, stride = np.maximum(self.reaching(KEPT), self.shortest), _FIRST_STRIDE
        lengths = np.minimum(guess, limits)
        while (cut := self.cut(lengths)).error > tolerance:
            if not (grows := self.blamed(cut, mass) & (lengths < limits)).any():
                break
            lengths = np.minimum(lengths + grows * np.ceil(stride * limits).astype(int), limits)
            stride *= 2
        return cut

    def remainder(self, known: _Cut, tolerance: float) -> tuple[_Cut, float]:
        """Estimate what lies past the far field. Also return the cut before its last third.

        The changes over the last two thirds start a geometric series. A small change may be that of
        a series which hardly falls, so it is passed over only if it is far below the `tolerance`.
        """
        lengths = self.reaching(KEPT)
        if SLOWEST * known.error <= tolerance and (known.lengths <= lengths).all():
            return known, 0.0
        last = known if (known.lengths == lengths).all() else self.cut(lengths)
        if last.error <= max(tolerance / SLOWEST, 2 * self.far.noise, self.whole.rounding):
            return last, 0.0
        before = self.cut(self.reaching(2 * KEPT - 1)).error - last.error
        return last, rest_of_series(before, last.error, tolerance)

    @property
    def shortest(self) -> Lengths:
        return np.array([x.least for x in self.far.rays])

    def reaching(self, share: float) -> Lengths:
        return np.array([x.reaching(share) for x in self.far.rays])

    def cut(self, lengths: Lengths) -> _Cut:
        ends, sides = np.array([[0, len(x) - 1] for x in self.far.nodes]), []
        for ray, k in zip(self.far.rays, lengths, strict=True):
            ends[ray.side.axis, ray.side.side] = ray.numbers[k]
            sides.append(ray.side._replace(end=ray.place(k)))
        block = tuple(slice(low, high + 1) for low, high in ends.tolist())
        nodes = [x[k] for x, k in zip(self.far.nodes, block, strict=True)]
        floor = None if self.floor is None else self.floor[:, *block]
        solution = self.far.scout.solve(sides, nodes, self.whole.values[0][block], floor)
        error = math.inf if isinstance(solution, Failure) else solution.distance(self.whole)
        return _Cut(lengths, block, solution, error)

    def blamed(self, cut: _Cut, mass: np.ndarray) -> Bool[np.ndarray, " sides"]:
        """Find the ends at which V has changed most, by how often either solve gets there."""
        rays = self.far.rays
        blame = 1.0 * (cut.lengths < [len(ray.x) - 1 for ray in rays])
        if isinstance(cut.solution, Scouted):
            change = abs(cut.solution.values - self.whole.values[:, *cut.block]).max(axis=0)
            own = cut.solution.occupation()
            for k, (ray, length) in enumerate(zip(rays, cut.lengths, strict=True)):
                i, end = ray.side.axis, -ray.side.side
                across = *cut.block[:i], slice(None), *cut.block[i + 1 :]
                there = ray.along(mass[across])[length:].sum(axis=0) + own.take(end, i).ravel()
                blame[k] *= there @ change.take(end, i).ravel()
        return blame >= blame.max() / 10


def _needed(ray: Ray, values: np.ndarray, mass: np.ndarray, eps: float) -> int:
    """Guess how many cells the grid needs, if the scout has none past that face yet.

    Each change in V counts for the share of its time that the process spends further out.
    """
    changes = np.max([abs(np.diff(ray.along(x), axis=0)) for x in values], axis=0)
    further = _beyond(ray.along(mass))[1:]
    is_visited = (further.sum(axis=1) > _VISITED) & (not ray.side.absorbs)
    is_needed = (_beyond((changes * further).sum(axis=1)) > _AIM * eps) | is_visited
    return int(is_needed.sum())


def _ended(far: FarSolution, ray: Ray, length: int, mass: np.ndarray, is_far: bool) -> Side:
    """Return the side, with its end a margin past the cut and with the chance of each place.

    If the cut `is_far` beyond its guess, the `mass` has missed a way there, so none is rare.
    """
    side, remoteness = ray.side, ray.side.at(ray.x, ray.side.remoteness)
    distances, is_shut = abs(ray.x - ray.x[0]), np.min(ray.along(far.plain.is_dead), axis=1)
    is_near = distances < _MARGIN * distances[length]
    is_near &= remoteness < remoteness[length] + math.log(2)
    last = max(is_near.sum(), (remoteness < _LEAST_PADDING).sum(), length + 1)
    last = min([last, len(ray.x) - 1, *(length + np.flatnonzero(is_shut[length + 1 :]))])
    chance = _beyond(ray.along(mass).sum(axis=1))
    rarity = -np.log(np.maximum(chance / chance[0], NEGLIGIBLE if is_far else 1e-300))
    rarity = np.interp(side.outward * side.places, side.outward * ray.x, rarity)
    (k,) = np.nonzero(ray.along(far.floor.max(axis=0) > -np.inf)[1 : last + 1].any(axis=1))
    prizes = np.array([ray.x[k + 1], np.diff(distances)[k]])
    return side._replace(end=ray.place(last), rarity=rarity, prizes=prizes)


def _beyond(x: np.ndarray) -> np.ndarray:
    return x[::-1].cumsum(axis=0)[::-1]

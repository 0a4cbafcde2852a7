"""Where the grid may end, and what ending it there costs.

The problem is solved on the far field, and again on the same nodes cut short. The two solves share
their discretisation error, so their difference is the error of the cut-off. Both use the scheme's
own operator in all states at once, so they know of every coupling, jump and intervention.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.interpolate import RegularGridInterpolator

from .._arrays import rounding
from .._limits import Failure
from .._problem.sampler import Sampler
from .far_field import Side, far_nodes, marks_of
from .features import NEGLIGIBLE, Features
from .prizes import NEAR, doubled_prizes
from .scales import Scales

# The shares of eps that the cut-off may cost, and that the first guess at it aims for.
_TOLERANCE, _AIM = 0.02, 1e-3
_NOISY = 0.2  # The most that it may cost if the far field's own iteration leaves that much.
# Even where V is flat, the grid covers all but this share of the process's time, since
# `simulate` and `distribution` follow it there.
_VISITED = 1e-5
# A cut that fails moves out by this share of its limit, and then by twice as much each time.
_FIRST_STRIDE = 1 / 32
# The grid ends this many times as far out as the cut that was tested, and at least this share of
# the box's width from its face, since a finer grid has a slightly different policy.
_MARGIN, _LEAST_PADDING = 1.25, 0.1
# The share of the far field that the grid may cover. The rest shows what a cut leaves out.
_KEPT = 2 / 3
# The remoteness of a first far field, past the distance that the process covers: in one state, and
# in more. There the nodes are fewer, and cells of very unlike sides slow the linear solver.
_FIRST_REACH = math.log(1e6), math.log(1e2)
_INFINITE = Failure(
    "The value is infinite: it keeps growing as the grid goes further past an open face. The "
    "rewards grow faster than the discount, the cost of an action or the tails of a jump allow."
)

Block = tuple[slice, ...]
Lengths = Int[np.ndarray, " sides"]  # The cells that a cut keeps past each face.


class Scouted(NamedTuple):
    """A scheme's solution on the far field, or on a block of its nodes."""

    values: Float[np.ndarray, "times *block"]
    actions: Float[np.ndarray, "m *block"]  # At time 0.
    asked: Sequence[np.ndarray]  # Along each axis, the nodes at which the error counts.
    is_dead: np.ndarray  # The nodes at which no action is feasible.
    # Computes the share of its time that the process spends at each node, from starts in the box.
    occupation: Callable[[], np.ndarray]

    def largest(self, change: np.ndarray, block: Block = ()) -> float:
        """Find the largest `change` at the asked nodes. It may be given on a `block` only."""
        asked = [x[k] for x, k in zip(self.asked, block, strict=True)] if block else self.asked
        return float(abs(change).max(axis=0)[np.ix_(*asked)].max())


class Solve(Protocol):
    def __call__(
        self, sides: Sequence[Side], nodes: Sequence[np.ndarray], guess: Any, floor: Any = None
    ) -> Scouted | Failure:
        """Solve on the `nodes` of each axis, perhaps from a `guess` at V.

        `floor` is a further payoff for stopping, by time and node.
        """


class Cutoff(NamedTuple):
    sides: tuple[Side, ...]
    error: float


def cut_off(
    sampler: Sampler,
    scales: Scales,
    sides: Sequence[Side],
    features: Sequence[Features],
    count: int,
    solve: Solve,
    eps: float,
) -> Cutoff | Failure:
    """Choose the end of each side, on a far field of `count` nodes an axis.

    The far field starts out far enough to hold the `features` of each state, and goes further on
    the sides where no cut is good enough.
    """
    box = sampler.problem.states
    marks = [marks_of(box, i, sides, x, count // 4) for i, x in enumerate(features)]
    of_marks = np.array([x.at(marks[x.axis], x.remoteness).max(initial=0) for x in sides])
    usual = _FIRST_REACH[len(box._moving) > 1] + math.log1p(scales.speed * scales.lifetime)
    least = (of_marks + 1) / _KEPT
    reach, may_shrink = np.maximum(least, usual), True
    while True:
        near = [x.within(y) for x, y in zip(sides, reach, strict=True)]
        nodes = [far_nodes(box, i, near, x, count) for i, x in enumerate(marks)]
        far, is_first, may_shrink = solve(near, nodes, None), may_shrink, False
        if isinstance(far, Failure) and is_first:  # Its widest cells may be all that is at fault.
            reach = np.maximum(least, usual / 3)
            continue
        if isinstance(far, Failure):
            return far
        rays = [_Ray.of(x, nodes[x.axis]) for x in near]
        tolerance = max(_TOLERANCE * eps, 16 * rounding() * far.largest(far.values))
        hope, is_prize = _with_prizes_doubled(sampler, rays, nodes, far, solve, tolerance)
        mass = far.occupation() if hope is far else (far.occupation() + hope.occupation()) / 2
        field = _FarField(rays, nodes, far, mass, solve)
        guess = np.array([x.needed(hope.values, mass, eps) for x in rays])
        cut = field.searched(guess, tolerance)
        if cut.error > tolerance and (noise := field.noise()) > tolerance / 2:
            cut = field.searched(guess, tolerance := max(min(2 * noise, _NOISY * eps), tolerance))
        if cut.error <= tolerance:
            break
        if not (grows := field.blamed(cut) & (reach < [x.remoteness[-1] for x in sides])).any():
            break
        reach *= 1 + grows
    if isinstance(cut.solution, Failure):
        return cut.solution
    error = cut.error if cut.error <= tolerance else field.extrapolated(cut)
    error += scales.lifetime * _past_the_marks(sampler, nodes, far, tolerance / scales.lifetime)
    each = zip(rays, cut.lengths, cut.lengths > guess, strict=True)
    ended = (x.ended(k, far.is_dead, is_prize, mass, is_far) for x, k, is_far in each)
    return Cutoff(tuple(ended), error) if error < math.inf else _INFINITE


def _with_prizes_doubled(
    sampler: Sampler,
    rays: Sequence["_Ray"],
    nodes: Sequence[np.ndarray],
    far: Scouted,
    solve: Solve,
    tolerance: float,
) -> tuple[Scouted, np.ndarray]:
    """Solve again with each far prize doubled, and mark the nodes of those prizes."""
    if not sampler.problem._has_decisions or sampler.model.is_average:
        return far, np.zeros_like(far.is_dead)
    in_box, is_kept = [np.arange(len(x)) for x in nodes], [np.ones(len(x), bool) for x in nodes]
    for ray in rays:
        in_box[ray.side.axis][ray.numbers] = ray.numbers[0]
        # V levels off at the end of a grid, which is no prize.
        last = min(ray.reaching(1 if ray.side.is_whole else _KEPT), max(len(ray.x) - 1 - NEAR, 0))
        is_kept[ray.side.axis][ray.numbers[last + 1 :]] = False
    floor = doubled_prizes(far.values, in_box, is_kept, sampler.problem.states._moving, tolerance)
    is_prize = np.max(floor, axis=0) > -np.inf
    hope = solve([x.side for x in rays], nodes, far.values[0], floor) if is_prize.any() else far
    return far if isinstance(hope, Failure) else hope, is_prize


class _Cut(NamedTuple):
    lengths: Lengths
    block: Block
    solution: Scouted | Failure
    error: float


class _FarField(NamedTuple):
    rays: list["_Ray"]
    nodes: list[np.ndarray]
    far: Scouted
    mass: np.ndarray
    solve: Solve

    def searched(self, guess: Lengths, tolerance: float) -> _Cut:
        """Move a cut outward from a `guess`, until it meets `tolerance` or its limits."""
        limits, stride = self.reaching(_KEPT), _FIRST_STRIDE
        lengths = np.minimum(guess, limits)
        while (cut := self.cut(lengths)).error > tolerance:
            if not (grows := self.blamed(cut) & (lengths < limits)).any():
                break
            lengths = np.minimum(lengths + grows * np.ceil(stride * limits).astype(int), limits)
            stride *= 2
        return cut

    def noise(self) -> float:
        """Measure what solving again changes with no cut, as an iteration goes on from its end."""
        return self.cut(np.array([len(ray.x) - 1 for ray in self.rays])).error

    def extrapolated(self, cut: _Cut) -> float:
        """Add to the error of a cut at its limits what lies past the far field.

        The changes over the last two thirds of the far field start a geometric series.
        """
        is_last = cut.lengths == self.reaching(_KEPT)
        shorter = self.cut(np.where(is_last, self.reaching(2 * _KEPT - 1), cut.lengths))
        return cut.error + _rest_of_series(shorter.error - cut.error, cut.error)

    def reaching(self, share: float) -> Lengths:
        """Cut at a share of each side's remoteness, unless the process can go no further."""
        return np.array([x.reaching(1 if x.side.is_whole else share) for x in self.rays])

    def cut(self, lengths: Lengths) -> _Cut:
        ends, sides = np.array([[0, len(x) - 1] for x in self.nodes]), []
        for ray, k in zip(self.rays, lengths, strict=True):
            ends[ray.side.axis, ray.side.side] = ray.numbers[k]
            sides.append(ray.side._replace(end=ray.place(k)))
        block = tuple(slice(low, high + 1) for low, high in ends.tolist())
        nodes = [x[k] for x, k in zip(self.nodes, block, strict=True)]
        whole = self.far.values[:, *block]
        if isinstance(solution := self.solve(sides, nodes, whole[0]), Failure):
            return _Cut(lengths, block, solution, math.inf)
        return _Cut(lengths, block, solution, self.far.largest(solution.values - whole, block))

    def blamed(self, cut: _Cut) -> Bool[np.ndarray, " sides"]:
        """Find the ends at which V has changed most, by how often either solve gets there."""
        blame = 1.0 * (cut.lengths < [len(ray.x) - 1 for ray in self.rays])
        if isinstance(cut.solution, Scouted):
            change = abs(cut.solution.values - self.far.values[:, *cut.block]).max(axis=0)
            own = cut.solution.occupation()
            for k, (ray, length) in enumerate(zip(self.rays, cut.lengths, strict=True)):
                i, end = ray.side.axis, -ray.side.side
                across = *cut.block[:i], slice(None), *cut.block[i + 1 :]
                mass = ray.along(self.mass[across])[length:].sum(axis=0) + own.take(end, i).ravel()
                blame[k] *= mass @ change.take(end, i).ravel()
        return blame >= blame.max() / 10


class _Ray(NamedTuple):
    """The nodes past one face: their `numbers` along the axis, from the face outward, and place."""

    side: Side
    numbers: Int[np.ndarray, " count"]
    x: Float[np.ndarray, " count"]

    @staticmethod
    def of(side: Side, nodes: np.ndarray) -> "_Ray":
        face = abs(nodes - side.places[0]).argmin()
        index = np.arange(face, len(nodes) if side.side else -1, side.outward)
        return _Ray(side, index, nodes[index])

    def reaching(self, share: float) -> int:
        """Count the cells out to this share of the far field's remoteness."""
        remoteness = self.side.at(self.x, self.side.remoteness)
        return int((remoteness[1:] <= share * remoteness[-1]).sum())

    def place(self, length: int) -> float:
        """Return where a cut ends. At the face or an edge that is the exact place, not its node."""
        ends = {0: self.side.places[0], len(self.x) - 1: self.side.places[-1]}
        return float(ends.get(length, self.x[length]))

    def along(self, u: np.ndarray) -> Float[np.ndarray, "count rest"]:
        return np.moveaxis(u, self.side.axis, 0)[self.numbers].reshape(len(self.numbers), -1)

    def needed(self, values: np.ndarray, mass: np.ndarray, eps: float) -> int:
        """Guess how many cells the grid needs.

        Each change in V counts for the share of its time that the process spends further out.
        """
        changes = np.max([abs(np.diff(self.along(x), axis=0)) for x in values], axis=0)
        further = _beyond(self.along(mass))[1:]
        is_visited = (further.sum(axis=1) > _VISITED) & (not self.side.absorbs)
        return int(((_beyond((changes * further).sum(axis=1)) > _AIM * eps) | is_visited).sum())

    def ended(
        self, length: int, is_dead: np.ndarray, is_prize: np.ndarray, mass: np.ndarray, is_far: bool
    ) -> Side:
        """Return the side, with its end a margin past the cut and with the chance of each place.

        If the cut `is_far` beyond its guess, the `mass` has missed a way there, so none is rare.
        """
        side, remoteness = self.side, self.side.at(self.x, self.side.remoteness)
        distances, is_shut = abs(self.x - self.x[0]), np.min(self.along(is_dead), axis=1)
        is_near = distances < _MARGIN * distances[length]
        is_near &= remoteness < remoteness[length] + math.log(2)
        last = max(is_near.sum(), (remoteness < _LEAST_PADDING).sum(), length + 1)
        last = min([last, len(self.x) - 1, *(length + np.flatnonzero(is_shut[length + 1 :]))])
        chance = _beyond(self.along(mass).sum(axis=1))
        rarity = -np.log(np.maximum(chance / chance[0], NEGLIGIBLE * is_far))
        rarity = np.interp(side.outward * side.places, side.outward * self.x, rarity)
        (k,) = np.nonzero(self.along(is_prize)[1 : last + 1].any(axis=1))
        prizes = np.array([self.x[k + 1], np.diff(distances)[k]])
        return side._replace(end=self.place(last), rarity=rarity, prizes=prizes)


def _beyond(x: np.ndarray) -> np.ndarray:
    return x[::-1].cumsum(axis=0)[::-1]


def _rest_of_series(first: float, second: float) -> float:
    """Sum the terms that follow these two in a geometric series."""
    return second**2 / (first - second) if second < first else math.inf


def _past_the_marks(sampler: Sampler, nodes: list[np.ndarray], far: Scouted, least: float) -> float:
    """Estimate the rate at which V gains from the marks past the last quantiles of their rules.

    The gains from the two outermost marks at each end start a geometric series, unless they are
    below the rate `least`.
    """
    if not any(x.marks.is_continuous for x in sampler.model.jumps):
        return 0.0
    index = np.ix_(*(np.flatnonzero(x)[:: 1 + x.sum() // 8] for x in far.asked))
    nodes = [x[:k] for x, k in zip(nodes, far.values.shape[1:], strict=True)]
    s = np.array(np.broadcast_arrays(*map(np.take, nodes, index))).reshape(len(nodes), -1)
    sample = sampler(np.vstack([0 * s[0], s, *(a[index].ravel() for a in far.actions)]))
    low, high = np.array([x[[0, -1]] for x in nodes]).T
    at = RegularGridInterpolator(nodes, np.moveaxis(far.values, 0, -1))
    to = np.nan_to_num(s + sample.jump_move).transpose(0, 2, 1).clip(low, high)
    gains, first, total = (abs(at(to) - at(s.T)).max(axis=2) * sample.jump_rate).max(axis=1), 0, 0.0
    for jump in sampler.model.jumps:
        own = gains[first : (first := first + len(jump.marks.few.values))]
        for inner, outer in (own[1::-1], own[-2:]) if jump.marks.is_continuous else ():
            total += _rest_of_series(inner, outer) if outer > least else outer
    return total

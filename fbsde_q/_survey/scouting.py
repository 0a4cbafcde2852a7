"""A scheme's solution on the far field, against which a shorter grid is judged."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from scipy.interpolate import RegularGridInterpolator

from .._arrays import rounding
from .._limits import Failure
from .._problem.sampler import Sampler
from .far_field import Side
from .prizes import NEAR, doubled_prizes
from .scales import Scales

TOLERANCE = 0.02  # The share of eps that the cut-off may cost.
# The share of the far field that the grid may cover. The rest shows what a cut leaves out.
KEPT = 2 / 3
FINER = 4
SLOWEST = 64  # The most that the rest of a series counts for, over a last term within tolerance.
# On the rest of a series, in which a slower one may hide. It covers a rest that falls like 1 / n.
_MARGIN = 4
# The remoteness of a first far field, past the distance that the process covers: in one state, and
# in more. There the nodes are fewer, and cells of very unlike sides slow the linear solver.
_FIRST_REACH = math.log(1e6), math.log(1e2)


class Scouted(NamedTuple):
    """A scheme's solution on the far field, or on a block of its nodes."""

    values: Float[np.ndarray, "times *block"]
    actions: Float[np.ndarray, "m *block"]  # At time 0.
    answers: np.ndarray  # What eps covers. Every block gives it at the same points.
    asked: Sequence[np.ndarray]  # Along each axis, the nodes of those points.
    is_dead: np.ndarray  # The nodes at which no action is feasible.
    # Computes the share of its time that the process spends at each node, from starts in the box.
    occupation: Callable[[], np.ndarray]

    @property
    def rounding(self) -> float:
        """The change in the answers that rounding could make."""
        return 4 * rounding() * float(abs(self.values).max(axis=0)[np.ix_(*self.asked)].max())

    def distance(self, other: "Scouted") -> float:
        return float(abs(self.answers - other.answers).max())


class Scout(Protocol):
    """A scheme that can solve on the far field."""

    sampler: Sampler
    scales: Scales
    sides: Sequence[Side]
    marks: Sequence[np.ndarray]  # Along each axis, places that the far field must hold.
    ends: Float[np.ndarray, "2 n"]  # No cut is shorter than this.

    def nodes(self, sides: Sequence[Side]) -> list[np.ndarray]:
        """Place the nodes of each axis, out to the end of each of the `sides`."""

    def finer(self) -> "Scout | None":
        """Return a scout that is `FINER`, if one is affordable.

        Wide cells and long steps misjudge the tails of the process, the more so the further out.
        """

    def solve(
        self, sides: Sequence[Side], nodes: Sequence[np.ndarray], guess: Any, floor: Any = None
    ) -> Scouted | Failure:
        """Solve on the `nodes` of each axis, perhaps from a `guess` at V.

        `floor` is a further payoff for stopping, by time and node.
        """


class Ray(NamedTuple):
    """The nodes past one face: their `numbers` along the axis, from the face outward, and place."""

    side: Side
    numbers: Int[np.ndarray, " count"]
    x: Float[np.ndarray, " count"]
    least: int  # The cells of the shortest cut.

    @staticmethod
    def of(side: Side, nodes: np.ndarray, end: float) -> "Ray":
        face = abs(nodes - side.places[0]).argmin()
        index = np.arange(face, len(nodes) if side.side else -1, side.outward)
        return Ray(side, index, nodes[index], int(abs(nodes[index] - end).argmin()))

    def reaching(self, share: float) -> int:
        """Count the cells out to this share of the far field's remoteness, or else all of them.

        All count if the process can go no further.
        """
        remoteness = self.side.at(self.x, self.side.remoteness)
        is_near = remoteness[1:] <= (1 if self.side.is_whole else share) * remoteness[-1]
        return int(is_near.sum())

    def place(self, length: int) -> float:
        """Return where a cut ends. At the face or an edge that is the exact place, not its node."""
        ends = {0: self.side.places[0], len(self.x) - 1: self.side.places[-1]}
        return float(ends.get(length, self.x[length]))

    def along(self, u: np.ndarray) -> Float[np.ndarray, "count rest"]:
        return np.moveaxis(u, self.side.axis, 0)[self.numbers].reshape(len(self.numbers), -1)


class FarSolution(NamedTuple):
    scout: Scout
    reach: Float[np.ndarray, " sides"]
    rays: list[Ray]
    nodes: list[np.ndarray]
    tolerance: float
    plain: Scouted
    hope: Scouted  # With each far prize doubled. It is `plain` if there is none.
    floor: Float[np.ndarray, "times *grid"]  # Those doubled prizes, and -inf at the other nodes.
    noise: float  # What solving again changes with no cut, as an iteration goes on from its end.

    @staticmethod
    def first(scout: Scout, eps: float) -> "FarSolution | Failure":
        """Solve on a far field that holds the scout's marks."""
        of_marks = [x.at(scout.marks[x.axis], x.remoteness).max(initial=0) for x in scout.sides]
        usual = _FIRST_REACH[len(scout.sampler.problem.states._moving) > 1]
        usual += math.log1p(scout.scales.travel)
        least = (np.array(of_marks) + 1) / KEPT
        far = FarSolution.of(scout, np.maximum(least, usual), eps)
        if isinstance(far, Failure):  # Its widest cells may be all that is at fault.
            return FarSolution.of(scout, np.maximum(least, usual / 3), eps)
        return far

    @staticmethod
    def of(scout: Scout, reach: np.ndarray, eps: float) -> "FarSolution | Failure":
        sides = [x.within(y) for x, y in zip(scout.sides, reach, strict=True)]
        nodes = scout.nodes(sides)
        if isinstance(plain := scout.solve(sides, nodes, None), Failure):
            return plain
        rays = [Ray.of(x, nodes[x.axis], scout.ends[x.side, x.axis]) for x in sides]
        tolerance = max(TOLERANCE * eps, 4 * plain.rounding)
        # An iteration that has come a long way may end early, and every cut would be blamed for it.
        noise, before = math.inf if scout.scales.horizon == math.inf else 0.0, math.inf
        while tolerance / 2 < noise <= before / 2:
            if isinstance(again := scout.solve(sides, nodes, plain.values[0]), Failure):
                break
            plain, noise, before = again, again.distance(plain), noise
        floor = _doubled_prizes(scout.sampler, rays, nodes, plain.values, tolerance)
        hope = scout.solve(sides, nodes, plain.values[0], floor) if floor.max() > -np.inf else plain
        hope = plain if isinstance(hope, Failure) else hope
        return FarSolution(scout, reach, rays, nodes, tolerance, plain, hope, floor, noise)

    @property
    def largest(self) -> float:
        return float(max(abs(x.answers).max() for x in (self.plain, self.hope)))

    def past_the_marks(self) -> float:
        """Estimate what V gains from the marks past the last quantiles of their rules.

        The gains from the two outermost marks at each end start a geometric series.
        """
        sampler, far, lifetime = self.scout.sampler, self.plain, self.scout.scales.lifetime
        if not any(x.marks.is_continuous for x in sampler.model.jumps):
            return 0.0
        index = np.ix_(*(np.flatnonzero(x)[:: 1 + x.sum() // 8] for x in far.asked))
        nodes = [x[:k] for x, k in zip(self.nodes, far.values.shape[1:], strict=True)]
        s = np.array(np.broadcast_arrays(*map(np.take, nodes, index))).reshape(len(nodes), -1)
        sample = sampler(np.vstack([0 * s[0], s, *(a[index].ravel() for a in far.actions)]))
        low, high = np.array([x[[0, -1]] for x in nodes]).T
        at = RegularGridInterpolator(nodes, np.moveaxis(far.values, 0, -1))
        to = np.nan_to_num(s + sample.jump_move).transpose(0, 2, 1).clip(low, high)
        gains = lifetime * (abs(at(to) - at(s.T)).max(axis=2) * sample.jump_rate).max(axis=1)
        first, total = 0, 0.0
        for jump in sampler.model.jumps:
            own = gains[first : (first := first + len(jump.marks.few.values))]
            for inner, outer in (own[1::-1], own[-2:]) if jump.marks.is_continuous else ():
                total += rest_of_series(inner, outer, self.tolerance)
        return float(total)


def rest_of_series(first: float, second: float, tolerance: float) -> float:
    """Sum the terms that follow these two in a geometric series, and add a margin.

    Two terms within the `tolerance` are too uncertain to show that a series diverges.
    """
    rest = _MARGIN * second**2 / (first - second) if second < first else math.inf
    return rest if second > tolerance else min(rest, SLOWEST * second)


def _doubled_prizes(
    sampler: Sampler,
    rays: Sequence[Ray],
    nodes: Sequence[np.ndarray],
    values: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Double the prizes that a longer cut than the shortest may hold."""
    if not sampler.problem._has_decisions or sampler.model.is_average:
        return np.full_like(values, -np.inf)
    in_box = [np.arange(len(x)) for x in nodes]
    is_kept, is_held = ([np.ones(len(x), bool) for x in nodes] for _ in range(2))
    for ray in rays:
        in_box[ray.side.axis][ray.numbers] = ray.numbers[0]
        # V levels off at the end of a grid, which is no prize.
        last = min(max(ray.reaching(KEPT), ray.least), max(len(ray.x) - 1 - NEAR, 0))
        is_kept[ray.side.axis][ray.numbers[last + 1 :]] = False
        is_held[ray.side.axis][ray.numbers[ray.least + 1 :]] = False
    floor = doubled_prizes(values, in_box, is_kept, sampler.problem.states._moving, tolerance)
    floor[np.ix_(np.arange(len(floor)), *is_held)] = -np.inf
    return floor

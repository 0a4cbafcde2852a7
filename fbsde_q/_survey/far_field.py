"""The far field: a coarse grid that goes far past each open face of the box."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats, rounding
from .._problem.sampler import BATCH, Columns, Sampler
from .._problem.sets import Box
from .._sde.region import Region
from .boundaries import Boundary, closing_roots, domain_edge
from .enclosure import Unbounded
from .features import NEGLIGIBLE, Features
from .lines import Span
from .parts import parts_of, sampled
from .scales import Scales

# The far field may go to this multiple of the box's width, or of the distance that the process
# covers if that is more, or this many times nearer to zero: in one state, where floats set the
# limit, and in more, where the nodes do.
_FARTHEST = 1e30, 1e9
# The survey goes this far, and the nodes go this many times nearer to an edge that has a node.
_SURVEYED = 1e9
_LARGEST = 1e36  # Float32 overflows not much later.
# A narrow feature gets nodes of its own if it is less than this wide, in remoteness.
_NARROW = 0.05
# A function dies away if its last decade of distance still takes it below this share of itself.
_DYING = 0.9
_DIGITS = 8  # The least mean size of a jump, in units of the last digit of its start.
_IN_A_DECADE, _LINES = 11, 16  # The places at which the functions are sampled.
_SURVEYED_NODES = 48  # The first nodes of an axis in the search for features.


class Side(NamedTuple):
    """What lies past one open face of the box."""

    axis: int
    side: int
    # The remoteness is about the logarithm of the distance from the face, in widths of the box. It
    # also rises on the way to zero or an edge, and as the user's functions grow.
    places: Float[np.ndarray, " places"]
    remoteness: Float[np.ndarray, " places"]
    growth: Float[np.ndarray, " places"]  # About the logarithm of V, over V at the face.
    edge: Boundary | None  # A limit to the extension, as where a function becomes undefined.
    # Whether a path that gets to the end counts as gone for ever. Otherwise the end reflects.
    absorbs: bool
    end: float  # Where the grid ends.
    rarity: Float[np.ndarray, " places"]  # Minus the logarithm of the chance of getting there.
    # The places of the prizes that may be worth the journey, and the far field's cell widths there.
    prizes: Float[np.ndarray, "2 count"] = np.zeros((2, 0))
    stays_off_zero: bool = False  # Whether no path crosses zero, which the places then approach.

    @property
    def outward(self) -> int:
        return 2 * self.side - 1

    @property
    def is_whole(self) -> bool:
        """Tell whether the far field covers all that the process can reach."""
        edge = self.edge
        return len(self.places) == 1 or (
            edge is not None and edge.short_of is None and self.places[-1] == edge.place
        )

    def goes_past(self, end: float) -> bool:
        """Tell whether the process can go past a grid that has this `end`."""
        if self.is_whole:
            return bool(self.outward * (floats(self.end) - end) > 0)
        return not (self.stays_off_zero and self.outward * end >= 0)

    @property
    def surveyed(self) -> "Side":
        return self.within(2 * math.log(_SURVEYED))  # The functions' growth counts too.

    @property
    def is_wall(self) -> bool:
        """Tell whether the grid ends at an edge that the process does not avoid by itself."""
        return self.edge is not None and not self.edge.natural and self.end == self.edge.place

    def at(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Interpolate `values` from the places to `x`."""
        return np.interp(self.outward * x, self.outward * self.places, values)

    def doubling(self, x: np.ndarray) -> np.ndarray:
        """Return the distance over which V doubles at each of `x`. It is infinite off this side."""
        rates = np.pad(np.diff(self.growth) / abs(np.diff(self.places)), 1)
        with np.errstate(divide="ignore"):
            return (
                math.log(2) / rates[np.searchsorted(self.outward * self.places, self.outward * x)]
            )

    def within(self, remoteness: float) -> "Side":
        """Leave out the places that are more remote than this."""
        kept = slice(np.count_nonzero(self.remoteness <= remoteness) + 1)
        arrays = {x: getattr(self, x)[kept] for x in ("places", "remoteness", "growth", "rarity")}
        return self._replace(**arrays, end=float(arrays["places"][-1]))

    def up_to(self, edge: Boundary) -> "Side":
        """End at an `edge` of the region, if that is on this side and nearer than its end."""
        if (edge.axis, edge.side) != self[:2] or self.outward * (self.end - edge.place) <= 0:
            return self
        is_before = self.outward * (self.places - edge.place) < 0
        side = self.within(self.remoteness[is_before].max(initial=-1))
        return side._replace(
            places=np.append(side.places[:-1], edge.place), edge=edge, end=edge.place
        )

    def reached(self, rarities: np.ndarray) -> np.ndarray:
        """Find the farthest place before the end that has each of the `rarities`, or a prize."""
        counts = np.searchsorted(np.maximum.accumulate(self.rarity), rarities, "right")
        prize = (self.outward * self.prizes[0]).max(initial=-np.inf)
        places = self.outward * self.places[np.maximum(counts - 1, 0)]
        return self.outward * np.minimum(np.maximum(places, prize), self.outward * self.end)

    def spaced(self, count: int, first: float) -> np.ndarray:
        """Place `count` nodes past the face. The first is `first` from it, in remoteness."""
        share, total = np.linspace(0, 1, count + 1)[1:], self.remoteness[-1]
        near = min(first * count, total)
        return np.interp(near * share + (total - near) * share**2, self.remoteness, self.places)


class _Limits(NamedTuple):
    distance: float
    growth: float


def sides_of(
    sampler: Sampler, scales: Scales, eps: float, factor: float = math.inf
) -> tuple[Side, ...]:
    """Describe each open side, as far as no state and no function grows by more than `factor`."""
    # The box may hold only the faint tail of a payoff, from which any prize would be a vast growth.
    box, scales = sampler.problem.states, scales._replace(value=max(scales.value, NEGLIGIBLE * eps))
    roots = closing_roots(sampler, Region.of(box))
    faces = np.argwhere(np.array(box.boundary) == "open").tolist()
    farthest = min(_FARTHEST[len(box._moving) > 1], factor)
    most = _Limits(farthest, min(farthest**2, _LARGEST, factor))
    return tuple(_side(sampler, scales, axis, side, roots, most) for axis, side in faces)


def far_nodes(
    box: Box, i: int, sides: Sequence[Side], marked: np.ndarray, count: int
) -> np.ndarray:
    """Place up to `count` nodes on axis `i`: the `marked`, even ones in the box, and wider ones."""
    if (levels := box._levels[i]) is not None:
        return floats(levels).astype(float)
    faces, cells = np.array([box.low[i], box.high[i]]), count // 6
    sides = [x for x in sides if x.axis == i and len(x.places) > 1]
    each = (count - cells - 1 - len(marked)) // 2
    fixed = floats([*faces, *(x.places[-1] for x in sides)])
    outside = (x.spaced(each, 1 / cells) for x in sides)
    x = np.unique(floats(np.concatenate([np.linspace(faces[0], faces[1], cells + 1), *outside])))
    # A node that nearly meets another would make the equations stiff.
    taken = np.append(fixed, marked[(x[0] < marked) & (marked < x[-1])])
    is_free = abs(x[:, None] - taken).min(axis=1) > np.gradient(x) / 8
    return np.union1d(x[is_free], taken).astype(float)


def far_spans(box: Box, sides: Sequence[Side], eps: float) -> list[Span]:
    """Return the spans in which the survey looks for the features of the far field."""
    sides = [x.surveyed for x in sides]
    lines = {i: far_nodes(box, i, sides, np.zeros(0), _SURVEYED_NODES) for i in box._moving}
    return [Span(1 + i, x, np.full(len(x), NEGLIGIBLE * eps)) for i, x in lines.items()]


def marks_of(box: Box, i: int, sides: Sequence[Side], features: Features, most: int) -> np.ndarray:
    """Choose nodes on axis `i` for the nearest breaks, and for the narrowest other features."""
    faces, breaks = (
        np.array([box.low[i], box.high[i]]),
        np.append(features.jumps[:, 0], features.kinks),
    )
    breaks = breaks[np.argsort(abs(breaks - faces.mean()))][
        : most // (1 + bool(len(features.places)))
    ]
    ends = features.places + features.widths * [[-1], [1]]
    extents = sum(np.ptp(x.at(ends, x.remoteness), axis=0) / 2 for x in sides if x.axis == i)
    order = np.lexsort([abs(features.places - faces.mean()), np.log(features.widths) // 2])
    order = order[(extents + 0 * features.widths)[order] < _NARROW]
    nodes, places, widths = breaks.tolist(), features.places[order], features.widths[order]
    while len(places) and len(nodes) + 3 <= most:
        nodes += (places[0] + widths[0] * np.array([-3, 0, 3])).tolist()
        is_left = abs(places - places[0]) > 4 * widths
        places, widths = places[is_left], widths[is_left]
    x = np.unique(floats(nodes))
    return x[np.diff(x, prepend=-np.inf) > 1e-4 * np.ptp(faces)]


def _side(
    sampler: Sampler, scales: Scales, axis: int, side: int, roots: list[Boundary], most: _Limits
) -> Side:
    box, outward = sampler.problem.states, 2 * side - 1
    face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
    edge, gap = _nearest_edge(sampler, axis, side, roots, most.distance), math.inf
    if edge is not None:
        gap = max(outward * (edge.place - face), 0)
        edge = edge if gap else dataclasses.replace(edge, place=face)
    barriers = (x for x in (0, -outward * face) if 0 <= x < gap * (1 - 1e-3))
    closed = (x for x in barriers if is_closed(sampler, scales, axis, side, face + outward * x))
    barrier = next(closed, gap)
    if barrier == 0:
        none = np.zeros(1)
        return Side(axis, side, np.array([face]), none, none, edge, False, face, none)

    distances = np.append(0, width * _spread(1e-3, most.distance * max(scales.travel, 1)))
    places, remoteness = face + outward * distances, np.log1p(distances / width)
    if barrier < distances[-1]:  # A function may have a pole there, so the cells shrink toward it.
        own = edge if barrier == gap else None
        places, remoteness = _approach(face, width, distances, own, most.distance)
    places, kept = np.unique(floats(outward * places.clip(-_LARGEST, _LARGEST)), return_index=True)
    places, remoteness = outward * places.astype(float), remoteness[kept]
    if edge is not None and places[-1] == floats(edge.place):
        places[-1] = edge.place

    growth = _growth(sampler, scales, lines := _along(sampler, axis, places))
    count = int((growth <= math.log(most.growth)).sum())
    if scales.horizon == math.inf and not scales.rate and sampler.model.jumps:
        count = min(count, _places_with_jumps(sampler, lines, axis))
    count = max(count, 2)
    places, growth = places[:count], growth[:count].clip(max=math.log(most.growth))
    remoteness = remoteness[:count] + growth / 2
    at_edge = edge is not None and places[-1] == edge.place
    last = places[np.searchsorted(remoteness, remoteness[-1] - np.log([10, 1]))]
    if abs(places[-1]) < 1e-5 * abs(face):  # Floats may go far nearer to zero than the grid does.
        last = face * np.array([10, 1]) / _FARTHEST[0]
    absorbs = _is_idle(sampler, scales, _along(sampler, axis, last), axis if at_edge else None)
    far = Side(axis, side, places, remoteness, growth, edge, absorbs, places[-1], 2 * remoteness)
    return far._replace(stays_off_zero=bool(barrier < gap))


def _approach(
    face: float, width: float, distances: np.ndarray, edge: Boundary | None, nearest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return places from the face toward an `edge`, or else toward zero, and their remoteness.

    Both follow the logarithm of the distance to the pole, even if the edge is short of it. The
    process knows nothing of such an edge, so it does not slow down there.
    """
    pole = 0.0
    if edge is not None and edge.short_of is not None:
        pole, nearest = edge.short_of, (face - edge.short_of) / (edge.place - edge.short_of)
    elif edge is not None:
        pole, nearest = edge.place, _SURVEYED
    length = abs(face - pole)
    first = 1 - distances[distances < length / 10] / length
    left = np.append(first, 1 / _spread(1.1, max(nearest, 2)))
    left = np.append(left[:-1][left[:-1] > 1 / nearest], 1 / nearest)
    places = pole + (face - pole) * left
    places[0], places[-1] = face, edge.place if edge else places[-1]
    return places, np.log1p(length * (1 - left) / width) - np.log(left)


def _spread(first: float, last: float) -> np.ndarray:
    return np.geomspace(first, last, math.ceil(_IN_A_DECADE * math.log10(last / first)))


def _growth(sampler: Sampler, scales: Scales, lines: np.ndarray) -> np.ndarray:
    """Estimate the logarithm of V's growth along some `lines`. An overflow makes it infinite."""
    sample = sampler(lines.reshape(len(lines), -1))
    sizes = abs(sampled(sampler, scales, lines)).max(axis=(0, 1))
    rates = sample.discount.sum(axis=0).reshape(lines.shape[1:]).min(axis=0).astype(float)
    growth = np.log(sizes + scales.value) - scales.lifetime * np.nan_to_num(rates).clip(
        -_LARGEST, 0
    )
    overflows = (abs(sample.rows) > _LARGEST).any(axis=0).reshape(lines.shape[1:]).any(axis=0)
    return np.maximum.accumulate(np.where(overflows, np.inf, growth - growth[0]))


def _places_with_jumps(sampler: Sampler, lines: np.ndarray, axis: int) -> int:
    """Count the places of the `lines` before rounding swallows jumps that still matter there.

    Past them the drift would rule alone, and could trap for ever the paths that should escape.
    """
    sample, places = sampler(lines.reshape(len(lines), -1)), lines[1 + axis, 0]

    def by_place(x: np.ndarray) -> np.ndarray:
        return np.nan_to_num(x.astype(float)).sum(axis=0).reshape(lines.shape[1:]).mean(axis=0)

    rates, moves = sample.jump_rate.astype(float), abs(sample.jump_move[:, axis])
    flow, rate = by_place(rates * moves), by_place(rates * (moves > 0))[0]
    variance, distance = (
        by_place(sample.diffusion[axis].astype(float) ** 2),
        abs(places - places[0]),
    )
    others = by_place(abs(sample.drift[axis, None])) + variance / distance.clip(1 / _LARGEST)
    is_rounded = np.maximum(flow, flow[0]) < rate * _DIGITS * rounding() * abs(places)
    return int(np.append(is_rounded & (flow[0] > NEGLIGIBLE * others), True).argmax())


def _along(sampler: Sampler, axis: int, places: np.ndarray) -> np.ndarray:
    points = np.repeat(sampler.draw(_LINES, on_faces=0.5)[:, :, None], len(places), axis=2)
    points[1 + axis] = places
    return points


def _is_idle(sampler: Sampler, scales: Scales, pairs: np.ndarray, edge_axis: int | None) -> bool:
    """Tell whether the discount and the reward die away, from the first to the second of `pairs`.

    A path could then go on outward for ever, and never be discounted. An end that reflected would
    keep it instead, until it returned or until the discount had added up. To stay at an edge, the
    path's motion along that axis must die away too.
    """
    if scales.horizon < math.inf or sampler.model.is_average:
        return False

    def sizes(points: Columns) -> np.ndarray:
        sample = sampler(points)
        rows = [
            sample.reward,
            (sample.discount.sum(axis=0) + float(sampler.model.discount)).clip(0),
        ]
        if edge_axis is not None:
            rows += [sample.drift[edge_axis], *sample.diffusion[edge_axis]]
        return np.abs(rows)

    near, far = sizes(pairs[..., 0]), sizes(pairs[..., 1])
    return bool(((far <= _DYING * near) & (far < np.inf)).all(axis=0).any())


def is_closed(sampler: Sampler, scales: Scales, axis: int, side: int, place: float) -> bool:
    """Prove that no path crosses `place`, whatever the other states, the time and the action."""
    model, box, outward = sampler.model, sampler.problem.states, 2 * side - 1
    reach = _SURVEYED * (box.high - box.low)
    states = box._bounds.clip(box.low - reach, box.high + reach)
    ends = np.column_stack([[0, scales.horizon if model.reads_time else 0], states])
    ends[:, 1 + axis] = place
    pushes = {f"{x.name}.to" for x in model.interventions if x.is_push}
    motion = () if _is_fenced(sampler, axis, side, place) else ("diffusion", "drift")
    for part in parts_of(sampler, scales):
        if part.name in motion or part.name.endswith(".to"):
            try:
                bounds = part.bounds(*part.slabs(box, ends, by_example=False), np.zeros_like)
            except Unbounded:
                return False
            low, high = (x.reshape(sampler.n, -1)[axis] for x in bounds[:2])
            start = floats(place) if part.name.endswith(".to") and part.name not in pushes else 0
            ways = (-1, 1) if part.name == "diffusion" else (outward,)
            if not all((way * (x - start) <= 0).all() for way in ways for x in (low, high)):
                return False
    return True


def _is_fenced(sampler: Sampler, axis: int, side: int, place: float) -> bool:
    """Tell whether no feasible action crosses `place`, and no action is feasible just past it.

    A budget constraint keeps wealth positive in that way.
    """
    if sampler.model.feasible is None:
        return False
    box, outward = sampler.problem.states, 2 * side - 1
    on, past = (sampler.draw(BATCH, on_faces=0.5) for _ in range(2))
    on[1 + axis], past[1 + axis] = place, place + outward * 1e-3 * (box.high - box.low)[axis]
    there, is_allowed = sampler(on), sampler.is_feasible(on)
    crosses = (outward * there.drift[axis] > 0) | there.diffusion[axis].any(axis=0)
    return bool(is_allowed.any() and not (crosses & is_allowed | sampler.is_feasible(past)).any())


def _nearest_edge(
    sampler: Sampler, axis: int, side: int, roots: list[Boundary], factor: float
) -> Boundary | None:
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
    return domain_edge(sampler, axis, side, factor) or root

"""The space-time grid of a solve: its first nodes, and finer ones where the error arises."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .._arrays import floats, rounding
from .._problem.choices import Choices
from .._problem.sampler import BATCH, Sampler
from .._survey.actions import Scan, scan_of
from .._survey.copies import with_copies
from .._survey.far_field import Side, far_spans, sides_of
from .._survey.features import NEGLIGIBLE, NO_FEATURES, Features, features_of, time_span
from .._survey.lines import Span
from .._survey.scales import Scales
from .._survey.thresholds import with_thresholds
from .padding import padded_shape, work_at_a_node
from .spacing import NEAREST, Nested, nested

# By the number of continuous states: the cells across the box on a first grid, and how fast the
# cell width may grow with distance.
_FIRST_CELLS = {1: 160, 2: 28, 3: 12}
_GRADATION = {1: 0.12, 2: 0.25, 3: 0.35}
_OUTER_GRADATION = 0.5
_FIRST_STEPS, _TIME_GRADATION = 24, 0.4
# How many times narrower the first cells are at a kink or an exit, and at a discontinuity.
_AT_A_KINK, _AT_A_JUMP = 4, 32
_AT_A_PRIZE = {1: 16, 2: 4, 3: 2}  # The first cells in one far-field cell beside a prize.
_AFTER_A_JUMP = 1e-5  # The first step, as a share of the horizon.
_TRIES = 16  # The actions that are sampled at one state.


@dataclasses.dataclass(frozen=True)
class Grids:
    """The nodes in time and space. `features` and `lines` list the time first, then each state."""

    sampler: Sampler
    scales: Scales
    covered: tuple[float, ...]  # Times that must be nodes.
    sides: tuple[Side, ...]
    features: tuple[Features, ...]
    lines: tuple[Nested, ...]
    scan: Scan

    @staticmethod
    def far(sampler: Sampler, covered: tuple[float, ...], eps: float) -> "Grids":
        """Survey the far field. Only its times are laid."""
        scales, box, n = Scales.of(sampler), sampler.problem.states, sampler.n
        sides = sides_of(sampler, scales, eps)
        scan = scan_of(sampler, scales, eps)
        grids = Grids(sampler, scales, covered, sides, (NO_FEATURES,) * (1 + n), (), scan)
        if grids.is_open:
            spans = [*grids._time_spans(eps), *far_spans(box, sides, eps)]
            grids = dataclasses.replace(grids, features=features_of(sampler, scales, spans))
        return dataclasses.replace(grids, lines=(grids._marked(0, *grids._first_times()),))

    def first(self, sides: tuple[Side, ...], eps: float) -> "Grids":
        """Lay the first grid, whose `sides` cut the far field short, and survey it."""
        n, spans = self.sampler.n, self._time_spans(eps)
        grids = dataclasses.replace(self, sides=sides, features=(NO_FEATURES,) * (1 + n))
        times, steps = grids._first_times()
        wanted = [(times, steps.clip(max=grids._longest_step)), *map(grids._first_widths, range(n))]
        for i in self.sampler.problem.states._moving:
            line = grids._line(1 + i, *wanted[1 + i], NO_FEATURES)
            x = line.x[line.coarse(2)]
            spans.append(Span(1 + i, x, NEGLIGIBLE * eps / grids.importance(i, x)))
        in_time, *features = features_of(self.sampler, self.scales, spans)
        for row, x in ((x.row, x.nodes) for x in spans if x.row):
            features[row - 1] = with_thresholds(self.sampler, row - 1, features[row - 1], x)
        extent = np.transpose([grids.extent(i) for i in range(n)])
        copied = with_copies(self.sampler, features, extent, NEGLIGIBLE * eps)
        grids = dataclasses.replace(grids, features=(in_time, *copied))
        lines = [grids._marked(row, *x) for row, x in enumerate(wanted)]
        if self.scales.horizon < math.inf and any(len(x.jumps) for x in grids.features[1:]):
            # After a discontinuous terminal payoff, the first step's error has so low an order that
            # comparing grids would miss it. So that step is made tiny.
            widths = np.append(lines[0].widths[:-1], _AFTER_A_JUMP * self.scales.horizon)
            lines[0] = grids._line(0, lines[0].x, widths, grids.features[0])
        return dataclasses.replace(grids, lines=tuple(lines))

    def plain(self) -> "Grids":
        """Lay a grid that ignores the features, and guess how far it must go past the box."""
        n, reach = self.sampler.n, math.log1p(1 + self.scales.travel)
        sides = tuple(x.within(reach) for x in self.sides)
        grids = dataclasses.replace(self, sides=sides, features=(NO_FEATURES,) * (1 + n))
        return grids.laid([grids._first_times(), *map(grids._first_widths, range(n))])

    def laid(self, wanted: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Grids":
        """Lay new nodes, given for each axis the places and the cell widths that are `wanted`."""
        each = enumerate(zip(wanted, self.features, strict=True))
        return dataclasses.replace(self, lines=tuple(self._line(k, *x, y) for k, (x, y) in each))

    def filled(self, shape: tuple[int, ...]) -> "Grids":
        """Add nodes until the grid nearly fills `shape`, since unused nodes cost just as much."""
        lines = list(self.lines)
        for row, size in enumerate(shape, 1):
            old = self.lines[row]
            # Each stretch between two corners rounds its cells up to a multiple of four.
            for count in range(size, len(old.x) if len(old.x) <= size else 0, -max(size // 32, 4)):
                widths = np.gradient(old.x) * len(old.x) / count
                if len((line := self._line(row, old.x, widths, self.features[row])).x) <= size:
                    lines[row] = line
                    break
        return dataclasses.replace(self, lines=tuple(lines))

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return padded_shape(self.sampler.problem.states, shape, self.work_at_a_node)

    @property
    def work_at_a_node(self) -> float:
        problem, scan = self.sampler.problem, self.scan
        choices = Choices.of(problem.actions).including(None, scan.pieces)
        given = problem.states, choices, scan.blocks, problem.horizon == math.inf
        return work_at_a_node(self.sampler.model, *given)

    @property
    def is_open(self) -> bool:
        """Tell whether the process can leave the box."""
        return any(len(x.places) > 1 for x in self.sides)

    @property
    def is_bounded(self) -> bool:
        """Tell whether interval arithmetic covered every function, all over the grid."""
        return self.scan.is_bounded and all(x.is_bounded for x in self.features)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(line.x) for line in self.lines[1:])

    @property
    def dimension(self) -> int:
        """Count the continuous states, which set the cost of a finer grid. The least is 1."""
        return len(self.sampler.problem.states._moving) or 1

    @property
    def dates(self) -> np.ndarray:
        """Return the times on both sides of each event and each discontinuity in time.

        An intervention at the last moment is an event too: V is discontinuous there.
        """
        horizon, dates = self.scales.horizon, [*self.sampler.problem._dates]
        dates += [horizon] * (bool(self.sampler.model.interventions) and horizon < math.inf)
        dates = floats(np.unique(dates)).astype(float)
        after = np.minimum(
            dates + 4 * rounding() * np.maximum(dates, NEAREST * horizon), floats(horizon)
        )
        sides = np.column_stack([np.minimum(dates, after * (1 - 2 * rounding())), after])
        return np.vstack([self.features[0].jumps, floats(sides)])

    def extent(self, i: int) -> np.ndarray:
        box = self.sampler.problem.states
        ends = np.array([box.low[i], box.high[i]])
        for side in self.sides:
            ends[side.side] = side.end if side.axis == i else ends[side.side]
        return ends

    def box(self, i: int, x: np.ndarray) -> tuple[int, int]:
        """Return the indices of the box's two boundaries among the nodes `x` of axis `i`."""
        box = self.sampler.problem.states
        first, last = (int(abs(x - y[i]).argmin()) for y in (box.low, box.high))
        return first, last

    def importance(self, i: int, x: np.ndarray) -> np.ndarray:
        """Estimate the chance of reaching each of `x` along axis `i`.

        The far field measures the time spent at a place, but a prize takes no time to collect.
        """
        chance = np.ones(len(x))
        for side in (side for side in self.sides if side.axis == i):
            chance *= np.exp(-side.at(x, side.rarity.clip(max=69)))
            chance[(abs(x[:, None] - side.prizes[0]) <= side.prizes[1]).any(axis=1)] = 1
        return chance

    @property
    def upwind_order(self) -> float:
        """Return the order of upwind differences: 1/2 with a kink, 0 with a discontinuity, or 2."""
        features = self.features[0 if self.sampler.model.exits else 1 :]
        if self.scales.horizon == math.inf or not any(
            x.jumps.size + x.kinks.size for x in features
        ):
            return 2
        return 0 if any(x.jumps.size for x in features) else 0.5

    def _time_spans(self, eps: float) -> list[Span]:
        return [time_span(self.scales.horizon, eps)] if self.sampler.model.reads_time else []

    def _marked(self, row: int, x: np.ndarray, widths: np.ndarray) -> Nested:
        """Lay a first line, with narrower cells at its kinks and discontinuities."""
        features, plain = self.features[row], self._line(row, x, widths, NO_FEATURES)
        marks = np.append(features.kinks, features.jumps[:, 0])
        if not len(marks) + len(features.places):
            return plain
        narrower = np.repeat([_AT_A_KINK, _AT_A_JUMP], [len(features.kinks), len(features.jumps)])
        # Widths are linear between their samples, so a sample between two marks lets them grow.
        between = (np.sort(marks)[1:] + np.sort(marks)[:-1]) / 2
        usual = np.interp(more := np.append(marks, between), plain.x, plain.widths)
        usual[: len(marks)] /= narrower / (1 if row else 2)
        return self._line(row, np.append(x, more), np.append(widths, usual), features)

    def _first_times(self) -> tuple[np.ndarray, np.ndarray]:
        """Space the steps like the root of the time left, which is how noise smooths a kink."""
        horizon = self.scales.horizon
        if horizon == math.inf:
            return np.zeros(1), np.ones(1)
        u = np.linspace(0, 1, _FIRST_STEPS + 1)
        return horizon * (1 - u**2), horizon * (2 * u + 1 / _FIRST_STEPS) / _FIRST_STEPS

    @property
    def _longest_step(self) -> float:
        """Keep a negative discount from outweighing an implicit step, on the quarter grid too.

        Only the growth that no action avoids counts. Refinement finds any that the policy chooses.
        """
        points, box = self.sampler.draw(BATCH, on_faces=0.5), self.sampler.problem.states
        points[: 1 + box.dim] = points[: 1 + box.dim, ::_TRIES].repeat(_TRIES, axis=1)
        for i in box._moving:
            points[1 + i] = np.interp(points[1 + i], [box.low[i], box.high[i]], self.extent(i))
        rates = self.sampler(points).discount.sum(axis=0) + float(self.sampler.model.discount)
        rates = np.fmax.reduce(rates.reshape(-1, _TRIES), axis=1)
        growth = -float(rates.min(where=np.isfinite(rates), initial=0))
        return 1 / (4 * growth) if growth else math.inf

    def _first_widths(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        box, ends = self.sampler.problem.states, self.extent(i)
        faces, cells = np.array([box.low[i], box.high[i]]), _FIRST_CELLS[self.dimension]
        # A state that stays positive past an open boundary, like a price, is spaced in its log.
        if 0 < ends[0] < faces[0]:
            x = np.geomspace(faces[0], faces[1], 33)
            widths = x * math.log(faces[1] / faces[0]) / cells
        else:
            x, widths = np.linspace(faces[0], faces[1], 33), np.full(33, np.ptp(faces) / cells)
        finest = widths / _AT_A_KINK
        for face in (x for x in self.sampler.model.exits if x.axis == i):
            widths[-face.side] = finest[-face.side]
            if self.scales.horizon == math.inf and not self.scales.rate:
                # No move goes against the drift over a cell of two layers. On the quarter grid
                # the process would then never get out.
                widths = np.clip(self.sampler.layer(face).width / 2, finest, widths)
        for side in self.sides:
            if side.axis == i:
                far = side.places[1:]
                remoteness = (1 + 3 * abs(far - side.places[0]) / np.ptp(faces)) ** 1.2
                growth = np.exp(side.rarity[1:].clip(max=60) / 3) * remoteness
                x, widths = np.append(x, far), np.append(widths, np.ptp(faces) / cells * growth)
                # The top of a prize lies within a cell of its node in the far field.
                places = side.prizes[0] + side.prizes[1] * np.linspace(-1, 1, 9)[:, None]
                own = np.tile(side.prizes[1] / _AT_A_PRIZE[self.dimension], 9)
                x, widths = np.append(x, places), np.append(widths, own)
        return x, widths

    def _line(self, row: int, x: np.ndarray, widths: np.ndarray, features: Features) -> Nested:
        x, widths = np.append(x, features.places), np.append(widths, features.widths)
        if row == 0:
            if self.scales.horizon == math.inf:
                return Nested(np.zeros(1), np.full(1, 2))
            corners = [
                0,
                self.scales.horizon,
                *self.covered,
                *features.jumps.ravel(),
                *self.dates.ravel(),
            ]
            # Each compiled program may put the ends of a brief window a last digit further in.
            ends = np.sort(features.jumps[:, 0])
            corners += [*((ends[1:] + ends[:-1]) / 2)[np.diff(ends) < 256 * rounding() * ends[1:]]]
            corners += _apart(features.kinks, corners, 1e-5 * self.scales.horizon)
            return nested(np.array(corners), x, widths, lambda t: _TIME_GRADATION, least=3)
        if (levels := self.sampler.problem.states._levels[row - 1]) is not None:
            return Nested(floats(levels).astype(float), np.full(len(levels), 2))
        box, ends, gradation = (
            self.sampler.problem.states,
            self.extent(row - 1),
            _GRADATION[self.dimension],
        )
        faces = [box.low[row - 1], box.high[row - 1]]
        breaks = np.append(features.jumps[:, 0], features.kinks)
        breaks = breaks[(ends[0] < breaks) & (breaks < ends[1])]
        corners = [*ends, *faces, *_apart(breaks, [*ends, *faces], 1e-6 * np.ptp(faces))]
        # Samples far out keep the widths linear in between. Cells shrink toward zero or an edge,
        # where a function may have a pole.
        for side in (side for side in self.sides if side.axis == row - 1):
            face, pole = (
                side.places[0],
                side.edge.place
                if side.edge and abs(side.edge.place) > 1e-5 * abs(side.places[0])
                else 0.0,
            )
            if (side.end - pole) * (face - pole) > 0 and abs(side.end - pole) < abs(face - pole):
                gaps = np.geomspace(side.end - pole, face - pole, 32)
                x, widths = (
                    np.append(x, pole + gaps),
                    np.append(widths, _OUTER_GRADATION * abs(gaps)),
                )
            far = face + (side.end - face) * np.geomspace(1e-6, 1, 32)
            x, widths = np.append(x, far), np.append(widths, np.full(32, np.ptp(ends)))
        x, widths = np.append(x, faces), np.append(widths, [np.ptp(faces) / 8] * 2)

        def growth(x: np.ndarray) -> np.ndarray:
            return np.where((faces[0] < x) & (x <= faces[1]), gradation, _OUTER_GRADATION)

        wraps = "periodic" in box.boundary[row - 1]
        return nested(np.array(corners), x, widths, growth, wraps, size=np.ptp(faces))


def _apart(places: np.ndarray, taken: Sequence[float], distance: float) -> list[float]:
    """Keep the `places` that are more than `distance` from each other and from those `taken`."""
    kept: list[float] = []
    for x in places.tolist():
        if min(abs(x - y) for y in (*taken, *kept)) > distance:
            kept.append(x)
    return kept

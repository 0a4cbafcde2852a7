"""Choose the first plan, and from each level's error terms the next."""

import dataclasses
import math

import numpy as np

from .._arrays import floats
from .._bellman.cost import Cost, rounds
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.timetable import Timetable
from .._dynamics.quadrature import LARGEST_GAUSS_RULE, LARGEST_RULE
from .._dynamics.region import Region
from .._problem.spaces import Discrete
from .._representations.axis import Axis
from .._representations.grid import Tensor
from . import mesh, needs, phases
from .coefficients import Sampler
from .defects import FEWEST_NODES
from .level import Level
from .limits import Limits
from .reach import Extent, Reach, outer
from .transport import ACTIONS, PADDING, QUADRATURE, ROUNDING, SUBSTEPS
from .widening import is_widened

# Cells a side in the box of the first plan: the most that are cheap, and fewer for more states.
_FIRST_CELLS = (48, 24, 12, 9, 6, 4)
# Cells between the box and the place where a flow meets the edge, which puts a kink in Q.
_ROOM = 3
# Of the box. A thinner layer at an exit is left for later levels to find.
_THINNEST_LAYER = 1e-3
# Below this `Cost.work`, a sweep takes less time than the checks around it.
_CHEAP = 5e7
# A Runge-Kutta step that bends this much loses 1e-6 of the state. Such steps decode nothing.
_BEND = 0.16
_MOST_FLOW_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Draft:
    """A plan on the host, whose cost can be known before anything is allocated."""

    timetable: Timetable
    states: list[tuple[np.ndarray, tuple[int, int]]]
    actions: list[np.ndarray]
    substeps: int
    quadrature: int


@dataclasses.dataclass(frozen=True)
class Planner:
    sampler: Sampler
    region: Region
    degree: int
    limits: Limits
    step: float  # The longest decision.

    def resumed(self, timetable: Timetable, level: Level, eps: float) -> Draft:
        """From a level that was solved with a longer delta, and so decoded less often."""
        plan = level.plan
        substeps = math.ceil(plan.substeps * timetable.decisions.delta / plan.delta)
        if level.error + level.terms[: self.sampler.n].sum() > eps:
            finer = self.next(level, level.error / 2, stride=8, broadly=False, coarsen=False)
            return dataclasses.replace(finer, timetable=timetable, substeps=substeps)
        states = [(axis.edges, box) for axis, box in zip(plan._axes, plan._box, strict=True)]
        actions = [axis.edges for axis in plan._actions.axes]
        return Draft(timetable, states, actions, substeps, plan.quadrature)

    def first(self, timetable: Timetable, reach: Reach) -> Draft:
        given, actions = self.sampler.problem.actions, []
        if not isinstance(given, Discrete):
            actions = list(np.linspace(given.low, given.high, FEWEST_NODES).T)
        substeps = fewest_substeps(self._bending)
        for cells in _FIRST_CELLS[min(self.sampler.n, 3) - 1 :]:
            sizes = [self._first_widths(reach, i, cells) for i in range(self.sampler.n)]
            states = self._place(sizes, reach, reach.box)
            draft = Draft(timetable, states, actions, substeps, quadrature=3)
            if self.cost(draft).work < 4 * _CHEAP:
                break
        return self._fuller(draft, 33)

    def _first_widths(self, reach: Reach, i: int, cells: int) -> tuple[np.ndarray, np.ndarray]:
        box, extent = reach.box[:, i], reach.extent()[:, i]
        # A state that stays above zero through an open face, like a price, is spaced in its log.
        is_price = 0 < extent[0] < box[0]
        x = np.union1d(box, (np.geomspace if is_price else np.linspace)(extent[0], extent[1], 256))
        y, ends = (np.log(x), np.log(box)) if is_price else (x, box)
        rarity = np.maximum(reach.importance(i, x), 1e-30) ** (-1 / (self.degree + 1))
        remoteness = 1 + 2 * np.abs(y - np.clip(y, *ends)) / np.ptp(ends)
        widths = np.ptp(ends) / cells * np.maximum(rarity, remoteness) * (x if is_price else 1)
        # Across a layer within one cell the decoder overshoots, and the policy seeks that out.
        for face in self.sampler.model.exits:
            if face.axis == i:
                layer = max(self.sampler.layer(face), _THINNEST_LAYER * np.ptp(box))
                widths = np.minimum(widths, layer + np.abs(x - face.place))
        return x, widths

    def next(self, level: Level, eps: float, stride: float, broadly: bool, coarsen: bool) -> Draft:
        """A draft that should reach eps, unless that is more than `stride` times further.

        With `broadly`, an axis whose term is too large is refined all along, not only where the
        profiles point. With `coarsen`, needless nodes may go, and needless padding.
        """
        plan, model, n = level.plan, self.sampler.model, self.sampler.n
        # Far from eps, stop a little short: a near level predicts the last one better.
        if level.error > stride * eps:
            eps = max(level.error / stride, min(6, stride / 4) * eps)
        timetable, spent = phases.refined(plan._timetable, level.between_times, eps, stride)
        terms, error, eps = level.peaks.copy(), level.terms.sum(), eps - spent
        # Terms that peak in different places do not add up, while the grid stays much the same.
        overlap = (error / terms.sum()) ** min(1.5 * eps / error, 1)
        # A coarse grid makes Q look rough in every other way too.
        blamed = max(level.terms[:n].sum() - eps, 0) / 10
        terms[n:ROUNDING] = np.maximum(terms[n:ROUNDING] - blamed, terms[n:ROUNDING] / 8)
        # Aim lower when another level would cost more than the extra nodes.
        cheap = Cost.of(model, plan).work < _CHEAP
        budget = (0.5 if cheap else 0.8) * max(eps / overlap - terms[ROUNDING], eps / 10)

        # Sub-steps come in whole numbers and multiply the cost, so they choose first.
        substeps = math.ceil(plan.substeps * np.clip(2 * terms[SUBSTEPS] / budget, 1, 64) ** 0.5)
        if rounds(model, 2) > 1 and not is_widened(plan):
            # Each adds rounding, which would then pass for a need of more.
            affordable = plan.substeps * max(eps / 2 / max(terms[ROUNDING], eps / 1e3), 1)
            substeps = min(substeps, math.ceil(affordable))
        budget -= min(terms[SUBSTEPS] * (plan.substeps / substeps) ** 2, budget / 2)
        allowed = _shares(terms, budget)
        # Every round decodes again.
        allowed[:n] *= (rounds(model, plan.substeps) / rounds(model, substeps)) ** 0.5

        sizes, resolving = [], 0
        for i, axis in enumerate(plan._axes):
            x = axis.edges
            spread = self.sampler.volatility(i, x) * math.sqrt(self.step)
            need = needs.of_state(level, i, terms[i], spread, bool(model.noise_parts))
            widths = need.widths(x, allowed[i], stride, coarsen and not (cheap or broadly))
            if broadly:
                excess = terms[i] / allowed[i] * level.reach.importance(i, x)
                widths = np.minimum(widths, np.gradient(x) / np.clip(excess ** (1 / 3), 1, 2))
            sizes.append((x, widths))
            # Too few quadrature nodes copy a kink where they should smooth it.
            inside = slice(*plan._box[i])
            kinks = (need.rough & (need.error > allowed[i] / 2))[inside]
            if kinks.any() and timetable.shortest:  # At T, cells are far finer than noise needs.
                cells = np.median((spread / widths)[inside][kinks])
                resolving = max(resolving, math.ceil(5 * cells / math.sqrt(substeps)) | 1)

        actions, each = [], allowed[ACTIONS] / max(len(plan._actions.axes), 1)
        for j, axis in enumerate(plan._actions.axes):
            x, need = axis.edges, needs.of_action(level, j, terms[ACTIONS])
            if need.error.max() > each:
                ends = x[0], x[-1]
                x = mesh.place(
                    x, need.widths(x, each, stride, coarsen=True), ends, ends, periodic=False
                )[0]
            actions.append(x)
        quadrature = grown_rule(plan.quadrature, terms[QUADRATURE] / allowed[QUADRATURE])
        is_padded = [
            (i > 0, j < x.size - 1) for x, (i, j) in zip(plan._axes, plan._box, strict=True)
        ]
        keeps = np.transpose(is_padded) & (not coarsen)
        kept = np.where(keeps, level.estimate.guide.extent, level.reach.box)
        states = self._place(sizes, level.reach, kept)
        draft = Draft(timetable, states, actions, substeps, quadrature)
        return self._fuller(draft, min(resolving, LARGEST_RULE))

    def _fuller(self, draft: Draft, wanted: int) -> Draft:
        """With as many of the `wanted` quadrature nodes as cost little, as in a matrix product."""
        affordable = 2 * _CHEAP + 1.3 * self.cost(draft).work
        while wanted > draft.quadrature and self.sampler.model.noise_parts:
            fuller = dataclasses.replace(draft, quadrature=wanted)
            if self.cost(fuller).work < affordable:
                return fuller
            wanted = wanted // 2 | 1
        return draft

    def cost(self, draft: Draft) -> Cost:
        given = self.sampler.problem.actions
        count = len(given.values) if isinstance(given, Discrete) else 1
        return Cost(
            self.sampler.model,
            draft.timetable.size,
            tuple(len(x) - wraps for (x, _), wraps in zip(draft.states, self._wraps, strict=True)),
            tuple(last - first + 1 for _, (first, last) in draft.states),
            count * math.prod(map(len, draft.actions)),
            draft.substeps,
            draft.quadrature,
            draft.timetable.decisions.is_stationary,
        )

    def plan(self, draft: Draft) -> Plan:
        given = self.sampler.problem.actions
        if isinstance(given, Discrete):
            actions = ActionGrid(floats(given.values))
        else:
            actions = ActionGrid.product([Axis.between(x, False, 3) for x in draft.actions])
        pairs = zip(draft.states, self._wraps, strict=True)
        axes = tuple(Axis.between(x, wraps, self.degree) for (x, _), wraps in pairs)
        box = tuple(ends for _, ends in draft.states)
        domain = self.sampler.problem.states, given, draft.timetable
        counts = draft.substeps, flow_steps(self._bending, draft.substeps), draft.quadrature
        return Plan(
            Tensor(axes, box),
            actions,
            self.region,
            *domain,
            *counts,
            self.limits.max_memory,
            self.limits.layout,
        )

    @property
    def _bending(self) -> float:
        """The drift's fastest rate times one decision. Runge-Kutta is stable up to 2.8 a step."""
        return self.sampler.stiffness * self.step

    @property
    def _wraps(self) -> list[bool]:
        return ["periodic" in interval.faces for interval in self.region.intervals]

    def _place(
        self, sizes: list[tuple[np.ndarray, np.ndarray]], reach: Reach, kept: Extent
    ) -> list[tuple[np.ndarray, tuple[int, int]]]:
        boxes = reach.box.T
        at_faces = [np.interp(box, *size) for box, size in zip(boxes, sizes, strict=True)]
        room = _ROOM * np.minimum(np.transpose(at_faces), np.ptp(reach.box, axis=0) / 8)
        extents = outer(reach.extent(room=room), kept).T
        return [
            mesh.place(
                *size, tuple(box), tuple(extent), wraps, 1 if i else self.limits.layout.multiple
            )
            for i, (size, box, extent, wraps) in enumerate(
                zip(sizes, boxes, extents, self._wraps, strict=True)
            )
        ]


def fewest_substeps(bending: float) -> int:
    return max(1, math.ceil(bending / 2 / _MOST_FLOW_STEPS))


def flow_steps(bending: float, substeps: int) -> int:
    return int(np.clip(math.ceil(bending / substeps / _BEND), 1, _MOST_FLOW_STEPS))


def _shares(terms: np.ndarray, budget: float) -> np.ndarray:
    """What each term may be. What one does not need of its share goes to the others."""
    weights = np.ones_like(terms)
    weights[[ACTIONS, SUBSTEPS, QUADRATURE, ROUNDING, PADDING]] = 0.8, 0, 0.7, 0, 0.2
    units = np.geomspace(budget / weights.sum(), 5 * budget, 64)
    used = np.minimum(1.2 * terms, units[:, None] * weights).sum(axis=1)
    unit = units[max(int(np.searchsorted(used, budget)) - 1, 0)]
    return np.minimum(np.maximum(1.2 * terms, budget / 30), unit * weights)


def grown_rule(size: int, excess: float) -> int:
    if excess <= 1:
        return size
    grown = min(math.ceil(size * min(1.2 * excess**0.5, 8)) | 1, LARGEST_RULE)
    # On a smooth V the small Gauss rules converge much faster than that.
    return min(grown, size + 2) if size < LARGEST_GAUSS_RULE else grown

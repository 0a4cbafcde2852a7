"""Choose the first plan, and from each level's error terms the next."""

import dataclasses
import math

import numpy as np

from .._arrays import floats
from .._bellman.cost import Cost
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._dynamics.region import Region
from .._problem.schedule import Schedule
from .._problem.spaces import Discrete
from .._representations.axis import Axis
from . import mesh, needs
from .coefficients import Sampler
from .defects import FEWEST_NODES
from .transport import ACTIONS, PADDING, QUADRATURE, ROUNDING, SUBSTEPS
from .level import Level
from .reach import Reach

# Cells a side in the box of the first plan, by the number of states.
_FIRST_CELLS = (48, 24, 10, 6)
# Cells between the box and the place where a flow meets the edge, which puts a kink in Q.
_ROOM = 3
# Below this `Cost.work`, a sweep takes less time than the checks around it.
_CHEAP = 5e7
_LARGEST_RULE = 1025


@dataclasses.dataclass(frozen=True)
class Draft:
    """A plan on the host, whose cost can be known before anything is allocated."""

    states: list[tuple[np.ndarray, tuple[int, int]]]
    actions: list[np.ndarray]
    substeps: int
    quadrature: int


@dataclasses.dataclass(frozen=True)
class Planner:
    sampler: Sampler
    schedule: Schedule
    region: Region
    degree: int
    max_memory: int

    def first(self, reach: Reach) -> Draft:
        problem = self.sampler.problem
        cells = _FIRST_CELLS[min(self.sampler.n, len(_FIRST_CELLS)) - 1]
        sizes = []
        for i, box in enumerate(reach.box.T):
            x = np.union1d(box, np.linspace(*reach.extent()[:, i], 64))
            rarity = np.maximum(reach.importance(i, x), 1e-30) ** (-1 / (self.degree + 1))
            sizes.append((x, np.ptp(box) / cells * rarity))
        actions = []
        if not isinstance(problem.actions, Discrete):
            ends = zip(problem.actions.low, problem.actions.high, strict=True)
            actions = [np.linspace(low, high, FEWEST_NODES) for low, high in ends]
        # Runge-Kutta is stable up to a rate of 2.8 a step.
        duration = min(self.schedule.delta, self.schedule.horizon)
        substeps = max(1, math.ceil(self.sampler.stiffness() * duration / 2))
        draft = Draft(self._place(sizes, reach), actions, substeps, quadrature=3)
        return self._fuller(draft, 33)

    def next(self, level: Level, eps: float, stride: float) -> Draft:
        """A draft that should reach eps, unless that is more than `stride` times further."""
        # Far from eps, stop a little short: a near level predicts the last one better.
        if level.error > stride * eps:
            eps = max(level.error / stride, min(6, stride) * eps)
        plan = level.plan
        cheap = Cost.of(self.sampler.model, plan, self.schedule.steps).work < _CHEAP
        terms, n = level.terms.copy(), len(plan.shape)
        # A coarse grid makes Q look rough in every other way too.
        blamed = max(terms[:n].sum() - eps, 0) / 10
        terms[n:ROUNDING] = np.maximum(terms[n:ROUNDING] - blamed, terms[n:ROUNDING] / 8)
        # Aim lower when another level would cost more than the extra nodes.
        allowed = _shares(terms, (0.4 if cheap else 0.65) * eps, eps)
        excess = terms / allowed

        substeps = math.ceil(plan.substeps * min(max(excess[SUBSTEPS], 1) ** 0.5, 8))
        quadrature = plan.quadrature
        if excess[QUADRATURE] > 1:
            quadrature = math.ceil(quadrature * min(1.2 * excess[QUADRATURE] ** 0.5, 8)) | 1
        # Every sub-step decodes again.
        piling = (substeps / plan.substeps) ** 0.5 if self.sampler.model.noise_parts else 1

        sizes, resolving = [], 0
        for i, axis in enumerate(plan._axes):
            x, step = axis.edges, min(self.schedule.delta, self.schedule.horizon)
            spread = self.sampler.volatility(i, x) * math.sqrt(step)
            need = needs.of_state(level, i, spread)
            widths = need.widths(x, allowed[i] / piling, stride)
            sizes.append((x, widths))
            # Too few quadrature nodes copy a kink where they should smooth it.
            kinks = need.rough & (need.error > allowed[i] / 2)
            if kinks.any():
                cells = np.median((spread / widths)[kinks])
                resolving = max(resolving, math.ceil(3 * cells / math.sqrt(substeps)) | 1)

        actions = []
        for j, axis in enumerate(plan._actions.axes):
            x, need, share = (
                axis.edges,
                needs.of_action(level, j, terms[ACTIONS]),
                len(plan._actions.axes),
            )
            if need.error.max() > allowed[ACTIONS] / share:
                widths = need.widths(x, allowed[ACTIONS] / share, stride)
                x = mesh.place(x, widths, (x[0], x[-1]), (x[0], x[-1]), periodic=False)[0]
            actions.append(x)
        quadrature = min(max(quadrature, min(resolving, 9)), _LARGEST_RULE)
        draft = Draft(self._place(sizes, level.reach), actions, substeps, quadrature)
        return self._fuller(draft, min(resolving, _LARGEST_RULE))

    def _fuller(self, draft: Draft, wanted: int) -> Draft:
        """With as many of the `wanted` quadrature nodes as cost little, as in a matrix product."""
        affordable = _CHEAP + 1.3 * self.cost(draft).work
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
            self.schedule.steps,
            tuple(len(x) - wraps for (x, _), wraps in zip(draft.states, self._wraps, strict=True)),
            tuple(last - first + 1 for _, (first, last) in draft.states),
            count * math.prod(map(len, draft.actions)),
            draft.substeps,
            draft.quadrature,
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
        return Plan(
            axes, actions, self.region, box, draft.substeps, draft.quadrature, self.max_memory
        )

    @property
    def _wraps(self) -> list[bool]:
        return [low == "periodic" for low, _ in self.region.faces]

    def _place(
        self, sizes: list[tuple[np.ndarray, np.ndarray]], reach: Reach
    ) -> list[tuple[np.ndarray, tuple[int, int]]]:
        boxes = reach.box.T
        at_faces = [np.interp(box, *size) for box, size in zip(boxes, sizes, strict=True)]
        room = _ROOM * np.minimum(np.transpose(at_faces), np.ptp(reach.box, axis=0) / 8)
        return [
            mesh.place(*size, tuple(box), tuple(extent), wraps)
            for size, box, extent, wraps in zip(
                sizes, boxes, reach.extent(room=room).T, self._wraps, strict=True
            )
        ]


def _shares(terms: np.ndarray, aim: float, eps: float) -> np.ndarray:
    """What each term may be. The slower one converges, the more it gets; none gets what it needs not."""
    weights = np.ones_like(terms)
    weights[[ACTIONS, SUBSTEPS, QUADRATURE, ROUNDING, PADDING]] = 0.7, 1.5, 0.7, 0, 0.2
    rounding = min(terms[ROUNDING], 0.9 * eps)
    budget = aim * (1 - rounding / eps)
    wanted = terms * np.where(np.arange(len(terms)) < len(terms) + ACTIONS, 2, 1)
    units = np.geomspace(budget / weights.sum(), budget / weights[weights > 0].min(), 64)
    used = np.minimum(wanted, units[:, None] * weights).sum(axis=1)
    unit = units[max(np.searchsorted(used, budget) - 1, 0)]
    shares = np.minimum(np.maximum(wanted, budget / 100), unit * weights)
    shares[ROUNDING] = eps
    return shares

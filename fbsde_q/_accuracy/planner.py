"""Choose the first plan, and from each level's error terms the next."""

import dataclasses
import math

import jax
import numpy as np

from .._bellman.cost import Cost
from .._bellman.plan import Plan, axis_from, edges
from .._bellman.sup import ActionGrid
from .._dynamics.region import Region
from .._problem.schedule import Schedule
from .._problem.spaces import Discrete
from . import mesh
from .coefficients import BATCH, Sampler
from .defects import FEWEST_NODES
from .estimate import ACTIONS, PADDING, QUADRATURE, ROUNDING, SUBSTEPS
from .level import Level
from .reach import Reach

# The most cells a side in the box of the first plan, by the number of states.
_FIRST_CELLS = (64, 32, 12, 8)
# Cells between the box and the place where a flow meets the edge, which puts a kink in Q.
_ROOM = 3
# Below this `Cost.work`, a sweep takes less time than its compilation.
_CHEAP = 2e8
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

    def first(self, reach: Reach, eps: float) -> Draft:
        problem, sample = self.sampler.problem, self.sampler(self.sampler.draw(BATCH))
        scale = np.ptp(sample.terminal) + self.schedule.horizon * np.ptp(sample.reward)
        most = _FIRST_CELLS[min(self.sampler.n, len(_FIRST_CELLS)) - 1]
        cells = np.clip(math.ceil(2 * (float(scale) / eps) ** (1 / (self.degree + 1))), 8, most)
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
        fuller = dataclasses.replace(draft, quadrature=17)
        return fuller if self.cost(fuller).work < _CHEAP else draft

    def next(self, level: Level, eps: float, stride: float) -> Draft:
        """A draft that should reach eps, if that cuts no term by more than the factor `stride`."""
        plan, marks = level.plan, level.estimate.marks
        cheap = Cost.of(self.sampler.model, plan, self.schedule.steps).work < _CHEAP
        terms = _untangled(level.terms)
        # Aim lower when another level would cost more than the extra nodes.
        allowed = _shares(terms, (0.4 if cheap else 0.65) * eps, eps)
        allowed = np.maximum(allowed, terms / stride)
        excess = terms / allowed

        substeps = math.ceil(plan.substeps * min(max(excess[SUBSTEPS], 1) ** 0.5, 8))
        quadrature = plan.quadrature
        if excess[QUADRATURE] > 1:
            quadrature = math.ceil(quadrature * min(1.2 * excess[QUADRATURE] ** 0.5, 8)) | 1
        # Every sub-step decodes again.
        piling = (substeps / plan.substeps) ** 0.5 if self.sampler.model.noise_parts else 1

        sizes = []
        for i, (axis, (first, last)) in enumerate(zip(plan._axes, plan._box, strict=True)):
            x = edges(axis)
            profile = plan.substeps * marks.value_profiles[i].sum(axis=0).astype(float)
            profile *= level.reach.importance(i, x[: axis.size])
            profile[:, first : last + 1] += 2 * marks.q_profiles[i].max(axis=0)
            profile = np.pad(profile, [(0, 0), (0, len(x) - axis.size)], "wrap")
            need = _need(profile, level.hidden.states[i], terms[i], axis.degree)
            sizes.append((x, _widths(x, *need, allowed[i] / piling, stride)))

        actions = []
        peaks = np.array([profile[:, 0].max() for profile in marks.action_profiles], float)
        for j, axis in enumerate(plan._actions.axes):
            x, share = edges(axis), peaks[j] / max(peaks.sum(), np.finfo(float).tiny)
            profile = marks.action_profiles[j].max(axis=0).astype(float)
            need = _need(profile, level.hidden.actions[j], share * terms[ACTIONS], 3)
            if need[0].max() > allowed[ACTIONS] / len(peaks):
                widths = _widths(x, *need, allowed[ACTIONS] / len(peaks), stride)
                x = mesh.place(x, widths, (x[0], x[-1]), (x[0], x[-1]), periodic=False)[0]
            actions.append(x)
        states = self._place(sizes, level.reach)
        return Draft(states, actions, substeps, min(quadrature, _LARGEST_RULE))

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
            actions = ActionGrid(jax.device_put(given.values))
        else:
            actions = ActionGrid.product([axis_from(x, False, 3) for x in draft.actions])
        pairs = zip(draft.states, self._wraps, strict=True)
        axes = tuple(axis_from(x, wraps, self.degree) for (x, _), wraps in pairs)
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


def _untangled(terms: np.ndarray) -> np.ndarray:
    """The terms by their true cause.

    Doubling the sub-steps also doubles the decoding, so part of that change is the grid's.
    """
    terms, n = terms.copy(), len(terms) + ACTIONS
    grid = terms[:n].sum()
    moved = min(terms[SUBSTEPS] * 0.75, grid / 2)
    if moved > 0:
        terms[:n] *= 1 + moved / grid
        terms[SUBSTEPS] -= moved
    return terms


def _shares(terms: np.ndarray, aim: float, eps: float) -> np.ndarray:
    """What each term may be. The slower one converges, the more it gets; none gets what it needs not."""
    weights = np.ones_like(terms)
    weights[[ACTIONS, SUBSTEPS, QUADRATURE, ROUNDING, PADDING]] = 0.7, 1.5, 0.7, 0, 0.2
    rounding = min(terms[ROUNDING], 0.9 * eps)
    budget = aim * (1 - rounding / eps)
    # An axis that is finer than it must be gives some of that back.
    wanted = terms * np.where(np.arange(len(terms)) < len(terms) + ACTIONS, 4, 1)
    units = np.geomspace(budget / weights.sum(), budget / weights[weights > 0].min(), 64)
    used = np.minimum(wanted, units[:, None] * weights).sum(axis=1)
    unit = units[max(np.searchsorted(used, budget) - 1, 0)]
    shares = np.minimum(np.maximum(wanted, budget / 100), unit * weights)
    shares[ROUNDING] = eps
    return shares


def _need(
    profile: np.ndarray, hidden: np.ndarray, term: float, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """The error that each node answers for, and the order at which refining will cut it."""
    (defect, smooth), tiny = profile, np.finfo(float).tiny
    peak = max(defect.max(), tiny)
    # A defect that is tall but narrow, or short-lived, adds less to the term than its height.
    error = defect / peak * np.clip(math.sqrt(term * peak), term, 3 * term)
    roughness = np.clip(np.log2(np.maximum(defect, tiny) / np.maximum(smooth, tiny) / 2) / 2, 0, 1)
    order = degree + 1 - (degree - 0.75) * np.where(hidden > error, 1, roughness)
    return np.maximum(error, hidden), order


def _widths(
    x: np.ndarray, error: np.ndarray, order: np.ndarray, allowed: float, stride: float
) -> np.ndarray:
    excess = np.maximum(error / allowed, 1e-30)
    finer = np.where(excess > 1, excess ** (1 / order), excess ** (1 / 4))
    return np.gradient(x) / np.clip(finer, 1 / 2, max(stride ** (1 / 3), 2))

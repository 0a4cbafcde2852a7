"""The sweep of a level once more, on its own nodes and on the far field past its ends.

On the level's own nodes nothing changes. So whatever changes in the box comes from ending the grid.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import floats
from .._bellman.cost import Cost
from .._bellman.scheme import Scheme, Steps
from .._bellman.splitting import Splitting
from .._error.explosion import outward_lines
from .._error.scope import Scope
from .._error.truncation import OUTWARD, Extent
from .._limits import Failure, Limits, OutOfTime
from .._problem.sampler import Sampler
from .._problem.sets import Box
from .._sde.quadrature import normal_rule
from .._spaces.grid import TensorGrid
from .._survey.actions import feasible_bands
from .._survey.boundaries import WITH_A_DELTA, Boundary
from .._survey.cutoff import INFINITE, TOO_FAR, Cutoff, cut_off, past_the_far_field
from .._survey.far_field import Side, far_spans, marks_of, sides_of
from .._survey.features import NO_FEATURES, Features, features_of, may_be_rough
from .._survey.scales import Scales
from .._survey.scouting import FINER, SLOWEST, FarSolution, Scout, Scouted
from .budget import Budget
from .channels import OF_SUBSTEPS
from .estimate import Estimate, steps_that_count
from .far_axis import FarAxis
from .far_sweep import FarRows, far_sweep
from .memory import memory_of
from .precision import cast, working_precision
from .sweep import GridBackups
from .visits import spread_rows, visits

# The cells past each end of the grid, by the number of continuous states. The last serves for more.
_CELLS = (64, 12, 6, 3)
_OF_AN_ESTIMATE = 1 / 3  # The memory of a plain sweep, over that of one which carries its errors.
# The far field is coarse and finite, so the change that it makes counts this many times.
_MARGIN = 2
# The grid is lengthened if that change is over this share of the level's error. The kink at an end
# that is too near shows in the other terms too, about ten times as large.
_OF_THE_ERROR = 0.01
# Below this share, an error is small beside eps or beside the range of V.
_NOTICEABLE = 0.05
_DEVIATIONS = 10  # A noise whose last feet add up to this many standard deviations has its tails.


class FarField(NamedTuple):
    """What lies past the open faces of the box."""

    sides: tuple[Side, ...]
    features: tuple[Features, ...]  # Along each state.
    marks: list[np.ndarray]  # The nearest of those.
    # Along each state, in the box too, the cells that resolve a band with other feasible actions.
    bands: list[tuple[np.ndarray, np.ndarray]]
    jump_rate: float = 0.0  # The largest total rate of the jumps out there.

    @staticmethod
    def of(sampler: Sampler, boundaries: Sequence[Boundary], eps: float) -> "FarField":
        scales, box = Scales.of(sampler), sampler.problem.states
        whole = sides_of(sampler, scales, eps, WITH_A_DELTA)
        sides = [functools.reduce(Side.up_to, boundaries, x) for x in whole]
        sides = [x for x in sides if len(x.places) > 1]
        spans, features = far_spans(box, sides, eps), (NO_FEATURES,) * sampler.n
        bands = feasible_bands(sampler, spans, eps)
        if not sides:
            return FarField((), (), [], bands)
        if may_be_rough(sampler, spans, (x.axis for x in sides)):
            features = features_of(sampler, scales, spans)[1:]
        marks = [marks_of(box, i, sides, x, _cells(box)) for i, x in enumerate(features)]
        rate = max(_jump_rate(sampler, x) for x in sides) if sampler.model.jumps else 0.0
        return FarField(tuple(sides), features, marks, bands, rate)


class Loss(NamedTuple):
    """The `error` from ending a grid at these `ends`, and a longer cut if that error matters."""

    ends: Extent
    error: float
    cutoff: Cutoff | Failure = Cutoff((), 0.0)
    # The steps for which alone it holds, if they were so coarse that finer ones reach further.
    steps: Steps | None = None

    @property
    def sides(self) -> tuple[Side, ...]:
        return () if isinstance(self.cutoff, Failure) else self.cutoff.sides

    def holds_for(self, swept: Estimate, eps: float) -> bool:
        """Tell whether a later level, which is no shorter, may take this error for its own."""
        is_longer = (OUTWARD * (swept.approximation.extent - self.ends) >= 0).all()
        is_alike = self.steps in (None, swept.scheme.steps)
        return bool(is_longer and is_alike and self.error <= _NOTICEABLE * eps)

    def failure(self, error: float, eps: float) -> Failure | None:
        """Give up if no cut is good enough, once that is much of a level's whole `error`."""
        if isinstance(self.cutoff, Failure):
            return self.cutoff
        is_hopeless = self.cutoff.error > max(eps, error / 4) or self.error == math.inf
        return TOO_FAR if is_hopeless else None


class GridScout(Scout):
    """The semi-Lagrangian sweep on the far field, for the level that has this `budget`."""

    def __init__(
        self, sampler: Sampler, far: FarField, budget: Budget, is_precise: bool, limits: Limits
    ) -> None:
        self.sampler, self.scales, self.far, self.budget = sampler, Scales.of(sampler), far, budget
        self.swept, self.mesh = budget.estimate, budget.scheme.mesh
        self.is_precise, self.limits, self.count = is_precise, limits, _cells(self.mesh.states)
        self.ends = ends = self.swept.approximation.extent
        self.sides = [x for x in self.far.sides if x.goes_past(ends[x.side, x.axis])]
        self.marks = list(map(np.append, far.marks, ends.T))
        self._last: tuple[Sequence[np.ndarray], GridBackups] | None = None

    def can_tell(self, eps: float) -> bool:
        """Tell whether the level is fine enough to know where a policy can go, or is within eps.

        The range of V may be vast outside the box, so the error must also be under Q in the box.
        """
        own, swept = self.budget.error - self.budget.padding, self.swept
        fine = min(_NOTICEABLE * swept.approximation.value_range, swept.size)
        return not self.sides or bool(own <= max(fine, eps))

    def loss(self, eps: float) -> Loss:
        """Measure what the level loses past its ends."""
        try:
            loss = self._measured(eps) if self.sides else Loss(self.ends, 0.0)
        except OutOfTime:  # The level is still an answer, though its error is unknown.
            return Loss(self.ends, math.inf)
        return loss if self._has_true_tails else loss._replace(steps=self.swept.scheme.steps)

    @property
    def _has_true_tails(self) -> bool:
        """A stage goes only as far as its last foot, so the tails need many accurate stages."""
        (substeps, _, quadrature), size = self.swept.scheme.steps, self.swept.size
        stages = 2 * substeps * steps_that_count(self.sampler.model, self.mesh)
        reach = normal_rule(quadrature)[0].max() * math.sqrt(stages)
        return reach >= _DEVIATIONS and self.budget.peaks[OF_SUBSTEPS] <= _NOTICEABLE * size

    def finer(self) -> "GridScout | None":
        finer = copy.copy(self)
        finer.count, finer._last = FINER * self.count, None
        return finer if _CELLS[0] <= self.count <= FINER * _CELLS[0] else None

    def _measured(self, eps: float) -> Loss:
        if isinstance(far := FarSolution.first(self, eps), Failure):
            return Loss(self.ends, math.inf, far)
        if (tails := far.past_the_marks()) == math.inf:
            return Loss(self.ends, math.inf, INFINITE)
        own = self.budget.error - self.budget.truncation.shortfall
        rest = past_the_far_field(far, change := far.largest)
        loss = Loss(self.ends, self._margin * change + tails + rest)
        if max(change, rest) <= max(far.tolerance, _OF_THE_ERROR * own) and tails <= eps:
            return loss
        cutoff = cut_off(far, eps)
        if isinstance(cutoff, Failure):
            # In several states the few far cells overstate any growth, so the pilot paths go on.
            is_rough = cutoff is INFINITE and self.count < _CELLS[0]
            return loss if is_rough else Loss(self.ends, math.inf, cutoff)
        return Loss(self.ends, self._margin * cutoff.largest + cutoff.beyond, cutoff)

    @property
    def _margin(self) -> float:
        """Jumps that the far field slows may have gone on to add far more than it shows."""
        stage = self.mesh.time_grid.longest / self.swept.scheme.steps.substeps / 2
        return SLOWEST if self.far.jump_rate * stage > 1 else _MARGIN

    def nodes(self, sides: Sequence[Side]) -> list[np.ndarray]:
        count = self.count
        while True:
            nodes = [self._line(i, sides, count) for i in range(self.sampler.n)]
            cost = Cost.of(self.sampler.model, self._scheme(nodes))
            needed = _OF_AN_ESTIMATE * memory_of(cost, self.limits.resources)
            if not ((count := count // 2) and self.limits.lacks(needed)):
                return nodes

    def solve(
        self, sides: Sequence[Side], nodes: Sequence[np.ndarray], guess: Any, floor: Any = None
    ) -> Scouted:
        """Solve as a `Scout` does. The answers are the changes from the level's own."""
        scheme, level = self._scheme(nodes), self.swept.iterates
        mesh, rows = scheme.mesh, self._rows
        own = level.terminal if mesh.is_stationary else level.values[0]
        own = own[np.ix_(*map(_nearest, self.mesh.space.nodes, nodes))]
        given = rows, own, own if guess is None else guess, floor

        def compute() -> tuple[np.ndarray, ...]:
            with working_precision(self.is_precise) as tolerance:
                return tuple(far_sweep(self._backups(nodes, scheme), *given, tolerance))

        key = mesh, scheme.steps, self.is_precise, given
        found = FarRows(*self.limits.checkpointed(key, compute))
        in_table = self.mesh.grid.kept_box
        is_covered, in_box = mesh.time_grid.covered[rows], self.mesh.grid.in_box
        changes = [found.in_box - level.values[rows][:, *in_box]]
        changes += [found.q - level.table[rows][:, *in_table]] if self.budget.profiles.has_q else []
        answers = np.nan_to_num(np.concatenate([x[is_covered] for x in changes], axis=None))
        mass = functools.partial(visits, self.sampler, mesh.grid, mesh.times[rows], found.policies)
        asked = Scope().asked(mesh.grid)
        return Scouted(found.values, found.policies[0], answers, asked, found.is_dead, mass)

    def _backups(self, nodes: Sequence[np.ndarray], scheme: Scheme) -> GridBackups:
        """Build the step, unless the last solve had the same `nodes`."""
        if self._last is None or self._last[0] is not nodes:
            self._last = None  # Free the old tables before the new ones are filled.
            given = cast(self.sampler.model), cast(scheme), self.limits.phase("the far field")
            self._last = nodes, GridBackups(Splitting(), *given)
        return self._last[1]

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """Spread a few time indices over all the rows, and as many over the covered ones."""
        covered = self.mesh.time_grid.covered
        return np.union1d(*map(spread_rows, (np.arange(len(covered)), np.flatnonzero(covered))))

    def _line(self, i: int, sides: Sequence[Side], count: int) -> np.ndarray:
        """Add `count` cells past each end of axis `i`, and a node on the features in each cell.

        One node makes a narrow peak as wide as its cells, so that no foot can step over it.
        """
        x, features = np.asarray(self.mesh.space.nodes[i]), self.far.features[i]
        rough = np.sort(np.concatenate([features.places, features.kinks, features.jumps[:, 0]]))
        share = np.linspace(0, 1, count + 1)
        for side in (side for side in sides if side.axis == i):
            first = side.at(self.ends[side.side, i], side.remoteness)
            remoteness = first + (side.remoteness[-1] - first) * (share + share**2) / 2
            far = np.interp(remoteness[1:], side.remoteness, side.places)
            starts = np.searchsorted(rough, np.sort(np.append(far, self.ends[side.side, i])))
            medians = rough[((starts[1:] + starts[:-1]) // 2)[starts[1:] > starts[:-1]]]
            far = floats(np.append(far, medians))
            x = np.union1d(x, far[side.outward * (far - self.ends[side.side, i]) > 0])
        return x.astype(float)

    def _scheme(self, nodes: Sequence[np.ndarray]) -> Scheme:
        axes, box = [], []
        for axis, (first, last), x in zip(self.mesh.axes, self.mesh.box, nodes, strict=True):
            low, high, *ends = np.searchsorted(
                x, axis.nodes[np.array([0, -1, first, last])]
            ).tolist()
            inner, is_same = (low, min(high, len(x) - 1)), np.array_equal(x, axis.nodes)
            axes.append(axis if is_same else FarAxis(floats(x), None, axis.degree, inner))
            box.append(tuple(ends))
        return self.swept.scheme.with_mesh(space=TensorGrid(tuple(axes), tuple(box)))


def _jump_rate(sampler: Sampler, side: Side) -> float:
    points = outward_lines(sampler, side.axis, side.places)
    return float(
        np.nan_to_num(sampler(points.reshape(len(points), -1)).jump_rate).sum(axis=0).max()
    )


def _cells(box: Box) -> int:
    return _CELLS[int(np.clip(len(box._moving), 1, len(_CELLS))) - 1]


def _nearest(nodes: Any, x: np.ndarray) -> np.ndarray:
    return np.searchsorted((nodes[1:] + nodes[:-1]) / 2, x)

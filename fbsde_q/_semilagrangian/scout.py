"""The sweep of a level once more, on its own nodes and on the far field past its ends.

On the level's own nodes nothing changes. So whatever changes in the box comes from ending the grid.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import floats
from .._bellman.cost import Cost
from .._bellman.scheme import Scheme
from .._error.scope import Scope
from .._limits import Failure, Limits
from .._problem.sampler import Sampler
from .._spaces.grid import TensorGrid
from .._survey.boundaries import Boundary
from .._survey.cutoff import INFINITE, Cutoff, cut_off
from .._survey.far_field import Side, far_spans, marks_of, sides_of
from .._survey.features import NO_FEATURES, Features, features_of
from .._survey.occupation import occupation
from .._survey.scales import Scales
from .._survey.scouting import FarSolution, Scout, Scouted
from .estimate import Estimate
from .far_axis import FarAxis
from .far_sweep import FarRows, far_sweep
from .memory import memory_of
from .precision import in_precision

# The cells past each end of the grid, by the number of continuous states. The last serves for more.
_CELLS = (64, 12, 6, 3)
_MOST_ROWS = 8  # The time indices at which two sweeps are compared.
_OF_AN_ESTIMATE = 1 / 3  # The memory of a plain sweep, over that of one which carries its errors.
# The far field is coarse and finite, so the change that it makes counts this many times.
_MARGIN = 2
# A grid is lengthened only if that change is over this share of the level's error.
_NOTICEABLE = 0.05


class FarField(NamedTuple):
    """What lies past the open faces of the box."""

    sides: tuple[Side, ...]
    features: tuple[Features, ...]  # Along each state.

    @staticmethod
    def of(sampler: Sampler, boundaries: Sequence[Boundary], eps: float) -> "FarField":
        scales = Scales.of(sampler)
        sides = [functools.reduce(Side.up_to, boundaries, x) for x in sides_of(sampler, scales)]
        if not (sides := [x for x in sides if len(x.places) > 1]):
            return FarField((), (NO_FEATURES,) * sampler.n)
        spans = far_spans(sampler.problem.states, sides, eps)
        return FarField(tuple(sides), features_of(sampler, scales, spans)[1:])


class Loss(NamedTuple):
    """The error from ending a level's grid, and a better cut-off if that error matters."""

    error: float
    cutoff: Cutoff | Failure = Cutoff((), 0.0)


@dataclasses.dataclass
class GridScout(Scout):
    """The `Scout` of a level that has been `swept`."""

    sampler: Sampler
    far: FarField
    swept: Estimate
    has_q: bool
    is_precise: bool
    limits: Limits

    def __post_init__(self) -> None:
        self.mesh, self.scales = self.swept.scheme.mesh, Scales.of(self.sampler)
        self.ends = ends = self.swept.approximation.extent
        self.sides = [
            x for x in self.far.sides if x.outward * (floats(x.end) - ends[x.side, x.axis]) > 0
        ]
        self.marks = [
            np.append(marks_of(self.mesh.states, i, self.sides, x, self._cells), ends[:, i])
            for i, x in enumerate(self.far.features)
        ]

    def loss(self, error: float, eps: float) -> Loss:
        """Measure what the level, whose other terms add up to `error`, loses past its ends."""
        if not self.sides:
            return Loss(0.0)
        if isinstance(far := FarSolution.first(self, eps), Failure):
            return Loss(math.inf, far)
        if (tails := far.past_the_marks()) == math.inf:
            return Loss(math.inf, INFINITE)
        change = float(max(abs(x.answers).max() for x in (far.plain, far.hope)))
        if change > max(far.tolerance, _NOTICEABLE * error) or tails > eps:
            return Loss(_MARGIN * change + tails, cut_off(far, eps))
        return Loss(_MARGIN * change + tails)

    def nodes(self, sides: Sequence[Side]) -> list[np.ndarray]:
        count = self._cells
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
        scheme, level, model = self._scheme(nodes), self.swept.iterates, self.sampler.model
        mesh, rows = scheme.mesh, self._rows
        own = level.terminal if mesh.is_stationary else level.values[0]
        own = own[np.ix_(*map(_nearest, self.mesh.space.nodes, nodes))]
        given = rows, own, own if guess is None else guess, floor

        def compute() -> tuple[np.ndarray, ...]:
            tick = self.limits.phase("the far field")
            return tuple(in_precision(self.is_precise, far_sweep, model, scheme, *given, tick))

        key = mesh, scheme.steps, self.is_precise, given
        found = FarRows(*self.limits.checkpointed(key, compute))
        in_table = self.mesh.grid.kept_box
        is_covered, in_box = mesh.time_grid.covered[rows], self.mesh.grid.in_box
        changes = [found.in_box - level.values[rows][:, *in_box]]
        changes += [found.q - level.table[rows][:, *in_table]] if self.has_q else []
        answers = np.nan_to_num(np.concatenate([x[is_covered] for x in changes], axis=None))
        mass = functools.partial(self._occupation, mesh.grid, found.policies)
        asked = Scope().asked(mesh.grid)
        return Scouted(found.values, found.policies[0], answers, asked, found.is_dead, mass)

    @property
    def _cells(self) -> int:
        return _CELLS[int(np.clip(len(self.mesh.states._moving), 1, len(_CELLS))) - 1]

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """Spread a few time indices over all the rows, and as many over the covered ones."""
        covered = self.mesh.time_grid.covered
        each = np.arange(len(covered)), np.flatnonzero(covered)
        chosen = (x[np.linspace(0, len(x) - 1, _MOST_ROWS).round().astype(int)] for x in each)
        return np.union1d(*chosen)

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
            before = int(np.searchsorted(x, axis.nodes[0]))
            inner = before, before + axis.size - 1
            axes.append(
                FarAxis(floats(x), None, axis.degree, inner) if len(x) > axis.size else axis
            )
            box.append((before + first, before + last))
        return self.swept.scheme.with_mesh(space=TensorGrid(tuple(axes), tuple(box)))

    def _occupation(self, grid: TensorGrid, policies: np.ndarray) -> np.ndarray:
        s, motions = np.asarray(grid.points).T, []
        for t, a in zip(self.mesh.times[self._rows], policies, strict=True):
            sample = self.sampler(np.vstack([t + 0 * s[0], s, a.reshape(len(a), -1)]))
            variance = (sample.diffusion.astype(float) ** 2).sum(axis=1)
            motions.append(np.nan_to_num([-sample.drift, sample.drift, variance], posinf=0).clip(0))
        motion = np.mean(motions, axis=0).reshape(3, -1, *grid.shape)
        policy = _Policy(motion, policies[0], s.reshape(-1, *grid.shape))
        return occupation(policy, grid, self.scales, self.sampler)


class _Policy(NamedTuple):
    motion: np.ndarray
    actions: np.ndarray
    impulses: np.ndarray


def _nearest(nodes: Any, x: np.ndarray) -> np.ndarray:
    return np.searchsorted((nodes[1:] + nodes[:-1]) / 2, x)

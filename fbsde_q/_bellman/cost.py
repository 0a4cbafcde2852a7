"""What a scheme costs in memory and work, known before anything is allocated."""

import dataclasses
import math

import jax.numpy as jnp

from .._arrays import on_host
from .._platform import platform
from .._problem.errors import ProblemError
from .._problem.model import Model, Sparsity
from .._sde.region import Region
from .._spaces.basis import Basis
from .expectation import is_banded
from .jumps import cells_for
from .scheme import Scheme

# Stages that are rebuilt at every step run faster in chunks of about this size than whole.
_REBUILT_CHUNK = 2 * 10**8
# The error estimate runs three operators, of which one has twice the quadrature nodes.
_OPERATORS = 4
# Finding a stationary value and its error takes about as long as so many steps of an estimate.
_STATIONARY_STEPS = 60
# A factored reader takes as much as so many entries a row, and its panels a share of the fill.
_FACTORED_FILL, _PANEL_SHARE = 200, 1 / 150


def passes(model: Model, substeps: int) -> int:
    """Count the passes of a step through its stages. A lone drift has its sub-steps in its flow."""
    return substeps if model.noise_parts or model.exits or model.jumps else 1


def doublings(model: Model, region: Region) -> int:
    """Count how many times the error estimate doubles the sub-steps.

    One doubling may change nothing by chance, where two terms cancel or where the error peaks. That
    seldom happens at all states at once. But the error that arises at a boundary can be one number,
    which the noise or the jumps carry everywhere.
    """
    noisy = {i for part in model.noise_parts for i in part.moves}
    ends = {i for i, x in enumerate(region.intervals) if x.has_ends}
    return 2 if ends & noisy or (ends and model.jumps) else 1


@dataclasses.dataclass(frozen=True)
class Cost:
    """The sizes of a scheme. Its bytes are those of a sweep on arrays in the shape of the space."""

    model: Model
    steps: int
    shape: tuple[int, ...]
    box_shape: tuple[int, ...]
    actions: int
    substeps: int
    quadrature: int
    is_stationary: bool
    doublings: int

    @staticmethod
    def of(model: Model, scheme: Scheme) -> "Cost":
        mesh, (substeps, _, quadrature) = scheme.mesh, scheme.steps
        counts = (
            mesh.actions.size,
            substeps,
            quadrature,
            mesh.is_stationary,
            doublings(model, mesh.region),
        )
        if isinstance(basis := mesh.space, Basis):
            sizes = mesh.time_grid.size, basis.shape, (basis.size,), *counts
            is_factored = on_host(basis) and basis.is_factored
            fill = _FACTORED_FILL + _PANEL_SHARE * basis.fill if is_factored else basis.fill
            return BasisCost(model, *sizes, fill=fill, is_factored=is_factored)
        box = tuple(last - first + 1 for first, last in mesh.box)
        return Cost(model, mesh.time_grid.size, mesh.shape, box, *counts)

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.shape))} states, {self.actions} actions, {self.steps} steps"
        )

    @property
    def size(self) -> int:
        """The (state, action) nodes at one time."""
        return math.prod(self.shape) * self.actions

    @property
    def itemsize(self) -> int:
        return 8 if self.is_stationary else jnp.result_type(float).itemsize

    @property
    def least_memory(self) -> int:
        """The bytes for a solve that takes one action at a time."""
        return self._fixed_bytes + self._bytes_per_action

    @property
    def pass_memory(self) -> int:
        """The bytes for a sweep of all actions at once, with no estimate of its error."""
        stages = self._stage_bytes(False) + self.actions * self._stage_bytes(True)
        return 3 * stages // _OPERATORS + (2 * self.steps + 4) * self.size * self.itemsize

    def chunk(self, max_memory: int, is_alone: bool = False) -> int:
        """Choose how many actions to back up at a time. A sweep that `is_alone` has no estimate."""
        room = max_memory - self._fixed_bytes
        if is_alone and self.pass_memory <= max_memory:
            room = self.actions * self._bytes_per_action
        rebuilt = {part.reads_time for part in self.model.parts if part.reads_action} == {True}
        if platform() == "cpu" and (rebuilt or room < self.actions * self._bytes_per_action):
            room = min(room, _REBUILT_CHUNK)
        chunks = math.ceil(self.actions / max(1, room // self._bytes_per_action))
        return math.ceil(self.actions / chunks)

    @property
    def work(self) -> float:
        """Gathered loads in one sweep, with a flow counted as 100 of them and the sup as 40."""
        nodes, loads, steps = (
            self.size,
            0.0,
            _STATIONARY_STEPS if self.is_stationary else self.steps,
        )
        repeats = passes(self.model, self.substeps)
        for part in self.model.parts:
            feet = 1 if part.column is None else 2 * self.quadrature
            if is_banded(part, self.shape, self.quadrature):
                loads += nodes * self.shape[part.moves[0]] / 8
            else:
                loads += nodes * feet * 4 ** len(part.moves)
            flows = 100 * self._points(part) * (self.actions if part.reads_action else 1)
            loads += flows if part.reads_time else flows / (steps * repeats)
        loads += 4 * nodes * self.marks * 4 ** len(self.model.drift_part.moves)
        return (loads * repeats + 40 * nodes) * steps

    @property
    def marks(self) -> int:
        return sum(
            len(x.marks.thinned(cells_for(self.quadrature)).values) for x in self.model.jumps
        )

    def _points(self, part: Sparsity) -> int:
        feet = 1 if part.column is None else self.quadrature
        return feet * math.prod(self.shape[i] for i in part.spans)

    def _stage_bytes(self, reading_action: bool) -> int:
        is_read = any(x.reads_action for x in self.model.jumps) == reading_action
        floats = is_read * math.prod(self.shape) * self.marks * (9 * len(self.shape) + 3)
        for part in self.model.parts:
            if part.reads_action == reading_action:
                # A stencil and its diagnostics an axis, and the foot while it is built.
                floats += (
                    self._points(part)
                    * (7 * len(part.moves) + len(self.shape) + 1)
                    * (1 + bool(self.model.exits))
                )
                if is_banded(part, self.shape, self.quadrature):
                    floats += self.shape[part.moves[0]] ** 2
        return _OPERATORS * floats * self.itemsize

    @property
    def _slice_bytes(self) -> int:
        """One action's Q with its error channels."""
        return math.prod(self.shape) * (len(self.shape) + 6) * self.itemsize

    @property
    def _bytes_per_action(self) -> int:
        return self._stage_bytes(reading_action=True) + 4 * self._slice_bytes

    @property
    def _fixed_bytes(self) -> int:
        # The table is held as slices and then stacked, beside the best table so far. Policies are
        # kept for every step. The estimate holds a few copies of one step for all actions.
        table = math.prod(size + 2 for size in self.box_shape) * self.actions
        history = self.steps * (3 * table + 2 * math.prod(self.shape)) * self.itemsize
        return history + 4 * self.actions * self._slice_bytes + self._stage_bytes(False)


@dataclasses.dataclass(frozen=True)
class BasisCost(Cost):
    """The cost on a basis, whose stages are sparse matrices with 12 bytes an entry."""

    fill: float
    is_factored: bool

    def __str__(self) -> str:
        return f"{self.box_shape[0]} nodes, {self.actions} actions, {self.steps} steps"

    def _stage_bytes(self, reading_action: bool) -> int:
        parts = (x for x in self.model.parts if x.reads_action == reading_action)
        return int(12 * sum(map(self._entries, parts)))

    def _entries(self, part: Sparsity) -> float:
        # A part that spans one axis needs far less at the nodes than at the test points.
        rows = self.shape[0] - self.box_shape[0] * (len(part.spans) == 1)
        feet = 1 if part.column is None else self.quadrature
        if self.is_factored:  # Feet that differ along only one axis are summed in its factor.
            return rows * self.fill * (feet if len(part.moves) > 1 else 1)
        # The feet share the coarse half of their functions.
        return rows * min(self.fill * (1 + feet) / 2, self.box_shape[0])

    @property
    def _slice_bytes(self) -> int:
        return 16 * self.shape[0]


def check_whole(model: Model, scheme: Scheme, tables: int = 4) -> None:
    """Refuse a scheme on which an iteration over all times at once would not fit."""
    cost, limit = Cost.of(model, scheme), scheme.resources.max_memory
    needed = tables * cost.steps * cost.size * cost.itemsize + cost.least_memory
    if needed > limit:
        raise ProblemError(
            f"Whole tables of {cost} need about {needed / 1e9:.3g} GB, and the plan's max_memory "
            f"is {limit / 1e9:.3g} GB. Use a coarser plan, or solve_fixed."
        )

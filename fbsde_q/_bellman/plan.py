"""A discretisation: everything that `solve` chooses, and that `solve_fixed` takes as given."""

import dataclasses
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np

from .._arrays import UNSTORED, Array, Record
from .._devices import Layout
from .._dynamics.quadrature import LARGEST_RULE
from .._dynamics.region import Region
from .._problem.errors import ProblemError, names_its_keywords, whole_number
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from .._problem.spaces import Box, Discrete
from .._representations.axis import Axis
from .._representations.cloud import Cloud
from .._representations.grid import Tensor, even
from .._representations.space import Space
from .sup import ActionGrid
from .timetable import Timetable

_DEFAULT_HOST_MEMORY = 4 * 10**9


class Plan(Record):
    """The grid D_M, and how one Bellman step is computed on it.

    Attributes:
        substeps: the splitting steps in one decision.
        flow_steps: the Runge-Kutta steps along the drift in one sub-step.
        quadrature: the nodes for each noise, in each half of a sub-step.
        max_memory: the bytes within which the operator works, by chunks if it must.
    """

    _space: Space
    _actions: ActionGrid
    _region: Region
    _states: Box
    _choices: Box | Discrete
    _timetable: Timetable = eqx.field(static=True)
    substeps: int = eqx.field(static=True)
    flow_steps: int = eqx.field(static=True)
    quadrature: int = eqx.field(static=True)
    max_memory: int = eqx.field(static=True)
    _layout: Layout = eqx.field(static=True, default_factory=Layout.of, metadata=UNSTORED)
    # For continuous control: the plan with twice the delta, and the multiple of the difference
    # between their values that is added to this one's.
    _coarser: "Plan | None" = None
    _gain: float = eqx.field(static=True, default=0.0)

    @staticmethod
    @names_its_keywords
    def uniform(
        problem: Problem,
        cells: int | Sequence[int],
        *,
        padding: int = 0,
        actions: int = 7,
        decoder: str = "cubic",
        substeps: int = 1,
        flow_steps: int = 2,
        quadrature: int = 7,
    ) -> "Plan":
        """A plan of your own, with evenly spaced nodes. Nothing estimates its error.

        Args:
            cells: the cells of the box on every state axis, or a list with an entry an axis.
            padding: more such cells past each open face. Beyond them V is taken to be flat.
            actions: the nodes on each axis of a box of actions.
            decoder: as for `Grid`.
        """
        if not isinstance(problem, Problem):
            raise ProblemError(f"problem must be a Problem; got {problem!r}.")
        if problem.delta is None:
            raise ProblemError(
                "Plan.uniform does not support delta=None. Give the problem a delta."
            )
        return Plan(
            even(problem.states, cells, padding, decoder),
            ActionGrid.even(problem.actions, actions),
            Region.of(problem.states),
            problem.states,
            problem.actions,
            Timetable(Schedule.of(problem.horizon, problem.delta)),
            whole_number("substeps", substeps, 1),
            whole_number("flow_steps", flow_steps, 1),
            whole_number("quadrature", quadrature, 2, LARGEST_RULE),
            default_memory(),
        )

    @property
    def times(self) -> np.ndarray:
        """The times at which Q is tabulated: the decision times, unless `times=` was given."""
        return self._timetable.rows.t.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes on each state axis, padding included. Without a `Grid`, in all."""
        return self._space.shape

    @property
    def nodes(self) -> tuple[Array, ...]:
        """The nodes of each state axis, padding included. Without a `Grid`, of each node."""
        return self._space.nodes

    @property
    def action_nodes(self) -> Array:
        """The actions at which Q is tabulated, one a row."""
        return self._actions.nodes

    @property
    def size(self) -> int:
        """The number of (state, action) nodes at one time."""
        return math.prod(self.shape) * self._actions.size

    @property
    def delta(self) -> float:
        """The time between decisions, which `solve` chose if control is continuous."""
        return self._timetable.decisions.delta

    @property
    def _is_stationary(self) -> bool:
        return self._timetable.decisions.is_stationary

    @property
    def _centre(self) -> np.ndarray:
        """Where a slice passes by default."""
        box, space = self._states, self._space
        return np.array(space.start) if isinstance(space, Cloud) else (box.low + box.high) / 2

    @property
    def _grid(self) -> Tensor:
        if not isinstance(self._space, Tensor):
            raise ProblemError(f"This is supported only with a plan from Grid(); got {self!r}.")
        return self._space

    @property
    def _axes(self) -> tuple[Axis, ...]:
        return self._grid.axes

    @property
    def _box(self) -> tuple[tuple[int, int], ...]:
        return self._grid.box

    def refined(self, factor: int = 2) -> "Plan":
        """This plan with each cell of each state axis cut into `factor` equal cells."""
        factor = whole_number("factor", factor, 1)
        axes = tuple(_subdivided(axis, factor) for axis in self._axes)
        box = tuple(
            (first * factor, last * factor if axis.period is None else axis.size - 1)
            for axis, (first, last) in zip(axes, self._box, strict=True)
        )
        coarser = self._coarser and self._coarser.refined(factor)
        return dataclasses.replace(self, _space=Tensor(axes, box), _coarser=coarser)

    def _on(self, layout: Layout | None = None) -> "Plan":
        """By default, on JAX's one default device."""
        coarser = self._coarser and self._coarser._on(layout)
        return dataclasses.replace(self, _layout=layout or Layout.of(), _coarser=coarser)

    def _uncropped(self) -> "Plan":
        """This plan with its padding counted as part of the box."""
        if not isinstance(self._space, Tensor):
            return self
        ends = np.array([axis.edges[[0, -1]] for axis in jax.device_get(self._axes)]).T
        given = np.array([self._states.low, self._states.high])
        is_padded = np.isinf(self._states._bounds)
        low, high = np.where(is_padded, ends, given)
        states = Box(low, high, list(self._states.boundary), names=self._states.names)
        whole = Tensor(self._axes, tuple((0, size - 1) for size in self.shape))
        return dataclasses.replace(self, _space=whole, _states=states)

    def __repr__(self) -> str:
        actions = "x".join(map(str, self._actions.shape))
        times = (
            f"delta={self.delta:.3g}" if self._is_stationary else f"{self._timetable.size} times"
        )
        if isinstance(self._space, Cloud):
            return f"Plan({times}, {self._space.samples} paths, substeps={self.substeps})"
        return (
            f"Plan({times}, {self._space}, {actions} actions, "
            f"substeps={self.substeps}, quadrature={self.quadrature})"
        )


def plan_for(problem: Problem, plan: Plan, layout: Layout | None = None) -> Plan:
    """`plan`, checked against `problem`. With another horizon or delta it takes their times."""
    if not isinstance(plan, Plan):
        raise ProblemError(f"plan must be `sol.plan` or `Plan.uniform(...)`; got {plan!r}.")
    if isinstance(plan._space, Cloud):
        raise ProblemError("A plan from MeshFree is not supported here: it has no nodes to sweep.")
    if (plan._states._shape, plan._choices._shape) != (
        problem.states._shape,
        problem.actions._shape,
    ):
        raise ProblemError(
            f"plan was made for states={plan._states!r} and actions={plan._choices!r}, but the "
            f"problem has {problem.states!r} and {problem.actions!r}."
        )
    if problem.delta is None:
        if not plan._timetable.is_limit or problem.horizon != plan._timetable.decisions.horizon:
            raise ProblemError(
                "With delta=None, plan must be from a solve with delta=None and the same horizon."
            )
    else:
        decisions = Schedule.of(problem.horizon, problem.delta)
        if decisions != plan._timetable.decisions or plan._timetable.is_limit:
            plan = dataclasses.replace(
                plan, _timetable=Timetable(decisions), _coarser=None, _gain=0.0
            )
    if reason := unsupported(problem, layout, isinstance(plan._space, Tensor)):
        raise ProblemError(f"{reason} is supported only with a plan from Grid(); got {plan!r}.")
    return plan._on(layout)


def unsupported(problem: Problem, layout: Layout | None, is_grid: bool = False) -> str | None:
    """The first feature in use that no representation but `Grid` has."""
    used = {
        "boundary='absorb'": problem.states._exits,
        "feasible": problem.feasible is not None,
        "devices": layout is not None and layout.mesh is not None,
    }
    return next((name for name, is_used in used.items() if is_used and not is_grid), None)


def default_memory(devices: int = 1) -> int:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return int(0.8 * limit) * devices if limit else _DEFAULT_HOST_MEMORY


def _subdivided(axis: Axis, factor: int) -> Axis:
    old = axis.edges
    index = np.arange((old.size - 1) * factor + 1) / factor
    new = np.interp(index, np.arange(old.size), old)
    return Axis.between(new, axis.period is not None, axis.degree)

"""The public form of a discretisation, which `solve` chooses and `solve_fixed` takes as given."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, Self

import equinox as eqx
import numpy as np

from ._arrays import AnyArray, Record
from ._bellman.actions import ActionGrid
from ._bellman.scheme import Mesh, Scheme, Steps
from ._bellman.time_grid import TimeGrid
from ._bellman.viability import recomputed
from ._devices import Layout, Resources, default_memory
from ._problem.errors import ProblemError, names_its_keywords, whole_number
from ._problem.model import model_of
from ._problem.problem import Problem
from ._problem.product import Product
from ._problem.schedule import Schedule
from ._sde.quadrature import LARGEST_RULE
from ._sde.region import Region
from ._spaces.axis import Axis
from ._spaces.grid import TensorGrid, even_grid
from ._spaces.path_sample import PathSample
from ._spaces.train import Trains


class TimeSteps(Protocol):
    """What `Plan` reads of the plan of finite differences, which `_hjb` defines."""

    @property
    def times(self) -> AnyArray: ...

    def moved(self, old: Sequence[Axis], new: Sequence[Axis]) -> Self: ...


class Plan(Record):
    """The grid D_M, and how one Bellman step is computed on it.

    Attributes:
        substeps: the splitting steps in one decision.
        flow_steps: the Runge-Kutta steps along the drift in one sub-step.
        quadrature: the nodes for each noise, in each half of a sub-step.
        max_memory: the bytes within which the operator works, by chunks if it must.
    """

    _mesh: Mesh
    substeps: int = eqx.field(static=True)
    flow_steps: int = eqx.field(static=True)
    quadrature: int = eqx.field(static=True)
    max_memory: int = eqx.field(static=True)
    # For Richardson extrapolation in delta: the plan with twice the delta, and the gain in
    # V + gain (V - V_coarser).
    _coarser: "Plan | None" = None
    _gain: float = eqx.field(static=True, default=0.0)
    # For continuous control by finite differences: the time steps and their settings.
    _differences: TimeSteps | None = None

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
        """Build a plan with evenly spaced nodes. Nothing estimates its error.

        Args:
            cells: the number of cells in the box on every state axis, or a list with one for each.
            padding: the cells that extend the domain past each open boundary. Beyond them V is
                taken to be flat.
            actions: the nodes on each axis of a box of actions.
            decoder: as for `Grid`.
        """
        if not isinstance(problem, Problem):
            raise ProblemError(f"problem must be a Problem; got {problem!r}.")
        if problem.delta is None:
            raise ProblemError(
                "Plan.uniform does not support delta=None. Give the problem a delta."
            )
        check_piecewise(problem)
        space = even_grid(problem.states, cells, padding, decoder)
        domain = problem.states, problem.actions, Region.of(problem.states)
        time_grid = TimeGrid(Schedule.of(problem.horizon, problem.delta))
        return Plan(
            Mesh(*domain, space, ActionGrid.even(problem.actions, actions), time_grid),
            whole_number("substeps", substeps, 1),
            whole_number("flow_steps", flow_steps, 1),
            whole_number("quadrature", quadrature, 2, LARGEST_RULE),
            default_memory(),
        )

    @property
    def times(self) -> np.ndarray:
        """The times at which Q is tabulated: the decision times, unless `times=` was given.

        With finite differences they are those of the time steps, and T.
        """
        return np.array(self._mesh.times if self._differences is None else self._differences.times)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes on each axis of the extended domain. On a basis, the total number."""
        return self._mesh.shape

    @property
    def nodes(self) -> tuple[AnyArray, ...]:
        """The nodes on each axis of the extended domain. On a basis, every node's coordinates."""
        return self._mesh.space.nodes

    @property
    def action_nodes(self) -> AnyArray:
        """The actions at which Q is tabulated, one a row."""
        return self._mesh.actions.nodes

    @property
    def size(self) -> int:
        """The number of (state, action) nodes at one time."""
        return self._mesh.size

    @property
    def delta(self) -> float:
        """The time between decisions, which `solve` chose if control is continuous."""
        return self._mesh.delta

    @property
    def _parts(self) -> tuple["Plan", ...]:
        return (self,) if self._coarser is None else (self, self._coarser)

    @property
    def _weights(self) -> tuple[float, ...]:
        """The weight with which the error of each of `_parts` enters the value."""
        return (1 + self._gain, self._gain)[: len(self._parts)]

    def refined(self, factor: int = 2) -> "Plan":
        """Return this plan with each cell of each state axis cut into `factor` equal cells."""
        space = self._mesh.grid.refined(whole_number("factor", factor, 1))
        mesh, coarser = dataclasses.replace(self._mesh, space=space), self._coarser
        differences = self._differences and self._differences.moved(self._mesh.axes, mesh.axes)
        coarser = coarser and coarser.refined(factor)
        return dataclasses.replace(self, _mesh=mesh, _coarser=coarser, _differences=differences)

    def __repr__(self) -> str:
        mesh = self._mesh
        times = f"delta={self.delta:.3g}" if mesh.is_stationary else f"{len(mesh.times)} times"
        if self._differences is not None:
            steps = "" if mesh.is_stationary else f"{len(self._differences.times) - 1} steps, "
            return f"Plan(finite differences, {steps}{mesh.space})"
        if isinstance(mesh.space, PathSample):
            return f"Plan({times}, {mesh.space}, substeps={self.substeps})"
        return (
            f"Plan({times}, {mesh.space}, {'x'.join(map(str, mesh.actions.shape))} actions, "
            f"substeps={self.substeps}, quadrature={self.quadrature})"
        )


def plan_of(scheme: Scheme) -> Plan:
    return Plan(scheme.mesh, *scheme.steps, scheme.resources.max_memory)


def scheme_of(plan: Plan, layout: Layout | None = None) -> Scheme:
    """Convert `plan` to a scheme. Without a `layout`, it runs on JAX's default device."""
    steps = Steps(plan.substeps, plan.flow_steps, plan.quadrature)
    return Scheme(plan._mesh, steps, Resources(plan.max_memory, layout or Layout.of()))


def plan_for(problem: Problem, plan: Plan, layout: Layout | None = None) -> Plan:
    """Check `plan` against `problem`, and return it with the problem's times and viable set."""
    if not isinstance(plan, Plan):
        raise ProblemError(f"plan must be `sol.plan` or `Plan.uniform(...)`; got {plan!r}.")
    mesh, time_grid = plan._mesh, plan._mesh.time_grid
    if isinstance(mesh.space, PathSample):
        raise ProblemError("A plan from MeshFree is not supported here: it has no nodes to sweep.")
    if isinstance(mesh.space, Trains):
        raise ProblemError(
            "A plan from TensorTrain is not supported here: each sweep chooses its own ranks."
        )
    if (mesh.states._shape, mesh.choices._shape) != (problem.states._shape, problem.actions._shape):
        raise ProblemError(
            f"plan was made for states={mesh.states!r} and actions={mesh.choices!r}, but the "
            f"problem has {problem.states!r} and {problem.actions!r}."
        )
    if not isinstance(mesh.space, TensorGrid) and (feature := needs_grid(problem, layout)):
        raise ProblemError(f"{feature} is supported only with a plan from Grid(); got {plan!r}.")
    if problem.delta is None:
        if not time_grid.is_limit or problem.horizon != time_grid.decisions.horizon:
            raise ProblemError(
                "With delta=None, plan must be from a solve with delta=None and the same horizon."
            )
        feature = needs_continuous_control(problem, mesh.viable is not None)
        if plan._differences is None and feature:
            raise ProblemError(f"{feature} needs a plan of finite differences; got {plan!r}.")
    else:
        check_piecewise(problem)
        decisions = Schedule.of(problem.horizon, problem.delta)
        if decisions != time_grid.decisions or time_grid.is_limit:
            plan = plan_of(scheme_of(plan).with_mesh(time_grid=TimeGrid(decisions)))
    if mesh.viable is None:
        return plan
    return plan_of(scheme_of(plan).with_mesh(viable=recomputed(model_of(problem), plan._mesh)))


def needs_continuous_control(problem: Problem, has_kernel: bool = False) -> str | None:
    """Name the first feature in use that only finite differences support."""
    # With no delta, only a viability kernel says how long an action must keep the state inside.
    may_leave = problem.delta is None and not has_kernel
    used = {
        "interventions": problem.interventions,
        "domain": problem.domain is not None,
        "average=True": problem.average,
        "boundary='constrain'": problem.states._is_constrained and may_leave,
    }
    return next((name for name, is_used in used.items() if is_used), None)


def check_piecewise(problem: Problem, user: str | None = None) -> None:
    """Raise if piecewise-constant control is needed and does not support a feature in use.

    It is needed if the problem has a delta, or if `user` names what needs it, such as "a network".
    """
    if (user or problem.delta is not None) and (feature := needs_continuous_control(problem)):
        raise ProblemError(
            f"{feature} is not supported with {user or 'a delta'}. Use delta=None, on Grid(), with "
            "no network."
        )


def needs_grid(problem: Problem, layout: Layout | None, is_free: bool = False) -> str | None:
    """Name the first feature in use that needs `Grid`. `is_free` omits those of `MeshFree`."""
    used = {
        "boundary='absorb'": problem.states._exits,
        "boundary='constrain'": problem.states._is_constrained,
        "jumps": problem.jumps and not is_free,
        "An Event": problem._dates,
        "A Discrete state": isinstance(problem.states, Product) and not is_free,
        "A mix of Box and Discrete actions": isinstance(problem.actions, Product),
        "feasible": problem.feasible is not None,
        "devices": layout is not None and layout.mesh is not None and not is_free,
        "devices in several processes": layout is not None and layout.spans_processes,
    }
    return next((name for name, is_used in used.items() if is_used), None)

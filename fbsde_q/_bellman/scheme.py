"""A discretisation: where Q is tabulated, how a step is taken, and with what memory and devices."""

import dataclasses
import math
from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from .._arrays import AnyArray, Record, moveaxis
from .._devices import Layout, Resources
from .._problem.errors import ProblemError
from .._problem.model import Model
from .._problem.sets import Box, Discrete
from .._sde.region import Region
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .._spaces.space import Space
from .actions import ActionGrid
from .time_grid import TimeGrid
from .viable import ViableActions, ViableSet


class Mesh(Record):
    """The paper's grid D_M (section 2.3) of times, states and actions, with the sets it samples."""

    states: Box
    choices: Box | Discrete
    region: Region
    space: Space
    actions: ActionGrid
    time_grid: TimeGrid = eqx.field(static=True)
    # The dates at which a function is discontinuous in time. A step is split at each.
    breaks: tuple[float, ...] = eqx.field(static=True, default=())
    # If feasible actions can reach states with none, V falls by this per box width into them.
    penalty: float = eqx.field(static=True, default=0.0)
    # Where it is known, the viability kernel takes the place of that penalty.
    viable: ViableSet | None = None
    # The ends (axis, side) of the grid at which a path counts as gone for ever, so that V is 0.
    lost: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape

    @property
    def size(self) -> int:
        """The number of (state, action) nodes at one time."""
        return math.prod(self.shape) * self.actions.size

    @property
    def times(self) -> np.ndarray:
        return self.time_grid.rows.t

    @property
    def delta(self) -> float:
        return self.time_grid.decisions.delta

    @property
    def is_stationary(self) -> bool:
        return self.time_grid.decisions.is_stationary

    @property
    def grid(self) -> TensorGrid:
        if not isinstance(self.space, TensorGrid):
            raise ProblemError(f"This is supported only with a plan from Grid(); got {self.space}.")
        return self.space

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.grid.axes

    @property
    def box(self) -> tuple[tuple[int, int], ...]:
        return self.grid.box

    @property
    def is_lost(self) -> Bool[np.ndarray, "*grid"]:
        """Mark two nodes at each such end. The last cell's one-sided stencil would be unstable."""
        is_lost = np.zeros(self.shape, bool)
        for axis, side in self.lost:
            np.moveaxis(is_lost, axis, 0)[[-1, -2] if side else [0, 1]] = True
        return is_lost

    def crop(self, q: Float[AnyArray, "..."]) -> Float[AnyArray, "... actions"]:
        """Convert Q to a table's form: on a grid, cropped to the box, and on a basis, as surpluses.

        The action axis comes last. On a grid, `q` may have a leading time axis.
        """
        chex.assert_shape(q, (..., self.actions.size, *self.shape))
        return self.space.kept(moveaxis(q, -1 - len(self.shape), -1))

    def constrained(self, model: Model) -> Model:
        """Return the `model` in which an action that leads to a dead end is not feasible."""
        if self.viable is None:
            return model
        feasible: Any = ViableActions(model, self.region, self.viable)
        return dataclasses.replace(model, feasible=feasible, decision_reads_time=True)

    def uncropped(self) -> "Mesh":
        """Return this mesh with the whole extended domain as its box."""
        if not isinstance(self.space, TensorGrid):
            return self
        ends = np.array([x.edges[[0, -1]] for x in jax.device_get(self.axes)]).T
        states = self.states._padded(*ends)
        return dataclasses.replace(self, space=self.space.uncropped(), states=states)


class Steps(NamedTuple):
    """The step counts with which one decision is integrated. `Plan` describes each."""

    substeps: int = 1
    flow_steps: int = 2
    quadrature: int = 7


class Scheme(Record):
    """All that the semi-Lagrangian operator needs beside the problem."""

    mesh: Mesh
    steps: Steps = eqx.field(static=True)
    resources: Resources = eqx.field(static=True)

    def with_steps(self, **changes: int) -> "Scheme":
        return dataclasses.replace(self, steps=self.steps._replace(**changes))

    def with_mesh(self, **changes: Any) -> "Scheme":
        return dataclasses.replace(self, mesh=dataclasses.replace(self.mesh, **changes))

    def on_one_device(self) -> "Scheme":
        resources = dataclasses.replace(self.resources, layout=Layout.of())
        return dataclasses.replace(self, resources=resources)

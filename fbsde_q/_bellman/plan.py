"""A discretisation: everything that `solve` chooses, and that `solve_fixed` takes as given."""

import dataclasses
import math

import equinox as eqx
import numpy as np

from .._arrays import Array
from .._dynamics.region import Region
from .._problem.errors import whole_number
from .._problem.spaces import Box, Discrete
from .._representations.axis import Axis
from .sup import ActionGrid


class Plan(eqx.Module):
    """The grid D_M, and how one Bellman step is computed on it.

    Attributes:
        substeps: the splitting steps in one decision.
        flow_steps: the Runge-Kutta steps along the drift in one sub-step.
        quadrature: the nodes for each noise, in each half of a sub-step.
        max_memory: the bytes within which the operator works, by chunks if it must.
    """

    _axes: tuple[Axis, ...]
    _actions: ActionGrid
    _region: Region
    # For each axis, the indices of the first and last node in the user's box.
    _box: tuple[tuple[int, int], ...] = eqx.field(static=True)
    _states: Box
    _choices: Box | Discrete
    substeps: int = eqx.field(static=True)
    flow_steps: int = eqx.field(static=True)
    quadrature: int = eqx.field(static=True)
    max_memory: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes on each state axis, padding included."""
        return tuple(axis.size for axis in self._axes)

    @property
    def nodes(self) -> tuple[Array, ...]:
        """The nodes of each state axis, padding included."""
        return tuple(axis.nodes for axis in self._axes)

    @property
    def action_nodes(self) -> Array:
        """The actions at which Q is tabulated, one a row."""
        return self._actions.nodes

    @property
    def size(self) -> int:
        """The number of (state, action) nodes at one decision time."""
        return math.prod(self.shape) * self._actions.size

    def refined(self, factor: int = 2) -> "Plan":
        """This plan with each cell of each state axis cut into `factor` equal cells."""
        factor = whole_number("factor", factor, 1)
        axes = tuple(_subdivided(axis, factor) for axis in self._axes)
        box = tuple(
            (first * factor, last * factor if axis.period is None else axis.size - 1)
            for axis, (first, last) in zip(axes, self._box, strict=True)
        )
        return dataclasses.replace(self, _axes=axes, _box=box)

    def __repr__(self) -> str:
        states, actions = ("x".join(map(str, s)) for s in (self.shape, self._actions.shape))
        return (
            f"Plan({states} states, {actions} actions, "
            f"substeps={self.substeps}, quadrature={self.quadrature})"
        )


def _subdivided(axis: Axis, factor: int) -> Axis:
    old = axis.edges
    index = np.arange((old.size - 1) * factor + 1) / factor
    new = np.interp(index, np.arange(old.size), old)
    return Axis.between(new, axis.period is not None, axis.degree)

"""The viability kernel: the states from which some policy stays feasible to the end.

Everywhere else V is minus infinity. An action that leads out of the kernel counts as infeasible, so
the search over actions stops exactly at its edge, and Q stays smooth there.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record, floats, rounding, take
from .._problem.constraint import runge_kutta
from .._problem.margins import margin
from .._problem.model import Model
from .._problem.sets import SLACK
from .._sde.region import Region
from .._spaces.axis import Axis
from .actions import ActionGrid
from .piyavskii import maximised

# The points of a scan along each action and the bisections after it, by the number of actions.
_SEARCH = {1: (17, 32), 2: (9, 20), 3: (5, 12)}
MOST_AXES = 3
_ROUNDINGS = 8  # A state that lies outside by so many roundings of the extent counts as inside.


class ViableSet(Record):
    """A level set function of the kernel at each decision, on an even grid over some states.

    Attributes:
        axes: the states on which the kernel depends.
        times: the start and the duration of each decision.
        following: the row of the next decision. At T it is the last row, where all is viable.
        depths: the distance to the kernel's edge, in shares of the `extent`. It is above 0 inside.
        error: by how much the edge may be misplaced, in the same units.
        flow_steps: the Runge-Kutta steps of one decision.
    """

    axes: tuple[int, ...] = eqx.field(static=True)
    extent: Float[AnyArray, "2 n"]
    times: Float[AnyArray, "2 rows"]
    following: Int[AnyArray, " rows"]
    depths: Float[AnyArray, "rows+1 *grid"]
    error: Float[AnyArray, ""]
    flow_steps: Int[AnyArray, ""]

    def row(self, t: Array) -> Array:
        return abs(jnp.asarray(self.times[0]) - t).argmin()

    def depth(self, row: Any, s: Array) -> Array:
        """Interpolate the depth linearly. Past the extent, it stays as it is at the end."""
        (low, high), sizes = self.extent, self.depths.shape[1:]
        shares = ((s - low) / (high - low)).clip(0, 1)
        places = [shares[i] * (size - 1) for i, size in zip(self.axes, sizes, strict=True)]
        cells = [jnp.minimum(x.astype(int), k - 2) for x, k in zip(places, sizes, strict=True)]
        total: Any = 0
        for corner in itertools.product((0, 1), repeat=len(sizes)):
            entry, weight = row, 1
            for x, cell, size, side in zip(places, cells, sizes, corner, strict=True):
                entry, weight = entry * size + cell + side, weight * (1 - abs(x - cell - side))
            total += weight * take(self.depths.ravel(), entry)
        return total

    @property
    def slack(self) -> AnyArray:
        """The depth below 0 down to which a state may still be viable."""
        extent = jnp.asarray(self.extent)[:, np.array(self.axes)]
        size = (abs(extent).max(axis=0) / (extent[1] - extent[0])).max()
        return self.error + _ROUNDINGS * rounding() * size

    def holds(self, t: Array, s: Array) -> Bool[Array, ""]:
        return self.depth(self.row(t), s) >= -self.slack

    def surely_holds(self, t: Array, s: Array) -> Bool[Array, ""]:
        return self.depth(self.row(t), s) > self.slack


class ViableActions(Record):
    """The constraint that an action is feasible, and leads to a viable state."""

    model: Model
    region: Region
    viable: ViableSet

    def __call__(self, t: Array, s: Array, a: Array) -> Array:
        assert self.model.feasible is not None
        return self.model.feasible(t, s, a) * (self.depth_after(t, s, a) >= 0)

    def is_fatal(self, t: Array, s: Array, a: Array) -> Bool[Array, ""]:
        return self.depth_after(t, s, a) < -self.viable.slack

    def depth_after(self, t: Array, s: Array, a: Array) -> Array:
        """Follow the drift to the next decision. No noise moves the states that matter here."""
        viable, row = self.viable, self.viable.row(t)
        h, inset = take(viable.times[1], row) / viable.flow_steps, SLACK * viable.times.max()

        def step(k: Array, s: Array) -> Array:
            def field(u: float, change: Array) -> Array:
                # Stay just inside the step, in case the drift is discontinuous at a decision.
                elapsed = jnp.clip((k + u) * h, inset, viable.flow_steps * h - inset)
                return self.model.drift(t + elapsed, self.region.clip(s + change), a)

            return self.region.carry(s + runge_kutta(field, h, 0 * s))

        end = jax.lax.fori_loop(0, viable.flow_steps, step, s)
        depth = viable.depth(take(viable.following, row), end)
        for i in viable.axes:
            interval, length = self.region.intervals[i], viable.extent[1, i] - viable.extent[0, i]
            walls = zip(interval.faces, (interval.low, interval.high), (1, -1), strict=True)
            for wall, inward in ((x, way) for face, x, way in walls if face == "constrain"):
                depth = jnp.minimum(depth, inward * (end[i] - wall) / length)
        exits = (x for x in self.model.exits if x.axis in viable.axes)
        for axis, side, place in exits:  # A path that has ended needs no more actions.
            depth = jnp.where((2 * side - 1) * (end[axis] - place) >= 0, 1, depth)
        return depth

    def height(self, t: Array, s: Array, a: Array) -> Array:
        """Return the margin by which an action meets both conditions, or fails one if below 0."""
        assert self.model.feasible is not None
        return jnp.minimum(margin(self.model.feasible, t, s, a), self.depth_after(t, s, a))

    def scanned(self, actions: ActionGrid, t: Array, s: Array) -> Float[Array, " tries"]:
        """Return the heights at the actions from which `safest` starts."""
        tries = jnp.asarray(actions.nodes)
        if actions.axes:
            lines = jnp.meshgrid(*(_scan(actions, x) for x in actions.axes))
            tries = jnp.stack(lines, axis=-1).reshape(-1, len(lines))
        return jax.vmap(lambda a: self.height(t, s, a))(tries)

    def safest(self, actions: ActionGrid, t: Array, s: Array) -> tuple[Array, Array]:
        """Maximise the `height`. Return it, and the action."""
        nodes = jnp.asarray(actions.nodes)

        def best(*chosen: Array) -> tuple[Array, Array]:
            if len(chosen) == len(actions.axes):
                return self.height(t, s, a := jnp.stack(chosen)), a
            scan = _scan(actions, axis := actions.axes[len(chosen)])
            if axis.is_discrete:
                return _highest(*jax.vmap(lambda x: best(*chosen, x))(scan))
            return maximised(lambda x: best(*chosen, x), scan, _effort(actions)[1], nodes[0])

        return best() if actions.axes else _highest(self.scanned(actions, t, s), nodes)


def evaluations(actions: ActionGrid) -> int:
    """Count the most actions that `safest` tries."""
    each = (x.size if x.is_discrete else sum(_effort(actions)) for x in actions.axes)
    return math.prod(each) if actions.axes else actions.size


def _effort(actions: ActionGrid) -> tuple[int, int]:
    return _SEARCH[sum(not x.is_discrete for x in actions.axes)]


def _scan(actions: ActionGrid, axis: Axis) -> Array:
    if axis.is_discrete:
        return jnp.asarray(axis.nodes)
    unit = floats(np.linspace(0, 1, _effort(actions)[0]))
    return jnp.asarray(axis.nodes[0] * (1 - unit) + axis.nodes[-1] * unit)


def _highest(heights: Array, actions: Array) -> tuple[Array, Array]:
    return heights.max(), actions[heights.argmax()]

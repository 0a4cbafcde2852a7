"""Q at the nodes of the box, and its interpolation at any point."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, Record, add_up, floats, is_traced, moveaxis, rounding, stack
from .._batching import map_rows
from .._bellman.decision import Choice, at_horizon, choose
from .._bellman.plan import Plan
from .._bellman.scheme import Mesh
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._problem.tracing import Traced
from .._sde.paths import Policy
from .fitted import Fitted, Regression
from .queries import Points


class Table(Record):
    """Q at the nodes. Each answer has one row per point, in the sign of a maximisation."""

    values: Float[AnyArray, "rows *box actions"]
    mesh: Mesh
    model: Model

    @staticmethod
    def of(model: Model, mesh: Mesh, values: AnyArray) -> "Table":
        return Table(values, dataclasses.replace(mesh, space=mesh.space.cropped()), model)

    def q(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self.mesh.actions.decode(self.by_action(at), at.a.T)[:, None]

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self._choice(at).value[:, None]

    def policy(self, at: Points) -> Float[AnyArray, "b m"]:
        # At T every action is as good, so the policy stays that of the last decision.
        rows, weights = self.mesh.timetable.stencil(at.t)
        rows = rows + (rows[:, :1] - rows) * (rows == len(self.values))
        return self._choice(at, (rows, weights)).policy.T

    def stop(self, at: Points) -> Bool[AnyArray, "b 1"]:
        return self._stops(self._choice(at))[:, None]

    def allowed(self, at: Points) -> Float[AnyArray, "b 1"]:
        assert self.model.feasible is not None
        s = self.mesh.space.wrapped(at.s)
        return map_rows(self.model.feasible, floats(at.t), s, at.a)[:, None]

    def z(self, at: Points) -> Float[AnyArray, "b d"]:
        z = self.held_z(at._replace(a=self.policy(at)))
        return z if self.model.stopping is None else z * ~self.stop(at)

    def held_z(self, at: Points) -> Float[AnyArray, "b d"]:
        """The gradient of Q in the state, times the diffusion."""
        sigma = map_rows(self.model.diffusion, floats(at.t), self.mesh.space.wrapped(at.s), at.a)
        slopes = (self.by_action(at, slope=i) for i in range(at.s.shape[1]))
        gradient = stack([self.mesh.actions.decode(x, at.a.T) for x in slopes])
        return add_up(gradient[..., None] * moveaxis(sigma, 1, 0))

    def rule(self) -> Policy:
        """The greedy policy, for simulating paths. The table must be on the host."""

        def decide(t: float, s: AnyArray) -> tuple[Any, Any]:
            at = Points.at(t, s, s)
            choice = choose(self.model, self.mesh.actions, floats(at.t), s, self.by_action(at))
            for x in s[choice.value == -math.inf][:1]:
                raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(x)}, on a path.")
            return choice.policy.T, self._stops(choice)

        return Policy(decide, lambda t, s, a: self.held_z(Points.at(t, s, a)))

    def by_action(
        self, at: Points, stencil: Any = None, slope: int | None = None
    ) -> Float[AnyArray, "actions b"]:
        """Q at each action node or, given an axis as `slope`, its derivative along that axis."""
        (rows, weights), count = stencil or self.mesh.timetable.stencil(at.t), len(self.values)
        q = self.mesh.space.decode(self.values, rows.clip(max=count - 1), at.s, slope)
        inner = add_up(moveaxis((weights * (rows < count))[..., None] * q, 0, -1))
        final = (weights * (rows == count)).sum(axis=1)  # The weight of g, at T.
        if not is_traced(final) and not final.any():
            return inner
        g, s = self.model.terminal, self.mesh.space.wrapped(at.s)
        end = map_rows(g, s) if slope is None else map_rows(Partial(_gradient, g), s)[:, slope]
        return inner + final * end

    def _stops(self, choice: Choice) -> Bool[AnyArray, " b"]:
        """Where both are worth nothing, rounding must not decide. With no horizon, a tie stops."""
        if choice.payoff is None or len(self.values) == 1:
            return choice.stops()
        return choice.stops(margin=16 * rounding() * abs(self.values[0]).max())

    def _choice(self, at: Points, stencil: Any = None) -> Choice:
        rows, weights = stencil = stencil or self.mesh.timetable.stencil(at.t)
        q, s = self.by_action(at, stencil), self.mesh.space.wrapped(at.s)
        choice = choose(self.model, self.mesh.actions, floats(at.t), s, q)
        is_end = ((rows == len(self.values)) & (weights == 1)).any(axis=1)
        return at_horizon(self.model, choice, is_end, q[0])


class Extrapolated(Table):
    """Richardson extrapolation of the value in delta: V + gain (V - V at twice the delta)."""

    coarser: Table
    gain: float = eqx.field(static=True)

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        choice = self._choice(at)
        value = choice.value + self.gain * (choice.value - self.coarser.value(at)[:, 0])
        return choice._replace(best=value).value[:, None]


def table_of(model: Model, plan: Plan, values: Sequence[Any]) -> Table | Fitted:
    """The table of a solution, from the `values` found on each part of `plan`."""
    if isinstance(values[0], Regression):
        return Fitted(values[0], plan._mesh, model)
    fine, *coarse = (Table.of(model, x._mesh, y) for x, y in zip(plan._parts, values, strict=True))
    return Extrapolated(fine.values, fine.mesh, model, coarse[0], plan._gain) if coarse else fine


def values_of(table: Table | Fitted) -> tuple[Any, ...]:
    parts = (table, table.coarser) if isinstance(table, Extrapolated) else (table,)
    return tuple(part.values for part in parts)


def _gradient(function: Traced, s: Array) -> Array:
    return jax.grad(lambda s: function(s))(s)

"""Q at the nodes of the box, and its interpolation at any point."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, Record, add_up, floats, is_traced, moveaxis, rounding, stack
from .._batching import map_rows
from .._bellman.decision import Choice, at_horizon, choose
from .._bellman.scheme import Mesh
from .._bellman.viable import ViableActions
from .._hjb.time_stepping import differences_of
from .._meshfree.agent import Regression
from .._plan import Plan
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._sde.paths import Policy
from .derivatives import derivative, differenced, hessian_from_gradient, where_stopped
from .fitted import Fitted
from .queries import Points
from .value_function import ValueFunction
from .value_table import ValueTable


class Table(Record):
    """A table of Q at the nodes. Queries return one row per point, signed as for maximisation."""

    values: Float[AnyArray, "rows *box actions"]
    mesh: Mesh
    model: Model

    @staticmethod
    def of(model: Model, mesh: Mesh, values: AnyArray) -> "Table":
        return Table(values, dataclasses.replace(mesh, space=mesh.space.cropped()), model)

    def q(self, at: Points) -> Float[AnyArray, "b 1"]:
        q = self.mesh.actions.decode(self.by_action(at), at.a.T)
        if self.mesh.viable is not None:
            rule = self.mesh.constrained(self.model).feasible
            q = map_rows(Partial(_unless_fatal, rule), floats(at.t), at.s, at.a, q)
        return q[:, None]

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self._choice(at).value[:, None]

    def policy(self, at: Points) -> Float[AnyArray, "b m"]:
        # At T all actions are equally good, so keep the policy of the last decision.
        rows, weights = self.mesh.time_grid.stencil(at.t)
        rows = rows + (rows[:, :1] - rows) * (rows == len(self.values))
        return self._choice(at, (rows, weights)).policy.T

    def stop(self, at: Points) -> Bool[AnyArray, "b 1"]:
        return self._stops(self._choice(at))[:, None]

    def gradient(self, at: Points) -> Float[AnyArray, "b n"]:
        """Return the gradient of V, which by the envelope theorem is that of Q at the best action.

        With a constraint on the actions, V is differenced instead.
        """
        if self.model.feasible is not None:
            return differenced(self.value, self.mesh, at)[:, 0]
        return where_stopped(self, at, self._gradient_of_q(at._replace(a=self.policy(at))).T, 1)

    def hessian(self, at: Points) -> Float[AnyArray, "b n*n"]:
        return hessian_from_gradient(self, at)

    def z(self, at: Points) -> Float[AnyArray, "b d"]:
        z = self.z_under_action(at._replace(a=self.policy(at)))
        return z if self.model.stopping is None else z * ~self.stop(at)

    def z_under_action(self, at: Points) -> Float[AnyArray, "b d"]:
        """Return Z = grad_s Q . sigma at the given actions, which need not be the best."""
        sigma = map_rows(self.model.diffusion, floats(at.t), self.mesh.space.wrapped(at.s), at.a)
        gradient = self._gradient_of_q(at)
        return add_up(gradient[..., None] * moveaxis(sigma, 1, 0))

    def rule(self) -> Policy:
        """Return the greedy policy, for simulating paths. The table must be on the host."""

        def decide(t: float, s: AnyArray) -> tuple[Any, Any]:
            at = Points.at(t, s, s)
            choice = self._chosen(at.t, s, self.by_action(at))
            for x in s[choice.value == -math.inf][:1]:
                raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(x)}, on a path.")
            return choice.policy.T, self._stops(choice)

        return Policy(decide, lambda t, s, a: self.z_under_action(Points.at(t, s, a)))

    def by_action(
        self, at: Points, stencil: Any = None, slope: int | None = None
    ) -> Float[AnyArray, "actions b"]:
        """Interpolate Q at each action node, or its derivative along the state axis `slope`."""
        (rows, weights), count = stencil or self.mesh.time_grid.stencil(at.t), len(self.values)
        q = self.mesh.space.decode(self.values, rows.clip(max=count - 1), at.s, slope)
        inner = add_up(moveaxis((weights * (rows < count))[..., None] * q, 0, -1))
        final = (weights * (rows == count)).sum(axis=1)  # The weight of g, at T.
        if not is_traced(final) and not final.any():
            return inner
        g, s = self.model.terminal, self.mesh.space.wrapped(at.s)
        end = map_rows(g, s) if slope is None else map_rows(derivative(g, 1), s)[:, slope]
        return inner + final * end

    def _gradient_of_q(self, at: Points) -> Float[AnyArray, "n b"]:
        slopes = (self.by_action(at, slope=i) for i in range(at.s.shape[1]))
        return stack([self.mesh.actions.decode(x, at.a.T) for x in slopes])

    def _stops(self, choice: Choice) -> Bool[AnyArray, " b"]:
        """Decide where to stop.

        Stopping must win by more than the rounding error, or rounding would decide where both
        choices are worth 0. With a single time index, as with no horizon, a tie stops.
        """
        if choice.payoff is None or len(self.values) == 1:
            return choice.stops()
        size = abs(self.mesh.space.heights(self.values[0])).max()
        return choice.stops(margin=16 * rounding() * size)

    def _chosen(self, t: AnyArray, s: AnyArray, q: AnyArray) -> Choice:
        return choose(self.mesh.constrained(self.model), self.mesh.actions, floats(t), s, q)

    def _choice(self, at: Points, stencil: Any = None) -> Choice:
        rows, weights = stencil = stencil or self.mesh.time_grid.stencil(at.t)
        q, s = self.by_action(at, stencil), self.mesh.space.wrapped(at.s)
        choice = self._chosen(at.t, s, q)
        is_end = ((rows == len(self.values)) & (weights == 1)).any(axis=1)
        return at_horizon(self.model, choice, is_end, q[0])


def _unless_fatal(rule: ViableActions, t: Array, s: Array, a: Array, q: Array) -> Array:
    return jnp.where(rule.is_fatal(t, s, a), -jnp.inf, q)


class Extrapolated(Table):
    """Richardson extrapolation of the value in delta: V + gain (V - V at twice the delta)."""

    coarser: Table
    gain: float = eqx.field(static=True)

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        choice = self._choice(at)
        value = choice.value + self.gain * (choice.value - self.coarser.value(at)[:, 0])
        return choice._replace(best=value).value[:, None]

    def gradient(self, at: Points) -> Float[AnyArray, "b n"]:
        return differenced(self.value, self.mesh, at)[:, 0]


def table_of(model: Model, plan: Plan, values: Sequence[Any]) -> ValueFunction:
    """Build a solution's table from `values`, one for `plan` and one for any coarser plan."""
    if isinstance(values[0], Regression):
        return Fitted(values[0], plan._mesh, model)
    if differences := differences_of(plan):
        return ValueTable.of(model, plan._mesh, differences, values[0])
    fine, *coarse = (Table.of(model, x._mesh, y) for x, y in zip(plan._parts, values, strict=True))
    return Extrapolated(fine.values, fine.mesh, model, coarse[0], plan._gain) if coarse else fine


def values_of(table: ValueFunction) -> tuple[Any, ...]:
    parts = (table, table.coarser) if isinstance(table, Extrapolated) else (table,)
    return tuple(part.values for part in parts)

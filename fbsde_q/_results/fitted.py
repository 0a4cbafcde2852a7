"""The queries of a mesh-free solution, with the interface of `Table`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, take
from .._batching import map_rows
from .._bellman.scheme import Mesh
from .._meshfree.agent import Agent, Regression
from .._problem.model import Model
from .._sde.flows import Flows
from .._sde.paths import Policy
from .derivatives import hessian_from_gradient, where_stopped
from .queries import Points

_BATCH = 2**8


class Fitted(Record):
    """A mesh-free solution's queries. Between two decisions it uses the earlier decision's fit."""

    values: Regression
    mesh: Mesh
    model: Model

    def q(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self._each(_q, at)

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self._each(_value, at)

    def policy(self, at: Points) -> Float[AnyArray, "b m"]:
        return self._each(_policy, at)

    def stop(self, at: Points) -> Float[AnyArray, "b 1"]:
        return self._each(_stop, at)

    def gradient(self, at: Points) -> Float[AnyArray, "b n"]:
        return where_stopped(self, at, self._each(_gradient, at._replace(a=self.policy(at))), 1)

    def hessian(self, at: Points) -> Float[AnyArray, "b n*n"]:
        return hessian_from_gradient(self, at)

    def z(self, at: Points) -> Float[AnyArray, "b d"]:
        return self._each(_z, at._replace(a=self.policy(at))) * ~self.stop(at)

    def rule(self) -> Policy:
        def decide(t: float, s: AnyArray) -> tuple[Any, Any]:
            choice = self._agent.at(round(t / self.mesh.delta)).choices(s)
            return choice.policy, choice.stops()

        return Policy(decide, lambda t, s, a: self._each(_z, Points.at(t, s, a)))

    @property
    def _agent(self) -> Agent:
        fit, flows = self.values, Flows(self.model, self.mesh.region)
        return Agent(flows, fit.search, fit.rules, fit.flow_steps)

    def _each(self, answer: Callable[..., AnyArray], at: Points) -> Any:
        rows, weights = self.mesh.time_grid.stencil(at.t)
        rows = rows[:, 0] + (weights[:, -1] == 1) * (rows[:, -1] - rows[:, 0])
        return map_rows(Partial(_at_row, Partial(answer), self), rows, at.s, at.a, batch=_BATCH)


@dataclasses.dataclass(frozen=True)
class _Point:
    agent: Agent
    s: Array
    a: Array
    is_end: Array
    shift: Array

    def or_terminal(self, value: AnyArray) -> Array:
        return jnp.where(self.is_end, self.agent.model.terminal(self.s), value + self.shift)


def _at_row(answer: Callable[..., Array], table: Fitted, row: Array, s: Array, a: Array) -> Array:
    last = jnp.minimum(row, len(shifts := table.values.shifts) - 1)
    s = table.mesh.region.clip(s)
    point = _Point(table._agent.at(last), s, a, row > last, take(shifts, last))
    return jnp.atleast_1d(answer(point))


def _q(x: _Point) -> Array:
    return x.or_terminal(x.agent.q(x.s, x.a))


def _value(x: _Point) -> Array:
    return x.or_terminal(x.agent.choice(x.s).value)


def _policy(x: _Point) -> AnyArray:
    return x.agent.choice(x.s).policy


def _stop(x: _Point) -> AnyArray:
    return x.agent.choice(x.s).stops() & ~x.is_end


def _gradient(x: _Point) -> Array:
    return jnp.nan_to_num(jax.grad(lambda s: _q(dataclasses.replace(x, s=s)))(x.s))


def _z(x: _Point) -> Array:
    sigma = x.agent.model.diffusion(x.agent.rule.t, x.s, x.a)
    return jnp.matmul(_gradient(x), sigma, precision="highest")

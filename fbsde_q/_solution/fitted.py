"""The answers of a mesh-free solution. It stands in for a `Table`."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import Array, floats, take
from .._bellman.timetable import Timetable
from .._dynamics.flows import Flows
from .._dynamics.region import Region
from .._dynamics.rollout import Pilot
from .._mapping import map_rows
from .._meshfree.agent import Agent, Rule, Search
from .._problem.model import Model
from .table import Points

_BATCH = 2**8


class Fitted(eqx.Module):
    """Between two decisions it answers as at the earlier."""

    values: Rule
    search: Search
    region: Region
    model: Model
    # Added to Q and V at each time. At time 0, it makes V at the start the middle of its bounds.
    shifts: Float[Array, " rows"]
    flow_steps: int = eqx.field(static=True)

    @staticmethod
    def of(agent: Agent, start: np.ndarray, value: float) -> "Fitted":
        shifts, first = (
            floats(np.zeros(len(agent.rule.t))),
            agent.at(0).choices(floats(start[None])),
        )
        shifts[0] = value - first.value[0]
        parts = agent.rule, agent.search, agent.flows.region, agent.model
        return Fitted(*parts, shifts, agent.flow_steps)

    def q(self, at: Points) -> Float[Array, "b 1"]:
        return self._each(_q, at)

    def value(self, at: Points) -> Float[Array, "b 1"]:
        return self._each(_value, at)

    def policy(self, at: Points) -> Float[Array, "b m"]:
        return self._each(_policy, at)

    def stop(self, at: Points) -> Float[Array, "b 1"]:
        return self._each(_stop, at)

    def z(self, at: Points) -> Float[Array, "b d"]:
        return self._each(_z, at._replace(a=self.policy(at))) * ~self.stop(at)

    def pilot(self, timetable: Timetable) -> Pilot:
        def row(t: float) -> int:
            return round(t / timetable.decisions.delta)

        def decide(t: float, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            choice = self._agent.at(row(t)).choices(s)
            return choice.policy, choice.stops

        return Pilot(decide, lambda t, s, a: self._each(_z, Points.on_row(row(t), t, s, a)))

    @property
    def _agent(self) -> Agent:
        return Agent(Flows(self.model, self.region), self.search, self.values, self.flow_steps)

    def _each(self, answer: Callable[..., Array], at: Points) -> Array:
        rows = at.rows[:, 0] + (at.weights[:, -1] == 1) * (at.rows[:, -1] - at.rows[:, 0])
        function = jax.tree_util.Partial(_at_row, jax.tree_util.Partial(answer), self)
        return map_rows(function, rows, at.s, at.a, batch=_BATCH)


@dataclasses.dataclass(frozen=True)
class _Point:
    agent: Agent
    s: Array
    a: Array
    is_end: Array
    shift: Array

    def ended(self, value: Array) -> Array:
        return jnp.where(self.is_end, self.agent.model.terminal(self.s), value + self.shift)


def _at_row(
    answer: Callable[[_Point], Array], table: Fitted, row: Array, s: Array, a: Array
) -> Array:
    last = jnp.minimum(row, len(table.shifts) - 1)
    point = _Point(
        table._agent.at(last), table.region.clip(s), a, row > last, take(table.shifts, last)
    )
    return jnp.atleast_1d(answer(point))


def _q(x: _Point) -> Array:
    return x.ended(x.agent.q(x.s, x.a))


def _value(x: _Point) -> Array:
    return x.ended(x.agent.choice(x.s).value)


def _policy(x: _Point) -> Array:
    return x.agent.choice(x.s).policy


def _stop(x: _Point) -> Array:
    return x.agent.choice(x.s).stops & ~x.is_end


def _z(x: _Point) -> Array:
    slope = jax.grad(lambda s: _q(dataclasses.replace(x, s=s)))(x.s)
    sigma = x.agent.model.diffusion(x.agent.rule.t, x.s, x.a)
    return jnp.matmul(jnp.nan_to_num(slope), sigma, precision="highest")

"""The decision, which takes Q to V = max(stopping payoff, sup of Q over the feasible actions).

Stopping and constraints enter the operator here, and nowhere else.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, along, floats, formula, is_traced, kernel, stack
from .._batching import map_columns, map_product, map_rows
from .._devices import fetch
from .._problem.model import Model
from .._problem.tracing import Traced
from .actions import ActionGrid
from .constraints import FeasibleSup
from .feet import ByAction
from .scheme import Mesh

# A search is slow, and a grid of one state has few nodes.
_SEARCH_BATCH = 2**9


class Choice(NamedTuple):
    """The best action and its value at each of some points, with the payoff of stopping there."""

    best: Float[AnyArray, "*b"]  # The continuation value, or -inf if no action is feasible.
    policy: Float[AnyArray, "m *b"]
    payoff: Float[AnyArray, "*b"] | None  # The stopping payoff, if stopping is allowed.

    @property
    def value(self) -> Float[AnyArray, "*b"]:
        return self.best if self.payoff is None else self.best.clip(min=self.payoff)

    def stops(self, margin: Any = None) -> Bool[AnyArray, "*b"]:
        """Mark where to stop. A tie stops, unless stopping must win by a `margin`."""
        if self.payoff is None:
            return self.best > math.inf
        return self.payoff >= self.best if margin is None else self.payoff > self.best + margin


def stopping_payoff(model: Model, t: Float[AnyArray, " b"], s: AnyArray) -> AnyArray | None:
    return None if model.stopping is None else map_rows(model.stopping, t, s)


def choose(
    model: Model,
    actions: ActionGrid,
    t: Float[AnyArray, " b"],
    s: Float[AnyArray, "b n"],
    q: Float[AnyArray, "actions b"],
) -> Choice:
    if model.feasible is None:
        return Choice(*actions.sup(q), stopping_payoff(model, t, s))
    maxima = map_rows(FeasibleSup(model.feasible, actions), t, s, q.T, batch=_SEARCH_BATCH).T
    return Choice(maxima[0], maxima[1:], stopping_payoff(model, t, s))


def at_horizon(
    model: Model, choice: Choice, is_end: Bool[AnyArray, " b"], g: Float[AnyArray, " b"]
) -> Choice:
    """Replace the choice by g where `is_end`, as neither constraints nor stopping apply at T."""
    is_plain = model.feasible is None and model.stopping is None
    if is_plain or not (is_traced(is_end) or is_end.any()):
        return choice
    options = stack([choice.best, choice.best if choice.payoff is None else choice.payoff])
    best, payoff = map_columns(Partial(_ended), is_end, g, options)
    return Choice(best, choice.policy, None if choice.payoff is None else payoff)


def _ended(is_end: Array, g: Array, options: Array) -> Array:
    return jnp.where(is_end, jnp.stack([g, jnp.full_like(g, -jnp.inf)]), options)


class Decision(NamedTuple):
    """A choice at every node of the grid."""

    choice: Choice
    # The nodes that have no feasible action and no stopping payoff, if any. V is extrapolated to
    # them linearly, so that the Q of the infeasible actions that lead there stays smooth. If
    # feasible actions lead there too, the mesh has a penalty that keeps the policy away.
    dead: Bool[AnyArray, "*grid"] | None

    @staticmethod
    def of(model: Model, mesh: Mesh, t: Any, q: Float[AnyArray, "actions *grid"]) -> "Decision":
        if model.feasible is None and model.stopping is None:
            return Decision(Choice(*mesh.actions.sup(q), None), None)
        model, s = mesh.constrained(model), floats(mesh.space.points)
        flat = choose(model, mesh.actions, floats(t + 0 * s[:, 0]), s, q.reshape(len(q), -1))
        choice = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *mesh.shape), flat)
        dead = choice.value == -math.inf
        has_dead = model.feasible is not None and (is_traced(dead) or fetch(dead).any())
        return Decision(choice, dead if has_dead else None)

    def value(self, mesh: Mesh) -> Float[AnyArray, "*grid"]:
        return self.continued(mesh, self.choice.value, penalty=mesh.penalty)

    def applied(self, mesh: Mesh, q: ByAction, sloped: bool = True) -> Float[AnyArray, "*grid"]:
        """Compute V from another `q`, with the policy and the stopping region held fixed."""
        return self.continued(mesh, _applied(mesh.actions, self.choice, q), sloped)

    def continued(
        self, mesh: Mesh, v: Float[AnyArray, "..."], sloped: bool = True, penalty: float = 0.0
    ) -> AnyArray:
        """Extrapolate `v` to the dead nodes from the nearest others, one axis after another."""
        if self.dead is not None:
            slopes = floats(penalty / (mesh.states.high - mesh.states.low))
            v = _continued(list(mesh.space.nodes), self.dead, v, float(sloped), slopes)
        return v * ~mesh.is_lost if mesh.lost else v


def feasible_nodes(model: Model, mesh: Mesh, t: float) -> Bool[AnyArray, "actions *grid"]:
    at_node = Partial(_at_node, mesh.constrained(model).feasible, floats(t))
    return map_product(at_node, [mesh.actions.nodes, *mesh.space.nodes]) > 0


def _at_node(function: Traced, t: Array, a: Array, *s: Array) -> Array:
    return function(t, jnp.stack(s), a)


@formula
def _applied(actions: ActionGrid, choice: Choice, q: AnyArray) -> AnyArray:
    going_on, stops = actions.decode(q, choice.policy), choice.stops()
    return going_on if choice.payoff is None else stops * choice.payoff + ~stops * going_on


@kernel
def _continued(nodes: list[Array], dead: Array, v: Array, sloped: float, penalties: Array) -> Array:
    n, v = len(nodes), jnp.where(dead, 0, v)
    for i, x in enumerate(nodes):
        index = along(jnp.arange(len(x)), i, n)
        below = jax.lax.cummax(jnp.where(dead, -1, index), i)
        above = jax.lax.cummin(jnp.where(dead, len(x), index), i, reverse=True)
        looks_up = (below < 0) | ((above < len(x)) & (above - index < index - below))
        last, inward = jnp.where(looks_up, above, below), jnp.where(looks_up, 1, -1)
        is_filled = dead & (last >= 0) & (last < len(x))
        last = jnp.clip(last, 0, len(x) - 1)
        before = jnp.clip(last + inward, 0, len(x) - 1)
        has_slope = (before != last) & ~jnp.take_along_axis(dead, before, i)
        end, prior = (
            jnp.take_along_axis(v, jnp.broadcast_to(k, v.shape), i - n) for k in (last, before)
        )
        run = jnp.where(has_slope, x[last] - x[before], jnp.inf)
        away = x[index] - x[last]
        v = jnp.where(
            is_filled, end + sloped * (end - prior) * (away / run) - penalties[i] * abs(away), v
        )
        dead = dead & ~is_filled
    return jnp.where(dead, jnp.nan, v)

"""From Q to V: the best feasible action, or stopping."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from .._arrays import Array, along, floats, kernel, namespace
from .._mapping import map_product, map_rows
from .._problem.model import Model
from .._problem.tracing import Traced
from .constraints import FeasibleSup
from .plan import Plan
from .sup import ActionGrid

# A search is slow, and a grid of one state has few nodes.
_SEARCH_BATCH = 2**9


class Choice(NamedTuple):
    """At each of some points. What a problem does not have is None."""

    best: Float[Array, "*b"]  # The value of going on, which is -inf if no action is feasible.
    policy: Float[Array, "m *b"]
    payoff: Float[Array, "*b"] | None  # Of stopping.

    @property
    def stops(self) -> Bool[Array, "*b"]:
        return (
            namespace(self).zeros(self.best.shape, bool)
            if self.payoff is None
            else self.payoff >= self.best
        )

    @property
    def value(self) -> Float[Array, "*b"]:
        return self.best if self.payoff is None else namespace(self).maximum(self.best, self.payoff)


def choose(
    model: Model,
    actions: ActionGrid,
    t: Float[Array, " b"],
    s: Float[Array, "b n"],
    q: Float[Array, "actions b"],
) -> Choice:
    payoff = None if model.stopping is None else map_rows(model.stopping, t, s)
    if model.feasible is None:
        return Choice(*actions.sup(q), payoff)
    found = map_rows(FeasibleSup(model.feasible, actions), t, s, q.T, batch=_SEARCH_BATCH).T
    return Choice(found[0], found[1:], payoff)


class Decision(NamedTuple):
    """A choice at every node of the grid."""

    choice: Choice
    # The nodes that have no feasible action and no payoff. V is continued to them in straight
    # lines: only infeasible actions lead there, and their Q must be a smooth sequel to the rest.
    dead: Bool[Array, "*grid"] | None

    @staticmethod
    def of(model: Model, plan: Plan, t: Array, q: Float[Array, "actions *grid"]) -> "Decision":
        if model.feasible is None and model.stopping is None:
            return Decision(Choice(*plan._actions.sup(q), None), None)
        xp = namespace(q, t)
        s = xp.asarray(floats(plan._space.points))
        flat = choose(model, plan._actions, xp.full(len(s), floats(t)), s, q.reshape(len(q), -1))
        choice = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *plan.shape), flat)
        return Decision(choice, None if model.feasible is None else choice.value == -jnp.inf)

    def value(self, plan: Plan) -> Float[Array, "*grid"]:
        return self.continued(plan, self.choice.value)

    def applied(
        self, plan: Plan, q: Float[Array, "actions *grid"], sloped: bool = True
    ) -> Float[Array, "*grid"]:
        """The V that this choice makes of another Q."""
        return self.continued(plan, _applied(plan._actions, self.choice, q), sloped)

    def continued(self, plan: Plan, v: Float[Array, "..."], sloped: bool = True) -> Array:
        """`v` with the dead nodes filled in from the nearest live ones, one axis after another."""
        if self.dead is None:
            return v
        return _continued(list(plan.nodes), self.dead, v, float(sloped))


def feasible_nodes(feasible: Traced, plan: Plan, t: float) -> Bool[Array, "actions *grid"]:
    at_node = jax.tree_util.Partial(_at_node, feasible, floats(t))
    return map_product(at_node, [plan.action_nodes, *plan.nodes]) > 0


def _at_node(function: Traced, t: Array, a: Array, *s: Array) -> Array:
    return function(t, jnp.stack(s), a)


@kernel
def _applied(actions: ActionGrid, choice: Choice, q: Array) -> Array:
    going_on = actions.decode(q, choice.policy)
    return (
        going_on
        if choice.payoff is None
        else namespace(q).where(choice.stops, choice.payoff, going_on)
    )


@kernel
def _continued(nodes: list[Array], dead: Array, v: Array, sloped: float) -> Array:
    xp, n = namespace(dead, v), len(nodes)
    v = xp.where(dead, 0, v)
    for i, x in enumerate(nodes):
        index = along(xp.arange(len(x)), i, n)
        below = xp.maximum.accumulate(xp.where(dead, -1, index), axis=i)
        above = xp.flip(xp.minimum.accumulate(xp.flip(xp.where(dead, len(x), index), i), axis=i), i)
        looks_up = (below < 0) | ((above < len(x)) & (above - index < index - below))
        last, inward = xp.where(looks_up, above, below), xp.where(looks_up, 1, -1)
        is_filled = dead & (last >= 0) & (last < len(x))
        last = xp.clip(last, 0, len(x) - 1)
        before = xp.clip(last + inward, 0, len(x) - 1)
        has_slope = (before != last) & ~xp.take_along_axis(dead, before, i)
        end, prior = (
            xp.take_along_axis(v, xp.broadcast_to(k, v.shape), i - n) for k in (last, before)
        )
        run = xp.where(has_slope, x[last] - x[before], xp.inf)
        v = xp.where(is_filled, end + sloped * (end - prior) * ((x[index] - x[last]) / run), v)
        dead = dead & ~is_filled
    return xp.where(dead, xp.nan, v)

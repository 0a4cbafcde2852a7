"""The destinations and rewards of a policy's interventions, at any state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import rounding
from .._hjb.hamiltonian import Site
from .._hjb.intervention import outcome
from .._hjb.maximise import Search
from .._problem.sets import Bounds
from .._problem.terms import InterventionTerm
from .queries import Points

# A push is integrated in up to _STEPS steps of this fraction of the grid's extent. A step that
# would leave the region where pushing is best is halved.
_STRIDE, _STEPS = 1 / 32, 96


def intervened(table: Any, t: Array, s: Float[Array, "n b"]) -> Float[Array, "n+1 b"]:
    """Return the state after the best intervention, with its reward as a last row."""
    table, t, s = jax.lax.stop_gradient((table, t, s))
    kinds, moves = table.kinds(Points(t, s.T, s.T)), jnp.vstack([s, 0 * t])
    for k, term in enumerate(table.model.interventions):
        site = Site(table.model, t, s)
        to, reward = (
            _pushed(table, term, k, site) if term.is_push else _best_impulse(table, term, site)
        )
        moves = jnp.where((kinds == k) & (reward > -jnp.inf), jnp.vstack([to, reward]), moves)
    return moves


def _best_impulse(table: Any, term: InterventionTerm, site: Site) -> tuple[Array, Array]:
    states = Bounds.of(table.mesh.states)
    outcomes = functools.partial(site.at, functools.partial(outcome, states, term))

    def objective(choice: Array) -> Array:
        to, reward = outcomes(choice)
        return jnp.nan_to_num(
            reward + table.at_destinations(site.t, to), nan=-jnp.inf, neginf=-jnp.inf
        )

    limits = (lambda x: outcomes(x)[1] > -jnp.inf) if states.is_constrained else None
    search = Search(term.choices, objective, limits, site.t.shape, rounding())
    best = search(search.start(), 4 * table.blocks, search.anchor(), lambda h: rounding() * abs(h))
    to, reward = outcomes(best.actions)
    return jax.vmap(table.mesh.region.confine, -1, -1)(to), reward


def _pushed(table: Any, term: InterventionTerm, k: int, site: Site) -> tuple[Array, Array]:
    """Integrate push `k` by the midpoint rule, to just past the region where it is best.

    Returns the final state and the accumulated reward.
    """
    ends = jnp.stack([x[jnp.array([0, -1])] for x in table.mesh.space.nodes], axis=1)[..., None]
    carry, none = jax.vmap(table.mesh.region.clip, -1, -1), jnp.zeros((1, len(site.t)))
    shortest = 8 * rounding()

    def trial(s: Array, stride: Array) -> tuple[Array, Array]:
        direction = site._replace(s=s).at(term, none)[0]
        length = jnp.nan_to_num(
            stride / (abs(direction) / (ends[1] - ends[0])).max(axis=0), posinf=0
        )
        direction, reward = site._replace(s=carry(s + length / 2 * direction)).at(term, none)
        return s + length * direction, length * reward

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, s, total, stride = state
        to, reward = trial(s, stride)
        wraps = jnp.array([x.period is not None for x in table.mesh.axes])[:, None]
        goes = (wraps | ((ends[0] <= to) & (to <= ends[1]))).all(axis=0)
        goes &= (table.kinds(Points(site.t, to.T, to.T)) == k) & (reward > -jnp.inf)
        return (
            count + 1,
            jnp.where(goes, carry(to), s),
            total + jnp.where(goes, reward, 0),
            jnp.where(goes, stride, jnp.maximum(stride / 2, shortest)),
        )

    def goes_on(state: tuple[Any, ...]) -> Array:
        return (state[0] < _STEPS) & (state[3] > shortest).any()

    start = 0, site.s, 0 * site.t, _STRIDE + 0 * site.t
    _, s, total, stride = jax.lax.while_loop(goes_on, step, start)
    to, reward = trial(s, 2 * stride)
    return carry(to), total + jnp.nan_to_num(reward, neginf=0)

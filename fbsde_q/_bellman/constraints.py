"""The supremum of the decoded Q over the feasible actions, which a predicate defines.

Q is tabulated for every action, feasible or not, so it is as smooth at a constraint as elsewhere.
"""

import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats
from .._problem.tracing import Traced
from .._spaces.axis import Axis
from .actions import ActionGrid, peaks, slice_at

# A feasible stretch of an axis is found if it holds one of so many even points, or a node.
_SCAN = 65
_OUTER_SCAN = 33
# On an outer axis, each pair of tries halves the distance to the best action.
_OUTER_HALVINGS = 15
_RETREATS = (0, 2, 32)  # In units of rounding.

Allowed = Callable[[Array], Array]


class FeasibleSup(eqx.Module):
    """At one point: the largest value, which is -inf if nothing is feasible, and its action."""

    feasible: Traced
    actions: ActionGrid

    def __call__(self, t: Array, s: Array, q: Float[Array, " actions"]) -> Float[Array, " 1+m"]:
        feasible, actions = jax.lax.stop_gradient((self.feasible, self.actions))
        t, s, fixed = jax.lax.stop_gradient((t, s, q))

        def allowed(a: Array) -> Array:
            return feasible(t, s, a) > 0

        nodes = jnp.asarray(actions.nodes)
        found, action = _best(nodes, fixed, jax.vmap(allowed)(nodes))
        if actions.axes:
            better, other = _search(actions.axes, fixed.reshape(actions.shape), allowed)
            found, action = jnp.maximum(found, better), jnp.where(better > found, other, action)
        value = jnp.where(found == -jnp.inf, found, self.actions.decode(q, action))
        return jnp.append(value, action)


def feasible_end(allowed: Allowed, good: Array, bad: Array, halvings: int) -> Array:
    """Bisect between allowed points and forbidden ones, and return the last that were allowed."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_good = allowed(middle)
        return jnp.where(is_good, middle, ends[0]), jnp.where(is_good, ends[1], middle)

    return jax.lax.fori_loop(0, halvings, halve, (good, bad))[0]


def _best(places: Array, values: Array, allowed: Array) -> tuple[Array, Array]:
    values = jnp.where(allowed, values, -jnp.inf)
    return values.max(), places[values.argmax()]


def _search(axes: Sequence[Axis], q: Array, allowed: Allowed) -> tuple[Array, Array]:
    first, *rest = axes
    if not rest:
        value, x = _search_line(first, q, jax.vmap(lambda x: allowed(x[None])))
        return value, x[None]
    low, high = first.nodes[0], first.nodes[-1]
    shares = np.repeat(0.5 ** np.arange(1, _OUTER_HALVINGS + 1), 2) / (_OUTER_SCAN - 1)
    shares[1::2] *= -1
    tries = jnp.append(jnp.linspace(low, high, _OUTER_SCAN), (high - low) * floats(shares))

    def improve(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        x = jnp.clip(tries[k] + jnp.where(k < _OUTER_SCAN, 0, best[1][0]), low, high)
        value, others = _search(rest, slice_at(first, q, x), lambda a: allowed(jnp.append(x, a)))
        return jnp.maximum(value, best[0]), jnp.where(
            value > best[0], jnp.append(x, others), best[1]
        )

    nothing = jnp.array(-jnp.inf, q.dtype), jnp.stack([axis.nodes[0] for axis in axes])
    return jax.lax.fori_loop(0, len(tries), improve, nothing)


def _search_line(axis: Axis, q: Array, allowed: Allowed) -> tuple[Array, Array]:
    """The best lies at a node, at a peak of the cubic, or on the edge of a feasible stretch."""
    decode = functools.partial(slice_at, axis, q[:, None])
    scan = jnp.linspace(axis.nodes[0], axis.nodes[-1], _SCAN)
    heights, inside = decode(scan), allowed(scan)
    # Only the two highest edges are pinned down. An interval has no more.
    edges = jnp.where(inside[1:] != inside[:-1], jnp.maximum(heights[1:], heights[:-1]), -jnp.inf)
    highest = edges.argmax()
    cells = jnp.stack(
        [highest, jnp.where(np.arange(_SCAN - 1) == highest, -jnp.inf, edges).argmax()]
    )

    ends = scan[cells + ~inside[cells]], scan[cells + inside[cells]]
    edge = feasible_end(allowed, *ends, jnp.finfo(q.dtype).nmant + 1)
    # Asked again, in other compiled code, the edge itself may round to the wrong side.
    retreat = jnp.finfo(q.dtype).eps * abs(scan).max() * jnp.sign(ends[0] - ends[1])
    edge = jnp.clip(edge + floats(_RETREATS)[:, None] * retreat, scan[0], scan[-1]).ravel()
    tops, at = peaks(axis.nodes, q)
    places = jnp.concatenate([axis.nodes, at, edge])
    return _best(places, jnp.concatenate([q, tops, decode(edge)]), allowed(places))

"""The supremum of the interpolated Q over the feasible actions, which a predicate defines.

Q is tabulated for every action, feasible or not, so it is as smooth at a constraint as elsewhere.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtri
from scipy.stats import qmc

from .._arrays import AnyArray, floats, rounding
from .._problem.errors import ProblemError
from .._problem.tracing import Traced
from .._spaces.axis import Axis
from .actions import ActionGrid, by_members, peaks, slice_at
from .climb import central, feasible_end
from .piyavskii import maximised
from .viable import ViableActions

# A feasible interval of an axis is found if it holds a node, or one of this many other points.
_SCAN = 65
_OUTER_SCAN = 33
FEWEST_SCANNED = _OUTER_SCAN // 2  # The even cells that a scan has at least.
# On an outer axis, about two of these bisections halve the distance to the best action.
_OUTER_HALVINGS = 30
_ANCHOR_TRIES = 1024
# Each pass, with this many rays, cuts the aspect ratio of the feasible set about threefold.
_RAYS, _PASSES = 32, 4
_RETREATS = (0, 2, 32)  # Steps back from the edge of the feasible set, in units of rounding.

_MOST_DENSITY = 256  # The most by which a thin piece may multiply the points of all the scans.

Allowed = Callable[[Array], Array]


def density_for(shares: np.ndarray) -> int:
    """Choose the density at which the scans have cells of these `shares` of the actions' axes."""
    even = np.append(np.full(len(shares) - 1, FEWEST_SCANNED), _SCAN // 2)
    density = 2 ** max(math.ceil(-np.log2(shares * even).min()), 0)
    if density ** len(shares) > _MOST_DENSITY:
        raise ProblemError(
            "feasible has a detached piece that moves with the state or the time, and is too thin "
            "to search for. Widen it, or measure the action from that piece."
        )
    return density


class FeasibleSup(eqx.Module):
    """The supremum of Q over the feasible actions at one point, followed by its action.

    The supremum is -inf if no action is feasible.
    """

    feasible: Traced | ViableActions
    actions: ActionGrid

    def __call__(self, t: Array, s: Array, q: Float[Array, " actions"]) -> Float[Array, " 1+m"]:
        feasible, actions = jax.lax.stop_gradient((self.feasible, self.actions))
        t, s, fixed = jax.lax.stop_gradient((t, s, q))

        safest = feasible.safest(actions, t, s)[1] if isinstance(feasible, ViableActions) else None
        moving = np.array([j for j, x in enumerate(actions.axes) if not x.is_discrete], int)

        def sup(actions: ActionGrid, q: AnyArray, filled: Any = jnp.asarray) -> tuple[Array, Array]:
            def allowed(a: Array) -> Array:
                return feasible(t, s, filled(a)) > 0

            known = None if safest is None else safest[moving]
            return _feasible_sup(actions, jnp.asarray(q), allowed, known, self.actions.density)

        highest, action = (
            by_members(actions, fixed, sup) if actions.is_mixed else sup(actions, fixed)
        )
        is_dead = highest == -jnp.inf
        if isinstance(feasible, ViableActions):
            # On the edge of the viable set, rounding may rule out the one action that is left.
            action = jnp.where(is_dead, safest, action)  # type: ignore[arg-type]
            is_dead &= ~feasible.viable.holds(t, s)
        return jnp.append(jnp.where(is_dead, -jnp.inf, self.actions.decode(q, action)), action)


def _feasible_sup(
    actions: ActionGrid, q: Array, allowed: Allowed, known: Array | None, density: int
) -> tuple[Array, Array]:
    """Search the actions. The scans include the `known` action, if one is likely to be allowed."""
    nodes = jnp.asarray(actions.nodes)
    highest, action = _best(nodes, q, jax.vmap(allowed)(nodes))
    if actions.axes:
        better, other = _search(actions.axes, q.reshape(actions.shape), allowed, known, density)
        highest, action = jnp.maximum(highest, better), jnp.where(better > highest, other, action)
    if len(actions.axes) > 1:
        better, other = _by_rays(actions, q, allowed, action)
        highest, action = jnp.maximum(highest, better), jnp.where(better > highest, other, action)
    return highest, action


def _by_rays(actions: ActionGrid, q: Array, allowed: Allowed, known: Array) -> tuple[Array, Array]:
    """Maximise Q on the edge of a star-shaped feasible set, however thin or sharp the set is.

    Bisection finds where a ray from an inner point leaves the set. The rays are spread evenly in
    coordinates in which the set is round.
    """
    low, high, m = actions.nodes[0], actions.nodes[-1], len(known)
    unit, height = qmc.Sobol(m, seed=0).random(_ANCHOR_TRIES), functools.partial(actions.decode, q)
    tries = jnp.vstack([known, low + (high - low) * floats(unit)])

    def edge_of(anchor: Array, frame: Array, way: Array) -> Array:
        way = (frame * way).sum(axis=1) * (high - low)
        room = jnp.where(way == 0, jnp.inf, (jnp.where(way > 0, high, low) - anchor) / way)
        return feasible_end(allowed, anchor, anchor + room.min() * way, jnp.finfo(q.dtype).nmant)

    def rounder(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        edges = jax.vmap(functools.partial(edge_of, *last))(floats(ndtri(unit[:_RAYS])))
        centre = edges.mean(axis=0)
        centre = jnp.where(allowed(centre), centre, last[0])
        return centre, _cholesky(list(((edges - centre) / (high - low)).T))

    first = central(tries.T, jax.vmap(allowed)(tries)), jnp.eye(m, dtype=q.dtype)
    anchor, frame = jax.lax.fori_loop(0, _PASSES, rounder, first)

    def end(*angles: Array) -> tuple[Array, Array]:
        way = jnp.stack([jnp.cos(angles[0]), jnp.sin(angles[0])])
        for angle in angles[1:]:
            way = jnp.append(jnp.sin(angle) * way, jnp.cos(angle))
        edge = edge_of(anchor, frame, way)
        return jnp.asarray(height(edge)), edge

    def best(*angles: Array) -> tuple[Array, Array]:
        if len(angles) == m - 1:
            return end(*angles)
        scan = floats(np.linspace(0, np.pi * (1 if angles else 2), _OUTER_SCAN if m > 2 else _SCAN))
        return maximised(lambda x: best(*angles, x), scan, 2 * jnp.finfo(q.dtype).nmant, known)

    edge = best()[1]
    inward = (anchor - edge) / (abs(anchor - edge) / jnp.maximum(high, -low) + rounding()).max()
    places = jnp.clip(edge + floats(_RETREATS)[:, None] * rounding() * inward, low, high)
    return _best(places, jax.vmap(height)(places), jax.vmap(allowed)(places))


def _cholesky(offsets: list[Array]) -> Float[Array, "m m"]:
    """Return the Cholesky factor of the second moments of `offsets`.

    The factorisation is written out, because under `vmap` LAPACK would take the points one by one.
    """
    rest, columns = jnp.array([[(x * y).mean() for x in offsets] for y in offsets]), []
    least = 16 * rounding() * jnp.trace(rest) + rounding() ** 2
    rest += least * jnp.eye(len(offsets))
    for i in range(len(offsets)):
        columns.append(rest[i] / jnp.sqrt(jnp.maximum(rest[i, i], least)))
        rest -= jnp.outer(columns[i], columns[i])
    return jnp.stack(columns, axis=1)


def _best(places: Array, values: AnyArray, allowed: Array) -> tuple[Array, Array]:
    values = jnp.where(allowed, values, -jnp.inf)
    return values.max(), places[values.argmax()]


def _scan(axis: Axis, count: int, known: Array | None) -> Array:
    """Spread half of the points evenly, and half as the nodes are, which crowd in a thin set.

    The first entry of a `known` action replaces the inner point that is nearest to it.
    """
    x = jnp.asarray(axis.nodes)
    shares = ((x - x[0]) / (x[-1] - x[0]) + floats(np.linspace(0, 1, len(x)))) / 2
    scan = jnp.interp(floats(np.linspace(0, 1, count)), shares, x).at[-1].set(x[-1])
    if known is None:
        return scan
    return jnp.where(np.arange(count) == 1 + abs(scan[1:-1] - known[0]).argmin(), known[0], scan)


def _search(
    axes: Sequence[Axis], q: Array, allowed: Allowed, known: Array | None, density: int
) -> tuple[Array, Array]:
    first, *rest = axes
    if not rest:
        scan = _scan(first, density * (_SCAN - 1) + 1, known)
        value, x = _search_line(first, q, jax.vmap(lambda x: allowed(x[None])), scan)
        return value, x[None]

    def across(x: Array) -> tuple[Array, Array]:
        given = slice_at(first, q, x), lambda a: allowed(jnp.append(x, a))
        value, others = _search(rest, *given, None if known is None else known[1:], density)
        return value, jnp.append(x, others)

    scan = _scan(first, density * (_OUTER_SCAN - 1) + 1, known)
    return maximised(across, scan, _OUTER_HALVINGS, jnp.stack([axis.nodes[0] for axis in axes]))


def _search_line(axis: Axis, q: Array, allowed: Allowed, scan: Array) -> tuple[Array, Array]:
    """Maximise along one axis, over the nodes, the cubic's peaks and the feasible set's edges."""
    decode = functools.partial(slice_at, axis, q[:, None])
    heights, inside = decode(scan), allowed(scan)
    # Only the two highest edges are bisected, as an interval has no more than two.
    edges = jnp.where(inside[1:] != inside[:-1], jnp.maximum(heights[1:], heights[:-1]), -jnp.inf)
    highest = edges.argmax()
    cells = jnp.stack(
        [highest, jnp.where(np.arange(len(edges)) == highest, -jnp.inf, edges).argmax()]
    )

    ends = scan[cells + ~inside[cells]], scan[cells + inside[cells]]
    edge = feasible_end(allowed, *ends, jnp.finfo(q.dtype).nmant + 1)
    # Other compiled code may round the edge itself to the infeasible side, so step back from it.
    retreat = jnp.finfo(q.dtype).eps * abs(scan).max() * jnp.sign(ends[0] - ends[1])
    edge = jnp.clip(edge + floats(_RETREATS)[:, None] * retreat, scan[0], scan[-1]).ravel()
    tops, at = peaks(axis.nodes, q)
    places = jnp.concatenate([axis.nodes, at, edge])
    return _best(places, jnp.concatenate([q, tops, decode(edge)]), allowed(places))

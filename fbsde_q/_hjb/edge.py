"""The edge of a problem's `domain` on a grid, by the Shortley-Weller method.

A link from a node inside to a node outside is cut short where it crosses the edge, and the exit
value is evaluated there. That keeps order 2 on a curved edge.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._bellman.climb import feasible_end
from .geometry import Field, StencilGeometry

_HALVINGS = 24
_SHORTEST = 1e-4  # As a share of the whole link.
# Cubic interpolation in a cell that the edge crosses uses nodes up to this many links outside.
_LAYERS = 4


def cut(geometry: StencilGeometry, level: Callable[[Array], Field]) -> StencilGeometry:
    """Shorten the links that cross the edge of the domain.

    `level` is positive inside the domain. It takes points of shape (n, *grid).
    """
    points, axes = geometry.points, list(geometry.axes)
    inside = level(points) > 0
    for i, step in itertools.product(geometry.moving, (-1, 1)):
        gap = jnp.broadcast_to(geometry.gap(i, step), inside.shape)
        # A link to a ghost node stands for the link to the one neighbour inside the grid.
        way = jnp.where(geometry.axes[i].faces[step > 0], -step, step) * gap

        def along_link(share: Field, i: int = i, way: Field = way) -> Field:
            return level(points.at[i].add(share * way))

        share = feasible_end(lambda x: along_link(x) > 0, 0 * gap, 1 + 0 * gap, _HALVINGS)
        # A Newton step gives the crossing its derivative in the domain's parameters.
        height, slope = jax.jvp(along_link, (share,), (1 + 0 * gap,))
        slope = jax.lax.stop_gradient(jnp.where(slope < 0, slope, -jnp.inf))
        share -= jnp.nan_to_num((height - jax.lax.stop_gradient(height)) / slope)
        is_cut = inside & ~geometry.shifted(inside, i, step)
        shorter = jnp.where(is_cut, jnp.maximum(share, _SHORTEST) * gap, gap)
        axes[i] = axes[i]._replace(below=shorter) if step < 0 else axes[i]._replace(above=shorter)
    return dataclasses.replace(geometry, axes=tuple(axes), inside=inside)


def offsets(
    geometry: StencilGeometry, exit_value: Callable[[Array], Field], outer: Field
) -> dict[tuple[int, int], Field]:
    """Return the exit value where each link is cut, minus the value `outer` at its outer node.

    The keys are (axis, step).
    """
    assert geometry.inside is not None
    by_link = {}
    for i, step in itertools.product(geometry.moving, (-1, 1)):
        way = jnp.where(geometry.axes[i].faces[step > 0], -step, step) * geometry.gap(i, step)
        # Just past the edge, in case the exit value tells the outside from the inside.
        there = exit_value(geometry.points.at[i].add((1 + _SHORTEST) * way))
        is_cut = geometry.inside & ~geometry.shifted(geometry.inside, i, step)
        by_link[i, step] = jnp.where(is_cut, there - geometry.shifted(outer, i, step), 0)
    return by_link


def extended(geometry: StencilGeometry, v: Field) -> Field:
    """Extrapolate `v` to the nearest nodes outside the domain, so that it has no kink at the edge.

    Each node extrapolates along every axis, and averages the polynomials that have the highest
    degree available, which is at most 2.
    """
    if geometry.inside is None or not geometry.moving:
        return v

    def layer(_: Array, carry: tuple[Field, Array]) -> tuple[Field, Array]:
        (v, known), ways = carry, itertools.product(geometry.moving, (-1, 1))
        guesses, counts = map(
            jnp.stack, zip(*(_from_one_side(geometry, v, known, *x) for x in ways), strict=True)
        )
        is_best = (counts == counts.max(axis=0)) & (counts > 0)
        is_new = ~known & is_best.any(axis=0) & geometry.is_used
        mean = jnp.where(is_best, guesses, 0).sum(axis=0) / jnp.maximum(is_best.sum(axis=0), 1)
        return jnp.where(is_new, mean, v), known | is_new

    return jax.lax.fori_loop(0, _LAYERS, layer, (v, geometry.inside & geometry.is_used))[0]


def _from_one_side(
    geometry: StencilGeometry, v: Field, known: Array, i: int, step: int
) -> tuple[Field, Array]:
    """Extrapolate by Newton's polynomial through up to three consecutive `known` nodes.

    Returns the extrapolated value and the number of nodes used.
    """
    axis, guess, count = geometry.axes[i], jnp.zeros_like(v), jnp.zeros(v.shape, int)
    x, goes_on, distances, divided = axis.x, ~axis.faces[step > 0], list[Array](), list[Array]()
    for k in range(3):
        has = (count == k) & goes_on
        v, known, x, goes_on = (geometry.shifted(y, i, step) for y in (v, known, x, goes_on))
        has, away, row = has & known, step * (x - axis.x), [v]
        away = away if axis.period is None else away % axis.period
        for earlier, there in zip(divided, reversed(distances), strict=True):
            row.append((row[-1] - earlier) / jnp.where(has, away - there, 1))
        guess += jnp.where(has, row[-1] * math.prod(-y for y in distances), 0)
        count, distances, divided = count + has, [*distances, away], row
    return guess, count

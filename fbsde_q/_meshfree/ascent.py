"""The largest value of a function on a box, by projected gradient steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._arrays import Array

# The first step only measures the curvature, over this share of the box.
_PROBE = 1e-2


class _Climb(NamedTuple):
    u: Array  # The best point so far, in the unit box.
    value: Array
    slope: Array
    length: Array
    count: Array


def ascend(
    function: Callable[[Array], Array],
    start: Array,
    low: Array,
    high: Array,
    tolerance: Array,
    most_steps: int,
) -> tuple[Array, Array]:
    """A local maximum and its place. It ends when the next step promises under `tolerance`.

    The steps are Barzilai and Borwein's, which are exact on a round paraboloid.
    """

    def place(u: Array) -> Array:
        return jnp.clip(start + u * (high - low), low, high)

    def at(u: Array) -> tuple[Array, Array]:
        value, slope = jax.value_and_grad(function)(place(u))
        return value, jnp.nan_to_num(slope * (high - low), posinf=0, neginf=0)

    def move(x: _Climb) -> Array:
        ends = ((end - start) / (high - low) for end in (low, high))
        return jnp.clip(x.u + x.length * x.slope, *ends) - x.u

    def crossing(slope: Array) -> Array:
        """The length that takes the steepest entry across the box."""
        return 1 / (abs(slope).max() + jnp.finfo(slope.dtype).tiny ** 0.5)

    def step(x: _Climb) -> _Climb:
        change = jnp.where(x.count == 0, 0, move(x))
        value, slope = at(x.u + change)
        bend = jnp.vdot(change, x.slope - slope, precision="highest")
        length = jnp.where(bend > 0, (change**2).sum() / bend, 30 * crossing(slope))
        length = jnp.where(x.count == 0, _PROBE * crossing(slope), length)
        tried = _Climb(x.u + change, value, slope, length, x.count + 1)
        shorter = jnp.fmin(jnp.fmin(length, x.length / 2), crossing(x.slope) / 2)
        stayed = x._replace(length=shorter, count=x.count + 1)
        is_better = (value >= x.value) | (x.count == 0)
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), tried, stayed)

    def goes_on(x: _Climb) -> Array:
        return (x.count < 3) | ((x.count < most_steps) & ((x.slope * move(x)).sum() > tolerance))

    zero = jnp.zeros((), start.dtype)
    end = jax.lax.while_loop(goes_on, step, _Climb(0 * start, zero, 0 * start, zero, jnp.array(0)))
    return end.value, place(end.u)

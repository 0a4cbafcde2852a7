"""Projected gradient ascent on a box, with Barzilai-Borwein step lengths."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The first step only measures the curvature, over this share of the box.
_PROBE = 1e-2


class Maximum(NamedTuple):
    place: Array
    gain: Array  # The increase over the value at the start.
    remaining: Array  # Estimated further gain, from the gradient and the least curvature met.


class _Iterate(NamedTuple):
    u: Array  # The displacement from the start, in widths of the box.
    value: Array
    slope: Array
    length: Array
    longest: Array


class _State(NamedTuple):
    now: _Iterate
    best: _Iterate
    first: Array  # The value at the start.
    steps: Array


def ascend(
    function: Callable[[Array], Array],
    start: Array,
    box: Float[Array, "2 m"],
    tolerance: Callable[[Array], Array],
    most_steps: int,
    nonmonotone: bool = False,
) -> Maximum:
    """Climb toward a local maximum until the estimated remaining gain is small enough.

    `tolerance` maps the gain so far to the remaining gain that may be left.
    The step length |dx|^2 / (-dx . dg) is exact on an isotropic quadratic. On a narrow ridge the
    method is fast only if some steps may lower the value. `nonmonotone` accepts any step that
    stays above the starting value.
    """
    low, high = box

    def place(u: Array) -> Array:
        return jnp.clip(start + u * (high - low), low, high)

    def move(x: _Iterate, length: Array) -> Array:
        ends = ((end - start) / (high - low) for end in (low, high))
        return jnp.clip(x.u + length * x.slope, *ends) - x.u

    def remaining(state: _State) -> Array:
        return (state.best.slope * move(state.best, state.now.longest)).sum()

    def crossing(slope: Array) -> Array:
        """Return the step length that takes the steepest coordinate across the whole box."""
        return 1 / (abs(slope).max() + jnp.finfo(slope.dtype).tiny ** 0.5)

    def step(state: _State) -> _State:
        x, is_first = state.now, state.steps == 0
        change = move(x, x.length)
        value, slope = jax.value_and_grad(function)(place(x.u + change))
        slope = jnp.nan_to_num(slope * (high - low), posinf=0, neginf=0)
        curvature = jnp.vdot(change, x.slope - slope, precision="highest")
        length = jnp.where(curvature > 0, (change**2).sum() / curvature, 30 * crossing(slope))
        length = jnp.where(is_first, _PROBE * crossing(slope), length)
        longest = jnp.where(curvature > 0, jnp.fmax(x.longest, length), x.longest)
        tried = _Iterate(x.u + change, value, slope, length, longest)
        shorter = jnp.fmin(jnp.fmin(length, x.length / 2), crossing(x.slope) / 2)
        stayed = x._replace(length=shorter, longest=longest)
        floor = state.first if nonmonotone else x.value
        return _State(
            _either(is_first | (value > floor), tried, stayed),
            _either(is_first | (value > state.best.value), tried, state.best),
            jnp.where(is_first, value, state.first),
            state.steps + 1,
        )

    def goes_on(state: _State) -> Array:
        next_gain = (state.now.slope * move(state.now, state.now.length)).sum()
        enough = tolerance(state.best.value - state.first)
        can_improve = jnp.maximum(remaining(state), next_gain) > enough
        return (state.steps < 3) | ((state.steps < most_steps) & can_improve)

    zero = jnp.zeros((), start.dtype)
    origin = _Iterate(0 * start, zero, 0 * start, zero, zero)
    end = jax.lax.while_loop(goes_on, step, _State(origin, origin, zero, jnp.array(0)))
    return Maximum(place(end.best.u), end.best.value - end.first, remaining(end))


def _either(is_first: Array, first: _Iterate, second: _Iterate) -> _Iterate:
    return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), first, second)

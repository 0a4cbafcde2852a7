"""Train a block by L-BFGS, with optax's quasi-Newton direction and a weak Wolfe line search."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats, in_float64
from .._compiling import FOR_ELEMENTWISE, filter_jit
from .._devices import Layout, fetch
from .._limits import Checkpointed

_Weights = TypeVar("_Weights")

_MEMORY = 20
# The constants of Wolfe's two conditions that Nocedal and Wright advise for quasi-Newton methods.
_DECREASE, _CURVATURE = 1e-4, 0.9
# After so many trials a bracket has shrunk a millionfold, so rounding hides any further descent.
_MOST_TRIALS = 20


def fitted(
    residuals: Callable[[_Weights, Any], Array],
    weights: _Weights,
    data: Any,
    steps: int,
    layout: Layout,
    checkpointed: Checkpointed,
    is_wide: bool = False,
    is_brief: bool = False,
) -> _Weights:
    """Train for at most `steps` steps, and return the weights on the host.

    With `is_wide` the training runs in float64. That suits residuals that are so small beside their
    terms that rounding would end the line search.
    """
    leaves, tree = jax.tree.flatten(weights)

    def train() -> list[Array]:
        with in_float64() if is_wide else contextlib.nullcontext():
            start, given = jax.tree.map(_floated, (weights, data))
            trained = descend(residuals, start, given, np.array(steps), layout, is_brief)
            return fetch(jax.tree.leaves(trained))

    trained = checkpointed((leaves, jax.tree.leaves(data), steps), train)
    return jax.tree.unflatten(tree, map(floats, trained))


def _floated(x: AnyArray) -> AnyArray:
    return floats(x) if x.dtype.kind == "f" else x


class _Search(NamedTuple):
    """The last accepted point, and the line search that starts from it."""

    x: Float[Array, " weights"]
    value: Float[Array, ""]
    direction: Float[Array, " weights"]
    slope: Float[Array, ""]  # Of the loss along the direction.
    # The longest step known to be too short, the step to try next, and the shortest one too long.
    bracket: Float[Array, " 3"]
    trials: Array
    accepted: Array
    memory: optax.OptState


def descend(
    residuals: Callable[[_Weights, Any], Array],
    weights: _Weights,
    data: Any,
    steps: AnyArray,
    layout: Layout,
    is_brief: bool = False,
) -> _Weights:
    """Run `_descent`. If it `is_brief`, its code compiles in half the time and is half as fast."""
    return (_brief_descent if is_brief else _long_descent)(residuals, weights, data, steps, layout)


def _descent(
    residuals: Callable[[_Weights, Any], Array],
    weights: _Weights,
    data: Any,
    steps: AnyArray,
    layout: Layout,
) -> _Weights:
    """Minimise the log of the mean squared residual, whose gradient does not vanish with it.

    Each turn of the loop tries one step, which it accepts, doubles or bisects, as in Lewis and
    Overton's line search. So the program holds one copy of the loss, where optax's own searches
    would compile two. The loop ends early if a search fails. Devices divide the first axis of the
    residuals.
    """
    trained, fixed = eqx.partition(weights, eqx.is_inexact_array)
    start, unravel = ravel_pytree(trained)  # One vector compiles much faster than many.

    def loss(x: Array) -> Array:
        squares = layout.split(residuals(eqx.combine(unravel(x), fixed), data), 0) ** 2
        return jnp.log(squares.mean() + jnp.finfo(x.dtype).eps ** 2)

    lbfgs, bracket = optax.scale_by_lbfgs(_MEMORY), np.array([0, 1, np.inf], start.dtype)

    def turn(last: _Search) -> _Search:
        short, step, long = last.bracket
        x = last.x + step * last.direction
        value, gradient = jax.value_and_grad(loss)(x)
        falls = value < last.value + _DECREASE * step * last.slope
        flattens = jnp.vdot(gradient, last.direction) >= _CURVATURE * last.slope

        def accept() -> _Search:
            ascent, memory = lbfgs.update(gradient, last.memory, x)
            direction = -jnp.asarray(ascent)
            line = direction, jnp.vdot(gradient, direction), jnp.asarray(bracket)
            return _Search(x, value, *line, 0 * last.trials, last.accepted + 1, memory)

        def retry() -> _Search:
            low, high = jnp.where(falls, step, short), jnp.where(falls, long, step)
            middle = jnp.minimum((low + high) / 2, 2 * step)
            return last._replace(bracket=jnp.stack([low, middle, high]), trials=last.trials + 1)

        # The second condition keeps the quasi-Newton matrix positive definite.
        return cast(_Search, jax.lax.cond(falls & flattens, accept, retry))

    def goes_on(search: _Search) -> Array:
        return (search.accepted <= steps) & (search.trials < _MOST_TRIALS)

    # The first turn moves nowhere from an infinite loss, and so accepts the start.
    (infinity, zero), none = jnp.array([np.inf, 0], start.dtype), jnp.zeros((), int)
    line = jnp.zeros_like(start), zero, jnp.asarray(bracket)
    first = _Search(start, infinity, *line, none, none, lbfgs.init(start))
    with jax.default_matmul_precision("highest"):
        return eqx.combine(unravel(jax.lax.while_loop(goes_on, turn, first).x), fixed)


_brief_descent, _long_descent = filter_jit(_descent, FOR_ELEMENTWISE), filter_jit(_descent)

"""The optimiser that every block is trained with."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._arrays import AnyArray, floats, in_float64
from .._compiling import filter_jit
from .._devices import Layout, fetch
from .._limits import Recall

_Weights = TypeVar("_Weights")


def fitted(
    residuals: Callable[[_Weights, Any], Array],
    weights: _Weights,
    data: Any,
    steps: int,
    layout: Layout,
    recall: Recall,
    is_wide: bool = False,
) -> _Weights:
    """The weights after so many steps, on the host.

    It `is_wide`, in float64, for residuals so small beside their terms that rounding would end the
    line search.
    """
    leaves, tree = jax.tree.flatten(weights)

    def train() -> list[Array]:
        with in_float64() if is_wide else contextlib.nullcontext():
            start, given = jax.tree.map(_floated, (weights, data))
            return fetch(jax.tree.leaves(descend(residuals, start, given, np.array(steps), layout)))

    found = recall((leaves, jax.tree.leaves(data), steps), train)
    return jax.tree.unflatten(tree, map(floats, found))


def _floated(x: AnyArray) -> AnyArray:
    return floats(x) if x.dtype.kind == "f" else x


@filter_jit
def descend(
    residuals: Callable[[_Weights, Any], Array],
    weights: _Weights,
    data: Any,
    steps: AnyArray,
    layout: Layout,
) -> _Weights:
    """L-BFGS on the log of the mean squared residual, which keeps the gradient from vanishing.

    Devices divide the first axis of the residuals.
    """
    trained, fixed = eqx.partition(weights, eqx.is_inexact_array)
    start, unravel = ravel_pytree(trained)  # One vector compiles much faster than many.

    def loss(x: Array) -> Array:
        squares = layout.split(residuals(eqx.combine(unravel(x), fixed), data), 0) ** 2
        return jnp.log(squares.mean() + jnp.finfo(x.dtype).eps ** 2)

    search = optax.scale_by_backtracking_linesearch(20, decrease_factor=0.4, increase_factor=2.5)
    optimiser = optax.lbfgs(memory_size=20, linesearch=search)

    def step(_: Array, carry: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        x, state, best, least = carry
        value, grad = jax.value_and_grad(loss)(x)
        update, state = optimiser.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        # At the level of rounding a search can fail, so the best weights are kept apart.
        return x + update, state, jnp.where(value < least, x, best), jnp.fmin(value, least)

    carry = start, optimiser.init(start), start, jnp.array(jnp.inf, start.dtype)
    with jax.default_matmul_precision("highest"):
        return eqx.combine(unravel(jax.lax.fori_loop(0, steps, step, carry)[2]), fixed)

"""Derivatives of the value in the state, for any table."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats, rounding, search, stack, take
from .._batching import map_rows
from .._bellman.scheme import Mesh
from .._problem.tracing import Traced
from .._spaces.grid import TensorGrid
from .queries import Points


@runtime_checkable
class _StoresHessian(Protocol):
    """A function from a file, which JAX cannot differentiate twice."""

    def hessian(self, *point: Array) -> Array: ...


def derivative(function: Traced, order: int) -> Callable[..., Array]:
    """Return the derivative of order 0, 1 or 2 of `function` in its last argument, the state."""
    return Partial((_itself, _gradient, _hessian)[order], function)


def where_stopped(table: Any, at: Points, going_on: AnyArray, order: int) -> AnyArray:
    """Replace the derivatives `going_on` by the stopping payoff's wherever stopping is best."""
    if table.model.stopping is None:
        return going_on
    stops, s = table.stop(at), floats(table.mesh.space.wrapped(at.s))
    payoff = map_rows(derivative(table.model.stopping, order), floats(at.t), s)
    return stops * payoff.reshape(going_on.shape) + ~stops * going_on


def differenced(function: Callable[[Points], AnyArray], mesh: Mesh, at: Points) -> AnyArray:
    """Differentiate a query along each state, by second-order differences that stay in the box.

    Unlike a derivative at a fixed action, the differences include the change in the best action.
    """
    box, columns = mesh.states, []
    for i, (low, high) in enumerate(zip(box.low.tolist(), box.high.tolist(), strict=True)):
        if i not in box._moving:
            columns.append(0 * function(at))
            continue
        x, step = at.s[:, i], rounding() ** (1 / 3) * (high - low)
        # Step by a whole cell, since a shorter step would only differentiate the interpolant.
        if isinstance(mesh.space, TensorGrid):
            knots = mesh.axes[i].extended(0, 1)
            cell = (search(knots, mesh.axes[i].wrap(x)) - 1).clip(0, len(knots) - 2)
            step = (take(knots, cell + 1) - take(knots, cell)).clip(step / 4, (high - low) / 2)
        middle = x if "periodic" in box.boundary[i] else x.clip(low + step, high - step)
        moves = (
            floats((middle + k * step - x)[:, None] * (np.arange(box.dim) == i)) for k in (-1, 0, 1)
        )
        behind, here, ahead = (function(at._replace(s=at.s + move)) for move in moves)
        offset, width = ((x - middle) / step)[:, None], (step + 0 * x)[:, None]
        columns.append(((ahead - behind) / 2 + offset * (ahead - 2 * here + behind)) / width)
    return stack(columns, axis=-1)


def hessian_from_gradient(table: Any, at: Points) -> Float[AnyArray, "b n*n"]:
    slopes = differenced(table.gradient, table.mesh, at)
    return ((slopes + slopes.swapaxes(1, 2)) / 2).reshape(len(slopes), at.s.shape[1] ** 2)


def _itself(function: Traced, *point: Array) -> Array:
    return function(*point)


def _gradient(function: Traced, *point: Array) -> Array:
    return jnp.nan_to_num(jax.jacfwd(lambda s: function(*point[:-1], s))(point[-1]))


def _hessian(function: Traced, *point: Array) -> Array:
    if isinstance(function, _StoresHessian):
        return jnp.nan_to_num(function.hessian(*point))
    return jnp.nan_to_num(jax.jacfwd(lambda s: _gradient(function, *point[:-1], s))(point[-1]))

"""Validate the arguments of a query, and evaluate it in batches."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, floats, is_traced
from .._batching import map_rows
from .._bellman.time_grid import SLACK, TimeGrid
from .._problem.errors import DomainError, show
from .._problem.product import Product
from .._problem.sets import Box, Discrete

_BATCH = 2**12


class Points(NamedTuple):
    """The times, states and actions at which a query is evaluated."""

    t: Float[AnyArray, " b"]
    s: Float[AnyArray, "b n"]
    a: Float[AnyArray, "b m"]

    @staticmethod
    def at(t: float, s: AnyArray, a: AnyArray) -> "Points":
        return Points(np.full(len(s), t), s, a)


def answered(table: Any, answer: str | Callable[..., AnyArray], at: Points) -> AnyArray:
    """Evaluate a query in batches, at points whose leading shapes broadcast.

    `answer` is the name of a method of `table`, or a function of (table, points).
    """
    try:
        shape = np.broadcast_shapes(at.t.shape, at.s.shape[:-1], at.a.shape[:-1])
    except ValueError:
        raise DomainError(
            f"The leading shapes of t, s and a do not broadcast: {at.t.shape}, {at.s.shape[:-1]} "
            f"and {at.a.shape[:-1]}."
        ) from None
    run = _in_a_trace if is_traced(table, at) else _on_the_host
    result = run(
        table,
        getattr(type(table), answer) if isinstance(answer, str) else answer,
        shape,
        (at.t[..., None], at.s, at.a),
    )
    return result.reshape(*shape, result.shape[-1])


def _on_the_host(table: Any, answer: Any, shape: tuple[int, ...], at: Sequence[Any]) -> AnyArray:
    t, s, a = (np.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1]) for x in at)
    parts = (slice(i, i + _BATCH) for i in range(0, max(len(t), 1), _BATCH))
    ask = functools.partial(answer, table)
    return np.concatenate([ask(Points(t[k, 0], floats(s[k]), floats(a[k]))) for k in parts])


def _in_a_trace(table: Any, answer: Any, shape: tuple[int, ...], at: Sequence[Any]) -> AnyArray:
    t, s, a = (
        jnp.broadcast_to(floats(x), (*shape, x.shape[-1])).reshape(-1, 1, x.shape[-1]) for x in at
    )
    ask = functools.partial(answer, jax.tree.map(jnp.asarray, table))
    return jax.lax.map(lambda x: ask(x)[0], Points(t[..., 0], s, a), batch_size=_BATCH)


def numbers(name: str, given: Any) -> AnyArray:
    try:
        return floats(given) if is_traced(given) else np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        raise DomainError(
            f"{name} must be numbers, in rows of equal length; got {given!r}."
        ) from None


def points(name: str, given: Any, space: Box | Discrete) -> tuple[AnyArray, AnyArray]:
    """Return `given` with shape (..., dim), and a mask of the points that lie in `space`.

    A point outside `space` raises `DomainError`, unless it is traced.
    """
    x = numbers(name, given)
    if space.dim == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if x.shape[-1:] != (space.dim,):
        raise DomainError(f"{name} must have shape (..., {space.dim}); got {x.shape}.")
    inside = within(x, space)
    if not is_traced(x) and not inside.all():
        advice = "Widen it, and solve again." if isinstance(space, Box) else "Use one of those."
        if isinstance(space, Product) and within(space._snapped(x[~inside][0]), space):
            advice = "A discrete axis takes only its listed values."
        raise DomainError(f"{name}={show(x[~inside][0])} is outside {space!r}. {advice}")
    return x, inside


def within(x: AnyArray, space: Box | Discrete) -> AnyArray:
    if isinstance(space, Discrete):
        slack = SLACK * np.abs(space.values).max(axis=0)
        return (abs(x[..., None, :] - space.values) <= slack).all(axis=-1).any(axis=-1)
    slack = SLACK * np.nan_to_num(np.abs([space.low, space.high]), posinf=0).max(axis=0)
    wraps = np.array(space.boundary)[:, 0] == "periodic"
    between = (space.low - slack <= x) & (x <= space.high + slack)
    if isinstance(space, Product):
        with np.errstate(invalid="ignore"):
            between &= abs(space._snapped(x) - x) <= slack
    return (between | (wraps & (-np.inf < x) & (x < np.inf))).all(axis=-1)


def point(name: str, given: Any, space: Box | Discrete) -> np.ndarray:
    x, _ = points(name, given, space)
    if x.size != space.dim:
        raise DomainError(f"{name} must be one point, of shape ({space.dim},); got {x.shape}.")
    return np.ravel(x)


def times(
    given: Any, time_grid: TimeGrid, warns: bool = True, stacklevel: int = 4
) -> tuple[AnyArray, AnyArray]:
    """Return `given` as an array, and a mask of the times that lie in [0, T].

    Unless it is traced, a time outside raises `DomainError`. If `warns`, a time that eps does not
    cover gives a warning.
    """
    t, horizon = numbers("t", given), time_grid.decisions.horizon
    earliest = -SLACK * min(horizon, time_grid.decisions.delta * time_grid.depth)
    inside = (earliest <= t) & (t <= (1 + SLACK) * horizon)
    if not is_traced(t):
        if not inside.all():
            raise DomainError(f"t={t[~inside][0]:.6g} is outside [0, {horizon:.6g}].")
        if warns and not (covered := time_grid.covers(np.asarray(t))).all():
            warnings.warn(
                f"eps does not cover t={t[~covered][0]:.6g}, so the answer is only interpolated. "
                "To cover it, list it in solve's times=, or pass times='all'.",
                stacklevel=stacklevel,
            )
    return t, inside


def warn_if_infeasible(table: Any, at: Points) -> None:
    def is_feasible(table: Any, at: Points) -> AnyArray:
        s = floats(table.mesh.space.wrapped(at.s))
        return map_rows(table.model.feasible, floats(at.t), s, at.a)[:, None]

    allowed = answered(table, is_feasible, at)
    if not allowed.all():
        warnings.warn("eps does not cover Q at an action that is not feasible.", stacklevel=4)

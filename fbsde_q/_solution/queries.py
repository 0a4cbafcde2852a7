"""Clean and check the arguments of a query."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays import Array, is_traced
from .._bellman.timetable import SLACK, Timetable
from .._problem.errors import DomainError, show
from .._problem.spaces import Box, Discrete


def numbers(name: str, given: Any) -> Array:
    try:
        return (jnp if is_traced(given) else np).asarray(given, dtype=float)
    except (TypeError, ValueError):
        raise DomainError(
            f"{name} must be numbers, in rows of equal length; got {given!r}."
        ) from None


def points(name: str, given: Any, space: Box | Discrete) -> tuple[Array, Array]:
    """`given` with shape (..., dim), and which of its points lie in `space`."""
    x = numbers(name, given)
    if space.dim == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if x.shape[-1:] != (space.dim,):
        raise DomainError(f"{name} must have shape (..., {space.dim}); got {x.shape}.")
    inside = within(x, space)
    if not is_traced(x) and not inside.all():
        advice = "Widen it, and solve again." if isinstance(space, Box) else "Use one of those."
        raise DomainError(f"{name}={show(x[~inside][0])} is outside {space!r}. {advice}")
    return x, inside


def within(x: Array, space: Box | Discrete) -> Array:
    if isinstance(space, Discrete):
        slack = SLACK * np.abs(space.values).max(axis=0)
        return (abs(x[..., None, :] - space.values) <= slack).all(axis=-1).any(axis=-1)
    slack = SLACK * np.maximum(np.abs(space.low), np.abs(space.high))
    wraps = np.array(space.boundary)[:, 0] == "periodic"
    between = (space.low - slack <= x) & (x <= space.high + slack)
    return (between | (wraps & (abs(x) < np.inf))).all(axis=-1)


def point(name: str, given: Any, space: Box | Discrete) -> Array:
    x, _ = points(name, given, space)
    if x.size != space.dim:
        raise DomainError(f"{name} must be one point, of shape ({space.dim},); got {x.shape}.")
    return x.ravel()


def times(given: Any, timetable: Timetable, warns: bool = True) -> tuple[Array, Array]:
    """`given`, and which of its times lie in [0, T]."""
    t, horizon = numbers("t", given), timetable.decisions.horizon
    inside = (-SLACK * min(horizon, timetable.decisions.delta * timetable.depth) <= t) & (
        t <= (1 + SLACK) * horizon
    )
    if not is_traced(t):
        if not inside.all():
            raise DomainError(f"t={t[~inside][0]:.6g} is outside [0, {horizon:.6g}].")
        if warns and not (covered := timetable.covers(t)).all():
            warnings.warn(
                f"eps does not cover t={t[~covered][0]:.6g}, so the answer is only interpolated. "
                "To cover it, list it in solve's times=, or pass times='all'.",
                stacklevel=4,
            )
    return t, inside


def warn_if_infeasible(allowed: np.ndarray) -> None:
    if not allowed.all():
        warnings.warn("eps does not cover Q at an action that is not feasible.", stacklevel=4)

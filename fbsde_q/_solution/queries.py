"""Clean and check the arguments of a query."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays import Array, is_traced
from .._problem.errors import DomainError, show
from .._problem.schedule import Schedule
from .._problem.spaces import Box, Discrete

# Faces and times are matched to within float32 rounding, whatever the working precision.
_SLACK = 4 * float(np.finfo(np.float32).eps)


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
    if isinstance(space, Discrete):
        slack = _SLACK * np.abs(space.values).max(axis=0)
        inside = (abs(x[..., None, :] - space.values) <= slack).all(axis=-1).any(axis=-1)
    else:
        slack = _SLACK * np.maximum(np.abs(space.low), np.abs(space.high))
        wraps = np.array(space.boundary)[:, 0] == "periodic"
        within = (space.low - slack <= x) & (x <= space.high + slack)
        inside = (within | (wraps & (abs(x) < np.inf))).all(axis=-1)
    if not is_traced(x) and not inside.all():
        advice = "Widen it, and solve again." if isinstance(space, Box) else "Use one of those."
        raise DomainError(f"{name}={show(x[~inside][0])} is outside {space!r}. {advice}")
    return x, inside


def steps(given: Any, schedule: Schedule) -> tuple[Array, Array]:
    """Times in steps, whole at a decision time and `steps` at T, and which lie in [0, T]."""
    t = numbers("t", given)
    xp, slack = t.__array_namespace__(), _SLACK * schedule.horizon
    knots = np.append(schedule.times, schedule.horizon)
    inside = (knots[0] - slack <= t) & (t <= knots[-1] + slack)
    position = xp.interp(t, knots, np.arange(len(knots), dtype=float))
    nearest = xp.round(position)
    covered = abs(xp.interp(nearest, np.arange(len(knots), dtype=float), knots) - t) <= slack
    if not is_traced(t):
        if not inside.all():
            raise DomainError(f"t={t[~inside][0]:.6g} is outside [0, {schedule.horizon:.6g}].")
        if not covered.all():
            warnings.warn(
                f"t={t[~covered][0]:.6g} is not in sol.times, so the answer is interpolated and "
                "eps does not cover it. Pass it to solve in times= to cover it.",
                stacklevel=4,
            )
    return xp.where(covered, nearest, position), inside

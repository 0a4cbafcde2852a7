"""Sweep in float64 where float32 would round too often: with an infinite horizon.

Rounding there adds up over thousands of sub-steps. The user's functions stay in float32, as their
own rounding does not grow with the number of steps, and so does the result.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import rounding
from .._bellman.plan import Plan
from .._problem.model import Model
from .estimate import Estimate, estimate
from .transport import ROUNDING

_Tree = TypeVar("_Tree")

# The roundings of V, and of a position, that float32 functions, tables and queries amount to.
_OF_VALUES, _OF_PLACES = 16, 4
# Policy iteration ends at a residual of this share of V, which 10,000 steps add up to a rounding.
_SETTLED = 1e-11


def is_widened(plan: Plan) -> bool:
    has_float64 = jax.default_backend() in ("cpu", "gpu")
    return plan._is_stationary and has_float64 and jnp.result_type(float) == jnp.float32


def widened_estimate(
    model: Model,
    plan: Plan,
    importance: Sequence[np.ndarray],
    tick: Callable[[], object],
    earlier: Estimate | None,
) -> Estimate:
    if not is_widened(plan):
        return estimate(model, plan, importance, tick, earlier)
    with jax.enable_x64():
        found = estimate(_cast(model), _cast(plan), importance, tick, earlier, _SETTLED)
    marks, box = found.marks, plan._states
    size = _OF_VALUES * np.abs(found.table).max()
    extra = rounding() * (size + _OF_PLACES * marks.slopes @ np.maximum(-box.low, box.high))
    marks.terms[:, ROUNDING] += extra
    marks = marks._replace(error=marks.error + extra)
    narrowed = _cast((found.table, found.terminal, found.values, found.policies, marks))
    return Estimate(plan, *narrowed, found.unsettled)


def _cast(tree: _Tree) -> _Tree:
    """To JAX's working precision."""

    def cast(x: Any) -> Any:
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.result_type(float)) if is_float else x

    return jax.tree.map(cast, tree)

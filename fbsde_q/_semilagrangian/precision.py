"""Sweep in float64 where float32 would round too often.

Rounding adds up over thousands of sub-steps, as with an infinite horizon. The user's functions stay
in float32, as their own rounding does not grow with the number of steps, and so does Q's table.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import along, rounding
from .._bellman.scheme import Scheme
from .._error.scope import Scope
from .._limits import Tick
from .._platform import platform
from .._problem.model import Model
from .._threads import map_over_parts
from .channels import OF_ROUNDING
from .estimate import Estimate, estimate

_Tree = TypeVar("_Tree")

# The roundings of V, and of a position, that float32 functions, tables and queries amount to.
_OF_VALUES, _OF_PLACES = 16, 4
# Policy iteration ends at a residual of this share of V, which 10,000 steps add up to a rounding.
_TOLERANCE = 1e-11


def has_wider_floats() -> bool:
    return platform() in ("cpu", "gpu") and jnp.result_type(float) == jnp.float32


@contextlib.contextmanager
def working_precision(is_precise: bool) -> Iterator[float]:
    """Work in float64 if a sweep `is_precise`. Yield the tolerance of its policy iteration."""
    with jax.enable_x64() if is_precise else contextlib.nullcontext():
        yield _TOLERANCE * is_precise


def precise_estimate(
    model: Model,
    scheme: Scheme,
    scope: Scope,
    importance: Sequence[np.ndarray],
    factor: float,
    tick: Tick,
    earlier: Estimate | None,
    faint: Collection[int],
) -> Estimate:
    with working_precision(True) as tolerance:
        given = scope, importance, factor, tick, earlier, faint, tolerance
        precise = estimate(cast(model), cast(scheme), *given)
    indicators, table = precise.indicators, precise.iterates.table
    extra = rounding_left(precise)
    indicators.terms[:, OF_ROUNDING] += extra
    indicators.peaks[:, OF_ROUNDING] += extra
    # V stays in float64. Refinement must see the small differences that add up over many steps.
    iterates = precise.iterates._replace(table=cast(table))
    narrowed = cast((precise.policies, precise.errors, indicators))
    return Estimate(scheme, iterates, *narrowed, precise.iteration_error)


def rounding_left(swept: Estimate) -> float:
    """Estimate the rounding error that a sweep in float64 would not remove."""
    nodes = [np.asarray(axis.nodes) for axis in swept.scheme.mesh.grid.cropped().axes]

    def sizes(rows: np.ndarray) -> list[float]:
        found = [_OF_VALUES * np.abs(rows).max()]
        for i, x in enumerate(nodes, 1):
            slopes = np.abs(np.diff(rows, axis=i)) / along(np.diff(x), i, rows.ndim)
            found.append(_OF_PLACES * slopes.max() * np.abs(x).max())
        return found

    return float(rounding() * np.max(map_over_parts(sizes, swept.iterates.table, 0), axis=0).sum())


@np.errstate(over="ignore")  # As in JAX, an overflow shows in the result.
def cast(tree: _Tree) -> _Tree:
    """Cast the floats of `tree` to JAX's working precision."""

    def of_leaf(x: Any) -> Any:
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.result_type(float)) if is_float else x

    return jax.tree.map(of_leaf, tree)

"""Keep a user's callbacks into Python in the precision in which they were traced.

JAX casts a callback's result by the x64 setting at the time of the call. Parts of a float32 solve
run in float64, where NumPy's float64 would no longer become the float32 that the callback declared.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.extend.core import ClosedJaxpr, Jaxpr

from .._arrays import is_float64
from .jaxprs import primitives

_CALLBACKS = {"pure_callback", "io_callback"}


@dataclasses.dataclass(frozen=True)
class _InPrecision:
    """A callback with its own x64 setting. Equal callbacks stay equal, so their code is reused."""

    callback: Callable[..., Any]
    is_float64: bool

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        with jax.enable_x64(self.is_float64):
            results = map(np.asarray, self.callback(*arguments))
            return [x.astype(canonicalize_dtype(x.dtype), copy=False) for x in results]


def with_fixed_precision(jaxpr: Any) -> Any:
    """Return `jaxpr` with its callbacks, at any depth, held to the present x64 setting."""
    if _CALLBACKS.isdisjoint(primitives(jaxpr)):
        return jaxpr
    return jaxpr.replace(eqns=[x.replace(params=_parameters(x)) for x in jaxpr.eqns])


def _parameters(equation: Any) -> dict[str, Any]:
    given = equation.params
    if equation.primitive.name not in _CALLBACKS:
        return {name: _inner(x) for name, x in given.items()}
    if isinstance(given["callback"], _InPrecision):
        return given
    return given | {"callback": _InPrecision(given["callback"], is_float64())}


def _inner(parameter: Any) -> Any:
    if isinstance(parameter, Jaxpr):
        return with_fixed_precision(parameter)
    if isinstance(parameter, ClosedJaxpr):
        return parameter.replace(jaxpr=with_fixed_precision(parameter.jaxpr))
    return tuple(map(_inner, parameter)) if type(parameter) is tuple else parameter

"""The package's `jit`, through which all of its compiled code passes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jaxlib.version
from jax.extend.core import get_opaque_trace_state

_P = ParamSpec("_P")
_R = TypeVar("_R")

# On CPU, jaxlib 0.10.2 can silently get a sum of broadcast products wrong, in a fusion that has
# faults in 0.11.0 too. Only an outermost jit can turn it off, so `add_up` also keeps out of it.
_HAS_FAULTY_FUSION = (0, 10, 2) <= jaxlib.version.__version_info__ < (0, 11, 2)
_COMPILER_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""} if _HAS_FAULTY_FUSION else None
_UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a JAX transformation is under way."""
    return get_opaque_trace_state() != _UNTRACED


def jit(function: Callable[_P, _R], transform: Any = jax.jit, **options: Any) -> Callable[_P, _R]:
    nested = transform(function, **options)
    outermost = transform(function, compiler_options=_COMPILER_OPTIONS, **options)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (nested if is_tracing() else outermost)(*args, **kwargs)

    return call


def filter_jit(function: Callable[_P, _R]) -> Callable[_P, _R]:
    return jit(function, eqx.filter_jit)

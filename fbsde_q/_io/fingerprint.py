"""Fingerprints, which identify a problem by its values, whatever its code or version of JAX."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats, rounding
from .._batching import map_rows
from .._error.functions import device_ulps
from .._problem.errors import StorageError
from .._problem.model import FUNCTIONS, Model
from .._problem.problem import Problem
from .._problem.sets import Box, Discrete

_POINTS = 512
# In units of the rounding error. Another processor, or a rearranged formula, differs by less.
_TOLERANCE = 64
# In units of a device's error in `exp` or `log`. That is a worst case already, but a formula may
# call them more than once.
_DEVICE_TOLERANCE = 2


def of(
    model: Model,
    states: Box,
    actions: Box | Discrete,
    horizon: float,
    delta: float | None,
    sign: int,
) -> dict[str, Any]:
    """Build a fingerprint: the settings, and samples of the functions in and around the box."""
    settings = {"states": states._shape, "actions": actions._shape, "minimize": sign < 0}
    names = ["discount", *(x for x in model.functions if x != "varying_discount")]
    settings |= {f"{x.name}.times": tuple(x.dates.tolist()) for x in model.events}
    settings |= {
        f"{x.name}.choices": (x.choices.given()._shape, x.is_push) for x in model.interventions
    }
    settings |= {"average": True} if model.is_average else {}
    sources = model.functions | {"discount": model.varying_discount}
    return {
        "settings": settings | {"horizon": horizon, "delta": delta},
        "rounding": rounding(),
        "device errors": {name: rounding() * device_ulps(sources[name]) for name in names},
        "samples": samples(model, names, states, actions, horizon),
    }


def of_problem(problem: Problem, model: Model) -> dict[str, Any]:
    return of(model, problem.states, problem.actions, problem.horizon, problem.delta, problem._sign)


def samples(
    model: Model, names: Iterable[str], states: Box, actions: Box | Discrete, horizon: float
) -> dict[str, np.ndarray]:
    # Use a Kronecker sequence, because a random generator's stream may change with its version.
    steps = np.sqrt(2.5 + np.arange(1 + states.dim + actions.dim) * math.e)
    t, s, a = np.split(np.outer(1 + np.arange(_POINTS), steps) % 1, [1, 1 + states.dim], axis=1)
    around = np.isinf(states._bounds) & (np.arange(_POINTS) % 4 == 0)[:, None, None]
    low, high = np.moveaxis(around * [[-1], [1]] * (states.high - states.low), 1, 0)
    s = (states.low + low) * (1 - s) + (states.high + high) * s
    s = states._snapped(s)
    if isinstance(actions, Box):
        a = actions._in_units(1)._at(a)
    else:
        a = actions.values[np.arange(_POINTS) % len(actions.values)]
    points = map(floats, (t[:, 0] * (horizon if horizon < math.inf else 1), s, a))
    return map_rows(Partial(_Samples(tuple(names)), model), *points, batch=_POINTS)


def check(stored: dict[str, Any], given: dict[str, Any], subject: str) -> None:
    def agrees(name: str) -> bool:
        (first, one), (second, other) = _errors(stored, name), _errors(given, name)
        return agree(old.get(name), new.get(name), max(first, second), one + other)

    old, new = stored["samples"], given["samples"]
    settings = [_comparable(x["settings"]) for x in (stored, given)]
    differing = [x for x in settings[0] | settings[1] if settings[0].get(x) != settings[1].get(x)]
    differing = differing or [name for name in sorted({*old, *new}) if not agrees(name)]
    if differing:
        raise StorageError(f"{subject} another problem, which differs in: {', '.join(differing)}.")


def _errors(identity: dict[str, Any], name: str) -> tuple[float, float]:
    """Return the rounding error of a function's samples, and the error that their device added."""
    if "device errors" in identity:
        return identity["rounding"], identity["device errors"].get(name, 0.0)
    # Release 0.1.0 stored one number. On a TPU it was the error of `log`.
    least = min(identity["rounding"], float(np.finfo(np.float32).eps))
    return least, identity["rounding"] - least


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Round the numbers of events and interventions, which `jax.jit` may have made float32."""

    def rounded(x: Any) -> Any:
        return np.float32(x) if isinstance(x, float) else x

    return {k: jax.tree.map(rounded, x) if "." in k else x for k, x in settings.items()}


def agree(
    old: np.ndarray | None, new: np.ndarray | None, epsilon: float, device_error: float = 0.0
) -> bool:
    """Tell whether two sets of samples are equal, up to those two relative errors."""
    if old is None or new is None:
        return False
    known = np.isfinite(old[:, 1]) & np.isfinite(new[:, 1])
    (mix, size), other = old[known].T, new[known, 0]
    tolerance = _TOLERANCE * epsilon + _DEVICE_TOLERANCE * device_error
    slack = tolerance * (size + (np.median(size) if size.size else 0))
    return np.array_equal(np.isnan(old), np.isnan(new)) and bool((abs(mix - other) <= slack).all())


@dataclasses.dataclass(frozen=True)
class _Samples:
    """A map from a point to two numbers per function: a fixed sum of its outputs, and their size.

    The sum has the weights cos(k), and the size is the 1-norm.
    """

    names: tuple[str, ...]

    def __call__(self, model: Model, t: Array, s: Array, a: Array) -> dict[str, Array]:
        point, outputs = {"t": t, "s": s, "a": a}, {"discount": model.rate(t, s, a)}
        for name in {*self.names} & {*FUNCTIONS}:
            outputs[name] = getattr(model, name)(*(point[k] for k in FUNCTIONS[name]))
        for term in model.terms:
            names = (f"{term.name}.{x}" for x in term.FUNCTIONS)
            outputs |= zip(names, term.sampled(t, s, a), strict=True)
        each = ((name, outputs[name].ravel()) for name in self.names)
        return {
            name: jnp.stack([(x * floats(np.cos(np.arange(x.size)))).sum(), abs(x).sum()])
            for name, x in each
        }

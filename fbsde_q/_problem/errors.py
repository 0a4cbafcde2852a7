"""The package's exceptions, and helpers that check arguments and format messages."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

_P = ParamSpec("_P")
_R = TypeVar("_R")

THROUGH_AN_OPEN_FACE = (
    "The process can get there from the box, through an open face. Define the function there, or "
    "give that face another boundary: 'constrain' allows only actions that stay inside."
)


class Error(Exception):
    """The root of every exception that this package raises on purpose."""


class ProblemError(Error, ValueError):
    """The problem, or an argument of `solve`, is not valid."""


class DeadEnd(ProblemError):
    """The process cannot avoid a state with no feasible action."""


class DomainError(Error, ValueError):
    """A query asks about a time, state or action that the solution does not cover."""


class StorageError(Error):
    """A saved solution or a checkpoint cannot be written, read, or used with this problem."""


class ToleranceError(Error):
    """`solve` could not reach eps. `solution` is the best solution that it found, or None."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class KeywordError(ProblemError, TypeError):
    """A misspelt keyword. It is a TypeError too, as for any Python function."""


def not_one_of(field: str, got: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(got).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"{field} must be one of {', '.join(map(repr, choices))}; got {got!r}.{hint}"


def names_its_keywords(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `function` reject a misspelt keyword with an error that lists the valid keywords."""
    valid = [name for name in inspect.signature(function).parameters if name != "self"]
    field = f"A keyword of {function.__qualname__.removesuffix('.__init__')}"

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for name in kwargs:
            if name not in valid:
                raise KeywordError(not_one_of(field, name, valid))
        return function(*args, **kwargs)

    return checked


def raises_only_its_own(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `function` turn any unforeseen exception into an `Error`.

    Examples are a callback that raises and a device that runs out of memory.
    """

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        inspect.signature(function).bind(*args, **kwargs)  # A wrong call stays a TypeError.
        try:
            return function(*args, **kwargs)
        except (Error, Warning):
            raise
        except Exception as error:
            raise Error(f"{function.__name__} failed. {type(error).__name__}: {error}") from error

    return guarded


def number(field: str, value: Any, *, zero_ok: bool = False) -> float:
    """Return `value` as a finite float, or raise. It must be positive, or zero if `zero_ok`."""
    wanted = f"{field} must be a finite number {'of 0 or more' if zero_ok else 'above 0'}"
    try:
        result = float(value)
    except (TypeError, ValueError):
        raise ProblemError(f"{wanted}; got {value!r}.") from None
    if not np.isfinite(result) or result < 0 or (result == 0 and not zero_ok):
        raise ProblemError(f"{wanted}; got {value!r}.")
    return result


def whole_number(field: str, value: Any, least: int, most: float = np.inf) -> int:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        span = f"of {least} or more" if most == np.inf else f"from {least} to {most}"
        raise ProblemError(f"{field} must be a whole number {span}; got {value!r}.")
    return int(value)


def flag(field: str, value: Any) -> bool:
    if value not in (True, False):
        raise ProblemError(f"{field} must be True or False; got {value!r}.")
    return bool(value)


def device_list(devices: Any) -> list[Any] | None:
    """Return a list of devices, given a list, one device, or how many of `jax.devices()` to use."""
    if isinstance(devices, int | np.integer):
        return jax.devices()[: whole_number("devices", devices, 1, jax.device_count())]
    if devices is None:
        return None
    listed = np.ravel(np.array(devices, dtype=object)).tolist()
    are_devices = all(isinstance(device, jax.Device) for device in listed)
    if not are_devices or len({x.platform for x in listed}) != 1 or len({*listed}) < len(listed):
        raise ProblemError(
            "devices must be a number, or a list of distinct JAX devices of one kind, such as "
            f"jax.devices(); got {devices!r}."
        )
    return listed


def generator(key: Any) -> np.random.Generator:
    """Return a NumPy random generator, given a JAX key (typed or raw) or an integer seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.random.default_rng([0, int(key or 0) % 2**32])  # As jax.random.key(seed) gives.
    is_array = isinstance(key, jax.Array)
    if is_array and key.shape == () and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return np.random.default_rng(np.asarray(jax.random.key_data(key)))
    if is_array and key.shape == (2,) and key.dtype == np.uint32:
        return np.random.default_rng(np.asarray(key))
    raise ProblemError(f"key must be one JAX key, or a whole number as a seed; got {key!r}.")


def show(values: ArrayLike) -> str:
    return "[" + ", ".join(f"{x:.6g}" for x in np.ravel(values)) + "]"


def show_point(t: float, s: ArrayLike, a: ArrayLike) -> str:
    return f"t={t:.6g}, s={show(s)}, a={show(a)}"

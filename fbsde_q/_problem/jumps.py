"""Jumps and interventions, as the user states them."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from .._arrays import is_traced
from .errors import ProblemError, names_its_keywords, show
from .marks import Marks
from .product import product_of
from .sets import Box, Discrete, finite
from .tracing import as_function

Function = Callable[..., Any]
Given = Function | ArrayLike

_MOST_DATES = 2048
# The relative tolerance on the sum of a generator's row. It admits rates typed to four digits.
_ROW_SLACK = 1e-4


class Jump(eqx.Module):
    """A Poisson jump of intensity `rate(t, s, a)`, to `to(t, s, a)`, which pays `reward(t, s, a)`.

    The drift is not compensated. Where the rate is positive, each discrete coordinate of `to` must
    belong to its `Discrete` set.

    Args:
        marks: the law of a random mark: a frozen `scipy.stats` law, or `(values, probabilities)`.
            `to` and `reward` then take the mark as a fourth argument.
    """

    rate: Function
    to: Function
    reward: Function
    _marks: Marks | None

    @names_its_keywords
    def __init__(self, rate: Given, to: Given, reward: Given = 0, marks: Any = None) -> None:
        self.rate, self.to, self.reward = _functions("Jump", rate=rate, to=to, reward=reward)
        self._marks = None if marks is None else Marks.of(marks)


class Switching(eqx.Module):
    """A continuous-time Markov chain on the discrete `axis`, which is a name or an index.

    `generator[i][j]` is the rate from the i-th value of that `Discrete` set to the j-th, and each
    row sums to 0. `generator` may also be a function `(t, s, a) -> (k, k)`.
    """

    axis: int | str = eqx.field(static=True)
    generator: Function

    @names_its_keywords
    def __init__(self, axis: int | str, generator: Given) -> None:
        if not isinstance(axis, str | int | np.integer):
            raise ProblemError(f"The axis of Switching must be a name or an index; got {axis!r}.")
        self.axis = axis if isinstance(axis, str) else int(axis)
        if not callable(generator):
            rates = (
                jnp.asarray(generator) if is_traced(generator) else finite("generator", generator)
            )
            if rates.ndim != 2 or rates.shape[0] != rates.shape[1]:
                raise ProblemError(f"generator must be a square matrix; got shape {rates.shape}.")
            if not is_traced(rates):
                check_generator("generator", rates)
        (self.generator,) = _functions("Switching", generator=generator)


class Event(eqx.Module):
    """A scheduled jump: at each of `times`, the state becomes `to(t, s)` and earns `reward(t, s)`.

    The value function on such a date is the value just before the event. An event at the horizon T
    happens before `terminal` is paid.
    """

    times: tuple[float, ...] = eqx.field(static=True)
    to: Function
    reward: Function

    @names_its_keywords
    def __init__(self, times: ArrayLike, to: Given, reward: Given = 0) -> None:
        dates = np.sort(np.ravel(finite("Event times", times)))
        if not 0 < len(dates) <= _MOST_DATES or not np.diff(dates).all():
            raise ProblemError(
                f"Event times must be 1 to {_MOST_DATES} distinct dates; got {show(dates)}."
            )
        self.times = tuple(dates.tolist())
        self.to, self.reward = _functions("Event", to=to, reward=reward)


class Impulse(eqx.Module):
    """Impulse control: the option to move the state to `to(t, s)` at once, for `reward(t, s)`.

    A reward of minus infinity marks a move that is not allowed.

    Args:
        choices: a `Box` or a `Discrete`. `to` and `reward` then take the choice, of shape (k,), as
            a third argument.
    """

    to: Function
    reward: Function
    choices: Box | Discrete | None

    @names_its_keywords
    def __init__(self, to: Given, reward: Given = 0, choices: Box | Discrete | None = None) -> None:
        self.to, self.reward = _functions("Impulse", to=to, reward=reward)
        self.choices = None if choices is None else product_of("choices", choices)


class Push(eqx.Module):
    """Singular control: the option to move along `direction(t, s)`, for `reward(t, s)` per unit.

    Like the drift, `direction` has a row for each `Box` axis.
    """

    direction: Function
    reward: Function

    @names_its_keywords
    def __init__(self, direction: Given, reward: Given = 0) -> None:
        self.direction, self.reward = _functions("Push", direction=direction, reward=reward)


def listed(field: str, given: Any, kinds: Sequence[type]) -> tuple[Any, ...]:
    """Return `given`, which is a list, one object or None, as a tuple of objects of `kinds`."""
    items = () if given is None else given if isinstance(given, list | tuple) else (given,)
    for x in (x for x in items if not isinstance(x, tuple(kinds))):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise ProblemError(f"{field} must be a list of {names}; got a {type(x).__name__}.")
    return tuple(items)


def check_generator(name: str, rates: np.ndarray | Array) -> None:
    """Raise unless `rates`, of shape (..., k, k), holds generators of Markov chains."""
    rates = np.asarray(rates, float).reshape(-1, *rates.shape[-2:])
    for k, i, j in np.argwhere(rates * (1 - np.eye(rates.shape[1])) < 0)[:1]:
        raise ProblemError(f"{name} has the negative rate {rates[k, i, j]:.6g} at [{i}][{j}].")
    sums = rates.sum(axis=2)
    for k, i in np.argwhere(abs(sums) > _ROW_SLACK * abs(rates).sum(axis=2))[:1]:
        hint = " For a matrix P of chances, give rate * (P - I)." * np.allclose(sums, 1, atol=1e-3)
        raise ProblemError(f"Each row of {name} must sum to 0; row {i} has {sums[k, i]:.6g}.{hint}")


def _functions(owner: str, **given: Any) -> list[Any]:
    for name in (name for name, x in given.items() if x is None):
        raise ProblemError(f"The {name} of {owner} must be a function or a constant; got None.")
    return [as_function(f"The {name} of {owner}", x) for name, x in given.items()]

"""Wrap each function of a problem to have fixed inputs, one output shape, and errors by name."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from . import tracing
from .errors import ProblemError, not_one_of
from .jumps import Event, Impulse, Jump, Switching
from .product import Product
from .sets import Box, Discrete

Function = Callable[..., Array]
Shaped = Callable[[str, Array], Array]

_PAYOFFS = ("reward", "terminal", "stopping", "exit_value")


class Form(NamedTuple):
    function: Function
    inputs: tuple[tracing.Shape, ...]
    is_payoff: bool  # Whether `minimize=True` treats the result as a cost.


def forms_of(problem: Any) -> dict[str, Form]:
    """Return the wrapped form of each function that the problem has, by name.

    The functions of a `Jump` take (t, s, a, mark), and the functions of an intervention take (t, s,
    choice), whether or not the user's own functions take the last argument.
    """
    states, count = problem.states, len(problem.states._moving)
    rows = functools.partial(_on_moving, states, tracing.vector)
    columns = functools.partial(_on_moving, states, tracing.matrix)
    state, scalar = functools.partial(tracing.vector, states.dim), tracing.scalar
    forms: dict[str, Form] = {}

    def add(name: str, given: Any, shaped: Shaped, takes: str, **last: tracing.Shape) -> None:
        shapes = {"t": (), "s": (states.dim,), "a": (problem.actions.dim,)} | last
        arguments, is_payoff = takes.split(), name.split(".")[-1] in _PAYOFFS
        function = tracing.guarded(name, given, shaped, arguments)
        inputs = tuple(shapes[x] for x in dict.fromkeys([*arguments, *last]))
        forms[name] = Form(
            functools.partial(_called, states, function, arguments), inputs, is_payoff
        )

    own: dict[str, tuple[bool, Shaped, str, tracing.Shape]] = {
        "drift": (True, rows, "t s a", (count,)),
        "diffusion": (True, columns, "t s a", (count, 1)),
        "reward": (True, scalar, "t s a", ()),
        "terminal": (True, scalar, "s", ()),
        "discount": (callable(problem.discount), scalar, "t s a", ()),
        "stopping": (problem.stopping is not None, scalar, "t s", ()),
        "exit_value": (problem._can_exit, scalar, "t s", ()),
        "feasible": (problem.feasible is not None, tracing.truth, "t s a", ()),
        "domain": (problem.domain is not None, tracing.level, "s", ()),
    }
    for name, (has, shaped, takes, shape) in own.items():
        given = (
            None if name == "terminal" and problem.horizon == math.inf else getattr(problem, name)
        )
        zero = functools.partial(_zeros, shape)
        if has:
            add(name, zero if given is None else given, shaped, takes)

    for name, x in named_terms(problem).items():
        if isinstance(x, Switching):
            add(f"{name}.generator", x.generator, _square(switched(states, x)[0]), "t s a")
        elif isinstance(x, Jump):
            mark = () if x._marks is None else x._marks.values.shape[1:]
            takes = "t s a" if x._marks is None else "t s a mark"
            add(f"{name}.rate", x.rate, scalar, "t s a", mark=mark)
            add(f"{name}.to", x.to, state, takes, mark=mark)
            add(f"{name}.reward", x.reward, scalar, takes, mark=mark)
        elif isinstance(x, Event):
            add(f"{name}.to", x.to, state, "t s")
            add(f"{name}.reward", x.reward, scalar, "t s")
        elif isinstance(x, Impulse):
            takes, choice = ("t s", (1,)) if x.choices is None else ("t s choice", (x.choices.dim,))
            add(f"{name}.to", x.to, state, takes, choice=choice)
            add(f"{name}.reward", x.reward, scalar, takes, choice=choice)
        else:
            add(f"{name}.direction", x.direction, rows, "t s", choice=(1,))
            add(f"{name}.reward", x.reward, scalar, "t s", choice=(1,))
    return forms


def named_terms(problem: Any) -> dict[str, Any]:
    groups = ((x, getattr(problem, x)) for x in ("jumps", "interventions"))
    return {f"{field}[{k}]": x for field, group in groups for k, x in enumerate(group)}


def switched(states: Box, chain: Switching) -> tuple[Discrete, slice]:
    """Return the `Discrete` part of the states that `chain` changes, and the axes of that part."""
    names, axis = states.names or (), chain.axis
    if isinstance(axis, str) and axis not in names:
        unnamed = f"The axis of Switching is {axis!r}, but the states have no names."
        raise ProblemError(not_one_of("The axis of Switching", axis, names) if names else unnamed)
    i = names.index(axis) if isinstance(axis, str) else axis + states.dim * (axis < 0)
    for part, axes in states._spans if isinstance(states, Product) else ():
        if axes.start <= i < axes.stop and isinstance(part, Discrete):
            return part, axes
    raise ProblemError(f"The axis of Switching must be a Discrete one of {states!r}; got {axis!r}.")


def _zeros(shape: tracing.Shape, *point: Array) -> np.ndarray:
    """Return NumPy zeros. Under `jax.jit`, a JAX array could not be recognised as zero."""
    return np.zeros(shape)


def _called(states: Box, function: Function, arguments: list[str], *point: Array) -> Array:
    is_copied = isinstance(states, Product) and states._has_copies
    each = zip(arguments, point, strict=False)
    return function(*(states._snapped(x) if name == "s" and is_copied else x for name, x in each))


def _on_moving(states: Box, shaped: Callable[..., Array], name: str, value: Array) -> Array:
    """Check that `value` has a row for each continuous axis, and add zero rows for the others."""
    moving = states._moving
    if len(moving) == states.dim:
        return shaped(states.dim, name, value)
    if value.size and not moving:
        raise ProblemError(f"{name} needs a Box among the states. Only jumps move a Discrete one.")
    try:
        value = shaped(len(moving), name, value)
    except ProblemError as fault:
        raise ProblemError(f"{fault} A Discrete axis has no row.") from None
    none = jnp.zeros(value.shape[1:])
    return jnp.stack([value[moving.index(i)] if i in moving else none for i in range(states.dim)])


def _square(part: Discrete) -> Shaped:
    def shaped(name: str, value: Array) -> Array:
        if value.shape != (count := len(part.values), count):
            raise ProblemError(
                f"{name} has shape {value.shape}, but must have a row and a column for each of the "
                f"{count} values of {part!r}."
            )
        return value

    return shaped

"""The control problem, as the user states it."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from . import tracing
from .errors import ProblemError, flag, names_its_keywords, number
from .spaces import Box, Discrete

Function = Callable[..., Any]


class Problem(eqx.Module):
    """Control ds = drift dt + diffusion dW, holding each action for a time `delta`.

    The aim is the largest expected sum of discounted `reward` up to `horizon`, and `terminal`
    there. Each function takes one point, with `s` of shape (n,) and `a` of shape (m,), and is
    written with `jax.numpy`. A function that is left out is zero.

    Args:
        drift: `(t, s, a) -> (n,)`.
        diffusion: `(t, s, a) -> (n, d)`, in Ito's sense, for d independent Brownian motions.
        reward: `(t, s, a) -> ()`, a rate.
        terminal: `(s) -> ()`.
        states: the box in which answers are wanted, and what its faces do.
        actions: a `Box` or a `Discrete` set. Leave it out if there is nothing to choose.
        horizon: the final time T.
        delta: the time between decisions. The last step is short if it does not divide T.
        discount: the rate lambda in exp(-lambda t).
        minimize: read `reward` and `terminal` as costs. Results keep their sign.
    """

    drift: Function | None
    diffusion: Function | None
    reward: Function | None
    terminal: Function | None
    states: Box
    actions: Box | Discrete
    horizon: float = eqx.field(static=True)
    delta: float = eqx.field(static=True)
    discount: float | Array
    minimize: bool = eqx.field(static=True)

    @names_its_keywords
    def __init__(
        self,
        *,
        states: Box,
        horizon: float,
        delta: float,
        drift: Function | None = None,
        diffusion: Function | None = None,
        reward: Function | None = None,
        terminal: Function | None = None,
        actions: Box | Discrete | None = None,
        discount: float | Array = 0.0,
        minimize: bool = False,
    ) -> None:
        faults: list[str] = []

        def checked(check: Function, *args: Any) -> Any:
            try:
                return check(*args)
            except ProblemError as fault:
                faults.append(str(fault))

        self.drift = checked(_function, "drift", drift)
        self.diffusion = checked(_function, "diffusion", diffusion)
        self.reward = checked(_function, "reward", reward)
        self.terminal = checked(_function, "terminal", terminal)
        self.states = checked(_states, states)
        self.actions = checked(_actions, actions)
        self.horizon = checked(number, "horizon", horizon)
        self.delta = checked(number, "delta", delta)
        self.discount = checked(_discount, discount)
        self.minimize = checked(flag, "minimize", minimize)
        if self.states is not None and self.actions is not None:
            for function, inputs in clean_functions(self).values():
                checked(tracing.check, function, inputs)
        if faults:
            raise ProblemError("\n".join(faults))

    @property
    def _sign(self) -> int:
        """What turns the solver's values, which it maximises, into the user's and back."""
        return -1 if self.minimize else 1


def clean_functions(problem: Problem) -> dict[str, tuple[Function, tuple[tracing.Shape, ...]]]:
    """Each function of the problem with a clean output, and the shapes of its inputs."""
    n = problem.states.dim
    point = ((), (n,), (problem.actions.dim,))
    forms: dict[str, tuple[Function, tracing.Shape, tuple[tracing.Shape, ...]]] = {
        "drift": (functools.partial(tracing.vector, n), (n,), point),
        "diffusion": (functools.partial(tracing.matrix, n), (n, 1), point),
        "reward": (tracing.scalar, (), point),
        "terminal": (tracing.scalar, (), ((n,),)),
    }
    cleaned = {}
    for name, (shaped, zero_shape, inputs) in forms.items():
        given = getattr(problem, name)
        function = functools.partial(_constant, np.zeros(zero_shape)) if given is None else given
        cleaned[name] = (tracing.guarded(name, function, shaped), inputs)
    return cleaned


def _constant(value: Any, *point: Array) -> Any:
    return value


def _function(name: str, given: Any) -> Function | None:
    if given is None:
        return None
    if not callable(given):
        try:
            return jax.tree_util.Partial(_constant, jnp.asarray(given, dtype=float))
        except (TypeError, ValueError):
            raise ProblemError(f"{name} must be a function or a constant; got {given!r}.") from None
    # A module stays as it is, so that its arrays are leaves; a plain function becomes static.
    return jax.tree_util.Partial(given) if jax.tree_util.all_leaves([given]) else given


def _states(states: Any) -> Box:
    if not isinstance(states, Box):
        raise ProblemError(f"states must be a Box(low, high); got {states!r}.")
    return states


def _actions(actions: Any) -> Box | Discrete:
    if actions is None:
        return Discrete([0.0])
    if not isinstance(actions, Box | Discrete):
        raise ProblemError(f"actions must be a Box(low, high) or Discrete(list); got {actions!r}.")
    if isinstance(actions, Box) and set(actions.boundary) != {("open", "open")}:
        raise ProblemError("actions take no boundary: it describes what the state does.")
    return actions


def _discount(discount: Any) -> float | Array:
    if isinstance(discount, jax.core.Tracer):
        return jnp.asarray(discount)
    return number("discount", discount, zero_ok=True)

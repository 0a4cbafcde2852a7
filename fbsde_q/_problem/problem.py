"""The control problem, as the user states it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from . import tracing
from .errors import ProblemError, flag, names_its_keywords, number
from .forms import forms_of
from .jumps import Event, Impulse, Jump, Push, Switching, listed
from .product import product_of
from .sets import Box, Discrete, finite
from .tracing import as_function

Function = Callable[..., Any]
# The search for the best feasible action takes 60 times as long for each further axis.
_MOST_CONSTRAINED = 3


class Problem(eqx.Module):
    """A stochastic optimal control problem for the SDE ds = drift dt + diffusion dW.

    The control maximises the expected discounted integral of `reward` up to `horizon`, plus the
    discounted `terminal` there. Each function takes one point, with `s` of shape (n,) and `a` of
    shape (m,), and is written with `jax.numpy`. An omitted `drift`, `diffusion`, `reward`,
    `terminal` or `exit_value` is zero.

    Args:
        drift: `(t, s, a) -> (n,)`.
        diffusion: `(t, s, a) -> (n, d)`, in Ito's sense, for d independent Brownian motions.
        reward: `(t, s, a) -> ()`, the reward per unit of time.
        terminal: `(s) -> ()`, the payoff at the horizon.
        stopping: `(t, s) -> ()`, a payoff that may be taken at any decision, ending the process.
        exit_value: `(t, s) -> ()`, the payoff at an absorbing boundary or on leaving `domain`.
        feasible: `(t, s, a) -> bool`, the actions that are allowed at a decision.
        domain: `(s) -> ()`. The process ends where this function is 0 or less.
        jumps: a list of `Jump`, `Switching` and `Event`.
        interventions: a list of `Impulse` and `Push`.
        states: the `Box` in which answers are wanted, with its boundary conditions; or a `Discrete`
            set, or a list of both. `s` concatenates the parts in order. `drift` and `diffusion`
            have a row for each axis of a `Box`.
        actions: a `Box`, a `Discrete` set, or a list of both. Omit it if there is no control.
        horizon: the final time T, or `math.inf` if no function depends on the time.
        delta: the time between decisions, over which the action is held (piecewise-constant
            control). The last step is shorter if `delta` does not divide T. With None, control is
            continuous.
        discount: the rate lambda in exp(-lambda t), or a rate `(t, s, a) -> ()`.
        minimize: treat every reward and payoff as a cost. Results keep their sign.
        average: with `horizon=inf` and no discount, optimise the long-run average reward.
    """

    drift: Function | None
    diffusion: Function | None
    reward: Function | None
    terminal: Function | None
    stopping: Function | None
    exit_value: Function | None
    feasible: Function | None
    domain: Function | None
    jumps: tuple[Jump | Switching | Event, ...]
    interventions: tuple[Impulse | Push, ...]
    states: Box
    actions: Box | Discrete
    horizon: float = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)
    discount: float | Array | Function
    minimize: bool = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    @names_its_keywords
    def __init__(
        self,
        *,
        states: Box | Discrete | Sequence[Box | Discrete],
        horizon: float,
        delta: float | None,
        drift: Function | None = None,
        diffusion: Function | None = None,
        reward: Function | None = None,
        terminal: Function | None = None,
        stopping: Function | None = None,
        exit_value: Function | None = None,
        feasible: Function | None = None,
        domain: Function | None = None,
        jumps: Sequence[Jump | Switching | Event] = (),
        interventions: Sequence[Impulse | Push] = (),
        actions: Box | Discrete | Sequence[Box | Discrete] | None = None,
        discount: float | Array | Function = 0.0,
        minimize: bool = False,
        average: bool = False,
    ) -> None:
        faults: list[str] = []

        def checked(check: Function, *args: Any) -> Any:
            try:
                return check(*args)
            except ProblemError as fault:
                faults.append(str(fault))

        self.drift = checked(as_function, "drift", drift)
        self.diffusion = checked(as_function, "diffusion", diffusion)
        self.reward = checked(as_function, "reward", reward)
        self.terminal = checked(as_function, "terminal", terminal)
        self.stopping = checked(as_function, "stopping", stopping)
        self.exit_value = checked(as_function, "exit_value", exit_value)
        self.feasible = checked(as_function, "feasible", feasible, None)
        self.domain = checked(as_function, "domain", domain)
        self.jumps = checked(listed, "jumps", jumps, (Jump, Switching, Event)) or ()
        self.interventions = checked(listed, "interventions", interventions, (Impulse, Push)) or ()
        self.states = checked(_states, states)
        self.actions = checked(_actions, actions)
        is_infinite = np.array_equal(horizon, math.inf)
        self.horizon = math.inf if is_infinite else checked(number, "horizon", horizon)
        self.delta = None if delta is None else checked(number, "delta", delta)
        self.discount = checked(_discount, discount)
        self.minimize = checked(flag, "minimize", minimize)
        self.average = checked(flag, "average", average)
        if self.states is not None and self.actions is not None:
            for form in (checked(forms_of, self) or {}).values():
                checked(tracing.check, form.function, form.inputs)
            checked(_check_combination, self)
        if faults:
            raise ProblemError("\n".join(faults))

    @property
    def _sign(self) -> int:
        """The factor between the user's values and the solver's, which are always maximised."""
        return -1 if self.minimize else 1

    @property
    def _can_end(self) -> bool:
        return self.horizon != math.inf or self.stopping is not None or self._can_exit

    @property
    def _can_exit(self) -> bool:
        return bool(self.states._exits) or self.domain is not None

    @property
    def _has_decisions(self) -> bool:
        """Whether anything is chosen or checked at the decision times, so that delta matters."""
        has_choice = not isinstance(self.actions, Discrete) or len(self.actions.values) > 1
        is_checked = self.feasible is not None or self.states._is_constrained
        return has_choice or is_checked or self.stopping is not None or bool(self.interventions)

    @property
    def _has_few_axes(self) -> bool:
        """Whether each set has at most three continuous axes, as finite differences need."""
        sets = self.states, self.actions, *(getattr(x, "choices", None) for x in self.interventions)
        return all(len(x._moving) <= 3 for x in sets if isinstance(x, Box))

    @property
    def _dates(self) -> list[float]:
        return sorted({t for x in self.jumps if isinstance(x, Event) for t in x.times})


def _check_combination(problem: Problem) -> None:
    if problem.exit_value is not None and not problem._can_exit:
        raise ProblemError(
            "exit_value needs a face with boundary='absorb', and states has none; or a domain."
        )
    for date in (t for t in problem._dates if not 0 <= t <= (problem.horizon or t) < math.inf):
        raise ProblemError(
            f"The times of an Event must lie in [0, horizon], for a finite horizon; got {date:g}."
        )
    if problem.average:
        if problem._can_end or not (isinstance(problem.discount, float) and problem.discount == 0):
            raise ProblemError(
                "average=True needs horizon=inf, no discount, and nothing that ends the process: "
                "no stopping, absorbing face or domain."
            )
    elif isinstance(problem.discount, float) and problem.discount <= 0 and not problem._can_end:
        raise ProblemError(
            f"horizon=inf with discount={problem.discount:g} is not supported, as nothing ends "
            "the process. Give a discount above 0, an absorbing face, stopping, or average=True."
        )
    if problem.delta is not None and not problem.actions._is_bounded:
        raise ProblemError(f"actions must be finite unless delta=None; got {problem.actions!r}.")
    limit = (
        "boundary='constrain'"
        if problem.states._is_constrained
        else problem.feasible and "feasible"
    )
    if (
        limit
        and isinstance(problem.actions, Box)
        and len(problem.actions._moving) > _MOST_CONSTRAINED
    ):
        raise ProblemError(
            f"{limit} is not supported on a Box of more than {_MOST_CONSTRAINED} actions. Use "
            "Discrete actions, or actions that meet the constraint by construction."
        )


def _states(states: Any) -> Box:
    states = product_of("states", states)
    if not states._is_bounded:
        raise ProblemError(
            f"states must be finite: it is where answers are wanted, and the process may leave it "
            f"by an open face; got {states!r}."
        )
    return states


def _actions(actions: Any) -> Box | Discrete:
    if actions is None:
        return Discrete([0.0])
    actions = product_of("actions", actions)
    if isinstance(actions, Box) and {actions.boundary[i] for i in actions._moving} != {
        ("open",) * 2
    }:
        raise ProblemError("actions take no boundary: it describes what the state does.")
    return actions


def _discount(discount: Any) -> float | Array | Function | None:
    if callable(discount):
        return as_function("discount", discount)
    if isinstance(discount, jax.core.Tracer):
        return jnp.asarray(discount)
    rate = finite("discount", discount)
    if rate.size != 1:
        raise ProblemError(f"discount must be one number, or a function; got {discount!r}.")
    return rate.item()

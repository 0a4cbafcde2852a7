"""Check the arguments of `solve` and `solve_fixed`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ._accuracy.limits import Limits
from ._bellman.cost import default_memory
from ._bellman.plan import Plan
from ._network.dqn import DQN
from ._network.kernel_block import KernelBlock
from ._problem.errors import ProblemError, flag, not_one_of, number
from ._problem.problem import Problem
from ._representations.grid import DEGREES, Grid

METHODS = ("dqn", "grid")


@dataclasses.dataclass(frozen=True)
class Options:
    eps: float
    block: KernelBlock
    degree: int
    key: PRNGKeyArray
    limits: Limits

    @staticmethod
    def checked(
        eps: Any,
        method: Any,
        block: Any,
        representation: Any,
        key: Any,
        max_memory: Any,
        max_seconds: Any,
        progress: Any,
        throw: Any,
    ) -> "Options":
        if method not in METHODS:
            raise ProblemError(not_one_of("method", method, METHODS))
        if method == "grid" and block is not None:
            raise ProblemError("block is the network's layer, and method='grid' has no network.")
        flag("throw", throw)
        flag("progress", progress or False)
        memory = default_memory() if max_memory is None else number("max_memory", max_memory)
        seconds = (
            math.inf if max_seconds in (None, math.inf) else number("max_seconds", max_seconds)
        )
        return Options(
            number("eps", eps),
            _instance("block", block, KernelBlock, KernelBlock()),
            DEGREES[_instance("representation", representation, Grid, Grid()).decoder],
            _key(key),
            Limits(int(memory), seconds),
        )


def check_fixed(problem: Problem, plan: Any, network: Any) -> None:
    if not isinstance(plan, Plan):
        raise ProblemError(f"plan must be `sol.plan` of an earlier solve; got {plan!r}.")
    if not isinstance(network, DQN | None):
        raise ProblemError(f"network must be `sol.network` of an earlier solve; got {network!r}.")
    if (plan._states, plan._choices) != (problem.states, problem.actions):
        raise ProblemError(
            f"plan was made for states={plan._states!r} and actions={plan._choices!r}, but the "
            f"problem has {problem.states!r} and {problem.actions!r}."
        )


def _instance(field: str, given: Any, kind: type, default: Any) -> Any:
    if not isinstance(given, kind | None):
        name = type(default).__name__
        raise ProblemError(f"{field} must be an object such as fbsde_q.{name}(); got {given!r}.")
    return default if given is None else given


def _key(key: Any) -> PRNGKeyArray:
    if key is None or isinstance(key, int | np.integer):
        return jax.random.key(key or 0)
    if isinstance(key, jax.Array) and key.shape == (2,) and key.dtype == jnp.uint32:
        return jax.random.wrap_key_data(key)
    if (
        isinstance(key, jax.Array)
        and key.shape == ()
        and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    ):
        return key
    raise ProblemError(f"key must be one JAX key, or a whole number as a seed; got {key!r}.")

"""The Bellman operator B of equation 6 on whole tables, as a public object."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from ._arrays import AnyArray
from ._batching import map_product
from ._bellman.cost import check_whole
from ._bellman.feet import Feet
from ._bellman.splitting import Splitting
from ._bellman.stage import Stage
from ._bellman.sweep import iterate
from ._devices import Layout
from ._plan import Plan, check_piecewise, plan_for, plan_of, scheme_of
from ._problem import tracing
from ._problem.errors import ProblemError, names_its_keywords, number, whole_number
from ._problem.model import Model, Sparsity, model_of
from ._problem.problem import Problem
from ._problem.sets import Box, Discrete
from ._solution import Solution

Function = Callable[..., Any]


class _Tables(eqx.Module):
    """The residual and the iterates of an operator B on tables."""

    plan: eqx.AbstractVar[Plan]

    def __hash__(self) -> int:
        return id(self)  # `jax.jit` hashes the function that it is given, and arrays have no hash.

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def __call__(self, q: ArrayLike) -> Array: ...

    def residual(self, q: ArrayLike) -> Array:
        """Return J q = B q - q, which a block of the network approximates."""
        return self(q) - self._checked(q)

    def iterates(self, count: int, start: ArrayLike | None = None) -> Iterator[Array]:
        """Run value iteration: yield `start`, which is 0 by default, and then `count` iterates."""
        first = jnp.zeros(self.shape) if start is None else self._checked(start)
        steps = range(whole_number("count", count, 0))
        return itertools.accumulate(steps, lambda q, _: self(q), initial=first)

    def _checked(self, q: ArrayLike) -> Array:
        table = jnp.asarray(q, dtype=float)
        if table.shape != self.shape:
            raise ProblemError(f"q must be a table of shape {self.shape}; got {table.shape}.")
        return table

    def _sampled(self, function: Function, *leading: ArrayLike) -> Array:
        """Tabulate `function` over the `leading` arguments, the state nodes and the actions."""
        plan, count = self.plan, len(leading)
        clean = tracing.guarded("function", function, tracing.scalar, "tsa"[1 - count :])

        def at(*point: Array) -> Array:
            return clean(*point[:count], jnp.stack(point[count:-1]), point[-1])

        factors = [*leading, *plan._mesh.grid.nodes, plan.action_nodes]
        return cast(Array, map_product(at, [jnp.asarray(x, dtype=float) for x in factors]))


class Bellman(_Tables):
    """The Bellman operator B on the whole grid D_M.

    It is pure, so it works under `jax.jit`, `vmap` and `grad`.

    A table has the axes `(time, *states, action)`, at `plan.times`, `plan.nodes` and
    `plan.action_nodes`. For a problem that minimises it holds costs, and the sup is an inf.

    Args:
        plan: `sol.plan`, or `Plan.uniform(problem, cells)`.
    """

    plan: Plan
    _model: Model
    _sign: int = eqx.field(static=True)

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self._model, self._sign = model_of(problem), problem._sign
        self.plan = plan_for(problem, plan)
        check_piecewise(problem, "Bellman")
        check_whole(self._model, scheme_of(self.plan))

    @staticmethod
    @names_its_keywords
    def of_transition(
        transition: Function,
        reward: Function,
        *,
        gamma: float,
        states: Box,
        actions: Box | Discrete,
        cells: int = 100,
        decoder: str = "linear",
        probabilities: ArrayLike = (1.0,),
    ) -> "TransitionBellman":
        """Build (B Q)(s, a) = reward(s, a) + gamma E sup Q(transition(s, a), .), of Appendix E.

        Args:
            transition: `(s, a) -> (n,)`, or a row for each of the `probabilities`. A state outside
                the box counts as the nearest inside, or wraps around a periodic axis.
            cells: as for `Plan.uniform`.
            decoder: as for `Plan.uniform`.
        """
        frame = Problem(states=states, actions=actions, horizon=1, delta=1)
        plan, n = Plan.uniform(frame, cells, decoder=decoder), states.dim
        if states._exits:
            raise ProblemError("of_transition does not support boundary='absorb'.")
        odds = np.atleast_1d(np.asarray(probabilities, dtype=float))
        if odds.ndim != 1 or not (odds >= 0).all() or abs(odds.sum() - 1) > 1e-6:
            raise ProblemError(f"probabilities must be 0 or more, and sum to 1; got {odds}.")

        def outcomes(name: str, value: Array) -> Array:
            is_vector = value.size == len(odds) * n and 1 in (len(odds), n)
            if is_vector or value.shape == (len(odds), n):
                return value.reshape(len(odds), n)
            raise ProblemError(f"{name} returned shape {value.shape}, not {(len(odds), n)}.")

        def on_grid(function: Function) -> AnyArray:
            factors = [jnp.asarray(x) for x in (plan.action_nodes, *plan.nodes)]
            return map_product(lambda a, *s: function(jnp.stack(s), a), factors)

        check_whole(model_of(frame), scheme_of(plan))
        clean = tracing.guarded("transition", transition, outcomes, "sa")
        moves = on_grid(lambda s, a: clean(s, a) - s)
        feet = Feet(
            Sparsity(None, tuple(range(n)), tuple(range(n)), reads_action=True, reads_time=False),
            jnp.asarray(odds),
            dict(enumerate(jnp.moveaxis(moves, (-1, -2), (0, 1)))),
            len(odds),
            on_grid(tracing.guarded("reward", reward, tracing.scalar, "sa")),
            jnp.asarray(1 - number("gamma", gamma, zero_ok=True)),
            Layout.of(),
        )
        return TransitionBellman(plan, model_of(frame), Stage.of(feet, plan._mesh.grid))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.plan._mesh.time_grid.size, *self.plan.shape, self.plan._mesh.actions.size)

    def __call__(self, q: ArrayLike) -> Float[Array, "times *grid actions"]:
        rows = self._sign * jnp.moveaxis(self._checked(q), -1, 1)
        rows = iterate(Splitting(), self._model, scheme_of(self.plan), rows)
        return self._sign * jnp.moveaxis(rows, 1, -1)

    def encode(self, function: Function) -> Float[Array, "times *grid actions"]:
        """Apply the encoder E_M: tabulate `function(t, s, a)`, which takes one point."""
        return self._sampled(function, self.plan.times)

    def decode(self, q: ArrayLike) -> Function:
        """Apply the decoder D_M: return a function like `sol.q`, on the whole extended domain."""
        values = self._sign * self._checked(q)
        whole = plan_of(dataclasses.replace(scheme_of(self.plan), mesh=self.plan._mesh.uncropped()))
        return Solution._of(self._sign, self._model, whole, [values], None).q


class TransitionBellman(_Tables):
    """The operator that `Bellman.of_transition` returns. Its tables and functions have no time."""

    plan: Plan
    _model: Model
    _stage: Stage

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.plan.shape, self.plan._mesh.actions.size)

    def __call__(self, q: ArrayLike) -> Float[Array, "*grid actions"]:
        v, _ = self.plan._mesh.actions.sup(jnp.moveaxis(self._checked(q), -1, 0))
        return jnp.moveaxis(self._stage(v[None]), 0, -1)

    def encode(self, function: Function) -> Float[Array, "*grid actions"]:
        """Apply the encoder E_M: tabulate `function(s, a)`, which takes one point."""
        return self._sampled(function)

    def decode(self, q: ArrayLike) -> Function:
        """Apply the decoder D_M: return a function of (s, a), with the shapes of `sol.q`."""
        solution = Solution._of(1, self._model, self.plan, [self._checked(q)[None]], None)
        return Partial(solution.q, 0.0)

"""The result of a solve."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from .._bellman.plan import Plan
from .._network.dqn import DQN
from .._problem.errors import DomainError
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from .._problem.spaces import Box, Discrete
from .._problem.tracing import Traced
from . import queries
from .report import Report
from .table import Table

# Points decoded at a time. Smaller queries are padded to a power of 8, so few sizes compile.
_BATCH = 8**4


class _Opaque:
    """Carries the report through JAX's transformations, which need not look inside."""

    def __init__(self, report: Report | None) -> None:
        self.report = report


class Solution(eqx.Module):
    """Q, the value and the policy, at any state in the box.

    In each query `s` has shape (..., n), `a` has shape (..., m), and `t` broadcasts against their
    leading axes. Where n or m is 1, that last axis may be left out. A point outside the box or
    the action set raises `DomainError`, or gives NaN under `jax.jit`.

    Attributes:
        plan: the discretisation, which `solve_fixed` takes.
        network: the trained network, or None if the answers come from the grid.
    """

    plan: Plan
    network: DQN | None
    _table: Table
    _terminal: Traced
    _states: Box
    _actions: Box | Discrete
    _schedule: Schedule = eqx.field(static=True)
    _sign: int = eqx.field(static=True)
    _opaque: _Opaque = eqx.field(static=True)

    @staticmethod
    def _of(
        problem: Problem,
        terminal: Traced,
        plan: Plan,
        values: Array | np.ndarray,
        network: DQN | None,
        report: Report | None = None,
    ) -> "Solution":
        return Solution(
            plan,
            network,
            Table.of(plan, values),
            terminal,
            problem.states,
            problem.actions,
            Schedule(problem.horizon, problem.delta),
            -1 if problem.minimize else 1,
            _NO_REPORT if report is None else _Opaque(report),
        )

    def q(self, t: ArrayLike, s: ArrayLike, a: ArrayLike) -> Float[Array, "..."]:
        """The value of holding `a` for one step from (t, s), and acting best afterwards."""
        return self._query("q", t, s, a)

    def value(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "..."]:
        """The best Q over all actions."""
        return self._query("value", t, s)

    def policy(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... m"]:
        """An action with the best Q. Its true Q is within twice `error` of the best."""
        return self._query("policy", t, s)

    @property
    def times(self) -> np.ndarray:
        """The decision times."""
        return self._schedule.times

    @property
    def report(self) -> Report | None:
        """The terms of the error, the refinement history and timings. None from `solve_fixed`."""
        return self._opaque.report

    @property
    def error(self) -> float:
        """The estimate of the largest error in Q and in the value. NaN from `solve_fixed`."""
        return math.nan if self.report is None else self.report.error

    @property
    def converged(self) -> bool:
        """Whether `error` is within eps."""
        return self.report is not None and self.report.cause is None

    def __repr__(self) -> str:
        accuracy = "no error estimate"
        if self.report is not None:
            accuracy = (
                f"error={self.error:.2e} {'<=' if self.converged else '>'} eps={self.report.eps:g}"
            )
        method = "grid" if self.network is None else "dqn"
        return f"Solution({method}, {accuracy}, {len(self.times)} decision times, {self.plan!r})"

    def _query(self, kind: str, t: ArrayLike, s: ArrayLike, a: ArrayLike | None = None) -> Array:
        step, valid = queries.steps(t, self._schedule)
        s, inside = queries.points("s", s, self._states)
        a, allowed = (np.zeros(1), True) if kind != "q" else queries.points("a", a, self._actions)
        try:
            shape = np.broadcast_shapes(step.shape, s.shape[:-1], a.shape[:-1])
        except ValueError:
            raise DomainError(
                f"The leading shapes of t, s and a do not broadcast: {step.shape}, "
                f"{s.shape[:-1]} and {a.shape[:-1]}."
            ) from None
        traced = queries.is_traced(step, s, a, self._table)
        xp: Any = jnp if traced else np
        count = math.prod(shape)
        batch = min(max(count, 1) if traced else 8 ** math.ceil(math.log(count + 1, 8)), _BATCH)

        def batched(x: Any, each: tuple[int, ...]) -> Any:
            rows = xp.broadcast_to(x, (*shape, *each)).reshape(count, *each)
            rows = xp.concatenate([rows, xp.zeros((batch - count % batch, *each))])
            return rows.reshape(-1, batch, *each)[: max(-(-count // batch), 1)]

        batches = batched(step, ()), batched(s, s.shape[-1:]), batched(a, a.shape[-1:])
        answer = functools.partial(_answer, kind, self._sign, self._table, self._terminal)
        if traced:
            result = jax.lax.map(lambda batch: answer(*batch), batches)
        else:
            result = np.stack([answer(*batch) for batch in zip(*batches, strict=True)])
        each = result.shape[2:]
        result = result.reshape(-1, *each)[:count].reshape((*shape, *each))
        if not traced:
            return jax.device_put(result)
        valid = jnp.broadcast_to(valid & inside & allowed, shape)
        return jnp.where(valid.reshape((*shape, *[1] * len(each))), result, jnp.nan)


_NO_REPORT = _Opaque(None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _answer(
    kind: str, sign: int, table: Table, terminal: Traced, step: Array, s: Array, a: Array
) -> Array:
    last = len(table.values) - 1
    before = jnp.clip(jnp.floor(step), 0, last).astype(jnp.int32)
    share, q = step - before, table.by_action(before, s)

    def blended() -> Array:
        wrapped = jnp.stack([axis.wrap(s[:, i]) for i, axis in enumerate(table.axes)], axis=1)
        after = table.by_action(jnp.minimum(before + 1, last), s)
        after = jnp.where(before == last, jax.vmap(terminal)(wrapped), after)
        # At T every action is as good, so the policy stays that of the last decision.
        weight = jnp.where(before == last, 0, share) if kind == "policy" else share
        return (1 - weight) * q + weight * after

    q = jax.lax.cond((share > 0).any(), blended, lambda: q)
    if kind == "q":
        return sign * table.actions.decode(q, a.T)
    value, action = table.actions.sup(q)
    return sign * value if kind == "value" else action.T

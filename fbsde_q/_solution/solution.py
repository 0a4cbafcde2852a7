"""The result of a solve."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from .._arrays import Array, floats, is_traced, namespace
from .._bellman.plan import Plan
from .._network.dqn import DQN
from .._problem.errors import DomainError
from .._problem.model import Model
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from . import queries
from .report import Report
from .table import Table

# Points decoded at a time.
_BATCH = 2**12


class _Opaque:
    """Carries the report through JAX's transformations, which need not look inside."""

    def __init__(self, report: Report | None) -> None:
        self.report = report


# Not an equinox module, whose bound methods `jax.jit` could not hash.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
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
    _schedule: Schedule = dataclasses.field(metadata={"static": True})
    _sign: int = dataclasses.field(metadata={"static": True})
    _opaque: _Opaque = dataclasses.field(metadata={"static": True})

    @staticmethod
    def _of(
        problem: Problem,
        model: Model,
        plan: Plan,
        values: Array | np.ndarray,
        network: DQN | None,
        report: Report | None = None,
    ) -> "Solution":
        return Solution(
            plan,
            network,
            Table.of(plan, values, model.terminal),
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
        s, inside = queries.points("s", s, self.plan._states)
        a, allowed = (
            (np.zeros(1), True) if kind != "q" else queries.points("a", a, self.plan._choices)
        )
        try:
            shape = np.broadcast_shapes(step.shape, s.shape[:-1], a.shape[:-1])
        except ValueError:
            raise DomainError(
                f"The leading shapes of t, s and a do not broadcast: {step.shape}, "
                f"{s.shape[:-1]} and {a.shape[:-1]}."
            ) from None
        if is_traced(step, s, a, self._table):
            table, run = jax.tree.map(jnp.asarray, self._table), _in_a_trace
        else:
            table, run = jax.device_get(self._table), _on_the_host
        xp = namespace(table)
        rows = [
            floats(xp.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1]))
            for x in (step[..., None], s, a)
        ]
        result = run(functools.partial(table.answer, kind), rows)
        result = xp.where(
            xp.expand_dims(valid & inside & allowed, -1),
            result.reshape(*shape, result.shape[-1]),
            xp.nan,
        )
        return jax.device_put(result if kind == "policy" else self._sign * result[..., 0])


_NO_REPORT = _Opaque(None)


def _on_the_host(answer: Callable[..., Array], rows: list[np.ndarray]) -> np.ndarray:
    starts = range(0, max(len(rows[0]), 1), _BATCH)
    return np.concatenate([answer(*(x[i : i + _BATCH] for x in rows)) for i in starts])


def _in_a_trace(answer: Callable[..., Array], rows: list[Array]) -> Array:
    return jax.lax.map(lambda row: answer(*(x[None] for x in row))[0], rows, batch_size=_BATCH)

"""The result of a solve."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from .._arrays import Array, is_traced, namespace
from .._bellman.plan import Plan
from .._devices import fetch
from .._dynamics.rollout import Crowd, Pilot
from .._network.dqn import DQN
from .._problem.errors import (
    DomainError,
    ProblemError,
    flag,
    generator,
    names_its_keywords,
    number,
    whole_number,
)
from .._problem.model import Model
from .._problem.problem import Problem
from .._views.dataset import dataset_of
from .._views.plots import Plots
from .._views.slices import Along, At
from .._views.summary import html_of
from . import queries, saving, simulation
from .decoding import decoded
from .fbsde import FBSDE, sample
from .fitted import Fitted
from .pilot import pilot_of, stepper_of
from .report import Report
from .simulation import Simulation
from .table import Table

_MOST_PATHS, _MOST_SUBSTEPS = 10**8, 10**4


class Opaque:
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
    _table: Table | Fitted
    _coarser: "Solution | None"  # For continuous control, the solution on `Plan._coarser`.
    _sign: int = dataclasses.field(metadata={"static": True})
    _opaque: Opaque = dataclasses.field(metadata={"static": True})

    @staticmethod
    def _of(
        sign: int,
        model: Model,
        plan: Plan,
        values: Array | np.ndarray,
        network: DQN | None,
        report: Report | None = None,
    ) -> "Solution":
        opaque = _NO_REPORT if report is None else Opaque(report)
        return Solution(plan._on(), network, Table.of(plan, values, model), None, sign, opaque)

    def _extrapolated(self, coarser: "Solution", gain: float) -> "Solution":
        plan = dataclasses.replace(self.plan, _coarser=coarser.plan, _gain=gain)
        network = self.network and dataclasses.replace(self.network, _coarser=coarser.network)
        return dataclasses.replace(self, plan=plan, network=network, _coarser=coarser)

    def _reporting(self, report: Report) -> "Solution":
        return dataclasses.replace(self, _opaque=Opaque(report))

    def q(self, t: ArrayLike, s: ArrayLike, a: ArrayLike) -> Float[Array, "..."]:
        """The value of holding `a` for one step from (t, s), and acting best afterwards.

        eps covers feasible actions only. Under continuous control a step is no time, and Q is V.
        """
        if not self.plan._timetable.is_limit:
            return self._query("q", t, s, a, has_action=True)
        return self._query("value", t, s, a, has_action=True)

    def value(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "..."]:
        """The best Q over the feasible actions, or the stopping payoff if that is better."""
        return self._query("value", t, s)

    def policy(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... m"]:
        """A feasible action with the best Q. Its true Q is within twice `error` of the best."""
        return self._query("policy", t, s)

    def stop(self, t: ArrayLike, s: ArrayLike) -> Bool[Array, "..."]:
        """Whether to take the stopping payoff. A wrong answer loses at most `error`."""
        return self._query("stop", t, s) > 0

    def z(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... d"]:
        """Z of equation 4: the gradient of the value, times the diffusion under the policy.

        It is a derivative of the decoded Q, so eps does not bound its error.
        """
        return self._query("z", t, s)

    @names_its_keywords
    def simulate(
        self,
        s0: ArrayLike,
        paths: int = 1000,
        key: PRNGKeyArray | int = 0,
        *,
        t: float = 0.0,
        policy: Callable[..., Any] | ArrayLike | None = None,
        stop: Callable[..., Any] | bool | None = None,
        control_variate: bool = False,
        substeps: int | None = None,
        keep: int | None = None,
        until: float | None = None,
    ) -> Simulation:
        """Follow the policy from `s0` at the decision time `t`. Its mean return checks V.

        Args:
            key: a JAX key or a seed.
            policy: another policy to evaluate: `(t, s) -> a` at one point, a constant action, or
                the `policy` of another solution.
            stop: likewise, another stopping rule: `(t, s) -> bool`.
            control_variate: take the integral of Z dW off each return. That keeps the mean, and
                removes most of the variance.
            substeps: the steps of the SDE in one decision. By default, twice the plan's or more.
            keep: how many paths to record. By default all, or as many as fit in 256 MB.
            until: with `horizon=inf`, when to cut the paths off. By default, once what is left
                is about 1e-4 of the return.
        """
        plan, model, schedule = self.plan, self._table.model, self.plan._timetable.decisions
        start, first = queries.point("s0", s0, plan._states), simulation.first_decision(schedule, t)
        paths = whole_number("paths", paths, 1, _MOST_PATHS)
        substeps = (
            None if substeps is None else whole_number("substeps", substeps, 1, _MOST_SUBSTEPS)
        )
        keep = None if keep is None else whole_number("keep", keep, 0)
        until = None if until is None else number("until", until)
        if until is not None and not schedule.is_stationary:
            raise ProblemError("until is for horizon=inf. These paths run to the horizon.")
        # It is built on first use, which another policy may never come to.
        own = Pilot(lambda t, s: self._pilot.decide(t, s))
        own = self._pilot if flag("control_variate", control_variate) else own
        rules = self._borrowed(policy), self._borrowed(stop)
        pilot = simulation.overruled(own, *rules, model, plan._states.dim, plan._choices)
        crowd = Crowd(
            stepper_of(model, plan, substeps), plan._states, plan._choices.dim, start, paths
        )
        return simulation.run(
            crowd, pilot, schedule, first, plan._choices, self._sign, keep, until, generator(key)
        )

    @names_its_keywords
    def fbsde(
        self,
        s0: ArrayLike,
        *,
        paths: int = 1000,
        substeps: int = 8,
        first_action: ArrayLike | None = None,
        key: PRNGKeyArray | int = 0,
    ) -> FBSDE:
        """The state, Y and Z along sample paths that leave `s0` at time 0 under the policy.

        Args:
            substeps: the Euler steps between two decisions. Each costs about one sweep.
            first_action: an action to hold first, so that Y starts at Q(0, s0, first_action).
        """
        start, action = queries.point("s0", s0, self.plan._states), first_action
        if action is not None:
            action = queries.point("first_action", action, self.plan._choices)
        counts = whole_number("paths", paths, 1), whole_number("substeps", substeps, 1)
        solved = self._table.model, self.plan, self.network, self._sign
        return sample(*solved, start, action, *counts, generator(key))

    @property
    def plot(self) -> Plots:
        """`plot()` draws an overview. It also has `value`, `policy`, `stopping` and `error`."""
        return Plots(self)

    @names_its_keywords
    def to_xarray(
        self, points: int | Sequence[int] | None = None, *, along: Along = None, at: At = None
    ) -> Any:
        """An `xarray.Dataset` of the value and the policy, at the covered times on an even grid.

        It also has `stop` if there is stopping, and `q` for unconstrained `Discrete` actions.

        Args:
            points: how many on every axis, or a list. By default up to 201, and a million in all.
            along: the states to vary, by index or by name. By default all.
            at: where the others stand, as for a plot.
        """
        return dataset_of(self, points, along, at)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `load` opens. If that fails, an earlier file stays whole."""
        parts = [self] if self._coarser is None else [self, self._coarser]
        tables = [dataclasses.replace(x._table_on_the_host, model=None) for x in parts]  # type: ignore[arg-type]
        about = self._sign, self.plan, self.network, self.report, self._table.model
        saving.save(path, saving.Saved(*about, tables))

    @property
    def times(self) -> np.ndarray:
        """The decision times. With `horizon=inf` just 0; with `delta=None`, the covered ones."""
        timetable = self.plan._timetable
        return (
            np.array(timetable.listed)
            if timetable.is_limit and timetable.listed
            else timetable.decisions.times
        )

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
            verdict = "" if self.converged else "NOT converged, "
            accuracy = f"{verdict}error={self.error:.2e}, eps={self.report.eps:g}"
        method = "grid" if self.network is None else "dqn"
        return f"Solution({method}, {accuracy}, {self.plan!r})"

    def _repr_html_(self) -> str:
        return html_of(self)

    @functools.cached_property
    def _pilot(self) -> Pilot:
        if isinstance(self._table, Fitted):
            return self._table.pilot(self.plan._timetable)
        return pilot_of(self._table.model, self.plan, self.network)

    def _borrowed(self, rule: Any) -> Any:
        """The rule of a solution reaches past its box, where a query would not."""
        owner = getattr(rule, "__self__", None)
        if not isinstance(owner, Solution):
            return rule
        ours, theirs = (
            (x._states.dim, x._choices.dim, x._timetable.decisions) for x in (self.plan, owner.plan)
        )
        if ours != theirs:
            raise ProblemError(
                "The rule of another solution needs the same numbers of states and actions, the "
                "same horizon and the same delta."
            )
        return owner._pilot

    @functools.cached_property
    def _table_on_the_host(self) -> Table | Fitted:
        values = self._table.values
        if isinstance(values, jax.Array) and not values.is_fully_addressable:
            # A row at a time, so that no device ever holds the whole.
            values = np.stack([fetch(values[row]) for row in range(len(values))])
        return fetch(dataclasses.replace(self._table, values=values))

    def _query(
        self,
        answer: str,
        t: ArrayLike,
        s: ArrayLike,
        a: ArrayLike | None = None,
        has_action: bool = False,
    ) -> Array:
        t, valid = queries.times(t, self.plan._timetable, isinstance(self._table, Table))
        s, inside = queries.points("s", s, self.plan._states)
        a, allowed = (
            queries.points("a", a, self.plan._choices) if has_action else (np.zeros(1), True)
        )
        try:
            shape = np.broadcast_shapes(t.shape, s.shape[:-1], a.shape[:-1])
        except ValueError:
            raise DomainError(
                f"The leading shapes of t, s and a do not broadcast: {t.shape}, "
                f"{s.shape[:-1]} and {a.shape[:-1]}."
            ) from None
        result = self._decoded(answer, shape, t, s, a)
        xp, feasible = namespace(result), self._table.model.feasible
        if answer == "value" and self._coarser is not None:
            result = result + self.plan._gain * (
                result - self._coarser._decoded(answer, shape, t, s, a)
            )
            if self._table.model.stopping is not None:
                result = xp.maximum(result, self._decoded("payoff", shape, t, s, a))
        if has_action and feasible is not None and xp is np:
            queries.warn_if_infeasible(self._decoded("allowed", shape, t, s, a))
        result = xp.where(xp.expand_dims(valid & inside & allowed, -1), result, xp.nan)
        result = result if answer in ("policy", "stop") else self._sign * result
        return jax.device_put(result if answer in ("policy", "z") else result[..., 0])

    def _decoded(self, answer: str, shape: tuple[int, ...], t: Array, s: Array, a: Array) -> Array:
        table = self._table if is_traced(t, s, a, self._table) else self._table_on_the_host
        return decoded(table, self.plan._timetable, answer, shape, t, s, a)


_NO_REPORT = Opaque(None)


@names_its_keywords
def load(path: str | os.PathLike[str], problem: Problem | None = None) -> Solution:
    """Open what `Solution.save` wrote. It answers as the original did.

    Args:
        problem: if given, it is checked against the file, and stands in for the stored functions.

    Raises:
        StorageError: the file is missing, damaged or of a newer format, or of another problem.
    """
    saved = saving.load(path, problem)
    plan, network, coarser = saved.plan, saved.network, None
    table, *rest = (dataclasses.replace(x, model=saved.model) for x in saved.tables)
    if plan._coarser is not None:
        coarse = plan._coarser, network and network._coarser, rest[0]
        coarser = Solution(*coarse, None, saved.sign, _NO_REPORT)
    return Solution(plan, network, table, coarser, saved.sign, Opaque(saved.report))

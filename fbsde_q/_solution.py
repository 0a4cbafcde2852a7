"""The result of a solve."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from ._arrays import AnyArray, floats, is_traced, rounding
from ._devices import fetch
from ._error.scope import ErrorTable
from ._hjb.time_stepping import differences_of
from ._io import functions, solutions
from ._io.schema import Saved
from ._network.dqn import DQN
from ._plan import Plan
from ._problem.errors import ProblemError, flag, generator, names_its_keywords, number, whole_number
from ._problem.model import Model
from ._results import queries, simulation
from ._results.distribution import Distribution, distribution_of
from ._results.fbsde import FBSDE, sample
from ._results.fitted import Fitted
from ._results.policy import rule_of, stepper_of
from ._results.queries import Points, answered
from ._results.report import Report
from ._results.simulation import Simulation
from ._results.table import table_of, values_of
from ._results.value_function import ValueFunction
from ._sde.paths import PathBatch, Policy
from ._views.dataset import dataset_of
from ._views.plots import Plots
from ._views.slices import Along, At
from ._views.summary import html_of

_MOST_PATHS, _MOST_SUBSTEPS = 10**8, 10**4


class Opaque:
    """A wrapper that carries the report through JAX transformations as static data.

    `train` returns the network, if its training was put off until first use. `fingerprint`
    identifies the problem, if the solution was loaded from a file.
    """

    def __init__(
        self,
        report: Report | None,
        train: Callable[[], DQN] | None = None,
        errors: ErrorTable | None = None,
        fingerprint: solutions.Fingerprint | None = None,
    ) -> None:
        self.report, self.train, self.errors, self.fingerprint = report, train, errors, fingerprint
        self.network: DQN | None = None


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
    """

    plan: Plan
    _network: DQN | None
    _table: ValueFunction
    _sign: int = dataclasses.field(metadata={"static": True})
    _opaque: Opaque = dataclasses.field(metadata={"static": True})

    @staticmethod
    def _of(
        sign: int,
        model: Model,
        plan: Plan,
        values: Sequence[Any],
        network: DQN | None,
        opaque: Opaque | None = None,
    ) -> "Solution":
        return Solution(plan, network, table_of(model, plan, values), sign, opaque or _NO_REPORT)

    def q(self, t: ArrayLike, s: ArrayLike, a: ArrayLike) -> Float[Array, "..."]:
        """Return Q: the value of holding `a` for one step from (t, s), then acting optimally.

        eps covers feasible actions only. Under continuous control a step takes no time, so Q is V.
        """
        answer = "value" if self.plan._mesh.time_grid.is_limit else "q"
        return self._query(answer, t, s, a, has_action=True)

    def value(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "..."]:
        """Return V: the best Q over the feasible actions, or the stopping payoff if better."""
        return self._query("value", t, s)

    def policy(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... m"]:
        """Return a feasible action with the best Q. Its true Q is within 2 `error` of the best."""
        return self._query("policy", t, s)

    def stop(self, t: ArrayLike, s: ArrayLike) -> Bool[Array, "..."]:
        """Return whether to take the stopping payoff. A wrong answer loses at most `error`."""
        return self._query("stop", t, s) > 0

    def intervene(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... n"]:
        """Return the state after the best intervention, or `s` where waiting is best.

        That state may lie past an open boundary of the box, and another intervention may be best
        from there. At T, the result is that of the last moment before T.
        """
        return self._query("intervene" if self._table.model.interventions else _state, t, s)

    def gradient(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... n"]:
        """Return the gradient of the value in the state. eps does not bound its error."""
        return self._query("gradient", t, s)

    def hessian(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... n n"]:
        """Return the Hessian of the value in the state. eps does not bound its error."""
        flat, n = self._query("hessian", t, s), self.plan._mesh.states.dim
        return flat.reshape(*flat.shape[:-1], n, n)

    def z(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "... d"]:
        """Return the BSDE's Z: the gradient of the value, times the diffusion under the policy.

        This is Z of the paper's equation 4. It is a derivative of the interpolated Q, so eps does
        not bound its error.
        """
        return self._query("z", t, s)

    def error_at(self, t: ArrayLike, s: ArrayLike) -> Float[Array, "..."]:
        """Return the error estimate at (t, s). Where eps holds, it is at most `error`.

        It varies from point to point on a `Grid`, unless delta was halved. Otherwise it is `error`.
        """
        mesh, table = self.plan._mesh, self._opaque.errors
        t, valid = queries.times(t, mesh.time_grid, stacklevel=3)
        s, inside = queries.points("s", s, mesh.states)

        def estimate(table: ErrorTable | None, at: Points) -> AnyArray:
            return (
                0 * at.s[:, :1] + self.error * (1 - rounding())
                if table is None
                else table.at(at.t, at.s)
            )

        errors = floats(answered(table, estimate, Points(t, s, np.zeros(1))))[..., 0]
        return jnp.where(valid & inside, errors, jnp.nan)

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
        """Simulate the policy from `s0` at the decision time `t`. The mean return checks V.

        With `delta=None` any `t` will do, and each action is held for `plan.delta`.

        Args:
            s0: one state, or many, of shape (..., n).
            paths: the number of paths from each state.
            key: a JAX key or a seed.
            policy: another policy to evaluate: `(t, s) -> a` at one point, a constant action, or
                the `policy` of another solution.
            stop: likewise, another stopping rule: `(t, s) -> bool`.
            control_variate: subtract the integral of Z dW from each return. That keeps the mean,
                and removes most of the variance.
            substeps: the steps of the SDE in one decision. By default, twice the plan's or more.
            keep: how many paths to record. By default all, or as many as fit in 256 MB.
            until: with `horizon=inf`, when to cut the paths off. By default, once what is left
                is about 1e-4 of the return; with `average=True`, after many crossings of the box.
        """
        functions.require(model := self._table.model)
        mesh = self.plan._mesh
        start, schedule = queries.points("s0", s0, mesh.states)[0], mesh.time_grid.decisions
        if not start.size:
            raise ProblemError(f"s0 must hold one state or more; got shape {start.shape}.")
        start = np.ravel(start) if start.size == mesh.states.dim else np.asarray(start)
        if mesh.time_grid.is_limit and not isinstance(self._table, Fitted):
            schedule = simulation.starting_at(schedule, t)
        first = simulation.first_decision(schedule, t)
        paths = whole_number("paths", paths, 1, _MOST_PATHS * mesh.states.dim // start.size)
        if substeps is not None:
            substeps = whole_number("substeps", substeps, 1, _MOST_SUBSTEPS)
        keep = None if keep is None else whole_number("keep", keep, 0)
        until = None if until is None else number("until", until)
        if until is not None and not schedule.is_stationary:
            raise ProblemError("until is for horizon=inf. These paths run to the horizon.")
        if model.is_average and until is None and (differences := differences_of(self.plan)):
            until = simulation.long_run(schedule, float(differences.settings.speed))
        # `_rule` is built on first use, so simulating another policy may never build it.
        own = Policy(lambda t, s: self._rule.decide(t, s))
        if model.interventions:
            own = own._replace(intervene=self._rule.intervene)
        own = self._rule if flag("control_variate", control_variate) else own
        rules = self._borrowed(policy), self._borrowed(stop)
        rule = simulation.overruled(own, *rules, model, mesh.states.dim, mesh.choices)
        stepper, rng = stepper_of(model, self.plan, substeps), generator(key)
        batch = PathBatch(stepper, mesh.states, mesh.choices.dim, start, paths)
        sign = self._sign
        return simulation.run(batch, rule, schedule, first, mesh.choices, sign, keep, until, rng)

    @names_its_keywords
    def distribution(
        self,
        t: float | None = None,
        start: "ArrayLike | Distribution | None" = None,
        *,
        rtol: float = 0.02,
    ) -> Distribution:
        """Compute the law of the state under the policy, by the transpose of the solver's step.

        The grid is refined until the means and the variances settle. eps does not bound its error.

        Args:
            t: a time. With `horizon=inf`, leave it out for the stationary law.
            start: the state at time 0, or a distribution. The stationary law needs no start, unless
                there are several such laws. By default it starts evenly from the nodes of the box.
            rtol: the relative error allowed in each mean and variance. A warning says if no
                affordable grid meets it.
        """
        functions.require(model := self._table.model)
        return distribution_of(model, self.plan, t, start, rtol, lambda: self._rule)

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
        """Sample the state, Y and Z along paths that leave `s0` at time 0 under the policy.

        Args:
            substeps: the Euler steps between two decisions. Each costs about one sweep.
            first_action: an action to hold first, so that Y starts at Q(0, s0, first_action).
        """
        functions.require(self._table.model)
        start, action = queries.point("s0", s0, self.plan._mesh.states), first_action
        if action is not None:
            action = queries.point("first_action", action, self.plan._mesh.choices)
        counts = whole_number("paths", paths, 1), whole_number("substeps", substeps, 1)
        solved = self._table.model, self.plan, self._network, self._sign
        return sample(*solved, start, action, *counts, generator(key))

    @property
    def plot(self) -> Plots:
        """The plots of the solution. `plot()` draws an overview.

        Its methods `value`, `policy`, `stopping`, `intervention` and `error` draw one plot each.
        """
        return Plots(self)

    @names_its_keywords
    def to_xarray(
        self, points: int | Sequence[int] | None = None, *, along: Along = None, at: At = None
    ) -> Any:
        """Return an `xarray.Dataset` of the value and policy at the covered times, on an even grid.

        It also has `stop` if there is stopping, and `q` for unconstrained `Discrete` actions.

        Args:
            points: the number of points on every axis, or a list with one for each. By default up
                to 201, and a million in all.
            along: the states to vary, by index or by name. By default all.
            at: the values of the other states, as for a plot.
        """
        return dataset_of(self, points, along, at)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `load` opens. If writing fails, an existing file stays intact."""
        solutions.save(path, self._body)

    @property
    def times(self) -> np.ndarray:
        """The decision times. With `horizon=inf` just 0; with `delta=None`, the covered ones."""
        time_grid = self.plan._mesh.time_grid
        if time_grid.is_limit and time_grid.listed:
            return np.array(time_grid.listed)
        return time_grid.decisions.times

    @property
    def network(self) -> DQN | None:
        """The trained network, or None with `method="grid"`.

        With `delta=None` and no `method`, the answers come from finite differences. The network is
        then trained on first use, to the same eps. It uses piecewise-constant control, so there is
        no network for an unbounded box of actions, `times="all"` with a finite horizon,
        `interventions`, a `domain`, `average=True` or the boundary `"constrain"`.
        """
        lazy = self._opaque
        if lazy.train is not None and lazy.network is None:
            lazy.network = lazy.train()
        return self._network or lazy.network

    @property
    def report(self) -> Report | None:
        """The terms of the error, the refinement history and timings. None from `solve_fixed`."""
        return self._opaque.report

    @property
    def error(self) -> float:
        """The estimate of the largest error in Q and in the value. NaN from `solve_fixed`."""
        return math.nan if self.report is None else self.report.error

    @property
    def gain(self) -> Float[Array, ""]:
        """With `average=True`, the long-run mean reward, within `error`.

        `value` is then the relative value, which is 0 at the lowest corner of the box.
        """
        if not self._table.model.is_average:
            raise ProblemError("gain is the long-run mean reward of a problem with average=True.")
        table = self._table if is_traced(self._table) else self._table_on_the_host
        return jax.device_put(floats(self._sign * table.gain))  # type: ignore[attr-defined]

    @property
    def converged(self) -> bool:
        """Whether `error` is within eps."""
        return self.report is not None and self.report.cause is None

    def __repr__(self) -> str:
        accuracy = "no error estimate"
        if self.report is not None:
            verdict = "" if self.converged else "NOT converged, "
            accuracy = f"{verdict}error={self.error:.2e}, eps={self.report.eps:g}"
        method = "grid" if self._network is None else "dqn"
        return f"Solution({method}, {accuracy}, {self.plan!r})"

    def _repr_html_(self) -> str:
        return html_of(self)

    def __copy__(self) -> "Solution":
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: Any) -> "Solution":
        return dataclasses.replace(self)  # All that it holds is immutable.

    @property
    def _body(self) -> bytes:
        """The body of the file that `save` writes."""
        values, lazy = values_of(self._table_on_the_host), self._opaque
        about = self._sign, self.plan, self._network or lazy.network, self.report, self._table.model
        saved = Saved(*about, values, lazy.train is not None, lazy.errors)
        return solutions.dumped(saved, lazy.fingerprint)

    @functools.cached_property
    def _rule(self) -> Policy:
        return rule_of(self._table, self.plan, self._network)

    def _borrowed(self, rule: Any) -> Any:
        """Replace a solution's `policy` or `stop` method by its rule, which works past the box."""
        owner = getattr(rule, "__self__", None)
        if not isinstance(owner, Solution):
            return rule
        mesh, other = self.plan._mesh, owner.plan._mesh
        # The policy of finite differences holds at any time.
        is_timed = owner.plan._differences is None
        ours, theirs = (
            (
                x.states.dim,
                x.choices.dim,
                x.time_grid.decisions if is_timed else x.time_grid.decisions.horizon,
            )
            for x in (mesh, other)
        )
        if ours != theirs:
            raise ProblemError(
                "The rule of another solution needs the same numbers of states and actions, the "
                "same horizon and the same delta."
            )
        return owner._rule

    @functools.cached_property
    def _table_on_the_host(self) -> ValueFunction:
        def whole(x: Any) -> Any:
            """Fetch an array spread over processes by time index, so no device holds it all."""
            is_spread = isinstance(x, jax.Array) and not x.is_fully_addressable and x.ndim > 2
            return np.stack([fetch(x[row]) for row in range(len(x))]) if is_spread else x

        return fetch(jax.tree.map(whole, self._table))

    def _query(
        self,
        answer: str | Callable[..., AnyArray],
        t: ArrayLike,
        s: ArrayLike,
        a: ArrayLike | None = None,
        has_action: bool = False,
    ) -> Array:
        t, valid = queries.times(t, self.plan._mesh.time_grid, not isinstance(self._table, Fitted))
        s, inside = queries.points("s", s, self.plan._mesh.states)
        a, allowed = (
            queries.points("a", a, self.plan._mesh.choices) if has_action else (np.zeros(1), True)
        )
        at, feasible = Points(t, s, a), self._table.model.feasible
        if is_traced(at, self._table):
            is_valid = jnp.expand_dims(valid & inside & allowed, -1)
            result = jnp.where(is_valid, answered(self._table, answer, at), jnp.nan)
        else:
            result = floats(answered(self._table_on_the_host, answer, at))
            if has_action and feasible is not None:
                queries.warn_if_infeasible(self._table_on_the_host, at)
        result = (
            result if answer in ("policy", "stop", "intervene", _state) else self._sign * result
        )
        return jax.device_put(result[..., 0] if answer in ("q", "value", "stop") else result)


def _state(table: ValueFunction, at: Points) -> AnyArray:
    return at.s


_NO_REPORT = Opaque(None)

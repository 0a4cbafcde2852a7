"""Monte Carlo evaluation of a policy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._batching import map_rows
from .._problem import tracing
from .._problem.errors import ProblemError, names_its_keywords, number, show_point
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._problem.sets import Box, Discrete
from .._sde.paths import BATCH, Actions, PathBatch, Policy, States
from .._views import plots
from . import queries

# The bytes that the recorded paths may take, unless `keep` says how many to record.
_MOST_RECORDED = 2**28
# With an infinite horizon: the fraction of a return that may be cut off, and the limit on
# decisions.
_TAIL = 1e-4
_MOST_DECISIONS = 10**5
# A long-run average is simulated for this many crossing times of the box, or this many decisions if
# that is shorter.
_CROSSINGS, _MOST_AVERAGED = 64, 2**14


@dataclasses.dataclass(frozen=True, repr=False)
class Simulation:
    """Simulated paths, recorded at the decision times.

    A path that has ended keeps its last state and action. If the starts have shape (..., n), then
    `mean`, `stderr` and every array except `times` have the same leading axes.

    Attributes:
        times: of shape (steps + 1,).
        states: of shape (kept, steps + 1, n), for the first `kept` paths.
        actions: of shape (kept, steps, m). Each is held from its time to the next.
        returns: of shape (paths,): what each path earned, discounted, in the problem's own sign.
            With `average=True`, it is divided by the simulated time.
        ends: of shape (paths,): when each path stopped, left the box, or reached the last time.
    """

    times: Float[np.ndarray, " steps+1"]
    states: Float[np.ndarray, "... kept steps+1 n"]
    actions: Float[np.ndarray, "... kept steps m"]
    returns: Float[np.ndarray, "... paths"]
    ends: Float[np.ndarray, "... paths"]
    _box: Box
    _choices: Box | Discrete

    @property
    def mean(self) -> Any:
        """The mean return, which estimates the value of the policy at the start."""
        return _plain(self.returns.mean(axis=-1))

    @property
    def stderr(self) -> Any:
        """The standard error of `mean`. It is NaN for one path."""
        count = self.returns.shape[-1]
        return _plain(self.returns.std(axis=-1) / math.sqrt(count - 1 or math.nan))

    @names_its_keywords
    def plot(self, state: int | str = 0, *, paths: int = 30, ax: Any = None) -> Any:
        """Plot one state or action along the first `paths` paths, and return the axes.

        `state` is the index or name of a state, or the name of an action.
        """
        return plots.sample_paths(self, state, paths, ax)

    def __repr__(self) -> str:
        paths, kept = self.returns.shape[-1], self.states.shape[-3]
        mean, stderr = (
            np.array2string(np.asarray(x), formatter={"float": form.format}, threshold=8)
            for x, form in ((self.mean, "{:.6g}"), (self.stderr, "{:.2g}"))
        )
        return (
            f"Simulation(mean={mean}, stderr={stderr}, {paths:,} paths"
            f"{f' of which {kept:,} kept' * (kept < paths)}, {len(self.times) - 1} steps)"
        )


def _plain(x: np.ndarray) -> Any:
    return x if x.ndim else float(x)


def run(
    batch: PathBatch,
    policy: Policy,
    schedule: Schedule,
    first: int,
    choices: Box | Discrete,
    sign: int,
    keep: int | None,
    until: float | None,
    rng: np.random.Generator,
) -> Simulation:
    starts = math.prod(batch.shape)
    kept = len(batch.s) if keep is None else keep * starts
    times, states = [float(schedule.times[first])], [batch.s[:kept].copy()]
    actions: list[np.ndarray] = []
    for t, duration in schedule.intervals(first):
        before = batch.returns.copy()
        batch.step(policy, t, duration, rng)
        each = len(states) * (batch.s[0].nbytes + batch.a[0].nbytes)
        while keep is None and kept * each > _MOST_RECORDED and kept > starts:
            kept = kept // starts // 2 * starts
            states, actions = ([x[:kept].copy() for x in record] for record in (states, actions))
        times.append(t + duration)
        states.append(batch.s[:kept].copy())
        actions.append(batch.a[:kept].copy())
        if schedule.is_stationary and _is_over(batch, before, times, until):
            break
    batch.finish(policy, times[-1])
    if batch.model.is_average:
        batch.returns /= times[-1]

    def by_start(x: np.ndarray) -> np.ndarray:
        by_path = x.reshape(len(x) // starts, *batch.shape, *x.shape[1:])
        return np.moveaxis(by_path, 0, len(batch.shape))

    paths = by_start(np.stack(states, axis=1)), by_start(np.stack(actions, axis=1))
    totals = by_start(sign * batch.returns), by_start(batch.ends)
    return Simulation(np.array(times), *paths, *totals, batch.box, choices)


def long_run(schedule: Schedule, speed: float) -> float:
    return min(_CROSSINGS / speed, _MOST_AVERAGED * schedule.delta)


def starting_at(schedule: Schedule, t: Any) -> Schedule:
    """Return a schedule with the same delta and horizon whose first decision is at `t`."""
    if (t := number("t", t, zero_ok=True)) >= schedule.horizon:
        raise ProblemError(f"t must be before the horizon, {schedule.horizon:g}; got {t:g}.")
    left = Schedule.of(schedule.horizon - t, schedule.delta)
    return dataclasses.replace(left, horizon=schedule.horizon)


def first_decision(schedule: Schedule, t: Any) -> int:
    t = number("t", t, zero_ok=True)
    k = int(np.abs(schedule.times - t).argmin())
    if not (schedule.is_stationary or abs(schedule.times[k] - t) < 1e-4 * schedule.delta):
        raise ProblemError(
            f"t must be a decision time, such as {schedule.times[k]:.6g}; got {t:g}."
        )
    return k


def _is_over(batch: PathBatch, before: np.ndarray, times: list[float], until: float | None) -> bool:
    if until is not None:
        return times[-1] >= until * (1 - 1e-9)
    if len(times) > _MOST_DECISIONS:
        raise ProblemError(
            f"The paths still matter after {_MOST_DECISIONS:,} decisions. Say with until= at what "
            "time to cut them off."
        )
    # Rewards may grow as the discount shrinks, so the last gains must be small too.
    to_come = np.abs(batch.returns - before).mean() * len(times) / -math.log(_TAIL)
    has_faded = batch.factors[batch.going].sum() <= _TAIL * len(before)
    return not batch.going.size or (has_faded and to_come <= _TAIL * np.abs(batch.returns).mean())


def overruled(
    own: Policy, policy: Any, stop: Any, model: Model, n: int, choices: Box | Discrete
) -> Policy:
    """Return the policy `own`, overridden by the user's `policy` and `stop` where given.

    Each of the two is a function of one point (t, s), a `Policy`, or None.
    """
    if stop is not None and model.stopping is None:
        raise ProblemError("stop needs a problem with a stopping payoff.")
    acting = _rule("policy", policy, functools.partial(tracing.vector, choices.dim), n, 0)
    stopping = _rule("stop", stop, tracing.truth, n, 1)

    def decide(t: float, s: States) -> tuple[Actions, Any]:
        needs_own = acting is None or (stopping is None and model.stopping is not None)
        a, stops = own.decide(t, s) if needs_own else (s, np.zeros(len(s), bool))
        a = a if acting is None else acting(t, s)
        stops = stops if stopping is None else stopping(t, s) > 0
        if acting is not None:
            _check_actions(model, choices, t, s[~stops], a[~stops])
        return a, stops

    return own._replace(decide=decide)


def _rule(
    name: str, given: Any, shaped: Callable[..., Any], n: int, part: int
) -> Callable[[float, States], Any] | None:
    if isinstance(given, Policy):
        return lambda t, s: given.decide(t, s)[part]
    function = tracing.as_function(name, given, None)
    if function is None:
        return None
    traced = tracing.trace(tracing.guarded(name, function, shaped, "ts"), ((), (n,)))
    return lambda t, s: map_rows(traced, floats(np.full(len(s), t)), s, batch=BATCH)


def _check_actions(model: Model, choices: Box | Discrete, t: float, s: States, a: Actions) -> None:
    faults = {f"is outside {choices!r}": ~queries.within(a, choices)}
    if model.feasible is not None:
        times = floats(np.full(len(s), t))
        faults["is not feasible"] = map_rows(model.feasible, times, s, a, batch=BATCH) == 0
    for fault, is_faulty in faults.items():
        for k in np.flatnonzero(is_faulty)[:1]:
            raise ProblemError(f"The action of policy {fault}, at {show_point(t, s[k], a[k])}.")

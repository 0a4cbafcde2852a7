"""A backward sweep that carries an estimate of its own error.

Appendix C bounds the error of a layer by the discounted error of the one before, plus the layer's
own defect. The same recursion runs here at each node instead of in the sup norm: errors pass
through the very stages that the values do, so a defect counts only where the process can meet it.
Each source of error has a channel of its own, which tells the planner what to refine.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import Array, floats, namespace
from .._bellman.cost import placed, rounds
from .._bellman.decision import Decision, feasible_nodes
from .._bellman.landings import Held
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.sweep import Backups, crop, empty_table
from .._bellman.timetable import Row
from .._devices import Aside, fetch, side_thread
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._representations.grid import resample
from .endless import endless_errors
from .judge import Judge, Marks
from .scouts import Guide
from .transport import Errors, Tracked, TrackedStage, absorb

# From this many nodes on, NumPy leaves Python's lock free for long enough to use a second core.
_WORTH_A_THREAD = 5 * 10**4


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host. Its lists have an entry for each row of the table."""

    plan: Plan
    table: Float[np.ndarray, "rows *box actions"]
    terminal: Float[np.ndarray, "*grid"]  # g, or the stationary V.
    values: list[Float[np.ndarray, "*grid"]]
    policies: list[Float[np.ndarray, "m *grid"]]
    marks: Marks  # With the row as the first axis.
    unsettled: float | None  # With an infinite horizon, what the iterations left undone.

    @property
    def error(self) -> float:
        return float(self.marks.error.max())

    @property
    def guide(self) -> Guide:
        middles = [(x[1:] + x[:-1]) / 2 for x in map(np.asarray, self.plan.nodes)]
        # With no horizon, far values would raise the stake, and the stake the distance.
        is_endless = self.plan._is_stationary
        return Guide(
            np.array([axis.edges[[0, -1]] for axis in self.plan._axes]).T,
            2 * np.abs(self.table).max() if is_endless else np.ptp(self.marks.extremes),
            lambda row, s: np.stack(
                [a[*map(np.searchsorted, middles, s)] for a in self.policies[row]]
            ),
            lambda row, s: self.values[row][*map(np.searchsorted, middles, s)],
        )


def estimate(
    model: Model,
    plan: Plan,
    importance: Sequence[np.ndarray],
    tick: Callable[[], object],
    earlier: Estimate | None = None,
    tolerance: float = 0.0,
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box.

    A stationary V starts from the `earlier` one, and may keep a relative residual of `tolerance`.
    """
    timetable, table, values, policies, marks = plan._timetable, empty_table(plan), [], [], []
    steps, unsettled = _Steps(model, plan, importance), None
    plain, guess = steps.plain, None
    if earlier is not None and plan._is_stationary:
        guess = floats(resample(earlier.terminal, earlier.plan._axes, plan._axes))
    terminal = fetch(plain.start(guess, tick, tolerance))
    v = g = placed(model, plan, Tracked.exact(terminal))
    with side_thread(namespace(g) is np and plan.size > _WORTH_A_THREAD) as aside:
        for index in reversed(range(timetable.size)):
            row = timetable.row(index)
            v = v if row.depth else g
            step = steps(v, row, aside)
            errors, value = step.errors, step.decision.value(steps.plan)
            pass_on = functools.partial(steps.pass_on, step)
            if plan._is_stationary and np.isfinite(fetch(value)).all():
                errors, unsettled = endless_errors(
                    plain, terminal, step.decision, errors, pass_on, importance, tick
                )
            marks.append(aside(steps.judge.mark, v.u, step.q, errors, step.wanted, step.profiles))
            v = Tracked(value[None], pass_on(errors)[:, None], namespace(value).zeros_like(v.u))
            table[index] = fetch(crop(plan, step.q))
            values.append(fetch(value))
            policies.append(fetch(step.decision.choice.policy))
            tick()
    found = zip(fetch([mark() for mark in marks[::-1]]), timetable.judged, strict=True)
    asked = [mark if judged else mark.unasked() for mark, judged in found]
    stacked = jax.tree.map(lambda *steps: np.stack(steps), *asked)
    return Estimate(plan, table, terminal, values[::-1], policies[::-1], stacked, unsettled)


class _Step(NamedTuple):
    q: Held
    errors: Errors
    profiles: list[Array]
    decision: Decision
    allowed: Held | None  # The feasible nodes, if not all are.
    wanted: Held | None  # The nodes whose error counts, if not all do.


class _Steps:
    """A Bellman step with its errors, beside rivals that have more sub-steps or quadrature."""

    def __init__(self, model: Model, plan: Plan, importance: Sequence[np.ndarray]) -> None:
        passes = rounds(model, plan.substeps)
        judge = Judge.of(plan, importance, stages=passes * (1 + 2 * len(model.noise_parts)))
        self.model, (self.plan, self.judge) = model, placed(model, plan, (plan, judge))
        build = functools.partial(TrackedStage.of, self.judge.gauges, passes)
        self.tracked = Backups(Splitting(build=build, absorb=absorb), model, self.plan)
        more_steps = dataclasses.replace(self.plan, substeps=2 * plan.substeps)
        more_nodes = dataclasses.replace(self.plan, quadrature=2 * plan.quadrature - 1)
        plans = [more_steps, more_nodes] if model.noise_parts else [more_steps]
        self.rivals = [Backups(Splitting(), model, rival) for rival in plans]
        self.plain = Backups(Splitting(), model, self.plan)

    def __call__(self, v: Tracked, row: Row, aside: Aside) -> _Step:
        rivals = [aside(rival, v.u, row) for rival in self.rivals]
        q, feasible = self.tracked(v, row), self.model.feasible
        decision = Decision.of(self.model, self.plan, row.t, q.u)
        allowed = wanted = None
        if feasible is not None:
            allowed = wanted = feasible_nodes(feasible, self.plan, row.t)
            self._refuse_dead(fetch(decision.dead & ~allowed.any(axis=0)), row.t)
        if self.plan._timetable.is_limit:
            contends = q.u + q.errors.sum(axis=0) >= decision.choice.best
            wanted = contends if allowed is None else contends & allowed
        if wanted is not None:
            wanted = self.judge.beside(wanted, decision.choice.policy)
        closed = self.judge.close(v, q, wanted, *(rival() for rival in rivals))
        return _Step(q.u, *closed, decision, allowed, wanted)

    def pass_on(self, step: _Step, errors: Errors) -> Errors:
        """From those of Q to those of V."""
        decided = self.judge.decide(step.q, errors, step.decision.choice, step.allowed)
        return step.decision.continued(self.plan, decided, sloped=False)

    def _refuse_dead(self, dead: np.ndarray, t: float) -> None:
        box = tuple(slice(first, last + 1) for first, last in self.plan._box)
        for node in np.argwhere(dead[box])[:1]:
            s = [x[part][i] for x, part, i in zip(self.plan.nodes, box, node, strict=True)]
            raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(s)}, in the box.")

"""A backward sweep that carries an estimate of its own error.

Appendix C bounds the error of a layer by the discounted error of the one before, plus the layer's
own defect. The same recursion runs here at each node instead of in the sup norm: errors pass
through the very stages that the values do, so a defect counts only where the process can meet it.
Each source of error has a channel of its own, which tells the planner what to refine.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import namespace
from .._bellman.cost import placed, rounds
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.sweep import Backups, crop, empty_table
from .._devices import fetch, side_thread
from .._problem.model import Model
from .._representations.grid import encode
from .judge import Judge, Marks
from .transport import Tracked, TrackedStage

# From this many nodes on, NumPy leaves Python's lock free for long enough to use a second core.
_WORTH_A_THREAD = 5 * 10**4


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host. Its lists have an entry for each row of the table."""

    plan: Plan
    table: Float[np.ndarray, "rows *box actions"]
    terminal: Float[np.ndarray, "*grid"]
    values: list[Float[np.ndarray, "*grid"]]
    policies: list[Float[np.ndarray, "m *grid"]]
    marks: Marks  # With the row as the first axis.

    @property
    def error(self) -> float:
        return float(self.marks.error.max())


def estimate(
    model: Model, plan: Plan, importance: Sequence[np.ndarray], tick: Callable[[], object]
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box."""
    terminal, timetable = encode(model.terminal, plan._axes), plan._timetable
    passes = rounds(model, plan.substeps)
    stages = passes * (1 + 2 * len(model.noise_parts))
    start = plan, Judge.of(plan, importance, stages), Tracked.exact(terminal)
    there, judge, g = placed(model, plan, start)
    tracking = Splitting(build=functools.partial(TrackedStage.of, judge.gauges, passes))
    backup = Backups(tracking, model, there)
    more_steps = dataclasses.replace(there, substeps=2 * plan.substeps)
    more_nodes = dataclasses.replace(there, quadrature=2 * plan.quadrature - 1)
    plans = [more_steps, more_nodes] if model.noise_parts else [more_steps]
    operators = [Backups(Splitting(), model, rival) for rival in plans]
    table, values, policies, marks, v = empty_table(plan), [], [], [], g
    with side_thread(namespace(there) is np and plan.size > _WORTH_A_THREAD) as aside:
        for index in reversed(range(timetable.size)):
            row = timetable.row(index)
            v = v if row.depth else g
            rivals = [aside(rival, v.u, row) for rival in operators]
            q = backup(v, row)
            errors, action_profiles = judge.close(v, q, *(rival() for rival in rivals))
            marks.append(aside(judge.mark, v.u, q.u, errors, action_profiles))
            value, policy = plan._actions.sup(q.u)
            v = judge.decide(q.u, errors, value, policy)
            table[index] = fetch(crop(plan, q.u))
            values.append(fetch(value))
            policies.append(fetch(policy))
            tick()
    found = zip(fetch([mark() for mark in marks[::-1]]), timetable.judged, strict=True)
    asked = [mark if judged else mark.unasked() for mark, judged in found]
    stacked = jax.tree.map(lambda *steps: np.stack(steps), *asked)
    return Estimate(plan, table, terminal, values[::-1], policies[::-1], stacked)

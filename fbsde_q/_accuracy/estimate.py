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

from .._bellman.cost import Cost, rounds
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.sweep import backwards, crop, empty_table
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._representations.grid import encode
from .judge import Judge, Marks
from .transport import Tracked, TrackedStage


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host. Its lists run forward in time."""

    plan: Plan
    table: Float[np.ndarray, "times *box actions"]
    values: list[Float[np.ndarray, "*grid"]]  # Ends with the terminal reward.
    policies: list[Float[np.ndarray, "m *grid"]]
    marks: Marks  # With time as the first axis.

    @property
    def error(self) -> float:
        return float(self.marks.error.max())


def estimate(
    model: Model,
    plan: Plan,
    schedule: Schedule,
    importance: Sequence[np.ndarray],
    tick: Callable[[], object],
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box."""
    values = [encode(model.terminal, plan._axes)]
    passes = rounds(model, plan.substeps)
    stages = passes * (1 + 2 * len(model.noise_parts))
    start = plan, Judge.of(plan, importance, stages), Tracked.exact(values[0])
    placed, judge, v = Cost.of(model, plan, schedule.steps).placed(start)
    tracking = Splitting(build=functools.partial(TrackedStage.of, judge.gauges, passes))
    more_steps = dataclasses.replace(placed, substeps=2 * plan.substeps)
    more_nodes = dataclasses.replace(placed, quadrature=2 * plan.quadrature - 1)
    runs = (tracking, placed), (Splitting(), more_steps), (Splitting(), more_nodes)
    steps = zip(*(backwards(operator, model, on, schedule) for operator, on in runs), strict=True)
    table, policies, marks = empty_table(plan, schedule), [], []
    for row, ((t, backup), (_, finer), (_, fuller)) in zip(table[::-1], steps, strict=True):
        q = backup(v, t)
        rivals = finer(v.u, t), fuller(v.u, t) if model.noise_parts else q.u
        errors, action_profiles = judge.close(v, q, *rivals)
        marks.append(jax.device_get(judge.mark(v.u, q.u, errors, action_profiles)))
        value, policy = plan._actions.sup(q.u)
        v = judge.decide(q.u, errors, value, policy)
        row[...] = crop(plan, q.u)
        values.append(np.asarray(value))
        policies.append(np.asarray(policy))
        tick()
    stacked = jax.tree.map(lambda *steps: np.stack(steps), *marks[::-1])
    return Estimate(plan, table, values[::-1], policies[::-1], stacked)

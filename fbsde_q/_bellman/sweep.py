"""Value iteration as one backward sweep.

With a finite horizon, iterate k is exact from T - k delta on. L iterations on the whole of D_M
therefore equal one pass that backs up each decision time once, from the last to the first.
"""

from collections.abc import Callable, Iterator

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import Array, namespace
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._representations.grid import encode
from .cost import Cost
from .operator import Operator, Step
from .plan import Plan


def backups(operator: Operator, model: Model, plan: Plan, schedule: Schedule) -> tuple[Step, Step]:
    """The backup of the last step, which may be short, and that of all the others."""
    chunk = Cost.of(model, plan, schedule.steps).chunk(plan.max_memory)
    last = operator.backup(model, plan, schedule.last_duration, chunk)
    if schedule.steps == 1 or schedule.last_duration == schedule.delta:
        return last, last
    return last, operator.backup(model, plan, schedule.delta, chunk)


def backwards(
    operator: Operator, model: Model, plan: Plan, schedule: Schedule
) -> Iterator[tuple[float, Step]]:
    """Each decision time with its backup, from the last to the first."""
    last, usual = backups(operator, model, plan, schedule)
    for k, t in enumerate(schedule.times[::-1]):
        yield float(t), usual if k else last


def stepwise(
    operator: Operator, model: Model, plan: Plan, schedule: Schedule, tick: Callable[[], object]
) -> Float[np.ndarray, "times *box actions"]:
    """As `sweep`, but driven from the host, so that it compiles little and can be watched."""
    placed = Cost.of(model, plan, schedule.steps).placed(plan)
    v, table = encode(model.terminal, placed._axes), empty_table(plan, schedule)
    for row, (t, backup) in zip(
        table[::-1], backwards(operator, model, placed, schedule), strict=True
    ):
        q = backup(v[None], t)
        v, row[...] = plan._actions.sup(q)[0], crop(plan, q)
        tick()
    return table


@eqx.filter_jit
def sweep(
    operator: Operator, model: Model, plan: Plan, schedule: Schedule
) -> Float[Array, "times *box actions"]:
    """Q at every decision time, on the user's box."""
    last, usual = backups(operator, model, plan, schedule)
    times = jnp.asarray(schedule.times)

    def run(backup: Step, v: Array, times: Array) -> tuple[Array, Array]:
        def step(v: Array, t: Array) -> tuple[Array, Array]:
            q = backup(v[None], t)
            return plan._actions.sup(q)[0], crop(plan, q)

        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), v, times, reverse=True)

    v = encode(model.terminal, plan._axes)
    if last is usual:
        return run(usual, v, times)[1]
    v, final = run(last, v, times[-1:])
    return jnp.concatenate([run(usual, v, times[:-1])[1], final])


def kept(plan: Plan) -> tuple[slice, ...]:
    """The nodes that decoding inside the box reads: its own, and one more on each side."""
    return tuple(slice(max(first - 1, 0), last + 2) for first, last in plan._box)


def empty_table(plan: Plan, schedule: Schedule) -> Float[np.ndarray, "times *box actions"]:
    box = (len(nodes[part]) for nodes, part in zip(plan.nodes, kept(plan), strict=True))
    return np.empty((schedule.steps, *box, plan._actions.size), jnp.result_type(float))


def crop(plan: Plan, q: Float[Array, "actions *grid"]) -> Float[Array, "*box actions"]:
    chex.assert_shape(q, (plan._actions.size, *plan.shape))
    return namespace(q).moveaxis(q, 0, -1)[kept(plan)]

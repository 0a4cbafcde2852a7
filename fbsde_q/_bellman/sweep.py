"""Value iteration as one backward sweep.

With a finite horizon, iterate k is exact from T - k delta on. L iterations on the whole of D_M
therefore equal one pass that backs up each decision time once, from the last to the first.
"""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import Array, namespace
from .._dynamics.flows import Flows
from .._problem.schedule import Schedule
from .._representations.grid import encode
from .cost import Cost
from .operator import Backup, Build
from .plan import Plan
from .stage import Stage


def backups(
    flows: Flows, plan: Plan, schedule: Schedule, build: Build = Stage.of
) -> tuple[Backup, Backup]:
    """The operator of the last step, which may be short, and that of all the others."""
    chunk = Cost.of(flows.model, plan, schedule.steps).chunk(plan.max_memory)
    last = Backup(flows, plan, schedule.last_duration, chunk, build)
    if schedule.steps == 1 or schedule.last_duration == schedule.delta:
        return last, last
    return last, Backup(flows, plan, schedule.delta, chunk, build)


def backwards(
    flows: Flows, plan: Plan, schedule: Schedule, build: Build = Stage.of
) -> Iterator[tuple[float, Backup]]:
    """Each decision time with its operator, from the last to the first."""
    last, usual = backups(flows, plan, schedule, build)
    for k, t in enumerate(schedule.times[::-1]):
        yield float(t), usual if k else last


@eqx.filter_jit
def sweep(flows: Flows, plan: Plan, schedule: Schedule) -> Float[Array, "times *box actions"]:
    """Q at every decision time, on the user's box."""
    last, usual = backups(flows, plan, schedule)
    times = jnp.asarray(schedule.times)

    def run(backup: Backup, v: Array, times: Array) -> tuple[Array, Array]:
        def step(v: Array, t: Array) -> tuple[Array, Array]:
            q = backup(v[None], t)
            return plan._actions.sup(q)[0], crop(plan, q)

        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), v, times, reverse=True)

    v = encode(flows.model.terminal, plan._axes)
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
    return namespace(q).moveaxis(q, 0, -1)[kept(plan)]

"""Value iteration: as the paper writes it, and as one backward sweep.

With a finite horizon, iterate k is exact from T - k delta on. L iterations on the whole of D_M
therefore equal one pass that backs up each time once, from the last to the first. With an infinite
horizon there is one time, and the pass starts from the fixed point in place of g.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import Array, filter_jit, is_traced, namespace
from .._problem.model import Model
from .cost import Cost, placed
from .decision import Decision
from .operator import Operator, Step, Untied
from .plan import Plan
from .stationary import settle, settle_traced
from .timetable import Row

Slice = Float[Array, "actions *grid"]
Whole = Float[Array, "rows actions *grid"]


class Backups:
    """V a step later, and a row -> Q at that row. A step of the usual duration is built once."""

    def __init__(
        self, operator: Operator | Untied, model: Model, plan: Plan, is_alone: bool = False
    ) -> None:
        self.operator, self.model, self.plan = operator, model, plan
        self.chunk = Cost.of(model, plan).chunk(plan.max_memory, is_alone)
        durations = plan._timetable.rows.duration
        self.duration, self.all_usual = float(durations[0]), np.ptp(durations) == 0
        if is_traced(plan) and not isinstance(operator, Untied):
            _ = self.usual  # Outside the loop that is about to be traced.

    @functools.cached_property
    def usual(self) -> Step:
        assert not isinstance(self.operator, Untied)
        return self.operator.backup(self.model, self.plan, self.duration, self.chunk)

    def __call__(self, v: Any, row: Row) -> Any:
        operator = self.operator

        def built_now(v: Any, t: Array) -> Any:
            layer = operator.layer(row.depth) if isinstance(operator, Untied) else operator
            return layer.backup(self.model, self.plan, row.duration, self.chunk)(v, t)

        if isinstance(operator, Untied):
            return built_now(v, row.t)
        is_usual = self.all_usual or row.duration == self.duration
        if is_traced(is_usual):
            return jax.lax.cond(is_usual, self.usual, built_now, v, row.t)
        return (self.usual if is_usual else built_now)(v, row.t)

    def start(
        self,
        guess: Array | None = None,
        tick: Callable[[], object] = lambda: None,
        tolerance: float = 0.0,
    ) -> Array:
        """What the last row is backed up from: g, or else the stationary V."""
        model, plan = self.model, self.plan
        if not plan._is_stationary:
            return plan._space.encode(model.terminal)

        def backup(v: Array) -> Slice:
            tick()
            return self(namespace(plan).asarray(v)[None], plan._timetable.row(0))

        return (
            settle_traced(backup, model, plan)
            if is_traced(plan)
            else settle(backup, model, plan, guess, tolerance)
        )

    def decided(self, q: Slice, t: Array) -> Array:
        """V at the time of `q`."""
        return Decision.of(self.model, self.plan, t, q).value(self.plan)


@filter_jit
def iterate(
    operator: Operator | Untied, model: Model, plan: Plan, q: Whole, layer: Array = 0
) -> Whole:
    """B q at every row at once. Untied weights are those of `layer`, where it has work left."""
    backups, g = Backups(operator, model, plan), plan._space.encode(model.terminal)

    def step(inputs: tuple[Slice, Array, Row]) -> Slice:
        later, t, row = inputs
        v = backups.decided(later, t)
        v = v if plan._is_stationary else jnp.where(row.depth == 0, g, v)
        return backups(v[None], row._replace(depth=jnp.minimum(row.depth, layer)))

    rows = plan._timetable.rows
    return jax.lax.map(step, (jnp.roll(q, -1, axis=0), np.roll(rows.t, -1), rows))


@filter_jit
def sweep(
    operator: Operator | Untied, model: Model, plan: Plan
) -> Float[Array, "rows *box actions"]:
    """Q at every row, on the user's box. On many devices, its first axis may run on past it."""
    backups = Backups(operator, model, plan, is_alone=True)
    g = backups.start()

    def step(v: Array, row: Row) -> tuple[Array, Array]:
        q = backups(jnp.where(row.depth == 0, g, v)[None], row)
        return backups.decided(q, row.t), plan._layout.evened(crop(plan, q), 0)

    rows = plan._timetable.rows
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), g, rows, reverse=True)[1]


def stepwise(
    operator: Operator | Untied, model: Model, plan: Plan, guess: Array | None = None
) -> Iterator[tuple[int, Slice]]:
    """Each row of `sweep`, uncropped, from the last. The host drives it, so it compiles little."""
    backups = Backups(operator, model, placed(model, plan, plan))
    v = g = placed(model, plan, backups.start(guess))
    for index in reversed(range(plan._timetable.size)):
        row = plan._timetable.row(index)
        q = backups((v if row.depth else g)[None], row)
        v = backups.decided(q, row.t)
        yield index, q


def zeros(plan: Plan) -> Whole:
    return jnp.zeros((plan._timetable.size, plan._actions.size, *plan.shape))


def empty_table(plan: Plan) -> Float[np.ndarray, "rows *box actions"]:
    box = plan._space.kept_shape
    return np.empty((plan._timetable.size, *box, plan._actions.size), jnp.result_type(float))


def crop(plan: Plan, q: Float[Array, "..."]) -> Float[Array, "... actions"]:
    """What a table keeps of a row, or on a grid of all, with the action as the last axis."""
    chex.assert_shape(q, (..., plan._actions.size, *plan.shape))
    return plan._space.kept(namespace(q).moveaxis(q, -1 - len(plan.shape), -1))

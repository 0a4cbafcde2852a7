"""The time steps from T back to 0, as pure functions that JAX can transform."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record, concatenate, floats, rounding, stack
from .._bellman.scheme import Mesh
from .._plan import Plan
from .._problem.choices import Choices
from .._problem.model import Model
from .._problem.sets import Bounds
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid, resample
from .carried import carried
from .edge import extended
from .events import before_events
from .geometry import StencilGeometry
from .howard import solve_step
from .split_step import split_step
from .step import Step
from .system import CORRECTION, FAILED, Settings, State, System, TimeStep

# BDF2 restarts where a step is this many times as long as the one before.
_LARGEST_RATIO = 6


class FiniteDifferences(Record):
    """The part of a plan that is specific to finite differences: time steps and settings."""

    times: Float[AnyArray, " rows"]  # From 0 to T, or just 0.
    restarts: Bool[AnyArray, " rows"]  # Marks T, and the discontinuities and kinks in time.
    settings: Settings
    guess: Float[AnyArray, "*grid"] | None  # The first iterate of a stationary problem.
    # The quadrature cells for each continuous law of marks.
    marks: int = eqx.field(static=True, default=128)
    kinds: Int[AnyArray, "*grid"] | None = None  # The interventions that go with the guess.
    # Actions that the survey has found, and that every scan includes.
    candidates: Float[AnyArray, "blocks continuous tries"] | None = None
    pieces: Float[AnyArray, "count 2 continuous"] | None = None  # Of the box of actions.
    # A further payoff for stopping, by time and node: see `optimism`.
    floor: Any = eqx.field(default=None, metadata={"stored": False})

    def choices(self, mesh: Mesh) -> Choices:
        return Choices.of(mesh.choices).including(self.candidates, self.pieces)

    def moved(self, old: Sequence[Axis], new: Sequence[Axis]) -> "FiniteDifferences":
        """Interpolate the importance and the guess from the `old` axes to the `new`."""
        linear = [axis.linear for axis in old]
        each = zip(self.settings.importance, linear, new, strict=True)
        importance = tuple(resample(x, [axis], [wanted]) for x, axis, wanted in each)
        moved = dataclasses.replace(
            self, settings=dataclasses.replace(self.settings, importance=importance)
        )
        return moved.starting_from(self.guess, self.kinds, old, new)

    def starting_from(
        self, v: Any, kinds: Any, old: Sequence[Axis], new: Sequence[Axis]
    ) -> "FiniteDifferences":
        """Take V and the interventions on the `old` axes as the guess on the `new` axes.

        A problem with a finite horizon has no guess, and is left unchanged.
        """
        if self.guess is None:
            return self
        nearest = [Axis(x.nodes, None, 0) for x in old]
        kinds = None if kinds is None else resample(floats(kinds), nearest, new).astype(np.int8)
        return dataclasses.replace(
            self, guess=resample(v, [x.linear for x in old], new), kinds=kinds
        )

    def steps(self, model: Model, mesh: Mesh) -> TimeStep:
        """Return all the time steps as arrays, in order from T back to 0."""
        if len(self.times) == 1:
            zero = 0 * self.times
            return TimeStep(self.times, zero, zero, np.zeros(1, int), (), zero + np.inf, zero == 0)
        t, restarts = self.times[::-1], self.restarts[::-1]
        lengths = t[:-1] - t[1:]
        ratio = lengths / concatenate([lengths[:1], lengths[:-1]])
        # Two Euler steps follow a restart. An unbounded action can make V discontinuous in the
        # first step, and BDF2 would mistake that for a slope.
        is_fresh = restarts[:-1] | concatenate([restarts[:1], restarts[:-2]])
        ratio = ratio * (~is_fresh & (ratio < _LARGEST_RATIO))
        is_first, dates = (
            np.arange(len(lengths)) == 0,
            (floats(x.dates)[:, None] for x in model.events),
        )
        due = tuple(((t[1:] <= x) & ((x < t[:-1]) | is_first)).any(axis=0) for x in dates)
        listed = floats(mesh.time_grid.listed or ())
        is_covered = (floats(t[1:, None]) == listed).any(axis=1) | mesh.time_grid.is_whole
        given = t[1:], 1 / lengths, ratio, np.arange(len(lengths)), due
        return TimeStep(*given, t[0] + 0 * ratio, is_covered)


def differences_of(plan: Plan) -> FiniteDifferences | None:
    """Return the time steps and the settings of a plan, if it is one of finite differences."""
    return plan._differences if isinstance(plan._differences, FiniteDifferences) else None


def table_rows(model: Model, values: AnyArray, stops: AnyArray, kinds: AnyArray) -> AnyArray:
    """Stack a table's channels: V, a flag for stopping if allowed, and a flag per intervention."""
    flags = [kinds == k for k in range(len(model.interventions))]
    return stack([values, *[stops] * (model.stopping is not None), *flags], axis=-1)


def tabulated(model: Model, grid: TensorGrid) -> TensorGrid:
    """Return the grid that a table covers.

    A policy that chooses jumps or interventions needs V outside the box too, so its table covers
    the extended domain.
    """
    looks_out = model.interventions or any(x.reads_action for x in model.jumps)
    return grid.uncropped() if looks_out else grid


def row_of(system: System, state: State) -> tuple[Array, Array, Array]:
    """Return the values, the stopping flags and the interventions, as `table_rows` takes them."""
    kinds = jnp.full_like(state.stops, -1, jnp.int8)
    if state.moves is not None:
        kinds = jnp.where(state.fixed, kinds, state.moves.kind.astype(jnp.int8))
    return extended(system.geometry, state.corrected), state.stops, kinds


def differentiable_solve(model: Model, mesh: Mesh, scheme: FiniteDifferences) -> Array:
    """Compute a table's rows in JAX's working precision. They are NaN if policy iteration fails."""
    geometry, model = StencilGeometry.of(model, mesh.axes, mesh.shape), model.thinned(scheme.marks)
    sets = Bounds.of(mesh.states), scheme.choices(mesh), scheme.guess is not None
    system = System.of(model, geometry, scheme.settings, *sets, rounding())

    def row(state: State) -> Array:
        return jnp.asarray(
            tabulated(model, mesh.grid).kept(table_rows(model, *row_of(system, state)))
        )

    def step(state: State, now: TimeStep) -> tuple[State, Array]:
        state = stepped(system, state, now)
        return state, row(state)

    first = system.start(scheme.guess, scheme.kinds, CORRECTION + 1)
    last, rows = jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False), first, scheme.steps(model, mesh)
    )
    rows = rows if system.is_stationary else jnp.concatenate([rows[::-1], row(first)[None]])
    return jnp.where(last.residual < FAILED, rows, jnp.nan)


def stepped(
    system: System, state: State, now: TimeStep, bounded: Any = None, trial: Array | None = None
) -> State:
    """Take one step back in time. If the `state` is paused, resume from the `trial` V.

    If `bounded` is None, the step is differentiable. If it is true, the error bounds advance too.
    """
    state = before_events(system, state, now.due, now.t)
    step = Step(system, state, now, is_differentiable=bounded is None)
    solved, residual, is_paused = (split_step if system.is_split else solve_step)(step, trial)
    drift, variance = jnp.stack(solved.generator.drift), jnp.stack(solved.generator.variance)
    rates = jnp.stack([jnp.maximum(-drift, 0), jnp.maximum(drift, 0), variance])
    length = 1 if system.is_stationary else 1 / now.inverse_length
    return State(
        (solved.value, state.values[0]),
        carried(step, solved, bounded),
        solved.policy,
        solved.moves,
        solved.fixed,
        stops=solved.fixed & (step.stopping >= solved.value),
        force=solved.force,
        motion=state.motion + jnp.where(solved.fixed, 0, rates) * length,
        residual=jnp.maximum(state.residual, residual),
        excess=state.excess + jnp.maximum(residual - 2, 0) * length,
        paused_at=solved.number * is_paused,
    )

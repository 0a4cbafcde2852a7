"""The Bellman operator of equation 6 for one decision: semi-Lagrangian, with Strang splitting.

With S_0 the stage of the drift and the reward over a sub-step, S_j that of noise column j over half
of one, and X the correction for absorbing faces,

    Q(t, ., a) = (X S_1 ... S_d S_0 S_d ... S_1)^substeps V(t + duration, .).

The stages are composed on the grid, for each held action, so their costs add where a tree's
multiply. Jumps have a stage on either side of the noise's, and an event splits the step at its
date. Each term of the generator has a `Sparsity` in `Model.parts`, and its `Feet`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, cond, floats, fold, is_traced, kernel, moveaxis, stack
from .._limits import Tick, no_tick
from .._problem.model import Model, Sparsity
from .._problem.terms import EventTerm
from .._sde.flows import Diffrax, Flows, Integrator
from .cost import passes
from .dates import Dates
from .exits import Exits
from .feet import Characteristic, Feet, feet_of
from .jumps import JumpStage, Leaps, event_leaps, jump_part, leaps_of
from .scheme import Scheme, Steps
from .stage import Stage

# What passes through the stages: V, shaped (1, *grid), and perhaps more arrays that end likewise.
Carry = TypeVar("Carry")
Backup = Callable[[Any, Any], Any]
Build = Callable[[Feet, Any], Callable[[Any], Any]]
Leap = Callable[[Leaps, Any], Callable[[Any], Any]]
Absorb = Callable[[Exits, Any, Any], Any]


class Operator(Protocol):
    """The Bellman operator, or a network's block that stands in for it."""

    def backup(self, model: Model, scheme: Scheme, duration: float, chunk: int) -> Backup:
        """V at t + duration, and t -> Q at t, computed `chunk` actions at a time."""


class Untied(Record):
    """An operator with other weights in each layer, stacked along the first axis of its arrays."""

    layers: Operator

    @staticmethod
    def of(layers: Sequence[Operator]) -> "Untied":
        return Untied(jax.tree.map(lambda *weights: np.stack(weights), *layers))

    @kernel
    def layer(self, number: Array) -> Operator:
        # A problem deeper than the network repeats its last layer.
        return jax.tree.map(lambda x: x[jnp.minimum(number, len(x) - 1)], self.layers)


class Splitting(eqx.Module):
    """The split operator. With diffrax as its integrator it is the exact one.

    The error estimate replaces `build`, `leap` and `absorb`, to pass its errors through the stages.
    """

    integrator: Integrator = Diffrax()
    build: Build = eqx.field(static=True, default=Stage.of)
    leap: Leap = eqx.field(static=True, default=JumpStage.of)
    absorb: Absorb = eqx.field(static=True, default=Exits.__call__)
    tick: Tick = eqx.field(static=True, default=no_tick)  # For a sweep that the host drives.

    def backup(self, model: Model, scheme: Scheme, duration: float, chunk: int) -> Backup:
        flows = Flows(model, scheme.mesh.region, self.integrator)
        return _Backup(flows, scheme, duration, chunk, self)


class _Backup:
    """It keeps the stages that read neither the time nor, if they go by chunks, the actions."""

    def __init__(
        self, flows: Flows, scheme: Scheme, duration: float, chunk: int, kind: Splitting
    ) -> None:
        self.flows, self.scheme, self.duration, self.kind = flows, scheme, duration, kind
        self.actions = scheme.mesh.actions.nodes
        self.chunk = min(chunk, len(self.actions))
        self.passes = passes(flows.model, scheme.steps.substeps)
        self.parts: dict[Any, Sparsity] = dict(enumerate(flows.model.parts))
        if flows.model.jumps:
            self.parts["jumps"] = jump_part(flows.model, len(scheme.mesh.shape))
        if flows.model.exits:
            self.parts["exits"] = flows.model.exit_part
        self.stored = {
            k: self._stage(k, self.actions, 0.0, duration)
            for k, part in self.parts.items()
            if not part.reads_time and (chunk >= len(self.actions) or not part.reads_action)
        }

    def __call__(self, end: Carry, t: Any) -> Carry:
        """Pass `end` back through every stage of the step, for all actions."""
        count, axis = len(self.actions), -1 - len(self.scheme.mesh.shape)
        if self.chunk == count:
            return jax.tree.map(lambda x: _spread(x, axis, count), self._hold(end, t, self.actions))
        index = np.minimum(np.arange(-(-count // self.chunk) * self.chunk), count - 1)
        chunks = self.actions[index.reshape(-1, self.chunk)]
        if is_traced(end):
            pieces = jax.lax.map(lambda rows: self._hold(end, t, rows), chunks)
        else:
            pieces = jax.tree.map(lambda *x: stack(x), *(self._hold(end, t, x) for x in chunks))
        return jax.tree.map(lambda x: _joined(_spread(x, axis, self.chunk), axis, count), pieces)

    def _hold(self, carry: Carry, t: Any, actions: Float[AnyArray, "chunk m"]) -> Carry:
        def whole() -> Carry:
            return self._flow(carry, t, self.duration, actions, self.stored)

        dates = Dates.of(self.flows.model.events, self.scheme.mesh, t, self.duration)
        if dates is None:
            return whole()

        def spread(carry: Carry) -> Carry:
            axis = -1 - len(self.scheme.mesh.shape)
            return jax.tree.map(lambda x: _spread(x, axis, len(actions)), carry)

        def flow(carry: Carry, start: Any, end: Any) -> Carry:
            return spread(self._flow(carry, start, end - start, actions, {}))

        def happen(carry: Carry, event: EventTerm, date: Any) -> Carry:
            leaps = event_leaps(self.flows.model, self.scheme, event, date)
            return spread(self.kind.leap(leaps, self.scheme.mesh.axes)(carry))

        return cond(
            dates.count > 0,
            lambda: dates.split(spread(carry), flow, happen),
            lambda: spread(whole()),
        )

    def _flow(
        self, carry: Carry, t: Any, duration: Any, actions: AnyArray, stored: dict[Any, Any]
    ) -> Carry:
        """Through a span of time with none of those dates in it."""
        steady = stored | {
            k: self._stage(k, actions, 0.0, duration)
            for k, part in self.parts.items()
            if not (part.reads_time or k in stored)
        }

        def substep(k: int, carry: Carry) -> Carry:
            self.kind.tick(0)
            start = t + (self.passes - 1 - k) * duration / self.passes
            stages = {
                j: steady[j] if j in steady else self._stage(j, actions, start, duration)
                for j in self.parts
            }
            before, exits = carry, stages.pop("exits", None)
            jumps = [stages.pop("jumps")] if "jumps" in stages else []
            drift, *noise = stages.values()
            for stage in (*jumps, *noise, drift, *reversed(noise), *jumps):
                carry = stage(carry)
            return carry if exits is None else self.kind.absorb(exits, before, carry)

        # The first sub-step gives the carry its action axis, so a JAX loop can only follow it.
        return fold(lambda k, carry: substep(k + 1, carry), self.passes - 1, substep(0, carry))

    def _stage(self, key: int | str, actions: AnyArray, start: Any, duration: Any) -> Any:
        model, scheme, part = self.flows.model, self.scheme, self.parts[key]
        length, steps = stage_length(model, scheme.steps, part, duration)
        if key == "jumps":
            leaps = leaps_of(model, scheme, actions, start + length / 2, length / 2)
            return self.kind.leap(leaps, scheme.mesh.axes)
        if key == "exits":
            return Exits.of(model, scheme.mesh.axes, actions, start, length)
        start = start if part.column is None else start + length
        flow = Characteristic(self.flows, part, floats(start), floats(length), steps)
        return self.kind.build(feet_of(flow, scheme, actions), scheme.mesh.space)


def stage_length(model: Model, steps: Steps, part: Sparsity, duration: float) -> tuple[float, int]:
    """For how long a stage of `part` runs, and in how many steps of its integrator."""
    count = passes(model, steps.substeps)
    if part.column is None:
        return duration / count, steps.flow_steps * steps.substeps // count
    return duration / count / 2, 1


def _spread(x: AnyArray, axis: int, count: int) -> AnyArray:
    return x if x.shape[axis] == count else x.repeat(count, axis=axis)


def _joined(pieces: AnyArray, axis: int, count: int) -> AnyArray:
    pieces = moveaxis(pieces, 0, axis - 1)
    joined = pieces.reshape(*pieces.shape[: axis - 1], -1, *pieces.shape[axis + 1 :])
    return joined[..., :count, *[slice(None)] * (-1 - axis)]

"""The Bellman operator of equation 6 for one decision: semi-Lagrangian, with Strang splitting.

With S_0 the stage of the drift and the reward over a sub-step, S_j that of noise column j over half
of one, and X the correction for absorbing boundaries,

    Q(t, ., a) = (X S_1 ... S_d S_0 S_d ... S_1)^substeps V(t + duration, .).

The stages are composed on the grid, for each action held constant, so the costs of the individual
stages add. In a tree of paths they would multiply. Jumps have a stage at both ends of the product,
and an event splits the step at its date. Each term of the generator has a `Sparsity` in
`Model.parts`, and its own `Feet`.
"""

import abc
from collections.abc import Callable, Collection, Sequence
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
from .jumps import JumpStage, event_transitions, jump_part, jump_transitions
from .scheme import Scheme, Steps
from .stage import Stage

# What passes through the stages: V, of shape (1, *grid), or a tree of arrays with those last axes.
Carry = TypeVar("Carry")
_Stage = TypeVar("_Stage")
Backup = Callable[[Any, Any], Any]
Build = Callable[[Feet, Any], Callable[[Any], Any]]


class Operator(Protocol):
    """The Bellman operator, or a network's block that stands in for it."""

    def backup(self, model: Model, scheme: Scheme, duration: float, chunk: int) -> Backup:
        """Build the map (V at t + duration, t) -> Q at t, which takes `chunk` actions at a time."""


class Untied(Record):
    """An operator with separate weights for each layer, stacked on its arrays' first axis."""

    layers: Operator

    @staticmethod
    def of(layers: Sequence[Operator]) -> "Untied":
        return Untied(jax.tree.map(lambda *weights: np.stack(weights), *layers))

    @kernel
    def layer(self, number: Array) -> Operator:
        # A problem deeper than the network repeats its last layer.
        return jax.tree.map(lambda x: x[jnp.minimum(number, len(x) - 1)], self.layers)


class Splitting(eqx.Module):
    """The Bellman operator by Strang splitting. Its integrator is diffrax, or else a network.

    The error estimate of a basis replaces `build`, to pass its test points through the stages.
    """

    integrator: Integrator = Diffrax()
    build: Build = eqx.field(static=True, default=Stage.of)
    tick: Tick = eqx.field(static=True, default=no_tick)  # For a sweep that the host drives.

    def backup(self, model: Model, scheme: Scheme, duration: float, chunk: int) -> Backup:
        flows = Flows(model, scheme.mesh.region, self.integrator)
        return _Backup(flows, scheme, duration, chunk, self)


class SplitStep(abc.ABC):
    """The order of the stages in one decision. A subclass says how each is built and applied.

    A stage has a key: the number of its part in `Model.parts`, or "jumps", or "exits".
    """

    def __init__(self, flows: Flows, scheme: Scheme, duration: float, tick: Tick) -> None:
        self.flows, self.scheme, self.duration, self.tick = flows, scheme, duration, tick
        self.passes = passes(flows.model, scheme.steps.substeps)
        self.parts: dict[Any, Sparsity] = dict(enumerate(flows.model.parts))
        if flows.model.jumps:
            self.parts["jumps"] = jump_part(flows.model, len(scheme.mesh.shape))
        if flows.model.exits:
            self.parts["exits"] = flows.model.exit_part

    @abc.abstractmethod
    def flow_stage(self, flow: Characteristic) -> Callable[[Any], Any]: ...

    @abc.abstractmethod
    def jump_stage(self, t: Any, length: Any) -> Callable[[Any], Any]: ...

    @abc.abstractmethod
    def event_stage(self, event: EventTerm, date: Any) -> Callable[[Any], Any]: ...

    @abc.abstractmethod
    def exit_stage(self, t: Any, length: Any) -> Callable[[Any, Any], Any]:
        """Build the stage that takes both the input and the output of the rest of a sub-step."""

    def settled(self, carry: Carry) -> Carry:
        """Give `carry` the one shape that the branches of compiled code must agree on."""
        return carry

    def steady_stages(self, duration: Any, known: Collection[Any] = ()) -> dict[Any, Any]:
        """Build the stages that do not depend on time, except those whose keys are in `known`."""
        keys = (k for k, part in self.parts.items() if not (part.reads_time or k in known))
        # The host waits for the feet of a noise, so the drift's long table is started last.
        return {k: self._stage(k, 0.0, duration) for k in reversed([*keys])}

    def back(self, carry: Carry, t: Any, stored: dict[Any, Any]) -> Carry:
        """Pass `carry` back through the decision that starts at `t`, reusing `stored` stages."""

        def whole() -> Carry:
            return self._between_dates(carry, t, self.duration, stored)

        def flow(carry: Carry, start: Any, end: Any) -> Carry:
            return self.settled(self._between_dates(carry, start, end - start, {}))

        def happen(carry: Carry, event: EventTerm, date: Any) -> Carry:
            return self.settled(self.event_stage(event, date)(carry))

        dates = Dates.of(self.flows.model.events, self.scheme.mesh, t, self.duration)
        if dates is None:
            return whole()
        return cond(
            dates.count > 0,
            lambda: dates.split(self.settled(carry), flow, happen),
            lambda: self.settled(whole()),
        )

    def _between_dates(self, carry: Carry, t: Any, duration: Any, stored: dict[Any, Any]) -> Carry:
        steady = stored | self.steady_stages(duration, stored)

        def substep(k: int, carry: Carry) -> Carry:
            self.tick(0)
            start = t + (self.passes - 1 - k) * duration / self.passes
            stages = {
                j: steady[j] if j in steady else self._stage(j, start, duration) for j in self.parts
            }
            before, exits = carry, stages.pop("exits", None)
            jumps = [stages.pop("jumps")] if "jumps" in stages else []
            drift, *noise = stages.values()
            for stage in strang_order([*jumps, *noise], [drift]):
                carry = stage(carry)
            return carry if exits is None else exits(before, carry)

        # The first sub-step adds the action axis to the carry, so it must run before a JAX loop.
        return fold(lambda k, carry: substep(k + 1, carry), self.passes - 1, substep(0, carry))

    def _stage(self, key: int | str, start: Any, duration: Any) -> Any:
        part = self.parts[key]
        length, steps = stage_length(self.flows.model, self.scheme.steps, part, duration)
        if key == "jumps":
            return self.jump_stage(start + length / 2, length / 2)
        if key == "exits":
            return self.exit_stage(start, length)
        start = start if part.column is None else start + length
        return self.flow_stage(
            Characteristic(self.flows, part, floats(start), floats(length), steps)
        )


class _ShapedStep(SplitStep):
    """A step on arrays in the shape of the space, for some of the actions."""

    def __init__(self, backup: "_Backup", actions: Float[AnyArray, "chunk m"]) -> None:
        super().__init__(backup.flows, backup.scheme, backup.duration, backup.kind.tick)
        self.build, self.actions = backup.kind.build, actions

    def flow_stage(self, flow: Characteristic) -> Callable[[Any], Any]:
        self.tick(0)
        return self.build(feet_of(flow, self.scheme, self.actions), self.scheme.mesh.space)

    def jump_stage(self, t: Any, length: Any) -> JumpStage:
        transitions = jump_transitions(self.flows.model, self.scheme, self.actions, t, length)
        return JumpStage.of(transitions, self.scheme.mesh.axes)

    def event_stage(self, event: EventTerm, date: Any) -> JumpStage:
        transitions = event_transitions(self.flows.model, self.scheme, event, date)
        return JumpStage.of(transitions, self.scheme.mesh.axes)

    def exit_stage(self, t: Any, length: Any) -> Exits:
        return Exits.of(self.flows.model, self.scheme.mesh.axes, self.actions, t, length)

    def settled(self, carry: Carry) -> Carry:
        axis = -1 - len(self.scheme.mesh.shape)
        return jax.tree.map(lambda x: _spread(x, axis, len(self.actions)), carry)


class _Backup:
    """One Bellman step for all actions, which reuses the stages that do not depend on time.

    If the actions are taken in chunks, the stages that depend on the action are rebuilt too.
    """

    def __init__(
        self, flows: Flows, scheme: Scheme, duration: float, chunk: int, kind: Splitting
    ) -> None:
        self.flows, self.scheme, self.duration, self.kind = flows, scheme, duration, kind
        self.actions = scheme.mesh.actions.nodes
        self.chunk, whole = min(chunk, len(self.actions)), _ShapedStep(self, self.actions)
        is_chunked = self.chunk < len(self.actions)
        rebuilt = [k for k, part in whole.parts.items() if part.reads_action and is_chunked]
        self.stored = whole.steady_stages(duration, rebuilt)

    def __call__(self, end: Carry, t: Any) -> Carry:
        """Pass `end` back through every stage of the step, for all actions."""

        def hold(actions: AnyArray) -> Carry:
            step = _ShapedStep(self, actions)
            return step.settled(step.back(end, t, self.stored))

        count, axis = len(self.actions), -1 - len(self.scheme.mesh.shape)
        if self.chunk == count:
            return hold(self.actions)
        index = np.minimum(np.arange(-(-count // self.chunk) * self.chunk), count - 1)
        chunks = self.actions[index.reshape(-1, self.chunk)]
        if is_traced(end):
            pieces = jax.lax.map(hold, chunks)
        else:
            pieces = jax.tree.map(lambda *x: stack(x), *map(hold, chunks))
        return jax.tree.map(lambda x: _joined(x, axis, count), pieces)


def strang_order(halves: Sequence[_Stage], drift: Sequence[_Stage]) -> list[_Stage]:
    """List the stages of a sub-step. Each of the `halves` comes before the drift, and after it."""
    return [*halves, *drift, *reversed(halves)]


def stage_length(model: Model, steps: Steps, part: Sparsity, duration: float) -> tuple[float, int]:
    """Return the duration of a stage of `part`, and the number of its integrator's steps."""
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

"""The Bellman operator of equation 6, for one decision of a given duration.

Each sub-step is half the noise, the drift with its reward, and the other half of the noise; then
come the exits. The stages are composed on the grid, for each held action, so their costs add where
a tree's multiply.

Called with concrete arrays, it runs one small kernel a stage, which operators with other
sub-steps share. Called under a JAX transformation, its loops become JAX loops.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from .._arrays import UNSTORED, Array, floats, fold, is_traced, kernel, namespace, take
from .._dynamics.flows import Diffrax, Flows, Integrator, Scalar
from .._problem.model import Footprint, Model
from .cost import rounds
from .exits import Exits
from .landings import Flight, Landings, land
from .plan import Plan
from .stage import Stage

# What passes through the stages: V, shaped (1, *grid), and perhaps more arrays that end likewise.
Carry = TypeVar("Carry")
Step = Callable[[Any, Scalar], Any]
Build = Callable[[Landings, Any], Callable[[Any], Any]]
Absorb = Callable[[Exits, Any, Any], Any]


class Operator(Protocol):
    """The Bellman operator, or a network's block that stands in for it."""

    def backup(self, model: Model, plan: Plan, duration: float, chunk: int) -> Step:
        """V at t + duration, and t -> Q at t, computed `chunk` actions at a time."""


class Untied(eqx.Module):
    """An operator with other weights in each layer, stacked along the first axis of its arrays."""

    layers: Operator

    @staticmethod
    def of(layers: Sequence[Operator]) -> "Untied":
        return Untied(jax.tree.map(lambda *weights: np.stack(weights), *layers))

    def layer(self, number: Array) -> Operator:
        # A problem deeper than the network repeats its last layer.
        return jax.tree.map(
            lambda x: take(x, namespace(number).minimum(number, len(x) - 1)), self.layers
        )


class Splitting(eqx.Module):
    """The split operator. With diffrax as its integrator it is the exact one."""

    integrator: Integrator = Diffrax()
    build: Build = eqx.field(static=True, default=Stage.of, metadata=UNSTORED)
    absorb: Absorb = eqx.field(static=True, default=Exits.__call__, metadata=UNSTORED)

    def backup(self, model: Model, plan: Plan, duration: float, chunk: int) -> Step:
        flows = Flows(model, plan._region, self.integrator)
        return _Backup(flows, plan, duration, chunk, self)


class _Backup:
    def __init__(
        self, flows: Flows, plan: Plan, duration: float, chunk: int, kind: Splitting
    ) -> None:
        self.flows, self.plan, self.duration, self.kind = flows, plan, duration, kind
        self.chunk = min(chunk, plan._actions.size)
        self.rounds = rounds(flows.model, plan.substeps)
        exits = [flows.model.exit_part] if flows.model.exits else []
        self.parts = dict(enumerate([*flows.model.parts, *exits]))
        self.stored = {
            k: self._stage(k, plan.action_nodes, 0.0)
            for k, part in self.parts.items()
            if not part.reads_time and (chunk >= plan._actions.size or not part.reads_action)
        }

    def __call__(self, end: Carry, t: Scalar) -> Carry:
        """Pass `end` back through every stage of the step, for all actions."""
        actions, axis = self.plan.action_nodes, -1 - len(self.plan.shape)
        count = len(actions)
        if self.chunk == count:
            held = self._hold(end, t, actions)
            return jax.tree.map(lambda x: _spread(x, axis, count), held)
        index = np.minimum(np.arange(-(-count // self.chunk) * self.chunk), count - 1)
        chunks = actions[index.reshape(-1, self.chunk)]
        if is_traced(end):
            pieces = jax.lax.map(lambda rows: self._hold(end, t, rows), chunks)
        else:
            pieces = _stack([self._hold(end, t, rows) for rows in chunks])
        return jax.tree.map(lambda x: _joined(_spread(x, axis, self.chunk), axis, count), pieces)

    def _hold(self, carry: Carry, t: Scalar, actions: Float[Array, "chunk m"]) -> Carry:
        steady = self.stored | {
            k: self._stage(k, actions, 0.0)
            for k, part in self.parts.items()
            if not (part.reads_time or k in self.stored)
        }

        def substep(k: int, carry: Carry) -> Carry:
            start = t + (self.rounds - 1 - k) * self.duration / self.rounds
            drift, *noise = (
                steady[j] if j in steady else self._stage(j, actions, start) for j in self.parts
            )
            before, exits = carry, noise.pop() if self.flows.model.exits else None
            for stage in (*noise, drift, *reversed(noise)):
                carry = stage(carry)
            return carry if exits is None else self.kind.absorb(exits, before, carry)

        # The first sub-step gives the carry its action axis, so a JAX loop can only follow it.
        return fold(lambda k, carry: substep(k + 1, carry), self.rounds - 1, substep(0, carry))

    def _stage(self, number: int, actions: Array, start: Scalar) -> Any:
        model, plan, part = self.flows.model, self.plan, self.parts[number]
        length, steps = stage_length(model, plan, part, self.duration)
        if number == len(model.parts):
            return Exits.of(model, plan._axes, actions, start, length)
        start = start if part.column is None else start + length
        flight = Flight(self.flows, part, floats(start), floats(length), steps)
        landings = land(flight, plan._space, actions, plan.quadrature, plan._layout)
        return self.kind.build(landings, plan._space)


def stage_length(model: Model, plan: Plan, part: Footprint, duration: float) -> tuple[float, int]:
    """For how long a stage of `part` runs, and in how many steps of its integrator."""
    passes = rounds(model, plan.substeps)
    if part.column is None:
        return duration / passes, plan.flow_steps * plan.substeps // passes
    return duration / passes / 2, 1


@kernel
def _stack(pieces: list[Carry]) -> Carry:
    return jax.tree.map(lambda *xs: namespace(xs).stack(xs), *pieces)


def _spread(x: Array, axis: int, count: int) -> Array:
    return x if x.shape[axis] == count else x.repeat(count, axis=axis)


def _joined(pieces: Array, axis: int, count: int) -> Array:
    pieces = namespace(pieces).moveaxis(pieces, 0, axis - 1)
    joined = pieces.reshape(*pieces.shape[: axis - 1], -1, *pieces.shape[axis + 1 :])
    return joined[..., :count, *[slice(None)] * (-1 - axis)]

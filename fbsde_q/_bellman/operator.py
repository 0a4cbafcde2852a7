"""The Bellman operator of equation 6, for one decision of a given duration.

Each sub-step is half the noise, the drift with its reward, and the other half of the noise. The
stages are composed on the grid, for each held action, so their costs add where a tree's multiply.

Called with concrete arrays, it runs one small kernel a stage, which operators with other
sub-steps share. Called under a JAX transformation, its loops become JAX loops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import Array, fold, is_traced, kernel, namespace
from .._dynamics.flows import Flows, Scalar
from .._problem.model import Footprint
from .._representations.axis import Axis
from .cost import rounds
from .plan import Plan
from .stage import Landings, Stage, land

# What passes through the stages: V, shaped (1, *grid), and perhaps more arrays that end likewise.
Carry = TypeVar("Carry")
Build = Callable[[Landings, tuple[Axis, ...]], Callable[[Any], Any]]


class Backup:
    """V at t + duration -> Q at t. `flows` decides whether it is exact or learned."""

    def __init__(
        self, flows: Flows, plan: Plan, duration: float, chunk: int, build: Build = Stage.of
    ) -> None:
        self.flows, self.plan, self.duration, self.build = flows, plan, duration, build
        self.chunk = min(chunk, plan._actions.size)
        self.rounds = rounds(flows.model, plan.substeps)
        self.stored = {
            part: self._stage(part, plan.action_nodes, 0.0)
            for part in flows.model.parts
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
        parts = self.flows.model.parts
        steady = self.stored | {
            part: self._stage(part, actions, 0.0)
            for part in parts
            if not (part.reads_time or part in self.stored)
        }

        def substep(k: int, carry: Carry) -> Carry:
            start = t + (self.rounds - 1 - k) * self.duration / self.rounds
            drift, *noise = (
                self._stage(part, actions, start) if part.reads_time else steady[part]
                for part in parts
            )
            for stage in (*noise, drift, *reversed(noise)):
                carry = stage(carry)
            return carry

        # The first sub-step gives the carry its action axis, so a JAX loop can only follow it.
        return fold(lambda k, carry: substep(k + 1, carry), self.rounds - 1, substep(0, carry))

    def _stage(self, part: Footprint, actions: Array, start: Scalar) -> Callable[[Any], Any]:
        plan, length = self.plan, self.duration / self.rounds
        if part.column is not None:
            start, length = start + length / 2, length / 2
        steps = plan.flow_steps * plan.substeps // self.rounds
        landings = land(
            self.flows, part, plan._axes, actions, plan.quadrature, start, length, steps
        )
        return self.build(landings, plan._axes)


@kernel
def _stack(pieces: list[Carry]) -> Carry:
    return jax.tree.map(lambda *xs: namespace(xs).stack(xs), *pieces)


def _spread(x: Array, axis: int, count: int) -> Array:
    return x if x.shape[axis] == count else x.repeat(count, axis=axis)


def _joined(pieces: Array, axis: int, count: int) -> Array:
    pieces = namespace(pieces).moveaxis(pieces, 0, axis - 1)
    joined = pieces.reshape(*pieces.shape[: axis - 1], -1, *pieces.shape[axis + 1 :])
    return joined[..., :count, *[slice(None)] * (-1 - axis)]

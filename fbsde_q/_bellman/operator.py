"""The Bellman operator of equation 6, for one decision of a given duration.

Each sub-step is half the noise, the drift with its reward, and the other half of the noise. The
stages are composed on the grid, for each held action, so their costs add where a tree's multiply.

Called with concrete arrays, it runs one small compiled kernel a stage, which operators with other
sub-steps share. Called under a JAX transformation, its loops become JAX loops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._dynamics.flows import Flows
from .._problem.model import Footprint
from .plan import Plan
from .stage import Stage, build_stage

Carry = TypeVar("Carry")
Time = Any  # A float, or a traced scalar.


class Backup(eqx.Module):
    """V at t + duration -> Q at t. `flows` decides whether it is exact or learned."""

    flows: Flows
    plan: Plan
    duration: float = eqx.field(static=True)
    chunk: int = eqx.field(static=True)
    stored: list[Stage | None]

    def __init__(self, flows: Flows, plan: Plan, duration: float, chunk: int) -> None:
        self.flows, self.plan, self.duration, self.chunk = flows, plan, duration, chunk
        whole = chunk >= plan._actions.size
        self.stored = [
            None
            if part.reads_time or (part.reads_action and not whole)
            else self._build(part, plan.action_nodes, 0.0)
            for part in flows.model.parts
        ]

    def __call__(self, v: Float[Array, "*grid"], t: Time) -> Float[Array, "actions *grid"]:
        return self.held(v[None], t)

    def held(self, v: Float[Array, "1 *grid"], t: Time) -> Float[Array, "actions *grid"]:
        return self.pull_back(lambda stage, u: stage(u), v, t)

    def pull_back(self, apply: Callable[[Stage, Carry], Carry], end: Carry, t: Time) -> Carry:
        """Pass `end` back through every stage of the step, for all actions."""
        actions = self.plan.action_nodes
        count = len(actions)
        if self.chunk >= count:
            return _join([self._hold(apply, end, t, actions)], count, count)
        chunks = np.minimum(np.arange(-(-count // self.chunk) * self.chunk), count - 1)
        chunks = chunks.reshape(-1, self.chunk)
        if _is_traced(end):
            held = jax.lax.map(lambda rows: self._hold(apply, end, t, rows), actions[chunks])
            return jax.tree.map(lambda x: _spread(x, self.chunk, count), held)
        on_host = np.asarray(actions)
        pieces = [self._hold(apply, end, t, jax.device_put(on_host[rows])) for rows in chunks]
        return _join(pieces, self.chunk, count)

    @property
    def stage_count(self) -> int:
        """How many times a step rounds its values."""
        return self.plan.substeps * (1 + 2 * len(self.flows.model.noise_parts))

    @property
    def _rounds(self) -> int:
        # Without noise the sub-steps happen inside the flow, and add no interpolation.
        return self.plan.substeps if self.flows.model.noise_parts else 1

    def _hold(
        self, apply: Callable[[Stage, Carry], Carry], carry: Carry, t: Time, actions: Array
    ) -> Carry:
        parts = self.flows.model.parts
        steady = [
            self._build(part, actions, 0.0) if stage is None and not part.reads_time else stage
            for part, stage in zip(parts, self.stored, strict=True)
        ]

        def substep(k: Any, carry: Carry) -> Carry:
            start = t + (self._rounds - 1 - k) * self.duration / self._rounds
            drift, *noise = (
                self._build(part, actions, start) if stage is None else stage
                for part, stage in zip(parts, steady, strict=True)
            )
            for stage in (*noise, drift, *reversed(noise)):
                carry = apply(stage, carry)
            return carry

        # The first sub-step gives the carry its action axis, so a JAX loop can only follow it.
        carry = substep(0, carry)
        if _is_traced(carry) and self._rounds > 1:
            return jax.lax.fori_loop(1, self._rounds, substep, carry)
        for k in range(1, self._rounds):
            carry = substep(k, carry)
        return carry

    def _build(self, part: Footprint, actions: Array, start: Time) -> Stage:
        length, steps = self.duration / self._rounds, None
        if part.column is not None:
            start, length = start + length / 2, length / 2
        elif self._rounds < self.plan.substeps:
            steps = self.plan.substeps
        quadrature = 1 if part.column is None else self.plan.quadrature
        start, length = _as_float(start), _as_float(length)
        return build_stage(
            self.flows, part, self.plan._axes, actions, quadrature, start, length, steps
        )


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _as_float(x: Time) -> Any:
    return x if _is_traced(x) else np.asarray(x, jnp.result_type(float))


def _spread(pieces: Array, chunk: int, count: int) -> Array:
    pieces = jnp.broadcast_to(pieces, (len(pieces), chunk, *pieces.shape[2:]))
    return pieces.reshape(-1, *pieces.shape[2:])[:count]


def _join(pieces: list[Carry], chunk: int, count: int) -> Carry:
    if len(pieces) == 1 and all(len(leaf) == count for leaf in jax.tree.leaves(pieces)):
        return pieces[0]
    return jax.tree.map(lambda *xs: _spread(jnp.stack(xs), chunk, count), *pieces)

"""The characteristics: the ODE flows into which the SDE splits while the action is constant.

The generator is L = L_0 + L_1 + ... + L_d, with L_0 = h . grad for the drift and
L_j = sigma_j' hess sigma_j / 2 for each column of the noise. Composing their semigroups
symmetrically has weak order 2 for any noise, commuting or not. exp(dt L_j) is the mean over the
flow along sigma_j for a time N(0, dt), with half of Ito's correction before and half after: the
Ninomiya-Victoir scheme (see docs/methods.md). The correction is not added to the drift, because
there it would push a square-root process through zero.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._problem.model import Model, Sparsity
from .region import Region, State, amended

Scalar = Float[Array, ""]
Action = Float[Array, " m"]
# The displacement of the state, then the discounted reward collected on the way and, if the
# discount rate varies, its integral.
Move = Float[Array, " n+integrals"]


class Start(NamedTuple):
    """Where a flow starts, and for how long it runs: a time, or a Brownian increment.

    It may hold many starts, along a last axis of its arrays, and their moves then have that axis
    too. They share a scalar.
    """

    t: Scalar
    s: State
    a: Action
    length: Scalar

    def at_each(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply a `function` of one start, and of its part of the `arrays`, to all the starts."""
        if self.s.ndim == 1:
            return function(self, *arrays)
        axes = jax.tree.map(lambda x: -1 if jnp.ndim(x) else None, (self, *arrays))
        rows = jax.vmap(lambda *one: list(function(*one)), axes, -1)(self, *arrays)
        return jnp.stack(jax.lax.optimization_barrier(rows))  # XLA vectorises each row by itself.

    def no_move(self, part: Sparsity) -> Move:
        return jnp.zeros((len(self.s) + part.integrals, *self.s.shape[1:]), self.s.dtype)


Field = Callable[[Scalar, Start, Move], Move]  # For one start.


class Integrator(Protocol):
    def __call__(self, field: Field, part: Sparsity, start: Start) -> Move:
        """Return y(1), where y' = start.length field(u, start, y) and y(0) = 0."""


class _ClassicalRungeKutta(diffrax.AbstractERK):
    """The classical RK4 method. A lower order along the noise would reduce the weak order."""

    tableau: ClassVar = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0.0, 0.5]), np.array([0.0, 0.0, 1.0])),
        b_sol=np.array([1.0, 2.0, 2.0, 1.0]) / 6,
        b_error=np.zeros(4),
        c=np.array([0.5, 0.5, 1.0]),
    )
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        return 4


class Diffrax(eqx.Module):
    """The integrator of the exact (not learned) Bellman operator: one RK4 step by diffrax.

    It calls `step` directly, because `diffeqsolve` adds a host callback and compiles more slowly.
    Many starts are one system. Under `vmap`, diffrax would spend most of its time on transposing.
    """

    def __call__(self, field: Field, part: Sparsity, start: Start) -> Move:
        def slopes(u: Any, y: Move, _: None = None) -> Move:
            return start.length * start.at_each(functools.partial(field, jnp.asarray(u)), y)

        zero, one = jnp.zeros((), start.s.dtype), jnp.ones((), start.s.dtype)
        if not (part.is_multiplicative or part.column is None):
            return slopes(zero, start.no_move(part))  # The field is constant along its own flow.
        term = diffrax.ODETerm(slopes)
        solver = _ClassicalRungeKutta(scan_kind="bounded")  # Allows forward and reverse mode.
        return solver.step(term, zero, one, start.no_move(part), None, None, False)[0]


class Flows(eqx.Module):
    model: Model
    region: Region
    integrator: Integrator = Diffrax()

    def drift(self, start: Start, steps: int) -> Move:
        part, length, n = self.model.drift_part, start.length / steps, len(start.s)

        def step(k: Array, total: Move) -> Move:
            s = self.region.clip(start.s + total[:n])
            piece = Start(start.t + k * length, s, start.a, length)
            move = self.integrator(self.field(part), part, piece)
            discount = self._discount(k * length, total[n + 1 :])
            moved = amended(self.region.carry, start.s, total[:n] + move[:n])
            integrals = total[n] + discount * move[n], *(total[n + 1 :] + move[n + 1 :])
            return jnp.concatenate([moved, jnp.stack(integrals)])

        return jax.lax.fori_loop(0, steps, step, start.no_move(part))

    def noise(self, part: Sparsity, start: Start, duration: Scalar) -> State:
        """Return the displacement by one column of the noise, before boundary conditions apply."""

        def correction(start: Start) -> State:
            def column(s: State) -> State:
                return self.model.diffusion(start.t, self.region.fold(s), start.a)[:, part.column]

            s = start.s
            if not part.is_multiplicative:
                return jnp.zeros_like(s)
            if not self.model.noise_has_slopes:
                # A central difference with a step of order sqrt(duration) keeps the weak order.
                step = column(s) * jnp.sqrt(duration) / 16
                change = column(s + step) - column(s - step)
                return -2 * jnp.sqrt(duration) * jnp.nan_to_num(change, posinf=0, neginf=0)
            # Where a square root is floored at zero, its derivative is 0 times infinity.
            derivative = jax.jvp(column, (s,), (column(s),))[1]
            return -duration / 4 * jnp.nan_to_num(derivative, posinf=0, neginf=0)

        move = start.at_each(correction)
        move += self.integrator(self.field(part), part, start._replace(s=start.s + move))[:-1]
        return move + start._replace(s=start.s + move).at_each(correction)

    def field(self, part: Sparsity) -> Field:
        """Return the vector field of `part`, at the share u of a flow's length."""

        def noise(u: Scalar, start: Start, move: Move) -> Move:
            s = self.region.fold(start.s + move[:-1])
            column = self.model.diffusion(start.t, s, start.a)[:, part.column]
            return jnp.append(column, 0)

        def drift(u: Scalar, start: Start, move: Move) -> Move:
            n = start.s.size
            s = self.region.clip(start.s + move[:n])
            # Stay just inside the step, so a discontinuity at a decision time costs no accuracy.
            # The functions read the time in their own precision, even if the sweep has more.
            unit = jnp.finfo(self.model.terminal.inputs[0].dtype).eps
            inset = 4 * unit * (start.t + start.length)
            t = start.t + jnp.clip(u * start.length, inset, start.length - inset)
            point = t, s, start.a
            reward = self._discount(u * start.length, move[n + 1 :]) * self.model.reward(*point)
            integrals = (reward, self.model.rate(*point))[: part.integrals]
            return jnp.hstack([self.model.drift(*point), *integrals])

        return drift if part.column is None else noise

    def _discount(self, elapsed: Scalar, integral: Float[Array, " integrals-1"]) -> Scalar:
        return jnp.exp(-integral[0] if len(integral) else -self.model.discount * elapsed)

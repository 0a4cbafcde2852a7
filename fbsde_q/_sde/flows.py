"""The characteristics: the ODE flows into which the SDE splits while the action is constant.

The generator is L = L_0 + L_1 + ... + L_d, with L_0 = h . grad for the drift and
L_j = sigma_j' hess sigma_j / 2 for each column of the noise. Composing their semigroups
symmetrically has weak order 2 for any noise, commuting or not. exp(dt L_j) is the mean over the
flow along sigma_j for a time N(0, dt), with half of Ito's correction before and half after: the
Ninomiya-Victoir scheme (see docs/methods.md). The correction is not added to the drift, because
there it would push a square-root process through zero.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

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
Field = Callable[[Scalar, Move], Move]


class Start(eqx.Module):
    """Where a flow starts, and for how long it runs: a time, or a Brownian increment."""

    t: Scalar
    s: State
    a: Action
    length: Scalar


class Integrator(Protocol):
    def __call__(self, field: Field, part: Sparsity, start: Start) -> Move:
        """Return y(1), where y' = field(u, y) and y(0) = 0."""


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
    """

    def __call__(self, field: Field, part: Sparsity, start: Start) -> Move:
        zero, one = jnp.zeros((), start.s.dtype), jnp.ones((), start.s.dtype)
        origin = jnp.zeros(start.s.size + part.integrals, start.s.dtype)
        if not (part.is_multiplicative or part.column is None):
            return field(zero, origin)  # The field is constant along its own flow.
        term = diffrax.ODETerm(lambda u, y, _: field(jnp.asarray(u), y))
        solver = _ClassicalRungeKutta(scan_kind="bounded")  # Allows forward and reverse mode.
        return solver.step(term, zero, one, origin, None, None, False)[0]


class Flows(eqx.Module):
    model: Model
    region: Region
    integrator: Integrator = Diffrax()

    def drift(self, start: Start, steps: int) -> Move:
        part, length, n = self.model.drift_part, start.length / steps, start.s.size

        def step(k: Array, total: Move) -> Move:
            s = self.region.clip(start.s + total[:n])
            piece = Start(start.t + k * length, s, start.a, length)
            move = self.integrator(self.field(part, piece), part, piece)
            discount = self._discount(k * length, total[n + 1 :])
            total += jnp.where(np.arange(move.size) == n, discount * move, move)
            return jnp.append(amended(self.region.carry, start.s, total[:n]), total[n:])

        return jax.lax.fori_loop(0, steps, step, jnp.zeros(n + part.integrals, start.s.dtype))

    def noise(self, part: Sparsity, start: Start, duration: Scalar) -> State:
        """Return the displacement by one column of the noise, before boundary conditions apply."""

        def column(s: State) -> State:
            return self.model.diffusion(start.t, self.region.fold(s), start.a)[:, part.column]

        def correction(s: State) -> State:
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

        move = correction(start.s)
        middle = Start(start.t, start.s + move, start.a, start.length)
        move += self.integrator(self.field(part, middle), part, middle)[:-1]
        return move + correction(start.s + move)

    def field(self, part: Sparsity, start: Start) -> Field:
        """Return the vector field of `part`, scaled so that its flow ends at u = 1."""

        def noise(u: Scalar, move: Move) -> Move:
            s = self.region.fold(start.s + move[:-1])
            column = self.model.diffusion(start.t, s, start.a)[:, part.column]
            return start.length * jnp.append(column, 0)

        def drift(u: Scalar, move: Move) -> Move:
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
            return start.length * jnp.hstack([self.model.drift(*point), *integrals])

        return drift if part.column is None else noise

    def _discount(self, elapsed: Scalar, integral: Float[Array, " integrals-1"]) -> Scalar:
        return jnp.exp(-integral[0] if integral.size else -self.model.discount * elapsed)

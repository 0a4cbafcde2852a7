"""One time step by ADI: Newton's method for the action, and a multiplier for the right to stop.

Stopping follows Ikonen and Toivanen. The force that held V up to the payoff a step ago is a source
in this step, and a projection then finds V and the new force. So the free boundary may cross any
number of cells in a step, with no iteration.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._bellman.climb import Incumbent
from .chain import Chain
from .geometry import Field
from .howard import Iterate, on_constraints, rounds_in_a_call
from .step import Step

_MOST_ROUNDS = 100
_LETS_GO = 1 / 8  # From 1 to 1/30 it matters little. Stiffer, a free boundary would lag.


class _Round(NamedTuple):
    value: Field  # Before the projection.
    policy: Incumbent
    size: Array  # What the last change of the actions gained, as a multiple of the allowance.
    number: Array


def split_step(step: Step, trial: Field | None = None) -> tuple[Iterate, Array, Array]:
    """Take one step, and return what `howard.solve_step` does."""
    state, held = step.state, _Held(step)
    pause = jnp.minimum(state.paused_at + rounds_in_a_call(step), _MOST_ROUNDS)
    if step.system.choices.is_single:
        value = held.evaluated(state.values[0], step.policy.actions)
        last = _Round(value, step.policy, jnp.zeros(()), state.paused_at)
    elif step.is_differentiable:
        frozen = Step(*jax.lax.stop_gradient((step.system, state, step.now)))
        last = _iterated(_Held(frozen), None, _MOST_ROUNDS)
        # By the envelope theorem, the derivative is that of the value of the fixed policy.
        value = held.evaluated(state.values[0], on_constraints(step, last.policy.actions))
        last = last._replace(value=last.value + (value - jax.lax.stop_gradient(value)))
    else:
        last = _iterated(held, trial, pause)
    is_paused = (last.size > 2) & (last.size < jnp.inf) & (last.number < _MOST_ROUNDS)
    return held.projected(last), last.size, is_paused


class _Held:
    """The linear equation of a step, in which the last step's force holds V up."""

    def __init__(self, step: Step) -> None:
        self.step, self.force, (later, before) = step, step.state.force, step.state.values
        # Under a peak of the payoff the force is too great to be known from the step before. So it
        # is a spring, which lets go once V has risen by a share of the most that it changes.
        change = jnp.where(step.is_live, abs(later - before) / step.allowance, 0).max()
        self.stiffness = self.force / (_LETS_GO * step.allowance.min() * (1 + change))

    def lift(self, v: Field | float) -> Field:
        gap = jnp.where(self.force > 0, self.step.payoff - v, 0)
        return jnp.where(gap > -jnp.inf, self.force + self.stiffness * gap, 0)

    def evaluated(self, v: Field, a: Array) -> Field:
        """Sweep from `v` toward the value of the actions `a`."""
        step, generator = self.step, self.step.waiting(a)
        fixed = self._is_fixed(generator.reward)
        stiffness = jnp.where(step.payoff > -jnp.inf, self.stiffness, 0)
        chain = Chain.of(step.geometry, generator, step.decay(generator) + stiffness, fixed)
        v = jnp.where(fixed, step.on_fixed, v)
        known = generator.reward + self.lift(0.0) + step.slope(jnp.zeros(()))
        return v + step.swept(chain, jnp.where(fixed, 0, known - chain.times(step.geometry, v)))

    def projected(self, last: _Round) -> Iterate:
        step, generator = self.step, self.step.waiting(last.policy.actions)
        fixed = self._is_fixed(generator.reward)
        # Giving back what a spring has held down would leave a spike, which could then grow.
        free = last.value - self.lift(last.value).clip(min=0) / step.weight
        stops = ~fixed & (free <= step.payoff)
        value = jnp.where(fixed, last.value, jnp.where(stops, step.payoff, free))
        force = jnp.where(stops, step.weight * (value - free), 0)
        fixed |= stops
        return Iterate(value, last.policy, None, fixed, generator, last.size, last.number, force)

    def _is_fixed(self, reward: Field) -> Array:
        return ~self.step.is_live | ~(reward > -jnp.inf)


def _iterated(held: _Held, trial: Field | None, last_round: Any) -> _Round:
    """Take the first actions from V extrapolated in time, and go on while new ones move V.

    The sweeps start from the last step's V. From the extrapolated one they could be unstable.
    """
    step, state, anchor = held.step, held.step.state, held.step.search(None).anchor()
    later, before = state.values
    guess = later + step.ratio * (later - before)
    guess = guess if trial is None else jnp.where(state.paused_at, trial, guess)

    def improved(last: _Round) -> _Round:
        at, known = (last.value, step.geometry.differences(last.value)), last.policy.actions
        policy, slack = step.improved(at, last.policy, step.site.generator(known), anchor)
        value = held.evaluated(jnp.where(last.number, last.value, later), policy.actions)
        # Later rounds also cut the splitting error, which is no reason to go on.
        new, old = step.search(at).objective(jnp.stack([policy.actions, known], axis=1))
        gain = jnp.where(last.number, (new - old - slack) / step.weight, jnp.inf)
        moved = jnp.where(step.is_live, jnp.fmin(abs(value - last.value), gain), 0)
        size = (moved / (step.allowance + step.rounding(value))).max()
        return _Round(value, policy, size, last.number + 1)

    def goes_on(last: _Round) -> Array:
        return (last.size > 2) & (last.number < last_round)

    first = _Round(guess, step.policy, jnp.array(jnp.inf), state.paused_at)
    return jax.lax.while_loop(goes_on, improved, first)

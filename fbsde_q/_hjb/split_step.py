"""One split time step: Newton's method for the action, and a multiplier for the right to stop.

The step starts from V extrapolated in time, and each pass corrects it by one rough linear solve.

Stopping follows Ikonen and Toivanen. The force that held V up to the payoff a step ago is a source
in this step, and a projection then finds V and the new force. So the free boundary may cross any
number of cells in a step. That alone has order 1 beside the boundary. A second pass with the new
force restores order 2.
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

_MOST_ROUNDS, _MOST_PASSES = 100, 4
# The force is a spring, as in an augmented Lagrangian. It lets go where V rises over the payoff by
# this share of the last change in V. A weaker spring learns the force slowly, and a stiffer one
# holds the free boundary back.
_LETS_GO = 1 / 8


class _Pass(NamedTuple):
    free: Field  # V before the projection.
    value: Field
    fixed: Array
    force: Field
    change: Array  # The most that V is likely to move in the next pass, over the allowance.


class _Round(NamedTuple):
    last: _Pass
    policy: Incumbent
    size: Array  # What the last change of the actions gained, over the allowance.
    number: Array


def split_step(step: Step, trial: Field | None = None) -> tuple[Iterate, Array, Array]:
    """Take one step, and return what `howard.solve_step` does."""
    state, policy = step.state, step.policy
    if step.system.choices.is_single:
        last, size, number = _evaluated(step, policy.actions), jnp.zeros(()), state.paused_at
    elif step.is_differentiable:
        frozen = Step(*jax.lax.stop_gradient((step.system, state, step.now)))
        last, policy, size, number = _iterated(frozen, None, _MOST_ROUNDS)
        # By the envelope theorem, the derivative is that of the value of the fixed policy.
        fixed_policy = _evaluated(step, on_constraints(step, policy.actions))
        value, force = (
            getattr(last, x) + (y - jax.lax.stop_gradient(y))
            for x, y in [("value", fixed_policy.value), ("force", fixed_policy.force)]
        )
        last = last._replace(value=value, force=force)
    else:
        pause = jnp.minimum(state.paused_at + rounds_in_a_call(step), _MOST_ROUNDS)
        last, policy, size, number = _iterated(step, trial, pause)
    generator = step.waiting(policy.actions)
    solved = Iterate(last.value, policy, None, last.fixed, generator, size, number, last.force)
    return solved, size, (size > 2) & (size < jnp.inf) & (number < _MOST_ROUNDS)


def _evaluated(step: Step, a: Array) -> _Pass:
    def passed(_: Array, last: _Pass) -> _Pass:
        return _passed(step, last, a)

    def if_needed(k: Array, last: _Pass) -> _Pass:
        return jax.lax.cond(k < _passes(step), passed, lambda _, x: x, k, last)

    if step.is_differentiable and step.model.stopping is not None:  # It needs a fixed count.
        return jax.lax.fori_loop(0, _MOST_PASSES, if_needed, _first(step))
    return jax.lax.fori_loop(0, _passes(step), passed, _first(step))


def _passes(step: Step) -> Any:
    """Count the passes. A projection leaves ripples, which matter only in a step that is read."""
    if step.model.stopping is None:
        return 1
    return jnp.where(step.now.is_covered, _MOST_PASSES, 2)


def _first(step: Step) -> _Pass:
    (later, before), state = step.state.values, step.state
    assert state.force is not None
    guess, change = step.extrapolated(later, before), _size(step, later - before)
    return _Pass(guess, later, state.fixed, state.force, change)


def _passed(step: Step, last: _Pass, a: Array) -> _Pass:
    """Move toward the value of the actions `a` under the last force, and project the result."""
    generator, geometry = step.waiting(a), step.geometry
    fixed = ~step.is_live | ~(generator.reward > -jnp.inf)
    is_held = (last.force > 0) & (step.payoff > -jnp.inf)
    force, payoff = (jnp.where(is_held, x, 0) for x in (last.force, step.payoff))
    stiffness = force / jax.lax.stop_gradient(_LETS_GO * last.change * step.allowance.min())

    chain = Chain.of(geometry, generator, step.decay(generator) + stiffness, fixed)
    known = generator.reward + force + stiffness * payoff + step.slope(jnp.zeros(()))
    v = jnp.where(fixed, step.on_fixed, last.free)
    v += step.split_solver(chain)(jnp.where(fixed, 0, known - chain.times(geometry, v)))

    # Giving back what a spring has held down would leave a spike, which could then grow.
    unheld = v - jnp.maximum(force + stiffness * (payoff - v), 0) / step.weight
    stops = ~fixed & (unheld <= step.payoff)
    value = jnp.where(fixed, v, jnp.where(stops, step.payoff, unheld))
    force = jnp.where(stops, step.weight * (value - unheld), 0)
    return _Pass(v, value, fixed | stops, force, _size(step, value - v))


def _size(step: Step, change: Field) -> Array:
    """Measure a change in V by the allowance. A change far below that counts as that much."""
    return jnp.where(step.is_live, abs(change) / step.allowance, 0).max() + _LETS_GO


def _iterated(step: Step, trial: Field | None, last_round: Any) -> _Round:
    """Take the first actions from V extrapolated in time, and go on while new ones move V."""
    state, anchor, first = step.state, step.search(None).anchor(), _first(step)
    if trial is not None:
        first = first._replace(free=jnp.where(state.paused_at, trial, first.free))

    def improved(before: _Round) -> _Round:
        v, known = before.last.free, before.policy.actions
        at = v, step.geometry.differences(v)
        policy, slack = step.improved(at, before.policy, step.site.generator(known), anchor)
        last = _passed(step, before.last, policy.actions)
        # Later rounds also cut the error of the linear solve, which is no reason to go on.
        new, old = step.search(at).objective(jnp.stack([policy.actions, known], axis=1))
        gain = jnp.where(before.number, (new - old - slack) / step.weight, jnp.inf)
        moved = jnp.where(step.is_live, jnp.fmin(abs(last.free - v), gain), 0)
        size = (moved / (step.allowance + step.rounding(last.free))).max()
        return _Round(last, policy, size, before.number + 1)

    def goes_on(x: _Round) -> Array:
        return ((x.size > 2) | (x.number < _passes(step))) & (x.number < last_round)

    start = _Round(first, step.policy, jnp.array(jnp.inf), state.paused_at)
    return jax.lax.while_loop(goes_on, improved, start)

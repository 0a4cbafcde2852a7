"""Howard's policy iteration for one time step: which action to take, and where to stop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import along, rounding
from .._bellman.climb import Incumbent
from .._bellman.stationary import policy_iteration
from .._platform import platform
from .chain import Chain
from .geometry import Field
from .hamiltonian import Generator
from .intervention import Moves
from .obstacle import released
from .step import Step
from .system import FAILED

# Later rounds move a free boundary by Howard's rule alone, which cannot cycle.
_NEWTON_ROUNDS = 6
# The factor by which a round cuts its policy's residual. The next policy would undo a finer answer.
_REDUCTION = 0.05
_USUAL_ROUNDS = 100
# The host checks the time limit between compiled calls, so a call takes only about so many nodes
# times steps, or times the rounds of one step. An accelerator is that much faster.
_WORK_OF_A_CALL = {"cpu": 2**18, "other": 2**24}
_FEWEST_ROUNDS = 8
_BINDING = 1e-4  # A drift counts as 0 if it is below this share of the action's contribution to it.


class Iterate(NamedTuple):
    value: Field
    policy: Incumbent
    moves: Moves | None
    fixed: Array  # Where V is the payoff, or the node is not used.
    generator: Generator  # The coefficients of the equation under the policy.
    change: Array  # The change in V over the last round, in units of rounding.
    number: Array
    force: Field | None = None  # See `State`.


def _most_rounds(shape: tuple[int, ...]) -> int:
    """Return the limit on rounds, which lets a free boundary cross the grid one node at a time."""
    return _USUAL_ROUNDS + sum(shape)


def updates_in_a_call(shape: tuple[int, ...], work: float = 1) -> int:
    return int(_WORK_OF_A_CALL.get(platform(), _WORK_OF_A_CALL["other"]) / work / math.prod(shape))


def rounds_in_a_call(step: Step) -> int:
    """Return the rounds after which a step pauses, for the host to resume it."""
    marks = sum(len(x.marks.values) for x in step.model.jumps)  # Each costs as much as a node.
    rounds = updates_in_a_call(step.geometry.shape) // max(marks, 1)
    return min(max(rounds, _FEWEST_ROUNDS), _USUAL_ROUNDS)


def solve_step(step: Step, trial: Field | None = None) -> tuple[Iterate, Array, Array]:
    """Solve one step, or go on with a paused one from its `trial` V.

    Return the last iterate, its residual as a multiple of the tolerance, and whether it is paused.
    """
    most = _most_rounds(step.geometry.shape)
    if not step.is_differentiable:
        pause = jnp.minimum(step.state.paused_at + rounds_in_a_call(step), most)
        last, size = _iterated(step, trial, pause)
        if step.model.terms:  # The iteration drops the jumps' large arrays, so rebuild them.
            last = last._replace(generator=step.generator(last.policy.actions, last.moves))
        return last, size, (last.number == pause) & (pause < most) & (size > 2) & (size < jnp.inf)
    frozen = Step(*jax.lax.stop_gradient((step.system, step.state, step.now)))
    last, size = _iterated(frozen, None, most)
    # By the envelope theorem, the derivative is that of the value of the fixed policy.
    generator = step.generator(on_constraints(step, last.policy.actions), last.moves)
    value = step.evaluated(last.value, generator, last.fixed, 0.0, 1e-4)
    return last._replace(generator=generator, value=value), size, jnp.array(False)


def on_constraints(step: Step, a: Array) -> Array:
    """Return `a`, with a derivative that keeps the drift at 0 where a state constraint binds."""
    faces, choices = np.array(step.system.states.boundary), step.system.choices
    for i, side in np.argwhere(faces == "constrain") if choices.moving else ():
        across = jax.value_and_grad(lambda t, s, a, i=i: step.model.drift(t, s, a)[i], 2)
        drift, slope = step.site.at(across, a)
        is_free = along(np.isin(np.arange(len(a)), choices.moving), 0, a.ndim)
        slope = jax.lax.stop_gradient(slope) * is_free
        reach, size = abs(slope * a).sum(axis=0), (slope**2).sum(axis=0)
        binds = step.geometry.axes[i].faces[side] & (abs(drift) < _BINDING * reach)
        change = drift - jax.lax.stop_gradient(drift)
        a -= jnp.where(binds, slope / jnp.where(binds, size, 1), 0) * change
    return a


def _iterated(step: Step, trial: Field | None, last_round: Any) -> tuple[Iterate, Array]:
    """Run Howard's algorithm. A new step starts from V extrapolated from the last two steps."""
    state, geometry, anchor = step.state, step.geometry, step.search(None).anchor()
    # Where the process can rest, a guess that is too high would stay. So V rises from the payoff.
    guess = jnp.where(step.can_rest, step.payoff, step.extrapolated(*state.values))
    stops, done = state.stops | step.can_rest, state.paused_at
    if trial is not None:
        guess, stops = jnp.where(done, trial, guess), jnp.where(done, state.fixed, stops)
    # Interventions cannot form a cycle that takes no time if each gains on a policy's true value.
    # A stationary step has no diagonal that would keep a rough value near the true one.
    reduction = 0.0 if state.moves is not None and step.system.is_stationary else _REDUCTION

    def improve(last: Iterate) -> tuple[Array, Callable[[Any], Iterate]]:
        v, quotients = last.value, geometry.differences(last.value)
        jitter = step.jitter(quotients, last.generator)
        policy, allowed = step.improved((v, quotients), last.policy, last.generator, anchor)
        generator, moves = step.waiting(policy.actions), last.moves
        slack = step.slack(v, generator.reward)
        going_on = generator(v, quotients) + step.slope(v)
        is_moving = jnp.array(False)
        # The first round keeps the given interventions, which are better than an interpolated V.
        is_kept = (last.number == 0) & (moves is not None and step.system.is_stationary)
        if moves is not None:
            gain, best = step.interventions.best(
                (v, quotients), moves, step.settings.blocks, allowed
            )
            # A new intervention must bring a strict gain, so that no cycle of them forms.
            # An old one ends only if waiting gains: its own loss is what the linear solve left.
            to_stay = jnp.where(going_on > slack, going_on - slack, -jnp.inf)
            least = jnp.where(moves.kind >= 0, to_stay, jnp.maximum(going_on, 0) + slack)
            least = jnp.where(is_kept, jnp.where(moves.kind < 0, jnp.inf, -jnp.inf), least)
            acts = gain > jnp.where(going_on > -jnp.inf, least, -jnp.inf)
            excess = jnp.where(
                (moves.kind >= 0) & ~acts & (last.number < _NEWTON_ROUNDS), going_on, 0
            )
            acts &= ~released(geometry, acts & step.is_live, excess, going_on, -gain)
            best = best._replace(kind=jnp.where(acts, best.kind, -1))
            is_moving, moves = ((best.kind != moves.kind) & step.is_live).any(), best
            generator, going_on = (
                step.interventions.taken(generator, moves),
                jnp.where(acts, gain, going_on),
            )
            slack = step.slack(v, generator.reward)
        chain = Chain.of(geometry, generator, step.decay(generator), jnp.array(False))
        # A node that is never left must stop, unless staying there for ever has a finite value.
        may_stay = step.can_rest | step.model.is_average
        stopping = (step.payoff - v) * (chain.total_rate + may_stay * step.speed)
        # A tie keeps the last decision, or rounding would stop and free whole regions in turn.
        # Where moving is free, a tie stops, or the policy might circle for ever.
        margin = jnp.where(last.fixed | step.can_rest, slack, -slack)
        fixed = ~(going_on > stopping + margin) | ~step.is_live
        counts = step.is_live & ~(fixed & last.fixed)
        residual = jnp.where(counts, abs(jnp.fmax(going_on, stopping)), 0)
        # Where the action has stayed, the residual is that of the damping, which must die away.
        slack += jitter * (policy.actions != last.policy.actions).any(axis=0)
        # A residual that the rounding of V explains may stall the iteration, but is no failure.
        is_rounding = residual < 4 * rounding() * chain.total_rate * abs(v)
        size = jnp.minimum(residual / slack, jnp.where(is_rounding, FAILED / 2, jnp.inf)).max()
        # A free boundary that is still moving has not stalled, however small its residual.
        is_moving |= (fixed != last.fixed).any()
        size = jnp.where((size > 2) & is_moving, jnp.maximum(size, FAILED), size)

        def evaluate(damping: Any) -> Iterate:
            still_fixed = fixed
            if step.model.stopping is not None:
                is_new = last.fixed & ~fixed & (last.number < _NEWTON_ROUNDS)
                stops = fixed & step.is_live & (step.stopping >= step.payoff)
                excess = jnp.where(is_new, going_on, 0)
                still_fixed &= ~released(geometry, stops, excess, going_on, v - step.payoff)
            new = step.evaluated(v, generator, still_fixed, damping, reduction)
            scale = 4 * rounding() * (abs(new) + abs(new).min(where=counts, initial=jnp.inf))
            change = jnp.where(geometry.is_used & (new != v), abs(new - v) / scale, 0).max()
            # A round that kept its policy says nothing about convergence.
            change = jnp.where(is_kept, jnp.inf, change)
            return Iterate(
                new,
                policy,
                moves,
                still_fixed,
                generator._replace(jumps=()),
                change,
                last.number + 1,
            )

        # The first round always solves. Later, a change within rounding ends the iteration too.
        return jnp.where(last.change < 0, jnp.inf, jnp.fmin(size, last.change)), evaluate

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step.site.generator, state.policy.actions))
    first = Iterate(guess, step.policy, state.moves, stops, blank, -jnp.ones(()), done)
    return policy_iteration(improve, first, done, last_round)

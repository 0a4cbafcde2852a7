"""One step back in time of the HJB equation, max(V_t + max_a H(a), payoff - V, M V - V) = 0.

The payoff is that of stopping or of an exit, and M V is the value of the best intervention. The
step is implicit, by the backward differentiation formula BDF2, and `split_step` or `howard` solves
it. With an infinite horizon there is one step, in which V_t is 0, or minus the gain for the
long-run average.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import along
from .._bellman.climb import Incumbent, best_of
from .._problem.terms import JumpTerm
from . import edge
from .chain import Chain
from .equations import Equations
from .geometry import Field, Quotients
from .hamiltonian import Generator
from .intervention import Moves
from .linear import Solve
from .maximise import Search
from .system import State, System, TimeStep, any_action, giving_up, open_faces

_OF_AN_INSTANT = 1e-3  # The share of all the steps' tolerance that one across a date may use.
# The shares of the residual that the linear solve of a split step may leave. Extrapolating over a
# step of twice the length multiplies an error by up to 5, so a fifth keeps it from growing.
_ROUGH, _CLOSE = 1 / 5, 1e-6
_SHRUNK = np.array([1, 1 / 8, 1 / 64, 1 / 512, 0])  # The factors that make an action smaller.


class Step:
    """The equation of one time step. Where V is above the payoff, H + `slope`(V) = 0."""

    def __init__(
        self, system: System, state: State, now: TimeStep, is_differentiable: bool = False
    ) -> None:
        self.system, self.state, self.now = system, state, now
        self.is_differentiable = is_differentiable
        self.model, self.geometry, self.settings = system.model, system.geometry, system.settings
        self.site = system.site(now.t)
        outer = None
        if self.geometry.inside is not None:
            outer = jnp.nan_to_num(self._exit_value_at(self.site.s), posinf=0, neginf=0)
            offsets = edge.offsets(self.geometry, self._exit_value_at, outer)
            self.site = self.site._replace(offsets=offsets)
        self.policy = state.policy  # Where the search starts.
        if not system.choices.is_bounded and open_faces(system.states):
            self._limit_outflow()
        self.stopping = jnp.full(self.geometry.shape, -jnp.inf)
        if self.model.stopping is not None:
            self.stopping = self.site.at(self.model.stopping)
        self.payoff = jnp.maximum(self.stopping, self._exit_value())
        if now.floor is not None:
            self.payoff = jnp.maximum(self.payoff, now.floor)
        # The nodes that have an equation.
        self.is_live = self.geometry.is_used
        if self.geometry.inside is not None and outer is not None:
            self.is_live &= self.geometry.inside
            self.payoff = jnp.where(self.geometry.inside, self.payoff, outer)
            self.stopping = jnp.where(self.geometry.inside, self.stopping, -jnp.inf)
        self.can_rest = self.is_live & self._can_rest()
        self.payoff = jnp.where(self.can_rest, self.payoff.clip(0), self.payoff)
        if system.is_stationary:
            is_lost = system.at_ends(self.settings.absorbs) & self.is_live
            self.payoff = jnp.where(
                is_lost, jnp.maximum(self.payoff, self.settings.when_lost), self.payoff
            )
            self.is_live &= ~is_lost
        self.payoff = jnp.maximum(
            self.payoff, giving_up(self.model, self.settings, system.is_stationary)
        )
        self.on_fixed = jnp.where(self.payoff > -jnp.inf, self.payoff, -self.settings.penalty)
        n = len(self.geometry.axes)
        # Where V was the payoff a step ago, V may be discontinuous in time, and BDF2 would mistake
        # that for a slope.
        self.ratio = now.ratio if self.model.stopping is None else now.ratio * ~state.stops
        # Where V has halved within a step, BDF2 may overshoot zero, and a policy would go there.
        is_stiff = self.settings.is_monotone & (abs(state.values[1]) > 2 * abs(state.values[0]))
        self.ratio = jnp.where(is_stiff, 0, self.ratio)
        self.weight = now.inverse_length * (1 + 2 * self.ratio) / (1 + self.ratio)
        self.memory = now.inverse_length * self.ratio**2 / (1 + self.ratio)
        chance = math.prod(along(x, i, n) for i, x in enumerate(self.settings.importance))
        # The tolerance is wider where few paths go, but its mean along paths barely grows.
        self.tolerance = jnp.clip(30 * chance, 1e-6, 1) ** -0.5 * self.settings.tolerance
        # The change in V that so much residual makes over a lifetime.
        self.allowance = self.tolerance / jnp.maximum(1 / now.horizon, self.model.discount)
        # So short a step only straddles a date. Its tolerance is for V, and not for a rate.
        shortness = now.t * now.inverse_length
        self.is_instant = 64 * system.precision * shortness > 1
        self.tolerance *= jnp.where(self.is_instant, _OF_AN_INSTANT * shortness, 1)
        # On the far field, a process that is far away moves slowly for its distance. But a path
        # that strays there sets the gain of a long-run average, unless it is damped as in the box.
        is_slow = self.settings.is_scout & (not self.model.is_average)
        self.speed = self.settings.speed * jnp.where(is_slow, chance, 1)
        solved = self.tolerance, self.settings.speed, system.origin(), system.is_stationary
        self.equations = Equations(self.geometry, *solved, is_differentiable)
        self.interventions = system.interventions(self.site, now.inverse_length)
        timed = (x for x in self.model.jumps if x.reads_time and not x.reads_action)
        self.passive = (
            *system.steady,
            *self.site.jumps(timed, any_action(system.choices, self.geometry)),
        )

    def waiting(self, a: Array) -> Generator:
        """Return the generator under the actions `a`, with no intervention."""
        return self._controlled(a).jumping(*self.passive)

    def generator(self, a: Array, moves: Moves | None) -> Generator:
        """Return the generator under the actions `a` and the interventions `moves`."""
        return (
            self.waiting(a) if moves is None else self.interventions.taken(self.waiting(a), moves)
        )

    @property
    def jump_terms(self) -> list[JumpTerm]:
        """List the model's jumps in the order in which a generator holds them."""
        return sorted(self.model.jumps, key=lambda x: 0 if x.reads_action else 1 + x.reads_time)

    def evaluated(
        self, v: Field, generator: Generator, fixed: Array, damping: Any, reduction: float
    ) -> Field:
        """Evaluate a policy as a correction to `v`, which loses few digits in float32."""
        v = jnp.where(fixed, self.on_fixed, v)
        chain = Chain.of(self.geometry, generator, self.decay(generator), fixed)
        known = jnp.where(fixed, 0, generator.reward) + generator.clock * (
            self.slope(v) + self.weight * v
        )
        residual = jnp.where(fixed, 0, known - chain.times(self.geometry, v))
        return v + self.solver(chain, generator.clock, damping, reduction)(residual)

    def solver(self, chain: Chain, clock: Field, damping: Any, reduction: float) -> Solve:
        """Build a linear solver for the chain, with `damping` as a discount where there is none.

        Without a discount, a policy that never ends the process would make the matrix singular.
        """
        if self.system.is_split:
            return self.split_solver(chain)
        # If damped as much, an intervention's V would lag, and its target would move back to it.
        share = jnp.maximum(clock, self.system.precision * self.system.is_stationary)
        damping *= self.speed * jnp.where(chain.decay > 0, 0, share)
        return self.equations.solver(chain._replace(decay=chain.decay + damping), clock, reduction)

    def split_solver(self, chain: Chain) -> Solve:
        """Build the linear solver of a split step, which only has to correct a good guess.

        A derivative has no such guess. The scout's solves must agree far within their own error.
        """
        is_close = self.is_differentiable | self.settings.is_scout
        return self.equations.swept_solver(chain, jnp.where(is_close, _CLOSE, _ROUGH))

    def extrapolated(self, later: Field, before: Field) -> Field:
        """Guess a function's values now, from those of the last two steps."""
        return later + self.ratio * (later - before)

    def slope(self, v: Field) -> Field:
        """Return BDF2's time derivative if V is `v` now, less the gain of a long-run average."""
        later, before = self.state.values
        return self.weight * (later - v) + self.memory * (later - before) - self.equations.gain(v)

    def decay(self, generator: Generator) -> Field:
        return generator.rate + generator.clock * self.weight

    def slack(self, v: Field, reward: Field) -> Field:
        """Return the residual that policy iteration may leave: the tolerance plus rounding."""
        return self.tolerance + self.rounding(reward, self.model.discount * v, self.slope(v))

    def jitter(self, quotients: Quotients, generator: Generator) -> Field | float:
        """Return what another action may gain by the rounding of the drift alone.

        With no reward, the terms of H cancel, and this is all that limits a search.
        """
        if not self.system.choices.moving:
            return 0.0
        return self.rounding(*(generator.drift[i] * x for i, x in quotients.first.items()))

    def search(self, at: tuple[Field, Quotients] | None) -> Search:
        is_feasible = None if self.model.feasible is None else self.site.is_feasible

        def objective(a: Array) -> Array:
            """Return H less its rounding error, so that a huge action cannot win by rounding."""
            assert at is not None
            generator = self._controlled(a)
            return generator(*at) - self.rounding(generator.reward)

        parts = objective, is_feasible, self.geometry.shape
        return Search(self.system.choices, *parts, self.system.precision, self.site.retracted)

    def improved(
        self, at: tuple[Field, Quotients], policy: Incumbent, generator: Generator, anchor: Any
    ) -> tuple[Incumbent, Field]:
        """Improve a `policy` that has this `generator`. Also return the gain that it may forgo."""
        slack = self.slack(at[0], generator.reward) + self.jitter(at[1], generator)
        slack, lead = jnp.where(self.is_live, slack, jnp.inf), self.rounding(generator.reward)
        given = policy, self.settings.blocks, anchor, lambda h: slack + self.rounding(h)
        return self.search(at)(*given, lead=lead), slack

    def rounding(self, *terms: Array) -> Field:
        sizes = (jnp.nan_to_num(abs(x), posinf=0) for x in terms)
        return 4 * self.system.precision * functools.reduce(jnp.add, sizes, jnp.zeros(()))

    def _controlled(self, a: Array) -> Generator:
        terms = (x for x in self.model.jumps if x.reads_action)
        generator = self.site.generator(a)
        if self.model.varying_discount is not None and not self.system.is_stationary:
            generator = self._fitted(generator)
        return generator.jumping(*self.site.jumps(terms, a))

    def _fitted(self, generator: Generator) -> Generator:
        """Replace a discount rate below -1 / (2 step) by one whose step grows about as much.

        Far from the box a rate may be below -1 / step, which would make the matrix indefinite.
        The motion shrinks with the diagonal, or such a step would carry the process anywhere.
        """
        share = jnp.exp(jnp.minimum(generator.rate / self.weight + 1 / 2, 0))
        rate = jnp.where(share < 1, self.weight * (share / 2 - 1), generator.rate)
        slowed = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), x, share * x), generator)
        return slowed._replace(rate=rate, clock=generator.clock)

    def _exit_value_at(self, s: Array) -> Field:
        assert self.model.exit_value is not None
        return self.site._replace(s=s).at(self.model.exit_value)

    def _exit_value(self) -> Field | float:
        """Return the exit value on absorbing boundaries where some action exits, and else -inf."""
        if not self.model.exits:
            return -math.inf
        leaves = self.site.exits(self._scanned()).any(axis=0)
        return jnp.where(leaves, self._exit_value_at(self.site.s), -jnp.inf)

    def _can_rest(self) -> Array:
        """Mark where the process can stay for ever, with no reward and no discount.

        V is at least 0 there, but the equation does not say so: resting leaves any V as it is.
        Actions that drift both ways along one axis can take turns.
        """
        can_end = self.model.stopping is not None or self.model.exit_value is not None
        if not (self.system.is_stationary and can_end) or self.model.jumps or self.model.is_average:
            return jnp.array(False)
        choices, tries = self.system.choices, self._tries()
        if choices.moving:
            idle = along(jnp.clip(0, *choices.ends), 0, tries.ndim)
            tries = jnp.hstack([tries, tries.at[np.array(choices.moving)].set(idle)])
        generator = self.site.generator(tries)
        is_free = (generator.reward == 0) & (generator.rate == 0) & (sum(generator.variance) == 0)
        drift = jnp.stack(generator.drift)
        is_along = is_free & (abs(drift) == abs(drift).sum(axis=0))
        down, up = ((is_along & (way * drift >= 0)).any(axis=1) for way in (-1, 1))
        return (down & up).any(axis=0)

    def _limit_outflow(self) -> None:
        """Let no action leave an open end faster than the process does by itself, or than it must.

        The ends reflect at no cost, which an unbounded action would exploit.
        """
        choices, faces = self.system.choices, open_faces(self.system.states)

        def outflow(a: Array, if_forbidden: float | None = None) -> Array:
            rate = self.site.outflow(generator := self.site.generator(a), faces)
            is_forbidden = ~(generator.reward > -jnp.inf)
            return rate if if_forbidden is None else jnp.where(is_forbidden, if_forbidden, rate)

        def slowest(tries: Array) -> tuple[Array, Array]:
            none = jnp.full(self.geometry.shape, -jnp.inf), self.policy.actions
            height, a, _ = best_of(lambda a: -outflow(a, jnp.inf), tries, none)
            return -height, a

        # The scan of an unbounded set is coarse, so its slowest action is also tried smaller.
        a, moving = slowest(self._tries())[1][:, None], np.array(choices.moving)
        idle = along(jnp.clip(0, *choices.ends), 0, a.ndim)
        smaller = idle + (a[moving] - idle) * along(_SHRUNK, 1, a.ndim)
        tries = a.repeat(len(_SHRUNK), axis=1).at[moving].set(smaller)
        least, a = slowest(tries)
        most = jnp.fmax(least, outflow(tries[:, -1]))
        most += self.rounding(most)
        # The search could miss the few actions that are left, so it starts from one.
        is_over = outflow(self.policy.actions) > most
        self.policy = self.policy._replace(actions=jnp.where(is_over, a, self.policy.actions))
        self.site = self.site._replace(most_outflow=(faces, most))

    def _scanned(self) -> Generator:
        """Return the generator under each action in the first block of a scan."""
        return self.site.generator(self._tries())

    def _tries(self) -> Array:
        tries = jnp.asarray(self.system.choices.block(0), float)
        return tries.reshape(*tries.shape, *[1] * len(self.geometry.axes))

"""One implicit step of the HJB equation, max(V_t + max_a H(a), payoff - V) = 0.

Time is differenced by BDF2. Howard's policy iteration solves each step, and with an infinite
horizon the one step has no time derivative. The payoff is that of stopping or of an exit.

The variance that makes the differences monotone leaves an error of order 1. Its leading term obeys
a linear equation with the same matrix, and is taken off: a deferred correction. Bounds on the
errors that a coarser grid would share are further such equations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record, along, rounding
from .._bellman.stationary import policy_iteration
from .._problem.model import Model
from .._problem.sets import Box, Discrete
from .chain import MOST_IN_A_BLOCK, Chain, Equations
from .hamiltonian import Generator, Site
from .lattice import Field, Lattice, Quotients
from .maximise import Incumbent, Search, scan_blocks
from .obstacle import contact_error, released

# The functions that a step carries: V before its correction, that correction, and then bounds on
# the errors from: a free boundary between nodes, a payoff that peaks between steps, the search over
# actions, states with no allowed action, and each open face.
VALUE, CORRECTION, CONTACT, PEAKS, SEARCH, DEAD_ENDS, FACES = range(7)
# Policy iteration has failed if it leaves a residual of so many tolerances.
FAILED = 100
# A scan is checked against so many times as many actions.
_AUDIT = 16
# Later rounds move a free boundary by Howard's rule alone, which cannot cycle.
_NEWTON_ROUNDS = 6
_MOST_FLUX = 16  # Through an end of the grid, over the usual.


class Settings(NamedTuple):
    """What a step needs beside its grid."""

    blocks: Int[AnyArray, ""]  # Of the scan over actions.
    tolerance: Float[AnyArray, ""]  # For the residual in the box, a reward rate.
    importance: tuple[AnyArray, ...]  # By axis, about the chance that the process gets to a node.
    walls: Bool[AnyArray, "n 2"]  # The faces past which a function is undefined.
    penalty: Float[AnyArray, ""]  # The cost of a state in which no action is allowed.
    speed: Float[AnyArray, ""]  # About the rate at which the process crosses the box.


class TimeStep(NamedTuple):
    """One step back in time, to `t`. With all else 0 it is the stationary equation."""

    t: Any
    inverse_length: Any
    ratio: Any  # Its length over that of the step before. With 0 it is an implicit Euler step.
    number: Any


class State(NamedTuple):
    fields: Float[Array, "fields *grid"]
    previous: Float[Array, "fields *grid"]  # One step later in time.
    policy: Incumbent
    stops: Bool[Array, "*grid"]
    # Time integrals under the policy: of the drift's downward and upward parts, and the variance.
    motion: Float[Array, "3 n *grid"]
    residual: Array  # The largest that policy iteration has left, in tolerances.


class _Iterate(NamedTuple):
    value: Field
    policy: Incumbent
    fixed: Array
    found: Generator
    change: Array  # By the last round, in units of rounding.
    number: Array


class Stepper(Record):
    model: Model
    lattice: Lattice
    settings: Settings
    states: Box
    choices: Box | Discrete
    is_stationary: bool = eqx.field(static=True)
    # The rounding of the user's functions, which keep their own precision.
    precision: float = eqx.field(static=True)

    def start(self, guess: AnyArray | None, count: int) -> State:
        """At T, or from a `guess` at the stationary V. It carries `count` functions."""
        shape, site = self.lattice.shape, self._site(0.0)
        v = site.at(lambda t, s: self.model.terminal(s)) if guess is None else guess
        fields, none = jnp.zeros((count, *shape)).at[VALUE].set(v), jnp.zeros((3, *site.s.shape))
        policy = Search(self.choices, jnp.negative, None, shape, self.precision).start()
        return State(fields, fields, policy, jnp.zeros(shape, bool), none, jnp.zeros(()))

    def __call__(self, state: State, now: TimeStep, bounded: Any = None) -> State:
        """If `bounded` is None, the step is differentiable. If it is true, the bounds advance."""
        step = _Step(self, state, now)
        if bounded is None:
            last, size = _Step(*jax.lax.stop_gradient((self, state, now))).solved()
            # By the envelope theorem, the derivative is that of the value of the fixed policy.
            found = step.site.generator(last.policy.actions)
            last = last._replace(
                found=found, value=step.evaluated(last.value, found, last.fixed, 0.0, 1e-4)
            )
        else:
            last, size = step.solved()
        fields = step.carried(last, bounded)
        drift, variance = (jnp.stack(x) for x in (last.found.drift, last.found.variance))
        rates = jnp.stack([jnp.maximum(-drift, 0), jnp.maximum(drift, 0), variance])
        motion = state.motion + jnp.where(last.fixed, 0, rates) / (
            1 if self.is_stationary else now.inverse_length
        )
        stops = last.fixed & (step.stopping >= last.value)
        return State(
            fields, state.fields, last.policy, stops, motion, jnp.maximum(state.residual, size)
        )

    def _site(self, t: Any) -> Site:
        walls = jnp.asarray(self.settings.walls)
        return Site(self.model, jnp.asarray(t, float), self.lattice.points, self.lattice, walls)


class _Step:
    """The equation of one step: residual(V) = H - weight (V - later V) + memory = 0."""

    def __init__(self, stepper: Stepper, state: State, now: TimeStep) -> None:
        self.stepper, self.state, self.now = stepper, state, now
        self.model, self.lattice, self.settings = stepper.model, stepper.lattice, stepper.settings
        self.site, n = stepper._site(now.t), len(self.lattice.axes)
        if not stepper.choices._is_bounded:
            self.site = self.site._replace(most_flux=self._most_flux())
        # Where V was the payoff a step ago it may have jumped, which BDF2 would take for a slope.
        self.ratio = now.ratio if self.model.stopping is None else now.ratio * ~state.stops
        self.weight = now.inverse_length * (1 + 2 * self.ratio) / (1 + self.ratio)
        self.memory = now.inverse_length * self.ratio**2 / (1 + self.ratio)
        chance = math.prod(along(x, i, n) for i, x in enumerate(self.settings.importance))
        self.tolerance = jnp.divide(self.settings.tolerance, jnp.sqrt(jnp.maximum(chance, 1e-6)))
        self.stopping = jnp.full(self.lattice.shape, -jnp.inf)
        if self.model.stopping is not None:
            self.stopping = self.site.at(self.model.stopping)
        self.payoff = jnp.maximum(self.stopping, self._exit_value())
        has_blocks = stepper.is_stationary and n == 2 and min(self.lattice.shape) <= MOST_IN_A_BLOCK
        is_tridiagonal = n == 1 and "periodic" not in stepper.states.boundary[0]
        self.equations = Equations(self.lattice, self.tolerance, has_blocks, is_tridiagonal)

    def solved(self) -> tuple[_Iterate, Array]:
        """By policy iteration, from the extrapolation of the last two steps; and its residual."""
        state, anchor = self.state, self._search(None).anchor()
        guess = state.fields[VALUE] + self.ratio * (state.fields - state.previous)[VALUE]

        def improve(last: _Iterate) -> tuple[Array, Callable[[Any], _Iterate]]:
            v, quotients = last.value, self.lattice.differences(last.value)
            slack = self._slack(v, last.found.reward)
            search = self._search((v, quotients))
            allowed = jnp.where(self.lattice.is_used, slack, jnp.inf)
            policy = search(
                last.policy, self.settings.blocks, anchor, lambda h: allowed + self._rounding(h)
            )
            found = self.site.generator(policy.actions)
            going_on = found(v, quotients) + self._time_derivative(VALUE, v)
            chain = Chain.of(self.lattice, found, self._decay(found), jnp.array(False))
            stopping = (self.payoff - v) * chain.total_rate
            fixed = ~(going_on > stopping) | ~self.lattice.is_used
            counts = self.lattice.is_used & ~(fixed & last.fixed)
            size = jnp.where(counts, abs(jnp.fmax(going_on, stopping)) / slack, 0).max()
            # A free boundary that is still moving has not stalled, however small its residual.
            size = jnp.where(
                (size > 2) & (fixed != last.fixed).any(), jnp.maximum(size, FAILED), size
            )

            def evaluate(damping: Any) -> _Iterate:
                held = fixed
                if self.model.stopping is not None:
                    is_new = last.fixed & ~fixed & (last.number < _NEWTON_ROUNDS)
                    stops = fixed & self.lattice.is_used & (self.stopping >= self.payoff)
                    excess = jnp.where(is_new, going_on, 0)
                    held &= ~released(self.lattice, stops, excess, going_on, v - self.payoff)
                new = self.evaluated(v, found, held, damping, 1e-2)
                scale = 4 * rounding() * (abs(new) + abs(new).min(where=counts, initial=jnp.inf))
                change = jnp.where(self.lattice.is_used & (new != v), abs(new - v) / scale, 0).max()
                return _Iterate(new, policy, held, found, change, last.number + 1)

            # The first round always solves. Later, a change within rounding ends the iteration too.
            return jnp.where(last.change < 0, jnp.inf, jnp.fmin(size, last.change)), evaluate

        blank = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(self.site.generator, state.policy.actions)
        )
        first = _Iterate(guess, state.policy, state.stops, blank, -jnp.ones(()), jnp.zeros((), int))
        # A free boundary may move by only one node in a round.
        return policy_iteration(improve, first, most_rounds=100 + sum(self.lattice.shape))

    def evaluated(
        self, v: Field, found: Generator, fixed: Array, damping: Any, reduction: float
    ) -> Field:
        """The value of the policy, as a correction to `v`, which loses few digits in float32."""
        target = jnp.where(self.payoff > -jnp.inf, self.payoff, -self.settings.penalty)
        v = jnp.where(fixed, target, v)
        chain = Chain.of(self.lattice, found, self._decay(found), fixed)
        known = (
            jnp.where(fixed, 0, found.reward) + self._time_derivative(VALUE, v) + self.weight * v
        )
        residual = jnp.where(fixed, 0, known - chain.times(self.lattice, v))
        # With no discount, the policy of an early round may never end the process.
        damped = jnp.where(
            chain.decay > 0, chain.decay, chain.decay + damping * self.settings.speed
        )
        return v + self.equations.solver(chain._replace(decay=damped), reduction)(residual)

    def carried(self, last: _Iterate, bounded: Any) -> Array:
        """V, and the functions that follow from it by linear equations with its matrix."""
        v, lattice, later = last.value, self.lattice, self.state.fields
        decay = self._decay(last.found)
        decay = jnp.where(decay > 0, decay, decay + 1e-12 * self.settings.speed)
        chain, quotients = Chain.of(lattice, last.found, decay, last.fixed), lattice.differences(v)
        solve, none = self.equations.solver(chain, 1e-4), jnp.zeros_like(v)

        def advanced(k: Any, source: Field, on_fixed: Field) -> Field:
            u = jnp.where(last.fixed, on_fixed, later[k])
            known = source + self._time_derivative(k, u) + self.weight * u
            return u + solve(jnp.where(last.fixed, 0, known - chain.times(lattice, u)))

        correction = _antidiffusion(lattice, last.found, quotients)
        if bounded is None:
            return jnp.stack([v, advanced(CORRECTION, correction, none)])

        def bounds() -> tuple[Array, Array]:
            is_dead = last.fixed & lattice.is_used & (self.payoff == -jnp.inf)
            sources = [
                none,
                self._peaks(last),
                self._search_error(last, quotients),
                none,
                *self._escapes(last),
            ]
            values = [
                self._contact(last),
                self._peaks(last) / (self.weight + (self.weight == 0)),
                none,
                self.settings.penalty * is_dead,
            ]
            return jnp.stack(sources), jnp.stack(values + [none] * (len(sources) - len(values)))

        nothing = jnp.zeros_like(later[CONTACT:])
        sources, values = jax.lax.cond(bounded, bounds, lambda: (nothing, nothing))
        sources = jnp.concatenate([jnp.stack([none, correction]), sources])
        values = jnp.concatenate([jnp.stack([none, none]), values])

        def advance(k: Array, fields: Array) -> Array:
            is_zero = ~(jnp.where(last.fixed, values[k], sources[k]).any() | later[k].any())
            found = jax.lax.cond(is_zero, lambda: none, lambda: advanced(k, sources[k], values[k]))
            return fields.at[k].set(found)

        count = jnp.where(bounded, len(later), CONTACT)
        return jax.lax.fori_loop(CORRECTION, count, advance, later.at[VALUE].set(v))

    def _time_derivative(self, k: Any, u: Field) -> Field:
        """The time derivative of function `k`, if it is `u` now."""
        later, before = self.state.fields[k], self.state.previous[k]
        return self.weight * (later - u) + self.memory * (later - before)

    def _decay(self, found: Generator) -> Field:
        return found.rate + self.weight

    def _rounding(self, *terms: Array) -> Field:
        sizes = (jnp.nan_to_num(abs(x), posinf=0) for x in terms)
        return 4 * self.stepper.precision * functools.reduce(jnp.add, sizes)

    def _slack(self, v: Field, reward: Field) -> Field:
        """The residual that policy iteration may leave."""
        return self.tolerance + self._rounding(
            reward, self.model.discount * v, self._time_derivative(VALUE, v)
        )

    def _search(self, at: tuple[Field, Quotients] | None) -> Search:
        is_feasible = None if self.model.feasible is None else self.site.is_feasible
        parts = lambda a: self.site.generator(a)(*at), is_feasible, self.lattice.shape  # type: ignore[misc]
        return Search(self.stepper.choices, *parts, self.stepper.precision)

    def _exit_value(self) -> Field | float:
        """On the absorbing faces, where some action leaves."""
        if self.model.exit_value is None:
            return -math.inf
        leaves = self.site.exits(self._scanned()).any(axis=0)
        return jnp.where(leaves, self.site.at(self.model.exit_value), -jnp.inf)

    def _most_flux(self) -> tuple[tuple[int, int, Array], ...]:
        """The grid's ends reflect for free, which an unbounded action would exploit."""
        found, limits = self._scanned(), []
        for i, side in open_faces(self.stepper.states):
            flux = jnp.where(found.reward > -jnp.inf, self.site.flux(found, i, side), jnp.inf)
            usual = flux.min(axis=0) + self.settings.speed * self.lattice.gap(i, 1 - 2 * side)
            limits.append((i, side, _MOST_FLUX * usual))
        return tuple(limits)

    def _scanned(self) -> Generator:
        """Under each action of the first block of a scan."""
        tries = jnp.asarray(scan_blocks(self.stepper.choices)[0], float)
        return self.site.generator(tries.reshape(*tries.shape, *[1] * len(self.lattice.axes)))

    def _search_error(self, last: _Iterate, quotients: Quotients) -> Field:
        """The residual that is allowed, and what a denser scan finds that the search has missed."""
        slack = self._slack(last.value, last.found.reward)
        if isinstance(self.stepper.choices, Discrete):
            return 2 * slack
        h, blocks = last.found(last.value, quotients), self.settings.blocks
        # The steps in time take turns at the further blocks.
        turns = 1 if self.stepper.is_stationary else _AUDIT
        first, search = (
            blocks * (1 + self.now.number % turns),
            self._search((last.value, quotients)),
        )
        best, _ = search.scan(first, blocks * _AUDIT // turns, (h, last.policy.actions))
        return 2 * slack + 2 * turns * jnp.where(
            last.fixed, 0, jnp.maximum(best - h - 2 * slack, 0)
        )

    def _contact(self, last: _Iterate) -> Field:
        if self.model.stopping is None:
            return jnp.zeros_like(last.value)
        gap = jnp.where(last.fixed, 0, last.value - self.stopping)
        return contact_error(self.lattice, gap) * (self.stopping >= last.value)

    def _peaks(self, last: _Iterate) -> Field:
        """Where stopping is best, how far its payoff may peak within the step, as a rate."""
        if self.model.stopping is None or self.stepper.is_stationary:
            return jnp.zeros_like(last.value)
        t, length = self.site.t, 1 / self.now.inverse_length
        middle, end = (
            self.site._replace(t=t + k * length).at(self.model.stopping) for k in (0.5, 1)
        )
        sag = jnp.maximum(middle - (self.stopping + end) / 2 - self._rounding(middle), 0)
        is_jump = length < 64 * self.stepper.precision * t  # Such a step only straddles one.
        return jnp.where((last.fixed | self.state.stops) & ~is_jump, self.weight * sag, 0)

    def _escapes(self, last: _Iterate) -> list[Field]:
        """For each open face, the rate of the jumps that it reflects, times what they might change.

        V is taken to go on as steeply as it varies over the outer half of the padding.
        """
        found = []
        for i, side in open_faces(self.stepper.states):
            axis, v = self.lattice.axes[i], last.value
            on_face = axis.faces[side]
            edge = (self.stepper.states.low, self.stepper.states.high)[side][i]
            end, width = (axis.x * on_face).sum(), axis.above if side == 0 else axis.below
            depth = jnp.maximum(abs(end - edge) / 2, 2 * (width * on_face).sum())
            is_outer = (abs(axis.x - end) <= depth) & axis.is_used
            rise = abs(v - jnp.where(on_face, v, 0).sum(axis=i, keepdims=True))
            slope = rise.max(axis=i, where=is_outer, initial=0, keepdims=True) / depth
            found.append(4 * self.site.flux(last.found, i, side) * slope)
        return found


def open_faces(states: Box) -> list[tuple[int, int]]:
    return [
        (i, side)
        for i, faces in enumerate(states.boundary)
        for side in (0, 1)
        if faces[side] == "open"
    ]


def _antidiffusion(lattice: Lattice, found: Generator, quotients: Quotients) -> Field:
    """The source that takes the added variance away. The minmod limiter leaves kinks alone."""
    total: Any = 0
    for i, own in enumerate(quotients.second):
        on_face = jnp.logical_or(*lattice.axes[i].faces)
        below, above = (lattice.shifted(own, i, step) for step in (-1, 1))
        ahead = jnp.where(found.drift[i] > 0, above, below)
        own = jnp.where(on_face, ahead, own)
        limited = jnp.where(own * ahead > 0, jnp.where(abs(own) < abs(ahead), own, ahead), 0)
        total -= found.added[i] / 2 * limited
    return total

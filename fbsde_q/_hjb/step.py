"""One step back in time of the HJB equation, max(V_t + max_a H(a), payoff - V, M V - V) = 0.

The payoff is that of stopping or of an exit, and M V is the value of the best intervention. The
step is implicit, by the backward differentiation formula BDF2, and `split_step` or `howard` solves
it. With an infinite horizon there is one step, in which V_t is 0, or minus the gain for the
long-run average.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record, along
from .._bellman.climb import Incumbent, best_of
from .._problem.choices import Choices
from .._problem.model import Model
from .._problem.sets import Bounds, Box
from .._problem.terms import JumpTerm
from . import edge
from .chain import Chain
from .destinations import Destinations
from .equations import Equations
from .geometry import Field, Quotients, StencilGeometry
from .hamiltonian import Generator, Site
from .intervention import Interventions, Moves
from .linear import Solve
from .maximise import Search

# Indices of the functions that a step carries beside V. The first is V's deferred correction. The
# others bound the errors from: a free boundary between nodes, a payoff that peaks between steps,
# the search over actions, the quadrature of marks, and states with no feasible action or an
# undefined function.
CORRECTION, CONTACT, PEAKS, SEARCH, MARKS, DEAD_ENDS = range(FIELDS := 6)
PENALTY = 1e3  # The cost of a state with no feasible action, as a multiple of the value's scale.
# Policy iteration has failed if its residual is this many times the tolerance.
FAILED = 100
_OF_AN_INSTANT = 1e-3  # The share of all the steps' tolerance that one across a date may use.
# The shares of the residual that the linear solve of a split step may leave. Extrapolating over a
# step of twice the length multiplies an error by up to 5, so a fifth keeps it from growing.
_ROUGH, _CLOSE = 1 / 5, 1e-6
_SHRUNK = np.array([1, 1 / 8, 1 / 64, 1 / 512, 0])  # The factors that make an action smaller.


class Settings(Record):
    """What a step needs beside its grid."""

    blocks: Int[AnyArray, ""]  # The number of blocks in the scan over actions.
    tolerance: Float[AnyArray, ""]  # The residual allowed in the box, as a reward rate.
    # For each axis, the approximate chance that the process reaches each node.
    importance: tuple[AnyArray, ...]
    walls: Bool[AnyArray, "n 2"]  # The boundaries past which a function is undefined.
    penalty: Float[AnyArray, ""]  # The cost of a state that allows no action, or reaches no exit.
    speed: Float[AnyArray, ""]  # About the rate at which the process crosses the box.
    # By axis and side, the ends at which a path is lost, and earns `when_lost` unless it stops.
    absorbs: Any = np.False_
    when_lost: Any = eqx.field(default=np.float64(0), metadata={"stored": False})
    # Whether the solve is on the far field, whose wide cells must overstate the tails.
    is_scout: Any = eqx.field(default=np.False_, metadata={"stored": False})
    # Whether to keep V from overshooting: by cutting the correlations, and by some Euler steps.
    is_monotone: Any = eqx.field(default=np.False_, metadata={"stored": False})


class TimeStep(NamedTuple):
    """One step back in time, to `t`. With all other fields 0, it is the stationary equation."""

    t: Any
    inverse_length: Any
    ratio: Any  # This step's length over the previous step's. A ratio of 0 gives implicit Euler.
    number: Any
    due: tuple[Any, ...]  # For each event, whether it happens within the step.
    horizon: Any
    is_covered: Any  # Whether eps must hold at `t`.
    floor: Any = None  # A further payoff for stopping, at each node: see `optimism`.


class State(NamedTuple):
    values: tuple[Field, Field]  # V before its correction: now, and one step later in time.
    fields: Float[Array, "fields 2 *grid"]  # The carried functions, at those two times.
    policy: Incumbent
    moves: Moves | None
    fixed: Bool[Array, "*grid"]  # Where V is a payoff.
    stops: Bool[Array, "*grid"]
    force: Field | None  # In a split step, the reward rate that holds V up to the payoff.
    # Time integrals under the policy: of the drift's downward and upward parts, and the variance.
    motion: Float[Array, "3 n *grid"]
    residual: Array  # The largest residual of any step so far, as a multiple of the tolerance.
    excess: Array  # The time integral of that multiple's excess over its target of 2.
    paused_at: Array  # The round of policy iteration at which the last step paused, or else 0.

    @property
    def corrected(self) -> Field:
        return self.values[0] + self.fields[CORRECTION, 0]


class System(Record):
    """The problem on one grid: all that its time steps share."""

    model: Model
    geometry: StencilGeometry
    settings: Settings
    states: Bounds
    choices: Choices
    is_stationary: bool = eqx.field(static=True)
    # The machine epsilon of the user's functions, which keep their own precision.
    precision: float = eqx.field(static=True)
    steady: tuple[Destinations, ...]  # The jumps that depend on neither the action nor the time.

    @staticmethod
    def of(
        model: Model,
        geometry: StencilGeometry,
        settings: Settings,
        states: Bounds,
        choices: Choices,
        is_stationary: bool,
        precision: float,
    ) -> "System":
        site = Site(model, jnp.zeros(()), geometry.points, geometry)
        if (domain := model.domain) is not None:
            geometry = edge.cut(geometry, lambda s: site._replace(s=s).at(lambda t, s: domain(s)))
            site = site._replace(geometry=geometry)
        terms = (x for x in model.jumps if not (x.reads_action or x.reads_time))
        steady = tuple(site.jumps(terms, _any_action(choices, geometry)))
        return System(model, geometry, settings, states, choices, is_stationary, precision, steady)

    @property
    def is_split(self) -> bool:
        return is_split(self.model, len(self.geometry.moving), self.choices, self.is_stationary)

    def start(self, guess: AnyArray | None, kinds: AnyArray | None, count: int) -> State:
        """Build the first state, from the terminal payoff or from a `guess` at V.

        `kinds` is a guess at the intervention to take at each node, and `count` is the number of
        carried functions.
        """
        shape, site = self.geometry.shape, self.site(0.0)
        v = site.at(lambda t, s: self.model.terminal(s)) if guess is None else guess
        v, none = jnp.asarray(v, float), jnp.zeros((3, *site.s.shape))
        fields, is_undefined = jnp.zeros((count, 2, *shape)), ~jnp.isfinite(v)
        if self.geometry.inside is not None:
            is_undefined &= self.geometry.inside
        v = jnp.where(is_undefined, -self.settings.penalty, v)
        fields = fields.at[DEAD_ENDS:].set(self.settings.penalty * is_undefined)
        policy = Search(self.choices, jnp.negative, None, shape, self.precision).start()
        stops, zero = jnp.zeros(shape, bool), jnp.zeros(())
        moves = self.interventions(site, zero).start() if self.model.interventions else None
        if moves is not None and kinds is not None:
            moves = moves._replace(kind=jnp.asarray(kinds, moves.kind.dtype))
        force, sums = jnp.zeros(shape) if self.is_split else None, (none, zero, zero)
        return State((v, v), fields, policy, moves, stops, stops, force, *sums, zero.astype(int))

    def interventions(self, site: Site, weight: Array) -> Interventions:
        """Set up the interventions, with the rate at which they leave a node.

        At that rate a push crosses the grid about as fast as the process crosses its box, or within
        one time step, whose inverse length is `weight`.
        """
        cells = sum(self.geometry.axes[i].is_used.sum() for i in self.geometry.moving)
        pace = jax.lax.stop_gradient((self.settings.speed + weight) * (1 + cells))
        return Interventions(site, self.states, pace, 1 + cells, self.precision)

    def origin(self) -> tuple[Array, ...] | None:
        """Return the index of the box's lowest corner for a long-run average, or else None."""
        pairs = zip(self.geometry.axes, self.states.ends[0], strict=True)
        return tuple(abs(x.x - low).argmin() for x, low in pairs) if self.model.is_average else None

    def site(self, t: Any) -> Site:
        walls = jnp.asarray(self.settings.walls)
        site = Site(self.model, jnp.asarray(t, float), self.geometry.points, self.geometry, walls)
        return site._replace(is_scout=self.settings.is_scout, is_monotone=self.settings.is_monotone)

    def at_ends(self, which: AnyArray) -> Array:
        """Mark the nodes on those ends of the grid that `which` marks, by axis and side."""
        marks = jnp.broadcast_to(which, (len(self.geometry.axes), 2))
        each = (self.geometry.axes[i].faces[k] & marks[i, k] for i, k in open_faces(self.states))
        return functools.reduce(jnp.logical_or, each, jnp.array(False))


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
        # On the far field, a process that is far away moves slowly for its distance.
        self.speed = self.settings.speed * jnp.where(self.settings.is_scout, chance, 1)
        solved = self.tolerance, self.settings.speed, system.origin(), system.is_stationary
        self.equations = Equations(self.geometry, *solved, is_differentiable)
        self.interventions = system.interventions(self.site, now.inverse_length)
        timed = (x for x in self.model.jumps if x.reads_time and not x.reads_action)
        self.passive = (
            *system.steady,
            *self.site.jumps(timed, _any_action(system.choices, self.geometry)),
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
        damping *= self.speed * jnp.where(
            chain.decay > 0, 0, 1 if self.system.is_stationary else clock
        )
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
            generator = generator._replace(rate=self._fitted(generator.rate))
        return generator.jumping(*self.site.jumps(terms, a))

    def _fitted(self, rate: Array) -> Array:
        """Replace a discount rate below -1 / (2 step) by one whose step grows about as much.

        Far from the box a rate may be below -1 / step, which would make the matrix indefinite.
        """
        excess = jnp.minimum(rate / self.weight + 1 / 2, 0)
        return jnp.where(excess < 0, self.weight * (jnp.exp(excess) / 2 - 1), rate)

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


def is_split(model: Model, moving: int, choices: Choices, is_stationary: bool) -> bool:
    """Tell whether the steps are split, in so many `moving` states.

    A jump, an intervention or an unbounded action may cross the grid within a step, so V of the
    last steps is no guide to the next.
    """
    is_gradual = choices.is_bounded and not (model.jumps or model.interventions)
    return moving > 1 and is_gradual and not is_stationary


def giving_up(model: Model, settings: Settings, is_stationary: bool) -> Any:
    """Return the payoff for never reaching an exit, or -inf if the problem needs no such floor.

    With no noise and no discount, some states may be unable to exit, and their value is infinite.
    """
    is_sure = not (model.noise_parts or model.jumps or model.varying_discount)
    if not (is_stationary and is_sure and model.exit_value is not None):
        return -math.inf
    return jnp.where(model.discount == 0, -settings.penalty, -jnp.inf)


def _any_action(choices: Choices, geometry: StencilGeometry) -> Array:
    return jnp.zeros((choices.dim, *geometry.shape))


def open_faces(states: Box | Bounds) -> list[tuple[int, int]]:
    return [
        (i, side)
        for i, faces in enumerate(states.boundary)
        for side in (0, 1)
        if faces[side] == "open"
    ]

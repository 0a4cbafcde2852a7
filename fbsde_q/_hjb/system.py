"""The HJB equation on one grid: what its time steps share, and what each passes to the next."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record
from .._bellman.climb import Incumbent
from .._problem.choices import Choices
from .._problem.model import Model
from .._problem.sets import Bounds, Box
from . import edge
from .destinations import Destinations
from .geometry import Field, StencilGeometry
from .hamiltonian import Site
from .intervention import Interventions, Moves
from .maximise import Search

# Indices of the functions that a step carries beside V. The first is V's deferred correction. The
# others bound the errors from: a free boundary between nodes, a payoff that peaks between steps,
# the search over actions, the quadrature of marks, and states with no feasible action or an
# undefined function.
CORRECTION, CONTACT, PEAKS, SEARCH, MARKS, DEAD_ENDS = range(FIELDS := 6)
PENALTY = 1e3  # The cost of a state with no feasible action, as a multiple of the value's scale.
# Policy iteration has failed if its residual is this many times the tolerance.
FAILED = 100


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
        steady = tuple(site.jumps(terms, any_action(choices, geometry)))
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


def any_action(choices: Choices, geometry: StencilGeometry) -> Array:
    return jnp.zeros((choices.dim, *geometry.shape))


def open_faces(states: Box | Bounds) -> list[tuple[int, int]]:
    return [
        (i, side)
        for i, faces in enumerate(states.boundary)
        for side in (0, 1)
        if faces[side] == "open"
    ]

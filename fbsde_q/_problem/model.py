"""The problem as the solvers use it: traced, posed as a maximisation, and with known sparsity."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import Record, floats
from .choices import Choices
from .constraint import keeping_inside
from .errors import ProblemError
from .forms import forms_of, named_terms, switched
from .jumps import Event, Impulse, Push, Switching
from .marks import NO_MARKS, Marks
from .problem import Problem
from .schedule import most_within
from .sets import SLACK, Discrete, Face
from .structure import ACTION, STRAY, TIME, dependence, state_bit, union
from .terms import EventTerm, InterventionTerm, JumpTerm, switching_functions
from .tracing import Traced, as_function, trace

# The fields of a `Model` that are functions, and their arguments.
FUNCTIONS = {
    **dict.fromkeys(("drift", "diffusion", "reward", "feasible", "varying_discount"), "tsa"),
    **dict.fromkeys(("stopping", "exit_value"), "ts"),
    **dict.fromkeys(("terminal", "domain"), "s"),
}


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """Which states one part of the SDE changes (`moves`), and which it depends on (`reads`).

    A part is the drift or one column of the diffusion.
    """

    column: int | None  # None for the drift, which also collects the reward.
    moves: tuple[int, ...]
    reads: tuple[int, ...]
    reads_action: bool
    reads_time: bool
    # The number of integrals along the flow: of the reward and, if it varies, of the discount rate.
    integrals: int = 1

    @property
    def spans(self) -> tuple[int, ...]:
        """The state axes that the part changes or depends on. Its flow ignores all others."""
        return tuple(sorted({*self.moves, *self.reads}))

    @property
    def is_multiplicative(self) -> bool:
        """Whether it depends on a state that it changes, as Ito's correction is 0 otherwise."""
        return bool({*self.moves} & {*self.reads})


class Model(Record):
    """The traced functions and their sparsity. A function that the problem lacks is None."""

    drift: Traced
    diffusion: Traced
    reward: Traced
    terminal: Traced
    stopping: Traced | None
    exit_value: Traced | None
    feasible: Traced | None
    discount: Float[Array, ""]  # 0 if the rate varies.
    varying_discount: Traced | None
    noises: int = eqx.field(static=True)  # d, counting the columns that are zero too.
    drift_part: Sparsity = eqx.field(static=True)
    noise_parts: tuple[Sparsity, ...] = eqx.field(static=True)
    exits: tuple[Face, ...]
    # What the probability of an exit and the exit value depend on.
    exit_part: Sparsity = eqx.field(static=True)
    # Whether the stopping payoff, the constraint or an intervention may depend on the time.
    decision_reads_time: bool = eqx.field(static=True, default=True)
    # If False, the derivative in Ito's correction must come from finite differences.
    noise_has_slopes: bool = eqx.field(static=True, default=True)
    domain: Traced | None = None
    jumps: tuple[JumpTerm, ...] = ()
    events: tuple[EventTerm, ...] = ()
    interventions: tuple[InterventionTerm, ...] = ()
    is_average: bool = eqx.field(static=True, default=False)

    @property
    def terms(self) -> tuple[JumpTerm | EventTerm | InterventionTerm, ...]:
        """The jumps, events and interventions: all that changes the state instantly."""
        return (*self.jumps, *self.events, *self.interventions)

    @property
    def has_quadrature(self) -> bool:
        return bool(self.noise_parts) or any(x.marks.is_continuous for x in self.jumps)

    @property
    def functions(self) -> dict[str, Any]:
        """All the functions of the model, by name."""
        own = {name: f for name in FUNCTIONS if (f := getattr(self, name)) is not None}
        return own | {f"{x.name}.{f}": getattr(x, f) for x in self.terms for f in x.FUNCTIONS}

    def with_functions(self, new: dict[str, Any]) -> "Model":
        """Return a copy in which the functions in `new` replace the functions of the same names."""

        def renewed(term: Any) -> Any:
            own = {f: new[name] for f in term.FUNCTIONS if (name := f"{term.name}.{f}") in new}
            return dataclasses.replace(term, **own)

        groups: dict[str, Any] = {
            x: tuple(map(renewed, getattr(self, x))) for x in ("jumps", "events", "interventions")
        }
        return dataclasses.replace(self, **{x: new[x] for x in FUNCTIONS if x in new}, **groups)

    def thinned(self, cells: int) -> "Model":
        """Return a copy whose quadrature rules for continuous marks have `cells` cells."""
        return dataclasses.replace(self, jumps=tuple(x.thinned(cells) for x in self.jumps))

    @property
    def parts(self) -> tuple[Sparsity, ...]:
        return (self.drift_part, *self.noise_parts)

    def can_flow(self, axis: int) -> bool:
        """Tell whether the drift or the noise moves a state. If not, only a jump can exit there."""
        return any(axis in part.moves for part in self.parts)

    @property
    def step_reads_time(self) -> bool:
        """Whether anything that happens between two decisions may depend on the time."""
        parts: tuple[Any, ...] = (*self.parts, self.exit_part, *self.jumps)
        return any(part.reads_time for part in parts)

    @property
    def reads_time(self) -> bool:
        """Whether any function may depend on the time."""
        return self.step_reads_time or self.decision_reads_time or bool(self.events)

    def levels(self, s: Array) -> Float[Array, " ways"]:
        """Evaluate a function, positive inside, for each absorbing boundary and for the domain."""
        faces = [
            (1 - 2 * side) * (s[axis] - place) - SLACK * abs(place)
            for axis, side, place in self.exits
        ]
        return jnp.array([*faces, *([] if self.domain is None else [self.domain(s)])], float)

    def exit_at(self, t: Array, s: Array) -> tuple[Array, Array]:
        """Return whether the process ends on arriving at `s`, and the exit value if so, or 0."""
        ends = ~(self.levels(s) > 0).all()
        return ends, jnp.where(ends, 0.0 if self.exit_value is None else self.exit_value(t, s), 0)

    def landed(
        self,
        t: Array,
        rate: Array,
        to: Float[Array, "marks n"],
        reward: Array,
        is_continuous: bool = False,
    ) -> tuple[Array, ...]:
        """Split the rate of each mark into a part that continues and a part that exits.

        Returns four arrays by mark: the rate of continuing, the rate of exiting, the rate at which
        rewards and exit values are paid, and the destination.

        A node of a continuous distribution represents a cell, which may lie partly beyond an exit.
        V may be discontinuous there, so counting the whole cell on one side would give only order
        1.
        """
        rate = jnp.maximum(rate, 0)
        ends, paid = jax.vmap(self.exit_at, (None, 0))(t, to)
        if is_continuous and self.exit_value is not None:
            level = jax.vmap(self.levels)(to).min(axis=1)
            rise, stride = (jnp.asarray(jnp.gradient(x, axis=0)) for x in (level, to))
            width = abs(rise)
            share = jnp.clip(0.5 - level / jnp.where(width > 0, width, 1), 0, 1)
            ends = jnp.where((width > 0) & jnp.isfinite(share), share, ends)
            paid = jnp.where(ends > 0, ends * jax.vmap(self.exit_value, (None, 0))(t, to), 0)
            # The continuing part lands at the midpoint of its own portion of the cell.
            to += jnp.nan_to_num((ends * (ends < 1) * jnp.sign(rise) / 2)[:, None] * stride)
        return rate * (1 - ends), rate * ends, jnp.where(rate > 0, rate * (reward + paid), 0), to

    def jumped(self, term: JumpTerm, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        return self.landed(t, *term(t, s, a), term.marks.is_continuous)

    def moved(self, t: Array, to: Array, reward: Array) -> tuple[Array, ...]:
        """Apply `landed` to a single transition that is certain to happen."""
        return self.landed(t, jnp.ones(1), to[None], reward[None])

    def rate(self, t: Array, s: Array, a: Array) -> Array:
        """Return the discount rate at a point."""
        return self.discount if self.varying_discount is None else self.varying_discount(t, s, a)


def model_of(problem: Problem) -> Model:
    if not isinstance(problem, Problem):
        raise ProblemError(f"problem must be a Problem; got {problem!r}.")
    if isinstance(problem.discount, float) and problem.discount < 0:
        # The error estimates assume that a constant rate damps errors. A function need not.
        rate = as_function("discount", problem.discount)
        problem = eqx.tree_at(lambda x: x.discount, problem, rate)
    n, exits = problem.states.dim, tuple(problem.states._exits)
    traced = {
        name: trace(functools.partial(_negated, f) if is_payoff and problem.minimize else f, inputs)
        for name, (f, inputs, is_payoff) in forms_of(problem).items()
    }
    masks = {name: dependence(f, n) for name, f in traced.items()}
    for name in (name for name, mask in masks.items() if union(mask) & STRAY):
        raise ProblemError(
            f"{name} uses an index that is out of range: s has shape ({n},), and a "
            f"({problem.actions.dim},). JAX would take the nearest entry instead."
        )
    timed = [name for name in masks if union(masks[name]) & TIME]
    if timed and problem.horizon == math.inf:
        raise ProblemError(
            f"{timed[0]} depends on t, which is not supported with horizon=inf. Make the time a "
            "state, periodic if it is a season, or use a finite horizon."
        )

    def reads(*names: str) -> int:
        """Join the masks of the named functions. A term's name selects all of its functions."""
        return union(
            np.array([union(x) for k, x in masks.items() if k.split(".")[0] in names], object)
        )

    def sparsity(
        column: int | None, entries: np.ndarray, also: int = 0, integrals: int = 1
    ) -> Sparsity:
        mask = union(entries) | also
        return Sparsity(
            column,
            moves=tuple(np.flatnonzero(entries).tolist()),
            reads=tuple(axis for axis in range(n) if mask & state_bit(axis)),
            reads_action=bool(mask & ACTION),
            reads_time=bool(mask & TIME),
            integrals=integrals,
        )

    terms = [
        _term(problem, name, x, traced, reads(name)) for name, x in named_terms(problem).items()
    ]
    jumps = tuple(x for x in terms if isinstance(x, JumpTerm))
    interventions = tuple(x for x in terms if isinstance(x, InterventionTerm))
    if problem.states._is_constrained:
        feasible = keeping_inside(problem, traced, jumps, is_held=problem.delta is not None)
        traced["feasible"] = trace(feasible, ((), (n,), (problem.actions.dim,)))
        masks["feasible"] = dependence(traced["feasible"], n)

    columns, varies = enumerate(masks["diffusion"].T), "discount" in traced
    normals = [face.axis for face in exits]
    crossing = union(masks["drift"][normals]) | union(masks["diffusion"][normals])
    # The drift's treatment of an absorbing boundary depends on the noise across that boundary.
    drifting = reads("reward", "discount") | crossing
    deciding = reads("stopping", "feasible", *(x.name for x in interventions))
    return Model(
        drift=traced["drift"],
        diffusion=traced["diffusion"],
        reward=traced["reward"],
        terminal=traced["terminal"],
        stopping=traced.get("stopping"),
        exit_value=traced.get("exit_value"),
        feasible=traced.get("feasible"),
        discount=floats(0 if varies else problem.discount),
        varying_discount=traced.get("discount"),
        noises=masks["diffusion"].shape[1],
        drift_part=sparsity(None, masks["drift"], drifting, 1 + varies),
        noise_parts=tuple(sparsity(j, column) for j, column in columns if union(column)),
        exits=exits,
        exit_part=sparsity(None, np.zeros(0), crossing | reads("exit_value")),
        decision_reads_time=bool(deciding & TIME) and problem.horizon < math.inf,
        noise_has_slopes=traced["diffusion"].has_true_slopes,
        domain=traced.get("domain"),
        jumps=jumps,
        events=tuple(x for x in terms if isinstance(x, EventTerm)),
        interventions=interventions,
        is_average=problem.average,
    )


def _term(problem: Problem, name: str, given: Any, traced: dict[str, Traced], mask: int) -> Any:
    own = {
        key.removeprefix(f"{name}."): f for key, f in traced.items() if key.startswith(f"{name}.")
    }
    if isinstance(given, Event):
        dates = np.array(given.times)
        return EventTerm(name, own["to"], own["reward"], dates, _most_in_a_step(problem, dates))
    if isinstance(given, Push):
        return InterventionTerm(
            name, own["direction"], own["reward"], Choices.of(Discrete([0])), True
        )
    if isinstance(given, Impulse):
        return InterventionTerm(
            name, own["to"], own["reward"], Choices.of(given.choices or Discrete([0])), False
        )
    if isinstance(given, Switching):
        part, axes = switched(problem.states, given)
        inputs = (), (problem.states.dim,), (problem.actions.dim,), ()
        functions = switching_functions(own["generator"], part, axes)
        own, count = {key: trace(f, inputs) for key, f in functions.items()}, len(part.values)
        marks = Marks(np.arange(float(count)), np.ones(count), False)
    else:
        marks = given._marks or NO_MARKS
    marks = jax.tree.map(floats, marks)
    reads = bool(mask & ACTION), bool(mask & TIME)
    return JumpTerm(name, own["rate"], own["to"], own["reward"], marks, *reads)


def _most_in_a_step(problem: Problem, dates: np.ndarray) -> int | None:
    if problem.delta is None:
        return None
    return most_within(dates, problem.delta + 2 * SLACK * problem.horizon)


def _negated(function: Callable[..., Array], *point: Array) -> Array:
    return -function(*point)

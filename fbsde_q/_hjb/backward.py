"""Time stepping from T back to 0, driven by the host, with the error bounds that it carries."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import along, floats, in_float64, rounding
from .._bellman.scheme import Mesh
from .._compiling import FEW_NODES, FOR_FEW_NODES, FOR_MANY_KERNELS, jit
from .._limits import Tick, no_tick
from .._problem.choices import Choices
from .._problem.model import Model
from .._problem.sets import Bounds
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .geometry import StencilGeometry
from .howard import updates_in_a_call
from .padding import padded_shape, work_at_a_node
from .system import CONTACT, FIELDS, Settings, State, System, TimeStep
from .time_stepping import FiniteDifferences, row_of, stepped

# The steps in one compiled call depend on the grid alone, so their total changes no shape.
_LONGEST_CHUNK = 16
_OF_A_PAUSED_STEP = "policy", "moves", "fixed", "paused_at"


class BackwardSolution(NamedTuple):
    """The result of time stepping on the whole grid. Its rows are times, in rising order."""

    values: Float[np.ndarray, "rows *grid"]
    stops: Bool[np.ndarray, "rows *grid"]
    kinds: Int[np.ndarray, "rows *grid"]  # The intervention that is taken, or -1.
    bounds: Float[np.ndarray, "rows bounds"]  # The maximum of each carried error bound.
    # Under the policy, the means of the drift's downward and upward parts, and of the variance.
    motion: Float[np.ndarray, "3 n *grid"]
    actions: Float[np.ndarray, "m *grid"]  # The actions and the impulses are for time 0.
    impulses: Float[np.ndarray, "n *grid"]  # Where each node is moved to.
    inside: Bool[np.ndarray, "*grid"]  # The problem's domain.
    residual: float  # `residual` and `excess` are copied from the last `State`.
    excess: float


class Chunk(NamedTuple):
    """The result of one compiled call, which takes several time steps."""

    state: State  # `state` and `impulses` are taken after the last of the steps.
    impulses: Array
    # The first four fields of `BackwardSolution`, by falling time, and then some unused rows.
    rows: Sequence[Array]
    taken: Array  # The number of steps.


def shape_for(model: Model, mesh: Mesh, scheme: FiniteDifferences) -> tuple[int, ...]:
    """Return the padded shape that a solve on this mesh has most likely compiled."""
    return padded_shape(mesh.states, mesh.shape, _least_work(model, mesh, scheme))


def _least_work(model: Model, mesh: Mesh, scheme: FiniteDifferences) -> float:
    """Ignore how many blocks are scanned, which must change no shape."""
    return work_at_a_node(model, mesh.states, scheme.choices(mesh), 1, mesh.is_stationary)


class BackwardStepper:
    def __init__(
        self, model: Model, mesh: Mesh, scheme: FiniteDifferences, shape: tuple[int, ...]
    ) -> None:
        self.mesh, self.steps, self.shape = mesh, scheme.steps(model, mesh), shape
        self.floors = None if scheme.floor is None else scheme.floor[: len(self.steps.t)][::-1]
        is_stationary = scheme.guess is not None
        most, work = 1 if is_stationary else _LONGEST_CHUNK, _least_work(model, mesh, scheme)
        self.chunk_size = min(max(updates_in_a_call(shape, work), 1), most)
        sets = Bounds.of(mesh.states), scheme.choices(mesh), is_stationary, rounding()
        with in_float64():
            axes = [
                Axis(
                    _padded(x.nodes, [k]),
                    None if x.period is None else floats(x.period),
                    x.linear.degree,
                )
                for x, k in zip(mesh.axes, shape, strict=True)
            ]
            chances = (
                _padded(x, [k]) for x, k in zip(scheme.settings.importance, shape, strict=True)
            )
            settings = dataclasses.replace(scheme.settings, importance=tuple(chances))
            kinds = np.full(mesh.shape, -1, np.int8) if scheme.kinds is None else scheme.kinds
            guess = None if scheme.guess is None else _padded(scheme.guess, shape)
            given = model.thinned(scheme.marks), axes, np.array(mesh.shape), settings, *sets
            self.system, self.first = _started(*given, guess, _padded(kinds, shape))
        inside = self.system.geometry.inside
        self.inside = np.ones(shape, bool) if inside is None else inside

    def chunks(self, size: int = 0, bounded: Any = None, tick: Tick = no_tick) -> Iterator[Chunk]:
        """Take the time steps, and yield the results in chunks of at most `size` steps.

        A step whose policy iteration is slow pauses, so that `tick` can check the time.
        """
        state, size, total = self.first, size or self.chunk_size, len(self.steps.t)
        box = np.array(self.mesh.box if bounded is None else bounded)
        k, most, trial = 0, size, state.values[0]
        advanced = _advanced if math.prod(self.shape) > FEW_NODES else _advanced_on_few_nodes
        while k < total:
            with in_float64():
                steps = self.steps_from(k), min(most, total - k)
                chunk = advanced(self.system, box, state, trial, *steps, bounded is not None)
            taken, is_paused = int(chunk.taken), bool(chunk.state.paused_at)
            tick()
            if not is_paused:
                state, k, most = chunk.state, k + taken, size
                yield chunk
            elif taken > 1:  # The state before the slow step is gone, so go there again.
                most = taken - 1
            else:
                known = {x: getattr(chunk.state, x) for x in _OF_A_PAUSED_STEP}
                state, trial = state._replace(**known), chunk.state.values[0]

    def steps_from(self, first: int) -> TimeStep:
        sizes = self.chunk_size, *self.shape
        steps = jax.tree.map(lambda x: _padded(x[first:], sizes[:1]), self.steps)
        floor = (
            np.full(sizes, -np.inf) if self.floors is None else _padded(self.floors[first:], sizes)
        )
        return steps._replace(floor=floor)


def solve_backward(
    model: Model,
    mesh: Mesh,
    scheme: FiniteDifferences,
    shape: tuple[int, ...],
    bounded: Sequence[Sequence[int]] | None = None,
    tick: Tick = no_tick,
) -> BackwardSolution:
    """Solve from T back to 0, on a grid that is padded to `shape` with unused nodes.

    If `bounded` is given, the error bounds are computed too, and maximised over a block of nodes.
    `bounded` holds the first and the last index of that block along each axis.
    """
    stepper, chunks = BackwardStepper(model, mesh, scheme, shape), list[tuple[Any, Any]]()
    used: tuple[Any, ...] = ..., *map(slice, mesh.shape)
    if scheme.guess is None:
        g, count = np.asarray(stepper.first.values[0])[None], len(stepper.first.fields) - CONTACT
        rows = g, np.zeros(g.shape, bool), np.full(g.shape, -1, np.int8), np.zeros((1, count))
        chunks.append((rows, 1))
    for chunk in stepper.chunks(bounded=bounded, tick=tick):
        chunks.append((chunk.rows, int(chunk.taken)))
    filled = ([x[:taken] for x in rows] for rows, taken in jax.device_get(chunks))
    values, stops, kinds, bounds = (np.concatenate(x)[::-1] for x in zip(*filled, strict=True))
    state = chunk.state
    fields = (
        values,
        stops,
        kinds,
        state.motion,
        state.policy.actions,
        chunk.impulses,
        stepper.inside,
    )
    values, stops, kinds, motion, actions, impulses, inside = (np.asarray(x)[used] for x in fields)
    rest = motion / (scheme.times[-1] or 1), actions, impulses, inside
    return BackwardSolution(
        values, stops, kinds, bounds, *rest, float(state.residual), float(state.excess)
    )


def compared(model: Model, grid: TensorGrid, solution: BackwardSolution) -> np.ndarray:
    """Return the values that are compared between grids: V inside the domain, and 0 outside.

    For a long-run average they are the relative values, with the gain stored at the origin.
    """
    if not model.is_average:
        return (
            solution.values
            if solution.inside.all()
            else np.where(solution.inside, solution.values, 0)
        )
    origin = 0, *(first for first, _ in grid.box)
    relative = solution.values - solution.values[origin]
    relative[origin] = solution.values[origin]
    return relative


def _padded(x: Any, sizes: Sequence[int]) -> np.ndarray:
    for i, size in enumerate(sizes):
        x = x.take(np.arange(size), axis=i, mode="clip")
    return x.astype(jnp.result_type(float)) if x.dtype.kind == "f" else x


@functools.partial(jit, static_argnums=(6, 7), on_cpu=FOR_MANY_KERNELS)
def _started(
    model: Model,
    axes: list[Axis],
    counts: Any,
    settings: Settings,
    states: Bounds,
    choices: Choices,
    is_stationary: bool,
    precision: float,
    guess: Any,
    kinds: Any,
) -> tuple[System, State]:
    """Build what all the steps share, on padded `axes` of which `counts` nodes are in use."""
    geometry = StencilGeometry.of(model, axes, counts)
    system = System.of(model, geometry, settings, states, choices, is_stationary, precision)
    # A step makes a weak type strong, and would then be compiled again for its own result.
    return system, jax.tree.map(lambda x: jnp.array(x, x.dtype), system.start(guess, kinds, FIELDS))


@functools.partial(jit, on_cpu=FOR_MANY_KERNELS)
def _advanced(
    system: System, box: Any, state: State, trial: Any, steps: TimeStep, count: Any, is_bounded: Any
) -> Chunk:
    """Take `count` steps, or fewer if one pauses. A paused `state` resumes from the `trial` V."""
    n = len(system.geometry.axes)
    indices = (along(jnp.arange(size), i, n) for i, size in enumerate(system.geometry.shape))
    in_box = math.prod((box[i, 0] <= k) & (k <= box[i, 1]) for i, k in enumerate(indices))

    def row(state: State) -> tuple[Array, ...]:
        def largest() -> Array:
            return jnp.where(in_box, abs(state.fields[CONTACT:, 0]), 0).max(range(1, 1 + n))

        none = jnp.zeros(len(state.fields) - CONTACT)
        return *row_of(system, state), jax.lax.cond(is_bounded, largest, lambda: none)

    def step(carry: tuple[Array, State, Any]) -> tuple[Array, State, Any]:
        k, state, rows = carry
        state = stepped(system, state, jax.tree.map(lambda x: x[k], steps), is_bounded, trial)
        return k + 1, state, tuple(x.at[k].set(y) for x, y in zip(rows, row(state), strict=True))

    def goes_on(carry: tuple[Array, State, Any]) -> Array:
        return (carry[0] == 0) | (carry[0] < count) & (carry[1].paused_at == 0)

    rows = tuple(jnp.zeros((len(steps.t), *x.shape), x.dtype) for x in jax.eval_shape(row, state))
    taken, state, rows = jax.lax.while_loop(goes_on, step, (jnp.zeros((), int), state, rows))
    interventions = system.interventions(system.site(steps.t[taken - 1]), jnp.zeros(()))
    return Chunk(state, interventions.destinations(state.moves), rows, taken)


_advanced_on_few_nodes = jit(inspect.unwrap(_advanced), on_cpu=FOR_FEW_NODES)

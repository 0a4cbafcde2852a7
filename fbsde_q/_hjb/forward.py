"""Kolmogorov's forward equation under the policy, by the transpose of the solver's own chain.

Mass is held in a vector twice as long as the grid. The second half records where the process has
ended, so that no mass is lost.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from scipy.sparse import linalg

from .._arrays import floats, in_float64, rounding
from .._bellman.forward import DOES_NOT_SETTLE, MOST_HALVINGS
from .._bellman.scheme import Mesh
from .._compiling import jit
from .._problem.errors import ToleranceError
from .._problem.model import Model
from .backward import BackwardStepper, shape_for
from .chain import Chain
from .destinations import Destinations
from .events import destinations_of
from .step import Step
from .system import State, System, TimeStep
from .time_stepping import FiniteDifferences

Mass = Float[np.ndarray, " 2*nodes"]

# The steps taken to reach a finite time under a stationary policy: at least _STEPS, and this many
# times the root of the nodes on an axis, since the error has order 2 in time and 1 in space.
_STEPS, _STEPS_FOR_A_ROOT = 128, 8
# The stationary law is the limit of implicit steps, each as long as _LONG crossings of the box.
_LONG, _MOST_LONG_STEPS = 1e4, 500
_MOST_WORK, _MOST_NODES = 1e7, 2**15  # A grid beyond these takes more than some seconds.


class Transitions(NamedTuple):
    """The chain's transitions under the policy at one time."""

    rates: Any  # A sparse matrix, from the column's node to the row's. Its columns sum to 0.
    clock: Mass  # 0 at the nodes that mass leaves at once.
    events: list[Any]  # The events at that time, as sparse matrices of probabilities.

    def stepper(self, length: float) -> Callable[[Mass], Mass]:
        """Factorise an implicit Euler step, which conserves mass and keeps it nonnegative."""
        solve = linalg.splu(
            sparse.csc_array(sparse.diags_array(self.clock) - length * self.rates)
        ).solve
        return lambda mass: self.clock * solve(mass)

    def advanced(self, mass: Mass, duration: float, steps: int = 1) -> Mass:
        """Advance the mass at order 2, by Richardson extrapolation of each implicit Euler step."""
        whole, half = (self.stepper(duration / steps / k) for k in (1, 2))
        for _ in range(steps):
            mass = 2 * half(half(mass)) - whole(mass)
        return mass


def evolved(
    model: Model, mesh: Mesh, scheme: FiniteDifferences, start: np.ndarray, t: float
) -> Float[np.ndarray, "*grid"]:
    """Evolve the mass `start` from time 0 to time `t`, which may be infinite."""
    stepper = BackwardStepper(model, mesh, scheme, shape_for(model, mesh, scheme))
    # Only the policy of each step is kept.
    unused: dict[str, Any] = {"fields": None, "motion": None}
    states = [jax.device_get(x.state._replace(**unused)) for x in stepper.chunks(1)]
    mass, last = np.append(start, 0 * start), len(states) - 1

    @functools.lru_cache(maxsize=2)
    def at(k: int) -> Transitions:
        now = jax.tree.map(lambda x: x[last - k], stepper.steps)
        return _transitions(stepper, states[last - k], now)

    if not mesh.is_stationary:
        times = np.asarray(scheme.times, float)
        # The policy of each time holds until half way to the next, on both sides.
        for k in np.flatnonzero(times[:-1] < floats(t)).tolist():
            half = (min(times[k + 1], t) - times[k]) / 2
            mass = at(k).advanced(mass, half)
            for event in at(k).events:
                mass = event @ mass
            mass = at(min(k + 1, last)).advanced(mass, half)
    elif t == np.inf:
        step = at(0).stepper(_LONG / float(scheme.settings.speed))
        for _ in range(_MOST_LONG_STEPS):
            before, mass = mass, step(mass)
            if abs((mass := mass / mass.sum()) - before).sum() < 1e-10:
                break
        else:
            raise ToleranceError(DOES_NOT_SETTLE)
    elif t > 0:
        mass = at(0).advanced(
            mass, t, max(_STEPS, round(_STEPS_FOR_A_ROOT * max(mesh.shape) ** 0.5))
        )
    return mass.reshape(2, *mesh.shape).sum(axis=0)


def halvings(mesh: Mesh, scheme: FiniteDifferences) -> Iterator[tuple[Mesh, FiniteDifferences]]:
    """Yield this grid, and then halve its cells and steps for as long as that is affordable."""
    for _ in range(1 + MOST_HALVINGS):
        yield mesh, scheme
        grid, t = mesh.grid.refined(2), np.asarray(scheme.times)
        times = np.union1d(t, floats((t[1:] + t[:-1]) / 2)[np.diff(t) > 256 * rounding() * t[1:]])
        # A sparse factorisation costs about this power of the nodes.
        work = len(times) * math.prod(grid.shape) ** ((1 + len(mesh.states._moving)) / 2)
        if work > _MOST_WORK or math.prod(grid.shape) > _MOST_NODES:
            return
        if not all((np.diff(x) > 0).all() for x in grid.nodes):
            return
        restarts = np.isin(times, t[scheme.restarts])
        scheme = dataclasses.replace(
            scheme.moved(mesh.axes, grid.axes), times=times, restarts=restarts
        )
        mesh = dataclasses.replace(mesh, space=grid)


def _transitions(stepper: BackwardStepper, state: State, now: TimeStep) -> Transitions:
    with in_float64():
        links, fixed, clock, events = jax.device_get(_links(stepper.system, state, now))
    used, count = tuple(map(slice, stepper.mesh.shape)), int(np.prod(stepper.mesh.shape))
    # The number of each node of the padded grid, among the nodes in use.
    numbers = np.zeros((2, *fixed.shape), int)
    numbers[:, *used] = np.arange(2 * count).reshape(2, *stepper.mesh.shape)
    own, is_fixed = np.arange(count), fixed[used].ravel()

    def matrix(links: list[tuple[np.ndarray, np.ndarray]]) -> Any:
        index, rate = (
            np.concatenate(x)[:, *used].reshape(-1, count) for x in zip(*links, strict=True)
        )
        places = numbers.ravel()[index].ravel(), np.broadcast_to(own, index.shape).ravel()
        transitions = sparse.csc_array((rate.ravel().astype(float), places), shape=(2 * count,) * 2)
        transitions.eliminate_zeros()
        return transitions

    rates = matrix(links)
    clock = np.append(clock[used].ravel() * ~is_fixed, np.ones(count))
    ended = sparse.diags_array(np.append(0 * own, 1 + 0 * own).astype(float))
    due = [matrix(x) + ended for x, is_due in zip(events, now.due, strict=True) if is_due]
    return Transitions(rates - sparse.diags_array(rates.sum(axis=0)), clock, due)


@jit
def _links(system: System, state: State, now: TimeStep) -> tuple[Any, ...]:
    step = Step(system, state, now)
    generator, size = step.generator(state.policy.actions, state.moves), state.fixed.size
    chain = Chain.of(system.geometry, generator, generator.rate, state.fixed)

    def ending(factor: Any, destinations: Destinations) -> list[tuple[Array, Array]]:
        return [
            (size + k, factor * x) for k, x in destinations._replace(rate=destinations.ends).links()
        ]

    stops = (
        size + jnp.arange(size).reshape(1, *state.fixed.shape),
        state.fixed[None] * step.interventions.pace,
    )
    links = [
        *chain.links(system.geometry),
        stops,
        *(x for pair in chain.jumps for x in ending(*pair)),
    ]
    of_events = (destinations_of(system, x, now.t) for x in system.model.events)
    return links, state.fixed, generator.clock, [[*x.links(), *ending(1, x)] for x in of_events]

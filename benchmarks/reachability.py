"""Race against hj_reachability for the least time to a disc, at equal true error.

The value has kinks and, for the car, jumps, so the error is the mean at 2,000 points of the box.
The peer carries a level set of the target back in time. `solve_fixed` does the same here, as a
problem of stopping. For each, the grid grows until the error is within the tolerance, and the
fastest of its settings counts. Both are told how far the grid and the time must reach. `solve` is
told neither: it takes the target as a `domain`, and a budget of memory.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import RegularGridInterpolator

import fbsde_q as fq

_RADIUS = 0.3
_EDGE = _RADIUS * np.exp(2j * np.pi * np.arange(4000) / 4000)
_LONGEST_PASS, _MEMORY = 20.0, 10**8


def _integrator_time(s):
    """To each point of the edge, by full thrust one way and then the other."""
    (x, v), times = s.T[..., None], []
    for way, sign in itertools.product((-1, 1), repeat=2):
        square = way * (_EDGE.real - x) + (v**2 + _EDGE.imag**2) / 2
        top = sign * np.sqrt(abs(square))
        first, second = way * (top - v), way * (top - _EDGE.imag)
        times.append(np.where((square >= 0) & (first >= 0) & (second >= 0), first + second, np.inf))
    return np.min(times, axis=(0, 2))


def _car_time(s):
    """To each point of the edge, by a turn and a straight line, or by two opposite turns."""
    x, y, heading = s.T[..., None]
    seen, times = (_EDGE - x - 1j * y) * np.exp(-1j * heading), []
    for target in (seen, seen.conj()):  # A right turn is a left one in the mirror.
        reach, angle = abs(target - 1j), np.angle(target - 1j) + np.pi / 2
        with np.errstate(invalid="ignore"):
            times.append((angle - np.arccos(1 / reach)) % (2 * np.pi) + np.sqrt(reach**2 - 1))
            lag, bend = np.arccos((3 + reach**2) / (4 * reach)), np.arccos((5 - reach**2) / 4)
            times.append((angle + lag) % (2 * np.pi) + 2 * np.pi - bend)
    return np.nanmin(times, axis=(0, 2))


@dataclasses.dataclass(frozen=True)
class Task:
    coast: Callable  # The drift with no control, which steers the last state.
    box: fq.Box
    exact: Callable
    reach: list[float]  # Of a level set's grid, on either side of 0.
    tolerance: float

    def problem(self, **given):
        return fq.Problem(
            drift=lambda t, s, a: self.coast(s).at[-1].add(a[0]),
            actions=fq.Discrete([-1, 1] if self.box.dim == 2 else [-1, 0, 1]),
            minimize=True,
            **given,
        )


TASKS = {
    "double integrator": Task(
        lambda s: jnp.array([s[1], 0]), fq.Box([-1, -1], [1, 1]), _integrator_time, [2, 2], 0.02
    ),
    "Dubins car": Task(
        lambda s: jnp.array([jnp.cos(s[2]), jnp.sin(s[2]), 0]),
        fq.Box([-2, -2, -math.pi], [2, 2, math.pi], ["open", "open", "periodic"]),
        _car_time,
        [4.5, 4.5, math.pi],
        0.1,
    ),
}


def _level(s):
    return jnp.hypot(s[..., 0], s[..., 1]) - _RADIUS


def _timed(function):
    """The result, and the seconds of a first and of a second call."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        found = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - began)
    return found, *seconds


def _crossings(levels, times):
    return np.array([np.interp(0, -np.minimum.accumulate(x), times) for x in levels])


def _ours(task, steps, nodes, s, horizon):
    """As `_peer`."""
    problem = task.problem(
        stopping=lambda t, s: _level(s),
        terminal=_level,
        states=fq.Box(np.negative(task.reach), task.reach, list(task.box.boundary)),
        horizon=horizon,
        delta=horizon / steps,
    )
    plan, times = fq.Plan.uniform(problem, nodes, flow_steps=1), np.linspace(0, horizon, steps + 1)
    swept = jax.jit(functools.partial(fq.solve_fixed, problem))
    sol, _, seconds = _timed(lambda: swept(plan))
    return seconds, _crossings(np.asarray(sol.value(horizon - times, s[:, None])), times)


def _peer(task, accuracy, nodes, s, horizon):
    """The seconds of a warm pass, and when the level set of the target passes each of `s`."""
    import hj_reachability as hj

    n = task.box.dim

    class Dynamics(hj.ControlAndDisturbanceAffineDynamics):
        def open_loop_dynamics(self, state, time):
            return task.coast(state)

        def control_jacobian(self, state, time):
            return jnp.eye(n)[:, -1:]

        def disturbance_jacobian(self, state, time):
            return jnp.zeros((n, 1))

    unit, reach = hj.sets.Box(-jnp.ones(1), jnp.ones(1)), np.array(task.reach, float)
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(-reach, reach), (nodes,) * n, periodic_dims=2 if n == 3 else None
    )
    settings = hj.SolverSettings.with_accuracy(
        accuracy, hamiltonian_postprocessor=hj.solver.backwards_reachable_tube
    )
    times, dynamics = np.linspace(0, horizon, 65), Dynamics("min", "max", unit, unit)
    given = settings, dynamics, grid, -times, _level(grid.states), False
    values, _, seconds = _timed(lambda: hj.solve(*given))
    lines, values = map(np.asarray, grid.coordinate_vectors), np.moveaxis(np.asarray(values), 0, -1)
    at = RegularGridInterpolator(tuple(lines), values, bounds_error=False, fill_value=None)(s)
    return seconds, _crossings(at, times)


def _fastest(solver, settings, task, s, exact):
    """The least seconds in which it meets the tolerance, and how."""
    best = _LONGEST_PASS, "none"
    for setting in settings:
        for nodes in (round(17 * 1.2**k) for k in itertools.count()):
            seconds, found = solver(task, setting, nodes, s, 1.1 * exact.max())
            if seconds > best[0]:
                break
            if abs(found - exact).mean() <= task.tolerance:
                best = seconds, f"{setting}, {nodes} nodes"
                break
    return best


def measure(name):
    task = TASKS[name]
    s = np.random.default_rng(0).uniform(task.box.low, task.box.high, (2000, task.box.dim))
    exact = task.exact(s := s[np.hypot(*s.T[:2]) > _RADIUS])
    peer = _fastest(_peer, ("very_high", "high"), task, s, exact)
    ours = _fastest(_ours, (48, 24), task, s, exact)
    found = dict(zip(("peer", "its settings", "pass", "our settings"), (*peer, *ours), strict=True))
    problem = task.problem(reward=1.0, domain=_level, states=task.box, horizon=math.inf, delta=None)
    options = {"max_memory": _MEMORY, "throw": False, "progress": False}
    sol, cold, warm = _timed(lambda: fq.solve(problem, task.tolerance, **options))
    error = float(abs(sol.value(0, s) - exact).mean())
    return {"tolerance": task.tolerance} | found | {"cold": cold, "warm": warm, "error": error}

"""The law of the state under piecewise-constant control, by the transpose of the Bellman step.

With no reward and no discount, the step under the policy is linear in V and in the exit value. Its
transpose advances the surviving mass, and gives the mass that exits. Cubic weights can be negative,
so the step interpolates linearly, on finer grids of states and actions to make up for that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats, rounding
from .._compiling import jit
from .._problem.errors import ToleranceError
from .._problem.model import Model
from .._spaces.grid import TensorGrid
from .actions import ActionGrid
from .cost import Cost
from .scheme import Scheme
from .splitting import Splitting
from .stationary import policy_evaluation
from .surrogate import Surrogate

_SKIPPED, MOST_HALVINGS = 2, 10
# A grid with more (state, action) nodes, or more `Cost.work`, takes more than some seconds.
_MOST_NODES, _MOST_WORK = 2**19, 2e10
# Shares of the first step's change in the mass: the aim of GMRES, and the most that it may leave.
_SETTLED, _UNSETTLED = 1e-5, 1e-3
DOES_NOT_SETTLE = (
    "The law of the state does not settle. There may be no stationary law, or the process may mix "
    "too slowly. Give t and start."
)


def halvings(model: Model, scheme: Scheme) -> list[Scheme]:
    """List linear schemes, each with half the cells of the last, for as long as they are cheap.

    The sub-steps grow like the root of the nodes, so that the splitting's error halves too.
    """
    mesh, schemes, substeps = scheme.mesh, list[Scheme](), scheme.steps.substeps - 1
    lines = TensorGrid(mesh.actions.axes, ((0, 0),) * len(mesh.actions.axes))
    for factor in (2**k for k in range(MOST_HALVINGS + 1)):
        grid = mesh.grid.refined(factor)
        actions = ActionGrid.product(mesh.choices, map(np.asarray, lines.refined(factor).nodes))
        substeps = max(substeps + 1, round(scheme.steps.substeps * factor**0.5))
        finer = scheme.with_steps(substeps=substeps).with_mesh(
            space=TensorGrid(tuple(x.linear for x in grid.axes), grid.box),
            actions=ActionGrid(actions.nodes, tuple(x.linear for x in actions.axes)),
        )
        cost = Cost.of(model, finer)
        fits = dataclasses.replace(cost, steps=1).pass_memory <= scheme.resources.max_memory / 4
        is_cheap = fits and cost.size <= _MOST_NODES and cost.work <= _MOST_WORK
        if schemes and not (is_cheap and all((np.diff(x) > 0).all() for x in grid.nodes)):
            break
        schemes.append(finer)
    # Each is compiled, and linear cells as wide as the solver's cubic ones are seldom enough.
    return schemes[np.clip(len(schemes) - 2, 0, _SKIPPED) :]


def evolved(
    model: Model, scheme: Scheme, decide: Callable[..., Any], start: np.ndarray, t: float
) -> np.ndarray:
    """Evolve the mass `start` to the time `t`, which may be infinite.

    `decide(t, s)` returns the actions, and where to stop.
    """
    mesh, points = scheme.mesh, floats(scheme.mesh.grid.points)
    decisions, mass = mesh.time_grid.decisions, np.stack([start, 0 * start])

    @functools.lru_cache(maxsize=1)
    def stepper(now: float, duration: float) -> Callable[[np.ndarray], np.ndarray]:
        a, stops = decide(now, points)
        policy, stops = a.T.reshape(-1, *mesh.shape), stops.reshape(mesh.shape)
        back = _transposed(model, scheme, floats(policy), floats(now), floats(duration))

        def step(mass: np.ndarray) -> np.ndarray:
            going, ended = np.asarray(_applied(back, floats(mass[0] * ~stops)), float)
            return np.stack([going, ended + mass[1] + mass[0] * stops])

        return step

    if t == math.inf:
        # GMRES keeps its correction in the range of I - P, so it finds the limit from this start.
        step = stepper(0.0, mesh.delta)
        change = step(mass) - mass
        given = step, change, np.ones_like(mass), Surrogate()
        rest, left = policy_evaluation(*given, _SETTLED, restarts=16)
        if not left <= _UNSETTLED * abs(change).max() + 16 * rounding() * (mass + rest).max():
            raise ToleranceError(DOES_NOT_SETTLE)
        return (mass + rest).sum(axis=0)
    for now, duration in decisions.intervals():
        if t - now < 1e-6 * duration:
            break
        left = duration if t - now > (1 - 1e-6) * duration else t - now
        mass = stepper(now * (not mesh.is_stationary), left)(mass)
    return mass.sum(axis=0)


@jit
def _transposed(model: Model, scheme: Scheme, policy: Array, t: Array, duration: Array) -> Any:
    mesh, n = scheme.mesh, len(scheme.mesh.shape)
    everywhere = dataclasses.replace(model.exit_part, reads=tuple(range(n)))
    none = {"discount": 0 * model.discount, "exit_part": everywhere}
    none |= {"varying_discount": model.varying_discount and Partial(_zero)}

    def step(both: Array) -> Array:
        paid = model.exit_value and Partial(_decoded, mesh.grid, both[1])
        plain = dataclasses.replace(model, exit_value=paid, **none)  # type: ignore[arg-type]
        q = Splitting().backup(plain, scheme, duration, mesh.actions.size)(both[:1], t)  # type: ignore[arg-type]
        return jnp.asarray(mesh.actions.decode(q, policy))

    return jax.vjp(step, jnp.zeros((2, *mesh.shape)))[1]


@jit
def _applied(back: Any, mass: Array) -> Array:
    return back(mass)[0]


def _zero(t: Array, s: Array, a: Array) -> Array:
    return jnp.zeros(())


def _decoded(grid: TensorGrid, values: Array, t: Array, s: Array) -> Any:
    return grid.decode(values[None, ..., None], np.zeros((1, 1), int), s[None])[0, 0, 0]

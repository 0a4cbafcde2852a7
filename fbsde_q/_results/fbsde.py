"""The forward-backward SDE of the paper's equations 1, 4, 7 and 8, along sample paths.

Between two decisions Y is the value of holding the action until the next one. That is a Bellman
backup of a shorter duration, and Z is its gradient times the diffusion.
"""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._batching import map_rows
from .._bellman.splitting import Splitting
from .._bellman.time_grid import Row, TimeGrid
from .._network.dqn import DQN
from .._plan import Plan
from .._problem.errors import ProblemError
from .._problem.model import Model
from .._problem.schedule import Schedule
from .._sde.euler import follow
from .._semilagrangian.operators import HostBackups
from .._spaces.path_sample import PathSample
from .._spaces.train import Trains
from .policy import whole_table
from .queries import Points
from .table import Table


@dataclasses.dataclass(frozen=True, repr=False)
class FBSDE:
    """Sample paths of the forward-backward SDE (s, Y, Z).

    Entry k of `actions`, `increments` and `z` belongs to the step that starts at `times[k]`.

    Attributes:
        increments: the increments of the Brownian motion W.
        residual: Y_u - Y_0 + the integrals up to u of (r - lambda Y) du - Z dW. It is 0 by the
            paper's equations 4 and 7, up to Euler's error, which falls as the square root of the
            time step.
    """

    times: Float[np.ndarray, " steps+1"]
    states: Float[np.ndarray, "paths steps+1 n"]
    actions: Float[np.ndarray, "paths steps m"]
    increments: Float[np.ndarray, "paths steps d"]
    y: Float[np.ndarray, "paths steps+1"]
    z: Float[np.ndarray, "paths steps d"]
    residual: Float[np.ndarray, "paths steps+1"]

    def __repr__(self) -> str:
        (paths, steps, _), rms = self.z.shape, math.sqrt(np.mean(self.residual[:, -1] ** 2))
        return f"FBSDE({paths} paths, {steps} steps, rms residual at T {rms:.1e})"


def sample(
    model: Model,
    plan: Plan,
    network: DQN | None,
    sign: int,
    start: Float[np.ndarray, " n"],
    first_action: Float[np.ndarray, " m"] | None,
    paths: int,
    substeps: int,
    rng: np.random.Generator,
) -> FBSDE:
    time_grid = plan._mesh.time_grid
    schedule = time_grid.decisions
    if isinstance(plan._mesh.space, PathSample | Trains):
        raise ProblemError("fbsde is not supported with MeshFree or TensorTrain. Use simulate.")
    if model.stopping or model.exits or model.terms or schedule.is_stationary or time_grid.is_limit:
        raise ProblemError(
            "fbsde does not support stopping, absorbing faces, jumps, horizon=inf or delta=None: "
            "its paths run to T, under piecewise-constant control. Use simulate."
        )
    steps, d = schedule.steps, model.noises
    _check_size(model, plan, paths * steps * substeps)
    scheme, table = whole_table(model, plan, network)
    mesh, nodes = scheme.mesh, floats(scheme.mesh.space.points)
    at_nodes = (table.by_action(Points.at(t, nodes, nodes)) for t in schedule.times[1:])
    backups = HostBackups.of(Splitting(), model, scheme)
    later = [
        backups.decided(np.reshape(q, (-1, *mesh.shape)), t)
        for q, t in zip(at_nodes, schedule.times[1:], strict=True)
    ]
    later.append(backups.terminal())
    # A stationary time grid makes a table with one time index valid at any time.
    one_row = dataclasses.replace(
        mesh, time_grid=TimeGrid(Schedule.of(math.inf, mesh.delta)), breaks=()
    )

    # Forward: the states, under the policy.
    times = schedule.times[:, None] + np.outer(schedule.durations, np.linspace(0, 1, substeps + 1))
    dt = np.diff(times)
    dw = floats(rng.normal(size=(paths, steps, substeps, d)) * np.sqrt(dt)[..., None])
    s, legs = floats(np.tile(start, (paths, 1))), []
    for k in range(steps):
        a = table.policy(Points.at(times[k, 0], s, s))
        a = a if k or first_action is None else floats(np.tile(first_action, (paths, 1)))
        ends, rates = jax.device_get(follow(model, mesh.region, floats(times[k]), s, a, dw[:, k]))
        legs.append((np.concatenate([s[:, None], ends[:, :-1]], axis=1), a, rates))
        s = ends[:, -1]
    states, actions, rates = (np.stack(x, axis=1) for x in zip(*legs, strict=True))

    # Backward: Y and Z, in an order that builds the backup of each duration once.
    y, z = np.empty_like(rates[..., 0]), np.empty_like(dw)
    for j, k in np.ndindex(substeps, steps):
        left, t = float(schedule.durations[k]) * (1 - j / substeps), float(times[k, j])
        now, points = table, Points.at(t, states[:, k, j], actions[:, k])
        if j:
            now = Table.of(model, one_row, mesh.crop(backups(later[k], Row(k, t, left, 0)))[None])
        y[:, k, j], z[:, k, j] = now.q(points)[:, 0], now.z_under_action(points)

    gains = (rates[..., 0] - rates[..., 1] * y) * dt - (z * dw).sum(axis=-1)
    y = np.column_stack([y.reshape(paths, -1), map_rows(model.terminal, s)])
    residual = y - y[:, :1] + np.pad(gains.reshape(paths, -1).cumsum(axis=1), [(0, 0), (1, 0)])
    return FBSDE(
        np.append(times[:, :-1], schedule.horizon),
        np.concatenate([states.reshape(paths, -1, len(start)), s[:, None]], axis=1),
        actions.repeat(substeps, axis=1),
        dw.reshape(paths, -1, d),
        sign * y,
        sign * z.reshape(paths, -1, d),
        floats(sign * residual),
    )


def _check_size(model: Model, plan: Plan, points: int) -> None:
    needed = 16 * points * (len(plan.shape) + plan.action_nodes.shape[1] + 2 * model.noises + 4)
    if needed > plan.max_memory:
        raise ProblemError(
            f"These paths need about {needed / 1e9:.3g} GB, and max_memory is "
            f"{plan.max_memory / 1e9:.3g} GB. Ask for fewer paths or substeps."
        )

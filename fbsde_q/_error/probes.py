"""Data oscillation: features of the user's functions that fall between the nodes.

Two coarse grids can agree and both step over a spike. So at quasi-random test points, along each
axis in turn, the functions are compared with their interpolants.
"""

import dataclasses
import math

import numpy as np
from scipy.stats import qmc

from .._problem.sampler import BATCH, Coefficients, Columns, Sampler
from .estimate import Estimate
from .interpolation import FEWEST_NODES, Differences
from .local import Indicators
from .truncation import Truncation

_COUNT = 16 * BATCH


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """By how much unseen features could move Q, at each node of each axis."""

    time: np.ndarray
    states: list[np.ndarray]
    actions: list[np.ndarray]
    worst: np.ndarray  # The point at which the most is hidden.


def probe(
    sampler: Sampler, estimate: Estimate, truncation: Truncation, negligible: float
) -> Unresolved:
    scheme, n = estimate.scheme, sampler.n
    schedule, shortest = scheme.mesh.timetable.decisions, scheme.mesh.timetable.shortest
    points = _scatter(sampler, estimate)
    exact = sampler.checked(points, "The grid has to cover that point.")
    importance = math.prod(truncation.importance(i, points[1 + i]) for i in range(n))
    horizon = min(schedule.horizon, truncation.lifetime)
    all_sensitivities = _sensitivities(exact, horizon, estimate.indicators)
    flags = (np.full_like(x[..., :1], x is exact.stopping) for x in exact)
    is_stopping = Coefficients(*flags).rows[:, 0] > 0
    rows, most, worst = exact.rows, 0.0, points[:, 0]

    def along(row: int, nodes: np.ndarray, degree: int) -> np.ndarray:
        nonlocal most, worst
        # In time, the stopping payoff is read exactly.
        sensitivities = all_sensitivities if row else np.where(is_stopping, 0, all_sensitivities)
        cell = np.clip(np.searchsorted(nodes, points[row]) - 1, 0, len(nodes) - 2)
        x, u = _stencils(sampler, points, row, nodes, cell, degree + 1)
        noise = 8 * np.finfo(u.dtype).eps * np.abs(u[0])
        error = np.abs(_lagrange(x, u, points[row]) - rows) - noise
        cells = np.zeros(_COUNT)  # How many cells the noise of a step spreads over.
        if 1 <= row <= n:
            spread = np.linalg.norm(exact.diffusion[row - 1], axis=0) * shortest**0.5
            cells = spread / np.diff(nodes)[cell]
        weight = importance / np.maximum(2 * cells, 1)
        effect = weight * (sensitivities @ np.maximum(error, 0))
        top = np.argpartition(effect, -BATCH)[-BATCH:]
        top = top[effect[top] > negligible]
        profile = np.zeros(len(nodes))
        if top.size:
            width = min(len(nodes), FEWEST_NODES + 5)
            x, u = _stencils(sampler, points[:, top], row, nodes, cell[top], width)
            largest, smooth = (m.max(0) for m in Differences.at(x[:, None], degree).error(u, 0))
            # Under noise the sweep counts the mean error, which needs no kink to be recognised.
            seen = np.maximum(largest, 16 * smooth * (cells[top] > 1 / 2))
            hidden = weight[top] * (sensitivities @ np.maximum(error[:, top] - seen, 0))
            for side in (0, 1):
                np.maximum.at(profile, cell[top] + side, hidden)
            if hidden.max() > most:
                most, worst = hidden.max(), points[:, top[hidden.argmax()]]
        return profile

    time = np.zeros(1)
    if any(part.reads_time for part in (*sampler.model.parts, sampler.model.exit_part)):
        # Runge-Kutta reads each sub-step at its ends and its middle.
        count = max(2 * scheme.steps.substeps * schedule.steps, FEWEST_NODES)
        time = along(0, np.linspace(1e-6, 1 - 1e-6, count + 1) * schedule.horizon, 3)
    states = [along(1 + i, axis.edges, axis.degree) for i, axis in enumerate(scheme.mesh.axes)]
    actions = [along(1 + n + j, axis.edges, 3) for j, axis in enumerate(scheme.mesh.actions.axes)]
    return Unresolved(time, states, actions, worst)


def _scatter(sampler: Sampler, estimate: Estimate) -> Columns:
    """Columns that fill the box evenly, and a quarter as many that fill the whole grid."""
    points, box = sampler.draw(_COUNT), sampler.problem.states
    spread = qmc.Sobol(box.dim, seed=0).random(_COUNT).T
    for i, axis in enumerate(estimate.scheme.mesh.axes):
        unit, nodes = spread[i], axis.edges
        points[1 + i] = box.low[i] + unit * (box.high[i] - box.low[i])
        wide = slice(-_COUNT // 4, None)
        points[1 + i, wide] = np.interp(unit[wide], np.linspace(0, 1, len(nodes)), nodes)
    return points.astype(estimate.iterates.table.dtype).astype(float)


def _sensitivities(like: Coefficients, horizon: float, indicators: Indicators) -> np.ndarray:
    """How much Q can move for a unit change in each entry of each function."""
    slopes = indicators.slopes.max(axis=0)
    noise = np.repeat(math.sqrt(horizon) * slopes, like.diffusion.shape[1])
    discount = np.full(len(like.discount), horizon * np.abs(indicators.extremes).max())
    payoffs = np.ones(len(like.stopping) + len(like.exit_value))
    return np.concatenate([[1, horizon], horizon * slopes, noise, discount, payoffs])


def _stencils(
    sampler: Sampler, points: Columns, row: int, nodes: np.ndarray, cell: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    first = np.clip(cell - (width - 1) // 2, 0, len(nodes) - width)
    x, moved, values = nodes[first + np.arange(width)[:, None]], points.copy(), []
    for moved[row] in x:
        values.append(sampler.checked(moved, "The grid has to cover that point.").rows)
    return x, np.stack(values)


def _lagrange(x: np.ndarray, u: np.ndarray, at: np.ndarray) -> np.ndarray:
    others = [[k for k in range(len(x)) if k != j] for j in range(len(x))]
    weights = [math.prod((at - x[k]) / (x[j] - x[k]) for k in ks) for j, ks in enumerate(others)]
    return np.einsum("jp,jep->ep", weights, u)

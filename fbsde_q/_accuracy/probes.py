"""Look between the nodes, for features of the user's functions that no node has seen.

Two coarse grids can agree and both miss a spike. So at each of many points, along each axis in
turn, the functions are compared with what the decoder makes of their values at the nodes.
"""

import dataclasses
import math

import numpy as np

from .coefficients import BATCH, Coefficients, Points, Sampler
from .defects import FEWEST_NODES, Gauge
from .estimate import Estimate
from .judge import Marks
from .reach import Reach

_COUNT = 16 * BATCH


@dataclasses.dataclass(frozen=True)
class Hidden:
    """By how much unseen features could move Q, at each node of each axis."""

    time: np.ndarray
    states: list[np.ndarray]
    actions: list[np.ndarray]
    worst: np.ndarray  # The point at which the most is hidden.


def probe(sampler: Sampler, estimate: Estimate, reach: Reach, negligible: float) -> Hidden:
    plan, n = estimate.plan, sampler.n
    schedule, shortest = plan._timetable.decisions, plan._timetable.shortest
    points = _scatter(sampler, estimate)
    exact = sampler.checked(points, "The grid has to cover that point.")
    importance = math.prod(reach.importance(i, points[1 + i]) for i in range(n))
    all_stakes = _stakes(exact, min(schedule.horizon, reach.lifetime), estimate.marks)
    flags = (np.full_like(x[..., :1], x is exact.stopping) for x in exact)
    is_stopping = Coefficients(*flags).rows[:, 0] > 0
    rows, most, worst = exact.rows, 0.0, points[:, 0]

    def along(row: int, nodes: np.ndarray, degree: int) -> np.ndarray:
        nonlocal most, worst
        stakes = all_stakes if row else np.where(is_stopping, 0, all_stakes)  # It is read exactly.
        cell = np.clip(np.searchsorted(nodes, points[row]) - 1, 0, len(nodes) - 2)
        x, u = _stencils(sampler, points, row, nodes, cell, degree + 1)
        miss = np.abs(_lagrange(x, u, points[row]) - rows) - 8 * np.finfo(u.dtype).eps * np.abs(
            u[0]
        )
        cells = np.zeros(_COUNT)  # How many cells the noise of a step spreads over.
        if 1 <= row <= n:
            spread = np.linalg.norm(exact.diffusion[row - 1], axis=0) * shortest**0.5
            cells = spread / np.diff(nodes)[cell]
        weight = importance / np.maximum(2 * cells, 1)
        doubt = weight * (stakes @ np.maximum(miss, 0))
        suspects = np.argpartition(doubt, -BATCH)[-BATCH:]
        suspects = suspects[doubt[suspects] > negligible]
        profile = np.zeros(len(nodes))
        if suspects.size:
            width = min(len(nodes), FEWEST_NODES + 5)
            x, u = _stencils(sampler, points[:, suspects], row, nodes, cell[suspects], width)
            largest, smooth = (m.max(axis=0) for m in Gauge.at(x[:, None], degree).miss(u, 0))
            # Under noise the sweep counts the mean miss, which needs no kink to be recognised.
            seen = np.maximum(largest, 16 * smooth * (cells[suspects] > 1 / 2))
            hidden = weight[suspects] * (stakes @ np.maximum(miss[:, suspects] - seen, 0))
            for side in (0, 1):
                np.maximum.at(profile, cell[suspects] + side, hidden)
            if hidden.max() > most:
                most, worst = hidden.max(), points[:, suspects[hidden.argmax()]]
        return profile

    time = np.zeros(1)
    if any(part.reads_time for part in (*sampler.model.parts, sampler.model.exit_part)):
        # Runge-Kutta reads each sub-step at its ends and its middle.
        count = max(2 * plan.substeps * schedule.steps, FEWEST_NODES)
        time = along(0, np.linspace(1e-6, 1 - 1e-6, count + 1) * schedule.horizon, 3)
    states = [along(1 + i, axis.edges, axis.degree) for i, axis in enumerate(plan._axes)]
    actions = [along(1 + n + j, axis.edges, 3) for j, axis in enumerate(plan._actions.axes)]
    return Hidden(time, states, actions, worst)


def _scatter(sampler: Sampler, estimate: Estimate) -> Points:
    """Points that fill the box evenly, and a quarter as many that fill the whole grid."""
    points, box = sampler.draw(_COUNT), sampler.problem.states
    # Roberts's sequence: multiples of the powers of a generalised golden ratio.
    ratio = max(np.roots([1, *[0] * (box.dim - 1), -1, -1]).real)
    for i, axis in enumerate(estimate.plan._axes):
        unit, nodes = (0.5 + np.arange(_COUNT) / ratio ** (1 + i)) % 1, axis.edges
        points[1 + i] = box.low[i] + unit * (box.high[i] - box.low[i])
        wide = slice(-_COUNT // 4, None)
        points[1 + i, wide] = np.interp(unit[wide], np.linspace(0, 1, len(nodes)), nodes)
    return points.astype(estimate.table.dtype).astype(float)


def _stakes(like: Coefficients, horizon: float, marks: Marks) -> np.ndarray:
    """How much Q can move for a unit change in each entry of each function."""
    slopes = marks.slopes.max(axis=0)
    noise = np.repeat(math.sqrt(horizon) * slopes, like.diffusion.shape[1])
    discount = np.full(len(like.discount), horizon * np.abs(marks.extremes).max())
    payoffs = np.ones(len(like.stopping) + len(like.exit_value))
    return np.concatenate([[1, horizon], horizon * slopes, noise, discount, payoffs])


def _stencils(
    sampler: Sampler, points: Points, row: int, nodes: np.ndarray, cell: np.ndarray, width: int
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

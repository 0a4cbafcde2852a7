"""Data oscillation: features of the user's functions that fall between the nodes.

Two coarse grids can agree and both step over a spike. So at quasi-random test points the functions
are compared with their interpolants: in time, along the drift, and along each state and action.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from .._arrays import AnyArray, floats
from .._bellman.scheme import Scheme
from .._problem.sampler import BATCH, Coefficients, Columns, Sampler
from .._problem.sets import SLACK
from .interpolation import FEWEST_NODES, Differences
from .truncation import Truncation

_COUNT = 16 * BATCH
# So many nodes around a test point tell how much of its error the sweep's differences would see.
_WIDE = FEWEST_NODES + 5
_WIDE_IN_TIME = 4  # The cells of a sub-step, and its reference's, that a jump may be misplaced by.


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """By how much unseen features could move Q, at each node of each axis."""

    time: np.ndarray  # What the sub-steps pass over.
    states: list[np.ndarray]
    actions: list[np.ndarray]
    worst: np.ndarray  # The point at which the most is hidden.


class _Lines(NamedTuple):
    """One through each of some test points, all with the same nodes."""

    tested: np.ndarray  # The indices of those points.
    at: np.ndarray  # Where each lies on its line.
    nodes: np.ndarray
    degree: int
    moved: Callable[[np.ndarray, np.ndarray], Columns]  # Some of the points, to other places.
    counts: Callable[[str], bool] = lambda function: True
    cells: np.ndarray | float = 0.0  # How many cells the noise of a step spreads over.
    # The sweep takes no differences in time, so there a kink or a jump counts, for its cell.
    is_time: bool = False


def probe(
    sampler: Sampler,
    scheme: Scheme,
    truncation: Truncation,
    slopes: AnyArray,
    size: float,
    negligible: float,
) -> Unresolved:
    """`size` is about the largest |V|, and `slopes` are its largest along each state."""
    mesh, n, steps = scheme.mesh, sampler.n, scheme.steps
    schedule, axes = mesh.timetable.decisions, getattr(mesh.space, "axes", ())
    # A basis has test points of its own for the states.
    edges = [axis.edges for axis in axes] or list(truncation.extent().T)
    points, everywhere = _scatter(sampler, edges), np.arange(_COUNT)
    exact = _sampled(sampler, points)
    importance = np.prod([truncation.importance(i, points[1 + i]) for i in range(n)], axis=0)
    by_function = _sensitivities(exact, min(schedule.horizon, truncation.lifetime), slopes, size)
    rows, most, worst = exact.rows, 0.0, points[:, 0]

    def hidden(lines: _Lines) -> np.ndarray:
        nonlocal most, worst
        tested, at, nodes, degree = lines[:4]
        sensitivities = np.concatenate([x * lines.counts(name) for name, x in by_function.items()])
        cell = np.clip(np.searchsorted(nodes, at) - 1, 0, len(nodes) - 2)
        profile, cells = np.zeros(len(nodes)), np.broadcast_to(lines.cells, at.shape)

        def stencils(k: np.ndarray, width: int, used: Any) -> tuple[np.ndarray, np.ndarray]:
            first = np.clip(cell[k] - (width - 1) // 2, 0, len(nodes) - width)
            x = nodes[first + np.arange(width)[:, None]]
            return x, np.stack([_sampled(sampler, lines.moved(tested[k], y)).rows[used] for y in x])

        if not (len(tested) and degree):  # A discrete axis has nothing between its nodes.
            return profile
        x, u = stencils(np.arange(len(tested)), degree + 1, slice(None))
        # With many states, most entries of the functions do not vary along any one line.
        used = (u != (known := rows[:, tested])).any(axis=(0, 2))
        u, sensitivities = u[:, used], sensitivities[used]
        noise = 8 * np.finfo(u.dtype).eps * np.abs(u[0])
        error = np.abs(_lagrange(x, u, at) - known[used]) - noise
        weight = importance[tested] / np.maximum(2 * cells, 1)
        effect = weight * (sensitivities @ np.maximum(error, 0))
        top = np.flatnonzero(effect > negligible)
        top = top[np.argsort(effect[top])[-BATCH:]]
        error, rough = error[:, top], np.zeros(len(nodes))
        if top.size and len(nodes) >= FEWEST_NODES:
            x, u = stencils(top, min(len(nodes), _WIDE), used)
            largest, smooth = (m.max(0) for m in Differences.at(x[:, None], degree).error(u, 0))
            if lines.is_time:
                shown = weight[top] * (
                    sensitivities @ (np.minimum(error, largest) - 2 * smooth).clip(0)
                )
                np.maximum.at(
                    rough, cell[top], shown * np.diff(nodes)[cell[top]] / schedule.horizon
                )
            # Under noise the sweep counts the mean error, which needs no kink to be recognised.
            error -= np.maximum(largest, 16 * smooth * (cells[top] > 1 / 2))
        unseen = weight[top] * (sensitivities @ np.maximum(error, 0))
        for side in (0, 1):
            np.maximum.at(profile, cell[top] + side, unseen)
        if unseen.max(initial=0) > most:
            most, worst = unseen.max(), points[:, tested[top[unseen.argmax()]]]
        return profile + _WIDE_IN_TIME * rough.sum()

    def along(row: int, nodes: np.ndarray, degree: int = 3) -> _Lines:
        def moved(k: np.ndarray, x: np.ndarray) -> Columns:
            found = points.take(k, axis=1)
            found[row] = x
            return found

        return _Lines(everywhere, points[row], nodes, degree, moved)

    widths = [np.diff(x)[np.searchsorted(x[1:-1], points[1 + i])] for i, x in enumerate(edges)]
    # Runge-Kutta reads each of its steps at the ends and in the middle.
    stride = exact.drift * mesh.timetable.longest / (2 * steps.substeps * steps.flow_steps)
    # A shorter stride passes over nothing that the cells resolve.
    is_fast = (abs(stride) > 2 * np.array(widths) * bool(axes)).any(axis=0)
    time = [hidden(_along_the_drift(points, np.flatnonzero(is_fast), stride, edges))]
    if sampler.model.step_reads_time:
        for nodes in _times_read(scheme):
            (tested,) = np.nonzero((nodes[0] < points[0]) & (points[0] < nodes[-1]))
            lines = along(0, nodes)._replace(tested=tested, at=points[0, tested], is_time=True)
            time.append(hidden(lines._replace(counts=lambda x: x != "stopping")))  # It is exact.
    states = []
    for i, axis in enumerate(axes):
        spread = np.linalg.norm(exact.diffusion[i], axis=0) * mesh.timetable.shortest**0.5
        states.append(
            hidden(along(1 + i, edges[i], axis.degree)._replace(cells=spread / widths[i]))
        )
    actions = [
        hidden(along(1 + n + j, axis.edges, axis.degree))
        for j, axis in enumerate(mesh.actions.axes)
    ]
    return Unresolved(np.concatenate(time), states, actions, worst)


def _times_read(scheme: Scheme) -> list[np.ndarray]:
    """Between each two breaks, the times that the sweep reads or, if few, its reference's."""
    schedule, found = scheme.mesh.timetable.decisions, []
    ends = np.unique([schedule.start, *scheme.mesh.breaks, schedule.horizon]).clip(schedule.start)
    for start, end in itertools.pairwise(ends):
        inset = SLACK * schedule.horizon
        inner = schedule.times[
            (start + 8 * inset < schedule.times) & (schedule.times < end - 8 * inset)
        ]
        edges, count = np.hstack([start + inset, inner, end - inset]), 2 * scheme.steps.substeps
        count *= 1 + (count * (len(edges) - 1) < FEWEST_NODES)
        if end - start > 64 * count * inset:
            found.append(
                np.interp(np.arange(count * (len(edges) - 1) + 1) / count, range(len(edges)), edges)
            )
    return found


def _along_the_drift(
    points: Columns, tested: np.ndarray, stride: np.ndarray, edges: list[np.ndarray]
) -> _Lines:
    tested = tested[-_COUNT // 2 :]
    low, high = np.transpose([x[[0, -1]] for x in edges])[..., None]

    def moved(k: np.ndarray, x: np.ndarray) -> Columns:
        found, states = points.take(k, axis=1), slice(1, 1 + len(stride))
        found[states] = np.clip(found[states] + (x - _WIDE // 2 + 0.5) * stride[:, k], low, high)
        return found

    at, nodes = np.full(len(tested), _WIDE // 2 - 0.5), np.arange(_WIDE, dtype=float)
    return _Lines(tested, at, nodes, 3, moved, lambda x: x in ("reward", "drift", "discount"))


def _scatter(sampler: Sampler, edges: list[np.ndarray]) -> Columns:
    """Columns that fill the box evenly, and a quarter as many that fill the whole grid."""
    points, box = sampler.draw(_COUNT), sampler.problem.states
    spread = qmc.Sobol(box.dim, seed=0).random(_COUNT).T
    for i, (unit, nodes) in enumerate(zip(spread, edges, strict=True)):
        points[1 + i] = box.low[i] + unit * (box.high[i] - box.low[i])
        wide = slice(-_COUNT // 4, None)
        points[1 + i, wide] = np.interp(unit[wide], np.linspace(0, 1, len(nodes)), nodes)
    points[1 : 1 + box.dim] = box._snapped(points[1 : 1 + box.dim].T).T
    return floats(points).astype(float)


def _sampled(sampler: Sampler, points: Columns) -> Coefficients:
    return sampler.checked(points, "The grid has to cover that point.")


def _sensitivities(
    like: Coefficients, horizon: float, slopes: Any, size: float
) -> dict[str, np.ndarray]:
    """How much Q can move for a unit change in each entry of each function."""
    return {
        "terminal": np.ones(1),
        "reward": np.full(1, horizon),
        "drift": horizon * slopes,
        "diffusion": np.repeat(math.sqrt(horizon) * slopes, like.diffusion.shape[1]),
        "discount": np.full(len(like.discount), horizon * size),
        "stopping": np.ones(len(like.stopping)),
        "exit_value": np.ones(len(like.exit_value)),
        "domain": np.zeros(len(like.domain)),
        "jump_rate": np.full(len(like.jump_rate), horizon * size),
        "jump_move": np.outer(np.maximum(horizon * like.jump_rate.mean(axis=1), 0), slopes).ravel(),
        "jump_reward": horizon * like.jump_rate.mean(axis=1),
        "intervention_move": np.tile(slopes, len(like.intervention_move)),
        "intervention_reward": np.ones(len(like.intervention_reward)),
    }


def _lagrange(x: np.ndarray, u: np.ndarray, at: np.ndarray) -> np.ndarray:
    others = [[k for k in range(len(x)) if k != j] for j in range(len(x))]
    weights = [math.prod((at - x[k]) / (x[j] - x[k]) for k in ks) for j, ks in enumerate(others)]
    return np.einsum("jp,jep->ep", weights, u)

"""The residual-based error estimate of `_error.residual`, for a sweep on tensor trains.

Appendix C bounds the error by the discounted sum of each step's largest Bellman residual, weighted
by the chance that the process gets there. At a node, a residual comes from the ranks alone.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.sweep import Iterates
from .._error.residual import action_errors
from .._error.truncation import Truncation
from .._spaces.train import Train, Trains
from .cross import nearest, places
from .peaks import UNSAMPLED, Peak, Sample, peak
from .sweep import Step, TrainBackups, sweep

# The test points of a step. The first step must find what is narrow in g and the other functions.
_SAMPLES, _FIRST_SAMPLES = 3 * 2**8, 3 * 2**11
_SCATTERED = 2**17
_AT_NODES = 2**8
_MOST_PIVOTS = 2


class Residuals(NamedTuple):
    iterates: Iterates
    nodes: float  # The error that the splines cause.
    rank: float  # The error that the crosses cause and, with no horizon, the iteration.
    actions: Float[np.ndarray, " m"]  # That of each axis of a box of actions.
    bumps: list[np.ndarray]  # By axis, the share of each cell in `nodes`.
    worst: Float[np.ndarray, "count n+1"]  # Where the residuals were largest.
    extremes: Float[
        np.ndarray, " 3"
    ]  # The least and the largest V, and the largest |Q| in the box.

    @property
    def error(self) -> float:
        return self.nodes + self.rank


def _scattered(step: Step, space: Trains, actions: int, rng: np.random.Generator) -> Sample:
    """The worst of very many points, evenly spread over the box."""
    count, found = min(_SCATTERED, _FIRST_SAMPLES * 2**space.box.dim // 4), []
    for _ in range(-(-count // _FIRST_SAMPLES)):
        s = space.box._draw(rng, _FIRST_SAMPLES)
        sample = Sample(np.column_stack([s, rng.integers(actions, size=len(s))]), np.ones(len(s)))
        found.append(sample.at(abs(sample.weighted(step.residual)).argsort()[-1:]))
    return sum(found[1:], found[0])


def watch(
    backups: TrainBackups,
    truncation: Truncation,
    least_rate: float,
    has_q: bool,
    guess: Train | None,
) -> Residuals:
    """Sweep once, and measure the residuals. `has_q` is that of a `Scope`."""
    mesh, space, rng = backups.mesh, backups.space, np.random.default_rng(backups.space.shape)
    count, actions = mesh.actions.size, mesh.actions
    visits = np.zeros((0, 2 + space.box.dim)) if truncation.visits is None else truncation.visits
    visits = visits[(visits[:, 2:] == visits[:, 2:].clip(*space.extent)).all(axis=1)]
    errors: list[tuple[np.ndarray, np.ndarray]] = []  # Those passed on, and those of a query alone.
    peaks: list[Peak] = []
    extremes = []

    def test_points(step: Step) -> Sample:
        size = _SAMPLES if step.row.depth else _FIRST_SAMPLES
        rows = rng.permutation(visits[visits[:, 0] <= step.row.t + step.row.duration])[
            : size // 3 if step.row.depth else None
        ]
        outside = np.column_stack([rows[:, 2:], rng.integers(count, size=len(rows))])
        found = Sample.of_box(space, count, size, rng) + Sample(outside, rows[:, 1])
        known = Sample(
            space.pivots,
            (space.pivots[:, :-1] == space.pivots[:, :-1].clip(*truncation.box)).all(axis=1) * 1.0,
        )
        found += peaks[-1].worst if peaks else known + _scattered(step, space, count, rng)
        s, a = np.split(found.points[: size : size // _AT_NODES], [-1], axis=1)
        nodes = np.column_stack([places(space, nearest(space, s, a)), a])
        return found + Sample(nodes, np.ones(len(nodes)))

    def measure(step: Step) -> None:
        sample, gamma = test_points(step), math.exp(-least_rate * step.row.duration)
        # The drift carries the error of V elsewhere, so the two parts may meet at their worst.
        parts = step.of_value, step.of_stages
        first, second = (peak(x, space, count, sample, truncation.importance) for x in parts)
        peaks.append(found := first.plus(second))
        # What the splines do not explain is put down to the ranks.
        explained = UNSAMPLED * sum(x.max() for x in found.bumps)
        rank = max(UNSAMPLED * found.sampled[-_AT_NODES:].max(), found.height - explained)
        q = np.broadcast_to(step.q.by_action(sample.points[:, :-1]), (count, len(sample.points)))
        (best, policy), by_axis = actions.sup(floats(q)), action_errors(actions, q)
        chosen = [(sample.chance * actions.decode_error(x, policy)).max() for x in by_axis]
        passed = np.hstack([found.height - rank, rank, *chosen, *found.bumps])
        earlier = gamma * errors[-1][0] if step.row.depth else 0 * passed
        carried = passed / (1 - gamma) if mesh.is_stationary else earlier + passed
        # A query takes any action, or else one that might be the best.
        is_inside = sample.chance == 1
        counts = is_inside & (
            has_q | (q + sum(by_axis) + carried[: 2 + len(by_axis)].sum() >= best)
        )
        queried = [x.max(where=counts, initial=0) for x in by_axis]
        errors.append((carried, np.hstack([0, 0, *queried])))
        extremes.append([-best.min(), best.max(), abs(q[:, is_inside]).max()])

    iterates, width = sweep(backups, guess, measure), 2 + len(actions.axes)
    carried, queried = (
        np.array(x)[::-1][mesh.time_grid.covered] for x in zip(*errors, strict=True)
    )
    nodes, rank, *by_action = (carried[:, :width] + queried).max(axis=0)
    bumps = np.split(carried[:, width:].max(axis=0), np.cumsum([*map(len, peaks[0].bumps)])[:-1])
    highest = sorted(peaks, key=lambda x: -x.height)[:_MOST_PIVOTS]
    worst, sizes = (
        np.array([x.worst.points[0] for x in highest]),
        np.max(extremes, axis=0) * [-1, 1, 1],
    )
    return Residuals(iterates, float(nodes), float(rank), np.array(by_action), bumps, worst, sizes)

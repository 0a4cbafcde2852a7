"""A residual-based error estimate for a sweep on tensor trains.

A Bellman residual is weighted by the probability that the process reaches its point. At a node the
splines interpolate exactly, so the residual there comes only from truncating the ranks.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.sweep import Iterates
from .._error.truncation import Truncation
from .._spaces.train import Train, Trains
from .cross import nearest, places
from .peaks import Peak, Sample, peak
from .recursion import UNSAMPLED, ErrorRecursion, Tested
from .train_sweep import Step, TrainBackups, sweep

# The test points per step. The first step has more, to find narrow features of g and the other
# functions.
_SAMPLES, _FIRST_SAMPLES = 3 * 2**8, 3 * 2**11
_SCATTERED = 2**17
_AT_NODES = 2**8
_MOST_PIVOTS = 2


class Residuals(NamedTuple):
    iterates: Iterates
    nodes: float  # The error that the splines cause.
    rank: float  # The error from cross approximation and, with no horizon, from the iteration.
    actions: Float[np.ndarray, " m"]  # The interpolation error along each action axis.
    bumps: list[np.ndarray]  # For each axis, the contribution of each cell to `nodes`.
    worst: Float[np.ndarray, "count n+1"]  # Where the residuals were largest.
    extremes: Float[np.ndarray, " 3"]  # min V, max V, and max |Q| in the box.

    @property
    def error(self) -> float:
        return self.nodes + self.rank


def _scattered(step: Step, space: Trains, actions: int, rng: np.random.Generator) -> Sample:
    """Sample the box uniformly in batches, and return each batch's point of largest residual."""
    count, samples = min(_SCATTERED, _FIRST_SAMPLES * 2**space.box.dim // 4), []
    for _ in range(-(-count // _FIRST_SAMPLES)):
        s = space.box._draw(rng, _FIRST_SAMPLES)
        sample = Sample(np.column_stack([s, rng.integers(actions, size=len(s))]), np.ones(len(s)))
        samples.append(sample.at(abs(sample.weighted(step.residual)).argsort()[-1:]))
    return sum(samples[1:], samples[0])


def sweep_with_residuals(
    backups: TrainBackups,
    truncation: Truncation,
    least_rate: float,
    has_q: bool,
    guess: Train | None,
) -> Residuals:
    """Run one backward sweep, and estimate its error from the residual of each step.

    `has_q` says whether eps covers Q at every action, or only at the best one.
    """
    mesh, space, rng = backups.mesh, backups.space, np.random.default_rng(backups.space.shape)
    count, actions = mesh.actions.size, mesh.actions
    visits = np.zeros((0, 2 + space.box.dim)) if truncation.visits is None else truncation.visits
    visits = visits[(visits[:, 2:] == visits[:, 2:].clip(*space.extent)).all(axis=1)]
    errors = ErrorRecursion(mesh, least_rate, has_q, own=2)
    by_cell: list[np.ndarray] = []  # For each step, the share of each cell in the splines' error.
    peaks: list[Peak] = []
    extremes = []

    def test_points(step: Step) -> Sample:
        size = _SAMPLES if step.row.depth else _FIRST_SAMPLES
        rows = rng.permutation(visits[visits[:, 0] <= step.row.t + step.row.duration])[
            : size // 3 if step.row.depth else None
        ]
        outside = np.column_stack([rows[:, 2:], rng.integers(count, size=len(rows))])
        drawn = Sample.of_box(space, count, size, rng) + Sample(outside, rows[:, 1])
        known = Sample(
            space.pivots,
            (space.pivots[:, :-1] == space.pivots[:, :-1].clip(*truncation.box)).all(axis=1) * 1.0,
        )
        drawn += peaks[-1].worst if peaks else known + _scattered(step, space, count, rng)
        s, a = np.split(drawn.points[: size : size // _AT_NODES], [-1], axis=1)
        nodes = np.column_stack([places(space, nearest(space, s, a)), a])
        return drawn + Sample(nodes, np.ones(len(nodes)))

    def measure(step: Step) -> None:
        sample, row = test_points(step), step.row
        # The drift transports the error of V, so the two peaks may coincide. Add their heights.
        parts = step.of_value, step.of_stages
        first, second = (peak(x, space, count, sample, truncation.importance) for x in parts)
        peaks.append(joint := first.plus(second))
        # Attribute to the ranks whatever interpolation error does not explain.
        explained = UNSAMPLED * sum(x.max() for x in joint.bumps)
        rank = max(UNSAMPLED * joint.sampled[-_AT_NODES:].max(), joint.height - explained)
        q = np.broadcast_to(step.q.by_action(sample.points[:, :-1]), (count, len(sample.points)))
        best, policy = map(np.asarray, actions.sup(floats(q)))
        tested = Tested(q, best, policy, sample.chance, is_inside := sample.chance == 1)
        errors.step(row, [joint.height - rank, rank], tested)
        own = np.hstack(joint.bumps)
        by_cell.append(errors.accumulated(row, by_cell[-1] if by_cell else 0 * own, own))
        extremes.append([-best.min(), best.max(), abs(q[:, is_inside]).max()])

    iterates = sweep(backups, guess, measure)
    nodes, rank, *by_action = errors.largest
    shares = np.array(by_cell[::-1])[mesh.time_grid.covered].max(axis=0)
    bumps = np.split(shares, np.cumsum([*map(len, peaks[0].bumps)])[:-1])
    highest = sorted(peaks, key=lambda x: -x.height)[:_MOST_PIVOTS]
    worst, sizes = (
        np.array([x.worst.points[0] for x in highest]),
        np.max(extremes, axis=0) * [-1, 1, 1],
    )
    return Residuals(iterates, float(nodes), float(rank), np.array(by_action), bumps, worst, sizes)

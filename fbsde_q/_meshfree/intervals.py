"""Confidence intervals, and sampling the policy's mean return to a given accuracy."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from .bounds import Paths, Samples, Simulator
from .draws import is_even

# The half-width of each interval, in standard errors of a large sample.
CONFIDENCE = 3
# The fewest independent runs of quasi-Monte Carlo for an interval, and the fewest paths in each.
_RUNS, _PATHS = 16, 2**12


class Goal(NamedTuple):
    width: float  # The half-width to aim for.
    room: float  # The part of eps that the other error terms leave.
    unseen: float  # The variance that rare jumps may add to a return.
    spread: float  # The range of the returns.
    # The fit's own value, if its distance from the mean counts against `room`.
    fitted: float | None

    def is_out_of_reach(self, mean: float, width: float) -> bool:
        return self.fitted is not None and abs(self.fitted - mean) - width > max(self.room, width)


def half_width(samples: Samples, unseen: float = 0.0) -> float:
    """Return the half-width of Student's t interval for the mean of `samples`.

    `unseen` is added to the sample variance, for rare events that the samples may have missed.
    """
    quantile = stats.t.isf(stats.norm.sf(CONFIDENCE), len(samples) - 1)
    return float(quantile * ((samples.var(ddof=1) + unseen) / len(samples)) ** 0.5)


def upper_limit(gains: Samples) -> float:
    return float(gains.mean()) + half_width(gains) if np.isfinite(gains).all() else math.inf


def unseen_change(usual: Paths, finer: Paths) -> float:
    """Bound the change in the mean return from a payoff discontinuity that no path pair straddles.

    The probability that a pair straddles one is taken as the smaller of two bounds: the mean
    relative distance between paired paths, and the upper confidence limit for an event that was
    never observed.
    """
    spread = usual.ends.std(axis=0, dtype=float)
    distance = np.abs(finer.ends - usual.ends).mean(axis=0) / np.where(spread, spread, np.inf)
    uncounted = -stats.norm.logsf(CONFIDENCE) / len(usual.returns)
    return float(np.ptp(usual.returns) * min(distance.max(), uncounted))


def fresh_returns(
    simulator: Simulator, count: int, goal: Goal, rng: np.random.Generator
) -> tuple[Samples, float]:
    """Simulate new paths, and return samples of the mean return with their interval's half-width.

    `count` independent paths would meet the goal. Where quasi-Monte Carlo applies, it may need
    fewer, and each sample is then the mean of one run.
    """
    k, seeds = simulator.substeps, (int(rng.integers(2**31)) for _ in itertools.count())
    if is_even(simulator.agent.model, k) and count > _RUNS * _PATHS:
        size, means = max(_PATHS, count // _RUNS**2), np.zeros(0)
        while True:
            more = range(max(len(means) // 2, _RUNS - len(means)))
            means = np.append(means, [simulator.mean_return(size, next(seeds)) for _ in more])
            # At a discontinuity of the payoff, all runs may agree and still be wrong by a fraction
            # of one path's contribution.
            width = half_width(means, goal.unseen / size + (goal.spread / size / 2) ** 2)
            is_done = not width > goal.width or goal.is_out_of_reach(means.mean(), width)
            if is_done or len(means) * size > count:
                return means, width
    returns = simulator.paths(count, next(seeds), k, k).returns
    # With heavy tails `count` is a guess. After a near miss, more paths cost far less than a refit.
    if goal.room > 0 and 1 < (excess := (half_width(returns, goal.unseen) / goal.room) ** 2) < 3:
        extra = simulator.paths(math.ceil((1.2 * excess - 1) * count), next(seeds), k, k)
        returns = np.append(returns, extra.returns)
    return returns, half_width(returns, goal.unseen)

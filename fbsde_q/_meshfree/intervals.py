"""Confidence intervals, and how many fresh paths the policy's mean return takes."""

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
    room: float  # What the other terms leave of eps.
    unseen: float  # The variance that rare jumps may add to a return.
    spread: float  # The range of the returns.
    fitted: float | None  # A value whose distance from the mean must fit in the room too.

    def is_out_of_reach(self, mean: float, width: float) -> bool:
        return self.fitted is not None and abs(self.fitted - mean) - width > max(self.room, width)


def half_width(samples: Samples, unseen: float = 0.0) -> float:
    """That of Student's interval for the mean, if so much variance may be `unseen` in them."""
    quantile = stats.t.isf(stats.norm.sf(CONFIDENCE), len(samples) - 1)
    return float(quantile * ((samples.var(ddof=1) + unseen) / len(samples)) ** 0.5)


def upper_limit(gains: Samples) -> float:
    return float(gains.mean()) + half_width(gains) if np.isfinite(gains).all() else math.inf


def unseen_change(usual: Paths, finer: Paths) -> float:
    """How far their mean returns may differ, by a jump of a payoff that no pair of paths straddles.

    The chance of that is under the relative distance of a pair, and under what a count of 0 allows.
    """
    spread = usual.ends.std(axis=0, dtype=float)
    distance = np.abs(finer.ends - usual.ends).mean(axis=0) / np.where(spread, spread, np.inf)
    uncounted = -stats.norm.logsf(CONFIDENCE) / len(usual.returns)
    return float(np.ptp(usual.returns) * min(distance.max(), uncounted))


def fresh_returns(
    simulator: Simulator, count: int, goal: Goal, rng: np.random.Generator
) -> tuple[Samples, float]:
    """Samples of the mean return, and their half-width. `count` plain paths would meet the goal."""
    k, seeds = simulator.substeps, (int(rng.integers(2**31)) for _ in itertools.count())
    if is_even(simulator.agent.model, k) and count > _RUNS * _PATHS:
        size, means = max(_PATHS, count // _RUNS**2), np.zeros(0)
        while True:
            more = range(max(len(means) // 2, _RUNS - len(means)))
            means = np.append(means, [simulator.mean_return(size, next(seeds)) for _ in more])
            # At a jump of the payoff, all runs may agree, and yet be off by part of one path.
            width = half_width(means, goal.unseen / size + (goal.spread / size / 2) ** 2)
            is_done = not width > goal.width or goal.is_out_of_reach(means.mean(), width)
            if is_done or len(means) * size > count:
                return means, width
    returns = simulator.paths(count, next(seeds), k, k).returns
    # Heavy tails make that number a guess. If it just misses, a new round would cost far more.
    if goal.room > 0 and 1 < (excess := (half_width(returns, goal.unseen) / goal.room) ** 2) < 3:
        extra = simulator.paths(math.ceil((1.2 * excess - 1) * count), next(seeds), k, k)
        returns = np.append(returns, extra.returns)
    return returns, half_width(returns, goal.unseen)

"""Continuous control as the limit delta -> 0, with Richardson extrapolation.

Each solve halves delta. Successive differences of V give the observed order p and the distance to
the limit. If p is steady, V + (V - V_before) / (2^p - 1) removes the leading error term.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import AnyArray
from .._bellman.time_grid import TimeGrid, covered_by_default
from .._problem.sampler import Sampler
from .._problem.schedule import Schedule

_FIRST_STEPS = 8
# Smooth problems have order 2, bang-bang control and stopping 1, and a kink at a barrier 1/2.
_ORDERS = (0.5, 1.0, 2.0)
# Extrapolation needs two measured orders, and their trend, within this fraction of one of those.
_STEADY = 0.2
_SAFETY = 1.25
# Splitting one decision finds about this fraction of a gain that is available only once.
_SPLIT_SHARE = 0.5


class Limit(NamedTuple):
    """The extrapolated value V + gain (V - V_before), where V_before has twice the delta."""

    gain: float
    term: float  # The estimated distance from that value to the limit.
    order: float  # The observed order of convergence.
    share: float = 0.2  # Of eps, for the next solve. Extrapolation at order 1 triples its error.
    correction: float = 0.0  # The size of what extrapolation adds.

    def error(self, errors: Sequence[float]) -> float:
        """Return the total error, given the `errors` of the solves at each delta."""
        return self.term + (1 + self.gain) * errors[-1] + self.gain * sum(errors[-2:-1])

    def allowing(self, split_gain: float, noise: float, decisions: float) -> "Limit":
        """Raise `term` to cover `split_gain`, the gain from splitting one of the `decisions`."""
        foreseen = self.term + self.correction
        # A gain that halving delta did not predict may recur at every decision.
        is_unforeseen = split_gain > 2 * (foreseen + noise)
        times = max(decisions, 1 / _SPLIT_SHARE) if is_unforeseen else 1 / _SPLIT_SHARE
        return self._replace(term=max(self.term, times * split_gain - self.correction))


UNKNOWN = Limit(0, math.inf, math.nan)


def first_times(sampler: Sampler, listed: tuple[float, ...] | None) -> TimeGrid:
    """Return the time grid of a delta that resolves the drift and the discount."""
    horizon, rate = sampler.problem.horizon, float(np.abs(sampler.rates).max())
    if horizon == math.inf:
        delta = 1 / max(8 * rate, 4 * sampler.stiffness, 4 / sampler.crossing_time)
    else:
        excess = max(horizon * max(rate, sampler.stiffness) / _FIRST_STEPS, 1)
        delta = horizon / _FIRST_STEPS / 2 ** math.ceil(math.log2(excess))
    listed = covered_by_default(horizon, listed)
    return TimeGrid(Schedule.of(horizon, delta), listed, is_limit=True)


def halved(time_grid: TimeGrid, count: int) -> TimeGrid:
    horizon, delta = time_grid.decisions.horizon, time_grid.decisions.delta
    return dataclasses.replace(time_grid, decisions=Schedule.of(horizon, delta / 2**count))


def limit_of(values: Sequence[AnyArray], errors: Sequence[float]) -> Limit:
    """Estimate the limit, from the values of each solve at common points and from its error."""
    changes = np.diff(np.array(values[-4:], float), axis=0)
    if len(changes) < 2:
        return UNKNOWN
    noise, (orders, coming) = sum(errors[-2:]), _orders(changes)
    candidates = [unextrapolated(changes, noise)]
    for order in _ORDERS:
        if np.abs(np.append(orders, coming) / order - 1).max() < _STEADY:
            gain = 1 / (2**order - 1)
            correction = gain * float(np.abs(changes[-1]).max())
            sizes = _sizes(changes[1:] + gain * np.diff(changes, axis=0))
            term = _remainder(sizes, math.log2(sizes[0] / sizes[1]), (1 + gain) * noise)
            candidates.append(Limit(gain, term, orders[-1], correction=correction))
    return min(candidates, key=lambda limit: limit.error(errors))


def unextrapolated(changes: np.ndarray, noise: float) -> Limit:
    """Take the last value for the limit, given two or three `changes` and their `noise`."""
    orders, coming = _orders(changes)
    term = _remainder(_sizes(changes), min(orders[-1], max(coming, _ORDERS[0])), noise)
    return Limit(0, term, orders[-1], 0.35 if len(changes) > 2 else 0.2)


def _orders(changes: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the observed orders, and a guess at the next."""
    orders = -np.diff(np.log2(_sizes(changes)))
    # Assume that a falling order goes on falling, and that a single measurement may fall too.
    return orders, 2 * orders[-1] - orders[0] if len(orders) > 1 else 0


def _sizes(changes: np.ndarray) -> np.ndarray:
    return np.abs(changes).reshape(len(changes), -1).max(axis=1, initial=0) + 1e-300


def _remainder(sizes: np.ndarray, order: float, noise: float) -> float:
    """Sum the geometric tail d / (2^p - 1) after the last change d, with the order p at most 1.

    A change within the `noise` of the solves says nothing of the order, so p is then at least 1/2.
    If such a change has hardly fallen, it counts twice: the noise may hide as much again, or the
    changes may not have peaked yet.
    """
    is_noise = sizes[-1] < noise
    sizes = sizes * (2 if is_noise and order < _ORDERS[0] / 2 else 1)
    order = np.clip(order, _ORDERS[0] if is_noise else 0.07, 1)
    # One change can be small by accident.
    return _SAFETY * float(max(sizes[-1] / (2**order - 1), sizes[-2] / 4))

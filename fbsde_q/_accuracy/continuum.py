"""Continuous control, as the limit of ever shorter decisions.

Each solve halves delta. The differences between their values give the order of convergence, and
the distance to the limit, with Richardson's extrapolation or without.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._bellman.timetable import Timetable
from .._problem.schedule import Schedule
from .coefficients import Sampler

# The share of eps for each solve. Extrapolating at order 1 triples their errors.
SOLVE_SHARE = 0.2
_FIRST_STEPS = 8
# Unless times are listed, eps holds at so many, evenly spaced from 0.
_COVERED = 4
# Smooth problems have order 2, bang-bang control and stopping 1, and a kink at a barrier 1/2.
_ORDERS = (0.5, 1.0, 2.0)
_SAFETY = 1.25


class Limit(NamedTuple):
    """V is taken to be the last value, plus `gain` times its difference from the one before."""

    gain: float
    term: float  # How far that is from the limit.
    order: float  # As measured.

    def error(self, errors: Sequence[float]) -> float:
        """In all, given the `errors` of the solves."""
        return self.term + (1 + self.gain) * errors[-1] + self.gain * sum(errors[-2:-1])


def timetables(sampler: Sampler, listed: tuple[float, ...] | None) -> Iterator[Timetable]:
    """With delta halved each time, from one that follows the drift and the discount."""
    horizon, rate = sampler.problem.horizon, float(np.abs(sampler.rates).max())
    if horizon == math.inf:
        delta = 1 / max(8 * rate, 4 * sampler.stiffness, 4 / sampler.crossing_time)
    else:
        halvings = math.ceil(
            math.log2(max(horizon * max(rate, sampler.stiffness) / _FIRST_STEPS, 1))
        )
        delta = horizon / _FIRST_STEPS / 2**halvings
        listed = listed or tuple(horizon * k / _COVERED for k in range(_COVERED))
    for k in itertools.count():
        yield Timetable(Schedule.of(horizon, delta / 2**k), listed, is_limit=True)


def limit_of(values: Sequence[np.ndarray], errors: Sequence[float]) -> Limit:
    """From the values of the solves so far, at the same points, and their own errors."""
    rises = np.diff(np.array(values[-4:], float), axis=0)
    if len(rises) < 2:
        return Limit(0, math.inf, math.nan)
    before, last = (float(np.abs(x).max()) + 1e-300 for x in rises[-2:])
    order, noise = math.log2(before / last), sum(errors[-2:])
    found = [Limit(0, _remainder(before, last, noise), order)]
    if len(rises) > 2 and order > _ORDERS[0] / 2:
        gain = 1 / (2 ** min(_ORDERS, key=lambda x: abs(math.log(x / order))) - 1)
        changes = rises[1:] + gain * np.diff(rises, axis=0)
        before, last = (float(np.abs(x).max()) + 1e-300 for x in changes)
        found.append(Limit(gain, _remainder(before, last, (1 + gain) * noise), order))
    return min(found, key=lambda limit: limit.error(errors))


def _remainder(before: float, last: float, noise: float) -> float:
    """What a sequence has still to go after two such changes. It is never credited an order over 1.

    A change within the `noise` of the solves says nothing of the rate, which is then taken as 1/2.
    """
    tail = 1 / np.clip(before / last - 1, 0.4 if last < noise else 0.05, 1)
    # One change can be small by accident.
    return _SAFETY * max(float(tail) * last, before / 4)

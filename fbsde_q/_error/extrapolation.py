"""Continuous control, as the limit of ever shorter decisions.

Each solve halves delta. The differences between their values give the order of convergence, and
the distance to the limit, with Richardson's extrapolation or without.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._arrays import floats
from .._bellman.cost import placed
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Backups, Iterates
from .._bellman.timetable import Timetable
from .._devices import fetch
from .._problem.model import Model
from .._problem.sampler import Sampler
from .._problem.schedule import Schedule

_FIRST_STEPS = 8
# Unless times are listed, eps holds at so many, evenly spaced from 0.
_COVERED = 4
# Smooth problems have order 2, bang-bang control and stopping 1, and a kink at a barrier 1/2.
_ORDERS = (0.5, 1.0, 2.0)
# Extrapolation takes two measured orders, and their trend, within this share of one of those.
_STEADY = 0.2
_SAFETY = 1.25
# Splitting one decision gets about this share of a gain that is to be had once.
_GLIMPSED = 0.5
# When the decisions fall, as shares of the one that they replace.
_MOMENTS = (*(0.25**k for k in range(7)), 0)


class Limit(NamedTuple):
    """V is taken to be the last value, plus `gain` times its difference from the one before."""

    gain: float
    term: float  # How far that is from the limit.
    order: float  # As measured.
    could_extrapolate: bool = False
    leap: float = 0.0  # The size of what extrapolation adds.

    @property
    def share(self) -> float:
        """Of eps, for the next solve. Extrapolating at order 1 triples the errors of the solves."""
        return 0.2 if self.gain or not self.could_extrapolate else 0.35

    def error(self, errors: Sequence[float]) -> float:
        """In all, given the `errors` of the solves."""
        return self.term + (1 + self.gain) * errors[-1] + self.gain * sum(errors[-2:-1])

    def allowing(self, split_gain: float, noise: float, decisions: float) -> "Limit":
        """For what splitting one of so many `decisions` was seen to gain."""
        foreseen = self.term + self.leap
        # A gain that the changes gave no sign of may be there at every decision.
        times = (
            max(decisions, 1 / _GLIMPSED) if split_gain > 2 * (foreseen + noise) else 1 / _GLIMPSED
        )
        return self._replace(term=max(self.term, times * split_gain - self.leap))


def halved(sampler: Sampler, listed: tuple[float, ...] | None, count: int) -> Timetable:
    """With delta halved `count` times, from one that follows the drift and the discount."""
    horizon, rate = sampler.problem.horizon, float(np.abs(sampler.rates).max())
    if horizon == math.inf:
        delta = 1 / max(8 * rate, 4 * sampler.stiffness, 4 / sampler.crossing_time)
    else:
        halvings = math.ceil(
            math.log2(max(horizon * max(rate, sampler.stiffness) / _FIRST_STEPS, 1))
        )
        delta = horizon / _FIRST_STEPS / 2**halvings
        listed = listed or tuple(horizon * k / _COVERED for k in range(_COVERED))
    return Timetable(Schedule.of(horizon, delta / 2**count), listed, is_limit=True)


def limit_of(values: Sequence[np.ndarray], errors: Sequence[float]) -> Limit:
    """From the values of the solves so far, at the same points, and their own errors."""
    rises = np.diff(np.array(values[-4:], float), axis=0)
    if len(rises) < 2:
        return Limit(0, math.inf, math.nan)
    sizes, noise, has_trend = _sizes(rises), sum(errors[-2:]), len(rises) > 2
    orders = -np.diff(np.log2(sizes))
    # An order that is falling will go on falling, and a single one may be about to.
    coming = 2 * orders[-1] - orders[0] if has_trend else 0
    lasting = min(orders[-1], max(coming, _ORDERS[0]))
    found = [Limit(0, _remainder(sizes, lasting, noise), orders[-1], has_trend)]
    for order in _ORDERS:
        if np.abs(np.append(orders, coming) / order - 1).max() < _STEADY:
            gain = 1 / (2**order - 1)
            leap = gain * float(np.abs(rises[-1]).max())
            sizes = _sizes(rises[1:] + gain * np.diff(rises, axis=0))
            term = _remainder(sizes, math.log2(sizes[0] / sizes[1]), (1 + gain) * noise)
            found.append(Limit(gain, term, orders[-1], has_trend, leap))
    return min(found, key=lambda limit: limit.error(errors))


def short_step_gain(model: Model, scheme: Scheme, found: Iterates) -> float:
    """The most that V gains, in the box, from splitting one decision at ever earlier moments.

    Its distance to the limit is no less. While delta is too long to use a narrow chance, such as
    waiting a moment at a kink of a stopping payoff, halving it does not change the values at all.
    """
    there, timetable, gain = placed(model, scheme), scheme.mesh.timetable, 0.0
    backups, rows, mesh = Backups(Splitting(), model, there), timetable.rows, scheme.mesh
    for duration in np.unique(rows.duration[timetable.covered]):
        covered = np.flatnonzero(timetable.covered & (rows.duration == duration))
        later: list[Any] = backups.placed([found.later(timetable.row(k)) for k in covered])
        for end, start in pairwise(_MOMENTS):
            short = there.with_steps(substeps=math.ceil(scheme.steps.substeps * (end - start)))
            backup = Splitting().backup(
                model, short, float(duration * (end - start)), backups.chunk
            )
            times = floats(rows.t[covered] + duration * start)
            later = [
                backups.decided(backup(v[None], t), t) for v, t in zip(later, times, strict=True)
            ]
        for k, v in zip(covered, fetch(later), strict=True):
            rise = np.broadcast_to(v - found.values[k], (mesh.actions.size, *v.shape))
            gain = max(gain, mesh.space.largest(np.asarray(mesh.crop(rise))[None]))
    return gain


def _sizes(changes: np.ndarray) -> np.ndarray:
    return np.abs(changes).reshape(len(changes), -1).max(axis=1) + 1e-300


def _remainder(sizes: np.ndarray, order: float, noise: float) -> float:
    """What a sequence has still to go after changes of these sizes, at an order of 1 at most.

    A change within the `noise` of the solves says nothing of the order, which is then 1/2 or more.
    But if it hardly fell, noise may hide as much again, or the changes may not have peaked yet.
    """
    is_blurred = sizes[-1] < noise
    sizes = sizes * (2 if is_blurred and order < _ORDERS[0] / 2 else 1)
    order = np.clip(order, _ORDERS[0] if is_blurred else 0.07, 1)
    # One change can be small by accident.
    return _SAFETY * float(max(sizes[-1] / (2**order - 1), sizes[-2] / 4))

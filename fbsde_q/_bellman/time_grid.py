"""The time grid of D_M: the times at which Q is tabulated, and the interpolation between them.

Q at a time t depends only on Q at t + delta, t + 2 delta, and so on. Each such chain is a schedule,
identified by its phase: the duration of its last step. A table holds one schedule after another,
with a row for each time index.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._arrays import AnyArray, floats, is_traced, search, stack, take
from .._problem.schedule import Schedule
from .._problem.sets import SLACK
from .._spaces.axis import Axis


def covered_by_default(
    horizon: float, listed: tuple[float, ...] | None
) -> tuple[float, ...] | None:
    """Return the `listed` times, or the default for continuous control: 0, T/4, T/2 and 3T/4."""
    return listed or (None if horizon == math.inf else tuple(horizon * k / 4 for k in range(4)))


class Row(NamedTuple):
    """One time index of a table. With arrays as its fields, it describes all of them."""

    number: Any
    t: Any
    duration: Any
    depth: Any  # How many decisions follow. The network's layer of that number makes the row exact.


@dataclasses.dataclass(frozen=True)
class TimeGrid:
    """The times at which Q is tabulated. By default, eps holds at the decision times.

    Attributes:
        listed: the times at which eps holds instead.
        phases: if given, eps holds at all times. They increase from 0, and include the phase of
            `decisions`.
        is_limit: whether `decisions` approximate continuous control, so that only V counts.
        is_whole: whether eps holds at all times through a scheme with time steps of its own.
    """

    decisions: Schedule
    listed: tuple[float, ...] | None = None
    phases: tuple[float, ...] | None = None
    is_limit: bool = False
    is_whole: bool = False

    @functools.cached_property
    def schedules(self) -> tuple[Schedule, ...]:
        """The schedule of each phase, in order of their first times."""
        base = self.decisions
        schedules = (
            Schedule(base.horizon, base.delta, base.steps - (phase > base.last_duration), phase)
            for phase in self.phases or self._listed_phases() or [base.last_duration]
        )
        return tuple(sorted(schedules, key=lambda schedule: schedule.start))

    @property
    def size(self) -> int:
        return sum(schedule.steps for schedule in self.schedules)

    @property
    def depth(self) -> int:
        """The number of steps in the longest schedule, which is the depth that a network needs."""
        return self.schedules[0].steps

    @functools.cached_property
    def rows(self) -> Row:
        columns = ((s.times, s.durations, np.arange(s.steps)[::-1]) for s in self.schedules)
        return Row(np.arange(self.size), *map(np.concatenate, zip(*columns, strict=True)))

    def row(self, index: int) -> Row:
        return Row(*(column[index].item() for column in self.rows))

    @functools.cached_property
    def covered(self) -> Bool[np.ndarray, " rows"]:
        """A mask of the time indices at which eps must hold.

        If only T is listed, the last decision stands in for it.
        """
        is_covered = self.covers(self.rows.t)
        return is_covered if is_covered.any() else self.rows.depth == 0

    @property
    def longest(self) -> float:
        """The duration of the longest decision."""
        return min(self.decisions.delta, self.decisions.horizon)

    @property
    def shortest(self) -> float:
        """The shortest step at a covered time, which is the least time for noise to smooth g."""
        return float(self.rows.duration[self.covered].min())

    def covers(self, t: np.ndarray) -> Bool[np.ndarray, "..."]:
        if self.phases is not None or self.is_whole or self.decisions.is_stationary:
            return np.ones(t.shape, bool)
        wanted = np.union1d(self.listed or self.decisions.times, [self.decisions.horizon])
        nearest = wanted[np.searchsorted((wanted[1:] + wanted[:-1]) / 2, t)]
        return np.abs(nearest - t) <= self._slack

    @functools.cached_property
    def intervals(self) -> list[Int[np.ndarray, " phases"]]:
        """The time indices of each interval in which Q is smooth, if there are `phases`.

        The intervals are ordered by depth, and the indices within each by phase.
        """
        order = np.argsort([schedule.last_duration for schedule in self.schedules])
        steps = np.array([schedule.steps for schedule in self.schedules])
        ends, steps = np.cumsum(steps)[order] - 1, steps[order]
        return [ends[steps > depth] - depth for depth in range(self.decisions.steps)]

    def stencil(
        self, t: Float[AnyArray, " b"]
    ) -> tuple[Int[AnyArray, "b w"], Float[AnyArray, "b w"]]:
        """Return the time indices and weights that interpolate Q at `t`. Index `size` means T."""
        if self.decisions.is_stationary:
            return np.zeros((len(t), 1), int), floats(np.ones((len(t), 1)))
        if self.phases is not None:
            return self._cubic(t, np.sqrt(self.phases))
        order = np.append(np.argsort(self.rows.t), self.size)
        knots = np.append(self.rows.t, self.decisions.horizon)[order]
        before = (search(knots, t + self._slack) - 1).clip(0, self.size - 1)
        past, gap = t - take(knots, before), take(np.diff(knots), before)
        is_on, is_next = abs(past) <= self._slack, abs(past - gap) <= self._slack
        share = ~is_on * (is_next + ~is_next * past / gap)
        if is_traced(t):  # Snapping to a grid time must not lose the derivative in t.
            share = jax.lax.stop_gradient(share) + (t - jax.lax.stop_gradient(t)) / gap
        width = 2 if is_traced(t) or share.any() else 1
        rows = take(order, before[:, None] + np.arange(width))
        return rows, floats(stack([1 - share, share], axis=1)[:, :width])

    def _cubic(self, t: AnyArray, roots: np.ndarray) -> tuple[AnyArray, AnyArray]:
        """Return a cubic stencil in sqrt(phase), as noise smooths a kink in g at that rate."""
        base = self.decisions
        depth = ((base.horizon - t - self._slack) // base.delta).clip(0, base.steps - 1)
        root = (base.horizon - t - depth * base.delta).clip(min=0) ** 0.5
        # The earliest interval may be short, and has no rows before time 0.
        (first, weights), (short_first, short_weights) = (
            Axis(roots[:count], None, 3).locate(root)
            for count in (len(roots), len(self.intervals[-1]))
        )
        is_short = depth == base.steps - 1
        first = is_short * short_first + ~is_short * first + depth.astype(int) * len(roots)
        rows = take(np.concatenate(self.intervals), first[:, None] + np.arange(4))
        return rows, floats((is_short * stack(short_weights) + ~is_short * stack(weights)).T)

    def _listed_phases(self) -> list[float]:
        base, near, phases = self.decisions, self._slack / 2, [0.0]
        ahead = (base.horizon - t for t in self.listed or () if t < base.horizon - self._slack)
        for phase in sorted(x - base.delta * math.floor((x - near) / base.delta) for x in ahead):
            usual = (x for x in (base.last_duration, base.delta) if abs(x - phase) <= near)
            phase = next(usual, phase)
            if phase > phases[-1] + near:
                phases.append(phase)
        return phases[1:]

    @property
    def _slack(self) -> float:
        return SLACK * self.decisions.horizon

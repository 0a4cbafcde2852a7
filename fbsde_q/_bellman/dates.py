"""Split the step of one decision at events, and at discontinuities of the functions in time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import AnyArray, concatenate, cond, floats, fold, is_traced, take
from .._problem.schedule import most_within
from .._problem.sets import SLACK
from .._problem.terms import EventTerm
from .scheme import Mesh

_Carry = TypeVar("_Carry")


class Dates(NamedTuple):
    """The dates within one step. The step includes its start, and includes its end only at T."""

    events: Sequence[EventTerm]
    dates: AnyArray  # The dates of all steps, in increasing order.
    owners: AnyArray  # The index of each date's event, or -1 for a discontinuity.
    most: int  # The most dates in any one step, as traced code needs a fixed count.
    start: Any
    end: Any
    last: Any  # The index of the last date in this step.
    count: Any  # type: ignore[assignment]

    @staticmethod
    def of(events: Sequence[EventTerm], mesh: Mesh, t: Any, duration: Any) -> "Dates | None":
        """Find the dates in the step from `t`. Return None if no step of the mesh has any."""
        decisions, rows = mesh.time_grid.decisions, mesh.time_grid.rows
        slack = SLACK * decisions.horizon
        breaks = np.array(
            [
                x
                for x in mesh.breaks
                if ((rows.t + slack < x) & (x < rows.t + rows.duration - slack)).any()
            ]
        )
        groups, span = [breaks, *(x.dates for x in events)], decisions.delta + 2 * slack
        dates, end = floats(concatenate(groups)), t + duration
        if not len(dates):
            return None
        if is_traced(dates):
            most = most_within(breaks, span) + sum(x.most_in_a_step or len(x.dates) for x in events)
        else:
            most = most_within(np.asarray(dates), span)
        order = dates.argsort(stable=True)
        owners = np.repeat(np.arange(-1, len(events)), [len(x) for x in groups])
        dates, owners = take(dates, order), take(owners, order)
        is_last = end > decisions.horizon - slack
        before, until = ((x > dates).sum() for x in (t - slack, end + slack * (2 * is_last - 1)))
        return Dates(events, dates, owners, most, t, floats(end), until - 1, until - before)

    def split(
        self,
        carry: _Carry,
        flow: Callable[[_Carry, Any, Any], _Carry],
        happen: Callable[[_Carry, EventTerm, Any], _Carry],
    ) -> _Carry:
        """Pass `carry` backward in time, by `flow` between dates and by `happen` at each event."""

        def flowed(carry: _Carry, start: Any, end: Any) -> _Carry:
            return cond(end - start > SLACK * end, lambda: flow(carry, start, end), lambda: carry)

        def before(k: Any, carry: _Carry, later: Any) -> tuple[_Carry, Any]:
            date, owner = (take(x, self.last - k) for x in (self.dates, self.owners))
            carry = flowed(carry, date, later)
            for number, event in enumerate(self.events):
                happened = functools.partial(happen, carry, event, date)
                carry = cond(owner == number, happened, functools.partial(lambda x: x, carry))
            return carry, date

        def step(k: Any, later: tuple[_Carry, Any]) -> tuple[_Carry, Any]:
            return cond(k < self.count, lambda: before(k, *later), lambda: later)

        carry, first = fold(step, self.most, (carry, self.end))
        return flowed(carry, self.start, first)

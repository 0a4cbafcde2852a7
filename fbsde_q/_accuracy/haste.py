"""What far shorter decisions would gain, which halving delta may not show for a long while.

While delta is too long to use a narrow chance, such as waiting a moment at a kink of a stopping
payoff, the values do not change at all. So one decision is split at ever earlier moments.
"""

import dataclasses
import math
from itertools import pairwise

import numpy as np

from .._arrays import floats
from .._bellman.cost import Cost, placed
from .._bellman.decision import Decision
from .._bellman.operator import Splitting
from .._bellman.sweep import crop
from .._devices import fetch
from .._problem.model import Model
from .ladder import Measured

# When the decisions fall, as shares of the one that they replace.
_MOMENTS = (*(0.25**k for k in range(7)), 0)


def gain_of_haste(model: Model, level: Measured) -> float:
    """The most that V gains in the box, at a covered time. Its distance to the limit is no less."""
    (_, terminal, values), timetable = level.iterates, level.plan._timetable
    plan, rows = placed(model, level.plan, level.plan), timetable.rows
    chunk, gain = Cost.of(model, plan).chunk(plan.max_memory), 0.0
    for duration in np.unique(rows.duration[timetable.judged]):
        covered = np.flatnonzero(timetable.judged & (rows.duration == duration))
        later = [values[k + 1] if rows.depth[k] else terminal for k in covered]
        later = placed(model, plan, later)
        for end, start in pairwise(_MOMENTS):
            short = dataclasses.replace(plan, substeps=math.ceil(plan.substeps * (end - start)))
            backup = Splitting().backup(model, short, float(duration * (end - start)), chunk)
            later = [
                Decision.of(model, plan, t, backup(v[None], t)).value(plan)
                for v, t in zip(later, floats(rows.t[covered] + duration * start), strict=True)
            ]
        for k, v in zip(covered, fetch(later), strict=True):
            rise = crop(level.plan, np.broadcast_to(v - values[k], (plan._actions.size, *v.shape)))
            gain = max(gain, level.plan._space.largest(rise[None]))
    return gain

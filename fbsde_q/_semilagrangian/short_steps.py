"""What deciding more often would gain, when continuous control is solved by halving delta."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays import floats
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._bellman.time_grid import Row
from .._problem.model import Model
from .operators import HostBackups

# The times of the extra decisions, as fractions of the step that they split.
SPLITS = (*(0.25**k for k in range(7)), 0)


def short_step_gain(model: Model, scheme: Scheme, iterates: Iterates) -> float:
    """Find the most that V gains, in the box, from splitting one decision at ever earlier moments.

    It is a lower bound on the distance to the limit. While delta is too long to use a brief
    opportunity, such as waiting at a kink of a stopping payoff, halving it leaves V unchanged.
    """
    time_grid, gain = scheme.mesh.time_grid, 0.0
    rows, mesh = time_grid.rows, scheme.mesh
    for duration in np.unique(rows.duration[time_grid.covered]):
        covered = np.flatnonzero(time_grid.covered & (rows.duration == duration)).tolist()
        later: list[Any] = [iterates.later(time_grid.row(k)) for k in covered]
        for end, start in pairwise(SPLITS):
            short = scheme.with_steps(substeps=math.ceil(scheme.steps.substeps * (end - start)))
            backups, length = (
                HostBackups.of(Splitting(), model, short),
                float(duration * (end - start)),
            )
            pairs = zip(later, floats(rows.t[covered] + duration * start).tolist(), strict=True)
            later = [backups.decided(backups(v, Row(0, t, length, 0)), t) for v, t in pairs]
        for k, v in zip(covered, later, strict=True):
            rise = np.broadcast_to(v - iterates.values[k], (mesh.actions.size, *v.shape))
            gain = max(gain, mesh.space.largest(np.asarray(mesh.crop(rise))[None]))
    return gain

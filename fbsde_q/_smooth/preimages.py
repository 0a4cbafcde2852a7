"""States from which the drift leads to a feature of the functions, for a basis to be tested at.

With little noise, V has a copy of that feature there, and the drift may have made it far narrower.
"""

import dataclasses
import math

import numpy as np

from .._bellman.time_grid import TimeGrid
from .._error.drift_flow import blur, flowed
from .._error.probe_points import GridSurvey
from .._error.truncation import Truncation
from .._problem.sampler import SMALL_BATCH, Sampler

_NARROW = 1 / 64  # Random test points meet a feature that noise has widened to this share of a box.


def with_preimages(
    truncation: Truncation, sampler: Sampler, time_grid: TimeGrid, surveyed: GridSurvey
) -> Truncation:
    """Add visits at the states that lead to the survey's test points in some whole decisions."""
    box, extent, rng = truncation.box, truncation.extent(), np.random.default_rng(0)
    narrow = (_NARROW * np.ptp(box, axis=0) * sampler.in_box.drift.any(axis=1))[:, None]
    if (blur(sampler, sampler.draw(SMALL_BATCH, 0.3), time_grid.shortest) >= narrow).all():
        return truncation
    ends = surveyed.points(sampler, list(extent.T))
    ends = ends[:, rng.permutation(ends.shape[1])[: 2 * SMALL_BATCH]]
    horizon, step = time_grid.decisions.horizon, time_grid.longest
    most = math.ceil(min(horizon, truncation.lifetime) / step)
    durations = np.minimum(step * np.rint(most ** rng.random(ends.shape[1])), horizon)
    ends[0] = horizon if horizon < math.inf else 0
    starts = flowed(sampler, ends, -durations, extent).points
    s = starts[1 : 1 + sampler.n].T
    is_kept = (blur(sampler, starts, time_grid.shortest) < narrow).any(axis=0)
    s = s[is_kept & (s == s.clip(*box)).all(axis=1)]
    known = [] if truncation.visits is None else [truncation.visits]
    rows = np.column_stack([np.zeros(len(s)), np.ones(len(s)), s])
    return dataclasses.replace(truncation, visits=np.vstack([*known, rows]))

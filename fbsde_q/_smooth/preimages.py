"""The narrow features of the functions, and the states from which the drift leads to a feature.

A basis is tested at those. With little noise, V has a copy of the feature at such a state, and the
drift may have made it far narrower.
"""

import dataclasses
import math

import numpy as np

from .._bellman.cost import passes
from .._bellman.scheme import Scheme
from .._error.drift_flow import blur, flowed
from .._error.probe_points import GridSurvey
from .._error.truncation import NEGLIGIBLE, Truncation
from .._problem.sampler import SMALL_BATCH, Columns, Sampler
from .._survey.lines import CELLS_IN_A_FEATURE

_NARROW = 1 / 16  # Random test points meet a feature that is wider than this share of the box.


def with_preimages(
    truncation: Truncation, sampler: Sampler, scheme: Scheme, eps: float
) -> Truncation:
    """Add visits at those states. Pilot paths stand for the wide features outside the box."""
    box, states = truncation.box, slice(1, 1 + sampler.n)
    narrow, edges = _NARROW * np.ptp(box, axis=0), list(truncation.extent().T)
    surveyed = GridSurvey.of(sampler, edges, truncation.bounds, NEGLIGIBLE * eps)
    each = zip(surveyed.survey.features[states], narrow, strict=True)
    is_narrow = any((CELLS_IN_A_FEATURE * x.pieces[1] < width).any() for x, width in each)
    rough = surveyed.rough_points(sampler, edges)
    rough = np.random.default_rng(0).permutation(rough, axis=1)[:, : 2 * SMALL_BATCH * is_narrow]

    def preimages(ends: Columns) -> np.ndarray:
        is_sharp = blur(sampler, ends, scheme.mesh.time_grid.shortest) < narrow[:, None]
        if not is_sharp[sampler.in_box.drift.any(axis=1)].any():
            return np.zeros((0, sampler.n))
        return _earlier(sampler, scheme, truncation, ends)[states].T

    s = preimages(sampler.draw(SMALL_BATCH, on_faces=0.1))
    s = s[(s == s.clip(*box)).all(axis=1)]
    if rough.size:
        s = np.vstack([s, rough[states, : SMALL_BATCH // 2].T, preimages(rough)])
    if not len(s):
        return truncation
    chance = math.prod(truncation.importance(i, x) for i, x in enumerate(s.T))
    known = [] if truncation.visits is None else [truncation.visits]
    rows = np.column_stack([np.zeros(len(s)), chance, s])
    return dataclasses.replace(truncation, visits=np.vstack([*known, rows]))


def _earlier(sampler: Sampler, scheme: Scheme, truncation: Truncation, ends: Columns) -> Columns:
    """Follow the drift back: half of the `ends` for whole decisions, and half for sub-steps."""
    time_grid, count = scheme.mesh.time_grid, ends.shape[1]
    horizon, substeps = time_grid.decisions.horizon, passes(sampler.model, scheme.steps.substeps)
    steps = time_grid.longest / np.resize([1, substeps], count)
    most = min(horizon, truncation.lifetime) / steps
    durations = steps * np.floor((most + 1) ** np.random.default_rng(0).random(count))
    ends = np.vstack([np.full(count, horizon if horizon < math.inf else 0), ends[1:]])
    return flowed(sampler, ends, -durations.clip(max=horizon), truncation.extent()).points

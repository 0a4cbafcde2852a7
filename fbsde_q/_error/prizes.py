"""Far prizes that are too narrow for any pilot path to meet, though some actions may lead there."""

import numpy as np
from jaxtyping import Float

from .._problem.sampler import BATCH, Columns, Sampler
from .._survey.features import may_be_rough
from .probe_points import GridSurvey, spans_over
from .truncation import Extent


def narrow_prizes(
    sampler: Sampler, usual: Extent, reach: Extent, lifetime: float, tolerance: float
) -> Extent | None:
    """Find the extent of the narrow prizes within `reach`, outside the `usual` one of the paths.

    The survey finds the rough places. One is a prize if it pays more than any usual state does, and
    more than a place beyond it. The grid then decides whether it is worth the journey.
    """
    if not abs(reach).max() < np.finfo(np.float32).max ** 0.5:  # Some paths have run away.
        return None
    edges, states = list(reach.T), slice(1, 1 + sampler.n)
    (open_axes,) = np.nonzero(np.isinf(sampler.problem.states._bounds).any(axis=0))
    if not may_be_rough(sampler, spans_over(sampler, reach, edges, tolerance), open_axes):
        return None
    rough = GridSurvey.of(sampler, edges, reach, tolerance).rough_points(sampler, edges)
    if not rough.size:
        return None

    def payoffs(points: Columns) -> Float[np.ndarray, "kinds count"]:
        sample = sampler(points)
        return np.vstack([sample.terminal, sample.stopping, lifetime * sample.reward])

    near, beyond, (low, high) = sampler.draw(BATCH, on_faces=0.1), rough.copy(), usual[..., None]
    box = sampler.problem.states
    near[states] = low + (high - low) * ((near[states].T - box.low) / (box.high - box.low)).T
    beyond[states] += (rough[states] - rough[states].clip(low, high)) / 2
    with np.errstate(all="ignore"):
        rivals = np.maximum(payoffs(near).max(axis=1, keepdims=True), payoffs(beyond))
        prizes = rough[states, (payoffs(rough) > rivals + tolerance).any(axis=0)]
    return np.stack([prizes.min(axis=1), prizes.max(axis=1)]) if prizes.size else None

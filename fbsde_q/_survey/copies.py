"""The copies that V has of a narrow feature, at the states from which a jump lands on it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from .._problem.sampler import Columns, Sampler
from .features import Features
from .lines import CELLS_IN_A_FEATURE
from .scales import Scales

_SECANT_STEPS = 6
_MOST_COPIES = {1: 128, 2: 16, 3: 4}  # On one axis, by the number of continuous states.
_NARROW = 1 / 16  # As a share of the box. A first grid sees any wider feature, wherever it lies.
_LINES = 4  # The values of the other coordinates at which copies are sought.


def moves(sampler: Sampler, points: Columns) -> Float[np.ndarray, "kinds n count"]:
    """Return the moves of the sampled jumps, then of the events, and then of the impulses."""
    sample = sampler(points)
    return np.nan_to_num(np.concatenate([sample.jump_move, sample.intervention_move]).astype(float))


def landing_on(sampler: Sampler, ends: Columns, kinds: np.ndarray, extent: np.ndarray) -> Columns:
    """Find the points from which those `kinds` of move land on the `ends`, or else nearby."""
    states, columns = slice(1, 1 + sampler.n), np.arange(len(kinds))
    starts, slope, last = ends.astype(float), np.ones((sampler.n, len(kinds))), None
    for _ in range(_SECANT_STEPS):
        s = starts[states].copy()
        landed = s + moves(sampler, starts)[kinds, :, columns].T
        if last is not None:
            np.divide(
                landed - last[1], s - last[0], slope, where=(s != last[0]) & (landed != last[1])
            )
        starts[states], last = (
            (s + (ends[states] - landed) / slope).clip(*extent[..., None]),
            (s, landed),
        )
    return starts


def with_copies(
    sampler: Sampler, features: Sequence[Features], extent: np.ndarray, negligible: float
) -> tuple[Features, ...]:
    """Add to the `features` of each state the copies that any number of moves would make."""
    each = (_copied(sampler, i, x, extent, negligible) for i, x in enumerate(features))
    return tuple(each) if sampler.model.terms else tuple(features)


def _copied(
    sampler: Sampler, i: int, features: Features, extent: np.ndarray, negligible: float
) -> Features:
    box, scales, (places, widths) = sampler.problem.states, Scales.of(sampler), features.pieces
    widest = _NARROW * (box.high - box.low)[i] / CELLS_IN_A_FEATURE
    places, widths = places[widths < widest], widths[widths < widest]
    if not len(places):
        return features
    sample, most = sampler.in_box, _MOST_COPIES[len(box._moving) or 1]
    counts = sample.jump_rate.max(axis=1) * scales.lifetime  # How often each move is expected.
    counts = np.append(counts, np.full(len(sample.intervention_move), np.inf))
    # A jump comes at any time, so the noise has mostly blurred the feature by then.
    blur = sampler.spread(scales.lifetime)[i] / CELLS_IN_A_FEATURE**2
    is_random = np.arange(len(counts)) < len(sample.jump_rate) - len(sampler.model.events)
    least = np.where(is_random, blur, 0)
    found = newest = _distinct(np.stack([places, widths, np.ones(len(places))]))
    own, depth = found.shape[1], 0
    while newest.size and found.shape[1] - own < most:
        chances = (counts / (depth := depth + 1)).clip(max=1)  # As in Poisson's law.
        index, kinds, lines = np.indices((newest.shape[1], len(counts), _LINES)).reshape(3, -1)
        ends = np.tile(sampler.draw(_LINES)[:, lines], 2)
        ends[1 + i] = np.append(newest[0, index], newest[:2, index].sum(axis=0))
        starts, beside = landing_on(sampler, ends, np.tile(kinds, 2), extent)[1 + i].reshape(2, -1)
        gaps = abs(beside - starts)
        new = np.stack([starts, gaps.clip(least[kinds]), newest[2, index] * chances[kinds]])
        is_kept = (gaps > 0) & (new[1] < widest) & (new[2] * scales.value > negligible)
        new = new[:, is_kept][:, np.argsort(-new[2, is_kept], kind="stable")]
        count, found = found.shape[1], _distinct(np.hstack([found, new]))[:, : own + most]
        newest = found[:, count:]
    places, widths = found[:2, own:]
    return features._replace(
        places=np.append(features.places, places), widths=np.append(features.widths, widths)
    )


def _distinct(features: np.ndarray) -> np.ndarray:
    """Drop each column whose place lies within a few cells of an earlier one, which is no wider."""
    places, widths = features[:2]
    scales = np.floor(np.log2(widths))
    keys = np.stack([scales, np.floor(places / (CELLS_IN_A_FEATURE / 2 * 2**scales))])
    return features[:, np.sort(np.unique(keys, axis=1, return_index=True)[1])]

"""The states from which a jump of a fixed size starts to exit.

V need not be continuous at an exit, so its equation is discontinuous at such a threshold. Nested
grids that have no node there can all misplace it by the same distance.
"""

import numpy as np
from jax.tree_util import Partial

from .._arrays import floats
from .._batching import map_rows
from .._problem.model import Model
from .._problem.sampler import Columns, Sampler
from .features import Features

_LINES = 8  # The values of the other coordinates. A threshold must hold on two of them.
_HALVINGS, _MOST = 30, 16
_ON_AN_END = 1e-3  # In cells. Every jump exits from a face itself, which needs no further node.


def with_thresholds(sampler: Sampler, i: int, features: Features, x: np.ndarray) -> Features:
    """Add the thresholds between the places `x` of state `i` to its kinks."""
    model = sampler.model
    is_fixed = [not y.marks.is_continuous for y in model.jumps for _ in y.marks.few.values]
    kinds = np.flatnonzero(is_fixed + [True] * len(model.events))
    if model.exit_value is None or not kinds.size:
        return features
    points = np.repeat(sampler.draw(_LINES)[..., None], len(x), axis=2)
    points[1 + i] = x
    exits = _exits(sampler, points.reshape(len(points), -1))[kinds].reshape(-1, _LINES, len(x))
    kind, line, cell = np.nonzero(np.diff(exits))
    if not cell.size:
        return features
    middle, low, high = points[:, line, cell], x[cell], x[cell + 1]
    for _ in range(_HALVINGS):
        middle[1 + i] = (low + high) / 2
        is_low = _exits(sampler, middle)[kinds[kind], np.arange(len(cell))]
        is_low = is_low == exits[kind, line, cell]
        low, high = np.where(is_low, middle[1 + i], low), np.where(is_low, high, middle[1 + i])
    places, counts = np.unique(floats(high), return_counts=True)
    is_inner = ~np.isclose(places[:, None], x[[0, -1]], 0, _ON_AN_END * np.diff(x).min()).any(1)
    places = places[(counts > 1) & is_inner]
    return features._replace(kinks=np.union1d(features.kinks, places[:_MOST]))


def _exits(sampler: Sampler, points: Columns) -> np.ndarray:
    """Tell for each sampled jump and event whether it ends the process from each of the points."""
    moves = np.nan_to_num(sampler(points).jump_move)
    landed = (floats(points[1 : 1 + sampler.n]) + moves).swapaxes(1, 2)
    levels = map_rows(Partial(Model.levels, sampler.model), landed.reshape(-1, sampler.n))
    return (levels <= 0).any(axis=1).reshape(landed.shape[:2])

"""The typical size of each action, so that the search over actions works in any units."""

import equinox as eqx
import numpy as np

from .._problem.problem import Problem
from .._problem.sampler import Sampler
from .._problem.sets import Box

_DECADES, _LINES = np.arange(-20, 21), 16
# The search covers ten decades, so a unit need only be right to within two.
_ROUNDED_TO = 4


def with_action_units(sampler: Sampler) -> Problem:
    """Return the problem, with a unit on each continuous action."""
    problem, actions = sampler.problem, sampler.problem.actions
    if not isinstance(actions, Box):
        return problem
    sizes = [_unit(sampler, actions, j) if j in actions._moving else 1 for j in range(actions.dim)]
    return eqx.tree_at(lambda x: x.actions, problem, actions._in_units(sizes))


def _unit(sampler: Sampler, actions: Box, j: int) -> float:
    """Find the least step from the idle action that changes the motion as much as there is of it.

    For an action that moves nothing, find the least that changes the reward by its own size.
    """
    box, idle = sampler.problem.states, np.clip(0, actions.low, actions.high)
    way = 1 if actions.high[j] - idle[j] >= idle[j] - actions.low[j] else -1
    points = np.repeat(sampler.draw(_LINES)[..., None], len(_DECADES), axis=2)
    points[1 + box.dim :] = idle[:, None, None]
    points[1 + box.dim + j] = (idle[j] + way * 10.0**_DECADES).clip(actions.low[j], actions.high[j])
    sample, width = sampler(points.reshape(len(points), -1)), (box.high - box.low)[:, None]
    with np.errstate(all="ignore"):
        # Each row is a rate: of crossing the box, of jumping or of discounting.
        jumping = (sample.jump_rate[:, None] * sample.jump_move).sum(axis=0) / width
        variance = ((sample.diffusion / width[..., None]) ** 2).sum(axis=1)
        rates = np.vstack([sample.drift / width, variance, jumping, sample.discount])
        slowest = max(1 / sampler.problem.horizon, abs(float(sampler.model.discount)))
        for rows, least in (rates, slowest), (sample.reward[None].astype(float), 0):
            rows = np.nan_to_num(rows.reshape(len(rows), _LINES, -1))
            size = max(np.median(abs(rows[..., 0]).max(axis=0)), least)
            changes = np.median(abs(rows - rows[..., :1]).max(axis=0), axis=0)
            for decade in _DECADES[changes > size / 2][: int(size > 0)]:
                return 10.0 ** (_ROUNDED_TO * round(decade / _ROUNDED_TO))
    width = actions.high[j] - actions.low[j]
    return float(width) if width < np.inf else 1.0

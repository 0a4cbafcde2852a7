"""The typical size of each action, so that the search over actions works in any units."""

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from .._problem.problem import Problem
from .._problem.sampler import Sampler
from .._problem.sets import Box

_DECADES, _LINES = np.arange(-20, 21), 192
# The search covers ten decades, so a unit need only be right to within two.
_ROUNDED_TO = 4

# Functions along lines on which one action leaves its idle value, each way, by each power of ten.
Lines = Float[np.ndarray, "rows lines decades"]


def with_action_units(sampler: Sampler, eps: float) -> Problem:
    """Return the problem, with a unit on each continuous action."""
    problem, box = sampler.problem, sampler.problem.actions
    if not isinstance(box, Box):
        return problem
    sizes = [_unit(sampler, box, j, eps) if j in box._moving else 1 for j in range(box.dim)]
    return eqx.tree_at(lambda x: x.actions, problem, box._in_units(sizes))


def _unit(sampler: Sampler, actions: Box, j: int, eps: float) -> float:
    """Find the least step from the idle action that changes the motion as much as there is of it.

    For an action that moves nothing, find the least that earns all but eps of the most reward.
    Either way, the search must reach far past the steps at which the reward starts to change.
    """
    with np.errstate(all="ignore"):
        rates, reward, is_feasible = _sampled(sampler, actions, j)
        slowest = max(1 / sampler.problem.horizon, abs(float(sampler.model.discount)))
        pace = max(_idle_size(rates), slowest)
        earns = _first_change(reward, max(_idle_size(reward), eps * pace))
        if (moves := _first_change(rates, pace)) > -np.inf:
            decade = max(moves, earns - _ROUNDED_TO)
        elif earns > -np.inf:
            earned = np.where(is_feasible, reward[0], -np.inf)
            suffices = _typical(earned >= earned.max(axis=1, keepdims=True) - eps * pace)
            decade = earns if suffices == -np.inf else suffices
        else:
            width = actions.high[j] - actions.low[j]
            return float(width) if width < np.inf else 1.0
    return 10.0 ** (_ROUNDED_TO * round(decade / _ROUNDED_TO))


def _sampled(sampler: Sampler, actions: Box, j: int) -> tuple[Lines, Lines, np.ndarray]:
    """Sample the rates of crossing the box, jumping and discounting, the reward and `feasible`.

    Each line has its own place within a decade, so that some meet a narrow peak. A quarter lie
    past the open faces, as the action may matter only there.
    """
    box, idle = sampler.problem.states, np.clip(0, actions.low, actions.high)
    lines, rng = sampler.draw(_LINES), np.random.default_rng(0)
    for i, faces in enumerate(box.boundary):
        beyond = rng.choice([-1, 1], _LINES // 4) * 10 ** rng.uniform(-1, 1, _LINES // 4)
        far = np.where(beyond < 0, box.low[i], box.high[i]) + beyond * (box.high - box.low)[i]
        is_open = (np.where(beyond < 0, faces[0], faces[1]) == "open") & (i in box._moving)
        lines[1 + i, ::4] = np.where(is_open, far, lines[1 + i, ::4])
    ways = [way for way, end in ((-1, actions.low), (1, actions.high)) if end[j] != idle[j]]
    steps = np.outer(
        rng.choice(ways, _LINES) * 10 ** rng.uniform(-0.5, 0.5, _LINES), 10.0**_DECADES
    )
    points = np.repeat(lines[..., None], len(_DECADES), axis=2)
    points[1 + box.dim :] = idle[:, None, None]
    points[1 + box.dim + j] = (idle[j] + steps).clip(actions.low[j], actions.high[j])
    sample = sampler(points := points.reshape(len(points), -1))
    width = (box.high - box.low)[:, None]
    jumping = (sample.jump_rate[:, None] * sample.jump_move).sum(axis=0) / width
    variance = ((sample.diffusion / width[..., None]) ** 2).sum(axis=1)
    rates = np.nan_to_num(np.vstack([sample.drift / width, variance, jumping, sample.discount]))
    reward = np.nan_to_num(np.fmax(sample.reward, -np.inf)).astype(float)
    is_feasible = sampler.is_feasible(points).reshape(steps.shape)
    return rates.reshape(-1, *steps.shape), reward.reshape(1, *steps.shape), is_feasible


def _idle_size(lines: Lines) -> float:
    return float(np.median(abs(lines[..., 0]).max(axis=0)))


def _first_change(lines: Lines, size: float) -> float:
    """Find the first decade in which a line has changed by half of `size`."""
    return _typical((abs(lines - lines[..., :1]) > size / 2).any(axis=0))


def _typical(holds: Bool[np.ndarray, "lines decades"]) -> float:
    """Return the median first decade in which something holds, or -inf if it is never so."""
    first = holds.argmax(axis=1)
    return float(np.median(_DECADES[first[first > 0]])) if first.any() else -np.inf

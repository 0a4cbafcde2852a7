"""Approximate policy iteration: sample forward under the last policy, then regress backward."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._limits import Tick
from .._problem.schedule import Schedule
from .._problem.sets import Box
from .._sde.path_step import normals_needed
from .._sde.paths import Actions, States
from .agent import Agent, Rule
from .continuation import BATCH
from .draws import among_neighbours, normals
from .regression import Samples, regress

# A state without noise starts spread over this fraction of the box, so that its slope can be
# fitted.
_NOISELESS_SPREAD = 0.03
# Each path's scale of exploration is log-uniform, from the widest down to this many times less.
_SCALES = 10


class Effort(NamedTuple):
    """The discretisation and the sample sizes of one fit."""

    schedule: Schedule
    substeps: int
    samples: int
    steps: int  # The network's training steps per decision.


def learn(
    old: Agent, box: Box, start: np.ndarray, effort: Effort, rng: np.random.Generator, tick: Tick
) -> Rule:
    """Fit the rule of every decision, by one round of approximate policy iteration.

    `old` is the previous policy. It may have another schedule, or only a single blank rule.
    """
    times = list(zip(*map(floats, (effort.schedule.times, effort.schedule.durations)), strict=True))
    visited, rules, later = _sample(old, box, start, effort, times, rng, tick), [], None
    fit = old.at(len(old.rule.t) - 1).rule.fit
    for t, duration in reversed(times):
        s, a = visited.pop()
        noise = among_neighbours(old.model, rng, np.hstack([s, a]), effort.substeps)
        # Z comes from the fit of the following step. The last step has none, so it is fitted twice.
        for _ in range(1 + (later is None)):
            fit = dataclasses.replace(fit, trust=floats(0))
            move = old.following(Rule(t, duration, fit)).moves(s, a, noise)
            value = old.terminal(move.s) if later is None else later.choices(move.s).value
            targets = (move.gain + move.factor * value - move.drifted_gain) / move.drifted_factor
            # Weight the second-order control variate by least squares, so that a rough fit cannot
            # pass its noise on to the next.
            bend = move.bend.astype(float)
            trust = floats(np.clip((targets - move.level) @ bend / (bend @ bend or 1), 0, 1))
            fit, targets = dataclasses.replace(fit, trust=trust), targets - trust * move.bend
            training = effort.steps, int(rng.integers(2**31))
            samples = Samples(move.drifted, a, move.shock, targets, move.hedge)
            fit = regress(fit, old.model, t + duration, samples, *training)
            fit = fit if old.search.has_choice else dataclasses.replace(fit, ceiling=floats(np.inf))
        rules.append(Rule(t, duration, fit))
        later = old.following(rules[-1])
        tick()
    return Rule.stacked(rules[::-1])


def _sample(
    old: Agent,
    box: Box,
    start: np.ndarray,
    effort: Effort,
    times: list[tuple[Any, Any]],
    rng: np.random.Generator,
    tick: Tick,
) -> list[tuple[States, Actions]]:
    """Sample states and actions at each decision, under the old policy with exploration.

    No path stops early.
    """
    count, search, samples = effort.samples, old.search, []
    s, is_blank = floats(np.tile(start, (count, 1))), not old.rule.fit.weights.any()
    first = old.following(Rule(*times[0], old.at(0).rule.fit))
    a = _perturbed(old, search.tries[np.zeros(count, int)], np.full((count, 1), 0.01), rng)
    first_step = first.moves(s, a, normals(old.model, rng, count, effort.substeps))
    noise_move = first_step.s - first_step.drifted
    widest = _exploration(first, start, noise_move.std(axis=0), len(times))
    scales = widest / _SCALES ** rng.random((count, 1))
    jitter = _NOISELESS_SPREAD * (box.high - box.low) * ~noise_move.any(axis=0)
    spread = s + (noise_move + jitter * rng.normal(size=s.shape)) * rng.random((count, 1))
    spread = floats(box._snapped(spread))
    s = map_rows(Partial(type(old.flows.region).fold, old.flows.region), spread, batch=BATCH)
    offset = _perturbed(old, a, scales, rng)
    for t, duration in times:
        agent = old.at(np.searchsorted(old.rule.t, t + duration / 2) - 1)
        if search.has_choice and is_blank:
            a = _perturbed(old, offset, scales, rng)
        elif search.has_choice:
            bias = (offset - search.tries[0]) * (search.box is not None) / 2
            a = _perturbed(old, agent.choices(s).policy + bias, scales, rng)
        samples.append((s, a))
        mover = old.following(Rule(t, duration, agent.rule.fit))
        s = mover.moves(s, a, normals(old.model, rng, count, effort.substeps)).s
        tick()
    return samples


def _exploration(agent: Agent, start: np.ndarray, noise: AnyArray, steps: int) -> float:
    """Return the scale of exploration, as a fraction of the box of actions.

    For discrete actions, twice the scale is the probability of taking a random action.

    In many dimensions, exploration is limited to moving the state about as far as the noise does.
    """
    tries, box = agent.search.tries, agent.search.box
    if box is None or len(tries) > 1 or not noise.any():
        return 0.5
    signs = np.random.default_rng(0).choice([-0.1, 0.1], (64, box.shape[1]))
    a, s = floats(tries[0] + signs * np.ptp(box, axis=0)), floats(np.tile(start, (64, 1)))
    steered = agent.moves(s, a, floats(np.zeros((64, 1, normals_needed(agent.model))))).drifted.std(
        axis=0
    )
    ratio = np.linalg.norm(noise) / max(float(np.linalg.norm(steered)) * steps**0.5, 1e-30)
    return min(0.1 * float(ratio), 0.5)


def _perturbed(agent: Agent, a: Actions, scales: np.ndarray, rng: np.random.Generator) -> Actions:
    tries, box = agent.search.tries, agent.search.box
    if box is None:
        return np.where(rng.random(scales.shape) < 2 * scales, rng.choice(tries, len(a)), a)
    change = floats(scales * np.ptp(box, axis=0)) * rng.standard_normal(a.shape, a.dtype)
    return (a + change).clip(*box)

"""Measure a trained network against the Bellman operator, as Lemma 4.3 and Appendix C do."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._bellman.cost import placed
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.sweep import Backups, crop, iterate, zeros
from .._devices import fetch
from .._representations.grid import Tensor
from .dqn import DQN
from .targets import Targets

_HELD_OUT = 8


@dataclasses.dataclass(frozen=True)
class Audit:
    """Each figure is a sup norm. Only `defects` covers the padding, as the bound requires."""

    defects: np.ndarray  # By layer: the block against the operator, on the layer's own input.
    errors: np.ndarray  # By layer: its output against the exact iterate.
    held_out: float  # The block against the operator, on new inputs around the iterates.
    memorised: float  # The same, for a block that would answer as on the iterate itself.


class _Trial(NamedTuple):
    learned: Array
    exact: Array
    memorised: Array


def audit(
    network: DQN, targets: Targets, rng: np.random.Generator, tick: Callable[[], object]
) -> Audit:
    measure = _whole if network._is_dense else _by_row
    defects, errors, trials = measure(network, targets, rng, tick)
    misses = [
        [_in_box(targets.plan, crop(targets.plan, x - t.exact)) for x in (t.learned, t.memorised)]
        for t in trials
    ]
    return Audit(defects, errors, *np.max(misses, axis=0).tolist())


def _by_row(
    network: DQN, targets: Targets, rng: np.random.Generator, tick: Callable[[], object]
) -> tuple[np.ndarray, np.ndarray, list[_Trial]]:
    """In the sweep a layer is measured on the rows that it settles. No others reach the output."""
    model, plan, timetable = targets.model, targets.plan, targets.plan._timetable
    there = placed(model, plan, plan)
    learned, exact = (Backups(x, model, there) for x in (network._block, Splitting()))
    (defects, errors), trials = np.zeros((2, timetable.depth)), []
    tried = rng.choice(timetable.size, min(_HELD_OUT, timetable.size), replace=False)
    v = g = placed(model, plan, learned.start(targets.terminal))
    for index in reversed(range(timetable.size)):
        row = timetable.row(index)
        v = (v if row.depth else g)[None]
        q, wanted = learned(v, row), exact(v, row)
        defects[row.depth] = np.maximum(defects[row.depth], _sup(q - wanted))
        errors[row.depth] = np.maximum(
            errors[row.depth], _in_box(plan, crop(plan, q) - targets.table[index])
        )
        if index in tried:
            bump = targets.bumps(rng, 1)
            trials.append(_Trial(learned(v + bump, row), exact(v + bump, row), wanted + bump))
        v = learned.decided(q, row.t)
        tick()
    return defects, errors, trials


def _whole(
    network: DQN, targets: Targets, rng: np.random.Generator, tick: Callable[[], object]
) -> tuple[np.ndarray, np.ndarray, list[_Trial]]:
    model, plan, depth = targets.model, targets.plan._on(), targets.plan._timetable.depth

    def bellman(q: Array) -> Array:
        return iterate(Splitting(), model, plan, q)

    (defects, errors), trials, exact = np.zeros((2, depth)), [], zeros(plan)
    tried = rng.choice(depth, min(_HELD_OUT, depth), replace=False)
    for number, (q, output) in enumerate(itertools.pairwise(network._layers(model, plan))):
        wanted, exact = bellman(q), bellman(exact)
        defects[number], errors[number] = _sup(output - wanted), _sup(crop(plan, output - exact))
        if number in tried:
            bump = targets.whole_bumps(rng, 1)[0]
            learned = network._layer(model, plan, q + bump, number)
            trials.append(_Trial(learned, bellman(q + bump), wanted + bump))
        tick()
    return defects, errors, trials


def _in_box(plan: Plan, kept: Array) -> float:
    return _sup(kept) if isinstance(plan._space, Tensor) else plan._space.largest(kept)


def _sup(x: Array) -> float:
    return float(np.abs(fetch(x)).max())

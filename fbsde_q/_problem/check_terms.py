"""Checks of jumps and interventions that need the values of their functions, not just shapes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats
from .._batching import map_rows
from .errors import ProblemError, show, show_point
from .forms import forms_of, named_terms
from .jumps import Switching, check_generator
from .marks import FEW_CELLS
from .product import Product
from .sampler import Columns, Sampler
from .sets import Box
from .terms import InterventionTerm
from .tracing import trace

_POINTS, _MOST_NUMBERS = 2**9, 2**22
# A destination may miss a member of a discrete set by this relative error, to allow for rounding.
_OFF = 1e-5
_LONGEST_CYCLE, _MOST_PATHS = 4, 2**14


def check_terms(sampler: Sampler) -> None:
    """Raise for a negative rate, a destination outside the discrete sets, or a free cycle.

    The checks run at random points of the box, which take each value of the discrete states in
    turn.
    """
    model, problem, n = sampler.model, sampler.problem, sampler.n
    if not model.terms:
        return
    points = _points(sampler)
    t, s, a = np.split(floats(points.T), [1, 1 + n], axis=1)
    t, run = t[:, 0], functools.partial(map_rows, batch=_POINTS)
    for name, given in named_terms(problem).items():
        if isinstance(given, Switching):
            function, inputs, _ = forms_of(problem)[f"{name}.generator"]
            few = (x[:FEW_CELLS] for x in (t, s, a))
            check_generator(
                f"{name}.generator", map_rows(trace(function, inputs), *few, batch=FEW_CELLS)
            )
    for jump in model.jumps:
        jump = jump.thinned(FEW_CELLS)
        kept = slice(max(_MOST_NUMBERS // len(jump.marks.values), _POINTS))
        rate, to, _ = run(jump, t[kept], s[kept], a[kept])
        for k in np.flatnonzero((rate < 0).any(axis=1))[:1]:
            total = rate[k][rate[k] < 0].sum()
            raise ProblemError(
                f"{jump.name} has the negative rate {total:.6g} at {show_point(t[k], s[k], a[k])}."
            )
        _check_destinations(problem.states, jump.name, points, to, "Make its rate 0 there.")
    for event in model.events:
        dates = floats(np.resize(event.dates, len(t)))
        _check_destinations(
            problem.states,
            event.name,
            np.vstack([dates, points[1 : 1 + n]]),
            run(event.to, dates, s)[:, None],
        )
    impulses = [x for x in model.interventions if not x.is_push]
    for impulse in impulses:
        to = np.stack([run(impulse, t, s, np.tile(c, (len(t), 1)))[0] for c in impulse.examples], 1)
        advice = f"Where a move is not allowed, make its reward {'-' * (not problem.minimize)}inf."
        _check_destinations(problem.states, impulse.name, points[: 1 + n], to, advice)
    _check_cycles(problem.states, impulses, t[:_POINTS], s[:_POINTS])
    _check_opposed([x for x in model.interventions if x.is_push], t, s)


def _points(sampler: Sampler) -> Columns:
    """Draw random points (t, s, a), and keep the feasible ones that lie in the domain."""
    states = sampler.problem.states
    members = states._members if isinstance(states, Product) else np.zeros((1, 0))
    points = sampler.draw(_POINTS * math.ceil(max(4 * len(members), _POINTS) / _POINTS), 0.3)
    discrete = [1 + i for i in range(states.dim) if i not in states._moving]
    points[discrete] = members[np.arange(points.shape[1]) % len(members)].T
    return points[:, sampler.is_feasible(points) & (sampler(points).domain > 0).all(axis=0)]


def _check_destinations(
    states: Box, name: str, points: Columns, to: np.ndarray, advice: str = ""
) -> None:
    """Raise if a destination is outside the discrete sets. `to` has shape (points, marks, n)."""
    size = np.abs([states.low, states.high]).max(axis=0)
    with np.errstate(invalid="ignore"):
        is_off = (abs(states._snapped(to) - to) > _OFF * size).any(axis=2)
    for k, mark in np.argwhere(is_off)[:1]:
        t, s, a = np.split(points[:, k], [1, 1 + states.dim])
        where = show_point(t[0], s, a) if len(a) else f"t={t[0]:.6g}, s={show(s)}"
        raise ProblemError(
            f"{name} leads from {where} to {show(to[k, mark])}, which is outside the discrete sets "
            f"of {states!r}. {advice}".strip()
        )


def _check_cycles(
    states: Box, impulses: Sequence[InterventionTerm], t: np.ndarray, s: np.ndarray
) -> None:
    """Follow chains of impulses, and raise if one comes back to a state at no cost."""
    moves = [(x, c) for x in impulses for c in x.examples]
    rng, size = np.random.default_rng(0), np.abs([states.low, states.high]).max(axis=0)
    path, earned, names = s[:, None], np.zeros((len(s), 1)), np.zeros((len(s), 0), int)
    for _ in range(1 + _LONGEST_CYCLE if moves else 0):
        pairs = rng.permutation(len(path) * len(moves))[: _MOST_PATHS if len(moves) > 1 else None]
        rows, picks = np.divmod(pairs, len(moves))
        t, path, earned, names = (
            t[rows],
            path[rows],
            earned[rows],
            np.column_stack([names[rows], picks]),
        )
        to, reward = path[:, -1].copy(), np.zeros(len(t))
        for impulse in impulses:
            own = np.array([x is impulse for x, _ in moves])[picks]
            choices = np.array([c if x is impulse else impulse.examples[0] for x, c in moves])[
                picks[own]
            ]
            to[own], reward[own] = map_rows(impulse, t[own], to[own], choices, batch=_POINTS)
        is_back = (abs(path - to[:, None]) <= _OFF * size).all(axis=2)
        with np.errstate(invalid="ignore"):
            gain = earned[:, -1:] + reward[:, None] - earned
            is_free = gain >= -_OFF * abs(np.diff(earned)).sum(axis=1, keepdims=True)
        # An impulse that leaves the state unchanged is a free cycle only if it earns a reward.
        is_free[:, -1] = reward > 0
        for k, start in np.argwhere(is_back & is_free & (~is_back[:, -1:] | (reward > 0)[:, None]))[
            :1
        ]:
            cycle = ", then ".join(moves[j][0].name for j in names[k, start:])
            raise ProblemError(
                f"From s={show(path[k, start])}, {cycle} leads back there at no cost. Such a free "
                "cycle of impulses could be taken without end. Give them a cost."
            )
        goes_on = np.isfinite(reward) & ~is_back[:, -1] & np.isfinite(to).all(axis=1)
        path = np.concatenate([path, states._snapped(to)[:, None]], axis=1)[goes_on]
        earned = np.column_stack([earned, earned[:, -1] + reward])[goes_on]
        t, names = t[goes_on], names[goes_on]


def _check_opposed(pushes: Sequence[InterventionTerm], t: np.ndarray, s: np.ndarray) -> None:
    pairs = (
        [map_rows(Partial(_pushed, x), t, s, batch=_POINTS) for x in pushes]
        if len(pushes) > 1
        else []
    )
    for (i, (d, r)), (j, (e, q)) in itertools.combinations(enumerate(pairs), 2):
        with np.errstate(all="ignore"):
            lengths = [np.linalg.norm(x, axis=1) for x in (d, e)]
            is_opposed = abs(d / lengths[0][:, None] + e / lengths[1][:, None]).max(axis=1) < _OFF
            is_free = is_opposed & (r / lengths[0] + q / lengths[1] >= 0)
        for k in np.flatnonzero(is_free)[:1]:
            raise ProblemError(
                f"At s={show(s[k])}, {pushes[j].name} undoes {pushes[i].name} at no cost. Such a "
                "free cycle could be taken without end. Give them a cost."
            )


def _pushed(push: InterventionTerm, t: Array, s: Array) -> Any:
    return push(t, s, 0 * s[:1])

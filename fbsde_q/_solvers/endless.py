"""The error from paths that never end, with no horizon and no discount.

Such a path may cost nothing, as one does that settles on the target of a regulator. A grid cannot
stay on a point or a curve between its nodes. It pays a little for ever, so it takes any way out,
and all grids agree on that wrong V. A discount makes that small cost harmless. So going on is free
wherever a discounted solve finds a value of 0, and V must be at least 0 there. `transversality`
checks the converse: that a V which is not 0 is ever paid.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .._adaptive.level import Level
from .._adaptive.loop import Run
from .._error.scope import Scope
from .._limits import Failure, Limits, OutOfTime
from .._options import Options
from .._problem.errors import show
from .._problem.model import Model, model_of
from .._problem.problem import Problem
from .._problem.sampler import BATCH, Sampler
from .._results.table import table_of
from .._survey.free_states import free_states
from .._survey.scales import Scales
from .choice import first_run
from .transversality import unearned, values_at

# The accuracy of the discounted solve, as a share of the values at stake, and the least multiple
# of it that tells the two values apart.
_ACCURACY, _APART = 1 / 64, 8


class Endless(NamedTuple):
    gain: float  # The most that never ending adds to V.
    failure: Failure


def endless(problem: Problem, model: Model, level: Level, options: Options) -> Endless | None:
    """Look for states at which `level` is wrong because the process can go on for ever."""
    if problem.horizon < math.inf or problem.average or model.discount:
        return None
    sampler = Sampler(problem, model, check_time=options.limits.check)
    if (cheap := free_states(sampler)) is None:
        return None
    try:
        found = unearned(sampler, level) if level.error <= options.eps else None
    except OutOfTime as late:
        return _unknown(Run(failure=Failure(str(late), is_late=True)))
    if found is not None:
        cause = (
            f"Simulated paths from about s={show(found[1])} do not end, though on a grid they do. "
            "Give a small discount, or end the process there with domain=."
        )
        return Endless(found[0], Failure(cause))
    return _forgone(sampler, cheap, level, options) if sampler.in_box.gross_reward.any() else None


def _forgone(sampler: Sampler, cheap: np.ndarray, level: Level, options: Options) -> Endless | None:
    """Look for states at which `level` pays more to end the process than it costs to go on."""
    problem, model = sampler.problem, sampler.model
    # A checkpoint knows a sweep by its grid, and would mistake these solves for the user's own.
    limits = dataclasses.replace(options.limits, checkpointed=Limits.checkpointed)
    options = dataclasses.replace(options, limits=limits, scope=Scope(has_q=False), block=None)
    box = problem.states
    hull = box._padded(np.minimum(box.low, cheap[0]), np.maximum(box.high, cheap[0]))
    if hull._shape != box._shape:  # The level does not reach the free state.
        problem = eqx.tree_at(lambda x: x.states, problem, hull)
        run = first_run(problem, model, options)[1]
        if run.best is None or run.failure:
            return _unknown(run)
        level, sampler = run.best, Sampler(problem, model)

    near = cheap.clip(hull.low, hull.high)
    s = np.vstack([near, sampler.draw(BATCH)[1 : 1 + sampler.n].T])
    a = problem.actions._draw(np.random.default_rng(0), len(s))
    s = s[(sampler(np.vstack([0 * s.T[:1], s.T, a.T])).domain > 0).all(0)]
    gains = -_values(sampler, level, s)
    if not (most := gains[: len(near)].max()) > level.error:
        return None

    rate = Scales.of(sampler).speed
    eps = _ACCURACY * float(min(most, sampler.in_box.gross_reward.mean() / rate))
    discounted = _with_costs(eqx.tree_at(lambda x: x.discount, problem, rate))
    solver, run = first_run(discounted, model_of(discounted), dataclasses.replace(options, eps=eps))
    if run.best is None:
        return _unknown(run)
    is_free = _values(solver.sampler, run.best, s) >= -max(eps, run.best.error)
    k = np.where(is_free, gains, 0).argmax()
    if not (is_free[k] and gains[k] > max(_APART * eps, level.error)):
        return None
    cause = (
        f"From about s={show(s[k])} the process can go on for ever at little or no cost, and a "
        "grid cannot tell which. Give a small discount, or end the process there with domain=."
    )
    return Endless(float(gains[k]), Failure(cause))


def _with_costs(problem: Problem) -> Problem:
    """Make a cost of each running gain, or a discount would let an early gain hide a late cost."""
    if (reward := problem.reward) is None:
        return problem
    cost = Partial(lambda t, s, a: -problem._sign * abs(jnp.asarray(reward(t, s, a))))
    return eqx.tree_at(lambda x: x.reward, problem, cost)


def _unknown(run: Run) -> Endless:
    assert run.failure is not None
    cause = f"The process may go on for ever at no cost, and the check failed. {run.failure.cause}"
    return Endless(math.inf, dataclasses.replace(run.failure, cause=cause))


def _values(sampler: Sampler, level: Level, s: np.ndarray) -> np.ndarray:
    return values_at(table_of(sampler.model, level.plan, level.values), sampler, s)

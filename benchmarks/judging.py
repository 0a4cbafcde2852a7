"""Solve seeded problems, and compare each reported error with the true one."""

import collections
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import fbsde_q as fq

PATIENCE = 60  # Seconds for one solve.
_SHARE = 28  # The most seeds that one process takes.


class Case(NamedTuple):
    given: dict  # The arguments of `Problem`.
    exact: Callable  # Of the time, and of states as rows.
    delta: float | None = None  # One that leaves the value as it is.
    gain: float | None = None
    covers: str = "q"
    size: float = 0.1  # eps is a share of this, or of the largest V if that is more.


class Outcome(NamedTuple):
    label: str
    converged: bool = False
    ratio: float = math.nan  # Reported over true.
    local_ratio: float = math.nan  # The least of `error_at` over the true error there.


def spread_over(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def judged(label, problem, eps, exact, s, *, asked=slice(None), more=None, **options):
    """Judge `error` at the `asked` rows of the states `s`, and `error_at` at all of them.

    `more(sol)` is the true error of anything else that eps covers.
    """
    try:
        sol = fq.solve(problem, eps, method="grid", progress=False, **options)
    except fq.Error as error:
        return Outcome(f"{label}: {error}")
    times = options.get("times") or sol.times
    misses = np.array([_miss(sol.value(t, s), exact(t, s)) for t in times]) + 1e-30
    local = np.array([sol.error_at(t, s) for t in times]) / misses
    true = max(misses[:, asked].max(), more(sol) if more else 0)
    return Outcome(label, True, float(sol.error / true), float(local.min()))


def _miss(value, exact):
    """An infinite value must be matched. Where the `exact` one is NaN, nothing is asked."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(exact) | (value == exact), 0, abs(np.asarray(value) - exact))


def outcome(kinds, seed, patience=PATIENCE):
    """Judge the `Case` that a seed draws, with or without its delta."""
    rng, kind = np.random.default_rng(seed), kinds[seed % len(kinds)]
    case = kind(rng)
    delta = case.delta if rng.random() < 0.5 else None
    problem = fq.Problem(**{"delta": delta} | case.given)
    s = problem.states._draw(rng, 1000, on_faces=0.02).astype("f").astype(float)
    least = 3e-4 if len(problem.states._moving) == 1 else 2e-3
    sizes = abs(case.exact(0, s))
    eps = spread_over(rng, least, 1e-2) * sizes.max(where=np.isfinite(sizes), initial=case.size)
    label = f"{seed} {kind.__name__}, delta={problem.delta}, eps={eps:.1e}"
    in_gain = None if case.gain is None else lambda sol: abs(sol.gain - case.gain)
    options = {"more": in_gain, "covers": case.covers, "max_seconds": patience}
    return judged(label, problem, eps, case.exact, s, **options)


def _outcomes(outcome, seeds):
    return list(map(outcome, seeds))


def main(kinds, outcome, first=0, count=1000, jobs=2):
    """Print each outcome and a table by kind. Return 1 if a reported error is too small."""
    by_kind, step = collections.defaultdict(list), len(kinds)
    # A process takes seeds of one kind, which share their compilations, until it has many.
    seeds = range(first, first + count)
    blocks = [seeds[k : k + _SHARE * step] for k in range(0, count, _SHARE * step)]
    shares = [block[k::step] for block in blocks for k in range(step)]
    with ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool:
        done = pool.map(functools.partial(_outcomes, outcome), shares)
        for share, outcomes in zip(shares, done, strict=True):
            for seed, found in zip(share, outcomes, strict=True):
                by_kind[kinds[seed % step].__name__].append(found)
                print(f"{found.label}: {found.ratio:.2f}, {found.local_ratio:.2f}", flush=True)
    by_kind["all"] = list(itertools.chain(*by_kind.values()))
    print("kind | solves | converged | least | median | least by error_at")
    print("--- | " * 5 + "---")
    for name, outcomes in by_kind.items():
        done = [x for x in outcomes if x.converged] or [Outcome("")]
        ratios = min(x.ratio for x in done), statistics.median(x.ratio for x in done)
        figures = (f"{x:.2f}" for x in (*ratios, min(x.local_ratio for x in done)))
        print(name, len(outcomes), sum(x.converged for x in done), *figures, sep=" | ")
    return int(ratios[0] < 1)

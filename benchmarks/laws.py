"""Seeded control problems with no known answer, judged by laws that any answer must obey.

    python -m benchmarks.laws [first seed] [count] [processes]

Each kind is a law. It returns the error that the solves allow, and by how much they break the law.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import stats

import fbsde_q as fq

from . import judging
from .hiding import bump
from .judging import Outcome, spread_over

S = np.linspace(-1, 1, 203)


def drawn(rng):
    """Draw a steered process with a kink, a far prize, and perhaps stopping or jumps."""
    pull, noise, growth = rng.uniform(-1.5, 0.5), rng.uniform(0.2, 0.6), rng.uniform(0, 0.3)
    cost, most, kink = spread_over(rng, 0.1, 2), rng.uniform(0.5, 3), rng.uniform(-1, 1)
    far = rng.choice([-1, 1]) * rng.uniform(2, 5)
    width, top = rng.uniform(0.1, 0.5), spread_over(rng, 1, 10)

    def payoff(s):
        return top * bump(s[0], far, width, jnp) - abs(s[0] - kink)

    given = {
        "drift": lambda t, s, a: pull * s + a,
        "diffusion": lambda t, s, a: noise * jnp.sqrt(1 + growth * s**2),
        "reward": lambda t, s, a: -cost * a[0] ** 2,
        "terminal": payoff,
        "states": fq.Box([-1], [1]),
        "actions": fq.Box([-most], [most]),
        "horizon": 1,
        "discount": 0.1,
        "delta": [0.25, None][rng.integers(2)],
    }
    extras = [
        {},
        {"stopping": lambda t, s: payoff(s) - 0.2},
        {"jumps": [fq.Jump(0.5, lambda t, s, a, z: s + z, marks=stats.norm(0, abs(far) / 3))]},
        {
            "reward": lambda t, s, a: payoff(s) - cost * a[0] ** 2,
            "horizon": math.inf,
            "discount": 1.0,
        },
    ]
    return given | extras[rng.integers(len(extras))]


def a_larger_box_changes_nothing(given, solve):
    small, large = solve(given), solve(given | {"states": fq.Box([-8], [8])})
    return small.error + large.error, abs(small.value(0, S) - large.value(0, S)).max()


def continuous_control_is_worth_more(given, solve):
    free, held = solve(given | {"delta": None}), solve(given | {"delta": 1 / 7})
    return free.error + held.error, (held.value(0, S) - free.value(0, S)).max()


def the_policy_earns_the_value(given, solve):
    """The policy loses at most twice the error at each decision, of which 4.5 count at most."""
    sol = solve(given | {"delta": 0.25})
    paths = sol.simulate(np.array([-1.0, 0.3, 1.0]), paths=20_000)
    gap = abs(paths.mean - sol.value(0, [-1.0, 0.3, 1.0])) - 5 * paths.stderr
    return 10 * sol.error, gap.max()


KINDS = a_larger_box_changes_nothing, continuous_control_is_worth_more, the_policy_earns_the_value


def _outcome(kinds, seed, patience=judging.PATIENCE):
    rng, kind = np.random.default_rng(seed), kinds[seed % len(kinds)]
    given, eps = drawn(rng), spread_over(rng, 3e-3, 3e-2)
    label = f"{seed} {kind.__name__}, delta={given['delta']}, eps={eps:.1e}"

    def solve(given):
        options = {"method": "grid", "covers": "value", "progress": False}
        return fq.solve(fq.Problem(**given), eps, max_seconds=patience, **options)

    try:
        allowed, breach = map(float, kind(given, solve))
    except fq.Error as error:
        return Outcome(f"{label}: {error}")
    ratio = allowed / max(breach, allowed / 1e3)
    return Outcome(label, True, ratio, ratio)


outcome = functools.partial(_outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

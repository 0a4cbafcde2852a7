"""Seeded problems whose value has a slow tail, toward infinity or toward zero.

    python -m benchmarks.tails [first seed] [count] [processes]

They have one state, and closed forms. They are judged as in `generated`.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import stats

import fbsde_q as fq

from . import judging
from .judging import Case, spread_over


def _prices(rng):
    low = spread_over(rng, 0.1, 100)
    return fq.Box([low], [low * rng.uniform(1.5, 5)])


def slow_power(rng):
    """A dividend that is a power of a price. Its mean may grow almost as fast as the discount."""
    growth, noise = rng.uniform(-0.05, 0.06), rng.uniform(0.1, 0.35)
    power, gap = rng.choice([-1, 1]) * rng.uniform(0.3, 2), spread_over(rng, 0.01, 0.1)
    rise = power * growth + power * (power - 1) * noise**2 / 2
    p, discount = jnp.array([growth, noise, power]), max(rise, 0) + gap
    given = {
        "drift": lambda t, s, a: p[0] * s,
        "diffusion": lambda t, s, a: p[1] * s,
        "reward": lambda t, s, a: s[0] ** p[2],
        "discount": discount,
        "states": _prices(rng),
        "horizon": math.inf,
    }
    return Case(given, lambda t, s: s[:, 0] ** power / (discount - rise), 1.0)


def log_saver(rng):
    """A saver with logarithmic utility, whose wealth may dwindle or grow without end."""
    growth, noise, rate = rng.uniform(-0.05, 0.12), rng.uniform(0, 0.4), spread_over(rng, 0.02, 0.2)
    p = jnp.array([growth, noise])
    given = {
        "drift": lambda t, s, a: (p[0] - a) * s,
        "diffusion": lambda t, s, a: p[1] * s,
        "reward": lambda t, s, a: jnp.log(a[0] * s[0]),
        "discount": rate,
        "states": _prices(rng),
        "actions": fq.Box([0.005], [0.5]),
        "horizon": math.inf,
    }
    rest = (growth - rate - noise**2 / 2) / rate**2
    return Case(given, lambda t, s: np.log(rate * s[:, 0]) / rate + rest, 1.0, covers="value")


def long_bond(rng):
    """Vasicek's bond. The paths on which the rate falls far below zero make much of its price."""
    pull, mean, noise = spread_over(rng, 0.03, 1), rng.uniform(0, 0.06), rng.uniform(0.005, 0.025)
    p, horizon = jnp.array([pull, mean, noise]), float(rng.integers(5, 41))

    def exact(t, s):
        b = -math.expm1(-pull * (horizon - t)) / pull
        a = (mean - noise**2 / (2 * pull**2)) * (b - horizon + t) - (noise * b) ** 2 / (4 * pull)
        return np.exp(a - b * s[:, 0])

    given = {
        "drift": lambda t, s, a: p[0] * (p[1] - s),
        "diffusion": lambda t, s, a: p[2:],
        "discount": lambda t, s, a: s[0],
        "terminal": 1.0,
        "states": fq.Box([0], [0.08]),
        "horizon": horizon,
    }
    return Case(given, exact, horizon / 8)


def large_claims(rng):
    """The mean of a sum of Pareto claims, which may have no variance."""
    index, rate = rng.uniform(1.4, 3), spread_over(rng, 0.1, 2)
    claims = fq.Jump(rate, lambda t, s, a, z: s + z, marks=stats.pareto(index))
    given = {"diffusion": 0.2, "terminal": lambda s: s[0], "jumps": [claims]}
    given |= {"states": fq.Box([0], [spread_over(rng, 1, 20)]), "horizon": 1}
    return Case(given, lambda t, s: s[:, 0] + rate * (1 - t) * index / (index - 1), 0.25)


KINDS = slow_power, log_saver, long_bond, large_claims
outcome = functools.partial(judging.outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

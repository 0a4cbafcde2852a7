"""Seeded problems with a delta, whose value is rough at a face of the box or because of one.

    python -m benchmarks.faces [first seed] [count] [processes]

The tolerances are loose too, as a first grid must then be judged rightly.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import fbsde_q as fq

from . import judging
from .judging import Case, spread_over

_POINTS = np.append(np.linspace(0, 2, 4001), np.geomspace(1e-5, 0.1, 200)).astype("f").astype(float)


def _from_zero(face):
    return fq.Box([0], [2], [(face, "open")])


def queue(rng):
    """A Brownian motion drifts into a reflecting face. Its payoff has a step or a kink nearby."""
    noise, strike = spread_over(rng, 0.3, 2.5), spread_over(rng, 0.01, 0.3)
    p, is_step = jnp.array([-noise * rng.uniform(0.3, 2.5), noise, strike]), rng.random() < 0.5
    x, weights = special.roots_legendre(32)

    def above(level, s, time):
        mean, spread = float(p[0]) * time, noise * math.sqrt(time)
        mirrored = np.exp(2 * float(p[0]) * level / noise**2)
        ways = (s + mean - level) / spread, -(s + mean + level) / spread
        return special.ndtr(ways[0]) + mirrored * special.ndtr(ways[1])

    def exact(t, s):
        if is_step:
            return above(strike, s[:, 0], 1 - t)
        return 1 - above(strike * (x + 1) / 2, s, 1 - t) @ weights / 2

    given = {
        "drift": lambda t, s, a: p[:1],
        "diffusion": lambda t, s, a: p[1],
        "terminal": lambda s: s[0] > p[2] if is_step else jnp.maximum(1 - s[0] / p[2], 0),
        "states": _from_zero("reflect"),
        "horizon": 1,
    }
    return Case(given, exact, 1 / rng.integers(1, 4))


def power_at_zero(rng):
    """A concave power of a price, on a box that starts at zero."""
    growth, noise, power = rng.uniform(0, 0.2), spread_over(rng, 0.05, 0.6), rng.uniform(0.6, 0.95)
    p, horizon = jnp.array([growth, noise, power]), float(rng.choice([1, 5]))
    rise = power * growth + power * (power - 1) * noise**2 / 2
    given = {
        "drift": lambda t, s, a: p[0] * s,
        "diffusion": lambda t, s, a: p[1] * s,
        "terminal": lambda s: s[0] ** p[2],
        "states": fq.Box([0], [2]),
        "horizon": horizon,
    }
    delta = horizon / rng.choice([1, 2, 4, 10])
    return Case(given, lambda t, s: s[:, 0] ** power * math.exp(rise * (horizon - t)), delta)


def drained(rng):
    """A tank pays until it is empty. No noise smooths the kink where it just lasts until T."""
    leak, flow, rate = spread_over(rng, 0.1, 2), spread_over(rng, 0.05, 2), spread_over(rng, 0.1, 2)
    p = jnp.array([leak, flow])

    def exact(t, s):
        life = np.minimum(2 - t, np.log1p(leak * s[:, 0] / flow) / leak)
        return -np.expm1(-rate * life) / rate

    given = {
        "drift": lambda t, s, a: -p[0] * s - p[1],
        "reward": 1.0,
        "discount": rate,
        "states": _from_zero("absorb"),
        "horizon": 2,
    }
    return Case(given, exact, spread_over(rng, 0.25, 2))


def first_passage(rng):
    """The chance of an exit before T. The drift may outrun the noise toward the face."""
    drift, noise, horizon = rng.uniform(-2, 0.5), spread_over(rng, 0.1, 1), spread_over(rng, 1, 5)
    p = jnp.array([drift, noise])

    def exact(t, s):
        x, mean, spread = s[:, 0], drift * (horizon - t), noise * math.sqrt(horizon - t)
        back = special.log_ndtr((mean - x) / spread) - 2 * drift * x / noise**2
        return special.ndtr(-(x + mean) / spread) + np.exp(back)

    given = {
        "drift": lambda t, s, a: p[:1],
        "diffusion": lambda t, s, a: p[1],
        "exit_value": 1.0,
        "states": _from_zero("absorb"),
        "horizon": horizon,
    }
    return Case(given, exact, horizon / rng.choice([1, 2, 4, 10]))


def variance_call(rng):
    """A call on a square-root process, which may reach zero. Its law is a noncentral chi-square."""
    pull, mean, noise = spread_over(rng, 0.5, 5), rng.uniform(0.3, 0.8), rng.uniform(0.7, 2.5)
    strike, degrees = mean * rng.uniform(0.5, 2), 4 * pull * mean / noise**2
    p = jnp.array([pull, mean, noise, strike])

    def exact(t, s):
        unit = -(noise**2) * math.expm1(-pull * (1 - t)) / (4 * pull)
        centre = np.maximum(s[:, 0], 1e-12) * math.exp(-pull * (1 - t)) / unit
        above = [stats.ncx2.sf(strike / unit, degrees + k, centre) for k in (0, 2, 4)]
        return unit * (degrees * above[1] + centre * above[2]) - strike * above[0]

    given = {
        "drift": lambda t, s, a: p[0] * (p[1] - s),
        "diffusion": lambda t, s, a: p[2] * jnp.sqrt(s),
        "terminal": lambda s: jnp.maximum(s[0] - p[3], 0),
        "states": fq.Box([0], [2]),
        "horizon": 1,
    }
    return Case(given, exact, 1 / rng.choice([1, 2, 4]))


KINDS = queue, power_at_zero, drained, first_passage, variance_call


def _outcome(kinds, seed, patience=judging.PATIENCE):
    rng, kind = np.random.default_rng(seed), kinds[seed % len(kinds)]
    case, s = kind(rng), _POINTS[:, None]
    problem = fq.Problem(**case.given, delta=case.delta)
    eps = spread_over(rng, 3e-3 * (3 if kind is queue else 1), 0.1) * max(
        abs(case.exact(0, s)).max(), case.size
    )
    label = f"{seed} {kind.__name__}, delta={case.delta:.3g}, eps={eps:.1e}"
    return judging.judged(label, problem, eps, case.exact, s, max_seconds=patience)


outcome = functools.partial(_outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

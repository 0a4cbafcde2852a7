"""Seeded problems with little or no noise, in which the drift or a jump moves a narrow peak.

    python -m benchmarks.transport [first seed] [count] [processes]

They have a delta, and loose tolerances too. The value is judged along the peak's own path.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import fbsde_q as fq

from . import judging
from .judging import spread_over

_ACROSS = np.linspace(-4, 4, 161)  # Places across a peak, in its own widths.


def _bump(x, centre, width, variance=0.0, xp=np):
    """Return the mean of a bell of height 1, under normal noise of that `variance`."""
    total = width**2 + variance
    return width / total**0.5 * xp.exp(-((x - centre) ** 2) / (2 * total))


def carried(rng):
    """A narrow peak of the payoff moves at a constant speed."""
    speed, centre = rng.uniform(0.1, 1.2), rng.uniform(0.05, 0.95)
    width, noise = spread_over(rng, 5e-4, 2e-2), rng.choice([0, spread_over(rng, 3e-4, 3e-2)])
    centre += speed  # It is in the box at time 0, and may start outside.
    p = jnp.array([speed, centre, width])
    given = {
        "drift": lambda t, s, a: p[:1],
        "diffusion": noise,
        "terminal": lambda s: _bump(s[0], p[1], p[2], xp=jnp),
        "states": fq.Box([0], [1]),
    }

    def exact(left, s):
        return _bump(s + speed * left, centre, width, noise**2 * left)

    return given, exact, lambda left: centre - speed * left + width * _ACROSS


def epidemic(rng):
    """The share infected grows logistically, and the payoff peaks where half are infected."""
    p = jnp.array([rate := rng.uniform(3, 14)])
    given = {
        "drift": lambda t, s, a: p * s * (1 - s),
        "terminal": lambda s: 4 * s[0] * (1 - s[0]),
        "states": fq.Box([0], [1]),
    }

    def exact(left, s):
        share = special.expit(special.logit(s) + rate * left)
        return 4 * share * (1 - share)

    return given, exact, lambda left: special.expit(2 * _ACROSS - rate * left)


def balanced(rng):
    """An unstable state pays only if it stays near its equilibrium."""
    rate, centre, noise = rng.uniform(2, 7), rng.uniform(-0.5, 0.5), rng.choice([0, 1e-3])
    p = jnp.array([rate, centre])
    given = {
        "drift": lambda t, s, a: p[0] * (s - p[1]),
        "diffusion": noise,
        "terminal": lambda s: _bump(s[0], p[1], 0.3, xp=jnp),
        "states": fq.Box([-1], [1]),
    }

    def exact(left, s):
        variance = noise**2 * math.expm1(2 * rate * left) / (2 * rate)
        return _bump((s - centre) * math.exp(rate * left), 0, 0.3, variance)

    return given, exact, lambda left: centre + 0.3 * _ACROSS * math.exp(-rate * left)


def copied(rng):
    """Jumps of one size make copies of a narrow peak."""
    size, rate, centre = rng.uniform(0.15, 0.4), rng.uniform(0.3, 2), rng.uniform(0.75, 0.95)
    p, counts = jnp.array([size, rate, centre, width := spread_over(rng, 5e-4, 1e-2)]), np.arange(7)
    given = {
        "jumps": [fq.Jump(lambda t, s, a: p[1], lambda t, s, a: s + p[0])],
        "terminal": lambda s: _bump(s[0], p[2], p[3], xp=jnp),
        "states": fq.Box([0], [1]),
    }

    def exact(left, s):
        copies = _bump(s + size * counts[:, None], centre, width)
        return stats.poisson.pmf(counts, rate * left) @ copies

    places = (centre - size * counts[:, None] + width * _ACROSS[::4]).ravel()
    return given, exact, lambda left: places


KINDS = carried, epidemic, balanced, copied


def _outcome(kinds, seed, patience=judging.PATIENCE):
    rng, kind = np.random.default_rng(seed), kinds[seed % len(kinds)]
    given, exact, near = kind(rng)
    problem = fq.Problem(**given, horizon=1, delta=1 / rng.choice([1, 2, 4, 10, 40]))
    eps, box = spread_over(rng, 3e-3, 0.5), problem.states
    s = np.union1d([near(k / 40) for k in range(1, 41)], np.linspace(box.low, box.high, 1001))
    s = s.clip(box.low, box.high).astype("f").astype(float)[:, None]
    options = {"times": [0.0] if rng.random() < 0.5 else None, "max_seconds": patience}
    label = f"{seed} {kind.__name__}, delta={problem.delta:.3g}, eps={eps:.1e}"
    return judging.judged(label, problem, eps, lambda t, s: exact(1 - t, s[:, 0]), s, **options)


outcome = functools.partial(_outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

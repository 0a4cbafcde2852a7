"""Seeded problems whose value comes from far outside the box, or from between any nodes.

    python -m benchmarks.unseen [first seed] [count] [processes]

They have one or two states, and closed forms. They are judged as in `generated`.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import fbsde_q as fq

from . import judging
from .held import hinge
from .hiding import bump, mean_bump
from .judging import Case, spread_over

UNIT, SQUARE = fq.Box([-1], [1]), fq.Box([-1, -1], [1, 1])


def never_returns(rng):
    """The chance of ruin, with no discount, when the drift may carry the process away for ever."""
    drift, noise = spread_over(rng, 0.03, 1), spread_over(rng, 0.3, 2)
    given = {
        "drift": jnp.array([drift]),
        "diffusion": jnp.array([noise]),
        "exit_value": 1.0,
        "states": fq.Box([0], [spread_over(rng, 0.5, 5)], [("absorb", "open")]),
        "horizon": math.inf,
    }
    return Case(given, lambda t, s: np.exp(-2 * drift * s[:, 0] / noise**2), 0.25)


def pushed_far(rng):
    """A prize many widths away, which may or may not be worth the cost of pushing there."""
    start, length = 1 + spread_over(rng, 2, 100), spread_over(rng, 0.1, 3)
    top, way = (start + length) * rng.uniform(0.9, 1.3), rng.choice([-1.0, 1.0])
    p = jnp.array([way, start, length, top])
    given = {
        "diffusion": 0.2,
        "terminal": lambda s: p[3] * jnp.clip((p[0] * s[0] - p[1]) / p[2], 0, 1),
        "interventions": [fq.Push(direction=p[:1], reward=-1.0)],
        "states": UNIT,
        "horizon": 1,
    }
    net = top - start - length
    return Case(given, lambda t, s: hinge(way * s[:, 0] + net, 0.2 * math.sqrt(1 - t)))


def steered_far(rng):
    """The same with a quadratic cost, by the Cole-Hopf transform. The prize is a smooth peak."""
    centre, noise = 1 + spread_over(rng, 1, 10), spread_over(rng, 0.3, 1)
    width, top = centre * rng.uniform(0.03, 0.2), (centre - 1) ** 2 / 2 * rng.uniform(0.9, 1.6)
    p, y = jnp.array([centre, width, top, noise]), np.linspace(-8, 2 * centre + 8, 20_001)
    given = {
        "drift": lambda t, s, a: a,
        "diffusion": lambda t, s, a: p[3:],
        "reward": lambda t, s, a: -(a[0] ** 2) / 2,
        "terminal": lambda s: p[2] * bump(s[0], p[0], p[1], jnp),
        "states": UNIT,
        "actions": fq.Box([-math.inf], [math.inf]),
        "horizon": 1,
    }

    def exact(t, s):
        logs = stats.norm.logpdf(y, s, noise * math.sqrt(1 - t)) + math.log(y[1] - y[0])
        return noise**2 * special.logsumexp(logs + top * bump(y, centre, width) / noise**2, axis=1)

    return Case(given, exact)


def coupled(rng):
    """The first state reaches its strike only once the second has left the box."""
    pull, noise, z = rng.uniform(1, 3), rng.uniform(0.2, 0.5), rng.uniform(1, 2.5)

    def spread(t):
        return math.sqrt(noise**2 * (1 - t) + pull**2 * (1 - t) ** 3 / 3)

    strike = 0.5 + 0.1 * pull + z * spread(0)
    p = jnp.array([pull, noise, strike])
    given = {
        "drift": lambda t, s, a: jnp.array([p[0] * s[1], 0]),
        "diffusion": lambda t, s, a: jnp.diag(jnp.array([p[1], 1])),
        "terminal": lambda s: jnp.maximum(s[0] - p[2], 0),
        "states": fq.Box([-0.5, -0.1], [0.5, 0.1]),
        "horizon": 1,
    }
    return Case(given, lambda t, s: hinge(s @ [1, pull * (1 - t)] - strike, spread(t)), 0.25)


def heavy_tails(rng):
    """Student's marks, with a variance that only just exists."""
    freedom, scale = rng.uniform(2.6, 5), spread_over(rng, 0.02, 0.3)
    jump = fq.Jump(rate=1.0, to=lambda t, s, a, z: s + z, marks=stats.t(freedom, scale=scale))
    given = {"diffusion": 0.3, "terminal": lambda s: s @ s, "jumps": [jump]}
    variance = 0.09 + scale**2 * freedom / (freedom - 2)
    given |= {"states": UNIT, "horizon": 1}
    return Case(given, lambda t, s: s[:, 0] ** 2 + variance * (1 - t), 0.25)


def odd_dates(rng):
    """Stopping pays a bonus for a moment on some dates, which no constant in the code names."""
    turns, shift, phase = rng.integers(3, 13) + 0.3, rng.uniform(0.1, 0.9), rng.uniform(0, 6)
    p, way = jnp.array([turns, shift, spread_over(rng, 2e-5, 1e-3), phase]), rng.integers(3)
    dates = (np.arange(turns + 1) + shift) / turns

    def is_due(t):
        x = p[0] * t - p[1]
        return [abs(x - jnp.round(x)), (x + p[2] / 2) % 1, abs(jnp.sin(jnp.pi * x))][way] < p[2]

    def exact(t, s):
        return s[:, 0] + (1 + np.sin(phase + dates))[(t <= dates) & (dates < 1)].max(initial=0)

    def stopping(t, s):
        date = (jnp.round(p[0] * t - p[1]) + p[1]) / p[0]
        return s[0] + jnp.where(is_due(t), 1 + jnp.sin(p[3] + date), 0)

    given = {"diffusion": 0.3, "terminal": lambda s: s[0], "stopping": stopping}
    return Case(given | {"states": UNIT, "horizon": 1}, exact)


def thin_wall(rng):
    """The time to leave a strip, which a thin wall divides."""
    n, centre, half = rng.integers(1, 3), rng.uniform(-0.6, 0.6), spread_over(rng, 1e-4, 1e-2)
    axis, p = rng.integers(n), jnp.array([centre, half])

    def exact(t, s):
        x = s[:, axis]
        rooms = (-0.9, centre - half), (centre + half, 0.9)
        return sum(np.maximum((x - low) * (high - x), 0) for low, high in rooms)

    given = {
        "diffusion": np.eye(n),
        "reward": 1.0,
        "domain": lambda s: jnp.minimum(0.9 - abs(s[axis]), abs(s[axis] - p[0]) - p[1]),
        "states": fq.Box([-1] * n, [1] * n),
        "horizon": math.inf,
    }
    return Case(given, exact)


def spike(rng):
    """A narrow peak of the terminal reward in two states, on top of a slope."""
    centre, width = rng.uniform(-1.2, 1.2, 2), spread_over(rng, 2e-3, 3e-2)
    p, height = jnp.array([*centre, width]), (0.2 / width) ** 2

    def terminal(s):
        return s[0] + (0.2 / p[2]) ** 2 * jnp.exp(-((s - p[:2]) ** 2).sum() / (2 * p[2] ** 2))

    def exact(t, s):
        return s[:, 0] + height * mean_bump(s, 0.25 * (1 - t), centre, width).prod(axis=1)

    given = {"diffusion": 0.5 * np.eye(2), "terminal": terminal, "states": SQUARE, "horizon": 1}
    return Case(given, exact, 0.25)


KINDS = never_returns, pushed_far, steered_far, coupled, heavy_tails, odd_dates, thin_wall, spike
outcome = functools.partial(judging.outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

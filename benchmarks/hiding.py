"""Seeded problems that hide something in time, in one state or in the actions, with exact values.

    python -m benchmarks.hiding [first seed] [count] [processes]

The process is Gaussian or a square root, and the actions change only the reward, so V and Q follow
by quadrature. The seed also draws `covers`, `where` and the representation.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import fbsde_q as fq

from . import held, judging
from .awkward import UNIT, plain
from .judging import spread_over

_POINTS = 201


class Case(NamedTuple):
    given: dict  # The arguments of `Problem`.
    exact: Callable
    is_smooth: bool = False
    regret: Callable | None = None  # The rate at which an action earns less than the best.


def bump(x, centre, width, xp=np):
    return xp.exp(-(((x - centre) / width) ** 2) / 2)


def mean_bump(mean, variance, centre, width):
    spread = np.sqrt(variance + width**2)
    return width / spread * bump(mean, centre, spread)


def steady(rate, **given):
    """With an action that earns at best `rate`."""
    gain = given.pop("gain")
    given["reward"] = lambda t, s, a: gain(a) - s[0] ** 2
    exact = lambda t, s: (1 - t) * rate - held.squares(1 - t, s)  # noqa: E731
    return Case(given, exact, "feasible" not in given, lambda a: rate - gain(a))


def event(rng):
    """A brief pulse, and a season that fits into every decision."""
    date, width, turns = rng.uniform(0.1, 0.9), spread_over(rng, 2e-3, 3e-2), 4 * rng.integers(1, 5)
    p = jnp.array([date, width, 2 * math.pi * turns])

    def exact(t, s):
        pulse = special.ndtr((1 - date) / width) - special.ndtr((t - date) / width)
        season = -math.sin(2 * math.pi * turns * t) / (2 * math.pi * turns)
        return math.sqrt(2 * math.pi) * pulse + season - held.squares(1 - t, s)

    def reward(t, s, a):
        return bump(t, p[0], p[1], jnp) / p[1] + jnp.cos(p[2] * t) - s**2

    return Case({"reward": reward}, exact, True)


def far_reward(rng):
    """A fast drift carries the state through it."""
    speed = spread_over(rng, 5, 30) * rng.choice([-1, 1])
    centre, width = speed * rng.uniform(0.3, 0.9), abs(speed) * spread_over(rng, 4e-3, 4e-2)
    p = jnp.array([speed, centre, width, abs(speed) / width])
    nodes, weights = special.roots_legendre(2000)

    def exact(t, s):
        u = (1 - t) * (nodes[:, None] + 1) / 2
        found = weights @ mean_bump(s + speed * u, 0.04 * u, centre, width)
        return abs(speed) / width * (1 - t) / 2 * found

    reward = lambda t, s, a: p[3] * bump(s, p[1], p[2], jnp)  # noqa: E731
    return Case({"drift": lambda t, s, a: p[:1], "reward": reward}, exact)


def rare_reward(rng):
    """A prize or a loss many deviations away, on top of an ordinary payoff."""
    z, side, sign = rng.uniform(3, 5.5), *rng.choice([-1, 1], 2)
    strike, size = 1 + 0.2 * z, sign / held.hinge(-0.2 * z, 0.2)
    p = jnp.array([side, strike, size])

    def exact(t, s):
        prize = size * held.hinge(side * s - strike, 0.2 * math.sqrt(1 - t))
        return prize + np.cos(s) * math.exp(-0.02 * (1 - t))

    return Case({"terminal": lambda s: p[2] * jnp.maximum(p[0] * s - p[1], 0) + jnp.cos(s)}, exact)


def kinks(rng):
    """A kink and a small jump, under a drift that may outweigh the noise."""
    kink, step, drift = rng.uniform(-1, 1, 3)
    height, noise = spread_over(rng, 1e-2, 1), spread_over(rng, 0.05, 0.5)
    p = jnp.array([kink, step, height, drift, noise])

    def exact(t, s):
        mean, spread = s + drift * (1 - t), noise * math.sqrt(1 - t)
        return held.hinge(mean - kink, spread) + height * special.ndtr((mean - step) / spread)

    given = {"drift": lambda t, s, a: p[3:4], "diffusion": lambda t, s, a: p[4:]}
    return Case(given | {"terminal": lambda s: jnp.maximum(s - p[0], 0) + p[2] * (s > p[1])}, exact)


def ridge(rng):
    """A steep quadratic in two or three actions, whose top may lie outside their box."""
    m = rng.choice([2, 2, 3])
    root = (
        np.geomspace(1, spread_over(rng, 3, 15), m)[:, None]
        * np.linalg.qr(rng.normal(size=(m, m)))[0]
    )
    top, p = rng.uniform(-1.3, 1.3, m), jnp.asarray(root)
    best, aim = -2 * optimize.lsq_linear(root, root @ top, (-1, 1), "bvls").cost, jnp.asarray(top)
    actions = fq.Box([-1] * m, [1] * m)
    return steady(best, gain=lambda a: -((p * (a - aim)).sum(axis=1) ** 2).sum(), actions=actions)


def thin_set(rng):
    """The best actions are at the tip of a thin wedge, which points in any direction."""
    angle, opening, tip = (
        rng.uniform(0, 2 * math.pi),
        spread_over(rng, 0.02, 0.3),
        rng.uniform(0.2, 0.9),
    )
    way, across = np.array(
        [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    )
    gains = way + rng.uniform(-1, 1) * across
    p = jnp.array([way, across / opening, gains, [tip, 0]])

    def feasible(t, s, a):
        return (p[0] * a).sum() + abs((p[1] * a).sum()) <= p[3, 0]

    return steady(tip, gain=lambda a: (p[2] * a).sum(), feasible=feasible, actions=held.SQUARE)


def narrow_peak(rng):
    centre, width = rng.uniform(-0.9, 0.9), spread_over(rng, 0.01, 0.1)
    a, p = centre + width * np.linspace(-1, 1, 20001), jnp.array([centre, width])
    best = (1.5 * bump(a, centre, width) - a**2).max()
    return steady(best, gain=lambda a: 1.5 * bump(a[0], p[0], p[1], jnp) - a[0] ** 2, actions=UNIT)


def long_wait(rng):
    """Mean reversion makes the reward rare, and a small discount makes it count."""
    rate, z = spread_over(rng, 2e-3, 5e-2), rng.uniform(2.5, 4)
    noise, p = 2**0.5, jnp.array([z, rate])
    given = {
        "drift": lambda t, s, a: -s,
        "diffusion": noise,
        "reward": lambda t, s, a: jax.nn.sigmoid(6 * (s - p[0])),
        "discount": rate,
        "horizon": math.inf,
    }
    reward = lambda x: special.expit(6 * (x - z))  # noqa: E731
    return Case(given, held.perpetual_value(np.negative, noise, reward, rate, -9, 9, 40_001))


def sticky_rate(rng):
    """The noise fades at a face, with or without Feller's condition."""
    drawn = spread_over(rng, 0.1, 1), rng.uniform(0.02, 0.1), rng.uniform(0.1, 0.6)
    problem, exact = held.sticky_rate(*jnp.array(drawn), 1)[0], held.sticky_rate(*drawn, 1)[2]
    names = "drift", "diffusion", "terminal", "discount", "states"
    return Case({name: getattr(problem, name) for name in names}, exact)


KINDS = event, far_reward, rare_reward, kinks, ridge, thin_set, narrow_peak, long_wait, sticky_rate


def _outcome(kinds, seed, patience=judging.PATIENCE):
    rng, kind = np.random.default_rng(seed), kinds[seed % len(kinds)]
    case, delta = kind(rng), [0.5, 0.25, 0.125, None][rng.integers(4)]
    problem, options = plain(**case.given, delta=delta), {"covers": ["q", "value"][rng.integers(2)]}
    (low,), (high,) = problem.states.low, problem.states.high
    s, asked = np.append(rng.uniform(low, high, _POINTS), [low, high]), slice(None)
    if case.is_smooth and delta and rng.random() < 0.3:
        options["representation"] = [fq.Chebyshev(), fq.SparseGrid()][rng.integers(2)]
    elif rng.random() < 0.3:
        options["where"] = s[asked := slice(3)]
    eps = spread_over(rng, 3e-4, 1e-2) * max(abs(case.exact(0, s)).max(), 0.1)
    label = f"{seed} {kind.__name__}, delta={delta}, eps={eps:.1e}, {options}"

    def in_q(sol):
        a = problem.actions._draw(rng, 10 * _POINTS, on_faces=0.05).astype("f")
        with jax.enable_x64():
            regrets = np.asarray(jax.vmap(case.regret)(a.astype(float)))
        return abs(np.asarray(sol.q(0, s[0], a)) - (case.exact(0, s[0]) - delta * regrets)).max()

    has_q = case.regret and delta and options["covers"] == "q" and problem.feasible is None
    options |= {"asked": asked, "more": in_q if has_q else None, "max_seconds": patience}
    return judging.judged(label, problem, eps, case.exact, s, **options)


outcome = functools.partial(_outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

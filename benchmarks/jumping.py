"""Seeded problems with jumps, regimes, interventions, constraints, a domain or an average.

    python -m benchmarks.jumping [first seed] [count] [processes]

Each has a closed form, or a small dense solve with no grid. They are judged as in `generated`.
"""

import functools
import math
import sys

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize, special, stats

import fbsde_q as fq

from . import judging
from .judging import Case, spread_over


def regimes(rng):
    """A wave, under a drift and a noise that switch fast or slowly, and jumps of some law."""
    rates = rng.uniform(0, 1, (3, 3)) * spread_over(rng, 0.1, 10)
    rates -= np.diag(rates.sum(axis=1))
    drifts, noises = rng.uniform(-1, 1, 3), rng.uniform(0.1, 0.6, 3)
    wave, often, size = rng.uniform(1, 4), spread_over(rng, 0.1, 5), spread_over(rng, 0.05, 1)
    marks, transform = [
        (stats.norm(size, size), lambda u: np.exp(1j * u - u**2 / 2)),
        (stats.laplace(0, size), lambda u: 1 / (1 + u**2)),
        (stats.expon(0, size), lambda u: 1 / (1 - 1j * u)),
        (stats.uniform(0, size), lambda u: np.expm1(1j * u) / (1j * u)),
    ][rng.integers(4)]
    own = 1j * wave * drifts - (wave * noises) ** 2 / 2 + often * (transform(wave * size) - 1)
    b, sigma, w = map(jnp.array, (drifts, noises, wave))
    given = {
        "drift": lambda t, s, a: b[s[1].astype(int)],
        "diffusion": lambda t, s, a: sigma[s[1].astype(int)],
        "terminal": lambda s: jnp.cos(w * s[0]),
        "jumps": [
            fq.Switching(1, rates),
            fq.Jump(often, lambda t, s, a, z: s.at[0].add(z), marks=marks),
        ],
        "states": [fq.Box([-1], [1]), fq.Discrete([0, 1, 2])],
        "horizon": 1,
    }

    def exact(t, s):
        factors = linalg.expm((1 - t) * (rates + np.diag(own))).sum(axis=1)
        return (factors[s[:, 1].astype(int)] * np.exp(1j * wave * s[:, 0])).real

    return Case(given, exact, 0.25)


def _call(distance, deviation):
    d = distance / np.maximum(deviation, 1e-300)
    return distance * special.ndtr(d) + deviation * stats.norm.pdf(d)


def far_strike(rng):
    """A call that may be in reach of rare jumps alone."""
    noise, often, size = rng.uniform(0.05, 0.3), spread_over(rng, 0.01, 2), spread_over(rng, 0.3, 5)
    strike, counts = rng.uniform(0, 1 + size), np.arange(30)[:, None]
    k = jnp.array(strike)
    given = {
        "diffusion": noise,
        "terminal": lambda s: jnp.maximum(s - k, 0),
        "jumps": [fq.Jump(often, lambda t, s, a, z: s + z, marks=stats.norm(size, size / 5))],
        "states": fq.Box([-1], [1]),
        "horizon": 1,
    }

    def exact(t, s):
        deviations = np.sqrt(noise**2 * (1 - t) + counts * (size / 5) ** 2)
        values = _call(s[:, 0] + counts * size - strike, deviations)
        return (stats.poisson(often * (1 - t)).pmf(counts) * values).sum(axis=0)

    return Case(given, exact, 0.25)


def dividend(rng):
    """The state drops on two dates, of which one may be the first moment or the last."""
    dates = rng.uniform(0.01, 0.99), [0.0, 1.0, rng.uniform(0.9, 1)][rng.integers(3)]
    noise, drop, fee = rng.uniform(0.1, 0.5), spread_over(rng, 0.03, 2), rng.uniform(-1, 1)
    shift = jnp.array(drop)
    given = {
        "diffusion": noise,
        "terminal": lambda s: jnp.maximum(s + shift, 0),
        "jumps": [fq.Event(dates, lambda t, s: s - shift, fee)],
        "states": fq.Box([-1], [1]),
        "horizon": 1,
    }

    def exact(t, s):
        left = sum(date >= t for date in dates)
        return left * fee + _call(s[:, 0] + (1 - left) * drop, noise * math.sqrt(1 - t))

    return Case(given, exact, 0.25)


def ruin(rng):
    """Cramér and Lundberg's insurer, with no noise: the discounted chance that a claim ruins it."""
    premium, often, mean, rate = rng.uniform(1, 2), rng.uniform(0.5, 2), rng.uniform(0.3, 1), 0.1
    root = np.roots([premium, often + rate - premium / mean, -rate / mean]).max()
    given = {
        "drift": premium,
        "jumps": [fq.Jump(often, lambda t, s, a, z: s - z, marks=stats.expon(0, mean))],
        "exit_value": 1.0,
        "states": fq.Box([0], [3], [("absorb", "open")]),
        "horizon": math.inf,
        "discount": rate,
    }
    return Case(given, lambda t, s: (1 - root * mean) * np.exp(-root * s[:, 0]))


def reset(rng):
    """`gallery.cash`, whose best target is off the centre of the choices."""
    fee, rate, centre = spread_over(rng, 0.03, 10), spread_over(rng, 0.03, 1), rng.uniform(-1, 1)
    k, middle = math.sqrt(2 * rate), jnp.array(centre)

    def waiting(x, edge):
        return (
            x**2 / rate + 1 / rate**2 - 2 * edge * np.cosh(k * x) / (rate * k * np.sinh(k * edge))
        )

    edge = optimize.brentq(lambda x: waiting(x, x) - waiting(0, x) - fee, 1e-2, 20)
    given = {
        "diffusion": 1.0,
        "reward": lambda t, s, a: (s - middle) ** 2,
        "interventions": [fq.Impulse(lambda t, s, to: to, fee, fq.Box([-2], [2]))],
        "states": fq.Box([-3], [3]),
        "horizon": math.inf,
        "discount": rate,
        "minimize": True,
    }
    return Case(given, lambda t, s: waiting(np.minimum(abs(s[:, 0] - centre), edge), edge))


def barrier(rng):
    """`gallery.de_finetti`, whose barrier may lie past the box."""
    drift, noise, rate = rng.uniform(0.2, 2), rng.uniform(0.3, 2), spread_over(rng, 0.02, 1)
    low, high = np.sort(np.roots([noise**2 / 2, drift, -rate]))
    top = 2 * math.log(-low / high) / (high - low)
    slope = high * math.exp(high * top) - low * math.exp(low * top)
    given = {
        "drift": drift,
        "diffusion": noise,
        "interventions": [fq.Push(-1.0, 1.0)],
        "states": fq.Box([0], [3], [("absorb", "open")]),
        "horizon": math.inf,
        "discount": rate,
    }

    def exact(t, s):
        x = np.minimum(s[:, 0], top)
        return (np.exp(high * x) - np.exp(low * x)) / slope + s[:, 0] - x

    return Case(given, exact)


def borrowing_limit(rng):
    """With a sure income and log utility, savings run out in a finite time."""
    income, rate = spread_over(rng, 0.1, 2), spread_over(rng, 0.03, 0.5)
    y = jnp.array(income)
    given = {
        "drift": lambda t, s, a: y - a,
        "reward": lambda t, s, a: jnp.log(a),
        "states": fq.Box([0], [2], [("constrain", "open")]),
        "actions": fq.Box([0], [math.inf]),
        "horizon": math.inf,
        "discount": rate,
    }

    def exact(t, s):
        # Consumption starts at income * exp(u), and falls at the rate of discount.
        wealth = 1 + rate * s[:, 0] / income
        u = np.nan_to_num(-special.lambertw(-np.exp(-wealth), -1).real - wealth)
        return (math.log(income) + u + np.expm1(-u)) / rate

    return Case(given, exact)


def ellipse(rng):
    """A manufactured value inside a tilted ellipse, under correlated noise."""
    turn, axes = rng.uniform(0, np.pi), rng.uniform(0.3, 1, 2)
    frame = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]) / axes[:, None]
    sigma, wave = np.array([[0.6, 0], rng.uniform([-0.3, 0.3], 0.6)]), rng.uniform(-3, 3, 2)
    shape, w, bend = map(jnp.array, (frame, wave, ((wave @ sigma) ** 2).sum() / 2))
    given = {
        "diffusion": sigma,
        "reward": lambda t, s, a: bend * jnp.sin(w @ s),
        "domain": lambda s: 1 - ((shape @ s) ** 2).sum(),
        "exit_value": lambda t, s: jnp.sin(w @ s) * ((shape @ s) ** 2).sum(),
        "states": fq.Box([-1, -1], [1, 1]),
        "horizon": math.inf,
    }
    return Case(given, lambda t, s: np.sin(s @ wave) * np.maximum(((s @ frame.T) ** 2).sum(1), 1))


def circle(rng):
    """`gallery.circle`. By Hopf and Cole's transform, its gain is an eigenvalue of Mathieu's."""
    noise, modes = rng.uniform(0.5, 2), np.arange(-40, 41)
    gains, waves = linalg.eigh_tridiagonal(1 + (noise**2 * modes) ** 2 / 2, np.full(80, -0.5))

    def value(x):
        return -(noise**2) * np.log(abs(np.cos(np.outer(x, modes)) @ waves[:, 0]))

    problem = fq.gallery.circle(jnp.array(noise))
    names = "drift diffusion reward states actions horizon average minimize"
    given = {name: getattr(problem, name) for name in names.split()}
    return Case(given, lambda t, s: value(s[:, 0]) - value([-np.pi]), gain=gains[0])


KINDS = regimes, far_strike, dividend, ruin, reset, barrier, borrowing_limit, ellipse, circle
outcome = functools.partial(judging.outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

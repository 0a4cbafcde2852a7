"""Problems with a delta that hide something along one axis of the estimate, and their values.

Each function returns a `Problem`, its eps, and its exact V(t, s), which is NaN where unknown.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special

import fbsde_q as fq

from . import answers
from .awkward import UNIT, plain

PROBLEMS = {}
SQUARE = fq.Box([-1, -1], [1, 1])


def listed(build):
    PROBLEMS[build.__name__] = build
    return build


def named(name):
    """A problem, its eps, and the true error of a solution."""
    problem, eps, exact = PROBLEMS[name]()
    s = answers.draw(np.random.default_rng(0), problem.states, 2000)

    def true_error(sol):
        misses = (sol.value(t, s) - exact(t, *s.T) for t in sol.times)
        return max(float(np.nanmax(abs(x))) for x in misses)

    return problem, eps, true_error


def squares(left, s):
    """The integral of E s^2 under noise 0.2, over the time that is left."""
    return left * s**2 + 0.02 * left**2


def hinge(mean, spread):
    """E max(x, 0), for a normal x."""
    d = mean / np.maximum(spread, 1e-30)
    return mean * special.ndtr(d) + spread * np.exp(-(d**2) / 2) / math.sqrt(2 * math.pi)


def perpetual_value(drift, noise, reward, rate, low, high, count=200_001):
    """With no choice, by central differences on an interval that reflects."""
    x, h = np.linspace(low, high, count, retstep=True)
    down, up = (noise**2 / (2 * h**2) + sign * drift(x) / (2 * h) for sign in (-1, 1))
    down[0] = up[-1] = 0
    bands = [np.roll(-up, 1), rate + down + up, np.roll(-down, -1)]
    value = linalg.solve_banded((1, 1), bands, reward(x))
    return lambda t, s: np.interp(s, x, value)


@listed
def ridge():
    """The best actions lie where a steep ridge meets a bound."""
    problem = plain(
        reward=lambda t, s, a: -100 * (a[1] - 3 * a[0] + 0.4) ** 2 + a[0] + a[1] - s[0] ** 2,
        actions=SQUARE,
        delta=0.5,
    )
    return problem, 2e-3, lambda t, s: (1 - t) * (1 + 1.4 / 3 + 1 / 3600) - squares(1 - t, s)


@listed
def wedge():
    """The best actions lie at the tip of a thin feasible set."""
    problem = plain(
        reward=lambda t, s, a: a[0] + a[1],
        feasible=lambda t, s, a: (0.6 * a[0] + 0.23 <= a[1]) & (a[1] <= 0.5 * a[0] + 0.3),
        actions=SQUARE,
        delta=0.5,
    )
    return problem, 1e-3, lambda t, s: 1.35 * (1 - t) + 0 * s


@listed
def second_well():
    """The process crosses a barrier rarely, but it has a long time to."""

    def drift(s):
        return -4 * s * (s - 1) * (s - 2)

    problem = plain(
        drift=lambda t, s, a: drift(s),
        diffusion=0.55,
        reward=lambda t, s, a: jax.nn.sigmoid(8 * (s - 1.3)),
        states=fq.Box([-0.3], [0.3]),
        discount=1e-3,
        horizon=math.inf,
        delta=0.25,
    )
    exact = perpetual_value(
        drift, 0.55, lambda x: special.expit(8 * (x - 1.3)), 1e-3, -2, 4, 20_001
    )
    return problem, 1.0, exact


@listed
def fast_pass():
    """The drift carries the state through a narrow reward within one step."""
    problem = plain(
        drift=10.0,
        diffusion=0.02,
        reward=lambda t, s, a: 100 * jnp.exp(-(((s - 3.2) / 0.05) ** 2) / 2),
        states=fq.Box([0], [0.1]),
        delta=0.5,
    )
    return problem, 1e-3, lambda t, s: math.sqrt(math.pi / 2) * (t < 1) + 0 * s


@listed
def rare_prize():
    problem = plain(diffusion=1.0, terminal=lambda s: 1e6 * jnp.maximum(s - 5.3, 0), delta=0.25)
    return problem, 1e-2, lambda t, s: 1e6 * hinge(s - 5.3, math.sqrt(1 - t))


@listed
def far_income():
    problem = plain(
        drift=1.0,
        diffusion=0.1,
        reward=lambda t, s, a: jax.nn.sigmoid(s - 150),
        states=fq.Box([0], [1]),
        discount=0.005,
        horizon=math.inf,
        delta=1.0,
    )
    exact = perpetual_value(np.ones_like, 0.1, lambda x: special.expit(x - 150), 0.005, -9, 300)
    return problem, 0.1, exact


@listed
def seasons():
    """Each decision lasts four periods of the reward."""
    problem = plain(reward=lambda t, s, a: jnp.cos(2 * jnp.pi * t) - s**2, horizon=16, delta=4)
    return problem, 1e-2, lambda t, s: -squares(16 - t, s)


@listed
def narrow_action():
    def gain(a, xp=np):
        return 2 * xp.exp(-(((a - 0.57) / 0.015) ** 2) / 2) - a**2

    problem = plain(reward=lambda t, s, a: gain(a, jnp) - s**2, actions=UNIT, delta=0.25)
    best = gain(np.linspace(0.56, 0.58, 2001)).max()
    return problem, 1e-2, lambda t, s: (1 - t) * best - squares(1 - t, s)


@listed
def sticky_rate(speed=0.1, mean=0.1, volatility=0.5, horizon=10):
    """A bond under a short rate that is far from Feller's condition."""
    problem = plain(
        drift=lambda t, s, a: speed * (mean - s),
        diffusion=lambda t, s, a: volatility * jnp.sqrt(s),
        terminal=1.0,
        discount=lambda t, s, a: s,
        states=fq.Box([0], [0.2]),
        horizon=horizon,
        delta=0.5,
    )

    def exact(t, s):
        root, left = math.sqrt(speed**2 + 2 * volatility**2), horizon - t
        below = (root + speed) * math.expm1(root * left) + 2 * root
        level = 2 * root * math.exp((root + speed) * left / 2) / below
        return level ** (2 * speed * mean / volatility**2) * np.exp(
            -2 * math.expm1(root * left) / below * s
        )

    return problem, 1e-3, exact


@listed
def queue():
    """Its many sub-steps add up more rounding than eps allows, unless they are in float64."""
    problem = plain(
        drift=-1.0,
        diffusion=1.0,
        terminal=lambda s: s**2,
        states=fq.Box([0], [6], "reflect"),
        delta=0.1,
    )
    x, h = np.linspace(0, 6, 1201, retstep=True)
    down, up = np.full(len(x), 0.5 / h**2 + 0.5 / h), np.full(len(x), 0.5 / h**2 - 0.5 / h)
    down[[0, -1]], up[[0, -1]] = (0, h**-2), (h**-2, 0)
    scale = np.append(1, np.cumprod(np.sqrt(up[:-1] / down[1:])))  # It makes the chain symmetric.
    rates, modes = linalg.eigh_tridiagonal(-down - up, np.sqrt(up[:-1] * down[1:]))

    def exact(t, s):
        return np.interp(s, x, modes @ (np.exp(rates * (1 - t)) * (scale * x**2 @ modes)) / scale)

    return problem, 2e-3, exact


@listed
def saver():
    """With no noise, at a borrowing limit. At zero wealth, it eats its income for ever."""

    def drift(t, s, a):
        return 0.1 + 0.03 * s - a

    problem = plain(
        drift=drift,
        diffusion=0.0,
        reward=lambda t, s, a: -1 / a,
        feasible=lambda t, s, a: s + drift(t, s, a) / 4 >= 0,
        states=fq.Box([0], [2]),
        actions=fq.Box([0.05], [0.4]),
        discount=0.05,
        horizon=math.inf,
        delta=0.25,
    )
    return problem, 0.1, lambda t, s: np.where(s == 0, -200, np.nan)

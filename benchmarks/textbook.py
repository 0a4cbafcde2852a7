"""Classic problems of finance, economics and statistics whose value is known in closed form.

Each function returns a `Problem` and its exact V(t, rows of states). Control is continuous.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from scipy import integrate, linalg, optimize, special

import fbsde_q as fq

from . import answers

# eps over the largest |V| in the box, by the number of states.
RELATIVE_EPS = {1: 2e-3, 2: 1e-2}
PROBLEMS = {}

perpetual = functools.partial(fq.Problem, horizon=math.inf, delta=None)


def listed(build):
    PROBLEMS[build.__name__] = build
    return build


def named(name):
    """A problem, its eps, and the true error of a solution."""
    return measured(*PROBLEMS[name](), RELATIVE_EPS)


def measured(problem, exact, relative_eps):
    s = answers.draw(np.random.default_rng(0), problem.states, 2000)

    def true_error(sol):
        return max(float(np.abs(sol.value(t, s) - exact(t, *s.T)).max()) for t in sol.times)

    return problem, relative_eps[s.shape[1]] * float(np.abs(exact(0, *s.T)).max()), true_error


def powers(variance, growth, rate):
    """The p, lower first, for which e^(-rate t) s^p of a geometric Brownian s is a martingale."""
    return np.sort(np.roots([variance / 2, growth - variance / 2, -rate]))


def perpetual_call(s, strike, power):
    edge = strike * power / (power - 1)
    return np.where(s < edge, (edge - strike) * (s / edge) ** power, s - strike)


@listed
def straddle(cost=5.0):
    """Pay to watch a Brownian motion, and stop for its size. Waiting pays only near the kink."""
    problem = perpetual(
        diffusion=1.0, reward=-cost, stopping=lambda t, s: abs(s), states=fq.Box([-1], [1])
    )
    return problem, lambda t, s: np.where(abs(s) < 0.5 / cost, cost * s**2 + 0.25 / cost, abs(s))


@listed
def wald(signal=1.0, loss=10.0):
    """Wald's sequential test between two drifts. The state is the belief."""
    problem = perpetual(
        diffusion=lambda t, s, a: signal * s * (1 - s),
        reward=1.0,
        stopping=lambda t, s: loss * jnp.minimum(s, 1 - s),
        states=fq.Box([0.05], [0.95]),
        minimize=True,
    )

    def duration(p):
        return 2 / signal**2 * (1 - 2 * p) * special.logit(p)

    best = optimize.minimize_scalar(lambda p: loss * p - duration(p), bounds=(1e-3, 0.5))

    def exact(t, s):
        near = np.minimum(s, 1 - s)
        return np.where(near > best.x, best.fun + duration(near), loss * near)

    return problem, exact


@listed
def perpetual_put(rate=0.06, volatility=0.3):
    """McKean's."""
    problem = perpetual(
        drift=lambda t, s, a: rate * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: jnp.maximum(100 - s, 0),
        discount=rate,
        states=fq.Box([40], [160]),
    )
    power = -2 * rate / volatility**2
    edge = 100 * power / (power - 1)
    return problem, lambda t, s: np.where(s > edge, (100 - edge) * (s / edge) ** power, 100 - s)


@listed
def investment(rate=0.05, growth=0.01, volatility=0.2):
    """McDonald and Siegel's value of waiting to invest."""
    problem = perpetual(
        drift=lambda t, s, a: growth * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: s - 1,
        discount=rate,
        states=fq.Box([0.2], [3]),
    )
    return problem, lambda t, s: perpetual_call(s, 1, powers(volatility**2, growth, rate)[1])


@listed
def exchange(rate=0.1, growth=(0.0, 0.02), volatility=(0.25, 0.15)):
    """The same when the cost is random too."""
    problem = perpetual(
        drift=lambda t, s, a: jnp.array(growth) * s,
        diffusion=lambda t, s, a: jnp.diag(jnp.array(volatility) * s),
        stopping=lambda t, s: s[0] - s[1],
        discount=rate,
        states=fq.Box([0.5, 0.7], [2.5, 1.4]),
    )
    power = powers(np.square(volatility).sum(), growth[0] - growth[1], rate - growth[1])[1]
    return problem, lambda t, worth, cost: perpetual_call(worth, cost, power)


@listed
def russian(rate=0.1, fee=0.05, volatility=0.3):
    """Shepp and Shiryaev's option on the maximum. The state is the maximum over the price."""
    problem = perpetual(
        drift=lambda t, s, a: -rate * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: s,
        discount=fee,
        states=fq.Box([1], [2.5], [("reflect", "open")]),
    )
    p, q = powers(volatility**2, -rate, fee)
    edge = (q * (p - 1) / (p * (q - 1))) ** (1 / (q - p))

    def exact(t, s):
        return np.where(s < edge, edge * (q * s**p - p * s**q) / (q * edge**p - p * edge**q), s)

    return problem, exact


@listed
def consumption(rate=0.03, premium=0.05, volatility=0.25, impatience=0.1):
    """Merton's, with a risk aversion of 2. The actions are shares of wealth: eaten, and at risk."""
    problem = perpetual(
        drift=lambda t, s, a: (rate + premium * a[1] - a[0]) * s,
        diffusion=lambda t, s, a: volatility * a[1] * s,
        reward=lambda t, s, a: -1 / (a[0] * s),
        discount=impatience,
        states=fq.Box([1], [4]),
        actions=fq.Box([0.04, 0], [0.12, 0.8]),
    )
    eaten = (impatience + rate + premium**2 / (4 * volatility**2)) / 2
    return problem, lambda t, s: -1 / (eaten**2 * s)


@listed
def log_consumption(rate=0.03, premium=0.05, volatility=0.3, impatience=0.1):
    """The same with a logarithmic utility and a bequest."""
    problem = fq.Problem(
        drift=lambda t, s, a: (rate + premium * a[1] - a[0]) * s,
        diffusion=lambda t, s, a: volatility * a[1] * s,
        reward=lambda t, s, a: jnp.log(a[0] * s),
        terminal=lambda s: jnp.log(s),
        discount=impatience,
        states=fq.Box([0.5], [4]),
        actions=fq.Box([0.1, 0], [1.5, 1]),
        horizon=5.0,
        delta=None,
    )
    growth = rate + premium**2 / (2 * volatility**2)

    def weight(t):
        return 1 / impatience + (1 - 1 / impatience) * np.exp(impatience * (t - 5))

    def gain(u, t):
        return np.exp(impatience * (t - u)) * (growth * weight(u) - 1 - np.log(weight(u)))

    return problem, lambda t, s: weight(t) * np.log(s) + integrate.quad(gain, t, 5, (t,))[0]


@listed
def growth(share=0.4, decay=0.1, volatility=0.15, impatience=0.1):
    """Ramsey's economy with noise, where the risk aversion is capital's share of output."""
    problem = perpetual(
        drift=lambda t, s, a: s**share - (decay + a) * s,
        diffusion=lambda t, s, a: volatility * s,
        reward=lambda t, s, a: (a * s) ** (1 - share) / (1 - share),
        discount=impatience,
        states=fq.Box([1], [8]),
        actions=fq.Box([0.1], [1]),
    )
    eaten = (impatience + (1 - share) * (decay + share * volatility**2 / 2)) / share
    return problem, lambda t, s: eaten**-share * (s ** (1 - share) / (1 - share) + 1 / impatience)


@listed
def goal(income=0.1, risk=0.4, premium=0.08, volatility=0.3):
    """Browne's insurer invests so as to reach a goal before its ruin."""
    problem = perpetual(
        drift=lambda t, s, a: income + premium * a,
        diffusion=lambda t, s, a: jnp.array([[risk, volatility * a[0]]]),
        exit_value=lambda t, s: s / 2,
        states=fq.Box([0], [2], "absorb"),
        actions=fq.Box([0], [2]),
    )
    power = (income + math.hypot(income, risk * premium / volatility)) / risk**2
    return problem, lambda t, s: np.expm1(-power * s) / np.expm1(-2 * power)


@listed
def advertising(effect=0.8, decay=0.3, rate=0.2):
    """Sethi's. The state is a market share, which cannot leave [0, 1]."""
    problem = perpetual(
        drift=lambda t, s, a: effect * a * jnp.sqrt(1 - s) - decay * s,
        diffusion=lambda t, s, a: 0.5 * s * (1 - s),
        reward=lambda t, s, a: s - a**2,
        discount=rate,
        states=fq.Box([0], [1]),
        actions=fq.Box([0], [1]),
    )
    slope = 2 * (math.hypot(rate + decay, effect) - rate - decay) / effect**2
    return problem, lambda t, s: slope * s + (slope * effect) ** 2 / (4 * rate)


@listed
def bounded_speed(rate=0.5):
    """Benes, Shepp and Witsenhausen's follower, with no horizon."""
    problem = perpetual(
        drift=lambda t, s, a: a,
        diffusion=1.0,
        reward=lambda t, s, a: s**2,
        discount=rate,
        states=fq.Box([-2], [2]),
        actions=fq.Box([-1], [1]),
        minimize=True,
    )
    power = 1 - math.sqrt(1 + 2 * rate)

    def exact(t, s):
        layer = 2 / (rate**2 * power) * np.exp(power * abs(s))
        return s**2 / rate - 2 * abs(s) / rate**2 + 1 / rate**2 + 2 / rate**3 + layer

    return problem, exact


@listed
def storage(outflow=0.5, volatility=0.6, rate=0.1):
    """Harrison's cost of holding a stock that is regulated at both ends."""
    problem = perpetual(
        drift=-outflow,
        diffusion=volatility,
        reward=lambda t, s, a: s,
        discount=rate,
        states=fq.Box([0], [2], "reflect"),
    )
    roots = np.roots([volatility**2 / 2, -outflow, -rate])
    weights = np.linalg.solve(roots * np.exp(np.outer([0, 2], roots)), [-1 / rate] * 2)
    return problem, lambda t, s: (s - outflow / rate) / rate + np.exp(np.outer(s, roots)) @ weights


@listed
def payout(income=0.5, volatility=0.6, most=1.0, rate=0.1):
    """Jeanblanc and Shiryaev's firm pays dividends at a bounded rate until its ruin."""
    problem = perpetual(
        drift=lambda t, s, a: income - a,
        diffusion=volatility,
        reward=lambda t, s, a: a,
        discount=rate,
        states=fq.Box([0], [2], [("absorb", "open")]),
        actions=fq.Box([0], [most]),
    )
    (p, q), (r, _) = (np.sort(np.roots([volatility**2 / 2, income - a, -rate])) for a in (0, most))
    level = most / rate + 1 / r  # V where it starts to pay, with a slope of 1.
    edge = np.log((1 - level * p) / (1 - level * q)) / (q - p)

    def exact(t, s):
        saving = level * (np.exp(q * s) - np.exp(p * s)) / (np.exp(q * edge) - np.exp(p * edge))
        return np.where(s < edge, saving, most / rate + np.exp(r * np.maximum(s - edge, 0)) / r)

    return problem, exact


@listed
def escape(volatility=0.5):
    """Kramers's mean time to climb out of a well."""
    problem = perpetual(
        drift=lambda t, s, a: s - s**3,
        diffusion=volatility,
        reward=1.0,
        states=fq.Box([-2], [0.5], [("reflect", "absorb")]),
    )
    x = np.linspace(-2, 0.5, 20001)
    density = np.exp((x**2 - x**4 / 2) / volatility**2)
    summed = functools.partial(integrate.cumulative_trapezoid, x=x, initial=0)
    spent = summed(2 / volatility**2 * summed(density) / density)
    return problem, lambda t, s: spent[-1] - np.interp(s, x, spent)


@listed
def regulator(rate=0.3):
    """A noisy double integrator with quadratic costs."""
    a, b = np.eye(2, k=1), np.eye(2)[:, 1:]
    problem = perpetual(
        drift=lambda t, s, u: a @ s + b @ u,
        diffusion=0.5 * b,
        reward=lambda t, s, u: s @ s + u @ u,
        discount=rate,
        states=fq.Box([-1, -1], [1, 1]),
        actions=fq.Box([-6], [6]),
        minimize=True,
    )
    p = linalg.solve_continuous_are(a - rate / 2 * np.eye(2), b, np.eye(2), 1)
    return problem, lambda t, *s: np.einsum("ip,ij,jp->p", s, p, s) + 0.25 * p[1, 1] / rate


@listed
def knock_out(rate=0.05, volatility=0.25, barrier=90.0):
    """Merton's down-and-out call."""
    problem = fq.Problem(
        drift=lambda t, s, a: rate * s,
        diffusion=lambda t, s, a: volatility * s,
        terminal=lambda s: jnp.maximum(s - 100, 0),
        discount=rate,
        states=fq.Box([barrier], [130], [("absorb", "open")]),
        horizon=1.0,
        delta=None,
    )

    def exact(t, s):
        def call(s):
            forward, variance = s * np.exp(rate * (1 - t)), volatility**2 * (1 - t)
            return np.exp(-rate * (1 - t)) * answers.black_call(forward, 100, variance)

        return call(s) - (s / barrier) ** (1 - 2 * rate / volatility**2) * call(barrier**2 / s)

    return problem, exact


@listed
def digital(rate=0.05, volatility=0.25):
    """A cash-or-nothing call."""
    problem = fq.Problem(
        drift=lambda t, s, a: rate * s,
        diffusion=lambda t, s, a: volatility * s,
        terminal=lambda s: jnp.where(s > 100, 1.0, 0.0),
        discount=rate,
        states=fq.Box([70], [130]),
        horizon=1.0,
        delta=None,
    )

    def exact(t, s):
        growth = np.log(s / 100) + (rate - volatility**2 / 2) * (1 - t)
        return np.exp(rate * (t - 1)) * special.ndtr(growth / (volatility * np.sqrt(1 - t)))

    return problem, exact


@listed
def passport(volatility=0.3):
    """Hyer, Lipton and Pugachevsky's option on a traded account, per unit of the share's price."""
    problem = fq.Problem(
        diffusion=lambda t, s, a: volatility * (a - s),
        terminal=lambda s: jnp.maximum(s, 0),
        states=fq.Box([-0.5], [0.5]),
        actions=fq.Discrete([-1, 1]),
        horizon=1.0,
        delta=None,
    )

    def exact(t, s):
        spread = volatility * np.sqrt(1 - t)
        d = spread / 2 - np.log1p(abs(s)) / spread
        call = special.ndtr(d) - (1 + abs(s)) * special.ndtr(d - spread)
        lookback = spread * (d * special.ndtr(d) + np.exp(-(d**2) / 2) / np.sqrt(2 * np.pi))
        return np.maximum(s, 0) + (call + lookback) / 2

    return problem, exact


@listed
def bond(speed=0.5, mean=0.05, volatility=0.25):
    """Cox, Ingersoll and Ross's, with a rate that can reach zero."""
    problem = fq.Problem(
        drift=lambda t, s, a: speed * (mean - s),
        diffusion=lambda t, s, a: volatility * jnp.sqrt(s),
        terminal=1.0,
        discount=lambda t, s, a: s,
        states=fq.Box([0], [0.2]),
        horizon=10.0,
        delta=None,
    )
    h = math.sqrt(speed**2 + 2 * volatility**2)

    def exact(t, s):
        grown = np.expm1(h * (10 - t))
        below = 2 * h + (speed + h) * grown
        level = 2 * h * np.exp((speed + h) * (10 - t) / 2) / below
        return level ** (2 * speed * mean / volatility**2) * np.exp(-2 * grown / below * s)

    return problem, exact


@listed
def heston(speed=2.0, mean=0.04, swing=0.3, correlation=-0.6):
    """A put, on the logarithm of the price and its variance."""
    factor = np.array([[1, 0], swing * np.array([correlation, math.sqrt(1 - correlation**2)])])
    problem = fq.Problem(
        drift=lambda t, s, a: jnp.array([-s[1] / 2, speed * (mean - s[1])]),
        diffusion=lambda t, s, a: jnp.sqrt(s[1]) * factor,
        terminal=lambda s: jnp.maximum(1 - jnp.exp(s[0]), 0),
        states=fq.Box([-0.3, 0.01], [0.3, 0.1]),
        horizon=1.0,
        delta=None,
    )

    def exact(t, x, variance):
        u, du = np.linspace(0, 300, 3001, retstep=True)
        b = speed - correlation * swing * (1j * u + 0.5)
        d = np.sqrt(b**2 + swing**2 * (u**2 + 0.25))
        g, fade = (b - d) / (b + d), np.exp(-d * (1 - t))
        level = speed * mean * ((b - d) * (1 - t) - 2 * np.log((1 - g * fade) / (1 - g)))
        exponent = (level + np.outer(variance, (b - d) * (1 - fade) / (1 - g * fade))) / swing**2
        waves = np.exp(exponent + 1j * np.outer(x, u)).real / (u**2 + 0.25)
        return 1 - np.exp(x / 2) / np.pi * np.trapezoid(waves, dx=du)

    return problem, exact


@listed
def predictable_returns(speed=0.5, mean=0.3, swing=0.2, correlation=-0.7):
    """Kim and Omberg's investor, of risk aversion 3. The second state is the Sharpe ratio."""
    factor = swing * np.array([correlation, math.sqrt(1 - correlation**2)])
    problem = fq.Problem(
        drift=lambda t, s, a: jnp.array([a[0] * s[1] * s[0], speed * (mean - s[1])]),
        diffusion=lambda t, s, a: jnp.array([[a[0] * s[0], 0], factor]),
        terminal=lambda s: -(s[0] ** -2) / 2,
        states=fq.Box([0.8, 0], [1.5, 0.6]),
        actions=fq.Box([-0.3], [0.6]),
        horizon=1.0,
        delta=None,
    )

    def riccati(left, y):
        _, b, c = y
        p, q = factor[0] * b, 1 + factor[0] * c
        return [
            speed * mean * b + swing**2 * (b**2 + c) / 2 - p**2 / 3,
            speed * (mean * c - b) + swing**2 * b * c - 2 * p * q / 3,
            swing**2 * c**2 - 2 * speed * c - 2 * q**2 / 3,
        ]

    def exact(t, wealth, ratio):
        a, b, c = integrate.solve_ivp(riccati, (0, 1 - t), [0] * 3, rtol=1e-10, atol=1e-12).y[:, -1]
        return -np.exp(a + b * ratio + c * ratio**2 / 2) / (2 * wealth**2)

    return problem, exact

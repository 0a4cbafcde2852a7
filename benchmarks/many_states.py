"""Problems with many states and known values; and least-squares Monte Carlo."""

import itertools
import time

import jax.numpy as jnp
import numpy as np
from scipy import stats

import fbsde_q as fq

from . import cases

# 95% intervals by Becker, Cheridito and Jentzen, and for two assets a value from a fine grid.
MAX_CALL = {2: (13.9015, 13.9025), 5: (26.138, 26.174), 10: (38.3, 38.367), 50: (69.56, 69.945)}


def cosine(n=6):
    """Independent mean-reverting states, with the cosine of their sum at T; and its V(t, s)."""
    problem = fq.Problem(
        drift=lambda t, s, a: -s,
        diffusion=lambda t, s, a: 0.3 * jnp.eye(n),
        terminal=lambda s: jnp.cos(s.sum()),
        states=fq.Box([-1] * n, [1] * n),
        horizon=1.0,
        delta=0.25,
    )

    def value(t, s):
        kept = np.exp(t - 1)
        return np.cos(kept * s.sum(axis=-1)) * np.exp(-n * 0.3**2 * (1 - kept**2) / 4)

    return problem, value


def option(payoff, n, correlation=0.0, volatility=0.2, dividend=0.0):
    """With nine dates of exercise over a year, on n assets that start near 100."""
    mixing = volatility * np.linalg.cholesky(correlation + (1 - correlation) * np.eye(n))
    return fq.Problem(
        drift=lambda t, s, a: (0.05 - dividend) * s,
        diffusion=lambda t, s, a: s[:, None] * mixing,
        stopping=lambda t, s: jnp.maximum(payoff(s), 0),
        terminal=lambda s: jnp.maximum(payoff(s), 0),
        states=fq.Box([99] * n, [101] * n),
        horizon=1.0,
        delta=1 / 9,
        discount=0.05,
    )


def geometric_put(n, correlation):
    """On the geometric mean of n assets; and the same option on one asset, which that mean is."""
    variance = 0.2**2 * (correlation + (1 - correlation) / n)
    one = option(lambda s: 100 - s[0], 1, 0, variance**0.5, (0.2**2 - variance) / 2)
    return option(lambda s: 100 - jnp.exp(jnp.log(s).mean()), n, correlation), one


# Payoffs that the features of `MeshFree` were not made for. Each gives the problem, and one with
# the same value that a grid can solve, if there is one.
PAYOFFS = {
    "basket put": lambda n: (option(lambda s: 100 - s.mean(), n, 0.3), None),
    "geometric put": lambda n: geometric_put(n, 0.5),
    "put on a minimum": lambda n: (option(lambda s: 100 - s.min(), n),) * 2,
    "spread": lambda n: (option(lambda s: s[0] - s[1] - 5, n, 0.5, dividend=0.1),) * 2,
}


def lqg_value(start, strength=1.0):
    """By the Cole-Hopf transform. |start + sqrt(2) W_1|^2 / 2 is a non-central chi-square."""
    law = stats.ncx2(len(start), max(np.dot(start, start) / 2, 1e-12))
    x = np.linspace(0, law.ppf(1 - 1e-12), 200_001)
    x, step = (x[1:] + x[:-1]) / 2, x[1]
    return -np.log(law.pdf(x) @ (0.5 + x) ** -strength * step) / strength


def case(family, n):
    """A problem; a start; a way to get the range of its value there; and one to a solution's error.

    The first way gives None, and the second is None, where that is not known.
    """

    def by_the_grid(problem, start):
        sol = problem and fq.solve(
            problem, 3e-3, method="grid", times=[0], max_seconds=60, throw=False
        )
        value = sol and float(sol.value(0, start[: problem.states.dim]))
        return sol and [value - sol.error, value + sol.error]

    def by_simulation(sol):
        paths = sol.simulate(
            starts := problem.states._draw(rng, 16, 0.5), 4000, control_variate=True
        )
        return float(abs(paths.mean - sol.value(0, starts)).max())

    rng, start = np.random.default_rng(0), np.full(n, 100.0)
    if family == "warped_lq":
        lq, start = cases.lq(n, warped=True), np.full(n, 0.5)
        return lq.problem, start, lambda: lq.answer.value(0, start[None]).tolist(), lq.true_error
    if family == "cosine":
        problem, value = cosine(n)
        s = problem.states._draw(rng, 4000, 0.4)
        return (
            problem,
            s[0],
            None,
            lambda x: float(max(abs(x.value(t, s) - value(t, s)).max() for t in x.times)),
        )
    if family == "oscillators":
        return (problem := fq.gallery.oscillators(n // 2)), np.zeros(n), None, by_simulation
    if family == "max_call":
        return fq.gallery.max_call(n), start, lambda: MAX_CALL.get(n), None
    if family == "merton":
        return fq.gallery.merton(), [1], lambda: [np.exp(1.4 * (0.23 + 0.02**2 / 0.054))], None
    if family == "uncertain_volatility":
        return fq.gallery.uncertain_volatility(), start, lambda: [2.371828], None
    if family in PAYOFFS:
        problem, small = PAYOFFS[family](n)
        return problem, start, lambda: by_the_grid(small, start), None
    return fq.gallery.lqg(n, 10), 0 * start, lambda: [lqg_value(0 * start, 10)], None


class LeastSquares:
    """Longstaff and Schwartz's rule for `max_call`, with Andersen and Broadie's dual bound.

    The steps are exact and antithetic, and the regression is on paths in the money. Its terms suit
    this payoff: cubics in the three dearest prices, and the next three prices.
    """

    DATES, STEP = 9, 1 / 3

    def __init__(self, n, paths, seed=0):
        self.n, self.rng, self.weights = n, np.random.default_rng(seed), {}
        logs, prices = np.zeros((paths, n), np.float32), []
        for _ in range(self.DATES):
            prices.append(self.dearest(logs := self.stepped(logs)))
        cash = self.payoff(self.DATES - 1, prices[-1])
        for k, x in reversed(list(enumerate(prices[:-1]))):
            pays = x[:, 0] > 1
            self.weights[k] = np.linalg.lstsq(self.terms(x[pays]), cash[pays])[0]
            cash = np.where(self.stops(k, x), self.payoff(k, x), cash)

    def stepped(self, logs, going=slice(None), count=None):
        noise = self.rng.standard_normal(((count or len(logs)) // 2, self.n), np.float32)
        noise = np.stack([noise, -noise], axis=1).reshape(-1, self.n)[going]
        return logs + (-0.05 - 0.2**2 / 2) * self.STEP + 0.2 * self.STEP**0.5 * noise

    def dearest(self, logs):
        return np.exp(np.sort(logs, axis=1)[:, :-7:-1].astype(float))

    def terms(self, x):
        picks = itertools.combinations_with_replacement([1 + 0 * x[:, 0], *x.T[:3]], 3)
        return np.transpose([a * b * c for a, b, c in picks] + [*x.T[3:]])

    def payoff(self, k, x):
        return np.exp(-0.05 * self.STEP * (k + 1)) * 100 * np.maximum(x[:, 0] - 1, 0)

    def stops(self, k, x):
        payoff = self.payoff(k, x)
        return (payoff > 0) & (k == self.DATES - 1 or payoff > self.terms(x) @ self.weights[k])

    def cash(self, logs, first):
        """What the rule earns on a path from each of `logs`, from the date `first` on."""
        cash, going = np.zeros(len(logs)), np.arange(len(logs))
        for k in range(first, self.DATES):
            x = self.dearest(logs := self.stepped(logs, going, len(cash)))
            stops = self.stops(k, x)
            cash[going[stops]] = self.payoff(k, x[stops])
            logs, going = logs[~stops], going[~stops]
        return cash

    def lower(self, paths):
        """The rule's mean return on fresh paths, and three of its standard errors."""
        start = np.zeros((2**13, self.n), np.float32)
        cash = np.concatenate([self.cash(start, 0) for _ in range(-(-paths // len(start)))])
        return _interval(cash.reshape(-1, 2).mean(axis=1))

    def gap(self, outer, inner):
        """The duality gap, likewise. Inner paths leave only where the option is in the money."""
        logs, gaps, lost = np.zeros((outer, self.n), np.float32), np.zeros(outer), np.zeros(outer)
        for k in range(self.DATES):
            x = self.dearest(logs := self.stepped(logs))
            payoff, stops, waiting = self.payoff(k, x), self.stops(k, x), np.zeros(outer)
            for rows in np.array_split(np.flatnonzero(payoff), 1 + outer * inner // 2**13):
                cash = self.cash(logs[rows].repeat(inner, axis=0), k + 1)
                waiting[rows] = cash.reshape(-1, inner).mean(axis=1)
            gaps = np.maximum(gaps, (payoff > 0) * (lost + ~stops * (payoff - waiting)))
            lost += stops * (waiting - payoff)
        return _interval(gaps)


def _interval(samples):
    return float(samples.mean()), float(3 * samples.std(ddof=1) / len(samples) ** 0.5)


def least_squares(n, eps, most_seconds):
    """The middle of both bounds on `max_call`, half their distance, and the seconds it took.

    The efforts grow until that is within `eps`. Only the last try is timed, as if tuned.
    """
    fitted, fresh, outer, inner = 2**12, 2**13, 2**7, 2**6
    while True:
        began = time.perf_counter()
        rule = LeastSquares(n, fitted)
        (mean, width), (gap, doubt) = rule.lower(fresh), rule.gap(outer, inner)
        error, seconds = width + (gap + doubt) / 2, time.perf_counter() - began
        if error <= eps or seconds > most_seconds / 2:
            return mean + (gap + doubt) / 2, error, seconds
        if width > error / 2:
            fresh *= 2
        elif doubt > gap / 2:
            outer *= 2
        else:
            fitted, inner = 2 * fitted, 2 * inner

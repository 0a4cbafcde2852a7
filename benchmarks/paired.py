"""Seeded problems that hide two things at once, in one or two states, with and without a delta.

    python -m benchmarks.paired [first seed] [count] [processes]

The process is linear and Gaussian, and may jump. Each feature adds a payoff whose mean is known.
"""

import bisect
import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import linalg, signal, special, stats
from scipy.interpolate import CubicSpline

import fbsde_q as fq

from . import judging
from .held import hinge
from .hiding import bump, mean_bump
from .judging import Case, spread_over

DELTAS = 0.5, 0.25, 0.125


class Process(NamedTuple):
    """ds = (drift + pull s) dt + noise dW. At the rate `often`, state 0 gains a normal mark."""

    drift: np.ndarray
    pull: np.ndarray
    noise: np.ndarray
    often: float = 0.0  # There are jumps only if there is no pull.
    mark: float = 0.0  # Its mean. Its deviation is a third of that.

    def mean_of(self, f, way, s, time):
        """Return E payoff(way @ state) after a `time`. `f(mean, spread)` is that under a normal."""
        n = len(way)
        flow = linalg.expm(time * np.vstack([np.c_[self.pull, self.drift], np.zeros(n + 1)]))[:n]
        blocks = [[-self.pull, self.noise @ self.noise.T], [0 * self.pull, self.pull.T]]
        covariance = flow[:, :n] @ linalg.expm(time * np.block(blocks))[:n, n:]  # By Van Loan.
        counts, mark = np.arange(20 if self.often else 1)[:, None], way[0] * self.mark
        mean = (s @ flow[:, :n].T + flow[:, n]) @ way + counts * mark
        spread = np.sqrt(way @ covariance @ way + counts * (mark / 3) ** 2 + 1e-60)
        return (stats.poisson.pmf(counts, self.often * time) * f(mean, spread)).sum(axis=0)

    def integral_of(self, f, way, s, first, last, nodes):
        x, weights = special.roots_legendre(nodes)
        means = [self.mean_of(f, way, s, first + (last - first) * (y + 1) / 2) for y in x]
        return (last - first) / 2 * weights @ means

    def place(self, rng, way, time=1.0):
        """Draw the mean of `way @ state` after a `time`, from a start in the box."""
        return self.mean_of(lambda x, _: x, way, rng.uniform(-1, 1, (1, len(way))), time)[0]

    def given(self):
        drift, pull, jumps = jnp.asarray(self.drift), jnp.asarray(self.pull), []
        if self.often:
            marks = stats.norm(self.mark, abs(self.mark) / 3)
            jumps = [fq.Jump(self.often, lambda t, s, a, z: s.at[0].add(z), marks=marks)]
        return {
            "drift": (lambda t, s, a: drift + pull @ s) if self.pull.any() else drift,
            "diffusion": self.noise,
            "jumps": jumps,
            "states": fq.Box([-1] * len(drift), [1] * len(drift)),
            "horizon": 1,
        }


def _on_a_line(rng):
    """A drift that may be fast, mean reversion or growth, or jumps."""
    drift, noise = rng.uniform(-1, 1, 1), np.array([[spread_over(rng, 0.1, 0.6)]])
    still = np.zeros((1, 1))
    return [
        Process(drift * spread_over(rng, 1, 8), still, noise),
        Process(drift, still + rng.uniform(-3, 1), noise),
        Process(drift, still, noise, spread_over(rng, 0.05, 2), rng.uniform(-2, 2)),
    ][rng.integers(3)]


def _in_a_plane(rng):
    """Correlated noise, one state that drives the other, or a rotation."""
    drift, noise = rng.uniform(-0.5, 0.5, 2), np.diag(rng.uniform(0.25, 0.6, 2))
    turn, rate = rng.uniform(-0.8, 0.8), rng.uniform(0.5, 2)
    return [
        Process(drift, np.zeros((2, 2)), noise @ [[1, 0], [math.sin(turn), math.cos(turn)]]),
        Process(drift, np.array([[0, rate], [0, 0]]), noise),
        Process(drift, np.array([[0, rate], [-rate, 0]]), noise),
    ][rng.integers(3)]


class Feature(NamedTuple):
    exact: Callable
    terminal: Callable | None = None
    reward: Callable | None = None
    given: tuple = ()  # Further arguments of `Problem`, as pairs.


def _at_the_end(process, way, payoff, mean):
    return Feature(lambda t, s: process.mean_of(mean, way, s, 1 - t), lambda s: payoff(way @ s))


def _widths(way, least):
    """A tensor grid resolves a slanting ridge only by being fine everywhere, so those are wide."""
    return (least, 0.1) if abs(way).max() == 1 else (0.1, 0.3)


def kink(rng, process, way):
    k = process.place(rng, way)
    return _at_the_end(
        process, way, lambda x: jnp.maximum(x - k, 0), lambda x, spread: hinge(x - k, spread)
    )


def step(rng, process, way):
    k, height = process.place(rng, way), spread_over(rng, 1e-2, 1)
    return _at_the_end(
        process, way, lambda x: height * (x > k), lambda x, y: height * special.ndtr((x - k) / y)
    )


def spike(rng, process, way):
    k, width = process.place(rng, way), spread_over(rng, *_widths(way, 2e-3))
    return _at_the_end(
        process,
        way,
        lambda x: 0.2 / width * bump(x, k, width, jnp),
        lambda x, spread: 0.2 / width * mean_bump(x, spread**2, k, width),
    )


def rare_payoff(rng, process, way):
    """A prize or a loss that is worth 1 from the nearest corner, though it is seldom reached."""
    way, rarity = rng.choice([-1, 1]) * way, spread_over(rng, 1e-6, 1e-3)
    corners, strikes = _corners(len(way)), np.linspace(-10, 30, 801)

    def worth(k):
        return process.mean_of(lambda x, spread: hinge(x - k, spread), way, corners, 1).max()

    k = strikes[bisect.bisect(strikes, False, key=lambda k: worth(k) < rarity)]
    size = rng.choice([-1, 1]) / worth(k)
    return _at_the_end(
        process, way, lambda x: size * jnp.maximum(x - k, 0), lambda x, y: size * hinge(x - k, y)
    )


def window(rng, process, way):
    """The state is paid, at a great rate, for a moment."""
    date, half = rng.uniform(0.1, 0.9), spread_over(rng, 1e-3, 2e-2)

    def exact(t, s):
        first, last = np.maximum([date - half - t, date + half - t], 0)
        return process.integral_of(lambda x, _: x, way, s, first, last, 4) / (2 * half)

    return Feature(exact, reward=lambda t, s, a: (abs(t - date) < half) * (way @ s) / (2 * half))


def strip(rng, process, way):
    """A narrow reward that the process passes through."""
    k, width = process.place(rng, way, rng.random()), spread_over(rng, *_widths(way, 3e-2))

    def mean(x, spread):
        return 0.3 / width * mean_bump(x, spread**2, k, width)

    return Feature(
        lambda t, s: process.integral_of(mean, way, s, 0, 1 - t, 100),
        reward=lambda t, s, a: 0.3 / width * bump(way @ s, k, width, jnp),
    )


def best_action(rng, process, way):
    """A narrow peak, or a thin feasible piece that is detached from the rest."""
    centre, half = rng.uniform(0.3, 0.9), spread_over(rng, 2e-3, 5e-2)
    given = (("actions", fq.Box([-1], [1])),)
    if rng.random() < 0.5:
        given += (("feasible", lambda t, s, a: (a[0] < 0) | (abs(a[0] - centre) < half)),)
        return Feature(lambda t, s: (1 - t) * (centre + half), None, lambda t, s, a: a[0], given)
    x = centre + 5 * half * np.linspace(-1, 1, 20001)
    best = (1.5 * bump(x, centre, 5 * half) - x**2)[x <= 1].max()

    def reward(t, s, a):
        return 1.5 * bump(a[0], centre, 5 * half, jnp) - a[0] ** 2

    return Feature(lambda t, s: (1 - t) * best, None, reward, given)


FEATURES = kink, step, spike, rare_payoff, window, strip, best_action


def _pair(rng, process):
    n, features = len(process.drift), []
    for k in sorted(rng.choice(len(FEATURES), 2, replace=False)):
        way = np.eye(n)[rng.integers(n)] if rng.random() < 0.6 else rng.normal(size=n)
        features.append(FEATURES[k](rng, process, way / np.linalg.norm(way)))
    given = process.given() | dict(x for feature in features for x in feature.given)
    for name in ("terminal", "reward"):
        if parts := [f for x in features if (f := getattr(x, name))]:
            given[name] = functools.partial(_total, parts)

    def exact(t, s):
        return sum(x.exact(t, s) for x in features)

    # Under mean reversion, a rare payoff is worth far more late than early.
    size = max(abs(exact(t, _corners(n))).max() for t in (0.5, 0.75))
    return Case(given, exact, rng.choice(DELTAS), size=max(size, 0.1))


def _corners(n):
    return np.array(list(np.ndindex(*[2] * n))) * 2.0 - 1


def _total(parts, *point):
    return sum(f(*point) for f in parts)


def pair_on_a_line(rng):
    return _pair(rng, _on_a_line(rng))


def pair_in_a_plane(rng):
    return _pair(rng, _in_a_plane(rng))


def _plateau(x, centre, width, xp=np):
    return (1 + xp.tanh((x - centre) / width + 2)) / 2


def _steered(rng, n):
    """A far prize, which may or may not pay for the steering that gets there.

    In two states the action is a force, so V depends only on where the state would coast to.
    Dynamic programming on a fine line then gives V, with each action held for delta.
    """
    centre, noise, delta = (
        n + spread_over(rng, 1, 8 / n**2),
        rng.uniform(0.2, 0.8),
        rng.choice(DELTAS),
    )
    width, lever = centre * rng.uniform(0.03 * n, 0.2), np.polynomial.Polynomial.basis(n - 1)
    cost = (centre - n) ** 2 / 2 / (lever**2).integ()(1)
    top, most = cost * rng.uniform(0.9, 1.8), n * centre * rng.uniform(1, 2)
    prize = functools.partial([bump, _plateau][rng.integers(2)], centre=centre, width=width)
    y, h = np.linspace(-centre - 8, 2 * centre + 8, 6001, retstep=True)

    def best(later, left, x):
        """Maximise over the action: by a scan, and then by two parabolas."""
        reach, spline = np.diff(lever.integ()([left - delta, left]))[0], CubicSpline(y, later)

        def q(a):
            return spline((x + a * reach).clip(y[0], y[-1])) - delta * a**2 / 2

        scan, da = np.linspace(-most, most, 1001, retstep=True)
        a = scan[q(scan[:, None]).argmax(axis=0)]
        for step in (da, da / 10):
            below, here, above = q(a - step), q(a), q(a + step)
            move = (above - below) / np.maximum(2 * (2 * here - above - below), 1e-300)
            a = (a + step * move.clip(-1, 1)).clip(-most, most)
        return q(a)

    @functools.cache
    def expected(steps):
        """The mean of V after the decision that has so many steps left, by where it aims."""
        left = steps * delta
        after = top * prize(y) if steps == 1 else best(expected(steps - 1), left - delta, y)
        spread = noise * math.sqrt(np.diff((lever**2).integ()([left - delta, left]))[0])
        weights = bump(h * np.arange(-(k := int(8 * spread / h)), k + 1), 0, spread)
        return signal.convolve(np.pad(after, k, "edge"), weights / weights.sum(), "valid")

    def exact(t, s):
        x, steps = s @ [1, 1 - t][:n], round((1 - t) / delta)
        return best(expected(steps), 1 - t, x) if steps else top * prize(x)

    given = {
        "drift": lambda t, s, a: jnp.append(s[1:], a),
        "diffusion": noise * np.eye(n)[:, -1:],
        "reward": lambda t, s, a: -(a[0] ** 2) / 2,
        "terminal": lambda s: top * prize(s[0], xp=jnp),
        "states": fq.Box([-1] * n, [1] * n),
        "actions": fq.Box([-most], [most]),
        "horizon": 1,
        "delta": delta,
    }
    # In two states, Q is steep at the actions that race past the prize.
    return Case(given, exact, covers="q" if n == 1 else "value", size=0.1 * top * n)


def steered_on_a_line(rng):
    return _steered(rng, 1)


def steered_by_a_force(rng):
    return _steered(rng, 2)


def deadline(rng):
    """A store must end in a window that may be thin, and not every state can get there in time.

    It may have a noisy price beside it. With a quadratic cost, it is best filled at an even rate.
    """
    n, delta, speed = rng.integers(1, 3), rng.choice(DELTAS), rng.uniform(0.3, 1.5)
    centre, half, wave = rng.uniform(-0.6, 0.6), spread_over(rng, 1e-3, 0.3), rng.uniform(1, 3)

    def exact(t, s):
        needed = np.maximum(abs(s[:, -1] - centre) - half, 0) / (1 - t)
        price = (n - 1) * np.cos(wave * s[:, 0]) * math.exp(-0.045 * wave**2 * (1 - t))
        value = np.where(needed <= speed, price - (1 - t) * needed**2, -np.inf)
        return np.where(abs(needed - speed) * (1 - t) < 1e-5, np.nan, value)

    def feasible(t, s, a):
        return (t < 1 - 1.5 * delta) | (abs(s[-1] + delta * a[0] - centre) <= half)

    given = {
        "drift": lambda t, s, a: jnp.append(0 * s[1:], a),
        "diffusion": np.array([[0.3], [0]])[-n:],
        "reward": lambda t, s, a: -(a[0] ** 2),
        "terminal": lambda s: (n - 1) * jnp.cos(wave * s[0]),
        "feasible": feasible,
        "states": fq.Box([-1] * n, [1] * n, ["open", ["open", "constrain"][rng.integers(2)]][-n:]),
        "actions": fq.Box([-speed], [speed]),
        "horizon": 1,
        "delta": delta,
    }
    return Case(given, exact)


KINDS = pair_on_a_line, pair_in_a_plane, steered_on_a_line, steered_by_a_force, deadline
outcome = functools.partial(judging.outcome, KINDS)

if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

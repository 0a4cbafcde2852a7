"""Problems paired with their answers: the gallery's, and seeded random ones."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

from . import answers

# The tightest tolerance asked for, over the size of V, by the number of states.
RELATIVE_EPS = {1: 1e-4, 2: 1e-3, 3: 1e-2}

# V(0, s), to 3e-4. The rest of the pendulum's Q* is not known.
PENDULUM = {
    (np.pi, 0): -4.7957,
    (0, 0): -0.1473,
    (np.pi / 2, 0): -2.8441,
    (np.pi / 2, 2): -2.4749,
    (np.pi / 2, -2): -1.1110,
}


@dataclasses.dataclass(frozen=True)
class Case:
    problem: fq.Problem
    size: float  # The largest |V| in the box, at any decision time.
    true_error: Callable[[fq.Solution], float]
    answer: answers.Answer | None = None

    @staticmethod
    def of(problem, answer):
        box = problem.states
        axes = np.linspace(box.low, box.high, 21 if box.dim < 4 else 2).T
        s = np.stack(np.meshgrid(*axes[:10]), axis=-1).reshape(-1, min(box.dim, 10))
        s = np.column_stack([s, np.tile(box.high[10:], (len(s), 1))])
        times = range(len(answers.knots(problem)) - 1)
        size = max(float(np.abs(answer.value(k, s)).max()) for k in times)
        return Case(problem, size, lambda sol: answers.true_error(sol, problem, answer), answer)

    @property
    def tight_eps(self):
        return RELATIVE_EPS[self.problem.states.dim] * self.size

    def at_a_start(self, name):
        """A state that the name draws, and the true error of a solution there at time 0."""
        box = self.problem.states
        start = np.random.default_rng(list(name.encode())).uniform(box.low, box.high)
        value = self.answer.value(0, start[None])[0]
        return start, lambda sol: abs(float(sol.value(0.0, start)) - value)


def lq(n=1, warped=False):
    problem = (fq.gallery.warped_lq if warped else fq.gallery.lq)(n)
    drift = np.column_stack([np.eye(n, k=1) - 0.5 * np.eye(n), np.eye(n)[-1], np.zeros(n)])
    noises = [0.3 * np.outer(row, np.eye(n + 2)[-1]) for row in np.eye(n)]
    reward = -np.diag([1.0] * (n + 1) + [0.0])
    constants = (lambda t, x=x: x for x in (drift, noises, reward))
    unwarp = np.arcsinh if warped else np.asarray
    return Case.of(problem, answers.riccati(problem, *constants, -np.eye(n), unwarp))


def merton():
    problem = fq.gallery.merton()
    answer = answers.lognormal(
        problem,
        growth=lambda a: 0.23 + 0.02 * a[:, 0],
        variance=lambda a: (0.3 * a[:, 0]) ** 2,
        best_action=[0.02 / (0.3 * 0.3**2)],
        expected=lambda forward, variance: forward**0.7 * np.exp(-0.7 * 0.3 * variance / 2),
    )
    return Case.of(problem, answer)


def pendulum():
    def true_error(sol):
        return float(np.abs(sol.value(0, list(PENDULUM)) - np.array([*PENDULUM.values()])).max())

    return Case(fq.gallery.pendulum(), 4.8, true_error)


def uncertain_volatility():
    problem = fq.gallery.uncertain_volatility()
    answer = answers.convolution(
        problem,
        terminal=lambda x: np.maximum(10 - np.abs(np.exp(x) - 100), 0),
        mean=lambda a: 0.1 - a**2 / 2,
        deviation=lambda a: a,
        span=np.log([30, 300]),
        to_x=np.log,
    )
    return Case.of(problem, answer)


def execution():
    problem = fq.gallery.execution()
    return Case.of(problem, answers.least_squares_execution(problem))


def follower():
    problem = fq.gallery.follower()
    return Case.of(problem, answers.convolution(problem, np.square, float, lambda a: 1, (-10, 10)))


GALLERY = {
    "lq": lq,
    "lq-2": functools.partial(lq, 2),
    "warped_lq": functools.partial(lq, 1, warped=True),
    "warped_lq-2": functools.partial(lq, 2, warped=True),
    "warped_lq-3": functools.partial(lq, 3, warped=True),
    "merton": merton,
    "pendulum": pendulum,
    "uncertain_volatility": uncertain_volatility,
    "execution": execution,
    "follower": follower,
}


def random_case(seed):
    """Seeds cycle through both kinds, 1 to 3 states, and 1 or 2 actions."""
    draw = (random_warped_lq, random_option)[seed % 2]
    return draw(np.random.default_rng(seed), n=1 + seed // 2 % 3, m=1 + seed // 6 % 2)


def random_warped_lq(rng, n, m):
    """Linear dynamics in x = arcsinh(s) that vary in time, with noise that reads x and a."""
    size, d = n + m + 1, rng.integers(1, min(n, 2) + 1)
    steady = rng.normal(0, 0.35, (n, size)) - 0.4 * np.eye(n, size)
    swing, rate = rng.normal(0, 0.15, (n, size)), rng.uniform(1, 5)
    noises = rng.normal(0, [0.08] * n + [0.02] * m + [0.2], (d, n, size))
    root = rng.normal(0, 0.3, (size, size))
    reward = -(root @ root.T / 2 + np.diag([0.5] * n + [1.0] * m + [0.0]))
    terminal = -np.diag(rng.uniform(0.2, 1, n))

    def drift_matrix(t, xp=np):
        return steady + swing * xp.sin(rate * t)

    def lifted(s, a):
        return jnp.concatenate([jnp.arcsinh(s), a, jnp.ones(1)])

    def drift(t, s, a):
        variance = ((noises @ lifted(s, a)) ** 2).sum(axis=0)
        return jnp.sqrt(1 + s**2) * (drift_matrix(t, jnp) @ lifted(s, a)) + variance * s / 2

    problem = fq.Problem(
        drift=drift,
        diffusion=lambda t, s, a: jnp.sqrt(1 + s**2)[:, None] * (noises @ lifted(s, a)).T,
        reward=lambda t, s, a: (1 + t / 2) * lifted(s, a) @ reward @ lifted(s, a),
        terminal=lambda s: jnp.arcsinh(s) @ terminal @ jnp.arcsinh(s),
        states=fq.Box(-rng.uniform(0.6, 1.2, n), rng.uniform(0.6, 1.2, n)),
        actions=fq.Box([-3] * m, [3] * m),
        horizon=rng.uniform(0.4, 0.9),
        delta=rng.choice([0.1, 0.15, 0.2]),
        discount=rng.choice([0, 0.3]),
    )
    answer = answers.riccati(
        problem,
        drift_matrix,
        lambda t: noises,
        lambda t: (1 + t / 2) * reward,
        terminal,
        np.arcsinh,
    )
    return Case.of(problem, answer)


def random_option(rng, n, m):
    """A call and a put on the product of n prices. They are convex, so a bound is best."""
    low = rng.uniform(0.1, 0.2, m)
    high, rate, minimize = (
        low + rng.uniform(0.05, 0.15, m),
        rng.uniform(0, 0.08),
        rng.random() < 0.5,
    )
    # Each price has a noise of its own, whose volatility is a mean of the actions.
    mixing = np.eye(m)[np.arange(n) % m] if n >= m else np.full((n, m), 1 / m)
    (call, put), puts = rng.uniform(0.85, 1.15, 2), rng.choice([0, 0.5, 1])

    def expected(forward, variance):
        put_value = answers.black_call(forward, put, variance) - forward + put
        return answers.black_call(forward, call, variance) + puts * put_value

    steps, horizon = rng.integers(3, 9), rng.uniform(0.25, 1)
    problem = fq.Problem(
        drift=lambda t, s, a: rate * s,
        diffusion=lambda t, s, a: jnp.diag((mixing @ a) * s),
        terminal=lambda s: jnp.maximum(s.prod() - call, 0) + puts * jnp.maximum(put - s.prod(), 0),
        states=fq.Box([0.8] * n, [1.25] * n),
        actions=fq.Box(low, high),
        horizon=horizon,
        delta=horizon / steps,
        discount=rate,
        minimize=minimize,
    )
    answer = answers.lognormal(
        problem,
        growth=lambda a: n * rate,
        variance=lambda a: ((a @ mixing.T) ** 2).sum(axis=1),
        best_action=low if minimize else high,
        expected=expected,
    )
    return Case.of(problem, answer)


def rough_case(seed):
    """One state with a nonlinear drift, kinked rewards, switching actions, and any faces."""
    rng = np.random.default_rng(seed)
    faces = ["open", "reflect", "periodic", ("reflect", "open")][seed % 4]
    c, noise = rng.uniform(-1, 1, 8), np.exp(rng.uniform(np.log(0.1), np.log(0.8)))

    def wave(s, k, xp):
        return xp.sin(np.pi * (s + c[k]))

    def drift(s, a, xp=np):
        return a + c[0] * wave(s, 1, xp)

    def deviation(s, a, xp=np):
        return noise * (1 + 0.4 * c[2] * wave(s, 3, xp) + 0.3 * c[4] * a)

    def reward(s, a, xp=np):
        return c[5] * abs(wave(s, 6, xp)) - 0.2 * a * a

    def terminal(s, xp=np):
        return xp.maximum(wave(s, 7, xp), 0)

    problem = fq.Problem(
        drift=lambda t, s, a: drift(s, a, jnp),
        diffusion=lambda t, s, a: deviation(s, a, jnp),
        reward=lambda t, s, a: reward(s, a, jnp),
        terminal=lambda s: terminal(s, jnp),
        states=fq.Box([-1], [1], [faces]),
        actions=fq.Discrete(rng.uniform(-1, 1, 3)),
        horizon=rng.uniform(0.3, 1),
        delta=rng.choice([0.05, 0.1, 0.25]),
        discount=rng.choice([0, 0.5]),
    )
    return Case.of(problem, answers.finite_differences(problem, drift, deviation, reward, terminal))


def named(name):
    """A name of the gallery, or a kind and a seed such as "random-7" or "rough-3".

    The number in "warped_lq-6" is that of the states.
    """
    if name in GALLERY:
        return GALLERY[name]()
    kind, seed = name.split("-")
    warped = functools.partial(lq, warped=True)
    return {"random": random_case, "rough": rough_case, "warped_lq": warped}[kind](int(seed))

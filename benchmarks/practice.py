"""Problems with exits, stopping, constraints, no horizon or no delta, paired with their answers."""

import functools
import math

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q import gallery

from . import answers
from .markov import Chain

FEATURES = ("absorb", "stopping", "feasible", "discount", "endless", "continuous")


def continuous_follower():
    given = gallery.follower()
    rest = {k: getattr(given, k) for k in ("drift", "diffusion", "terminal", "states", "horizon")}
    return fq.Problem(**rest, actions=fq.Box([-1], [1]), delta=None, minimize=True)


def dividend_call(date=0.403):
    """An American call. The state is the price net of a dividend of 5."""

    def exercise(t, s):
        return jnp.maximum(s - 100 + (t < date) * 5 * jnp.exp(-0.05 * (date - t)), 0)

    return fq.Problem(
        drift=lambda t, s, a: 0.05 * s,
        diffusion=lambda t, s, a: 0.2 * s,
        terminal=lambda s: jnp.maximum(s - 100, 0),
        stopping=exercise,
        discount=0.05,
        states=fq.Box([80], [120]),
        horizon=1,
        delta=None,
    )


def pension():
    """Forty years of saving, with a share in stocks."""
    return fq.Problem(
        drift=lambda t, s, a: (0.03 + 0.07 * a) * s + 8,
        diffusion=lambda t, s, a: 0.2 * a * s,
        terminal=lambda s: -1000 / s,
        states=fq.Box([5], [100]),
        actions=fq.Box([0], [1]),
        horizon=40,
        delta=None,
    )


def _butterfly(steps):
    return functools.partial(gallery.uncertain_volatility, steps=steps)


# A problem, and V(0) at some states as it is quoted. The puts are Longstaff and Schwartz's, and
# the continuous butterfly is Pooley, Forsyth and Vetzal's.
QUOTED = {
    "butterfly-4": (_butterfly(4), {100: "2.561842"}),
    "butterfly-64": (_butterfly(64), {100: "2.316588"}),
    "butterfly-continuous": (_butterfly(None), {100: "2.29769"}),
    "execution-continuous": (functools.partial(gallery.execution, None), {1: "0.31729329"}),
    "follower-continuous": (continuous_follower, {0: "0.333369"}),
    "bermudan_put": (gallery.bermudan_put, {36: "4.478", 38: "3.250", 40: "2.314"}),
    "american_put": (functools.partial(gallery.bermudan_put, delta=None), {36: "4.4867"}),
    "dividends": (gallery.dividends, {0.5: "1.079111", 1: "1.650077", 2: "2.447030"}),
    "two_rates": (gallery.two_rates, {100: "2.958454"}),
    "max_call": (gallery.max_call, {(100, 100): "13.902"}),
    "heston_put": (
        gallery.heston_put,
        {(9, 0.0625): "1.1076", (10, 0.0625): "0.5200", (11, 0.0625): "0.2137"},
    ),
    "pension": (pension, {5: "-0.57008", 10: "-0.54769", 100: "-0.33295"}),
    "lqg-2": (gallery.lqg, {(0, 0): "0.399817"}),
}


def quoted(name):
    """A problem, its eps, and the true error beyond the rounding of the quoted figures."""
    build, values = QUOTED[name]

    def true_error(sol):
        misses = (
            abs(float(sol.value(0, s)) - float(x)) - 0.5 / 10 ** len(x.split(".")[1])
            for s, x in values.items()
        )
        return max(*misses, 1e-9)

    return build(), 5e-3 if name == "max_call" else 2e-3, true_error


def mixed(seed):
    """A random problem in one state. The bits of the seed say which `FEATURES` it has."""
    has = {name: bool(seed >> k & 1) for k, name in enumerate(FEATURES)}
    rng = np.random.default_rng(seed)
    c, noise, rate = rng.uniform(-1, 1, 12), rng.uniform(0.3, 0.7), rng.uniform(0.3, 1)
    actions = np.sort(rng.uniform(-1, 1, 3))
    other = rng.choice(["absorb", "reflect", "open"])
    faces = ("absorb", other) if has["absorb"] else ("reflect", other.replace("absorb", "open"))

    def functions(xp):
        def terminal(s):
            return xp.maximum(0.5 * xp.sin(2 * (s + c[7])), 0)

        return {
            "drift": lambda s, a: a + c[0] * xp.sin(2 * (s + c[1])) - 0.7 * s,
            "deviation": lambda s, a: (
                noise * (1 + 0.3 * c[2] * xp.sin(2 * s + c[3]) + 0.3 * c[4] * a)
            ),
            "reward": lambda s, a: c[5] * xp.cos(2 * (s + c[6])) - 0.2 * a * a,
            "terminal": terminal,
            "stopping": lambda s: terminal(s) - 0.5 * abs(c[8]) * abs(s - c[9]),
            "exit_value": lambda s: terminal(s) + 0.2 * abs(c[10]),
            "feasible": lambda s, a: (a == xp.asarray(actions)[1]) | (a * c[11] <= 0.3 * s),
            "discount": lambda s, a: rate * (1 + has["discount"] * (0.5 * xp.sin(3 * s) + 0.3 * a)),
        }

    f = functions(jnp)
    horizon = math.inf if has["endless"] else rng.choice([0.5, 1.0])
    problem = fq.Problem(
        drift=lambda t, s, a: f["drift"](s, a),
        diffusion=lambda t, s, a: f["deviation"](s, a),
        reward=lambda t, s, a: f["reward"](s, a),
        terminal=f["terminal"],
        stopping=(lambda t, s: f["stopping"](s)) if has["stopping"] else None,
        exit_value=(lambda t, s: f["exit_value"](s)) if has["absorb"] else None,
        feasible=(lambda t, s, a: f["feasible"](s, a)) if has["feasible"] else None,
        discount=(lambda t, s, a: f["discount"](s, a)) if has["discount"] else rate,
        states=fq.Box([-1], [1], [faces]),
        actions=fq.Discrete(actions),
        horizon=horizon,
        delta=None if has["continuous"] else rng.choice([0.05, 0.1, 0.25]),
    )

    def true_error(sol):
        s = answers.draw(np.random.default_rng(0), problem.states, 2000)
        exact = Chain(problem, functions(np)).values(sol.times)
        return max(
            float(np.abs(sol.value(t, s) - v(s)).max())
            for t, v in zip(sol.times, exact, strict=True)
        )

    return problem, 1e-2 if has["continuous"] else 3e-3, true_error


def named(name):
    return quoted(name) if name in QUOTED else mixed(int(name.removeprefix("mixed-")))

"""Seeded problems in other units, which must have the same answers.

    python -m benchmarks.rescaled [first seed] [count] [processes]

The states, the actions, the time and the rewards are each multiplied by a factor from 1e-9 to 1e12.
A solve is judged against that of the problem in its first units, at a tenth of the tolerance.
"""

import functools
import math
import sys
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

from . import judging

EPS = 3e-3


class Units(NamedTuple):
    state: float = 1.0
    action: float = 1.0
    time: float = 1.0
    reward: float = 1.0


def restated(given, units):
    """The problem whose states, actions, times and rewards are `units` times those `given`."""
    state, action, time, reward = map(float, units)
    factors = {"drift": state / time, "diffusion": state / time**0.5, "reward": reward / time}
    factors |= dict.fromkeys(("terminal", "stopping", "exit_value"), reward) | {"feasible": True}

    def scaled(function, factor):
        def in_new_units(*point):
            sizes = (state,) if len(point) == 1 else (time, state, action)
            return factor * function(*map(jnp.divide, point, sizes))

        return in_new_units

    def box(name, unit):
        old = given[name]
        return fq.Box(unit * old.low, unit * old.high, list(old.boundary))

    new = {name: scaled(given[name], x) for name, x in factors.items() if name in given}
    new |= {"states": box("states", state), "discount": given.get("discount", 0.0) / time}
    new |= {"actions": box("actions", action)} if "actions" in given else {}
    new |= {name: given[name] and time * given[name] for name in ("horizon", "delta")}
    return fq.Problem(**new)


def regulator(actions=(-2, 2), horizon=1.0):
    return {
        "drift": lambda t, s, a: a - jnp.sin(s),
        "diffusion": lambda t, s, a: 0.3 + 0 * s,
        "reward": lambda t, s, a: -(s @ s + a @ a),
        "terminal": lambda s: -abs(s[0]),
        "states": fq.Box([-1], [1]),
        "actions": fq.Box(*actions),
        "discount": 0.5,
        "horizon": horizon,
    }


def put():
    return {
        "drift": lambda t, s, a: 0.06 * s,
        "diffusion": lambda t, s, a: 0.3 * s,
        "terminal": lambda s: jnp.maximum(1 - s[0], 0),
        "stopping": lambda t, s: jnp.maximum(1 - s[0], 0),
        "states": fq.Box([0.7], [1.3]),
        "discount": 0.06,
        "horizon": 1.0,
    }


def exit_time():
    """With no discount and no horizon."""
    return {
        "drift": lambda t, s, a: a,
        "diffusion": lambda t, s, a: 1 + 0 * s,
        "reward": lambda t, s, a: -(1 + a @ a),
        "exit_value": lambda t, s: s[0] / 4,
        "states": fq.Box([-1], [1], "absorb"),
        "actions": fq.Box([-1], [1]),
        "horizon": math.inf,
    }


def seasons():
    """With a date, and a constraint on the action."""
    return regulator() | {
        "reward": lambda t, s, a: (t > 0.37) * s[0] - a @ a,
        "feasible": lambda t, s, a: a[0] <= 0.2 + s[0] ** 2,
    }


def perpetual():
    return regulator(horizon=math.inf)


def any_action():
    return regulator((-math.inf, math.inf))


def saver():
    return {
        "drift": lambda t, s, a: 0.2 + 0.03 * s - a,
        "reward": lambda t, s, a: 0.1 * jnp.log(a[0]),
        "states": fq.Box([0], [2], [("constrain", "open")]),
        "actions": fq.Box([0], [math.inf]),
        "discount": 0.1,
        "horizon": math.inf,
    }


KINDS = regulator, put, exit_time, seasons, perpetual, any_action, saver


@functools.cache
def in_first_units(kind, delta):
    problem = restated(kind() | {"delta": delta}, Units())
    return fq.solve(problem, EPS / 10, method="grid", covers="value", progress=False)


def compared(kind, delta, units, patience=judging.PATIENCE):
    """Solve in the new `units`. Return the error that is reported, and the least that is true."""
    first, problem = in_first_units(kind, delta), restated(kind() | {"delta": delta}, units)
    options = {"method": "grid", "covers": "value", "max_seconds": patience, "progress": False}
    sol = fq.solve(problem, EPS * units.reward, **options)
    s = np.linspace(kind()["states"].low, kind()["states"].high, 101)
    miss = abs(sol.value(0, s * units.state) / units.reward - first.value(0, s)).max()
    return sol.error / units.reward, float(miss) - first.error


def outcome(seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    units = Units(*10 ** rng.uniform(-9, 12, 4))
    is_bounded = "actions" not in kind() or kind()["actions"]._is_bounded
    delta = 0.25 if is_bounded and rng.random() < 0.5 else None
    label = f"{seed} {kind.__name__}, delta={delta}, {np.round(np.log10(units), 1)}"
    try:
        reported, true = compared(kind, delta, units)
    except fq.Error as error:
        return judging.Outcome(f"{label}: {error}")
    ratio = reported / max(true, reported / 1e3)
    return judging.Outcome(label, True, ratio, ratio)


if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))

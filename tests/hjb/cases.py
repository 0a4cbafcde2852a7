"""Problems of continuous control with closed forms, and their solutions, each found once."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import fbsde_q as fq
from benchmarks import textbook
from fbsde_q._hjb import solver as differences


def execution_weight(t):
    """w(t), where V = w q^2 and the best rate is 10 w q."""
    return 10**-0.5 / np.tanh(10**0.5 * (1 - t) + np.arctanh(0.1 * 10**-0.5))


def european_put(volatility=0.2, delta=None):
    return fq.Problem(
        drift=lambda t, s, a: 0.06 * s,
        diffusion=lambda t, s, a: volatility * s,
        terminal=lambda s: jnp.maximum(40 - s, 0),
        states=fq.Box([30], [50]),
        horizon=1.0,
        delta=delta,
        discount=0.06,
    )


def black_scholes(t, s, volatility=0.2):
    """The price of that put, and its delta, gamma and vega."""
    spread, strike = volatility * np.sqrt(1 - t), 40 * np.exp(-0.06 * (1 - t))
    d = np.log(s / strike) / spread + spread / 2
    density = np.exp(-(d**2) / 2) / math.sqrt(2 * math.pi)
    price = strike * special.ndtr(spread - d) - s * special.ndtr(-d)
    return price, -special.ndtr(-d), density / (s * spread), s * density * np.sqrt(1 - t)


def steering(noise=0.5, n=1, horizon=1.0, **more):
    """Each of n states costs its square, and an action that costs its square moves the first."""
    given = {
        "drift": lambda t, s, a: a[0] * np.eye(n)[0] - s * (np.arange(n) > 0),
        "diffusion": lambda t, s, a: noise * jnp.eye(n),
        "reward": lambda t, s, a: s @ s + a @ a,
        "states": fq.Box([-1] * n, [1] * n),
        "actions": fq.Box([-4], [4]),
        "horizon": horizon,
        "delta": None,
        "discount": 1.0 if horizon == math.inf else 0.0,
        "minimize": True,
    }
    return fq.Problem(**given | more)


def unbounded(end=math.inf):
    return steering(horizon=math.inf, actions=fq.Box([-end], [end]))


def steering_value(t, s, noise=0.5, horizon=1.0):
    """By the Riccati equation. `s` has a row for each point."""
    if horizon == math.inf:
        weights = integrals = np.array([(5**0.5 - 1) / 2, 1 / 3])
    else:
        left = horizon - t
        weights = np.array([np.tanh(left), -np.expm1(-2 * left) / 2])
        integrals = np.array([np.log(np.cosh(left)), (left - weights[1]) / 2])
    n = np.shape(s)[-1]
    return np.square(s) @ weights[:n] + noise**2 * integrals[:n].sum()


_CASES = {
    "execution": (lambda: fq.gallery.execution(None), 3e-4),
    "european": (european_put, 3e-4),
    "perpetual": (lambda: textbook.perpetual_put()[0], 1e-3),
    "regulator": (lambda: textbook.regulator()[0], 2e-2),
    "steering": (steering, 1e-2),
    "unbounded": (unbounded, 1e-3),
}


@functools.cache
def solved(name):
    build, eps = _CASES[name]
    return fq.solve(build(), eps)


def first_grid(given):
    """Return the model, the mesh and the scheme of the first grid that `solve` would step on."""

    class Reached(BaseException):
        pass

    def stop(*arguments):
        raise Reached(*arguments[:3])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differences, "solve_backward", stop)
        with pytest.raises(Reached) as caught:
            fq.solve(given, 1e-2)
    return caught.value.args

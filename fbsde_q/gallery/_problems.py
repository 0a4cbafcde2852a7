"""The gallery's problems, written as a user would write them."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._problem.problem import Problem
from .._problem.sets import Box, Discrete


def lq(n: int = 1) -> Problem:
    """Steer a chain of n coupled states to zero, at quadratic cost. The action moves the last."""
    coupling, push = np.eye(n, k=1) - 0.5 * np.eye(n), np.eye(n)[-1]
    return Problem(
        drift=lambda t, s, a: coupling @ s + push * a[0],
        diffusion=lambda t, s, a: 0.3 * np.eye(n),
        reward=lambda t, s, a: -(s @ s + a @ a),
        terminal=lambda s: -(s @ s),
        states=Box([-1] * n, [1] * n),
        actions=Box([-4], [4]),
        horizon=1.0,
        delta=0.1,
        discount=0.1,
    )


def warped_lq(n: int = 1) -> Problem:
    """`lq` seen through s = sinh(x): nonlinear drift, and noise that depends on the state."""
    coupling, push = np.eye(n, k=1) - 0.5 * np.eye(n), np.eye(n)[-1]

    def drift(t: Array, s: Array, a: Array) -> Array:
        return jnp.sqrt(1 + s**2) * (coupling @ jnp.arcsinh(s) + push * a[0]) + 0.3**2 / 2 * s

    return Problem(
        drift=drift,
        diffusion=lambda t, s, a: 0.3 * jnp.diag(jnp.sqrt(1 + s**2)),
        reward=lambda t, s, a: -(jnp.sum(jnp.arcsinh(s) ** 2) + a @ a),
        terminal=lambda s: -jnp.sum(jnp.arcsinh(s) ** 2),
        states=Box([-np.sinh(1)] * n, [np.sinh(1)] * n),
        actions=Box([-4], [4]),
        horizon=1.0,
        delta=0.1,
        discount=0.1,
    )


def oscillators(n: int = 3, coupling: float = 0.5) -> Problem:
    """Calm a ring of n noisy oscillators, coupled by the sines of their gaps, by pushing the last.

    The states are the position and the speed of each in turn.
    """
    push, noises = np.eye(n)[-1], np.kron(np.eye(n), [[0], [0.2]])

    def drift(t: Array, s: Array, a: Array) -> Array:
        x, v = s[::2], s[1::2]
        pull = jnp.sin(jnp.roll(x, 1) - x) + jnp.sin(jnp.roll(x, -1) - x)
        return jnp.stack([v, coupling * pull - jnp.sin(x) - v / 2 + push * a[0]], axis=1).ravel()

    return Problem(
        drift=drift,
        diffusion=lambda t, s, a: noises,
        reward=lambda t, s, a: s @ s + a @ a,
        states=Box([-0.5] * 2 * n, [0.5] * 2 * n),
        actions=Box([-2], [2], names="push"),
        horizon=1.0,
        delta=0.1,
        minimize=True,
    )


def merton(volatility: float = 0.3, delta: float | None = 0.25) -> Problem:
    """Choose the share of wealth to hold in a risky asset, for power utility at the end."""
    return Problem(
        drift=lambda t, w, a: (0.23 + 0.02 * a) * w,
        diffusion=lambda t, w, a: volatility * a * w,
        terminal=lambda w: w**0.7,
        states=Box([0.5], [2], names="wealth"),
        actions=Box([0], [1], names="risky share"),
        horizon=2.0,
        delta=delta,
    )


def pendulum(
    noise: float = 0.6,
    delta: float | None = 0.1,
    gravity: float = 4.0,
    damping: float = 0.2,
    torque_cost: float = 0.05,
) -> Problem:
    """Swing a noisy pendulum up to the angle 0, with a torque too weak to lift it directly."""
    return Problem(
        drift=lambda t, s, a: jnp.array([s[1], gravity * jnp.sin(s[0]) - damping * s[1] + a[0]]),
        diffusion=lambda t, s, a: jnp.array([[0.0], [noise]]),
        reward=lambda t, s, a: jnp.cos(s[0]) - 1 - 0.05 * s[1] ** 2 - torque_cost * a[0] ** 2,
        terminal=lambda s: jnp.cos(s[0]) - 1,
        states=Box(
            [-np.pi, -4], [np.pi, 4], boundary=["periodic", "open"], names=["angle", "speed"]
        ),
        actions=Box([-2], [2], names="torque"),
        horizon=2.0,
        delta=delta,
        discount=0.1,
    )


def uncertain_volatility(low: float = 0.15, high: float = 0.25, steps: int | None = 16) -> Problem:
    """The lowest price of a butterfly spread whose volatility may switch between two values."""
    return Problem(
        drift=lambda t, s, a: 0.1 * s,
        diffusion=lambda t, s, a: a * s,
        terminal=lambda s: jnp.maximum(10 - jnp.abs(s - 100), 0),
        states=Box([70], [130], names="price"),
        actions=Discrete([low, high], names="volatility"),
        horizon=0.25,
        delta=steps and 0.25 / steps,
        discount=0.1,
        minimize=True,
    )


def execution(delta: float | None = 0.1) -> Problem:
    """Sell a position, weighing the cost of trading fast against the risk of holding on."""
    fastest = 1 / delta if delta else 100  # Enough to close any position in one step, or at T.
    return Problem(
        drift=lambda t, q, a: -a,
        reward=lambda t, q, a: 0.1 * a**2 + q**2,
        terminal=lambda q: 10 * q**2,
        states=Box([-1], [1], names="position"),
        actions=Box([-fastest], [fastest], names="selling rate"),
        horizon=1.0,
        delta=delta,
        minimize=True,
    )


def follower(delta: float | None = 1 / 16) -> Problem:
    """Keep a Brownian motion near zero by pushing left or right at full speed."""
    return Problem(
        drift=lambda t, s, a: a,
        diffusion=lambda t, s, a: 1.0,
        terminal=lambda s: s**2,
        states=Box([-2], [2]),
        actions=Discrete([-1, 1]),
        horizon=1.0,
        delta=delta,
        minimize=True,
    )


def bermudan_put(
    volatility: float = 0.2, delta: float | None = 1 / 50, rate: float = 0.06, dividend: float = 0.0
) -> Problem:
    """A put with strike 40 that may be exercised at each decision. `delta=None` is American."""
    return Problem(
        drift=lambda t, s, a: (rate - dividend) * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: jnp.maximum(40 - s, 0),
        terminal=lambda s: jnp.maximum(40 - s, 0),
        states=Box([30], [50], names="price"),
        horizon=1.0,
        delta=delta,
        discount=rate,
    )


def heston_put(
    speed: float = 5.0,
    mean: float = 0.16,
    swing: float = 0.9,
    correlation: float = 0.1,
    rate: float = 0.1,
) -> Problem:
    """An American put with strike 10, on a price whose variance follows a square-root process."""

    def diffusion(t: Array, s: Array, a: Array) -> Array:
        own = swing * jnp.sqrt(1 - correlation**2)
        return jnp.sqrt(s[1]) * jnp.array([[s[0], 0], [swing * correlation, own]])

    return Problem(
        drift=lambda t, s, a: jnp.array([rate * s[0], speed * (mean - s[1])]),
        diffusion=diffusion,
        stopping=lambda t, s: jnp.maximum(10 - s[0], 0),
        terminal=lambda s: jnp.maximum(10 - s[0], 0),
        states=Box([8, 0.04], [12, 0.25], names=["price", "variance"]),
        horizon=0.25,
        delta=None,
        discount=rate,
    )


def dividends(discount: float = 0.5, delta: float | None = None) -> Problem:
    """Pay dividends out of a noisy surplus, which ends for good when it reaches zero."""
    return Problem(
        drift=lambda t, s, a: 1 - a,
        diffusion=lambda t, s, a: 1.0,
        reward=lambda t, s, a: a,
        states=Box([0], [3], boundary=[("absorb", "open")], names="surplus"),
        actions=Box([0], [2], names="dividend rate"),
        horizon=math.inf,
        delta=delta,
        discount=discount,
    )


def two_rates(lend: float = 0.01, borrow: float = 0.06, delta: float | None = None) -> Problem:
    """The price of a call spread, when its hedge borrows at a higher rate than it lends."""
    return Problem(
        drift=lambda t, s, a: a * s,
        diffusion=lambda t, s, a: 0.2 * s,
        terminal=lambda s: jnp.maximum(s - 95, 0) - 2 * jnp.maximum(s - 105, 0),
        states=Box([85], [115], names="price"),
        actions=Discrete([lend, borrow], names="rate"),
        horizon=0.25,
        delta=delta,
        discount=lambda t, s, a: a,
    )


def max_call(n: int = 2) -> Problem:
    """A call on the dearest of n independent assets, with nine dates of exercise."""
    return Problem(
        drift=lambda t, s, a: -0.05 * s,
        diffusion=lambda t, s, a: 0.2 * jnp.diag(s),
        stopping=lambda t, s: jnp.maximum(s.max() - 100, 0),
        terminal=lambda s: jnp.maximum(s.max() - 100, 0),
        states=Box([90] * n, [110] * n),
        horizon=3.0,
        delta=1 / 3,
        discount=0.05,
    )


def lqg(n: int = 2, strength: float = 1.0, delta: float | None = None) -> Problem:
    """Steer n noisy states, each with an action of its own, against a logarithmic final cost."""
    fastest = math.sqrt(strength)  # The best action is that times a slope of at most 1.
    return Problem(
        drift=lambda t, s, a: 2 * math.sqrt(strength) * a,
        diffusion=lambda t, s, a: math.sqrt(2) * jnp.eye(n),
        reward=lambda t, s, a: a @ a,
        terminal=lambda s: jnp.log((1 + s @ s) / 2),
        states=Box([-1] * n, [1] * n),
        actions=Box([-fastest] * n, [fastest] * n),
        horizon=1.0,
        delta=delta,
        minimize=True,
    )

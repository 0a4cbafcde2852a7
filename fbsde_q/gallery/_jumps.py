"""The gallery's problems with jumps, regimes, interventions, targets or a long-run average."""

import math

import jax.numpy as jnp
from jaxtyping import Array
from scipy import stats

from .._problem.jumps import Impulse, Jump, Push, Switching
from .._problem.problem import Problem
from .._problem.sets import Box, Discrete


def jump_put(
    volatility: float = 0.15, rate: float = 0.05, intensity: float = 0.1, american: bool = True
) -> Problem:
    """A put in Merton's jump diffusion: now and then the price is multiplied by a lognormal."""
    mean, deviation = -0.9, 0.45
    growth = rate - intensity * (jnp.exp(mean + deviation**2 / 2) - 1)
    crash = Jump(intensity, lambda t, s, a, z: s * jnp.exp(z), marks=stats.norm(mean, deviation))
    return Problem(
        drift=lambda t, s, a: growth * s,
        diffusion=lambda t, s, a: volatility * s,
        jumps=[crash],
        stopping=(lambda t, s: jnp.maximum(100 - s, 0)) if american else None,
        terminal=lambda s: jnp.maximum(100 - s, 0),
        states=Box([80], [120], names="price"),
        horizon=0.25,
        delta=None,
        discount=rate,
    )


def huggett(interest: float = 0.03, discount: float = 0.05) -> Problem:
    """A household that saves against an income which switches, and may borrow only so much."""
    return Problem(
        drift=lambda t, s, a: s[1] + interest * s[0] - a,
        reward=lambda t, s, a: -1 / a[0],
        jumps=[Switching("income", [[-1.2, 1.2], [1.2, -1.2]])],
        states=[
            Box([-0.1], [2], [("constrain", "open")], names="wealth"),
            Discrete([0.1, 0.2], names="income"),
        ],
        actions=Box([0], [math.inf], names="consumption"),
        horizon=math.inf,
        delta=None,
        discount=discount,
    )


def market_maker(limit: int = 5, decay: float = 1.5, horizon: float = 10.0) -> Problem:
    """Quote a bid and an ask. A wider quote pays more, and is filled less often."""

    def fill(quote: int, change: int) -> Jump:
        return Jump(
            rate=lambda t, s, a: jnp.exp(-decay * a[quote]) * (change * s[0] < limit),
            to=lambda t, s, a: s + change,
            reward=lambda t, s, a: a[quote],
        )

    return Problem(
        reward=lambda t, s, a: -0.01 * s**2,
        terminal=lambda s: -0.05 * s**2,
        jumps=[fill(0, 1), fill(1, -1)],
        states=Discrete(range(-limit, limit + 1), names="inventory"),
        actions=Box([-2, -2], [4, 4], names=["bid", "ask"]),
        horizon=horizon,
        delta=None,
    )


def entry_exit(volatility: float = 0.2, entry: float = 3.0, exit: float = 2.0) -> Problem:
    """Dixit's firm, which pays to start producing at a random price, and pays again to stop."""
    return Problem(
        diffusion=lambda t, s, a: volatility * s[0],
        reward=lambda t, s, a: s[1] * (s[0] - 1),
        interventions=[
            Impulse(
                to=lambda t, s: jnp.array([s[0], 1 - s[1]]),
                reward=lambda t, s: -jnp.where(s[1] == 0, entry, exit),
            )
        ],
        states=[Box([0.3], [2.5], names="price"), Discrete([0, 1], names="active")],
        horizon=math.inf,
        delta=None,
        discount=0.04,
    )


def cash(fee: float = 1.0, discount: float = 0.1) -> Problem:
    """Keep a noisy balance near zero. A fixed fee moves it anywhere."""
    return Problem(
        diffusion=lambda t, s, a: 1.0,
        reward=lambda t, s, a: s**2,
        interventions=[Impulse(lambda t, s, to: to, reward=fee, choices=Box([-3], [3]))],
        states=Box([-3], [3], names="balance"),
        horizon=math.inf,
        delta=None,
        discount=discount,
        minimize=True,
    )


def de_finetti(discount: float = 0.5) -> Problem:
    """`dividends` with no limit on their rate: all that is above a barrier is paid out at once."""
    return Problem(
        drift=lambda t, s, a: 1.0,
        diffusion=lambda t, s, a: 1.0,
        interventions=[Push(direction=-1.0, reward=1.0)],
        states=Box([0], [3], boundary=[("absorb", "open")], names="surplus"),
        horizon=math.inf,
        delta=None,
        discount=discount,
    )


def circle(noise: float = 1.0) -> Problem:
    """Hold a noisy angle near zero, at the least long-run mean cost."""
    return Problem(
        drift=lambda t, s, a: a,
        diffusion=lambda t, s, a: noise,
        reward=lambda t, s, a: a**2 / 2 + 1 - jnp.cos(s),
        states=Box([-math.pi], [math.pi], "periodic", names="angle"),
        actions=Box([-math.inf], [math.inf]),
        horizon=math.inf,
        delta=None,
        average=True,
        minimize=True,
    )


def disc(warp: float = 0.0) -> Problem:
    """The mean time that Brownian motion takes to leave the unit disc.

    With a `warp`, time counts at the rate `1 + warp * s @ s`.
    """
    return Problem(
        diffusion=lambda t, s, a: jnp.eye(2),
        reward=lambda t, s, a: 1 + warp * s @ s,
        domain=lambda s: 1 - s @ s,
        states=Box([-1, -1], [1, 1], names=["x", "y"]),
        horizon=math.inf,
        delta=None,
    )


def eikonal(radius: float = 0.3) -> Problem:
    """The least time, at unit speed, to a disc about (0.6, 0), round an obstacle about (0, 0)."""

    def to_target(s: Array) -> Array:
        return jnp.linalg.norm(s - jnp.array([0.6, 0])) - 0.2

    def to_obstacle(s: Array) -> Array:
        return jnp.linalg.norm(s) - radius

    return Problem(
        drift=lambda t, s, a: jnp.array([jnp.cos(a[0]), jnp.sin(a[0])]),
        reward=lambda t, s, a: 1.0,
        domain=lambda s: jnp.minimum(to_target(s), to_obstacle(s)),
        exit_value=lambda t, s: jnp.where(to_obstacle(s) < to_target(s), 10.0, 0.0),
        states=Box([-1, -1], [1, 1], "constrain", names=["x", "y"]),
        actions=Box([-math.pi], [math.pi], names="heading"),
        horizon=math.inf,
        delta=None,
        minimize=True,
    )

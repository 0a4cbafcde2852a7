"""The promise on a mean-reverting process, where a richer step would understate the error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import fbsde_q as fq
from fbsde_q._error.substeps import RICHARDSON, resolving_substeps, richardson_factor
from fbsde_q._plan import scheme_of
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from tests.helpers import problem

S, TIMES = np.linspace(-1, 1, 401), (np.arange(2000) + 0.5) / 2000


def reverting(speed, noise, t, push=0.0):
    """Return the mean and the deviation of an Ornstein-Uhlenbeck process that starts from S."""
    spread = noise * np.sqrt(-np.expm1(-2 * speed * t) / (2 * speed))
    return np.multiply.outer(S - push / speed, np.exp(-speed * t)) + push / speed, spread


def positive_part(mean, spread):
    z = mean / spread
    return spread * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))


def ramp(x):
    return jax.scipy.special.ndtr(x / 0.02)


def mean_of_ramp(mean, spread):
    return special.ndtr(mean / np.hypot(spread, 0.02))


@pytest.mark.parametrize("representation", [fq.Grid(), fq.Chebyshev()], ids=["grid", "basis"])
def test_noise_that_outlasts_the_drift_does_not_wash_out_a_wave(representation):
    """With one sub-step and with two alike, the wave averages to 0. It is worth 0.17."""
    given = problem(
        drift=lambda t, s, a: -20 * s, diffusion=3.0, terminal=lambda s: jnp.cos(4 * s[0]), delta=1
    )
    mean, spread = reverting(20, 3, 1)
    sol = fq.solve(given, 0.05, method="grid", representation=representation)
    assert abs(sol.value(0, S) - np.cos(4 * mean) * np.exp(-8 * spread**2)).max() <= sol.error


def solved(speed, noise, push, eps=0.05, **payoff):
    given = problem(drift=lambda t, s, a: push - speed * s, diffusion=noise, delta=1, **payoff)
    return fq.solve(given, eps, method="grid")


def test_a_capped_reward_that_the_drift_crosses():
    sol = solved(1.72, 0.548, 0.0, reward=lambda t, s, a: jnp.minimum(s[0], 0.559))
    mean, spread = reverting(1.72, 0.548, TIMES)
    exact = (mean - positive_part(mean - 0.559, spread)).mean(axis=1)
    assert abs(sol.value(0, S) - exact).max() <= sol.error


def test_a_steep_reward_just_past_the_box():
    """The end of the grid explains the change under twice the sub-steps, so it must cover it."""
    sol = solved(5.93, 0.98, 0.28, reward=lambda t, s, a: ramp(s[0] - 1.09))
    mean, spread = reverting(5.93, 0.98, TIMES, 0.28)
    assert abs(sol.value(0, S) - mean_of_ramp(mean - 1.09, spread).mean(axis=1)).max() <= sol.error


def test_a_steep_payoff_that_moves_into_wider_cells():
    sol = solved(0.8765, 0.02995, -0.1548, 0.02, terminal=lambda s: ramp(s[0] - 0.2086))
    mean, spread = reverting(0.8765, 0.02995, 1, -0.1548)
    assert abs(sol.value(0, S) - mean_of_ramp(mean - 0.2086, spread)).max() <= sol.error


@pytest.mark.parametrize(
    ("speed", "noise", "push", "strike"),
    [(0.8991, 0.0252, 0.2424, 0.2034), (0.4598, 0.0465, -0.0327, 0.2412)],
)
def test_a_kink_under_noise_that_is_narrower_than_a_cell(speed, noise, push, strike):
    sol = solved(speed, noise, push, terminal=lambda s: jnp.maximum(s[0] - strike, 0))
    mean, spread = reverting(speed, noise, 1, push)
    assert abs(sol.value(0, S) - positive_part(mean - strike, spread)).max() <= sol.error


@pytest.mark.parametrize(
    ("reward", "is_rough"),
    [
        (lambda s, a: jnp.cos(s) - 100 * s**2, False),
        (lambda s, a: s - jnp.abs(a), False),
        (lambda s, a: jnp.abs(s - 0.3) - 100 * s**2, True),
        (lambda s, a: jnp.tanh(s / 0.01), True),
    ],
)
def test_a_function_is_rough_if_a_sub_step_does_not_resolve_it(reward, is_rough):
    given = problem(diffusion=0.3, reward=lambda t, s, a: reward(s, a), actions=fq.Box([-1], [1]))
    scheme = scheme_of(fq.Plan.uniform(given, 8))
    assert (richardson_factor(Sampler(given, model_of(given)), scheme) > RICHARDSON) == is_rough


@pytest.mark.parametrize(("coupling", "substeps"), [(0.0, 1), (1.0, 20)])
def test_a_fast_state_needs_sub_steps_only_if_noise_reaches_it(coupling, substeps):
    given = problem(
        drift=lambda t, s, a: jnp.array([s[1] - s[0], 195 * (coupling * s[0] - s[1])]),
        diffusion=np.array([[1.0], [0.0]]),
        states=fq.Box([-1, -1], [1, 1]),
    )
    assert resolving_substeps(Sampler(given, model_of(given)), 0.1) == substeps


WAVES = {
    "washed out at once": {"noise": 2.0, "rate": 0.01, "delta": 4},
    "and discounted": {"noise": 1.0, "rate": 5.0, "delta": 4},
    "discounted at once": {"noise": 0.3, "rate": 3.0, "delta": 2},
}


@pytest.mark.parametrize("case", WAVES.values(), ids=WAVES)
def test_a_reward_that_fades_before_the_middle_of_a_sub_step(case):
    noise, rate = case["noise"], case["rate"]
    given = problem(
        diffusion=noise,
        reward=lambda t, s, a: jnp.cos(3 * s[0]),
        discount=rate,
        horizon=4,
        delta=case["delta"],
    )
    sol, fading = fq.solve(given, 0.03, method="grid"), rate + (3 * noise) ** 2 / 2
    exact = np.cos(3 * S) * -np.expm1(-4 * fading) / fading
    assert abs(sol.value(0, S) - exact).max() <= sol.error


def test_a_wave_on_a_circle_that_the_noise_goes_round_within_a_sub_step():
    given = problem(
        diffusion=1.0,
        reward=lambda t, s, a: jnp.sin(3 * jnp.pi * s[0]),
        states=fq.Box([-1], [1], "periodic"),
        delta=0.5,
    )
    sol = fq.solve(given, 0.03, method="grid")
    assert abs(sol.value(0, S) - np.sin(3 * np.pi * S) / (4.5 * np.pi**2)).max() <= sol.error


def test_a_ripple_in_the_drift_that_the_noise_washes_out():
    """To first order in its height, it adds height sin(k s) / kappa to the mean."""
    height, k = 0.05, 6
    given = problem(
        drift=lambda t, s, a: height * jnp.sin(k * s),
        diffusion=1.5,
        terminal=lambda s: s[0],
        delta=1,
    )
    sol, kappa = fq.solve(given, 1e-3, method="grid"), (1.5 * k) ** 2 / 2
    assert abs(sol.value(0, S) - S - height * np.sin(k * S) / kappa).max() <= sol.error

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import fbsde_q as fq
from benchmarks import practice, textbook
from fbsde_q._sde.passage import first_passage
from tests.helpers import assert_promise, problem

BOTH = fq.Box([0], [1], "absorb")


@pytest.mark.parametrize("drift", [-30, -2, -0.02, 0, 0.04, 1, 20])
def test_first_passage(drift):
    def reached(u, x):
        root = np.sqrt(u)
        back = np.exp(-2 * drift * x + special.log_ndtr((drift * u - x) / root))
        return special.ndtr(-(x + drift * u) / root) + back

    x = np.array([0.01, 0.3, 1, 2.5, 29])
    found = first_passage(jnp.asarray(x), jnp.float32(drift), jnp.float32(1))
    wanted = reached(1, x), integrate.quad_vec(lambda u: reached(u, x), 1e-12, 1)[0]
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_heat():
    given = problem(
        diffusion=1.0, terminal=lambda s: jnp.sin(np.pi * s), states=BOTH, horizon=0.1, delta=0.05
    )
    assert_promise(given, lambda t, s: np.exp(np.pi**2 * (t - 0.1) / 2) * np.sin(np.pi * s), 1e-4)


def test_survival_is_watched_between_decisions():
    box = fq.Box([0], [2], ("absorb", "open"))
    given = problem(drift=-0.4, diffusion=0.7, terminal=1.0, states=box, delta=0.5)

    def exact(t, s):
        mean, spread = -0.4 * (1 - t), 0.7 * np.sqrt(1 - t)
        return special.ndtr((s + mean) / spread) - np.exp(0.8 * s / 0.49) * special.ndtr(
            (mean - s) / spread
        )

    assert_promise(given, exact, 1e-3)


def test_an_exit_value_that_varies_in_time_and_along_the_face():
    """A solution of the equation serves as the data."""

    def exact(t, s, xp=np):
        return xp.exp(s[..., 0] - 1.5 * t) + (s[..., 0] - t) * s[..., 1]

    given = problem(
        drift=[1.0, 0.0],
        diffusion=np.diag([1.0, 0.5]),
        terminal=lambda s: exact(0.2, s, jnp),
        exit_value=lambda t, s: exact(t, s, jnp),
        states=fq.Box([0, 0], [1, 1], "absorb"),
        horizon=0.2,
        minimize=True,
    )
    assert_promise(given, exact, 1e-2)


def test_an_exit_without_noise():
    given = problem(drift=-1.0, reward=1.0, states=fq.Box([0], [2], ("absorb", "open")), delta=0.25)
    assert_promise(given, lambda t, s: np.minimum(s, 1 - t), 5e-3)


def test_weak_noise_against_a_drift_inward():
    """V climbs from 0 to nearly all of its size within a fiftieth of the box."""
    box = fq.Box([0], [2], ("absorb", "open"))
    given = problem(
        drift=0.5, diffusion=0.1, reward=1.0, discount=0.5, states=box, horizon=np.inf, delta=0.5
    )
    power = np.roots([0.1**2 / 2, 0.5, -0.5]).min()
    assert_promise(given, lambda t, s: -2 * np.expm1(power * s), 2e-2)


@pytest.mark.slow
def test_dividends_until_ruin():
    given, eps, true_error = textbook.named("payout")
    sol = fq.solve(given, 3 * eps, method="grid")
    assert true_error(sol) <= sol.error <= 3 * eps


def test_a_square_root_that_would_be_reflected_is_refused():
    box = fq.Box([0], [1], ("absorb", "open"))
    given = problem(drift=0.1, diffusion=lambda t, s, a: jnp.sqrt(s), states=box)
    with pytest.raises(fq.ProblemError, match="not supported"):
        fq.solve(given, 0.1)


def test_an_exit_value_needs_an_exit():
    with pytest.raises(fq.ProblemError, match="exit_value needs"):
        problem(exit_value=1.0)


@pytest.mark.parametrize("power", [-0.5, -1.0])
def test_noise_that_is_infinite_on_an_absorbing_face(power):
    """A CEV process. By Schroder's formula, its call is a sum of two noncentral chi-squares."""
    stated = problem(
        diffusion=lambda t, s, a: 0.75 * s**power,
        terminal=lambda s: jnp.maximum(s[0] - 2.3, 0),
        states=fq.Box([0], [4], [("absorb", "open")]),
        discount=0.15,
        delta=None,
    )
    s, freedom = np.linspace(0.01, 4, 57), 1 / (1 - power)
    x, k = ((y ** (1 - power) * freedom / 0.75) ** 2 for y in (s, 2.3))
    call = s * stats.ncx2.sf(k, freedom + 2, x) - 2.3 * stats.ncx2.cdf(x, freedom, k)
    sol = fq.solve(stated, 1e-3)
    assert abs(sol.value(0, s) - np.exp(-0.15) * call).max() <= sol.error
    paths = sol.simulate(s[7], paths=20_000)
    assert abs(paths.mean - np.exp(-0.15) * call[7]) <= 2e-3


def test_a_sub_step_resolves_the_layer_at_an_exit():
    """The drift clears the layer in a tenth of delta. Doubling a longer sub-step changes little."""
    given, eps, true_error = practice.named("mixed-15427")
    sol = fq.solve(given, eps, method="grid")
    assert true_error(sol) <= sol.error

"""true error <= sol.error <= eps, against answers found by other means."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import fbsde_q as fq
from benchmarks import answers, cases
from tests.helpers import assert_promise, problem, states


@pytest.mark.parametrize(
    ("name", "looser"),
    [
        *(
            (name, 1)
            for name in ("lq-2", "warped_lq", "merton", "uncertain_volatility", "follower")
        ),
        *((f"random-{seed}", 1) for seed in (101, 103, 108)),
        pytest.param("random-110", 1, marks=pytest.mark.slow),
        ("execution", 30),
        pytest.param("execution", 1, marks=pytest.mark.slow),
        ("pendulum", 10),
        ("warped_lq-3", 2),
    ],
)
def test_known_answers(name, looser):
    case = cases.named(name)
    sol = fq.solve(case.problem, looser * case.tight_eps, method="grid")
    assert case.true_error(sol) <= sol.error <= looser * case.tight_eps


@pytest.mark.parametrize(
    ("name", "s", "published"),
    [
        ("merton", 1, 1.3942691),
        ("uncertain_volatility", 100, 2.371828),
        ("follower", 0, 0.36657),
        ("execution", 1, 0.31858415),
    ],
)
def test_the_gallery_gives_the_quoted_values(name, s, published):
    sol = fq.solve(getattr(fq.gallery, name)(), 3e-3, method="grid")
    assert sol.value(0, [s]) == pytest.approx(published, abs=sol.error + 5e-6)


def test_the_multilinear_decoder():
    case = cases.named("warped_lq")
    sol = fq.solve(case.problem, 3e-3, method="grid", representation=fq.Grid("linear"))
    assert case.true_error(sol) <= sol.error <= 3e-3


def test_float64_goes_further(float64):
    case = cases.named("merton")
    sol = fq.solve(case.problem, 1e-7, method="grid")
    assert case.true_error(sol) <= sol.error <= 1e-7


@pytest.mark.parametrize(
    ("given", "value"), [({}, 1), ({"discount": 0.5, "delta": 0.3}, 0.786939), ({"delta": 2}, 1)]
)
def test_a_constant_reward(given, value):
    sol = fq.solve(problem(reward=1, **given), 1e-5, method="grid")
    assert sol.value(0, [0.2]) == pytest.approx(value, abs=1e-5)


def test_periodic_heat():
    heat = problem(diffusion=0.5, terminal=jnp.cos, states=fq.Box([-np.pi], [np.pi], "periodic"))
    assert_promise(heat, lambda t, s: np.exp((t - 1) / 8) * np.cos(s), 1e-4)


def test_reflected_heat():
    box = fq.Box([0], [1], "reflect")
    heat = problem(diffusion=1, terminal=lambda s: jnp.cos(np.pi * s), states=box, horizon=0.1)
    assert_promise(heat, lambda t, s: 0.610498 * np.cos(np.pi * s), 1e-4)


def test_reflection_against_a_drift():
    def mean(t, s):  # From the law of reflected Brownian motion with drift -1.
        y, tau = np.linspace(0, 9, 3001), 0.5 - t
        tail = special.ndtr((s - tau - y) / tau**0.5)
        tail += np.exp(-2 * y) * special.ndtr((tau - s - y) / tau**0.5)
        return integrate.simpson(tail, x=y)

    box = fq.Box([0], [1], [("reflect", "open")])
    queue = problem(drift=-1, diffusion=1, terminal=lambda s: s, states=box, horizon=0.5)
    assert_promise(queue, mean, 3e-3)


def test_a_plane_is_right_between_nodes_and_at_corners():
    plane = problem(terminal=lambda s: s[0] + 2 * s[1], states=fq.Box([0, 0], [1, 3]))
    assert_promise(plane, lambda t, s: s @ [1, 2], 1e-4)


def test_the_log_of_a_price():
    price = problem(diffusion=lambda t, s, a: 0.5 * s, terminal=jnp.log, states=fq.Box([0.1], [3]))
    sol = assert_promise(price, lambda t, s: np.log(s) - (1 - t) / 8, 1e-3)
    assert sol.plan.nodes[0].min() > 0


@pytest.mark.parametrize("sigma", [0.3, 0.6])
def test_the_root_of_a_variance(sigma):
    variance = problem(
        drift=lambda t, v, a: 2 * (0.04 - v),
        diffusion=lambda t, v, a: sigma * jnp.sqrt(v),
        terminal=lambda v: v,
        states=fq.Box([0.01], [0.2]),
    )
    assert_promise(variance, lambda t, v: 0.04 + (v - 0.04) * np.exp(2 * (t - 1)), 1e-3)


def test_states_of_very_different_scales():
    scale = np.array([1e-3, 1e5])
    spread = problem(
        diffusion=np.diag(0.3 * scale),
        terminal=lambda s: jnp.cos((s / scale).sum()),
        states=fq.Box(-scale, scale),
    )
    assert_promise(spread, lambda t, s: np.exp(0.09 * (t - 1)) * np.cos(s @ (1 / scale)), 1e-3)


@pytest.mark.parametrize("sigma", [0, 0.05])
def test_a_spike_between_the_first_nodes(sigma):
    def spike(s, variance):
        return jnp.exp(-((s - 0.3123) ** 2) / (2 * variance)) * 1e-3 / variance**0.5

    spiked = problem(diffusion=sigma, terminal=lambda s: spike(s, 1e-6))
    sol = assert_promise(spiked, lambda t, s: spike(s, 1e-6 + sigma**2 * (1 - t)), 2e-3)
    assert sol.value(0.9, [0.3123]) == pytest.approx(1e-3 / (1e-6 + sigma**2 / 10) ** 0.5, abs=2e-3)


def test_a_jump_that_noise_smooths():
    """The true error depends on where the jump falls in its cell, and the estimate must not."""

    def looseness(strike):
        digital, s = problem(diffusion=0.3, terminal=lambda s: s > strike), np.linspace(-1, 1, 999)
        sol = fq.solve(digital, 3e-3, method="grid")
        t = sol.times[:, None]
        exact = special.ndtr((s - strike) / 0.3 / (1 - t) ** 0.5)
        true = max(abs(x - exact).max() for x in (sol.value(t, s), sol.q(t, s, 0.0)))
        assert true <= sol.error <= 3e-3
        return sol.error / true

    assert np.median([looseness(x) for x in (0.123, 0.2, -0.31, 0.05, 0.47)]) < 10


@pytest.mark.parametrize("speed", [0.013, 0.37])
def test_a_kink_that_nothing_smooths(speed):
    moving = problem(drift=speed, terminal=lambda s: abs(s - 0.21))
    assert_promise(moving, lambda t, s: abs(s + speed * (1 - t) - 0.21), 2e-3)


def test_a_prize_far_outside_the_box():
    """The sharpness depends on where the nodes fall, so it is judged in the median."""

    def looseness(centre):
        def prize(s):
            return 5 * jnp.exp(-((s - centre) ** 2))

        def q(t, s, a):
            return prize(s + 0.1 * a + 3 * (0.9 - t))

        runner = problem(drift=lambda t, s, a: a, terminal=prize, actions=fq.Discrete([0, 3]))
        sol = assert_promise(runner, lambda t, s: q(t, s, 3), 1e-3, q, sharpness=np.inf)
        s = states(runner)
        true = max(abs(sol.q(t, s, a) - q(t, s[:, 0], a)).max() for t in sol.times for a in (0, 3))
        return sol.error / true

    assert np.median([looseness(x) for x in np.linspace(3.9, 4.5, 7)]) < 20


def test_a_stiff_drift():
    stiff = problem(drift=lambda t, s, a: -200 * s, reward=lambda t, s, a: 400 * s**2)
    assert_promise(stiff, lambda t, s: s**2, 1e-3)


def test_a_reward_that_oscillates_in_time():
    fast = problem(reward=lambda t, s, a: jnp.cos(40 * np.pi * t) * s)
    assert_promise(fast, lambda t, s: 0 * s, 1e-3)


def test_two_actions_that_hit_their_bounds():
    push = problem(
        reward=lambda t, s, a: s[0] * (a[0] + 2 * a[1]) - a @ a / 2, actions=fq.Box([0, -1], [1, 1])
    )

    def exact(t, s):
        a = np.clip(s * [1, 2], [0, -1], 1)
        return (1 - t) * (s[:, 0] * (a @ [1, 2]) - (a * a).sum(axis=1) / 2)

    def q(t, s, a):
        return 0.1 * (s[:, 0] * (a @ [1, 2]) - a @ a / 2) + exact(t + 0.1, s)

    assert_promise(push, exact, 1e-4, q)


def test_correlated_noise_under_a_kinked_payoff():
    mixing = np.array([[0.3, 0], [0.12, 0.16]])
    exchange = problem(
        diffusion=lambda t, s, a: s[:, None] * mixing,
        terminal=lambda s: jnp.maximum(s[0] - s[1], 0),
        states=fq.Box([0.8, 0.8], [1.2, 1.2]),
        delta=0.5,
    )
    variance = np.sum(np.subtract(*mixing) ** 2)
    assert_promise(exchange, lambda t, s: answers.black_call(*s.T, variance * (1 - t)), 1e-3)

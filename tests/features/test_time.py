"""An infinite horizon, continuous control, and a discount rate that varies."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import practice, textbook
from fbsde_q import _options
from fbsde_q._bellman import stationary
from fbsde_q._solvers.extrapolation import limit_of
from tests.helpers import assert_promise, problem, states


@pytest.fixture
def halving(monkeypatch):
    """`method="grid"` then halves delta, as `method="dqn"` does, but trains nothing."""
    monkeypatch.setattr(_options, "fits_differences", lambda problem: False)


def reverting(noise=0.5, discount=0.1, delta=0.01):
    return problem(
        drift=lambda t, s, a: -s,
        diffusion=lambda t, s, a: noise,
        reward=lambda t, s, a: s**2,
        horizon=math.inf,
        delta=delta,
        discount=discount,
    )


def test_a_discount_times_delta_of_a_thousandth():
    sol = assert_promise(reverting(), lambda t, s: (s**2 + 0.25 / 0.1) / 2.1, 2e-3)
    assert sol.value(123.0, 0.5) == sol.value(0, 0.5)


def test_the_derivative_of_a_stationary_value():
    plan = fq.Plan.uniform(reverting(delta=0.1), 12, padding=10)
    value, slope = jax.value_and_grad(
        lambda x: fq.solve_fixed(reverting(x, delta=0.1), plan).value(0, 0)
    )(0.5)
    assert (value, slope) == pytest.approx((2.5 / 2.1, 10 / 2.1), rel=5e-3)


def test_value_iteration_contracts_to_it_as_the_paper_says():
    given = reverting(discount=1.0, delta=0.5)
    sol = fq.solve(given, 1e-2)
    bellman, depth = fq.Bellman(given, sol.plan), fq.theory.depth(given, 1e-2, value_bound=2)
    last = bellman.decode(list(bellman.iterates(depth))[-1])
    s = states(given, 50)
    assert depth == 13
    np.testing.assert_allclose(last(0, s, 0), sol.value(0, s), atol=1e-2)
    assert sol.report.layers[0].error <= sol.report.layers[0].bound + 1e-6


def test_the_mean_time_to_exit_needs_no_discount():
    given = problem(diffusion=1.0, reward=1.0, states=fq.Box([0], [1], "absorb"), horizon=math.inf)
    assert_promise(given, lambda t, s: s * (1 - s), 1e-3)


def test_a_process_that_never_ends_does_not_converge():
    box = fq.Box([0], [1], "reflect")
    given = problem(diffusion=1.0, reward=1.0, stopping=0.0, states=box, horizon=math.inf)
    with pytest.raises(fq.ToleranceError, match="do not settle"):
        fq.solve(given, 1e-2)


def test_a_rate_that_is_the_state():
    """A bond under Merton's short rate, which goes below zero."""
    given = problem(diffusion=0.3, terminal=1.0, discount=lambda t, s, a: s, delta=0.25)
    assert_promise(
        given, lambda t, s: np.exp(-s * (1 - t) + 0.09 * (1 - t) ** 3 / 6), 1e-3, method="dqn"
    )


@pytest.mark.usefixtures("halving")
def test_continuous_execution():
    rate = 10**0.5

    def exact(t, q):
        return q**2 / rate / np.tanh(rate * (1 - t) + np.arctanh(0.1 / rate))

    sol = assert_promise(fq.gallery.execution(None), exact, 2e-3)
    assert sol.report.order == pytest.approx(2, abs=0.2)
    assert sol.q(0, 1, 50) == sol.value(0, 1)


@pytest.mark.usefixtures("halving")
def test_with_nothing_to_decide_one_delta_is_enough():
    given = problem(diffusion=0.5, terminal=lambda s: jnp.cos(s[0]), delta=None)
    sol, s = fq.solve(given, 1e-3, method="grid"), states(given)[:, 0]
    assert abs(sol.value(0, s) - np.cos(s) * np.exp(-1 / 8)).max() <= sol.error
    assert len({attempt.plan.delta for attempt in sol.report.history}) == 1


@pytest.mark.usefixtures("halving")
def test_extrapolation_is_kept_by_solve_fixed():
    given, _, true_error = practice.quoted("two_rates")
    sol = fq.solve(given, 4e-3, method="grid", times=[0])
    assert sol.report.extrapolated
    assert true_error(sol) <= sol.error <= 4e-3
    assert fq.solve_fixed(given, sol.plan).value(0, 100) == pytest.approx(
        float(sol.value(0, 100)), abs=5e-5
    )


@pytest.mark.parametrize("orders", list(itertools.combinations([0.5, 1, 1.5, 2, 3], 2)))
def test_the_distance_to_the_limit_covers_mixed_orders(orders):
    deltas = 0.5 ** np.arange(4)[:, None]
    for weight in np.geomspace(0.01, 100, 30):
        values = deltas ** orders[0] + weight * deltas ** orders[1]
        gain, term, *_ = limit_of(list(values), [0] * 4)
        # While the faster order is the larger part, the slower may not show yet.
        unseen = deltas[-1] ** orders[0] * (weight >= 1)
        assert abs(values[-1] + gain * (values[-1] - values[-2])) <= term + unseen


@pytest.mark.parametrize(
    ("seed", "method"),
    [
        (9, "grid"),
        (15, "dqn"),
        (31, "grid"),
        pytest.param(45, "dqn", marks=pytest.mark.slow),
        (62, "grid"),
        (102, "grid"),
        (62, "halving"),
        (102, "halving"),
    ],
)
def test_features_combine(seed, method, request):
    if method == "halving":
        request.getfixturevalue("halving")
    given, eps, true_error = practice.mixed(seed)
    # The first has a thin layer at its exit. In the second, the changes grow as delta first halves.
    eps *= 1 if seed in (9, 102) else 3
    sol = fq.solve(given, eps, method="dqn" if method == "dqn" else "grid")
    assert true_error(sol) <= sol.error <= eps


@pytest.mark.parametrize(
    ("name", "looser"),
    [
        ("straddle", 10),  # The first five deltas all give the same value, and it is wrong.
        ("wald", 3),  # A belief stays between 0 and 1, though its functions go on.
        ("investment", 2),  # V at the end of the padding dwarfs that in the box.
    ],
)
@pytest.mark.usefixtures("halving")
def test_perpetual_stopping(name, looser):
    given, eps, true_error = textbook.named(name)
    sol = fq.solve(given, looser * eps, method="grid")
    assert true_error(sol) <= sol.error <= looser * eps


@pytest.mark.usefixtures("halving")
def test_a_long_wait_in_float32():
    """The mean time to escape is thousands of sub-steps, and each of them rounds."""
    given, eps, true_error = textbook.named("escape")
    sol = fq.solve(given, eps, method="grid")
    assert true_error(sol) <= sol.error <= eps
    assert sol.report.terms["rounding"] < eps / 100
    assert sol.value(0, 0.0).dtype == np.float32


@pytest.mark.usefixtures("halving")
def test_long_decisions_that_need_many_substeps_are_skipped():
    given, eps, true_error = textbook.named("storage")
    # Two actions that do the same leave V as it is. With only one, delta would not be halved.
    given = eqx.tree_at(lambda x: x.actions, given, fq.Discrete([0, 1]))
    sol = fq.solve(given, eps, method="grid")
    assert true_error(sol) <= sol.error <= eps
    deltas = np.array([attempt.plan.delta for attempt in sol.report.history])
    assert (deltas[:-1] / deltas[1:]).max() > 3


@pytest.mark.slow
def test_a_payoff_that_jumps():
    given, eps, true_error = textbook.named("digital")
    sol = fq.solve(given, eps, method="grid")
    assert true_error(sol) <= sol.error <= eps


def test_policy_iteration_ends_once_only_rounding_is_left(monkeypatch):
    rounds, resolve = [], stationary.policy_evaluation
    monkeypatch.setattr(stationary, "policy_evaluation", lambda *x: rounds.append(x) or resolve(*x))
    runs, iterate = [], stationary.policy_iteration
    monkeypatch.setattr(
        stationary, "policy_iteration", lambda *x, **y: runs.append(x) or iterate(*x, **y)
    )
    fq.solve(reverting(delta=0.1), 1e-2, method="grid")
    assert 0 < len(rounds) <= 10 * len(runs)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"horizon": math.inf}, {}, "nothing ends the process"),
        ({"horizon": math.inf, "discount": lambda t, s, a: 0 * s}, {}, "nothing ends"),
        (
            {"horizon": math.inf, "discount": 1, "reward": lambda t, s, a: t},
            {},
            "reward depends on t",
        ),
        ({"horizon": math.inf, "discount": 1}, {"block": fq.DenseBlock()}, "no block but"),
        ({"delta": None}, {"times": "all", "method": "dqn"}, "not supported with delta=None"),
    ],
)
def test_what_is_not_supported_says_so(given, options, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve(problem(**given), 0.1, **options)


@pytest.mark.parametrize("delta", [0.25, None])
def test_a_negative_discount(delta):
    given = problem(diffusion=0.2, terminal=lambda s: s**2, discount=-0.5, delta=delta)
    assert_promise(
        given, lambda t, s: np.exp(0.5 * (1 - t)) * (s**2 + 0.04 * (1 - t)), 1e-3, sharpness=100
    )


def test_the_slope_in_time_is_toward_the_next_decision():
    given = problem(reward=lambda t, s, a: 1 + t)
    slope = jax.jit(jax.grad(fq.solve_fixed(given, fq.Plan.uniform(given, 8)).value))
    found = [slope(t, 0.0) for t in (0.0, 0.3, 0.35, 1.0)]
    assert found == pytest.approx([-1.05, -1.35, -1.35, -1.95], abs=1e-3)


@pytest.mark.slow
def test_the_rounding_of_a_late_time_is_counted():
    seasons = problem(
        drift=lambda t, s, a: -s,
        diffusion=0.3,
        reward=lambda t, s, a: (1 + s[0]) * jnp.cos(2 * jnp.pi * t),
        horizon=32,
        delta=4.0,
    )
    sol = fq.solve(seasons, 0.05, method="grid", representation=fq.TensorTrain())
    assert abs(sol.value(8, -1) + 1 / (1 + 4 * math.pi**2)) <= sol.error

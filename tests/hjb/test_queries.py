"""The policy, the stopping rule and the derivatives of the value, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

import fbsde_q as fq
from tests.helpers import problem, states
from tests.hjb.cases import black_scholes, european_put, execution_weight, solved

POSITIONS, PRICES = np.linspace(-1, 1, 41), np.linspace(30, 50, 57)
# McKean's put is (100 - EDGE) (s / EDGE)^POWER above EDGE.
POWER, EDGE = -4 / 3, 400 / 7


def test_the_policy_is_the_optimal_rate_and_converges_with_eps():
    def miss(sol):
        t = sol.times[:, None]
        return abs(sol.policy(t, POSITIONS)[..., 0] - 10 * execution_weight(t) * POSITIONS).max()

    coarse, fine = (miss(fq.solve(fq.gallery.execution(None), eps)) for eps in (1e-2, 1e-4))
    assert fine < min(coarse / 3, 2e-3)  # A slope converges about as the root of the value's error.


def test_q_is_the_value_at_any_action():
    sol = solved("execution")
    exact = execution_weight(0.25) * POSITIONS**2
    assert_allclose(sol.q(0.25, POSITIONS, [[[-70]], [[3]]]), [exact, exact], atol=sol.error)
    with pytest.raises(fq.DomainError, match="outside"):
        sol.q(0, 0, 101)


def test_the_derivatives_of_a_cost_have_its_sign():
    sol, weight = solved("execution"), execution_weight(0.5)
    assert_allclose(sol.gradient(0.5, POSITIONS)[:, 0], 2 * weight * POSITIONS, atol=1e-3)
    # At 0 the drift turns, and the error of the differences has a kink.
    assert_allclose(sol.hessian(0.5, [-0.7, 0.4]), np.full((2, 1, 1), 2 * weight), rtol=1e-2)
    assert_allclose(sol.hessian(1, 0.3), [[20]], rtol=1e-5)


def test_the_policy_in_an_unbounded_box():
    found = solved("unbounded").policy(0, POSITIONS)[:, 0]
    assert_allclose(found, (1 - 5**0.5) / 2 * POSITIONS, atol=2e-3)


def test_two_states():
    sol, push = solved("regulator"), np.eye(2)[:, 1:]
    weights = linalg.solve_continuous_are(np.eye(2, k=1) - 0.15 * np.eye(2), push, np.eye(2), 1)
    s = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    assert_allclose(sol.gradient(0, s), 2 * s @ weights, atol=5e-2)
    assert_allclose(sol.hessian(0, s), np.tile(2 * weights, (50, 1, 1)), atol=0.2)
    assert_allclose(sol.policy(0, s), -s @ weights @ push, atol=3e-2)
    assert_allclose(sol.z(0, s), s @ weights @ push, atol=3e-2)


@pytest.mark.parametrize("t", [0, 0.75])
def test_the_greeks_of_a_european_put(t):
    sol, (_, delta, gamma, _) = solved("european"), black_scholes(t, PRICES)
    assert_allclose(sol.gradient(t, PRICES)[:, 0], delta, atol=3e-4)
    assert_allclose(sol.hessian(t, PRICES)[:, 0, 0], gamma, atol=1e-3)
    assert_allclose(sol.z(t, PRICES)[:, 0], 0.2 * PRICES * delta, atol=3e-3)
    assert not sol.stop(t, PRICES).any()


def test_eps_holds_at_all_times():
    sol, s = fq.solve(european_put(), 5e-2, times="all"), states(european_put(), 501)[:, 0]
    t = np.append(np.random.default_rng(0).random(60), 1 - np.geomspace(1e-6, 0.1, 30))[:, None]
    assert abs(sol.value(t, s) - black_scholes(t, s)[0]).max() <= sol.error <= 5e-2
    assert_allclose(sol.value(1, s), np.maximum(40 - s, 0), atol=1e-5)
    with pytest.warns(UserWarning, match="eps does not cover t=0.1"):
        solved("execution").value(0.1, 0)


def test_where_to_stop_and_the_greeks_on_either_side():
    sol, held, exercised = solved("perpetual"), np.linspace(58, 160, 52), np.linspace(40, 56.5, 9)
    assert sol.stop(0, exercised).all()
    assert_array_equal(sol.gradient(0, exercised), -1)
    assert_array_equal(sol.hessian(0, exercised), 0)
    assert_array_equal(sol.z(0, exercised), 0)
    slope = POWER * (100 - EDGE) * (held / EDGE) ** POWER / held
    assert not sol.stop(0, held).any()
    assert_allclose(sol.gradient(0, held)[:, 0], slope, rtol=1e-3)
    assert_allclose(sol.hessian(0, held)[:, 0, 0], (POWER - 1) * slope / held, rtol=3e-2)
    assert_allclose(sol.z(0, held)[:, 0], 0.3 * held * slope, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "t", "s"), [("execution", 0.5, [-0.7, 0.2, 1.1]), ("perpetual", 0.0, [45, 80, 170.0])]
)
def test_queries_under_jit_are_those_on_the_host(name, t, s):
    def queries(sol, t, s):
        return [ask(t, s) for ask in (sol.value, sol.policy, sol.gradient, sol.hessian, sol.z)]

    sol, s = solved(name), np.array(s)
    for traced, plain in zip(jax.jit(queries)(sol, t, s), queries(sol, t, s[:2]), strict=True):
        assert_allclose(traced[:2], plain, rtol=2e-3, atol=1e-6)
        assert np.isnan(traced[2]).all()
    assert_array_equal(jax.jit(sol.stop)(t, s[:2]), sol.stop(t, s[:2]))
    slope = jax.grad(lambda x: sol.value(t, x))(s[1])
    assert slope == pytest.approx(float(sol.gradient(t, s[1])[0]), rel=1e-3)


@pytest.mark.parametrize("name", ["perpetual", "european", "regulator"])
def test_jit_does_not_round_away_the_hessian_on_fine_cells(name):
    sol = solved(name)
    s = states(sol.plan._mesh, 30)
    assert_allclose(jax.jit(sol.hessian)(0, s), sol.hessian(0, s), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "grid"},
        {"method": "dqn"},
        {"method": "grid", "representation": fq.Chebyshev()},
        {"method": "grid", "representation": fq.SparseGrid()},
    ],
    ids=["grid", "network", "chebyshev", "sparse"],
)
def test_the_derivatives_with_a_delta(options):
    given = problem(diffusion=0.5, terminal=lambda s: jnp.sin(2 * s), delta=0.5, minimize=True)
    sol, fade = fq.solve(given, 1e-3, **options), np.exp(-0.5)
    for wrap in (lambda x: x, jax.jit):
        gradient, hessian = (wrap(ask)(0, POSITIONS).ravel() for ask in (sol.gradient, sol.hessian))
        assert_allclose(gradient, 2 * fade * np.cos(2 * POSITIONS), atol=2e-2)
        assert_allclose(hessian, -4 * fade * np.sin(2 * POSITIONS), atol=0.15)


def test_the_hessian_with_a_delta_counts_the_change_in_the_action():
    """The least of a^2 + (s + a)^2 is s^2 / 2. At a fixed action the second derivative is 2."""
    given = problem(
        drift=lambda t, s, a: a,
        reward=lambda t, s, a: a**2,
        terminal=lambda s: s**2,
        actions=fq.Box([-1], [1]),
        delta=1.0,
        minimize=True,
    )
    sol = fq.solve(given, 1e-3, method="grid")
    assert_allclose(sol.gradient(0, POSITIONS)[:, 0], POSITIONS, atol=3e-3)
    assert_allclose(sol.hessian(0, POSITIONS), 1, atol=3e-2)


def test_the_derivatives_without_a_mesh():
    given = problem(
        diffusion=0.3 * np.eye(2),
        terminal=lambda s: s[0] ** 2 + s[0] * s[1],
        states=fq.Box([-1, -1], [1, 1]),
        delta=0.5,
    )
    sol = fq.solve(given, 2e-2, representation=fq.MeshFree([0.2, 0.1]))
    assert_allclose(sol.gradient(0, [0.2, 0.1]), [0.5, 0.2], atol=5e-2)
    # Only the value at the start is fitted to eps, so the Hessian is held to the fit itself.
    s, moves = np.array([0.2, 0.1]), 0.02 * np.eye(2)
    wanted = (sol.gradient(0.5, s + moves) - sol.gradient(0.5, s - moves)) / 0.04
    assert_allclose(sol.hessian(0.5, s), wanted, atol=5e-2)

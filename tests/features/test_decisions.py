"""Constraints and stopping."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import practice
from tests.helpers import assert_promise, problem, states

UNIT = fq.Box([0], [1])


def test_an_action_that_becomes_feasible():
    given = problem(
        reward=lambda t, s, a: a,
        feasible=lambda t, s, a: (a == 0) | (t >= 0.5),
        actions=fq.Discrete([0, 1]),
    )

    def q(t, s, a):
        return 0.1 * a + min(0.9 - t, 0.5) if a == 0 or t >= 0.5 else np.nan

    sol = assert_promise(given, lambda t, s: min(1 - t, 0.5), 1e-4, q)
    assert sol.policy(sol.times, [0.3]).ravel().tolist() == [0] * 5 + [1] * 5
    with pytest.warns(UserWarning, match="not feasible"):
        assert sol.q(0, 0.3, 1) == pytest.approx(0.6)


def test_eating_a_cake():
    given = problem(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: a,
        feasible=lambda t, s, a: 0.1 * a <= s,
        states=UNIT,
        actions=fq.Box([0], [2]),
    )

    def q(t, s, a):
        return np.where(0.1 * a <= s, np.minimum(s, 0.1 * a + 2 * (0.9 - t)), np.nan)

    sol = assert_promise(given, lambda t, s: np.minimum(s, 2 * (1 - t)), 5e-2, q)
    s = states(given)
    for t in sol.times:
        s = s - 0.1 * np.asarray(sol.policy(t, np.maximum(s, 0)))
        assert s.min() > -2e-7
    assert sol.policy(0.9, 0.137)[0] == pytest.approx(1.37, abs=1e-6)
    assert jax.jit(fq.solve_fixed)(given, sol.plan).value(0, 0.3) == pytest.approx(
        0.3, abs=sol.error
    )


def test_two_actions_on_a_curved_constraint():
    given = problem(
        reward=lambda t, s, a: a[0] + 2 * a[1],
        feasible=lambda t, s, a: a @ a <= (0.5 + 0.4 * s[0]) ** 2,
        states=UNIT,
        actions=fq.Box([-1, -1], [1, 1]),
        delta=0.5,
    )

    def exact(t, s):
        return (1 - t) * 5**0.5 * (0.5 + 0.4 * s)

    def q(t, s, a):
        return np.where(a @ a <= (0.5 + 0.4 * s) ** 2, a @ [0.5, 1] + exact(t + 0.5, s), np.nan)

    assert_promise(given, exact, 1e-4, q)


def test_a_feasible_set_with_a_hole():
    given = problem(
        reward=lambda t, s, a: (a - 0.2 * s) ** 2,
        feasible=lambda t, s, a: abs(a) >= 0.43,
        actions=fq.Box([-1], [1]),
        delta=1,
        minimize=True,
    )

    def q(t, s, a):
        return np.where(abs(a) >= 0.43, (a - 0.2 * s) ** 2, np.nan)

    assert_promise(given, lambda t, s: (0.43 - 0.2 * abs(s)) ** 2, 1e-4, q)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"feasible": lambda t, s, a: a <= s, "diffusion": 0.3},
            r"feasible at .*s=\[0.*in the box",
        ),
        ({"feasible": lambda t, s, a: s >= 0, "diffusion": 0.3}, r"s=\[-.*can reach from the box"),
        ({"feasible": lambda t, s, a: s - a}, "must return one bool"),
    ],
)
def test_faulty_constraints(given, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve(problem(**given, states=UNIT, actions=fq.Box([0.5], [1])), 0.1)


def test_the_bermudan_put():
    given, eps, true_error = practice.quoted("bermudan_put")
    sol = fq.solve(given, eps, method="grid")
    assert true_error(sol) <= sol.error <= eps
    assert sol.stop(0, [31, 36]).tolist() == [True, False]
    assert sol.value(0, 31) == 9
    assert sol.q(0, 31, 0) == pytest.approx(40 * np.exp(-0.06 / 50) - 31, abs=0.02)
    assert sol.z(0, 31) == 0
    assert not sol.stop(1, 31)


def test_stopping_to_cut_a_cost():
    given = problem(reward=1.0, stopping=lambda t, s: jnp.abs(s) + t, minimize=True)

    def exact(t, s):
        return np.minimum(abs(s) + t, 1 - t)

    sol = assert_promise(given, exact, 1e-2, lambda t, s, a: 0.1 + exact(t + 0.1, s))
    assert jax.jit(sol.stop)(0.2, jnp.array([0.1, 0.9])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("speed", "noise", "rate", "cost", "delta"),
    [(0.32, 0.16, 0.5, 0.0, 0.5), (0.11, 0.18, 0.44, 0.25, 1.0)],
)
def test_the_errors_of_a_kink_and_of_the_splitting_add_up(speed, noise, rate, cost, delta):
    """The sale of a mean-reverting asset. Those two errors are alike in size, sign and place."""
    x, kept = np.linspace(-3, 3, 3001), math.exp(-speed * delta)
    spread = noise * math.sqrt((1 - kept**2) / (2 * speed))

    def kernel(s):
        weights = np.exp(-(((x - kept * s[:, None]) / spread) ** 2) / 2)
        return math.exp(-rate * delta) * weights / weights.sum(axis=1, keepdims=True)

    v, step = np.maximum(x - cost, 0), kernel(x)
    for _ in range(80):
        v = np.maximum(x - cost, step @ v)
    given = problem(
        drift=lambda t, s, a: -speed * s,
        diffusion=noise,
        stopping=lambda t, s: s[0] - cost,
        horizon=math.inf,
        delta=delta,
        discount=rate,
    )
    sol, s = fq.solve(given, 1e-3, method="grid"), np.linspace(-1, 1, 1001)
    assert abs(sol.value(0, s) - np.maximum(s - cost, kernel(s) @ v)).max() <= sol.error


@pytest.mark.parametrize(("top", "eps"), [(1.5, 1e-3), (2.0, 1e-2)])
def test_a_perpetual_floor_is_not_cut_off_where_the_price_still_returns_from(top, eps):
    """Above the floor nothing is paid, and V falls only as 1 / s."""
    given = problem(
        drift=lambda t, s, a: 0.03 * s,
        diffusion=lambda t, s, a: 0.3 * s,
        reward=lambda t, s, a: 0.06 * jnp.maximum(1 - s[0], 0),
        states=fq.Box([0.5], [top]),
        horizon=math.inf,
        discount=0.06,
    )
    # The powers -1 and 4/3 solve the equation without the reward. V and its slope match at 1.
    below, above = np.linalg.solve([[1, -1], [4 / 3, 1]], [1, 2])
    sol, s = fq.solve(given, eps, method="grid"), np.linspace(0.5, top, 501)
    exact = np.where(s < 1, 1 - 2 * s + below * s ** (4 / 3), above / s)
    assert abs(sol.value(0, s) - exact).max() <= sol.error

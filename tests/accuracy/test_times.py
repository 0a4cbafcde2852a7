import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import answers
from tests.helpers import problem, states

CALL = problem(
    diffusion=lambda t, s, a: a * s,
    terminal=lambda s: jnp.maximum(s - 1, 0),
    states=fq.Box([0.7], [1.4]),
    actions=fq.Discrete([0.2, 0.4]),
    horizon=0.25,
)
# The best action changes sign at t = 0.37, between two decisions.
SWITCH = problem(reward=lambda t, s, a: a * (t - 0.37), actions=fq.Discrete([-1, 1]), delta=0.3)


def call_value(t, s):
    return answers.black_call(s[:, 0], 1, 0.4**2 * (0.25 - t) + 1e-30)


def switch_value(t, s):
    knots = np.append(np.arange(t, 1, 0.3), 1)
    return np.abs(np.diff((knots - 0.37) ** 2 / 2)).sum()


def true_error(sol, given, exact, times):
    s = states(given, 301)
    return max(np.abs(sol.value(t, s) - exact(t, s)).max() for t in times)


@pytest.mark.parametrize(
    ("given", "exact", "method"),
    [(CALL, call_value, "grid"), (CALL, call_value, "dqn"), (SWITCH, switch_value, "grid")],
)
def test_all_times(given, exact, method):
    sol = fq.solve(given, 1e-3, method=method, times="all")
    times = given.horizon * np.append(np.linspace(0, 1, 97), 1 - np.geomspace(1e-9, 0.1, 25))
    assert true_error(sol, given, exact, times) <= sol.error <= 1e-3
    assert sol.report.terms["times"] > 0
    t, s = times[::9], np.ones((1, 1))
    np.testing.assert_allclose(jax.jit(sol.value)(t, s), sol.value(t, s), atol=1e-4)


def test_listed_times_cost_a_sweep_for_each_phase():
    times = [0.249, 0.03, 0.13, 0.2, 0.25]
    sol = fq.solve(CALL, 1e-4, method="grid", times=times)
    assert true_error(sol, CALL, call_value, times) <= sol.error <= 1e-4
    assert len(sol.plan.times) == 9
    again = fq.solve_fixed(CALL, sol.plan)
    assert true_error(again, CALL, call_value, times) <= sol.error
    with pytest.warns(UserWarning, match=r"t=0\.1, "):
        sol.value(0.1, [1])


def test_the_start_alone():
    sol = fq.solve(fq.gallery.uncertain_volatility(), 1e-3, method="grid", times=0)
    assert abs(sol.value(0, 100) - 2.371828) <= sol.error <= 1e-3


@pytest.mark.parametrize("times", [[1], [0.3, np.float32(0.3), 0.1 + 0.2]])
def test_a_listed_decision_time_adds_no_schedule(times):
    sol = fq.solve(problem(reward=1), 1e-4, method="grid", times=times)
    np.testing.assert_allclose(sol.plan.times, sol.times, atol=1e-12)
    assert sol.value(times[0], 0) == pytest.approx(1 - times[0], abs=1e-5)


@pytest.mark.parametrize("times", ["every", [], [0.5, 1.5], [-0.1], [np.nan]])
def test_faulty_times(times):
    with pytest.raises(fq.ProblemError, match=r"times must be 'all', or .* \[0, 1\]"):
        fq.solve(problem(), 0.1, times=times)

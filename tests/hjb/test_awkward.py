"""The promise of finite differences, on problems that grids tend to get wrong together."""

import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import awkward, practice

USUAL = [
    "brief_offer",
    "switch_in_time",
    "strong_control",
    "distant_strike",
    "one_date",
    "corridor",
    "bold_play",
    "wave",
    "carried_kink",
    "rationed_cake",
    "free_shares",
    "ball",
    "one_touch",
    "three_states",
]
# `benchmarks.accuracy continuous` runs these and the rest.
SLOW = ["capped_call", "cake", "reinsurance", "fixation", "wide_shares", "steered_digital"]


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_the_reported_error_is_true(name):
    problem, eps, true_error = awkward.named(name)
    sol = fq.solve(problem, 10 * eps)
    assert true_error(sol) <= sol.error <= 10 * eps


@pytest.mark.parametrize(("name", "eps"), [("lump_sums", 1e-2), ("toll", 1e-3)])
def test_the_reported_error_is_true_at_a_kink_or_a_barrier_that_the_policy_makes(name, eps):
    problem, exact = awkward.PROBLEMS[name]()
    sol, s = fq.solve(problem, eps), np.linspace(problem.states.low, problem.states.high, 4001)
    assert abs(sol.value(0, s) - exact(0, s[:, 0])).max() <= sol.error <= eps


def test_a_saver_cannot_live_off_the_end_of_the_grid():
    """If the reflection there paid for consumption, the end would have to be far nearer to zero."""
    problem, exact = awkward.merton(fq.Box([0, -np.inf], [np.inf, np.inf]), aversion=2.0)
    sol, s = fq.solve(problem, 0.25), np.linspace(1, 4, 101)
    assert abs(sol.value(0, s) - exact(0, s)).max() <= sol.error
    assert sol.plan.nodes[0][0] > 1e-4


@pytest.mark.slow
def test_the_end_of_the_grid_does_not_make_a_firm_pay_to_stop_its_growth():
    problem = fq.Problem(
        drift=lambda t, s, a: 0.03 * s + a,
        diffusion=lambda t, s, a: 0.3 * s,
        reward=lambda t, s, a: s[0] - 50 * a[0] ** 2,
        discount=0.08,
        states=fq.Box([1], [4]),
        actions=fq.Box([-np.inf], [np.inf]),
        horizon=np.inf,
        delta=None,
    )
    sol, s = fq.solve(problem, 0.5), np.linspace(1, 4, 101)
    assert abs(sol.value(0, s) - (20 * s + 20**2 / 200 / 0.08)).max() <= sol.error


def test_lump_sums_are_paid_above_the_barrier_alone():
    sol = fq.solve(awkward.lump_sums()[0], 1e-2)  # Its barrier is at 0.547.
    assert (sol.policy(0, np.linspace(0.01, 0.5, 50)) == 0).all()
    assert (sol.policy(0, np.linspace(0.6, 3, 50)) > 1e4).all()


def test_an_oblique_kink_asks_for_no_nodes_of_its_own():
    problem, eps, true_error = awkward.named("spread_option")
    sol = fq.solve(problem, 10 * eps)
    assert true_error(sol) <= sol.error
    assert max(map(len, sol.report.history[0].plan.nodes)) < 100


def test_a_call_is_exercised_just_before_its_dividend():
    sol = fq.solve(practice.dividend_call(), 2e-3)
    assert abs(sol.value(0.25, 116.5) - 22.4516) <= sol.error + 5e-5


def test_forty_years_of_saving():
    problem, eps, true_error = practice.named("pension")
    sol = fq.solve(problem, eps)
    assert true_error(sol) <= sol.error <= eps


def test_what_the_far_iteration_leaves_is_not_blamed_on_the_cut():
    problem, exact = awkward.ramsey_with_shocks()
    sol, s = fq.solve(problem, 2e-2), np.random.default_rng(0).uniform([1, 0.8], [8, 1.2], (99, 2))
    assert abs(sol.value(0, s) - exact(0, *s.T)).max() <= sol.error
    assert sol.report.terms["padding"] < 1e-4
    assert sol.plan.nodes[0][-1] < 100

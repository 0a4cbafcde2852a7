"""Values that come from far outside the box, or from paths that never return."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import fbsde_q as fq
from benchmarks import jumping, unseen
from benchmarks.held import hinge
from fbsde_q._semilagrangian.far_axis import FarAxis, shortened
from tests.helpers import problem

HALF_LINE = {"exit_value": 1.0, "horizon": math.inf, "delta": None}


def assert_value(stated, eps, s, right, t=0, digits=0):
    sol = fq.solve(stated, eps, method="grid", progress=False)
    assert abs(sol.value(t, s) - right) <= sol.error + digits
    assert sol.report.survey == "bounded"


def wandering(drift, **given):
    states = fq.Box([0], [2], [("absorb", "open")])
    return problem(drift=jnp.array([drift]), diffusion=1.0, states=states, **HALF_LINE | given)


@pytest.mark.parametrize("drift", [0.1, 0.0, -0.1])
def test_the_chance_of_ruin_counts_the_paths_that_never_return(drift):
    assert_value(wandering(drift), 1e-3, [2], min(math.exp(-4 * drift), 1))


def test_a_steep_payoff_with_unbounded_effort_is_finite():
    """Far out V changes by orders of magnitude within a step. Hopf and Cole give the value."""
    given = problem(
        drift=lambda t, s, a: a,
        diffusion=0.2,
        reward=lambda t, s, a: -(a @ a) / 2,
        terminal=lambda s: -(s[0] ** 4),
        actions=fq.Box([-math.inf], [math.inf]),
        delta=None,
    )
    z = np.linspace(-3, 3, 6001)
    exponents = stats.norm.logpdf(z, 0.9, 0.2) - z**4 / 0.04
    assert_value(given, 1e-2, [0.9], 0.04 * special.logsumexp(exponents, b=1e-3))


@pytest.mark.parametrize("seed", [2114, 2274])
def test_a_far_prize_that_only_just_pays_for_the_journey(seed):
    """V is 0.83 and 0.011. Coarse steps, and coarse cells, make the journey seem too dear."""
    assert unseen.outcome(seed).ratio >= 1


def test_a_kink_at_the_top_of_a_far_prize_gets_a_node():
    """A push at the last moment gets there, so the process spends no time near it."""
    assert unseen.outcome(2433).local_ratio >= 1


@pytest.mark.parametrize("height", [130.0, 102.0, 90.0])
def test_a_narrow_far_prize_for_stopping(height):
    """Waiting costs 1 for each unit of distance. No node of the far field is near the top."""
    given = {
        "drift": jnp.ones(1),
        "reward": -1.0,
        "stopping": lambda t, s: height * jnp.exp(-((s[0] - 100) ** 2) / 2),
        "horizon": math.inf,
    }
    y = np.linspace(97, 103, 60_001)
    assert_value(
        problem(**given, delta=None),
        1e-2,
        [1],
        max((height * np.exp(-((y - 100) ** 2) / 2) - y + 1).max(), 0),
    )


def test_a_far_income_that_is_worth_the_walk():
    """The best plan walks at full speed to some place near the top, and stays there."""
    given = {
        "drift": lambda t, s, a: a,
        "reward": lambda t, s, a: 1.8 * jnp.exp(-((s[0] - 200) ** 2) / 8) - abs(a[0]),
        "actions": fq.Box([-1], [1]),
        "horizon": math.inf,
        "discount": 0.005,
    }
    y = np.linspace(1, 201, 200_001)
    income, factor = 1.8 * np.exp(-((y - 200) ** 2) / 8), np.exp(-0.005 * (y - 1))
    on_the_way = integrate.cumulative_trapezoid(factor * (income - 1), y, initial=0)
    assert_value(
        problem(**given, delta=None), 1e-2, [1], (on_the_way + factor * income / 0.005).max()
    )


def test_a_cake_that_only_the_feasible_set_keeps_positive():
    given = {
        "drift": lambda t, s, a: -a,
        "reward": lambda t, s, a: 2 * jnp.sqrt(a[0]),
        "feasible": lambda t, s, a: a[0] <= s[0],
        "states": fq.Box([0.01], [2]),
        "actions": fq.Box([0], [2]),
        "horizon": math.inf,
        "discount": 0.1,
    }
    assert_value(problem(**given, delta=None), 1e-2, [0.01], 2 * math.sqrt(0.01 / 0.2))


def test_what_an_iteration_leaves_is_not_taken_for_an_infinite_value():
    """The search for an impulse's target leaves a change that no longer grid removes."""
    assert jumping.outcome(3109).ratio >= 1


@pytest.mark.parametrize("drift", [0.1, 0.0, -1.0])
def test_with_a_delta_the_chance_of_ruin_counts_those_paths_too(drift):
    sol = fq.solve(wandering(drift, delta=0.25), 1e-2, method="grid")
    assert abs(sol.value(0, [2]) - min(math.exp(-4 * drift), 1)) <= sol.error


def test_with_a_delta_those_paths_count_even_if_they_matter_less_than_eps():
    sol = fq.solve(wandering(0.02, delta=0.25), 0.1, method="grid")
    assert abs(sol.value(0, [2]) - math.exp(-0.08)) <= sol.error


def test_with_a_delta_jumps_that_rounding_swallows_far_out_still_carry_paths_away():
    """An overloaded M/D/1 queue empties with the chance exp(-R s), for R = 1.4 (1 - e^-R)."""
    work = {"drift": -1.0, "jumps": [fq.Jump(1.4, lambda t, s, a: s + 1)]}
    states, rate = (
        fq.Box([0], [5], [("absorb", "open")]),
        1.4 + special.lambertw(-1.4 / math.e**1.4),
    )
    stated = problem(**work, states=states, **HALF_LINE | {"delta": 0.4})
    sol, s = fq.solve(stated, 1e-2, method="grid"), np.linspace(0.01, 5, 100)
    assert abs(sol.value(0, s[:, None]) - np.exp(-rate.real * s)).max() <= sol.error


def test_with_a_delta_wide_cells_do_not_hide_an_escape():
    """A Bessel process in three dimensions hits 1 with the chance 1 / s."""
    states = fq.Box([1], [3], [("absorb", "open")])
    given = {"drift": lambda t, s, a: 1 / s, "diffusion": 1.0, "states": states}
    sol = fq.solve(
        problem(**given, **HALF_LINE | {"delta": 0.25}), 2e-3, method="grid", throw=False
    )
    assert abs(sol.value(0, [3]) - 1 / 3) <= sol.error


def test_with_a_delta_paths_that_a_rising_hazard_ends_need_no_grid():
    """A life annuity under Gompertz's law, with a negative rate of interest."""
    annuity = problem(
        drift=lambda t, s, a: 0.09 * s,
        discount=lambda t, s, a: s[0] - 0.01,
        reward=1.0,
        states=fq.Box([5e-4], [0.02]),
        horizon=math.inf,
        delta=1.0,
    )
    right = integrate.quad(lambda u: math.exp(0.01 * u - math.expm1(0.09 * u) / 180), 0, 200)[0]
    assert_value(annuity, 0.1, [5e-4], right)


def test_a_plan_that_loses_paths_is_stored_and_swept_again(tmp_path):
    stated = wandering(0.5, delta=0.25)
    fq.solve(stated, 1e-2, method="grid").save(tmp_path / "ruin.fbq")
    again = fq.solve_fixed(stated, fq.load(tmp_path / "ruin.fbq").plan)
    assert abs(again.value(0, [2]) - math.exp(-2)) <= 1e-2


def test_with_a_delta_a_payoff_that_starts_past_the_first_grid_is_found():
    stated = problem(diffusion=0.3, terminal=lambda s: 1e6 * jnp.maximum(s[0] - 2.4, 0), delta=0.25)
    sol = fq.solve(stated, 1e-2, method="grid")
    assert abs(sol.value(0, [1]) - 1e6 * hinge(-1.4, 0.3)) <= sol.error


def test_with_a_delta_a_far_plateau_that_takes_three_turns_is_found():
    """The steering flips its sign twice, so no path that keeps one or two actions gets there."""
    stated = problem(
        drift=lambda t, s, a: a * jnp.where(abs(t - 0.5) < 0.25, -1, 1),
        reward=lambda t, s, a: -(a[0] ** 2) / 2,
        terminal=lambda s: 15 + 15 * jnp.tanh(3 * (s[0] - 7.5)),
        actions=fq.Box([-8], [8]),
        delta=0.25,
    )
    sol = fq.solve(stated, 0.3, method="grid", covers="value", times=[0])
    y = np.linspace(1, 9, 8001)
    right = (15 + 15 * np.tanh(3 * (y - 7.5)) - (y - 1) ** 2 / 2).max()
    assert abs(sol.value(0, [1]) - right) <= sol.error


def test_far_cells_keep_the_mean_and_the_variance_of_a_noise_and_no_weight_is_negative():
    x = np.append(np.linspace(0, 1, 8), 1.5 ** np.arange(1, 9))
    axis, moves = FarAxis(x, None, 3, (0, 7)), np.array([[-0.05], [0.05]]) + 0 * x
    first, weights = axis.locate(x, shortened(moves, axis.far_cells))
    matrix = axis.dense(first, weights).mean(axis=1).T[1:-1]
    assert matrix[7:].min() >= 0
    np.testing.assert_allclose(matrix @ x, x[1:-1], rtol=1e-6)
    variances = np.delete(matrix @ x**2 - x[1:-1] ** 2, 6)  # The last inner node has both kinds.
    np.testing.assert_allclose(variances, 0.05**2, rtol=1e-3)


@pytest.mark.parametrize("premium", [1.2, 1.1])
def test_the_ruin_of_an_insurer(premium):
    claims = fq.Jump(rate=1.0, to=lambda t, s, a, z: s - z, marks=stats.expon())
    states = fq.Box([0], [10], [("absorb", "open")])
    insurer = problem(drift=premium, jumps=[claims], states=states, **HALF_LINE)
    assert_value(insurer, 3e-3, [10], math.exp(10 / premium - 10) / premium)


@pytest.mark.parametrize("floor", [0.0, 1e-3])
@pytest.mark.parametrize("power", [1.0, 0.5, 0.2])  # A root gives the domain an edge at zero.
def test_a_hazard_that_dies_away_may_never_strike(power, floor):
    def hazard(t, s, a):
        return s[0] ** power + floor

    given = {"discount": hazard, "reward": hazard, "states": fq.Box([0.1], [1])}
    fading = problem(drift=lambda t, s, a: -2 * s, horizon=math.inf, delta=None, **given)
    sol = fq.solve(fading, 1e-2, throw=False)
    right = 1 if floor else 1 - math.exp(-(0.1**power) / 2 / power)
    assert abs(sol.value(0, [0.1]) - right) <= sol.error
    assert sol.converged


def test_with_a_delta_a_hazard_that_dies_away_may_never_strike():
    given = {"discount": lambda t, s, a: s[0], "reward": lambda t, s, a: s[0]}
    fading = problem(
        drift=lambda t, s, a: -2 * s, states=fq.Box([0.1], [1]), horizon=math.inf, **given
    )
    sol = fq.solve(fading, 1e-2, method="grid")
    assert abs(sol.value(0, [0.1]) - (1 - math.exp(-0.05))) <= sol.error


def test_the_time_to_leave_a_quadrant_needs_the_whole_correlation_far_out():
    states = fq.Box([0, 0], [2, 2], [("absorb", "open")] * 2)
    given = {"diffusion": jnp.array([[1, 0], [-0.5, 0.75**0.5]]), "reward": 1.0, "states": states}
    assert_value(problem(**given, **HALF_LINE | {"exit_value": 0.0}), 0.08, [2, 2], 8)


def test_with_a_delta_growth_that_nearly_matches_the_discount_is_counted():
    """Gordon's formula. Paths that are rarer than 1e-20 carry a thousandth of this value."""
    share = problem(
        drift=lambda t, s, a: 0.04 * s,
        diffusion=lambda t, s, a: 0.2 * s,
        reward=lambda t, s, a: s[0],
        discount=0.05,
        states=fq.Box([0.5], [2]),
        horizon=math.inf,
        delta=1.0,
    )
    sol = fq.solve(share, 0.2, method="grid", throw=False)
    assert abs(sol.value(0, [2]) - 200) <= sol.error


def test_a_chain_of_impulses_reaches_a_far_prize():
    climbing = problem(
        diffusion=0.1,
        terminal=lambda s: 3 * jnp.clip(s[0] - 5, 0, 5),
        interventions=[
            fq.Impulse(
                to=lambda t, s, c: s + c,
                reward=lambda t, s, c: -c[0] - 1e-4,
                choices=fq.Box([0], [2]),
            )
        ],
        states=fq.Box([0], [1]),
        delta=None,
    )
    assert_value(climbing, 5e-2, [1], 6 - 5e-4)


def students(freedom, delta):
    jump = fq.Jump(rate=1.0, to=lambda t, s, a, z: s + z, marks=stats.t(freedom, scale=0.02))
    return problem(diffusion=0.3, terminal=lambda s: s @ s, jumps=[jump], delta=delta)


@pytest.mark.parametrize("delta", [None, 0.25])
def test_heavy_tails_are_solved_counted_or_refused_by_their_weight(delta):
    assert_value(students(2.5, delta), 3e-3, [0], 0.092)
    sol = fq.solve(students(2.05, delta), 3e-3, method="grid", throw=False)
    assert 3e-3 < abs(sol.value(0, [0]) - 0.1064) <= sol.error
    with pytest.raises(fq.ToleranceError, match="value is infinite"):
        fq.solve(students(2, delta), 3e-3, method="grid")


def test_a_free_unbounded_drift_has_an_infinite_value():
    given = {"drift": lambda t, s, a: a, "diffusion": 0.3, "terminal": lambda s: s[0]}
    with pytest.raises(fq.ToleranceError, match="value is infinite"):
        fq.solve(problem(**given, actions=fq.Box([0], [np.inf]), delta=None), 0.1)


def test_a_put_that_may_be_stopped_for_a_moment_each_month():
    def pays(s):
        return jnp.maximum(40 - s[0], 0)

    put = problem(
        drift=lambda t, s, a: 0.06 * s,
        diffusion=lambda t, s, a: 0.2 * s,
        terminal=pays,
        stopping=lambda t, s: (abs(12 * t - jnp.round(12 * t)) < 1e-5) * pays(s),
        states=fq.Box([30], [50]),
        discount=0.06,
        delta=None,
    )
    assert_value(put, 1e-2, [36.95], 3.194, t=0.75, digits=5e-4)


@pytest.mark.parametrize("seed", [2, 3, 5, 6, 14, 15, 25, 57, 73, 1065])
def test_generated_problems_keep_the_promise(seed):
    found = unseen.outcome(seed, patience=None)
    assert found.converged
    assert found.ratio >= 1

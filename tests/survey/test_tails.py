"""Values whose tails fall slowly, toward zero or toward infinity. Each has a closed form."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import fbsde_q as fq
from benchmarks import tails
from fbsde_q._hjb.spacing import nested
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._survey.far_field import sides_of
from fbsde_q._survey.scales import Scales
from fbsde_q._survey.scouting import rest_of_series
from tests.helpers import problem


def price(growth, volatility, **given):
    usual = {"states": fq.Box([1], [3]), "horizon": math.inf, "delta": None}
    moves = {"drift": lambda t, s, a: growth * s, "diffusion": lambda t, s, a: volatility * s}
    return problem(**usual | moves | given)


def checked(stated, eps, s, right):
    """Solve, and assert that the error is true even if it misses eps."""
    sol = fq.solve(stated, eps, method="grid", throw=False)
    assert abs(sol.value(0, [s]) - right) <= sol.error
    return sol


@pytest.mark.parametrize(
    ("growth", "volatility", "power", "discount"),
    [(0.04, 0.25, 1, 0.05), (0, 0.2, -1, 0.055), (-0.055, 0.3, 2, 0.001)],
)
def test_a_power_that_grows_nearly_as_fast_as_it_is_discounted(growth, volatility, power, discount):
    given = price(growth, volatility, reward=lambda t, s, a: s[0] ** power, discount=discount)
    right = 1 / (discount - power * growth - power * (power - 1) * volatility**2 / 2)
    assert checked(given, 3e-3 * right, 1, right).converged


@pytest.mark.parametrize(("growth", "delta"), [(0, None), (0.16, None), (0, 1.0)])
def test_the_logarithm_of_a_price_that_drifts_far(growth, delta):
    given = price(growth, 0.4, reward=lambda t, s, a: jnp.log(s[0]), discount=0.02, delta=delta)
    assert checked(given, 0.3 if delta is None else 5, 1, (growth - 0.08) / 0.02**2).converged


def test_the_logarithm_of_a_price_that_falls_for_forty_years():
    given = price(-0.4, 0.6, terminal=lambda s: jnp.log(s[0]), horizon=40)
    assert checked(given, 0.02, 1, -0.58 * 40).converged


def test_a_cake_that_is_eaten_for_ever_with_log_utility():
    cake = price(
        0,
        0,
        drift=lambda t, s, a: -(a + 0.05) * s,
        reward=lambda t, s, a: jnp.log(a[0] * s[0]),
        actions=fq.Box([1e-3], [1]),
        discount=0.02,
    )
    assert checked(cake, 0.4, 1, math.log(0.02) / 0.02 - 0.07 / 0.02**2).converged


@pytest.mark.parametrize("royalty", [1e-5, 2e-4])
def test_a_small_slow_tail_behind_a_larger_one(royalty):
    given = price(0.0495, 0.2, reward=lambda t, s, a: s[0] ** 0.5 + royalty * s[0], discount=0.05)
    checked(given, 0.06, 3, 3**0.5 / 0.03025 + 3 * royalty / 0.0005)


@pytest.mark.parametrize("growth", [0.025, 0.021, 0.02])
def test_the_chance_that_a_price_ever_falls_when_it_hardly_drifts(growth):
    given = price(growth, 0.2, states=fq.Box([1], [3], [("absorb", "open")]), exit_value=1.0)
    checked(given, 1e-3, 3, 3 ** (1 - growth / 0.02))


def test_a_high_moment_over_a_long_time():
    given = price(0, 0.5, terminal=lambda s: s[0] ** 3, horizon=5)
    assert checked(given, 1, 2, 8 * math.exp(3.75)).converged


@pytest.mark.parametrize("horizon", [0.1, 1.0])
def test_a_discount_that_is_unbounded_below(horizon):
    """Cameron and Martin's formula."""
    given = {"discount": lambda t, s, a: -(s[0] ** 2) / 2, "terminal": 1.0, "horizon": horizon}
    stated = problem(diffusion=1.0, delta=None, **given)
    assert checked(stated, 5e-3, 0, math.cos(horizon) ** -0.5).converged


def test_a_long_bond_whose_rate_goes_far_below_zero():
    """Vasicek's formula."""
    bond = problem(
        drift=lambda t, s, a: 0.02 * (0.03 - s),
        diffusion=0.02,
        discount=lambda t, s, a: s[0],
        terminal=1.0,
        states=fq.Box([0], [0.08]),
        horizon=50,
        delta=None,
    )
    b = -math.expm1(-1) / 0.02
    assert checked(bond, 0.1, 0, math.exp(-0.47 * (b - 50) - 0.005 * b**2)).converged


@pytest.mark.parametrize("delta", [None, 0.25])
def test_the_mean_that_lies_past_the_last_mark(delta):
    claims = fq.Jump(0.1, lambda t, s, a, z: s + z, marks=stats.pareto(1.1))
    checked(problem(jumps=[claims], terminal=lambda s: s[0], delta=delta), 3e-3, 0, 1.1)


def test_a_brownian_bridge_is_stopped_though_its_drift_has_a_pole():
    """Shepp's problem. Close to T, float32 turns that drift into a staircase."""
    given = {"drift": lambda t, s, a: -s / jnp.maximum(1 - t, 1e-6), "stopping": lambda t, s: s[0]}
    assert checked(problem(diffusion=1.0, delta=None, **given), 2e-3, 0, 0.36914).converged


@pytest.mark.parametrize("rest", [lambda n: 0.9**n, lambda n: 1 / n, lambda n: 0.1**n + 0.3**n])
def test_the_rest_of_a_series_is_covered(rest):
    assert rest_of_series(rest(1) - rest(2), rest(2) - rest(3), 0) >= rest(3) * (1 - 1e-12)


def test_nodes_span_sixty_decades_and_still_resolve_the_box():
    x = 2.0 ** np.arange(-100, 101)
    widths = np.where(x == 1, 0.01, x / 2)
    nodes = nested(np.array([x[0], 1, 3, x[-1]]), x, widths, lambda x: 0.5, size=2).x
    assert (np.diff(nodes) / nodes[:-1]).max() < 1
    assert np.diff(nodes)[np.searchsorted(nodes, 1)] < 0.015


@pytest.mark.parametrize("seed", [1008, 1017])
def test_with_a_delta_a_far_grid_is_refined_where_the_process_goes(seed):
    found = tails.outcome(seed, patience=None)
    assert found.converged
    assert found.ratio >= 1


def test_consumption_that_outgrows_any_cap_is_not_called_infinite():
    given = {
        "drift": lambda t, s, a: 0.11 * s - a,
        "reward": lambda t, s, a: jnp.log(a[0]),
        "feasible": lambda t, s, a: a[0] <= s[0],
        "actions": fq.Box([0], [math.inf]),
    }
    right = math.log(0.02) / 0.02 + (0.11 - 0.3**2 / 2 - 0.02) / 0.02**2
    assert math.isfinite(checked(price(0, 0.3, discount=0.02, **given), 0.3, 1, right).error)


def test_a_miss_returns_a_level_that_the_far_field_has_checked():
    """Pilot paths understate this tail, so a coarse level claims a smaller error than a finer."""
    given = {"reward": lambda t, s, a: s[0] ** -2, "discount": 0.05, "states": fq.Box([1], [5])}
    right = 1 / (0.05 + 2 * 0.02 - 3 * 0.16**2)
    checked(price(0.02, 0.16, delta=0.25, **given), 3e-3 * right, 1, right)


@pytest.mark.parametrize("delta", [None, 0.5])
def test_a_faint_tail_in_the_box_does_not_shorten_the_far_field(delta):
    """The payoff is 1e-35 on the box's face, and 1 at the end of the drift's path from there."""
    given = {"drift": 3.0, "terminal": lambda s: jnp.exp(-9 * (s[0] - 4) ** 2), "delta": delta}
    assert checked(problem(diffusion=0.3, **given), 1e-3, 1, (1 + 18 * 0.3**2) ** -0.5).converged


@pytest.mark.parametrize("power", [-2, -0.5])
def test_equal_parts_of_the_far_field_span_equal_ratios_toward_a_pole(power):
    """The series for what lies past the far field is geometric only if they do."""
    stated = price(0.02, 0.16, reward=lambda t, s, a: s[0] ** power, discount=0.05)
    sampler = Sampler(stated, model_of(stated))
    side = sides_of(sampler, Scales.of(sampler), 1e-3, 1e18)[0]
    ends = np.interp([1 / 3, 2 / 3, 1], side.remoteness / side.remoteness[-1], np.log(side.places))
    assert ends[2] - ends[1] == pytest.approx(ends[1] - ends[0], rel=0.05)


def test_a_force_of_mortality_counts_for_the_value_where_it_applies():
    """V is a thousand times larger at the grid's end, which must not magnify the rounding of t."""
    annuity = price(
        0.01,
        0.1,
        reward=lambda t, s, a: s[0] * (t >= 15),
        discount=lambda t, s, a: 0.03 + 5e-5 * jnp.exp(0.09 * (50 + t)),
        horizon=50.0,
        delta=10.0,
    )
    gompertz = 5e-5 * math.exp(4.5) / 0.09
    right = integrate.quad(lambda t: math.exp(-0.02 * t - gompertz * math.expm1(0.09 * t)), 15, 50)
    assert checked(annuity, 2e-3, 3, 3 * right[0]).converged


def test_the_least_chance_of_ruin_with_any_investment():
    """Browne's problem. With no reward and no discount, the terms of the equation cancel."""
    insurer = problem(
        drift=lambda t, s, a: 0.1 + 0.1 * a,
        diffusion=lambda t, s, a: jnp.array([[0.3 * a[0], 0.5]]),
        exit_value=1.0,
        minimize=True,
        states=fq.Box([0], [4], [("absorb", "open")]),
        actions=fq.Box([-math.inf], [math.inf]),
        horizon=math.inf,
        delta=None,
    )
    assert checked(insurer, 1e-4, 1, math.exp(-max(np.roots([0.125, -0.1, -1 / 18])))).converged


def test_leverage_over_a_long_decision_does_not_ruin_a_price():
    """One Runge-Kutta step along so much noise would land on the pole of the utility."""
    merton = problem(
        drift=lambda t, s, a: s * (0.02 + 0.06 * a),
        diffusion=lambda t, s, a: 0.2 * a * s,
        terminal=lambda s: s[0] ** -2.0 / -2,
        states=fq.Box([0.5], [2]),
        actions=fq.Box([0], [4]),
        horizon=5.0,
        delta=1.0,
    )
    sol = fq.solve(merton, 1e-2, method="grid", covers="value")
    assert abs(sol.value(0, [0.5]) + 2 * math.exp(-0.35)) <= sol.error


def test_a_drift_that_is_linear_in_the_action_hides_nothing_at_any_wealth():
    """Kelly's problem. At the action 0 the drift is 0, but its interpolant is still rounded."""
    moves = {"drift": lambda t, s, a: 0.1 * a * s, "diffusion": lambda t, s, a: 0.3 * a * s}
    sets = {"states": fq.Box([1e3], [1e6]), "actions": fq.Box([0], [3])}
    kelly = problem(terminal=lambda s: jnp.log(s[0]), horizon=10, delta=1.0, **moves, **sets)
    sol = checked(kelly, 0.05, 1e3, math.log(1e3) + 10 / 18)
    assert sol.report.history[0].terms["actions"] < 1e-3


def test_a_drift_that_is_stiff_only_outside_the_box():
    given = {"drift": lambda t, s, a: -(s**3), "terminal": lambda s: s[0] ** 4, "horizon": 4}
    stated = problem(diffusion=2.0, states=fq.Box([-0.3], [0.3]), delta=0.25, **given)
    assert checked(stated, 0.1, 0, 2).converged  # In the long run, E s^4 is half the variance rate.


def test_the_far_field_of_two_long_steps_is_measured_again_with_more_sub_steps():
    given = {"terminal": lambda s: jnp.maximum(s[0] - 1, 0), "horizon": 10, "delta": 5.0}
    right = math.erf(0.8 * 10**0.5 / 8**0.5)  # Black and Scholes, at the money.
    assert checked(price(0, 0.8, states=fq.Box([0.5], [1]), **given), 1e-3, 1, right).converged


def test_an_unbounded_action_cannot_hide_behind_a_negative_discount():
    """Kim and Omberg's portfolio, with wealth factored out. Its logarithm is quadratic."""
    aversion, speed, mean, sigma, rho, horizon = 3.7, 0.27, 0.33, 0.19, -0.83, 4.1
    hedge, q = rho * sigma, (1 - aversion) / aversion

    def riccati(_, y):
        (b, c), u, w = y[1:], hedge * y[1], 1 + hedge * y[2]
        return [
            speed * mean * b + sigma**2 / 2 * (b * b + c) + q / 2 * u * u,
            speed * (mean * c - b) + sigma**2 * b * c + q * u * w,
            -2 * speed * c + sigma**2 * c * c + q * w * w,
        ]

    investor = problem(
        drift=lambda t, s, a: speed * (mean - s) + (1 - aversion) * hedge * a,
        diffusion=sigma,
        discount=lambda t, s, a: (aversion - 1) * (a[0] * s[0] - aversion / 2 * a[0] ** 2),
        terminal=-1.0,
        states=fq.Box([-0.3], [0.9]),
        actions=fq.Box([-math.inf], [math.inf]),
        horizon=horizon,
        delta=None,
    )
    a, b, c = integrate.solve_ivp(riccati, (0, horizon), [0, 0, 0], rtol=1e-9).y[:, -1]
    sol, s = fq.solve(investor, 1e-2), np.linspace(-0.3, 0.9, 50)
    assert abs(sol.value(0, s[:, None]) + np.exp(a + b * s + c * s**2 / 2)).max() <= sol.error

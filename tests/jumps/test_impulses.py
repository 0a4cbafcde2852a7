"""Impulses whose policy iteration could cycle, against their closed forms."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import fbsde_q as fq

ENDLESS = {"horizon": math.inf, "delta": None}


def exponents(volatility, drift, rate):
    return np.sort(np.roots([volatility**2 / 2, drift, -rate]))


@pytest.mark.parametrize("eps", [0.1, 0.01])
def test_entry_and_exit_far_out_where_their_costs_are_below_rounding(eps):
    rate, sigma, growth, entry, leaving = 0.0412, 0.253, 0.0176, 1.57, 0.756
    powers, signs = exponents(sigma, growth - sigma**2 / 2, rate), np.array([1, -1])

    def options(thresholds):
        """Dixit's value matching gives the weights of the options to leave and to enter."""
        gaps = np.array([entry, -leaving]) + 1 / rate - thresholds / (rate - growth)
        return np.linalg.solve(signs * thresholds[:, None] ** powers, gaps)

    def pasting(x):
        return (signs * powers * x[:, None] ** powers) @ options(x) + x / (rate - growth)

    high, low = thresholds = optimize.fsolve(pasting, [1.6, 0.7], xtol=1e-12)
    price = np.linspace(low, 3, 100)
    active = options(thresholds)[0] * price ** powers[0] + price / (rate - growth) - 1 / rate
    switch = fq.Impulse(
        lambda t, s: jnp.array([s[0], 1 - s[1]]), lambda t, s: -jnp.where(s[1] > 0, leaving, entry)
    )
    firm = fq.Problem(
        drift=lambda t, s, a: growth * s[:1],
        diffusion=lambda t, s, a: sigma * s[:1],
        reward=lambda t, s, a: s[1] * (s[0] - 1),
        interventions=[switch],
        states=[fq.Box([0.2], [3]), fq.Discrete([0, 1])],
        discount=rate,
        **ENDLESS,
    )
    sol = fq.solve(firm, eps)
    assert 0.2 < low < high < 3
    assert abs(sol.value(0, np.column_stack([price, 1 + 0 * price])) - active).max() <= sol.error


def test_dividends_with_a_fixed_cost_keep_their_only_impulse_at_the_end_of_the_grid():
    drift, sigma, rate, fee = 1.04, 0.225, 0.0325, 0.0634
    powers = exponents(sigma, drift, rate)

    def scale(x):
        return np.exp(powers[1] * x) - np.exp(powers[0] * x)

    def loss(band):
        return (fee + band[0] - band[1]) / (scale(band[1]) - scale(band[0]))

    best = optimize.minimize(loss, [0.2, 2.0], method="Nelder-Mead", tol=1e-10)
    paying = fq.Impulse(
        lambda t, s, c: jnp.minimum(s, c),
        lambda t, s, c: jnp.maximum(s[0] - c[0], 0) - fee,
        choices=fq.Box([0], [3]),
    )
    cash = fq.Box([0], [3], [("absorb", "open")])
    firm = fq.Problem(
        drift=drift, diffusion=sigma, interventions=[paying], states=cash, discount=rate, **ENDLESS
    )
    sol, s = fq.solve(firm, 0.03), np.linspace(0, best.x[1], 200)
    assert abs(sol.value(0, s[:, None]) + best.fun * scale(s)).max() <= sol.error


AVERAGE_COST = ENDLESS | {"minimize": True, "average": True}


@pytest.mark.parametrize(("cost", "oldest"), [(3.0, 5.0), (5.0, 10.0)])
def test_the_mean_cost_of_a_machine_that_ages_with_no_noise(cost, oldest):
    """A policy that never replaces it stays on the last node for ever."""
    machine = fq.Problem(
        drift=1.0,
        reward=lambda t, s, a: s[0],
        interventions=[fq.Impulse(lambda t, s: 0 * s, cost)],
        states=fq.Box([0], [oldest]),
        **AVERAGE_COST,
    )
    sol, gain, age = fq.solve(machine, 1e-2), math.sqrt(2 * cost), np.linspace(0, oldest, 301)
    relative = np.where(age < gain, gain * age - age**2 / 2, cost)
    assert abs(sol.gain - gain) <= sol.error
    assert abs(sol.value(0, age[:, None]) - relative).max() <= sol.error


@pytest.mark.parametrize("to", [lambda t, s, c: c, lambda t, s, c: s + c], ids=["level", "amount"])
def test_the_economic_order_quantity_with_backorders(to):
    demand, order, holding, backlog = 3, 8, 0.5, 4
    store = fq.Problem(
        drift=-demand,
        reward=lambda t, s, a: jnp.maximum(holding * s[0], -backlog * s[0]),
        interventions=[fq.Impulse(to, order, fq.Box([0], [20]))],
        states=fq.Box([-3], [14]),
        **AVERAGE_COST,
    )
    sol = fq.solve(store, 3e-2)
    gain = math.sqrt(2 * order * demand * holding * backlog / (holding + backlog))
    assert abs(sol.gain - gain) <= sol.error


def test_the_mean_cost_of_a_price_that_is_costly_to_reset():
    """Dixit (1991): the price is reset when its gap reaches (6 cost variance)^(1/4)."""
    cost, noise = 0.1, 0.3
    firm = fq.Problem(
        diffusion=noise,
        reward=lambda t, s, a: s[0] ** 2,
        interventions=[fq.Impulse(lambda t, s, c: c, cost, fq.Box([-1], [1]))],
        states=fq.Box([-1], [1]),
        **AVERAGE_COST,
    )
    sol = fq.solve(firm, 1e-3)
    assert abs(sol.gain - noise * math.sqrt(2 * cost / 3)) <= sol.error

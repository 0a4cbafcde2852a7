"""`solve_fixed` under `jax.grad` and `jax.vmap`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import fbsde_q as fq


def call(volatility, steps=4):
    return fq.Problem(
        drift=lambda t, s, a: 0.05 * s,
        diffusion=lambda t, s, a: volatility * s,
        terminal=lambda s: jnp.maximum(s - 100, 0),
        states=fq.Box([80], [120]),
        horizon=1,
        delta=1 / steps,
        discount=0.05,
    )


def test_vega_at_many_volatilities_in_one_trace():
    plan, traces = fq.solve(call(0.25), 5e-3, method="grid").plan, []
    s, sigma = np.array([85.0, 101.3, 118.0]), np.array([0.17, 0.2, 0.25])

    def price(volatility, s):
        traces.append(1)
        return fq.solve_fixed(call(volatility), plan).value(0, s)

    both = jax.jit(jax.vmap(jax.value_and_grad(price)))
    both(sigma + 0.01, s)
    prices, vegas = both(sigma, s)
    d = (np.log(s / 100) + 0.05) / sigma + sigma / 2
    exact = s * norm.cdf(d) - 100 * np.exp(-0.05) * norm.cdf(d - sigma)
    np.testing.assert_allclose(prices, exact, atol=5e-3)
    np.testing.assert_allclose(vegas, s * norm.pdf(d), rtol=3e-3)
    assert len(traces) == 1


def test_merton_by_every_parameter():
    def merton(rate, premium, volatility, power, discount):
        return fq.Problem(
            drift=lambda t, w, a: (rate + premium * a) * w,
            diffusion=lambda t, w, a: volatility * a * w,
            terminal=lambda w: w**power,
            states=fq.Box([0.5], [2]),
            actions=fq.Box([0], [1]),
            horizon=2,
            delta=0.25,
            discount=discount,
        )

    def exact(rate, premium, volatility, power, discount):
        growth = rate + premium**2 / (2 * volatility**2 * (1 - power))
        return 1.3**power * jnp.exp(2 * (power * growth - discount))

    given = 0.23, 0.02, 0.3, 0.7, 0.1
    plan = fq.solve(merton(*given), 1e-4, method="grid").plan
    found = jax.grad(lambda x: fq.solve_fixed(merton(*x), plan).value(0, 1.3))(given)
    np.testing.assert_allclose(found, jax.grad(lambda x: exact(*x))(given), rtol=5e-3)


def test_a_further_step_costs_a_gradient_no_stencils():
    def memory(steps):
        plan = fq.Plan.uniform(call(0.2, steps), 2000, quadrature=7)
        vega = jax.grad(lambda x: fq.solve_fixed(call(x, steps), plan).value(0, 100))
        return jax.jit(vega).lower(0.2).compile().memory_analysis().temp_size_in_bytes

    # A stencil is 7 times 5 numbers a node.
    assert (memory(110) - memory(10)) / 100 / (4 * 2000) == pytest.approx(3, abs=2.5)

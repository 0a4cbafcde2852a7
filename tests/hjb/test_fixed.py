"""`solve_fixed` on a plan of finite differences, under JAX's transformations."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fbsde_q as fq
from benchmarks import textbook
from tests.hjb.cases import black_scholes, european_put, solved, steering, steering_value


def test_it_repeats_the_solve_and_takes_a_finer_plan():
    sol, s = solved("steering"), np.linspace(-1, 1, 21)
    again = fq.solve_fixed(steering(), sol.plan)
    assert_allclose(again.value(0.5, s), sol.value(0.5, s), atol=2e-5)
    assert_allclose(again.policy(0.5, s), sol.policy(0.5, s), atol=2e-3)
    assert again.report is again.network is None
    finer = fq.solve_fixed(steering(), sol.plan.refined())
    assert finer.plan.shape == (2 * sol.plan.shape[0] - 1,)
    assert_allclose(finer.value(0, s), steering_value(0, s[:, None]), atol=sol.error)


def test_the_price_and_vega_of_a_batch_of_puts():
    plan, volatilities = solved("european").plan, np.array([0.18, 0.2, 0.23])

    def price(volatility):
        return fq.solve_fixed(european_put(volatility), plan).value(0, 38.0)

    found = jax.jit(jax.vmap(jax.value_and_grad(price)))(volatilities)
    exact = black_scholes(0, 38.0, volatilities)
    assert_allclose(found[0], exact[0], atol=5e-4)
    assert_allclose(found[1], exact[3], rtol=5e-4)


def test_the_derivative_passes_through_a_free_boundary():
    def price(volatility):
        given = textbook.perpetual_put(volatility=volatility)[0]
        return fq.solve_fixed(given, plan).value(0, 100.0)

    exact = [textbook.perpetual_put(volatility=x)[1](0, 100.0) for x in (0.2999, 0.3, 0.3001)]
    plan = solved("perpetual").plan
    value, vega = jax.value_and_grad(price)(0.3)
    assert value == pytest.approx(exact[1], abs=2e-3)
    # The boundary is held at a node, so the derivative is only of order 1 in the cell.
    assert vega == pytest.approx((exact[2] - exact[0]) / 2e-4, rel=5e-3)


@pytest.mark.parametrize("horizon", [1.0, math.inf])
@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_derivatives_under_control_on_any_platform(n, horizon):
    plan, s, noises = fq.solve(steering(0.5, n, horizon), 1e-2).plan, np.full(n, 0.3), [0.45, 0.55]

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def cost(noise):
        return fq.solve_fixed(steering(noise, n, horizon), plan).value(0, s).sum()

    values, slopes = cost(jnp.array(noises))
    assert_allclose(values, [steering_value(0, s, x, horizon) for x in noises], atol=1e-2)
    assert_allclose(slopes, [2 * x * steering_value(0, 0 * s, 1, horizon) for x in noises], 3e-2)
    for platform in ("cuda", "tpu"):
        text = jax.export.export(cost, platforms=[platform])(jnp.array(noises)).mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert all("HIGHEST, HIGHEST" in line for line in products)
        assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)|xf64", text)


def test_the_plan_is_for_one_horizon():
    with pytest.raises(fq.ProblemError, match="same horizon"):
        fq.solve_fixed(steering(horizon=2.0), solved("steering").plan)


def test_its_nodes_serve_a_problem_with_a_delta():
    held = fq.solve_fixed(european_put(delta=0.125), solved("european").plan)
    assert len(held.times) == 8
    assert held.value(0, 38.0) == pytest.approx(black_scholes(0, 38.0)[0], abs=2e-2)

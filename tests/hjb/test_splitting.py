"""Split time steps, against dense elimination and against problems in one state."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fbsde_q as fq
from fbsde_q._hjb.chain import Chain
from fbsde_q._hjb.equations import Equations
from fbsde_q._hjb.geometry import Spacing, StencilGeometry
from fbsde_q._hjb.hamiltonian import Generator, Site
from fbsde_q._hjb.lines import factorised
from fbsde_q._spaces.axis import Axis
from tests.hjb.cases import steering, steering_value

SQUARE = fq.Box([-1, -1], [1, 1])
POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 2))
SIZE, USED = 20, 17


def heat(weight, variances=(1.0, 1.0), covariance=0.0, period=None):
    """Return the geometry and the chain of a step of length 1 / `weight` on the unit square."""
    x = jnp.arange(SIZE) / USED
    axes = tuple(Spacing.of(Axis(x, period, 1), USED, i, 2) for i in (0, 1))
    geometry, one = StencilGeometry(axes, ((0, 1),), (0, 1)), jnp.ones((SIZE, SIZE))
    terms = [0.3 * k * one for k in variances], [k * one for k in variances], [0 * one] * 2
    generator = Generator(0 * one, 0 * one, *terms, {(0, 1): covariance * one}, one)
    return geometry, Chain.of(geometry, generator, weight * one, ~geometry.is_used)


def exactly(geometry, chain, b):
    matrix = jax.jit(jax.jacobian(lambda u: chain.times(geometry, u)))(b).reshape(b.size, -1)
    return np.linalg.solve(np.asarray(matrix, float), np.ravel(b)).reshape(b.shape)


def error_of_a_rough_solve(weight, x, **more):
    """Return the share of the solution that is missed, if the residual need only fall by 5."""
    geometry, chain = heat(weight, **more)
    b = weight * x * geometry.is_used
    equations = Equations(geometry, jnp.full(b.shape, 1e-9), 1.0, None, False, False)
    found = jax.jit(lambda b: equations.swept_solver(chain, 0.2)(b))(b)
    return abs(found - (exact := exactly(geometry, chain, b))).max() / abs(exact).max()


@pytest.mark.parametrize("variances", [(1.0, 0.0), (0.0, 1.0)])
def test_a_periodic_line_is_solved_exactly(variances):
    geometry, chain = heat(1.0, variances, period=1.0)
    b = np.random.default_rng(0).random((SIZE, SIZE), np.float32) * geometry.is_used
    rates = chain.axial_totals
    found = jax.jit(lambda b: factorised(geometry, chain, chain.decay, rates)(b))(b)
    assert_allclose(found, exactly(geometry, chain, b), atol=1e-4)


def test_a_rough_solve_leaves_almost_nothing_that_is_smooth():
    wave = np.sin(2 * math.pi / USED * np.indices((SIZE, SIZE)).sum(axis=0), dtype=np.float32)
    assert error_of_a_rough_solve(1e3, wave, covariance=0.8, period=1.0) < 1e-3


@pytest.mark.parametrize("covariance", [0.0, 0.9])
def test_a_rough_solve_damps_what_is_rough_along_both_axes(covariance):
    """A sweep alone leaves nine tenths of that."""
    board = np.float32((-1) ** np.indices((SIZE, SIZE)).sum(axis=0))
    assert error_of_a_rough_solve(30.0, board, covariance=covariance, period=1.0) < 0.2


def graded(correlation):
    """Return the geometry and the chain of unit noise, on cells that double toward each end."""
    ends = np.cumsum([0.5, *np.ones(3), *2.0 ** np.arange(1, 7)])
    x = jnp.asarray(np.append(-ends[::-1], ends))
    axes = tuple(Spacing.of(Axis(x, None, 1), SIZE, i, 2) for i in (0, 1))
    geometry, one = StencilGeometry(axes, ((0, 1),), (0, 1)), jnp.ones((SIZE, SIZE))
    terms = [0 * one] * 2, [one] * 2, [0 * one] * 2, {(0, 1): correlation * one}
    generator = Site(None, 0.0, geometry.points, geometry).upwinded(
        Generator(0 * one, 0 * one, *terms, one)
    )
    return geometry, Chain.of(geometry, generator, 0 * one, ~geometry.is_used)


@pytest.mark.parametrize("correlation", [1.0, -1.0])
def test_perfect_correlation_makes_no_mode_grow_on_a_graded_grid(correlation):
    geometry, chain = graded(correlation)
    matrix = jax.jit(jax.jacobian(lambda u: chain.times(geometry, u)))(chain.decay)
    rates = np.linalg.eigvals(np.asarray(matrix, float).reshape(SIZE**2, -1)).real
    assert rates.min() > -1e-5


@pytest.mark.parametrize("correlation", [0.8, -0.8])
def test_the_covariance_of_a_product_is_exact_on_a_graded_grid(correlation):
    geometry, chain = graded(correlation)
    found = -chain.times(geometry, geometry.points.prod(axis=0))
    assert_allclose(found[1:-1, 1:-1], correlation, rtol=1e-4)


def test_an_exchange_under_strong_correlation():
    """The values far outside the box are huge, and must not leak into it. Margrabe's formula."""
    root = np.linalg.cholesky([[0.09, 0.95 * 0.075], [0.95 * 0.075, 0.0625]])
    problem = fq.Problem(
        diffusion=lambda t, s, a: s[:, None] * root,
        terminal=lambda s: jnp.maximum(s[0] - s[1], 0),
        states=fq.Box([80, 80], [120, 120]),
        horizon=1.0,
        delta=None,
    )
    sol, (x, y) = fq.solve(problem, 0.3), (100 + 20 * POINTS).T
    d = np.log(x / y) / (spread := np.linalg.norm(root[0] - root[1])) + spread / 2
    exact = x * special.ndtr(d) - y * special.ndtr(d - spread)
    assert abs(sol.value(0, 100 + 20 * POINTS) - exact).max() <= sol.error


def test_a_step_along_a_diagonal():
    given = {"diffusion": 0.5 * np.eye(2), "states": SQUARE, "horizon": 1.0, "delta": None}
    sol = fq.solve(fq.Problem(terminal=lambda s: 1.0 * (s[0] + 0.6 * s[1] > 0.1), **given), 2e-2)
    for t in (0.0, 0.75):
        spread = 0.5 * math.hypot(1, 0.6) * math.sqrt(1 - t)
        exact = special.ndtr((POINTS @ [1, 0.6] - 0.1) / spread)
        assert abs(sol.value(t, POINTS) - exact).max() <= sol.error


def test_stopping_on_a_peak_of_the_payoff():
    """It is best to wait for the ridge, and else to take the payoff at T."""

    def pays(s):
        return jnp.maximum(0.5 - abs(s[0]), 0)

    given = {"diffusion": 0.5 * np.eye(2), "states": SQUARE, "horizon": 1.0, "delta": None}
    problem = fq.Problem(terminal=pays, stopping=lambda t, s: pays(s), **given)
    sol = fq.solve(problem, 2e-3, times=[0.0])

    def call(x):
        return x * special.ndtr(x / 0.5) + 0.5 * stats.norm.pdf(x / 0.5)

    x = abs(POINTS[:, 0])  # By reflection in the ridge.
    assert abs(sol.value(0, POINTS) - (0.5 - x + call(x - 0.5) - call(-x - 0.5))).max() <= sol.error


def test_the_gradient_of_a_controlled_value_in_two_states():
    sol = fq.solve(steering(n=2), 2e-3)
    assert abs(sol.value(0, POINTS) - steering_value(0, POINTS)).max() <= sol.error

    def value(noise):
        return fq.solve_fixed(steering(noise, n=2), sol.plan).value(0, POINTS[0])

    found, slope = jax.value_and_grad(value)(0.5)
    assert abs(found - sol.value(0, POINTS[0])) < 1e-4
    assert float(slope) == pytest.approx(2 / 0.5 * steering_value(0, np.zeros(2)), rel=5e-3)

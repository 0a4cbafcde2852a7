"""Square-root processes that reach their face, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import fbsde_q as fq
from fbsde_q._sde.degenerate import quadratic_exponential
from tests.helpers import problem

STARTS = np.array([0, 0.04, 0.2])
VARIANCE = {
    "drift": lambda t, s, a: 0.5 * (0.04 - s),
    "diffusion": lambda t, s, a: jnp.sqrt(s),
    "terminal": lambda s: jnp.exp(-5 * s),
    "states": fq.Box([0], [0.2]),
}


def laplace_transform(v):
    """Of Cox, Ingersoll and Ross's process at time 1."""
    spread = 1 - 5 * np.expm1(-0.5)
    return spread**-0.04 * np.exp(-5 * v * np.exp(-0.5) / spread)


def test_finite_differences_end_on_a_root_that_lies_past_the_box():
    """An end just beside it would reflect, and the error of that would never fall."""
    v = np.linspace(0.04, 0.2, 33)
    sol = fq.solve(problem(**VARIANCE | {"states": fq.Box([0.04], [0.2]), "delta": None}), 1e-4)
    assert sol.plan.nodes[0][0] == 0
    assert abs(sol.value(0, v) - laplace_transform(v)).max() <= sol.error


@pytest.mark.parametrize("ratio", [0.2, 1.4, 1.6, 30])
def test_the_step_has_both_moments(ratio, float64):
    normal = np.linspace(-9, 9, 200_001)
    weights = jax.nn.softmax(-(normal**2) / 2)
    x = quadratic_exponential(ratio, normal)
    assert (weights @ x, weights @ (x - 1) ** 2) == pytest.approx((1, ratio), rel=1e-4)


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"diffusion": lambda t, s, a: jnp.sqrt(abs(s))},
        {"diffusion": lambda t, s, a: jnp.sqrt(jnp.maximum(s, 0)), "delta": None},
        {"states": fq.Box([0], [0.2], [("reflect", "open")])},
    ],
    ids=["root", "absolute", "floored", "reflected"],
)
def test_the_value_and_the_paths_agree_with_the_formula(written):
    sol = fq.solve(problem(**VARIANCE | written), 3e-3, method="grid")
    assert abs(sol.value(0, STARTS) - laplace_transform(STARTS)).max() <= sol.error
    run = sol.simulate(STARTS, 10_000)
    assert (abs(run.mean - laplace_transform(STARTS)) < 4 * run.stderr).all()
    assert run.states.min() >= 0


@pytest.mark.parametrize("delta", [0.25, None])
@pytest.mark.parametrize(("level", "side", "floor"), [(1, 1, abs), (-0.03, -1, jax.nn.relu)])
def test_a_root_at_another_level_and_on_either_side(level, side, floor, delta):
    given = problem(
        drift=lambda t, s, a: side * 0.02 - 0.5 * (s - level),
        diffusion=lambda t, s, a: jnp.sqrt(floor(side * (s - level))),
        terminal=lambda s: jnp.exp(-5 * side * (s - level)),
        states=fq.Box(*sorted([level, level + 0.2 * side])),
        delta=delta,
    )
    sol, s = fq.solve(given, 5e-3, method="grid"), level + side * STARTS
    assert abs(sol.value(0, s) - laplace_transform(STARTS)).max() <= sol.error
    run = sol.simulate(s, 10_000)
    assert (abs(run.mean - laplace_transform(STARTS)) < 4 * run.stderr).all()


def test_noise_that_starts_late():
    given = problem(**VARIANCE | {"diffusion": lambda t, s, a: (t > 1) * jnp.sqrt(s)}, horizon=2)
    run = fq.solve(given, 1e-2, method="grid").simulate(0.04, 10_000)
    assert abs(run.mean - laplace_transform(0.04)) < 4 * run.stderr


def test_a_price_stays_a_martingale_while_its_variance_sticks():
    def diffusion(t, s, a):
        return jnp.sqrt(jnp.maximum(s[1], 0)) * jnp.array([[s[0], 0], [-0.7, 0.51**0.5]])

    heston = problem(
        drift=lambda t, s, a: jnp.array([0, 0.5 * (0.04 - s[1])]),
        diffusion=diffusion,
        terminal=lambda s: s[0],
        states=fq.Box([0.5, 0], [1.5, 0.2]),
    )
    run = fq.solve_fixed(heston, fq.Plan.uniform(heston, 8)).simulate([1, 0.04], 40_000)
    ends = run.states[:, -1]
    assert (abs(ends.mean(axis=0) - [1, 0.04]) < 4 * ends.std(axis=0) / 200).all()


def test_the_chance_of_extinction():
    states = fq.Box([0], [0.5], [("absorb", "open")])
    given = problem(diffusion=VARIANCE["diffusion"], exit_value=1, states=states)
    run = fq.solve_fixed(given, fq.Plan.uniform(given, 8)).simulate(0.3, 20_000)
    assert abs(run.mean - np.exp(-0.6)) < 4 * run.stderr


def test_many_starts_keep_their_shape():
    given = problem(drift=1, terminal=lambda s: s, delta=0.5)
    sol, s0 = fq.solve_fixed(given, fq.Plan.uniform(given, 8)), np.linspace(0, 1, 6).reshape(2, 3)
    run = sol.simulate(s0, 5, keep=4)
    assert (run.states.shape, run.actions.shape) == ((2, 3, 4, 3, 1), (2, 3, 4, 2, 1))
    assert (run.returns.shape, run.ends.shape, run.stderr.shape) == ((2, 3, 5), (2, 3, 5), (2, 3))
    np.testing.assert_allclose(run.states[:, :, 3, 0, 0], s0)
    np.testing.assert_allclose(run.mean, s0 + 1, atol=1e-5)
    assert len(run.plot(paths=2).lines) == 12
    assert isinstance(sol.simulate([[0.5]], 5).mean, float)


@pytest.mark.parametrize(
    ("pull", "mean", "noise", "horizon", "top", "eps"),
    [(0.2, 0.02, 0.76, 0.98, 0.22, 0.016), (1.9, 0.02, 1.4, 3.6, 0.79, 0.048)],
)
def test_the_mean_volatility_converges_slowly_at_the_root(pull, mean, noise, horizon, top, eps):
    """There the order is 1/2, while the larger changes of the time steps have order 2."""
    given = {
        "drift": lambda t, s, a: pull * (mean - s),
        "diffusion": lambda t, s, a: noise * jnp.sqrt(s),
        "terminal": lambda s: 100 * jnp.sqrt(s),
    }
    sol = fq.solve(problem(**given, states=fq.Box([0], [top]), horizon=horizon, delta=None), eps)
    v, half = top * np.linspace(0, 1, 33) ** 2, 2 * pull * mean / noise**2
    for t in sol.times:
        kept = np.exp(-pull * (horizon - t))
        scale = noise**2 * (1 - kept) / (2 * pull)
        right = scale**0.5 * special.poch(half, 0.5) * special.hyp1f1(-0.5, half, -v * kept / scale)
        assert abs(sol.value(t, v) - 100 * right).max() <= sol.error


@pytest.mark.parametrize(("power", "eps"), [(0.5, 5), (0.25, 20)])
def test_with_a_delta_a_low_power_at_the_root_sets_the_order_of_the_splitting(power, eps):
    given = VARIANCE | {"terminal": lambda s: 100 * s[0] ** power, "delta": 1}
    sol = fq.solve(problem(**given), eps, method="grid")
    right = 100 * (-np.expm1(-0.5)) ** power * special.poch(0.04, power)
    assert abs(sol.value(0, 0) - right) <= sol.error

"""The promise with a delta, on problems that hide something along one axis of the estimate."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fbsde_q as fq
from benchmarks import held, hiding
from tests.helpers import problem

ON_A_GRID = [name for name in held.PROBLEMS if name not in ("narrow_action", "saver")]
ON_A_BASIS = [
    ("seasons", fq.Chebyshev()),
    ("narrow_action", fq.SparseGrid()),
    ("rare_prize", fq.Chebyshev()),
]


@pytest.mark.parametrize(
    ("name", "representation"),
    [
        *((name, None) for name in ON_A_GRID),
        *ON_A_BASIS,
        pytest.param("saver", None, marks=pytest.mark.slow),
    ],
)
def test_the_reported_error_is_true(name, representation):
    given, eps, true_error = held.named(name)
    sol = fq.solve(given, eps, method="grid", representation=representation)
    assert true_error(sol) <= sol.error <= eps


# An event, a reward far down a fast drift, a rare one, kinks, and a long wait. Then a rare reward
# and a jump, whose steep payoffs must not pass for rounding. Then a season that only the
# sweep's own times miss, a sharp peak in the action, ripples from the edge of the grid. Then
# differences that only float64 shows, and a wedge in which the search over actions stalled. Then a
# long wait whose error arises far outside the box, a peak whose flank one action node meets, and a
# discontinuity in the cell of a kink. Then an error that no local estimate shows, and rounding on a
# steep ridge.
SEEDS = 0, 46, 2, 3, 7, 119, 120, 10359, 10185, 10782, 40120, 50387, 64123, 64428, 66297
SEEDS += 72441, 72445


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_problems_keep_the_promise_point_by_point(seed):
    found = hiding.outcome(seed, patience=None)
    assert found.converged, found.label
    assert min(found.ratio, found.local_ratio) >= 1


@pytest.mark.parametrize(
    ("given", "shift", "variance", "representation"),
    [
        ({"diffusion": lambda t, s, a: jnp.where(t > 0.44, 0.6, 0.2)}, 0, 0.2092, None),
        ({"diffusion": lambda t, s, a: jnp.where(t > 0.44, 0.6, 0.2)}, 0, 0.2092, fq.Chebyshev()),
        ({"drift": lambda t, s, a: 10.0 * (t > 0.412) * (t < 0.416)}, 0.04, 0.03, None),
        ({"diffusion": lambda t, s, a: jnp.sqrt(0.04 + abs(t - 0.44))}, 0, 0.20485, None),
    ],
)
def test_a_jump_or_a_kink_in_time_between_two_decisions(given, shift, variance, representation):
    wave = {"diffusion": 0.2, "terminal": lambda s: jnp.cos(3 * s), "delta": 0.25}
    given, s = problem(**wave | given), np.linspace(-1, 1, 41)
    sol = fq.solve(given, 1e-3, method="grid", representation=representation)
    exact = np.cos(3 * (s + shift)) * np.exp(-4.5 * variance)
    for found in (sol, fq.solve_fixed(given, sol.plan)):
        assert abs(found.value(0.25, s) - exact).max() <= sol.error


@pytest.mark.parametrize("representation", [None, fq.Chebyshev()])
def test_the_rounding_of_a_brief_window_is_counted(representation):
    """The window pays 1, but float32 puts its ends 0.16% too close together."""
    given = problem(reward=lambda t, s, a: (abs(t - 0.5875) < 1e-5) / 2e-5, delta=0.25)
    sol = fq.solve(given, 1e-2, method="grid", representation=representation)
    assert 1e-3 < abs(sol.value(0, 0) - 1) <= sol.error


def test_a_narrow_far_prize_that_takes_three_phases_to_reach():
    """From rest, the forces 2, 2, 0, 0, -2, -2 park exactly on the prize, for 10 - 1.6."""
    given = problem(
        drift=lambda t, s, a: jnp.array([s[1], a[0]]),
        reward=lambda t, s, a: -0.2 * a[0] ** 2,
        terminal=lambda s: 10 * jnp.exp(-((s[0] - 4) ** 2 + s[1] ** 2) / 0.05),
        states=fq.Box([-0.2, -0.2], [0.2, 0.2]),
        actions=fq.Discrete([-2, 0, 2]),
        horizon=3,
        delta=0.5,
    )
    sol = fq.solve(given, 3.0, method="grid", throw=False)
    assert abs(sol.value(0, [0, 0]) - 8.4) <= min(sol.error, 1)


def test_one_point_on_a_slanting_kink_that_the_noise_hardly_crosses():
    spread = problem(
        diffusion=[[0.3], [0.29]],
        terminal=lambda s: abs(s[0] - s[1] - 0.1),
        states=fq.Box([-1, -1], [1, 1]),
        delta=0.5,
    )
    sol = fq.solve(spread, 3e-2, method="grid", where=[0.3, 0.2], times=[0])
    assert abs(sol.value(0, [0.3, 0.2]) - 0.01 * np.sqrt(2 / np.pi)) <= sol.error


def test_a_step_outside_the_box_gets_the_quadrature_that_smooths_it():
    """Too few feet copy the step, and no cells are then fine enough."""
    given = problem(drift=1.6, diffusion=0.22, terminal=lambda s: 1.0 * (s[0] > 1.55), delta=0.5)
    sol, s = fq.solve(given, 1e-2, method="grid"), np.linspace(-1, 1, 301)
    exact = stats.norm.cdf(s + 0.8, 1.55, 0.22 * 0.5**0.5)
    assert abs(sol.value(0.5, s[:, None]) - exact).max() <= sol.error
    assert sol.plan.size < 500

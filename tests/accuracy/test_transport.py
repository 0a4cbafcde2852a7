"""With little noise, the drift or a jump takes a peak of V in between the nodes."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fbsde_q as fq
from benchmarks import transport
from tests.helpers import problem


def epidemic(delta):
    return problem(
        drift=lambda t, s, a: 3 * s * (1 - s),
        terminal=lambda s: s[0] * (1 - s[0]),
        states=fq.Box([0], [1]),
        horizon=4,
        delta=delta,
    )


@pytest.mark.parametrize(
    ("delta", "options"),
    [(4, {}), (0.1, {"times": [0]}), (4, {"representation": fq.SparseGrid()})],
)
def test_an_epidemic_that_peaks_at_the_horizon(delta, options):
    sol, logits = fq.solve(epidemic(delta), 1e-2, method="grid", **options), np.linspace(-4, 4, 41)
    wanted = special.expit(logits) * special.expit(-logits)
    assert_allclose(sol.value(0, special.expit(logits - 12)), wanted, rtol=0, atol=sol.error)


def test_a_butterfly_after_thirty_years_of_growth():
    given = problem(
        drift=lambda t, s, a: 0.15 * s,
        terminal=lambda s: jnp.maximum(10 - abs(s[0] - 100), 0),
        states=fq.Box([0], [200]),
        horizon=30,
        delta=30,
    )
    sol = fq.solve(given, 1.0, method="grid")
    starts = np.array([95, 100, 109]) * math.exp(-4.5)
    assert_allclose(sol.value(0, starts), [5, 10, 1], rtol=0, atol=sol.error)


def narrow_peak(centre=0.9, **given):
    def terminal(s):
        return jnp.exp(-(((s[0] - centre) / 1e-3) ** 2))

    return problem(terminal=terminal, states=fq.Box([0], [1]), **given)


def test_a_narrow_peak_that_moves_into_wide_cells():
    sol = fq.solve(narrow_peak(drift=0.537, delta=0.25), 0.1, method="grid")
    assert_allclose(sol.value(0, [0.363, 0.364]), [1, 1 / math.e], rtol=0, atol=sol.error)


@pytest.mark.parametrize(("noise", "space"), [(0, None), (1e-3, None), (0, fq.SparseGrid())])
def test_a_narrow_peak_that_comes_in_from_outside_the_box(noise, space):
    """With noise, the peak also stops in the wide cells at each sub-step."""
    given = narrow_peak(1.9, drift=1.137, diffusion=noise, delta=0.25)
    sol = fq.solve(given, 0.05, method="grid", representation=space)
    assert abs(sol.value(0, 0.763) - (1 + 2e6 * noise**2) ** -0.5) <= sol.error


def test_jumps_of_one_size_copy_a_narrow_peak():
    given = narrow_peak(jumps=[fq.Jump(1.5, lambda t, s, a: s + 0.237)], delta=0.25)
    sol, counts = fq.solve(given, 0.05, method="grid"), np.arange(4)
    wanted = stats.poisson.pmf(counts, 1.5)
    assert_allclose(sol.value(0, 0.9 - 0.237 * counts), wanted, rtol=0, atol=sol.error)


def test_impulses_of_one_size_copy_a_narrow_peak():
    given = narrow_peak(interventions=[fq.Impulse(lambda t, s: s + 0.237, -0.3)], delta=None)
    sol, counts = fq.solve(given, 0.05), np.arange(4)
    assert_allclose(sol.value(0, 0.9 - 0.237 * counts), 1 - 0.3 * counts, rtol=0, atol=sol.error)


@pytest.mark.parametrize("seed", range(3))
def test_seeded_peaks_keep_the_promise(seed):
    assert transport.outcome(seed, patience=None).local_ratio >= 1


def test_a_peak_that_matters_less_than_a_hundredth_of_eps_is_within_the_error():
    given = problem(
        drift=1.8,
        diffusion=0.537,
        terminal=lambda s: jnp.exp(-(((s[0] + 1.93) / 0.0459) ** 2) / 2),
        delta=0.5,
    )
    sol, variance = fq.solve(given, 0.05, method="grid"), 0.0459**2 + 0.537**2 / 2
    wanted = 0.0459 / variance**0.5 * math.exp(-(1.83**2) / (2 * variance))
    assert abs(sol.value(0.5, -1) - wanted) <= sol.error

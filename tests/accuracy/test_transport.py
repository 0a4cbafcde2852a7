"""With little noise, the drift carries a peak of V in between the nodes, or narrows it."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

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


@pytest.mark.parametrize("seed", [18, 48, 75, 116, 165])
def test_seeded_peaks_keep_the_promise(seed):
    assert transport.outcome(seed, patience=None).local_ratio >= 1

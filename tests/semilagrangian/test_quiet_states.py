"""With `delta=None` and nothing to decide, a state with no noise is followed along its drift."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import fbsde_q as fq
from tests.helpers import problem

S = np.random.default_rng(0).uniform(-1, 1, (300, 2))
PLANE = {"diffusion": np.array([[0], [0.5]]), "states": fq.Box([-1, -1], [1, 1]), "delta": None}


def test_a_fast_damped_oscillator_has_a_finite_value():
    """V is the quadratic form that solves Lyapunov's equation, plus a constant."""
    pull, rate = np.array([[0, 1], [-36.0, -1]]), 0.5
    form = linalg.solve_continuous_lyapunov(pull.T - rate / 2 * np.eye(2), -np.diag([1.0, 0]))
    exact = np.einsum("ni,ij,nj->n", S, form, S) + 0.25 * form[1, 1] / rate
    given = problem(
        drift=lambda t, s, a: pull @ s,
        reward=lambda t, s, a: s[0] ** 2,
        discount=rate,
        horizon=math.inf,
        **PLANE,
    )
    sol = fq.solve(given, 0.05)
    assert abs(sol.value(0, S) - exact).max() <= sol.error


@pytest.mark.parametrize("where", [None, fq.Box([0.5, 0.5], [1, 1])], ids=["everywhere", "a part"])
def test_a_call_on_an_integral_of_noise_is_bacheliers(where):
    given = problem(
        drift=lambda t, s, a: jnp.array([s[1], 0]),
        terminal=lambda s: jnp.maximum(s[0] - 0.3, 0),
        **PLANE,
    )
    sol = fq.solve(given, 1e-2, where=where)
    for t in sol.times:
        spread = 0.5 * math.sqrt((1 - t) ** 3 / 3)
        z = (S @ [1, 1 - t] - 0.3) / spread
        miss = abs(sol.value(t, S) - spread * (z * stats.norm.cdf(z) + stats.norm.pdf(z)))
        assert (miss <= sol.error_at(t, S)).all()
        assert miss[(S >= 0.5).all(axis=1) | (where is None)].max() <= sol.error


def test_paths_and_the_law_may_start_and_end_at_any_time():
    given = problem(
        drift=lambda t, s, a: jnp.array([s[1], 0]), terminal=lambda s: s[0] ** 2, **PLANE
    )
    sol = fq.solve(given, 1e-2)
    paths = sol.simulate([0.2, 0.5], 4000, t=0.3)
    assert abs(paths.mean - (0.55**2 + 0.25 * 0.7**3 / 3)) <= 4 * paths.stderr
    law = sol.distribution(0.8, [0.2, 0.5], rtol=0.05)
    assert law.expect(lambda s: s[0]) == pytest.approx(0.6, rel=0.05)
    assert law.expect(lambda s: (s[0] - 0.6) ** 2) == pytest.approx(0.25 * 0.8**3 / 3, rel=0.05)

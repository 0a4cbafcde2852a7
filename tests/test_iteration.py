import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks.paper import appendix_e
from tests.helpers import problem, states

EXECUTION = fq.gallery.execution(delta=0.3)


def test_the_iterates_settle_one_time_each_and_end_at_the_sweep():
    plan = fq.Plan.uniform(EXECUTION, 24, padding=12)
    bellman = fq.Bellman(EXECUTION, plan)
    zero, *iterates, last = bellman.iterates(4)
    assert not zero.any()
    for k, q in enumerate(iterates, 1):
        assert np.array_equal(q[-k:], last[-k:])
        assert not np.allclose(q[-k - 1], last[-k - 1], atol=1e-4)
    assert not bellman.residual(last).any()
    t, s, a = plan.times[:, None], states(EXECUTION, 50), [1.3]
    swept = fq.solve_fixed(EXECUTION, plan).q(t, s, a)
    np.testing.assert_allclose(bellman.decode(last)(t, s, a), swept, atol=1e-5)


def test_one_step_against_its_closed_form():
    given = problem(
        drift=lambda t, s, a: a,
        diffusion=0.5,
        reward=lambda t, s, a: a * t,
        actions=fq.Box([-1], [1]),
        discount=0.0,
    )
    bellman = fq.Bellman(given, fq.Plan.uniform(given, 16, padding=16))
    q = bellman.encode(lambda t, s, a: t * s**2 - (a - 0.1) ** 2)
    t, s, a = 0.4, 0.33, -0.7
    exact = a * 0.1 * 0.45 + 0.5 * ((s + 0.1 * a) ** 2 + 0.025)
    assert bellman.decode(bellman(q))(t, s, a) == pytest.approx(exact, abs=1e-5)
    np.testing.assert_allclose(jax.jit(bellman.residual)(q), bellman(q) - q, atol=1e-5)


def test_encoding_undoes_decoding():
    pendulum = fq.gallery.pendulum(delta=1)
    bellman = fq.Bellman(pendulum, fq.Plan.uniform(pendulum, 6, padding=2, actions=4))
    q = np.random.default_rng(0).normal(size=bellman.shape)
    np.testing.assert_allclose(bellman.encode(bellman.decode(q)), q, atol=1e-4)


def test_appendix_e(float64):
    bellman = appendix_e.operator()
    s = np.linspace(0, 1, 101)
    _, first, second = (
        bellman.decode(q)(s[:, None, None], [-0.1, 0.1]) for q in bellman.iterates(2)
    )
    reward, moved = -((s[:, None] - 0.5) ** 2), np.clip(s[:, None] + np.array([-0.1, 0.1]), 0, 1)
    assert np.abs(first - reward).max() < 1e-15
    assert np.abs(second - (reward - 0.9 * (moved - 0.5) ** 2)).max() < 1e-15


def test_a_random_transition_reaches_its_fixed_point():
    bellman = fq.Bellman.of_transition(
        lambda s, a: jnp.array([0 * s, s]),
        lambda s, a: s - (a - 0.3) ** 2,
        gamma=0.5,
        states=fq.Box([0], [1]),
        actions=fq.Box([0], [1]),
        probabilities=[0.25, 0.75],
    )
    *_, q = bellman.iterates(30)
    assert bellman.decode(q)(0.5, 0.3) == pytest.approx(0.5 / (1 - 0.5 * 0.75), abs=1e-5)


def test_faults_are_named():
    given = problem()
    with pytest.raises(fq.ProblemError, match=r"shape \(10, 9, 1\); got \(9,\)"):
        fq.Bellman(given, fq.Plan.uniform(given, 8))(np.zeros(9))
    with pytest.raises(fq.ProblemError, match="cells must be a whole number"):
        fq.Plan.uniform(given, 2)
    cube = problem(states=fq.Box([0] * 3, [1] * 3))
    with pytest.raises(fq.ProblemError, match="GB"):
        fq.Bellman(cube, fq.Plan.uniform(cube, 10_000))

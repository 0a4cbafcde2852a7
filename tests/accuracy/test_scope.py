"""Asking for less: `covers`, `where` and `error_at`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fbsde_q as fq
from benchmarks import held
from benchmarks.awkward import plain

S, NEAR = np.linspace(-1, 1, 301), fq.Box([-1], [-0.6])


def ripple(delta, **more):
    """It is hard to resolve near 0.7, and flat on the other side of the box."""
    return plain(diffusion=0.05, terminal=lambda s: jnp.maximum(s - 0.7, 0), delta=delta, **more)


def miss(sol, t, s):
    return abs(sol.value(t, s) - held.hinge(s - 0.7, 0.05 * math.sqrt(1 - t)))


@functools.cache
def solved(delta, where=None):
    return fq.solve(ripple(delta), 1e-5 if delta else 3e-6, method="grid", where=where)


@pytest.mark.parametrize("delta", [0.25, None])
def test_where_takes_fewer_nodes_and_error_at_tells_the_cost(delta):
    whole, part = solved(delta), solved(delta, NEAR)
    assert len(part.plan.nodes[0]) < len(whole.plan.nodes[0]) / 1.2
    for t in part.times:
        assert miss(part, t, S[S <= -0.6]).max() <= part.error
        assert float(part.error_at(t, S[S <= -0.6]).max()) <= part.error
        assert (miss(part, t, S) <= part.error_at(t, S)).all()
    assert part.error_at(0.75, 0.7) > part.error
    assert "at the states of `where`" in repr(part.report)


@pytest.mark.parametrize("delta", [0.25, None])
def test_error_at_lies_between_the_true_error_and_the_largest(delta):
    sol = solved(delta)
    for t in sol.times:
        assert (miss(sol, t, S) <= sol.error_at(t, S)).all()
        assert float(sol.error_at(t, S).max()) <= sol.error
    assert sol.error_at(0.75, -0.9) < sol.error_at(0.75, S).max() / 1.5


def test_error_at_is_a_query_like_the_others(tmp_path):
    sol = solved(0.25, NEAR)
    found = sol.error_at(sol.times[:, None], S)
    assert found.shape == (4, len(S))
    assert_allclose(jax.jit(sol.error_at)(0.25, S), found[1], rtol=1e-5)
    assert np.isnan(jax.jit(sol.error_at)(0.0, 2.0))
    with pytest.raises(fq.DomainError):
        sol.error_at(0, 2)
    with pytest.warns(UserWarning, match="does not cover"):
        sol.error_at(0.1, 0)
    sol.save(tmp_path / "near.fbq")
    assert_array_equal(fq.load(tmp_path / "near.fbq").error_at(sol.times[:, None], S), found)
    assert np.isnan(fq.solve_fixed(ripple(0.25), sol.plan).error_at(0, 0))


def test_a_network_and_a_basis_add_their_error_everywhere():
    problem = plain(reward=lambda t, s, a: -(s**2), delta=0.5)
    trained = fq.solve(problem, 1e-2, where=[0.0, 0.5])
    assert trained.report.terms["network"] <= float(trained.error_at(0, 0.5)) <= trained.error
    smooth = fq.solve(problem, 1e-2, method="grid", representation=fq.Chebyshev(), where=[0.0])
    assert_allclose(smooth.error_at(0, S), smooth.error, rtol=1e-6)


@pytest.mark.parametrize("delta", [0.5, None])
def test_where_goes_around_a_periodic_state(delta):
    circle = fq.Box([0], [2 * math.pi], "periodic")
    problem = plain(terminal=jnp.cos, states=circle, delta=delta)
    s = np.array([-0.01, 2 * math.pi + 1])
    sol = fq.solve(problem, 1e-4, method="grid", where=s)
    assert (abs(sol.value(0, s) - np.cos(s) * math.exp(-0.02)) <= sol.error_at(0, s)).all()
    assert float(sol.error_at(0, s).max()) <= sol.error


@pytest.mark.parametrize("representation", [fq.Grid(), fq.Chebyshev()])
def test_covering_the_value_spares_the_actions_that_are_never_best(representation):
    problem = plain(
        reward=lambda t, s, a: -1 / a - a - s**2, actions=fq.Box([0.1], [2]), delta=0.25
    )
    solve = functools.partial(fq.solve, problem, 2e-3, method="grid", representation=representation)
    whole, best = solve(), solve(covers="value")
    assert best.plan._mesh.actions.size < whole.plan._mesh.actions.size
    exact = -2 - held.squares(1, S)
    assert abs(best.value(0, S) - exact).max() <= best.error
    assert abs(best.q(0, S, best.policy(0, S)) - exact).max() <= best.error


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"covers": "values"}, "covers"),
        ({"where": fq.Box([0], [2])}, "within the states"),
        ({"where": fq.Box([0, 0], [1, 1])}, "where must"),
        ({"where": [0.0, math.nan]}, "within the states"),
        ({"where": []}, "where must have points"),
        ({"where": "left"}, "must be numbers"),
        ({"where": [0.0], "representation": fq.MeshFree([0.0])}, "its start alone"),
    ],
)
def test_a_scope_that_makes_no_sense_is_refused(given, words):
    with pytest.raises(fq.ProblemError, match=words):
        fq.solve(ripple(0.5), 1e-2, **given)


def test_kinks_that_the_noise_smooths_take_no_more_nodes():
    """V has kinks all along the angle, but only those near the bottom outlast the noise."""
    sol = fq.solve(fq.gallery.pendulum(), 1e-2, method="grid", covers="value", times=[0])
    before, last = (np.asarray(x.plan.nodes[0]) for x in sol.report.history[-2:])
    assert np.diff(last[abs(last) < 1.5]).min() > 1.5 * np.diff(last).min()
    assert np.diff(last).min() < np.diff(before).min() / 2

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from tests.helpers import problem


@pytest.fixture(scope="module")
def choice():
    given = problem(reward=lambda t, s, a: a, actions=fq.Discrete([-1, 1]))
    return fq.solve(given, 1e-4, method="grid")


@pytest.fixture(scope="module")
def cylinder():
    given = problem(
        reward=lambda t, s, a: (a[0] - s[1] / 2) ** 2,
        terminal=lambda s: jnp.sin(s[0]),
        states=fq.Box([-np.pi, -1], [np.pi, 1], ["periodic", "open"]),
        actions=fq.Box([-1], [1]),
        minimize=True,
    )
    return fq.solve(given, 1e-3, method="grid")


def test_q_value_and_policy(choice):
    np.testing.assert_allclose(choice.q(0, [0.3], [[1], [-1]]), [1, 0.8], atol=1e-5)
    assert choice.value(0, [0.3]) == pytest.approx(1)
    assert choice.policy(0, [0.3]).tolist() == [1]


def test_costs_keep_their_sign(cylinder):
    assert cylinder.q(0.5, [1, 0.6], [0.9]) == pytest.approx(np.sin(1) + 0.036, abs=1e-3)
    assert cylinder.policy(0.5, [1, 0.6]) == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize("form", [list, np.array, jnp.array])
def test_a_face_is_inside_and_beyond_it_is_not(choice, form):
    assert choice.value(0, form([1.0])) == choice.value(0, [1])
    with pytest.raises(fq.DomainError, match=r"s=\[1\.5\] is outside Box"):
        choice.value(0, form([1.5]))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ((1.5, [0], [1]), r"t=1\.5 is outside"),
        ((0, [np.nan], [1]), r"s=\[nan\]"),
        ((0, [0], [0.5]), r"a=\[0\.5\] is outside Discrete"),
        ((0, np.zeros((3, 1)), np.ones((2, 1))), "do not broadcast"),
    ],
)
def test_a_faulty_query(choice, query, message):
    with pytest.raises(fq.DomainError, match=message):
        choice.q(*query)


def test_a_periodic_axis_wraps(cylinder):
    np.testing.assert_allclose(
        cylinder.value(0, [[1 + 2 * np.pi, 0], [1, 0]]), np.sin(1), atol=1e-3
    )


def test_shapes_broadcast(cylinder):
    t, s = cylinder.times[:, None], np.zeros((5, 2))
    assert cylinder.q(t, s, [0.0]).shape == (10, 5)
    assert cylinder.policy(t, s).shape == (10, 5, 1)
    assert cylinder.value(0, np.zeros((0, 2))).shape == (0,)


def test_queries_transform(cylinder):
    s = jnp.array([[1.0, 0.5], [1.0, 1.5]])
    values = jax.jit(cylinder.value)(0.2, s)
    assert values[0] == pytest.approx(float(cylinder.value(0.2, s[0])), abs=1e-6)
    assert np.isnan(values[1])
    slope = jax.jit(jax.grad(lambda sol, s: sol.value(0.0, s), argnums=1))(cylinder, s[0])
    np.testing.assert_allclose(slope, [np.cos(1), 0], atol=1e-2)


def test_a_time_between_decisions_warns(choice):
    with pytest.warns(UserWarning, match="times="):
        assert choice.value(0.95, [0]) == pytest.approx(0.05, abs=1e-5)


def test_the_horizon_gives_the_terminal_reward(cylinder):
    assert cylinder.value(1, [0.7, 0]) == pytest.approx(np.sin(0.7))


def test_the_report_adds_up(cylinder):
    head, by_source = str(cylinder.report).split("error by source")
    total = float(re.match(r"converged: error (\S+),", head)[1])
    terms = {
        name: float(x) for name, x in re.findall(r"  (\S.*?) +(\S+)$", by_source, re.MULTILINE)
    }
    assert {"state 0", "rounding"} <= set(terms)
    assert sum(terms.values()) == pytest.approx(total, rel=0.05)  # Each shows two digits.
    assert total == pytest.approx(cylinder.error, rel=0.005)
    s = np.random.default_rng(0).uniform([-np.pi, -1], [np.pi, 1], (2000, 2))
    assert 0 < np.abs(cylinder.value(0, s) - np.sin(s[:, 0])).max() <= sum(terms.values())
    assert "Plan(" in head
    assert repr(cylinder).startswith("Solution(grid, error=")


@pytest.mark.parametrize("progress", [True, None])
def test_the_bar_shows_only_where_wanted(progress, capsys):
    fq.solve(problem(), 0.1, method="grid", progress=progress)
    assert ("states" in capsys.readouterr().err) == bool(progress)

"""The law of the state."""

import math

import pytest

import fbsde_q as fq
from fbsde_q._bellman import forward
from tests.helpers import problem


@pytest.fixture(scope="module")
def reverting():
    given = problem(
        drift=lambda t, s, a: 0.3 - s,
        diffusion=0.5,
        reward=lambda t, s, a: -(s[0] ** 2),
        horizon=math.inf,
        delta=0.25,
        discount=1.0,
    )
    return fq.solve(given, 1e-2, method="grid")


def test_the_stationary_law_is_normal_and_stays_where_it_is(reverting):
    law = reverting.distribution()
    for found in (law, reverting.distribution(start=law)):
        gaps = found.points[:, 0] - 0.3
        assert found.weights @ gaps == pytest.approx(0, abs=1e-3)
        assert found.weights @ gaps**2 == pytest.approx(0.5**2 / 2, rel=0.02)


def test_a_tighter_tolerance_is_met(reverting):
    law = reverting.distribution(rtol=2e-3)
    assert law.expect(lambda s: (s[0] - 0.3) ** 2) == pytest.approx(0.5**2 / 2, rel=2e-3)
    with pytest.raises(fq.ProblemError, match="rtol must be"):
        reverting.distribution(rtol=0)


@pytest.mark.parametrize(("nodes", "doubt"), [(200, "still changed by"), (1, "are unchecked")])
def test_a_tolerance_that_no_affordable_grid_meets_is_reported(
    reverting, monkeypatch, nodes, doubt
):
    monkeypatch.setattr(forward, "_MOST_NODES", nodes)
    with pytest.warns(UserWarning, match=doubt) as caught:
        reverting.distribution(0.5, [0.0], rtol=1e-6)
    assert caught[0].filename == __file__


def test_a_law_that_does_not_settle_is_refused(reverting, monkeypatch):
    monkeypatch.setattr(forward, "_SETTLED", 0.9)
    with pytest.raises(fq.ToleranceError, match="does not settle"):
        reverting.distribution(start=-1)


@pytest.mark.parametrize("delta", [None, 0.1])
def test_a_narrow_law_is_resolved_although_the_value_needs_few_nodes(delta):
    given = {"drift": lambda t, s, a: -s, "diffusion": 0.1, "reward": lambda t, s, a: s[0]}
    stated = fq.Problem(
        **given, states=fq.Box([-5], [5]), discount=0.1, horizon=math.inf, delta=delta
    )
    law = fq.solve(stated, 1e-3, method="grid").distribution(1, [3])
    mean = law.expect(lambda s: s[0])
    assert mean == pytest.approx(3 / math.e, rel=0.02)
    assert law.expect(lambda s: (s[0] - mean) ** 2) == pytest.approx(
        0.005 * (1 - math.e**-2), rel=0.02
    )


def test_a_law_that_takes_ages_to_leave_its_well_is_refused():
    """By symmetry half of the stationary law lies in each well, which a start in one must find."""
    given = problem(
        drift=lambda t, s, a: s - s**3,
        diffusion=0.16,
        reward=lambda t, s, a: s[0],
        states=fq.Box([-2], [2], "reflect"),
        horizon=math.inf,
        delta=None,
        discount=1.0,
    )
    with pytest.raises(fq.ToleranceError, match="does not settle"):
        fq.solve(given, 1e-2).distribution(start=[1.0])

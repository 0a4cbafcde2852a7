"""The law of the state under piecewise-constant control."""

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
        # Linear interpolation adds a little variance, which eps does not bound.
        assert found.weights @ gaps**2 == pytest.approx(0.5**2 / 2, rel=5e-2)


def test_a_law_that_does_not_settle_is_refused(reverting, monkeypatch):
    monkeypatch.setattr(forward, "_SETTLED", 0.9)
    with pytest.raises(fq.ToleranceError, match="does not settle"):
        reverting.distribution(start=-1)

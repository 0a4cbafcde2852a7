"""A problem in other units has the same answer."""

import math

import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import rescaled
from tests.helpers import problem


@pytest.mark.parametrize(
    ("kind", "delta"),
    [(rescaled.any_action, None), (rescaled.regulator, 0.25), (rescaled.saver, None)],
    ids=["any action", "a delta", "a saver"],
)
def test_any_units_of_states_actions_time_and_rewards(kind, delta):
    for units in 10 ** np.random.default_rng(0).uniform(-9, 12, (4, 4)):
        reported, true = rescaled.compared(kind, delta, rescaled.Units(*units))
        assert true <= reported <= rescaled.EPS


def test_a_regulator_in_billions_has_riccatis_value_and_its_file_its_policy(tmp_path):
    unit = 4e9
    regulator = problem(
        drift=lambda t, s, a: a,
        diffusion=0.3 * unit,
        reward=lambda t, s, a: -(s @ s + a @ a) / unit,
        terminal=100 * unit,
        states=fq.Box([-unit], [unit]),
        actions=fq.Box([-np.inf], [np.inf]),
        delta=None,
    )
    sol, x = fq.solve(regulator, unit / 100), np.linspace(-1, 1, 9)
    exact = 100 - math.tanh(1) * x**2 - 0.09 * math.log(math.cosh(1))
    assert abs(sol.value(0, unit * x) - unit * exact).max() <= sol.error
    sol.save(tmp_path / "saved")
    policy = fq.load(tmp_path / "saved", regulator).policy(0, unit)
    assert policy / unit == pytest.approx(-math.tanh(1), rel=0.02)

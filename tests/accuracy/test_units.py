"""A problem in other units has the same answer."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import rescaled
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._survey.units import with_action_units
from tests.helpers import problem

UNDISCOUNTED = {"horizon": math.inf, "states": fq.Box([-1], [1], "absorb")}


@pytest.mark.parametrize(
    ("reward", "best", "low", "given"),
    [
        (lambda a: a - a**2, 0.5, 0, {}),
        (lambda a: 1e-12 + a - a**2, 0.5, 0, {}),
        (lambda a: -1 / a - a / 100, 10, 0, {}),
        (lambda a: jnp.log(a) - a / 1e9, 1e9, 0, {}),
        (lambda a: -((a + 1e10) ** 2) / 1e20, 1e10, -math.inf, {}),
        (lambda a: jnp.exp(-((a / 5e8 - 10) ** 2)), 5e9, 0, {}),
        (lambda a: a, 1, 0, {"feasible": lambda t, s, a: a[0] <= 1 + s[0] / 2}),
        (lambda a: a - a**2, 0.5, 0, {"drift": lambda t, s, a: 1e12 * a}),
        (lambda a: -1 - a**2, 1, -math.inf, {"drift": lambda t, s, a: a} | UNDISCOUNTED),
    ],
)
def test_the_search_reaches_the_best_action_though_idling_shows_no_scale(reward, best, low, given):
    actions = fq.Box([low], [math.inf])
    stated = problem(reward=lambda t, s, a: reward(a), actions=actions, delta=None, **given)
    (unit,) = with_action_units(Sampler(stated, model_of(stated)), 1e-3).actions._sizes
    assert 1e-3 < best / unit < 1e8  # The search runs from a hundredth of a unit to 1e8.


def test_an_action_that_matters_only_past_an_open_face_has_its_unit():
    stated = problem(
        reward=lambda t, s, a: jnp.maximum(s - 1.1, 0) * (2e-6 * jnp.sqrt(a) - 1e-12 * a),
        actions=fq.Box([0], [math.inf]),
        delta=None,
    )
    assert with_action_units(Sampler(stated, model_of(stated)), 1e-3).actions._sizes == 1e12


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

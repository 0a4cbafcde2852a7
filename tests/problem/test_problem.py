import math

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._problem.schedule import Schedule
from tests.helpers import problem

PLANE = fq.Box([0, 0], [1, 1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward": lambda t, s, a: 1.0 if s[0] > 0 else 0.0}, r"reward .*`if`.*jnp\.where"),
        ({"drift": lambda t, s, a: math.exp(s[0])}, r"drift .*jnp\.exp for math\.exp"),
        ({"terminal": lambda s: np.exp(s)}, r"terminal calls NumPy.*jnp\.exp"),
        ({"drift": lambda s: s}, r"drift\(t, s, a\) failed"),
        ({"reward": lambda t, s, a: None}, "reward returned None"),
        ({"drift": lambda t, s, a: jnp.ones(3), "states": PLANE}, r"\(3,\).*\(2,\)"),
        ({"reward": lambda t, s, a: s, "states": PLANE}, r"reward returned shape \(2,\).*scalar"),
        ({"diffusion": lambda t, s, a: s, "states": PLANE}, r"\(2, d\).*diagonal.*one column"),
        ({"discount": np.nan}, "discount must be"),
        ({"discount": -1, "horizon": np.inf}, "nothing ends the process"),
        ({"delta": 0}, "delta must be"),
        ({"horizon": math.nan}, "horizon must be"),
        ({"minimize": "yes"}, "minimize must be"),
        ({"states": [0, 1]}, "states must be a Box"),
        ({"actions": [0, 1]}, "actions must be a Box"),
        ({"states": fq.Box([0], [math.inf]), "delta": None}, "states must be finite"),
        ({"actions": fq.Box([0], [math.inf])}, "actions must be finite unless delta=None"),
        ({"discont": 0.1}, "'terminal'.*Did you mean 'discount'"),
    ],
)
def test_a_faulty_problem_is_refused_in_the_users_terms(given, message):
    with pytest.raises(fq.ProblemError, match=message):
        problem(**given)


def test_all_faults_are_reported_at_once():
    with pytest.raises(fq.ProblemError, match=r"(?s)delta.*discount.*reward"):
        problem(delta=-1, discount="high", reward=lambda t, s, a: jnp.ones(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fq.Box([1], [1]), "low must be below high"),
        (lambda: fq.Box([0, 0], [1]), "equal length"),
        (lambda: fq.Box([0], [math.nan]), "high must be finite"),
        (lambda: fq.Box([math.inf], [math.inf]), "low must be finite"),
        (lambda: fq.Box([0], [1], "reflekt"), "'open'.*Did you mean 'reflect'"),
        (lambda: fq.Box([0, 0], [1, 1], ["open"] * 3), "3 entries.*2 axes"),
        (lambda: fq.Box([0], [1], [("periodic", "open")]), "both faces"),
        (lambda: fq.Box([0], [1], bounds="open"), "'boundary'"),
        (lambda: fq.Discrete([]), "one or more actions"),
        (lambda: fq.Discrete([[1], [1, 2]]), "equal length"),
    ],
)
def test_a_faulty_space_is_refused(make, message):
    with pytest.raises(fq.ProblemError, match=message):
        make()


def test_loose_forms_give_the_same_result_as_the_clean_one():
    clean = problem(
        drift=lambda t, s, a: a,
        diffusion=lambda t, s, a: jnp.array([[1.0]]),
        reward=lambda t, s, a: jnp.array(0.0),
        terminal=lambda s: jnp.cos(s[0]),
        actions=fq.Discrete([[-1.0], [1.0]]),
    )
    loose = fq.Problem(
        drift=lambda t, s, a: (a[0],),
        diffusion=lambda t, s, a: 1,
        reward=0,
        terminal=jnp.cos,
        states=fq.Box(-1, np.array([1])),
        actions=fq.Discrete((-1, 1)),
        horizon=np.int64(1),
        delta=np.float32(0.1),
    )
    plan = fq.Plan.uniform(clean, 16, padding=30)
    values = [fq.solve_fixed(p, plan).value(0, [0.3]) for p in (clean, loose)]
    np.testing.assert_allclose(*values, atol=1e-6)


@pytest.mark.parametrize(
    ("horizon", "delta", "steps"),
    [
        (0.3, 0.1, 3),
        (np.float32(0.3), np.float32(0.1), 3),
        (1, 0.3, 4),
        (1, 2, 1),
        (1.001, 0.1, 11),
    ],
)
def test_the_number_of_decisions(horizon, delta, steps):
    assert Schedule.of(float(horizon), float(delta)).steps == steps

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._results import simulation
from tests.helpers import problem

STEERED = {
    "drift": lambda t, s, a: a - s,
    "diffusion": lambda t, s, a: 0.5 + 0.2 * jnp.sin(2 * s) + 0.1 * a,
    "reward": lambda t, s, a: jnp.cos(2 * s) - 0.3 * a**2 + 0.3 * s,
    "terminal": lambda s: abs(s[0] - 0.2),
    "actions": fq.Discrete([-1, 0, 1]),
    "delta": 0.25,
    "discount": 0.3,
}
FEATURES = {
    "open": {"minimize": True},
    "reflect": {"states": fq.Box([-1], [1], "reflect")},
    "periodic": {
        "states": fq.Box([0], [np.pi], "periodic"),
        "drift": lambda t, s, a: a + 1,
        "reward": lambda t, s, a: jnp.cos(2 * s) - 0.3 * a**2,
        "terminal": lambda s: jnp.sin(2 * s),
    },
    "absorb": {"states": fq.Box([0], [1], "absorb"), "exit_value": lambda t, s: s / 2},
    "stopping, feasible, a varying rate": {
        "stopping": lambda t, s: 1.3 - s**2 - t,
        "feasible": lambda t, s, a: a[0] * s[0] <= 0.1,
        "discount": lambda t, s, a: 0.5 + 0.3 * a + jnp.tanh(s) / 5,
    },
    "endless": {"horizon": math.inf, "discount": 1.5},
}


@pytest.fixture(scope="module")
def put():
    return fq.solve(fq.gallery.bermudan_put(delta=0.25), 5e-3, method="grid")


@pytest.fixture(scope="module")
def steered():
    return fq.solve(problem(**STEERED), 1e-2, method="grid")


@pytest.mark.parametrize("name", FEATURES)
def test_the_mean_return_is_the_value(name):
    sol = fq.solve(problem(**STEERED | FEATURES[name]), 5e-3, method="grid")
    run = sol.simulate([0.6], paths=8000, control_variate=True)
    assert run.stderr < 5e-3
    assert abs(run.mean - sol.value(0, [0.6])) < 3.5 * run.stderr + sol.error
    if name in ("reflect", "periodic", "absorb"):
        box = FEATURES[name]["states"]
        assert box.low <= run.states.min() < run.states.max() <= box.high + 1e-6


def test_noises_that_do_not_commute():
    # E x y obeys a closed linear equation, and the Levy area would bias a lesser scheme.
    given = problem(
        diffusion=lambda t, s, a: 0.6 * jnp.array([[s[1], 0], [0, s[0]]]),
        terminal=lambda s: s[0] ** 2,
        states=fq.Box([0, 0], [1, 1]),
        delta=0.5,
    )
    run = fq.solve_fixed(given, fq.Plan.uniform(given, 8)).simulate([0, 1], 10**5, policy=0.0)
    assert run.mean == pytest.approx(math.sinh(0.36), abs=3.5 * run.stderr)


def test_actions_are_held_and_paths_have_their_shapes(steered):
    run = steered.simulate([0.5], paths=50, key=jax.random.key(3))
    assert (run.states.shape, run.actions.shape) == ((50, 5, 1), (50, 4, 1))
    np.testing.assert_allclose(run.times, [0, 0.25, 0.5, 0.75, 1])
    inside = abs(run.states[:, 2, 0]) < 1
    np.testing.assert_array_equal(
        run.actions[inside, 2], steered.policy(0.5, run.states[inside, 2])
    )
    assert run.mean == steered.simulate(0.5, 50, jax.random.key(3)).mean
    assert run.mean != steered.simulate(0.5, 50, 4).mean
    late = steered.simulate(0.5, 9000, t=0.5)
    assert abs(late.mean - steered.value(0.5, 0.5)) < 3.5 * late.stderr + steered.error


def test_z_removes_most_of_the_variance(put):
    plain, hedged = (put.simulate(38, 20_000, control_variate=x) for x in (False, True))
    assert hedged.stderr < plain.stderr / 2
    assert abs(hedged.mean - put.value(0, 38)) < 3.5 * hedged.stderr + put.error


def test_a_worthless_option_is_not_exercised():
    sol = fq.solve(fq.gallery.bermudan_put(), 2e-2, method="grid")
    assert not sol.stop(sol.times[:, None], np.linspace(44, 50, 99)).any()


def test_a_rule_of_the_users(put, steered):
    european = put.simulate(36, 10**5, stop=False)
    assert european.mean == pytest.approx(3.844, abs=3.5 * european.stderr)  # Black and Scholes.
    assert put.simulate(36, stop=lambda t, s: s[0] < 37).mean == pytest.approx(4)
    idle = fq.solve(problem(**STEERED | {"actions": fq.Discrete([0])}), 1e-2, method="grid")
    for policy in (lambda t, s: 0 * s, 0, idle.policy):
        run = steered.simulate(0.6, 20_000, policy=policy)
        assert abs(run.mean - idle.value(0, 0.6)) < 3.5 * run.stderr + idle.error


def test_no_path_breaks_its_constraint():
    given = problem(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: a,
        feasible=lambda t, s, a: 0.1 * a[0] <= s[0],
        states=fq.Box([0], [1]),
        actions=fq.Box([0], [2]),
    )
    sol = fq.solve(given, 5e-2, method="grid")
    for start in (0, 0.013, 0.37, 1):
        run = sol.simulate(start, paths=2)
        assert run.states.min() >= 0
        assert run.mean == pytest.approx(start, abs=sol.error)
    with pytest.raises(fq.ProblemError, match=r"not feasible, at t=0\.1"):
        sol.simulate(0.3, policy=2)


def test_the_policy_holds_beside_states_with_no_feasible_action():
    """They lie below the box, where this saver may not go."""
    given = problem(
        drift=lambda t, s, a: 0.5 - a,
        reward=lambda t, s, a: jnp.log(a),
        feasible=lambda t, s, a: s[0] + 0.25 * (0.5 - a[0]) >= 0,
        states=fq.Box([0], [1]),
        actions=fq.Box([0.4], [2]),
        delta=0.25,
    )
    sol = fq.solve(given, 1e-2, method="grid")
    for start in (0, 0.1, 0.6):
        assert sol.simulate(start, paths=2).mean == pytest.approx(np.log(0.5 + start), abs=1e-2)


def test_memory_is_bounded(steered, monkeypatch):
    monkeypatch.setattr(simulation, "_MOST_RECORDED", 10_000)
    run = steered.simulate(0, paths=5000)
    assert run.returns.shape == (5000,)
    assert 0 < run.states.nbytes + run.actions.nbytes < 20_000
    np.testing.assert_array_equal(steered.simulate(0, 5000, keep=3).states, run.states[:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"s0": 3}, "s0=.3. is outside"),
        ({"paths": 0}, "paths must be"),
        ({"paths": 10**12}, "paths must be"),
        ({"path": 3}, "Did you mean 'paths'"),
        ({"policy": 0.5}, "outside Discrete"),
        ({"policy": lambda t, s: 1 if s > 0 else 0}, "jnp.where"),
        ({"stop": True}, "stopping payoff"),
        ({"t": 0.3}, "such as 0.25"),
        ({"until": 2}, "horizon=inf"),
    ],
)
def test_a_faulty_argument(steered, arguments, message):
    with pytest.raises(fq.Error, match=message):
        steered.simulate(**{"s0": 0} | arguments)

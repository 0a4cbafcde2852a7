"""Simulation, views, files and the network, for a solution by finite differences."""

import math

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fbsde_q as fq
from benchmarks import textbook
from fbsde_q._hjb import solver as differences
from tests.helpers import assert_promise, problem, states
from tests.hjb.cases import (
    black_scholes,
    european_put,
    execution_weight,
    solved,
    steering,
    steering_value,
    unbounded,
)

S = np.linspace(-1, 1, 21)[:, None]


@pytest.fixture(autouse=True)
def _no_figures_left():
    yield
    plt.close("all")


def test_the_simulated_cost_is_the_value():
    sol, exact = solved("steering"), steering_value(0, [0.8])
    plain, steadied = (sol.simulate(0.8, 2000, control_variate=x) for x in (False, True))
    assert abs(plain.mean - exact) < 4 * plain.stderr
    assert abs(steadied.mean - exact) < 3e-3
    assert steadied.stderr < plain.stderr / 5
    idle = sol.simulate(0.8, 2000, policy=0.0)
    assert abs(idle.mean - (0.64 + 0.125)) < 4 * idle.stderr


def test_paths_may_start_at_any_time():
    run = solved("execution").simulate(1.0, 1, t=0.3)
    assert (run.times[0], run.times[-1]) == pytest.approx((0.3, 1))
    assert run.mean == pytest.approx(execution_weight(0.3), abs=2e-3)
    with pytest.raises(fq.ProblemError, match="before the horizon"):
        solved("execution").simulate(1.0, 1, t=1)


def test_paths_under_an_unbounded_box_of_actions():
    run = solved("unbounded").simulate(0.8, 200, control_variate=True)
    assert run.mean == pytest.approx(steering_value(0, [0.8], horizon=math.inf), rel=1e-2)


def test_paths_stop_at_the_boundary():
    run = solved("perpetual").simulate(70.0, 500, control_variate=True)
    assert run.mean == pytest.approx(textbook.perpetual_put()[1](0, 70.0), rel=1e-2)
    assert (run.states[run.ends < run.times[-1], -1] < 57.5).all()


def test_its_policy_may_be_held_for_a_delta():
    held = fq.solve(steering(delta=0.125), 1e-2, method="grid")
    run = held.simulate(0.8, 2000, policy=solved("steering").policy, control_variate=True)
    assert run.mean == pytest.approx(float(held.value(0, 0.8)), abs=2e-2)


@pytest.mark.parametrize(
    ("name", "panels"), [("execution", 3), ("perpetual", 4), ("unbounded", 3), ("regulator", 5)]
)
def test_the_overview(name, panels):
    sol = solved(name)
    assert len(sol.plot().axes) == panels  # A colour bar counts.
    assert "finite differences" in sol._repr_html_()
    assert "delta" not in repr(sol.report)


def test_the_dataset():
    data = solved("execution").to_xarray(11)
    t, s = data.t.values[:, None], data.position.values
    assert t.ravel().tolist() == [0, 0.25, 0.5, 0.75]
    assert_allclose(data.value, execution_weight(t) * s**2, atol=1e-4)
    assert_allclose(data.policy[..., 0], 10 * execution_weight(t) * s, atol=5e-3)
    data = solved("perpetual").to_xarray(13)
    assert_array_equal(data.stop[0], data.s < 57)


@pytest.mark.parametrize("name", ["execution", "perpetual", "unbounded"])
def test_a_loaded_solution_needs_no_problem(name, tmp_path):
    sol = solved(name)
    sol.save(tmp_path / "a")
    loaded, s = fq.load(tmp_path / "a"), states(sol.plan._mesh, 30)
    t, until = np.array([0, 1])[:, None], None if name == "execution" else 1
    for query in ("value", "policy", "stop", "gradient", "hessian", "z"):
        found, wanted = (getattr(x, query)(t, s) for x in (loaded, sol))
        assert_allclose(found, wanted, rtol=2e-3, atol=1e-5, err_msg=query)
    assert (repr(loaded), repr(loaded.report)) == (repr(sol), repr(sol.report))
    found, wanted = (x.simulate(s[1], 9, until=until) for x in (loaded, sol))
    assert found.mean == pytest.approx(wanted.mean, rel=1e-3)


def test_a_file_knows_its_problem(tmp_path):
    solved("unbounded").save(tmp_path / "a")
    given, exact = unbounded(), steering_value(0, S, horizon=math.inf)
    again = fq.solve_fixed(given, fq.load(tmp_path / "a", given).plan)
    assert_allclose(again.value(0, S), exact, atol=1e-3)
    with pytest.raises(fq.StorageError, match="differs in: actions"):
        fq.load(tmp_path / "a", unbounded(50))


@pytest.mark.parametrize("name", ["european", "perpetual"])
def test_a_resumed_run_is_an_unbroken_one(name, tmp_path, monkeypatch):
    given = european_put() if name == "european" else textbook.perpetual_put()[0]
    calls, solve, s = [], differences.solve_backward, states(given, 30)

    def counted(*arguments):
        calls.append(name)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return solve(*arguments)

    monkeypatch.setattr(differences, "solve_backward", counted)
    interrupt_at = None
    unbroken, in_all = fq.solve(given, 1e-3), len(calls)
    interrupt_at = in_all + 3
    with pytest.raises(KeyboardInterrupt):
        fq.solve(given, 1e-3, checkpoint=tmp_path)
    for _ in range(2):
        resumed = fq.solve(given, 1e-3, checkpoint=tmp_path)
        assert len(calls) == 2 * in_all + 1
        assert resumed.error == unbroken.error
        assert_array_equal(resumed.value(0, s), unbroken.value(0, s))


def test_the_network_is_trained_on_first_use(tmp_path):
    def miss(sol):
        answers = fq.solve_fixed(given, sol.plan, sol.network)
        assert "dqn" in repr(answers)
        return float(abs(answers.value(0, S) - steering_value(0, S)).max())

    sol = fq.solve(given := steering(), 5e-2)
    sol.save(tmp_path / "before")
    before = sol.value(0, S)
    assert sol.network is sol.network
    assert sol.network.weights > 0
    assert_array_equal(sol.value(0, S), before)
    assert miss(sol) <= 5e-2
    assert miss(fq.load(tmp_path / "before")) <= 5e-2
    sol.save(tmp_path / "after")
    assert miss(fq.load(tmp_path / "after")) == pytest.approx(miss(sol), abs=1e-6)


@pytest.mark.parametrize("options", [{"method": "dqn"}, {"block": fq.KernelBlock()}])
def test_a_network_that_is_asked_for_gives_the_answers(options):
    sol = assert_promise(steering(), steering_value, 5e-2, **{"method": None} | options)
    assert (sol.report.method, sol.report.weights) == ("dqn", sol.network.weights)


def test_where_there_is_no_network():
    assert fq.solve(steering(), 5e-2, method="grid").network is None
    assert solved("unbounded").network is None
    with pytest.raises(fq.ProblemError, match="unbounded box of actions is not supported"):
        fq.solve(unbounded(), 1, method="dqn")


@pytest.mark.usefixtures("float64")
def test_float64():
    sol = assert_promise(european_put(), lambda t, s: black_scholes(t, s)[0], 2e-5)
    assert sol.value(0, 40).dtype == sol.hessian(0, 40).dtype == np.float64
    assert sol.hessian(0, 38.0)[0, 0] == pytest.approx(black_scholes(0, 38.0)[2], rel=1e-3)
    again = jax.jit(lambda: fq.solve_fixed(european_put(), sol.plan).value(0, 38.0))()
    assert again == pytest.approx(float(sol.value(0, 38.0)), abs=1e-9)


@pytest.mark.parametrize(
    "given",
    [
        {"reward": lambda t, s, a: a},
        {"reward": lambda t, s, a: jnp.log1p(a), "horizon": math.inf, "discount": 1},
    ],
    ids=["reward", "perpetual"],
)
def test_an_infinite_value_is_named(given):
    given = problem(diffusion=1.0, actions=fq.Box([0], [math.inf]), delta=None, **given)
    with pytest.raises(fq.Error, match="value is infinite"):
        fq.solve(given, 1e-2, max_seconds=30)

"""What cannot be solved is refused, with the cause."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fbsde_q as fq
from benchmarks import fuzz
from fbsde_q._limits import Limits
from fbsde_q._network import training
from fbsde_q._network.layer_errors import layer_errors
from fbsde_q._problem.sampler import Sampler
from fbsde_q._solvers import stages
from tests.helpers import problem


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward": lambda t, s, a: jnp.sqrt(s)}, r"reward is NaN at t=.*s=\[-"),
        ({"terminal": lambda s: 1 / (s + 1)}, r"terminal is infinite at s=\[-1\]"),
        ({"drift": lambda t, s, a: jnp.log(0.5 - t)}, r"drift is NaN at t=0\.[5-9]"),
        ({"diffusion": 1, "terminal": lambda s: jnp.log(s + 2)}, r"terminal is .*can get there"),
    ],
)
def test_a_function_that_is_undefined_where_the_process_goes(given, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve(problem(**given), 1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0}, "eps must be"),
        ({"eps": math.nan}, "eps must be"),
        ({"method": "gird"}, "Did you mean 'grid'"),
        ({"max_secs": 1}, "Did you mean 'max_seconds'"),
        ({"max_memory": "1 GB"}, "max_memory must be"),
        ({"block": fq.KernelBlock}, r"block must be .*KernelBlock\(\)"),
        ({"method": "grid", "block": fq.KernelBlock()}, "has no network"),
        ({"key": 0.5}, "key must be"),
    ],
)
def test_a_faulty_argument(options, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve(problem(), **{"eps": 0.1} | options)


def test_float32_is_named_with_its_cure():
    with pytest.raises(fq.ToleranceError, match=r"float64.*jax_enable_x64"):
        fq.solve(problem(terminal=lambda s: 1e6 + s), 1e-3)


def test_that_cure_works(float64):
    sol = fq.solve(problem(terminal=lambda s: 1e6 + s), 1e-3)
    assert sol.value(0, [0.123]) == pytest.approx(1e6 + 0.123, abs=1e-3, rel=0)


def test_a_jump_is_located_and_the_best_solution_kept():
    with pytest.raises(fq.ToleranceError, match=r"error sits at t=.*s=\[0\.12[23]") as caught:
        fq.solve(problem(terminal=lambda s: s > 0.123), 1e-2)
    best = caught.value.solution
    assert not best.converged
    assert best.error >= 0.5
    assert best.value(0, [0.9]) == pytest.approx(1)


def test_noise_that_jumps():
    with pytest.raises(fq.ToleranceError, match=r"diffusion jumps at s=\[0\.2"):
        fq.solve(problem(diffusion=lambda t, s, a: jnp.where(s > 0.25, 1, 0.5)), 1e-2)


def test_six_states_are_refused_before_any_sweep():
    six = problem(
        diffusion=np.eye(6), terminal=lambda s: jnp.cos(s.sum()), states=fq.Box([0] * 6, [1] * 6)
    )
    with pytest.raises(fq.ToleranceError, match=r"needs about .* GB.*max_memory is 1 GB") as caught:
        fq.solve(six, 1e-6, max_memory=1e9)
    assert caught.value.solution is None


def test_too_many_steps():
    with pytest.raises(fq.ToleranceError, match=r"1e\+09 steps.*larger delta"):
        fq.solve(problem(delta=1e-9), 1e-2)


def test_time_runs_out():
    with pytest.raises(fq.ToleranceError, match="max_seconds"):
        fq.solve(problem(terminal=jnp.sin), 1e-2, max_seconds=1e-9)


def test_without_throw_the_best_solution_is_returned():
    sol = fq.solve(fq.gallery.pendulum(), 1e-3, max_memory=3e7, throw=False)
    assert not sol.converged
    assert sol.network is None
    assert "max_memory" in str(sol.report)
    assert abs(sol.value(0, [np.pi, 0]) + 4.7957) <= sol.error


def test_a_time_limit_is_spent_on_the_best_answer_that_the_memory_holds(float64):
    given = problem(
        diffusion=0.3 * np.eye(2),
        stopping=lambda t, s: abs(s[0] - s[1]),
        states=fq.Box([-1, -1], [1, 1]),
        discount=1.0,
        delta=0.5,
    )
    options = {"method": "grid", "max_memory": 2e8, "throw": False}
    quick, patient = (fq.solve(given, 1e-9, max_seconds=x, **options) for x in (None, 1e4))
    assert patient.error < quick.error / 2
    assert "The largest term is 'state" in patient.report.cause
    assert "where=" in patient.report.cause
    assert "Chebyshev" not in patient.report.cause


def test_running_out_of_time_is_not_called_out_of_reach():
    given = problem(terminal=jnp.sum, states=fq.Box([-1] * 12, [1] * 12), delta=1e-5)
    with pytest.raises(fq.ToleranceError, match=r"was not reached\. max_seconds"):
        fq.solve(given, 1e-3, method="grid", max_seconds=1e-6, max_memory=1e8)


@pytest.mark.parametrize(
    ("horizon", "delta", "options"),
    [
        (1.0, 0.1, {}),
        (1.0, 1e-5, {}),
        (1.0, None, {}),
        (np.inf, 0.1, {}),
        (1.0, 1e-5, {"representation": fq.SparseGrid()}),
    ],
)
def test_four_states_have_a_coarse_answer_too(horizon, delta, options, tmp_path):
    given = fq.Problem(
        drift=lambda t, s, a: -s,
        reward=lambda t, s, a: s.sum(),
        states=fq.Box([-1] * 4, [1] * 4),
        discount=1.0,
        horizon=horizon,
        delta=delta,
    )
    fq.solve(given, 1e-5, max_seconds=1e-6, throw=False, **options).save(tmp_path / "coarse.fbq")
    sol = fq.load(tmp_path / "coarse.fbq")
    assert not sol.converged
    for t in 0.0, 0.5:
        exact = 1.3 * -np.expm1(-2 * (horizon - t)) / 2
        assert_allclose(sol.value(t, [0.9, -0.3, 0.2, 0.5]), exact, atol=0.02)


@pytest.mark.parametrize(
    ("delta", "options"),
    [
        (0.1, {}),
        (None, {}),
        (1e-5, {}),
        (None, {"method": "dqn"}),
        (0.1, {"representation": fq.TensorTrain()}),
        (0.1, {"representation": fq.MeshFree([0])}),
    ],
)
def test_there_is_a_coarse_answer_however_little_time_there_is(delta, options, tmp_path):
    given = problem(terminal=jnp.abs, diffusion=0.3, delta=delta)
    fq.solve(given, 1e-5, max_seconds=1e-6, throw=False, **options).save(tmp_path / "coarse.fbq")
    sol = fq.load(tmp_path / "coarse.fbq")
    assert (len(sol.report.history), sol.converged) == (1, False)
    assert "max_seconds" in sol.report.cause
    assert abs(sol.value(0, 0) - 0.3 * (2 / np.pi) ** 0.5) <= min(sol.error, 0.01)


def test_the_coarse_answer_of_a_basis_has_an_error_estimate():
    given = problem(terminal=jnp.cos, diffusion=0.3)
    sol = fq.solve(given, 1e-6, representation=fq.SparseGrid(), max_seconds=1e-6, throw=False)
    assert abs(sol.value(0, 0.3) - np.cos(0.3) * np.exp(-0.045)) <= sol.error < 0.1


@pytest.mark.parametrize("limit", [{"max_seconds": 1e-6}, {"max_memory": 2e7}])
def test_a_coarse_answer_leaves_out_the_nodes_for_a_slanting_ridge(limit):
    """The first grid has 400,000 nodes, and was once finished however long it took."""
    given = problem(
        terminal=lambda s: jnp.exp(-(((s[0] + 0.7 * s[1]) / 0.05) ** 2)),
        diffusion=0.3 * np.eye(2),
        states=fq.Box([-1, -1], [1, 1]),
        delta=None,
    )
    sol = fq.solve(given, 1e-3, method="grid", throw=False, **limit)
    assert np.prod(sol.plan.shape) < 65**2
    assert sol.error == np.inf
    assert_allclose(sol.value(0, [0, 0]), (1 + 2 * 0.09 * 1.49 / 0.05**2) ** -0.5, rtol=0.1)


def test_time_may_run_out_while_the_layers_are_measured(monkeypatch):
    def late(*arguments):
        monkeypatch.setattr(Limits, "elapsed", 1e9)
        return layer_errors(*arguments)

    monkeypatch.setattr(training, "layer_errors", late)
    sol = fq.solve(problem(terminal=jnp.cos), 1e-2, max_seconds=1e6)
    assert (sol.report.method, sol.report.layers) == ("dqn", ())
    assert abs(sol.value(0, 0.3) - np.cos(0.3)) <= sol.error


@pytest.mark.parametrize("delta", [0.1, None])
def test_an_explosion_names_the_drift_and_a_point(delta):
    given = {"drift": lambda t, s, a: s**2, "terminal": lambda s: s, "states": fq.Box([0], [2])}
    with pytest.raises(fq.ToleranceError, match=r"From s=\[2\], drift .* infinity .* about 0\.5"):
        fq.solve(problem(**given, delta=delta), 1e-2)


def test_a_callback_that_raises():
    def reward(t, s, a):
        return jax.pure_callback(lambda s: 1 / 0, s, s, vmap_method="expand_dims")

    with pytest.raises(fq.Error, match="division by zero"):
        fq.solve(problem(reward=reward), 1e-2)


@pytest.mark.parametrize(("drift", "delta"), [(lambda t, s, a: -1e4 * s, 0.1), (0, 1e-6)])
def test_the_time_limit_is_checked_within_long_stages(drift, delta, monkeypatch):
    """The clock here counts evaluations of the functions, so the test times nothing."""
    calls, sample = [], Sampler.__call__
    monkeypatch.setattr(Sampler, "__call__", lambda *x: calls.append(0) or sample(*x))
    monkeypatch.setattr(Limits, "elapsed", property(lambda _: len(calls)))
    monkeypatch.setattr(stages, "with_a_sketch", lambda solver, run, eps: run)
    with pytest.raises(fq.ToleranceError, match="max_seconds"):
        fq.solve(problem(drift=drift, diffusion=0.2, delta=delta), 1e-2, max_seconds=100)
    assert len(calls) < 110


def test_the_advice_is_first_on_the_largest_term():
    def drift(t, s, a):
        return -400.0 * jnp.exp(-(((t - 0.377) / 1e-3) ** 2))

    given = problem(drift=drift, diffusion=0.2, terminal=lambda s: 1e3 + 100 * s, delta=0.5)
    report = fq.solve(given, 1e-4, method="grid", throw=False).report
    largest = max(report.terms, key=report.terms.get)
    assert report.cause.startswith(f"The largest term is '{largest}'")
    assert largest != "rounding"
    assert "Rounding is over eps as well" in report.cause


def test_a_tpu_s_logarithm_is_counted_and_the_advice_is_another_device(monkeypatch):
    def rough_log(s):
        return jnp.log(2 + s**2) * (1 + 1e-4)

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    given, exact = problem(terminal=rough_log, delta=0.5), np.log(3)
    sol = fq.solve(given, 1e-2, method="grid")
    assert 1e-4 < abs(sol.value(0, 1) - exact) <= sol.error <= 1e-2
    with pytest.raises(fq.ToleranceError, match="Use a CPU or a GPU") as caught:
        fq.solve(given, 5e-5, method="grid")
    assert "float64" not in str(caught.value)


def test_a_fixed_pass_that_does_not_settle():
    given = problem(reward=1, discount=lambda t, s, a: 0 * s, horizon=math.inf)
    with pytest.raises(fq.ToleranceError, match="does not converge"):
        fq.solve_fixed(given, fq.Plan.uniform(given, 8))


# How far these get within their time limit depends on the machine.
SOLVED_OR_ADVISED = r"Solution|ToleranceError: eps=\S+ (was not|is out of) .*\. (Raise|Use|Try) "


@pytest.mark.parametrize(
    ("seed", "ending"),
    [
        (0, "ProblemError: discount is infinite at t="),
        (2, "ToleranceError: .* drift or diffusion carries the state so far"),
        (3, "ToleranceError: .* drift or diffusion carries the state so far"),
        (4, "ProblemError: diffusion is NaN at .* through an open face"),
        (5, "ProblemError: An unbounded box of actions"),
        (6, "ProblemError: times must be"),
        (8, "ProblemError: covers must be"),
        (9, "ProblemError: horizon=inf with discount=0 is not supported"),
        (107, "ToleranceError: .* drift or discount is so fast"),
        *((seed, SOLVED_OR_ADVISED) for seed in (11, 189, 197, 342)),
    ],
    ids=lambda x: "" if isinstance(x, str) else None,
)
def test_odd_statements_end_in_a_solution_or_a_named_cause(seed, ending):
    assert re.match(ending, fuzz.outcome(seed))

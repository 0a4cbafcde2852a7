"""The bounds of `MeshFree` hold the true value at the start."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fbsde_q as fq
from benchmarks import many_states
from fbsde_q._meshfree import ascent, draws, intervals, learning, regression, solver
from fbsde_q._meshfree.time_features import TimeFeatures
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._problem.schedule import Schedule
from tests.helpers import problem


def solved(given, start, eps, **options):
    return fq.solve(given, eps, representation=fq.MeshFree(start), **options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "run"


@pytest.fixture(scope="module")
def call(checkpoint):
    return solved(fq.gallery.max_call(2), [100, 100], 0.15, checkpoint=checkpoint)


def test_stopping_is_bounded_on_both_sides(call):
    (low, high), (mean, width) = call.report.bounds, call.report.simulated
    assert low <= 13.902 <= high
    assert mean - width <= 13.902
    assert abs(call.value(0, [100, 100]) - 13.902) <= call.error <= 0.15
    assert "the value at the start" in str(call.report)


def test_the_policy_earns_what_the_report_says(call):
    paths, (mean, width) = call.simulate([100, 100], 20_000, 1), call.report.simulated
    assert abs(paths.mean - mean) <= width + 4 * paths.stderr


def test_it_answers_queries_and_is_stored(call, tmp_path):
    s = np.array([[100, 100], [110, 90.0]])
    assert call.value(3, s).tolist() == [0, 10]
    assert not call.stop(0, s).any()
    assert (call.z(0, s[0]) > 0).all()
    np.testing.assert_allclose(jax.jit(call.value)(1.0, s), call.value(1, s), rtol=1e-4)
    call.save(tmp_path / "a.fbq")
    loaded = fq.load(tmp_path / "a.fbq")
    np.testing.assert_allclose(loaded.value(1, s), call.value(1, s), rtol=1e-4)
    assert repr(loaded.report) == repr(call.report)
    assert "the value at the start" in loaded._repr_html_()
    assert len(call.plot().axes) >= 3
    with pytest.raises(fq.ProblemError, match="MeshFree"):
        fq.solve_fixed(fq.gallery.max_call(2), call.plan)


def test_a_checkpoint_keeps_every_round(call, checkpoint, monkeypatch):
    monkeypatch.setattr(solver, "learn", None)
    monkeypatch.setattr(solver.RegressionSolver, "_terms", None)
    again = solved(fq.gallery.max_call(2), [100, 100], 0.15, checkpoint=checkpoint)
    assert again.report.bounds == call.report.bounds


def test_continuous_control_of_many_actions():
    start = np.linspace(-0.8, 0.5, 6)
    sol = solved(fq.gallery.lqg(6), start, 0.15)
    assert abs(sol.value(0, start) - many_states.lqg_value(start)) <= sol.error <= 0.15


@pytest.mark.slow
@pytest.mark.parametrize("eps", [3e-3, 0.3])
def test_the_best_actions_of_a_whole_path_lie_on_a_narrow_ridge(eps):
    sol = solved(fq.gallery.execution(), 1, eps)
    assert abs(sol.value(0, 1) - 0.31858415) <= sol.error <= eps


@pytest.mark.slow
def test_discrete_actions():
    sol = solved(fq.gallery.follower(), 0, 0.05)
    assert abs(sol.value(0, 0) - 0.36657) <= sol.error <= 0.05
    assert sol.policy(0.5, [-0.6, 0.6]).ravel().tolist() == [1, -1]


def agrees_with_the_grid(given, start, eps):
    sol, known = solved(given, start, eps), fq.solve(given, eps / 10, method="grid")
    assert abs(sol.value(0, start) - known.value(0, start)) <= sol.error + known.error
    return sol


def test_jumps_and_regimes(tmp_path):
    given = problem(
        states=[fq.Box([0.9], [1.1]), fq.Discrete([0.1, 0.4])],
        diffusion=lambda t, s, a: s[1] * s[0],
        jumps=[
            fq.Switching(1, [[-1, 1], [2, -2]]),
            fq.Jump(
                0.5, lambda t, s, a, z: s.at[0].multiply(jnp.exp(z)), marks=stats.norm(-0.2, 0.1)
            ),
        ],
        stopping=lambda t, s: jnp.maximum(1 - s[0], 0),
        terminal=lambda s: jnp.maximum(1 - s[0], 0),
        discount=0.3,
        delta=0.25,
    )
    sol = agrees_with_the_grid(given, [1, 0.1], 5e-3)
    sol.save(tmp_path / "a.fbq")
    assert fq.load(tmp_path / "a.fbq").value(0.5, [1, 0.4]) == pytest.approx(
        sol.value(0.5, [1, 0.4])
    )


def test_a_jump_that_no_path_meets_is_counted(monkeypatch):
    monkeypatch.setattr(solver, "_MOST_ROUNDS", 1)
    given = problem(jumps=[fq.Jump(1e-7, lambda t, s, a: s, -1e6)], delta=1)
    sol = solved(given, 0, 1e-2, throw=False)
    assert abs(sol.value(0, 0) + 0.1) <= sol.error


@pytest.mark.slow
def test_an_action_that_sets_the_rate_of_a_jump():
    jump = fq.Jump(lambda t, s, a: a[0], lambda t, s, a: s - 0.5)
    given = problem(
        actions=fq.Box([0], [3]),
        diffusion=0.3,
        jumps=[jump],
        reward=lambda t, s, a: -0.2 * a**2,
        terminal=lambda s: -(s**2),
        delta=0.25,
    )
    agrees_with_the_grid(given, 1, 0.05)


@pytest.mark.slow
def test_noise_under_control_is_bounded_to_a_fifth_of_a_percent():
    sol = solved(fq.gallery.merton(), 1, 2.8e-3)
    assert abs(sol.value(0, 1) - np.exp(1.4 * (0.23 + 0.02**2 / 0.054))) <= sol.error


def test_a_wait_far_shorter_than_the_first_decisions_is_allowed_for():
    """V is 5 s^2 + 1/20 within 0.1 of the kink. At the first deltas, stopping at once is best."""
    given = problem(diffusion=1, reward=-5, stopping=lambda t, s: abs(s), terminal=abs, delta=None)
    sol = solved(given, 0.03, 0.1)
    assert abs(sol.value(0, 0.03) - 0.0545) <= sol.error <= 0.1


def test_a_good_fit_alone_is_never_convergence(monkeypatch):
    """This fit is of another function, so it stops at the wrong times. The bounds must show it."""

    def misled(last, model, t, samples, *effort):
        flat = samples._replace(targets=0 * samples.targets + 1, hedge=0 * samples.hedge)
        return regression.regress(last, model, t, flat, *effort)

    monkeypatch.setattr(learning, "regress", misled)
    monkeypatch.setattr(solver, "_MOST_ROUNDS", 1)
    sol = solved(fq.gallery.max_call(2), [100, 100], 0.15, throw=False)
    assert not sol.converged
    assert abs(sol.value(0, [100, 100]) - 13.902) <= sol.error


@pytest.mark.slow
def test_a_kink_under_uncertain_volatility_is_bounded_as_closely():
    sol = solved(fq.gallery.uncertain_volatility(), 100, 4.7e-3)
    assert abs(sol.value(0, 100) - 2.371828) <= sol.error <= 4.7e-3


def test_draws_among_neighbours_are_normal_and_far_more_even():
    model, rng = model_of(problem(diffusion=1)), np.random.default_rng(0)
    s = np.column_stack([rng.normal(size=4096), np.full(4096, 1e12)]).astype("f")
    runs = np.array([draws.among_neighbours(model, rng, s, 1).ravel() for _ in range(200)])
    assert stats.kstest(runs[:, 7], "norm").pvalue > 1e-3
    errors = ((runs**2 - 1) * (s[:, 0] > 0.3)).mean(axis=1)
    assert np.sqrt(np.mean(errors**2)) < (2 * 0.38 / 4096) ** 0.5 / 4  # That of plain draws.


def test_runs_that_all_agree_still_leave_a_width():
    """Each run of stratified draws pays a digital option on the same number of paths."""
    agent = types.SimpleNamespace(model=model_of(problem(diffusion=1)))
    runs = types.SimpleNamespace(agent=agent, substeps=1, mean_return=lambda size, seed: 0.25)
    goal = intervals.Goal(width=1e-3, room=1e-3, unseen=0, spread=1, fitted=None)
    width = intervals.fresh_returns(runs, 10**6, goal, np.random.default_rng(0))[1]
    assert 0.3 / 4096 < width < 1e-3


def test_a_bias_that_no_pair_of_paths_shows_is_counted(monkeypatch):
    """One sub-step misplaces the strike of this digital option for 3 paths in 100,000."""
    monkeypatch.setattr(solver, "_MOST_ROUNDS", 1)
    given = problem(
        diffusion=lambda t, s, a: 0.2 * s,
        terminal=lambda s: 1.0 * (s > 150),
        states=fq.Box([90], [110]),
        delta=1,
    )
    sol = solved(given, 100, 1.67e-5, key=1, throw=False)
    assert abs(sol.value(0, 100) - stats.norm.sf((np.log(1.5) + 0.02) / 0.2)) <= sol.error < 3e-4


def test_ascent_finds_a_maximum_on_a_face():
    peak, bend = jnp.linspace(-2, 2, 50), jnp.linspace(1, 4, 50)
    ends = -jnp.ones(50), jnp.ones(50)
    limits = ends, lambda gain: 1e-9, 40
    top = ascent.ascend(lambda a: -(bend * (a - peak) ** 2).sum(), 0 * peak, *limits)
    np.testing.assert_allclose(top.place, peak.clip(-1, 1), atol=5e-3)


@pytest.mark.parametrize(
    ("given", "start", "options", "named"),
    [
        ({}, [0, 0], {}, "start"),
        ({}, 3, {}, "start"),
        ({"horizon": np.inf, "discount": 1}, 0, {}, "horizon=inf"),
        ({}, 0, {"times": [0.5]}, "times"),
        ({"terminal": jnp.sqrt, "diffusion": 1}, 0.5, {}, "terminal is NaN"),
    ],
)
def test_mistakes_are_named(given, start, options, named):
    with pytest.raises(fq.ProblemError, match=named):
        solved(problem(**given), start, 0.1, **options)


def dates_of(**given):
    stated = problem(**given)
    return TimeFeatures.of(Sampler(stated, model_of(stated)), 1e-3)


@pytest.mark.parametrize(
    "reward",
    [lambda t: 50.0 * (abs(t - 0.43) < 0.01), lambda t: 56.4 * jnp.exp(-1e4 * (t - 0.43) ** 2)],
)
def test_a_brief_reward_that_the_substeps_skip_is_counted(reward):
    """Each is worth 1."""
    dates = dates_of(reward=lambda t, s, a: reward(t))
    coarse, fine = (dates.missed_by_substeps(Schedule.of(1, 0.25), k) for k in (1, 1024))
    assert coarse >= 1 > 10 * fine


def test_a_date_hides_nothing_on_a_decision_nor_where_a_payoff_only_rises():
    dates = dates_of(reward=lambda t, s, a: t >= 0.5, stopping=lambda t, s: 1.0 * (t > 0.3))
    assert dates.missed_by_substeps(Schedule.of(1, 0.25), 1) == 0
    assert dates.missed_by_decisions(Schedule.of(1, 0.25)) == 0
    brief = dates_of(stopping=lambda t, s: 1.0 * (abs(t - 0.3) < 1e-4))
    assert brief.missed_by_decisions(Schedule.of(1, 0.25)) == 1


@pytest.mark.slow
def test_a_burst_of_jumps_between_two_decisions():
    burst = fq.Jump(lambda t, s, a: 600 * jnp.exp(-2500 * (t - 0.4) ** 2), lambda t, s, a: s + 0.1)
    sol = solved(problem(jumps=[burst], terminal=lambda s: s[0], delta=0.5), 0, 0.5)
    assert abs(sol.value(0, 0) - 1.2 * np.pi**0.5) <= sol.error


@pytest.mark.slow
def test_a_barrier_that_pays_at_any_moment():
    touch = {"terminal": lambda s: s[0] >= 1, "stopping": lambda t, s: s[0] >= 1}
    sol = solved(problem(diffusion=1.0, delta=None, **touch), 0, 0.15, key=1)
    assert abs(sol.value(0, 0) - 2 * stats.norm.sf(1)) <= sol.error

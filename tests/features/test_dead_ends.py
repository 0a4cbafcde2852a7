"""Where no policy is feasible, V and Q are minus infinity, and eps covers the rest."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fbsde_q as fq
from benchmarks import paired
from fbsde_q._bellman.viability import misplaced
from fbsde_q._options import Options, checked_limits
from fbsde_q._problem.errors import DeadEnd
from fbsde_q._problem.margins import margin
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._solvers.viable_halving import ViableHalvingSolver
from tests.helpers import problem

S = np.linspace(0.003, 0.993, 100)


def delivery(target=0.3, **more):
    """The state must end within 1e-4 of the target, and it moves at a speed of 0.5 at most."""
    given = {
        "drift": lambda t, s, a: a,
        "reward": lambda t, s, a: -(a[0] ** 2),
        "feasible": lambda t, s, a: (t < 0.75) | (abs(s[0] + 0.25 * a[0] - target) <= 1e-4),
        "states": fq.Box([0], [1]),
        "actions": fq.Box([-0.5], [0.5]),
        "delta": 0.25,
    }
    return problem(**given | more)


def exact(t, s, target=0.3):
    speed = np.maximum(abs(s - target) - 1e-4, 0) / (1 - t)
    return np.where(speed <= 0.5, -(1 - t) * speed**2, -np.inf)


@functools.cache
def solved():
    return fq.solve(delivery(), 1e-2)


def test_the_value_and_q_are_right_or_minus_infinity():
    sol = solved()
    for t in sol.times:
        assert_allclose(sol.value(t, S), exact(t, S), rtol=0, atol=sol.error)
    for a in (-0.5, -0.1, 0.4):
        wanted = exact(0.5, S + a / 4) - a**2 / 4
        assert_allclose(sol.q(0.25, S, a), wanted, rtol=0, atol=sol.error)


def test_a_path_along_the_edge_gets_there():
    paths = solved().simulate(0.8001, paths=2)
    assert_allclose(paths.states[:, -1], 0.3001, atol=1e-5)
    with pytest.raises(fq.ProblemError, match=r"No action is feasible at t=0, s=\[0.81"):
        solved().simulate(0.81, paths=2)


def test_a_saved_solution_knows_its_dead_ends(tmp_path):
    solved().save(tmp_path / "delivery.fbq")
    for given in (None, delivery()):
        loaded = fq.load(tmp_path / "delivery.fbq", given)
        assert_allclose(loaded.value(0.5, S), solved().value(0.5, S), atol=1e-6)


def test_a_fixed_solve_finds_the_dead_ends_of_its_own_problem():
    plan = solved().plan
    value = jax.jit(lambda x: fq.solve_fixed(delivery(x), plan).value(0, S))(0.4)
    assert_allclose(value, exact(0, S, 0.4), rtol=0, atol=1e-2)


def test_a_store_that_must_be_filled_in_time():
    given = problem(
        drift=lambda t, s, a: a,
        reward=lambda t, s, a: -a[0],
        feasible=lambda t, s, a: (t <= 3.5) | (s[0] + a[0] >= 0.3),
        states=fq.Box([0], [1], "constrain"),
        actions=fq.Box([-0.2], [0.1]),
        horizon=5,
        delta=1,
    )
    sol = fq.solve(given, 1e-2, method="grid", covers="value")
    assert_allclose(sol.value(0, 0), -0.3, atol=sol.error)
    assert_allclose(sol.value(3, [0.099, 0.1, 0.15]), [-np.inf, -0.2, -0.15], atol=sol.error)


def unstable_plant(delta):
    return problem(
        drift=lambda t, s, a: s + a,
        reward=lambda t, s, a: -(s[0] ** 2),
        states=fq.Box([-2], [2], "constrain"),
        actions=fq.Box([-1], [1]),
        discount=3.0,
        horizon=math.inf,
        delta=delta,
    )


def test_an_unstable_plant_can_be_held_only_near_zero():
    """From 0.5, full force brings it to 0 at t = log 2."""
    given = unstable_plant(0.1)
    sol = fq.solve(given, 1e-2, method="grid")
    wanted = [-np.inf, -1 / 3, -1 / 24, -np.inf]
    assert_allclose(sol.value(0, [-1.001, -1, 0.5, 1.001]), wanted, atol=sol.error)


def test_a_car_must_brake_before_the_wall():
    """From a speed of 1 it needs half a unit, at full force for all of the time."""
    given = problem(
        drift=lambda t, s, a: jnp.array([s[1], a[0]]),
        reward=lambda t, s, a: -(a[0] ** 2),
        states=fq.Box([-1, -1], [1, 1], ["constrain", "open"]),
        actions=fq.Box([-1], [1]),
        delta=0.5,
    )
    sol = fq.solve(given, 0.1, method="grid", covers="value", throw=False)
    # The cheapest forces are -0.72 and -0.24 from 0.3, and -1 and -0.92 from 0.49.
    wanted = [0, -0.288, -0.9232, -np.inf]
    found = sol.value(0, [[-0.1, 1], [0.3, 1], [0.49, 1], [0.51, 1]])
    assert_allclose(found, wanted, atol=min(sol.error, 0.1))


@pytest.mark.parametrize("width", [0.02, 1e-4])
def test_a_thin_band_of_dead_ends_is_avoided_or_refused(width):
    """From 0.31, steps of 1 would land in the band, so one step must be longer."""
    given = problem(
        drift=lambda t, s, a: a,
        reward=lambda t, s, a: -(a[0] ** 2),
        feasible=lambda t, s, a: abs(s[0] - 3.31) > width / 2,
        states=fq.Box([0], [1]),
        actions=fq.Discrete([1, 1.37]),
        horizon=5,
        delta=1,
    )
    if width < 1e-3:
        with pytest.raises(fq.ProblemError, match="in a thin band"):
            fq.solve(given, 3, method="grid")
    else:
        sol = fq.solve(given, 3, method="grid", throw=False)
        assert_allclose(sol.value(0, [0.2, 0.31]), [-5, -4 - 1.37**2], atol=1e-3)


@pytest.mark.parametrize("slant", [0.0, 0.37])
def test_a_thin_band_that_noise_leads_into_is_refused(slant):
    given = problem(
        diffusion=0.2,
        feasible=lambda t, s, a: abs(s[0] - 0.31 - slant * t) > 1e-4,
        delta=0.25,
    )
    with pytest.raises(fq.ProblemError, match="in a thin band"):
        fq.solve(given, 0.1, method="grid")


def test_a_band_between_two_decisions_is_never_met():
    given = problem(
        diffusion=0.2,
        terminal=lambda s: s[0],
        feasible=lambda t, s, a: (abs(s[0] - t) > 1e-2) | (abs(t - 0.375) > 0.1),
        horizon=1,
        delta=0.25,
    )
    sol = fq.solve(given, 0.01, method="grid")
    assert_allclose(sol.value(0, [0.375]), 0.375, atol=sol.error)


@pytest.mark.parametrize("seed", [4, 9, 14])
def test_generated_deadlines_keep_the_promise(seed):
    assert paired.outcome(seed, patience=None).local_ratio >= 1


@pytest.mark.parametrize("more", [{"diffusion": 0.1}, {"target": 5.0}])
def test_a_box_with_no_viable_state_is_refused(more):
    with pytest.raises(fq.ProblemError, match="No action is feasible"):
        fq.solve(delivery(**more), 1e-2)


@pytest.mark.parametrize(
    ("feasible", "wanted"),
    [
        (lambda t, s, a: a[0] <= s[0], -0.25),
        (lambda t, s, a: (t < 1) | ~(a[0] > s[0]), -0.25),
        (lambda t, s, a: jnp.all(jnp.array([a[0] > 0.375, s[0] < 1])), 0.125),
        (lambda t, s, a: jnp.where(t < 1, True, jnp.any(abs(a - s) < 0.125)), -0.125),
        (lambda t, s, a: a[0] != 0, np.inf),
    ],
)
def test_the_margin_of_a_constraint(feasible, wanted):
    traced = model_of(delivery(feasible=feasible)).feasible
    assert_array_equal(margin(traced, *map(jnp.array, (1.0, [0.25], [0.5]))), wanted)


def test_the_distance_between_two_edges():
    x = np.linspace(0, 1, 101)
    assert_allclose(misplaced(x - 0.302, x - 0.305), 0.003)
    assert_allclose(misplaced(x - 0.3, x - 0.5), 0.2)
    assert misplaced(x - 1e-6, 1 + 0 * x) < 1e-5  # A sliver at the end is no large difference.


def in_continuous_time(date=0.9, **more):
    """The state must have reached 0.8 by the date, at a speed of 1 at most."""
    given = {
        "feasible": lambda t, s, a: (t < date) | (s[0] >= 0.8),
        "actions": fq.Box([0], [1]),
        "delta": None,
    }
    return delivery(**given | more)


def test_a_deadline_under_continuous_control(tmp_path):
    sol = fq.solve(in_continuous_time(), 1e-2)
    sol.save(tmp_path / "delivery.fbq")
    for each, t in itertools.product((sol, fq.load(tmp_path / "delivery.fbq")), sol.times):
        speed = np.maximum(0.8 - S, 0) / (0.9 - t)
        wanted = np.where(speed <= 1, -(0.9 - t) * speed**2, -np.inf)
        assert_allclose(each.value(t, S), wanted, rtol=0, atol=sol.error)
    assert_allclose(sol.simulate(0.1, paths=2).states[:, -1], 0.8, atol=1e-2)


def test_an_edge_that_moves_by_less_than_a_first_cell_in_a_decision():
    given = in_continuous_time(delta=1 / 160)
    sol = fq.solve(given, 0.1, method="grid", covers="value", times=[0, 0.25, 0.5, 0.75])
    s = np.array([0.1501, 0.16, 0.3])
    assert_allclose(sol.value(0.25, s), -((0.8 - s) ** 2) / 0.65, rtol=0, atol=sol.error)


def test_an_unstable_plant_under_continuous_control():
    given = unstable_plant(None)
    sol, s = fq.solve(given, 1e-2), 4 * S - 2
    wanted = np.where(abs(s) <= 1, -(abs(s) ** 3) / 3, -np.inf)
    assert_allclose(sol.value(0, s), wanted, rtol=0, atol=sol.error)
    assert_allclose(fq.solve_fixed(given, sol.plan).value(0, s), wanted, rtol=0, atol=sol.error)


def first_delta(given):
    options = Options.checked(given, 1e-2, "grid", None, None, None, 0, checked_limits(*[None] * 4))
    sampler = Sampler(given, model_of(given))
    return ViableHalvingSolver(sampler, options, None, DeadEnd("Stuck.")).time_grid.decisions.delta


def test_under_continuous_control_each_date_is_a_decision_time():
    assert_allclose(first_delta(in_continuous_time(0.9)), 1 / 20)
    assert_allclose(first_delta(in_continuous_time(2 / 3)), 1 / 12)
    assert_allclose(first_delta(in_continuous_time(0.99)), 1 / 200)
    with pytest.raises(fq.ProblemError, match=r"Stuck\..* Give a delta"):
        first_delta(in_continuous_time(0.9001))


def test_under_continuous_control_no_step_skips_a_speed_limit():
    def limited(t, s, a):
        return (abs(s[0] - 0.4) > 0.01) | (a[0] < 0.1)

    def target(t, s, a):
        return (t < 0.75) | (abs(s[0] - 0.4) < 0.01)

    assert 0.005 < first_delta(in_continuous_time(feasible=limited)) <= 0.0101
    assert first_delta(in_continuous_time(feasible=target)) == 1 / 8

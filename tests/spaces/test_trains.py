"""`TensorTrain` keeps the promise all over the box, and says so when the rank will not stay low."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, linalg, stats

import fbsde_q as fq
from benchmarks import answers, cases, many_states
from fbsde_q._smooth import cross, peaks
from fbsde_q._smooth import train_solver as train
from fbsde_q._spaces.spline import Spline
from fbsde_q._spaces.train import Trains
from tests.helpers import problem


def solved(given, eps, **options):
    return fq.solve(given, eps, representation=fq.TensorTrain(), **{"method": "grid", **options})


def drawn(given, count=2000):
    return given.states._draw(np.random.default_rng(1), count, on_faces=0.4)


def even_space(n, nodes, tolerance):
    splines = (Spline.between(np.linspace(-1, 1, nodes), False),) * n
    box, weights = fq.Box([-1] * n, [1] * n), (np.ones(nodes),) * n
    return Trains(splines, box, weights, np.zeros((0, n + 1)), np.zeros((0, n)), tolerance, 40)


@pytest.mark.parametrize("periodic", [False, True])
def test_the_splines_are_scipys(periodic):
    edges = np.cumsum(np.random.default_rng(0).uniform(0.5, 1, 12)).astype(np.float32)
    spline, x = Spline.between(edges, periodic), np.linspace(edges[0], edges[-1], 99)
    y = np.resize(np.sin(edges[: spline.size]), len(edges))
    theirs = interpolate.make_interp_spline(edges, y, 5, bc_type="periodic" if periodic else None)
    for slope in (0, 1):
        ours = spline.reader(x, slope) @ spline.coefficients(y[: spline.size])
        assert_allclose(ours, theirs(x, slope), atol=1e-5)


def test_a_cross_finds_the_rank_from_few_values():
    space, calls = even_space(12, 15, 1e-6), []

    def function(s, a):
        calls.append(len(s))
        return np.cos(s.sum(axis=1, dtype=float)) + a * s[:, 0]

    found = cross.cross(function, space, 3, None, np.random.default_rng(0), noise=0)
    assert found.rank == 3
    assert sum(calls) < 20_000
    s, a = space.inside, np.arange(len(space.inside)) % 3
    assert abs(found(s, a) - function(s, a)).max() < 1e-5


def test_the_search_finds_a_peak_that_no_random_point_is_near():
    found = peaks.largest(lambda s, a: np.cos(9 * s + 1).sum(axis=1), even_space(20, 41, 0), 1)
    assert found == pytest.approx(20 * peaks.UNSAMPLED, rel=0.01)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "run"


@pytest.fixture(scope="module")
def warped(checkpoint):
    return solved(fq.gallery.warped_lq(3), 1e-2, method="dqn", checkpoint=checkpoint)


def test_one_solution_with_its_network(warped, checkpoint, tmp_path, monkeypatch):
    case = cases.lq(3, warped=True)
    assert case.true_error(warped) <= warped.error <= 1e-2
    assert warped.network.weights > 0
    assert len(warped.report.layers) == 10
    assert warped.report.operator_error < warped.report.memorised_error / 100

    s, step = drawn(case.problem, 20) * 0.9, 1e-4 * np.eye(3)
    slopes = [(case.answer.value(0, s + h) - case.answer.value(0, s - h)) / 2e-4 for h in step]
    assert_allclose(warped.gradient(0, s), np.transpose(slopes), atol=1e-2)
    assert_allclose(
        jax.grad(lambda s: warped.value(0, s).sum())(s), np.transpose(slopes), atol=1e-2
    )
    assert_allclose(jax.jit(warped.q)(0.5, s, 1.0), warped.q(0.5, s, 1.0), atol=1e-4)

    paths = warped.simulate(s[0], 4000, control_variate=True)
    assert abs(paths.mean - warped.value(0, s[0])) <= warped.error + 4 * paths.stderr
    assert len(warped.plot().axes) >= 2

    warped.save(tmp_path / "a.fbq")
    assert_allclose(fq.load(tmp_path / "a.fbq").policy(0.3, s), warped.policy(0.3, s), atol=1e-6)
    with pytest.raises(fq.ProblemError, match="TensorTrain"):
        fq.solve_fixed(case.problem, warped.plan)

    monkeypatch.setattr(train, "sweep_with_residuals", None)
    again = solved(case.problem, 1e-2, method="dqn", checkpoint=checkpoint)
    assert again.error == warped.error


def test_the_cosine_of_a_sum_of_six_states():
    given, value = many_states.cosine(6)
    sol, s = solved(given, 1e-2), drawn(given)
    assert max(abs(sol.value(t, s) - value(t, s)).max() for t in sol.times) <= sol.error <= 1e-2


def linear(**changes):
    """Four states, two actions, correlated noise, and a noise that an action scales."""
    drift = np.hstack([np.eye(4, k=1) - np.eye(4), np.eye(4)[:, 2:], np.zeros((4, 1))])
    noises = np.zeros((2, 4, 7))
    noises[0, :, -1], noises[1, 3, 5] = 0.2, 0.3

    def z(s, a):
        return jnp.hstack([s, a, 1])

    given = problem(
        drift=lambda t, s, a: drift @ z(s, a),
        diffusion=lambda t, s, a: (noises @ z(s, a)).T,
        reward=lambda t, s, a: -s @ s - a @ a,
        states=fq.Box([-1] * 4, [1] * 4),
        actions=fq.Box([-2] * 2, [2] * 2),
        **{"horizon": 1, "delta": 0.25, "discount": 1, **changes},
    )
    parts = (lambda t, x=x: x for x in (drift, noises, -np.diag([1.0] * 6 + [0])))
    return given, lambda over: answers.riccati(over, *parts, np.zeros((4, 4)))


def test_two_actions_and_correlated_noise():
    given, answer = linear()
    sol = solved(given, 2e-2)
    assert answers.true_error(sol, given, answer(given)) <= sol.error <= 2e-2


def test_an_infinite_horizon():
    given = problem(
        drift=lambda t, s, a: -s + jnp.array([0, 0, 0, a[0]]),
        diffusion=0.3 * np.eye(4),
        reward=lambda t, s, a: jnp.cos(s[:3].sum()) - s[3] ** 2 - a[0] ** 2,
        states=fq.Box([-1] * 4, [1] * 4),
        actions=fq.Box([-2], [2]),
        horizon=math.inf,
        delta=0.25,
        discount=0.1,
    )
    sol, s = solved(given, 2e-2), drawn(given)

    def waves(t):
        return np.cos(np.exp(-t) * s[:, :3].sum(1)) * np.exp(-0.1 * t + 0.0675 * np.expm1(-2 * t))

    last = problem(
        states=fq.Box([-1], [1]), actions=fq.Box([-2], [2]), horizon=150, delta=0.25, discount=0.1
    )
    parts = (
        lambda t, x=x: np.array(x) for x in ([[-1, 1, 0]], [[[0, 0, 0.3]]], -np.diag([1, 1, 0]))
    )
    value = answers.riccati(last, *parts, np.zeros((1, 1))).value(0, s[:, 3:])
    value += integrate.quad_vec(waves, 0, 200)[0]
    assert abs(sol.value(0, s) - value).max() <= sol.error <= 2e-2


@pytest.mark.slow
def test_continuous_control():
    given, coupling = (
        dataclasses.replace(fq.gallery.lq(4), delta=None),
        np.eye(4, k=1) - 0.5 * np.eye(4),
    )

    def riccati(t, flat):
        p = flat[:-1].reshape(4, 4)
        change = coupling.T @ p + p @ coupling + np.eye(4) - np.outer(p[-1], p[-1])
        return np.append(change, 0.09 * p.trace()) - 0.1 * flat

    *p, constant = integrate.solve_ivp(riccati, (0, 1), np.append(np.eye(4), 0), rtol=1e-9).y[:, -1]
    sol, s = solved(given, 2e-2, times=[0]), drawn(given)
    value = -np.einsum("pi,ij,pj->p", s, np.reshape(p, (4, 4)), s) - constant
    assert abs(sol.value(0, s) - value).max() <= sol.error <= 2e-2


def test_periodic_and_reflecting_faces_and_a_jump_in_time():
    given = problem(
        drift=lambda t, s, a: jnp.array([1.0, 0, 0]),
        diffusion=0.5 * np.eye(3),
        reward=lambda t, s, a: 1.0 * (t > 0.6),
        terminal=lambda s: jnp.cos(s).prod(),
        states=fq.Box([0, 0, 0], [2 * np.pi, np.pi, 1], ["periodic", "reflect", "open"]),
        delta=0.25,
    )
    sol, s = solved(given, 1e-3, times=[0.1]), drawn(given)
    value = 0.4 + np.cos(s + np.array([0.9, 0, 0])).prod(axis=1) * np.exp(-0.375 * 0.9)
    assert abs(sol.value(0.1, s) - value).max() <= sol.error <= 1e-3
    paths = sol.simulate([0, 0, 0], 2000, control_variate=True)
    assert abs(paths.mean - 0.4 - np.cos(1) * np.exp(-0.375)) <= 1e-2 + 4 * paths.stderr


def call(mean, deviation):
    return mean * stats.norm.cdf(mean / deviation) + deviation * stats.norm.pdf(mean / deviation)


TURN, CENTRE = np.array([[0, 3, 0], [-3, 0, 1], [0, -1, 0.5]]), np.linspace(-0.6, 0.4, 6)
# The states, the problem, a place where its error hides, and V at time 0 there.
AWKWARD = {
    "a prize past a corner": (
        3,
        {
            "diffusion": 0.7 * np.eye(3),
            "terminal": lambda s: 1e3 * jnp.maximum(s - 2, 0).prod() + s[0],
        },
        np.ones(3),
        1 + 1e3 * call(-1, 0.7) ** 3,
    ),
    "a bump": (
        6,
        {"terminal": lambda s: s @ s + jnp.exp(-50 * ((s - CENTRE) ** 2).sum())},
        CENTRE,
        1 + CENTRE @ CENTRE,
    ),
    "a kink that the drift carries": (
        2,
        {"drift": np.array([0.37, 0]), "terminal": lambda s: abs(s[0]) + s[1]},
        [-0.37, 0],
        0,
    ),
    "a rotation out of the nodes": (
        3,
        {"drift": lambda t, s, a: TURN @ s, "terminal": lambda s: s[0] ** 2},
        np.ones(3),
        linalg.expm(TURN)[0].sum() ** 2,
    ),
}


@pytest.mark.parametrize(("n", "given", "s", "value"), AWKWARD.values(), ids=list(AWKWARD))
def test_the_reported_error_is_true(n, given, s, value):
    sol = solved(problem(states=fq.Box([-1] * n, [1] * n), delta=0.5, **given), 1e-2)
    assert abs(sol.value(0, s) - value) <= sol.error


def test_a_rank_that_will_not_stay_low_is_refused_early():
    with pytest.raises(fq.ToleranceError, match=r"max_rank=50.*MeshFree") as caught:
        solved(fq.gallery.max_call(8), 0.1)
    assert caught.value.solution is None  # It did not even finish one sweep.

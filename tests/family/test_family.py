"""Families against closed forms, at members and states that the solver never saw."""

import math
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import fbsde_q as fq
from fbsde_q._bellman.splitting import Splitting
from fbsde_q._bellman.sweep import sweep
from fbsde_q._family import fitting, planner, targets
from fbsde_q._plan import scheme_of
from fbsde_q._problem.parametric import ParametricModel
from tests.helpers import problem

WAVES = fq.Box([0.2, 0.5], [0.8, 2], names=["noise", "cost"])
S = np.linspace(-3.1, 3.1, 41)
STORED = pathlib.Path(__file__).parents[1] / "files" / "format_2" / "family.fbq"


def waves(p):
    return problem(
        diffusion=p[0],
        reward=lambda t, s, a: p[1] * (a - 0.3) ** 2 + jnp.cos(s),
        states=fq.Box([-math.pi], [math.pi], "periodic"),
        actions=fq.Box([-1], [1]),
        delta=0.25,
        minimize=True,
    )


def waves_q(p, t, s, a):
    decay = p[..., 0] ** 2 / 2
    return 0.25 * p[..., 1] * (a - 0.3) ** 2 - jnp.cos(s) * jnp.expm1(-decay * (1 - t)) / decay


def members(box, count=200):
    return box._draw(np.random.default_rng(3), count, on_faces=0.3)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("family") / "checkpoint"


@pytest.fixture(scope="module")
def family(checkpoint):
    return fq.solve_family(waves, WAVES, 2e-2, checkpoint=checkpoint)


def test_piecewise_constant_control(family, checkpoint, tmp_path, monkeypatch, capsys):
    """One test, since each worker would train the fixture anew."""
    p, t = members(WAVES)[:, None, None], np.array([0, 0.25, 0.5, 0.75])[:, None]
    misses = [family.q(p, t, S, a) - waves_q(p, t, S, a) for a in (-1, 0.8)]
    misses.append(family.value(p, t, S) - waves_q(p, t, S, 0.3))
    assert np.abs(misses).max() <= family.error <= 2e-2
    assert_allclose(family.policy(p, 0, S), 0.3, atol=0.02)
    assert family.report.coverage > 0.97
    assert "noise=" in repr(family.report)

    one = jnp.array([0.5, 1.0])
    slopes = jax.jit(jax.vmap(jax.grad(family.q), (None, None, 0, None)))(one, 0.0, S[:3], 1.0)
    exact = jax.vmap(jax.grad(waves_q), (None, None, 0, None))(one, 0.0, S[:3], 1.0)
    assert_allclose(slopes, exact, atol=0.02)
    assert np.isnan(jax.jit(lambda x, p: x.value(p, 0, 0))(family, 2 * one))
    with pytest.raises(fq.DomainError, match=r"p=\[1, 2\] is outside"):
        family.value(2 * one, 0, 0)
    with pytest.raises(fq.DomainError, match="do not broadcast"):
        family.value(p[:2, 0, 0], 0, S)

    family.save(path := tmp_path / "family")
    for again in fq.load(path), fq.load(path, waves), pickle.loads(pickle.dumps(family)):
        assert_allclose(again.value(p, t, S), family.value(p, t, S), atol=1e-6)
        assert again.error == family.error
    with pytest.raises(fq.StorageError, match="differs in: diffusion"):
        fq.load(path, lambda p: waves(p * jnp.array([1.01, 1])))

    for module, stage in (planner, "best_level"), (targets, "_targets"), (fitting, "_residuals"):
        monkeypatch.setattr(module, stage, None)
    resumed = fq.solve_family(waves, WAVES, 2e-2, checkpoint=checkpoint, progress=True)
    assert np.array_equal(resumed.value(p, t, S), family.value(p, t, S))
    assert "training on" in capsys.readouterr().err


def test_a_stored_family_answers_for_good():
    stored, p = fq.load(STORED), members(WAVES)[:, None]
    assert np.abs(stored.q(p, 0.25, S, 0.8) - waves_q(p, 0.25, S, 0.8)).max() <= stored.error < 2e-2


def test_a_perpetual_put_whose_strike_moves():
    def put(p):
        return problem(
            drift=lambda t, s, a: 0.05 * s,
            diffusion=lambda t, s, a: p[0] * s,
            stopping=lambda t, s: jnp.maximum(p[1] - s, 0),
            states=fq.Box([0.5], [1.5]),
            horizon=math.inf,
            delta=None,
            discount=0.05,
        )

    family = fq.solve_family(put, box := fq.Box([0.2, 0.9], [0.4, 1.1]), 2e-3)
    p, s = members(box)[:, None], np.linspace(0.5, 1.5, 101)
    power, strike = 0.1 / p[..., 0] ** 2, p[..., 1]
    edge = strike * power / (1 + power)
    exact = np.where(s < edge, strike - s, (strike - edge) * (s / edge) ** -power)
    assert np.abs(family.value(p, 0, s) - exact).max() <= family.error <= 2e-3


def test_a_domain_whose_edge_moves():
    def leaving(p):
        return problem(
            diffusion=p[1],
            reward=lambda t, s, a: jnp.cos(s),
            domain=lambda s: p[0] - abs(s),
            horizon=math.inf,
            delta=None,
        )

    family = fq.solve_family(leaving, box := fq.Box([0.4, 0.8], [0.9, 1.2]), 2e-3)
    p, s = members(box)[:, None], np.linspace(-1, 1, 201)
    exact = 2 * np.maximum(np.cos(s) - np.cos(p[..., 0]), 0) / p[..., 1] ** 2
    assert np.abs(family.value(p, 0, s) - exact).max() <= family.error <= 2e-3


def test_a_long_run_average_and_the_slope_of_its_policy():
    def regulator(p):
        return problem(
            drift=lambda t, s, a: a,
            diffusion=0.5,
            reward=lambda t, s, a: p[0] * s**2 + a**2,
            actions=fq.Box([-math.inf], [math.inf]),
            horizon=math.inf,
            delta=None,
            average=True,
            minimize=True,
        )

    family = fq.solve_family(regulator, fq.Box([1], [4]), 1e-2)
    p, s = np.linspace(1, 4, 31)[:, None], np.linspace(-1, 1, 41)
    misses = family.value(p[:, None], 0, s) - p**0.5 * (s**2 - 1), family.gain(p) - p.T**0.5 / 4
    assert max(np.abs(x).max() for x in misses) <= family.error <= 1e-2
    slope = jax.grad(lambda p: family.policy(p, 0, 0.8)[0])(2.25)
    assert slope == pytest.approx(-0.8 / 3, rel=0.1)


def chain(p):
    return problem(
        states=fq.Discrete([0, 1]),
        reward=lambda t, s, a: s,
        jumps=[
            fq.Switching(0, [[-p[0], p[0]], [1, -1]]),
            fq.Jump(
                1, lambda t, s, a, z: s, lambda t, s, a, z: z, ([0, 1], [1 - p[0] / 4, p[0] / 4])
            ),
        ],
        delta=None,
        discount=p[0] / 10,
    )


def test_rates_marks_and_a_discount_that_depend_on_the_parameter():
    def exact(p):
        matrix = [[-1.1 * p, p, p / 4], [1, -1 - p / 10, 1 + p / 4], [0, 0, 0]]
        return linalg.expm(np.array(matrix))[:2, 2]

    family, p = fq.solve_family(chain, fq.Box([0.5], [3]), 1e-2, times=[0]), np.linspace(0.5, 3, 26)
    misses = family.value(p[:, None, None], 0, [0, 1]) - np.array([*map(exact, p)])
    assert np.abs(misses).max() <= family.error <= 1e-2


def test_a_miss_carries_the_best_family():
    def stepped(p):
        return problem(reward=1.0 * (p[0] > 0.3), states=fq.Discrete([0, 1]), delta=0.25)

    with pytest.raises(fq.ToleranceError, match="max_memory") as caught:
        fq.solve_family(stepped, fq.Box([0], [1]), 1e-3, max_memory=84_000)
    best = caught.value.solution
    assert not best.converged
    assert abs(best.value(0.9, 0, 0) - 1) <= best.error
    assert best.error > 0.1  # No network has a jump, wherever its members fall.


def test_a_member_that_cannot_be_solved_is_named():
    with pytest.raises(fq.ProblemError, match=r"member shift=0 cannot be solved. reward is NaN"):
        fq.solve_family(
            lambda p: problem(
                reward=lambda t, s, a: jnp.log(p[0] + s), states=fq.Discrete([-0.2, 1])
            ),
            fq.Box([0], [1], names="shift"),
            1e-2,
        )


@pytest.mark.parametrize(
    ("make", "box", "options", "message"),
    [
        (waves, [[0, 1], [0, 1]], {}, "must be a finite Box"),
        (waves, fq.Box([0] * 9, [1] * 9), {}, "the limit is 8"),
        (waves, WAVES, {"method": "grid"}, "use solve_fixed"),
        (waves, WAVES, {"time": [0]}, "Did you mean 'times'"),
        (waves(np.ones(2)), WAVES, {}, "make must be a function"),
        (lambda p: None, WAVES, {}, "must return a Problem"),
        (lambda p: problem(horizon=p[0]), WAVES, {}, "rescale the state, the time"),
        (lambda p: problem(reward=math.exp(p[0])), WAVES, {}, "write it with jax.numpy"),
        (lambda p: problem(reward=p[0] + p[2]), WAVES, {}, "index that is out of range"),
    ],
)
def test_bad_arguments(make, box, options, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve_family(make, box, 1e-2, **options)


def test_the_model_of_a_family_sweeps_as_its_member_does():
    p = jnp.array([0.5, 1.0])
    scheme = scheme_of(fq.Plan.uniform(waves(p), 32))
    table = jax.jit(lambda model: sweep(Splitting(), model.at(p), scheme))
    found = table(ParametricModel.of(waves, WAVES))
    s, a = scheme.mesh.space.nodes[0][:, None], scheme.mesh.actions.nodes[:, 0]
    assert_allclose(-found[0], waves_q(p, 0, s, a), atol=2e-3)

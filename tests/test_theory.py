import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q import theory
from tests.helpers import problem

WAVY = problem(
    drift=lambda t, s, a: jnp.sin(2 * s) + a,
    diffusion=lambda t, s, a: 0.5 + 0.25 * jnp.cos(s),
    reward=lambda t, s, a: 3 * t + jnp.sin(s),
    terminal=lambda s: 4 * jnp.abs(jnp.sin(s / 2)),
    states=fq.Box([-np.pi], [np.pi], "periodic"),
    actions=fq.Discrete([-1, 1]),
    discount=0.5,
)


def test_sampled_constants():
    found = dataclasses.astuple(theory.constants(WAVY))
    np.testing.assert_allclose(found, [2, 0.25, 3, 2, 2, 0.75, 4, 4], rtol=5e-3)


def test_the_iterates_keep_within_their_bounds():
    plan, constants = fq.Plan.uniform(WAVY, 128, decoder="linear"), theory.constants(WAVY)
    iterates = np.array([*fq.Bellman(WAVY, plan).iterates(10)])
    assert np.abs(iterates).max() <= theory.value_bound(WAVY, constants)
    slopes = np.abs(np.diff(iterates, axis=2)).max(axis=(1, 2, 3)) / (2 * np.pi / 128)
    bounds = theory.lipschitz_iterates(WAVY, constants)
    assert (slopes <= bounds).all()
    assert bounds[1] < 2 * slopes[1]
    assert (theory.lipschitz_layers(WAVY, constants, 0)[1:] > bounds[1:]).all()


def test_the_value_bound_is_attained():
    steady = problem(reward=1, terminal=2, discount=0.1)
    fading = problem(terminal=2, discount=3)
    bounds = [theory.value_bound(x, theory.constants(x)) for x in (steady, fading)]
    assert bounds == pytest.approx([10 - 8 * np.exp(-0.1), 2])


def test_depth():
    long = problem(horizon=1000, delta=0.01, discount=0.05)
    assert theory.depth(long, 1e-3, 1) == 15_203
    assert theory.contraction(long) ** 15_202 <= 1e-3 / 2
    assert theory.depth(problem(), 1e-3, 1) == 10
    assert theory.depth(long, 2, 1) == 1


@pytest.mark.parametrize("given", [WAVY, problem()])
def test_layers_within_their_budget_use_half_of_eps(given):
    defects = [theory.layer_budget(given, 0.01)] * 10
    assert theory.accumulated_error(given, defects)[-1] == pytest.approx(0.005)


def test_sizes():
    assert theory.grid_size(fq.gallery.pendulum(), 1e-2, smoothness=2) == pytest.approx(1e4)
    assert theory.output_lipschitz(101, 0.5, 100) == 5050

"""With a delta, the error is true where V is rough at a face of the box, or because of one."""

import jax.numpy as jnp
import pytest

import fbsde_q as fq
from benchmarks import faces
from tests.helpers import problem

SEEDS = {
    "a kink beside a reflecting face": 9,
    "a step beside a reflecting face": 144,
    "a power that stays in the first cell": 172,
    "a power whose error is far below eps": 124,
    "a kink that is born in wide cells": 35,
    "a kink in a short last step": 218,
}


@pytest.mark.parametrize("seed", SEEDS.values(), ids=SEEDS)
def test_the_reported_error_is_true(seed):
    outcome = faces.outcome(seed)
    assert min(outcome.ratio, outcome.local_ratio) >= 1


def test_the_chance_that_a_queue_is_not_nearly_empty():
    """Four million exact draws agree with this value to 1e-4."""
    given = problem(
        drift=-0.98,
        diffusion=0.75,
        terminal=lambda s: s[0] > 0.053,
        states=fq.Box([0], [2], [("reflect", "open")]),
        delta=1,
    )
    sol = fq.solve(given, 0.086, method="grid")
    assert abs(sol.value(0, [0.0]) - 0.8256) <= sol.error


def test_a_volatility_swap_whose_error_is_the_same_at_twice_the_sub_steps():
    """From 6 to 12 sub-steps it is 1e-3. The value is a moment of the noncentral chi-square."""
    given = problem(
        drift=lambda t, s, a: 0.01 - s,
        diffusion=lambda t, s, a: 0.3 * jnp.sqrt(s),
        terminal=jnp.sqrt,
        states=fq.Box([0], [0.2]),
        delta=1,
    )
    sol = fq.solve(given, 2e-3, method="grid")
    assert abs(sol.value(0, [0.000914]) - 0.053298) <= sol.error

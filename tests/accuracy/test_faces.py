"""With a delta, the error is true where V is rough at a face of the box, or because of one."""

import jax.numpy as jnp
import pytest

import fbsde_q as fq
from benchmarks import faces
from tests.helpers import problem

SEEDS = {
    "a kink beside a reflecting face": (faces.queue, 9),
    "a step beside a reflecting face": (faces.queue, 144),
    "a power that stays in the first cell": (faces.power_at_zero, 172),
    "a power whose error is far below eps": (faces.power_at_zero, 124),
    "a kink that is born in wide cells": (faces.drained, 35),
    "a kink in a short last step": (faces.drained, 218),
}


@pytest.mark.parametrize(("kind", "seed"), SEEDS.values(), ids=SEEDS)
def test_the_reported_error_is_true(kind, seed):
    outcome = faces.outcome.func([kind], seed)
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


def test_a_first_passage_whose_error_peaks_between_two_counts_of_sub_steps():
    """At 5 and at 10 sub-steps it is 2.8e-3. The value is that of the inverse Gaussian law."""
    states = fq.Box([0], [1], [("absorb", "open")])
    given = problem(
        drift=-1.0, diffusion=0.25, exit_value=1.0, states=states, horizon=5, delta=1.25
    )
    sol = fq.solve(given, 0.05, method="grid")
    assert abs(sol.value(3.75, [1.0]) - 0.847183) <= sol.error_at(3.75, [1.0]) <= sol.error


def test_a_call_on_a_variance_whose_error_has_just_changed_its_sign():
    """From 19 to 38 sub-steps it only falls from 3.4e-5 to 2.5e-5."""
    given = problem(
        drift=lambda t, s, a: 4 * (0.04 - s),
        diffusion=lambda t, s, a: 0.7 * jnp.sqrt(s),
        terminal=lambda s: jnp.maximum(s[0] - 0.04, 0),
        states=fq.Box([0], [0.15]),
        delta=1,
    )
    sol = fq.solve(given, 1e-4, method="grid")
    assert abs(sol.value(0, [0.0]) - 0.0169349) <= sol.error

"""With no discount, staying where nothing costs anything may be better than ending."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq

S = np.linspace(-1, 1, 401)


def steered(**more):
    given = {
        "drift": lambda t, s, a: a,
        "reward": lambda t, s, a: jnp.maximum(abs(s[0]) - 0.3, 0),
        "actions": fq.Discrete([-1, 0, 1]),
        "horizon": math.inf,
        "delta": None,
        "minimize": True,
    }
    return fq.Problem(**given | more)


@pytest.mark.parametrize(
    "actions", [fq.Discrete([-1, 0, 1]), fq.Discrete([-1, 1]), fq.Box([-1], [1])]
)
def test_a_free_zone_is_better_than_stopping(actions):
    sol = fq.solve(
        steered(stopping=0.2, states=fq.Box([-1], [1], "reflect"), actions=actions), 3e-2
    )
    exact = np.minimum(np.maximum(abs(S) - 0.3, 0) ** 2 / 2, 0.2)
    assert abs(sol.value(0, S[:, None]) - exact).max() <= sol.error


@pytest.mark.parametrize("actions", [fq.Discrete([-1, 0, 1]), fq.Box([-1], [1.7])])
def test_doing_nothing_is_better_than_an_exit(actions):
    ends = {"exit_value": 1.0, "states": fq.Box([-1], [1], "absorb")}
    sol = fq.solve(steered(reward=lambda t, s, a: a @ a, actions=actions, **ends), 1e-2)
    assert abs(sol.value(0, [[-0.9999], [-0.99], [0.0], [0.999]])).max() <= sol.error


def test_a_process_at_rest_stops_for_a_gain():
    box = fq.Box([-1], [1], "reflect")
    sol = fq.solve(
        fq.Problem(stopping=lambda t, s: s[0], states=box, horizon=math.inf, delta=None), 1e-2
    )
    assert abs(sol.value(0, S[:, None]) - np.maximum(S, 0)).max() <= sol.error


@pytest.mark.parametrize("actions", [fq.Discrete([-1, 1]), fq.Box([-1], [1])])
def test_moving_for_free_earns_the_best_payoff(actions):
    given = {
        "stopping": lambda t, s: jnp.cos(3 * s[0] - 0.5),
        "states": fq.Box([-1], [1], "reflect"),
    }
    sol = fq.solve(steered(reward=0.0, actions=actions, minimize=False, **given), 0.1)
    assert abs(sol.value(0, S[:, None]) - 1).max() <= sol.error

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


def regulator(target, **more):
    given = {
        "reward": lambda t, s, a: (s[0] - target) ** 2 + a @ a,
        "actions": fq.Box([-2], [2]),
        "states": fq.Box([-1], [1], "reflect"),
    }
    return steered(**given | more)


@pytest.mark.parametrize("discount", [0.1, 0.02, 0.003])
def test_the_error_covers_a_best_place_to_rest_between_the_nodes(discount):
    riccati = math.sqrt(1 + discount**2 / 4) - discount / 2
    for target in np.random.default_rng(0).uniform(-0.6, 0.6, 12).tolist():
        sol = fq.solve(regulator(target, discount=discount), 1e-3)
        assert abs(sol.value(0, S[:, None]) - riccati * (S - target) ** 2).max() <= sol.error


SINK = {"drift": lambda t, s, a: 0.137 - s, "actions": fq.Discrete([0])}
SETTLING = {
    "regulator": ({}, lambda s: s**2),
    "sink": (SINK, lambda s: s**2 / 2),
    "sink, with a delta": (
        SINK | {"delta": 0.1, "reward": lambda t, s, a: abs(s[0] - 0.137)},
        abs,
    ),
    "gains and costs": (
        SINK | {"reward": lambda t, s, a: (s[0] - 0.137) * (s[0] + 0.863)},
        lambda s: s + s**2 / 2,
    ),
    "jumps": (
        SINK | {"drift": 0.0, "jumps": fq.Jump(1.0, lambda t, s, a: (s + 0.137) / 2)},
        lambda s: s**2 / 0.75,
    ),
}


@pytest.mark.parametrize("name", SETTLING)
def test_a_path_that_settles_between_the_nodes_is_not_taken_to_pay_for_ever(name):
    more, exact = SETTLING[name]
    with pytest.raises(
        fq.ToleranceError, match=r"s=\[0\.\d+\] .* for ever at little or no cost"
    ) as caught:
        fq.solve(regulator(0.137, stopping=3.0, **more), 1e-2, method="grid")
    sol = caught.value.solution
    assert abs(sol.value(0, S[:, None]) - exact(S - 0.137)).max() <= sol.error


def test_a_free_state_outside_the_box_counts_too():
    problem = regulator(-3.0, stopping=30.0, states=fq.Box([-1], [1]), actions=fq.Box([-5], [5]))
    sol = fq.solve(problem, 1e-2, throw=False)
    assert abs(sol.value(0, S[:, None]) - (S + 3) ** 2).max() <= sol.error


@pytest.mark.parametrize(
    "more",
    [
        {"reward": lambda t, s, a: s @ s + a @ a + 1e-4},
        {"diffusion": 0.01},
        {"drift": lambda t, s, a: a + 3, "states": fq.Box([-1], [1], "periodic")},
    ],
    ids=["a small cost", "weak noise", "no way to stay"],
)
def test_a_process_that_cannot_go_on_for_free_still_stops(more):
    sol = fq.solve(regulator(0.0, stopping=0.5, **more), 1e-2)
    assert abs(sol.value(0, S[:, None]) - 0.5).max() <= sol.error


def endless(**given):
    return fq.Problem(horizon=math.inf, delta=None, **given)


DISC = np.random.default_rng(0).uniform(-0.5, 0.5, (200, 2))
CIRCLING = {"drift": lambda t, s, a: jnp.array([s[1], -s[0]])}
NEVER_PAID = {
    "a root of the noise": (
        {"diffusion": lambda t, s, a: (s - 0.137) * (1 - s), "states": fq.Box([-1], [1], "absorb")}
        | {"exit_value": lambda t, s: 1.0 * (s[0] < 0)},
        S[S > 0.137, None],
        lambda s: 0,
    ),
    "circles and exits": (
        CIRCLING | {"exit_value": 1.0, "states": fq.Box([-1, -1], [1, 1], "absorb")},
        DISC,
        lambda s: 0,
    ),
    "circles and stopping": (
        CIRCLING | {"stopping": lambda t, s: s @ s, "states": fq.Box([-1, -1], [1, 1], "reflect")},
        DISC,
        lambda s: (s**2).sum(axis=1),
    ),
}


@pytest.mark.parametrize("name", NEVER_PAID)
def test_an_end_that_only_a_grid_reaches_is_in_the_error(name):
    given, s, exact = NEVER_PAID[name]
    with pytest.raises(fq.ToleranceError, match="do not end, though on a grid they do") as caught:
        fq.solve(endless(**given), 3e-2)
    sol = caught.value.solution
    assert abs(sol.value(0, s) - exact(s)).max() <= sol.error


@pytest.mark.parametrize(
    ("given", "exact"),
    [
        ({"diffusion": lambda t, s, a: s * (1 - s)}, lambda s: s),
        ({"drift": lambda t, s, a: a, "actions": fq.Box([-1], [1])}, np.ones_like),
    ],
    ids=["tends to a face", "all actions tie"],
)
def test_a_process_that_can_end_for_free_is_paid(given, exact):
    ends = {"exit_value": lambda t, s: s[0], "states": fq.Box([0], [1], "absorb")}
    sol, s = fq.solve(endless(**given, **ends), 1e-2), np.linspace(0.05, 0.95, 50)
    assert abs(sol.value(0, s[:, None]) - exact(s)).max() <= sol.error

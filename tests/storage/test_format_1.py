"""Files of format 1, which every release must open. Never write them anew: migrate."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from tests.helpers import problem

FOLDER = pathlib.Path(__file__).with_name("format_1")
COMMON = {
    "drift": lambda t, s, a: a - s,
    "diffusion": lambda t, s, a: 0.3 + 0.1 * jnp.sin(s),
    "reward": lambda t, s, a: s**2 + a**2,
    "terminal": lambda s: jnp.cos(s),
    "actions": fq.Discrete([-0.5, 0.5]),
    "delta": 0.5,
    "minimize": True,
}
PROBLEMS = {
    "network": COMMON | {"states": fq.Box([-1], [1], [("absorb", "reflect")], names="x")},
    "continuous": COMMON | {"delta": None, "actions": fq.Box([-1], [1])},
    "chebyshev": COMMON,
    "sparse": COMMON | {"stopping": 1.3},
    "mesh-free": COMMON,
}
NEED_FUNCTIONS = "sparse", "mesh-free"
S = np.linspace(-0.9, 1, 5)


def answers(sol):
    found = {"q": sol.q(0, S, 0.5), "value": sol.value(0.5, S), "policy": sol.policy(0, S)[:, 0]}
    return {name: x.tolist() for name, x in found.items()} | {"error": sol.error}


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_answers_as_when_it_was_saved(name):
    expected, file = json.loads((FOLDER / "answers.json").read_text())[name], FOLDER / f"{name}.fbq"
    given = problem(**PROBLEMS[name])
    # A later JAX may be unable to read the functions that stopping and MeshFree need.
    for sol in fq.load(file, given), fq.load(file, given if name in NEED_FUNCTIONS else None):
        assert sol.converged
        for key, found in answers(sol).items():
            assert found == pytest.approx(expected[key], abs=1e-4)
    if sol.network is not None:
        again = fq.solve_fixed(given, sol.plan, sol.network)
        assert again.value(0.5, S).tolist() == pytest.approx(expected["value"], abs=1e-4)

"""What the tests of sharding compare."""

from unittest import mock

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q import _batching
from tests.helpers import problem, states


def swing():
    return fq.Problem(
        drift=lambda t, s, a: jnp.array([s[1], a[0] - jnp.sin(s[0] + t)]),
        diffusion=lambda t, s, a: jnp.array([[0.0], [0.4 + 0.1 * jnp.cos(s[0])]]),
        reward=lambda t, s, a: jnp.cos(s[0]) - a[0] ** 2,
        terminal=lambda s: jnp.sin(s[0] + s[1]),
        states=fq.Box([-np.pi, -1], [np.pi, 1], ["periodic", "open"]),
        actions=fq.Box([-1], [1]),
        horizon=0.3,
        delta=0.1,
    )


def answers(devices):
    plan = fq.Plan.uniform(swing(), [30, 10], padding=4, quadrature=3)
    fixed = fq.solve_fixed(swing(), plan, devices=devices)
    push = problem(
        drift=lambda t, s, a: a - jnp.sin(s),
        terminal=jnp.cos,
        actions=fq.Discrete([-1, 1]),
        delta=0.5,
    )
    solved, table = fq.solve(push, 0.1, devices=devices), fixed._table.values
    return {
        "share": table.addressable_shards[0].data.size / table.size,
        "fixed": np.asarray(fixed.value(0, states(swing(), 200))).tolist(),
        "solved": np.asarray(solved.value(0, states(push, 200))).tolist(),
        "error": solved.error,
    }


def on_paths(devices):
    shares, mapped = set(), _batching._map_batch

    def is_relevant(tree, leaves, rows):
        if len(rows) == 3 and rows[2].ndim == 3:  # States, actions and noise.
            shares.add(rows[0].addressable_shards[0].data.size / rows[0].size)
        return mapped(tree, leaves, rows)

    with mock.patch.object(_batching, "_map_batch", is_relevant):
        given = problem(diffusion=1, terminal=jnp.cos, delta=0.5)
        sol = fq.solve(given, 0.02, representation=fq.MeshFree(0), devices=devices)
    return {"shares": list(shares), "value": float(sol.value(0, 0)), "error": sol.error}

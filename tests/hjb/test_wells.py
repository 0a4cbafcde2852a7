"""The mean time to leave a deep well, where each small residual adds up over a very long life."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import fbsde_q as fq


def exit_time(depth, x):
    """Solve V'' / 2 - depth x V' = -1, with V = 0 at both ends of [-1, 1]."""

    def fall(y):
        return math.sqrt(math.pi / depth) * math.exp(depth * y**2) * special.erf(depth**0.5 * y)

    return np.array([integrate.quad(fall, abs(y), 1)[0] for y in x])


@pytest.mark.parametrize(
    ("states", "depth", "share"),
    [(1, 16.0, 0.3), (1, 17.0, 0.15), (1, 22.0, 0.01), (2, 12.0, 0.15), (3, 4.0, 0.1)],
)
def test_the_exit_time_is_within_its_error(states, depth, share):
    box = fq.Box([-1] * states, [1] * states, ["absorb", "reflect", "reflect"][:states])
    problem = fq.Problem(
        drift=lambda t, s, a: -depth * s * jnp.array([1, 0.1, 0.1][:states]),
        diffusion=np.eye(states),
        reward=1.0,
        states=box,
        horizon=math.inf,
        delta=None,
    )
    s = np.random.default_rng(0).uniform(-1, 1, (50, states))
    exact = exit_time(depth, s[:, 0])
    sol = fq.solve(problem, share * exact.max())
    assert abs(sol.value(0, s) - exact).max() <= sol.error / 1.2

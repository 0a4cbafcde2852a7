"""The search over a box of actions, on arrays."""

import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q._hjb.maximise import Search
from fbsde_q._problem.choices import Choices


def test_it_reaches_the_tip_of_a_thin_wedge(float64):
    angle, opening, tip, slope = (
        np.random.default_rng(0).uniform([0, 0.02, 0.2, -1], [2 * np.pi, 0.1, 0.9, 1], (500, 4)).T
    )

    def rotated(a):
        cos, sin = np.cos(angle), np.sin(angle)
        return cos * a[0] + sin * a[1], cos * a[1] - sin * a[0]

    def is_feasible(a):
        along, across = rotated(a)
        return along + abs(across) / opening <= tip

    def gain(a):
        along, across = rotated(a)
        return jnp.where(is_feasible(a), along + slope * across, -jnp.inf)

    choices = jax.device_put(Choices.of(fq.Box([-1, -1], [1, 1])))
    search = Search(choices, gain, is_feasible, tip.shape, 1e-7)
    found = jax.jit(lambda: search(search.start(), 1, search.anchor(), lambda value: 1e-6))()
    along, across = rotated(found.actions)
    np.testing.assert_allclose(along + slope * across, tip, atol=1e-4)

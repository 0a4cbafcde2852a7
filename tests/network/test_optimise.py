import jax.numpy as jnp
import numpy as np

from fbsde_q._devices import Layout
from fbsde_q._network.optimise import descend


def rosenbrock(x, scale):
    return jnp.stack([scale * (x[1] - x[0] ** 2), 1 - x[0], 0.1])


def descended(start, steps, scale=10.0):
    return descend(rosenbrock, jnp.array(start), jnp.array(scale), np.array(steps), Layout())


def test_it_follows_a_curved_valley_and_ends_when_it_stalls():
    np.testing.assert_allclose(descended([-1.2, 1.0], 10**9), [1, 1], atol=1e-3)


def test_the_start_is_kept_with_no_steps_or_no_finite_loss():
    for steps, scale in (0, 10.0), (100, np.nan):
        np.testing.assert_array_equal(descended([-1.0, 2.0], steps, scale), [-1, 2])

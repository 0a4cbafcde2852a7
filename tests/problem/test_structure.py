import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._problem.model import model_of
from tests.helpers import problem

CUBE = fq.Box([0] * 3, [1] * 3)


def test_the_pendulums_noise_moves_one_axis_and_reads_nothing():
    drift, noise = model_of(fq.gallery.pendulum()).parts
    assert (noise.moves, noise.reads, noise.reads_action) == ((1,), (), False)
    assert (drift.moves, drift.reads_action, drift.reads_time) == ((0, 1), True, False)


@pytest.mark.parametrize(
    "diffusion",
    [
        lambda t, s, a: jnp.diag(s * a[0]),
        lambda t, s, a: jnp.zeros((3, 2)).at[2, 1].set(s[0]).at[0, 0].add(t),
        lambda t, s, a: jnp.where(t > 0.99, 1.0, 0.0) * jnp.eye(3),
        lambda t, s, a: np.tril(np.ones((3, 3))) @ jnp.diag(jnp.cos(0 * s) + s[::-1]),
        lambda t, s, a: jnp.sort(s)[:, None],
        lambda t, s, a: s[jnp.argmax(s)] * jnp.eye(3, 1),
        lambda t, s, a: jax.lax.cond(a[0] > 0.5, jnp.diag, lambda s: jnp.eye(3), s),
    ],
)
def test_no_dependence_is_missed(diffusion):
    parts = model_of(problem(states=CUBE, diffusion=diffusion)).noise_parts
    by_column, rng = {part.column: part for part in parts}, np.random.default_rng(0)
    for _ in range(8):
        x, other = rng.random((2, 5))
        x[0], other[0] = 1, 0.5
        sigma = np.asarray(diffusion(x[0], jnp.asarray(x[1:4]), x[4:]))
        for row, column in np.argwhere(sigma):
            assert row in by_column[column].moves
        for k in range(5):
            y = np.where(np.arange(5) == k, other, x)
            changed = (diffusion(y[0], jnp.asarray(y[1:4]), y[4:]) != sigma).any(axis=0)
            for part in (by_column[column] for column in np.flatnonzero(changed)):
                assert [part.reads_time, *(i in part.reads for i in range(3)), part.reads_action][k]

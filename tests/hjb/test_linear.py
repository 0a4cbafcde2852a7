"""The linear solvers, against dense elimination."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fbsde_q._hjb.linear import bicgstab, tridiagonal


def bands(*shape):
    lower, upper, b = np.random.default_rng(0).random((3, *shape), np.float32)
    lower[0] = upper[-1] = 0
    return -lower, lower + upper + 0.1, -upper, b


def dense(lower, own, upper):
    return np.diag(lower[1:], -1) + np.diag(own) + np.diag(upper[:-1], 1)


@pytest.mark.parametrize(("backend", "rows"), [("cpu", 40), ("gpu", 1), ("gpu", 2), ("gpu", 41)])
def test_tridiagonal_systems_are_solved_side_by_side(backend, rows, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    *matrices, b = bands(rows, 3)
    found = jax.jit(lambda: tridiagonal(*map(jnp.asarray, matrices))(jnp.asarray(b)))()
    for k in range(3):
        matrix = dense(*(x[:, k] for x in matrices))
        assert_allclose(found[:, k], np.linalg.solve(matrix, b[:, k]), rtol=1e-4)


@pytest.mark.parametrize("scale", [0, 1e-15, 1, 1e25])
def test_bicgstab_brings_each_residual_within_its_tolerance(scale):
    *matrix, b = bands(60)
    matrix, b, tolerance = dense(*matrix), scale * b, (scale or 1) * np.geomspace(1e-3, 1e-2, 60)
    x = bicgstab(jnp.asarray(matrix).dot, lambda r: r, jnp.asarray(b), jnp.asarray(tolerance), 0)
    assert (abs(matrix @ np.asarray(x) - b) <= 1.1 * tolerance).all()

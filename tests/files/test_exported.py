"""Functions that no program holds go through `jax.export`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from fbsde_q._io.exported import Exported
from fbsde_q._problem.tracing import trace


def linear_algebra(s):
    matrix = jnp.diag(jnp.array([1.0, 2])) + jnp.outer(s, s)
    factors = jnp.linalg.solve(matrix, s), jnp.linalg.cholesky(matrix), jnp.linalg.eigvalsh(matrix)
    return sum(x.sum() for x in factors) + jax.random.normal(jax.random.key(0))


def test_two_threads_change_no_setting_and_store_no_path(monkeypatch):
    def meeting(*arguments, **options):
        both.wait(60)
        seen.append(dict(jax.config.values))
        return original(*arguments, **options)

    both, seen, original = threading.Barrier(2), [], export.export
    functions, before = (
        [trace(f, ((2,),)) for f in (linear_algebra, jnp.sum)],
        dict(jax.config.values),
    )
    monkeypatch.setattr(export, "export", meeting)
    with ThreadPoolExecutor(2) as pool:
        stored = list(pool.map(lambda f: Exported.of("domain", f, None), functions))
    assert [*seen, jax.config.values] == [before] * 3
    assert not any(b".py" in x.code for x in stored)
    s = jnp.array([0.3, -0.4])
    np.testing.assert_allclose(jax.jit(stored[0].__call__)(s), jax.jit(linear_algebra)(s), 1e-5)


def test_a_save_writes_no_code_that_a_load_would_refuse():
    large = trace(lambda s: jnp.sort(s * jnp.ones(10**7))[0], ((1,),))
    with pytest.warns(UserWarning, match="cannot be stored.*numbers at one point"):
        assert not Exported.of("domain", large, None).code

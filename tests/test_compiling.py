"""Compiled code is kept while it is in use, and freed afterwards."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

from fbsde_q import _compiling
from fbsde_q._batching import map_rows
from fbsde_q._compiling import filter_jit, jit
from fbsde_q._problem.tracing import trace
from tests.helpers import compilations

X = np.full(3, 0.5, "f")


def power(k):
    """Each integer exponent gives another jaxpr."""
    return trace(lambda x: x**k, ((),))


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(_compiling, "_caches", weakref.WeakSet())
    monkeypatch.setattr(_compiling, "_ROOM", 5 * _compiling._LEAST_SIZE)


def test_many_problems_leave_few_programs(little_room):
    apply, shared, users_own = jit(lambda f, x: f(x[0])), jit(jnp.sin), jax.jit(lambda x: x + 1)
    shared(X), users_own(X)
    often, once = power(2), power(13)
    apply(once, X)
    first = weakref.ref(once.code)
    del once
    gc.collect()
    before = len(get_backend().live_executables())
    with compilations() as compiled:
        for k in range(3, 13):
            assert [float(apply(f, X)) for f in (often, power(k))] == [0.25, 0.5**k]
        shared(X), users_own(X)
    assert len(compiled) == 11
    assert len(get_backend().live_executables()) - before <= 4
    assert first() is None
    assert apply(power(3), X) == 0.125


def test_a_user_s_code_is_seen_in_a_static_argument():
    function = power(2)
    assert map_rows(function, X) == pytest.approx(X**2)
    programs = (x for cache in _compiling._caches for x in cache.programs.values())
    assert max(programs, key=lambda x: x.last_use).has_users_code


def test_what_is_no_array_passes_through_filter_jit():
    found = filter_jit(lambda f, x, count: (f, f(x[:count]), count))(jnp.negative, X, count=2)
    assert (found[0], found[1].tolist(), found[2]) == (jnp.negative, [-0.5, -0.5], 2)


def test_an_argument_may_be_static_or_donated():
    kept, given = jnp.ones(3), [jnp.ones(3)]
    add = jit(lambda k, x, y: x + y[0] * len(k), static_argnums=0, donate_argnums=2)
    assert add("ab", kept, given).tolist() == [3, 3, 3]
    assert (kept.is_deleted(), given[0].is_deleted()) == (False, True)

"""Problems that look alike to a compiler each get their own answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._problem.model import model_of
from fbsde_q._problem.tracing import trace
from tests.helpers import problem


def by_callback(rate):
    def on_the_host(s):
        return np.full_like(s, rate)

    return lambda t, s, a: jax.pure_callback(on_the_host, s, s, vmap_method="expand_dims")


def by_table(rate):
    table = np.full(300, rate, "f")
    return jax.jit(lambda t, s, a: jnp.asarray(table)[(100 * abs(s[0])).astype(int) % 300])


def value(reward):
    return fq.solve(problem(reward=reward, delta=0.5), 1e-3, method="grid").value(0, 0)


@pytest.mark.parametrize("written", [by_callback, by_table])
def test_rewards_that_lower_to_the_same_text(written):
    assert [value(written(rate)) for rate in (1, 2)] == pytest.approx([1, 2], abs=1e-3)


@pytest.mark.filterwarnings("ignore:checkpoint keeps nothing")
@pytest.mark.parametrize("written", [by_callback, by_table])
def test_a_checkpoint_never_serves_a_change_that_its_fingerprint_misses(written, tmp_path):
    def value_with(rate):
        def stopping(t, s):  # No point of the fingerprint is on this date.
            return written(rate)(t, s, s) * (t == 0.5)

        given = problem(stopping=stopping, delta=0.5)
        return fq.solve(given, 1e-3, method="grid", checkpoint=tmp_path / "run").value(0, 0)

    assert [value_with(1), value_with(2)] == pytest.approx([1, 2], abs=1e-3)


def interpolated(s):
    """NumPy answers in float64, whatever the type that is declared."""
    return jax.pure_callback(lambda x: np.interp(x, [0, 1], [1, 3]), s, s)


with_a_rule = jax.custom_jvp(interpolated)
with_a_rule.defjvps(lambda change, result, s: 2 * change)


@pytest.mark.parametrize(
    "written",
    [
        interpolated,
        with_a_rule,
        lambda s: jax.lax.cond(s > 0, jax.jit(interpolated), jnp.sin, s),
        lambda s: jax.pure_callback(lambda x: int(4 * x), jnp.int32(0), s),
    ],
)
def test_a_callback_keeps_its_precision_where_a_solve_uses_float64(written):
    traced = trace(written, ((),))
    with jax.enable_x64():
        assert jax.jit(traced.__call__)(jnp.array(0.5)) == 2


def with_slope(slope):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda change, result, x: slope * change)
    return same


def test_gradients_follow_each_function_s_own_rule():
    plan = fq.Plan.uniform(problem(delta=0.5), 8)

    def gradient(rule):
        def value(x):
            given = problem(reward=lambda t, s, a: rule(x + 0 * t), delta=0.5)
            return fq.solve_fixed(given, plan).value(0, 0)

        return jax.grad(value)(1.0)

    rules = jnp.asarray, jax.lax.stop_gradient, with_slope(2.0), with_slope(3.0)
    assert list(map(gradient, rules)) == pytest.approx([1, 0, 2, 3], abs=1e-4)


def test_the_same_body_shares_its_code():
    one, other = (model_of(problem(reward=lambda t, s, a: jax.nn.softplus(s))) for _ in range(2))
    assert one.reward.code is other.reward.code


WITH_A_FLOAT = {
    "plain": lambda k, x: k * x + 0.5,
    "constant": lambda k, x: k,
    "power": lambda k, x: (-x) ** (2 * k),
    "operand of a custom rule": lambda k, x: jnp.logaddexp(x, k),
    "jit": lambda k, x: jax.jit(lambda y: k * y)(x),
    "cond": lambda k, x: jax.lax.cond(x > k, lambda y: k * y, lambda y: y + k, x),
    "scan": lambda k, x: jax.lax.scan(lambda y, z: (k * y + z, y - k), x, jnp.ones(3))[1].sum(),
    "while": lambda k, x: jax.lax.while_loop(lambda y: y < 3 * k, lambda y: y + k + x, 0.0),
    "half precision": lambda k, x: (k * x.astype(jnp.float16)).astype(float),
}


@pytest.mark.parametrize("written", WITH_A_FLOAT.values(), ids=WITH_A_FLOAT)
def test_other_floats_share_the_code_and_keep_their_answers(written):
    floats, x = (0.0, 0.5, 1.0, 1.5), jnp.array(0.75)
    traced = [trace(lambda x, k=k: written(k, x), ((),)) for k in floats]
    assert len({f.code for f in traced}) == 1
    run = jax.jit(lambda f: f(x))
    for k, f in zip(floats, traced, strict=True):
        assert np.allclose([f(x), run(f)], written(k, x))


def test_dates_and_exits_are_arguments_of_a_fixed_solve():
    def given(date, end):
        paid = fq.Event([date, date + 0.05, 0.8], lambda t, s: s, reward=lambda t, s: t)
        return problem(jumps=[paid], states=fq.Box([-1], [end], ("open", "absorb")), delta=0.5)

    one, other = model_of(given(0.1, 1)), model_of(given(0.2, 2))
    assert jax.tree.structure(one) == jax.tree.structure(other)
    plan = fq.Plan.uniform(given(0.1, 1), 8)
    values = [fq.solve_fixed(given(date, 1), plan).value(0, 0) for date in (0.1, 0.2)]
    assert values == pytest.approx([1.05, 1.25], abs=1e-5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._problem.model import model_of
from tests.helpers import compilations, problem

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


def test_what_passes_through_a_mutable_array_depends_on_everything():
    def drift(t, s, a):
        held = jax.new_ref(jnp.zeros(1))
        held[...] = -s
        return held[...]

    part = model_of(problem(drift=drift)).drift_part
    assert (part.reads, part.reads_time, part.reads_action) == ((0,), True, True)


def test_an_update_by_a_function_is_no_plain_move():
    def drift(t, s, a):
        return s.at[0].apply(jnp.negative)

    given = problem(drift=drift, diffusion=0.2, terminal=lambda s: s, delta=0.5)
    assert fq.solve(given, 1e-3, method="grid").value(0, 0.5) == pytest.approx(0.5 / np.e, abs=1e-3)


def test_an_update_may_make_something_of_zero():
    (part,) = model_of(problem(diffusion=lambda t, s, a: (0 * s).at[0].apply(jnp.cos))).noise_parts
    assert part.moves == (0,)


@pytest.mark.parametrize(
    "given",
    [
        {"reward": lambda t, s, a: s[1]},
        {"terminal": lambda s: s[-2]},
        {"drift": lambda t, s, a: a[np.array([0, 1])].sum()},
        {"drift": lambda t, s, a: jnp.zeros(1).at[1].set(1)},
    ],
)
def test_an_index_out_of_range_is_refused(given):
    with pytest.raises(fq.ProblemError, match=f"^{next(iter(given))} uses an index that is out"):
        fq.solve(problem(**given), 0.1)


def test_but_not_where_nothing_reads_it():
    assert model_of(problem(reward=lambda t, s, a: jnp.where(len(s) > 1, s[1], s[0])))


def test_more_states_than_a_machine_word_has_bits():
    def reward(t, s, a):
        return jnp.where(s[70] > 0, 2 * s[99], s[3] / 2)

    given = problem(reward=reward, states=fq.Box([0] * 100, [1] * 100))
    assert model_of(given).drift_part.reads == (3, 70, 99)


def with_a_reverse_rule(s):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, change: (change,))
    return same(s)


def on_the_host(s):
    return jax.pure_callback(np.array, s, s, vmap_method="expand_dims")


@pytest.mark.parametrize("same", [with_a_reverse_rule, jax.lax.stop_gradient, on_the_host])
def test_ito_s_correction_needs_only_the_values_of_the_noise(same):
    given = problem(diffusion=lambda t, s, a: 0.3 * same(s), terminal=lambda s: s**2, delta=0.25)
    sol = fq.solve(given, 1e-3, method="grid")
    assert abs(sol.value(0, 1) - np.exp(0.09)) <= sol.error


def test_plain_functions_are_analysed_without_compiling():
    given = fq.Problem(
        drift=lambda t, s, a: jnp.array([s[1], *(a[0] * s[-5:])]),
        diffusion=lambda t, s, a: 0.3 * jnp.eye(6)[:, :5],
        states=fq.Box([0] * 6, [1] * 6),
        horizon=1,
        delta=0.5,
    )
    with compilations() as compiled:
        model = model_of(given)
    assert compiled == []
    assert [x.moves for x in model.noise_parts] == [(0,), (1,), (2,), (3,), (4,)]

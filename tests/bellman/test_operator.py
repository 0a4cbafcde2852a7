import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._bellman.cost import Cost
from fbsde_q._bellman.splitting import Splitting
from fbsde_q._bellman.sweep import sweep
from fbsde_q._plan import scheme_of
from fbsde_q._problem.model import model_of
from fbsde_q._problem.tracing import Traced
from tests.helpers import problem

ROTATING = problem(
    drift=lambda t, s, a: jnp.array([s[1] + a[0], -jnp.sin(s[0] + t)]),
    diffusion=lambda t, s, a: jnp.array([[0.3 + 0.1 * s[1], 0], [0.2 * a[0], 0.4]]),
    reward=lambda t, s, a: s[0] * a[0],
    terminal=lambda s: jnp.cos(s[0] + s[1]),
    states=fq.Box([-1, -1], [1, 1], ["open", "reflect"]),
    actions=fq.Discrete([-1, -0.5, 0, 0.5, 1]),
    horizon=0.25,
    discount=0.5,
)


def compiled(model, plan):
    return jax.jit(lambda plan: sweep(Splitting(), model, scheme_of(plan)))(plan)


@pytest.fixture(scope="module")
def monotone():
    plan = fq.Plan.uniform(ROTATING, 10, padding=3, decoder="linear", substeps=2)
    backup = Splitting().backup(model_of(ROTATING), scheme_of(plan), 0.1, 5)
    return plan, lambda v: backup(v[None].astype("float32"), 0.0)


@pytest.mark.parametrize("seed", range(4))
def test_the_multilinear_operator_obeys_the_laws(monotone, seed):
    plan, backup = monotone
    v, w = np.random.default_rng(seed).normal(size=(2, *plan.shape))
    factor = np.exp(-0.5 * 0.1)
    assert (backup(np.maximum(v, w)) >= backup(v) - 1e-6).all()
    assert np.abs(backup(v) - backup(w)).max() <= factor * np.abs(v - w).max()
    np.testing.assert_allclose(backup(v + 3), backup(v) + 3 * factor, atol=1e-5)


def test_the_fast_path_agrees_with_the_general_one():
    pendulum = fq.gallery.pendulum(delta=0.5)
    plan, fast = fq.Plan.uniform(pendulum, 20, padding=6, substeps=2), model_of(pendulum)
    everything = {"moves": (0, 1), "reads": (0, 1), "reads_action": True, "reads_time": True}
    drift, noise = (dataclasses.replace(part, **everything) for part in fast.parts)
    general = dataclasses.replace(fast, drift_part=drift, noise_parts=(noise,))
    tables = (compiled(model, plan) for model in (fast, general))
    np.testing.assert_allclose(*tables, atol=5e-5)


def test_chunks_and_the_host_change_nothing(monkeypatch):
    model, whole = model_of(ROTATING), fq.Plan.uniform(ROTATING, 12, padding=4)
    cost = Cost.of(model, scheme_of(whole))
    chunked = dataclasses.replace(whole, max_memory=cost.least_memory + cost._bytes_per_action)
    assert (cost.chunk(whole.max_memory), cost.chunk(chunked.max_memory)) == (5, 2)
    reference = compiled(model, whole)
    monkeypatch.setattr(Cost, "pass_memory", whole.max_memory)
    np.testing.assert_allclose(compiled(model, chunked), reference, atol=1e-5)
    on_host = sweep(Splitting(), model, scheme_of(chunked))
    assert isinstance(on_host, np.ndarray)
    np.testing.assert_allclose(on_host, reference, atol=1e-5)


def test_a_lone_pass_keeps_its_stencils_in_the_memory_that_it_claims():
    model, plan = model_of(ROTATING), fq.Plan.uniform(ROTATING, 200)
    cost = Cost.of(model, scheme_of(plan))
    plan = dataclasses.replace(plan, max_memory=cost.pass_memory)
    assert cost.chunk(plan.max_memory) < cost.chunk(plan.max_memory, is_alone=True) == cost.actions
    run = jax.jit(lambda plan: sweep(Splitting(), model, scheme_of(plan))).lower(plan).compile()
    used = run.memory_analysis()
    assert used.temp_size_in_bytes + used.output_size_in_bytes <= plan.max_memory


def test_solve_fixed_is_pure():
    def heat(sigma):
        states = fq.Box([-np.pi], [np.pi], "periodic")
        return problem(diffusion=lambda t, s, a: sigma, terminal=jnp.cos, states=states)

    plan, sigmas = fq.Plan.uniform(heat(0.5), 64), jnp.array([0.3, 0.5])

    def value(sigma):
        return fq.solve_fixed(heat(sigma), plan).value(0.0, [0.0])

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(sigmas)
    np.testing.assert_allclose(values, np.exp(-(sigmas**2) / 2), atol=1e-4)
    np.testing.assert_allclose(slopes, -sigmas * np.exp(-(sigmas**2) / 2), atol=1e-3)


def test_new_values_change_the_answer_and_trace_nothing(monkeypatch):
    sigma, traces, call = np.array([0.2]), [], Traced.__call__

    def counted(self, *point):
        traces.append(self)  # Compiled code calls the user's functions only while it is traced.
        return call(self, *point)

    def value():
        spreading = problem(diffusion=lambda t, s, a: sigma, terminal=lambda s: s**2)
        return float(fq.solve_fixed(spreading, plan).value(0, [0]))

    monkeypatch.setattr(Traced, "__call__", counted)
    jax.clear_caches()
    plan = fq.Plan.uniform(problem(), 16, padding=16)
    first, sigma[0] = value(), 0.3
    assert traces
    traces.clear()
    assert (first, value()) == pytest.approx((0.04, 0.09), abs=1e-5)
    assert not traces


def test_a_plan_for_another_box_is_refused():
    with pytest.raises(fq.ProblemError, match="plan was made for states"):
        fq.solve_fixed(problem(states=fq.Box([0], [3])), fq.Plan.uniform(problem(), 8))

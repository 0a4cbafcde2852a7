"""What can be checked of GPUs and TPUs without one."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._arrays import in_float64
from fbsde_q._bellman.splitting import Splitting
from fbsde_q._bellman.sweep import sweep
from fbsde_q._devices import Layout
from fbsde_q._network import optimise
from fbsde_q._plan import scheme_of
from fbsde_q._problem.model import model_of
from fbsde_q._sde.euler import follow
from fbsde_q._sde.region import Region
from tests.bellman.test_operator import ROTATING
from tests.helpers import problem

LQ = fq.gallery.lq(2)  # Its own functions multiply matrices.
PRODUCTS = Layout(products=True)


def assert_portable(function, *arguments):
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products
        assert all("HIGHEST, HIGHEST" in line for line in products)
        assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)|xf64", text)


@pytest.mark.parametrize("layout", [Layout(), PRODUCTS], ids=["gathers", "products"])
def test_the_operator(layout):
    plan = scheme_of(fq.Plan.uniform(LQ, 8, padding=2), layout)
    assert_portable(lambda plan: sweep(Splitting(), model_of(LQ), plan), plan)


def test_the_queries():
    def queries(sol, t, s, a):
        return sol.q(t, s, a), sol.value(t, s), sol.policy(t, s), sol.z(t, s)

    sol = fq.solve_fixed(LQ, fq.Plan.uniform(LQ, 8))
    assert_portable(queries, sol, 0.1, jnp.zeros((5, 2)), jnp.zeros(1))


@pytest.mark.parametrize(
    "block", [fq.KernelBlock, fq.DenseBlock, fq.FourierBlock, fq.DeepONetBlock]
)
def test_the_training_step_and_the_forward_pass(block, monkeypatch):
    descend, given = optimise.descend, fq.gallery.merton(delta=1)

    def lowered_not_run(residuals, weights, data, steps, layout, is_brief):
        assert_portable(lambda *x: descend(residuals, *x, layout), weights, data, steps)
        lowered.append(residuals)
        return weights

    lowered = []
    monkeypatch.setattr(optimise, "descend", lowered_not_run)
    sol = fq.solve(given, 10, block=block())
    assert lowered
    assert_portable(lambda network: fq.solve_fixed(given, sol.plan, network), sol.network)


@pytest.mark.parametrize("given", [ROTATING, fq.gallery.pendulum(delta=1), fq.gallery.merton()])
def test_decoding_by_products_equals_gathering(given):
    model, plan = model_of(given), fq.Plan.uniform(given, 12, padding=2, quadrature=3)
    gathered, multiplied = (
        jax.jit(sweep)(Splitting(), model, scheme_of(plan, x)) for x in (Layout(), PRODUCTS)
    )
    np.testing.assert_allclose(multiplied, gathered, atol=1e-5)


@pytest.mark.parametrize(("backend", "gathers"), [("cpu", True), ("tpu", False)])
def test_a_step_on_a_tpu_gathers_nothing(backend, gathers, monkeypatch):
    pendulum = fq.gallery.pendulum()
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        plan = jax.device_put(scheme_of(fq.Plan.uniform(pendulum, 16)))
    step = Splitting().backup(model_of(pendulum), plan, 0.1, 7)
    lowered = jax.jit(lambda v: plan.mesh.actions.sup(step(v, 0.0))[0]).lower(
        jnp.zeros((1, 16, 17))
    )
    assert ("gather" in lowered.as_text()) == gathers


def test_the_paths_of_the_fbsde():
    model, region = model_of(problem(diffusion=np.eye(2), states=LQ.states)), Region.of(LQ.states)
    arrays = np.linspace(0, 1, 4), np.zeros((5, 2)), np.zeros((5, 1)), np.zeros((5, 3, 2))
    assert_portable(lambda *x: follow(model, region, *x), *(x.astype("f") for x in arrays))


def test_the_default_memory_fits_the_host_too(monkeypatch):
    vast = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10**15})
    monkeypatch.setattr(jax, "local_devices", lambda: [vast])
    assert fq.Plan.uniform(LQ, 8).max_memory < 10**13


@pytest.fixture
def _tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


@pytest.mark.usefixtures("_tpu", "float64")
def test_float64_on_a_tpu_is_refused_and_never_turned_off():
    with pytest.raises(fq.ProblemError, match="TPU has no true float64"):
        fq.solve(problem(delta=None), 1e-9)
    with pytest.raises(fq.ProblemError, match="TPU has no true float64"):
        fq.solve_family(lambda p: problem(reward=p[0]), fq.Box([0], [1]), 1e-9)
    with in_float64():
        assert jnp.ones(1).dtype == np.float64


@pytest.mark.usefixtures("_tpu")
def test_a_cpu_beside_a_tpu_has_its_own_precision_and_advice():
    def advice(**options):
        with pytest.raises(fq.ToleranceError) as caught:
            fq.solve(problem(states=fq.Box([1e6], [1e6 + 1])), 0.1, **options)
        return str(caught.value)

    assert "Use a CPU" in advice()
    assert "Use float64" in advice(devices=jax.devices("cpu")[:1])
    with jax.default_device("cpu"):
        assert "Use float64" in advice()
        with in_float64():
            assert jnp.ones(1).dtype == np.float64

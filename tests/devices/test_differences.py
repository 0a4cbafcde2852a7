"""The forms that finite differences take on a GPU or a TPU, checked without one."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose, assert_array_equal

import fbsde_q as fq
from benchmarks import textbook
from fbsde_q._hjb import backward
from fbsde_q._hjb.chain import Chain
from fbsde_q._hjb.geometry import Spacing, StencilGeometry
from fbsde_q._hjb.obstacle import released
from fbsde_q._hjb.preconditioners import preconditioner
from fbsde_q._hjb.step import Step
from fbsde_q._hjb.time_stepping import differentiable_solve
from fbsde_q._spaces.axis import Axis
from tests.hjb.cases import first_grid, steering

# One problem for each linear solver. The put also has a free boundary.
PROBLEMS = {
    "tridiagonal": lambda: textbook.perpetual_put()[0],
    "regimes": fq.gallery.huggett,
    "blocks": lambda: steering(n=2, horizon=math.inf),
    "lines": lambda: steering(n=2),
}


@functools.cache
def named_grid(name):
    return first_grid(PROBLEMS[name]())


def program_of(grid, shape):
    """Return the program that a solve compiles, outside the package's cache, and its arguments."""
    with pytest.MonkeyPatch.context() as patch:
        start = backward._started.__wrapped__
        patch.setattr(backward, "_started", lambda *x: jax.eval_shape(lambda: start(*x)))
        stepper = backward.BackwardStepper(*grid, shape)
    with backward.in_float64():
        first = stepper.first, stepper.first.values[0]
        arguments = np.array(grid[1].box), *first, stepper.steps_from(0), 1, True
    leaves, tree = jax.tree.flatten((stepper.system, *arguments))
    steps = backward._advanced.__wrapped__
    return jax.jit(lambda *x: jax.tree.leaves(steps(*tree.unflatten(x)))), leaves


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def trip_counts(text):
    """Find the fixed bounds of the loops, with those that JAX's linear algebra lowers to."""
    for loop in re.finditer(r"cond \{.*?stablehlo.compare\s+LT, %\w+, (%\w+)", text, re.DOTALL):
        start = text.rfind(f"{loop[1]} = ", 0, loop.end())
        if found := re.match(r"\S+ = stablehlo.constant dense<(\d+)>", text[start : start + 80]):
            yield int(found[1])


def assert_suits(platform, text, most_trips):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert platform != "tpu" or "xf64" not in text
    assert max(trip_counts(text)) < most_trips


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_no_loop_of_a_solve_runs_once_a_node(name, platform, monkeypatch):
    grid = named_grid(name)
    shape = 4097, *grid[1].shape[1:]
    monkeypatch.setattr(jax, "default_backend", lambda: platform.replace("cuda", "gpu"))
    program, leaves = program_of(grid, shape)
    with backward.in_float64():
        exported = jax.export.export(program, platforms=[platform])(*leaves)
        jaxpr = program.trace(*leaves).jaxpr.jaxpr
    assert_suits(platform, exported.mlir_module(), shape[0] // 4)
    # The length of the loop that moves a free boundary depends on the data, so no bound shows it.
    loops = (x.params for x in equations(jaxpr) if x.primitive.name == "while")
    assert not any("obstacle" in x["body_jaxpr"].jaxpr.debug_info.func_src_info for x in loops)


def test_the_derivative_of_a_fixed_solve_can_be_exported(monkeypatch):
    def total(model):
        return differentiable_solve(model, mesh, scheme).sum()

    model, mesh, scheme = named_grid("tridiagonal")
    leaves, tree = jax.tree.flatten(model)
    slope = jax.jit(jax.grad(lambda x: total(tree.unflatten(x)), allow_int=True))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    exported = jax.export.export(slope, platforms=["cuda", "tpu"])(leaves)
    assert_suits("tpu", exported.mlir_module(), mesh.shape[0] // 2)


def test_more_actions_give_no_larger_a_program():
    def size(count):
        grid = first_grid(steering(actions=fq.Discrete(np.linspace(-4, 4, count))))
        program, leaves = program_of(grid, (1025,))
        with backward.in_float64():
            return len(list(equations(program.trace(*leaves).jaxpr.jaxpr)))

    assert size(1001) <= size(101)


def in_both_forms(function, *arguments):
    for backend in ("cpu", "gpu"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda backend=backend: backend)
            found = jax.jit(lambda *x: function(*x))(*arguments)
        yield np.asarray(found)


@pytest.mark.parametrize("name", PROBLEMS)
def test_both_forms_of_a_preconditioner_agree(name):
    def applied(system, state, now, b):
        step = Step(system, state, now)
        found = step.generator(jnp.full_like(state.policy.actions, 0.15), None)
        chain = Chain.of(system.geometry, found, step.decay(found), ~step.is_live | (b > 0.95))
        return preconditioner(system.geometry, chain, system.is_stationary)(b)

    grid = named_grid(name)
    shape = grid[1].shape[0] + 3, *grid[1].shape[1:]
    stepper, b = backward.BackwardStepper(*grid, shape), np.random.default_rng(0).random(shape)
    now = jax.tree.map(lambda x: x[0], stepper.steps)
    with jax.enable_x64():
        assert_allclose(*in_both_forms(applied, stepper.system, stepper.first, now, b), rtol=1e-8)


@pytest.mark.parametrize("period", [None, 1.0])
@pytest.mark.parametrize("shape", [(300,), (40, 30)])
def test_both_forms_release_the_same_nodes_unless_fronts_cross(shape, period):
    def freed(*fields):
        axes = (Axis(jnp.arange(k) / k, period, 1) for k in shape)
        spacings = tuple(Spacing.of(x, x.size, i, len(shape)) for i, x in enumerate(axes))
        return released(StencilGeometry(spacings, (), tuple(range(len(shape)))), *fields)

    chance, excess, residual, gap = np.random.default_rng(0).random((4, *shape))
    stops = chance > 0.04
    fields = stops, 12 * excess * ~stops, 0.2 - residual, gap
    by_loop, by_doubling = in_both_forms(freed, *fields)
    assert 0.1 < by_loop.mean() < 0.9
    if len(shape) == 1:
        assert_array_equal(by_doubling, by_loop)
    else:
        assert (by_doubling >= by_loop).all()
        assert (by_doubling == by_loop).mean() > 0.9

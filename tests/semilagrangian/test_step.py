"""The step on flat arrays, against the one on arrays in the shape of the grid."""

import contextlib

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks.held import hinge
from fbsde_q._bellman.splitting import Splitting
from fbsde_q._devices import Layout
from fbsde_q._error.scope import Scope
from fbsde_q._limits import no_tick
from fbsde_q._plan import scheme_of
from fbsde_q._problem.model import model_of
from fbsde_q._semilagrangian import expectation, workspace
from fbsde_q._semilagrangian.estimate import estimate
from fbsde_q._semilagrangian.operators import HostBackups
from fbsde_q._semilagrangian.sweep import GridBackups
from fbsde_q._semilagrangian.workspace import CAPACITIES, capacity_for
from tests.bellman.test_operator import ROTATING
from tests.helpers import problem

EVERYTHING = problem(
    drift=lambda t, s, a: a - s,
    diffusion=lambda t, s, a: 0.3 + 0.1 * a,
    reward=lambda t, s, a: jnp.sin(3 * s + t) - a**2,
    stopping=lambda t, s: s - 0.5,
    exit_value=lambda t, s: 0.2 * t,
    jumps=[
        fq.Jump(2.0, lambda t, s, a, z: s + z, marks=([-0.3, 0.2], [0.4, 0.6])),
        fq.Event([0.13], lambda t, s: 0.9 * s, reward=0.1),
    ],
    states=fq.Box([-1], [1], ("absorb", "open")),
    actions=fq.Box([-1], [1]),
    horizon=0.25,
    discount=0.5,
)


@pytest.mark.parametrize("given", [ROTATING, EVERYTHING], ids=["two states", "every stage"])
def test_both_steps_give_the_same_q(given):
    model, plan = model_of(given), fq.Plan.uniform(given, 12, padding=4, substeps=2)
    flat = HostBackups.of(Splitting(), model, scheme_of(plan)).table()
    np.testing.assert_allclose(flat, fq.solve_fixed(given, plan)._table.values, atol=1e-5)


def test_kernels_give_the_same_results_in_order_and_out_of_order(monkeypatch):
    given = fq.gallery.merton()
    scheme = scheme_of(fq.Plan.uniform(given, 40, padding=10))

    def swept():
        found = estimate(model_of(given), scheme, Scope(), [np.ones(scheme.mesh.shape)], 2, no_tick)
        return found.iterates.table, found.indicators.terms, found.indicators.by_node

    alone = swept()
    monkeypatch.setattr(workspace, "out_of_order", contextlib.nullcontext)
    for x, y in zip(alone, swept(), strict=True):
        np.testing.assert_array_equal(x, y)


def test_the_kernels_of_a_gpu_give_the_same_sweep(monkeypatch):
    given = fq.gallery.uncertain_volatility()
    scheme = scheme_of(fq.Plan.uniform(given, 48, padding=8, quadrature=9))

    def swept():
        found = estimate(model_of(given), scheme, Scope(), [np.ones(scheme.mesh.shape)], 2, no_tick)
        return found.iterates.table, found.errors

    usual = swept()
    monkeypatch.setattr(Layout, "platform", "gpu")
    monkeypatch.setattr(expectation, "_spread", None)
    for x, y in zip(usual, swept(), strict=True):
        np.testing.assert_allclose(y, x, rtol=1e-3, atol=1e-4)


def test_a_band_with_no_room_looks_up_the_same_weights(monkeypatch):
    given = fq.gallery.uncertain_volatility()
    arguments = Splitting(), model_of(given), scheme_of(fq.Plan.uniform(given, 24, padding=8))
    spread = HostBackups.of(*arguments).table()
    monkeypatch.setattr(expectation, "ROOM_OF_A_BAND", 0)
    monkeypatch.setattr(expectation, "_spread", None)
    np.testing.assert_allclose(HostBackups.of(*arguments).table(), spread, atol=1e-5)


def test_a_large_capacity_wastes_at_most_a_quarter():
    sizes = np.geomspace(3e6, 1e9, 200).astype(int).tolist()
    assert all(size <= capacity_for(size) <= 1.25 * size for size in sizes)
    assert {capacity_for(size) for size in range(1, CAPACITIES[-1], 999)} == {*CAPACITIES}


def band(volatility, quadrature=33):
    """The stage of a constant noise, over half a unit of time, on cells of width 0.05."""
    given = problem(diffusion=volatility * np.sqrt(2), delta=1)
    plan = fq.Plan.uniform(given, 40, padding=40, quadrature=quadrature)
    backups = GridBackups(Splitting(), model_of(given), scheme_of(plan))
    return backups.step_to(backups.mesh.time_grid.row(0)).stored[1]


@pytest.mark.parametrize("cells", [0.3, 1, 2, 3.9])
def test_a_dense_rule_errs_by_far_less_than_interpolation_at_a_kink(cells):
    stages = [band(0.05 * cells, k) for k in (33, 513)]
    x, misses = stages[0].grid.mesh.space.nodes[0].astype(float), []
    for kink in np.linspace(0, 0.05, 9):
        hinges = (y.grid.fetch(y(y.grid.put(np.maximum(x - kink, 0))))[0] for y in stages)
        usual, fullest, exact = (y[40:80] for y in (*hinges, hinge(x - kink, 0.05 * cells)))
        misses.append([abs(usual - fullest).max(), abs(fullest - exact).max()])
    of_the_rule, of_interpolation = np.max(misses, axis=0)
    assert stages[0].is_dense
    assert of_the_rule < of_interpolation / 3


def test_a_rule_that_steps_over_cells_or_has_few_nodes_is_not_dense(monkeypatch):
    monkeypatch.setattr("fbsde_q._semilagrangian.stages.is_banded", lambda x, *_: x.column == 0)
    assert not band(0.05 * 5).is_dense
    assert not band(0.05 * 0.55, quadrature=3).is_dense

"""What a solve compiles, how often it calls the device, and what an accelerator is given."""

import collections
import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._bellman.cost import Cost
from fbsde_q._devices import Layout, Resources
from fbsde_q._error.scope import Scope
from fbsde_q._limits import no_tick
from fbsde_q._plan import scheme_of
from fbsde_q._problem.model import model_of
from fbsde_q._semilagrangian import archive, grid, kernels, workspace
from fbsde_q._semilagrangian.estimate import estimate
from fbsde_q._semilagrangian.memory import capacity_of, memory_of
from tests.helpers import compilations, problem
from tests.semilagrangian.test_step import EVERYTHING


def steering(k, delta=0.1):
    return problem(
        drift=lambda t, s, a: a - k * jnp.sin(s),
        diffusion=lambda t, s, a: 0.3 * k,
        reward=lambda t, s, a: -(s @ s + a @ a),
        terminal=lambda s: -jnp.abs(s[0]),
        states=fq.Box([-1], [k]),
        actions=fq.Box([-2 * k], [2]),
        horizon=k,
        delta=k * delta,
    )


def swept(given, cells=40):
    scheme = scheme_of(fq.Plan.uniform(given, cells, padding=10))
    return estimate(model_of(given), scheme, Scope(), [np.ones(scheme.mesh.shape)], 2, no_tick)


@contextlib.contextmanager
def launches():
    """Count the calls of each kernel's traced program."""
    calls, launch = collections.Counter(), kernels._launch

    def counted(program, *given):
        calls[program.traced] += 1
        launch(program, *given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_launch", counted)
        yield calls


def test_a_solve_takes_few_programs_and_few_calls():
    with launches() as calls:
        sol = fq.solve(steering(1.0), 1e-3, method="grid")
    steps = sum(len(x.plan.times) * x.plan.substeps for x in sol.report.history)
    assert len(sol.report.history) > 1
    assert len(calls) <= 30
    assert calls.total() <= 50 * steps


def test_a_sweep_returns_to_the_host_no_more_often_for_more_steps(monkeypatch):
    fetched, fetch = [], workspace.Field.fetch
    monkeypatch.setattr(workspace.Field, "fetch", lambda x: fetched.append(x.size) or fetch(x))

    def fetches(delta):
        fetched.clear()
        swept(steering(1.0, delta))
        return len(fetched)

    assert fetches(0.5) == fetches(0.02)


def test_a_sweep_gives_the_same_results_if_its_pages_leave_early(monkeypatch):
    given, early, unload = steering(1.0, 0.02), [], archive.Archive.unload
    whole = swept(given, cells=1500)
    monkeypatch.setattr(grid, "SHARE_OF_AN_ARCHIVE", 0)
    monkeypatch.setattr(archive.Archive, "unload", lambda x: early.append(x.added) or unload(x))
    parts = swept(given, cells=1500)
    assert min(early) < len(whole.errors)
    both = ((x.iterates, x.policies, x.errors, x.indicators) for x in (whole, parts))
    jax.tree.map(np.testing.assert_array_equal, *both)


def test_other_numbers_and_finer_grids_compile_nothing():
    first = fq.solve(steering(1.0), 1e-2, method="grid")
    with compilations() as compiled:
        second = fq.solve(steering(1.25), 1e-3, method="grid")
    assert compiled == []
    assert second.plan.size > first.plan.size


def test_a_discrete_set_of_any_size_takes_the_same_programs():
    def solved(count):
        actions = fq.Discrete(jnp.linspace(-1, 1, count))
        given = problem(reward=lambda t, s, a: -((a - 0.5) ** 2), actions=actions, delta=0.5)
        with launches() as calls:
            assert fq.solve(given, 1e-2, method="grid").policy(0, [0]) == pytest.approx(0.5)
        return calls

    few, many = solved(5), solved(501)
    assert few.keys() == many.keys()
    assert many.total() <= 1.1 * few.total()  # Two threads may both fill a table that they share.


def test_every_kernel_lowers_for_an_accelerator():
    with launches() as calls:
        fq.solve(EVERYTHING, 10, method="grid")
    assert len(calls) > 20
    for program in calls:
        for platform in ("cuda", "tpu"):
            text = program.lower(lowering_platforms=(platform,)).as_text()
            products = re.findall(r"stablehlo\.dot_general.*", text)
            assert all("HIGHEST, HIGHEST" in line for line in products)
            assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)|xf64", text)


@pytest.mark.parametrize("capacity", [*workspace.CAPACITIES, 2**25])
def test_an_accelerator_takes_a_field_in_a_few_tiles(capacity, monkeypatch):
    monkeypatch.setattr(Layout, "platform", "gpu")
    assert capacity / workspace.tile_length(capacity, Layout()) <= 8


@pytest.mark.parametrize(("max_memory", "count"), [(48 * 10**9, 3), (12 * 10**9, 2)])
def test_an_accelerator_sweeps_millions_of_nodes_with_few_programs(max_memory, count, monkeypatch):
    monkeypatch.setattr(Layout, "platform", "gpu")
    sizes = np.geomspace(1e4, max_memory / 6000, 50).astype(int).tolist()
    chosen = [capacity_of((k // 70, 10), k, Resources(max_memory, Layout())) for k in sizes]
    assert len({capacity for capacity, _ in chosen}) == count
    assert all(workspace.least_capacity(*x) == x[0] for x in chosen)


@pytest.mark.parametrize("junk", [np.nan, -3e38])
def test_a_sweep_reads_nothing_that_it_has_not_written(junk, monkeypatch):
    def filled(work, kind):
        return jax.device_put(np.full(kind[0], junk if kind[1].kind == "f" else -(2**31), kind[1]))

    clean = fq.solve(EVERYTHING, 10, method="grid")
    monkeypatch.setattr(workspace.Workspace, "blank", filled)
    sol, s = fq.solve(EVERYTHING, 10, method="grid"), EVERYTHING.states.high
    assert sol.report.terms == clean.report.terms
    assert sol.value(0, s) == clean.value(0, s)


def test_a_sweep_stays_within_the_memory_that_it_claims(monkeypatch):
    held, blank = collections.defaultdict(dict), workspace.Workspace.blank

    def counted(work, kind):
        array = blank(work, kind)
        held[work][array.unsafe_buffer_pointer()] = array.nbytes  # A result takes its place.
        return array

    monkeypatch.setattr(workspace.Workspace, "blank", counted)
    monkeypatch.setattr(workspace, "_kept_arrays", workspace._kept_arrays.__wrapped__)
    sol = fq.solve(EVERYTHING, 10, method="grid")
    scheme = scheme_of(sol.plan)
    claimed = memory_of(Cost.of(model_of(EVERYTHING), scheme), scheme.resources)
    assert claimed / 4 < max(sum(x.values()) for x in held.values()) <= claimed

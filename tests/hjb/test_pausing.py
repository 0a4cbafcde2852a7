"""A time step that is slow to converge pauses, so that the host can check the time."""

import pytest
from numpy.testing import assert_allclose

import fbsde_q as fq
from benchmarks import textbook
from fbsde_q._compiling import jit
from fbsde_q._hjb import backward, howard
from tests.hjb.cases import first_grid


@pytest.mark.parametrize(
    "given",
    [fq.gallery.bermudan_put(delta=None), textbook.perpetual_put()[0]],
    ids=["put", "perpetual"],
)
def test_steps_that_pause_after_each_round_reach_the_same_value(given, monkeypatch):
    model, mesh, scheme = first_grid(given)
    grid, ticks = (model, mesh, scheme, mesh.shape, None), []
    whole = backward.solve_backward(*grid, lambda: ticks.append("whole"))
    monkeypatch.setattr(howard, "rounds_in_a_call", lambda step: 1)
    monkeypatch.setattr(backward, "_advanced", jit(backward._advanced.__wrapped__))
    paused = backward.solve_backward(*grid, lambda: ticks.append("paused"))
    assert ticks.count("paused") > 2 * ticks.count("whole")
    assert paused.residual <= 2
    assert_allclose(paused.values, whole.values, rtol=1e-4, atol=1e-4)

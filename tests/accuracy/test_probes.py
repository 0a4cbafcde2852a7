"""The search for features that fall between the nodes."""

import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._error import probes
from tests.helpers import problem


def test_passing_over_points_that_an_earlier_level_cleared_hides_nothing(monkeypatch):
    given = problem(
        reward=lambda t, s, a: jnp.sin(3 * s) + jnp.exp(-(((s - 0.31) / 0.002) ** 2)), delta=0.5
    )
    misfit, tested = probes._misfit, []

    def errors():
        tested.append(0)
        return [level.error for level in fq.solve(given, 1e-3, method="grid").report.history]

    def counted(sampler, lines, part, known):
        tested[-1] += known.shape[1]
        return misfit(sampler, lines, part, known)

    monkeypatch.setattr(probes, "_misfit", counted)
    reusing = errors()
    monkeypatch.setattr(probes._Passed, "carried", lambda *_: np.inf)
    assert reusing == pytest.approx(errors(), rel=0.01)
    assert reusing[0] > 0.9  # The first grid steps over the spike.
    assert tested[0] < 0.75 * tested[1]


def test_a_cleared_point_is_tested_again_if_its_cell_widens_or_a_function_starts_to_matter():
    passed = probes._Passed(np.array([1.0, 0.0]), np.full(2, 0.1), np.array([2.0, 0.0]))
    assert passed.carried(np.array([0.05, 0.2]), np.array([6.0, 0.0])).tolist() == [3, np.inf]
    assert not np.isfinite(passed.carried(np.full(2, 0.05), np.array([2.0, 1.0]))).any()

"""The chain that preconditions the evaluation of a stationary policy."""

import types

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from fbsde_q._bellman.stationary import policy_evaluation
from fbsde_q._bellman.surrogate import Surrogate
from fbsde_q._spaces.axis import Axis
from fbsde_q._spaces.grid import TensorGrid


@pytest.mark.parametrize("speed", [1e-2, 1, 30])
def test_a_walk_that_lasts_very_long_takes_few_steps_to_evaluate(speed):
    size, calls = 400, []
    generator = speed * (1.02 * np.eye(size, k=1) + np.eye(size, k=-1))
    step = linalg.expm(generator - np.diag(generator.sum(axis=1) + 1e-6 * speed))
    grid = TensorGrid((Axis(np.arange(size), None, 1),), ((0, size - 1),))
    mesh, source = types.SimpleNamespace(space=grid, shape=(size,)), np.linspace(0, 1, size)

    def transition(v):
        calls.append(v)
        return step @ v

    chain = Surrogate.of(transition, mesh)
    value, _ = policy_evaluation(transition, source, np.ones(size), chain, 1e-6)
    assert_allclose(value, np.linalg.solve(np.eye(size) - step, source), rtol=1e-4)
    assert len(calls) < 30

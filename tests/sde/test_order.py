import diffrax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import answers
from fbsde_q._problem.model import model_of
from fbsde_q._sde.flows import Flows, Start
from fbsde_q._sde.quadrature import normal_rule
from tests.helpers import problem

# Rows act on z = (x, y, a, 1). Cubics are exact on the quadratic Q, so only the splitting errs.
DRIFT = np.array([[-0.5, 1.0, 0.0, 0.1], [-1.0, -0.2, 0.5, 0.0]])
NOISES = {
    "additive": [[[0, 0, 0, 0.3], [0, 0, 0, 0.2]]],
    "reads the action": [[[0.3, 0, 0.2, 0], [0, 0, 0, 0]], [[0, 0, 0, 0], [0, 0.2, 0, 0.2]]],
    "non-commuting": [[[0, 0.3, 0, 0], [0, 0, 0, 0.2]], [[0, 0, 0, 0.1], [0.3, 0.1, 0.1, 0]]],
}


@pytest.mark.parametrize("kind", NOISES)
def test_weak_order_two(kind, float64):
    noises, reward = np.array(NOISES[kind], float), -np.diag([1.0, 0.5, 1.0, 0.0])

    def z(s, a):
        return jnp.concatenate([s, a, jnp.ones(1)])

    linear = problem(
        drift=lambda t, s, a: (1 + t) * DRIFT @ z(s, a),
        diffusion=lambda t, s, a: (1 - t) * (noises @ z(s, a)).T,
        reward=lambda t, s, a: z(s, a) @ reward @ z(s, a),
        terminal=lambda s: -s @ s,
        states=fq.Box([-1, -1], [1, 1]),
        actions=fq.Discrete([1.0]),
        horizon=0.4,
        delta=0.4,
        discount=0.5,
    )
    exact = answers.riccati(
        linear, lambda t: (1 + t) * DRIFT, lambda t: (1 - t) * noises, lambda t: reward, -np.eye(2)
    )
    s, a, errors = np.array([[0.3, -0.7], [-0.9, 0.5]]), np.ones((2, 1)), []
    for substeps in (2, 4, 8):
        plan = fq.Plan.uniform(linear, 6, padding=16, substeps=substeps, quadrature=3)
        errors.append(np.abs(fq.solve_fixed(linear, plan).q(0, s, a) - exact.q(0, s, a)).max())
    np.testing.assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), 2, atol=0.2)


def test_a_flow_agrees_with_diffeqsolve(float64):
    pendulum = fq.gallery.pendulum()
    model, s, a = model_of(pendulum), jnp.array([0.5, 1.0]), jnp.array([0.7])
    flows = Flows(model, fq.Plan.uniform(pendulum, 8)._mesh.region)
    move = flows.drift(Start(jnp.array(0.0), s, a, jnp.array(0.3)), 32)
    end, reward = s + move[:2], move[2]

    def field(t, y, _):
        rate = jnp.exp(-0.1 * t) * pendulum.reward(t, y[:2], a)
        return jnp.append(pendulum.drift(t, y[:2], a), rate)

    term, start = diffrax.ODETerm(field), jnp.append(s, 0)
    reference = diffrax.diffeqsolve(term, diffrax.Dopri8(), 0, 0.3, 0.01, start).ys[0]
    np.testing.assert_allclose(jnp.append(end, reward), reference, atol=1e-8)


@pytest.mark.parametrize("size", [3, 5, 7, 9, 11, 17, 33, 257, 2049])
def test_rules_are_positive_with_five_exact_moments(size):
    nodes, weights = normal_rule(size)
    assert weights.min() > 0
    np.testing.assert_allclose(
        [weights @ nodes**k for k in range(6)], [1, 0, 1, 0, 3, 0], atol=1e-9
    )

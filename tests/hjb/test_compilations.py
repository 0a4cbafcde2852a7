"""The numbers in a problem are data: a sweep over them compiles only for its first solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._hjb.backward import BackwardStepper
from tests.helpers import compilations
from tests.hjb.cases import first_grid, steering


def with_an_exit_and_dates(k):
    return fq.Problem(
        drift=lambda t, s, a: a,
        diffusion=lambda t, s, a: 0.3 * k,
        reward=lambda t, s, a: -(s @ s + k * a @ a),
        exit_value=lambda t, s: -k,
        jumps=[fq.Event([0.3 * k, 0.6 * k], lambda t, s: 0.9 * s, reward=0.1 * k)],
        states=fq.Box([-k], [2 * k], ("absorb", "open")),
        actions=fq.Discrete([-k, 0, 2 * k]),
        discount=0.1 * k,
        horizon=k,
        delta=None,
    )


def with_a_constraint_and_regimes(k):
    return fq.Problem(
        drift=lambda t, s, a: s[1] - a[0],
        reward=lambda t, s, a: jnp.log(a[0]),
        jumps=[fq.Switching(1, [[-k, k], [1, -1]])],
        states=[fq.Box([-0.1 * k], [k], "constrain"), fq.Discrete([0.5 * k, k])],
        actions=fq.Box([0.1 * k], [3 * k]),
        discount=0.5,
        horizon=np.inf,
        delta=None,
    )


def with_an_impulse(k):
    return fq.Problem(
        diffusion=lambda t, s, a: 0.5,
        reward=lambda t, s, a: -(s @ s),
        interventions=[fq.Impulse(lambda t, s, c: c, -0.2 * k, fq.Discrete([0, 0.1 * k]))],
        states=fq.Box([-k], [k], "reflect"),
        discount=1.0,
        horizon=np.inf,
        delta=None,
    )


@pytest.mark.parametrize(
    "make", [with_an_exit_and_dates, with_a_constraint_and_regimes, with_an_impulse]
)
def test_other_numbers_compile_nothing_and_change_the_answer(make):
    def answers(k):
        given = make(k)
        sol, s = fq.solve(given, 0.02), given.states.high
        return [np.asarray(x(0, s)).item(0) for x in (sol.value, sol.policy, sol.gradient, sol.z)]

    first = answers(1.0)
    with compilations() as compiled:
        second = answers(1.25)
    assert compiled == []
    assert first[0] != second[0]


def test_a_step_returns_the_types_that_it_takes():
    """A weak type in the first state would have each step compiled twice."""
    model, mesh, scheme = first_grid(steering(n=2))
    stepper = BackwardStepper(model, mesh, scheme, mesh.shape)
    states = stepper.first, next(stepper.chunks()).state
    before, after = ([x.aval for x in jax.tree.leaves(state)] for state in states)
    assert before == after

"""Bad jumps, interventions and sets, and combinations that are not supported."""

import math

import jax.numpy as jnp
import pytest
from scipy import stats

import fbsde_q as fq
from tests.helpers import problem

MIXED = [fq.Box([-1], [1], names="x"), fq.Discrete([0, 1], names="mode")]
CHAIN = [[-1, 1], [2, -2]]


def flip(reward):
    return fq.Impulse(lambda t, s: s.at[1].set(1 - s[1]), reward)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fq.Switching(0, [[-1, 1], [2, -1]]), "row 1 has 1"),
        (lambda: fq.Switching(0, [[0.9, 0.1], [0.2, 0.8]]), "matrix P of chances"),
        (lambda: fq.Switching(0, [[1, -1], [2, -2]]), "negative rate -1"),
        (lambda: fq.Switching(0, [1, -1]), "square"),
        (lambda: fq.Jump(1, 0, marks=stats.norm), "frozen"),
        (lambda: fq.Jump(1, 0, marks=stats.norm(0, -1)), "parameters"),
        (lambda: fq.Jump(1, 0, marks=stats.norm([0, 1], 1)), "describe 2 laws"),
        (lambda: fq.Jump(1, 0, marks=stats.poisson([1, 2, 3])), "describe 3 laws"),
        (lambda: fq.Jump(1, 0, marks=stats.poisson(-1)), "valid parameters"),
        (lambda: fq.Jump(1, 0, marks=stats.norm("a")), "SciPy cannot use"),
        (lambda: fq.Jump(1, 0, marks=([1, 2], [0.5, 0.6])), "sum to 1"),
        (lambda: fq.Jump(1, 0, marks=stats.poisson(1e9)), "at most 4096"),
        (lambda: fq.Jump(1, None), "to of Jump"),
        (lambda: fq.Jump(1, 0, mark=None), "Did you mean 'marks'"),
        (lambda: fq.Event([0.5, 0.5], 0), "distinct dates"),
        (lambda: problem(jumps=[fq.Event(2, 0)]), r"lie in \[0, horizon\]"),
        (lambda: problem(jumps=[fq.Push(1)]), "list of Jump, Switching, Event"),
        (lambda: problem(states=MIXED, jumps=[fq.Switching("mod", CHAIN)]), "Did you mean 'mode'"),
        (lambda: problem(states=MIXED, jumps=[fq.Switching("x", CHAIN)]), "a Discrete one"),
        (lambda: problem(states=MIXED, jumps=[fq.Switching(1, [[0]])]), "each of the 2 values"),
        (lambda: problem(states=MIXED, drift=lambda t, s, a: s), "Discrete axis has no row"),
        (lambda: problem(states=MIXED[1], drift=1), "needs a Box"),
        (lambda: problem(states=[MIXED[0], MIXED[0]]), "distinct"),
        (lambda: problem(jumps=[fq.Jump(1, lambda t, s: s)]), r"jumps\[0\].to\(t, s, a\) failed"),
        (lambda: problem(domain=lambda s: s[0] > 0), "returned a bool"),
        (lambda: problem(average=True), "needs horizon=inf"),
    ],
)
def test_a_faulty_statement_is_refused(make, message):
    with pytest.raises(fq.ProblemError, match=message):
        make()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"jumps": [fq.Jump(lambda t, s, a: s[0], [0, 0])]}, {}, r"jumps\[0\] has the negative"),
        ({"jumps": [fq.Jump(1, lambda t, s, a: s + 1)]}, {}, "outside the discrete sets"),
        ({"jumps": [fq.Event(0.5, lambda t, s: s / 2)]}, {}, "outside the discrete sets"),
        ({"jumps": [fq.Switching(1, lambda t, s, a: jnp.eye(2))]}, {}, "must sum to 0"),
        ({"interventions": [flip(0)]}, {}, "free cycle"),
        ({"interventions": [flip(lambda t, s: 3 * s[1] - 1)]}, {}, "free cycle"),
        ({"interventions": [fq.Push(1, 2), fq.Push(-2, -3)]}, {}, "free cycle"),
        ({"interventions": [flip(-1)], "delta": 0.1}, {}, "with a delta. Use delta=None"),
        ({"interventions": [flip(-1)]}, {"method": "dqn"}, "finite differences"),
        ({"average": True, "horizon": math.inf, "delta": 0.1}, {}, "Use delta=None"),
        ({"delta": 0.1}, {"representation": fq.Chebyshev()}, r"Discrete state.*Use Grid\(\)"),
        ({"delta": 0.1}, {"block": fq.DenseBlock()}, "KernelBlock"),
    ],
)
def test_a_faulty_problem_is_refused_before_any_sweep(given, options, message):
    with pytest.raises(fq.ProblemError, match=message):
        fq.solve(problem(**{"states": MIXED, "delta": None} | given), 0.1, **options)


def test_what_knows_only_diffusions_says_so():
    jumping, plain = problem(jumps=fq.Jump(1, 0)), problem()
    with pytest.raises(fq.ProblemError, match="for diffusions"):
        fq.theory.constants(jumping)
    pushed = problem(interventions=fq.Push(1, -1))
    with pytest.raises(fq.ProblemError, match="interventions is not supported"):
        fq.solve_fixed(pushed, fq.Plan.uniform(plain, 8))


def test_a_set_of_vectors_that_is_no_product_and_a_set_of_one():
    corners = fq.Discrete([[0, 0], [1, 0], [0, 1]])
    given = problem(
        reward=lambda t, s, a: 1 / (2 - s[0] - s[1]) + s[2],  # Infinite at the fourth corner.
        jumps=[fq.Switching(0, [[-1, 0, 1], [0, 0, 0], [0, 0, 0]])],
        states=[corners, fq.Discrete([5])],
        horizon=math.inf,
        delta=None,
        discount=1,
    )
    sol = fq.solve(given, 1e-4)
    assert sol.value(0, [[0, 0, 5], [0, 1, 5]]) == pytest.approx([5.75, 6], abs=sol.error)
    law = sol.distribution(start=[0, 0, 5])
    assert law.expect(lambda s: s) == pytest.approx([0, 1, 5])
    with pytest.raises(fq.DomainError):
        sol.value(0, [1, 1, 5])
    with pytest.raises(fq.ProblemError, match="needs a start"):
        sol.distribution(1.0)
    with pytest.raises(fq.ProblemError, match="average=True"):
        _ = sol.gain

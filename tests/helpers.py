"""Small problems, and the promise as an assertion."""

import numpy as np

import fbsde_q as fq


def problem(**given):
    return fq.Problem(**{"states": fq.Box([-1], [1]), "horizon": 1, "delta": 0.1} | given)


def states(problem, count=2001):
    """Points between the nodes, with the faces."""
    box = problem.states
    unit = np.random.default_rng(1).random((count, box.dim))
    unit[::9] = unit[::9].round()
    return box.low * (1 - unit) + box.high * unit


def assert_promise(problem, exact, eps, **options):
    """true error <= sol.error <= eps, at every decision time. `exact` is V(t, rows of states)."""
    sol = fq.solve(problem, eps, **{"method": "grid"} | options)
    s = states(problem)
    true = max(np.abs(sol.value(t, s) - np.squeeze(exact(t, s))).max() for t in sol.times)
    assert true <= sol.error <= eps
    return sol

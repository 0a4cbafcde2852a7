"""Small problems, and the promise as an assertion."""

import contextlib
import itertools

import jax
import numpy as np

import fbsde_q as fq


def problem(**given):
    return fq.Problem(**{"states": fq.Box([-1], [1]), "horizon": 1, "delta": 0.1} | given)


@contextlib.contextmanager
def compilations():
    """Collect the names of the programs that are compiled meanwhile."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if "backend_compile" in event:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def states(problem, count=2001):
    """Points between the nodes, with the faces."""
    box = problem.states
    unit = np.random.default_rng(1).random((count, box.dim))
    unit[::9] = unit[::9].round()
    return box.low * (1 - unit) + box.high * unit


def assert_promise(problem, exact, eps, q=None, sharpness=20, **options):
    """true error <= sol.error <= eps, in V and in Q, at every decision time; and not far above.

    `exact` is V(t, rows of states), and `q` is Q(t, rows of states, one action). With nothing to
    choose and no stopping, Q is V.
    """
    sol = fq.solve(problem, eps, **{"method": "grid"} | options)
    s, actions = states(problem), problem.actions._draw(np.random.default_rng(2), 7, on_faces=0.3)
    if q is None:
        assert problem.delta is None or (np.ptp(actions) == 0 and problem.stopping is None)
    misses = [sol.value(t, s) - np.squeeze(exact(t, s)) for t in sol.times]
    for t, a in itertools.product(sol.times, np.unique(actions, axis=0)):
        wanted = np.squeeze(exact(t, s) if q is None else q(t, s, a)) + 0 * s[:, 0]
        known = ~np.isnan(wanted)  # `q` gives NaN for an infeasible action.
        misses.append(sol.q(t, s[known], a) - wanted[known])
    true = max(np.abs(x).max(initial=0) for x in misses)
    assert true <= sol.error <= eps
    # An estimate far below eps costs nothing, however loose it is.
    assert sol.error <= max(sharpness * true, eps / sharpness)
    return sol

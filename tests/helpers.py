"""Small problems, plans made by hand, and the promise as an assertion."""

import numpy as np

import fbsde_q as fq
from fbsde_q._accuracy.coefficients import Sampler
from fbsde_q._accuracy.planner import Draft, Planner
from fbsde_q._accuracy.walls import region_of
from fbsde_q._problem.model import model_of
from fbsde_q._problem.schedule import Schedule


def problem(**given):
    return fq.Problem(**{"states": fq.Box([-1], [1]), "horizon": 1, "delta": 0.1} | given)


def even_plan(problem, cells, *, pad=0, actions=7, substeps=1, quadrature=7, degree=3, memory=4e9):
    """`cells` equal cells a side in the box, and `pad` more past each open face."""
    sampler, box = Sampler(problem, model_of(problem)), problem.states
    states = []
    for low, high, faces in zip(box.low, box.high, box.boundary, strict=True):
        before, after = (pad * (face == "open") for face in faces)
        edges = low + (high - low) / cells * np.arange(-before, cells + after + 1)
        states.append((edges, (before, before + cells - (faces[0] == "periodic"))))
    choices = problem.actions
    axes = (
        list(np.linspace(choices.low, choices.high, actions).T) if hasattr(choices, "low") else []
    )
    schedule = Schedule(problem.horizon, problem.delta)
    planner = Planner(sampler, schedule, region_of(sampler, []), degree, int(memory))
    return planner.plan(Draft(states, axes, substeps, quadrature))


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

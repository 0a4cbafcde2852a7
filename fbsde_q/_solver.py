import math
from ._accuracy.refinement import *
from ._bellman.cost import default_memory
from ._problem.model import model_of
from ._problem.errors import ToleranceError
from ._solution.solution import Solution
from ._solution.report import Report


def solve(problem, eps, method="grid", throw=False, max_seconds=60):
    model = model_of(problem)
    limits = Limits(default_memory(), max_seconds)
    r = Refinement(problem, model, Schedule(problem.horizon, problem.delta), 3, limits)
    cause = None
    try:
        r.run(eps, lambda p: lambda: None)
    except Stop as e:
        cause = str(e)
    l = r.best
    assert l, cause
    return Solution._of(
        problem,
        model.terminal,
        l.plan,
        l.estimate.table,
        None,
        Report(
            "grid",
            eps,
            l.named_terms,
            l.where,
            tuple(r.history),
            {"targets": limits.elapsed},
            0,
            cause,
        ),
    )

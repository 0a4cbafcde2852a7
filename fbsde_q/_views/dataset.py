"""A solution as an xarray dataset."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem.errors import ProblemError, whole_number
from .._problem.sets import Discrete
from .slices import Along, At, Slice, Solved, covered_times, names_of, optional

# By default: the most points on an axis, and at all times together.
_MOST_ON_AN_AXIS, _MOST_POINTS = 201, 10**6
_MOST_BYTES = 2 * 10**9
_OWN_NAMES = ("t", "value", "policy", "stop", "q", "action", "choice", "choices")


def dataset_of(solution: Solved, points: int | Sequence[int] | None, along: Along, at: At) -> Any:
    xarray, plan, times = optional("xarray", "xarray"), solution.plan, covered_times(solution)
    cut, choices = Slice.of(solution, along, at, plan._mesh.states.dim), plan._mesh.choices
    for name in {*_OWN_NAMES} & {*names_of(plan._mesh.states, "s")}:
        raise ProblemError(
            f"A state is named {name!r}, and the dataset keeps {_OWN_NAMES} for itself."
        )
    if points is None:
        each = int((_MOST_POINTS / len(times)) ** (1 / len(cut.axes)))
        points = max(min(each, _MOST_ON_AN_AXIS), 3)
    if np.shape(points) not in ((), (len(cut.axes),)):
        raise ProblemError(f"points must be one number, or one for each of {len(cut.axes)} axes.")
    counts = [whole_number("points", x, 2) for x in np.resize(points, len(cut.axes))]
    is_unconstrained = solution._table.model.feasible is None
    listed = choices.values if isinstance(choices, Discrete) and is_unconstrained else ()
    per_point = len(times) * (2 + choices.dim + len(listed)) + plan._mesh.states.dim
    needed = 8 * math.prod(counts) * per_point
    if needed > _MOST_BYTES:
        raise ProblemError(
            f"The dataset needs about {needed / 1e9:.3g} GB, and the limit is "
            f"{_MOST_BYTES / 1e9:g} GB. Ask for fewer points, or for a slice with along= and at=."
        )
    lines, dims = cut.lines(counts), ["t", *cut.names]
    s = cut.states(lines)

    def at_all_times(query: Any, *more: Any) -> np.ndarray:
        return np.stack([query(t, s, *more) for t in times])

    variables = {
        "value": (dims, at_all_times(solution.value)),
        "policy": ([*dims, "action"], at_all_times(solution.policy)),
    }
    coordinates = {"t": times, **dict(zip(cut.names, lines, strict=True)), **cut.fixed}
    coordinates["action"] = list(names_of(choices, "a"))
    if solution._table.model.stopping is not None:
        variables["stop"] = dims, at_all_times(solution.stop)
    if len(listed):
        q = np.stack([at_all_times(solution.q, a) for a in listed], -1)
        variables["q"] = [*dims, "choice"], q
        coordinates["choices"] = ["choice", "action"], listed
    facts = {}
    if report := solution.report:  # netCDF has no booleans.
        facts = {"error": report.error, "eps": report.eps, "converged": int(solution.converged)}
    return xarray.Dataset(variables, coordinates, facts)

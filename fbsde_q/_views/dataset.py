"""A solution as an xarray dataset."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem.errors import ProblemError, whole_number
from .._problem.sets import Discrete
from .slices import Along, At, Slice, Solved, at_members, covered_times, names_of, optional

# The default limits on the points: per axis, and in total over all times.
_MOST_ON_AN_AXIS, _MOST_POINTS = 201, 10**6
_MOST_BYTES = 2 * 10**9
_OWN_NAMES = ("t", "value", "policy", "stop", "q", "action", "choice", "choices")


def dataset_of(solution: Solved, points: int | Sequence[int] | None, along: Along, at: At) -> Any:
    xarray, plan, times = optional("xarray", "xarray"), solution.plan, covered_times(solution)
    cut, choices = Slice.of(solution, along, at, plan._mesh.states.dim), plan._mesh.choices
    own = _OWN_NAMES + ("intervene", "state") * bool(solution._table.model.interventions)
    for name in {*own} & {*names_of(plan._mesh.states, "s")}:
        raise ProblemError(f"A state is named {name!r}, and the dataset keeps {own} for itself.")
    if points is None:
        members = math.prod(len(x) for x, y in zip(cut.lines(2), cut.is_discrete, strict=True) if y)
        each = int(
            (_MOST_POINTS / len(times) / members) ** (1 / (cut.is_discrete.count(False) or 1))
        )
        points = max(min(each, _MOST_ON_AN_AXIS), 3)
    if np.shape(points) not in ((), (len(cut.axes),)):
        raise ProblemError(f"points must be one number, or one for each of {len(cut.axes)} axes.")
    counts = [whole_number("points", x, 2) for x in np.resize(points, len(cut.axes))]
    counts = [
        len(x) if y else k for k, x, y in zip(counts, cut.lines(2), cut.is_discrete, strict=True)
    ]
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
        return np.stack([at_members(query, cut.box, s, *more, t=t) for t in times])

    variables = {
        "value": (dims, at_all_times(solution.value)),
        "policy": ([*dims, "action"], at_all_times(solution.policy)),
    }
    coordinates = {"t": times, **dict(zip(cut.names, lines, strict=True)), **cut.fixed}
    coordinates["action"] = list(names_of(choices, "a"))
    if solution._table.model.stopping is not None:
        variables["stop"] = dims, at_all_times(solution.stop)
    if solution._table.model.interventions:
        variables["intervene"] = [*dims, "state"], at_all_times(solution.intervene)
        coordinates["state"] = list(names_of(cut.box, "s"))
    if len(listed):
        q = np.stack([at_all_times(solution.q, a) for a in listed], -1)
        variables["q"] = [*dims, "choice"], q
        coordinates["choices"] = ["choice", "action"], listed
    facts = {}
    if report := solution.report:  # netCDF has no booleans.
        facts = {"error": report.error, "eps": report.eps, "converged": int(solution.converged)}
    if solution._table.model.is_average:
        facts["gain"] = float(solution.gain)
    return xarray.Dataset(variables, coordinates, facts)

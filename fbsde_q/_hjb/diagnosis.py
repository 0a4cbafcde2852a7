"""Faults of the problem itself, as diagnosed from a finite-difference solution."""

import dataclasses

import numpy as np

from .._arrays import floats
from .._bellman.scheme import Mesh
from .._limits import NOT_CONVERGED, Failure
from .._problem.errors import THROUGH_AN_OPEN_FACE, DeadEnd, show
from .._problem.model import Model
from .._problem.sampler import Sampler
from .._problem.sets import Box
from .._survey.scouting import rest_of_series
from .backward import BackwardSolution, solve_backward
from .grids import Grids
from .system import DEAD_ENDS, FAILED, PENALTY, giving_up
from .time_stepping import FiniteDifferences

WITHOUT_LIMIT = Failure(
    "The value is infinite: an unbounded action earns without limit. Bound the actions, or give "
    "them a cost. If it pushes against a reflecting face, make that face 'constrain'."
)
_LOWER_CAP = 100
_OF_A_SEARCH = 0.1  # The share of eps by which two searches over the same actions may differ.


def check_dead_ends(
    grids: Grids, mesh: Mesh, solution: BackwardSolution, bounds: np.ndarray, eps: float
) -> None:
    """Raise if the process cannot avoid states with an undefined function or no feasible action."""
    why = THROUGH_AN_OPEN_FACE
    if bounds[DEAD_ENDS] < max(eps, 0.01 * grids.scales.value):
        return
    rows, *nodes = np.nonzero(np.isclose(solution.values, -PENALTY * grids.scales.value, rtol=1e-5))
    s = np.array([x[k] for x, k in zip(mesh.space.nodes, nodes, strict=True)]).T
    box = grids.sampler.problem.states
    distances = (abs(s - s.clip(box.low, box.high)) / (box.high - box.low)).max(axis=1)
    for k in np.argsort(distances, kind="stable")[:1]:
        t = grids.lines[0].x[rows[k]]
        grids.sampler.checked(np.hstack([t, s[k], mesh.actions.nodes[-1]])[:, None], why)
        for side in grids.sides:
            if side.edge is not None and side.is_wall and s[k, side.axis] == floats(side.end):
                grids.sampler.checked(side.edge.undefined, why)
        outside = (
            "which feasible actions can reach from the box. Allow an action there, or give that "
            "face another boundary, such as 'constrain'"
        )
        place = "in the box" if distances[k] == 0 else outside
        raise DeadEnd(f"No action is feasible at t={t:.6g}, s={show(s[k])}, {place}.")
    for side in sorted(grids.sides, key=lambda x: x.rarity[-1]):
        if side.edge is not None and side.is_wall:
            grids.sampler.checked(side.edge.undefined, why)


def unreachable(
    model: Model,
    mesh: Mesh,
    scheme: FiniteDifferences,
    solution: BackwardSolution,
    asked: list[np.ndarray],
) -> Failure | None:
    """Return a failure that names a state from which the process cannot reach an exit.

    The result is None unless the problem is of the kind that `giving_up` puts a floor under.
    """
    if (payoff := giving_up(model, scheme.settings, mesh.is_stationary)) == -np.inf:
        return None
    values = np.where(solution.inside, solution.values[0], np.inf)[np.ix_(*asked)]
    node = np.unravel_index(values.argmin(), values.shape)
    s = [x[mask][k] for x, mask, k in zip(mesh.space.nodes, asked, node, strict=True)]
    verb = "cannot" if values.min() < payoff / 2 else "can only just"
    return Failure(
        f"From s={show(s)} the process {verb} reach an exit. Where it cannot, the value is "
        "infinite, so eps cannot hold there or close by. Ask with where= for states clear of those."
    )


def past_the_cap(
    model: Model,
    mesh: Mesh,
    scheme: FiniteDifferences,
    shape: tuple[int, ...],
    solution: BackwardSolution,
    eps: float,
) -> float:
    """Estimate what V gains from actions past the large number that stands for an infinite one.

    The losses from two lower caps start a geometric series. A singular control loses nothing.
    """
    choices = mesh.choices
    if not isinstance(choices, Box) or choices._is_bounded:
        return 0.0

    def loss(factor: float) -> float:
        capped = dataclasses.replace(mesh, choices=choices._in_units(choices._sizes / factor))
        values = solve_backward(model, capped, scheme, shape).values
        return float((solution.values[0] - values[0])[mesh.grid.in_box].max())

    last, noise = loss(_LOWER_CAP), _OF_A_SEARCH * eps
    return rest_of_series(loss(_LOWER_CAP**2) - last - noise, last, 0) if last > noise else 0.0


def failure_of(sampler: Sampler, mesh: Mesh, solution: BackwardSolution) -> Failure | None:
    """Return the failure of a solve whose policy iteration did not converge, or else None."""
    if solution.residual < FAILED and np.isfinite(solution.values[:, solution.inside]).all():
        return None
    is_undiscounted = mesh.is_stationary and sampler.rates.min() <= 0
    if is_undiscounted and not (sampler.model.is_average or sampler.model.interventions):
        return NOT_CONVERGED
    advice = "an unbounded action earns without limit. Bound the actions, or give a delta."
    if solution.kinds.max() >= 0:
        advice = "a cycle of interventions earns more than it costs. Check their rewards."
    elif sampler.model.is_average:
        advice = "the process does not forget where it began. Try a small discount instead."
    return Failure(
        f"Policy iteration does not converge on {mesh.space}: its residual is "
        f"{solution.residual:.2g} times its tolerance. The value may be infinite, as when {advice}"
    )

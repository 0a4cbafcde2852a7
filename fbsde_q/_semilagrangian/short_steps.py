"""What deciding more often would gain, when continuous control is solved by halving delta."""

import dataclasses
import math
from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays import floats
from .._bellman.decision import feasible_nodes
from .._bellman.scheme import Mesh, Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._bellman.time_grid import Row
from .._problem.model import Model
from .operators import HostBackups

# The times of the extra decisions, as fractions of the step that they split.
SPLITS = (*(0.25**k for k in range(7)), 0)


def short_step_gain(model: Model, scheme: Scheme, iterates: Iterates) -> float:
    """Find the most that V gains, in the box, from splitting one decision at ever earlier moments.

    It is a lower bound on the distance to the limit. While delta is too long to use a brief
    opportunity, such as waiting at a kink of a stopping payoff, halving it leaves V unchanged.
    """
    time_grid, gain = scheme.mesh.time_grid, 0.0
    rows, mesh = time_grid.rows, scheme.mesh
    for duration in np.unique(rows.duration[time_grid.covered]):
        covered = np.flatnonzero(time_grid.covered & (rows.duration == duration)).tolist()
        later: list[Any] = [iterates.later(time_grid.row(k)) for k in covered]
        for end, start in pairwise(SPLITS):
            short = scheme.with_steps(substeps=math.ceil(scheme.steps.substeps * (end - start)))
            backups, length = (
                HostBackups.of(Splitting(), model, short),
                float(duration * (end - start)),
            )
            pairs = zip(later, floats(rows.t[covered] + duration * start).tolist(), strict=True)
            later = [backups.decided(backups(v, Row(0, t, length, 0)), t) for v, t in pairs]
        for k, v in zip(covered, later, strict=True):
            rise = (v - iterates.values[k]) * _is_clear_of_dead_ends(mesh, model, rows.t[k])
            rise = np.broadcast_to(rise, (mesh.actions.size, *v.shape))
            gain = max(gain, mesh.space.largest(np.asarray(mesh.crop(rise))[None]))
    return gain


def _is_clear_of_dead_ends(mesh: Mesh, model: Model, t: float) -> Any:
    """Mark the nodes where no action leads to a dead end, which is known only for whole steps."""
    if mesh.viable is None:
        return True
    own, plain = (
        feasible_nodes(model, x, t) for x in (mesh, dataclasses.replace(mesh, viable=None))
    )
    return np.asarray((own == plain).all(axis=0) & own.any(axis=0))

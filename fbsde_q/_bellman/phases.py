"""Choose the schedules to sweep for `times="all"`.

A schedule's phase is the duration of its last step. Q is interpolated in the square root of the
phase, which is refined like any other axis.
"""

import numpy as np

from .._problem.schedule import Schedule
from .._spaces.placement import place_nodes
from .time_grid import SLACK, TimeGrid

# Each phase costs a whole sweep, but their number grows slowly as this share of eps shrinks.
_SHARE = 0.3


def first(decisions: Schedule) -> TimeGrid:
    return _placed(decisions, np.sqrt([0, decisions.delta]), np.full(2, decisions.delta**0.5 / 6))


def refined(
    time_grid: TimeGrid, profile: np.ndarray, eps: float, stride: float
) -> tuple[TimeGrid, float]:
    """Refine the phases to their share of `eps`. Return the time grid and its expected error."""
    allowed, worst = _SHARE * eps, profile.max(initial=0)
    if worst <= allowed or time_grid.phases is None:
        return time_grid, worst
    roots = np.sqrt(time_grid.phases)
    # A change of the best action is a kink in time, so the order can be far below the cubic's.
    finer = np.clip((2 * profile / allowed) ** (1 / 3), 1, max(stride**0.5, 2))
    return _placed(time_grid.decisions, roots, np.gradient(roots) / finer), allowed


def _placed(decisions: Schedule, roots: np.ndarray, widths: np.ndarray) -> TimeGrid:
    own = decisions.last_duration
    is_whole = decisions.steps == 1 or own > decisions.delta - SLACK * decisions.horizon
    longest = own if is_whole else decisions.delta
    edges, (_, index) = place_nodes(roots, widths, (0, own**0.5), (0, longest**0.5), periodic=False)
    phases = edges**2
    phases[[index, -1]] = own, longest
    return TimeGrid(decisions, phases=tuple(phases.tolist()))

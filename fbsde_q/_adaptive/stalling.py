"""When to stop refining, and what to tell the user then."""

from .._limits import NOT_CONVERGED, Failure, has_stalled, more_precision
from .level import History, Level

_MOST_LEVELS = 16
# Levels in a row that may fail to cut the error by a fifth.
_PATIENCE = 3


def largest(level: Level) -> str:
    name = max(level.terms, key=level.terms.__getitem__)
    return f"The largest term is '{name}', and the error sits at {level.where}."


def stalled(level: Level, history: History, rounding: float, eps: float) -> Failure | None:
    """Return a failure if the last levels show that more refinement would not help."""
    errors = [attempt.error for attempt in history]
    recent, earlier = errors[-_PATIENCE:], errors[1:-_PATIENCE]
    # A level that first sees a feature raises the error, which then has to fall from there.
    is_falling = not has_stalled(errors[-1:], errors[-2:-1])
    is_stalled = len(errors) >= _MOST_LEVELS or (has_stalled(recent, earlier) and not is_falling)
    # An error as large as the values makes any action seem best, and so inflates all terms.
    mesh = level.plan._mesh
    is_sound = level.error < abs(mesh.space.heights(level.values[0])).max() / 10
    name = max(level.terms, key=level.terms.__getitem__)
    if rounding > eps and is_sound and level.terms[name] > 4 * rounding:
        return Failure(
            f"{largest(level)} If a function is abrupt there, smooth it. Rounding is over eps as "
            f"well, at {rounding:.2g}. {more_precision()}"
        )
    if (rounding > eps and is_sound) or (is_stalled and rounding > level.error / 4):
        return Failure(f"At its worst, rounding alone is {rounding:.2g}. {more_precision()}")
    if not is_stalled:
        return None
    if name == "iteration" and (is_sound or not mesh.is_stationary):
        return NOT_CONVERGED
    return Failure(
        f"Refining has stopped helping. {largest(level)} If a function jumps or is singular there, "
        "smooth it or move the box off it; otherwise raise eps."
    )

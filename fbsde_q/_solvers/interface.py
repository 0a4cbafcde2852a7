"""What the adaptive loop asks of a solver."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from .._error.scope import LocalErrors
from .._limits import NOT_CONVERGED, Failure, Limits, has_stalled, more_precision
from .._network.targets import Targets
from .._options import Options
from .._plan import Plan
from .._problem.model import Model
from .._problem.sampler import Sampler
from .._results.report import Attempt

_Setup = TypeVar("_Setup")
_Result = TypeVar("_Result")

_MOST_LEVELS = 16
# Levels in a row that may fail to cut the error by a fifth.
_PATIENCE = 3

History = tuple[Attempt, ...]


@dataclasses.dataclass(frozen=True)
class Level:
    """One level of refinement: a solve on one discretisation, with its estimated error.

    Attributes:
        values: the arrays for `table_of`, one for `plan` and one for any coarser plan within it.
        targets: for each entry of `values`, the targets on which a network could be trained.
        state: whatever the solver needs to refine this level.
        facts: further fields of the `Report`.
        own_terms: this level's own error terms, for the history, if `terms` include earlier levels.
        local: the part of the error that is known node by node, if any is.
        kinks: for each state, the nodes that must stay on a kink or a discontinuity of a function.
        shapes: the padded grid shapes for which finite differences have been compiled so far.
    """

    plan: Plan
    values: tuple[Any, ...]
    terms: dict[str, float]
    where: str
    state: Any
    targets: tuple[Targets, ...] = ()
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    own_terms: dict[str, float] | None = None
    local: LocalErrors | None = None
    kinks: tuple[Any, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def error(self) -> float:
        return sum(self.terms.values())


@dataclasses.dataclass(frozen=True)
class AbstractSolver(abc.ABC, Generic[_Setup, _Result]):
    """A scheme, its error estimate and its rule of refinement. It holds no state.

    A setup is a discretisation, and whatever a solve on it starts from. `eps` is the error that
    the loop aims for.
    """

    sampler: Sampler
    options: Options

    @abc.abstractmethod
    def start(self, eps: float) -> _Setup | Failure: ...

    @abc.abstractmethod
    def solve(self, setup: _Setup, eps: float) -> _Result | Failure: ...

    @abc.abstractmethod
    def estimate(self, setup: _Setup, result: _Result, eps: float) -> Level: ...

    @abc.abstractmethod
    def refine(self, level: Level, history: History, eps: float) -> _Setup | Failure:
        """Choose the setup to try after `level`, which is the last entry of `history`."""

    @property
    def model(self) -> Model:
        return self.sampler.model

    @property
    def limits(self) -> Limits:
        return self.options.limits


def largest(level: Level) -> str:
    name = max(level.terms, key=level.terms.__getitem__)
    return f"The largest term is '{name}', and the error sits at {level.where}."


def stalled(level: Level, history: History, rounding: float, eps: float) -> Failure | None:
    """Return a failure if the last levels show that more refinement would not help."""
    errors = [attempt.error for attempt in history]
    recent, earlier = errors[-_PATIENCE:], errors[1:-_PATIENCE]
    is_stalled = len(errors) >= _MOST_LEVELS or has_stalled(recent, earlier)
    # With an infinite horizon, errors as large as the values feed back, and inflate all terms.
    mesh = level.plan._mesh
    is_sound = (
        not mesh.is_stationary or level.error < abs(mesh.space.heights(level.values[0])).max() / 10
    )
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
    if name == "iteration" and is_sound:
        return NOT_CONVERGED
    return Failure(
        f"Refining has stopped helping. {largest(level)} If a function jumps or is singular there, "
        "smooth it or move the box off it; otherwise raise eps."
    )

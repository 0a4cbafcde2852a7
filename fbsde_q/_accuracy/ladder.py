"""Refine until the error is within eps, or say why it never will be: what all ways of it share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np

from .._bellman.cost import Cost
from .._bellman.plan import Plan
from .._bellman.timetable import Timetable
from .._dynamics.region import Region
from .._problem.errors import ProblemError, show
from .coefficients import BATCH, Sampler
from .limits import Limits, Progress, Stop, more_precision
from .oddities import fading_exit, noise_jump
from .reach import Reach
from .scouts import Scouts
from .walls import bounds, find_walls

MOST_STEPS = 10**6
# A share of eps too small to plan for.
NEGLIGIBLE = 0.01
_MOST_LEVELS = 16
# Levels in a row that may fail to cut the error by a fifth.
_PATIENCE = 3

UNSETTLED = (
    "The values do not settle. Under the best policy the process may never end, or last for too "
    "many steps. Raise the discount or delta, or use a finite horizon."
)

# Of a sweep: its table; g or the stationary V; and V at each row.
Iterates = tuple[np.ndarray, np.ndarray, list[np.ndarray]]


class Measured(Protocol):
    """A sweep, and its error."""

    @property
    def plan(self) -> Plan: ...

    @property
    def iterates(self) -> Iterates: ...

    @property
    def reach(self) -> Reach: ...

    @property
    def error(self) -> float: ...

    @property
    def named_terms(self) -> dict[str, float]: ...

    @property
    def where(self) -> str: ...


_Level = TypeVar("_Level", bound=Measured)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One level of refinement, as `sol.report.history` lists it."""

    plan: Plan
    error: float
    terms: dict[str, float]
    seconds: float
    ended: float  # In seconds since the solve began.


class Ladder(abc.ABC, Generic[_Level]):
    """The loop over levels. `best` and `history` hold what it has found, also after a `Stop`."""

    def __init__(
        self,
        sampler: Sampler,
        timetable: Timetable,
        representation: Any,
        limits: Limits,
        admit: Callable[[Cost], None],
        seed: _Level | None = None,
    ) -> None:
        """`admit` raises `Stop` for a grid that is of no use to the caller.

        `seed` is a solution with a longer delta, to start from.
        """
        self.sampler, self.timetable, self.seed = sampler, timetable, seed
        self.representation, self.limits, self.admit = representation, limits, admit
        self.best: _Level | None = None
        self.history: list[Attempt] = []

    def run(
        self,
        eps: float,
        share: float,
        bar: Progress,
        enough: Callable[[_Level], bool] = lambda level: False,
    ) -> _Level:
        """A level within that `share` of eps, or `enough`; or else the best, if within eps."""
        try:
            return self._refine(share * eps, bar, enough)
        except Stop:
            if self.best is None or self.best.error > eps:
                raise
            return self.best

    @abc.abstractmethod
    def _refine(self, eps: float, bar: Progress, enough: Callable[[_Level], bool]) -> _Level: ...

    @property
    def _step(self) -> float:
        """The longest decision."""
        return min(self.timetable.decisions.delta, self.timetable.decisions.horizon)

    def _survey(self, eps: float) -> tuple[Scouts, Region, Reach]:
        """Where the process goes, before any sweep."""
        self._refuse_at_once()
        self.first = len(self.history)  # A second run starts its count afresh.
        walls = find_walls(self.sampler)
        scouts = Scouts(self.sampler, self.timetable.schedules[0], walls)
        region = Region.of(self.sampler.problem.states, bounds(self.sampler, walls))
        if self.sampler.model.feasible is not None:
            points = self.sampler.draw(BATCH // 8, on_faces=0.3)
            points[0] = np.resize(self.timetable.rows.t, len(points[0]))
            scouts.legality.refuse(points[: 1 + self.sampler.n])
        reach = self.seed.reach if self.seed else scouts.reach(NEGLIGIBLE * eps)
        if (point := noise_jump(self.sampler, reach)) is not None:
            raise Stop(
                f"diffusion jumps at s={show(point[1 : 1 + self.sampler.n])}, along a state that "
                "it moves. Smooth the jump, with jnp.tanh for example."
            )
        return scouts, region, reach

    def _record(self, level: _Level, began: float) -> _Level:
        """The best so far."""
        now = self.limits.elapsed
        self.history.append(Attempt(level.plan, level.error, level.named_terms, now - began, now))
        if self.best is None or level.error < self.best.error:
            self.best = level
        return self.best

    def _refuse_at_once(self) -> None:
        if (steps := self.timetable.decisions.steps) > MOST_STEPS:
            raise Stop(
                f"horizon / delta is {steps:.3g} steps, and the limit is "
                f"{MOST_STEPS:.0e}. Use a larger delta."
            )
        box = self.sampler.problem.states
        if (
            np.spacing(np.abs(box.high).astype(jnp.result_type(float))) * 1024 > box.high - box.low
        ).any():
            raise Stop(
                f"The box is too narrow for so far from zero. Shift the state. {more_precision()}"
            )
        for on_faces in (0.0, 0.5):
            self.sampler.checked(self.sampler.draw(BATCH, on_faces), "That point is in the box.")
        model = self.sampler.model
        if (face := fading_exit(self.sampler)) is not None:
            raise ProblemError(
                f"The noise of state {face.axis} fades like a square root at its absorbing face, "
                "where the drift points inward. That is not supported: move the face a little."
            )
        is_endless = self.timetable.decisions.is_stationary and not (model.exits or model.stopping)
        if is_endless and self.sampler.rates.max() <= 0:
            raise ProblemError(
                "horizon=inf has no finite value, as discount is nowhere above 0 and nothing ends "
                "the process."
            )

    def _refuse_stall(self, level: _Level, rounding: float, eps: float) -> None:
        errors = [attempt.error for attempt in self.history[self.first :]]
        stalled = len(errors) >= _MOST_LEVELS or (
            len(errors) > _PATIENCE + 1
            and min(errors[-_PATIENCE:]) > 0.8 * min(errors[1:-_PATIENCE])
        )
        # With no horizon, errors as large as the values feed on themselves, and inflate all terms.
        is_endless = self.timetable.decisions.is_stationary
        is_sound = not is_endless or level.error < np.abs(level.iterates[0]).max() / 10
        if (rounding > eps and is_sound) or (stalled and rounding > level.error / 4):
            raise Stop(f"At its worst, rounding alone is {rounding:.2g}. {more_precision()}")
        if stalled:
            name = max(level.named_terms, key=level.named_terms.__getitem__)
            if name == "iteration" and is_sound:
                raise Stop(UNSETTLED)
            raise Stop(
                f"Refining has stopped helping. The largest term is '{name}', and the error sits "
                f"at {level.where}. If a function jumps or is singular there, smooth it or move "
                "the box off it; otherwise raise eps."
            )

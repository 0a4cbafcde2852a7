"""What one level of refinement leaves behind."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._bellman.scheme import Scheme
from .._bellman.sweep import Iterates
from .._error.scope import LocalErrors
from .._plan import Plan


class Sweep(NamedTuple):
    """A finished value iteration, on which a network can be trained."""

    scheme: Scheme
    iterates: Iterates
    # Given an axis and places on it, estimates the chance that the process gets to each.
    importance: Callable[[int, Any], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Level:
    """One level of refinement: a solve on one discretisation, with its estimated error.

    Attributes:
        values: the arrays for `table_of`, one for `plan` and one for any coarser plan within it.
        sweeps: for each entry of `values`, the value iteration that gave it, if one did.
        state: whatever the solver needs to refine this level.
        facts: further fields of the `Report`.
        own_terms: this level's own error terms, for the history, if `terms` include earlier levels.
        local: the part of the error that is known node by node, if any is.
        kinks: for each state, the nodes that must stay on a kink or a discontinuity of a function.
        shapes: the padded grid shapes for which finite differences have been compiled so far.
        is_guessed: whether the error of the cut-off rests on pilot paths alone.
    """

    plan: Plan
    values: tuple[Any, ...]
    terms: dict[str, float]
    where: str
    state: Any
    sweeps: tuple[Sweep, ...] = ()
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    own_terms: dict[str, float] | None = None
    local: LocalErrors | None = None
    kinks: tuple[Any, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    is_guessed: bool = False

    @staticmethod
    def unjudged(plan: Plan, values: tuple[Any, ...], **facts: Any) -> "Level":
        """Return a level whose error has not been estimated."""
        return Level(plan, values, {"not estimated": math.inf}, "no known place", None, facts=facts)

    @property
    def error(self) -> float:
        return sum(self.terms.values())


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One level of refinement, as `sol.report.history` lists it."""

    plan: Plan
    error: float
    terms: dict[str, float]
    seconds: float
    ended: float  # In seconds since the solve began.


History = tuple[Attempt, ...]

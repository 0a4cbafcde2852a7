"""What the adaptive loop asks of a solver."""

import abc
import dataclasses
from typing import Generic, TypeVar

from .._limits import Failure, Limits
from .._problem.model import Model
from .._problem.sampler import Sampler
from .level import History, Level
from .request import Request

_Setup = TypeVar("_Setup")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class AbstractSolver(abc.ABC, Generic[_Setup, _Result]):
    """A scheme, its error estimate and its rule of refinement. It holds no state.

    A setup is a discretisation, and whatever a solve on it starts from. `eps` is the error that
    the loop aims for.
    """

    sampler: Sampler
    request: Request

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
    def starts_quickly(self) -> bool:
        """Tell whether the first level takes little more than its compilation."""
        return False

    @property
    def model(self) -> Model:
        return self.sampler.model

    @property
    def limits(self) -> Limits:
        return self.request.limits

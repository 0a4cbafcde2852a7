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
    """A scheme, its error estimate and its rule of refinement.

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

    def level(self, setup: _Setup | Failure, eps: float) -> Level | Failure:
        """Solve on `setup` and estimate the error, or pass a failure on."""
        if isinstance(setup, Failure):
            return setup
        result = self.solve(setup, eps)
        return result if isinstance(result, Failure) else self.estimate(setup, result, eps)

    def sketch(self, eps: float) -> Level | Failure:
        """Find any answer in little more than the time to compile, if the steps are few.

        Its error may be unknown, and is then infinite.
        """
        return self.level(self.start(eps), eps)

    @property
    def model(self) -> Model:
        return self.sampler.model

    @property
    def limits(self) -> Limits:
        return self.request.limits

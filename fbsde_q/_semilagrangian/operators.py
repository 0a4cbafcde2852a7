"""Run any operator on any space from the host, on flat arrays wherever that is possible.

The blocks that see a whole table at once, the bases, and JAX's transformations all need arrays in
the shape of their space, for which `_bellman` has the same step.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, is_traced
from .._bellman import sweep as shaped
from .._bellman.scheme import Scheme
from .._bellman.splitting import Operator, Splitting, Untied
from .._bellman.time_grid import Row
from .._compiling import is_tracing
from .._devices import fetch
from .._limits import Tick, no_tick
from .._problem.model import Model
from .._spaces.grid import TensorGrid
from .sweep import GridBackups, sweep

_Value = Float[np.ndarray, "*grid"]
_Held = Float[np.ndarray, "actions *grid"]


class HostBackups(abc.ABC):
    """The steps of one operator, with their inputs and results on the host."""

    @staticmethod
    def of(
        operator: Operator | Untied, model: Model, scheme: Scheme, tick: Tick = no_tick
    ) -> "HostBackups":
        layer = operator.layers if isinstance(operator, Untied) else operator
        is_concrete = not (is_tracing() or is_traced(operator, model, scheme))
        is_grid = isinstance(scheme.mesh.space, TensorGrid)
        if is_grid and isinstance(layer, Splitting) and is_concrete:
            return _Flat(GridBackups(operator, model, scheme, tick))  # type: ignore[arg-type]
        return _Shaped(operator, model, scheme, tick)

    def __call__(self, v: _Value, row: Row) -> _Held:
        """Return Q at `row`, given V a step later."""
        return self.queued(v, row)()

    @abc.abstractmethod
    def queued(self, v: _Value, row: Row) -> Callable[[], _Held]:
        """Start that step, and return a function that waits for it."""

    @abc.abstractmethod
    def decided(self, q: _Held, t: float) -> _Value:
        """Return V at the time of `q`."""

    @abc.abstractmethod
    def terminal(self, guess: _Value | None = None) -> _Value:
        """Return what the last row is backed up from: g, or else the stationary V."""

    @abc.abstractmethod
    def table(self, guess: Any = None) -> Float[AnyArray, "rows *box actions"]:
        """Compute Q at every row, on the user's box. A stationary V starts from `guess`."""


class _Flat(HostBackups):
    def __init__(self, backups: GridBackups) -> None:
        self.backups, self.grid = backups, backups.grid

    def queued(self, v: _Value, row: Row) -> Callable[[], _Held]:
        return functools.partial(self.grid.fetch, self.backups(self.grid.put(v), row))

    def decided(self, q: _Held, t: float) -> _Value:
        return self.grid.fetch(self.backups.decided(self.grid.put(q), t))[0]

    def terminal(self, guess: _Value | None = None) -> _Value:
        return self.grid.fetch(self.backups.terminal(guess))[0]

    def table(self, guess: Any = None) -> np.ndarray:
        return sweep(self.backups, guess)


@dataclasses.dataclass
class _Shaped(HostBackups):
    operator: Operator | Untied
    model: Model
    scheme: Scheme
    tick: Tick

    @functools.cached_property
    def backups(self) -> shaped.Backups:
        return shaped.Backups(self.operator, self.model, self.scheme)

    def queued(self, v: _Value, row: Row) -> Callable[[], _Held]:
        q = self.backups(self.backups.placed(v[None]), row)
        return lambda: np.asarray(fetch(q))

    def decided(self, q: _Held, t: float) -> _Value:
        return np.asarray(fetch(self.backups.decided(self.backups.placed(q), t)))

    def terminal(self, guess: _Value | None = None) -> _Value:
        return np.asarray(fetch(self.backups.terminal(guess)))

    def table(self, guess: Any = None) -> AnyArray:
        return shaped.sweep(self.operator, self.model, self.scheme, guess, self.tick)

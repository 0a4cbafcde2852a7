"""Run any operator on any space from the host, on flat arrays wherever that is possible.

The blocks that see a whole table at once, the bases, and JAX's transformations all need arrays in
the shape of their space, for which `_bellman` has the same step.
"""

from typing import Any, Protocol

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


class HostBackups(Protocol):
    """Single steps whose inputs and results are on the host."""

    def __call__(
        self, v: Float[np.ndarray, "*grid"], row: Row
    ) -> Float[np.ndarray, "actions *grid"]:
        """Return Q at `row`, given V a step later."""

    def decided(
        self, q: Float[np.ndarray, "actions *grid"], t: float
    ) -> Float[np.ndarray, "*grid"]:
        """Return V at the time of `q`."""

    def terminal(self, guess: np.ndarray | None = None) -> Float[np.ndarray, "*grid"]:
        """Return what the last row is backed up from: g, or else the stationary V."""


def tabulate(
    operator: Operator | Untied,
    model: Model,
    scheme: Scheme,
    guess: Any = None,
    tick: Tick = no_tick,
) -> Float[AnyArray, "rows *box actions"]:
    """Compute Q at every row, on the user's box. A stationary V starts from `guess`."""
    if _is_flat(operator, model, scheme):
        return sweep(GridBackups(operator, model, scheme, tick), guess)  # type: ignore[arg-type]
    return shaped.sweep(operator, model, scheme, guess, tick)


def host_backups(operator: Operator | Untied, model: Model, scheme: Scheme) -> HostBackups:
    if _is_flat(operator, model, scheme):
        return _Flat(GridBackups(operator, model, scheme))  # type: ignore[arg-type]
    return _Shaped(shaped.Backups(operator, model, scheme))


def _is_flat(operator: Operator | Untied, model: Model, scheme: Scheme) -> bool:
    layer = operator.layers if isinstance(operator, Untied) else operator
    is_concrete = not (is_tracing() or is_traced(operator, model, scheme))
    return (
        isinstance(scheme.mesh.space, TensorGrid) and isinstance(layer, Splitting) and is_concrete
    )


class _Flat:
    def __init__(self, backups: GridBackups) -> None:
        self.backups, self.grid = backups, backups.grid

    def __call__(self, v: np.ndarray, row: Row) -> np.ndarray:
        return self.grid.fetch(self.backups(self.grid.put(v), row))

    def decided(self, q: np.ndarray, t: float) -> np.ndarray:
        return self.grid.fetch(self.backups.decided(self.grid.put(q), t))[0]

    def terminal(self, guess: np.ndarray | None = None) -> np.ndarray:
        return self.grid.fetch(self.backups.terminal(guess))[0]


class _Shaped:
    def __init__(self, backups: shaped.Backups) -> None:
        self.backups = backups

    def __call__(self, v: np.ndarray, row: Row) -> np.ndarray:
        return np.asarray(fetch(self.backups(self.backups.placed(v[None]), row)))

    def decided(self, q: np.ndarray, t: float) -> np.ndarray:
        return np.asarray(fetch(self.backups.decided(self.backups.placed(q), t)))

    def terminal(self, guess: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(fetch(self.backups.terminal(guess)))

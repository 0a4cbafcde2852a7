"""The limits on a solve's time and memory, and the failure that says eps is out of reach."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from ._arrays import is_float64
from ._devices import Resources
from ._platform import platform

# Called after each step of a phase, or with 0 within a long one.
Tick = Callable[..., object]
# Starts a phase, given its label and its number of steps, if that is known.
Progress = Callable[[str, int | None], Tick]
# checkpointed(inputs, compute) returns compute(), or what a checkpoint holds for `inputs`.
Checkpointed = Callable[[Any, Callable[[], Any]], Any]

MOST_STEPS = 10**6


@dataclasses.dataclass(frozen=True)
class Failure:
    """A result that means eps is out of reach. `cause` says why, and what to try."""

    cause: str
    is_slow: bool = False  # Whether the scheme only converges too slowly, so another may succeed.
    is_late: bool = False  # Whether only the time has run out.
    is_large: bool = False  # Whether a grid is too large, though a plainer one may fit in memory.


NOT_CONVERGED = Failure(
    "The values do not settle. Under the best policy the process may never end, or last for too "
    "many steps. Raise the discount or delta, or use a finite horizon."
)


class OutOfTime(Exception):
    """Cancels a sweep or a round of training from within, once `max_seconds` has passed."""


def no_tick(steps: int = 1) -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Limits:
    resources: Resources
    max_seconds: float
    checkpointed: Checkpointed = lambda inputs, compute: compute()
    progress: Progress = lambda label, total: no_tick
    started: float = dataclasses.field(default_factory=time.perf_counter)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def is_late(self) -> bool:
        return self.elapsed > self.max_seconds

    def phase(self, label: str, total: int | None = None) -> Tick:
        """Start a phase. Return its tick, which advances the bar and may raise `OutOfTime`."""
        advance = self.progress(label, total)

        def tick(steps: int = 1) -> None:
            advance(steps)
            self.check()

        return tick

    def check(self) -> None:
        if self.is_late:
            raise OutOfTime(f"max_seconds={self.max_seconds:g} ran out. Raise it, or raise eps.")

    def lacks(self, needed: float, slack: float = 1) -> str | None:
        """Describe the shortfall if `needed` bytes exceed `slack` times the memory limit."""
        limit = self.resources.max_memory
        words = f"about {needed / 1e9:.3g} GB, and max_memory is {limit / 1e9:.3g} GB"
        return words if needed > slack * limit else None


def has_stalled(recent: Sequence[float], earlier: Sequence[float]) -> bool:
    """Tell whether the `recent` errors have failed to cut the `earlier` ones by a fifth."""
    return bool(earlier) and min(recent) > 0.8 * min(earlier)


def more_precision() -> str:
    if platform() == "tpu":
        return "A TPU has only float32, with a rough exp and log. Use a CPU or a GPU, or raise eps."
    if is_float64():
        return "Rescale the problem or raise eps."
    return (
        "Use float64: call jax.config.update('jax_enable_x64', True) at the start of the program, "
        "or set JAX_ENABLE_X64=1."
    )

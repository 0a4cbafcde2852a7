"""The limits on a solve, and how it stops when eps is out of reach."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from .._devices import Layout

# Called after each step of a phase.
Tick = Callable[[], object]
# Starts a phase, given its label and its number of steps, if that is known.
Progress = Callable[[str, int | None], Tick]
# Given all that a stage depends on and a way to compute it, gives its result. It may know it.
Recall = Callable[[Any, Callable[[], Any]], Any]


class Stop(Exception):
    """eps is out of reach. The message gives the cause and what to try."""


@dataclasses.dataclass(frozen=True)
class Limits:
    max_memory: int
    max_seconds: float
    layout: Layout
    recall: Recall = lambda inputs, compute: compute()
    started: float = dataclasses.field(default_factory=time.perf_counter)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def timed(self, tick: Tick) -> Tick:
        """`tick`, which then also stops the solve if its time is up."""

        def check() -> None:
            tick()
            if self.elapsed > self.max_seconds:
                raise Stop(f"max_seconds={self.max_seconds:g} ran out. Raise it, or raise eps.")

        return check


def more_precision() -> str:
    if jnp.result_type(float) == jnp.float64:
        return "Rescale the problem or raise eps."
    return (
        "Use float64: call jax.config.update('jax_enable_x64', True) at the start of the program, "
        "or set JAX_ENABLE_X64=1."
    )

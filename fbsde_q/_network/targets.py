"""What a network is trained on: the value iterates of a finished sweep."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from .._bellman.plan import Plan
from .._problem.model import Model
from .._problem.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Targets:
    model: Model
    plan: Plan
    schedule: Schedule
    table: Float[np.ndarray, "times *box actions"]
    values: list[Float[np.ndarray, "*grid"]]  # V at each decision time, and then at T.
    # For an axis, roughly the chance that the process gets from the box to each of some places.
    importance: Callable[[int, np.ndarray], np.ndarray]

"""The shapes to which grids are padded with unused nodes. Each new shape is compiled."""

import math
from collections.abc import Sequence

import numpy as np

from .._problem.choices import Choices
from .._problem.model import Model
from .._problem.sets import Box
from .system import is_split

# The sizes of a continuous axis, by the number of continuous axes.
_LADDERS = {
    1: 1 + 1024 * 4 ** np.arange(10),
    **dict.fromkeys((2, 3), 1 + np.outer(2 ** np.arange(20), [16, 20, 24]).ravel()),
}
# In two states, cheap steps take at least this size. It holds the far field and a first grid.
_ROOMY, _CHEAP = 81, 1 / 2
# The work of a split step at a node, and that of each action that it tries there.
_OF_THE_PASSES, _OF_A_TRY = 1 / 3, 1 / 24
WORTH_A_COMPILATION = 2e6  # The work that takes as long as compiling a step.
STEPS_IF_STATIONARY = 16  # Its one step costs about as much as so many others.


def work_at_a_node(
    model: Model, states: Box, choices: Choices, blocks: int, is_stationary: bool
) -> float:
    """Estimate the work of a step at one node, where that of policy iteration is 1."""
    if (
        not is_split(model, len(states._moving), choices, is_stationary)
        or model.feasible is not None
    ):
        return 1
    scans = blocks * (1 if choices.pieces is None else len(choices.pieces))
    tries = 0 if choices.is_single else scans * choices.block(0).shape[-1]
    return min(_OF_THE_PASSES + _OF_A_TRY * tries, 1)


def padded_shape(states: Box, shape: tuple[int, ...], work: float = 1) -> tuple[int, ...]:
    """Round a `shape` up, for steps that take this `work` at a node."""
    moving = states._moving
    ladder, least = _LADDERS[len(moving) or 1], _ROOMY * (len(moving) == 2 and work <= _CHEAP)
    sizes = ladder[np.searchsorted(ladder, np.maximum(shape, least))].tolist()
    return tuple(sizes[i] if i in moving else k for i, k in enumerate(shape))


def reused_shape(
    states: Box, shape: tuple[int, ...], work: float, steps: int, known: Sequence[tuple[int, ...]]
) -> tuple[int, ...]:
    """Choose among the `known` shapes one that wastes little, or else a new one."""
    own = padded_shape(states, shape, work)
    best = min((x for x in known if min(np.subtract(x, shape)) >= 0), key=math.prod, default=own)
    waste = (math.prod(best) - math.prod(own)) * max(steps, STEPS_IF_STATIONARY)
    return best if work * waste < WORTH_A_COMPILATION else own

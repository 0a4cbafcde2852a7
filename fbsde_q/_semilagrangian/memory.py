"""The memory of a sweep that estimates its error, known before anything is allocated."""

import math
from collections.abc import Sequence

from .._arrays import floats
from .._bellman.cost import Cost
from .._bellman.expectation import is_banded
from .._devices import Resources
from .channels import rows_of_errors
from .workspace import (
    CAPACITIES,
    LARGER_CAPACITIES,
    SPARE_TILES,
    capacity_for,
    least_capacity,
    tile_length,
)

# The most that the diagonals of a band may take, in arrays of the usual capacity.
ROOM_OF_A_BAND = 2
# The share of `max_memory` past which an `Archive` sends its pages to the host.
SHARE_OF_AN_ARCHIVE = 1 / 32


def capacity_of(shape: Sequence[int], size: int, resources: Resources) -> tuple[int, list[int]]:
    """Choose the capacity for `size` entries, and those that the sweep prefers for its arrays.

    They are generous, so that finer grids share them. If memory is tight, none is preferred.
    """

    def grown(capacity: int, preferred: list[int]) -> int:
        # A periodic table runs on for a tile.
        while capacity < size + (SPARE_TILES + 1) * tile_length(capacity, resources.layout):
            capacity = capacity_for(capacity + 1, preferred)
        return capacity

    affordable = resources.max_memory / 4 / (sum(_fields(len(shape))) * floats(0).itemsize)
    larger = () if resources.layout.platform == "cpu" else LARGER_CAPACITIES
    preferred = [*CAPACITIES, *(x for x in larger if x <= affordable)]
    most = min(CAPACITIES[1 if len(shape) == 1 else 2], affordable)
    generous = grown(max((x for x in CAPACITIES if x <= most), default=CAPACITIES[0]), preferred)
    return (generous, preferred) if generous <= affordable else (grown(1, []), [])


def memory_of(cost: Cost, resources: Resources) -> int:
    """Estimate the bytes of the fields and the tables on the device, and of the results."""
    n, states, model = len(cost.shape), math.prod(cost.shape), cost.model
    capacity, preferred = capacity_of(cost.shape, cost.size, resources)

    def allocated(entries: int) -> int:
        spare = (SPARE_TILES + 1) * tile_length(capacity, resources.layout)
        return capacity_for(max(entries + spare, least_capacity(capacity, preferred)), preferred)

    def table(feet: int, reads_action: bool, axes: int) -> int:
        """Each axis has a start, a move and two stencils, which are seven numbers."""
        return (4 + 9 * axes) * allocated(feet * (cost.size if reads_action else states))

    of_pairs, of_states = _fields(n)
    numbers = of_pairs * allocated(cost.size) + of_states * allocated(states)
    crossing = 1 + bool(model.exits)
    # The step has tables, and so has each reference with more sub-steps. That with twice the
    # quadrature nodes shares the drift's.
    of_drift = [1] * (1 + cost.doublings)
    rules = [*of_drift, 2]
    for part in model.parts:
        of_noise = [k * cost.quadrature for k in rules]
        for feet in of_drift if part.column is None else of_noise:
            if is_banded(part, cost.shape, cost.quadrature):  # At worst its matrix is full.
                size, lines = cost.shape[part.moves[0]], cost.actions if part.reads_action else 1
                numbers += ROOM_OF_A_BAND * capacity + allocated(
                    min(2 * size, 8 * feet) * size * lines
                )
            else:
                numbers += table(crossing * feet, part.reads_action, len(part.moves))
    if model.jumps:
        reads_action = any(x.reads_action for x in model.jumps)
        numbers += sum(table(k * cost.marks, reads_action, n) for k in rules)
    # A step adds to the archives Q in the box, and a few rows with an entry for each state.
    of_q, of_state = math.prod(size + 2 for size in cost.box_shape) * cost.actions, n + 8
    room = SHARE_OF_AN_ARCHIVE * resources.max_memory / cost.itemsize
    for rows, size in (1, of_q), (of_state, states):  # A page may be half empty.
        numbers += rows * allocated(size) + int(min(2 * cost.steps * rows * size, room))
    # The host keeps Q, V, two errors and the policy, beside those of the best level so far.
    return (numbers + cost.steps * 2 * (of_q + 4 * states)) * cost.itemsize


def _fields(n: int) -> tuple[int, int]:
    """Count the fields that are alive at a time: those with actions, and those without."""
    return 5 * rows_of_errors(n) + 7 * n + 25, 5 * rows_of_errors(n) + 20 * n + 20

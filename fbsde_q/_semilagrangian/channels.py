"""The sources of error that a report names, and the rows of a field of errors."""

from typing import Any

# A list of terms has one for each state axis, and then these.
SOURCES = ("actions", "substeps", "quadrature", "rounding", "padding")
OF_ACTIONS, OF_SUBSTEPS, OF_QUADRATURE, OF_ROUNDING, OF_PADDING = range(-len(SOURCES), 0)

# A field of errors has one more row before its terms: the part of the terms of all state axes that
# interpolation has added since the last decision.
FRESH, OF_STATES = 0, 1


def explained_by_padding(padding: Any, later: Any) -> Any:
    """Bound the change in Q that a step's own `padding` error explains, and so answers for.

    Where a flow runs off the grid Q has a kink, which no more sub-steps or nodes would resolve.
    """
    return (padding - later).clip(min=0) / 4


def rows_of_errors(states: int) -> int:
    return OF_STATES + states + len(SOURCES)

"""The sources of error that a sweep tells apart, and the rows of a field of errors."""

# A list of terms has one for each state axis, and then these.
SOURCES = ("actions", "substeps", "quadrature", "rounding")
OF_ACTIONS, OF_SUBSTEPS, OF_QUADRATURE, OF_ROUNDING = range(-len(SOURCES), 0)

# A field of errors has one more row before its terms: the part of the terms of all state axes that
# interpolation has added since the last decision.
FRESH, OF_STATES = 0, 1


def rows_of_errors(states: int) -> int:
    return OF_STATES + states + len(SOURCES)

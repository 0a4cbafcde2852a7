"""Find a function's switches and narrow features along one axis, by interval bisection."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arrays import floats, rounding
from .intervals import PIECEWISE_POLYNOMIAL
from .parts import Cells, IsRelevant, Part, operations

# The cells into which each round divides a rough one. Only a few switches, with nothing steep
# beside them, can take many at once.
_PIECES, _MOST_PIECES = 4, 128
_MOST_CELLS = 2**12
# A steep function is narrower than its cell while its swing keeps this share through a round. The
# swing of a square root at 0 halves.
_PERSISTS = 0.7
CELLS_IN_A_FEATURE = 8
# A switch at zero is found to within the rounding of this share of its first cell.
_NEAREST = 1e-2


class Span(NamedTuple):
    """An axis to search: its row among the coordinates, and its first cells."""

    row: int
    nodes: Float[np.ndarray, " nodes"]
    least: Float[np.ndarray, " nodes"]  # The smallest change in V that matters at each node.

    def least_at(self, x: np.ndarray) -> np.ndarray:
        """Return the smallest change that matters in the cell of each of `x`."""
        return np.minimum(self.least[1:], self.least[:-1])[np.searchsorted(self.nodes[1:-1], x)]


class Found(NamedTuple):
    brackets: Float[np.ndarray, "count 2"]  # Each holds a switch, and is about as wide as rounding.
    lines: Int[np.ndarray, " count"]  # The line on which each was found.
    places: np.ndarray  # Where the function has a narrow feature.
    widths: np.ndarray  # The cell width that resolves each of the places.
    is_complete: bool = True  # False if there were too many rough cells to follow them all.

    @staticmethod
    def joined(each: list["Found"]) -> "Found":
        *arrays, complete = zip(NOTHING, *each, strict=True)
        return Found._make([*map(np.concatenate, arrays), all(complete)])


NOTHING = Found(np.zeros((0, 2)), np.zeros(0, int), np.zeros(0), np.zeros(0))


def bisected(
    part: Part, lines: Cells, bits: np.ndarray, axis: Span, is_relevant: IsRelevant
) -> Found:
    """Divide the cells of `axis` for as long as they are rough, on each of the `lines`.

    A line may be a slab, in which the other coordinates are intervals too.
    """
    nodes, findings = floats(axis.nodes).astype(float), []
    line, first = np.indices((lines.shape[-1], len(nodes) - 1)).reshape(2, -1)
    ends, before = np.stack([nodes[first], nodes[first + 1]]), None
    least, nearest = axis.least_at((nodes[1:] + nodes[:-1]) / 2), _NEAREST * np.diff(nodes)
    most = _MOST_PIECES if operations(part.function) <= PIECEWISE_POLYNOMIAL else _PIECES
    while len(line):
        cells = lines[..., line]
        cells[:, axis.row] = ends
        bounds = part.bounds(cells, bits, is_relevant)
        size, swing = (part.effect(x) / least[first] for x in (bounds.width, bounds.swing))
        # A kink's range shrinks with its cell, so only a first cell can show it to be negligible.
        switches = bounds.switches.any(axis=0) & (size > (before is None))
        length = ends[1] - ends[0]
        is_last = length <= 2 * rounding() * np.where(
            ends[0] * ends[1] > 0, abs(ends).max(axis=0), nearest[first]
        )
        is_narrow = (swing > 1) & (swing < np.inf) & (before is not None)
        is_narrow &= swing >= _PERSISTS * (0 if before is None else before)
        (rough,) = np.nonzero((switches | (swing > 1)) & ~is_last)
        brackets = ends.T[switches & is_last], line[switches & is_last]
        narrow = ends.mean(axis=0)[is_narrow], length[is_narrow] / CELLS_IN_A_FEATURE
        findings.append(Found(*brackets, *narrow, len(rough) <= _MOST_CELLS))
        rough = rough[np.argsort(-size[rough], kind="stable")[:_MOST_CELLS]]
        pieces = np.clip(_MOST_CELLS // 8 // (len(rough) or 1), _PIECES, most)
        cuts = floats(np.linspace(ends[0, rough], ends[1, rough], pieces + 1)).astype(float)
        piece, parent = np.nonzero(cuts[1:] > cuts[:-1])
        ends = np.stack([cuts[piece, parent], cuts[piece + 1, parent]])
        line, first, before = (x[rough[parent]] for x in (line, first, swing))
        before[before == np.inf] = 0  # A loose bound may have a pole that the function has not.
    return Found.joined(findings)


def merged(brackets: np.ndarray) -> Float[np.ndarray, "fewer 2"]:
    """Sort the brackets, and join those that overlap or are within rounding of each other."""
    low, high = brackets[np.argsort(brackets[:, 0])].T
    high = np.maximum.accumulate(high)
    is_first = low > np.append(-np.inf, high + 4 * rounding() * abs(high))[:-1]
    return np.column_stack([low[is_first], high[np.roll(is_first, -1)]])

"""An evaluation matrix that is applied by sum factorisation, on the host.

With the axes split in two halves, u(s) = sum_pq left_p(s) C_pq right_q(s), which is a dense matrix
product for a batch of points. The set of functions is downward closed. So when the fullest rows and
columns of C come first, its nonzero entries form a staircase that a few rectangular panels cover.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# The overhead of one more panel is about the cost of this many entries of C.
_PANEL = 1500


class Factors(NamedTuple):
    """The products over one half of the axes, at a batch of points."""

    values: list[Float[np.ndarray, "functions b"]]  # The 1-D functions of each axis.
    members: list[Int[np.ndarray, " products"]]

    def __call__(self) -> Float[np.ndarray, "products b"]:
        rows = (x.take(k, axis=0) for x, k in zip(self.values, self.members, strict=True))
        return functools.reduce(operator.imul, rows)


class Batch(NamedTuple):
    points: Int[np.ndarray, " b"]
    left: Factors
    right: Factors
    panels: list[Int[np.ndarray, "columns rows"]]  # The basis index of each entry of C, or -1.

    def __call__(self, padded: Float[np.ndarray, "channels size+1"]) -> np.ndarray:
        left, right, start = self.left(), self.right(), 0
        total = np.zeros((len(padded), *right.shape))
        for panel in self.panels:
            columns, rows = panel.shape
            part = padded.take(panel, axis=1).reshape(-1, rows) @ left[start : start + rows]
            total[:, :columns] += part.reshape(len(padded), columns, -1)
            start += rows
        return np.einsum("cqb,qb->bc", total, right)


def panels(row: np.ndarray, column: np.ndarray, functions: np.ndarray) -> list[np.ndarray]:
    """Cover C with rectangular panels, given the `row` and `column` of each of the `functions`.

    A new panel starts where the width has halved, if that saves enough entries.
    """
    table = np.full((column.max() + 1, row.max() + 1), -1, np.int32)
    table[column, row] = functions
    widths, panels = np.zeros(table.shape[1], int), []
    np.maximum.at(widths, row, column + 1)
    widths = np.maximum.accumulate(widths[::-1])[::-1]
    while len(widths):
        saved = (widths[0] - widths) * np.arange(len(widths), 0, -1)
        end = np.argmax(np.append((2 * widths <= widths[0]) & (saved > _PANEL), True))
        panels.append(table[: widths[0], :end].copy())
        table, widths = table[:, end:], widths[end:]
    return panels


class Factored(NamedTuple):
    """An evaluation matrix with `rows` rows, stored as the sum of the `batches`."""

    batches: list[Batch]
    rows: int

    def __matmul__(self, x: Float[np.ndarray, "size channels"]) -> Float[np.ndarray, "b channels"]:
        padded, product = np.zeros((x.shape[1], len(x) + 1)), np.zeros((self.rows, x.shape[1]))
        padded[:, :-1] = x.T
        for batch in self.batches:
            product[batch.points] += batch(padded)
        return product

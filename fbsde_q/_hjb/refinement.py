"""The choice of the next grid and its settings, from the errors on the last grid."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._bellman.scheme import Mesh
from .._problem.choices import MOST_BLOCKS, Choices
from .._problem.marks import MOST_CELLS
from .._survey.occupation import occupation
from .backward import BackwardSolution
from .grids import Grids
from .indicators import importance_of, truncation_shares
from .layout import grid_of, index_of, times_of
from .optimism import MISSED
from .spacing import equidistributed
from .time_stepping import FiniteDifferences

# In one state a solve costs far less than a compilation, so a grid is thinned by up to this factor
# to fit a compiled shape.
_WORTH_A_TRY = 1.5
_MARKS = 0.2  # The share of the target error that goes to the quadrature of marks.
_MINOR = 0.1  # A term below this share of the target error needs no remedy of its own.


class Solved(NamedTuple):
    """What refinement needs to know about the last solve.

    `discretisation` and `interpolation` have an entry for the time, and then one for each state.
    """

    grids: Grids
    mesh: Mesh
    scheme: FiniteDifferences
    fine: BackwardSolution
    terms: dict[str, float]
    discretisation: np.ndarray
    interpolation: list[np.ndarray]  # At each node.
    order: float


def refined(last: Solved, errors: Sequence[float], aim: float) -> tuple[Grids, FiniteDifferences]:
    """Choose a grid and settings for an error of about `aim`, given all the `errors` so far."""
    grids, mesh, old, _, terms = last[:5]
    grid = mesh.grid
    weight = occupation(last.fine, grid, grids.scales, grids.sampler)
    # The chain overstates the tails. A place where V is far larger must be as much rarer.
    sizes = np.nan_to_num(abs(last.fine.values)).max(axis=0)
    weight = np.minimum(weight, (largest := sizes[grid.in_box].max() or 1.0) / sizes.clip(largest))
    shares = truncation_shares(grids.lines[0].x, grid, last.fine, weight)
    others = terms["rounding"] + terms["iteration"] + terms["padding"]
    others += min(terms.get("marks", 0), _MARKS * aim)
    allowed = _allowances(last, aim - min(others, aim / 2))
    # A refinement that helped little was in the wrong places, so refine everywhere.
    is_broad = len(errors) > 1 and errors[-1] > 0.6 * errors[-2]
    # A first grid is too coarse to show the order, and its estimate is already inflated for that.
    # So assume order 2 in one state, where a grid that falls short costs no further compilation.
    is_hopeful = len(errors) == 1 and grids.dimension == 1
    wanted, order = [], 2.0 if is_hopeful else float(np.clip(last.order, 1.5, 2))
    for line, share, error, between, most in zip(
        grids.lines, shares, last.discretisation, last.interpolation, allowed, strict=True
    ):
        if line.depth.min() == 2:  # The axis is discrete, or is the time of a stationary problem.
            wanted.append((line.x, line.x))
            continue
        x, widths = line.x[: len(share)], line.widths[: len(share)]
        room = most - min(between.max(), most / 3)
        new = equidistributed(widths, share, max(error, 1e-300) / room, order)
        near = ndimage.maximum_filter1d(between, 3) / (most / 3)
        new = np.minimum(new, widths / (near ** (1 / order)).clip(0.1, 16))
        if len(errors) > 1:  # Coarsening a grid that was fitted once would undo its gains.
            new = np.minimum(new, widths / np.clip((error / room) ** 0.5, 1, 1 + is_broad))
        if terms.get(MISSED, 0) > _MINOR * aim:  # The weights do not show where that policy goes.
            new = np.minimum(new, widths / 2)
        wanted.append((x, new))
    finer = grids.laid(wanted)
    shapes = grids.shape, grids.padded(grids.shape), finer.shape
    before, compiled, after = map(math.prod, shapes)
    if grids.dimension > 1:
        finer = finer.filled(grids.padded(finer.shape))
    elif _WORTH_A_TRY * before < compiled < after < _WORTH_A_TRY * compiled:
        finer = finer.filled(shapes[1])

    settings = dataclasses.replace(old.settings, importance=importance_of(weight, grid))
    if terms["iteration"] > _MINOR * aim:
        searched = Choices.of(mesh.choices), *(x.choices for x in grids.sampler.model.interventions)
        blocks = (
            np.minimum(4 * settings.blocks, MOST_BLOCKS // 2)
            if any(x.moving for x in searched)
            else settings.blocks
        )
        cut = np.clip(terms["iteration"] / (0.02 * aim), 1, 1e3)
        settings = dataclasses.replace(
            settings, blocks=np.array(blocks), tolerance=settings.tolerance / cut
        )
    # The quadrature has order 2 at least.
    doublings = math.ceil(math.log2(max(terms.get("marks", 0) / (_MARKS * aim), 1)) / 2)
    marks = min(old.marks * 2**doublings, MOST_CELLS)
    scheme = FiniteDifferences(
        *times_of(finer), settings, old.guess, marks, old.kinds, old.candidates, old.pieces
    )
    axes = grid_of(finer, index_of(finer)).axes
    return finer, scheme.moved(mesh.axes, axes)


def _allowances(last: Solved, total: float) -> np.ndarray:
    """Split the error `total` equally among the axes, and pass on what an axis does not need."""
    errors = last.discretisation + [x.max() for x in last.interpolation]
    needs = np.minimum(4 * errors, total / (np.count_nonzero(errors > 1e-200) or 1))
    is_full = needs < 4 * errors
    return np.maximum(needs + is_full * (total - needs.sum()) / max(is_full.sum(), 1), total / 50)

"""From the errors of one level, the grid and the settings of the next."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._bellman.scheme import Mesh
from .._problem.choices import MOST_BLOCKS, Choices
from .._problem.marks import MOST_CELLS
from .backward import BackwardSolution, padded_shape
from .grids import Grids
from .indicators import importance_of, occupation, truncation_shares
from .layout import grid_of, index_of, times_of, walls_of
from .spacing import equidistributed
from .time_stepping import FiniteDifferences

# In one state a level costs far less than a compilation, so a grid is thinned by up to this to fit.
_WORTH_A_TRY = 1.5
_MARKS = 0.2  # The share of a level's aim for the quadrature of marks.


class Solved(NamedTuple):
    """What refinement needs of a level. Arrays have an entry for the time, and for each state."""

    grids: Grids
    mesh: Mesh
    scheme: FiniteDifferences
    fine: BackwardSolution
    terms: dict[str, float]
    discretisation: np.ndarray
    interpolation: list[np.ndarray]  # At each node.
    sides: np.ndarray  # The error from each open face.
    order: float


def refined(
    last: Solved, errors: Sequence[float], eps: float, aim: float
) -> tuple[Grids, FiniteDifferences]:
    """For an error of about `aim`. `errors` are those of all the levels so far."""
    grids, mesh, old, _, terms = last[:5]
    box = grids.sampler.problem.states
    is_short = last.sides > 0.02 * eps
    sides = tuple(
        x.further(box) if grows else x for x, grows in zip(grids.sides, is_short, strict=True)
    )
    grown = {1 + x.axis for x, y in zip(sides, grids.sides, strict=True) if x.end != y.end}
    if grown and terms["padding"] > errors[-1] / 4:
        aim = errors[-1]  # The other terms may only show what the cut-off has done to V.

    grid = mesh.grid
    weight = occupation(last.fine, grid, grids.scales, grids.sampler)
    shares = truncation_shares(grids.lines[0].x, grid, last.fine, weight)
    others = terms["rounding"] + terms["iteration"] + min(terms.get("marks", 0), _MARKS * aim)
    allowed = _allowances(last, aim - min(others, aim / 2))
    # A level that helped little was refined in the wrong places.
    is_broad = len(errors) > 1 and errors[-1] > 0.6 * errors[-2] and not grown
    # A first grid is too coarse to show the order, and its estimate is already raised for that. In
    # one state, a level that then falls short costs no compilation.
    is_hopeful = len(errors) == 1 and grids.dimension == 1
    wanted, order = [], 2.0 if is_hopeful else float(np.clip(last.order, 1.5, 2))
    for line, share, error, between, most in zip(
        grids.lines, shares, last.discretisation, last.interpolation, allowed, strict=True
    ):
        if line.depth.min() == 2:  # It is discrete.
            wanted.append((line.x, line.x))
            continue
        x, widths = line.x[: len(share)], line.widths[: len(share)]
        room = most - min(between.max(), most / 3)
        new = equidistributed(widths, share, max(error, 1e-300) / room, order)
        near = ndimage.maximum_filter1d(between, 3) / (most / 3)
        new = np.minimum(new, widths / (near ** (1 / order)).clip(0.1, 16))
        if len(errors) > 1:  # Coarsening a grid that was fitted once would undo its gains.
            new = np.minimum(new, widths / np.clip((error / room) ** 0.5, 1, 1 + is_broad))
        wanted.append((x, new))
    finer = dataclasses.replace(grids, sides=sides).laid(wanted, eps, grown)
    sizes = grids.shape, padded_shape(box, grids.shape), finer.shape
    before, compiled, after = map(math.prod, sizes)
    if grids.dimension > 1:
        finer = finer.filled(padded_shape(box, finer.shape))
    elif _WORTH_A_TRY * before < compiled < after < _WORTH_A_TRY * compiled:
        finer = finer.filled(sizes[1])

    settings = old.settings._replace(importance=importance_of(weight, grid), walls=walls_of(finer))
    if terms["iteration"] > 0.1 * aim:
        searched = Choices.of(mesh.choices), *(x.choices for x in grids.sampler.model.interventions)
        blocks = (
            np.minimum(4 * settings.blocks, MOST_BLOCKS // 2)
            if any(x.moving for x in searched)
            else settings.blocks
        )
        cut = np.clip(terms["iteration"] / (0.02 * aim), 1, 1e3)
        settings = settings._replace(blocks=np.array(blocks), tolerance=settings.tolerance / cut)
    # The quadrature has order 2 at least.
    doublings = math.ceil(math.log2(max(terms.get("marks", 0) / (_MARKS * aim), 1)) / 2)
    marks = min(old.marks * 2**doublings, MOST_CELLS)
    scheme = FiniteDifferences(*times_of(finer), settings, old.guess, marks, old.kinds)
    axes = grid_of(finer, index_of(finer)).axes
    return finer, scheme.moved(mesh.axes, axes)


def _allowances(last: Solved, total: float) -> np.ndarray:
    """An equal share of `total` for each axis. What one does not need goes to the others."""
    errors = last.discretisation + [x.max() for x in last.interpolation]
    needs = np.minimum(4 * errors, total / (np.count_nonzero(errors > 1e-200) or 1))
    is_full = needs < 4 * errors
    return np.maximum(needs + is_full * (total - needs.sum()) / max(is_full.sum(), 1), total / 50)

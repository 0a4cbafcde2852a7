"""The interpolation error near each node, estimated from divided differences of the nodal values.

For a smooth function it is C |D^(p+1) u| at degree p, with C = 1/8 (linear) or 3/128 (cubic). At a
kink it is up to 16 times that. The smoothness indicator |D^(p+3) u| / |D^(p+1) u| tells the cases
apart: it is negligible in the first, and as large as it can be in the second.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arrays import AnyArray, floats
from .._spaces.axis import Axis
from .._spaces.placement import FEWEST_NODES
from .._threads import map_over_parts

_GHOSTS = FEWEST_NODES // 2 + 1

# A difference at the node below, at the node itself and at the node above.
Triple = tuple[Any, Any, Any]


class _Constants(NamedTuple):
    smooth: float  # The largest error on a polynomial, over the difference.
    next_term: float  # That of the higher difference in Bessel's formula, over `smooth`.
    kink: float  # What a kink in the middle of a cell adds to that.
    kink_ratio: tuple[float, float]  # The range of the higher difference over the lower, there.
    far_ratio: float  # Its least, wherever the kink lies, at the farther end of the cell.
    mean: float  # The integral of the error around a kink, at worst, over that of the difference.


_BY_DEGREE = {
    1: _Constants(1 / 8, 3 / 16, 3 / 8, (1, 2), 1, 1 / 8),
    3: _Constants(3 / 128, 5 / 24, 45 / 128, (8 / 3, 3), 9 / 4, 1 / 48),
}
# A kink may sit on a curve.
KINK_MARGIN = 1.5
# The terms of that formula past the second are left out.
SMOOTH_MARGIN = 1.25
# Of the second difference at a kink. It keeps that margin under normal noise of any width.
_UNCANCELLED = 1 / 4
_SHARES = np.array([0.25, 0.5, 0.75])  # The places in a cell at which its shape is examined.


class InterpolationError(NamedTuple):
    """The largest error in the cells beside each node, and what it would be without a kink."""

    largest: Any
    smooth: Any


class Cells(NamedTuple):
    """The shape of the cells beside each node."""

    stretch: Any  # The factor on the error of a cell that is wider than the rest of its stencil.
    is_end: Any  # 1 at the two end nodes, and else 0.
    # Uneven cells change the smoothness indicator. These factors restore it, at a kink and at a
    # discontinuity, to what it would be on even cells.
    at_kink: Any
    at_step: Any


def largest_error(
    degree: int, lower: Triple, higher: Triple, noise: AnyArray, cells: Cells
) -> InterpolationError:
    """Estimate the error from the differences of orders `degree` + 1 and `degree` + 3.

    `noise` is the rounding error of the values.
    """
    constants, (below, own, above) = _BY_DEGREE[degree], lower
    low, high = _size(lower, degree + 1, noise), _size(higher, degree + 3, noise)
    ratio = high / low.clip(min=np.finfo(low.dtype).tiny + high / 8)
    # A cell's two differences add up to the same, wherever in the cell a kink lies.
    kink = (abs(own + below).clip(min=abs(own + above)) / 2).clip(max=low)
    # This power just bounds the error at a kink that noise has smoothed, by any amount.
    roughness = (((cells.at_kink * ratio / constants.kink_ratio[0]).clip(max=1) ** 2) ** 2) ** 2
    roughness = roughness.clip(
        min=(4 * (cells.at_kink * ratio - constants.far_ratio) + 1).clip(max=1)
    )
    step = (3 * (cells.at_step * ratio - constants.kink_ratio[1])).clip(0, 1) * low
    smooth = constants.smooth * low * cells.stretch
    largest = smooth + constants.kink * (KINK_MARGIN * roughness * kink + step)
    largest = largest.clip(min=SMOOTH_MARGIN * smooth * (1 + constants.next_term * ratio))
    # An end cell has a one-sided stencil, and a kink in it shows at a single node.
    lone = low * (cells.at_kink * ratio).clip(max=1) ** 3
    # Its difference is centred a cell further in, and may grow by this much on the way out.
    growth = 2 * smooth * ratio**0.5
    return InterpolationError(largest + cells.is_end * (largest + lone + growth), smooth)


def mean_error(degree: int, second: Triple, lower: AnyArray, noise: AnyArray, near: Any) -> Any:
    """Estimate the error that is left once noise has averaged over the cells beside a node.

    `near` is the share of the noise that stays within those cells.
    """
    constants, (below, own, above) = _BY_DEGREE[degree], second
    size = _size((lower,), degree + 1, noise)
    # Around a kink the error changes its sign from cell to cell. Only wide noise cancels that.
    bend = abs(own).clip(min=abs(below)).clip(min=abs(above)).clip(min=np.finfo(own.dtype).tiny)
    roughness = ((abs(below - 2 * own + above) / bend).clip(max=1) ** 2) ** 2
    kink = _UNCANCELLED * near**2 * roughness * abs(own).clip(max=size)
    # A discontinuity could be anywhere in its cell. Its second differences have opposite signs.
    below, above = (own.clip(max=-x).clip(min=(-own).clip(max=x)) for x in (below, above))
    step = below.clip(min=above).clip(0, size / degree)
    return KINK_MARGIN * constants.mean * size + kink + constants.kink * step


def masked_step(degree: int, height: np.ndarray, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Estimate the mean error of a discontinuity that `mean_error` does not see.

    `u` has the values at the four nodes `x` around it, as rows. Beside a kink, those values may be
    exactly the ones of a kink alone, a little further on.
    """
    gaps = np.diff(x).reshape(-1, *[1] * (u.ndim - 1))
    below, above = np.diff(np.diff(u, axis=0) / gaps, axis=0) * gaps[1]
    shown = np.minimum(abs(below), abs(above)) * (below * above < 0)
    return _BY_DEGREE[degree].kink * (abs(height) - shown).clip(min=0)


def _size(differences: tuple[Any, ...], order: int, noise: AnyArray) -> Any:
    """Take the largest, less what rounding makes of it, which has a term of its own."""
    largest = abs(differences[0])
    for x in differences[1:]:
        largest = largest.clip(min=abs(x))
    return (largest - 2**order * noise).clip(min=0)


class Differences(NamedTuple):
    """Divided differences along one axis, scaled to equal plain differences on even nodes."""

    # By order: the weight of each rise between neighbours, in each window of that many.
    stencils: Mapping[int, Float[np.ndarray, "order windows ..."]]
    cells: Cells
    noise: Any  # The relative rounding error of the values.
    degree: int
    ghosts: int

    @staticmethod
    def of(axis: Axis, stages: int) -> "Differences":
        ghosts = 0 if axis.period is None else _GHOSTS
        knots = np.asarray(axis.extended(ghosts, ghosts))
        return Differences.at(knots, axis.degree, stages, ghosts)

    @staticmethod
    def at(
        x: Float[np.ndarray, " nodes"], degree: int, stages: int = 1, ghosts: int = 0
    ) -> "Differences":
        """Prepare them for values at `x` that have been through so many `stages`."""
        geometry = _geometry(x.tobytes(), x.dtype, degree)
        return Differences(*geometry, relative_noise(stages), degree, ghosts)

    def within(self, nodes: Int[np.ndarray, "width ..."]) -> "Differences":
        """Restrict them to many runs of consecutive `nodes` at once."""
        stencils = {k: x[:, nodes[:-k]] for k, x in self.stencils.items()}
        cells = Cells(*(x[nodes] for x in self.cells))
        return self._replace(stencils=stencils, cells=cells._replace(is_end=_is_end(cells.is_end)))

    def by_node(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Return for each node, as a column, the nodes of its difference and their weights."""
        stencil, size = self.stencils[order], len(self.cells.stretch) - 2 * self.ghosts
        window = (np.arange(size) + self.ghosts - order // 2).clip(0, stencil.shape[1] - 1)
        nodes = (window - self.ghosts + np.arange(order + 1)[:, None]) % size
        return nodes, -np.diff(stencil[:, window].astype(float), axis=0, prepend=0, append=0)

    def error(self, u: np.ndarray, position: int) -> InterpolationError:
        """Estimate the error of interpolating samples on the host along their axis `position`."""
        u = np.moveaxis(u, position, 0)
        if self.cells.stretch.ndim > 1:  # Each line has its own nodes.
            errors: Any = self._along_lines(u)
        else:
            parts = map_over_parts(self._along_lines, u.reshape(len(u), -1), 1)
            errors = (np.hstack(x).reshape(u.shape) for x in zip(*parts, strict=True))
        return InterpolationError(*(np.moveaxis(x, 0, position) for x in errors))

    def _along_lines(self, u: np.ndarray) -> list[np.ndarray]:
        ghosts = self.ghosts
        u = np.concatenate([u[-ghosts:], u, u[:ghosts]]) if ghosts else np.ascontiguousarray(u)
        lower, higher = (self._difference(u, self.degree + k) for k in (1, 3))
        cells = Cells(*(x.reshape(*x.shape, *[1] * (u.ndim - x.ndim)) for x in self.cells))
        errors = largest_error(self.degree, lower, higher, self.noise * abs(u), cells)
        return [x[ghosts : len(x) - ghosts] for x in errors]

    def _difference(self, u: np.ndarray, order: int) -> Triple:
        """Centre the difference of that order on each node, or on the nearest whole stencil."""
        rises, stencil = u[1:] - u[:-1], self.stencils[order]
        stencil = stencil.reshape(*stencil.shape, *[1] * (1 + u.ndim - stencil.ndim))
        total: Any = sum(stencil[j] * rises[j : j + len(u) - order] for j in range(order))
        padded = total.take(np.arange(-1, len(u) + 1) - order // 2, axis=0, mode="clip")
        return padded[:-2], padded[1:-1], padded[2:]


def relative_noise(stages: int, dtype: Any = None) -> Any:
    """Return the relative rounding error of values that have been through so many `stages`."""
    return floats(np.finfo(dtype or floats(0).dtype).eps * 2 * stages**0.5)


@functools.lru_cache(maxsize=16)  # The sweep, the probes and the planner all ask for each axis.
def _geometry(nodes: bytes, dtype: Any, degree: int) -> tuple[dict[int, np.ndarray], Cells]:
    x = np.frombuffer(nodes, dtype)
    stencils = {k: _stencil(x, k) for k in {2, degree + 1, degree + 3}}
    even, own = _even_indicators(len(x), degree), _least_indicators(x, degree)
    # Near an end a node has fewer distinct differences, so one may vanish by chance.
    factors = even / own.clip(even / 8, even)
    return stencils, Cells(_stretch(x, degree), _is_end(x), *factors.astype(dtype))


def _is_end(like: np.ndarray) -> np.ndarray:
    flags = np.zeros_like(like)
    flags[[0, -1]] = 1
    return flags


def _even_indicators(count: int, degree: int) -> Float[np.ndarray, "2 nodes"]:
    """Return the least indicators on even nodes, where only those near the ends differ."""
    few = _on_few_even_nodes(min(count, 2 * FEWEST_NODES + 1), degree)
    return few.repeat(
        1 + (count - few.shape[1]) * (np.arange(few.shape[1]) == FEWEST_NODES), axis=1
    )


@functools.cache
def _on_few_even_nodes(count: int, degree: int) -> Float[np.ndarray, "2 nodes"]:
    return _least_indicators(np.arange(count), degree)


def _least_indicators(x: np.ndarray, degree: int) -> Float[np.ndarray, "2 nodes"]:
    """Find at each node the least smoothness indicator of a kink beside it, and of a step."""
    x, own = x.astype(float), np.arange(len(x))
    cell = (own - np.arange(2)[:, None]).clip(0, len(x) - 2)
    places = x[cell] + _SHARES[:, None, None] * np.diff(x)[cell]

    def size(order: int) -> np.ndarray:
        first = (own + np.arange(-1, 2)[:, None] - order // 2).clip(0, len(x) - order - 1)
        gaps = x[first + np.arange(order + 1)[:, None, None]] - places[..., None, None, :]
        rises = np.diff([abs(gaps), np.sign(gaps)], axis=-3)
        return abs((_stencil(x, order)[:, first] * rises).sum(axis=-3)).max(axis=-2)

    return (size(degree + 3) / size(degree + 1)).min(axis=(1, 2))


def _stretch(x: np.ndarray, degree: int) -> np.ndarray:
    """Compare the node polynomial in the cells beside each node with that on even nodes.

    The even cells are the widest that a difference at this node or a neighbour is scaled to.
    """
    count, order = len(x), degree + 1
    y, first = x.astype(float), (np.arange(count - 1) - degree // 2).clip(0, count - order)
    cell = np.arange(count - 1)

    def polynomial(nodes: np.ndarray) -> np.ndarray:
        inside = (nodes[cell] + share * np.diff(nodes, axis=0) for share in _SHARES)
        return np.max(
            [abs(math.prod(z - nodes[first + j] for j in range(order))) for z in inside], 0
        )

    by_cell = polynomial(y) / polynomial(np.arange(count))
    by_node = np.maximum(*(by_cell.take(np.arange(count) - k, 0, mode="clip") for k in (0, 1)))
    scales = ((y[order:] - y[:-order]) / order) ** order
    windows = (np.arange(count) - order // 2 + k for k in (-1, 0, 1))
    widest = np.max([scales.take(k, 0, mode="clip") for k in windows], axis=0)
    return np.maximum(by_node / widest, 1).astype(x.dtype)


def _stencil(x: np.ndarray, order: int) -> np.ndarray:
    window = [x[j : j + len(x) - order].astype(float) for j in range(order + 1)]
    cell = (window[-1] - window[0]) / order
    divided = [
        math.prod(cell / (window[j] - window[k]) for k in range(order + 1) if k != j)
        for j in range(order)
    ]
    return (-math.factorial(order) * np.cumsum(divided, axis=0)).astype(x.dtype)

"""The interpolation error near each node, estimated from divided differences of the nodal values.

For a smooth function it is C |D^(p+1) u| at degree p, with C = 1/8 (linear) or 3/128 (cubic). At a
kink it is up to 16 times that. The smoothness indicator |D^(p+3) u| / |D^(p+1) u| tells the cases
apart: it is negligible in the first, and as large as it can be in the second.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, Record, floats, on_host
from .._spaces.axis import Axis

# The fewest nodes that have a sixth difference.
FEWEST_NODES = 7
_GHOSTS = FEWEST_NODES // 2 + 1


def namespace(*trees: Any) -> Any:
    """NumPy for host arrays, or else `jax.numpy`: an estimate runs where its sweep does."""
    return np if on_host(trees) else jnp


class _Constants(NamedTuple):
    smooth: float  # The largest error on a polynomial, over the difference.
    kink: float  # What a kink in the middle of a cell adds to that.
    kink_ratio: tuple[float, float]  # The range of the higher difference over the lower, there.


_BY_DEGREE = {1: _Constants(1 / 8, 3 / 8, (1, 2)), 3: _Constants(3 / 128, 45 / 128, (8 / 3, 3))}
# A kink may sit on a curve, or between uneven cells.
_MARGIN = 1.5


class InterpolationError(NamedTuple):
    """The largest error in the cells beside each node, and what it would be without a kink."""

    largest: AnyArray
    smooth: AnyArray


class Differences(Record):
    """Divided differences along one axis, scaled to equal plain differences on even nodes."""

    # By order: the weight of each rise between neighbours, in each window of that many.
    stencils: Mapping[int, Float[AnyArray, "order windows ..."]]
    # The factor on the error of an end cell that is wider than the rest of its stencil.
    stretch: Float[AnyArray, "2 ..."]
    noise: Float[AnyArray, ""]  # The relative rounding error of the values.
    degree: int = eqx.field(static=True)
    ghosts: int = eqx.field(static=True)

    @staticmethod
    def of(axis: Axis, stages: int) -> "Differences":
        if axis.is_discrete:
            return _Exact({}, floats(np.ones(2)), _noise(stages), 0, 0)
        ghosts = 0 if axis.period is None else _GHOSTS
        knots = np.asarray(axis.extended(ghosts, ghosts))
        return Differences.at(knots, axis.degree, stages, ghosts)

    @staticmethod
    def at(
        x: Float[np.ndarray, "nodes ..."], degree: int, stages: int = 1, ghosts: int = 0
    ) -> "Differences":
        """For values at `x` that have been through so many `stages`."""
        stencils = {k: _stencil(x, k) for k in {2, degree + 1, degree + 3}}
        ends = np.stack([x[: degree + 2], x[: -degree - 3 : -1]], axis=1)
        stretch = np.maximum((degree + 1) * (ends[1] - ends[0]) / (ends[-1] - ends[0]), 1)
        return Differences(stencils, stretch ** (degree + 1), _noise(stages), degree, ghosts)

    def error(self, u: AnyArray, position: int) -> InterpolationError:
        """The error of interpolating `u` along its array axis `position`."""
        xp, constants, u = namespace(u), _BY_DEGREE[self.degree], self._lines(u, position)
        signed = self._difference(u, self.degree + 1)
        lower = _max_of_neighbours(self._size(signed, u, self.degree + 1))
        higher = _max_of_neighbours(
            self._size(self._difference(u, self.degree + 3), u, self.degree + 3)
        )
        ratio = higher / xp.maximum(lower, xp.finfo(u.dtype).tiny + higher / 8)
        # A cell's two differences add up to the same, wherever in the cell a kink lies.
        by_cell = _pad(xp.abs(signed[1:] + signed[:-1]) / 2, 1)
        kink = xp.minimum(xp.maximum(by_cell[1:], by_cell[:-1]), lower)
        # This power just bounds the error at a kink that noise has smoothed, by any amount.
        roughness = ((xp.minimum(ratio / constants.kink_ratio[0], 1) ** 2) ** 2) ** 2
        jump = xp.clip(3 * (ratio - constants.kink_ratio[1]), 0, 1) * lower
        largest = constants.smooth * lower + constants.kink * (_MARGIN * roughness * kink + jump)

        # An end cell has a one-sided stencil, and a kink in it shows at a single node.
        def end(i: slice) -> AnyArray:
            widened = 2 * constants.smooth * lower[i] * (self.stretch[i][0] - 1)
            lone = xp.minimum(higher[i], lower[i]) * xp.minimum(ratio[i], 1) ** 2
            return 2 * largest[i] + widened + lone

        if not self.ghosts:
            largest = xp.concatenate([end(slice(1)), largest[1:-1], end(slice(-1, None))])
        smooth = constants.smooth * lower
        return InterpolationError(self._back(largest, position), self._back(smooth, position))

    def mean_error(self, u: AnyArray, position: int) -> AnyArray:
        """The error that is left once noise has averaged over the cells beside each node."""
        xp, constants, u = namespace(u), _BY_DEGREE[self.degree], self._lines(u, position)
        second = self._difference(u, 2)
        lower = self._size(self._difference(u, self.degree + 1), u, self.degree + 1)
        # A jump could be anywhere in its cell. It shows as second differences of opposite signs.
        left, right = second[:-1], second[1:]
        opposed = _pad(xp.maximum(xp.minimum(right, -left), xp.minimum(-right, left)), 1)
        jump = xp.clip(xp.maximum(opposed[1:], opposed[:-1]), 0, lower / self.degree)
        return self._back(constants.smooth * lower + constants.kink * jump, position)

    def _lines(self, u: AnyArray, position: int) -> AnyArray:
        xp = namespace(u)
        u = xp.moveaxis(u, position, 0)
        return xp.concatenate([u[-self.ghosts :], u, u[: self.ghosts]]) if self.ghosts else u

    def _back(self, u: AnyArray, position: int) -> AnyArray:
        return namespace(u).moveaxis(u[self.ghosts : len(u) - self.ghosts], 0, position)

    def _size(self, difference: AnyArray, u: AnyArray, order: int) -> AnyArray:
        """The size of a difference, less what rounding makes of it: that has a term of its own."""
        return namespace(u).maximum(abs(difference) - 2**order * self.noise * abs(u), 0)

    def _difference(self, u: AnyArray, order: int) -> AnyArray:
        """The difference of that order centred on each node, or on the nearest whole stencil."""
        rises, stencil = u[1:] - u[:-1], self.stencils[order]
        stencil = stencil.reshape(*stencil.shape, *[1] * (1 + u.ndim - stencil.ndim))
        total: Any = sum(stencil[j] * rises[j : j + len(u) - order] for j in range(order))
        return _pad(total, order // 2)


class _Exact(Differences):
    """Along a discrete axis nothing is interpolated."""

    def error(self, u: AnyArray, position: int) -> InterpolationError:
        return InterpolationError(*[namespace(u).zeros_like(u)] * 2)


def _noise(stages: int) -> Any:
    return np.finfo(floats(0).dtype).eps * 2 * stages**0.5


def _stencil(x: np.ndarray, order: int) -> np.ndarray:
    window = [x[j : j + len(x) - order].astype(float) for j in range(order + 1)]
    cell = (window[-1] - window[0]) / order
    divided = [
        math.prod(cell / (window[j] - window[k]) for k in range(order + 1) if k != j)
        for j in range(order)
    ]
    return (-math.factorial(order) * np.cumsum(divided, axis=0)).astype(x.dtype)


def _pad(u: AnyArray, count: int) -> AnyArray:
    return namespace(u).concatenate([*[u[:1]] * count, u, *[u[-1:]] * count])


def _max_of_neighbours(u: AnyArray) -> AnyArray:
    xp, padded = namespace(u), _pad(u, 1)
    return xp.maximum(u, xp.maximum(padded[2:], padded[:-2]))

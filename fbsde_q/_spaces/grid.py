"""Functions on a tensor grid: the encoder E_M and the decoder D_M of the paper's section 2.3.

E_M samples a function at the nodes. D_M is the tensor product of the interpolation along each axis,
of order 2 (multilinear) or 4 (cubic).
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray, Record, along, concatenate, moveaxis, stack, take
from .._batching import map_product
from .._problem.errors import ProblemError, whole_number
from .._problem.sets import Box
from .axis import Axis, Stencil
from .kinds import DEGREES, Grid

# The Lebesgue constant of cubic interpolation, in an inner cell of a uniform grid.
_LEBESGUE = 1.25
_MOST_CELLS = 10**6

Located = Mapping[int, Stencil]


class TensorGrid(Record):
    """The `Space` of a `Grid`."""

    axes: tuple[Axis, ...]
    # For each axis, the indices of the first and last node in the user's box.
    box: tuple[tuple[int, int], ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(len(range(k)[part]) for k, part in zip(self.shape, self._kept, strict=True))

    @property
    def nodes(self) -> tuple[AnyArray, ...]:
        return tuple(axis.nodes for axis in self.axes)

    @property
    def points(self) -> Float[AnyArray, "count n"]:
        return _product(self.nodes)

    @property
    def inside(self) -> Float[np.ndarray, "count n"]:
        return np.asarray(_product([x[k] for x, k in zip(self.nodes, self.in_box, strict=True)]))

    @property
    def in_box(self) -> tuple[slice, ...]:
        return tuple(slice(first, last + 1) for first, last in self.box)

    @property
    def kept_box(self) -> tuple[slice, ...]:
        """The nodes of the box, among those that a table keeps."""
        return tuple(slice(k := min(first, 1), k + last - first + 1) for first, last in self.box)

    @property
    def box_axes(self) -> tuple[Axis, ...]:
        pairs = zip(self.axes, self.in_box, strict=True)
        return tuple(Axis(axis.nodes[part], axis.period, axis.degree) for axis, part in pairs)

    def starts(self, spans: tuple[int, ...]) -> tuple[list[AnyArray], list[AnyArray]]:
        """Implement `Space.starts`. Along an axis outside `spans`, one node serves for all."""
        factors = [x if i in spans else x[:1] for i, x in enumerate(self.nodes)]
        return factors, [along(x, i, len(factors)) for i, x in enumerate(factors)]

    def encode(self, function: Callable[[Array], Array]) -> Float[AnyArray, "*grid"]:
        return map_product(Partial(_of_stack, function), self.nodes)

    def kept(self, values: Float[AnyArray, "... actions"]) -> Float[AnyArray, "... actions"]:
        index: tuple[Any, ...] = ..., *self._kept, slice(None)
        return values[index]

    def cropped(self) -> "TensorGrid":
        pairs = zip(self.axes, self._kept, strict=True)
        axes = tuple(Axis(axis.nodes[part], axis.period, axis.degree) for axis, part in pairs)
        return TensorGrid(axes, tuple((0, axis.size - 1) for axis in axes))

    def uncropped(self) -> "TensorGrid":
        """Return the same grid, with the whole extended domain counted as its box."""
        return TensorGrid(self.axes, tuple((0, size - 1) for size in self.shape))

    def decode(
        self, kept: AnyArray, rows: Int[AnyArray, "b w"], s: AnyArray, slope: int | None = None
    ) -> Float[AnyArray, "b w actions"]:
        return self.derivative(kept, rows, s, () if slope is None else (slope,))

    def derivative(
        self, kept: AnyArray, rows: Int[AnyArray, "b w"], s: AnyArray, axes: tuple[int, ...]
    ) -> Float[AnyArray, "b w channels"]:
        """Interpolate some `rows` of a table at `s`, differentiating once along each of `axes`."""
        located = {i: x.derivative(s[:, i, None], axes.count(i)) for i, x in enumerate(self.axes)}
        # The first axis may have been padded, to divide evenly among devices.
        return decode(kept[:, : self.axes[0].size], self.axes, rows, located)

    def wrapped(self, s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b n"]:
        return stack([axis.wrap(s[:, i]) for i, axis in enumerate(self.axes)], axis=1)

    def refined(self, factor: int) -> "TensorGrid":
        """Return the grid with each cell of a continuous axis cut into `factor` equal cells."""
        axes, box = [], []
        for axis, (first, last) in zip(self.axes, self.box, strict=True):
            old, wraps, k = axis.edges, axis.period is not None, 1 if axis.is_discrete else factor
            index = np.arange((old.size - 1) * k + 1) / k
            edges = np.interp(index, np.arange(old.size), old)
            axes.append(Axis.between(edges, wraps, axis.degree))
            box.append((first * k, axes[-1].size - 1 if wraps else last * k))
        return TensorGrid(tuple(axes), tuple(box))

    def heights(self, kept: AnyArray) -> Any:
        return kept

    def largest(self, kept: np.ndarray) -> float:
        return _LEBESGUE * float(np.abs(kept).max())

    @property
    def _kept(self) -> tuple[slice, ...]:
        """The nodes needed to interpolate in the box: the box's own, and one more on each side."""
        return tuple(slice(max(first - 1, 0), last + 2) for first, last in self.box)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} states"


def _product(nodes: Sequence[AnyArray]) -> Float[AnyArray, "count n"]:
    return stack([along(x, i, len(nodes)) for i, x in enumerate(nodes)], -1).reshape(-1, len(nodes))


def even_grid(box: Box, cells: int | Sequence[int], padding: int, decoder: str) -> TensorGrid:
    degree = DEGREES[Grid(decoder).decoder]
    if np.shape(cells) not in ((), (box.dim,)):
        raise ProblemError(f"cells must be one number, or one for each of {box.dim} axes.")
    counts = [whole_number("cells", x, degree + 1, _MOST_CELLS) for x in np.resize(cells, box.dim)]
    padding = whole_number("padding", padding, 0, _MOST_CELLS)
    axes, ends = [], []
    for count, low, high, faces, levels in zip(
        counts, box.low, box.high, box.boundary, box._levels, strict=True
    ):
        if levels is not None:
            axes.append(Axis.between(levels, False, 0))
            ends.append((0, len(levels) - 1))
            continue
        (before, after), wraps = (padding * (face == "open") for face in faces), "periodic" in faces
        unit = np.arange(-before, count + after + 1) / count
        axes.append(Axis.between(low * (1 - unit) + high * unit, wraps, degree))
        ends.append((before, before + count - wraps))
    return TensorGrid(tuple(axes), tuple(ends))


def _of_stack(function: Callable[[Array], Array], *s: Array) -> Array:
    return function(jnp.stack(s))


def resample(values: Float[AnyArray, "..."], old: Sequence[Axis], new: Sequence[Axis]) -> AnyArray:
    """Interpolate `values` from the nodes of the `old` axes to the nodes of the `new` axes."""
    n = len(old)
    for i, (axis, wanted) in enumerate(zip(old, new, strict=True)):
        lines = moveaxis(values, i - n, 0)[None]
        lines = decode(lines, [axis], 0, {0: axis.locate(wanted.nodes)})
        values = moveaxis(lines, 0, i - n)
    return values


def decode(
    values: Float[AnyArray, "layers *rest"],
    axes: Sequence[Axis],
    layer: Int[AnyArray, "..."] | int,
    located: Located,
) -> AnyArray:
    """Interpolate `values[layer]`, of shape (*grid, *channels), at the `located` points.

    `located` maps an axis to what its `locate` returned. Along any other axis the points are
    the nodes themselves, and the index arrays must then have the grid's axes as their last axes.
    """
    n = len(axes)
    channels = values.shape[1 + n :]
    for i in located:
        (before, after), line = axes[i].ghosts, moveaxis(values, 1 + i, 0)
        if after:
            head, tail = (moveaxis(x, 0, 1 + i) for x in (line[len(line) - before :], line[:after]))
            values = concatenate([head, values, tail], axis=1 + i)
    shape = values.shape[1 : 1 + n]
    strides = [math.prod(shape[i + 1 :]) for i in range(n)]
    rows = values.reshape(-1, *channels)

    firsts = [located[i][0] if i in located else along(np.arange(shape[i]), i, n) for i in range(n)]
    corner = layer * math.prod(shape) + sum(map(operator.mul, firsts, strides))
    length = len(rows) - sum(axes[i].degree * strides[i] for i in located)

    def weigh(remaining: list[int], offset: int) -> AnyArray:
        if not remaining and channels:  # The gradient of each view would be a whole table.
            return take(rows, corner + offset)
        if not remaining:
            # One index into shifted views is twice as fast as shifted indices into one array.
            return take(rows[offset : offset + length], corner)
        i, *rest = remaining
        terms = (
            weight.reshape(weight.shape + (1,) * len(channels))
            * weigh(rest, offset + j * strides[i])
            for j, weight in enumerate(located[i][1])
        )
        return functools.reduce(operator.iadd, terms)

    return weigh(list(located), 0)


def decode_by_products(values: AnyArray, axes: Sequence[Axis], located: Located) -> AnyArray:
    """Interpolate as `decode` does, but by dense tensor contractions instead of gathers.

    The last axes of `values` and of the points are (action, *grid).
    """
    n = len(axes)
    points = list(range(1 + n))
    sources = [0, *(1 + n + i if i in located else 1 + i for i in range(n))]
    operands: list[Any] = [values, [..., *sources]]
    for i, stencil in located.items():
        operands += [axes[i].dense(*stencil), [1 + n + i, *points]]
    return jnp.einsum(*operands, [..., *points], precision="highest")

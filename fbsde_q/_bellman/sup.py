"""The supremum over actions: of the decoded Q, not only of its values at the nodes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from .._arrays import Array, Record, add_up, along, floats, fold, kernel, namespace, stop_gradient
from .._problem.errors import whole_number
from .._problem.spaces import Box, Discrete
from .._representations.axis import Axis

_MOST_NODES = 2**20


class ActionGrid(Record):
    """The actions at which Q is tabulated: a finite set, or the product of `axes` in a box."""

    nodes: Float[Array, "actions m"]
    axes: tuple[Axis, ...] = ()

    @staticmethod
    def product(axes: Sequence[Axis]) -> "ActionGrid":
        mesh = np.meshgrid(*(axis.nodes for axis in axes), indexing="ij")
        return ActionGrid(np.stack(mesh, -1).reshape(-1, len(axes)), tuple(axes))

    @staticmethod
    def even(choices: Box | Discrete, count: int) -> "ActionGrid":
        if isinstance(choices, Discrete):
            return ActionGrid(floats(choices.values))
        count = whole_number("actions", count, 4, int(_MOST_NODES ** (1 / choices.dim)))
        nodes = np.linspace(choices.low, choices.high, count).T
        return ActionGrid.product([Axis.between(x, False, 3) for x in nodes])

    @property
    def size(self) -> int:
        return self.nodes.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes) or (self.size,)

    @kernel
    def sup(self, q: Float[Array, "actions *b"]) -> tuple[Float[Array, "*b"], Float[Array, "m *b"]]:
        """The largest value over all actions, and an action that attains it."""
        xp = namespace(q)
        if self.axes:
            value, action = _box_sup(self.axes, q.reshape(*self.shape, *q.shape[1:]))
            if len(self.axes) == 1:
                return value, xp.stack(action)
        best, node = q.max(axis=0), self.nodes.T[:, q.argmax(axis=0)]
        if not self.axes:
            return best, node
        # Where Q is rough, the search over several axes can end below a node.
        return xp.maximum(value, best), xp.where(best > value, node, xp.stack(action))

    def decode(self, q: Float[Array, "actions *rest"], action: Float[Array, "m *b"]) -> Array:
        """`q`, whose shape ends as the points' does, at one action a point."""
        xp = namespace(q, action)
        if not self.axes:
            nearest = abs(xp.moveaxis(action, 0, -1)[..., None, :] - self.nodes).sum(-1).argmin(-1)
            nearest = nearest.reshape(*[1] * (q.ndim - nearest.ndim), *nearest.shape)
            return xp.take_along_axis(q, nearest, axis=0)[0]
        q = q.reshape(*self.shape, *q.shape[1:])
        for axis, x in zip(self.axes, action, strict=True):
            q = slice_at(axis, q, x)
        return q

    def decode_error(self, error: Float[Array, "actions *rest"], action: Array) -> Array:
        """In straight lines. An error can be so steep that a cubic through it would dip to 0."""
        axes = tuple(Axis(axis.nodes, None, 1) for axis in self.axes)
        return ActionGrid(self.nodes, axes).decode(error, action)


def slice_at(axis: Axis, q: Array, x: Array) -> Array:
    """Interpolate along the first axis of `q`, at a position that differs from point to point."""
    others = (1,) * (q.ndim - 1 - x.ndim)
    return add_up(axis.basis(x).reshape(axis.size, *others, *x.shape) * q)


def _box_sup(axes: Sequence[Axis], q: Array) -> tuple[Array, list[Array]]:
    """Maximise over the first axis the maximum over the others. One axis alone is exact."""
    xp, (first, *rest) = namespace(q), axes
    if not rest:
        value, x = _line_sup(first.nodes, q)
        return value, [x]
    fixed = stop_gradient(q)
    _, x = _line_sup(first.nodes, _box_sup(rest, xp.moveaxis(fixed, 0, len(rest)))[0])

    # That profile is less smooth than Q where a bound starts to bind, so look again, closer.
    def zoom(k: int, x: Array) -> Array:
        cell = xp.clip(xp.searchsorted(first.nodes, x), 1, first.size - 1)
        radius = (first.nodes[cell] - first.nodes[cell - 1]) * 0.6 / 4**k
        low, high = xp.maximum(x - radius, first.nodes[0]), xp.minimum(x + radius, first.nodes[-1])
        unit = floats(np.linspace(0, 1, 4))
        tries = low + along(unit, 0, 1 + x.ndim) * (high - low)
        values, _ = _box_sup(rest, slice_at(first, xp.expand_dims(fixed, len(axes)), tries))
        return low + _line_sup(unit, values)[1] * (high - low)

    x = fold(zoom, 2, x)
    value, others = _box_sup(rest, slice_at(first, q, x))
    return value, [x, *others]


def _line_sup(nodes: Array, f: Array) -> tuple[Array, Array]:
    """The maximum along axis 0 of the piecewise cubic through `f`."""
    xp, (inner, at), nodes = namespace(f), peaks(nodes, f), along(nodes, 0, f.ndim)
    ends = xp.maximum(f[:-1], f[1:])
    best = xp.where(inner > ends, inner, ends)
    place = xp.where(inner > ends, at, xp.where(f[1:] > f[:-1], nodes[1:], nodes[:-1]))
    return best.max(axis=0), xp.take_along_axis(place, best.argmax(axis=0)[None], axis=0)[0]


def peaks(nodes: Array, f: Array) -> tuple[Array, Array]:
    """The height and the place of that cubic's local maximum in each cell, or else of an end."""
    xp, nodes = namespace(f), along(nodes, 0, f.ndim)
    h = nodes[1:] - nodes[:-1]
    d1 = (f[1:] - f[:-1]) / h
    d2 = (d1[1:] - d1[:-1]) / (nodes[2:] - nodes[:-2])
    d3 = (d2[1:] - d2[:-1]) / (nodes[3:] - nodes[:-3])
    # Newton's form on a cell's own two nodes, then the node before (or, in the first cell, after).
    third = xp.concatenate([nodes[2:3], nodes[:-2]]) - nodes[:-1]
    d2, d3 = xp.concatenate([d2[:1], d2]), xp.concatenate([d3[:1], d3, d3[-1:]])
    cubic = d3 * h**3
    quadratic = (d2 - d3 * (h + third)) * h**2
    linear = d1 * h - quadratic - cubic

    # Where the maximum is attained does not enter its derivative (the envelope theorem).
    b, c, d = stop_gradient((linear, quadratic, cubic))
    denominator = xp.sqrt(xp.maximum(c * c - 3 * b * d, 0)) - c
    flat = denominator == 0
    theta = xp.clip(xp.where(flat, -2 * c / xp.where(d == 0, 1, 3 * d), b / denominator), 0, 1)
    return f[:-1] + theta * (linear + theta * (quadratic + theta * cubic)), nodes[:-1] + theta * h

"""The supremum over actions: of the interpolated Q, not only of its values at the nodes.

Along one axis Q is a piecewise cubic, whose maximum in each cell is a root of a quadratic. Several
axes are maximised one inside the other.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import (
    AnyArray,
    Record,
    add_up,
    along,
    floats,
    formula,
    moveaxis,
    on_host,
    take,
)
from .._batching import map_columns
from .._problem.errors import whole_number
from .._problem.sets import Box, Discrete
from .._spaces.axis import Axis

_MOST_NODES = 2**20
_BATCH = 2**11  # A grid of one state has few nodes.


class ActionGrid(Record):
    """The actions at which Q is tabulated: a finite set, or the product of `axes` in a box."""

    nodes: Float[AnyArray, "actions m"]
    axes: tuple[Axis, ...] = ()

    @staticmethod
    def product(choices: Box | Discrete, lines: Iterable[np.ndarray]) -> "ActionGrid":
        """With those nodes on each axis, if `choices` is a box."""
        if isinstance(choices, Discrete):
            return ActionGrid(floats(choices.values))
        axes = [Axis.between(x, False, 3) for x in lines]
        mesh = np.meshgrid(*(axis.nodes for axis in axes), indexing="ij")
        return ActionGrid(np.stack(mesh, -1).reshape(-1, len(axes)), tuple(axes))

    @staticmethod
    def even(choices: Box | Discrete, count: int) -> "ActionGrid":
        if isinstance(choices, Discrete):
            return ActionGrid.product(choices, [])
        count = whole_number("actions", count, 4, int(_MOST_NODES ** (1 / choices.dim)))
        return ActionGrid.product(choices, np.linspace(choices.low, choices.high, count).T)

    @property
    def size(self) -> int:
        return self.nodes.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes) or (self.size,)

    @formula
    def sup(
        self, q: Float[AnyArray, "actions *b"]
    ) -> tuple[Float[AnyArray, "*b"], Float[AnyArray, "m *b"]]:
        """The largest value over all actions, and an action that attains it."""
        if not self.axes:
            return q.max(axis=0), self.nodes.T[:, q.argmax(axis=0)]
        if not on_host(self, q):  # Flattening would undo the sharding.
            return _sup(self, q)
        value, action = map_columns(Partial(_sup, self), q.reshape(len(q), -1), batch=_BATCH)
        return value.reshape(q.shape[1:]), action.reshape(len(action), *q.shape[1:])

    def decode(
        self, q: Float[AnyArray, "actions *rest"], action: Float[AnyArray, "m *b"]
    ) -> AnyArray:
        """`q`, whose shape ends as the points' does, at one action a point."""
        if not self.axes:
            nearest = abs(moveaxis(action, 0, -1)[..., None, :] - self.nodes).sum(-1).argmin(-1)
            flat = math.prod(q.shape[1:])
            return take(q.ravel(), flat * nearest + np.arange(flat).reshape(q.shape[1:]))
        q = q.reshape(*self.shape, *q.shape[1:])
        for axis, x in zip(self.axes, action, strict=True):
            q = slice_at(axis, q, x)
        return q

    def decode_error(self, error: Float[AnyArray, "actions *rest"], action: AnyArray) -> AnyArray:
        """In straight lines. An error can be so steep that a cubic through it would dip to 0."""
        axes = tuple(Axis(axis.nodes, None, 1) for axis in self.axes)
        return ActionGrid(self.nodes, axes).decode(error, action)


def slice_at(axis: Axis, q: AnyArray, x: AnyArray) -> Any:
    """Interpolate along the first axis of `q`, at a position that differs from point to point."""
    others = (1,) * (q.ndim - 1 - x.ndim)
    return add_up(axis.dense(*axis.locate(x)).reshape(axis.size, *others, *x.shape) * q)


def _sup(actions: ActionGrid, q: AnyArray) -> tuple[Array, Array]:
    value, action = _box_sup(actions.axes, jnp.reshape(q, (*actions.shape, *q.shape[1:])))
    if len(actions.axes) == 1:
        return value, jnp.stack(action)
    # Where Q is rough, the search over several axes can end below a node.
    best, node = q.max(axis=0), jnp.transpose(actions.nodes)[:, q.argmax(axis=0)]
    return jnp.maximum(value, best), jnp.where(best > value, node, jnp.stack(action))


def _box_sup(axes: Sequence[Axis], q: Array) -> tuple[Array, list[Array]]:
    """Maximise over the first axis the maximum over the others. One axis alone is exact."""
    first, *rest = axes
    if not rest:
        value, x = _line_sup(first.nodes, q)
        return value, [x]
    fixed = jax.lax.stop_gradient(q)
    _, x = _line_sup(first.nodes, _box_sup(rest, jnp.moveaxis(fixed, 0, len(rest)))[0])

    # That profile is less smooth than Q where a bound starts to bind, so look again, closer.
    def zoom(k: int, x: Array) -> Array:
        cell = jnp.clip(jnp.searchsorted(first.nodes, x), 1, first.size - 1)
        radius = (first.nodes[cell] - first.nodes[cell - 1]) * 0.6 / 4**k
        low, high = (
            jnp.maximum(x - radius, first.nodes[0]),
            jnp.minimum(x + radius, first.nodes[-1]),
        )
        unit = floats(np.linspace(0, 1, 4))
        tries = low + along(unit, 0, 1 + x.ndim) * (high - low)
        values, _ = _box_sup(rest, slice_at(first, jnp.expand_dims(fixed, len(axes)), tries))
        return low + _line_sup(unit, values)[1] * (high - low)

    x = jax.lax.fori_loop(0, 2, zoom, x)
    value, others = _box_sup(rest, slice_at(first, q, x))
    return value, [x, *others]


def _line_sup(nodes: AnyArray, f: Array) -> tuple[Array, Array]:
    """The maximum along axis 0 of the piecewise cubic through `f`."""
    (inner, at), nodes = peaks(nodes, f), along(nodes, 0, f.ndim)
    ends = jnp.maximum(f[:-1], f[1:])
    best = jnp.where(inner > ends, inner, ends)
    place = jnp.where(inner > ends, at, jnp.where(f[1:] > f[:-1], nodes[1:], nodes[:-1]))
    return best.max(axis=0), jnp.take_along_axis(place, best.argmax(axis=0)[None], axis=0)[0]


def peaks(nodes: AnyArray, f: Array) -> tuple[Array, Array]:
    """The height and the place of that cubic's local maximum in each cell, or else of an end."""
    nodes = along(nodes, 0, f.ndim)
    h = nodes[1:] - nodes[:-1]
    d1 = (f[1:] - f[:-1]) / h
    d2 = (d1[1:] - d1[:-1]) / (nodes[2:] - nodes[:-2])
    d3 = (d2[1:] - d2[:-1]) / (nodes[3:] - nodes[:-3])
    # Newton's form on a cell's own two nodes, then the node before (or, in the first cell, after).
    third = jnp.concatenate([nodes[2:3], nodes[:-2]]) - nodes[:-1]
    d2, d3 = jnp.concatenate([d2[:1], d2]), jnp.concatenate([d3[:1], d3, d3[-1:]])
    cubic = d3 * h**3
    quadratic = (d2 - d3 * (h + third)) * h**2
    linear = d1 * h - quadratic - cubic

    # Where the maximum is attained does not enter its derivative (the envelope theorem).
    b, c, d = jax.lax.stop_gradient((linear, quadratic, cubic))
    denominator = jnp.sqrt(jnp.maximum(c * c - 3 * b * d, 0)) - c
    flat = denominator == 0
    theta = jnp.clip(jnp.where(flat, -2 * c / jnp.where(d == 0, 1, 3 * d), b / denominator), 0, 1)
    return f[:-1] + theta * (linear + theta * (quadratic + theta * cubic)), nodes[:-1] + theta * h

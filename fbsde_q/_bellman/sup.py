"""The supremum over actions: of the decoded Q, not only of its values at the nodes."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._representations.axis import Axis
from .._representations.grid import along


class ActionGrid(eqx.Module):
    """The actions at which Q is tabulated: a finite set, or the product of `axes` in a box."""

    nodes: Float[Array, "actions m"]
    axes: tuple[Axis, ...] = ()

    @staticmethod
    def product(axes: Sequence[Axis]) -> "ActionGrid":
        mesh = np.meshgrid(*(np.asarray(axis.nodes) for axis in axes), indexing="ij")
        return ActionGrid(jax.device_put(np.stack(mesh, -1).reshape(-1, len(axes))), tuple(axes))

    @property
    def size(self) -> int:
        return self.nodes.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes) or (self.size,)

    def sup(self, q: Float[Array, "actions *b"]) -> tuple[Float[Array, "*b"], Float[Array, "m *b"]]:
        """The largest value over all actions, and an action that attains it."""
        if not self.axes:
            return q.max(axis=0), self.nodes.T[:, q.argmax(axis=0)]
        value, action = _box_sup(self.axes, q.reshape(*self.shape, *q.shape[1:]))
        return value, jnp.stack(action)

    def decode(self, q: Float[Array, "actions *rest"], action: Float[Array, "m *b"]) -> Array:
        """`q` at one action a point. Axes of `q` beyond those of the points are kept."""
        channels = tuple(range(action.ndim, q.ndim))
        if not self.axes:
            distance = jnp.abs(jnp.moveaxis(action, 0, -1)[..., None, :] - self.nodes).sum(-1)
            nearest = jnp.expand_dims(distance.argmin(-1)[None], channels)
            return jnp.take_along_axis(q, nearest, axis=0)[0]
        q = q.reshape(*self.shape, *q.shape[1:])
        for axis, x in zip(self.axes, action, strict=True):
            q = _slice_at(axis, q, x, len(channels))
        return q


def _slice_at(axis: Axis, q: Array, x: Array, channels: int = 0) -> Array:
    """Interpolate along the first axis of `q`, at a position that differs from point to point."""
    others = (1,) * (q.ndim - 1 - x.ndim - channels)
    return (axis.basis(x).reshape(axis.size, *others, *x.shape, *(1,) * channels) * q).sum(axis=0)


def _box_sup(axes: Sequence[Axis], q: Array) -> tuple[Array, list[Array]]:
    """Maximise over the first axis the maximum over the others. One axis alone is exact."""
    first, *rest = axes
    if not rest:
        value, x = _line_sup(along(first.nodes, 0, q.ndim), q)
        return value, [x]

    def best_at(x: Array) -> tuple[Array, list[Array]]:
        return _box_sup(rest, _slice_at(first, q, x))

    profile = jax.vmap(lambda q: _box_sup(rest, q)[0])(q)
    _, x = _line_sup(along(first.nodes, 0, profile.ndim), profile)

    # The profile is less smooth than Q where a bound starts to bind, so look again, closer.
    def zoom(x: Array, fraction: Array) -> tuple[Array, None]:
        cell = jnp.clip(jnp.searchsorted(first.nodes, x), 1, first.size - 1)
        radius = fraction * (first.nodes[cell] - first.nodes[cell - 1])
        low, high = (
            jnp.maximum(x - radius, first.nodes[0]),
            jnp.minimum(x + radius, first.nodes[-1]),
        )
        unit = along(jnp.linspace(0, 1, 4), 0, x.ndim + 1)
        values = jax.vmap(lambda x: best_at(x)[0])(low + unit * (high - low))
        return low + _line_sup(unit, values)[1] * (high - low), None

    x = jax.lax.stop_gradient(jax.lax.scan(zoom, x, jnp.array([0.6, 0.15]))[0])
    value, others = best_at(x)
    return value, [x, *others]


def _line_sup(nodes: Array, f: Array) -> tuple[Array, Array]:
    """The maximum along axis 0 of the piecewise cubic through `f`, cell by cell in closed form."""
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
    inner = f[:-1] + theta * (linear + theta * (quadratic + theta * cubic))

    ends = jnp.maximum(f[:-1], f[1:])
    best = jnp.where(inner > ends, inner, ends)
    place = jnp.where(f[1:] > f[:-1], nodes[1:], nodes[:-1])
    place = jnp.where(inner > ends, nodes[:-1] + theta * h, place)
    return best.max(axis=0), jnp.take_along_axis(place, best.argmax(axis=0)[None], axis=0)[0]

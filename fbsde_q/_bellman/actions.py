"""The supremum over actions: of the interpolated Q, not only of its values at the nodes.

Along one axis Q is a piecewise cubic, whose maximum in each cell is at a root of a quadratic. With
several axes, those maxima give some candidates, and Newton's method starts from the best.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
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
    stop_gradient,
    take,
)
from .._batching import map_columns
from .._problem.errors import whole_number
from .._problem.sets import Box, Discrete
from .._spaces.axis import Axis
from .climb import LONGEST_STEP, best_of, step_in_box

_MOST_NODES = 2**20
# One Newton step maximises a quadratic. Otherwise, each step doubles the correct digits.
_NEWTON_STEPS, _LENGTHS = 4, (1, 1 / 4)
_BATCH = 2**11  # A grid of one state has few nodes.


class ActionGrid(Record):
    """The actions at which Q is tabulated: a finite set, or the product of `axes` in a box."""

    nodes: Float[AnyArray, "actions m"]
    axes: tuple[Axis, ...] = ()
    # The scans for feasible actions have this many times their usual points, along each axis.
    density: int = eqx.field(static=True, default=1)

    @staticmethod
    def product(choices: Box | Discrete, lines: Iterable[np.ndarray]) -> "ActionGrid":
        """Build the tensor grid with the nodes `lines` on each axis, or list a finite set."""
        if isinstance(choices, Discrete):
            return ActionGrid(floats(choices.values))
        pairs = zip(lines, choices._levels, strict=True)
        axes = [
            Axis.between(x, False, 3) if y is None else Axis.between(y, False, 0) for x, y in pairs
        ]
        mesh = np.meshgrid(*(axis.nodes for axis in axes), indexing="ij")
        return ActionGrid(choices._snapped(np.stack(mesh, -1).reshape(-1, len(axes))), tuple(axes))

    @staticmethod
    def even(choices: Box | Discrete, count: int) -> "ActionGrid":
        if isinstance(choices, Discrete):
            return ActionGrid.product(choices, [])
        count = whole_number("actions", count, 4, int(_MOST_NODES ** (1 / len(choices._moving))))
        return ActionGrid.product(choices, np.linspace(choices.low, choices.high, count).T)

    @property
    def size(self) -> int:
        return self.nodes.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes) or (self.size,)

    @property
    def is_mixed(self) -> bool:
        return any(axis.is_discrete for axis in self.axes)

    @formula
    def sup(
        self, q: Float[AnyArray, "actions *b"]
    ) -> tuple[Float[AnyArray, "*b"], Float[AnyArray, "m *b"]]:
        """Return the largest interpolated Q over all actions, and an action that attains it."""
        if not self.axes:
            return q.max(axis=0), self.nodes.T[:, q.argmax(axis=0)]
        # One axis needs no search, and on a device flattening would undo the sharding.
        if (len(self.axes) == 1 and not self.is_mixed) or not on_host(self, q):
            return _sup(self, q)
        value, action = map_columns(Partial(_sup, self), q.reshape(len(q), -1), batch=_BATCH)
        return value.reshape(q.shape[1:]), action.reshape(len(action), *q.shape[1:])

    def decode(
        self, q: Float[AnyArray, "actions *rest"], action: Float[AnyArray, "m *b"]
    ) -> AnyArray:
        """Interpolate `q` at one action for each point. The points are the last axes of `q`."""
        if not self.axes:
            nearest = abs(moveaxis(action, 0, -1)[..., None, :] - self.nodes).sum(-1).argmin(-1)
            flat = math.prod(q.shape[1:])
            return take(q.ravel(), flat * nearest + np.arange(flat).reshape(q.shape[1:]))
        q = q.reshape(*self.shape, *q.shape[1:])
        for axis, x in zip(self.axes, action, strict=True):
            q = slice_at(axis, q, x)
        return q

    def decode_error(self, error: Float[AnyArray, "actions *rest"], action: AnyArray) -> AnyArray:
        """Interpolate an error linearly, as a cubic through a steep error could dip to 0."""
        axes = tuple(axis.linear for axis in self.axes)
        return ActionGrid(self.nodes, axes).decode(error, action)


def slice_at(axis: Axis, q: AnyArray, x: AnyArray) -> Any:
    """Interpolate along the first axis of `q`, at a position that differs from point to point."""
    others = (1,) * (q.ndim - 1 - x.ndim)
    return add_up(axis.dense(*axis.locate(x)).reshape(axis.size, *others, *x.shape) * q)


def by_members(
    actions: ActionGrid, q: AnyArray, sup: Callable[..., tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Maximise over the continuous axes with `sup`, for each discrete choice, and take the best.

    `sup` takes the grid of the continuous axes, `q` on that grid, and a function that adds the
    discrete entries to an action.
    """
    m, moving = len(actions.axes), [j for j, x in enumerate(actions.axes) if not x.is_discrete]
    axes = tuple(actions.axes[j] for j in moving)

    def by_member(x: AnyArray) -> Array:
        cube = jnp.moveaxis(
            jnp.reshape(x, (*actions.shape, *x.shape[1:])), moving, range(m - len(moving), m)
        )
        return cube.reshape(-1, math.prod(axis.size for axis in axes), *x.shape[1:])

    def best(q: Array, nodes: Array) -> tuple[Array, Array]:
        def filled(a: Array) -> Array:
            rows = (a[moving.index(j)] if j in moving else nodes[0, j] + 0 * a[0] for j in range(m))
            return jnp.stack(list(rows))

        value, a = sup(ActionGrid(nodes[:, np.array(moving)], axes), q, filled)
        return value, filled(a)

    values, winners = jax.vmap(best)(by_member(q), by_member(actions.nodes))
    return values.max(axis=0), jnp.take_along_axis(winners, values.argmax(axis=0)[None, None], 0)[0]


def _sup(actions: ActionGrid, q: AnyArray) -> tuple[Array, Array]:
    if actions.is_mixed:
        return by_members(actions, q, lambda inner, q, _: _sup(inner, q))
    if len(actions.axes) == 1:
        value, x = _line_sup(actions.axes[0].nodes, q)
        return value, x[None]
    fixed, nodes = jax.lax.stop_gradient((q, actions))
    action = _polished(nodes, fixed, _start(nodes, fixed))
    return jnp.asarray(actions.decode(q, action)), action


def _start(actions: ActionGrid, q: AnyArray) -> Array:
    """Choose the start of Newton's method, as the best of two candidates for each axis.

    Any ridge crosses the lines of nodes along some axis. One candidate is the best point on those
    lines. The other interpolates the lines' maxima, and so ranks peaks by their heights between the
    lines.
    """
    cube, starts = jnp.reshape(q, (*actions.shape, *q.shape[1:])), []
    for j, axis in enumerate(actions.axes):
        others, lines = [*actions.axes[:j], *actions.axes[j + 1 :]], jnp.moveaxis(cube, j, -q.ndim)
        tops, places = _line_sup(axis.nodes, jnp.moveaxis(cube, j, 0))
        line = tops.reshape(-1, *q.shape[1:]).argmax(axis=0)
        index = jnp.unravel_index(line, tops.shape[: len(others)])
        on_line = [take(x.nodes, k) for x, k in zip(others, index, strict=True)]
        on_line.append(jnp.take_along_axis(places.reshape(-1, *q.shape[1:]), line[None], 0)[0])
        for *rest, x in (on_line, _nested([*others, axis], lines, tops)):
            starts.append(jnp.stack([*rest[:j], x, *rest[j:]]))
    first = jnp.full(q.shape[1:], -jnp.inf), starts[0]
    return best_of(functools.partial(actions.decode, q), jnp.stack(starts, axis=1), first)[1]  # type: ignore[arg-type]


def _nested(axes: Sequence[Axis], q: Array, tops: Array | None = None) -> list[Array]:
    """Find the argmax of `q` one axis at a time. `tops`, if given, is the maximum on the last."""
    *outer, last = axes
    if outer and tops is None:
        tops = _line_sup(last.nodes, jnp.moveaxis(q, len(outer), 0))[0]
    action = [] if tops is None else _nested(outer, tops)
    for axis, x in zip(outer, action, strict=True):
        q = slice_at(axis, q, x)
    return [*action, _line_sup(last.nodes, q)[1]]


def _polished(actions: ActionGrid, q: AnyArray, start: Array) -> Array:
    """Improve `start` by Newton's method on the cubic interpolant of `q`, within the box."""
    cube, m = jnp.reshape(q, (*actions.shape, *q.shape[1:])), len(start)
    low, high = (along(actions.nodes[k], 0, start.ndim) for k in (0, -1))
    unit, height = (high - low) / LONGEST_STEP, functools.partial(actions.decode, q)

    def improve(_: Array, a: Array) -> Array:
        # The derivatives up to order 2, keyed by the axes of differentiation.
        derivatives: dict[tuple[int, ...], Array] = {(): cube}
        for j, (axis, x) in enumerate(zip(actions.axes, a, strict=True)):
            weights = [axis.dense(*axis.derivative(x, k)) * unit[j] ** k for k in range(3)]
            derivatives = {
                (*taken, *[j] * k): add_up(jnp.expand_dims(weights[k], range(1, m - j)) * y)
                for taken, y in derivatives.items()
                for k in range(3 - len(taken))
            }
        slope = [derivatives[i,] for i in range(m)]
        curvature = [[derivatives[min(i, j), max(i, j)] for j in range(m)] for i in range(m)]
        step = unit * step_in_box(slope, curvature, (low - a) / unit, (high - a) / unit)
        tries = jnp.stack([jnp.clip(a + k * step, low, high) for k in _LENGTHS], axis=1)
        return best_of(height, tries, (derivatives[()], a))[1]  # type: ignore[arg-type]

    return jax.lax.fori_loop(0, _NEWTON_STEPS, improve, start)


def _line_sup(nodes: AnyArray, f: Any) -> tuple[Array, Array]:
    """Return the maximum of the piecewise cubic through `f` along axis 0, and its position."""
    (best, place), xp = peaks(nodes, f), f.__array_namespace__()
    return best.max(axis=0), xp.take_along_axis(place, best.argmax(axis=0)[None], axis=0)[0]


def peaks(nodes: AnyArray, f: Any) -> tuple[Array, Array]:
    """Return the maximum in each cell of the piecewise cubic through `f`, and its position."""
    nodes, xp = along(nodes, 0, f.ndim), f.__array_namespace__()
    h = nodes[1:] - nodes[:-1]
    d1 = (f[1:] - f[:-1]) / h
    d2 = (d1[1:] - d1[:-1]) / (nodes[2:] - nodes[:-2])
    d3 = (d2[1:] - d2[:-1]) / (nodes[3:] - nodes[:-3])
    # Newton's form on a cell's own two nodes, then the node before (or, in the first cell, after).
    third = xp.concatenate([nodes[2:3], nodes[:-2]]) - nodes[:-1]
    d2, d3 = xp.concatenate([d2[:1], d2]), xp.concatenate([d3[:1], d3, d3[-1:]])
    cubic = d3 * h**3
    quadratic = (d2 - d3 * (h + third)) * h**2
    height, share = cell_peak(f[:-1], f[1:], quadratic, cubic)
    return height, xp.where(share == 1, nodes[1:], nodes[:-1] + share * h)


def cell_peak(left: Any, right: Any, quadratic: Any, cubic: Any) -> tuple[Array, Array]:
    """Maximise on [0, 1] the cubic with the given end values and two highest coefficients."""
    xp, gain = left.__array_namespace__(), right - left
    linear = gain - quadratic - cubic
    # By the envelope theorem, the derivative of the maximum needs no derivative of its position.
    b, c, d = stop_gradient((linear, quadratic, cubic))
    denominator = xp.sqrt(xp.maximum(c * c - 3 * b * d, 0)) - c
    flat = denominator == 0
    theta = xp.where(flat, -2 * c, b) / xp.where(flat, xp.where(d == 0, 1, 3 * d), denominator)
    theta = theta.clip(0, 1)
    rise = theta * (linear + theta * (quadratic + theta * cubic))
    # With no peak, rounding decides theta, and XLA may compute it twice with different results.
    noise = 16 * xp.finfo(left.dtype).eps * (abs(b) + abs(c) + abs(d))
    is_peak = rise - xp.maximum(gain, 0) > noise
    height = xp.where(is_peak, left + rise, xp.maximum(left, right))
    return height, xp.where(is_peak, theta, gain > 0)

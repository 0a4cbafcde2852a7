"""A mesh as flat arrays on the device.

The entry of action number a and state node p is a N + p, for N state nodes in row-major order. A
field has either N entries, if it does not depend on the action, or one for each such pair. The
actions are thus further axes, which vary more slowly than any state.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._bellman.scheme import Mesh
from .._devices import Resources
from .._spaces.axis import Axis, lagrange_weights
from .archive import Archive, Keep
from .kernels import counted, gathered, tiled
from .memory import SHARE_OF_AN_ARCHIVE, capacity_of
from .tiles import Flat, Tile, loads_vectors, pick, pick_run, stored
from .workspace import Field, Span, Workspace

_Carry = TypeVar("_Carry")

NO_PERIOD = np.iinfo(np.int32).max


class Stencil(NamedTuple):
    """The first node that a point is interpolated from, and the weights of the others."""

    first: Any
    rest: Sequence[Any]

    @property
    def weights(self) -> list[Any]:
        # Weights whose sum is off 1 by a rounding error would bias each of many stages alike.
        return [1 - sum(self.rest), *self.rest]


class Stride(NamedTuple):
    """The entries from one node of an axis to the next, and its size if it is periodic.

    `entries` is None for a last axis that does not wrap, whose stencils are runs of entries.
    """

    entries: Array | None
    turn: Array | None = None

    def offset(self, coordinate: Array) -> Array:
        """Return the entries from the first node to another, which may lie a turn further on."""
        if self.turn is not None:
            coordinate = jnp.where(coordinate < self.turn, coordinate, coordinate - self.turn)
        return coordinate if self.entries is None else coordinate * self.entries


class FlatAxis(NamedTuple):
    """An `Axis` whose size and stride are data."""

    coordinate: Any  # For each entry, the number of its node on this axis.
    knots: Any  # The nodes, with the ghosts of a periodic axis.
    ghosts: Array  # Before the first node.
    last: Array  # The number of the last knot.
    size: Array
    stride: Array
    period: Array  # 0 if it does not wrap.

    def node(self, coordinate: Any) -> Array:
        return pick(self.knots, coordinate + self.ghosts)

    def around(self, tile: Tile, field: Flat) -> tuple[Array, Array, Array]:
        """Read `field` a node below, at the node and a node above. An end is its own neighbour."""
        own, turn = tile(self.coordinate), jnp.where(self.period > 0, self.size - 1, 0)

        def at(nodes: Any) -> Array:
            return tile.shifted(nodes * self.stride)(field)

        below, above = jnp.where(own > 0, at(-1), at(turn)), at(1)
        return below, at(0), jnp.where(own < self.size - 1, above, at(-turn))

    def brought_on(self, x: Array, move: Array) -> tuple[Array, Array]:
        """Shift `x` by whole periods, or else cut `move` short, to bring their sum on the axis."""
        wraps, start = self.period > 0, self.node(0)
        x -= self.period * ((x + move - start) / jnp.where(wraps, self.period, 1) - 0.5).round()
        return x, jnp.where(wraps, move, move.clip(start - x, self.node(self.size - 1) - x))

    def knot_below(self, x: Array) -> Array:
        """Find the last knot at or below each `x` by bisection, or else the first."""

        def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
            step, knot = state
            further = jnp.minimum(knot + step, self.last)
            return step >> 1, jnp.where(pick(self.knots, further) <= x, further, knot)

        first = np.int32(2**30) >> (jax.lax.clz(self.last | 1) - 1), jnp.zeros(x.shape, jnp.int32)
        return jax.lax.while_loop(lambda state: state[0] > 0, halve, first)[1]

    def stencil(self, below: Array, x: Array, move: Array, degree: int) -> Stencil:
        """Return the stencil at a `move` from `x`, past the knot `below`, as `Axis.locate` does."""
        first = jnp.maximum(jnp.minimum(below - degree // 2, self.last - max(degree, 1)), 0)
        near = [pick(self.knots, first + j) for j in range(max(degree, 1) + 1)]
        # Far from zero, x + move would lose the last digits of the move, alike at every step.
        gaps = [(x - y) + move for y in near]
        first += (gaps[0] + gaps[1] >= 0) if degree == 0 else 0
        first = jnp.where(first < self.ghosts, first + self.size, first) - self.ghosts
        return Stencil(first, tuple(lagrange_weights(gaps, near)) if degree else ())


def _weighted(weights: list[Array], near: list[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, weights, near))


def interpolate(
    values: Flat,
    corner: Array,
    strides: Sequence[Stride],
    stencils: Sequence[Stencil],
    join: Callable[[list[Array], list[Array]], Array] = _weighted,
) -> Array:
    """Interpolate along some axes, from the entries `corner`, at which their coordinates are 0.

    `join` makes one value of the weights and the values along an axis.
    """
    if not strides:
        return pick(values, corner)
    (stride, *others), (stencil, *rest) = strides, stencils
    count = len(weights := stencil.weights)
    if stride.entries is None:
        near = pick_run(values, corner + stencil.first, count)
    else:
        starts = (corner + stride.offset(stencil.first + j) for j in range(count))
        near = [interpolate(values, x, others, rest, join) for x in starts]
        # One loop over all the nodes of a large stencil would spill its registers.
        near = stored(near) if len(others) > 1 and loads_vectors(count) else near
    return join(weights, near)


class Actions(NamedTuple):
    """The stride from one action to the next, and the entries of them all."""

    stride: Any
    size: Any

    def fold(self, tile: Tile, step: Callable[[Tile, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Pass `carry` through `step` for the states of `tile` under each action in turn."""

        def advance(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
            return state[0] + self.stride, step(Tile(state[0], tile.length), state[1])

        return jax.lax.while_loop(lambda x: x[0] < self.size, advance, (tile.start, carry))[1]


class FlatGrid:
    def __init__(self, mesh: Mesh, resources: Resources) -> None:
        self.mesh = mesh = jax.device_get(mesh)
        capacity, size = capacity_of(mesh.shape, mesh.size, resources), math.prod(mesh.shape)
        self.workspace = work = Workspace(*capacity, resources.layout)
        self.states, self.pairs = work.span(size), work.span(mesh.size)
        # A periodic table runs on for a tile, and so do the fields that it is computed from.
        self.continued = work.span(mesh.size + work.tile)
        self.actions = work.put(Actions(np.int32(size), np.int32(mesh.size)))
        # For each entry: the number of its state, that of its action, and its own.
        self.state, self.action = self.count(1, size), self.count(size, mesh.actions.size)
        self._pair = self.count(1, mesh.size)
        numbered = Axis(floats(np.arange(mesh.actions.size)), None, 0)
        lines, n = [*(mesh.actions.axes or [numbered]), *mesh.axes], len(mesh.axes)
        strides = [math.prod(x.size for x in lines[i + 1 :]) for i in range(len(lines))]
        axes = list(map(self._flat, lines, strides))
        self.action_axes, self.axes, self.strides = axes[:-n], axes[-n:], strides[-n:]
        self._room = SHARE_OF_AN_ARCHIVE * resources.max_memory
        self._corners: dict[Any, Field] = {}
        self.action_degrees = tuple(x.degree for x in lines[:-n])

    def stride(self, i: int) -> Stride:
        if self.mesh.axes[i].period is not None:
            return Stride(self.axes[i].stride, self.axes[i].size)
        return Stride(None if i == len(self.axes) - 1 else self.axes[i].stride)

    def span(self, *fields: Field | Span) -> Span:
        """Return the span of a result that depends on the action if one of the `fields` does."""
        return self.pairs if any(x.size > self.states.size for x in fields) else self.states

    def home(self, field: Field | Span) -> Field:
        """Return for each pair of an action and a state its entry in a field of that size."""
        return self._pair if field.size > self.states.size else self.state

    def corner(self, field: Field, axes: tuple[int, ...]) -> Field:
        """Return `home(field)`, moved to the first node along each of the state `axes`."""
        if (key := (field.size, axes)) not in self._corners:
            given = [(self.axes[i].coordinate, self.axes[i].stride) for i in axes]
            self._corners[key] = _corner(self.pairs, self.home(field), given)
        return self._corners[key]

    def spread(self, field: Field, span: Span) -> Field:
        """Repeat `field` for each action, if `span` has actions and it has none."""
        return field if field.size >= span.size else gathered(span, field, self.state)

    def count(
        self, stride: int, size: int, span: Span | None = None, period: int = NO_PERIOD
    ) -> Field:
        return counted(span or self.continued, *map(np.int32, (stride, size, period)))

    def looked_up(self, values: np.ndarray, index: Field, span: Span | None = None) -> Field:
        """Spread some values from the host over all the entries."""
        return gathered(span or self.continued, self.workspace.argument(floats(values)), index)

    @functools.cached_property
    def points(self) -> list[Field]:
        each = zip(self.mesh.space.nodes, self.axes, strict=True)
        return [self.looked_up(x, axis.coordinate) for x, axis in each]

    @functools.cached_property
    def action_values(self) -> list[Field]:
        """The action of each entry."""
        return [self.looked_up(x, self.action) for x in self.mesh.actions.nodes.T]

    @functools.cached_property
    def zeros(self) -> Field:
        return self.looked_up(np.zeros(self.mesh.actions.size), self.action)

    def put(self, values: np.ndarray) -> Field:
        """Send an array of shape (*grid), (1, *grid) or (actions, *grid) to the device."""
        span = self.states if values.size == self.states.size else self.pairs
        return self.looked_up(np.reshape(values, -1), self._pair, span)

    def fetch(self, field: Field) -> np.ndarray:
        """Return `field` on the host. Its rows, or else its actions, are the first axis."""
        return field.fetch().reshape(-1, *self.mesh.shape)

    def archive(self, span: Span, keep: Keep) -> Archive:
        return Archive(span, self._room, keep)

    def _flat(self, axis: Axis, stride: int) -> FlatAxis:
        before, after = (0, 0) if axis.period is None else (1, 2)
        knots = self.workspace.table(np.asarray(axis.extended(before, after)))
        counts = before, before + axis.size + after - 1, axis.size, stride
        scalars = *map(np.int32, counts), floats(0 if axis.period is None else axis.period)
        return FlatAxis(self.count(stride, axis.size), knots, *self.workspace.put(scalars))


@tiled
def _corner(tile: Tile, home: Flat, axes: list[tuple[Flat, Array]]) -> Array:
    return tile(home) - sum(tile(coordinate) * stride for coordinate, stride in axes)

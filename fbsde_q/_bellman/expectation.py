"""The linear map u -> sum_k w_k u(foot_k) of one stage, on arrays in the shape of the space."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, Record, add_up, along, fold, moveaxis, on_host, stack
from .._devices import Layout
from .._limits import Tick, no_tick
from .._problem.model import Sparsity
from .._spaces.axis import Axis
from .._spaces.basis import Basis, applied
from .._spaces.grid import Located, decode, decode_by_products
from .feet import ByAction, Feet

# Below this many loads, a loop over the quadrature nodes costs more than its work.
_SMALL = 2**12
# The most numbers that decoding by matrix products may hold at a time.
_MOST_PRODUCTS = 2**28


class Gather(Record):
    """The general case on a grid: interpolate at the foot of each quadrature node."""

    axes: tuple[Axis, ...]
    weights: Float[AnyArray, "feet ..."]
    located: Located
    layout: Layout = eqx.field(static=True)

    @staticmethod
    def of(feet: Feet, axes: tuple[Axis, ...]) -> "Gather":
        homes = [along(axis.nodes, i, len(axes)) for i, axis in enumerate(axes)]
        located = {i: axes[i].locate(homes[i], move) for i, move in feet.moves.items()}
        for i, side in feet.passable:
            located[i] = axes[i].continued(located[i], homes[i], feet.moves[i], side)
        return Gather(axes, feet.weights, located, feet.layout)

    def __call__(self, u: ByAction) -> ByAction:
        if not self.located:
            return u
        products = self.layout.products and self._products_fit(u)
        u = self.layout.split(u, None)  # A foot may lie among any device's nodes.
        if u.size * len(self.weights) < _SMALL and not products:
            return self.at_once(u)

        def term(k: int) -> ByAction:
            if products:
                located = jax.tree.map(lambda x: x[k], self.located)
                return self.weights[k] * decode_by_products(u, self.axes, located)
            return self.layout.split(self.term(u, k), -len(self.axes))

        return fold(lambda k, total: total + term(k + 1), len(self.weights) - 1, term(0))

    def term(self, u: ByAction, k: int) -> ByAction:
        return self.weights[k] * self._decoded(u, lambda x: x[k])

    def at_once(self, u: ByAction) -> ByAction:
        stacked = [None] * (u.ndim - 1 - len(self.axes))
        terms = self._decoded(u, lambda x: x[:, *stacked])
        lead = [None] * (terms.ndim - self.weights.ndim)
        return add_up(self.weights[:, *lead] * terms)

    def _decoded(self, u: ByAction, pick: Callable[[AnyArray], AnyArray]) -> AnyArray:
        n = len(self.axes)
        layers = u.reshape(-1, *u.shape[-n:])
        layer = np.arange(len(layers)).reshape(*u.shape[:-n], *[1] * n)
        return decode(layers, self.axes, layer, jax.tree.map(pick, self.located))

    def _products_fit(self, u: ByAction) -> bool:
        shapes = (first.shape[1:] for first, _ in self.located.values())
        points = math.prod(jnp.broadcast_shapes(u.shape, *shapes))
        sizes = sorted(self.axes[i].size for i in self.located)
        return points * max(sizes[-1], math.prod(sizes[:-1])) <= _MOST_PRODUCTS


class Banded(Record):
    """The transition matrix of a noise that changes one state and depends on no other."""

    matrix: Float[AnyArray, "#actions source target"]
    axis: int = eqx.field(static=True)
    n: int = eqx.field(static=True)

    @staticmethod
    def of(gather: Gather) -> "Banded":
        ((i, (first, weights)),) = gather.located.items()
        axis = gather.axes[i]
        # The axes of `stencil` are the interpolation node, the foot, the action and the target.
        stencil = stack(weights).reshape(len(weights), *first.shape[:2], axis.size)
        width, _, actions, size = stencil.shape
        first = first.reshape(stencil.shape[1:]) - axis.ghosts[0]
        source = (first + along(np.arange(width), 0, 4)) % size
        index = (np.arange(actions)[:, None] * size + source) * size + np.arange(size)
        entries = (along(gather.weights, 1, 4) * stencil).ravel()
        matrix = jnp.bincount(index.ravel(), entries, length=actions * size**2).reshape(
            -1, size, size
        )
        return Banded(matrix / matrix.sum(axis=1, keepdims=True), i, len(gather.axes))

    def __call__(self, u: ByAction) -> ByAction:
        n, lines = self.n, moveaxis(u, self.axis - self.n, -1)
        # Accelerators would otherwise multiply in bfloat16 or TF32.
        with jax.default_matmul_precision("highest"):
            product = lines.reshape(*u.shape[:-n], -1, lines.shape[-1]) @ self.matrix
        return moveaxis(product.reshape(*product.shape[:-2], *lines.shape[-n:]), -1, self.axis - n)


class Scattered(Record):
    """The expectation on a basis: from values to surpluses, and then to the mean over the feet."""

    hierarchise: list[Any]
    # Factors of a matrix for each action, or of one for all actions. Empty if no state changes.
    readers: list[list[Any]]

    @staticmethod
    def of(
        feet: Feet, basis: Basis, starts: np.ndarray | None = None, tick: Tick = no_tick
    ) -> "Scattered":
        """Build the expectation for `feet` that start from the nodes, or from `starts` if given."""
        moves, readers = feet.moves, []
        # Weights whose sum is off 1 by a rounding error would bias each of many stages alike.
        weights = feet.weights.astype(float) / feet.weights.astype(float).sum()
        homes = basis.nodes if starts is None else starts.T[:, None]
        for k in range(max((x.shape[1] for x in moves.values()), default=starts is not None)):
            tick(0)
            ends = [x + moves[i][:, k] if i in moves else x for i, x in enumerate(homes)]
            if len(feet.part.spans) == 1 and starts is None and on_host(basis, ends):
                (i,) = moves
                readers.append(basis.products.unidirectional(i, ends[i], weights))
            else:
                readers.append([basis.reader(stack(ends, axis=-1), weights)])
        return Scattered(basis.hierarchising(), readers)

    def __call__(self, u: ByAction) -> ByAction:
        if not self.readers:
            return u
        coefficients = applied(self.hierarchise, u.T)
        if len(self.readers) == 1:
            return applied(self.readers[0], coefficients).T
        each = enumerate(self.readers)
        return stack([applied(x, coefficients[:, k % len(u), None])[:, 0] for k, x in each])


def is_banded(part: Sparsity, shape: Sequence[int], quadrature: int) -> bool:
    """Say whether the stage can be a matrix product, and is faster as one."""
    if part.column is None or len(part.spans) != 1:
        return False
    size = shape[part.moves[0]]
    lines = math.prod(shape) // size
    # A multiply-add costs a quarter of a gathered load on one line, and far less on many.
    return size <= quadrature * min(128, 16 * lines)

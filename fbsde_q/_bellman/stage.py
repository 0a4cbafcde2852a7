"""One stage of the split step: u -> reward + discount * E u(where one flow lands)."""

import functools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import (
    Array,
    Record,
    add_up,
    along,
    fold,
    jit,
    kernel,
    namespace,
    scatter_sum,
)
from .._devices import Layout
from .._dynamics.flows import Scalar
from .._problem.model import Footprint
from .._representations.axis import Axis
from .._representations.basis import Basis
from .._representations.grid import Located, Tensor, decode, decode_by_products
from .landings import Held, Landings
from .scattered import Scattered

# Below this many loads, a loop over the quadrature nodes costs more than its work.
_SMALL = {np: 2**16, jnp: 2**12}
# Above this many, a few calls repay a compilation. So many in all have taken as long as one.
_LARGE, _BUSY = 2**22, 2**25
# The most numbers that decoding by matrix products may hold at a time.
_MOST_PRODUCTS = 2**28


class Gather(Record):
    """The general expectation: decode at the landing point of each quadrature node."""

    axes: tuple[Axis, ...]
    weights: Float[Array, " quadrature"]
    located: Located
    layout: Layout = eqx.field(static=True)

    def __call__(self, u: Held) -> Held:
        if not self.located:
            return u
        xp, n = namespace(u), len(self.axes)
        products = xp is jnp and self.layout.products and self._products_fit(u)
        u = self.layout.split(u, None)  # A flow may land on any device's nodes.
        layers = u.reshape(-1, *u.shape[-n:])
        layer = xp.arange(len(layers)).reshape(*u.shape[:-n], *[1] * n)

        if u.size * self.weights.size < _SMALL[xp] and not products:  # Take all the nodes at once.
            located = jax.tree.map(
                lambda x: xp.expand_dims(x, tuple(range(-u.ndim, -1 - n))), self.located
            )
            terms = decode(layers, self.axes, layer, located)
            return add_up(along(self.weights, 0, terms.ndim) * terms)

        def term(k: int) -> Held:
            located = jax.tree.map(lambda x: x[k], self.located)
            if products:
                return self.weights[k] * decode_by_products(u, self.axes, located)
            return self.weights[k] * self.layout.split(
                decode(layers, self.axes, layer, located), -n
            )

        return fold(lambda k, total: total + term(k + 1), len(self.weights) - 1, term(0))

    def _products_fit(self, u: Held) -> bool:
        points = math.prod(
            np.broadcast_shapes(u.shape, *(x.shape[1:] for x, _ in self.located.values()))
        )
        sizes = sorted(self.axes[i].size for i in self.located)
        return points * max(sizes[-1], math.prod(sizes[:-1])) <= _MOST_PRODUCTS


class Banded(Record):
    """The expectation for noise along one axis that reads no other: a matrix product."""

    matrix: Float[Array, "#actions source target"]
    axis: int = eqx.field(static=True)
    n: int = eqx.field(static=True)

    @staticmethod
    def of(gather: Gather) -> "Banded":
        ((i, (first, weights)),) = gather.located.items()
        xp, axis = namespace(gather), gather.axes[i]
        # Its axes are the width, the quadrature, the action and the row.
        stencil = xp.stack(weights).reshape(len(weights), *first.shape[:2], axis.size)
        width, _, actions, size = stencil.shape
        first = first.reshape(stencil.shape[1:]) - axis.ghosts[0]
        source = (first + along(xp.arange(width), 0, 4)) % size
        index = (xp.arange(actions)[:, None] * size + source) * size + xp.arange(size)
        matrix = scatter_sum(index, along(gather.weights, 1, 4) * stencil, actions * size**2)
        matrix = matrix.reshape(actions, size, size)
        return Banded(matrix / matrix.sum(axis=1, keepdims=True), i, len(gather.axes))

    def __call__(self, u: Held) -> Held:
        xp, n = namespace(u), self.n
        lines = xp.moveaxis(u, self.axis - n, -1)
        # Accelerators would otherwise multiply in bfloat16 or TF32.
        with jax.default_matmul_precision("highest"):
            product = lines.reshape(*u.shape[:-n], -1, lines.shape[-1]) @ self.matrix
        product = product.reshape(*product.shape[:-2], *lines.shape[-n:])
        return xp.moveaxis(product, -1, self.axis - n)


class _Compiled:
    """A gather within a sweep on the host, which is compiled once it has proved large or busy."""

    def __init__(self, gather: Gather, loads: int) -> None:
        self.gather, self.loads, self.calls = gather, loads, 0

    @functools.cached_property
    def on_device(self) -> Gather:
        return jax.device_put(self.gather)

    def __call__(self, u: Held) -> Held:
        self.calls += 1
        if self.loads > _LARGE or self.calls * self.loads > _BUSY:
            return np.asarray(_apply(self.on_device, u))
        return self.gather(u)


@jit
def _apply(gather: Gather, u: Held) -> Held:
    return gather(u)


def is_banded(part: Footprint, shape: Sequence[int], quadrature: int) -> bool:
    """Whether the stage can be a matrix product, and is faster as one."""
    if part.column is None or len(part.spans) != 1:
        return False
    size = shape[part.moves[0]]
    lines = math.prod(shape) // size
    # A multiply-add costs a quarter of a gathered load on one line, and far less on many.
    return size <= quadrature * min(128, 16 * lines)


def expectation(landings: Landings, axes: tuple[Axis, ...]) -> Callable[[Held], Held]:
    weights, moves = landings.signed()
    located = {i: axes[i].locate(along(axes[i].nodes, i, len(axes)), x) for i, x in moves.items()}
    gather = Gather(axes, weights, located, landings.layout)
    if is_banded(landings.part, [axis.size for axis in axes], len(landings.weights)):
        return Banded.of(gather)
    if namespace(gather) is np and located:
        starts = math.prod(next(iter(moves.values())).shape[:2])
        loads = starts * math.prod(axis.size for axis in axes) * 4 ** len(located)
        return _Compiled(gather, loads) if loads > _SMALL[np] else gather
    return gather


class Stage(Record):
    expect: Callable[[Held], Held]
    reward: Held | None
    loss: Held | Scalar | None
    layout: Layout = eqx.field(static=True)
    n: int = eqx.field(static=True)

    @staticmethod
    @kernel
    def of(landings: Landings, space: Tensor | Basis) -> "Stage":
        if isinstance(space, Tensor):
            expect = expectation(landings, space.axes)
        else:
            expect = Scattered.of(landings, space)
        return Stage(expect, landings.reward, landings.loss, landings.layout, len(space.shape))

    @kernel
    def __call__(self, u: Held) -> Held:
        mean = self.layout.split(self.expect(u), -self.n)
        return mean if self.reward is None else mean + (self.reward - self.loss * mean)

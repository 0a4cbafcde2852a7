"""One stage of the split step: u -> reward + discount * E u(where one flow lands)."""

import functools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._dynamics.flows import Flows, Scalar, Start
from .._dynamics.quadrature import normal_rule
from .._problem.model import Footprint
from .._representations.axis import Axis
from .._representations.grid import Located, along, decode, map_product

# A function of the held action and the state, perhaps with channels after. Its first axis has
# length 1 until a stage reads the action, so that noise is applied once for all actions.
Held = Float[Array, "#actions *rest"]


class Gather(eqx.Module):
    """The general expectation: decode at the landing point of each quadrature node."""

    axes: tuple[Axis, ...]
    weights: Float[Array, " nodes"]
    located: Located

    def __call__(self, u: Held) -> Held:
        layer = along(jnp.arange(len(u)), 0, 1 + len(self.axes))

        def term(k: int | Array) -> Held:
            located = jax.tree.map(lambda x: x[k], self.located)
            return decode(u, self.axes, layer, located)

        if len(self.weights) == 1:
            return term(0)
        zero = jnp.zeros_like(jax.eval_shape(term, 0))
        return jax.lax.fori_loop(
            0, len(self.weights), lambda k, total: total + self.weights[k] * term(k), zero
        )


class Banded(eqx.Module):
    """The expectation for noise along one axis that reads no other: a matrix product."""

    matrix: Float[Array, "#actions size size"]
    axis: int = eqx.field(static=True)

    def __call__(self, u: Held) -> Held:
        lines = jnp.moveaxis(u, 1 + self.axis, -1)
        # Accelerators would otherwise multiply in bfloat16 or TF32.
        product = jnp.einsum("aij,a...j->a...i", self.matrix, lines, precision="highest")
        return jnp.moveaxis(product, -1, 1 + self.axis)


class Stage(eqx.Module):
    expect: Gather | Banded
    reward: Held | None
    discount: Scalar | None
    # For the error estimate, by axis: the mean distance moved, in cells and capped, and the mean
    # distance by which a landing point passes the low end and the high end of the grid.
    travel: dict[int, Held]
    overshoot: dict[int, tuple[Held, Held]]

    @jax.jit
    def __call__(self, u: Held) -> Held:
        if self.reward is None or self.discount is None:
            return self.expect(u)
        return self.reward + self.discount * self.expect(u)


# The error of cubic interpolation grows as 1/12 of the distance from a node, up to 3/128.
FULL_TRAVEL = 12 * 3 / 128


def is_banded(part: Footprint, shape: Sequence[int], quadrature: int) -> bool:
    """Whether the stage can be a matrix product, and is faster as one."""
    if part.column is None or len(part.spans) != 1:
        return False
    size = shape[part.moves[0]]
    lines = math.prod(shape) // size
    # A multiply-add costs a quarter of a gathered load on one line, and far less on many.
    return size <= quadrature * min(128, 4 * lines)


@functools.partial(jax.jit, static_argnames=("part", "quadrature"))
def build_stage(
    flows: Flows,
    part: Footprint,
    axes: tuple[Axis, ...],
    actions: Float[Array, "actions m"],
    quadrature: int,
    t: Scalar,
    duration: Scalar,
    steps: Array | None = None,
) -> Stage:
    """The stage of `part`. Its flow is run only along the axes that it moves or reads."""
    is_drift = part.column is None
    nodes, weights = (jnp.asarray(x) for x in normal_rule(1 if is_drift else quadrature))
    lengths = jnp.atleast_1d(duration) if is_drift else nodes * jnp.sqrt(duration)

    def land(length: Scalar, a: Array, *s: Scalar) -> Array:
        start = Start(t, jnp.stack(s), a, length)
        return jnp.append(*flows.run(part, start, 1 if steps is None else steps))

    starts = [
        axis.nodes if i in part.spans else axis.nodes[axis.size // 2, None]
        for i, axis in enumerate(axes)
    ]
    landed = map_product(land, [lengths, actions if part.reads_action else actions[:1], *starts])

    def mean(x: Array) -> Held:
        return (along(weights, 0, x.ndim) * x).sum(axis=0)

    located, travel, overshoot = {}, {}, {}
    for i in part.moves:
        axis, x = axes[i], landed[..., i]
        first, stencil = axis.locate(x)
        located[i] = (first, jnp.moveaxis(stencil, 0, 1))
        home, cell = (along(v, 2 + i, x.ndim) for v in (axis.nodes, jnp.gradient(axis.nodes)))
        travel[i] = mean(jnp.minimum(jnp.abs(x - home) / cell, FULL_TRAVEL))
        if axis.period is None:
            below, above = axis.nodes[0] - x, x - axis.nodes[-1]
            overshoot[i] = (mean(jnp.maximum(below, 0)), mean(jnp.maximum(above, 0)))

    expect: Gather | Banded = Gather(axes, weights, located)
    if is_drift:
        discount = jnp.exp(-flows.model.discount * duration)
        return Stage(expect, landed[0, ..., -1], discount, travel, overshoot)
    if is_banded(part, [axis.size for axis in axes], quadrature):
        (i,) = part.moves
        expect = Banded(_matrix(axes[i], weights, *located[i]), i)
    return Stage(expect, None, None, travel, overshoot)


def _matrix(axis: Axis, weights: Array, first: Array, stencil: Array) -> Array:
    nodes, width, actions = stencil.shape[:3]
    first = first.reshape(nodes, 1, actions, axis.size) - axis.ghosts[0]
    column = (first + along(jnp.arange(width), 1, 4)) % axis.size
    entries = along(weights, 0, 4) * stencil.reshape(column.shape)
    action, row = jnp.arange(actions)[:, None], jnp.arange(axis.size)
    matrix = jnp.zeros((actions, axis.size, axis.size)).at[action, row, column].add(entries)
    return matrix / matrix.sum(axis=-1, keepdims=True)

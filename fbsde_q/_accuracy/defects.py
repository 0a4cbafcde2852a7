"""How far the decoder can miss near each node, judged from the values at the nodes.

For a smooth function the miss is a known multiple of the difference of order degree + 1. At a
kink it is up to 16 times that multiple. The difference two orders higher tells the cases apart:
it is negligible in the first, and as large as it can be in the second.

Everything here works along axis 0, on NumPy and on JAX arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._representations.axis import Axis
from .._representations.grid import along

Values = Any
Defect = Callable[[Values, Values, int], Values]

# The fewest nodes that have a sixth difference.
FEWEST_NODES = 7


class _Constants(NamedTuple):
    smooth: float  # The largest miss on a polynomial, over the difference.
    kink: float  # What a kink in the middle of a cell adds to that.
    kink_ratio: float  # The higher difference over the lower, at a kink.


_BY_DEGREE = {1: _Constants(1 / 8, 3 / 8, 1.0), 3: _Constants(3 / 128, 45 / 128, 3.0)}


def smooth(x: Values, u: Values, degree: int) -> Values:
    """The largest miss, if the function is smooth."""
    return _BY_DEGREE[degree].smooth * _widen(abs(_differences(x, u, degree + 1)[-1]))


def largest(x: Values, u: Values, degree: int) -> Values:
    """The largest miss in the cells beside each node."""
    xp, constants = u.__array_namespace__(), _BY_DEGREE[degree]
    *_, lower, _, higher = _differences(x, u, degree + 3)
    lower = _widen(abs(lower))
    # Rounding looks like a kink at every node, and has a term of its own.
    higher = xp.maximum(_widen(abs(higher)) - 32 * xp.finfo(u.dtype).eps * abs(u), 0)
    ratio = higher / xp.maximum(lower, xp.finfo(u.dtype).tiny + higher / 8)
    roughness = xp.minimum(ratio / constants.kink_ratio, 1.1)  # A jump reaches 10/9.
    inner = lower * (constants.smooth + constants.kink * roughness**3)
    # An end cell has a one-sided stencil, and a kink in it shows at a single node.
    index = xp.arange(len(u)).reshape(-1, *[1] * (u.ndim - 1))
    at_end = (index == 0) | (index == len(u) - 1)
    return xp.where(
        at_end, 2 * inner + xp.minimum(higher, lower) * xp.minimum(ratio, 1) ** 2, inner
    )


def average(x: Values, u: Values, degree: int) -> Values:
    """The miss that is left once noise has averaged over the cells beside each node."""
    xp, constants = u.__array_namespace__(), _BY_DEGREE[degree]
    differences = _differences(x, u, degree + 1)
    second, lower = differences[1], abs(differences[-1])
    # A jump could be anywhere in its cell. It shows as second differences of opposite signs.
    opposed = xp.maximum(xp.minimum(second[1:], -second[:-1]), xp.minimum(-second[1:], second[:-1]))
    opposed = _pad(xp.maximum(opposed, 0), 1)
    jump = xp.minimum(xp.maximum(opposed[1:], opposed[:-1]), lower / constants.kink_ratio)
    return constants.smooth * lower + constants.kink * jump


def on_axis(defect: Defect, axis: Axis, u: Array, position: int) -> Array:
    """`defect` of `u` along the array axis `position`, whose nodes are those of `axis`."""
    x, u = axis.nodes, jnp.moveaxis(u, position, 0)
    ghosts = 0 if axis.period is None else FEWEST_NODES // 2 + 1
    if axis.period is not None:
        x = jnp.concatenate([x[-ghosts:] - axis.period, x, x[:ghosts] + axis.period])
        u = jnp.concatenate([u[-ghosts:], u, u[:ghosts]])
    result = defect(along(x, 0, u.ndim), u, axis.degree)
    return jnp.moveaxis(result[ghosts : ghosts + axis.size], 0, position)


def _differences(x: Values, u: Values, order: int) -> list[Values]:
    """Divided differences, scaled to equal plain ones on even nodes. Even orders are centred."""
    results, width = [], x[1:] - x[:-1]
    u = u[1:] - u[:-1]
    for k in range(2, order + 1):
        wider = (x[k:] - x[:-k]) / k
        u = u[1:] * (wider / width[1:]) ** (k - 1) - u[:-1] * (wider / width[:-1]) ** (k - 1)
        results.append(None if k % 2 else _pad(u, k // 2))
        width = wider
    return [None, *results]


def _pad(u: Values, count: int) -> Values:
    return u.__array_namespace__().concat([*[u[:1]] * count, u, *[u[-1:]] * count])


def _widen(u: Values) -> Values:
    xp, padded = u.__array_namespace__(), _pad(u, 1)
    return xp.maximum(u, xp.maximum(padded[2:], padded[:-2]))

"""The free boundary of optimal stopping: a Newton step for its position, and its error."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .geometry import Field, StencilGeometry
from .linear import is_sequential

Nodes = Bool[Array, "*grid"]

# Newton's step is shortened by this factor, since discounting absorbs part of the excess.
_CAUTION = 1.3


def released(
    geometry: StencilGeometry, stops: Nodes, excess: Field, residual: Field, gap: Field
) -> Nodes:
    """Find the nodes of `stops` that the free boundary passes in one Newton step.

    Howard's algorithm alone frees one layer of nodes a round. The `excess` residual at a newly
    freed node measures the mismatch of slopes at the free boundary. The excess is passed from node
    to node, and each node absorbs its own `residual` times its width, until nothing is left. The
    excess travels away from the side on which `gap`, the height of V above the payoff, is steepest.
    """
    ways = list(itertools.product(geometry.moving, (-1, 1)))
    if not ways:
        return jnp.zeros_like(stops)
    widths = [geometry.gap(i, -1) + geometry.gap(i, 1) for i, _ in ways]
    pulls = [
        geometry.shifted(gap, *x) / geometry.gap(*x) / w for x, w in zip(ways, widths, strict=True)
    ]
    most = jnp.stack(pulls).max(axis=0)

    def passed_on(state: tuple[Nodes, list[Field]]) -> tuple[Nodes, list[Field]]:
        freed, left = state[0], []
        for x, way, width in zip(state[1], ways, widths, strict=True):
            given = jnp.where(stops & ~state[0], geometry.shifted(x, *way), 0)
            left.append(jnp.where(given > 0, given + _CAUTION * residual * width, 0))
            freed |= left[-1] > 0
        return freed, left

    first = [jnp.where(x >= most, excess * w, 0) for x, w in zip(pulls, widths, strict=True)]
    if not is_sequential():
        each = zip(ways, first, widths, strict=True)
        left = [
            _by_doubling(geometry, *way, stops, x, _CAUTION * residual * w) for way, x, w in each
        ]
        return stops & (jnp.stack(left) > 0).any(axis=0)
    state = jnp.zeros_like(stops), first
    return jax.lax.while_loop(lambda x: (jnp.stack(x[1]) > 0).any(), passed_on, state)[0]


def _by_doubling(
    geometry: StencilGeometry, i: int, step: int, stops: Nodes, excess: Field, change: Field
) -> Field:
    """Return the excess left at each node when it is passed on along axis `i`, in log depth.

    Each node of `stops` takes the excess of its neighbour at `step`, if that is positive, and adds
    its own `change`. This is a prefix scan by pointer doubling: a run of nodes passes on x + total
    if x > least, and two adjacent runs compose into a run of the same form. Unlike in the loop of
    `released`, fronts that cross do not block each other, so a few more nodes may be released.
    """

    def doubled(_: Array, run: tuple[Array, ...]) -> tuple[Array, ...]:
        source, left, total, least = run
        given, total_before, least_before = (x.take(source, i, mode="clip") for x in run[1:])
        left = jnp.where(given > least, given + total, left)
        least = jnp.maximum(least_before, least - total_before)
        return source[source], left, total_before + total, least

    source = geometry.axes[i].lower if step < 0 else geometry.axes[i].upper
    run = source, excess, change, jnp.where(stops, jnp.maximum(-change, 0), jnp.inf)
    return jax.lax.fori_loop(0, len(source).bit_length(), doubled, run)[1]


def contact_error(geometry: StencilGeometry, gap: Field) -> Field:
    """Estimate how far the payoff may rise above V between the nodes.

    `gap` is V minus the payoff at the nodes. Beside a free boundary, the estimate is an eighth of
    the second difference of the gap.
    """
    dip = jnp.zeros_like(gap)
    for i, step in itertools.product(geometry.moving, (-1, 1)):
        near, width = geometry.shifted(gap, i, step), geometry.gap(i, step)
        further = geometry.shifted(jnp.broadcast_to(width, gap.shape), i, step)
        slopes = near / width, (geometry.shifted(near, i, step) - near) / further
        bend = jnp.where(near > 0, 2 * (slopes[1] - slopes[0]) / (width + further), 0)
        dip = jnp.maximum(dip, bend * width**2 / 8)
    return dip

"""Global maximisation along a line, of a function that may have kinks or be minus infinity."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import AnyArray, take


def maximised(
    f: Callable[[Array], tuple[Array, Array]], scan: AnyArray, halvings: int, like: Array
) -> tuple[Array, Array]:
    """Maximise the first result of `f` along a line, and return both results at the maximum.

    This is Piyavskii's method with local slopes. After the `scan`, it bisects the cell in which `f`
    could rise highest at the slope of a neighbouring cell. So it drops a peak only once another
    must win.
    """
    index = np.arange(len(scan) + halvings)

    def probe(k: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, y, best = state
        width, middle = jnp.diff(x), (x[1:] + x[:-1]) / 2
        slope = jnp.pad(jnp.nan_to_num(jnp.diff(y) / width, posinf=0, neginf=0), 1)
        steepest = jnp.maximum(jnp.maximum(slope[:-2], -slope[2:]), abs(slope[1:-1]) / 4)
        bound = jnp.maximum(y[1:], y[:-1]) - best[0] + width * steepest
        cell = jnp.where((x[:-1] < middle) & (middle < x[1:]), bound, -jnp.inf).argmax()
        place = jnp.where(k < len(scan), k, cell + 1)
        at = jnp.where(k < len(scan), take(scan, jnp.minimum(k, len(scan) - 1)), middle[cell])
        new = f(at)
        x, y = (
            jnp.where(index < place, old, jnp.where(index == place, entry, jnp.roll(old, 1)))
            for old, entry in ((x, at), (y, new[0]))
        )
        return x, y, jax.tree.map(functools.partial(jnp.where, new[0] > best[0]), new, best)

    nothing = jnp.array(-jnp.inf, like.dtype)
    first = jnp.full(len(index), scan[-1]), jnp.full(len(index), nothing), (nothing, like)
    return jax.lax.fori_loop(0, len(index), probe, first)[2]

"""Put a query of any shape to a table, in batches: by NumPy, or inside JAX's transformations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Array, floats, is_traced, namespace
from .._bellman.timetable import Timetable
from .fitted import Fitted
from .table import Points, Table

_BATCH = 2**12


def decoded(
    table: Table | Fitted,
    timetable: Timetable,
    answer: str,
    shape: tuple[int, ...],
    t: Array,
    s: Array,
    a: Array,
) -> Array:
    """The method `answer` of the table, at points that broadcast to `shape`."""
    run = _on_the_host
    if is_traced(t, s, a, table):
        table, run = jax.tree.map(jnp.asarray, table), _in_a_trace
    xp = namespace(table)

    def flat(x: Array) -> Array:
        return xp.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1])

    rows, weights = (flat(x.reshape(*t.shape, x.shape[-1])) for x in timetable.stencil(t.ravel()))
    t, s, a = (floats(flat(x)) for x in (t[..., None], s, a))
    result = run(getattr(table, answer), Points(t[:, 0], rows, weights, s, a))
    return result.reshape(*shape, result.shape[-1])


def _on_the_host(answer: Callable[[Points], Array], points: Points) -> Array:
    starts = range(0, max(len(points.t), 1), _BATCH)
    return np.concatenate([answer(Points(*(x[i : i + _BATCH] for x in points))) for i in starts])


def _in_a_trace(answer: Callable[[Points], Array], points: Points) -> Array:
    def one(point: Points) -> Array:
        return answer(Points(*(x[None] for x in point)))[0]

    return jax.lax.map(one, points, batch_size=_BATCH)

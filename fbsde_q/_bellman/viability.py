"""The viability algorithm, which finds the kernel backward from T.

A state is viable if some feasible action leads to a viable state. That is tested at the nodes of a
grid, and the edge is found by bisection between neighbours that differ.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, along, floats, rounding
from .._compiling import jit
from .._problem.model import Model
from .._spaces.placement import FEWEST_NODES
from .actions import ActionGrid
from .scheme import Mesh
from .time_grid import TimeGrid
from .viable import ViableActions, ViableSet, evaluations

_BATCH, _SEARCHED = 2**11, 2**5  # The states that are scanned at once, and searched at once.
_CROSSINGS = 6  # How often the edge may cross each line of nodes, on average.
_MOST_ITERATIONS = 2**12
_WORK_OF_A_CALL = 2**21  # The tries of an action between two checks of the time.
_CUTS_AT_ONCE = 2**8  # A search of fewer points than this takes no less time.

# The steps taken so far, the depths, and how far the last step moved the edge.
_State = tuple[Any, Any, Any]


def blank(
    axes: tuple[int, ...], extent: Any, time_grid: TimeGrid, nodes: int, flow_steps: Any
) -> ViableSet:
    """Return a set that holds every state, with so many `nodes` on each of its `axes`."""
    if time_grid.listed:  # A simulation needs the decision times too.
        time_grid = dataclasses.replace(time_grid, listed=(0.0, *time_grid.listed))
    rows = time_grid.rows
    following = np.where(rows.depth > 0, rows.number + 1, time_grid.size)
    following = 0 * following if time_grid.decisions.is_stationary else following
    depths = floats(np.ones((time_grid.size + 1, *[nodes] * len(axes))))
    times = floats(np.stack([rows.t, rows.duration]))
    return ViableSet(axes, floats(extent), times, following, depths, floats(0), flow_steps)


def recomputed(model: Model, mesh: Mesh) -> ViableSet | None:
    """Find the kernel of another `model`, as that of the `mesh` was found. JAX can trace this."""
    if (old := mesh.viable) is None or model.feasible is None:
        return None
    new = blank(old.axes, old.extent, mesh.time_grid, old.depths.shape[-1], old.flow_steps)
    base = floats(mesh.states._snapped((mesh.states.low + mesh.states.high) / 2))
    given = ActionGrid.even(mesh.choices, FEWEST_NODES), base, np.False_, mesh.is_stationary
    new = narrowed(ViableActions(model, mesh.region, new), *given)
    return dataclasses.replace(new, error=old.error)


def narrowed(
    rule: ViableActions,
    actions: ActionGrid,
    base: AnyArray,
    is_coarse: Any,
    is_stationary: bool,
    check_time: Callable[[], None] | None = None,
) -> ViableSet:
    """Find the kernel, on the grid of the `rule`. The states off its axes are as in `base`.

    If the grid `is_coarse`, every other node is dropped, and the steps are twice as long. With no
    horizon the one decision is repeated until the set has stopped shrinking. Without `check_time`
    that is all one call, which JAX can trace.
    """
    viable = rule.viable
    total = _MOST_ITERATIONS if is_stationary else len(viable.following)
    each = max(_WORK_OF_A_CALL // (viable.depths[0].size * evaluations(actions)), 1)
    state = np.zeros((), int), floats(np.ones(viable.depths.shape)), floats(1)
    for last in (*range(each, total, each), total) if check_time else (total,):
        state = _stepped(rule, actions, base, is_coarse, is_stationary, state, np.array(last))
        if check_time:
            if state[0] < last:
                break
            check_time()
    count, depths, change = state
    # An iteration that took so many steps may have as many such changes to come.
    return dataclasses.replace(viable, depths=depths, error=is_stationary * count * change)


@functools.partial(jit, static_argnums=4)
def _stepped(
    rule: ViableActions,
    actions: ActionGrid,
    base: Any,
    is_coarse: Any,
    is_stationary: bool,
    state: _State,
    last: Any,
) -> _State:
    """Step back until `last` steps have been taken in all, or a stationary kernel has settled."""
    rule, base = jax.lax.stop_gradient((rule, base))
    viable = dataclasses.replace(rule.viable, flow_steps=rule.viable.flow_steps // (1 + is_coarse))

    def step(state: _State) -> _State:
        k, depths, _ = state
        row = 0 if is_stationary else len(viable.following) - 1 - k
        so_far = dataclasses.replace(rule, viable=dataclasses.replace(viable, depths=depths))
        new = _depths(so_far, actions, viable.times[0, row], base)
        new = jnp.where(is_coarse, _coarsened(new), new)
        return k + 1, depths.at[row].set(new), misplaced(new, depths[row])

    def goes_on(state: _State) -> Array:
        return (state[0] < last) & ((state[2] > rounding()) | (not is_stationary))

    return jax.lax.while_loop(goes_on, step, state)


def misplaced(depths: Any, others: Any) -> Any:
    """Measure how far apart two edges are, at the nodes beside both and at those between them."""
    cell, (one, other) = 1 / (depths.shape[-1] - 1), (abs(depths), abs(others))
    beside = abs(depths - others) * (one <= cell) * (other <= cell)
    between = 2 * one.clip(max=other) * ((depths < 0) != (others < 0))
    return beside.clip(min=between).max()


def _coarsened(depths: Array) -> Array:
    index = np.arange(len(depths))
    for i in range(depths.ndim):
        depths = (depths.take(index - index % 2, i) + depths.take(index + index % 2, i)) / 2
    return depths


def _depths(rule: ViableActions, actions: ActionGrid, t: Array, base: Array) -> Array:
    viable = rule.viable
    (low, high), axes, shape = viable.extent, np.array(viable.axes), viable.depths.shape[1:]
    n, cell = len(shape), 1 / (shape[0] - 1)

    def are_viable(units: Float[AnyArray, "count k"]) -> Bool[Array, " count"]:
        places = low[axes] * (1 - units) + high[axes] * units
        return _are_viable(
            rule, actions, t, jnp.tile(base, (len(units), 1)).at[:, axes].set(places)
        )

    nodes = floats(np.indices(shape).reshape(n, -1).T * cell)
    is_inside = are_viable(nodes)
    grid = is_inside.reshape(shape)
    following = np.minimum(np.arange(shape[0]) + 1, shape[0] - 1)
    differs = jnp.stack([grid != grid.take(following, i) for i in range(n)])
    most = _CROSSINGS * n * math.prod(shape[1:])
    (crossed,) = jnp.nonzero(differs.ravel(), size=most, fill_value=differs.size)
    axis, node = jnp.divmod(crossed.clip(max=differs.size - 1), len(nodes))
    start, way = jnp.asarray(nodes)[node], cell * (axis[:, None] == np.arange(n))

    pieces = 2 ** max(int(math.log2(_CUTS_AT_ONCE / most)), 1)

    def divided(k: Array, share: Array) -> Array:
        length = (1 / pieces) ** (k + 1)
        cuts = start + (share + length * np.arange(1, pieces)[:, None])[..., None] * way
        is_same = are_viable(cuts.reshape(-1, n)).reshape(-1, most) == is_inside[node]
        return share + length * is_same.cumprod(axis=0).sum(axis=0)

    rounds = math.ceil(math.log(2 * cell / rounding(), pieces))
    shares = jax.lax.fori_loop(0, rounds, divided, jnp.zeros(most)) + 0.5 / pieces**rounds
    shares = jnp.full(differs.size, 0.5).at[crossed].set(shares, mode="drop")
    return jnp.where(grid, cell, -cell) * _cells_to_the_edge(differs, shares.reshape(differs.shape))


def _are_viable(rule: ViableActions, actions: ActionGrid, t: Array, s: Array) -> Array:
    """Scan the actions at each state. Search only where a height might rise to 0 between them."""

    def verdict(s: Array) -> Array:
        heights = rule.scanned(actions, t, s)
        best, least = heights.max(), heights.min(where=heights > -jnp.inf, initial=jnp.inf)
        return jnp.where(best >= 0, 1, jnp.where(2 * best - least >= 0, 0, -1))

    verdicts = _mapped(verdict, s)
    if all(x.is_discrete for x in actions.axes):
        return verdicts > 0
    (unsure,) = jnp.nonzero(verdicts == 0, size=len(s) + _SEARCHED, fill_value=len(s))

    def searched(k: Array, known: Array) -> Array:
        index = jax.lax.dynamic_slice_in_dim(unsure, k * _SEARCHED, _SEARCHED)
        heights = jax.vmap(lambda x: rule.safest(actions, t, x)[0])(s.take(index, 0, mode="clip"))
        return known.at[index].set(heights >= 0, mode="drop")

    return jax.lax.fori_loop(0, -(-(verdicts == 0).sum() // _SEARCHED), searched, verdicts > 0)


def _mapped(function: Any, rows: Any) -> Array:
    """Map in batches of one size, so that `function` is compiled once."""
    count = math.ceil(len(rows) / _BATCH)
    size = math.ceil(len(rows) / count)
    padded = jnp.pad(rows, [(0, count * size - len(rows)), (0, 0)]).reshape(count, size, -1)
    return jax.lax.map(jax.vmap(function), padded).ravel()[: len(rows)]


def _cells_to_the_edge(differs: Bool[Array, "k *grid"], shares: Array) -> Float[Array, "*grid"]:
    """Find the distance from each node to the plane through the nearest crossing on each axis.

    Along each axis, the edge crosses the cell after a node that `differs`, at one of the `shares`.
    """
    n, size, inverse = len(differs), differs.shape[1], jnp.zeros(differs.shape[1:])
    for i in range(n):
        index, nearest = along(np.arange(size), i, n), jnp.array(jnp.inf)
        above = jax.lax.cummin(jnp.where(differs[i], index, size), i, reverse=True)
        below = jax.lax.cummax(jnp.where(jnp.roll(differs[i], 1, i), index - 1, -1), i)
        for cell in (above, below):
            share = jnp.take_along_axis(shares[i], cell.clip(0, size - 1), i)
            is_found = (cell >= 0) & (cell < size)
            nearest = jnp.minimum(nearest, jnp.where(is_found, abs(cell - index + share), jnp.inf))
        inverse += nearest**-2
    return jnp.minimum(inverse**-0.5, size - 1)

"""The error of a query: that of Q at the nodes, and that of interpolating between them."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._error.interpolation import relative_noise
from .decision import Decision, best_node
from .grid import FlatAxis
from .kernels import tiled
from .local import Defects, LocalError
from .propagation import floored
from .tiles import Flat, Tile, pick
from .workspace import Field


class Queried(NamedTuple):
    """At each state, over the actions that count."""

    error: Any  # The largest.
    action: Any  # The number of its action.
    by_source: Any  # Its rows.


class QueryError:
    def __init__(self, local: LocalError, has_q: bool, stages: int) -> None:
        """Unless it `has_q`, only the actions that might be best count."""
        self.local, self.grid, self.has_q = local, local.grid, has_q
        self.noise = floats(1.5 * relative_noise(stages))
        # The nodes on the faces of the box, or -1 where the grid has no cell beyond.
        box, mesh = np.array(self.grid.mesh.box), self.grid.mesh
        is_inner = (box > 0) & (box < np.array(mesh.shape)[:, None] - 1) & (np.diff(box) > 0)
        self.faces = self.grid.workspace.put(floats(np.where(is_inner, box, -1)))

    def __call__(self, defects: Defects, error: Field, decision: Decision) -> Queried:
        grid, q = self.grid, defects.q
        decoding = [x.largest(q).largest if x else grid.zeros for x in self.local.in_states]
        wanted = self._wanted(q, error, decision)
        between = decoding, grid.axes, self.faces
        total = _of_a_query(grid.pairs, q, error, between, self.noise, wanted)
        worst, action = best_node(grid.states, total, grid.zeros, None, grid.actions)
        rows = self.local.by_source(worst, action, defects, decoding, self.noise)[0]
        return Queried(worst, action, rows)

    def _wanted(self, q: Field, error: Field, decision: Decision) -> Field | None:
        """Return the share of each node's error that counts, spread to the corners of its cells."""
        grid = self.grid
        if self.has_q and decision.allowed is None:
            return None
        choice = None if self.has_q else (q, error)
        given = decision.best, decision.allowed, decision.policy, grid.action_axes, grid.state
        wanted = _contending(grid.pairs, choice, *given)
        for axis in (*grid.action_axes[: len(grid.mesh.actions.axes)], *grid.axes):
            wanted = _dilated(grid.pairs, wanted, axis)
        return wanted


def contention(lead: Any, error: Any) -> Any:
    """Return the share of an action's `error` that passes the `lead` of the best and reaches V."""
    return 1 - lead.clip(0, floored(error)) / floored(error)


@tiled
def _of_a_query(
    tile: Tile,
    q: Flat,
    error: Flat,
    between: tuple[list[Flat], list[FlatAxis], Array],
    noise: Array,
    wanted: Flat | None,
) -> Array:
    total = tile(error) + noise * abs(tile(q))
    for decoding, axis, (first, last) in zip(*between, strict=True):
        # A node's figure is for both its cells. On a face, only the cell in the box is queried.
        (below, own, above), node = axis.around(tile, decoding), tile(axis.coordinate)
        total += own.clip(max=jnp.where(node == first, above, jnp.where(node == last, below, own)))
    return total if wanted is None else total * tile(wanted)


@tiled
def _contending(
    tile: Tile,
    choice: tuple[Flat, Flat] | None,
    best: Flat,
    allowed: Flat | None,
    policy: list[Flat],
    axes: list[FlatAxis],
    states: Flat,
) -> Array:
    """Weigh the nodes that are feasible and, given a `choice`, might be the best."""
    weight, state = jnp.ones(tile.length) if allowed is None else tile(allowed), tile(states)
    if choice is not None:
        q, error = choice
        weight *= contention(pick(best, state) - tile(q), tile(error))
    is_nearest = pick(best, state) != -jnp.inf
    for axis, number in zip(axes, policy, strict=True):
        is_nearest &= abs(tile(axis.coordinate) - pick(number, state)) <= 0.5
    return jnp.maximum(weight, is_nearest)


@tiled
def _dilated(tile: Tile, weights: Flat, axis: FlatAxis) -> Array:
    return functools.reduce(jnp.maximum, axis.around(tile, weights))

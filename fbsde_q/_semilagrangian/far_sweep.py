"""A plain sweep that goes on into the far field, where the user's functions may be undefined."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arrays import floats
from .._bellman.stationary import Greedy, stationary_value
from .._bellman.time_grid import Row
from .decision import Decision, actions_of
from .kernels import tiled
from .sweep import GridBackups, backward
from .tiles import Flat, Tile
from .workspace import Field


class FarRows(NamedTuple):
    """Some rows of the sweep. An entry in the box is NaN if it is not feasible."""

    values: Float[np.ndarray, "rows+1 *grid"]  # The last is g, unless the horizon is infinite.
    in_box: Float[np.ndarray, "rows *box"]
    q: Float[np.ndarray, "rows *box actions"]
    policies: Float[np.ndarray, "rows m *grid"]
    is_dead: Bool[np.ndarray, "*grid"]  # At all of the rows.


def far_sweep(
    backups: GridBackups,
    rows: Int[np.ndarray, " rows"],
    stand_in: np.ndarray,
    guess: np.ndarray,
    floor: np.ndarray | None,
    tolerance: float,
) -> FarRows:
    """Sweep once, and keep the `rows`. V takes the `stand_in` wherever it is undefined.

    V is at least the `floor`, which is given like the values that are kept. A stationary V starts
    from the `guess`, and may keep a relative residual of `tolerance`.
    """
    grid, decide, mesh = backups.grid, backups.decide, backups.mesh
    box, kept, waiting = mesh.grid.in_box, list[Any](), list[Any]()
    other, lowest = grid.put(stand_in), grid.put(np.full(mesh.shape, -np.inf))
    floors = {} if floor is None else dict(zip([*rows.tolist(), -1], floor, strict=False))

    def limited(v: Field, row: int) -> Field:
        return _limited(grid.states, v, other, grid.put(floors[row]) if row in floors else lowest)

    def greedy(v: np.ndarray) -> Greedy:
        value, follow = backups.greedy(v)
        bounded = grid.fetch(limited(grid.put(value), 0))[0]
        return Greedy(bounded, lambda w: np.where(bounded == value, follow(w), bounded))

    def fetched(v: Field, decision: Decision, q: Field) -> tuple[np.ndarray, ...]:
        (value,), (best,), table = map(grid.fetch, (v, decision.value, q))
        allowed = 1 if decision.allowed is None else grid.fetch(decision.allowed)[:, *box]
        table = np.moveaxis(np.where(allowed, table[:, *box], np.nan), 0, -1)
        policy = np.nan_to_num(np.concatenate([*map(grid.fetch, decision.policy)]))
        in_box = np.where(best > -np.inf, value, np.nan)[box]
        return value, in_box, table, actions_of(mesh.actions, policy), best == -np.inf

    def step(v: Field, row: Row) -> Field:
        decision = decide(q := backups(v, row), row.t)
        v = limited(decide.value(decision), row.number)
        kept.extend(fetched(*x) for x in waiting)  # The device is busy with this row meanwhile.
        waiting[:] = [(v, decision, q)] * (row.number in rows)
        return v

    if mesh.is_stationary:
        last = grid.put(stationary_value(greedy, mesh, floats(guess), tolerance))
    else:
        last = limited(backups.terminal(), -1)
    backward(step, last, grid, backups.tick)
    kept.extend(fetched(*x) for x in waiting)
    values, in_box, q, policies, is_dead = map(np.stack, zip(*kept[::-1], strict=True))
    values = values if mesh.is_stationary else np.concatenate([values, grid.fetch(last)])
    return FarRows(values, in_box, q, policies, is_dead.min(axis=0))


@tiled
def _limited(tile: Tile, v: Flat, stand_in: Flat, floor: Flat) -> Array:
    """V counts as undefined if its square overflows, or if float32 could not store it."""
    largest = min(float(np.finfo(v.array.dtype).max) ** 0.5, float(np.finfo(np.float32).max))
    return jnp.maximum(jnp.where(abs(tile(v)) < largest, tile(v), tile(stand_in)), tile(floor))

"""What a sweep keeps of each step. The device reduces the errors, and the host reads them last."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import floats, outer_product
from .._error.scope import POINTWISE, Scope
from .channels import OF_ACTIONS, OF_PADDING, OF_STATES, SOURCES
from .decision import Decision, first_largest
from .grid import FlatGrid
from .propagation import floored, in_rows
from .queries import Queried
from .sweep import KeptQ
from .tiles import Field, Flat, Tile, pick, tiled


class Indicators(NamedTuple):
    """The error at each row of the time grid. It is 0 at a time that eps does not cover."""

    terms: Float[np.ndarray, "rows sources"]  # Where their sum is largest.
    node: np.ndarray  # The entry of that action and state.
    peaks: Float[np.ndarray, "rows sources"]  # The largest of each.
    by_node: Float[np.ndarray, "rows *box"]  # The error, also where eps need not hold.
    # The largest error of V, at any time, that comes from interpolating along each state.
    carried: Float[np.ndarray, "n *grid"]
    # At each action, the largest interpolation error in the action that V meets outside the box,
    # weighted by importance and summed over the rows. The table does not reach there.
    past_box: Float[np.ndarray, " actions"]

    @property
    def error(self) -> np.ndarray:
        return self.terms.sum(axis=-1)


class Recorded(NamedTuple):
    table: Float[np.ndarray, "rows *box actions"]
    values: Float[np.ndarray, "rows *grid"]
    is_dead: Bool[np.ndarray, "rows *grid"]  # Where V is extrapolated, for want of an action.
    policies: Float[np.ndarray, "rows axes *grid"]
    errors: Float[np.ndarray, "rows *grid"]
    indicators: Indicators


class Record:
    def __init__(self, grid: FlatGrid, scope: Scope) -> None:
        self.grid, self.mesh, self.table = grid, grid.mesh, KeptQ(grid)
        asked = floats(outer_product(scope.asked(grid.mesh.grid)).ravel())
        self.asked = grid.workspace.table(asked, grid.states)  # It is 0 past the last state.
        self.by_state = grid.archive(grid.states)
        self.sources = len(grid.axes) + len(SOURCES)
        # `_worst` returns its few numbers as one tile.
        span = grid.workspace.span(size := 2 * self.sources + 2)._replace(tile=size)
        self.worst = grid.archive(span, grid.mesh.time_grid.covered.sum())

    def add(
        self,
        q: Field,
        decision: Decision,
        value: Field,
        errors: Field,
        action: Field,
        in_action: Field,
        queried: Queried | None,
    ) -> None:
        """Keep a step. The `errors` of V come from an `action`, where Q has `in_action`."""
        grid, of_queries = self.grid, queried.error if queried else self.grid.zeros
        self.table.add(q)
        fields = value, decision.value, action, in_action, of_queries, *decision.policy
        self.by_state.add(_stacked, fields, errors)
        if queried:
            given = queried, self.asked, grid.actions.stride
            self.worst.add(_worst, *given, length=grid.states.tile)

    def fetch(self, chance: Float[np.ndarray, "*grid"]) -> Recorded:
        """Return all the steps on the host. `chance` is that of reaching each node from the box."""
        mesh, stacked = self.mesh, self.by_state.fetch()
        stacked = stacked.reshape(*stacked.shape[:2], *mesh.shape)
        errors, by_axis, rest = np.split(stacked, [1, 1 + len(mesh.shape)], axis=1)
        values, decided, action, in_action, of_queries = rest.swapaxes(0, 1)[:5]
        by_node = of_queries[:, *mesh.grid.in_box].copy()
        past_box = self._past_box(action, in_action, chance)
        indicators = Indicators(
            *self._worst_queries(by_node), by_node, by_axis.max(axis=0), past_box
        )
        found = values.copy(), decided == -np.inf, rest[:, 5:], errors[:, 0].copy()
        return Recorded(self.table.fetch(), *found, indicators)

    def _worst_queries(self, by_node: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = floats(np.zeros((len(by_node), self.worst.span.size)))
        found[self.mesh.time_grid.covered] = self.worst.fetch()
        terms, peaks, place = np.split(found, [self.sources, -2], axis=1)
        with np.errstate(all="ignore"):  # An overflow shows in the result.
            # The estimate at a few nodes is less sure than its largest in the box, which caps it.
            largest = by_node.reshape(len(by_node), -1).max(axis=1, keepdims=True)
            factor = (largest / floored(terms.sum(axis=1, keepdims=True))).clip(1, POINTWISE)
            action, state = np.nan_to_num(place).astype(int).T
            return factor * terms, action * self.grid.states.size + state, factor * peaks

    def _past_box(self, action: np.ndarray, error: np.ndarray, chance: np.ndarray) -> np.ndarray:
        is_outside, count = (
            outer_product(Scope().asked(self.mesh.grid)) == 0,
            self.mesh.actions.size,
        )
        numbers = np.nan_to_num(action[:, is_outside]).round().astype(int).clip(0, count - 1)
        numbers += count * np.arange(len(numbers))[:, None]
        largest = floats(np.zeros(len(numbers) * count))
        np.fmax.at(
            largest, numbers.ravel(), floats(chance[is_outside] * error[:, is_outside]).ravel()
        )
        return largest.reshape(-1, count).sum(axis=0)


@tiled
def _stacked(tile: Tile, fields: tuple[Flat, ...], errors: Flat) -> Array:
    """Stack the error but for the padding, its term for each state, and the `fields`."""
    inner = functools.reduce(jnp.add, map(tile, errors[OF_STATES:OF_PADDING]))
    rows = [inner, *map(tile, [*errors[OF_STATES:OF_ACTIONS], *fields])]
    return in_rows(len(rows), list(enumerate(rows)))


@tiled
def _worst(_: Tile, queried: Queried, asked: Flat, states: Array, *, length: int) -> Array:
    """List the terms at the worst state that is `asked`, their peaks, and its action and number."""

    def terms_of(rows: Array, error: Array) -> Array:
        return floored(rows) / floored(rows).sum(axis=0) * error

    def search(state: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        start, peaks, worst = state
        tile = Tile(start, length)
        error, is_asked = tile(queried.error), tile(asked) > 0
        terms = jnp.where(is_asked, terms_of(tile(queried.by_source[OF_STATES:]), error), 0)
        worst = first_largest(worst, jnp.where(is_asked, error, -1), tile.entries)
        return start + length, jnp.maximum(peaks, terms), worst

    none = jnp.zeros((len(queried.by_source) - OF_STATES, length))
    start = np.int32(0), none, (jnp.full(length, -1.0, none.dtype), jnp.zeros(length, jnp.int32))
    peaks, (errors, places) = jax.lax.while_loop(lambda x: x[0] < states, search, start)[1:]
    place = places[errors.argmax()]
    terms = terms_of(pick(queried.by_source[OF_STATES:], place), errors.max())
    return jnp.hstack([terms, peaks.max(axis=1), pick(queried.action, place), place])

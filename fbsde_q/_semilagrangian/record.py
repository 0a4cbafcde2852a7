"""What a sweep keeps of each step. The device reduces the errors, and the host reads them last."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats, outer_product
from .._bellman.scheme import Mesh
from .._error.scope import POINTWISE, Scope
from .channels import OF_ACTIONS, OF_STATES, SOURCES
from .decision import Decision, actions_of, first_largest
from .grid import FlatGrid
from .kernels import tiled
from .propagation import Tracked, floored, in_rows
from .queries import Queried
from .sweep import KeptQ
from .tiles import Flat, Tile, pick
from .workspace import Field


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


class StateRows:
    """What the steps found at each state, on the host."""

    def __init__(self, mesh: Mesh, chance: Float[np.ndarray, "*grid"]) -> None:
        """`chance` is that of reaching each node from the box."""
        self.mesh, self.chance, rows = mesh, chance, mesh.time_grid.size
        self.is_outside = outer_product(Scope().asked(mesh.grid)) == 0
        zeros = functools.partial(np.zeros, dtype=floats(0).dtype)
        self.values, self.errors = zeros((rows, *mesh.shape)), zeros((rows, *mesh.shape))
        self.is_dead = np.zeros(self.values.shape, bool)  # No action is feasible there.
        self.policies = zeros((rows, mesh.actions.nodes.shape[1], *mesh.shape))
        self.by_node = zeros((rows, *chance[mesh.grid.in_box].shape))
        self.carried, self.past_box = zeros((chance.ndim, *mesh.shape)), zeros(mesh.actions.size)

    def keep(self, step: int, stacked: np.ndarray) -> None:
        """Take apart the result of `_stacked`, from a `step` counted back from the last."""
        mesh, row = self.mesh, -1 - step
        carried, fields = np.split(stacked.reshape(-1, *mesh.shape), [len(mesh.shape)])
        self.errors[row], self.values[row], decided, queried, action, in_action = fields[:6]
        self.is_dead[row], self.by_node[row] = decided == -np.inf, queried[mesh.grid.in_box]
        self.policies[row] = actions_of(mesh.actions, fields[6:])
        np.maximum(self.carried, carried, out=self.carried)
        largest, outside = np.zeros_like(self.past_box), self.is_outside
        numbers = np.fmax(action[outside], 0).round().clip(max=len(largest) - 1).astype(int)
        np.fmax.at(largest, numbers, floats(self.chance[outside] * in_action[outside]))
        self.past_box += largest


class Record:
    """Keeps the steps of a sweep on the device, until `unload` has been called."""

    def __init__(self, grid: FlatGrid, scope: Scope, chance: Float[np.ndarray, "*grid"]) -> None:
        mesh, work = grid.mesh, grid.workspace
        self.grid, self.table, self.states = grid, KeptQ(grid), StateRows(mesh, chance)
        self._of_states = grid.archive(grid.states, self.states.keep)
        asked = floats(outer_product(scope.asked(mesh.grid)).ravel())
        self._asked = work.table(asked, grid.states)  # It is 0 past the last state.
        size = 2 * (len(mesh.shape) + len(SOURCES) + 1)  # `_worst` returns that many, as one tile.
        self._worst = floats(np.zeros((mesh.time_grid.covered.sum(), size)))
        span = work.span(size)._replace(tile=size)
        self._of_worst = grid.archive(span, self._worst[::-1].__setitem__)

    def add(
        self,
        q: Field,
        decision: Decision,
        passed: Tracked,
        source: tuple[Field, Field],
        queried: Queried | None,
        is_covered: bool,
    ) -> None:
        """Keep a step. `source` has the action behind V's errors, and `in_actions` there."""
        of_queries = queried.error if queried and is_covered else self.grid.zeros
        self.table.add(q)
        fields = passed.u, decision.value, of_queries, *source, *decision.policy
        self._of_states.add(_stacked, passed.errors, fields)
        given = queried, self._asked, self.grid.actions.stride
        if is_covered:
            self._of_worst.add(_worst, *given, length=self.grid.states.tile)
        elif queried:  # It is only compiled.
            _worst(self._of_worst.span, *given, length=self.grid.states.tile)

    def unload(self) -> Indicators:
        """Fill `states`, and return the errors of the queries."""
        self._of_states.unload()
        self._of_worst.unload()
        states, covered = self.states, self.grid.mesh.time_grid.covered
        worst = floats(np.zeros((len(covered), self._worst.shape[1])))
        worst[covered] = self._worst
        (terms, peaks), place = np.split(worst[:, :-2], 2, axis=1), worst[:, -2:]
        with np.errstate(all="ignore"):  # An overflow shows in the result.
            # The estimate at a few nodes is less sure than its largest in the box, which caps it.
            largest = states.by_node.reshape(len(covered), -1).max(axis=1, keepdims=True)
            factor = (largest / floored(terms.sum(axis=1, keepdims=True))).clip(1, POINTWISE)
            action, state = np.nan_to_num(place).astype(int).T
            columns = factor * terms, action * self.grid.states.size + state, factor * peaks
        return Indicators(*columns, states.by_node, states.carried, states.past_box)


@tiled
def _stacked(tile: Tile, errors: Flat, fields: tuple[Flat, ...]) -> Array:
    """Stack the error's term for each state, the whole error, and the `fields`."""
    whole = functools.reduce(jnp.add, map(tile, errors[OF_STATES:]))
    rows = [*map(tile, errors[OF_STATES:OF_ACTIONS]), whole, *map(tile, fields)]
    return in_rows(len(rows), list(enumerate(rows)))


@tiled
def _worst(_: Tile, queried: Queried, asked: Flat, states: Array, *, length: int) -> Array:
    """List the terms at the worst state that is `asked`, their peaks, and its action and number."""

    def search(state: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        start, peaks, worst = state
        tile = Tile(start, length)
        error, is_asked = tile(queried.error), tile(asked) > 0
        terms = jnp.where(is_asked, tile(queried.by_source[OF_STATES:]), 0)
        worst = first_largest(worst, jnp.where(is_asked, error, -1), tile.entries)
        return start + length, jnp.maximum(peaks, terms), worst

    none = jnp.zeros((len(queried.by_source) - OF_STATES, length))
    start = np.int32(0), none, (jnp.full(length, -1.0, none.dtype), jnp.zeros(length, jnp.int32))
    peaks, (errors, places) = jax.lax.while_loop(lambda x: x[0] < states, search, start)[1:]
    place = places[errors.argmax()]
    terms = pick(queried.by_source[OF_STATES:], place)
    return jnp.hstack([terms, peaks.max(axis=1), pick(queried.action, place), place])

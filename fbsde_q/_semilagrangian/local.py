"""The local truncation error of a Bellman step, and how the errors of Q become those of V."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import floats
from .._error.interpolation import KINK_MARGIN
from .._error.substeps import RICHARDSON
from .channels import FRESH, OF_ACTIONS, OF_ROUNDING, OF_STATES
from .decision import Decision, cell_of, highest_node
from .differences import ActionError, StateError
from .grid import Actions, FlatAxis, FlatGrid, Stencil, Stride, interpolate
from .kernels import tiled
from .propagation import Tracked, floored, in_rows
from .tiles import Flat, Tile, pick, stored
from .workspace import Field

# At a kink the interpolation error has a margin. Elsewhere the order is 2, which needs only 4/3.
_SPARE_AT_A_KINK, _SPARE_IF_SMOOTH = 1 - 1 / KINK_MARGIN, RICHARDSON - 4 / 3
# The user's functions see rounded positions. In all, that costs as much as so many whole steps.
_STEPS_OF_ROUNDED_PLACES = 8


class Defects(NamedTuple):
    """A step and its references, from which its own errors follow."""

    q: Any
    carried: Any  # The errors that passed through the stages.
    finer: Any  # Q with twice the sub-steps.
    fuller: Any  # Q with twice the quadrature nodes.
    in_actions: Any  # The interpolation error in the action.
    places: Any  # At each state, the change in V from the rounding of its position.
    unit: Any  # The relative rounding error of the step.
    factor: Any  # On the change from twice the sub-steps.

    def terms(self, at_pair: Any, at_state: Any) -> list[Array]:
        """Add the step's own errors to those carried, for each source.

        The two functions read a field at the entries in question, and at their states.
        """
        # XLA vectorises the loop only if each row is read by itself.
        q, carried = at_pair(self.q), list(map(at_pair, self.carried))
        rounding = self.unit * (abs(q) + at_state(self.places))
        changes = [abs(at_pair(x) - q) for x in (self.finer, self.fuller)]
        finer, fuller = ((x - rounding).clip(min=0) for x in changes)
        # What rounding may explain could still be the sub-steps, and then has their factor.
        rounding = jnp.maximum(rounding, self.factor * (changes[0] - finer))
        in_a = at_pair(self.in_actions)

        # References and other actions interpolate at other points, and more sub-steps change the
        # quadrature too. The part of a difference that this explains goes to its cause.
        fresh, of_states = carried[FRESH], carried[OF_STATES:OF_ACTIONS]
        decoding = [jnp.minimum(x, k * fresh) for x, k in ((finer, 1), (fuller, 0.5), (in_a, 2))]
        finer, fuller, in_a = finer - decoding[0], fuller - decoding[1], in_a - decoding[2]
        # That guess may be wrong, so each part keeps its factor, less what either margin covers.
        spare = jnp.minimum(_SPARE_AT_A_KINK * fresh, _SPARE_IF_SMOOTH * sum(decoding[:2]))
        more = self.factor * decoding[0] + RICHARDSON * decoding[1] + decoding[2] - spare
        growth = 1 + more / floored(sum(of_states))
        # Differences in the action magnify an error of quadrature that changes its sign.
        ripple = jnp.minimum(in_a, 8 * fuller)
        substeps = self.factor * (finer - 2 * fuller).clip(min=0)
        quadrature = RICHARDSON * fuller + self.factor * jnp.minimum(finer, 2 * fuller) + ripple
        of_step = in_a - ripple, substeps, quadrature, rounding
        others = zip(carried[OF_ACTIONS:], of_step, strict=True)
        return [*(growth * x for x in of_states), *(x + own for x, own in others)]


class LocalError:
    def __init__(self, grid: FlatGrid, stages: int, factor: float) -> None:
        """`stages` is how many times a step rounds its values, and `factor` is Richardson's."""
        self.grid, mesh, work = grid, grid.mesh, grid.workspace
        self.in_states = [
            None if x.is_discrete else StateError(grid, i, stages) for i, x in enumerate(mesh.axes)
        ]
        self.in_actions = [
            ActionError(grid, j, stages)
            for j, x in enumerate(mesh.actions.axes)
            if not x.is_discrete
        ]
        depth = math.inf if mesh.is_stationary else mesh.time_grid.depth
        share = float(np.clip(_STEPS_OF_ROUNDED_PLACES / depth, 1e-3, 1))
        self.places = []
        for i in mesh.states._moving:
            # The distance whose rounding each step suffers, in cells.
            x = mesh.space.nodes[i]
            cells = 1 + share * np.abs(x) / np.gradient(x)
            self.places.append((grid.axes[i], grid.looked_up(cells, grid.axes[i].coordinate)))
        unit = (stages + 2) / 4 * np.finfo(floats(0).dtype).eps
        self.constants = work.put((floats(unit), floats(factor)))
        self.by_action = work.span(grid.pairs.size, row=grid.states.size)

    def defects(self, v: Field, q: Tracked, finer: Field, fuller: Field) -> Defects:
        in_actions = self.grid.zeros
        for estimate in self.in_actions:
            in_actions = estimate.added(in_actions, q.u)
        places = _rounded_places(self.grid.states, v, self.places)
        return Defects(*q, finer, fuller, in_actions, places, *self.constants)

    def farther(self, q: Field, finer: Field, finest: Field, decay: float) -> Field:
        """Move `finer` away from `q`, if a second doubling of the sub-steps shows more error."""
        return _farther(self.grid.pairs, q, finer, finest, floats(decay))

    def error(self, defects: Defects) -> Field:
        """Return the whole error of Q."""
        return _added_up(self.by_action, defects, self.grid.actions.stride)

    def decided(self, q: Field, error: Field, decision: Decision) -> tuple[Field, Field]:
        """Return the error of V, and the number of the action that it comes from.

        That is the chosen action, unless another might truly be better.
        """
        grid = self.grid
        given = decision[:3], decision.allowed, grid.action_axes, grid.actions
        return _of_value(grid.states, q, error, *given, degrees=grid.action_degrees)

    def by_source(
        self,
        error: Field,
        action: Field,
        defects: Defects,
        decoding: Sequence[Field] = (),
        noise: Any = None,
    ) -> tuple[Field, Field]:
        """Split an `error` into rows, in the proportions of Q's errors at one `action` a state.

        Also return `in_actions` there. A query adds the errors of `decoding` along each state axis,
        and a relative `noise`.
        """
        grid = self.grid
        added = list(decoding or [grid.zeros] * len(grid.axes)), noise or floats(0)
        return _by_source(grid.states, error, action, defects, grid.actions.stride, *added)


@tiled
def _rounded_places(tile: Tile, v: Flat, places: list[tuple[FlatAxis, Flat]]) -> Array:
    total = jnp.zeros(tile.length)
    for axis, cells in places:
        below, own, above = axis.around(tile, v)
        beside = jnp.where(tile(axis.coordinate) == axis.size - 1, below, above)
        total += tile(cells) * abs(beside - own)
    return total


@tiled
def _farther(tile: Tile, q: Flat, finer: Flat, finest: Flat, decay: Array) -> Array:
    """Romberg's rule, for one term that a doubling cuts to `decay` and one that it halves."""
    first, second = tile(finer) - tile(q), tile(finest) - tile(finer)
    return tile(q) + jnp.maximum(abs(first), abs(2 * second + (1 - 2 * decay) * first))


@tiled
def _added_up(tile: Tile, defects: Defects, states: Array) -> Array:
    """All the entries of its tile have one action."""
    return functools.reduce(jnp.add, defects.terms(tile, tile.wrapped(states)))


@tiled
def _by_source(
    tile: Tile,
    error: Flat,
    action: Flat,
    defects: Defects,
    stride: Array,
    decoding: list[Flat],
    noise: Array,
) -> tuple[Array, Array]:
    entry = stored(tile(action).round().astype(jnp.int32) * stride + tile.entries)

    def at_pair(field: Flat) -> Array:
        return stored(pick(field, entry))

    terms = defects.terms(at_pair, tile)
    for i, x in enumerate(decoding):
        terms[i] += at_pair(x)
    terms[OF_ROUNDING] += noise * abs(at_pair(defects.q))
    terms = stored(terms)
    total = stored(floored(functools.reduce(jnp.add, terms)))
    rows = in_rows(len(defects.carried), list(enumerate(terms, OF_STATES)))
    return floored(rows / total * tile(error)), at_pair(defects.in_actions)


@tiled
def _of_value(
    tile: Tile,
    q: Flat,
    error: Flat,
    choice: tuple[Flat, list[Flat], Flat | None],
    allowed: Flat | None,
    axes: list[FlatAxis],
    actions: Actions,
    *,
    degrees: tuple[int, ...],
) -> tuple[Array, Array]:
    best, policy, payoff = jax.tree.map(tile, choice)
    upper, other = highest_node(tile, q, error, allowed, actions)

    def read(stencils: list[Stencil]) -> Array:
        return interpolate(error, tile.entries, [Stride(x.stride) for x in axes], stencils)

    # An error can be so steep that a cubic through it would dip to 0, so it is read linearly.
    chosen = read(linear := list(map(_linear_stencil, axes, policy, degrees)))
    passed = jnp.fmax(chosen, upper - best)
    if payoff is not None:  # Where stopping wins by more than the error, V is exact.
        passed = (passed - (payoff - best).clip(min=0)).clip(min=0)

    # Along each axis, the source is the side of the policy's cell that adds more to the error.
    source: Any = 0
    for j, (first, weights) in enumerate(linear):
        above = [*linear[:j], Stencil(first + 1, ()), *linear[j + 1 :]]
        is_above = bool(weights) and weights[0] * read(above) > chosen / 2
        source += (first + is_above) * (axes[j].stride / actions.stride)
    return passed, jnp.where(upper - best > chosen, other, source)


def _linear_stencil(axis: FlatAxis, number: Array, degree: int) -> Stencil:
    if degree == 0:
        return Stencil(number.round().astype(jnp.int32), ())
    cell, share = cell_of(axis, number)
    return Stencil(cell, (share,))

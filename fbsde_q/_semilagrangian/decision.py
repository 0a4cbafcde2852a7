"""The decision on flat arrays: V = max(stopping payoff, sup of Q over the feasible actions)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats
from .._bellman.actions import ActionGrid, cell_peak
from .._bellman.constraints import FeasibleSup
from .._problem.model import Model
from .._problem.tracing import Traced
from .channels import OF_STATES
from .grid import Actions, FlatAxis, FlatGrid, Stencil, Stride, interpolate
from .kernels import mapped, tiled, tiled_stencil
from .tiles import Flat, Tile, pick
from .workspace import Field

# A search holds all the actions of a state at once, so its tiles have fewer states.
_SEARCH_SHARE = 8

_READ_PAST = 2  # The cells past the edge of the feasible states that a cubic inside can read.


class _Extension(NamedTuple):
    """How V goes on along one axis, from the nearest node that has a feasible action."""

    source: Any
    inner: Any  # The node that gives it its slope.
    cells: Any  # The distance from the source, over that of the inner node.
    distance: Any
    error: Any  # Of that straight line. Past two nodes it is in no feasible action's stencil.


class Decision(NamedTuple):
    """A choice at every state node."""

    best: Field  # The value of going on, which is -inf if no action is feasible.
    policy: list[Field]  # Along each action axis: the number of a node, and a share of its cell.
    payoff: Field | None  # Of stopping, if that is allowed.
    allowed: Field | None  # The feasible nodes, if not all are.
    value: Field  # -inf where there is neither a feasible action nor a payoff.
    # To those nodes V is extrapolated linearly, one axis after another. Only infeasible actions
    # lead there, and their Q must continue the rest smoothly. Where feasible ones do too, the mesh
    # has a penalty that keeps the policy away.
    extensions: list[_Extension]


class Decider:
    def __init__(self, model: Model, grid: FlatGrid) -> None:
        self.model, self.grid, self.actions = grid.mesh.constrained(model), grid, grid.mesh.actions
        self._tables: tuple[Field | None, Field | None] | None = None
        self._cubics, self._is_lost = None, grid.put(grid.mesh.is_lost) if grid.mesh.lost else None
        if len(self.actions.axes) == 1 and model.feasible is None:
            self._cubics = grid.workspace.table(_cubics(np.asarray(self.actions.axes[0].nodes)))

    def __call__(self, q: Field, t: float) -> Decision:
        grid = self.grid
        if self._tables is None or self.model.decision_reads_time:
            self._tables = self._tables_at(t)
        payoff, allowed = self._tables
        if not self.actions.axes:
            best, *policy = best_node(grid.states, q, grid.zeros, allowed, grid.actions)
        elif self._cubics is not None:
            best, *policy = _best_on_a_line(grid.states, q, grid.action_axes[0], self._cubics)
        else:
            span = grid.states._replace(tile=grid.states.tile // _SEARCH_SHARE)
            given = self.actions, self.model.feasible, floats(t), grid.points, grid.actions.stride
            best, *policy = _searched(span, q, *given)
        value = best if payoff is None else _larger(grid.states, best, payoff)
        extensions, extended = [], value
        for axis in grid.axes if allowed is not None else ():
            extensions.append(_extension(grid.states, extended, axis))
            extended = _extended(grid.states, extended, extensions[-1], floats(0), floats(0))
        return Decision(best, policy, payoff, allowed, value, extensions)

    def value(self, decision: Decision) -> Field:
        """Return V at every node."""
        states = self.grid.mesh.states
        penalties = self.grid.mesh.penalty / (states.high - states.low)
        return self.extended(decision, decision.value, True, penalties)

    def applied(self, decision: Decision, q: Field, is_sloped: bool = True) -> Field:
        """Return the V that this choice makes of another Q."""
        grid, given = self.grid, (decision.best, decision.policy, decision.payoff)
        v = _applied(grid.states, q, grid.action_axes, *given, degrees=grid.action_degrees)
        return self.extended(decision, v, is_sloped)

    def extended(self, decision: Decision, v: Field, is_sloped: bool, penalties: Any = 0) -> Field:
        """Fill in `v` at the nodes that have no feasible action, and where paths are lost."""
        for i, extension in enumerate(decision.extensions):
            penalty = floats(np.take(penalties, i, mode="clip"))
            v = _extended(self.grid.states, v, extension, floats(is_sloped), penalty)
        return v if self._is_lost is None else _unless(self.grid.states, self._is_lost, v)

    def extended_errors(self, decision: Decision, rows: Field) -> Field:
        """Fill in the errors there. One that rises toward the edge is extrapolated along with V."""
        for extension in decision.extensions:
            rows = _rising(self.grid.states, rows, extension)
        return rows if self._is_lost is None else _unless(self.grid.states, self._is_lost, rows)

    def with_extension_errors(self, decision: Decision, rows: Field) -> Field:
        """Add the error of extrapolating V, which holds up to the edge of the feasible states."""
        errors = [x.error for x in decision.extensions]
        return _with_errors(self.grid.states, rows, errors) if errors else rows

    def _tables_at(self, t: float) -> tuple[Field | None, Field | None]:
        model, grid, payoff, allowed = self.model, self.grid, None, None
        if model.stopping is not None:
            payoff = mapped(grid.states, _At(model.stopping, floats(t)), grid.points)
        if model.feasible is not None:
            allowed = mapped(
                grid.pairs, _At(model.feasible, floats(t)), grid.points, grid.action_values
            )
        return payoff, allowed


def actions_of(actions: ActionGrid, policy: Float[np.ndarray, "axes *grid"]) -> np.ndarray:
    """Turn the policy of a `Decision` into actions on the host, in the shape (m, *grid)."""
    if not actions.axes:
        return np.moveaxis(np.asarray(actions.nodes)[policy[0].astype(int)], -1, 0)
    return floats([_at_number(x.nodes, k) for k, x in zip(policy, actions.axes, strict=True)])


def _at_number(nodes: Any, number: np.ndarray) -> np.ndarray:
    """Interpolate between the `nodes`, without the search that `np.interp` would make."""
    cell = np.fmax(number, 0).astype(np.intp)
    share, widths = number - floats(cell), np.diff(nodes, append=nodes[-1])
    return nodes.take(cell, mode="clip") + share * widths.take(cell, mode="clip")


class _At(NamedTuple):
    function: Traced
    t: Any

    def __call__(self, *point: Array) -> Array:
        return self.function(self.t, *point)


def _cubics(nodes: np.ndarray) -> np.ndarray:
    """Return for each cell the weights of four nodes in the square and cubic terms across it."""
    x, cell = nodes.astype(float), np.arange(len(nodes) - 1)
    near = x[(cell - 1).clip(0, len(x) - 4)[:, None] + np.arange(4)]
    shares = (near - x[:-1, None]) / np.diff(x)[:, None]
    return np.linalg.inv(shares[..., None] ** np.arange(4))[:, 2:].ravel()


def first_largest(leader: tuple[Array, Array], height: Array, place: Array) -> tuple[Array, Array]:
    """Keep whichever is higher. NaN is kept too, so that an overflow shows."""
    return jnp.maximum(leader[0], height), jnp.where(height > leader[0], place, leader[1])


def highest_node(tile: Tile, q: Flat, added: Flat, allowed: Flat | None, actions: Actions) -> Any:
    """Find the largest of `q` + `added` over the feasible nodes, and the number of its action."""

    def step(of_action: Tile, leader: tuple[Array, Array]) -> tuple[Array, Array]:
        height = of_action(q) + of_action(added)
        height = height if allowed is None else jnp.where(of_action(allowed) > 0, height, -jnp.inf)
        return first_largest(
            leader, height, jax.lax.div(of_action.start, actions.stride).astype(height.dtype)
        )

    return actions.fold(tile, step, (jnp.full(tile.length, -jnp.inf), jnp.zeros(tile.length)))


best_node = tiled(highest_node)


@tiled_stencil
def _best_on_a_line(tile: Tile, q: Flat, axis: FlatAxis, cubics: Flat) -> Any:
    """Find the maximum of the piecewise cubic through Q, a cell at a time."""

    def search(cell: Array, leader: tuple[Array, Array]) -> tuple[Array, Array]:
        def at(node: Array) -> Array:
            return tile.shifted(node * axis.stride)(q)

        first, left = (cell - 1).clip(0, axis.size - 4), at(cell)
        rises = [at(first + j) - left for j in range(4)]
        terms = (sum(pick(cubics, 8 * cell + k + j) * rises[j] for j in range(4)) for k in (0, 4))
        height, share = cell_peak(left, at(cell + 1), *terms)
        return first_largest(leader, height, cell + share)

    none = jnp.full(tile.length, -jnp.inf), jnp.zeros(tile.length)
    return jax.lax.fori_loop(np.int32(0), axis.last, search, none)


@tiled
def _searched(
    tile: Tile,
    q: Flat,
    actions: ActionGrid,
    feasible: Traced | None,
    t: Array,
    points: list[Flat],
    stride: Array,
) -> list[Array]:
    """Search a box of several actions, or one with a constraint."""
    state = jnp.minimum(tile.entries, stride - 1)
    table = pick(q, jnp.arange(actions.size, dtype=jnp.int32)[:, None] * stride + state)
    if feasible is None:
        best, policy = actions.sup(table)
    else:
        s = jnp.stack([pick(x, state) for x in points])
        maxima = jax.vmap(FeasibleSup(feasible, actions), (None, 1, 1), 1)(t, s, table)
        best, policy = maxima[0], maxima[1:]
    each = zip(policy, (jnp.asarray(x.nodes)[:, None] for x in actions.axes), strict=True)
    return [
        jnp.asarray(best),
        *(((a - x[:-1]) / (x[1:] - x[:-1])).clip(0, 1).sum(axis=0) for a, x in each),
    ]


@tiled
def _larger(tile: Tile, best: Flat, payoff: Flat) -> Array:
    return jnp.maximum(tile(best), tile(payoff))


@tiled
def _unless(tile: Tile, is_lost: Flat, v: Flat) -> Array:
    return jnp.where(tile(is_lost) > 0, 0, tile(v))


def cell_of(axis: FlatAxis, number: Array) -> tuple[Array, Array]:
    """Split a policy along `axis` into the first node of its cell, and its share of that cell."""
    cell = jnp.maximum(jnp.minimum(number.astype(jnp.int32), axis.size - 2), 0)
    return cell, number - cell


@tiled
def _applied(
    tile: Tile,
    q: Flat,
    axes: list[FlatAxis],
    best: Flat,
    policy: list[Flat],
    payoff: Flat | None,
    *,
    degrees: tuple[int, ...],
) -> Array:
    def stencil(axis: FlatAxis, number: Flat, degree: int) -> Stencil:
        if degree == 0:
            return Stencil(tile(number).round().astype(jnp.int32), ())
        cell, share = cell_of(axis, tile(number))
        return axis.stencil(cell, x := axis.node(cell), share * (axis.node(cell + 1) - x), degree)

    strides = [Stride(axis.stride) for axis in axes]
    going_on = interpolate(q, tile.entries, strides, list(map(stencil, axes, policy, degrees)))
    if payoff is None:
        return going_on
    return jnp.where(tile(payoff) >= tile(best), tile(payoff), going_on)


@tiled
def _extension(tile: Tile, v: Flat, axis: FlatAxis) -> _Extension:
    """Find the nearest node along `axis` at which V is not -inf, or else stay."""
    own = tile(axis.coordinate)

    def is_live(steps: Array) -> Array:
        is_on_axis = (own + steps >= 0) & (own + steps < axis.size)
        return is_on_axis & (pick(v, tile.entries + steps * axis.stride) != -jnp.inf)

    def further(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        distance, steps, is_lost = state
        below, above = is_live(-distance), is_live(distance)
        is_found = is_lost & (below | above)
        steps = jnp.where(is_found, jnp.where(below, -distance, distance), steps)
        return distance + 1, steps, is_lost & ~is_found

    start = np.int32(1), jnp.zeros_like(own), tile(v) == -jnp.inf
    steps = jax.lax.while_loop(lambda x: (x[0] < axis.size) & x[2].any(), further, start)[1]
    inner = steps + jnp.sign(steps) * is_live(steps + jnp.sign(steps))
    x, source, before = (axis.node(own + k) for k in (0, steps, inner))
    cells = jnp.where(inner == steps, 0, (x - source) / (source - before))
    third = inner + jnp.sign(steps)
    past, last = (axis.node(own + k) for k in (steps - steps.clip(-_READ_PAST, _READ_PAST), third))
    entries = [tile.entries + k * axis.stride for k in (steps, inner, third)]
    u, w, z = (pick(v, k) for k in entries)
    bend = ((u - w) / (source - before) - (w - z) / (before - last)) / (source - last)
    error = abs(bend * (past - source) * (past - before))
    error = jnp.where((inner != steps) & is_live(third), error, 0)
    return _Extension(entries[0], entries[1], cells, abs(x - source), error)


@tiled
def _rising(tile: Tile, rows: Flat, extension: _Extension) -> Array:
    source, inner, cells = map(tile, extension[:3])
    end = pick(rows, source)
    return end + (end - pick(rows, inner)).clip(min=0) * cells.clip(max=_READ_PAST)


@tiled
def _with_errors(tile: Tile, rows: Flat, of_axes: list[Flat]) -> Array:
    numbers = jnp.arange(len(rows))[:, None]
    added = (jnp.where(numbers == OF_STATES + i, tile(x), 0) for i, x in enumerate(of_axes))
    return sum(added, tile(rows))


@tiled
def _extended(tile: Tile, v: Flat, extension: _Extension, slope: Array, penalty: Array) -> Array:
    source, inner, cells, distance = map(tile, extension[:4])
    end = pick(v, source)
    return (
        end + jnp.where(slope * cells == 0, 0, (end - pick(v, inner)) * cells) - penalty * distance
    )

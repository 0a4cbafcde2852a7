"""The stages of the split Bellman operator on flat arrays, and a decision's step through them.

`_bellman` states what each stage is, and has the order in which they are applied.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats
from .._bellman.exits import Approach, Exit
from .._bellman.expectation import is_banded
from .._bellman.feet import Characteristic, Feet, feet_of
from .._bellman.jumps import HORNER_SHARES, cells_for, event_outcome, jump_outcomes, slowed
from .._bellman.scheme import Scheme
from .._bellman.splitting import SplitStep
from .._limits import Tick
from .._problem.terms import EventTerm
from .._sde.flows import Flows
from .._sde.quadrature import LARGEST_GAUSS_RULE, normal_rule
from .expectation import Band, Diagonals, Finish, Interpolation
from .far_axis import FarAxis, shortened
from .feet import FeetTable, Starts, flow_table, jump_table
from .grid import FlatAxis, FlatGrid
from .kernels import mapped, tiled
from .tiles import Flat, Tile, pick
from .workspace import Field

_LIKELY = 2  # In standard deviations of the noise.


class FlowStage:
    """u -> reward + discount * E u(foot of one characteristic)."""

    def __init__(self, table: FeetTable) -> None:
        self.mean = Interpolation(table)
        arguments = table.reward, table.loss, self.mean.rows.period
        self.finish = Finish() if table.reward is None else Finish(_with_reward, arguments)

    def __call__(self, u: Field) -> Field:
        return self.mean(u, self.finish)


class BandStage:
    """For noise along one axis that reads no other: a product with its transition matrix."""

    def __init__(self, grid: FlatGrid, feet: Feet, tick: Tick) -> None:
        ((self.axis, moves),), self.grid = feet.moves.items(), grid
        line = grid.mesh.axes[self.axis]
        moves = moves.reshape(*moves.shape[:2], line.size)
        if isinstance(line, FarAxis):  # Their mean must stay as it is.
            change = shortened(moves, line.far_cells) - moves
            moves = moves + (change - np.tensordot(feet.weights, change, 1))
        # Any feet before these stop on an absorbing face.
        self.free_feet = [np.asarray(x[-feet.quadrature :]) for x in (feet.weights, moves)]

        def matrix(moves: np.ndarray) -> Diagonals:
            tick(0)
            first, weights = line.locate(line.nodes, moves)
            sources = [(first + j - line.ghosts[0]) % line.size for j in range(len(weights))]
            weights = [feet.weights[:, None] * x for x in weights]
            return Diagonals.of(np.concatenate(sources), np.concatenate(weights))

        self.mean = Band(grid, self.axis, list(map(matrix, moves.swapaxes(0, 1))), own=1)
        likely = self.free_feet[1][abs(normal_rule(feet.quadrature)[0]) < _LIKELY]
        gaps = abs(np.diff(likely, axis=0))
        # With a foot in every cell, a midpoint rule errs by far less than the interpolation does.
        is_midpoint = feet.quadrature > LARGEST_GAUSS_RULE
        self.is_dense = is_midpoint and bool((gaps < np.gradient(line.nodes)).all())

    def __call__(self, u: Field) -> Field:
        return self.mean(u)


def _with_reward(tile: Tile, mean: Array, reward: Flat, loss: Flat, period: Array) -> Array:
    node = tile.wrapped(period)
    return mean + (node(reward) - node(loss) * mean)


class JumpStage:
    """u -> exp(length G) u by Horner's rule, with a pass for each of the `shares` of the length."""

    def __init__(
        self, table: FeetTable, rate: Field, paid: Field, length: float, shares: tuple[float, ...]
    ) -> None:
        self.mean, self.rate, self.paid = Interpolation(table), rate, paid
        self.length, self.shares = floats(length), shares

    def __call__(self, u: Field) -> Field:
        grid, period = self.mean.grid, self.mean.rows.period
        partial_sum = u = grid.spread(u, self.mean.span)
        for share in self.shares:
            given = u, partial_sum, self.rate, self.paid, period, self.length, floats(share)
            partial_sum = self.mean(partial_sum, Finish(_horner_pass, given))
        return partial_sum


def _horner_pass(
    tile: Tile,
    mean: Array,
    u: Flat,
    last: Flat,
    rates: Flat,
    rewards: Flat,
    period: Array,
    length: Array,
    share: Array,
) -> Array:
    rate, paid = map(tile.wrapped(period), (rates, rewards))
    return tile(u) + share * slowed(length, rate) * (mean + paid - rate * tile(last))


class ExitStage:
    """The pull of the absorbing faces toward their exit values, which ends each sub-step."""

    def __init__(self, flows: Flows, starts: Starts, t: float, length: float) -> None:
        self.starts, self.faces = starts, []
        for face in flows.model.exits:
            approach = Partial(_columns, Approach(flows.model, face, floats(t), floats(length)))
            columns = mapped(starts.span(), approach, starts.actions(), starts.states())
            node = np.int32(face.side * (starts.grid.mesh.shape[face.axis] - 1))
            self.faces.append((columns, starts.grid.axes[face.axis], node))

    def __call__(self, before: Field, after: Field, worth: float = 1) -> Field:
        """The exit values are multiplied by `worth`. At 0 the stage is linear, as errors need."""
        grid = self.starts.grid
        span = grid.span(self.starts.results, before, after)
        before, after = grid.spread(before, span), grid.spread(after, span)
        for face in self.faces:
            after = _pulled(span, before, after, *face, np.int32(self.starts.count), floats(worth))
        return after


def _columns(function: Callable[..., Array], a: Array, s: Array) -> list[Array]:
    return list(function(a, *s))


@tiled
def _pulled(
    tile: Tile,
    before: Flat,
    after: Flat,
    approach: list[Flat],
    axis: FlatAxis,
    node: Array,
    period: Array,
    worth: Array,
) -> Array:
    reached, left, start, end = map(tile.wrapped(period), approach)
    on_face = tile.entries + (node - tile(axis.coordinate)) * axis.stride
    exit = Exit(reached, left, worth * start, worth * end, None)  # type: ignore[arg-type]
    return tile(after) + jnp.asarray(exit.pull(pick(before, on_face), pick(after, on_face)))


class Tables:
    """What the steps of one operator on one grid have in common, whatever their sub-steps."""

    def __init__(self, grid: FlatGrid) -> None:
        self.grid, self.starts = grid, functools.cache(functools.partial(Starts, grid))
        self._stages = weakref.WeakValueDictionary[Any, FlowStage | BandStage]()
        # A drift that depends on time is held by no step, but the next may need the same table.
        self._last_drift: FlowStage | BandStage | None = None
        self.is_dense = True  # Whether each noise so far has had a quadrature node in every cell.

    def flow_stage(self, flow: Characteristic, scheme: Scheme, tick: Tick) -> FlowStage | BandStage:
        """Build the stage of `flow`, unless another step still holds it."""
        part, mesh = flow.part, self.grid.mesh
        quadrature = scheme.steps.quadrature * (part.column is not None)
        key = part, float(flow.t), float(flow.duration), flow.steps, quadrature
        stage = self._stages.get(key)
        if stage is None and is_banded(part, mesh.shape, quadrature):
            on_host = scheme.on_one_device().with_mesh(space=mesh.space)
            stage = BandStage(self.grid, feet_of(flow, on_host, mesh.actions.nodes), tick)
        elif stage is None:
            stage = FlowStage(flow_table(flow, self.starts(part.reads_action), quadrature))
        self._stages[key] = stage
        if part.column is None:
            self._last_drift = stage
        else:
            self.is_dense &= isinstance(stage, BandStage) and stage.is_dense
        return stage


class FlatStep(SplitStep):
    """V at the end of a decision of some duration -> Q at its start."""

    def __init__(
        self, flows: Flows, scheme: Scheme, duration: float, tick: Tick, tables: Tables
    ) -> None:
        super().__init__(flows, scheme, duration, tick)
        self.grid, self.starts, self.tables = tables.grid, tables.starts, tables
        self.stored = self.steady_stages(duration)

    def __call__(self, v: Any, t: float) -> Any:
        return self.settled(self.back(v, t, self.stored))

    def settled(self, carry: Any) -> Any:
        return self.grid.spread(carry, self.grid.pairs)

    def flow_stage(self, flow: Characteristic) -> Any:
        return self.tables.flow_stage(flow, self.scheme, self.tick)

    def jump_stage(self, t: float, length: float) -> Any:
        model = self.flows.model.thinned(cells_for(self.scheme.steps.quadrature))
        marks = sum(len(x.marks.values) for x in model.jumps)
        starts = self.starts(self.parts["jumps"].reads_action)
        tables = jump_table(Partial(jump_outcomes, model, floats(t)), marks, starts)
        return self.stage_from_table(*tables, length, HORNER_SHARES)

    def event_stage(self, event: EventTerm, date: float) -> Any:
        outcome = Partial(event_outcome, self.flows.model, event, floats(date))
        return self.stage_from_table(*jump_table(outcome, 1, self.starts(False)), 1.0, (1.0,))

    def stage_from_table(self, table: FeetTable, *rest: Any) -> Any:
        return JumpStage(table, *rest)

    def exit_stage(self, t: float, length: float) -> Any:
        return ExitStage(self.flows, self.starts(self.parts["exits"].reads_action), t, length)

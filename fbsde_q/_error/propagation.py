"""Error propagation through one stage of the splitting: e <- E[e + interpolation error] at feet."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, Record, along, formula, stack
from .._bellman.exits import Exits
from .._bellman.expectation import Banded
from .._bellman.feet import Feet, Held
from .._bellman.stage import Stage, grid_expectation
from .._spaces.grid import Tensor
from .interpolation import Differences, namespace

# Each source of error has a channel. First come the state axes, and then these.
SOURCES = ("actions", "substeps", "quadrature", "rounding", "padding")
ACTIONS, SUBSTEPS, QUADRATURE, ROUNDING, PADDING = range(-len(SOURCES), 0)

Errors = Float[AnyArray, "channels #actions *grid"]

# The cubic interpolation error grows as 1/12 of the distance from a node, up to 3/128.
_FULL_TRAVEL = 12 * 3 / 128


class Tracked(NamedTuple):
    u: Held
    errors: Errors
    fresh: Held  # What decoding has added to the errors since the last decision.

    @staticmethod
    def exact(v: Float[np.ndarray, "*grid"]) -> "Tracked":
        errors = np.zeros((v.ndim + len(SOURCES), 1, *v.shape), v.dtype)
        return Tracked(v[None], errors, errors[0])


class TrackedStage(Record):
    stage: Stage
    spread: Callable[[Held], Held]  # Multilinear: cheaper, and it keeps errors positive.
    # Where `spread` is a cubic's matrix, its positive part. The negative weights would hide the
    # ripples in which the large error at the edge of the grid reaches the box.
    monotone: Banded | None
    differences: tuple[Differences, ...]
    # By axis, the share of the interpolation error incurred: less for a foot near its node. The
    # second is the share of the extra error at a kink, which a step incurs once over its passes.
    travel: dict[int, tuple[Held, Held]]
    # By axis, how many end cells a foot lies below the grid and above it.
    overshoot: dict[int, tuple[Held, Held]]

    @staticmethod
    @formula
    def of(
        differences: tuple[Differences, ...], passes: int, feet: Feet, grid: Tensor
    ) -> "TrackedStage":
        xp, stage, axes = namespace(feet), Stage.of(feet, grid), grid.axes

        def mean(x: AnyArray) -> Held:
            return (along(xp.abs(feet.weights[-feet.quadrature :]), 0, x.ndim) * x).sum(axis=0)

        travel, overshoot = {}, {}
        for i, moves in feet.moves.items():
            nodes, move = axes[i].nodes, moves[-feet.quadrature :]
            home, cell = (along(v, i, len(axes)) for v in (nodes, xp.gradient(nodes)))
            distance = abs(move) / (_FULL_TRAVEL * cell)
            travel[i] = mean(xp.minimum(distance, 1)), mean(xp.minimum(distance, 1 / passes))
            if axes[i].period is None:
                below = xp.maximum(nodes[0] - (home + move), 0) / (nodes[1] - nodes[0])
                above = xp.maximum(home + move - nodes[-1], 0) / (nodes[-1] - nodes[-2])
                is_lost = ((i, side) not in feet.passable for side in (0, 1))
                overshoot[i] = tuple(map(operator.mul, (mean(below), mean(above)), is_lost))
        spread, monotone = stage.expect, None
        if isinstance(spread, Banded):
            weights = xp.maximum(spread.matrix, 0)
            monotone = dataclasses.replace(spread, matrix=weights / weights.sum(1, keepdims=True))
        else:
            spread = grid_expectation(
                dataclasses.replace(feet, passable=()), tuple(x.linear for x in axes)
            )
        return TrackedStage(stage, spread, monotone, differences, travel, overshoot)

    def __call__(self, tracked: Tracked) -> Tracked:
        # Three kernels, because XLA would fuse them and redo each defect for every load.
        return Tracked(self.stage(tracked.u), *self._pass_back(self._add_defects(tracked)))

    @formula
    def _add_defects(self, tracked: Tracked) -> Tracked:
        """Add the interpolation error of this stage."""
        u, added = tracked.u, {}
        for i, (share, kink_share) in self.travel.items():
            if self.stage.reward is None:
                added[i] = share * self.differences[i].mean_error(u, 1 + i)
            else:
                largest, smooth = self.differences[i].error(u, 1 + i)
                added[i] = share * smooth + kink_share * (largest - smooth)
        return Tracked(u, add(tracked.errors, added), sum(added.values(), tracked.fresh))

    @formula
    def _pass_back(self, tracked: Tracked) -> tuple[Errors, Held]:
        xp = namespace(tracked)
        lost = lost_past_the_ends(tracked.u, self.overshoot)
        if self.monotone is None:
            errors = add(floored(self.spread(tracked.errors)), {PADDING: lost})
        else:
            inner, (edge,) = tracked.errors[:PADDING], self.monotone(tracked.errors[PADDING:])
            errors = floored(stack([*self.spread(inner), edge + lost]))
        if self.stage.loss is not None:
            errors = (1 - self.stage.loss) * errors
        return errors, xp.maximum(self.spread(tracked.fresh), 0)


def lost_past_the_ends(u: Held, overshoot: dict[int, tuple[Held, Held]]) -> Any:
    """`overshoot` is, by axis, how many end cells the feet lie below the grid and above it."""
    xp, lost = namespace(u, overshoot), 0
    for i, (below, above) in overshoot.items():
        ends = xp.moveaxis(u, 1 + i, 0)
        for rise, cells in ((ends[1] - ends[0], below), (ends[-1] - ends[-2], above)):
            # The function may steepen past the end of the grid, where the decoder is flat.
            lost = lost + 2 * xp.expand_dims(abs(rise), 1 + i) * cells
    return lost


@formula
def absorb(exits: Exits, before: Tracked, after: Tracked) -> Tracked:
    """A path that exits leaves its errors behind."""
    errors = exits.pulled(before.errors, after.errors, worth=0)
    fresh = exits.pulled(before.fresh, after.fresh, worth=0)
    return Tracked(exits(before.u, after.u), floored(errors), floored(fresh))


def floored(errors: Errors) -> Errors:
    """The floor keeps out subnormal numbers, on which processors are slow."""
    return namespace(errors).maximum(errors, np.finfo(errors.dtype).tiny ** 0.6)


def add(errors: Errors, amounts: dict[int, Held]) -> Errors:
    """`errors` with an amount added to each of some channels."""
    xp, channels = namespace(errors), list(errors)
    for channel, amount in amounts.items():
        channels[channel] = channels[channel] + amount
    return xp.stack(xp.broadcast_arrays(*channels))

"""Error propagation through the stage of the jumps, or of an event."""

from typing import Any

from .._arrays import AnyArray, Record, add_up, along, formula
from .._bellman.feet import Held
from .._bellman.jumps import JumpStage, Leaps
from .._problem.sets import Box
from .._spaces.axis import Axis
from .interpolation import Differences, namespace
from .propagation import PADDING, Tracked, add, floored, lost_past_the_ends


class TrackedJumps(Record):
    stage: JumpStage
    spread: JumpStage  # Multilinear, which keeps errors positive.
    differences: tuple[Differences, ...]
    # By axis, the share of the jumps that move along it, and the cells that they go past its ends.
    moving: dict[int, Held]
    overshoot: dict[int, tuple[Held, Held]]

    @staticmethod
    def of(
        differences: tuple[Differences, ...], states: Box, leaps: Leaps, axes: tuple[Axis, ...]
    ) -> "TrackedJumps":
        stages = (JumpStage.of(leaps, x) for x in (axes, tuple(x.linear for x in axes)))
        moving, overshoot = _reach(leaps, axes)
        # A face that is not open stops a jump, so nothing is lost there.
        overshoot = {
            i: tuple(x * (face == "open") for x, face in zip(pair, states.boundary[i], strict=True))
            for i, pair in overshoot.items()
        }
        return TrackedJumps(*stages, differences, moving, overshoot)  # type: ignore[call-arg, arg-type]

    def __call__(self, tracked: Tracked) -> Tracked:
        """For the errors one pass is enough."""
        time, added = self.stage.times[-1], self._defects(tracked.u)
        decoding = sum(x for i, x in added.items() if i != PADDING)
        stays, spread = 1 - time * self.stage.rate, self.spread.expect
        errors = stays * tracked.errors + time * add(spread(tracked.errors), added)
        fresh = stays * tracked.fresh + time * (spread(tracked.fresh) + decoding)
        return Tracked(self.stage(tracked.u), floored(errors), floored(fresh))

    def _defects(self, u: Held) -> dict[int, Any]:
        """The rates at which decoding `u` adds to each channel."""
        at_nodes = _interpolation_errors(self.differences, u)
        found = {i: share * self.spread.expect(at_nodes[i]) for i, share in self.moving.items()}
        return found | {PADDING: lost_past_the_ends(u, self.overshoot)}


@formula
def _interpolation_errors(differences: tuple[Differences, ...], u: Held) -> list[AnyArray]:
    return [x.error(u, 1 + i).largest for i, x in enumerate(differences)]


@formula
def _reach(leaps: Leaps, axes: tuple[Axis, ...]) -> tuple[dict[int, Held], dict[int, Any]]:
    xp, rates, moving, overshoot = namespace(leaps), leaps.feet.weights, {}, {}
    for i, axis in ((i, x) for i, x in enumerate(axes) if not x.is_discrete):
        nodes, move = axis.nodes, leaps.feet.moves[i]
        moving[i] = add_up(rates * (move != 0)) / floored(add_up(rates))
        if axis.period is None:
            to = along(nodes, i, len(axes)) + move
            below = xp.maximum(nodes[0] - to, 0) / (nodes[1] - nodes[0])
            above = xp.maximum(to - nodes[-1], 0) / (nodes[-1] - nodes[-2])
            overshoot[i] = add_up(rates * below), add_up(rates * above)
    return moving, overshoot

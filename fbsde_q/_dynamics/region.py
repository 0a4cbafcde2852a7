"""Where the process can be."""

from collections.abc import Callable

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .._arrays import Array, Record, add_up, floats, namespace
from .._problem.spaces import Box

State = Float[Array, " n"]

_MIRRORS = ("reflect", "absorb")


def amended(rule: Callable[[Array], Array], x: Array, move: Array) -> Array:
    """The move from `x` to `rule(x + move)`. Where the rule changes nothing, no digit is lost."""
    end = rule(x + move)
    return namespace(end).where(end == x + move, move, end - x)


class Interval(Record):
    """One axis: its faces that are not open, or the walls past which a function is undefined.

    An end is None where there is neither.
    """

    low: Array
    high: Array
    faces: tuple[str, str] = eqx.field(static=True)

    def clip(self, x: Array) -> Array:
        """Where the drift leaves a state: it wraps around, or stays on the end that it met."""
        return self._wrap(x, periods=1) if "periodic" in self.faces else self._stop(x, self.faces)

    def fold(self, x: Array) -> Array:
        """Where the noise leaves a state: as `clip`, but mirrored in the faces."""
        if all(face in _MIRRORS for face in self.faces):
            x = self._wrap(x, periods=2)
        for face, end, side in zip(self.faces, (self.low, self.high), (-1, 1), strict=True):
            if face in _MIRRORS:
                x = x - 2 * side * namespace(x).maximum(side * (x - end), 0)
        return self.clip(x)

    def carry(self, x: Array) -> Array:
        """As `clip`, but on through absorbing faces, which a later stage attends to."""
        return self.clip(x) if "periodic" in self.faces else self._stop(x, ("open", "reflect"))

    def passed(self, x: Array) -> Array:
        """As `fold`, but on through absorbing faces."""
        ends = zip((self.low, self.high), self.faces, strict=True)
        (low, below), (high, above) = ((None, "open") if x[1] == "absorb" else x for x in ends)
        return Interval(low, high, (below, above)).fold(x)

    def halt(self, x: Array) -> Array:
        """As `fold`, but stopped on the absorbing faces."""
        return self.fold(self._stop(x, ("absorb",)))

    def fair(self, x: Array, moves: Float[Array, "nodes ..."], weights: Array) -> Array:
        """The `moves` from `x`, made to average zero within the walls."""
        xp = namespace(moves)
        moves = moves - add_up(weights * moves)
        ends = zip(self.faces, (self.low, self.high), strict=True)
        if any(face == "open" and end is not None for face, end in ends):
            # A wall cuts the moves towards it short, so those away from it shrink to match.
            moves = self._stop(x + moves, ("open",)) - x
            up, down = (add_up(weights * xp.maximum(side * moves, 0)) for side in (1, -1))
            own = xp.where(moves > 0, up, down)
            moves = moves * xp.minimum(up, down) / xp.where(own > 0, own, 1)
        return moves

    def _stop(self, x: Array, kinds: tuple[str, ...]) -> Array:
        for face, end, side in zip(self.faces, (self.low, self.high), (-1, 1), strict=True):
            if end is not None and face in kinds:
                x = namespace(x).where(side * (x - end) > 0, end, x)
        return x

    def _wrap(self, x: Array, periods: int) -> Array:
        width = periods * (self.high - self.low)
        return x - width * namespace(x).floor((x - self.low) / width)


class Region(Record):
    """The user's functions are only called inside, so no flow takes the root of a negative."""

    intervals: tuple[Interval, ...]

    @staticmethod
    def of(box: Box, bounds: np.ndarray | None = None) -> "Region":
        """Within `bounds`, the lowest and highest states. By default only the faces bound it."""
        low, high = (
            [floats(x) if np.isfinite(x) else None for x in ends]
            for ends in (box._bounds if bounds is None else bounds)
        )
        return Region(tuple(map(Interval, low, high, box.boundary)))

    @property
    def has_ends(self) -> bool:
        lines = (axis for axis in self.intervals if "periodic" not in axis.faces)
        return any(axis.low is not None or axis.high is not None for axis in lines)

    def clip(self, s: State) -> State:
        return self._each(Interval.clip, s)

    def carry(self, s: State) -> State:
        return self._each(Interval.carry, s)

    def passed(self, s: State) -> State:
        return self._each(Interval.passed, s)

    def fold(self, s: State) -> State:
        return self._each(Interval.fold, s)

    def _each(self, rule: Callable[[Interval, Array], Array], s: State) -> State:
        if all(axis.low is None and axis.high is None for axis in self.intervals):
            return s  # With a hundred states, taking them apart would be most of the work.
        return namespace(s).stack([rule(axis, s[i]) for i, axis in enumerate(self.intervals)])

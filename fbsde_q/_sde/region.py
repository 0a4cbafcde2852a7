"""The domain of the process, and the boundary conditions on a step that leaves it."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .._problem.sets import Box

State = Float[Array, " n"]

_MIRRORS = ("reflect", "absorb")


def amended(rule: Callable[[Array], Array], x: Array, move: Array) -> Array:
    """Return `rule(x + move) - x`, or exactly `move` where the rule changes nothing."""
    end = rule(x + move)
    return jnp.where(end == x + move, move, end - x)


class Centring(NamedTuple):
    """A correction that gives the displacements from one node a mean of zero.

    `shift` is subtracted first. Then `factors` scale the upward and the downward displacements.
    """

    shift: Any
    factors: tuple[Any, Any] | None


class Interval(Record):
    """The range of one state, with its boundary conditions in `faces`.

    An end is a boundary of the box that is not open, or a natural boundary that the process cannot
    pass. It is None where the state is unbounded.
    """

    low: AnyArray | None
    high: AnyArray | None
    faces: tuple[str, str] = eqx.field(static=True)

    def clip(self, x: Array) -> Array:
        """Apply the drift's boundary rule: wrap if periodic, else project onto the interval."""
        return self._wrap(x, periods=1) if "periodic" in self.faces else self._stop(x, self.faces)

    def fold(self, x: Array) -> Array:
        """Apply the noise's boundary rule: mirror at reflecting and absorbing ends, then clip."""
        if all(face in _MIRRORS for face in self.faces):
            x = self._wrap(x, periods=2)
        for face, end, side in zip(self.faces, (self.low, self.high), (-1, 1), strict=True):
            if face in _MIRRORS and end is not None:
                x = x - 2 * side * jnp.maximum(side * (x - end), 0)
        return self.clip(x)

    def carry(self, x: Array) -> Array:
        """Apply `clip`, except at absorbing and constrained ends, which the caller handles."""
        return self.clip(x) if "periodic" in self.faces else self._stop(x, ("open", "reflect"))

    def confine(self, x: Array) -> Array:
        """Apply `clip`, except at absorbing ends."""
        return self._stop(self.carry(x), ("constrain",))

    def passed(self, x: Array) -> Array:
        """Apply `fold`, except at absorbing ends."""
        ends = zip((self.low, self.high), self.faces, strict=True)
        (low, below), (high, above) = ((None, "open") if x[1] == "absorb" else x for x in ends)
        return Interval(low, high, (below, above)).fold(x)

    def halt(self, x: Array) -> Array:
        """Apply `fold`, but stop at an absorbing end instead of mirroring."""
        return self.fold(self._stop(x, ("absorb",)))

    @property
    def has_ends(self) -> bool:
        return "periodic" not in self.faces and (self.low is not None or self.high is not None)

    def centring(self, x: AnyArray, mean: Callable[[Callable[[Any], Any]], Any]) -> Centring:
        """Find how to give the moves from `x` a mean of zero within the natural boundaries.

        An Ito integral has mean 0. Enforcing that keeps the step consistent for non-smooth noise.
        `mean(f)` is the quadrature of a function of the move.
        """
        shift = mean(lambda move: move)
        if all(end is None for end in self._natural_ends):
            return Centring(shift, None)
        # A boundary truncates the moves towards it, so the moves away from it shrink to match.
        rise = mean(lambda move: self._cut(x, move - shift).clip(min=0))
        fall = mean(lambda move: -self._cut(x, move - shift).clip(max=0))
        least = rise.clip(max=fall)
        return Centring(shift, (least / (rise + (rise == 0)), least / (fall + (fall == 0))))

    def centred(self, x: AnyArray, moves: AnyArray, centring: Centring) -> Any:
        if centring.factors is None:
            return moves - centring.shift
        moves, (up, down) = self._cut(x, moves - centring.shift), centring.factors
        return moves.clip(min=0) * up + moves.clip(max=0) * down

    @property
    def _natural_ends(self) -> list[AnyArray | None]:
        ends = zip((self.low, self.high), self.faces, strict=True)
        return [end if face in ("open", "constrain") else None for end, face in ends]

    def _cut(self, x: AnyArray, moves: AnyArray) -> Any:
        low, high = cast(Any, self._natural_ends)
        return (x + moves).clip(low, high) - x

    def _stop(self, x: Array, kinds: tuple[str, ...]) -> Array:
        for face, end, side in zip(self.faces, (self.low, self.high), (-1, 1), strict=True):
            if end is not None and face in kinds:
                x = jnp.where(side * (x - end) > 0, end, x)
        return x

    def _wrap(self, x: Array, periods: int) -> Array:
        assert self.low is not None
        assert self.high is not None
        width = periods * (self.high - self.low)
        return x - width * jnp.floor((x - self.low) / width)


class Region(Record):
    """A product of intervals. The user's functions are only evaluated inside it."""

    intervals: tuple[Interval, ...]

    @staticmethod
    def of(box: Box, bounds: np.ndarray | None = None) -> "Region":
        """Build the region within `bounds`, the lowest and highest states, of shape (2, n).

        By default, the only bounds are the boundaries of `box` that are not open.
        """
        low, high = (
            [floats(x) if np.isfinite(x) and i in box._moving else None for i, x in enumerate(ends)]
            for ends in (box._bounds if bounds is None else bounds)
        )
        return Region(tuple(map(Interval, low, high, box.boundary)))

    @property
    def has_ends(self) -> bool:
        return any(axis.has_ends for axis in self.intervals)

    def clip(self, s: State) -> State:
        return self._each(Interval.clip, s)

    def carry(self, s: State) -> State:
        return self._each(Interval.carry, s)

    def confine(self, s: State) -> State:
        return self._each(Interval.confine, s)

    def passed(self, s: State) -> State:
        return self._each(Interval.passed, s)

    def fold(self, s: State) -> State:
        return self._each(Interval.fold, s)

    def _each(self, rule: Callable[[Interval, Array], Array], s: State) -> State:
        if all(axis.low is None and axis.high is None for axis in self.intervals):
            return s  # With a hundred states, taking them apart would be most of the work.
        return jnp.stack([rule(axis, s[i]) for i, axis in enumerate(self.intervals)])

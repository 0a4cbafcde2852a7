"""Absorbing boundaries, monitored in continuous time.

The other stages extend u past such a boundary by odd reflection, so u on the boundary drifts away
from the exit value. This stage ends each sub-step, and corrects for that gap by Duhamel's
principle. A gap that lasts the whole sub-step is weighted by the chance of reaching the boundary. A
gap that grows during it is weighted by the mean fraction of the sub-step that is left after the
first passage. Fixing the boundary value in each stage instead would give only order 1.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._arrays import AnyArray, Record, floats, formula
from .._batching import map_product
from .._problem.model import Model
from .._problem.sets import Face
from .._sde.flows import Scalar
from .._sde.passage import first_passage
from .._spaces.axis import Axis
from .feet import ByAction


class Approach(Record):
    """A function of one point: `first_passage`, then the exit value at both ends of a sub-step."""

    model: Model
    face: Face
    t: Scalar
    duration: Scalar

    def __call__(self, a: Array, *state: Scalar) -> Array:
        model, (axis, side, place) = self.model, self.face
        inward = 1 - 2 * side
        assert model.exit_value is not None
        s = jnp.stack(state).at[axis].set(place)
        point = self.t + self.duration / 2, s, a
        drift, variance = model.drift(*point)[axis], (model.diffusion(*point)[axis] ** 2).sum()
        distance = inward * (state[axis] - place)
        odds = first_passage(distance, inward * drift * self.duration, variance * self.duration)
        odds = odds if model.can_flow(axis) else (0 * distance, 0 * distance)
        return jnp.stack(
            [*odds, *(model.exit_value(t, s) for t in (self.t, self.t + self.duration))]
        )


class Exit(Record):
    reached: ByAction
    left: ByAction
    value_at_start: ByAction
    value_at_end: ByAction
    face: Face

    def pull(self, before: ByAction, after: ByAction) -> ByAction:
        """Return the correction to u, given u on the boundary before and after the other stages."""
        gap = self.value_at_end - before
        return self.reached * gap + self.left * (self.value_at_start - after - gap)


class Exits(Record):
    exits: tuple[Exit, ...]

    @staticmethod
    def of(
        model: Model, axes: tuple[Axis, ...], actions: AnyArray, t: Any, duration: float
    ) -> "Exits":
        part, exits = model.exit_part, []
        for face in model.exits:
            spans = {face.axis, *part.reads}
            starts = [axis.nodes if i in spans else axis.nodes[:1] for i, axis in enumerate(axes)]
            approach = Approach(model, face, floats(t), floats(duration))
            approaches = map_product(
                approach, [actions if part.reads_action else actions[:1], *starts]
            )
            start, end = (_on_face(approaches[:1, ..., k], face, len(axes)) for k in (2, 3))
            exits.append(Exit(approaches[..., 0], approaches[..., 1], start, end, face))
        return Exits(tuple(exits))

    @formula
    def __call__(self, before: ByAction, after: ByAction) -> ByAction:
        """Correct `after` for the exits. It is the result of the other stages on `before`."""
        for exit in self.exits:
            n = exit.reached.ndim - 1
            on_face = (_on_face(u, exit.face, n) for u in (before, after))
            after = after + exit.pull(*on_face)
        return after


def _on_face(u: ByAction, face: Face, n: int) -> ByAction:
    end = slice(-1, None) if face.side else slice(1)
    return u[..., end, *[slice(None)] * (n - 1 - face.axis)]

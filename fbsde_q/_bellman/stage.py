"""One stage of the splitting: u -> reward + discount * E u(foot of one characteristic)."""

from collections.abc import Callable

import equinox as eqx

from .._arrays import Record, formula
from .._devices import Layout
from .._spaces.axis import Axis
from .._spaces.basis import Basis
from .._spaces.grid import TensorGrid
from .expectation import Banded, Gather, Scattered, is_banded
from .feet import ByAction, Feet


class Stage(Record):
    expect: Callable[[ByAction], ByAction]
    reward: ByAction | None
    loss: ByAction | None
    layout: Layout = eqx.field(static=True)
    n: int = eqx.field(static=True)

    @staticmethod
    @formula
    def of(feet: Feet, space: TensorGrid | Basis) -> "Stage":
        is_grid = isinstance(space, TensorGrid)
        expect = grid_expectation(feet, space.axes) if is_grid else Scattered.of(feet, space)  # type: ignore[union-attr, arg-type]
        return Stage(expect, feet.reward, feet.loss, feet.layout, len(space.shape))

    @formula
    def __call__(self, u: ByAction) -> ByAction:
        mean = self.layout.split(self.expect(u), -self.n)
        if self.reward is None or self.loss is None:
            return mean
        return mean + (self.reward - self.loss * mean)


def grid_expectation(feet: Feet, axes: tuple[Axis, ...]) -> Callable[[ByAction], ByAction]:
    """Build the expectation as a matrix product if that is faster, and otherwise as a gather."""
    gather = Gather.of(feet, axes)
    is_product = is_banded(feet.part, [axis.size for axis in axes], feet.quadrature)
    return Banded.of(gather) if is_product else gather

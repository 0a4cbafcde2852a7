"""What the sweep and the solution ask of a representation."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray


class Space(Protocol):
    """A space of functions of the state, with its encoder E_M and its decoder D_M (section 2.3).

    A sweep holds values at the nodes. A table holds what is `kept` of them.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def kept_shape(self) -> tuple[int, ...]: ...

    @property
    def nodes(self) -> tuple[AnyArray, ...]:
        """The coordinates on each state axis."""

    @property
    def points(self) -> Float[AnyArray, "count n"]:
        """Every node, in the order of `shape`."""

    @property
    def inside(self) -> Float[np.ndarray, "count n"]:
        """The nodes in the user's box."""

    def starts(self, spans: tuple[int, ...]) -> tuple[list[AnyArray], list[AnyArray]]:
        """For a flow that differs along `spans`: factors whose product is its starts; and each
        coordinate of those, shaped to broadcast."""

    def encode(self, function: Callable[[Array], Array]) -> Float[AnyArray, "*shape"]:
        """E_M: the values of `function` at the nodes."""

    def kept(
        self, values: Float[AnyArray, "*shape actions"]
    ) -> Float[AnyArray, "*kept actions"]: ...

    def cropped(self) -> "Space":
        """The space that decodes what is kept."""

    def decode(
        self,
        kept: AnyArray,
        rows: Int[AnyArray, "b w"],
        s: Float[AnyArray, "b n"],
        slope: int | None = None,
    ) -> Float[AnyArray, "b w actions"]:
        """D_M of some rows of a table or, given an axis as `slope`, its derivative."""

    def wrapped(self, s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b n"]:
        """Where the user's functions are read for `s`."""

    def heights(self, kept: AnyArray) -> Any:
        """The entries of a table that have about the size of its function."""

    def largest(self, kept: Float[np.ndarray, "... actions"]) -> float:
        """About the sup norm, over the box, of what that decodes to."""

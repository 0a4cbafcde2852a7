"""The interface that the backward sweep and the solution need from a representation."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray


class Space(Protocol):
    """A space of functions of the state, with the encoder E_M and the decoder D_M.

    See section 2.3 of the paper. A sweep works on values at the nodes. A solution's table stores
    what `kept` makes of them: the values in and beside the box, or the coefficients in a basis.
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
        """Return the starting points of a flow that changes or depends on the axes `spans`.

        The first list has factors whose Cartesian product is the set of points. The second has each
        coordinate of the points, shaped to broadcast.
        """

    def encode(self, function: Callable[[Array], Array]) -> Float[AnyArray, "*shape"]:
        """Apply E_M: return the values of `function` at the nodes."""

    def kept(
        self, values: Float[AnyArray, "*shape actions"]
    ) -> Float[AnyArray, "*kept actions"]: ...

    def cropped(self) -> "Space":
        """Return the space that decodes the result of `kept`."""

    def decode(
        self,
        kept: AnyArray,
        rows: Int[AnyArray, "b w"],
        s: Float[AnyArray, "b n"],
        slope: int | None = None,
    ) -> Float[AnyArray, "b w actions"]:
        """Apply D_M to some `rows` of a table at `s`, or differentiate along the axis `slope`."""

    def wrapped(self, s: Float[AnyArray, "b n"]) -> Float[AnyArray, "b n"]:
        """Return the states at which to evaluate the user's functions for a query at `s`."""

    def heights(self, kept: AnyArray) -> Any:
        """Return the entries of a table whose magnitude is about that of the function."""

    def largest(self, kept: Float[np.ndarray, "... actions"]) -> float:
        """Estimate the sup norm, over the box, of the function that `kept` represents."""

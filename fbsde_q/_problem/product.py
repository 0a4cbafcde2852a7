"""Sets with discrete and continuous axes side by side."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, floats, on_host
from .errors import ProblemError
from .sets import Box, Discrete

Part = Box | Discrete

_MOST_MEMBERS = 10**6


class Product(Box):
    """The Cartesian product of `parts`, each a `Box` or a `Discrete` set.

    As a `Box` it is their bounding box, in which a discrete axis has the boundary `"discrete"`. A
    grid on it has a node at each distinct value of each discrete axis. If that gives more nodes
    than a `Discrete` part has members, each extra node is a copy of the nearest member.
    """

    parts: tuple[Part, ...] = eqx.field(static=True)

    def __init__(self, parts: Sequence[Part], letter: str) -> None:
        self.parts = tuple(parts)
        self._low, self._high = (tuple(x) for x in np.hstack([*map(_hull, parts)]).tolist())
        faces = (x.boundary if isinstance(x, Box) else [("discrete",) * 2] * x.dim for x in parts)
        self.boundary, self.names = tuple(itertools.chain(*faces)), _joined_names(parts, letter)

    @property
    def _shape(self) -> tuple[Any, ...]:
        return tuple(part._shape for part in self.parts)

    @property
    def _levels(self) -> list[np.ndarray | None]:
        return [x for part in self.parts for x in _levels_of(part)]

    @property
    def _spans(self) -> list[tuple[Part, slice]]:
        """Each part, and its axes."""
        ends = np.cumsum([0, *(part.dim for part in self.parts)]).tolist()
        return list(
            zip(self.parts, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )

    @property
    def _box(self) -> Box:
        """The continuous axes alone."""
        box = _joined([part for part in self.parts if isinstance(part, Box)], "")
        return box._in_units(self._sizes[[*self._moving]])

    @property
    def _members(self) -> Float[np.ndarray, "count discrete"]:
        """All combinations of the members of the `Discrete` parts."""
        return _combinations([x for x in self.parts if isinstance(x, Discrete)])

    @property
    def _has_copies(self) -> bool:
        nodes = math.prod(len(x) for x in self._levels if x is not None)
        return nodes > math.prod(len({*x._values}) for x in self.parts if isinstance(x, Discrete))

    def _at(self, unit: np.ndarray, reach: float = 10.0) -> np.ndarray:
        def pick(part: Part, axes: slice) -> np.ndarray:
            if isinstance(part, Box):
                return part._in_units(self._sizes[axes])._at(unit[..., axes], reach)
            members = np.unique(part.values, axis=0)
            return members.take((unit[..., axes.start] * len(members)).astype(int), 0, mode="clip")

        return np.concatenate([*itertools.starmap(pick, self._spans)], -1)

    def _snapped(self, s: Float[AnyArray, "... n"]) -> Any:
        xp: Any = np if on_host(s) else jnp

        def nearest(part: Part, x: AnyArray) -> AnyArray:
            if isinstance(part, Box):
                return x
            members = xp.asarray(np.unique(part.values, axis=0), x.dtype)
            if part.dim == 1:
                return members[xp.searchsorted((members[1:, 0] + members[:-1, 0]) / 2, x[..., 0])]
            return members[abs(x[..., None, :] - members).sum(axis=-1).argmin(axis=-1)]

        return xp.concatenate([nearest(part, s[..., axes]) for part, axes in self._spans], -1)

    def _padded(self, low: np.ndarray, high: np.ndarray) -> "Product":
        parts = [x._padded(low[k], high[k]) if isinstance(x, Box) else x for x, k in self._spans]
        return Product(parts, "s")

    def __repr__(self) -> str:
        return repr(self.parts[0] if len(self.parts) == 1 else list(self.parts))


def product_of(field: str, given: Any) -> Part:
    """Combine a set, or a list of sets, into one set.

    The result is a `Product` if it has both continuous and discrete axes, or any discrete states.
    """
    parts = given if isinstance(given, list | tuple) else [given]
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise ProblemError(
            f"{field} must be a Box(low, high), a Discrete(list), or a list of them; got {given!r}."
        )
    parts = [x for part in parts for x in (part.parts if isinstance(part, Product) else [part])]
    listed, letter = [x for x in parts if isinstance(x, Discrete)], field[0]
    if (count := math.prod(len(x._values) for x in listed)) > _MOST_MEMBERS and len(parts) > 1:
        raise ProblemError(
            f"The discrete {field} have {count:.3g} combinations, and the limit is "
            f"{_MOST_MEMBERS:.0e}."
        )
    if not listed:
        return _joined(parts, letter)
    if field == "states" or len(listed) < len(parts):  # A grid on the states needs a bounding box.
        for levels in (x for part in listed for x in _levels_of(part) if x is not None):
            if len(np.unique(floats(levels))) < len(levels):
                raise ProblemError(f"Some Discrete {field} differ only by rounding; got {given!r}.")
        return Product(parts, letter)
    names = _joined_names(parts, letter)
    return listed[0] if len(parts) == 1 else Discrete(_combinations(listed), names=names)


def _joined(boxes: Sequence[Any], letter: str) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    faces = [pair for box in boxes for pair in box.boundary]
    low, high = np.hstack([*map(_hull, boxes)])
    return Box(low, high, faces, names=_joined_names(boxes, letter))


def _joined_names(parts: Sequence[Part], letter: str) -> tuple[str, ...] | None:
    given = [name for part in parts for name in part.names or [None] * part.dim]
    names = tuple(name or f"{letter}{i}" for i, name in enumerate(given))
    if len({*names}) < len(names):
        raise ProblemError(f"names must be distinct, one an axis; got {names!r}.")
    return names if any(given) else None


def _combinations(parts: Sequence[Discrete]) -> np.ndarray:
    return np.array([sum(x, ()) for x in itertools.product(*(part._values for part in parts))])


@functools.lru_cache(maxsize=256)
def _levels_of(part: Part) -> tuple[np.ndarray | None, ...]:
    """Return the distinct values of each discrete axis, and None for each continuous axis.

    An axis with one value gets a second, because a grid needs at least one cell.
    """
    if isinstance(part, Box):
        return (None,) * part.dim
    levels = map(np.unique, part.values.T)
    return tuple(x if len(x) > 1 else np.append(x, x + 1 + abs(x)) for x in levels)


def _hull(part: Part) -> Float[np.ndarray, "2 dim"]:
    if isinstance(part, Box):
        return np.array([part.low, part.high])
    return np.transpose([x[[0, -1]] for x in _levels_of(part) if x is not None])

"""A set of actions as arrays, so that other bounds or other values reuse the compiled code."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.stats import qmc

from .._arrays import AnyArray, Record, concatenate, stack, take
from .product import Product
from .sets import Box, Discrete

MOST_BLOCKS = 256
# An infinite end of a box of actions is replaced by this many of its units.
LARGEST_ACTION = 1e8
# The number of points per axis in the first block of a scan, by the number of continuous axes.
_FIRST_BLOCK = {1: 9, 2: 5, 3: 3}
_MOST_LISTED_EXAMPLES, _BOX_EXAMPLES = 17, 9


class Choices(Record):
    """The product of a box and a finite set. Either may have no axes."""

    ends: Float[AnyArray, "2 continuous"]
    units: Float[AnyArray, " continuous"]  # The typical size of each action.
    # Trial points in equal batches: a uniform grid that includes the corners, then Sobol points.
    blocks: Float[AnyArray, "blocks continuous tries"]
    members: Float[AnyArray, "count discrete"]
    examples: Float[AnyArray, "few m"]  # A few actions that span the set.
    moving: tuple[int, ...] = eqx.field(static=True)  # The continuous axes.
    is_bounded: bool = eqx.field(static=True)
    # The bounds or values of each part of the user's set, then its boundary and names, for saving.
    numbers: tuple[AnyArray, ...]
    labels: tuple[tuple[Any, Any], ...] = eqx.field(static=True)
    pieces: Float[AnyArray, "count 2 continuous"] | None = None  # The box, if it is cut up.

    @staticmethod
    def of(given: Box | Discrete) -> "Choices":
        parts = given.parts if isinstance(given, Product) else (given,)
        numbers = tuple(
            np.array([x.low, x.high]) if isinstance(x, Box) else x.values for x in parts
        )
        labels = tuple((x.boundary if isinstance(x, Box) else None, x.names) for x in parts)
        if isinstance(given, Discrete):
            (members,), moving = numbers, tuple[int, ...]()
            ends, units, blocks = np.zeros((2, 0)), np.zeros(0), np.zeros((1, 0, 1))
            picked = np.linspace(0, len(members) - 1, _MOST_LISTED_EXAMPLES).round().astype(int)
            examples = members[np.unique(picked)]
        else:
            box = given._box if isinstance(given, Product) else given
            members = given._members if isinstance(given, Product) else np.zeros((1, 0))
            ends, units = ends_of(box), box._sizes
            blocks, moving = box._at(_unit_blocks(box.dim), LARGEST_ACTION), given._moving
            examples = given._at(np.outer(np.linspace(0, 1, _BOX_EXAMPLES), np.ones(given.dim)))
            blocks = blocks.swapaxes(1, 2)
        arrays = ends, units, blocks, members, examples
        return Choices(*arrays, moving, given._is_bounded, numbers, labels)

    def including(self, candidates: AnyArray | None, pieces: AnyArray | None) -> "Choices":
        """Put blocks of `candidates` after the first block of the scan, and cut the box up."""
        blocks = self.blocks
        if candidates is not None:
            inside = candidates.clip(*self.ends[..., None])
            blocks = concatenate([blocks[:1], inside, blocks[1 : -len(candidates)]])
        pieces = None if pieces is None else pieces.clip(*self.ends)
        return dataclasses.replace(self, blocks=blocks, pieces=pieces)

    def given(self) -> Box | Discrete:
        """Rebuild the user's set, on the host."""
        parts = [
            Discrete(x, names=names) if faces is None else Box(x[0], x[1], list(faces), names=names)
            for x, (faces, names) in zip(map(np.asarray, self.numbers), self.labels, strict=True)
        ]
        return parts[0] if len(parts) == 1 else Product(parts, "c")

    @property
    def dim(self) -> int:
        return len(self.moving) + self.members.shape[1]

    @property
    def is_box(self) -> bool:
        return len(self.moving) == self.dim

    @property
    def is_single(self) -> bool:
        """Tell whether there is nothing to choose."""
        return not self.moving and len(self.members) == 1

    def within(self, ends: Float[AnyArray, "2 continuous"]) -> "Choices":
        """Return the continuous axes alone, in one piece of the box."""
        alone: dict[str, Any] = {"members": self.members[:1, :0], "pieces": None}
        blocks, moving = self.blocks.clip(*ends[..., None]), tuple(range(len(self.moving)))
        return dataclasses.replace(self, ends=ends, blocks=blocks, moving=moving, **alone)

    def block(self, k: Any) -> Float[AnyArray, "m tries"]:
        """Return the k-th batch of trial actions: each discrete member with each point of a block.

        The blocks repeat cyclically, so `k` may exceed their number.
        """
        if not self.moving:
            return self.members.T
        points = take(self.blocks, k % len(self.blocks))
        if self.is_box:
            return points
        return self.joined(points[:, None], self.members.T[..., None]).reshape(self.dim, -1)

    def joined(self, moving: AnyArray, member: AnyArray) -> Any:
        """Merge continuous and discrete coordinates into actions, along the first array axis."""
        order = np.argsort([*self.moving, *sorted({*range(self.dim)} - {*self.moving})])
        rows = [*moving, *member]
        return stack([rows[k] for k in order])


def ends_of(box: Box) -> Float[np.ndarray, "2 m"]:
    """Return the corners of a box of actions. An infinite end is `LARGEST_ACTION` units away."""
    return box._at(np.outer([0, 1], np.ones(box.dim)), LARGEST_ACTION)


@functools.cache
def _unit_blocks(m: int) -> Float[np.ndarray, "blocks tries m"]:
    side = _FIRST_BLOCK.get(m)
    if side is None:  # Finite differences refuse so many axes.
        return np.zeros((0, 0, m))
    even = np.indices((side,) * m).reshape(m, -1).T / (side - 1)
    unit = np.vstack([even, qmc.Sobol(m, seed=0).random(2**13)])[: MOST_BLOCKS * len(even)]
    return unit.reshape(MOST_BLOCKS, -1, m)

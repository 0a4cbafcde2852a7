"""Axis-aligned slices through the box of states, with named axes."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from .._problem.errors import ProblemError, not_one_of, whole_number
from .._problem.product import Product
from .._problem.sets import Box, Discrete
from .._spaces.path_sample import PathSample

# A `Solution`. That class imports the views, so it cannot be imported here.
Solved = Any
Along = int | str | Sequence[int | str] | None
At = Mapping[int | str, float] | Sequence[float] | None


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        raise ImportError(
            f"This needs {name}. Run `pip install {name}`, or install fbsde-q[{extra}]."
        ) from error


def names_of(space: Box | Discrete, letter: str) -> tuple[str, ...]:
    return space.names or tuple(letter + f"{i}" * (space.dim > 1) for i in range(space.dim))


def index_of(field: str, given: Any, names: tuple[str, ...]) -> int:
    if not isinstance(given, str):
        return whole_number(field, given, 0, len(names) - 1)
    if given not in names:
        raise ProblemError(not_one_of(field, given, names))
    return names.index(given)


def covered_times(solution: Solved) -> np.ndarray:
    return np.array(solution.plan._mesh.time_grid.listed or solution.times)


@dataclasses.dataclass(frozen=True)
class Slice:
    box: Box
    axes: tuple[int, ...]
    through: Float[np.ndarray, " n"]

    @staticmethod
    def of(solution: Solved, along: Along, at: At, most: int) -> "Slice":
        """Build a slice along at most `most` axes, from the user's `along` and `at`.

        By default it runs along the first axes that `at` does not name, preferring continuous ones.
        It passes through the centre of the box, or through the start of a mesh-free solution.
        """
        box, space = solution.plan._mesh.states, solution.plan._mesh.space
        centre = (box.low + box.high) / 2
        through = np.array(space.start if isinstance(space, PathSample) else box._snapped(centre))
        names, fixed = names_of(box, "s"), {}
        try:
            if isinstance(at, Mapping):
                fixed = {index_of("A key of at", name, names): x for name, x in at.items()}
                through[list(fixed)] = list(fixed.values())
            elif at is not None:
                through = np.reshape(np.asarray(at, float), box.dim)
        except ProblemError:
            raise
        except (TypeError, ValueError):
            raise ProblemError(
                f"at must be one state of {box.dim} numbers, or a dict from axes to numbers; got "
                f"{at!r}."
            ) from None
        if along is None:
            free = sorted(
                (i for i in range(box.dim) if i not in fixed), key=lambda i: i not in box._moving
            )
            axes = sorted(free[:most])
        else:
            axes = [index_of("along", x, names) for x in np.ravel(np.array(along, object))]
        if not 1 <= len({*axes}) == len(axes) <= most or fixed.keys() & axes:
            raise ProblemError(f"along must be 1 to {most} distinct axes that at leaves free.")
        return Slice(box, tuple(axes), through)

    @property
    def names(self) -> list[str]:
        return [names_of(self.box, "s")[i] for i in self.axes]

    @property
    def fixed(self) -> dict[str, float]:
        pairs = enumerate(zip(names_of(self.box, "s"), self.through.tolist(), strict=True))
        return {name: x for i, (name, x) in pairs if i not in self.axes}

    def lines(self, counts: int | Sequence[int]) -> list[np.ndarray]:
        pairs = zip(self.axes, np.resize(counts, len(self.axes)), strict=True)
        lines = [np.linspace(self.box.low[i], self.box.high[i], count) for i, count in pairs]
        return [
            x if i in self.box._moving else _values(self.box, i)
            for i, x in zip(self.axes, lines, strict=True)
        ]

    @property
    def is_discrete(self) -> list[bool]:
        return [i not in self.box._moving for i in self.axes]

    def states(self, lines: Sequence[np.ndarray]) -> Float[np.ndarray, "*lines n"]:
        s = np.tile(self.through, (*map(len, lines), 1))
        s[..., self.axes] = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1)
        return s


def _values(box: Box, i: int) -> np.ndarray:
    """Return the sorted values of the discrete axis `i`."""
    assert isinstance(box, Product)
    return np.unique(box._members[:, i - sum(k < i for k in box._moving)])


def at_members(query: Any, box: Box, s: np.ndarray, *more: Any, t: Any) -> np.ndarray:
    """Evaluate `query` at `s`, with NaN at combinations of discrete values outside the set."""
    nearest = box._snapped(s)
    answers, is_member = np.asarray(query(t, nearest, *more)), np.isclose(nearest, s).all(axis=-1)
    if is_member.all():
        return answers
    return np.where(
        is_member.reshape(is_member.shape + (1,) * (answers.ndim - is_member.ndim)), answers, np.nan
    )

"""Sets of states and of actions."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from .._arrays import AnyArray, Record, stack
from .errors import ProblemError, names_its_keywords, not_one_of, show

_FACES = ("open", "reflect", "absorb", "periodic", "constrain")
_MOST_SHOWN = 16
# Times and boundaries are matched to within float32 rounding, whatever the working precision.
SLACK = 4 * float(np.finfo(np.float32).eps)


class Face(NamedTuple):
    axis: int
    side: int  # 0 for the lower boundary, 1 for the upper one.
    place: float  # The boundary's coordinate, which compiled code takes as an argument.


def _flattened(face: Face) -> tuple[list[Any], tuple[int, int]]:
    # Equinox would treat a Python float as static, and compile again for each value.
    place = np.float64(face.place) if type(face.place) is float else face.place
    return [place], (face.axis, face.side)


jax.tree_util.register_pytree_node(Face, _flattened, lambda static, leaves: Face(*static, *leaves))


class Bounds(Record):
    """A box of states whose ends are data, so that other ends reuse the compiled code."""

    ends: Float[AnyArray, "2 n"]
    boundary: tuple[tuple[str, str], ...] = eqx.field(static=True)

    @staticmethod
    def of(box: "Box") -> "Bounds":
        return Bounds(np.array([box.low, box.high]), box.boundary)

    @property
    def is_constrained(self) -> bool:
        return any("constrain" in faces for faces in self.boundary)

    def keeps(self, s: Any) -> Any:
        """Tell whether points of shape (..., n) lie within every `"constrain"` boundary."""
        slack = SLACK * stack([abs(x) for x in self.ends]).max(axis=0)
        below, above = np.where(np.transpose(self.boundary) == "constrain", 0, np.inf)
        low, high = self.ends[0] - slack - below, self.ends[1] + slack + above
        return ((low <= s) & (s <= high)).all(axis=-1)


class Box(eqx.Module):
    """The points between `low` and `high`, with a boundary condition at each end of each axis.

    `boundary` is one word for all axes, or a list with one entry per axis. An entry is a word, or
    a `(lower, upper)` pair of words:

    - `"open"`: answers are wanted inside the box, but the state may leave the box.
    - `"reflect"`: the process reflects, in continuous time.
    - `"absorb"`: the process ends when it first hits the boundary, and `exit_value` is paid.
    - `"periodic"`: the process wraps around.
    - `"constrain"`: only actions that keep the process inside are allowed.

    A box of actions may have infinite ends if `delta=None`. `names` has one string per axis, and
    labels plots and datasets.
    """

    _low: tuple[float, ...] = eqx.field(static=True)
    _high: tuple[float, ...] = eqx.field(static=True)
    boundary: tuple[tuple[str, str], ...] = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)
    # The typical size of each action, which an infinite end does not show. None stands for ones.
    _units: tuple[float, ...] | None = eqx.field(static=True, default=None, kw_only=True)

    @names_its_keywords
    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        boundary: str | Sequence[Any] = "open",
        *,
        names: str | Sequence[str] | None = None,
    ) -> None:
        low, high = np.atleast_1d(finite("Box low", low, -np.inf), finite("Box high", high, np.inf))
        if low.ndim != 1 or low.shape != high.shape or low.size == 0:
            raise ProblemError(
                "Box low and high must be flat lists of equal length, with a number an axis; "
                f"got shapes {low.shape} and {high.shape}."
            )
        if np.any(low >= high):
            raise ProblemError(
                f"Box low must be below high on every axis; got low={show(low)}, high={show(high)}."
            )
        self._low, self._high = tuple(low.tolist()), tuple(high.tolist())
        self.boundary, self.names = _faces(boundary, low.size), _names(names, low.size)
        self._units = None  # Left unset, it would make this box differ from a stored copy.

    @property
    def low(self) -> np.ndarray:
        return np.array(self._low)

    @property
    def high(self) -> np.ndarray:
        return np.array(self._high)

    @property
    def dim(self) -> int:
        return len(self._low)

    @property
    def _shape(self) -> tuple[Any, ...]:
        """Everything that defines the box except its names, for comparisons."""
        return self._low, self._high, self.boundary

    @property
    def _bounds(self) -> np.ndarray:
        """The lowest and highest states that the boundaries allow, with shape (2, n)."""
        is_open = np.array(self.boundary).T == "open"
        return np.where(is_open, [[-np.inf], [np.inf]], [self.low, self.high])

    @property
    def _exits(self) -> list[Face]:
        """The absorbing boundaries."""
        faces = np.argwhere(np.array(self.boundary) == "absorb").tolist()
        return [Face(axis, side, (self._low, self._high)[side][axis]) for axis, side in faces]

    @property
    def _moving(self) -> tuple[int, ...]:
        """The continuous axes."""
        return tuple(i for i, faces in enumerate(self.boundary) if "discrete" not in faces)

    @property
    def _levels(self) -> list[np.ndarray | None]:
        """The sorted values of each discrete axis, and None for each continuous axis."""
        return [None] * self.dim

    @property
    def _is_constrained(self) -> bool:
        return Bounds.of(self).is_constrained

    def _keeps(self, s: Any) -> Any:
        """Tell whether points of shape (..., n) lie within every `"constrain"` boundary."""
        return Bounds.of(self).keeps(s)

    def _snapped(self, s: Any) -> Any:
        """Round the discrete coordinates of points to the nearest member. A `Box` has none."""
        return s

    def _padded(self, low: np.ndarray, high: np.ndarray) -> "Box":
        """Return the extended domain: the box with its open boundaries moved to `low`, `high`."""
        low, high = np.where(np.isinf(self._bounds), [low, high], [self.low, self.high])
        return Box(low, high, list(self.boundary), names=self.names)

    @property
    def _sizes(self) -> np.ndarray:
        return np.array(self._units or np.ones(self.dim))

    def _in_units(self, sizes: Any) -> Self:
        units, box = tuple(np.broadcast_to(sizes, self.dim).tolist()), copy.copy(self)
        object.__setattr__(box, "_units", None if {*units} == {1} else units)
        return box

    def _draw(self, rng: np.random.Generator, count: int, on_faces: float = 0.0) -> np.ndarray:
        """Draw uniform points, and put each coordinate on a boundary with chance `on_faces`."""
        unit = rng.random((count, self.dim))
        unit = np.where(rng.random(unit.shape) < on_faces, unit.round(), unit)
        return self._at(unit)

    def _at(self, unit: np.ndarray, reach: float = 10.0) -> np.ndarray:
        """Map points of the unit cube onto the box.

        An infinite end is replaced by one at the distance of `reach` units, and the spacing of the
        points grows geometrically toward it.
        """
        has_low, has_high = np.isfinite([self.low, self.high])
        low, high = np.where(has_low, self.low, 0), np.where(has_high, self.high, 0)
        if self._is_bounded:
            return low * (1 - unit) + high * unit
        share = np.where(has_low, unit, np.where(has_high, unit - 1, 2 * unit - 1))
        far = low + high + self._sizes * 1e-2 * np.sinh(share * np.arcsinh(reach / 1e-2))
        return np.where(has_low & has_high, low * (1 - unit) + high * unit, far)

    @property
    def _is_bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def __repr__(self) -> str:
        words = [low if low == high else (low, high) for low, high in self.boundary]
        boundary = "" if set(words) == {"open"} else f", boundary={words}"
        return f"Box({show(self.low)}, {show(self.high)}{boundary})"


class Discrete(eqx.Module):
    """A finite set of states or actions: a list of vectors, or a flat list of scalars.

    `names`, a string for each entry of a vector, labels plots and datasets.
    """

    _values: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, values: ArrayLike, *, names: str | Sequence[str] | None = None) -> None:
        rows = np.atleast_1d(finite("Discrete values", values))
        if rows.size == 0 or rows.ndim > 2:
            raise ProblemError(
                "Discrete values must be a list of one or more actions or states, each a number or "
                f"a vector; got shape {rows.shape}."
            )
        self._values = tuple(map(tuple, rows.reshape(len(rows), -1).tolist()))
        self.names = _names(names, self.dim)

    @property
    def values(self) -> np.ndarray:
        return np.array(self._values)

    @property
    def dim(self) -> int:
        return len(self._values[0])

    @property
    def _shape(self) -> tuple[Any, ...]:
        """Everything that defines the set except its names, for comparisons."""
        return self._values

    _is_bounded: ClassVar[bool] = True

    def _draw(self, rng: np.random.Generator, count: int, on_faces: float = 0.0) -> np.ndarray:
        return rng.choice(self.values, count)

    def __repr__(self) -> str:
        shown = [
            *map(show, self._values[:_MOST_SHOWN]),
            *["..."] * (len(self._values) > _MOST_SHOWN),
        ]
        return f"Discrete([{', '.join(shown)}])"


def finite(field: str, values: Any, or_end: float = 0.0) -> np.ndarray:
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise ProblemError(
            f"{field} must be plain numbers, in rows of equal length; got {values!r}."
        ) from None
    if not np.all(np.isfinite(array) | (array == or_end)):
        raise ProblemError(f"{field} must be finite; got {values!r}.")
    return array


def _names(given: Any, dim: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = np.ravel(np.array(given, dtype=object)).tolist()
    if not all(isinstance(name, str) for name in names) or not len({*names}) == len(names) == dim:
        raise ProblemError(f"names must be {dim} distinct strings, one an axis; got {given!r}.")
    return tuple(map(str, names))


def _faces(boundary: Any, dim: int) -> tuple[tuple[str, str], ...]:
    entries = list(boundary) if isinstance(boundary, list | tuple) else [boundary] * dim
    if dim == 1 and len(entries) == 2 and isinstance(boundary, tuple):
        entries = [boundary]  # With one axis, a bare pair can only mean its two ends.
    if len(entries) != dim:
        raise ProblemError(
            f"boundary has {len(entries)} entries, but the box has {dim} axes. Give one of "
            f"{_FACES} for all axes, or a list with a word or a (low face, high face) pair an axis."
        )
    pairs = [tuple(e) if isinstance(e, list | tuple) else (e, e) for e in entries]
    for pair in pairs:
        if len(pair) != 2:
            raise ProblemError(f"A boundary pair is (low face, high face); got {pair!r}.")
        for face in pair:
            if face not in _FACES:
                raise ProblemError(not_one_of("boundary", face, _FACES))
        if pair.count("periodic") == 1:
            raise ProblemError(f"boundary 'periodic' needs both faces of its axis; got {pair!r}.")
    return tuple((str(low), str(high)) for low, high in pairs)

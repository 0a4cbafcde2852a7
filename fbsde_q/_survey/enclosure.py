"""Run a user's function on intervals, to bound it over whole cells.

Each result is rounded as the function's own arithmetic rounds it. Rounding is monotone, so the
bounds hold for the computed values, to within the last digits of functions like exp.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .._problem.jaxprs import bound, callee, inner_jaxprs, is_key, opened, scan_counts
from .._problem.moves import MOVES, origins
from .._problem.tracing import Traced
from .intervals import ELEMENTWISE, OPTIONS, Interval, Rules, chosen, hull, point, select

# The entries that one run may compute for a cell, where an operation counts for at least
# _OVERHEAD. Past that, sampling the compiled function is far quicker.
_MOST_WORK, _OVERHEAD = 2**15, 16
# The binary operation with which each reduction joins entries.
_JOINS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_EXACT = {"slice", "squeeze", "reshape", "broadcast_in_dim", "concatenate"}  # They round nothing.


class Unbounded(Exception):
    """A function cannot be run on intervals. The argument names the operation at fault."""


def enclosed(
    function: Traced,
    inputs: Sequence[Interval],
    is_relevant: Callable[[Any], Any] = lambda reads: np.False_,
    is_strict: bool = False,
) -> Interval:
    """Bound each entry of the function's result, over each cell of its `inputs`.

    A switch or a steep operation is reported only if `is_relevant` holds for what it reads. With
    `is_strict`, an index that may be out of range counts as a switch, with any result.

    Raises:
        Unbounded: the function has a callback or a rare operation, or is too large.
    """
    if any(map(is_key, function.arrays)):
        raise Unbounded("a random key")
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        operands = [*map(_constant, function.captured), *inputs]
        (enclosure,) = _Run(Rules(is_relevant), is_strict).of(function.code.jaxpr, operands)
    cells = np.broadcast_shapes(*(np.shape(x.low)[-1:] for x in inputs))
    return _shaped(enclosure, function.code.jaxpr.outvars[0].aval.shape, *cells)


def _constant(value: Any) -> Interval:
    if np.iscomplexobj(value):
        raise Unbounded("a complex number")
    return point(np.asarray(value, float)[..., None])


def _shaped(x: Interval, shape: Sequence[int], cells: int | None = None) -> Interval:
    """Broadcast all the fields of `x` to an array's `shape`, followed by the cells."""
    return x.filled((*shape, cells or x.shape[-1]))


@functools.cache
def _kind(dtype: Any) -> type:
    for kind in (np.floating, np.integer, bool):
        if jax.dtypes.issubdtype(dtype, kind):
            return kind
    raise Unbounded(str(dtype))


def _stored(x: Interval, like: Any) -> Interval:
    """Round a result to its type. An entry that is constant on a cell is not rough there."""
    low, high = x.low, x.high
    if _kind(like.dtype) is np.floating and like.dtype.itemsize < 8:
        low, high = (np.asarray(y, like.dtype).astype(float) for y in (low, high))
    width = np.fmax(high - low, 0)
    return Interval(low, high, x.reads, x.switches & (low < high), np.fmin(x.swing, width))


def _is_known(x: Interval) -> bool:
    return np.shape(x.low)[-1:] in ((), (1,)) and not (np.any(x.reads) or np.any(x.low < x.high))


def _joined(parts: Sequence[Interval], join: Any = np.concatenate) -> Interval:
    """Join shaped arrays along their first axis."""
    cells = max(x.low.shape[-1] for x in parts)
    parts = [_shaped(x, x.low.shape[:-1], cells) for x in parts]
    return Interval(*map(join, zip(*parts, strict=True)))


@functools.lru_cache(maxsize=256)  # A search runs one program many times.
def _fixed_origins(equation: Any) -> list[np.ndarray] | None:
    """Return the `origins` of a move that takes no index."""
    return origins(equation, [None] * len(equation.invars))


def _moved(operands: Sequence[Interval], taken: list[np.ndarray]) -> list[Interval]:
    """Take entries of shaped `operands` by their `origins`."""
    flat = [Interval(*(y.reshape(-1, y.shape[-1]) for y in x)) for x in operands]
    # An entry that comes from nowhere has the number 0, and so takes the last.
    flat += [] if all(k.all() for k in taken) else [_shaped(point(np.nan), [1])]
    entries = _joined(flat) if len(flat) > 1 else flat[0]
    return [Interval(*(y[k - 1] for y in entries)) for k in taken]


class _Run:
    def __init__(self, rules: Rules, is_strict: bool) -> None:
        self.rules, self.work = rules, 0
        self.stray = Interval(-np.inf, np.inf, switches=np.True_) if is_strict else None

    def of(self, closed: Any, inputs: Sequence[Interval]) -> list[Interval]:
        jaxpr, constants = opened(closed)
        values = [*map(_constant, constants), *inputs]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> Interval:
            return _constant(atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in (x for x in jaxpr.eqns if x.outvars):
            results = self._applied(equation, [*map(read, equation.invars)])
            for var, x in zip(equation.outvars, results, strict=True):
                self._spend(var.aval.size)
                known[var] = x if equation.primitive.name in _EXACT else _stored(x, var.aval)
        return [*map(read, jaxpr.outvars)]

    def _spend(self, entries: int) -> None:
        self.work += max(entries, _OVERHEAD)
        if self.work > _MOST_WORK:
            raise Unbounded("a long program")

    def _applied(self, equation: Any, operands: list[Interval]) -> Sequence[Interval]:
        name, given = equation.primitive.name, equation.params
        if (inner := callee(equation)) is not None:
            return self.of(inner, operands)
        if not all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars):
            raise Unbounded("a mutable array")
        dtype = equation.outvars[0].aval.dtype
        is_integer = _kind(dtype) is np.integer
        if name in ELEMENTWISE and not (is_integer and name in ("and", "or", "xor", "not")):
            options = [given[OPTIONS[name]]] if name in OPTIONS else []
            result = ELEMENTWISE[name](self.rules, *operands, *options)
            return [
                self.rules.stepped(result, np.trunc) if is_integer and name == "div" else result
            ]
        if name == "convert_element_type":
            if dtype == np.bool_:
                return [ELEMENTWISE["ne"](self.rules, operands[0], point(0.0))]
            return [self.rules.stepped(operands[0], np.trunc)] if is_integer else operands
        pairs = zip(operands, equation.invars, strict=True)
        shaped = [_shaped(x, var.aval.shape) for x, var in pairs]
        if name in _STRUCTURED:
            return _STRUCTURED[name](self, equation, *shaped)
        if name.startswith("reduce_") and name[7:] in _JOINS:
            return [self._reduced(_JOINS[name[7:]], shaped[0], given["axes"])]
        if name.startswith("cum") and name[3:] in _JOINS:
            return [self._running(_JOINS[name[3:]], shaped[0], given["axis"], given["reverse"])]
        if MOVES.get(name) == slice(None) and (taken := _fixed_origins(equation)):
            return _moved(shaped, taken)
        pairs = zip(shaped, equation.invars, strict=True)
        values = [x.low[..., 0].astype(y.aval.dtype) if _is_known(x) else None for x, y in pairs]
        if name in MOVES and not inner_jaxprs(equation) and (taken := origins(equation, values)):
            return _moved(shaped[MOVES[name]], taken)
        if equation.effects or any(x is None for x in values):
            raise Unbounded(name)
        return [*map(_constant, bound(equation, values))]

    def _reduced(self, name: str, x: Interval, axes: Sequence[int]) -> Interval:
        rest = [k for i, k in enumerate(x.low.shape) if i not in axes]
        x = x.map(lambda y: np.moveaxis(y, axes, range(len(axes))).reshape(-1, *rest))
        if not len(x.low):
            return point(float(name in ("mul", "and")))
        while (half := len(x.low) // 2) > 0:
            first, second, odd = (x.map(operator.itemgetter(k)) for k in _halves(half))
            x = _joined([ELEMENTWISE[name](self.rules, first, second).map(np.asarray), odd])
        return x.map(operator.itemgetter(0))

    def _running(self, name: str, x: Interval, axis: int, reverse: bool) -> Interval:
        way, join = -1 if reverse else 1, functools.partial(ELEMENTWISE[name], self.rules)
        self._spend(_OVERHEAD * x.low.shape[axis])
        totals = [y.map(np.asarray) for y in itertools.accumulate(_entries(x, axis)[::way], join)]
        return _joined(totals[::way], functools.partial(np.stack, axis=axis))

    def product(self, equation: Any, x: Interval, y: Interval) -> list[Interval]:
        summed, batch = equation.params["dimension_numbers"]

        def spread(z: Interval, side: int) -> Interval:
            free = [i for i in range(z.low.ndim - 1) if i not in (*summed[side], *batch[side])]
            groups = batch[side], free, summed[side]
            sizes = [math.prod(z.low.shape[i] for i in group) for group in groups]
            order = *itertools.chain(*groups), -1
            return z.map(
                lambda w: np.expand_dims(w.transpose(order).reshape(*sizes, w.shape[-1]), 2 - side)
            )

        left, right = spread(x, 0), spread(y, 1)
        self._spend(math.prod(np.broadcast_shapes(left.low.shape[:-1], right.low.shape[:-1])))
        is_square = equation.invars[0] is equation.invars[1] and x.low.ndim == 2
        terms = ELEMENTWISE["mul"](self.rules, left, left if is_square and summed[0] else right)
        total = self._reduced("add", terms.map(np.asarray), [3])
        return [total.map(lambda w: w.reshape(*equation.outvars[0].aval.shape, w.shape[-1]))]

    def index_of_extreme(self, equation: Any, x: Interval) -> list[Interval]:
        self._spend(3 * _OVERHEAD * x.low.shape[equation.params["axes"][0]])
        (best, *others), index = _entries(x, equation.params["axes"][0]), point(0.0)
        beats, join = ("gt", "max") if equation.primitive.name == "argmax" else ("lt", "min")
        for k, other in enumerate(others, 1):
            index = select(ELEMENTWISE[beats](self.rules, other, best), index, point(1.0 * k))
            best = ELEMENTWISE[join](self.rules, best, other)
        return [index]

    def sliced(self, equation: Any, x: Interval, *starts: Interval) -> list[Interval]:
        sizes = equation.params["slice_sizes"]
        room = np.subtract(x.low.shape[:-1], sizes)
        offsets = np.indices(sizes)[..., None]
        return [self._looked_up(x, offsets, dict(enumerate(starts)), room, self.stray)]

    def gathered(self, equation: Any, x: Interval, index: Interval) -> list[Interval]:
        given, shape = equation.params, equation.outvars[0].aval.shape
        numbers = given["dimension_numbers"]
        if numbers.operand_batching_dims:
            raise Unbounded("a batched gather")
        offsets = np.zeros((x.low.ndim - 1, *shape, 1), int)
        kept = [i for i in range(len(offsets)) if i not in numbers.collapsed_slice_dims]
        offsets[kept] = np.indices(shape)[[*numbers.offset_dims], ..., None]
        starts = {
            axis: start.map(lambda y: np.expand_dims(y, numbers.offset_dims))
            for axis, start in zip(numbers.start_index_map, _entries(index, -2), strict=True)
        }
        room = np.subtract(x.low.shape[:-1], given["slice_sizes"])
        modes = {"CLIP": None, "FILL_OR_DROP": point(np.array(given["fill_value"], float))}
        outside = modes.get(given["mode"].name, self.stray)
        return [self._looked_up(x, offsets, starts, room, outside)]

    def _looked_up(
        self, x: Interval, offsets: np.ndarray, starts: dict[int, Interval], room: Any, outside: Any
    ) -> Interval:
        """Read `x` at `offsets` from `starts`, which may be from 0 to `room` along each axis.

        A start that is out of range is clamped, or gives `outside` if that is not None.
        """
        ends = {
            i: [np.fmin(np.fmax(y, 0), room[i]).astype(int) for y in start[:2]]
            for i, start in starts.items()
        }
        open_axes = [i for i, (first, last) in ends.items() if (first != last).any()]

        def at(sides: Sequence[int]) -> Interval:
            side = dict(zip(open_axes, sides, strict=True))
            index = [k + ends[i][side.get(i, 0)] if i in ends else k for i, k in enumerate(offsets)]
            return Interval(*(y[*index, np.arange(y.shape[-1])] for y in x))

        enclosure = functools.reduce(
            hull, map(at, itertools.product((0, 1), repeat=len(open_axes)))
        )
        # Between ends that are not neighbours, the whole table stands for the entries there.
        is_wide = functools.reduce(np.logical_or, (b - a > 1 for a, b in ends.values()), np.False_)
        if is_wide.any():
            joins = np.fmin, np.fmax, np.bitwise_or, np.logical_or, np.maximum
            axes = tuple(range(x.low.ndim - 1))
            whole = Interval(*(f.reduce(y, axes) for f, y in zip(joins, x, strict=True)))
            enclosure = chosen(is_wide, whole, enclosure)
        for i, start in starts.items():
            if outside is not None:
                enclosure = chosen(
                    (start.low < 0) | (start.high > room[i]), hull(enclosure, outside), enclosure
                )
            enclosure = enclosure._replace(
                reads=enclosure.reads | start.reads, switches=enclosure.switches | start.switches
            )
        return enclosure

    def branched(self, equation: Any, index: Interval, *operands: Interval) -> list[Interval]:
        each = [self.of(x, operands) for x in equation.params["branches"]]
        return [select(index, *cases) for cases in zip(*each, strict=True)]

    def scanned(self, equation: Any, *operands: Interval) -> list[Interval]:
        given, (fixed, carried) = equation.params, scan_counts(equation)
        carry, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
        way, results = -1 if given["reverse"] else 1, []
        for k in range(given["length"])[::way]:
            row = (x.map(operator.itemgetter(k)) for x in rows)
            outputs = self.of(given["jaxpr"], [*operands[:fixed], *carry, *row])
            carry = tuple(outputs[:carried])
            pairs = zip(outputs[carried:], equation.outvars[carried:], strict=True)
            results.append([_shaped(x, var.aval.shape[1:]) for x, var in pairs])
        return [*carry, *(_joined(x, np.stack) for x in zip(*results[::way], strict=True))]

    def looped(self, equation: Any, *operands: Interval) -> list[Interval]:
        given = equation.params
        tested, fixed = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
        carry = [*operands[fixed:]]
        while np.any(
            (goes_on := self.of(given["cond_jaxpr"], [*operands[:tested], *carry])[0]).high
        ):
            after = self.of(given["body_jaxpr"], [*operands[tested:fixed], *carry])
            carry = [select(goes_on, *pair) for pair in zip(carry, after, strict=True)]
        return carry


def _halves(half: int) -> tuple[slice, ...]:
    return slice(half), slice(half, 2 * half), slice(2 * half, None)


def _entries(x: Interval, axis: int) -> list[Interval]:
    return [Interval(*fields) for fields in zip(*(np.moveaxis(y, axis, 0) for y in x), strict=True)]


_STRUCTURED: dict[str, Callable[..., list[Interval]]] = {
    "dot_general": _Run.product,
    **dict.fromkeys(("argmax", "argmin"), _Run.index_of_extreme),
    "dynamic_slice": _Run.sliced,
    "gather": _Run.gathered,
    "cond": _Run.branched,
    "scan": _Run.scanned,
    "while": _Run.looped,
}

"""Interval arithmetic: bounds on an operation's result, from bounds on its operands.

Each rule also says whether the operation may be rough on the interval. A *switch*, such as a
comparison, `abs` or `floor`, is rough where it may change branch. A smooth function is *steep*
where its argument spans so much that the function is far from linear. Every kink, discontinuity,
pole and narrow peak of a program starts at one or the other.

An operation that is undefined on part of an interval is bounded on the rest. Where it is undefined
on all of it, both bounds are NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

# A power of this degree or less is too tame to make a narrow peak.
_LOW_DEGREE = 4
_LEAST_OF_LOG_GAMMA = 1.4616321449683623


class Interval(NamedTuple):
    """Bounds on an array, over each of many cells. The cells are the last axis of each field.

    The fields broadcast against each other.
    """

    low: Any
    high: Any
    reads: Any = np.uint64(0)  # A bit for each coordinate on which the entry depends.
    switches: Any = np.False_  # Whether a switch that affects the entry may change branch.
    swing: Any = 0.0  # About how much of the entry's range comes from steep operations.

    @property
    def width(self) -> Any:
        with np.errstate(invalid="ignore"):
            return np.fmax(self.high - self.low, 0)

    @property
    def largest(self) -> Any:
        return np.maximum(-self.low, self.high)

    @property
    def least(self) -> Any:
        """The least absolute value."""
        return np.maximum(np.maximum(self.low, -self.high), 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast(*self).shape or (1,)

    def filled(self, shape: tuple[int, ...]) -> "Interval":
        """Broadcast the fields. For a small array, a copy is several times quicker than a view."""
        return Interval(*[x if np.shape(x) == shape else np.full(shape, x) for x in self])

    def map(self, function: Callable[[Any], Any]) -> "Interval":
        return Interval(*map(function, self.filled(np.broadcast(*self).shape)))


def point(x: Any) -> Interval:
    return Interval(x, x)


def chosen(condition: Any, x: Interval, y: Interval) -> Interval:
    return Interval(*(np.where(condition, *pair) for pair in zip(x, y, strict=True)))


def hull(x: Interval, y: Interval) -> Interval:
    return _of(np.fmin(x.low, y.low), np.fmax(x.high, y.high), x, y, np.maximum(x.swing, y.swing))


def _of(low: Any, high: Any, x: Interval, y: Interval, swing: Any = 0.0) -> Interval:
    return Interval(low, high, x.reads | y.reads, x.switches | y.switches, swing)


def _through(x: Interval, low: Any, high: Any) -> Interval:
    """Give a function of `x` its bounds. The steep share of its range is that of `x`."""
    swing = np.where(x.swing > 0, np.fmin(x.swing / x.width, 1) * (high - low), 0)
    return Interval(low, high, x.reads, x.switches, swing)


def _range(function: Any, x: Interval, lowest_at: float | None = None) -> Interval:
    """Bound a function that is monotone, or monotone on both sides of its minimum."""
    ends = function(x.low), function(x.high)
    low = np.minimum(*ends) if lowest_at is None else function(np.clip(lowest_at, x.low, x.high))
    return _through(x, low, np.maximum(*ends))


def _within(x: Interval, low: float, high: float = math.inf) -> Interval:
    """Restrict `x` to a function's domain, unless it lies wholly outside."""
    return x._replace(
        low=np.minimum(np.maximum(x.low, low), x.high),
        high=np.maximum(np.minimum(x.high, high), x.low),
    )


def add(x: Interval, y: Interval) -> Interval:
    return _of(x.low + y.low, x.high + y.high, x, y, x.swing + y.swing)


def negative(x: Interval) -> Interval:
    return x._replace(low=-x.high, high=-x.low)


def multiply(x: Interval, y: Interval) -> Interval:
    swing = np.fmax(x.swing * y.largest, 0) + np.fmax(y.swing * x.largest, 0)
    return _of(*_corners(np.multiply, x, y), x, y, swing)


def _corners(function: Any, x: Interval, y: Interval) -> tuple[Any, Any]:
    values = [function(a, b) for a in (x.low, x.high) for b in (y.low, y.high)]
    return functools.reduce(np.fmin, values), functools.reduce(np.fmax, values)


def select(which: Interval, *cases: Interval) -> Interval:
    """Take the case that `which` names, or the hull of the cases that it may name."""
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        result = chosen(which.low >= k, case, chosen(which.high >= k, hull(result, case), result))
    is_open = which.low < which.high
    return result._replace(
        reads=result.reads | which.reads * is_open, switches=result.switches | which.switches
    )


class Rules(NamedTuple):
    """The operations that can be rough. `is_relevant` tells from `reads` whether that counts."""

    is_relevant: Callable[[Any], Any]

    def switch(self, result: Interval, is_open: Any) -> Interval:
        return result._replace(
            switches=result.switches | (is_open & self.is_relevant(result.reads))
        )

    def steep(self, result: Interval, is_steep: Any) -> Interval:
        # No cell is narrow enough to resolve a function across a discontinuity of its argument.
        is_steep = is_steep & self.is_relevant(result.reads) & ~result.switches
        return result._replace(swing=np.where(is_steep, result.width, result.swing))

    def stepped(self, x: Interval, function: Any) -> Interval:
        """Bound a rising step function."""
        low, high = function(x.low), function(x.high)
        return self.switch(Interval(low, high, x.reads, x.switches), low < high)

    def less(self, x: Interval, y: Interval, than: Any) -> Interval:
        surely, maybe = than(x.high, y.low), than(x.low, y.high)
        return self.switch(_of(1.0 * surely, 1.0 * maybe, x, y), surely != maybe)

    def equal(self, x: Interval, y: Interval) -> Interval:
        surely = (x.high <= y.low) & (y.high <= x.low)
        maybe = (x.low <= y.high) & (y.low <= x.high)
        return self.switch(_of(1.0 * surely, 1.0 * maybe, x, y), surely != maybe)

    def maximum(self, x: Interval, y: Interval) -> Interval:
        bounds = np.maximum(x.low, y.low), np.maximum(x.high, y.high)
        both = self.switch(_of(*bounds, x, y, np.maximum(x.swing, y.swing)), True)
        # A tie at the end of a cell counts as a switch, or a kink there would be in neither cell.
        return chosen(x.low > y.high, x, chosen(y.low > x.high, y, both))

    def minimum(self, x: Interval, y: Interval) -> Interval:
        return negative(self.maximum(negative(x), negative(y)))

    def absolute(self, x: Interval) -> Interval:
        return self.switch(x._replace(low=x.least, high=x.largest), x.least == 0)

    def remainder(self, x: Interval, y: Interval) -> Interval:
        turns = self.stepped(self.divide(x, y), np.trunc)
        rest = add(x, negative(multiply(turns, y)))
        low, high = -y.largest * (x.low < 0), y.largest * (x.high > 0)
        return rest._replace(low=np.maximum(rest.low, low), high=np.minimum(rest.high, high))

    def of_unit_scale(self, x: Interval, function: Any, lowest_at: float | None = None) -> Interval:
        """Bound a function, like exp or tanh, that bends over a distance of about 1."""
        return self.steep(_range(function, x, lowest_at), x.width > 1)

    def of_no_scale(
        self, x: Interval, function: Any, degree: float = 1, lowest_at: float | None = None
    ) -> Interval:
        """Bound a function, like log or a power, that bends over its distance from 0."""
        return self.steep(_range(function, x, lowest_at), degree * x.width > 2 * x.least)

    def wave(self, x: Interval, function: Any, crest: float) -> Interval:
        result, turns = _range(function, x), [(y - crest) / math.tau for y in (x.low, x.high)]
        top, bottom = (np.ceil(turns[0] + k) <= turns[1] + k for k in (0, 0.5))
        bounds = np.where(bottom, -1, result.low), np.where(top, 1, result.high)
        return self.steep(_through(x, *bounds), x.width > 1)

    def tangent(self, x: Interval) -> Interval:
        return self.divide(self.wave(x, np.sin, math.pi / 2), self.wave(x, np.cos, 0))

    def divide(self, x: Interval, y: Interval) -> Interval:
        # An end at 0 is approached from inside the interval, which sets the infinity's sign.
        signed = y._replace(low=y.low + 0.0, high=np.where(y.low < 0, -(0.0 - y.high), y.high))
        low, high = _corners(np.divide, x, signed)
        has_pole = (y.low < 0) & (y.high > 0) & (x.largest > 0)
        bounds = np.where(has_pole, -np.inf, low), np.where(has_pole, np.inf, high)
        inverse = self.of_no_scale(y, np.reciprocal)
        swing = np.fmax(x.swing / y.least, 0) + np.fmax(inverse.swing * x.largest, 0)
        return _of(*bounds, x, y, np.where(has_pole & (swing > 0), np.inf, swing))

    def integer_power(self, x: Interval, y: int) -> Interval:
        if y <= 0:
            return self.divide(point(1.0), self.integer_power(x, -y)) if y else point(1.0)
        degree = y if y > _LOW_DEGREE else 0
        return self.of_no_scale(x, lambda z: z**y, degree, None if y % 2 else 0)

    def power(self, x: Interval, y: Interval) -> Interval:
        if np.size(y.low) == 1 and y.low == y.high and float(np.squeeze(y.low)).is_integer():
            return self.integer_power(x, int(np.squeeze(y.low)))
        result = self.of_unit_scale(multiply(y, self.logarithm(x)), np.exp)
        low, high = _corners(np.power, _within(x, 0), y)
        return result._replace(low=low, high=high)

    def logarithm(self, x: Interval) -> Interval:
        return self.of_no_scale(_within(x, 0), np.log)

    def logarithm_of_one_plus(self, x: Interval) -> Interval:
        x = _within(x, -1)
        return self.steep(_range(np.log1p, x), x.width > 2 * (1 + x.low))

    def angle(self, y: Interval, x: Interval) -> Interval:
        low, high = _corners(np.arctan2, y, x)
        is_cut = (x.low <= 0) & (y.low < 0) & (y.high >= 0)
        result = _of(np.where(is_cut, -math.pi, low), np.where(is_cut, math.pi, high), x, y)
        return self.steep(self.switch(result, is_cut), result.width > 1)

    def log_gamma(self, x: Interval) -> Interval:
        result = self.of_no_scale(x, special.gammaln, lowest_at=_LEAST_OF_LOG_GAMMA)
        return chosen(x.low < 0, result._replace(low=-np.inf, high=np.inf), result)


def _rounded(x: Any, rounding_method: Any) -> Any:
    return np.rint(x) if rounding_method else np.trunc(x + np.copysign(0.5, x))


def _not(x: Interval) -> Interval:
    return x._replace(low=1 - x.high, high=1 - x.low)


def _logical(function: Any) -> Any:
    return lambda _, x, y: _of(function(x.low, y.low), function(x.high, y.high), x, y)


def _restricted(function: Any, low: float, high: float = math.inf) -> Any:
    return lambda _, x: _range(function, _within(x, low, high))


def _each(rule: Any, **functions: Any) -> dict[str, Any]:
    return {name: lambda rules, *x, f=f: rule(rules, *x, f) for name, f in functions.items()}


# By the name of JAX's primitive: a function of the `Rules`, the operands and the listed `OPTIONS`.
ELEMENTWISE: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("add", "add_any"), lambda _, x, y: add(x, y)),
    **dict.fromkeys(("copy", "stop_gradient"), lambda _, x: x),
    "sub": lambda _, x, y: add(x, negative(y)),
    "neg": lambda _, x: negative(x),
    "mul": lambda rules, x, y: rules.integer_power(x, 2) if x is y else multiply(x, y),
    "div": Rules.divide,
    "select_n": lambda _, *operands: select(*operands),
    "not": lambda _, x: _not(x),
    "and": _logical(np.minimum),
    "or": _logical(np.maximum),
    "xor": lambda _, x, y: select(x, y, _not(y)),
    # Switches.
    **_each(Rules.less, lt=np.less, lt_to=np.less, le=np.less_equal, le_to=np.less_equal),
    **_each(Rules.stepped, floor=np.floor, ceil=np.ceil, sign=np.sign),
    "gt": lambda rules, x, y: rules.less(y, x, np.less),
    "ge": lambda rules, x, y: rules.less(y, x, np.less_equal),
    # Code tests for NaN by comparing a number with itself.
    "eq": lambda rules, x, y: point(1.0 - np.isnan(x.low)) if x is y else rules.equal(x, y),
    "ne": lambda rules, x, y: point(1.0 * np.isnan(x.low)) if x is y else _not(rules.equal(x, y)),
    "is_finite": lambda _, x: Interval(1.0 * (x.largest < np.inf), 1.0 * (x.least < np.inf)),
    "max": Rules.maximum,
    "min": Rules.minimum,
    "abs": Rules.absolute,
    "clamp": lambda rules, low, x, high: rules.minimum(rules.maximum(x, low), high),
    "rem": Rules.remainder,
    "round": lambda rules, x, method: rules.stepped(x, lambda y: _rounded(y, method)),
    # Smooth functions.
    **_each(Rules.of_unit_scale, exp=np.exp, exp2=np.exp2, expm1=np.expm1, logistic=special.expit),
    **_each(Rules.of_unit_scale, sinh=np.sinh, tanh=np.tanh, erf=special.erf, erfc=special.erfc),
    **_each(Rules.of_unit_scale, atan=np.arctan, asinh=np.arcsinh),
    "cosh": lambda rules, x: rules.of_unit_scale(x, np.cosh, 0),
    "sin": lambda rules, x: rules.wave(x, np.sin, math.pi / 2),
    "cos": lambda rules, x: rules.wave(x, np.cos, 0),
    "tan": Rules.tangent,
    "atan2": Rules.angle,
    "square": lambda rules, x: rules.integer_power(x, 2),
    "integer_pow": Rules.integer_power,
    "pow": Rules.power,
    "sqrt": lambda rules, x: rules.of_no_scale(_within(x, 0), np.sqrt),
    "rsqrt": lambda rules, x: rules.of_no_scale(_within(x, 0), lambda y: 1 / np.sqrt(y)),
    "cbrt": lambda rules, x: rules.of_no_scale(x, np.cbrt),
    "log": Rules.logarithm,
    "log1p": Rules.logarithm_of_one_plus,
    "lgamma": Rules.log_gamma,
    "asin": _restricted(np.arcsin, -1, 1),
    "acos": _restricted(np.arccos, -1, 1),
    "atanh": _restricted(np.arctanh, -1, 1),
    "erf_inv": _restricted(special.erfinv, -1, 1),
    "acosh": _restricted(np.arccosh, 1),
}
OPTIONS = {"integer_pow": "y", "round": "rounding_method"}
# A program of these primitives alone is nowhere rough.
POLYNOMIAL = {
    *("add", "add_any", "sub", "neg", "mul", "square", "dot_general", "reduce_sum", "copy"),
    *("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose"),
    "unstack",
}
# One with these too is nowhere steep.
PIECEWISE_POLYNOMIAL = POLYNOMIAL | {
    *("abs", "max", "min", "clamp", "select_n", "lt", "le", "gt", "ge", "eq", "ne", "and", "or"),
    *("not", "floor", "ceil", "round", "sign", "convert_element_type", "reduce_max", "reduce_min"),
}

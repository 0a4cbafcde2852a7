"""By how much a constraint holds: its robustness, as signal temporal logic calls it.

A comparison becomes the difference of its sides, `and` a minimum, and `or` a maximum. A search can
climb that margin into a feasible set that is too thin for any scan.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

from .jaxprs import CALLS, bound, opened
from .tracing import Traced

_SIDES = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_LOGIC: dict[str, Any] = {
    "and": jnp.minimum,
    "or": jnp.maximum,
    "not": jnp.negative,
    "reduce_and": lambda x, axes, **_: x.min(axes, initial=jnp.inf),
    "reduce_or": lambda x, axes, **_: x.max(axes, initial=-jnp.inf),
    "convert_element_type": lambda x, **_: x,
}
_REARRANGING = "broadcast_in_dim concatenate reshape slice squeeze stack"


class _Value(NamedTuple):
    array: Any
    varies: bool = False  # Whether it depends on the state or the action.
    known_margin: Any = None

    @property
    def margin(self) -> Array:
        """It is infinite for a truth that has no degrees, such as a comparison of times."""
        if self.known_margin is None:
            return jnp.where(self.array, jnp.inf, -jnp.inf)
        return self.known_margin


def margin(feasible: Callable[..., Array], t: Array, s: Array, a: Array) -> Array:
    """Return a number that is at least 0 where `feasible` holds, and below 0 elsewhere."""
    if not isinstance(feasible, Traced):  # A file's exported code cannot be read.
        return 2 * feasible(t, s, a) - 1
    *fixed, s, a = feasible.operands(t, s, a)
    inputs = [*map(_Value, fixed), _Value(s, varies=True), _Value(a, varies=True)]
    (result,) = _run(feasible.code.jaxpr, [], inputs)
    size = abs(result.margin).astype(float)
    # At a tie, only the truth tells a strict inequality from a weak one.
    return jnp.where(result.array > 0, size, -jnp.maximum(size, jnp.finfo(size.dtype).tiny))


def _run(jaxpr: Any, constants: Sequence[Any], inputs: list[_Value]) -> list[_Value]:
    known = dict(zip(jaxpr.constvars, map(_Value, constants), strict=True))
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> _Value:
        dtype = atom.aval.dtype
        return _Value(np.asarray(atom.val, dtype)) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if name := CALLS.get(equation.primitive.name):
            results = _run(*opened(equation.params[name]), operands)
        else:
            varies = any(x.varies for x in operands)
            arrays = bound(equation, [x.array for x in operands])
            own = _margin_of(equation, operands) if varies else None
            results = [_Value(x, varies, own) for x in arrays]
        known |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _margin_of(equation: Any, operands: list[_Value]) -> Array | None:
    name, first = equation.primitive.name, operands[0]
    if name == "gt" and first.known_margin is not None:  # A truth as a float, compared with 0.
        return first.known_margin
    if name in _SIDES and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
        return jnp.nan_to_num(_SIDES[name] * (first.array - operands[1].array), nan=-jnp.inf)
    if not all(x.aval.dtype == bool for x in equation.invars):
        return None
    margins = [x.margin for x in operands]
    if name == "select_n":
        return jnp.where(first.array, margins[2], margins[1])
    if name in _LOGIC:
        return _LOGIC[name](*margins, **equation.params)
    return bound(equation, margins)[0] if name in _REARRANGING.split() else None

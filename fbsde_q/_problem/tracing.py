"""Trace a user's function into code and data, and check it.

Compiled kernels are cached by the code alone, and take the data as arguments. So a new lambda with
the same body, other floats in that body, or new values in captured arrays need no compilation, and
never give a stale result.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._compiling import UserCode
from .callbacks import with_fixed_precision
from .errors import Error, ProblemError
from .jaxprs import identity, primitives
from .literals import lifted

Shape = tuple[int, ...]


# Equivalent jaxprs share one object, so that comparing them is fast. The object lives for as long
# as a model or a compiled program holds it.
_codes: weakref.WeakValueDictionary[Any, UserCode] = weakref.WeakValueDictionary()


class Traced(eqx.Module):
    """A function of one point, as a jaxpr whose first inputs are the values in `captured`."""

    code: UserCode = eqx.field(static=True)
    # The function's float literals. They are one array, so that a call needs only one transfer.
    scalars: Float[AnyArray, " count"]
    arrays: list[Array]

    def __call__(self, *args: Array) -> Array:
        """Evaluate the function in the precision of its trace, and cast to the working one."""
        given = self.operands(*args)
        return jnp.asarray(jax.core.eval_jaxpr(self.code.jaxpr, [], *given)[0]).astype(float)

    def operands(self, *args: Array) -> list[Any]:
        """List all the inputs of the jaxpr at a point, each in the precision of the trace."""
        pairs = zip((*self.captured, *args), self.code.jaxpr.invars, strict=True)
        return [x if x.dtype == to.aval.dtype else x.astype(to.aval.dtype) for x, to in pairs]

    @property
    def captured(self) -> list[Any]:
        """The jaxpr's inputs that come before the point: the floats, then the arrays."""
        if isinstance(self.scalars, jax.core.Tracer):
            # A zero tangent times an infinite slope, as of x ** y in y, would give NaN.
            scalars = jnp.unstack(jax.lax.stop_gradient(self.scalars)) if len(self.scalars) else ()
        else:
            scalars = tuple(np.asarray(self.scalars))
        pairs = zip(scalars, self.code.jaxpr.invars, strict=False)
        return [*(x.astype(to.aval.dtype) for x, to in pairs), *self.arrays]

    @property
    def inputs(self) -> list[Any]:
        """The shape and the dtype of each of the function's own arguments."""
        return [x.aval for x in self.code.jaxpr.invars[len(self.scalars) + len(self.arrays) :]]

    @property
    def has_true_slopes(self) -> bool:
        """Whether forward-mode differentiation works and surely agrees with the values."""
        marks = "custom_jvp", "custom_vjp", "stop_gradient", "callback", "ffi"
        return not any(mark in name for name in primitives(self.code.jaxpr) for mark in marks)


def trace(
    function: Callable[..., Array], inputs: tuple[Shape, ...], edit: Any = lambda jaxpr: jaxpr
) -> Traced:
    specs = _specs(inputs)
    with jax.default_matmul_precision("highest"):  # For the products in the user's own code.
        closed = jax.make_jaxpr(lambda *args: function(*args))(*specs)
    closed, scalars = lifted(with_fixed_precision(edit(closed.jaxpr)), closed.consts)
    with jax.ensure_compile_time_eval():  # Zeros must stay recognisable, even under `jax.jit`.
        arrays = [jnp.array(constant) for constant in closed.consts]
    # JAX reuses its copy of a NumPy array, even a stale one, for as long as a jaxpr holds on to it.
    given, count = closed.jaxpr.invars, len(scalars)
    invars = [*given[:count], *closed.jaxpr.constvars, *given[count:]]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=invars)
    return Traced(_codes.setdefault(identity(jaxpr), UserCode(jaxpr)), floats(scalars), arrays)


def check(function: Callable[..., Array], inputs: tuple[Shape, ...]) -> None:
    jax.eval_shape(lambda *args: function(*args), *_specs(inputs))


def as_function(name: str, given: Any, dtype: type | None = float) -> Callable[..., Any] | None:
    if given is None:
        return None
    if not callable(given):
        try:
            return Partial(_constant, jnp.asarray(given, dtype=dtype))
        except (TypeError, ValueError):
            raise ProblemError(f"{name} must be a function or a constant; got {given!r}.") from None
    # An equinox module is kept, so that its arrays are leaves. A plain function becomes static.
    return Partial(given) if jax.tree_util.all_leaves([given]) else given


def guarded(
    name: str, function: Any, shaped: Callable[[str, Array], Array], arguments: Sequence[str]
) -> Callable[..., Array]:
    """Wrap `function` to return floats in the standard shape, and to explain its failures."""

    def call(*args: Array) -> Array:
        try:
            result = function(*args)
            if result is None:
                raise ProblemError(f"{name} returned None. Is a `return` missing?")
            array = jnp.asarray(result)
        except Error:
            raise
        except Exception as error:
            raise ProblemError(_explain(name, error, arguments, args)) from error
        if jnp.iscomplexobj(array):
            raise ProblemError(f"{name} must return real numbers; got {array.dtype}.")
        return shaped(name, array).astype(float)

    return call


def scalar(name: str, value: Array) -> Array:
    if value.size != 1:
        raise ProblemError(
            f"{name} returned shape {value.shape}, but must return a scalar, shape (). "
            "To add up the entries, use jnp.sum."
        )
    return value.reshape(())


def truth(name: str, value: Array) -> Array:
    if value.dtype != bool or value.size != 1:
        raise ProblemError(
            f"{name} returned {value.dtype} of shape {value.shape}, but must return one bool, such "
            "as a[0] <= s[0]. To join conditions, use & or jnp.all."
        )
    return value.reshape(())


def level(name: str, value: Array) -> Array:
    if value.dtype == bool:
        raise ProblemError(
            f"{name} returned a bool, but must return a number that is above 0 inside and falls "
            "through 0 at the edge, such as 1 - jnp.linalg.norm(s)."
        )
    return scalar(name, value)


def vector(n: int, name: str, value: Array) -> Array:
    if value.shape not in ((n,), (n, 1)) and not (n == 1 and value.size == 1):
        raise ProblemError(f"{name} returned shape {value.shape}, but must return shape {(n,)}.")
    return value.reshape(n)


def matrix(n: int, name: str, value: Array) -> Array:
    if n == 1 and value.size == max(value.shape[-1:], default=1):
        return value.reshape(1, value.size)
    if value.ndim == 2 and value.shape[0] == n:
        return value
    readings = (
        " Write jnp.diag(x) for an independent noise on each state (a diagonal), or x[:, None] "
        "for one noise that drives them all (one column)."
    )
    raise ProblemError(
        f"{name} returned shape {value.shape}, but must return shape ({n}, d): a row a state and "
        f"a column a noise.{readings if value.shape in ((n,), ()) else ''}"
    )


def _constant(value: Any, *point: Array) -> Any:
    return value


def _specs(inputs: tuple[Shape, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in inputs]


def _explain(name: str, error: Exception, names: Sequence[str], args: tuple[Array, ...]) -> str:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            f"{name} uses a Python `if`, `and`, `or`, `min` or `max` on its arguments, which JAX "
            "cannot trace. Write jnp.where(condition, x, y), jnp.minimum or jnp.maximum instead."
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            f"{name} calls NumPy on its arguments, which JAX cannot trace. Write jax.numpy "
            "instead: jnp.exp for np.exp, and jnp.asarray(table)[i] for table[i]."
        )
    # JAX refuses float() of a vector with a plain TypeError, before it looks at the tracer.
    if isinstance(error, jax.errors.JAXTypeError) or "Python scalars" in str(error):
        return (
            f"{name} turns an argument into a Python number, as math.exp, float and int do, which "
            "JAX cannot trace. Write jax.numpy instead: jnp.exp for math.exp."
        )
    shapes = ", ".join(f"{arg} of shape {x.shape}" for arg, x in zip(names, args, strict=True))
    return f"{name}({', '.join(names)}) failed, given {shapes}. {type(error).__name__}: {error}"

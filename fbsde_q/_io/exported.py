"""Functions serialised by `jax.export`, which only nearby versions of JAX can read."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import export
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from .._problem.errors import StorageError
from .._problem.tracing import Shape, Traced
from . import stablehlo
from .footprint import Refused, refusing
from .tabulated import Tabulated

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_PAYOFFS = ("terminal", "stopping")

# Two functions of one point: the first returns the value, the second also the stored derivatives.
_Opened = tuple[Callable[..., Array], Callable[..., Any]]


class Exported(eqx.Module):
    """An exported function that replaces a traced one.

    Code that this JAX cannot read breaks only the queries that need it.
    """

    name: str = eqx.field(static=True)
    code: bytes = eqx.field(static=True)  # Empty if the function could not be exported.
    version: str = eqx.field(static=True, default="")  # The version of jax that wrote `code`.
    table: Tabulated | None = None  # The fallback inside the box, if `code` cannot be read.

    @staticmethod
    def of(name: str, function: Traced, table: Tabulated | None) -> "Exported":
        return Exported(name, _export(name, function), jax.__version__, table)

    def check(self, shapes: tuple[Shape, ...]) -> None:
        """Raise `Refused` unless the code is array arithmetic in bounded memory."""
        try:
            _check(self.code, 1, shapes)
        except Refused:
            raise
        except Exception:  # This JAX cannot lower the code. A call repeats the check, and fails.
            return

    def __call__(self, *point: Array) -> Array:
        if self.table is not None and _opened(self.code) is None:
            return self.table(*point)
        return self.opened()[0](*point)

    def hessian(self, *point: Array) -> Array:
        """Return a payoff's stored Hessian in the state. JAX cannot differentiate its Jacobian."""
        if self.table is not None and _opened(self.code) is None:
            return jax.hessian(lambda s: self(*point[:-1], s))(point[-1])
        return self.opened()[1](*point)[2]

    def opened(self) -> _Opened:
        if (functions := _opened(self.code)) is not None:
            return functions
        writer = f"jax {self.version}" if self.version else "another jax"
        cause = f"{writer} wrote, and jax {jax.__version__} cannot read"
        raise StorageError(
            f"This needs the problem's {self.name}, which "
            f"{cause if self.code else 'could not be stored'}. Use fq.load(path, problem)."
        )


def _export(name: str, function: Traced) -> bytes:
    """Serialise a batched version of `function` that returns its values and Jacobians.

    A payoff also returns its Hessians in the state.
    """
    (rows,) = export.symbolic_shape("rows")

    def with_slopes(*point: Array) -> tuple[Any, ...]:
        slopes = jax.jacfwd(lambda *x: function(*x), tuple(range(len(point))))
        if name not in _PAYOFFS:
            return function(*point), slopes(*point)
        bends = jax.jacfwd(lambda s: slopes(*point[:-1], s)[-1])
        return function(*point), slopes(*point), bends(point[-1])

    specs = [jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for x in function.inputs]
    try:
        made = export.export(jax.jit(jax.vmap(with_slopes)), platforms=_PLATFORMS)(*specs)
        code = bytes(stablehlo.without_locations(made).serialize())
        _check(code, 1, tuple(x.shape for x in function.inputs))
    except Exception as error:  # For example a Python callback. The table is still worth saving.
        warnings.warn(
            f"{name} cannot be stored, so what needs it will need fq.load(path, problem). {error}",
            stacklevel=2,
        )
        return b""
    return code


@functools.lru_cache(maxsize=64)
def _read(code: bytes) -> export.Exported | None:
    """Deserialise `code`, or return None if JAX cannot. Raises `Refused` if it must not run."""
    try:
        made = export.deserialize(bytearray(code))
        stablehlo.check_operations(made)
    except Refused:
        raise
    except Exception:  # JAX has no single exception type for unreadable code.
        return None
    return made


@functools.lru_cache(maxsize=256)
def _check(code: bytes, rows: int, shapes: tuple[Shape, ...]) -> None:
    if (made := _read(code)) is not None:
        stablehlo.check_memory(made, rows, shapes)


@functools.lru_cache(maxsize=64)
def _opened(code: bytes) -> _Opened | None:
    if (made := _read(code)) is None:
        return None

    @custom_vmap
    def at_rows(*rows: Array) -> Any:
        with refusing("function"):
            _check(code, len(rows[0]), tuple(x.shape[1:] for x in rows))
        results = made.call(*(x.astype(made.in_avals[0].dtype) for x in rows))
        return jax.tree.map(lambda x: x.astype(float), results)

    @at_rows.def_vmap
    def more_rows(size: int, is_batched: list[bool], *rows: Array) -> Any:
        pairs = zip(rows, is_batched, strict=True)
        stacks = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in pairs)
        results = at_rows(*(x.reshape(-1, *x.shape[2:]) for x in stacks))
        results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    def at(*point: Array) -> Any:
        return jax.tree.map(lambda x: x[0], at_rows(*(jnp.asarray(x)[None] for x in point)))

    function: Any = jax.custom_jvp(lambda *point: at(*point)[0])

    @function.defjvp
    def with_change(point: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Any]:
        value, slopes, *_ = at(*point)
        pairs = zip(slopes, changes, strict=True)
        return value, sum(jnp.tensordot(j, x, jnp.ndim(x), precision="highest") for j, x in pairs)

    return function, at

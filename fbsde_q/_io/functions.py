"""The user's functions in a file, as `jax.export` writes them."""

import dataclasses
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
from .._problem.model import FUNCTIONS, Model
from .._problem.tracing import Traced

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_FRAMES = "jax_traceback_in_locations_limit"
_PAYOFFS = ("terminal", "stopping")


class Exported(eqx.Module):
    """Stands in for a traced function. It is opened on first use, so that the rest still works."""

    name: str = eqx.field(static=True)
    code: bytes = eqx.field(static=True)  # Empty if the function could not be exported.

    def __call__(self, *point: Array) -> Array:
        return _opened(self)[0](*point)

    def hessian(self, *point: Array) -> Array:
        """Of a payoff, in the state. JAX cannot differentiate the stored slopes."""
        return _opened(self)[1](*point)[2]


def exported(model: Model) -> Model:
    functions = ((name, getattr(model, name)) for name in FUNCTIONS)
    found: dict[str, Any] = {
        name: _export(name, f) for name, f in functions if isinstance(f, Traced)
    }
    return dataclasses.replace(model, **found)


def _export(name: str, function: Traced) -> Exported:
    """A function of rows of points, which returns their values and Jacobians.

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
    frames = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)  # Or the file would name folders on the user's machine.
    try:
        made = export.export(jax.jit(jax.vmap(with_slopes)), platforms=_PLATFORMS)(*specs)
    except Exception as error:  # A callback into Python, for one. The table is still worth saving.
        warnings.warn(
            f"{name} cannot be stored, so what needs it will need fq.load(path, problem). {error}",
            stacklevel=2,
        )
        return Exported(name, b"")
    finally:
        jax.config.update(_FRAMES, frames)
    return Exported(name, bytes(made.serialize()))


@functools.lru_cache(maxsize=64)
def _opened(stored: Exported) -> tuple[Callable[..., Array], Callable[..., Any]]:
    """The function of one point, and one that returns all that is stored."""
    try:
        made = export.deserialize(bytearray(stored.code))
        made.mlir_module()
    except Exception as error:
        cause = f"jax {jax.__version__} cannot read it" if stored.code else "it was not stored"
        raise StorageError(
            f"This needs the problem's {stored.name}, and {cause}. Use fq.load(path, problem)."
        ) from error

    @custom_vmap
    def at_rows(*rows: Array) -> Any:
        found = made.call(*(x.astype(made.in_avals[0].dtype) for x in rows))
        return jax.tree.map(lambda x: x.astype(float), found)

    @at_rows.def_vmap
    def more_rows(size: int, is_batched: list[bool], *rows: Array) -> Any:
        pairs = zip(rows, is_batched, strict=True)
        stacks = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in pairs)
        found = at_rows(*(x.reshape(-1, *x.shape[2:]) for x in stacks))
        found = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    def at(*point: Array) -> Any:
        return jax.tree.map(lambda x: x[0], at_rows(*(jnp.asarray(x)[None] for x in point)))

    function: Any = jax.custom_jvp(lambda *point: at(*point)[0])

    @function.defjvp
    def with_change(point: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Any]:
        value, slopes, *_ = at(*point)
        pairs = zip(slopes, changes, strict=True)
        return value, sum(jnp.tensordot(j, x, jnp.ndim(x), precision="highest") for j, x in pairs)

    return function, at

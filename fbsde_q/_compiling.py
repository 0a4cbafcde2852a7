"""The package's `jit`, which frees the programs that have gone unused for longest.

JAX keeps compiled code for as long as its function lives. Each kernel in it maps memory, and XLA
crashes at Linux's limit of 65,530 maps. So each program here gets a function of its own, and
forgetting that function frees the program. No cache of JAX's or of the user's is cleared.
"""

import dataclasses
import functools
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jaxlib.version
from jax.extend.core import get_opaque_trace_state, jaxprs_in_params
from jax.tree_util import PyTreeDef

from ._platform import platform

_P = ParamSpec("_P")
_R = TypeVar("_R")

# On CPU, jaxlib 0.10.2 can silently get a sum of broadcast products wrong, in a fusion that has
# faults in 0.11.0 too. Only an outermost jit can turn it off, so `add_up` also keeps out of it.
_HAS_FAULTY_FUSION = (0, 10, 2) <= jaxlib.version.__version_info__ < (0, 11, 2)
_SAFE_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""} if _HAS_FAULTY_FUSION else {}

# XLA's options on a CPU, for programs that take longer to compile than to run. Each set saves a
# fifth to a half of the compile time, and does not slow the programs that it is named for.
_SKIPPED = (
    "cse_barrier_expander",  # It would fuse across `stored`.
    "cpu-parallel-task-assigner",  # Sharing a tile among threads costs more than its work.
    "while-loop-invariant-code-motion",  # Each scalar that it moves becomes a function to compile.
)
# The vectors are as wide as the processor allows, up to twice the default.
_FOR_ALL = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
FOR_STENCILS: dict[str, Any] = _FOR_ALL | {
    "xla_disable_hlo_passes": ",".join(_SKIPPED),
    "xla_cpu_parallel_codegen_split_count": 1,  # Whole programs compile side by side instead.
}
# XLA compiles a loop that moves under 1 kB as one function, in which it cannot place `stored`.
FOR_TINY_TILES = {"xla_disable_hlo_passes": ",".join((*_SKIPPED, "small-while-loop-hoisting"))}
# XLA's older code generator is the quicker one, but its code for a band is several times slower.
FOR_ELEMENTWISE = FOR_STENCILS | {"xla_cpu_use_fusion_emitters": False}
FOR_MANY_KERNELS: dict[str, Any] = _FOR_ALL | {
    "xla_cpu_use_fusion_emitters": False,
    # A sum stays one kernel. It adds up its terms one by one, which suits float64 only.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
    # Each part of the code is copied for a thread of its own. The default is 32 parts.
    "xla_cpu_parallel_codegen_split_count": min(2 * (os.cpu_count() or 1), 32),
}
# A loop over so few nodes may move under 1 kB too, and so its barriers must be dropped.
FEW_NODES = 1024 // 8
FOR_FEW_NODES = FOR_MANY_KERNELS | {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# Trying out kernels takes a GPU longer than all of this package's small products do.
_ON_A_GPU = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_UNTRACED = get_opaque_trace_state()
# The room for all programs, in equations of their jaxprs. On a CPU, four equations take about one
# memory map and 50 kB.
_ROOM = 56_000
_KEPT = 0.75  # Freeing programs takes a full garbage collection, so many go at a time.
_LEAST_SIZE = 50  # Even an empty program maps some memory.


@dataclasses.dataclass(frozen=True, eq=False)
class UserCode:
    """The jaxpr of a user's function. A program that depends on one serves few problems."""

    jaxpr: Any


def is_tracing() -> bool:
    """Tell whether a JAX transformation is under way."""
    return get_opaque_trace_state() != _UNTRACED


def jit(
    function: Callable[_P, _R],
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    on_cpu: Mapping[str, Any] | None = None,
    **options: Any,
) -> Callable[_P, _R]:
    """Compile `function`, as `jax.jit` does. The `options` must not describe its arguments.

    `on_cpu` has further options for the compiler, such as `FOR_ELEMENTWISE`.
    """
    static, donated = ([x] if isinstance(x, int) else x for x in (static_argnums, donate_argnums))
    programs = Programs()

    def built(tree: Any, leaves: list[Any], is_nested: bool) -> tuple[Any, Any]:
        def flat(*leaves: Any) -> Any:
            args, kwargs = tree.unflatten(leaves)
            return function(*(x.value if isinstance(x, _Static) else x for x in args), **kwargs)

        flat.__name__ = flat.__qualname__ = getattr(function, "__name__", "program")
        numbered = tree.unflatten(range(len(leaves)))[0] if donated else ()
        run = jax.jit(
            flat,
            donate_argnums=jax.tree.leaves([numbered[k] for k in donated]),
            compiler_options=None if is_nested else compiler_options(on_cpu, platform()),
            **options,
        )
        return run, run.trace(*leaves).jaxpr  # The call reuses this trace.

    def call(*args: Any, **kwargs: Any) -> Any:
        if static:
            args = tuple(_Static(x) if k in static else x for k, x in enumerate(args))
        (leaves, tree), is_nested = jax.tree.flatten((args, kwargs)), is_tracing()
        # The compiler's options depend on the first two.
        key = is_nested, jax.default_device.value, *map(kind_of, leaves)
        program = programs.get(tree, key, lambda: built(tree, leaves, is_nested))
        return program(*leaves)

    return functools.wraps(function)(call)


def compiler_options(on_cpu: Mapping[str, Any] | None, target: str) -> dict[str, Any]:
    wanted = {"cpu": on_cpu or {}, "gpu": _ON_A_GPU}.get(target, {})
    return _SAFE_OPTIONS | (_known(*wanted.items()) if wanted else {})


@functools.cache
def _known(*options: tuple[str, Any]) -> dict[str, Any]:
    """Try options on a tiny program, and leave out any that a later XLA has dropped."""
    try:
        jax.jit(jax.lax.optimization_barrier).lower(0).compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return _known(options[0]) | _known(*options[1:]) if options[1:] else {}
    return dict(options)


def filter_jit(
    function: Callable[_P, _R], on_cpu: Mapping[str, Any] | None = None
) -> Callable[_P, _R]:
    """Compile `function`, with all but the arrays held static, as `equinox.filter_jit` does."""

    @functools.partial(jit, on_cpu=on_cpu)
    @functools.wraps(function)
    def on_arrays(parts: Any) -> Any:
        args, kwargs = _joined(*parts)
        return _split(function(*args, **kwargs))

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return _joined(*jax.block_until_ready(on_arrays(_split((args, kwargs)))))

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def _split(tree: Any) -> tuple[list[Any], Any]:
    """Separate the arrays of a pytree from the rest, which becomes a pytree with no leaves."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if eqx.is_array(x) else x for x in leaves)
    return [x for x in leaves if eqx.is_array(x)], _Static((structure, others))


def _joined(arrays: list[Any], rest: Any) -> Any:
    (structure, others), remaining = rest.value, iter(arrays)
    return structure.unflatten([next(remaining) if x is None else x for x in others])


def kind_of(leaf: Any) -> tuple[Any, Any]:
    """Return the shape and the type of an argument. Those of an array's `aval` are read fastest."""
    kind = getattr(leaf, "aval", leaf)
    return getattr(kind, "shape", None), getattr(kind, "dtype", None)


@dataclasses.dataclass
class _Entry:
    program: Any
    size: int
    has_users_code: bool
    last_use: int


class Programs:
    """The programs of one function, for each structure, shape and type of its arguments."""

    def __init__(self) -> None:
        self.programs: dict[Any, _Entry] = {}
        _caches.add(self)

    def get(self, tree: Any, kinds: Any, build: Callable[[], Any]) -> Any:
        """Return the program for such arguments. `build` returns a new one, and its jaxpr."""
        if (entry := self.programs.get(key := (tree, kinds))) is None:
            program, jaxpr = build()
            entry = _Entry(program, _LEAST_SIZE + _size(jaxpr), _has_users_code(tree), 0)
            if _forget_beyond(_ROOM - entry.size):
                gc.collect()  # A trace leaves cycles, which would keep its program alive for long.
            entry = self.programs.setdefault(key, entry)  # Another thread may have been first.
        entry.last_use = next(_uses)
        return entry.program


_caches: weakref.WeakSet[Programs] = weakref.WeakSet()
_uses = itertools.count()


def _forget_beyond(room: int) -> bool:
    """Forget some programs if they do not all fit in `room`, and tell whether any was forgotten.

    Those with a user's code and those without form two queues, and the larger queue loses its
    oldest. However many problems pass by, the programs that they share then keep half the room.
    """
    entries = [(x, *entry) for x in list(_caches) for entry in x.programs.copy().items()]
    entries.sort(key=lambda entry: -entry[2].last_use)
    queues = [[x for x in entries if x[2].has_users_code == kind] for kind in (True, False)]
    sizes = [sum(program.size for *_, program in queue) for queue in queues]
    is_full = sum(sizes) > room
    while is_full and sum(sizes) > max(_KEPT * room, 0):
        larger = sizes.index(max(sizes))
        cache, key, program = queues[larger].pop()
        cache.programs.pop(key, None)
        sizes[larger] -= program.size
    return is_full


def _size(jaxpr: Any) -> int:
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    return len(jaxpr.eqns) + sum(map(_size, inner))


def _has_users_code(static: Any) -> bool:
    if isinstance(static, PyTreeDef):
        static = [static.node_data(), *static.children()]
    if isinstance(static, _Static):
        static = [static.value]
    if isinstance(static, tuple | list):
        return any(map(_has_users_code, static))
    return isinstance(static, UserCode)

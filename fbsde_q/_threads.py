"""Work on several cores of the host. XLA and NumPy release Python's lock while they run."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.xla_client import execution_stream_id

_Result = TypeVar("_Result")

_CORES = os.cpu_count() or 1
_THREADS = min(_CORES, 4)  # More would only wait for the interpreter, which compiling does not use.
# A caller that ran further ahead than so many calls would check `max_seconds` too early.
_LONGEST_BACKLOG = 500
_PART = 2**17  # The entries of an array whose intermediate results stay in the cache.
_background = ThreadPoolExecutor(_CORES)
_streams = itertools.count(1)


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Start a call that waits for no other."""
    return _background.submit(_with_these_settings(), function)


def map_in_threads(function: Callable[[Any], _Result], items: Iterable[Any]) -> list[_Result]:
    """Map `function` over `items` on several cores. As in JAX, overflow gives no warning."""
    quiet = np.errstate(all="ignore")(function)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(functools.partial(_with_these_settings(), quiet), items))


def map_over_parts(
    function: Callable[[np.ndarray], _Result], array: np.ndarray, axis: int
) -> list[_Result]:
    """Split a large array along `axis`, and map `function` over the parts on several cores."""
    parts = np.array_split(array, min(-(-array.size // _PART), array.shape[axis]), axis)
    return map_in_threads(function, parts) if parts[1:] else [function(array)]


class Beside(Generic[_Result]):
    """A long call that may run on another core, and that is cancelled on leaving the context.

    The call takes a `tick`, which it must call often. If it was never started, `result` runs it.
    """

    def __init__(self, call: Callable[[Any], _Result], tick: Callable[..., object]) -> None:
        self._call, self._tick, self._is_wanted = call, tick, True
        self._future: Future[_Result] | None = None

    def start(self) -> None:
        if self._future is None:
            pool = ThreadPoolExecutor(1)
            self._future = pool.submit(_with_these_settings(), self._call, self._checked_tick)
            pool.shutdown(wait=False)

    def result(self) -> _Result:
        return self._call(self._tick) if self._future is None else self._future.result()

    def _checked_tick(self, *steps: int) -> None:
        if not self._is_wanted:
            raise CancelledError
        self._tick(*steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_wanted = False
        wait([self._future] if self._future else [])


def out_of_order() -> AbstractContextManager[None]:
    """Let a program that is launched in this context run on any free core once its inputs exist.

    On a CPU, XLA runs the programs of one stream one after another, and each thread is a stream.
    """
    return execution_stream_id(next(_streams))


class Backlog:
    """Calls that must run in their order, each once its program has compiled in the background.

    They wait until a result is needed. Meanwhile the caller goes on to trace the next programs,
    and so they all compile side by side.
    """

    def __init__(self) -> None:
        self._calls = collections.deque[Callable[[], None]]()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self.work_off(left=_LONGEST_BACKLOG)

    def work_off(self, left: int = 0) -> None:
        """Run calls until at most so many are `left`."""
        while len(self._calls) > left:
            self._calls.popleft()()


def _with_these_settings() -> Callable[..., Any]:
    """Return a way to call a function in another thread. JAX keeps its settings by thread."""
    is_double, device = jnp.result_type(float) == jnp.float64, jax.default_device.value

    def run(function: Callable[..., Any], *args: Any) -> Any:
        with jax.enable_x64(is_double), jax.default_device(device):
            return function(*args)

    return run

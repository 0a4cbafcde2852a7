"""Bound the memory that a stored function needs at one point, without running it."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from .._problem.errors import StorageError
from .._problem.jaxprs import inner_jaxprs

# The numbers that any function may hold at once. A batch of 4,096 points then takes 2 GB.
_FREE = 2**17
# It may also hold so many copies of its own constants, and of a square matrix over its arguments.
_COPIES = 8


class Refused(Exception):
    """A file may not hold a function. The argument says why, as in "needs ..." or "calls ..."."""


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turn the refusal of the function `name` into a `StorageError`."""
    try:
        yield
    except Refused as reason:
        raise StorageError(
            f"The stored {name} is refused, because it {reason}. fq.load(path, problem) opens the "
            "file without running its functions."
        ) from None


class Step(NamedTuple):
    """An operation, by the variables that it reads and the sizes of those that it defines."""

    operands: Sequence[Hashable]
    results: Mapping[Hashable, int]
    inner: int = 0  # The peak of the loop body or the function that it runs.


def size(shape: Iterable[int]) -> int:
    """Count the entries of an array. An empty axis counts as one, as a sum over it would."""
    return math.prod(max(k, 1) for k in shape)


def allowance(constants: int, inputs: Iterable[Sequence[int]]) -> int:
    """Return how many numbers a function may hold, given its constants and its input shapes."""
    return _FREE + _COPIES * (constants + max(map(size, inputs), default=1) ** 2)


def check(needed: int, allowed: int) -> None:
    if needed > allowed:
        raise Refused(f"needs {needed:,} numbers at one point, where the limit is {allowed:,}")


def peak(steps: Sequence[Step]) -> int:
    """Return the most numbers held at once, if each variable is freed after its last use."""
    last = {x: k for k, step in enumerate(steps) for x in step.operands}
    freed, held, most = [0] * len(steps), 0, 0
    for k, step in enumerate(steps):
        for variable, count in step.results.items():
            held += count
            freed[max(last.get(variable, k), k)] += count
        most = max(most, held + step.inner)
        held -= freed[k]
    return most


def of_jaxpr(jaxpr: Any) -> int:
    """Return the `peak` of a jaxpr, not counting its inputs."""

    def variables(atoms: Any) -> list[Any]:
        return [x for x in atoms if not isinstance(x, Literal)]

    def step(equation: Any) -> Step:
        results = {x: size(x.aval.shape) for x in equation.outvars}
        inner = max(map(of_jaxpr, inner_jaxprs(equation)), default=0)
        return Step(variables(equation.invars), results, inner)

    return peak([*map(step, jaxpr.eqns), Step(variables(jaxpr.outvars), {})])

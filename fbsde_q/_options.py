"""Check the arguments of `solve`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ._adaptive.request import Request
from ._arrays import is_float64
from ._bellman import phases
from ._bellman.cost import Cost
from ._bellman.time_grid import SLACK, TimeGrid
from ._devices import Layout, Resources, default_memory
from ._error.scope import Scope
from ._io.checkpoint import Checkpoint
from ._limits import Failure, Limits, Progress
from ._network.block import Block
from ._network.kernel_block import KernelBlock
from ._plan import check_piecewise, needs_continuous_control, needs_grid
from ._problem.errors import DomainError, ProblemError, device_list, generator, not_one_of, number
from ._problem.problem import Problem
from ._problem.product import Product
from ._problem.schedule import Schedule
from ._problem.sets import Box
from ._results import queries
from ._spaces.kinds import Grid, MeshFree, Representation

_P = ParamSpec("_P")
_R = TypeVar("_R")

METHODS = ("dqn", "grid")
_COVERS = ("q", "value")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Request):
    """The checked arguments of `solve`, with those that choose the scheme and train the network."""

    block: Block | None
    time_grid: TimeGrid | None  # None for continuous control.
    rng: np.random.Generator
    uses_differences: bool  # Whether finite differences solve the HJB equation.

    @staticmethod
    def checked(
        problem: Problem,
        eps: Any,
        method: Any,
        block: Any,
        representation: Any,
        times: Any,
        key: Any,
        limits: Limits,
    ) -> "Options":
        if method not in (*METHODS, None):
            raise ProblemError(not_one_of("method", method, METHODS))
        if method == "grid" and block is not None:
            raise ProblemError("block is the network's layer, and method='grid' has no network.")
        if problem.horizon == math.inf and not isinstance(block, KernelBlock | None):
            raise ProblemError("With horizon=inf, no block but KernelBlock() is supported.")
        is_all = isinstance(times, str) and times == "all"
        listed = None if is_all or times is None else _listed(problem.horizon, times)
        representation = _instance("representation", representation, Representation, Grid())
        _check_support(problem, representation, limits.resources.layout, block, is_all, listed)
        wants_network = method == "dqn" or block is not None
        uses_differences = (
            fits_differences(problem) and representation == Grid() and not wants_network
        )
        check_piecewise(problem)
        if is_all and problem._dates and problem.delta is not None:
            raise ProblemError(
                "times='all' is not supported with an Event and a delta. List the "
                "times, or use delta=None."
            )
        is_mixed = problem.jumps or any(
            isinstance(x, Product) for x in (problem.states, problem.actions)
        )
        if is_mixed and not isinstance(block, KernelBlock | None):
            raise ProblemError(
                "With jumps or a list of sets, no block but KernelBlock() is supported."
            )
        is_piecewise = not uses_differences and not isinstance(representation, MeshFree)
        if is_mixed and is_piecewise and limits.resources.layout.count > 1:
            raise ProblemError("With jumps or a list of sets, devices is not supported. Use one.")
        is_halved = problem.delta is None and not uses_differences
        if is_halved and (feature := needs_differences(problem, is_all)):
            raise ProblemError(
                f"{feature} is not supported with delta=None, except by finite differences: on "
                "Grid(), with no network, in up to 3 continuous states and 3 continuous actions."
            )
        has_network = method != "grid" and not uses_differences
        return Options(
            eps=number("eps", eps),
            block=_instance("block", block, Block, KernelBlock()) if has_network else None,
            representation=representation,
            time_grid=_time_grid(problem, listed, is_all and problem.horizon < math.inf),
            listed=listed,
            rng=generator(key),
            limits=limits,
            is_all=is_all,
            uses_differences=bool(uses_differences),
        )

    def covering(self, problem: Problem, covers: Any, where: Any) -> "Options":
        if not (isinstance(covers, str) and covers in _COVERS):
            raise ProblemError(not_one_of("covers", covers, _COVERS))
        if where is not None and isinstance(self.representation, MeshFree):
            raise ProblemError("where is not for MeshFree(start), which covers its start alone.")
        corners = None if where is None else _corners(problem.states, where)
        return dataclasses.replace(self, scope=Scope(covers == "q", corners))

    def resuming(self, checkpoint: Any, identity: Callable[[], Any], model: Any) -> "Options":
        """Add the `checkpoint`, if any. `identity` returns the fingerprint of the problem."""
        if checkpoint is None:
            return self
        if self.limits.resources.layout.spans_processes:
            raise ProblemError("checkpoint does not work across processes.")
        limits = dataclasses.replace(
            self.limits, checkpointed=Checkpoint(checkpoint, identity(), model)
        )
        return dataclasses.replace(self, limits=limits)

    @property
    def targets_share(self) -> float:
        """The share of eps that value iteration may use."""
        if self.block is None or isinstance(self.representation, MeshFree):
            return 1
        return max(self.block._targets_share, 0.7 * (self.time_grid is None))

    def refusal(self, cost: Cost, depth: int) -> Failure | None:
        """Return a failure if the grid is too large for the block."""
        memory = self.limits.resources.max_memory
        return self.block._refusal(cost, depth, memory) if self.block else None


def on_its_devices(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make all the work of `function` run on the platform that its keyword `devices` names."""

    @functools.wraps(function)
    def placed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with Layout.of(device_list(kwargs.get("devices"))).as_default():
            return function(*args, **kwargs)

    return placed


def checked_limits(devices: Any, max_memory: Any, max_seconds: Any, progress: Progress) -> Limits:
    layout = Layout.of(device_list(devices))
    if layout.platform == "tpu" and is_float64():
        raise ProblemError(
            "A TPU has no true float64, so the error estimate would not hold. Turn jax_enable_x64 "
            "off, or pass devices=jax.devices('cpu')."
        )
    memory = default_memory() if max_memory is None else number("max_memory", max_memory)
    seconds = math.inf if max_seconds in (None, math.inf) else number("max_seconds", max_seconds)
    if seconds < math.inf and layout.spans_processes:
        raise ProblemError(
            "max_seconds does not work across processes: one would stop, and the rest wait."
        )
    return Limits(Resources(int(memory), layout), seconds, progress=progress)


def fits_differences(problem: Problem) -> bool:
    return problem.delta is None and problem._has_few_axes


def needs_differences(problem: Problem, is_all: bool, has_kernel: bool = False) -> str | None:
    """Name the first feature in use that needs finite differences under continuous control."""
    used = {
        "times='all'": is_all and problem.horizon < math.inf,
        "An unbounded box of actions": not problem.actions._is_bounded,
    }
    others = needs_continuous_control(problem, has_kernel)
    return next((name for name, is_used in used.items() if is_used), others)


def _check_support(
    problem: Problem,
    representation: Representation,
    layout: Layout,
    block: Any,
    is_all: bool,
    listed: tuple[float, ...] | None,
) -> None:
    is_free = isinstance(representation, MeshFree)
    used = {
        needs_grid(problem, layout, is_free): True,
        "times='all'": is_all,
        f"block={type(block).__name__}()": isinstance(block, Block)
        and (is_free or not isinstance(block, KernelBlock)),
        "times other than 0": is_free and any(listed or ()),
        "horizon=inf": is_free and problem.horizon == math.inf,
    }
    for feature, is_used in used.items():
        if feature and is_used and not isinstance(representation, Grid):
            name = type(representation).__name__
            raise ProblemError(f"{feature} is not supported with {name}. Use Grid().")


def _corners(states: Box, where: Any) -> np.ndarray:
    is_box = isinstance(where, Box)
    try:
        given = queries.points("where", [where.low, where.high] if is_box else where, states)[0]
    except DomainError as error:
        raise ProblemError(f"where must be a Box or points, within the states. {error}") from None
    points = np.reshape(given, (-1, states.dim))
    if not len(points) or (is_box and where.dim != states.dim):
        raise ProblemError(f"where must have points of {states.dim} states each; got {where!r}.")
    wraps, period = np.array(states.boundary)[:, 0] == "periodic", states.high - states.low
    is_beyond = wraps & ((points < states.low) | (points > states.high))
    if is_box:  # A box that wraps around a periodic axis covers the whole period.
        return np.where(is_beyond.any(axis=0), [states.low, states.high], points)[:, None]
    return np.stack([np.where(is_beyond, states.low + (points - states.low) % period, points)] * 2)


def _instance(field: str, given: Any, kind: type, default: Any) -> Any:
    if not isinstance(given, kind | None):
        name = type(default).__name__
        raise ProblemError(f"{field} must be an object such as fbsde_q.{name}(); got {given!r}.")
    return default if given is None else given


def _time_grid(problem: Problem, listed: tuple[float, ...] | None, is_all: bool) -> TimeGrid | None:
    if problem.delta is None:
        return None
    decisions = Schedule.of(problem.horizon, problem.delta)
    return phases.first(decisions) if is_all else TimeGrid(decisions, listed)


def _listed(horizon: float, times: Any) -> tuple[float, ...] | None:
    """Check and sort `times`. Return None for an infinite horizon, where all times are alike."""
    wanted = f"times must be 'all', or one or more times in [0, {horizon:g}]"
    try:
        listed = np.unique(np.asarray(times, dtype=float))
    except (TypeError, ValueError):
        raise ProblemError(f"{wanted}; got {times!r}.") from None
    outside = ~(np.abs(listed / horizon - 0.5) <= 0.5 + SLACK)
    if listed.size == 0 or outside.any():
        raise ProblemError(f"{wanted}; got {listed[outside][:3].tolist()}.")
    return tuple(listed.clip(0, horizon).tolist()) if horizon < math.inf else None

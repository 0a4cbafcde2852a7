"""`solve`, which follows the proof of the paper's Theorem 4.4."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from ._adaptive.level import Level
from ._io import fingerprint
from ._limits import Limits
from ._network.block import Block
from ._network.dqn import DQN
from ._options import Options, checked_limits, needs_differences, on_its_devices
from ._problem.errors import (
    ToleranceError,
    flag,
    names_its_keywords,
    raises_only_its_own,
)
from ._problem.model import Model, model_of
from ._problem.problem import Problem
from ._problem.sets import Box
from ._results.reflection import warn_if_exploited
from ._results.report import Report
from ._solution import Opaque, Solution
from ._solvers.stages import Outcome, solved
from ._spaces.kinds import Representation
from ._views.progress import progress_bar


@names_its_keywords
@raises_only_its_own
@on_its_devices
def solve(
    problem: Problem,
    eps: float,
    *,
    method: str | None = None,
    block: Block | None = None,
    representation: Representation | None = None,
    times: Literal["all"] | ArrayLike | None = None,
    covers: str = "q",
    where: Box | ArrayLike | None = None,
    key: PRNGKeyArray | int = 0,
    devices: Sequence[Any] | int | None = None,
    max_memory: float | None = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    throw: bool = True,
) -> Solution:
    """Compute Q, the value and the policy, to within `sol.error` <= `eps` all over the box.

    Args:
        eps: the largest absolute error, in the units of the reward.
        method: `"dqn"` answers from a trained network. `"grid"` answers from the value-iteration
            targets, with no training. By default it is the network, except with `delta=None` on the
            default grid: there, as with `"grid"`, the HJB equation is solved without one.
        block: the network's layer: `KernelBlock()`, which is the default, `DenseBlock()`,
            `FourierBlock()` or `DeepONetBlock()`.
        representation: `Grid()`, which is the default, `Chebyshev()`, `SparseGrid()`,
            `TensorTrain()` or `MeshFree(start)`. With the last, eps holds only for the value at the
            start.
        times: where eps must hold: at the decision times by default, at a list of times, or at
            `"all"` of [0, T], which takes 7 sweeps or more a level. With `delta=None` the default
            is 0, T/4, T/2 and 3T/4.
        covers: with `"value"`, eps covers the value, and Q only at the best action. It is faster.
        where: a `Box` within the states, or points of shape (N, n). eps then holds only there.
        key: a JAX key or a seed, for the training. On a CPU, the same key gives the same result.
        devices: JAX devices to share the work, such as `jax.devices()`, or how many to take.
        max_memory: the bytes that the arrays may take in all. By default 4 GB. On accelerators it
            is most of one's memory, up to half of the host's, where the tables are kept.
        max_seconds: when to give up. The solve may overrun by one compilation or a few steps, or
            to finish a first coarse grid. If eps needs more time or memory than these limits, it
            seeks the best answer within them.
        progress: whether to show a bar. By default it shows on terminals and in notebooks.
        checkpoint: a file that keeps each level of refinement and each round of training as it is
            finished. The same call then resumes from it, with the result of an unbroken run.
        throw: if False, return the best solution found even if it misses eps. If there is none at
            all, the error is still raised.

    Raises:
        ProblemError: the problem or an argument is not valid.
        ToleranceError: eps is out of reach. It says why, and carries the best `.solution`.
        StorageError: the checkpoint cannot be written or read, or is that of another problem.
    """
    model = model_of(problem)
    flag("throw", throw)
    with progress_bar(progress) as bar:
        limits = checked_limits(devices, max_memory, max_seconds, bar)
        given = functools.partial(Options.checked, problem, eps)
        options = given(method, block, representation, times, key, limits)
        options = options.covering(problem, covers, where)
        identity = functools.partial(fingerprint.of_problem, problem, model)
        outcome = solved(problem, model, options.resuming(checkpoint, identity, model))

    def network() -> DQN:
        afresh = Limits(limits.resources, math.inf)
        with limits.resources.layout.as_default():
            return network_for(problem, model, given("dqn", None, None, times, key, afresh))

    is_lazy = (
        method is None
        and options.uses_differences
        and not needs_differences(problem, options.is_all)
    )
    return _solution(outcome, options, throw, network if is_lazy else None)


def network_for(problem: Problem, model: Model, options: Options) -> DQN:
    """Train the DQN for a finite-difference solution. The DQN keeps the plan of its training."""
    solution = _solution(solved(problem, model, options), options, throw=True)
    assert solution.network is not None
    return dataclasses.replace(solution.network, _plan=solution.plan)


def best_level(problem: Problem, options: Options) -> tuple[Solution, Level]:
    """Solve the problem, and return the solution and its best level even if they miss eps."""
    outcome = solved(problem, model_of(problem), options)
    solution = _solution(outcome, options, throw=False)
    assert outcome.run.best is not None
    return solution, outcome.run.best


def _solution(
    outcome: Outcome, options: Options, throw: bool, train: Callable[[], DQN] | None = None
) -> Solution:
    """Assemble the solution and its report. With `throw`, raise if it misses eps."""
    level, sampler, failure = outcome.run.best, outcome.sampler, outcome.failure
    cause = failure.cause if failure else None
    if level is None:
        verdict = "was not reached" if failure and failure.is_late else "is out of reach"
        raise ToleranceError(f"eps={options.eps:g} {verdict}. {cause}")
    facts = level.where, outcome.run.history, {"targets": options.limits.elapsed}, cause
    report = Report("grid", options.eps, level.terms, *facts)
    report = dataclasses.replace(report, **{"scope": str(options.scope), **level.facts})
    values, network = level.values, None
    if (fits := [x.fit for x in outcome.trained if x.fit]) and len(fits) == len(values):
        values, (network, *coarser) = tuple(x.table for x in fits), (x.network for x in fits)
        contraction = float(np.exp(-sampler.rates.min() * level.plan.delta))
        layers = outcome.trained[0].layers
        report = report._trained(network, outcome.network_error, layers, contraction, level.plan)
        network = DQN(network._block, next(iter(coarser), None))
    errors = level.local and level.local.table(options.scope, report.error)
    parts = level.plan, values, network, Opaque(report, train, errors)
    solution = Solution._of(sampler.problem._sign, sampler.model, *parts)
    warn_if_exploited(sampler, solution._table, report.eps)
    if cause and throw:
        missed = f"eps={report.eps:g} was not reached; the best error is {report.error:.2g}."
        raise ToleranceError(f"{missed} {report._named(cause)}", solution)
    return solution

"""`solve`, which follows the proof of Theorem 4.4, and `solve_fixed`, which is one pass of it."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from ._accuracy.limits import Stop
from ._bellman.operator import Splitting
from ._bellman.plan import Plan, plan_for
from ._bellman.sweep import sweep
from ._devices import Layout
from ._network.block import Block
from ._network.dqn import DQN
from ._options import Options
from ._problem.errors import ProblemError, ToleranceError, device_list, names_its_keywords
from ._problem.model import Model, model_of
from ._problem.problem import Problem
from ._representations.kinds import Representation
from ._search import search_for
from ._solution.progress import progress_bar
from ._solution.solution import Solution


@names_its_keywords
def solve(
    problem: Problem,
    eps: float,
    *,
    method: str = "dqn",
    block: Block | None = None,
    representation: Representation | None = None,
    times: Literal["all"] | ArrayLike | None = None,
    key: PRNGKeyArray | int = 0,
    devices: Sequence[Any] | int | None = None,
    max_memory: float | None = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    throw: bool = True,
) -> Solution:
    """Q, the value and the policy, within `sol.error` <= `eps` of the truth all over the box.

    Args:
        eps: the largest absolute error, in the units of the reward.
        method: `"dqn"` answers from a trained network. `"grid"` answers from the value-iteration
            targets, with no training.
        block: the network's layer: `KernelBlock()`, which is the default, `DenseBlock()`,
            `FourierBlock()` or `DeepONetBlock()`.
        representation: `Grid()`, which is the default, `Chebyshev()`, `SparseGrid()` or
            `MeshFree(start)`. With the last, eps holds only for the value at the start.
        times: where eps must hold: at the decision times by default, at a list of times, or at
            `"all"` of [0, T], which takes 7 sweeps or more for each one. With `delta=None` the
            default is 0, T/4, T/2 and 3T/4.
        key: a JAX key or a seed, for the training. The same key gives the same result.
        devices: JAX devices to share the work, such as `jax.devices()`, or how many to take.
        max_memory: the bytes that the arrays may take in all. By default 4 GB, or most of each GPU.
        max_seconds: when to give up. It is checked after each decision time of a sweep.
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
    options = Options.checked(
        problem,
        eps,
        method,
        block,
        representation,
        times,
        key,
        devices,
        max_memory,
        max_seconds,
        progress,
        throw,
    ).resuming(checkpoint, problem, model)
    search, cause = search_for(problem, model, options), None
    with progress_bar(progress) as bar:
        try:
            search.run(bar)
        except Stop as stop:
            cause = str(stop)
    if not search.has_answer:
        raise ToleranceError(f"eps={options.eps:g} is out of reach. {cause}")
    solution = search.solution(cause)
    if cause is not None and throw:
        raise ToleranceError(
            f"eps={options.eps:g} was not reached; the best error is {solution.error:.2g}. {cause}",
            solution,
        )
    return solution


@names_its_keywords
def solve_fixed(
    problem: Problem,
    plan: Plan,
    network: DQN | None = None,
    *,
    devices: Sequence[Any] | int | None = None,
) -> Solution:
    """One pass at the discretisation `plan`, with no refinement and no estimate of its error.

    It is pure, so it works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        plan: `sol.plan` of an earlier solve on the same states and actions, or `Plan.uniform(...)`.
        network: `sol.network` of an earlier solve, to stand in for the Bellman operator.
        devices: as for `solve`. Each holds its share of the table.
    """
    model, plan = model_of(problem), plan_for(problem, plan, Layout.of(device_list(devices)))
    if not isinstance(network, DQN | None):
        raise ProblemError(f"network must be `sol.network` of an earlier solve; got {network!r}.")
    return _one_pass(problem._sign, model, plan, network)


def _one_pass(sign: int, model: Model, plan: Plan, network: DQN | None) -> Solution:
    coarser, plan = plan._coarser, dataclasses.replace(plan, _coarser=None)
    table = sweep(Splitting(), model, plan) if network is None else network._table(model, plan)
    solution = Solution._of(sign, model, plan, table, network)
    if coarser is None:
        return solution
    coarse = _one_pass(sign, model, coarser, network and (network._coarser or network))
    return solution._extrapolated(coarse, plan._gain)

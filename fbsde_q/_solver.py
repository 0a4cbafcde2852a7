"""`solve`, which follows the proof of Theorem 4.4, and `solve_fixed`, which is one pass of it."""

from collections.abc import Sequence
from typing import Any, Literal

from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from ._accuracy.limits import Progress, Stop
from ._accuracy.refinement import Refinement
from ._bellman.operator import Splitting
from ._bellman.plan import Plan, plan_for
from ._bellman.sweep import sweep
from ._devices import Layout
from ._network.audit import Audit, audit
from ._network.block import Block
from ._network.dqn import DQN, Fit, train
from ._network.targets import Targets
from ._options import Options
from ._problem.errors import ProblemError, ToleranceError, device_list, names_its_keywords
from ._problem.model import model_of
from ._problem.problem import Problem
from ._representations.grid import Grid
from ._solution.progress import progress_bar
from ._solution.report import Report
from ._solution.solution import Solution


@names_its_keywords
def solve(
    problem: Problem,
    eps: float,
    *,
    method: str = "dqn",
    block: Block | None = None,
    representation: Grid | None = None,
    times: Literal["all"] | ArrayLike | None = None,
    key: PRNGKeyArray | int = 0,
    devices: Sequence[Any] | int | None = None,
    max_memory: float | None = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Solution:
    """Q, the value and the policy, with |Q - Q*| <= `sol.error` <= `eps` all over the box.

    Args:
        eps: the largest absolute error, in the units of the reward.
        method: `"dqn"` answers from a trained network. `"grid"` answers from the value-iteration
            targets, with no training.
        block: the network's layer: `KernelBlock()`, which is the default, `DenseBlock()`,
            `FourierBlock()` or `DeepONetBlock()`.
        representation: `Grid()` by default.
        times: where eps must hold: at the decision times by default, at a list of times, or at
            `"all"` of [0, T], which takes 7 sweeps or more for each one.
        key: a JAX key or a seed, for the training. The same key gives the same result.
        devices: JAX devices to share the work, such as `jax.devices()`, or how many to take.
        max_memory: the bytes that the arrays may take in all. By default 4 GB, or most of each GPU.
        max_seconds: when to give up. It is checked after each decision time of a sweep.
        progress: whether to show a bar. By default it shows on terminals and in notebooks.
        throw: if False, return the best solution found even if it misses eps.

    Raises:
        ProblemError: the problem or an argument is not valid.
        ToleranceError: eps is out of reach. It says why, and carries the best `.solution`.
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
    )
    eps, limits = options.eps, options.limits
    refinement = Refinement(
        problem, model, options.timetable, options.degree, limits, options.admit
    )
    training, cause = _Training(options), None
    with progress_bar(progress) as bar:
        try:
            # Value iteration, on a grid fine enough to leave part of eps for the network.
            level = refinement.run(eps, options.targets_share, bar)
            if options.block is not None:
                swept, importance = level.estimate, level.reach.importance
                iterates = swept.table, swept.terminal, swept.values
                targets = Targets(model, level.plan, *iterates, importance)
                training.run(options.block, targets, eps - level.error, bar)
        except Stop as stop:
            cause = str(stop)
    if refinement.best is None:
        raise ToleranceError(f"eps={eps:g} is out of reach. {cause}")

    level, fit = refinement.best, training.best
    report = Report.of(
        problem, eps, level, refinement.history, fit, training.audit, limits.elapsed, cause
    )
    table, network = (level.estimate.table, None) if fit is None else (fit.table, fit.network)
    solution = Solution._of(problem._sign, model, level.plan, table, network, report)
    if cause is not None and throw:
        raise ToleranceError(
            f"eps={eps:g} was not reached; the best error is {report.error:.2g}. {cause}", solution
        )
    return solution


class _Training:
    """The loop over rounds. `best` and its `audit` hold what it has found, also after a `Stop`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.best: Fit | None = None
        self.audit: Audit | None = None

    def run(self, block: Block, targets: Targets, budget: float, bar: Progress) -> None:
        """Train until the network is within `budget` of its targets."""
        rng, limits = self.options.rng, self.options.limits
        for fit in train(block, targets, rng, limits.timed(bar("training", None))):
            if self.best is None or fit.error < self.best.error:
                self.best = fit
            if fit.error <= budget:
                break
        assert self.best is not None
        tick = bar("measuring", targets.plan._timetable.size)
        self.audit = audit(self.best.network, targets, rng, tick)
        if self.best.error > budget:
            raise Stop(
                f"The network stays {self.best.error:.2g} from its targets, and may use "
                f"{budget:.2g}. Try a wider block, tied=False, another key, or method='grid'."
            )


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
    table = sweep(Splitting(), model, plan) if network is None else network._table(model, plan)
    return Solution._of(problem._sign, model, plan, table, network)

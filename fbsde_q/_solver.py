"""`solve`, which follows the proof of Theorem 4.4, and `solve_fixed`, which is one pass of it."""

from jaxtyping import PRNGKeyArray

from ._accuracy.limits import Progress, Stop, Tick
from ._accuracy.refinement import Refinement
from ._bellman.operator import Splitting
from ._bellman.plan import Plan
from ._bellman.sweep import sweep
from ._network.dqn import DQN, Fit, train
from ._network.kernel_block import KernelBlock
from ._network.targets import Targets
from ._options import Options, check_fixed
from ._problem.errors import ToleranceError, names_its_keywords
from ._problem.model import model_of
from ._problem.problem import Problem
from ._problem.schedule import Schedule
from ._representations.grid import Grid
from ._solution.progress import progress_bar
from ._solution.report import Report
from ._solution.solution import Solution

# The share of eps that the targets may use when a network is to follow them.
_TARGETS_SHARE = 0.9


@names_its_keywords
def solve(
    problem: Problem,
    eps: float,
    *,
    method: str = "dqn",
    block: KernelBlock | None = None,
    representation: Grid | None = None,
    key: PRNGKeyArray | int = 0,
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
        block: the network's layer. `KernelBlock()` by default.
        representation: `Grid()` by default.
        key: a JAX key or a seed, for the training. The same key gives the same result.
        max_memory: the bytes that the arrays may take. By default 4 GB, or most of a GPU.
        max_seconds: when to give up. It is checked after each decision time of a sweep.
        progress: whether to show a bar. By default it shows on terminals and in notebooks.
        throw: if False, return the best solution found even if it misses eps.

    Raises:
        ProblemError: the problem or an argument is not valid.
        ToleranceError: eps is out of reach. It says why, and carries the best `.solution`.
    """
    options = Options.checked(
        eps, method, block, representation, key, max_memory, max_seconds, progress, throw
    )
    eps, limits, model = options.eps, options.limits, model_of(problem)
    schedule = Schedule(problem.horizon, problem.delta)
    refinement = Refinement(problem, model, schedule, options.degree, limits)
    fits: list[Fit] = []
    cause = None
    with progress_bar(progress) as bar:
        try:
            # Value iteration, on a grid fine enough to leave part of eps for the network.
            level = refinement.run(eps, _TARGETS_SHARE if method == "dqn" else 1, bar)
            if method == "dqn":
                swept = level.estimate
                targets = Targets(
                    model, level.plan, schedule, swept.table, swept.values, level.reach.importance
                )
                _train(options, targets, eps - level.error, bar, fits)
        except Stop as stop:
            cause = str(stop)
    if refinement.best is None:
        raise ToleranceError(f"eps={eps:g} is out of reach. {cause}")

    level, fit = refinement.best, min(fits, key=lambda fit: fit.error, default=None)
    report = Report.of(options.eps, level, refinement.history, fit, limits.elapsed, cause)
    table, network = (level.estimate.table, None) if fit is None else (fit.table, fit.network)
    solution = Solution._of(problem, model, level.plan, table, network, report)
    if cause is not None and throw:
        raise ToleranceError(
            f"eps={eps:g} was not reached; the best error is {report.error:.2g}. {cause}", solution
        )
    return solution


def _train(
    options: Options, targets: Targets, budget: float, bar: Progress, fits: list[Fit]
) -> None:
    """Train until the network is within `budget` of its targets. `fits` holds the best so far."""

    def watch() -> Tick:
        return options.limits.timed(bar("training", targets.schedule.steps))

    for fit in train(options.block, targets, options.key, watch):
        fits[:] = [min([*fits, fit], key=lambda fit: fit.error)]
        if fit.error <= budget:
            return
    raise Stop(
        f"The network stays {fits[0].error:.2g} from its targets, and may use {budget:.2g}. Try a "
        "wider block, another key, or method='grid'."
    )


@names_its_keywords
def solve_fixed(problem: Problem, plan: Plan, network: DQN | None = None) -> Solution:
    """One pass at the discretisation `plan`, with no refinement and no estimate of its error.

    It is pure, so it works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        plan: `sol.plan` of an earlier solve on the same states and actions.
        network: `sol.network` of an earlier solve, to stand in for the Bellman operator.
    """
    model = model_of(problem)
    check_fixed(problem, plan, network)
    operator = Splitting() if network is None else network._block
    table = sweep(operator, model, plan, Schedule(problem.horizon, problem.delta))
    return Solution._of(problem, model, plan, table, network)

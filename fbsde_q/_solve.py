"""`solve`, which follows the proof of the paper's Theorem 4.4, and `solve_fixed`, its one pass."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from ._arrays import AnyArray, is_traced
from ._bellman.scheme import Scheme
from ._bellman.splitting import Splitting
from ._bellman.sweep import sweep
from ._compiling import filter_jit
from ._devices import Layout, Resources
from ._error.escape import explosion
from ._error.functions import function_error
from ._error.scope import Scope
from ._hjb.features import jumps_in_time
from ._hjb.time_stepping import differentiable_solve
from ._io import fingerprint
from ._limits import Failure, Limits, OutOfTime, more_precision
from ._network.block import Block
from ._network.dqn import DQN
from ._network.training import Training, train
from ._options import Options, checked_limits, fits_differences, needs_differences
from ._plan import Plan, check_held, plan_for, scheme_of
from ._problem.errors import (
    ProblemError,
    ToleranceError,
    device_list,
    flag,
    names_its_keywords,
    raises_only_its_own,
)
from ._problem.model import Model, model_of
from ._problem.problem import Problem
from ._problem.sampler import Sampler
from ._problem.sets import Box
from ._results.reflection import warn_if_exploited
from ._results.report import Attempt, Report
from ._solution import Opaque, Solution
from ._solvers.differences import FiniteDifferenceSolver
from ._solvers.halving import HalvingSolver, held_solver
from ._solvers.interface import AbstractSolver, History, Level, largest
from ._solvers.regression import RegressionSolver
from ._spaces.kinds import MeshFree, Representation
from ._views.progress import progress_bar

# The bytes that finite differences may take when they only check a solve that halves delta.
_REFERENCE_MEMORY = 2 * 10**8


@names_its_keywords
@raises_only_its_own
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
            default grid: there, as with `"grid"`, finite differences solve the HJB equation.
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
            is most of their memory, up to half of the host's, where the tables are kept.
        max_seconds: when to give up. The solve may overrun by one compilation or one step. If eps
            needs more time or memory than these limits, it seeks the best answer within them.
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
        solver, run = _solved(problem, model, options.resuming(checkpoint, identity, model))

    def network() -> DQN:
        afresh = Limits(limits.resources, math.inf)
        return network_for(problem, model, given("dqn", None, None, times, key, afresh))

    is_lazy = (
        method is None
        and options.uses_differences
        and not needs_differences(problem, options.is_all)
    )
    return _solution(solver, run, throw, network if is_lazy else None)


def network_for(problem: Problem, model: Model, options: Options) -> DQN:
    """Train the DQN for a finite-difference solution. The DQN keeps the plan of its training."""
    solution = _solution(*_solved(problem, model, options), throw=True)
    assert solution.network is not None
    return dataclasses.replace(solution.network, _plan=solution.plan)


def best_level(problem: Problem, options: Options) -> tuple[Solution, Level]:
    """Solve the problem, and return the solution and its best level even if they miss eps."""
    solver, run = _solved(problem, model_of(problem), options)
    solution = _solution(solver, run, throw=False)
    assert run.best is not None
    return solution, run.best


def _solved(
    problem: Problem, model: Model, asked: Options
) -> tuple[AbstractSolver[Any, Any], "_Run"]:
    """Solve to a share of eps, and train the network to within the rest."""
    inexact = function_error(Sampler(problem, model, asked.uses_differences))
    options = dataclasses.replace(asked, eps=max(asked.eps - inexact, asked.eps / 2))
    solver, eps = _solver_for(problem, model, options), options.eps
    run = _train(_adapt(solver, options.targets_share * eps, _Run()), options)
    if run.failure and run.failure.is_slow and not needs_differences(problem, options.is_all):
        # Semi-Lagrangian steps follow the drift exactly, while upwind differences add diffusion.
        sampler = Sampler(problem, model, check_time=options.limits.check)
        held = HalvingSolver(sampler, _with_breaks(sampler, options), run.best)
        second = _adapt(held, eps, _Run())
        if second.best and run.best and second.best.error < run.best.error:
            solver, run = held, second
    if run.failure and run.network_error <= eps / 3:
        # The network's error is small, perhaps only rounding, so refine the targets to make room.
        run = _train(_adapt(solver, eps - 1.5 * run.network_error, run), options)
    if run.failure and (cause := explosion(solver.sampler)):
        run = run._replace(failure=Failure(cause))
    return dataclasses.replace(solver, options=asked), run.adding(inexact, asked.eps)


class _Run(NamedTuple):
    """What the adaptive loop has found, and why it ended early if it did."""

    best: Level | None = None
    last: Level | None = None
    history: History = ()
    failure: Failure | None = None
    trained: tuple[Training, ...] = ()  # One for each of the best level's targets.

    @property
    def cause(self) -> str | None:
        return self.failure.cause if self.failure else None

    def adding(self, rounding: float, eps: float) -> "_Run":
        """Add a `rounding` error that no refinement removes. Fail if the total exceeds `eps`."""
        if not (rounding and self.best):
            return self
        terms = self.best.terms | {"rounding": self.best.terms.get("rounding", 0) + rounding}
        error = sum(terms.values()) + (self.network_error if self.trained else 0)
        failure = Failure(f"Rounding alone is {terms['rounding']:.2g}. {more_precision()}")
        best = dataclasses.replace(self.best, terms=terms)
        return self._replace(best=best, failure=self.failure or (failure if error > eps else None))

    @property
    def network_error(self) -> float:
        """The error of the trained network, or infinity if there is none."""
        errors = [x.fit.error if x.fit else math.inf for x in self.trained]
        return float(np.dot(self.best.plan._weights, errors)) if self.best and errors else math.inf


def _solver_for(problem: Problem, model: Model, options: Options) -> AbstractSolver[Any, Any]:
    direct = FiniteDifferenceSolver(Sampler(problem, model, True), options)
    sampler = Sampler(problem, model, check_time=options.limits.check)
    if options.uses_differences:
        return direct
    if isinstance(options.representation, MeshFree):
        return RegressionSolver(sampler, options, int(options.rng.integers(2**31)))
    options = _with_breaks(sampler, options)
    if options.time_grid is not None:
        return held_solver(sampler, options, options.time_grid)
    if not fits_differences(problem):
        return HalvingSolver(sampler, options, None)
    resources = Resources(min(options.limits.resources.max_memory, _REFERENCE_MEMORY), Layout.of())
    limits = dataclasses.replace(options.limits, resources=resources)
    whole = dataclasses.replace(options, limits=limits, scope=Scope())
    direct = dataclasses.replace(direct, options=whole)
    return HalvingSolver(sampler, options, _adapt(direct, options.eps / 5, _Run()).best)


def _with_breaks(sampler: Sampler, options: Options) -> Options:
    return dataclasses.replace(options, breaks=jumps_in_time(sampler, options.eps))


def _adapt(solver: AbstractSolver[Any, Any], eps: float, run: _Run) -> _Run:
    """Solve, estimate and refine, until the error is within `eps` or the solver gives up."""
    best, level, history = run[:3]
    try:
        while level is None or not level.error <= eps:
            setup = solver.start(eps) if level is None else solver.refine(level, history, eps)
            began = solver.limits.elapsed
            result = setup if isinstance(setup, Failure) else solver.solve(setup, eps)
            if isinstance(result, Failure):
                return _Run(best, level, history, result)
            level, now = solver.estimate(setup, result, eps), solver.limits.elapsed
            terms = level.own_terms or level.terms
            plan = dataclasses.replace(level.plan, _coarser=None, _gain=0.0)
            history = (*history, Attempt(plan, sum(terms.values()), terms, now - began, now))
            best = best if best is not None and best.error < level.error else level
    except OutOfTime as late:
        cause = f"{late} {largest(best)}" if best else str(late)
        return _Run(best, level, history, Failure(cause, is_late=True))
    return _Run(best, level, history)


def _train(run: _Run, options: Options) -> _Run:
    """Train a network on the best level, if that is within eps, to the rest of the tolerance."""
    level, block, limits = run.best, options.block, options.limits
    if level is None or not level.error <= options.eps:
        return run
    budget = (options.eps - level.error) / sum(level.plan._weights)
    trained = tuple(train(block, x, budget, options.rng, limits) for x in level.targets if block)
    failure = next((x.failure for x in trained if x.failure), None)
    return run._replace(failure=failure, trained=trained)


def _solution(
    solver: AbstractSolver[Any, Any], run: _Run, throw: bool, train: Callable[[], DQN] | None = None
) -> Solution:
    level, sampler, elapsed = run.best, solver.sampler, solver.limits.elapsed
    if level is None:
        verdict = "was not reached" if run.failure and run.failure.is_late else "is out of reach"
        raise ToleranceError(f"eps={solver.options.eps:g} {verdict}. {run.cause}")
    facts = level.where, run.history, {"targets": elapsed}, run.cause
    report = Report("grid", solver.options.eps, level.terms, *facts)
    report = dataclasses.replace(report, **{"scope": str(solver.options.scope), **level.facts})
    values, network = level.values, None
    if (fits := [x.fit for x in run.trained if x.fit]) and len(fits) == len(values):
        values, (network, *coarser) = tuple(x.table for x in fits), (x.network for x in fits)
        contraction = float(np.exp(-sampler.rates.min() * level.plan.delta))
        layers = run.trained[0].layers
        report = report._trained(network, run.network_error, layers, contraction, level.plan)
        network = DQN(network._block, next(iter(coarser), None))
    errors = level.local and level.local.table(solver.options.scope, report.error)
    found = level.plan, values, network, Opaque(report, train, errors)
    solution = Solution._of(sampler.problem._sign, sampler.model, *found)
    warn_if_exploited(sampler, solution._table, report.eps)
    if run.failure and throw:
        missed = f"eps={report.eps:g} was not reached; the best error is {report.error:.2g}."
        raise ToleranceError(f"{missed} {report._named(run.cause)}", solution)
    return solution


@names_its_keywords
def solve_fixed(
    problem: Problem,
    plan: Plan,
    network: DQN | None = None,
    *,
    devices: Sequence[Any] | int | None = None,
) -> Solution:
    """Solve once on the discretisation `plan`, with no refinement and no error estimate.

    It is pure, so it works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        plan: `sol.plan` of an earlier solve on the same states and actions, or `Plan.uniform(...)`.
        network: `sol.network` of an earlier solve, to stand in for the Bellman operator.
        devices: as for `solve`. Each holds its share of the table.
    """
    model, layout = model_of(problem), Layout.of(device_list(devices))
    plan = plan_for(problem, plan, layout)
    if not isinstance(network, DQN | None):
        raise ProblemError(f"network must be `sol.network` of an earlier solve; got {network!r}.")
    if network is not None:
        check_held(problem, "a network")
        plan = network._held(plan)
    if plan._differences is not None:
        rows = _compiled_solve(model, plan._mesh, plan._differences)
        _check_settled(rows, plan)
        return Solution._of(problem._sign, model, plan, [rows], None)
    parts = zip(plan._parts, (network, network and (network._coarser or network)), strict=False)
    values = [_one_pass(model, scheme_of(part, layout), x) for part, x in parts]
    if plan._mesh.is_stationary:
        _check_settled(values[0], plan)
    return Solution._of(problem._sign, model, plan, values, network)


def _check_settled(values: AnyArray, plan: Plan) -> None:
    if not is_traced(values) and jnp.isnan(values).any():
        raise ToleranceError(
            f"Policy iteration does not converge on {plan!r}. The value may be infinite, or the "
            "plan may not suit the problem. With no discount, a Plan.uniform may need "
            "decoder='linear'."
        )


_compiled_solve = filter_jit(differentiable_solve)


@filter_jit
def _one_pass(model: Model, scheme: Scheme, network: DQN | None) -> AnyArray:
    return sweep(Splitting(), model, scheme) if network is None else network._table(model, scheme)

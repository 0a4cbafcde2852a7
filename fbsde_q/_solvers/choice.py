"""Which scheme solves a problem."""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from .._adaptive.level import Level
from .._adaptive.loop import Run, refine_until
from .._adaptive.request import Request
from .._adaptive.solver import AbstractSolver
from .._devices import Layout, Resources
from .._error.scope import Scope
from .._hjb.grids import Grids
from .._hjb.scout import loss_to_infinity
from .._hjb.solver import FiniteDifferenceSolver
from .._meshfree.solver import RegressionSolver
from .._options import Options, fits_differences, needs_differences
from .._problem.errors import DeadEnd, DomainError, ProblemError
from .._problem.model import Model
from .._problem.problem import Problem
from .._problem.sampler import Sampler
from .._results import queries
from .._semilagrangian.dead_ends import steered_axes
from .._spaces.kinds import Grid, MeshFree
from .._survey.far_field import sides_of
from .._survey.features import NEGLIGIBLE, jumps_in_time
from .._survey.scales import Scales
from .extrapolation import first_times
from .halving import HalvingSolver, piecewise_solver
from .viable_halving import ViableHalvingSolver

_Request = TypeVar("_Request", bound=Request)

# The bytes that finite differences may take when they only check a solve that halves delta.
_REFERENCE_MEMORY = 2 * 10**8


def first_run(
    problem: Problem, model: Model, options: Options
) -> tuple[AbstractSolver[Any, Any], Run]:
    """Choose a scheme, and refine its targets to their share of eps."""
    eps = options.targets_share * options.eps
    try:
        solver = solver_for(problem, model, options)
        return solver, refine_until(solver, eps, Run())
    except DeadEnd as fault:
        sampler = Sampler(problem, model, check_time=options.limits.check)
        if not _may_have_a_kernel(sampler, options):
            raise
        solver = ViableHalvingSolver(sampler, _surveyed(sampler, options), None, fault)
    return solver, refine_until(solver, eps, Run())


def solver_for(problem: Problem, model: Model, options: Options) -> AbstractSolver[Any, Any]:
    """Choose the scheme, and find the dates on which the user's functions are discontinuous."""
    direct = FiniteDifferenceSolver(Sampler(problem, model, True), options)
    sampler = Sampler(problem, model, check_time=options.limits.check)
    if options.uses_differences and not _is_mostly_transport(problem, model, options):
        return direct
    if isinstance(options.representation, MeshFree):
        start = _checked_start(problem, options.representation)
        return RegressionSolver(sampler, options, start, int(options.rng.integers(2**31)))
    options = _surveyed(sampler, options)
    if options.time_grid is not None:
        return piecewise_solver(sampler, options, options.time_grid)
    if not (problem._has_decisions and fits_differences(problem)):
        return _in_the_limit(sampler, options, None)
    resources = Resources(min(options.limits.resources.max_memory, _REFERENCE_MEMORY), Layout.of())
    limits = dataclasses.replace(options.limits, resources=resources)
    whole = dataclasses.replace(options, limits=limits, scope=Scope())
    direct = dataclasses.replace(direct, request=whole)
    return HalvingSolver(sampler, options, refine_until(direct, options.eps / 5, Run()).best)


def by_halving_delta(
    solver: AbstractSolver[Any, Any], run: Run
) -> tuple[AbstractSolver[Any, Any], Run]:
    """Solve again with piecewise-constant control, and return the better of the two runs.

    Semi-Lagrangian steps follow the drift exactly, while upwind differences add diffusion.
    """
    problem, options = solver.sampler.problem, solver.request
    if needs_differences(problem, options.is_all):
        return solver, run
    sampler = Sampler(problem, solver.model, check_time=options.limits.check)
    halving = _in_the_limit(sampler, _surveyed(sampler, options), run.best)
    second = refine_until(halving, options.eps, Run())
    is_better = second.best and run.best and second.best.error < run.best.error
    return (halving, second) if is_better else (solver, run)


def _in_the_limit(
    sampler: Sampler, request: Request, reference: Level | None
) -> AbstractSolver[Any, Any]:
    """Solve for continuous control with a delta. If nothing is decided, one delta is enough."""
    if sampler.problem._has_decisions:
        return HalvingSolver(sampler, request, reference)
    return piecewise_solver(sampler, request, first_times(sampler, request.listed))


def _is_mostly_transport(problem: Problem, model: Model, options: Options) -> bool:
    """Tell whether nothing is decided, and one of several states moves with no noise.

    Any delta then gives the same value, and its steps follow that drift exactly. Differences would
    smear it, and on the far field's wide cells they can even make a damped oscillation grow.
    With no horizon and no discount, though, a path may last for too many steps.
    """
    if problem._has_decisions or needs_differences(problem, options.is_all):
        return False
    noisy = {i for part in model.noise_parts for i in part.moves}
    is_quiet = len(problem.states._moving) > 1 and not {*model.drift_part.moves} <= noisy
    return is_quiet and bool(problem.horizon < math.inf or model.discount > 0)


def _may_have_a_kernel(sampler: Sampler, options: Options) -> bool:
    """Tell whether a grid may find dead ends. Only the drift may move a constrained state."""
    problem, steered = sampler.problem, steered_axes(sampler)
    walled = {i for i, faces in enumerate(problem.states.boundary) if "constrain" in faces}
    is_supported = not needs_differences(problem, options.is_all, has_kernel=True)
    is_grid = isinstance(options.representation, Grid) and options.finds_dead_ends
    return is_grid and is_supported and bool(steered) and walled <= {*steered}


def _checked_start(problem: Problem, kind: MeshFree) -> np.ndarray:
    try:
        return queries.point("start", kind.start, problem.states)
    except DomainError as fault:
        raise ProblemError(str(fault)) from None


def _lost_ends(sampler: Sampler, options: Request) -> tuple[tuple[int, int], ...]:
    """List the faces through which paths may leave for ever, if V depends on those paths."""
    problem, model, eps = sampler.problem, sampler.model, options.eps
    may_last = problem.horizon == math.inf and not model.discount
    if not (may_last and problem._has_few_axes):
        return ()
    sampler = Sampler(problem, model, True)
    sides = sides_of(sampler, Scales.of(sampler), eps)
    ends = tuple((x.axis, x.side) for x in sides if x.absorbs)
    loss = loss_to_infinity(Grids.far(sampler, (), eps), options.scope, eps) if ends else 0
    return ends if loss > NEGLIGIBLE * eps else ()


def _surveyed(sampler: Sampler, options: _Request) -> _Request:
    breaks, lost = jumps_in_time(sampler, options.eps), _lost_ends(sampler, options)
    return dataclasses.replace(options, breaks=breaks, lost=lost)

"""`solve_family` chooses a shared plan, computes targets on it, and trains a network on them."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from .._io import families
from .._io.schema import SavedFamily
from .._limits import Limits, OutOfTime
from .._network.block import Block
from .._network.family import FamilyNetwork
from .._options import Options, checked_limits, on_its_devices
from .._problem.errors import (
    ProblemError,
    ToleranceError,
    flag,
    names_its_keywords,
    raises_only_its_own,
)
from .._problem.parametric import Make, ParametricModel, checked_box, example, member, named
from .._problem.problem import Problem
from .._problem.sets import Box
from .._results.family_report import FamilyReport
from .._spaces.kinds import Grid, Representation
from .._views.progress import progress_bar
from .family import Family
from .fitting import Members
from .learning import MARGIN, Learner
from .planner import Planner, Shared

# If the references and targets use more than this share of eps, the network's budget is half of
# their error, instead of the rest of eps.
_MOST_SPENT = 0.85


@names_its_keywords
@raises_only_its_own
@on_its_devices
def solve_family(
    make: Make,
    parameters: Box,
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
) -> Family:
    """Train one network that gives Q, the value and the policy within `eps`, for any parameters.

    The keywords are those of `solve`. The network has its own architecture, and its targets are on
    a `Grid`, so `method` and `block` cannot choose another. Members are split across `devices`.

    Args:
        make: `(p) -> Problem`, for `p` of shape (d,), written with `jax.numpy`. All its problems
            have the same sets, horizon and delta.
        parameters: a `Box` of one to eight axes.

    Raises:
        ProblemError: an argument or a member is not valid. The message names the member.
        ToleranceError: eps is out of reach. Its `.solution` is the best family, or None.
        StorageError: the checkpoint cannot be written or read, or is that of another family.
    """
    flag("throw", throw)
    if (
        method not in (None, "dqn")
        or block is not None
        or not isinstance(representation, Grid | None)
    ):
        raise ProblemError(
            "A family has a network of its own, on a Grid, so it takes no other method, block or "
            "representation. For one sweep a member, use solve_fixed."
        )
    model = ParametricModel.of(make, checked_box(parameters))
    problem = member(make, parameters, example(parameters))

    def options_for(problem: Problem, eps: float, limits: Limits) -> Options:
        checked = Options.checked(problem, eps, "grid", None, representation, times, key, limits)
        return checked.covering(problem, covers, where)

    with progress_bar(progress) as bar:
        options = options_for(problem, eps, checked_limits(devices, max_memory, max_seconds, bar))
        identity = families.identity_of(problem, model)
        options = options.resuming(checkpoint, lambda: identity, model)
        planner = Planner(make, model, options, options_for)
        try:
            shared = planner.shared()
        except OutOfTime as late:
            raise ToleranceError(f"eps={options.eps:g} was not reached. {late}") from None
        network, report = _trained(planner, shared)
    saved = SavedFamily(problem._sign, shared.targets.plan, network, report, model)
    family = Family._of(saved, identity)
    if report.cause and throw:
        missed = f"eps={report.eps:g} was not reached; the best error is {report.error:.2g}."
        raise ToleranceError(f"{missed} {report.cause}", family)
    return family


def _trained(planner: Planner, shared: Shared) -> tuple[FamilyNetwork, FamilyReport]:
    """Train a network on the `shared` plan, within the part of eps that the plan leaves."""
    options, box, targets = planner.options, planner.model.parameters, shared.targets
    limits, eps, counted = options.limits, options.eps, targets.counted(options.scope)
    seconds = {"references": limits.elapsed, "targets": 0.0}

    def solved(x: np.ndarray) -> Members:
        began, result = limits.elapsed, planner.members(targets, x)
        seconds["targets"] += limits.elapsed - began
        return result

    terms = {"references": max(x.error for x in shared.references), "targets": MARGIN * shared.gap}
    spent = sum(terms.values())
    has_room = spent < _MOST_SPENT * eps
    # Richardson extrapolation adds the weighted errors of its two solves. With average=True, V is
    # relative to one node, whose error counts too.
    growth = sum(targets.plan._weights) * (1 + planner.model.template.is_average)
    budget = (eps - spent if has_room else spent / 2) / growth
    result = Learner(solved, counted, targets.work, box.dim, budget, options.rng, limits).learned()
    causes = [x.cause for x in (None if has_room else planner.failure(shared), result.failure) if x]
    if result.fit is None or result.worst is None:
        raise ToleranceError(" ".join([f"eps={eps:g} was not reached.", *causes]))

    terms["network"] = growth * min(x.error for x in result.history)
    seconds["training"] = limits.elapsed - sum(seconds.values())
    is_within = result.failure is None and sum(terms.values()) <= eps
    network = FamilyNetwork(result.fit.branch, targets.tables(result.fit.trunk))
    return network, FamilyReport(
        eps=eps,
        terms=terms,
        where=named(box, box._at((1 + result.worst) / 2)),
        references=len(shared.references),
        history=result.history,
        seconds=seconds,
        cause=None if is_within else " ".join(causes) or None,
        weights=network.weights,
        scope=str(options.scope),
    )

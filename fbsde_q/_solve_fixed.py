"""`solve_fixed`: one pass on a given plan, which JAX can transform."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ._arrays import AnyArray, is_traced
from ._bellman.scheme import Scheme
from ._bellman.splitting import Splitting
from ._bellman.sweep import sweep
from ._compiling import filter_jit
from ._devices import Layout
from ._hjb.time_stepping import differences_of, differentiable_solve
from ._network.dqn import DQN
from ._options import on_its_devices
from ._plan import Plan, check_piecewise, plan_for, scheme_of
from ._problem.errors import (
    ProblemError,
    ToleranceError,
    device_list,
    names_its_keywords,
)
from ._problem.model import Model, model_of
from ._problem.problem import Problem
from ._solution import Solution


@names_its_keywords
@on_its_devices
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
        check_piecewise(problem, "a network")
        plan = network._piecewise(plan)
    if differences := differences_of(plan):
        rows = _compiled_solve(model, plan._mesh, differences)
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

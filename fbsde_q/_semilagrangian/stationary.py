"""The error of a stationary Q: e = d + P e, for defects d and the discounted transition P."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.stationary import Map, Value, linear_part, policy_evaluation
from .._bellman.surrogate import Surrogate
from .._spaces.grid import TensorGrid
from .channels import OF_ROUNDING, OF_STATES
from .decision import Decision
from .far_axis import FarAxis
from .local import Defects, LocalError
from .propagation import floored
from .sweep import GridBackups
from .workspace import Field

# A process lasts long if a step discounts less than this. Refinement takes this as the least.
LEAST_LOSS = 1e-3
_MOST_ROUNDS = 5
# A round that changes the error by less than this share is the last.
_CONVERGED = 0.05
_REDUCTION = 0.02
_LEAST_WEIGHT = 1e-4


def stationary_errors(
    backups: GridBackups,
    local: LocalError,
    later: Field,
    decision: Decision,
    step_defects: Defects,
    step_error: Field,
    chance: Float[np.ndarray, "*grid"],
) -> tuple[Defects, Field, float]:
    """Add up the errors of one step from the stationary V, `later`, over all the steps.

    Return the defects with those errors carried, the error of Q, and that of the iterative solves.
    """
    grid, decide, mesh, q = backups.grid, backups.decide, backups.mesh, step_defects.q
    box: tuple[Any, ...] = (..., *mesh.grid.in_box)
    v, defect = grid.fetch(later)[0], grid.fetch(step_error)
    own_rows = local.by_source(*local.decided(q, step_error, decision), step_defects)[0]
    by_source = grid.fetch(own_rows)[OF_STATES:]
    # A place where V is far larger than in the box must be as much rarer. If that is the rarity
    # which `chance` measures, and no further one, the place counts for its `most`.
    largest = float(abs(v[box]).max()) or 1.0
    factors = np.maximum(chance, _LEAST_WEIGHT), largest / np.maximum(abs(v), largest)
    weights, most = np.multiply(*factors), np.minimum(*factors)
    backup = _carrier(backups)
    chain_of = functools.lru_cache(2)(functools.partial(Surrogate.of, mesh=mesh))
    to_q = linear_part(lambda w: grid.fetch(backup(w)), v)

    def step_under(choice: Decision) -> Map:
        def step(w: np.ndarray) -> np.ndarray:
            return grid.fetch(decide.applied(choice, backup(w), is_sloped=False))[0]

        return linear_part(step, v)

    def carried_to_q(error: np.ndarray) -> np.ndarray:
        return floored(floats(to_q(error)))

    def passed_on(error: np.ndarray) -> np.ndarray:
        decided = local.decided(q, grid.put(error), decision)[0]
        return grid.fetch(decide.extended(decision, decided, False))[0]

    def carrying(terms: np.ndarray) -> Defects:
        rows = step_defects.carried.fetch()
        rows[OF_STATES:] += terms.reshape(len(terms), -1)
        return step_defects._replace(carried=grid.workspace.table(rows, grid.pairs))

    def summed(
        step: Map, source: Value, floor: float = 0, reduction: float = _REDUCTION
    ) -> tuple[Value, float]:
        """Sum a source over all steps. The solve is tight enough for it to count at its `most`."""
        tighter = abs(weights * source).max() / (abs(most * source).max() or 1)
        given = step, source, weights, chain_of(step), tighter * reduction
        return policy_evaluation(*given, floor=tighter * floor)

    # How many steps the process lasts, counting each at its discount.
    own = step_under(decision)
    steps, left = summed(own, np.ones_like(v))
    lifetime = float(steps[box].max()) if left < 0.5 and steps[box].min() > -0.5 else math.inf
    # The residual of V itself, beyond the rounding that is counted already.
    residual = np.abs(grid.fetch(decide.value(decision))[0] - v) - by_source[OF_ROUNDING]
    if lifetime == math.inf:
        # On a coarse grid the step may not contract, though the true one does, by the discount.
        loss = -math.expm1(-float(backups.model.discount) * mesh.delta)
        if loss == 0:
            return step_defects, step_error, math.inf
        unsolved = float((weights * residual).max(initial=0)) / loss
        # The rows of the terms are then read only for their proportions.
        shares = (weights * by_source).max(axis=tuple(range(1, by_source.ndim)))
        carried = np.multiply.outer(shares, np.ones_like(defect)) / loss
        return carrying(carried), grid.put(defect + (weights * defect).max() / loss), unsolved

    # `passed_on` allows that another action may be better. That is a Bellman equation for V plus
    # its error, so each round is one of Howard's, under the policy that is best for that sum.
    error, unsolved = np.zeros_like(v), math.inf
    for rounds in range(1, 1 + _MOST_ROUNDS):
        now = defect + carried_to_q(error)
        step = step_under(decide(grid.put(grid.fetch(q) + now), 0.0))
        floor = _REDUCTION * error[box].max() / lifetime
        # A loose solve may get a slow mode wrong, even in its sign, so each round is tighter.
        change, left = summed(step, passed_on(now) - error, floor, _REDUCTION**rounds)
        error = np.maximum(error + change, 0)
        unsolved = float(abs(change[box]).max()) + left * lifetime / 2
        if unsolved <= _CONVERGED * error[box].max():
            break

    if residual.max() > 0:
        unsolved += 2 * float(summed(own, np.maximum(residual, 0))[0][box].max())
    floor = _REDUCTION * error[box].max() / lifetime
    shares = floored(np.stack([np.maximum(summed(step, x, floor)[0], x) for x in by_source]))
    carried = np.stack([carried_to_q(x) for x in shares * (error / shares.sum(axis=0))])
    return carrying(carried), grid.put(defect + carried_to_q(error)), unsolved


def _carrier(backups: GridBackups) -> Callable[[np.ndarray], Field]:
    """Return the step that carries the errors.

    Over very many steps, cubics on wide cells can wall off the places that a process wanders to,
    and so hide their own errors. The step is then made monotone outside the box.
    """
    mesh, model = backups.mesh, backups.model
    if float(model.discount) * mesh.delta >= LEAST_LOSS:
        return backups.stationary_q
    each = zip(mesh.axes, mesh.box, strict=True)
    axes = (FarAxis(x.nodes, None, x.degree, k) if np.ptp(k) < x.size - 1 else x for x, k in each)
    scheme = backups.scheme.with_mesh(space=TensorGrid(tuple(axes), mesh.box))
    monotone = GridBackups(backups.operator, model, scheme, backups.tick)
    return lambda w: backups.grid.put(monotone.grid.fetch(monotone.stationary_q(w)))

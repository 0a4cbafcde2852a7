"""The error of a sweep on a sparse or spectral basis, from its residual off the nodes.

Watched points pass through every stage beside the nodes, and no stage reads them. What a stage
computes at one, less what its nodes decode to there, is its defect. A step's defects add up to its
residual, and Appendix C bounds the error by the discounted sum of the largest residuals. Each is
weighted by the chance that the process gets there from the box.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._bellman.decision import Decision
from .._bellman.landings import Held, Landings
from .._bellman.operator import Splitting
from .._bellman.plan import Plan
from .._bellman.stage import Stage
from .._bellman.sup import ActionGrid
from .._bellman.sweep import Backups, crop, empty_table, stepwise
from .._problem.model import Model
from .._representations.basis import Basis, surpluses
from .limits import Tick
from .lookouts import Lookouts

# Cubic decoding misses by 1/24 of the fourth difference, or at a kink by up to this share.
_MISSED = 1 / 4
# The points may have missed the peak of a defect.
_UNSAMPLED = 1.5


class Residuals(NamedTuple):
    table: Float[np.ndarray, "rows nodes actions"]
    terminal: Float[np.ndarray, " nodes"]
    values: list[Float[np.ndarray, " nodes"]]
    basis: float  # The error that the basis causes.
    actions: Float[np.ndarray, " m"]  # That of each axis of a box of actions.
    scores: Float[np.ndarray, " watched"]  # The residuals at each point, added up and not weighted.


def watch(model: Model, plan: Plan, lookouts: Lookouts, least_rate: float, tick: Tick) -> Residuals:
    watched = lookouts.points
    basis, timetable, table, values = plan._space, plan._timetable, empty_table(plan), []
    assert isinstance(basis, Basis)
    size, hierarchise, reader = basis.size, basis.hierarchising(), basis.reader(watched[None])
    wide = dataclasses.replace(basis, points=np.vstack([basis.points, watched]))
    both, is_inside = dataclasses.replace(plan, _space=wide), basis.holds(watched)

    def decoded(u: Held) -> Held:
        return (reader @ surpluses(hierarchise, u.T[:size])).T

    if plan._is_stationary:
        settled = Backups(Splitting(), model, plan).start(None, tick)
        v = g = np.append(settled, decoded(settled[None]))
    else:
        v = g = wide.encode(model.terminal)
    backups = Backups(Splitting(build=_tallied), model, both)
    carried = worst = np.zeros(1 + len(plan._actions.axes))
    scores, peaks = np.zeros((2, len(watched)))
    for index in reversed(range(timetable.size)):
        row = timetable.row(index)
        v, carried = (v, carried) if row.depth else (g, 0 * carried)
        q, total = backups((v[None].astype(float),) * 2, row)
        defects = np.abs(decoded(total) - total[:, size:])
        q = np.hstack([q[:, :size], decoded(q)])
        decision = Decision.of(model, both, row.t, q)
        value, gamma = decision.value(both), math.exp(-least_rate * row.duration)
        best, policy = decision.choice.best[size:], decision.choice.policy[:, size:]
        # Only the actions that might be best pass their error on.
        contends = q[:, size:] + defects + carried.sum() >= best
        residual = np.maximum(
            plan._actions.decode_error(defects, policy), (defects * contends).max(0)
        )
        if plan._is_stationary:
            residual += np.abs(value - v)[size:]
        is_time = lookouts.earliest <= row.t + row.duration
        chance = lookouts.chance * is_time
        misses, top = (
            _action_misses(plan._actions, q[:, size:]),
            _UNSAMPLED * (chance * residual).max(),
        )
        passed = [top, *((chance * plan._actions.decode_error(x, policy)).max() for x in misses)]
        carried = np.divide(passed, 1 - gamma) if plan._is_stationary else gamma * carried + passed
        if timetable.judged[index]:
            # A query takes any action.
            queried = [x[:, is_inside].max() for x in (_UNSAMPLED * defects, *misses)]
            worst = np.maximum(worst, carried + queried)
        v, table[index] = value, crop(plan, q[:, :size])
        scores += residual * is_time / (1 - gamma if plan._is_stationary else 1)
        peaks = np.maximum(peaks, defects.max(axis=0) * is_inside * timetable.judged[index])
        values.append(value[:size])
        tick()
    return Residuals(table, g[:size], values[::-1], float(worst[0]), worst[1:], scores + peaks)


def rival_gap(model: Model, rival: Plan, found: Residuals, tick: Tick) -> float:
    """How far, in the box, another plan on the same basis is from what was found."""
    table = empty_table(rival)
    for index, q in stepwise(Splitting(), model, rival, found.terminal):
        table[index] = crop(rival, q)
        tick()
    return rival._space.largest((table - found.table)[rival._timetable.judged])


def _tallied(landings: Landings, basis: Basis) -> Callable[[tuple[Held, Held]], tuple[Held, Held]]:
    """A stage that also adds up all that it puts out. Decoding is linear, so once will do."""
    stage = Stage.of(landings, basis)

    def step(carry: tuple[Held, Held]) -> tuple[Held, Held]:
        u = stage(carry[0])
        # A stage that moves nothing hands on the defect that it was given.
        return u, carry[1] + (u if landings.moves else u - carry[0])

    return step


def _action_misses(actions: ActionGrid, q: Held) -> list[Held]:
    """What decoding along each evenly spaced axis can miss, beside each node."""
    cube, misses = q.reshape(*actions.shape, -1), []
    for j in range(len(actions.axes)):
        padding = [(2 * (i == j),) * 2 for i in range(cube.ndim)]
        miss = np.pad(_MISSED * np.abs(np.diff(cube, 4, axis=j)), padding, "edge")
        misses.append(miss.reshape(q.shape))
    return misses

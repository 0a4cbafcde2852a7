"""A residual-based error estimate for a sweep on a sparse or spectral basis.

Test points pass through every stage with the nodes, but no stage reads them. A stage's defect is
what it computes at a test point, less the interpolant of its nodes there. A step's defects add up
to its Bellman residual, and Appendix C bounds the error by the discounted sum of the largest
residuals. Each is weighted by the chance that the process gets there from the box.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.decision import Decision
from .._bellman.feet import Feet, Held
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.stage import Stage
from .._bellman.sweep import Backups, Iterates, backward, sweep
from .._bellman.timetable import Row
from .._limits import Tick
from .._problem.model import Model
from .._spaces.basis import Basis, surpluses
from .residual_points import TestPoints

# The cubic interpolation error is 1/24 of the fourth difference, or at a kink up to this share.
_AT_A_KINK = 1 / 4
# A safety factor, as the test points may not include the peak of a defect.
_UNSAMPLED = 1.5


class Residuals(NamedTuple):
    iterates: Iterates
    basis: float  # The error that the basis causes.
    actions: Float[np.ndarray, " m"]  # That of each axis of a box of actions.
    scores: Float[np.ndarray, " points"]  # The residuals at each point, added up and not weighted.


def watch(
    model: Model, scheme: Scheme, tests: TestPoints, least_rate: float, has_q: bool, tick: Tick
) -> Residuals:
    """Sweep once, and measure the residuals at the test points. `has_q` is that of a `Scope`."""
    mesh, basis, timetable = scheme.mesh, scheme.mesh.space, scheme.mesh.timetable
    assert isinstance(basis, Basis)
    size, hierarchise, reader = basis.size, basis.hierarchising(), basis.reader(tests.points[None])
    wide = dataclasses.replace(basis, points=np.vstack([basis.points, tests.points]))
    both, is_inside = scheme.with_mesh(space=wide), basis.holds(tests.points)

    def decoded(u: Held) -> Held:
        return (reader @ surpluses(hierarchise, u.T[:size])).T

    if mesh.is_stationary:
        stationary = Backups(Splitting(), model, scheme).terminal(None, tick)
        g = np.append(stationary, decoded(stationary[None]))
    else:
        g = np.asarray(wide.encode(model.terminal))
    backups = Backups(Splitting(build=_summing, tick=tick), model, both)

    def step(carry: tuple[Any, Any], row: Row) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
        v, carried = carry
        q, total = backups((v[None].astype(float),) * 2, row)
        defects = np.abs(decoded(total) - total[:, size:])
        q = np.hstack([q[:, :size], decoded(q)])
        decision = Decision.of(model, both.mesh, row.t, q)
        value, gamma = decision.value(both.mesh), math.exp(-least_rate * row.duration)
        best, policy = decision.choice.best[size:], decision.choice.policy[:, size:]
        # Only the actions that might be best pass their error on.
        contends = q[:, size:] + defects + carried.sum() >= best
        chosen = mesh.actions.decode_error(defects, policy)
        residual = np.maximum(chosen, (defects * contends).max(0))
        if mesh.is_stationary:
            residual += np.abs(value - v)[size:]
        is_time = tests.earliest <= row.t + row.duration
        chance = tests.chance * is_time
        by_axis = action_errors(mesh.actions, q[:, size:])
        top = _UNSAMPLED * (chance * residual).max()
        passed = [top, *((chance * mesh.actions.decode_error(x, policy)).max() for x in by_axis)]
        carried = np.divide(passed, 1 - gamma) if mesh.is_stationary else gamma * carried + passed
        # A query takes any action, or else one that might be the best.
        counts = is_inside & (
            has_q | (q[:, size:] + defects + sum(by_axis) + carried.sum() >= best)
        )
        queried = [x.max(where=counts, initial=0) for x in (_UNSAMPLED * defects, *by_axis)]
        score = residual * is_time / (1 - gamma if mesh.is_stationary else 1)
        found = floats(mesh.crop(q[:, :size])), value[:size], carried + queried
        return (value, carried), (*found, score, (defects * counts).max(axis=0))

    first, covered = (g, np.zeros(1 + len(mesh.actions.axes))), timetable.covered
    table, values, errors, scores, peaks = backward(step, first, timetable, tick)
    worst, scores = errors[covered].max(axis=0), scores.sum(axis=0) + peaks[covered].max(axis=0)
    return Residuals(Iterates(table, g[:size], values), float(worst[0]), worst[1:], scores)


def reference_gap(model: Model, reference: Scheme, found: Iterates, tick: Tick) -> float:
    """The sup distance, in the box, from `found` to a reference scheme on the same basis."""
    table, mesh = (
        sweep(Splitting(tick=tick), model, reference, found.terminal, tick),
        reference.mesh,
    )
    return mesh.space.largest(np.asarray(table - found.table)[mesh.timetable.covered])


def _summing(feet: Feet, basis: Basis) -> Callable[[tuple[Held, Held]], tuple[Held, Held]]:
    """A stage that also sums its outputs. Decoding is linear, so one decode gives all defects."""
    stage = Stage.of(feet, basis)

    def step(carry: tuple[Held, Held]) -> tuple[Held, Held]:
        u = stage(carry[0])
        # A stage that moves nothing hands on the defect that it was given.
        return u, carry[1] + (u if feet.moves else u - carry[0])

    return step


def action_errors(actions: ActionGrid, q: Held) -> list[np.ndarray]:
    """The interpolation error along each evenly spaced action axis, at each node."""
    cube, by_axis = q.reshape(*actions.shape, -1), []
    for j in range(len(actions.axes)):
        padding = [(2 * (i == j),) * 2 for i in range(cube.ndim)]
        error = np.pad(_AT_A_KINK * np.abs(np.diff(cube, 4, axis=j)), padding, "edge")
        by_axis.append(error.reshape(q.shape))
    return by_axis

"""A residual-based error estimate for a sweep on a sparse or spectral basis.

Each stage is also evaluated at test points, which never feed back into the sweep. A stage's defect
is its result at a test point, less the interpolant of its results at the nodes. A step's defects
add up to its Bellman residual, and the paper's Appendix C bounds the error by the discounted sum of
the largest residuals. Each is weighted by the chance of reaching its point from the box.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.cost import passes
from .._bellman.decision import Decision
from .._bellman.expectation import Scattered
from .._bellman.feet import Feet, Held
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.stage import Stage
from .._bellman.sweep import Backups, Iterates, backward, sweep
from .._bellman.time_grid import Row
from .._limits import Tick
from .._problem.model import Model
from .._spaces.basis import Basis, applied
from .residual_points import TestPoints

# The cubic interpolation error is 1/24 of the fourth difference, or up to this fraction at a kink.
_AT_A_KINK = 1 / 4
# A safety factor, as the test points may not include the peak of a defect.
_UNSAMPLED = 1.5


class Residuals(NamedTuple):
    iterates: Iterates
    basis: float  # The error that the basis causes.
    actions: Float[np.ndarray, " m"]  # The error from each axis of a box of actions.
    scores: Float[np.ndarray, " points"]  # The residuals at each point, added up and not weighted.


def watch(
    model: Model, scheme: Scheme, tests: TestPoints, least_rate: float, has_q: bool, tick: Tick
) -> Residuals:
    """Sweep once, and measure the Bellman residuals at the test points.

    If `has_q`, the error covers Q at every action, and otherwise only at the best.
    """
    mesh, basis, time_grid = scheme.mesh, scheme.mesh.space, scheme.mesh.time_grid
    assert isinstance(basis, Basis)
    size, hierarchise, reader = basis.size, basis.hierarchising(), basis.reader(tests.points[None])
    wide = dataclasses.replace(basis, points=np.vstack([basis.points, tests.points]))
    both, is_inside = scheme.with_mesh(space=wide), basis.holds(tests.points)

    def decoded(u: Held) -> Held:
        return (reader @ applied(hierarchise, u.T)).T

    if mesh.is_stationary:
        stationary = Backups(Splitting(), model, scheme).terminal(None, tick)
        g = np.append(stationary, decoded(stationary[None]))
    else:
        g = np.asarray(wide.encode(model.terminal))
    build = functools.partial(_Watched, basis, passes(model, scheme.steps.substeps))
    backups = Backups(Splitting(build=build, tick=tick), model, both)

    def step(carry: tuple[Any, Any], row: Row) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
        v, carried = carry
        own, rest = np.split(v[None].astype(float), [size], axis=1)
        q, at_nodes, at_tests = backups((own, own, rest), row)
        total, tested = np.split(decoded(np.vstack([at_nodes, q])), 2)
        defects, q = np.abs(total - at_tests), np.hstack([q, tested])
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
        # A query may take any action if `has_q`, and otherwise only one that might be the best.
        counts = is_inside & (
            has_q | (q[:, size:] + defects + sum(by_axis) + carried.sum() >= best)
        )
        queried = [x.max(where=counts, initial=0) for x in (_UNSAMPLED * defects, *by_axis)]
        score = residual * is_time / (1 - gamma if mesh.is_stationary else 1)
        found = floats(mesh.crop(q[:, :size])), value[:size], carried + queried
        return (value, carried), (*found, score, (defects * counts).max(axis=0))

    first, covered = (g, np.zeros(1 + len(mesh.actions.axes))), time_grid.covered
    table, values, errors, scores, peaks = backward(step, first, time_grid, tick)
    worst, scores = errors[covered].max(axis=0), scores.sum(axis=0) + peaks[covered].max(axis=0)
    return Residuals(Iterates(table, g[:size], values), float(worst[0]), worst[1:], scores)


def reference_gap(model: Model, reference: Scheme, found: Iterates, tick: Tick) -> float:
    """Return the sup distance, in the box, from `found` to the sweep of a `reference` scheme."""
    table, mesh = (
        sweep(Splitting(tick=tick), model, reference, found.terminal, tick),
        reference.mesh,
    )
    return mesh.space.largest(np.asarray(table - found.table)[mesh.time_grid.covered])


class _Watched:
    """A stage that also sums its outputs, at the nodes and at the test points.

    Interpolation is linear, so interpolating the sum gives all the defects of a step at once. A
    stage is affine, so the test points are evaluated once a step too, on the mean of its inputs.
    """

    def __init__(self, basis: Basis, substeps: int, feet: Feet, wide: Basis) -> None:
        own, rest = (feet.of_points(x) for x in (slice(basis.size), slice(basis.size, None)))
        self.at_nodes = Stage.of(own, basis)
        expect = Scattered.of(rest, basis, np.asarray(wide.points[basis.size :]))
        self.at_tests = Stage(expect, rest.reward, rest.loss, feet.layout, 1)
        self.uses = (1 if feet.part.reads_time else substeps) * (1 + (feet.part.column is not None))
        self.count, self.inputs = 0, np.zeros(())

    def __call__(self, carry: tuple[Held, Held, Held]) -> tuple[Held, Held, Held]:
        u, at_nodes, at_tests = carry
        self.count, self.inputs = self.count + 1, self.inputs + u
        if self.count == self.uses:
            at_tests = at_tests + self.uses * self.at_tests(self.inputs / self.uses)
            self.count, self.inputs = 0, np.zeros(())
        u = self.at_nodes(u)
        return u, at_nodes + u, at_tests


def action_errors(actions: ActionGrid, q: Held) -> list[np.ndarray]:
    """Estimate the interpolation error along each evenly spaced action axis, at each node."""
    cube, by_axis = q.reshape(*actions.shape, -1), []
    for j in range(len(actions.axes)):
        padding = [(2 * (i == j),) * 2 for i in range(cube.ndim)]
        error = np.pad(_AT_A_KINK * np.abs(np.diff(cube, 4, axis=j)), padding, "edge")
        by_axis.append(error.reshape(q.shape))
    return by_axis

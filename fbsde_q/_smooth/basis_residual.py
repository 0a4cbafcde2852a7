"""A residual-based error estimate for a sweep on a sparse or spectral basis.

Each stage is also evaluated at test points, which never feed back into the sweep. A stage's defect
is its result at a test point, less the interpolant of its results at the nodes. A step's defects
add up to its Bellman residual, which is weighted by the chance of reaching its point from the box.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._bellman.cost import passes
from .._bellman.decision import Decision
from .._bellman.expectation import Scattered
from .._bellman.feet import ByAction, Feet
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.stage import Stage
from .._bellman.sweep import Backups, Iterates, backward, sweep
from .._bellman.time_grid import Row
from .._limits import Tick
from .._problem.model import Model
from .._spaces.basis import Basis, applied
from .recursion import UNSAMPLED, ErrorRecursion, Tested
from .residual_points import TestPoints


class Residuals(NamedTuple):
    iterates: Iterates
    basis: float  # The error that the basis causes.
    actions: Float[np.ndarray, " m"]  # The error from each axis of a box of actions.
    scores: Float[np.ndarray, " points"]  # The residuals at each point, added up and not weighted.


def sweep_with_residuals(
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

    def decoded(u: ByAction) -> ByAction:
        return (reader @ applied(hierarchise, u.T)).T

    if mesh.is_stationary:
        stationary = Backups(Splitting(), model, scheme).terminal(None, tick)
        g = np.append(stationary, decoded(stationary[None]))
    else:
        g = np.asarray(wide.encode(model.terminal))
    build = functools.partial(_SummingStage, basis, passes(model, scheme.steps.substeps), tick)
    backups = Backups(Splitting(build=build, tick=tick), model, both)

    errors = ErrorRecursion(mesh, least_rate, has_q, own=1)

    def step(v: np.ndarray, row: Row) -> tuple[Any, tuple[Any, ...]]:
        own, rest = np.split(v[None].astype(float), [size], axis=1)
        q, at_nodes, at_tests = backups((own, own, rest), row)
        total, tested = np.split(decoded(np.vstack([at_nodes, q])), 2)
        defects = np.abs(total - at_tests)
        decision = Decision.of(model, both.mesh, row.t, np.hstack([q, tested]))
        value = decision.value(both.mesh)
        best, policy = decision.choice.best[size:], decision.choice.policy[:, size:]
        # Only the actions that might be best pass their error on.
        contends = tested + defects + errors.later(row).sum() >= best
        chosen = mesh.actions.decode_error(defects, policy)
        residual = np.maximum(chosen, (defects * contends).max(0))
        if mesh.is_stationary:
            residual += np.abs(value - v)[size:]
        is_time = tests.earliest <= row.t + row.duration
        at = Tested(tested, best, policy, tests.chance * is_time, is_inside)  # type: ignore[arg-type]
        counts = errors.step(row, [UNSAMPLED * (at.chance * residual).max()], at, defects)
        score = errors.accumulated(row, 0 * residual, residual * is_time)
        return value, (floats(mesh.crop(q)), value[:size], score, (defects * counts).max(axis=0))

    table, values, scores, peaks = backward(step, g, time_grid, tick)
    worst, scores = errors.largest, scores.sum(axis=0) + peaks[time_grid.covered].max(axis=0)
    return Residuals(Iterates(table, g[:size], values), float(worst[0]), worst[1:], scores)


def reference_gap(model: Model, reference: Scheme, iterates: Iterates, tick: Tick) -> float:
    """Return the sup distance, in the box, from `iterates` to the sweep of a `reference` scheme."""
    table, mesh = (
        sweep(Splitting(tick=tick), model, reference, iterates.terminal, tick),
        reference.mesh,
    )
    return mesh.space.largest(np.asarray(table - iterates.table)[mesh.time_grid.covered])


class _SummingStage:
    """A stage that also sums its outputs, at the nodes and at the test points.

    Interpolation is linear, so interpolating the sum gives all the defects of a step at once. A
    stage is affine, so the test points are evaluated once a step too, on the mean of its inputs.
    """

    def __init__(self, basis: Basis, substeps: int, tick: Tick, feet: Feet, wide: Basis) -> None:
        own, rest = (feet.of_points(x) for x in (slice(basis.size), slice(basis.size, None)))
        self.at_nodes = Stage.of(own, basis)
        expect = Scattered.of(rest, basis, np.asarray(wide.points[basis.size :]), tick)
        self.at_tests = Stage(expect, rest.reward, rest.loss, feet.layout, 1)
        self.uses = (1 if feet.part.reads_time else substeps) * (1 + (feet.part.column is not None))
        self.count, self.inputs = 0, np.zeros(())

    def __call__(
        self, carry: tuple[ByAction, ByAction, ByAction]
    ) -> tuple[ByAction, ByAction, ByAction]:
        u, at_nodes, at_tests = carry
        self.count, self.inputs = self.count + 1, self.inputs + u
        if self.count == self.uses:
            at_tests = at_tests + self.uses * self.at_tests(self.inputs / self.uses)
            self.count, self.inputs = 0, np.zeros(())
        u = self.at_nodes(u)
        return u, at_nodes + u, at_tests

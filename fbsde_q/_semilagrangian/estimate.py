"""A backward sweep that propagates a pointwise a posteriori estimate of its own error.

Appendix C bounds the error by e_(l+1) <= exp(-lambda delta) e_l + d_l, where d_l is the local
truncation error (the defect). Here the recursion runs at each node instead of in the sup norm:
errors pass through the same stages as the values, so a defect counts only where the process can
meet it.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from .._arrays import floats, outer_product
from .._bellman.cost import doublings, passes
from .._bellman.decision import feasible_nodes
from .._bellman.scheme import Mesh, Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._bellman.time_grid import Row
from .._error.pilot_paths import Approximation
from .._error.scope import LocalErrors, Scope
from .._error.substeps import slow_decay
from .._limits import Tick
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._spaces.grid import resample
from .channels import rows_of_errors
from .local import LocalError
from .propagation import Tracked, TrackedStep, no_errors
from .queries import QueryError
from .record import Indicators, Record
from .stationary import LEAST_LOSS, stationary_errors
from .sweep import GridBackups, backward


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host."""

    scheme: Scheme
    iterates: Iterates
    policies: Float[np.ndarray, "rows m *grid"]
    errors: Float[np.ndarray, "rows *grid"]  # Of V.
    indicators: Indicators  # With the row as the first axis.
    iteration_error: float | None  # Of the iterative solves, with an infinite horizon.

    @property
    def error(self) -> float:
        return float(self.indicators.error.max())

    @functools.cached_property
    def extremes(self) -> Float[np.ndarray, " 2"]:
        """The least and the largest V."""
        both = self.iterates.values, self.iterates.terminal
        return np.array([np.min([x.min() for x in both]), np.max([x.max() for x in both])])

    @functools.cached_property
    def size(self) -> float:
        """The largest |Q| in the box."""
        return float(np.maximum(self.iterates.table.max(), -self.iterates.table.min()))

    def size_at(self, s: Float[np.ndarray, "n count"]) -> Float[np.ndarray, " count"]:
        """Bound |V| around each state at all times, but not below the largest in the box."""
        sizes = np.maximum(abs(self.iterates.values).max(axis=0), abs(self.iterates.terminal))
        near = ndimage.maximum_filter(sizes, 5).clip(min=self.size)
        nodes = map(np.asarray, self.scheme.mesh.space.nodes)
        return near[*map(np.searchsorted, (x[:-1] for x in nodes), s)]

    @property
    def local(self) -> LocalErrors:
        mesh, covered = self.scheme.mesh, self.scheme.mesh.time_grid.covered
        return LocalErrors(
            mesh.times[covered], mesh.grid.box_axes, self.indicators.by_node[covered]
        )

    @property
    def approximation(self) -> Approximation:
        """V and the policy at the nearest node, for the pilot paths."""
        mesh = self.scheme.mesh
        middles = [(x[1:] + x[:-1]) / 2 for x in map(np.asarray, mesh.space.nodes)]
        # With no horizon only the box counts, or the range and the domain would enlarge each other.
        return Approximation(
            np.array([axis.edges[[0, -1]] for axis in mesh.axes]).T,
            2 * self.size if mesh.is_stationary else np.ptp(self.extremes),
            lambda row, s: np.stack(
                [a[*map(np.searchsorted, middles, s)] for a in self.policies[row]]
            ),
            lambda row, s: self.iterates.values[row][*map(np.searchsorted, middles, s)],
        )


def estimate(
    model: Model,
    scheme: Scheme,
    scope: Scope,
    importance: Sequence[np.ndarray],
    factor: float,
    tick: Tick,
    earlier: Estimate | None = None,
    faint: Collection[int] = (),
    tolerance: float = 0.0,
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box.

    The error of the splitting is `factor` times its change under twice the sub-steps.
    A stationary V starts from the `earlier` one, and may keep a relative residual of `tolerance`.
    Along the `faint` axes, the noise spreads an error less than linear interpolation would.
    """
    mesh, guess = scheme.mesh, None
    if earlier is not None and mesh.is_stationary:
        guess = floats(resample(earlier.iterates.terminal, earlier.scheme.mesh.axes, mesh.axes))
    plain = GridBackups(Splitting(), model, scheme, tick)
    grid, g = plain.grid, plain.terminal(guess, tolerance)
    step = _Step(plain, scope, importance, factor, faint)
    exact = no_errors(grid.states, rows=rows_of_errors(len(mesh.shape)))
    backward(step, Tracked(g, exact), grid, tick)
    indicators, states = step.record.unload(), step.record.states
    if mesh.viable is None:
        _refuse_dead_ends(model, mesh, states.is_dead)
    iterates = Iterates(step.record.table.fetch(), grid.fetch(g)[0], states.values)
    return Estimate(
        scheme, iterates, states.policies, states.errors, indicators, step.iteration_error
    )


def rounded_stages(model: Model, scheme: Scheme) -> int:
    """Count how many times a step rounds its values."""
    each = 1 + 2 * len(model.noise_parts) + 2 * bool(model.jumps)
    return passes(model, scheme.steps.substeps) * each


def steps_that_count(model: Model, mesh: Mesh) -> float:
    loss = max(float(model.discount) * mesh.delta, LEAST_LOSS)
    return 1 / loss if mesh.is_stationary else mesh.time_grid.depth


class _Step:
    """A Bellman step with its errors, and reference schemes with more sub-steps or quadrature."""

    def __init__(
        self,
        plain: GridBackups,
        scope: Scope,
        importance: Sequence[np.ndarray],
        factor: float,
        faint: Collection[int],
    ) -> None:
        model, scheme, mesh = plain.model, plain.scheme, plain.mesh
        self.plain, self.grid, self.decide = plain, plain.grid, plain.decide
        self.finer = plain.like(scheme.with_steps(substeps=2 * scheme.steps.substeps))
        for backups in plain, self.finer:  # Their tables fill while the host prepares the rest.
            backups.step_to(mesh.time_grid.row(mesh.time_grid.size - 1))
        self.local = LocalError(self.grid, stages := rounded_stages(model, scheme), factor)
        self.query = QueryError(self.local, scope.has_q and not mesh.time_grid.is_limit, stages)
        self.chance = outer_product(importance)
        self.record = Record(self.grid, scope, self.chance)
        self.iteration_error: float | None = None

        tracking = functools.partial(TrackedStep, self.local.in_states, faint)
        self.tracked = plain.like(scheme, tracking)
        self.fuller = plain.like(scheme.with_steps(quadrature=2 * scheme.steps.quadrature - 1))
        self.decay = slow_decay(factor) if doublings(model, mesh.region) > 1 else None
        if self.decay is not None:
            self.finest = plain.like(scheme.with_steps(substeps=4 * scheme.steps.substeps))
        self.has_marks = any(x.marks.is_continuous for x in model.jumps)

    def __call__(self, v: Tracked, row: Row) -> Tracked:
        """Queue the step to `row`, and add its results to the `record`."""
        if self.grid.mesh.is_stationary and self.plain.model.feasible is not None:
            later = self.decide(self.plain(v.u, row), row.t)
            v = Tracked(v.u, self.decide.with_extension_errors(later, v.errors))
        q = self.tracked(v, row)
        # This reference shares the drift's table with that step, so it goes first.
        fuller = self.fuller(v.u, row) if self.has_marks or not self.plain.tables.is_dense else q.u
        finer = self.finer(v.u, row)
        if self.decay is not None:
            finer = self.local.farther(q.u, finer, self.finest(v.u, row), self.decay)
        decision = self.decide(q.u, row.t)
        value, defects = self.decide.value(decision), self.local.defects(v.u, q, finer, fuller)
        error = self.local.error(defects)
        if self.grid.mesh.is_stationary and np.isfinite(value.fetch()).all():
            step = self.plain, self.local, v.u, decision, defects, error
            defects, error, self.iteration_error = stationary_errors(*step, self.chance)
        passed, action = self.local.decided(q.u, error, decision)
        rows, in_action = self.local.by_source(passed, action, defects)
        rows = self.decide.extended_errors(decision, rows)
        rows = self.decide.with_extension_errors(decision, rows)
        is_covered = self.grid.mesh.time_grid.covered[row.number]
        # While the step still waits for the compiler, a query's kernels may as well compile too.
        is_early = bool(self.grid.workspace.backlog)
        queried = self.query(defects, error, decision) if is_covered or is_early else None
        kept = Tracked(value, rows), (action, in_action), queried, is_covered
        self.record.add(q.u, decision, *kept)
        return Tracked(value, rows)


def _refuse_dead_ends(model: Model, mesh: Mesh, is_dead: Bool[np.ndarray, "rows *grid"]) -> None:
    box = mesh.grid.in_box
    for t, dead in zip(mesh.times[::-1], is_dead[::-1], strict=True):
        if model.feasible is None or not dead[box].any():
            continue
        nodes = np.argwhere((dead & ~feasible_nodes(model, mesh, t).any(axis=0))[box])
        if len(nodes):
            s = [x[part][i] for x, part, i in zip(mesh.space.nodes, box, nodes[0], strict=True)]
            raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(s)}, in the box.")

"""A backward sweep that propagates a pointwise a posteriori estimate of its own error.

Appendix C bounds the error by e_(l+1) <= exp(-lambda delta) e_l + d_l, where d_l is the local
truncation error (the defect). Here the recursion runs at each node instead of in the sup norm:
errors pass through the same stages as the values, so a defect counts only where the process can
meet it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import floats, outer_product
from .._bellman.cost import passes
from .._bellman.decision import feasible_nodes
from .._bellman.scheme import Mesh, Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._bellman.time_grid import Row
from .._error.pilot_paths import Approximation
from .._error.scope import POINTWISE, LocalErrors, Scope
from .._limits import Tick
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._spaces.grid import resample
from .channels import OF_STATES, SOURCES, rows_of_errors
from .decision import Decision
from .local import Defects, Errors, LocalError
from .propagation import Tracked, TrackedStep, floored, no_errors
from .queries import Queried, QueryError
from .stationary import stationary_errors
from .sweep import Collect, GridBackups, backward, empty_table
from .tiles import Field

# With no discount, refinement takes the process to last a thousand steps.
_LEAST_LOSS = 1e-3


class Indicators(NamedTuple):
    """The error at one time. If eps does not cover that time, the first four fields are 0."""

    terms: Float[np.ndarray, " sources"]  # Where their sum is largest.
    node: np.ndarray  # The entry of that action and state.
    peaks: Float[np.ndarray, " sources"]  # The largest of each.
    by_node: Float[np.ndarray, "*box"]  # The error, also where eps need not hold.
    extremes: Float[np.ndarray, " 2"]  # The least and the largest V.
    # At each action, the largest interpolation error in the action that V meets outside the box,
    # weighted by importance. The table does not reach there.
    past_box: Float[np.ndarray, " actions"]

    @property
    def error(self) -> np.ndarray:
        return self.terms.sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host."""

    scheme: Scheme
    iterates: Iterates
    policies: Float[np.ndarray, "rows m *grid"]
    errors: Float[np.ndarray, "rows *grid"]  # Of V, but for the padding.
    indicators: Indicators  # With the row as the first axis.
    iteration_error: float | None  # Of the iterative solves, with an infinite horizon.

    @property
    def error(self) -> float:
        return float(self.indicators.error.max())

    @property
    def local(self) -> LocalErrors:
        mesh, covered = self.scheme.mesh, self.scheme.mesh.time_grid.covered
        return LocalErrors(
            mesh.times[covered], mesh.grid.box_axes, self.indicators.by_node[covered]
        )

    @property
    def approximation(self) -> Approximation:
        """V and the policy at the nearest node, for the pilot paths."""
        mesh, table = self.scheme.mesh, self.iterates.table
        middles = [(x[1:] + x[:-1]) / 2 for x in map(np.asarray, mesh.space.nodes)]
        # With no horizon only the box counts, or the range and the domain would enlarge each other.
        return Approximation(
            np.array([axis.edges[[0, -1]] for axis in mesh.axes]).T,
            2 * np.abs(table).max() if mesh.is_stationary else np.ptp(self.indicators.extremes),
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
    tolerance: float = 0.0,
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box.

    The error of the splitting is `factor` times its change under twice the sub-steps.
    A stationary V starts from the `earlier` one, and may keep a relative residual of `tolerance`.
    """
    mesh, guess = scheme.mesh, None
    if earlier is not None and mesh.is_stationary:
        guess = floats(resample(earlier.iterates.terminal, earlier.scheme.mesh.axes, mesh.axes))
    plain = GridBackups(Splitting(), model, scheme, tick)
    grid, g = plain.grid, plain.terminal(guess, tolerance)
    step = _Step(plain, scope, importance, factor)
    exact = no_errors(grid.states, rows=rows_of_errors(len(mesh.shape)))
    rows = backward(step, Tracked(g, exact), grid, tick)
    values, policies, errors, indicators = jax.tree.map(lambda *x: np.stack(x), *rows)
    iterates = Iterates(step.table, grid.fetch(g)[0], values)
    return Estimate(scheme, iterates, policies, errors, indicators, step.iteration_error)


def rounded_stages(model: Model, scheme: Scheme) -> int:
    """Count how many times a step rounds its values."""
    each = 1 + 2 * len(model.noise_parts) + 2 * bool(model.jumps)
    return passes(model, scheme.steps.substeps) * each


def steps_that_count(model: Model, mesh: Mesh) -> float:
    loss = max(float(model.discount) * mesh.delta, _LEAST_LOSS)
    return 1 / loss if mesh.is_stationary else mesh.time_grid.depth


class _Found(NamedTuple):
    """What a step leaves on the device."""

    later: Field  # V a step later.
    decision: Decision
    defects: Defects
    errors: Errors  # Of Q.
    value: Field
    passed: Errors  # Of V.
    action: Field  # The number of the action that those come from.
    in_action: Field  # The interpolation error in the action there.


class _Step:
    """A Bellman step with its errors, and reference schemes with more sub-steps or quadrature."""

    def __init__(
        self, plain: GridBackups, scope: Scope, importance: Sequence[np.ndarray], factor: float
    ) -> None:
        model, scheme, mesh = plain.model, plain.scheme, plain.mesh
        self.plain, self.grid, self.decide = plain, plain.grid, plain.decide
        self.local = LocalError(self.grid, stages := rounded_stages(model, scheme), factor)
        self.query = QueryError(self.local, scope.has_q and not mesh.time_grid.is_limit, stages)
        self.chance = outer_product(importance)
        self.asked = np.flatnonzero(outer_product(scope.asked(mesh.grid)))
        self.outside = np.flatnonzero(outer_product(Scope().asked(mesh.grid)) == 0)
        self.table, self.iteration_error = empty_table(mesh), cast(float | None, None)

        self.tracked = plain.like(scheme, functools.partial(TrackedStep, self.local.in_states))
        self.references = [plain.like(scheme.with_steps(substeps=2 * scheme.steps.substeps))]
        if model.has_quadrature:
            fuller = scheme.with_steps(quadrature=2 * scheme.steps.quadrature - 1)
            self.references.append(plain.like(fuller))

    def __call__(self, v: Tracked, row: Row) -> tuple[Tracked, Collect]:
        """Queue the step to `row`, whose results are the fields of an `Estimate` at that row."""
        q = self.tracked(v, row)
        # The last reference shares the drift's table with that step, so it goes first.
        references = [backup(v.u, row) for backup in self.references[::-1]][::-1]
        decision = self.decide(q.u, row.t)
        value, defects = self.decide.value(decision), self.local.defects(v, q, *references)
        errors = self.local.errors(defects)
        if self.grid.mesh.is_stationary and np.isfinite(value.fetch()).all():
            step = self.plain, self.local, v.u, decision, defects, errors
            defects, errors, self.iteration_error = stationary_errors(*step, self.chance)
        passed, action = self.local.decided(q.u, errors, decision)
        rows, in_action = self.local.by_source(defects, action)
        rows = self.local.shared_out(passed, rows)
        found = _Found(v.u, decision, defects, errors, value, passed, action, in_action)
        tracked = Tracked(value, self.decide.extended(decision, rows, is_sloped=False))
        return tracked, functools.partial(self._collected, row, found)

    def _collected(self, row: Row, found: _Found) -> tuple[Any, ...]:
        """Keep Q at `row`, and return V, the policy, the error of V and the `Indicators`."""
        grid, (later, decision, defects, errors, value, passed, *_) = self.grid, found
        is_covered = grid.mesh.time_grid.covered[row.number]
        queried = self.query(defects, errors, decision) if is_covered else None
        if decision.allowed is not None:
            self._refuse_dead_ends(grid.fetch(decision.value)[0] == -np.inf, row.t)
        q = grid.fetch(defects.q)
        self.table[row.number] = grid.mesh.crop(q)
        heights = np.stack([q.max(axis=0), grid.fetch(later)[0]])
        extremes = np.array([heights.min(), heights.max()])
        indicators = Indicators._make([*self._of_queries(queried), extremes, self._past_box(found)])
        policy = self.decide.fetch_policy(decision)
        return grid.fetch(value)[0], policy, grid.fetch(passed.inner)[0], indicators

    def _past_box(self, found: _Found) -> np.ndarray:
        by_action = floats(np.zeros(self.grid.mesh.actions.size))
        if self.local.in_actions:
            action = np.nan_to_num(found.action.fetch()[self.outside]).round().astype(int)
            weighted = (self.chance.ravel() * found.in_action.fetch())[self.outside]
            np.fmax.at(by_action, action.clip(0, len(by_action) - 1), floats(weighted))
        return by_action

    def _of_queries(self, queried: Queried | None) -> tuple[np.ndarray, ...]:
        """Return the first four fields of `Indicators`."""
        mesh = self.grid.mesh
        if queried is None:
            none = floats(np.zeros(len(mesh.shape) + len(SOURCES)))
            in_box = floats(np.zeros(mesh.shape)[mesh.grid.in_box])
            return none, np.array(0), none, in_box
        error, action, rows = (x.fetch() for x in queried)
        in_box, asked = error.reshape(mesh.shape)[mesh.grid.in_box], error[self.asked]
        terms, worst = floored(rows[OF_STATES:].take(self.asked, axis=1)), asked.argmax()
        with np.errstate(all="ignore"):  # An overflow shows in the result.
            # The estimate at a few nodes is less sure than its largest in the box, which caps it.
            factor = (in_box.max() / floored(asked[worst])).clip(1, POINTWISE)
            terms /= terms.sum(axis=0)
            terms *= factor * asked
        state = self.asked[worst]
        node = np.array(int(np.nan_to_num(action[state])) * error.size + state)
        return terms[:, worst].copy(), node, terms.max(axis=1), in_box

    def _refuse_dead_ends(self, is_dead: np.ndarray, t: float) -> None:
        mesh, feasible = self.grid.mesh, self.plain.model.feasible
        box = mesh.grid.in_box
        if feasible is None or not is_dead[box].any():
            return
        for node in np.argwhere((is_dead & ~feasible_nodes(feasible, mesh, t).any(axis=0))[box])[
            :1
        ]:
            s = [x[part][i] for x, part, i in zip(mesh.space.nodes, box, node, strict=True)]
            raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(s)}, in the box.")

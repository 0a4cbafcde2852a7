"""A backward sweep that propagates a pointwise a posteriori estimate of its own error.

Appendix C bounds the error by e_(l+1) <= exp(-lambda delta) e_l + d_l, where d_l is the local
truncation error (the defect). Here the recursion runs at each node instead of in the sup norm:
errors pass through the same stages as the values, so a defect counts only where the process can
meet it. Each source of error has its own channel, which tells the planner what to refine.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import AnyArray, floats, on_host
from .._bellman.cost import passes, placed
from .._bellman.decision import Decision, feasible_nodes
from .._bellman.feet import Held
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Backups, Iterates, backward
from .._bellman.timetable import Row
from .._devices import Aside, fetch, side_thread
from .._limits import Tick
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._spaces.grid import resample
from .jumps import TrackedJumps
from .local import Indicators, LocalError
from .pilot_paths import Approximation
from .propagation import Errors, Tracked, TrackedStage, absorb
from .scope import LocalErrors, Scope
from .stationary import stationary_errors

# From this many nodes on, NumPy leaves Python's lock free for long enough to use a second core.
_WORTH_A_THREAD = 5 * 10**4
# With no discount, refinement takes the process to last a thousand steps.
_LEAST_LOSS = 1e-3


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The result of a sweep, on the host."""

    scheme: Scheme
    iterates: Iterates
    policies: Float[np.ndarray, "rows m *grid"]
    indicators: Indicators  # With the row as the first axis.
    iteration_error: float | None  # Of the iterative solves, with an infinite horizon.

    @property
    def error(self) -> float:
        return float(self.indicators.error.max())

    @property
    def local(self) -> LocalErrors:
        mesh, covered = self.scheme.mesh, self.scheme.mesh.timetable.covered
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
    tick: Tick,
    earlier: Estimate | None = None,
    tolerance: float = 0.0,
) -> Estimate:
    """Sweep once. `importance` is, by axis, the chance of reaching each node from the box.

    A stationary V starts from the `earlier` one, and may keep a relative residual of `tolerance`.
    """
    steps, mesh, guess = _Steps(model, scheme, scope, importance, tick), scheme.mesh, None
    if earlier is not None and mesh.is_stationary:
        guess = floats(resample(earlier.iterates.terminal, earlier.scheme.mesh.axes, mesh.axes))
    terminal = np.asarray(fetch(steps.plain.terminal(guess, tick, tolerance)))
    pending: list[Callable[[], Indicators]] = []
    g = steps.plain.placed(Tracked.exact(terminal))

    def back_up(v: Tracked, row: Row) -> tuple[Tracked, Any]:
        step, left = steps(v, row, aside), None
        errors, value = step.errors, step.decision.value(steps.mesh)
        pass_on = functools.partial(steps.pass_on, step)
        if mesh.is_stationary and np.isfinite(fetch(value)).all():
            errors, left = stationary_errors(
                steps.plain, terminal, step.q, step.decision, errors, pass_on, importance, tick
            )
        pending.append(aside(steps.local.indicate, v.u, step.q, errors, step.wanted, step.profiles))
        found = mesh.crop(step.q), value, step.decision.choice.policy, left
        return Tracked(value[None], pass_on(errors)[:, None], g.fresh), found

    with side_thread(on_host(g) and mesh.size > _WORTH_A_THREAD) as aside:
        table, values, policies, left = backward(back_up, g, mesh.timetable, tick)
    found = zip(fetch([result() for result in pending[::-1]]), mesh.timetable.covered, strict=True)
    by_row = [x if is_covered else x.uncovered() for x, is_covered in found]
    indicators = jax.tree.map(lambda *rows: np.stack(rows), *by_row)
    left = None if left is None else left.item()
    return Estimate(scheme, Iterates(table, terminal, values), policies, indicators, left)


class _Step(NamedTuple):
    q: Held
    errors: Errors
    profiles: list[AnyArray]
    wanted: Held | None  # The share of each node's error that counts, if not all of it does.
    decision: Decision
    allowed: Held | None  # The feasible nodes, if not all are.


class _Steps:
    """A Bellman step with its errors, and reference schemes with more sub-steps or quadrature."""

    def __init__(
        self,
        model: Model,
        scheme: Scheme,
        scope: Scope,
        importance: Sequence[np.ndarray],
        tick: Tick,
    ) -> None:
        (substeps, _, quadrature), count = scheme.steps, passes(model, scheme.steps.substeps)
        mesh, stages = scheme.mesh, count * (1 + 2 * len(model.noise_parts) + 2 * bool(model.jumps))
        loss = max(float(model.discount) * mesh.delta, _LEAST_LOSS)
        depth = 1 / loss if mesh.is_stationary else mesh.timetable.depth
        local = LocalError.of(mesh, scope, importance, stages, depth)
        scheme = placed(model, scheme)
        self.model, self.plain = model, Backups(Splitting(tick=tick), model, scheme)
        self.mesh, self.local = self.plain.mesh, self.plain.placed(local)
        build = functools.partial(TrackedStage.of, self.local.differences, count)
        leap = functools.partial(TrackedJumps.of, self.local.differences, mesh.states)
        self.tracked = Backups(
            Splitting(build=build, leap=leap, absorb=absorb, tick=tick), model, scheme
        )
        finer = [scheme.with_steps(substeps=2 * substeps)]
        finer += [scheme.with_steps(quadrature=2 * quadrature - 1)] * model.has_quadrature
        self.references = [Backups(Splitting(tick=tick), model, x) for x in finer]

    def __call__(self, v: Tracked, row: Row, aside: Aside) -> _Step:
        references = [aside(reference, v.u, row) for reference in self.references]
        q, feasible = self.tracked(v, row), self.model.feasible
        decision = Decision.of(self.model, self.mesh, row.t, q.u)
        allowed = None
        if feasible is not None:
            allowed = feasible_nodes(feasible, self.mesh, row.t)
            if decision.dead is not None:
                self._refuse_dead(fetch(decision.dead & ~allowed.any(axis=0)), row.t)
        others = (reference() for reference in references)
        total = self.local.add_defects(v, q, decision.choice, allowed, *others)
        return _Step(q.u, *total, decision, allowed)

    def pass_on(self, step: _Step, errors: Errors) -> Errors:
        """The errors of V, given those of Q."""
        decided = self.local.decide(step.q, errors, step.decision.choice, step.allowed)
        return step.decision.continued(self.mesh, decided, sloped=False)

    def _refuse_dead(self, dead: AnyArray, t: float) -> None:
        box = self.mesh.grid.in_box
        for node in np.argwhere(dead[box])[:1]:
            s = [x[part][i] for x, part, i in zip(self.mesh.space.nodes, box, node, strict=True)]
            raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(s)}, in the box.")

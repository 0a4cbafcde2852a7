"""Value iteration with V and Q as tensor trains.

Each decision, and each stage that is not separable, takes one cross approximation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from .._arrays import AnyArray, floats, rounding
from .._batching import map_rows
from .._bellman.cost import passes
from .._bellman.decision import choose
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting, Untied
from .._bellman.sweep import Iterates
from .._bellman.time_grid import Row
from .._limits import Tick, no_tick
from .._problem.model import Model
from .._problem.sets import SLACK
from .._sde.flows import Flows
from .._semilagrangian.short_steps import SPLITS
from .._spaces.train import Function, Train, Trains, combination, packed
from .cross import cross, nearest, places
from .peaks import largest
from .train_stages import Actions, Separable, Stage, States, substep

# The noise floor of a cross, in rounding errors. Rounding affects the whole of a payoff, but only
# the increment of a step.
_ROUNDINGS_OF_A_PAYOFF, _ROUNDINGS_OF_A_STEP = 4, 1 / 4
# Anderson acceleration: how many iterates it mixes, how many in a row may bring no progress, and
# the limit on all iterations.
_MEMORY, _PATIENCE, _MOST_ITERATIONS = 6, 10, 500


class Step(NamedTuple):
    """One Bellman step. `trains` holds V, and then the output of each stage in turn."""

    row: Row
    exact: Function  # The function that V approximates: g, or the decision rule applied to Q.
    stages: list[Stage]
    trains: list[Train]

    @property
    def q(self) -> Train:
        return self.trains[-1]

    def backed_up(self, s: States, a: Actions) -> np.ndarray:
        """Apply each stage exactly to its input train at (s, a), and sum the results."""
        readings = {k: x.at(s, a) for k, x in {id(x): x for x in self.stages}.items()}
        pairs = zip(self.stages, self.trains, strict=False)
        return np.sum([readings[id(x)](u) for x, u in pairs], axis=0)

    def residual(self, s: States, a: Actions) -> np.ndarray:
        """Return the summed errors of all the step's crosses and splines at (s, a)."""
        return self.of_value(s, a) + self.of_stages(s, a)

    def of_value(self, s: States, a: Actions) -> np.ndarray:
        return self.exact(s, a) - self.trains[0](s, a)

    def of_stages(self, s: States, a: Actions) -> np.ndarray:
        return self.backed_up(s, a) - combination([(u, 1) for u in self.trains[1:]])(s, a)


@dataclasses.dataclass
class TrainBackups:
    """The Bellman steps of one sweep. Each cross starts from the last result of the same kind."""

    operator: Splitting | Untied
    model: Model
    scheme: Scheme
    tick: Tick = no_tick

    def __post_init__(self) -> None:
        self.rng, self.mesh = np.random.default_rng(0), self.scheme.mesh
        self.space: Trains = self.mesh.space  # type: ignore[assignment]
        self.last: dict[Any, Train] = {}
        self.steady: dict[float, list[Stage]] = {}

    def steps(self, guess: Train | None = None) -> Iterator[Step]:
        """Yield the steps backward in time or, with no horizon, the fixed point from `guess`."""
        time_grid, step = self.mesh.time_grid, None
        if self.mesh.is_stationary:
            yield self._fixed_point(guess)
            return
        for row in map(time_grid.row, reversed(range(time_grid.size))):
            later = self.decision(step) if step and row.depth else self.terminal
            yield (step := self.step(later, self.encoded(later), row))
            self.tick()

    def terminal(self, s: States, a: Actions) -> np.ndarray:
        return map_rows(self.model.terminal, floats(s)).astype(float)

    def decision(self, step: Step) -> Function:
        """Return V at the time of `step`: the maximum of Q over actions, or any stopping payoff."""
        t, q = step.row.t, step.q

        def value(s: States, a: Actions) -> AnyArray:
            by_action = np.broadcast_to(q.by_action(s), (self.mesh.actions.size, len(s)))
            # Subtract the best node's value before maximising, to avoid losing digits in float32.
            top, s = by_action.max(axis=0), floats(s)
            choice = choose(
                self.model, self.mesh.actions, t + 0 * s[:, 0], s, floats(by_action - top)
            )
            return choice._replace(best=choice.best + top).value

        return value

    def encoded(
        self, function: Function, kind: Any = "V", actions: int = 1, like: Train | None = None
    ) -> Train:
        self.tick(0)
        is_payoff = function == self.terminal or (kind == "V" and self.model.stopping is not None)
        noise = rounding() * (_ROUNDINGS_OF_A_PAYOFF if is_payoff else _ROUNDINGS_OF_A_STEP)
        like = self.last.get(kind, like)
        self.last[kind] = cross(function, self.space, actions, like, self.rng, noise)
        return self.last[kind]

    def step(self, exact: Function, v: Train, row: Row) -> Step:
        stages, trains = self.stages(row), [v]
        for stage in stages:
            u = trains[-1]
            if isinstance(stage, Separable):
                trains.append(stage(u))
                continue
            actions = self.mesh.actions.size if stage.part.reads_action else len(u.last)
            backed_up = functools.partial(_backed_up, stage, u)
            trains.append(self.encoded(backed_up, (stage.part, actions), actions, u))
        return Step(row, exact, stages, trains)

    def stages(self, row: Row) -> list[Stage]:
        """List the stages of the step at `row`, split where a function is discontinuous in time."""
        operator: Any = self.operator
        is_tied = not isinstance(operator, Untied)
        integrator = (operator if is_tied else operator.layer(row.depth)).integrator
        flows, end = Flows(self.model, self.mesh.region, integrator), row.t + row.duration
        count, slack = passes(self.model, self.scheme.steps.substeps), SLACK * end
        if is_tied and not self.model.step_reads_time:
            if row.duration not in self.steady:
                self.steady[row.duration] = count * substep(flows, self.scheme, 0.0, row.duration)
            return self.steady[row.duration]
        dates = [row.t, *(x for x in self.mesh.breaks if row.t + slack < x < end - slack), end]
        spans = [(x + (y - x) * k / count, y - x) for x, y in pairwise(dates) for k in range(count)]
        return [x for span in reversed(spans) for x in substep(flows, self.scheme, *span)]

    def _fixed_point(self, guess: Train | None) -> Step:
        """Solve the stationary equation V = max_a Q by Anderson acceleration.

        The constant is the slowest mode, and adding c to V is known to add gamma c to Q. A constant
        shift is therefore one more unknown in the least-squares problem.
        """
        row, s = self.mesh.time_grid.row(0), self.space.inside
        a = np.zeros(len(s), int)
        s = places(self.space, nearest(self.space, s, a))
        points = floats(0 * s[:, 0]), floats(s), self.mesh.actions.nodes[a]
        rates = map_rows(Partial(Model.rate, self.model), *points)
        gamma = math.exp(-float(np.mean(rates)) * row.duration)
        v = self.encoded(guess or (lambda s, a: np.zeros(len(s))))
        past: list[tuple[Train, np.ndarray]] = []
        best: tuple[float, int, Step] | None = None
        for count in range(_MOST_ITERATIONS):
            step = self.step(v, v, row)
            step = step._replace(exact=(later := self.decision(step)))
            residual = later(s, a) - v(s, a)
            if best is None or abs(residual).max() < 0.95 * best[0]:
                best = abs(residual).max(), count, step
            if best[0] <= self.space.tolerance or count > best[1] + _PATIENCE:
                break
            past = [*past[1 - _MEMORY :], (self.encoded(later), residual)]
            trains, residuals = zip(*past, strict=True)
            changes = np.column_stack(
                [np.full(len(s), gamma - 1), *(x - residual for x in residuals[:-1])]
            )
            shift, *shares = (
                np.linalg.lstsq(
                    changes / (norms := abs(changes).max(axis=0) + 1e-300), -residual, rcond=1e-4
                )[0]
                / norms
            )
            terms = [*zip(trains, [*shares, 1 - sum(shares)], strict=True)]
            v = self.encoded(combination(terms, gamma * shift))
            self.tick()
        assert best is not None
        return best[2]


def _backed_up(stage: Stage, u: Train, s: States, a: Actions) -> np.ndarray:
    return stage.at(s, a)(u)


def sweep(
    backups: TrainBackups,
    guess: Train | None = None,
    on_step: Callable[[Step], None] = lambda step: None,
) -> Iterates:
    """Compute Q at every time index, and call `on_step` with each step.

    The result's `values` holds the V from which each Q was backed up, which is one step later.
    """
    tables, values = [], []
    for step in backups.steps(guess):
        on_step(step)
        tables.append(step.q)
        values.append(step.trains[0])
    later = packed(values[::-1])
    return Iterates(packed(tables[::-1], backups.mesh.actions.size), later[-1], later)


def short_step_gain(backups: TrainBackups, iterates: Iterates) -> float:
    """Find the most that V gains from splitting one decision at ever earlier moments.

    This is the tensor-train version of `_semilagrangian.short_steps`, which explains its purpose.
    """
    space, time_grid, gain = backups.space, backups.mesh.time_grid, 0.0
    substeps = backups.scheme.steps.substeps
    shorter = [
        dataclasses.replace(
            backups, scheme=backups.scheme.with_steps(substeps=math.ceil(substeps * (x - y)))
        )
        for x, y in pairwise(SPLITS)
    ]
    for row in map(time_grid.row, np.flatnonzero(time_grid.covered).tolist()):
        v = space.unpacked(iterates.values[row.number])
        whole = backups.decision(Step(row, v, [], [space.unpacked(iterates.table[row.number])]))
        for short, (end, start) in zip(shorter, pairwise(SPLITS), strict=True):
            part = row._replace(
                t=row.t + row.duration * start, duration=row.duration * (end - start)
            )
            later = short.decision(short.step(v, v, part))
            v = short.encoded(later, like=v)
        gain = max(gain, largest(lambda s, a, x=later, y=whole: x(s, a) - y(s, a), space, 1))  # type: ignore[misc]
    return gain

"""The transversality condition: with no discount, V must be paid in the end.

A grid's process can end where the true one never does. Interpolation spreads a path that should
circle for ever, and a node steps over a root of the noise. All grids may then agree on a payoff
that is never earned, so the policy is simulated, which takes no grid.
"""

import numpy as np
from jaxtyping import Float

from .._adaptive.level import Level
from .._problem.errors import ProblemError
from .._problem.sampler import Sampler
from .._results.policy import rule_of
from .._results.queries import Points, answered
from .._results.table import table_of
from .._results.value_function import ValueFunction
from .._sde.degenerate import roots_of
from .._sde.flows import Flows
from .._sde.paths import BATCH, PathBatch, Policy, Stepper
from .._survey.free_states import REACH

_STEPS_IN_A_CROSSING = 8
_ROUNDS = 2 ** np.arange(1, 8)  # The crossings of the box in each half of a round.
_FEW = 0.01  # So small a share of the paths may be slow by chance.
_LASTING = 0.98  # Paths never end if the last round leaves this share of them.
_PAID = 0.02  # The share of the most that a path is owed, below which it counts as paid.
_AT_A_FACE = 1e-3  # In widths of the box. A path that tends to an absorbing face has reached it.


def unearned(sampler: Sampler, level: Level) -> tuple[float, np.ndarray] | None:
    """If some paths are never paid, return the most that V may be off, and a state of theirs."""
    paths = _Paths(sampler, level)
    for crossings in _ROUNDS:
        before = paths.batch.going.size
        # Where actions tie, the policy need not head for an end. So half of a round explores.
        for explores in np.repeat([False, True], crossings):
            try:
                paths.cross(explores)
            except ProblemError:  # A path has gone where the functions are undefined.
                return None
            if paths.lasting.size < _FEW * BATCH:
                return None
    if paths.batch.going.size < _LASTING * before:
        return None
    k = paths.lasting[paths.owed[paths.lasting].argmax()]
    return float(paths.at_first), paths.batch.s[k]


def values_at(table: ValueFunction, sampler: Sampler, s: np.ndarray) -> np.ndarray:
    a = sampler.problem.actions._draw(np.random.default_rng(0), len(s))
    return np.asarray(answered(table, "value", Points.at(0.0, s, a)))[:, 0]


class _Paths:
    """Paths from all over the box. Each is followed until it ends, or is owed nothing."""

    def __init__(self, sampler: Sampler, level: Level) -> None:
        model, mesh, self.box = sampler.model, level.plan._mesh, sampler.problem.states
        self.sampler, self.rng = sampler, np.random.default_rng(0)
        self.table = table_of(model, level.plan, level.values)
        self.rule = rule_of(self.table, level.plan, None)._replace(z=None)
        speed = max(1 / sampler.crossing_time, sampler.stiffness)
        self.length = max(1 / speed / _STEPS_IN_A_CROSSING, sampler.problem.delta or 0)
        substeps = int(np.ceil(round(self.length * speed * _STEPS_IN_A_CROSSING, 6)))
        roots = roots_of(model, mesh.region, self.box, mesh.choices, np.inf)
        stepper = Stepper(Flows(model, mesh.region), substeps, 1, roots)
        starts = sampler.draw(BATCH)[1 : 1 + sampler.n].T
        self.batch = PathBatch(stepper, self.box, mesh.choices.dim, starts, 1)
        self.owed = self._owed_at(starts)  # The least so far.
        self.at_first = self.owed.max()
        self.paid = max(level.error, _PAID * self.at_first)
        self.width = self.box.high - self.box.low

    @property
    def lasting(self) -> np.ndarray:
        """The paths that go on within the box."""
        going = self.batch.going
        return going[self._is_within(self.batch.s[going], 0)]

    def cross(self, explores: bool) -> None:
        """Go on for about the time of one crossing of the box."""
        self.sampler.check_time()
        batch, inside = self.batch, self.lasting
        if inside.size:
            owed = batch.factors[inside] * self._owed_at(batch.s[inside])
            self.owed[inside] = np.minimum(self.owed[inside], owed)
        is_over = (self.owed <= self.paid) | ~self._is_within(batch.s, REACH)
        for i, _, place in self.sampler.model.exits:
            is_over |= abs(batch.s[:, i] - place) < _AT_A_FACE * self.width[i]
        batch.ends[is_over] = 0
        tried = self.sampler.problem.actions._draw(self.rng, BATCH, on_faces=0.5)
        for _ in range(_STEPS_IN_A_CROSSING):
            policy = self._trying(tried[batch.going]) if explores else self.rule
            # Steps of one length would keep a path on a lattice.
            batch.step(policy, 0.0, self.length * self.rng.uniform(0.5, 1.5), self.rng)

    def _owed_at(self, s: np.ndarray) -> Float[np.ndarray, " count"]:
        """Return how far V is from what a path gets by never ending, or by stopping at once."""
        v, points = values_at(self.table, self.sampler, s), self.sampler.draw(BATCH)[:, : len(s)]
        points[1 : 1 + self.sampler.n] = s.T
        return abs(v - np.vstack([0 * v, self.sampler(points).stopping])).min(axis=0)

    def _trying(self, tried: np.ndarray) -> Policy:
        """Return the policy that takes the actions `tried` wherever they are allowed."""

        def decide(t: float, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            (own, stops), a = self.rule.decide(t, s), tried[: len(s)]
            points = np.vstack([0 * s[:, 0], s.T, a.T])
            is_allowed = self.sampler(points).finite & self.sampler.is_feasible(points)
            return np.where(is_allowed[:, None], a, own), stops

        return self.rule._replace(decide=decide)  # type: ignore[arg-type]

    def _is_within(self, s: np.ndarray, widths: float) -> np.ndarray:
        return (abs(s - s.clip(self.box.low, self.box.high)) <= widths * self.width).all(axis=1)

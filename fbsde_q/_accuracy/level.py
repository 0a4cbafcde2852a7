"""One level of refinement: a sweep, and every check of it, added up to an error."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .._bellman.plan import Plan
from .._problem.errors import show_point
from . import phases
from .estimate import Estimate
from .judge import Marks
from .ladder import NEGLIGIBLE, UNSETTLED, Iterates
from .limits import Recall, Stop
from .probes import Hidden, probe
from .reach import Reach
from .scouts import Scouts
from .transport import ACTIONS, PADDING, SOURCES, SUBSTEPS
from .widening import widened_estimate


@dataclasses.dataclass(frozen=True)
class Level:
    estimate: Estimate
    reach: Reach
    hidden: Hidden
    peaks: np.ndarray  # By channel. They lie in different places, so their sum is too large.
    terms: np.ndarray  # The peaks, scaled to add up to the error.
    # With `times="all"`, what decoding in time can miss beside each phase. Otherwise empty.
    between_times: np.ndarray
    where: str

    @property
    def plan(self) -> Plan:
        return self.estimate.plan

    @property
    def iterates(self) -> Iterates:
        return self.estimate.table, self.estimate.terminal, self.estimate.values

    @property
    def error(self) -> float:
        return sum(self.named_terms.values())

    @property
    def named_terms(self) -> dict[str, float]:
        names = [*(f"state {i}" for i in range(len(self.plan.shape))), *SOURCES]
        times = {"times": float(self.between_times.max())} if self.between_times.size else {}
        unsettled = (
            {} if self.estimate.unsettled is None else {"iteration": self.estimate.unsettled}
        )
        return dict(zip(names, self.terms.tolist(), strict=True)) | times | unsettled


def measure(
    scouts: Scouts,
    plan: Plan,
    reach: Reach,
    eps: float,
    tick: Callable[[], object],
    earlier: Level | None,
    recall: Recall,
) -> Level | None:
    """Sweep on `plan` and check the result. None if the sweep overflowed."""
    sampler = scouts.sampler
    importance = [reach.importance(i, np.asarray(x)) for i, x in enumerate(plan.nodes)]

    def sweep() -> tuple[Any, ...]:
        guess = earlier.estimate if earlier else None
        x = widened_estimate(sampler.model, plan, importance, tick, guess)
        return x.table, x.terminal, x.values, x.policies, tuple(x.marks), x.unsettled

    inputs = dataclasses.replace(plan, max_memory=0), importance
    table, terminal, values, policies, marks, unsettled = recall(inputs, sweep)
    swept = Estimate(plan, table, terminal, values, policies, Marks(*marks), unsettled)
    if not all(np.isfinite(x).all() for x in (swept.marks.error, swept.marks.extremes)):
        return None
    if swept.unsettled == np.inf:
        raise Stop(UNSETTLED)
    reach = scouts.reach(NEGLIGIBLE * eps, swept.guide)
    hidden = probe(sampler, swept, reach, NEGLIGIBLE * eps)

    peaks = swept.marks.terms.max(axis=0).astype(float)
    unseen = np.zeros_like(peaks)
    unseen[: len(plan.shape)] = [profile.max() for profile in hidden.states]
    unseen[ACTIONS] = sum(profile.max() for profile in hidden.actions)
    unseen[SUBSTEPS] = hidden.time.max()
    where = _worst_node(swept)
    if unseen.sum() > swept.error:
        t, s, a = np.split(hidden.worst, [1, 1 + sampler.n])
        where = show_point(t[0], s, a)
    unseen[PADDING] = reach.shortfall
    terms = peaks * swept.error / peaks.sum()
    return Level(swept, reach, hidden, peaks + unseen, terms + unseen, phases.miss(swept), where)


def _worst_node(swept: Estimate) -> str:
    plan, step = swept.plan, swept.marks.error.argmax()
    nodes = [np.asarray(x)[i : j + 1] for x, (i, j) in zip(plan.nodes, plan._box, strict=True)]
    action, *state = np.unravel_index(
        swept.marks.node[step], (plan._actions.size, *map(len, nodes))
    )
    s = [x[i] for x, i in zip(nodes, state, strict=True)]
    return show_point(plan.times[step], s, np.asarray(plan.action_nodes)[action])

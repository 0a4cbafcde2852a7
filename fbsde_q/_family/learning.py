"""Choose the members and the size of a family's network.

Each round trains a network, and measures it on members that are new to it. If it misses, those
members join the training, and they lie most densely where it was worst.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import floats
from .._limits import Failure, Limits, OutOfTime
from .._network.family import ResidualBranch
from .._problem.errors import ToleranceError
from .._results.family_report import Round
from .fitting import Fit, Members, trained
from .references import corners

# For the members that were not measured, and the states between the nodes.
MARGIN = 1.5
_WIDTHS = 24, 32, 48, 64, 96, 128, 192
_FIRST, _A_UNIT = 32, 6  # The first members for each parameter, and the fewest for each unit.
# The uniform members of the last test: for each parameter, and at most.
_UNIFORM, _MOST_UNIFORM = 60, 300
_SEEDS = 8  # The worst members, about which new ones are drawn.
_INSIDE = 0.995  # No network is trained on a face, so the corners stay new to all.
_WORK, _FEWEST = 10**7, 48  # Of one batch of a test.
_LEAST_ROUNDS, _MOST_MEMBERS = 6, 20_000


class Learned(NamedTuple):
    fit: Fit | None  # The best.
    worst: np.ndarray | None  # Its worst member, scaled to [-1, 1].
    history: tuple[Round, ...]
    failure: Failure | None


@dataclasses.dataclass(frozen=True)
class Learner:
    solved: Callable[[np.ndarray], Members]
    counted: np.ndarray  # The entries of the targets that eps covers.
    work: int  # The nodes that one member updates.
    d: int
    budget: float  # For the error with its margin.
    rng: np.random.Generator
    limits: Limits

    def learned(self) -> Learned:
        best = Learned(None, None, (), None)
        try:
            if failure := self._too_many(2**self.d + _FIRST * (1 + self.d)):
                return best._replace(failure=failure)
            ends, members = (
                self.solved(2 * corners(self.d) - 1),
                self._spread(_FIRST * (1 + self.d)),
            )
            branch, weights = ResidualBranch.of(self.d, _WIDTHS[0], self.rng), np.zeros(0)
            while True:
                fit = self._fitted(branch, members, weights)
                new, errors, uniform = self._tested(fit, ends, len(members.x))
                error = MARGIN * float(errors.max())
                if all(error < x.error for x in best.history):
                    best = best._replace(fit=fit, worst=np.vstack([ends.x, new.x])[errors.argmax()])
                last = Round(len(members.x), fit.branch.width, len(errors), uniform, error)
                best = best._replace(history=(*best.history, last))
                if error <= self.budget:
                    return best
                if failure := self._stalled(best.history) or self._too_many(
                    last.members + len(errors)
                ):
                    return best._replace(failure=failure)
                members, branch, weights = members.joined(new), fit.branch, fit.weights
        except OutOfTime as late:
            return best._replace(failure=Failure(str(late), is_late=True))
        except ToleranceError as unsolved:
            return best._replace(failure=Failure(str(unsolved)))

    def _fitted(self, branch: ResidualBranch, members: Members, weights: np.ndarray) -> Fit:
        """One that misses even on its own members is widened, if there are enough of those."""
        rest = self.counted, 0.2 * self.budget / MARGIN, self.rng, self.limits
        fit, error = trained(branch, members, weights, *rest)
        wider = next((x for x in _WIDTHS if x > branch.width), None)
        if MARGIN * error < 0.6 * self.budget or wider is None or _A_UNIT * wider > len(members.x):
            return fit
        return trained(fit.branch.widened(wider, self.rng), members, fit.weights, *rest)[0]

    def _tested(self, fit: Fit, ends: Members, known: int) -> tuple[Members, np.ndarray, int]:
        """New members; the errors at the `ends` and at those; and how many are uniform."""
        batches, errors, uniform = [ends], [fit.errors(ends, self.counted)[0]], 0

        def measure(batch: Members) -> None:
            batches.append(batch)
            errors.append(fit.errors(batch, self.counted)[0])

        def near_the_worst(count: int) -> Members:
            worst = np.vstack([x.x for x in batches])[np.argsort(np.concatenate(errors))[-_SEEDS:]]
            # From a fraction of the distance between members to twice that.
            scales = 2 * known ** (-1 / self.d) * self.rng.uniform(0.1, 1, (count, 1))
            moves = scales * self.rng.normal(size=(count, self.d))
            return self.solved((self.rng.choice(worst, count) + moves).clip(-_INSIDE, _INSIDE))

        # The members grow by half, unless they cost far more than a round of training.
        count = min(known // 6, max(_WORK // self.work, _FEWEST))
        measure(self._spread(count))
        measure(self.solved(fit.steepest(self.counted, _SEEDS, self.rng).clip(-_INSIDE, _INSIDE)))
        for _ in range(2):
            measure(near_the_worst(count))
        if MARGIN * np.concatenate(errors).max() <= self.budget:
            uniform = min(_UNIFORM * self.d, _MOST_UNIFORM)
            measure(self.solved(self.rng.uniform(-1, 1, (uniform, self.d))))
            measure(near_the_worst(4 * _SEEDS))
        return batches[1].joined(*batches[2:]), np.concatenate(errors), uniform

    def _spread(self, count: int) -> Members:
        """By Chebyshev's density, as a fit is worst near the faces."""
        return self.solved(_INSIDE * np.cos(np.pi * self.rng.random((count, self.d))))

    def _stalled(self, history: tuple[Round, ...]) -> Failure | None:
        """If twice the members have not cut the error by a fifth."""
        errors = [x.error for x in history]
        before = [x.error for x in history if 2 * x.members <= history[-1].members]
        is_stalled = len(errors) > _LEAST_ROUNDS and min(errors) > 0.8 * min(before, default=np.inf)
        if not is_stalled and history[-1].members < _MOST_MEMBERS:
            return None
        return Failure(
            f"The network stays {min(errors):.2g} from its targets, and may use {self.budget:.2g}. "
            "The value may jump or bend sharply in the parameters. Narrow them, or raise eps."
        )

    def _too_many(self, count: int) -> Failure | None:
        """With those of the next test, and a copy of all as they are joined."""
        held = (
            2
            * (1.5 * count + _MOST_UNIFORM)
            * self.counted.size
            * np.dtype(floats(0).dtype).itemsize
        )
        lack = self.limits.lacks(held)
        advice = "Raise max_memory or eps, or list fewer times."
        return Failure(f"The targets of {count} members need {lack}. {advice}") if lack else None

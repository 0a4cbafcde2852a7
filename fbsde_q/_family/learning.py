"""Choose the training members and the width of a family's network.

Each round trains a network and tests it on new members, drawn most densely where the error is
largest. If the error exceeds the budget, the new members join the training set.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import floats
from .._limits import Failure, Limits, OutOfTime, has_stalled
from .._network.family import ResidualBranch
from .._problem.errors import ToleranceError
from .._results.family_report import Round
from .fitting import Fit, Members, trained
from .references import corners

# A safety factor for the untested members, and for the states between the nodes.
MARGIN = 1.5
_WIDTHS = 24, 32, 48, 64, 96, 128, 192
# The first training set has _FIRST (1 + d) members. Each hidden unit needs _A_UNIT members.
_FIRST, _A_UNIT = 32, 6
# How many uniformly drawn members the final test has: per parameter, and at most.
_UNIFORM, _MOST_UNIFORM = 60, 300
_SEEDS = 8  # New members are drawn around this many of the worst ones.
_INSIDE = 0.995  # Training stays off the box's boundary, so the corners are always held out.
# The cap on a test batch: _WORK node updates, but never under _FEWEST members.
_WORK, _FEWEST = 10**7, 48
_LEAST_ROUNDS, _MOST_MEMBERS = 6, 20_000


class Learned(NamedTuple):
    fit: Fit | None  # The fit with the smallest test error.
    worst: np.ndarray | None  # The member with that fit's largest error, scaled to [-1, 1].
    history: tuple[Round, ...]
    failure: Failure | None


@dataclasses.dataclass(frozen=True)
class Learner:
    solved: Callable[[np.ndarray], Members]
    counted: np.ndarray  # The entries of the targets that eps covers.
    work: int  # The number of node updates in solving one member.
    d: int
    budget: float  # The largest acceptable error, including `MARGIN`.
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
        """Train a fit, and widen it if its training error is large and there are enough members."""
        rest = self.counted, 0.2 * self.budget / MARGIN, self.rng, self.limits
        fit, error = trained(branch, members, weights, *rest)
        wider = next((x for x in _WIDTHS if x > branch.width), None)
        if MARGIN * error < 0.6 * self.budget or wider is None or _A_UNIT * wider > len(members.x):
            return fit
        return trained(fit.branch.widened(wider, self.rng), members, fit.weights, *rest)[0]

    def _tested(self, fit: Fit, ends: Members, known: int) -> tuple[Members, np.ndarray, int]:
        """Measure the error of `fit` at the corners `ends` and on newly drawn members.

        Returns the new members, the errors (corners first), and the number of members drawn
        uniformly. `known` is the size of the training set.
        """
        batches, errors, uniform = [ends], [fit.errors(ends, self.counted)[0]], 0

        def measure(batch: Members) -> None:
            batches.append(batch)
            errors.append(fit.errors(batch, self.counted)[0])

        def near_the_worst(count: int) -> Members:
            worst = np.vstack([x.x for x in batches])[np.argsort(np.concatenate(errors))[-_SEEDS:]]
            # The perturbations are up to about twice the distance between training members.
            scales = 2 * known ** (-1 / self.d) * self.rng.uniform(0.1, 1, (count, 1))
            moves = scales * self.rng.normal(size=(count, self.d))
            return self.solved((self.rng.choice(worst, count) + moves).clip(-_INSIDE, _INSIDE))

        # The training set grows by half, unless that costs far more than a round of training.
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
        """Draw members from the Chebyshev density, because a fit is worst near the boundary."""
        return self.solved(_INSIDE * np.cos(np.pi * self.rng.random((count, self.d))))

    def _stalled(self, history: tuple[Round, ...]) -> Failure | None:
        """Return a failure if doubling the members has not cut the error by a fifth.

        Reaching `_MOST_MEMBERS` is a failure too.
        """
        errors = [x.error for x in history]
        before = [x.error for x in history if 2 * x.members <= history[-1].members]
        is_stalled = len(errors) > _LEAST_ROUNDS and has_stalled(errors, before)
        if not is_stalled and history[-1].members < _MOST_MEMBERS:
            return None
        return Failure(
            f"The network stays {min(errors):.2g} from its targets, and may use {self.budget:.2g}. "
            "The value may jump or bend sharply in the parameters. Narrow them, or raise eps."
        )

    def _too_many(self, count: int) -> Failure | None:
        """Return a failure if the targets of `count` members do not fit in memory.

        The estimate includes the members of the next test, and the copy made by concatenation.
        """
        held = (
            2
            * (1.5 * count + _MOST_UNIFORM)
            * self.counted.size
            * np.dtype(floats(0).dtype).itemsize
        )
        lack = self.limits.lacks(held)
        advice = "Raise max_memory or eps, or list fewer times."
        return Failure(f"The targets of {count} members need {lack}. {advice}") if lack else None

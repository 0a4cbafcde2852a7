"""Choose the plan on which all members are solved, and measure its error on others.

1. `solve` answers the centre and some corners, each on a grid of its own.
2. Their plans are merged, and scaled until the targets are near enough to those answers.
3. New members, answered likewise, check the plan. If it fails them, they join the first.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._devices import Layout, Resources
from .._limits import Failure, Limits
from .._options import Options
from .._problem.errors import ProblemError, ToleranceError
from .._problem.parametric import Make, ParametricModel, member, named
from .._problem.problem import Problem
from .._solve import best_level
from .fitting import Members
from .plans import merged
from .references import Reference, corners, screening_design, worst_corner
from .targets import MemberTargets

# The shares of eps for the error of a reference, and for the gap between it and the targets.
_REFERENCE, _GAP = 0.4, 0.2
# `solve` is cautious, so the targets can do with far wider cells. Coarse plans are tried first.
_COARSEST_FIRST, _FINEST = 4.0, 0.4
_ORDER = 2.5  # Of the gap in the cells: between that of differences and that of cubics.
# The members of a check, beside corners. In one state a solve takes a fraction of a second.
_CHECKED = {1: 12}
_MOST_SCALINGS, _MOST_CHECKS = 5, 3
_MOST_MOVES, _MOVE = 3, 0.02
_WORTH_A_COMPILATION = 1e4  # The work of one member, from which a coarser plan is worth a try.


class Shared(NamedTuple):
    targets: MemberTargets
    references: tuple[Reference, ...]
    gaps: tuple[float, ...]  # One for each of those.
    coarsening: float

    @property
    def gap(self) -> float:
        return max(self.gaps)

    @property
    def worst(self) -> Reference:
        return self.references[int(np.argmax(self.gaps))]


@dataclasses.dataclass(frozen=True)
class Planner:
    make: Make
    model: ParametricModel
    options: Options
    options_for: Callable[[Problem, float, Limits], Options]  # Those of one member's solve.

    def shared(self) -> Shared:
        box, rng = self.model.parameters, self.options.rng
        units = np.vstack([np.full(box.dim, 0.5), screening_design(box.dim)])
        references = self._solved(units, ())
        best = self._scaled(references, _COARSEST_FIRST)
        for number in range(_MOST_CHECKS):
            new = self._unseen(units, best, rng)
            units, references = np.vstack([units, new]), self._solved(new, best.references)
            gaps = self._gaps(best.targets, references[-len(new) :])
            best = best._replace(references=references, gaps=best.gaps + gaps)
            allowed = _GAP * self._eps(references)
            if max(gaps) <= max(allowed, *best.gaps[: -len(new)]) or number == _MOST_CHECKS - 1:
                break
            best = self._scaled(references, best.coarsening)
        return best

    def failure(self, shared: Shared) -> Failure:
        """For a plan whose error has passed its share of eps: the member at which it did."""
        box, worst = self.model.parameters, max(shared.references, key=lambda x: x.error)
        if worst.error > _REFERENCE * self.options.eps:
            wanted = f"{_REFERENCE * self.options.eps:.2g}"
            return Failure(
                f"The member {named(box, worst.p)} is not solved to {wanted}. {worst.cause}"
            )
        where = named(box, shared.worst.p)
        return Failure(
            f"One grid does not serve all members: it is {shared.gap:.2g} off at {where}. If a "
            "kink, a jump or a date moves with the parameters, smooth it, or rescale so that it "
            "stays. Otherwise narrow the parameters, or raise eps or max_memory."
        )

    def members(self, targets: MemberTargets, x: np.ndarray) -> Members:
        """With their targets. `x` is scaled to [-1, 1].

        Policy iteration can cycle on a coarse grid. If it does for a member that `solve` can
        answer, a near one stands in.
        """
        box, x, counted = self.model.parameters, x.copy(), targets.counted(self.options.scope)
        found = targets(box._at((1 + x) / 2), tick := self.options.limits.phase("targets", len(x)))
        for tries in range(_MOST_MOVES + 1):
            if not (failed := (counted & ~np.isfinite(found)).any(axis=1)).any():
                break
            unsolved = self._unsolved(box._at((1 + x[failed][0]) / 2))
            if tries == _MOST_MOVES:
                raise unsolved
            x[failed] -= _MOVE * np.sign(x[failed]) * self.options.rng.random(x[failed].shape)
            found[failed] = targets(box._at((1 + x[failed]) / 2), tick)
        np.nan_to_num(found, copy=False, posinf=0, neginf=0)
        if self.model.template.domain is not None:  # Out there they jump as its edge moves.
            found[np.array([*map(targets.unread, box._at((1 + x) / 2))])] = np.nan
        return Members(x, found)

    def _unsolved(self, p: np.ndarray) -> ToleranceError:
        """For a member whose targets are not finite. `solve` raises, if it fails there too."""
        self._reference(p, self.options.eps, ())
        return ToleranceError(
            f"Policy iteration fails for the member {named(self.model.parameters, p)}, on the grid "
            "that the others share. Narrow the parameters, or lower eps."
        )

    def _eps(self, references: Sequence[Reference]) -> float:
        """Once a member has missed its share, the rest need be no better."""
        return max([self.options.eps, *(x.error / _REFERENCE for x in references)])

    def _unseen(self, units: np.ndarray, last: Shared, rng: np.random.Generator) -> np.ndarray:
        """The corner that promises to be worst, some others, and some members anywhere."""
        d, states = units.shape[1], last.targets.plan._mesh.states
        count = _CHECKED.get(len(states._moving) or 1, 3)
        ends = [worst_corner(units, last.gaps), *rng.permutation(corners(d))]
        new = [x for x in dict.fromkeys(map(tuple, ends)) if not (units == x).all(axis=1).any()]
        return np.array([*new[:count], *rng.random((count, d))])

    def _solved(self, units: np.ndarray, known: tuple[Reference, ...]) -> tuple[Reference, ...]:
        tick = self.options.limits.phase("solving members", len(units))
        for p in self.model.parameters._at(units):
            known = (*known, self._reference(p, _REFERENCE * self._eps(known), known))
            tick()
        return known

    def _reference(self, p: np.ndarray, eps: float, known: Sequence[Reference]) -> Reference:
        box, limits, seed = self.model.parameters, self.options.limits, len(known)
        resources = Resources(limits.resources.max_memory, Layout.of())
        # No one member may take the time of all.
        own = Limits(resources, (limits.max_seconds - limits.elapsed) / 4)
        problem = member(self.make, box, p)
        options = self.options_for(problem, eps, own)
        options = dataclasses.replace(options, shapes=known[-1].shapes if known else ())

        def solved() -> tuple[float, tuple[Any, ...]]:
            try:
                solution, level = best_level(problem, options)
            except (ProblemError, ToleranceError) as error:
                message = f"The member {named(box, p)} cannot be solved. {error}"
                raise type(error)(message) from error
            return limits.max_seconds, Reference.of(p, solution, level, options.scope, seed)

        asked = options.listed, options.is_all, vars(options.scope), repr(options.representation)
        inputs = "reference", p, eps, seed, asked, resources.max_memory
        seconds, found = limits.recall(inputs, solved)
        if Reference(*found).cause and seconds < limits.max_seconds:  # It may have lacked the time.
            found = limits.recall((inputs, limits.max_seconds), solved)[1]
        return Reference(*found)

    def _scaled(self, references: tuple[Reference, ...], coarsening: float) -> Shared:
        """The coarsest plan that is near enough to the references, or else the nearest."""
        allowed, tried = _GAP * self._eps(references), list[Shared]()
        for _ in range(_MOST_SCALINGS):
            plan = merged([x.plan for x in references], references[0].kinks, coarsening)
            targets = MemberTargets(self.model, plan, self.options.limits)
            if tried and self.options.limits.lacks(targets.bytes):
                break
            gaps = self._gaps(targets, references)
            tried.append(Shared(targets, references, gaps, coarsening))
            passed = [x.gap <= allowed for x in tried]
            is_cheap = max(gaps) > allowed / 2 or targets.work < _WORTH_A_COMPILATION
            if len({*passed}) == 2 or (is_cheap if passed[-1] else coarsening == _FINEST):
                break
            change = (0.7 * allowed / max(*gaps, 1e-300)) ** (1 / _ORDER)
            coarsening = max(coarsening * float(np.clip(change, 0.5, 2)), _FINEST)
        best = min(tried, key=lambda x: (max(x.gap, allowed), x.targets.work))
        if best.gap == math.inf:
            raise self._unsolved(best.worst.p)
        return best

    def _gaps(self, targets: MemberTargets, references: Sequence[Reference]) -> tuple[float, ...]:
        tick = self.options.limits.phase(f"checking {targets.plan._mesh.space}", len(references))
        vectors = targets(np.array([x.p for x in references]), tick)
        return tuple(
            x.gap(targets, y, self.options.scope) for x, y in zip(references, vectors, strict=True)
        )

"""Choose the plan on which all members are solved, and measure its error on new members.

1. `solve` computes references at the centre and some corners of the parameter box, each on its own
   grid.
2. Their plans are merged, and the cells are scaled until the targets are close to the references.
3. New references check the plan. If the check fails, step 2 is repeated with all the references.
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
# The first and the smallest coarsening factor. `solve` is cautious, so the targets can use far
# wider cells, and coarse plans are tried first.
_COARSEST_FIRST, _FINEST = 4.0, 0.4
_ORDER = 2.5  # The gap's order in the cell width: between finite differences (2) and cubics (4).
# The random members in a check, and the most corners, by the number of continuous states. With one
# state a solve takes a fraction of a second, so a check can afford more.
_CHECKED = {1: 12}
_MOST_SCALINGS, _MOST_CHECKS = 5, 3
_MOST_MOVES, _MOVE = 3, 0.02
# The node updates per member above which a coarser plan is worth compiling.
_WORTH_A_COMPILATION = 1e4


class Shared(NamedTuple):
    targets: MemberTargets
    references: tuple[Reference, ...]
    gaps: tuple[float, ...]  # For each reference, its largest distance from the targets.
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
    # Builds the options for solving one member.
    options_for: Callable[[Problem, float, Limits], Options]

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
        """Explain why the shared plan exceeds its share of eps, and name the member responsible."""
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
        """Compute the targets of the members `x`, whose parameters are scaled to [-1, 1].

        Policy iteration can cycle on a coarse grid. If that happens for a member that `solve` can
        handle, a nearby member replaces it.
        """
        box, x, counted = self.model.parameters, x.copy(), targets.counted(self.options.scope)
        vectors = targets(
            box._at((1 + x) / 2), tick := self.options.limits.phase("targets", len(x))
        )
        for tries in range(_MOST_MOVES + 1):
            if not (failed := (counted & ~np.isfinite(vectors)).any(axis=1)).any():
                break
            unsolved = self._unsolved(box._at((1 + x[failed][0]) / 2))
            if tries == _MOST_MOVES:
                raise unsolved
            x[failed] -= _MOVE * np.sign(x[failed]) * self.options.rng.random(x[failed].shape)
            vectors[failed] = targets(box._at((1 + x[failed]) / 2), tick)
        np.nan_to_num(vectors, copy=False, posinf=0, neginf=0)
        # Targets outside the domain are discontinuous in p, because its boundary shifts with p.
        if self.model.template.domain is not None:
            vectors[np.array([*map(targets.unread, box._at((1 + x) / 2))])] = np.nan
        return Members(x, vectors)

    def _unsolved(self, p: np.ndarray) -> ToleranceError:
        """Return the error to raise for a member whose targets are not finite.

        If `solve` fails on that member too, its own error is raised here instead.
        """
        self._reference(p, self.options.eps, ())
        return ToleranceError(
            f"Policy iteration fails for the member {named(self.model.parameters, p)}, on the grid "
            "that the others share. Narrow the parameters, or lower eps."
        )

    def _eps(self, references: Sequence[Reference]) -> float:
        """Return eps, relaxed if a reference has missed its share: the rest need be no better."""
        return max([self.options.eps, *(x.error / _REFERENCE for x in references)])

    def _unseen(self, units: np.ndarray, last: Shared, rng: np.random.Generator) -> np.ndarray:
        """Choose new references: the corner predicted to be worst, other corners, random points."""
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
        # One member may take only a quarter of the remaining time.
        own = Limits(resources, (limits.max_seconds - limits.elapsed) / 4)
        problem = member(self.make, box, p)
        options = self.options_for(problem, eps, own)
        shapes = known[-1].shapes if known else ()
        options = dataclasses.replace(options, shapes=shapes, finds_dead_ends=False)

        def solved() -> tuple[float, tuple[Any, ...]]:
            try:
                solution, level = best_level(problem, options)
            except (ProblemError, ToleranceError) as error:
                message = f"The member {named(box, p)} cannot be solved. {error}"
                raise type(error)(message) from error
            return limits.max_seconds, Reference.of(p, solution, level, options.scope, seed)

        asked = options.listed, options.is_all, vars(options.scope), repr(options.representation)
        inputs = "reference", p, eps, seed, asked, resources.max_memory
        seconds, reference = limits.checkpointed(inputs, solved)
        # A checkpointed reference may have missed its tolerance only for lack of time.
        if Reference(*reference).cause and seconds < limits.max_seconds:
            reference = limits.checkpointed((inputs, limits.max_seconds), solved)[1]
        return Reference(*reference)

    def _scaled(self, references: tuple[Reference, ...], coarsening: float) -> Shared:
        """Return the coarsest plan tried that is close to the references, or else the closest."""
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

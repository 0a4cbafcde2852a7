"""The error budget of a grid: the sweep's estimate, unresolved features and domain truncation."""

import dataclasses

import numpy as np

from .._arrays import rounding
from .._bellman.jumps import cells_for
from .._bellman.scheme import Scheme
from .._error.interpolation import Differences
from .._error.marks import unseen_by_marks
from .._error.probes import Unresolved, probe
from .._error.truncation import NEGLIGIBLE, Truncation
from .._problem.errors import show_point
from .._problem.sampler import BATCH, Sampler
from .._survey.far_field import Side
from .channels import OF_ACTIONS, OF_QUADRATURE, OF_ROUNDING, OF_SUBSTEPS, SOURCES
from .dead_ends import edge_error
from .estimate import Estimate
from .landings import Landings
from .profiles import Profiles, Sizes
from .transported import transported


@dataclasses.dataclass(frozen=True)
class Budget:
    profiles: Profiles
    truncation: Truncation
    hidden: Unresolved
    peaks: np.ndarray  # The largest of each term. They lie in different places.
    terms: np.ndarray  # The terms at the node where their sum is largest.
    padding: float  # The error from ending the grid.
    # With `times="all"`, the interpolation error in time at each phase. Otherwise empty.
    between_times: np.ndarray
    where: str
    earlier: dict[int, Sizes]  # By state, on the level before, if there was one.
    of_dead_ends: float
    landings: list[Landings]  # By state. `hidden` includes their errors.

    @property
    def estimate(self) -> Estimate:
        return self.profiles.swept

    @property
    def scheme(self) -> Scheme:
        return self.estimate.scheme

    @property
    def error(self) -> float:
        return sum(self.named_terms.values())

    @property
    def shares(self) -> np.ndarray:
        """The error, split in the proportions of the peaks, which may lie at other nodes."""
        return self.peaks * self.terms.sum() / (self.peaks.sum() or 1)

    @property
    def named_terms(self) -> dict[str, float]:
        names = [*(f"state {i}" for i in range(len(self.scheme.mesh.shape))), *SOURCES]
        times = {"times": float(self.between_times.max())} if self.between_times.size else {}
        left = self.estimate.iteration_error
        iteration = {} if left is None else {"iteration": left}
        dead_ends = {} if self.scheme.mesh.viable is None else {"dead ends": self.of_dead_ends}
        own = dict(zip(names, self.terms.tolist(), strict=True))
        return own | {"padding": self.padding} | times | iteration | dead_ends

    def with_loss(self, loss: float, sides: tuple[Side, ...], is_enough: bool) -> "Budget":
        """Put the `loss` that the far field has measured in place of the pilot paths' guess.

        The next grid holds the `sides`. If this one `is_enough`, the paths do not lengthen it.
        """
        last, ends = self.truncation, self.estimate.approximation.extent
        truncation = (last.within(ends) if is_enough and not sides else last).holding(sides)
        return dataclasses.replace(self, truncation=truncation, padding=loss + last.unsettled)


def budget_of(
    profiles: Profiles, sampler: Sampler, truncation: Truncation, eps: float, earlier: Budget | None
) -> Budget:
    swept, scheme = profiles.swept, profiles.swept.scheme
    sizes = profiles.slopes, swept.size_at
    known = earlier.hidden if earlier else None, swept.error
    hidden = probe(sampler, scheme, truncation, *sizes, NEGLIGIBLE * eps, *known)
    moved = transported(sampler, swept, truncation, NEGLIGIBLE * eps)
    states = [np.maximum(x, y.errors) for x, y in zip(hidden.states, moved, strict=True)]
    hidden = dataclasses.replace(hidden, states=states)
    peaks = np.asarray(swept.indicators.peaks.max(axis=0), float)
    unseen = np.zeros_like(peaks)
    unseen[: len(scheme.mesh.shape)] = [profile.max() for profile in hidden.states]
    unseen[OF_ACTIONS] = sum(profile.max() for profile in hidden.actions)
    unseen[OF_SUBSTEPS] = hidden.time.max()
    where = _worst_node(swept)
    if unseen.sum() > swept.error:
        t, s, a = np.split(hidden.worst, [1, 1 + sampler.n])
        where = show_point(t[0], s, a)
    unseen[OF_QUADRATURE] = unseen_by_marks(sampler, cells_for(scheme.steps.quadrature))
    unseen[OF_ROUNDING] = _search_rounding(sampler, swept, truncation.lifetime) + hidden.dates
    terms = np.add(swept.indicators.terms[swept.indicators.error.argmax()], unseen)
    padding = truncation.shortfall + truncation.unsettled
    rest = padding, _between_times(swept), where, earlier.profiles.sizes if earlier else {}
    of_dead_ends = edge_error(scheme.mesh, swept.iterates.values, profiles.scope)
    return Budget(profiles, truncation, hidden, peaks + unseen, terms, *rest, of_dead_ends, moved)


def _search_rounding(sampler: Sampler, swept: Estimate, lifetime: float) -> float:
    """Estimate the rounding error of the search over several actions.

    Along a ridge, the best Q is a small difference of far larger ones. At a corner of a thin
    feasible set, the rounding of the action is magnified too.
    """
    mesh = swept.scheme.mesh
    if len(mesh.actions.axes) < 2:
        return 0.0
    share = max(sampler.is_feasible(sampler.draw(BATCH)).mean(), 1 / BATCH)
    width = share ** (1 / (len(mesh.actions.axes) - 1))
    spread = np.ptp(swept.iterates.table, axis=-1).max()
    return float(rounding() / width * spread * max(lifetime / mesh.delta, 1))


def _between_times(swept: Estimate) -> np.ndarray:
    """Estimate at each phase the error of cubic interpolation in the phase's square root."""
    time_grid = swept.scheme.mesh.time_grid
    roots = np.sqrt(time_grid.phases or ())
    profile = np.zeros_like(roots)
    for rows in time_grid.intervals if time_grid.phases else ():
        lines, count = swept.iterates.table[rows].reshape(len(rows), -1), len(rows)
        largest = Differences.at(roots[:count], 3).error(lines, 0).largest
        profile[:count] = np.maximum(profile[:count], largest.max(axis=1))
    return profile


def _worst_node(swept: Estimate) -> str:
    mesh, step = swept.scheme.mesh, swept.indicators.error.argmax()
    action, *state = np.unravel_index(swept.indicators.node[step], (mesh.actions.size, *mesh.shape))
    s = [x[i] for x, i in zip(mesh.space.nodes, state, strict=True)]
    return show_point(mesh.times[step], s, np.asarray(mesh.actions.nodes)[action])

"""Adaptive refinement: the first scheme, and from the error budget of each level the next."""

import dataclasses
import functools
import math

import numpy as np

from .._bellman import phases
from .._bellman.actions import ActionGrid
from .._bellman.constraints import FEWEST_SCANNED, density_for
from .._bellman.cost import Cost, doublings, passes
from .._bellman.scheme import Mesh, Scheme
from .._bellman.time_grid import TimeGrid
from .._bellman.viable import ViableSet
from .._devices import Resources
from .._error.substeps import fewest_substeps, flow_stiffness, steps_for, substeps_off_a_pole
from .._error.truncation import Extent, Truncation, outer
from .._problem.sampler import Sampler
from .._problem.sets import Box, Discrete
from .._sde.quadrature import LARGEST_RULE, grown_rule
from .._sde.region import Region
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid
from .._spaces.placement import FEWEST_NODES, place_nodes, with_samples
from .._survey.actions import feasible_windows, moving_windows
from .._survey.far_field import Side
from .._survey.lines import CELLS_IN_A_FEATURE
from . import indicators
from .budget import Budget
from .channels import OF_ACTIONS, OF_QUADRATURE, OF_ROUNDING, OF_SUBSTEPS
from .dead_ends import widths_across
from .precision import has_wider_floats
from .visits import weights_of

# Cells a side in the box of the first grid: the most that are cheap, and fewer for more states.
_FIRST_CELLS = (48, 24, 12, 9, 6, 4)
# Cells between the box and the place where a flow meets the edge, which puts a kink in Q.
_ROOM = 3
# Below this `Cost.work`, a sweep takes less time than the checks around it.
_CHEAP = 5e7
_SPARE = 2  # Padding goes only if there is this many times as much as is needed.
_NEW_CELL = 1 / 24  # A cell at a new, likely place, over its distance from the box's far face.
_AIM = 0.75  # The share of their room that the other terms aim for. A near miss costs a level.


@dataclasses.dataclass(frozen=True)
class Draft:
    """A scheme on the host, whose cost can be known before anything is allocated."""

    time_grid: TimeGrid
    states: list[tuple[np.ndarray, tuple[int, int]]]
    actions: list[np.ndarray]
    substeps: int
    quadrature: int


@dataclasses.dataclass(frozen=True)
class Planner:
    sampler: Sampler
    region: Region
    degree: int
    resources: Resources
    step: float  # The longest decision.
    covers_q: bool  # If not, only the actions that might be best need to be resolved.
    breaks: tuple[float, ...]
    lost: tuple[tuple[int, int], ...]
    eps: float
    viable: ViableSet | None
    sides: tuple[Side, ...]
    bands: list[tuple[np.ndarray, np.ndarray]]  # See `FarField`.

    def resumed(self, time_grid: TimeGrid, budget: Budget, eps: float) -> Draft:
        """Adapt the grid of a level that had a longer delta, and so interpolated less often."""
        scheme = budget.scheme
        substeps = math.ceil(scheme.steps.substeps * time_grid.decisions.delta / scheme.mesh.delta)
        if budget.error + budget.shares[: self.sampler.n].sum() > eps:
            finer = self.next(budget, budget.error / 2, stride=8, broadly=False, coarsen=False)
            return dataclasses.replace(finer, time_grid=time_grid, substeps=substeps)
        states = [(x.edges, box) for x, box in zip(scheme.mesh.axes, scheme.mesh.box, strict=True)]
        actions = [axis.edges for axis in scheme.mesh.actions.axes]
        return Draft(time_grid, states, actions, substeps, scheme.steps.quadrature)

    def first(self, time_grid: TimeGrid, truncation: Truncation) -> Draft:
        given, actions = self.sampler.problem.actions, []
        if not isinstance(given, Discrete):
            pairs = zip(
                np.linspace(given.low, given.high, FEWEST_NODES).T, given._levels, strict=True
            )
            actions = [
                self._action_nodes(j, x, np.gradient(x)) if levels is None else levels
                for j, (x, levels) in enumerate(pairs)
            ]
        substeps = fewest_substeps(self.sampler, self.step)
        for cells in _FIRST_CELLS[int(np.clip(len(self._states._moving), 1, 3)) - 1 :]:
            sizes = [self._first_widths(truncation, i, cells) for i in range(self.sampler.n)]
            states = self._place(sizes, truncation, truncation.box)
            draft = Draft(time_grid, states, actions, substeps, quadrature=3)
            if self.cost(draft).work < 4 * _CHEAP:
                break
        return self._off_poles(self._with_quadrature(draft, 33))

    def _first_widths(
        self, truncation: Truncation, i: int, cells: int
    ) -> tuple[np.ndarray, np.ndarray]:
        box, extent = truncation.box[:, i], truncation.extent()[:, i]
        # A state that stays above zero through an open face, like a price, is spaced in its log.
        is_price = 0 < extent[0] < box[0]
        x = np.union1d(box, (np.geomspace if is_price else np.linspace)(extent[0], extent[1], 256))
        y, ends = (np.log(x), np.log(box)) if is_price else (x, box)
        rarity = self._rarity(truncation, i, x)
        remoteness = 1 + 2 * np.abs(y - np.clip(y, *ends)) / np.ptp(ends)
        widths = np.ptp(ends) / cells * np.maximum(rarity, remoteness) * (x if is_price else 1)
        # Across a layer within one cell the interpolant overshoots, and the policy seeks that out.
        for face in self.sampler.model.exits:
            if face.axis == i:
                widths = np.minimum(widths, self.sampler.layer(face).width + np.abs(x - face.place))
        return x, widths

    def next(
        self, budget: Budget, eps: float, stride: float, broadly: bool, coarsen: bool
    ) -> Draft:
        """Draft a scheme that should reach eps, or else cut the error by the factor `stride`.

        With `broadly`, an axis whose term is too large is refined all along, not only where the
        profiles point. With `coarsen`, needless nodes may go, and needless padding.
        """
        scheme, model, n = budget.scheme, self.sampler.model, self.sampler.n
        # Far from eps, stop a little short: a near level predicts the last one better.
        if is_far := budget.error > stride * eps:
            eps = max(budget.error / stride, min(6, stride / 4) * eps)
        time_grid, spent = phases.refined(scheme.mesh.time_grid, budget.between_times, eps, stride)
        spent += min(budget.padding, eps / 10)  # If it is more, the grid gets longer.
        terms, error, eps = budget.peaks.copy(), budget.terms.sum() + budget.padding, eps - spent
        # Terms that peak in different places do not add up, if the grid stays much the same.
        overlap = (error / (terms.sum() + budget.padding)) ** min(1.5 * eps / error, 1)
        # A coarse grid makes Q look rough in every other way too.
        pollution = max(budget.shares[:n].sum() - eps, 0) / 10
        terms[n:OF_ROUNDING] = np.maximum(
            terms[n:OF_ROUNDING] - pollution, terms[n:OF_ROUNDING] / 8
        )
        # Aim lower when another level would cost more than the extra nodes.
        cheap = (work := Cost.of(model, scheme).work) < _CHEAP
        # A first grid makes a smooth V look kinked, and a level on the way need not meet its aim.
        hopes = is_far and not budget.earlier and work * stride ** (n / 2) > 4 * _CHEAP
        room = (0.5 if cheap else 0.8) * max(eps / overlap - terms[OF_ROUNDING], eps / 10)

        # Sub-steps come in whole numbers and multiply the cost, so they choose first.
        # The cost is least if they take half the room. Rounding down may give them three quarters,
        # but not after a near miss: their term grows as the cells stop hiding it.
        most = min(0.75 * room, (0.5 if broadly else 0.85) * eps)
        ideal, fewest = np.clip(terms[OF_SUBSTEPS] / np.array([room / 2, most]), 1, 64) ** 0.5
        substeps = max(
            int(scheme.steps.substeps * ideal), math.ceil(scheme.steps.substeps * fewest)
        )
        if passes(model, 2) > 1 and not has_wider_floats():
            # Each sub-step adds rounding, which the estimate would take for a need of more.
            affordable = scheme.steps.substeps * max(
                eps / 2 / max(terms[OF_ROUNDING], eps / 1e3), 1
            )
            substeps = min(substeps, math.ceil(affordable))
        room -= min(terms[OF_SUBSTEPS] * (scheme.steps.substeps / substeps) ** 2, most)
        allowed = _shares(terms, _AIM * room)
        # Every pass interpolates again.
        allowed[:n] *= (passes(model, scheme.steps.substeps) / passes(model, substeps)) ** 0.5

        sizes, resolving = [], 0
        by_axis = weights_of(self.sampler, budget.estimate, budget.truncation)
        for i, axis in enumerate(scheme.mesh.axes):
            x = axis.edges
            if axis.is_discrete:
                sizes.append((x, np.gradient(x)))
                continue
            spread = self.sampler.volatility(i, x) * math.sqrt(self.step)
            weights, noisy = np.resize(by_axis[i], len(x)), bool(model.noise_parts)
            indicator = indicators.of_state(budget, i, terms[i], weights, spread, noisy)
            if hopes:
                indicator = indicator._replace(order=np.full(len(x), self.degree + 1))
            widths = indicator.widths(x, allowed[i], stride, coarsen and not (cheap or broadly))
            if broadly:
                excess = terms[i] / allowed[i]
                widths = np.minimum(widths, np.gradient(x) / np.clip(excess ** (1 / 3), 1, 2))
            resolved = indicator.resolving(x, widths, allowed[i], spread)
            sizes.append(budget.landings[i].resolving(*resolved, allowed[i]))
            # Too few quadrature nodes copy a kink where they should smooth it.
            kinks = indicator.rough & (indicator.error > allowed[i] / 2)
            if kinks.any() and time_grid.shortest:  # At T, cells are far finer than noise needs.
                # The ends of the grid look kinked too, and must not outvote a kink in the box.
                parts = np.split(np.where(kinks, spread / widths, np.nan), scheme.mesh.box[i])
                cells = max(np.nanmedian(x) for x in parts if not np.isnan(x).all())
                resolving = max(resolving, math.ceil(5 * cells / math.sqrt(substeps)) | 1)

        axes = scheme.mesh.actions.axes
        actions, each = [axis.edges for axis in axes], allowed[OF_ACTIONS] / max(len(axes), 1)
        is_enough = not axes or terms[OF_ACTIONS] + sum(map(np.max, budget.hidden.actions)) <= each
        for j, indicator in enumerate(
            [] if is_enough else indicators.of_actions(budget, terms[OF_ACTIONS])
        ):
            if indicator.error.max() > each and not axes[j].is_discrete:
                x = actions[j]
                widths = indicator.widths(x, each, stride, coarsen)
                if broadly and self.covers_q:
                    excess = np.clip((indicator.error.max() / each) ** (1 / 2), 1, 2)
                    widths = np.minimum(widths, np.gradient(x) / excess)
                actions[j] = self._action_nodes(j, *indicator.resolving(x, widths, each, 0 * x))
        quadrature = grown_rule(
            scheme.steps.quadrature, terms[OF_QUADRATURE] / allowed[OF_QUADRATURE]
        )
        pairs = zip(scheme.mesh.axes, scheme.mesh.box, strict=True)
        is_padded = [(i > 0, j < x.size - 1) for x, (i, j) in pairs]
        ends, box = budget.estimate.approximation.extent, budget.truncation.box
        # A shorter grid must be checked on the far field again, so a little spare padding stays.
        is_spare = abs(ends - box) > _SPARE * abs(budget.truncation.extent() - box)
        kept = np.where(np.transpose(is_padded) & ~(is_spare & coarsen), ends, box)
        states = self._place(sizes, budget.truncation, kept)
        draft = Draft(time_grid, states, actions, substeps, quadrature)
        return self._off_poles(self._with_quadrature(draft, min(resolving, LARGEST_RULE)))

    def _action_nodes(self, j: int, x: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Place the nodes of action `j`, and crowd them in any window that a scan would miss."""
        (places, own), ends = self._windows[j], (x[0], x[-1])
        is_thin = CELLS_IN_A_FEATURE * own < np.ptp(x) / FEWEST_SCANNED
        wanted = with_samples(x, widths, places[is_thin], own[is_thin])
        return place_nodes(*wanted, ends, ends, periodic=False)[0]

    @functools.cached_property
    def _windows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return feasible_windows(self.sampler, self.eps)

    @functools.cached_property
    def _density(self) -> int:
        shares = moving_windows(self.sampler, self.eps)
        return density_for(shares) if len(shares) else 1

    def _with_quadrature(self, draft: Draft, wanted: int) -> Draft:
        """Add as many of the `wanted` quadrature nodes as cost little. In a band they are free."""
        affordable = 2 * _CHEAP + 1.3 * self.cost(draft).work
        while wanted > draft.quadrature and self.sampler.model.has_quadrature:
            fuller = dataclasses.replace(draft, quadrature=wanted)
            if self.cost(fuller).work < affordable:
                return fuller
            wanted = wanted // 2 | 1
        return draft

    def _off_poles(self, draft: Draft) -> Draft:
        edges = filter(None, (side.edge for side in self.sides))
        each = (substeps_off_a_pole(self.sampler, x, self.step, draft.quadrature) for x in edges)
        return dataclasses.replace(draft, substeps=max([draft.substeps, *each]))

    def cost(self, draft: Draft) -> Cost:
        given = self.sampler.problem.actions
        count = len(given.values) if isinstance(given, Discrete) else 1
        return Cost(
            self.sampler.model,
            draft.time_grid.size,
            tuple(len(x) - wraps for (x, _), wraps in zip(draft.states, self._wraps, strict=True)),
            tuple(last - first + 1 for _, (first, last) in draft.states),
            count * math.prod(map(len, draft.actions)),
            draft.substeps,
            draft.quadrature,
            draft.time_grid.decisions.is_stationary,
            doublings(self.sampler.model, self.region),
        )

    def scheme(self, draft: Draft) -> Scheme:
        given = self.sampler.problem.actions
        pairs = enumerate(zip(draft.states, self._wraps, strict=True))
        axes = tuple(
            Axis.between(x, wraps, self.degree * (i in self._states._moving))
            for i, ((x, _), wraps) in pairs
        )
        box = tuple(ends for _, ends in draft.states)
        actions = ActionGrid.product(given, draft.actions)
        nodes = TensorGrid(axes, box), dataclasses.replace(actions, density=self._density)
        sets = self._states, given, self.region
        mesh = Mesh(*sets, *nodes, draft.time_grid, self.breaks, viable=self.viable, lost=self.lost)
        stiffness = flow_stiffness(self.sampler, np.array([x.edges[[0, -1]] for x in axes]).T)
        steps = steps_for(stiffness * self.step, draft.substeps, draft.quadrature)
        return Scheme(mesh, steps, self.resources)

    @property
    def _states(self) -> Box:
        return self.sampler.problem.states

    @property
    def _wraps(self) -> list[bool]:
        return ["periodic" in interval.faces for interval in self.region.intervals]

    def _continued(
        self, truncation: Truncation, i: int, x: np.ndarray, widths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add widths past `x`, where no error is known yet, by how likely each place is."""
        box, extent = truncation.box[:, i], truncation.extent()[:, i]
        distances = np.geomspace(np.ptp(box), abs(extent - box[::-1]), 32)
        places = (box[::-1] + distances * [-1, 1]).clip(*extent)
        own = _NEW_CELL * distances * self._rarity(truncation, i, places)
        # On the way to zero, `place_nodes` lets the new cells shrink.
        is_new = (places < x[0]) & (extent[0] <= 0) | (places > x[-1])
        order = np.argsort(x := np.append(x, places[is_new]))
        return x[order], np.append(widths, own[is_new])[order]

    def _widest(self, i: int, x: np.ndarray) -> np.ndarray:
        """Let V at most double across a cell. A cubic could otherwise overshoot even its sign."""
        each = [side.doubling(x) for side in self.sides if side.axis == i]
        return np.min([np.full(len(x), np.inf), *each], axis=0)

    def _rarity(self, truncation: Truncation, i: int, x: np.ndarray) -> np.ndarray:
        """Return how many times wider a cell may be at `x`, for the same error in the box."""
        return np.maximum(truncation.importance(i, x), 1e-30) ** (-1 / (self.degree + 1))

    def _place(
        self, sizes: list[tuple[np.ndarray, np.ndarray]], truncation: Truncation, kept: Extent
    ) -> list[tuple[np.ndarray, tuple[int, int]]]:
        boxes = truncation.box.T
        at_faces = [np.interp(box, *size) for box, size in zip(boxes, sizes, strict=True)]
        room = _ROOM * np.minimum(np.transpose(at_faces), np.ptp(truncation.box, axis=0) / 8)
        extents = outer(truncation.extent(room=room), kept).T
        multiples = [self.resources.layout.multiple] + [1] * (len(sizes) - 1)

        def placed(i: int) -> tuple[np.ndarray, tuple[int, int]]:
            if (levels := self._states._levels[i]) is not None:
                return levels, (0, len(levels) - 1)
            spans = tuple(boxes[i]), tuple(extents[i])
            thin = self.viable and widths_across(self.viable, i)
            wanted = self._continued(truncation, i, *sizes[i])
            wanted = with_samples(*wanted, *thin) if thin else wanted
            places, widths = self.bands[i]
            is_near = (extents[i][0] <= places) & (places <= extents[i][1])
            wanted = with_samples(*wanted, places[is_near], widths[is_near])
            widest = functools.partial(self._widest, i)
            return place_nodes(*wanted, *spans, self._wraps[i], multiples[i], widest)

        return [placed(i) for i in range(len(sizes))]


def _shares(terms: np.ndarray, budget: float) -> np.ndarray:
    """Split the error `budget` among the terms. What one does not need goes to the others."""
    weights = np.ones_like(terms)
    weights[[OF_ACTIONS, OF_SUBSTEPS, OF_QUADRATURE, OF_ROUNDING]] = 0.8, 0, 0.7, 0
    units = np.geomspace(budget / weights.sum(), 5 * budget, 64)
    used = np.minimum(1.2 * terms, units[:, None] * weights).sum(axis=1)
    unit = units[max(int(np.searchsorted(used, budget)) - 1, 0)]
    return np.minimum(np.maximum(1.2 * terms, budget / 30), unit * weights)

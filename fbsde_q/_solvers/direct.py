"""Continuous control by finite differences on the HJB equation, refined where its error arises."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from .._arrays import along, floats, rounding
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.timetable import Timetable, covered_by_default
from .._error.preconditions import unsolvable
from .._hjb.estimate import Index, interpolation_error, richardson
from .._hjb.grids import Grids
from .._hjb.indicators import importance_of, occupation, truncation_shares
from .._hjb.march import FiniteDifferences, Marched, host_march, padded_shape, table_rows
from .._hjb.maximise import LARGEST_ACTION, MOST_BLOCKS, scan_blocks
from .._hjb.spacing import equidistributed
from .._hjb.step import CONTACT, DEAD_ENDS, FACES, FAILED, PEAKS, SEARCH, Settings
from .._limits import Failure
from .._plan import Plan
from .._problem.errors import ProblemError, show
from .._problem.schedule import Schedule
from .._problem.sets import Box
from .._sde.region import Region
from .._spaces.axis import Axis
from .._spaces.grid import Tensor, resample
from .interface import NOT_CONVERGED, AbstractSolver, History, Level, stalled

# The share of eps that policy iteration may leave. In one state it converges at no further cost.
_ITERATION = {1: 0.005, 2: 0.01, 3: 0.02}
# The share of eps that a level aims for, and the most by which it tries to cut the error.
_AIM, _STRIDE = 0.75, {1: 100, 2: 30, 3: 8}
# A padded shape serves a smaller grid while that wastes fewer node updates than compiling takes.
_WORTH_A_COMPILATION = 3e6
_PENALTY = 1e3  # That of a dead end, over the size of the value.
_WITHOUT_LIMIT = Failure(
    "The best action is infinite, and the value grows with it. The value may be infinite, as when "
    "an unbounded action earns without limit. Bound the actions, or give them a cost."
)


class DirectSetup(NamedTuple):
    grids: Grids
    scheme: FiniteDifferences
    shapes: tuple[tuple[int, ...], ...]  # Those that this solve has compiled.


class Marches(NamedTuple):
    fine: Marched
    coarse: list[tuple[Index, Marched]]  # The first has every other node, and the bounds.
    shapes: tuple[tuple[int, ...], ...]


class _Errors(NamedTuple):
    """What refinement needs of a level. Arrays have an entry for the time, and for each state."""

    setup: DirectSetup
    fine: Marched
    discretisation: np.ndarray
    interpolation: list[np.ndarray]  # At each node.
    sides: np.ndarray
    order: float


class DirectSolver(AbstractSolver[DirectSetup, Marches]):
    def start(self, eps: float) -> DirectSetup | Failure:
        sampler, n = self.sampler, self.sampler.n
        if failure := unsolvable(sampler, steps=1):
            return failure
        grids = Grids.first(sampler, self._listed or (), eps)
        scales, chances = (
            grids.scales,
            [grids.importance(i, x) for i, x in enumerate(self._nodes(grids))],
        )
        tolerance, penalty = _ITERATION[n] * eps / scales.lifetime, _PENALTY * scales.value
        numbers = map(np.float64, (tolerance, penalty, scales.speed))
        settings = Settings(
            np.array(1), next(numbers), tuple(chances), self._walls(grids), *numbers
        )
        guess = np.zeros([len(x) for x in chances]) if scales.horizon == math.inf else None
        return self._admitted(grids, FiniteDifferences(*self._times(grids), settings, guess), ())

    def solve(self, setup: DirectSetup, eps: float) -> Marches | Failure:
        """From the coarsest grid to the finest. With no horizon, each starts from the one before."""
        (grids, scheme, shapes), found = setup, []
        rows = range(scheme.guess is not None, len(grids.lines))
        halvings = [[1 + (j == row) for j in range(len(grids.lines))] for row in rows]
        whole = self._mesh(grids, self._index(grids, [0] * len(grids.lines)))
        tick = self.limits.phase(str(whole.space))
        shapes = (*shapes, _padded(whole.shape, len(scheme.times), shapes))
        for each in (*halvings, [1] * len(grids.lines), [0] * len(grids.lines)):
            index = self._index(grids, each)
            mesh = self._mesh(grids, index)
            part = dataclasses.replace(
                scheme, times=scheme.times[index[0]], restarts=scheme.restarts[index[0]]
            )
            part = part.moved(whole.axes, mesh.axes)
            shapes = (*shapes, shape := _padded(mesh.shape, len(part.times), shapes))
            march = functools.partial(
                host_march, self.model, mesh, part, shape, {*each} == {1}, tick
            )
            marched = Marched(*self.limits.recall((mesh, part, each), lambda f=march: tuple(f())))  # type: ignore[misc]
            if not (marched.residual < FAILED and np.isfinite(marched.values).all()):
                return self._not_converged(mesh, marched)
            if scheme.guess is not None:
                guess = resample(marched.values[0], _linear(mesh.axes), whole.axes)
                scheme = dataclasses.replace(scheme, guess=guess)
            found.append((index, marched))
        *quarters, half, (_, fine) = found
        if not setup.shapes and self._earns_without_limit(mesh, part, shape, fine, eps):
            return _WITHOUT_LIMIT
        return Marches(fine, [half, *quarters], tuple(set(shapes)))

    def estimate(self, setup: DirectSetup, result: Marches, eps: float) -> Level:
        (grids, scheme, _), (fine, coarse, shapes) = setup, result
        mesh = self._mesh(grids, self._index(grids, [0] * len(grids.lines)))
        times, n, (half, bounded) = scheme.times, self.sampler.n, coarse[0]
        counted = (times < times[-1]) | (len(times) == 1)
        if not (self.options.is_all or len(times) == 1):
            counted = np.isin(times, floats(self._listed))
        in_box = [
            np.isin(np.arange(k), np.arange(k)[part])
            for k, part in zip(mesh.shape, mesh.grid.in_box, strict=True)
        ]
        change = richardson([counted, *in_box], fine.values, [(k, x.values) for k, x in coarse])
        # The bounds were carried on cells twice as wide.
        bounds = np.append(np.zeros(CONTACT), bounded.bounds[counted[half[0]]].max(axis=0))
        by_axis = change.error * change.shares
        by_axis[0] += bounds[PEAKS] / 3
        by_axis[1:] += bounds[CONTACT] / 3 * (by_axis[1:] + 1e-300) / (by_axis[1:] + 1e-300).sum()
        between = self._interpolation(
            grids, mesh, fine.values, counted & (times < grids.scales.horizon), half
        )
        sizes = by_axis + [x.max() for x in between]
        inside = fine.values[counted][:, *mesh.grid.in_box]
        residual = max(2, fine.residual) / 2
        terms = {f"state {i}": float(sizes[1 + i]) for i in range(n)}
        terms |= {"time": float(sizes[0])} if len(times) > 1 else {}
        terms |= {
            "iteration": float(bounds[SEARCH] * residual),
            "rounding": _rounding(mesh, inside)
            + _jump_rounding(grids, fine.values[:, *mesh.grid.in_box]),
            "padding": float(bounds[DEAD_ENDS:].sum()),
        }
        self._check_dead_ends(grids, mesh, fine, bounds, eps)
        guess = None if scheme.guess is None else fine.values[0]
        plan = Plan(mesh, 1, 2, 7, self.limits.resources.max_memory)
        plan = dataclasses.replace(plan, _differences=dataclasses.replace(scheme, guess=guess))
        s = [x[k] for x, k in zip(mesh.space.nodes, change.where[1:], strict=True)]
        kept = (mesh.space.kept(x[..., None])[..., 0] for x in (fine.values, fine.stops))
        state = _Errors(
            setup._replace(shapes=shapes), fine, by_axis, between, bounds[FACES:], change.order
        )
        where = f"t={times[change.where[0]]:.6g}, s={show(s)}"
        return Level(
            plan,
            (table_rows(self.model, *kept),),
            terms,
            where,
            state,
            facts={"order": change.order},
        )

    def refine(self, level: Level, history: History, eps: float) -> DirectSetup | Failure:
        last: _Errors = level.state
        grids, n, terms, old = (
            last.setup.grids,
            self.sampler.n,
            level.terms,
            level.plan._differences,
        )
        if failure := stalled(level, history, terms["rounding"], eps):
            return failure
        aim = _AIM * max(eps, level.error / _STRIDE[n])
        box = self.sampler.problem.states
        is_short = last.sides > 0.02 * eps
        sides = tuple(
            x.further(box) if grows else x for x, grows in zip(grids.sides, is_short, strict=True)
        )
        grown = {1 + x.axis for x, y in zip(sides, grids.sides, strict=True) if x.end != y.end}
        if grown and terms["padding"] > level.error / 2:  # The other terms are no larger for it.
            aim = _AIM * max(eps, (level.error - terms["padding"]) / _STRIDE[n])

        grid = level.plan._mesh.grid
        weight = occupation(last.fine, grid, grids.scales)
        shares = truncation_shares(old.times, grid, last.fine, weight)
        allowed = _allowances(last, aim - min(terms["rounding"] + terms["iteration"], aim / 2))
        # A level that helped little was refined in the wrong places.
        is_broad = len(history) > 1 and level.error > 0.6 * history[-2].error and not grown
        wanted, order = [], float(np.clip(last.order, 1.5, 2))
        for line, share, error, between, most in zip(
            grids.lines, shares, last.discretisation, last.interpolation, allowed, strict=True
        ):
            if len(line.x) == 1:
                wanted.append((line.x, line.x))
                continue
            x, widths = line.x[: len(share)], line.widths[: len(share)]
            room = most - min(between.max(), most / 3)
            new = equidistributed(widths, share, max(error, 1e-300) / room, order)
            near = ndimage.maximum_filter1d(between, 3) / (most / 3)
            new = np.minimum(new, widths / (near ** (1 / order)).clip(0.1, 16))
            if len(history) > 1:  # Coarsening a grid that was fitted once would undo its gains.
                new = np.minimum(new, widths / np.clip((error / room) ** 0.5, 1, 1 + is_broad))
            wanted.append((x, new))
        finer = dataclasses.replace(grids, sides=sides).laid(wanted, eps, grown)

        settings = old.settings._replace(
            importance=importance_of(weight, grid), walls=self._walls(finer)
        )
        if terms["iteration"] > 0.1 * aim:
            blocks = (
                np.minimum(4 * settings.blocks, MOST_BLOCKS // 2)
                if isinstance(self.sampler.problem.actions, Box)
                else settings.blocks
            )
            cut = np.clip(terms["iteration"] / (0.02 * aim), 1, 1e3)
            settings = settings._replace(
                blocks=np.array(blocks), tolerance=settings.tolerance / cut
            )
        scheme = FiniteDifferences(*self._times(finer), settings, old.guess)
        axes = self._mesh(finer, self._index(finer, [0] * (1 + n))).axes
        return self._admitted(finer, scheme.moved(level.plan._mesh.axes, axes), last.setup.shapes)

    @property
    def _listed(self) -> tuple[float, ...] | None:
        return covered_by_default(self.sampler.problem.horizon, self.options.listed)

    def _nodes(self, grids: Grids) -> list[np.ndarray]:
        index = self._index(grids, [0] * len(grids.lines))
        return [line.x[k] for line, k in zip(grids.lines[1:], index[1:], strict=True)]

    def _index(self, grids: Grids, halvings: Sequence[int]) -> Index:
        """The nodes that are left on each axis. A periodic one does not hold its first again."""
        wraps = (False, *("periodic" in x for x in self.sampler.problem.states.boundary))
        each = zip(grids.lines, halvings, wraps, strict=True)
        return tuple(line.coarse(k)[: -1 if wrap else None] for line, k, wrap in each)

    def _mesh(self, grids: Grids, index: Index) -> Mesh:
        problem, axes, box = self.sampler.problem, [], []
        for i, (line, k) in enumerate(zip(grids.lines[1:], index[1:], strict=True)):
            wraps = "periodic" in problem.states.boundary[i]
            axes.append(Axis(floats(line.x[k]), floats(np.ptp(line.x)) if wraps else None, 3))
            box.append(grids.box(i, line.x[k]))
        bounds = problem.states._bounds
        for side in grids.sides:
            bounds[side.side, side.axis] = (
                side.edge.place if side.edge else bounds[side.side, side.axis]
            )
        # Simulated paths hold each action for a time that is short beside the steps.
        scales, steps = grids.scales, len(grids.lines[0].x)
        delta = (
            min(scales.lifetime / 64, 1 / (32 * scales.speed))
            if steps == 1
            else scales.horizon / 2 ** max(7, steps.bit_length())
        )
        timetable = Timetable(
            Schedule.of(scales.horizon, delta), self._listed, None, True, self.options.is_all
        )
        # Those of the Bellman operator, if a user holds one on this plan.
        actions = (
            ActionGrid.even(problem.actions, 7)
            if problem.actions._is_bounded
            else ActionGrid(floats(scan_blocks(problem.actions)[0].T))
        )
        domain = problem.states, problem.actions, Region.of(problem.states, bounds)
        return Mesh(*domain, Tensor(tuple(axes), tuple(box)), actions, timetable)

    def _times(self, grids: Grids) -> tuple[np.ndarray, np.ndarray]:
        times, found = grids.lines[0].x, grids.features[0]
        return times, np.isin(times, [times[-1], *found.kinks, *found.jumps.ravel()])

    def _walls(self, grids: Grids) -> np.ndarray:
        walls = np.zeros((self.sampler.n, 2), bool)
        for side in grids.sides:
            walls[side.axis, side.side] = side.is_wall
        return walls

    def _admitted(
        self, grids: Grids, scheme: FiniteDifferences, shapes: Any
    ) -> DirectSetup | Failure:
        sizes = [len(line.x) for line in grids.lines]
        tries = scan_blocks(self.sampler.problem.actions).shape[-1]
        # The tables of this level and of the best, and the arrays of one step.
        each = (
            3.5 * sizes[0]
            + 150
            + 8 * tries
            + 2 * min(sizes[1:]) * (sizes[0] == 1 and len(sizes) == 3)
        )
        if lack := self.limits.lacks(8 * math.prod(sizes[1:]) * each):
            return Failure(
                f"The next grid ({'x'.join(map(str, sizes[1:]))} states, {sizes[0]} times) needs "
                f"{lack}. Raise max_memory or eps, or use a smaller box."
            )
        return DirectSetup(grids, scheme, shapes)

    def _interpolation(
        self, grids: Grids, mesh: Mesh, values: np.ndarray, rows: np.ndarray, half: Index
    ) -> list[np.ndarray]:
        """For each axis, what interpolation may miss beside each node: as much as on the coarse grid."""
        found, box, times = [np.zeros(len(values))], mesh.grid.in_box, grids.lines[0].x
        if self.options.is_all and len(values) > 1:
            found[0] = interpolation_error(values[:, *box], 0, Axis(times, None, 1), half[0])
            found[0][:-2] /= 2  # Except at T, where V moves as the root of the time left.
        for i, axis in enumerate(mesh.axes):
            lines = values[rows][:, *box[:i], :, *box[i + 1 :]]
            exact = dataclasses.replace(axis, nodes=axis.nodes.astype(float))
            error = (
                interpolation_error(lines, 1 + i, exact, half[1 + i])
                if rows.any()
                else np.zeros(axis.size)
            )
            found.append(np.zeros(axis.size))
            found[-1][box[i]] = error[box[i]]
        return found

    def _check_dead_ends(
        self, grids: Grids, mesh: Mesh, found: Marched, bounds: np.ndarray, eps: float
    ) -> None:
        """Raise if the process cannot keep away from where a function or the policy is undefined."""
        why = (
            "The process can get there from the box, through an open face. Define the function "
            "there, or give that face another boundary."
        )
        for side, bound in zip(grids.sides, bounds[FACES:], strict=True):
            if (
                side.edge is not None
                and side.is_wall
                and bound > max(eps, 0.01 * grids.scales.value)
            ):
                self.sampler.checked(side.edge.undefined, why)
        if bounds[DEAD_ENDS] < max(eps, 0.01 * grids.scales.value):
            return
        rows, *nodes = np.nonzero(
            np.isclose(found.values, -_PENALTY * grids.scales.value, rtol=1e-5)
        )
        s = np.array([x[k] for x, k in zip(mesh.space.nodes, nodes, strict=True)]).T
        box = self.sampler.problem.states
        distances = (abs(s - s.clip(box.low, box.high)) / (box.high - box.low)).max(axis=1)
        for k in np.argsort(distances, kind="stable")[:1]:
            t = grids.lines[0].x[rows[k]]
            self.sampler.checked(np.hstack([t, s[k], mesh.actions.nodes[-1]])[:, None], why)
            for side in grids.sides:
                if side.edge is not None and side.is_wall and s[k, side.axis] == floats(side.end):
                    self.sampler.checked(side.edge.undefined, why)
            place = (
                "in the box"
                if distances[k] == 0
                else (
                    "which feasible actions can reach from the box. Allow an action there, or give that face another boundary"
                )
            )
            raise ProblemError(f"No action is feasible at t={t:.6g}, s={show(s[k])}, {place}.")

    def _earns_without_limit(
        self, mesh: Mesh, scheme: FiniteDifferences, shape: Any, found: Marched, eps: float
    ) -> bool:
        """Whether V depends on what stands for an infinite action. A singular control's does not."""
        choices = mesh.choices
        if not isinstance(choices, Box) or choices._is_bounded or found.action < LARGEST_ACTION / 2:
            return False
        end = LARGEST_ACTION / 100
        less = Box(*np.nan_to_num([choices.low, choices.high], posinf=end, neginf=-end))
        other = host_march(self.model, dataclasses.replace(mesh, choices=less), scheme, shape)
        values, capped = (x.values[0][mesh.grid.in_box] for x in (found, other))
        return bool((values - capped).max() > max(eps, 0.01 * abs(values).max()))

    def _not_converged(self, mesh: Mesh, found: Marched) -> Failure:
        if mesh.is_stationary and self.sampler.rates.min() <= 0:
            return NOT_CONVERGED
        return Failure(
            f"Policy iteration does not converge on {mesh.space}: its residual is "
            f"{found.residual:.2g} times its tolerance. The value may be infinite, as when an "
            "unbounded action earns without limit. Bound the actions, or give a delta."
        )


def _linear(axes: Sequence[Axis]) -> list[Axis]:
    return [dataclasses.replace(axis, degree=1) for axis in axes]


def _padded(
    shape: tuple[int, ...], steps: int, known: Sequence[tuple[int, ...]]
) -> tuple[int, ...]:
    """The shape to compile for a grid: a known one that is not far too large, or the next up."""
    own = padded_shape(shape)
    best = min((x for x in known if min(np.subtract(x, shape)) >= 0), key=math.prod, default=own)
    waste = (math.prod(best) - math.prod(own)) * max(steps, 16)
    return best if waste < _WORTH_A_COMPILATION else own


def _allowances(last: _Errors, total: float) -> np.ndarray:
    """An equal share of `total` for each axis. What one does not need goes to the others."""
    errors = last.discretisation + [x.max() for x in last.interpolation]
    needs = np.minimum(4 * errors, total / np.count_nonzero(errors))
    is_full = needs < 4 * errors
    return np.maximum(needs + is_full * (total - needs.sum()) / max(is_full.sum(), 1), total / 50)


def _rounding(mesh: Mesh, values: np.ndarray) -> float:
    """Of the payoffs and of a query's result, and of the states that they are read at."""
    size = 4 * abs(values).max()
    for i, (x, part) in enumerate(zip(mesh.space.nodes, mesh.grid.in_box, strict=True)):
        slopes = abs(np.diff(values[0], axis=i)) / along(np.diff(x[part]), i, values.ndim - 1)
        size += (slopes * along(abs(x[part][1:]), i, values.ndim - 1)).max()
    return float(rounding() * size)


def _jump_rounding(grids: Grids, values: np.ndarray) -> float:
    """The date of a jump is known only to within rounding, and V moves at some rate beside it."""
    times, total = grids.lines[0].x, 0.0
    for k in np.searchsorted(times, grids.features[0].jumps.min(axis=1)):
        beside = [j for j in (k - 1, k + 1) if 0 <= j < len(times) - 1]
        rates = [abs(values[j + 1] - values[j]).mean() / (times[j + 1] - times[j]) for j in beside]
        total += max(rates, default=0) * (times[k + 1] - times[k])
    return float(total)

"""Value iteration on tensor trains, with the nodes and the ranks adapted to the residual."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.level import History, Level, Sweep
from .._arrays import floats, rounding
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Iterates
from .._error.pilot_paths import PilotPaths
from .._error.truncation import Truncation, inner, outer
from .._limits import Failure
from .._plan import plan_of
from .._problem.errors import show
from .._spaces.kinds import TensorTrain
from .._spaces.placement import place_nodes
from .._spaces.spline import DEGREE, Spline
from .._spaces.train import Train, Trains
from .cross import NotFinite, RankTooHigh
from .peaks import distance
from .preimages import with_preimages
from .solver import Checked, ResidualSolver, Swept
from .train_residual import Residuals, sweep_with_residuals
from .train_sweep import TrainBackups, short_step_gain, sweep

_FIRST_CELLS = 6
_CHEAP_RANK = 25
_MOST_ROUNDS = 4
# The cross approximation divides by the weights, so tiny ones would amplify its truncation error.
_LEAST_WEIGHT = 1e-4
# The drift can take any one state far, but seldom all at once. This factor weights far nodes.
_FAR_WEIGHT = 1 / 3
# The share of the goal for the ranks, which cost less than nodes do for the same gain.
_RANK_SHARE = 0.4
# Aim at this fraction of the goal, as a tenth more nodes cost far less than another round.
_AIM = 0.6
# A round cuts a cell into at most this many, since at a kink the error falls more slowly.
_MOST_CUTS = 3
# A round cuts the tolerance by at most this factor, as coarse nodes inflate the error of the ranks.
_LEAST_CUT = 0.1
_MOST_PIVOTS, _MOST_VISITS = 12, 2**9


class TrainSetup(NamedTuple):
    scheme: Scheme
    pilots: PilotPaths
    truncation: Truncation
    goal: float = math.inf  # The goal for the error that the nodes and the ranks cause.
    guess: Train | None = None  # The last V, with an infinite horizon.
    # The results of the sweep and its checks, once this is a `Level.state`.
    judged: tuple[Residuals, Checked] | None = None


Found = tuple[Scheme, Residuals]


@dataclasses.dataclass(frozen=True)
class TrainSolver(ResidualSolver[TrainSetup, Found]):
    def start(self, eps: float, seed: TrainSetup | None = None) -> TrainSetup | Failure:
        """Build the first setup, or continue from `seed`, a level's state at a longer delta."""
        surveyed = self._surveyed(eps, seed.truncation if seed else None)
        if isinstance(surveyed, Failure):
            return surveyed
        pilots, region, truncation = surveyed
        if seed is not None:
            return TrainSetup(self._resumed(seed.scheme), pilots, truncation, eps / 2, seed.guess)
        box = self.sampler.problem.states
        # Ranks about double from the first nodes to the last, and high ones are slow to find.
        most = max(self._max_rank // 2, min(self._max_rank, _CHEAP_RANK))
        decisions = truncation.lifetime / self.time_grid.decisions.delta
        tolerance = eps / max(decisions, 1) / box.dim
        nodeless = Trains(
            (),
            box,
            (),
            np.zeros((0, box.dim + 1)),
            np.zeros((0, box.dim)),
            tolerance,
            most,
        )
        sizes = [(x, np.full(2, np.ptp(x) / _FIRST_CELLS)) for x in truncation.box.T]
        scheme = self._first(
            region, _placed(nodeless, sizes, truncation, not self.time_grid.decisions.is_stationary)
        )
        return scheme if isinstance(scheme, Failure) else TrainSetup(scheme, pilots, truncation)

    def solve(self, setup: TrainSetup, eps: float) -> Found | Failure:
        """Sweep and refine the space in turn, until the goal is met or the rounds run out."""
        scheme, guess, last = setup.scheme, setup.guess, None
        tested = with_preimages(setup.truncation, self.sampler, scheme, eps)
        for _ in range(_MOST_ROUNDS):
            residuals = self._residuals(scheme, tested, guess)
            if isinstance(residuals, Failure):
                return last or residuals
            rank = residuals.iterates.table.shape[-1]
            space = dataclasses.replace(_space(scheme), rank=rank, max_rank=self._max_rank)
            last = scheme.with_mesh(space=space), residuals
            if residuals.error <= setup.goal:
                break
            scheme, guess = _grown(*last, setup.truncation, setup.goal), _guess(*last)
        assert last is not None
        return last

    def estimate(self, setup: TrainSetup, result: Found, eps: float) -> Level:
        scheme, residuals = result
        mesh, space, table = scheme.mesh, _space(scheme), residuals.iterates.table
        (least, most, size), covered = residuals.extremes, mesh.time_grid.covered
        tick, guess = self.limits.phase(f"checking {space}"), _guess(scheme, residuals)

        def gap(reference: Scheme) -> float:
            # A rank that is near max_rank may exceed it by chance in the reference sweep.
            roomy = reference.with_mesh(
                space=dataclasses.replace(space, max_rank=2 * space.max_rank)
            )
            try:
                other = sweep(TrainBackups(Splitting(), self.model, roomy, tick), guess).table
            except (RankTooHigh, NotFinite):
                return math.inf
            return distance(space, table[covered], other[covered])

        spread = 2 * size if mesh.is_stationary else most - least
        swept = Swept(scheme, table, space.extent, size, spread, residuals.actions, gap)
        checked = self._checked(swept, setup.pilots, setup.truncation, eps)
        terms = {
            "nodes": residuals.nodes + sum(float(x.max()) for x in checked.hidden.states),
            "rank": residuals.rank,
            **checked.terms,
        }
        # A query rounds once in each core, and terms of either sign may cancel.
        terms["rounding"] += 2 * rounding() * float(size) * (2 + mesh.states.dim)
        state = TrainSetup(
            scheme, setup.pilots, checked.truncation, guess=guess, judged=(residuals, checked)
        )
        sweeps = (Sweep(scheme, residuals.iterates, checked.truncation.importance),)
        where = f"s={show(residuals.worst[0, :-1])}"
        return Level(plan_of(scheme), (table,), terms, where, state, sweeps)

    def refine(self, level: Level, history: History, eps: float) -> TrainSetup | Failure:
        residuals, checked = level.state.judged
        own = level.terms["nodes"] + level.terms["rank"]
        if isinstance(
            refined := self._refined(level, history, own, checked.by_action, eps), Failure
        ):
            return refined
        scheme, goal = refined
        unseen = (np.maximum(x[1:], x[:-1]) for x in checked.hidden.states)
        bumps = list(map(np.add, residuals.bumps, unseen))
        residuals = residuals._replace(nodes=level.terms["nodes"], bumps=bumps)
        scheme = _grown(scheme, residuals, checked.truncation, goal)
        return level.state._replace(scheme=scheme, goal=goal, judged=None)

    def short_step_gain(self, level: Level) -> float:
        backups = TrainBackups(
            Splitting(), self.model, level.state.scheme, self.limits.phase("splitting a step")
        )
        try:
            return short_step_gain(backups, level.sweeps[0].iterates)
        except (RankTooHigh, NotFinite):
            return math.inf

    @property
    def _max_rank(self) -> int:
        assert isinstance(self.request.representation, TensorTrain)
        return self.request.representation.max_rank

    def _residuals(
        self, scheme: Scheme, truncation: Truncation, guess: Train | None
    ) -> Residuals | Failure:
        mesh, space, has_q = scheme.mesh, _space(scheme), self.request.scope.has_q
        # V and Q as trains and in a table, for this level, its reference and the best one so far.
        needed = 72 * mesh.time_grid.size * (sum(space.shape) + mesh.actions.size) * space.rank**2
        if lack := self.limits.lacks(needed):
            return Failure(
                f"{mesh.time_grid.size} steps of {space} need {lack}. Raise max_memory or eps, or "
                "use MeshFree(start=s0)."
            )
        tick = self.limits.phase(str(space), None if mesh.is_stationary else mesh.time_grid.size)
        backups = TrainBackups(Splitting(), self.model, scheme, tick)

        def compute() -> tuple[Any, ...]:
            iterates, *rest = sweep_with_residuals(
                backups, truncation, self.sampler.rates.min(), has_q, guess
            )
            return tuple(iterates), *rest

        try:
            inputs = mesh, scheme.steps, truncation.farthest, has_q, guess
            iterates, *rest = self.limits.checkpointed(inputs, compute)
        except NotFinite as fault:
            return self._overflow(fault.args[0])
        except RankTooHigh as fault:
            return Failure(
                f"The rank passes {space.max_rank} after state {fault.args[0]}, so it will not "
                f"stay within max_rank={self._max_rank}. A kink in several states at once does "
                "that, and so do many states that are all coupled. Put coupled states next to each "
                "other, raise eps or max_rank, or use representation=MeshFree(start=s0) for the "
                "value at one state."
            )
        return Residuals(Iterates(*iterates), *rest)


def _space(scheme: Scheme) -> Trains:
    assert isinstance(scheme.mesh.space, Trains)
    return scheme.mesh.space


def _guess(scheme: Scheme, residuals: Residuals) -> Train | None:
    return (
        _space(scheme).unpacked(residuals.iterates.terminal) if scheme.mesh.is_stationary else None
    )


def _grown(scheme: Scheme, residuals: Residuals, truncation: Truncation, goal: float) -> Scheme:
    """Refine the nodes and the rank tolerance, so that the error should fall to `goal`."""
    space, aim = _space(scheme), _AIM * goal
    cut = np.clip(_RANK_SHARE * aim / max(residuals.rank, 1e-300), _LEAST_CUT, 1)
    # The axes get equal shares of the error, and what one does not need goes to the others.
    tops = np.array([x.max() for x in residuals.bumps])
    scale = max(residuals.nodes, 1e-300) / max(tops.sum(), 1e-300)
    bars = (
        np.geomspace(1 / len(tops), 1, 32) * (aim - min(residuals.rank, _RANK_SHARE * aim)) / scale
    )
    bar = bars[np.minimum(tops, bars[:, None]).sum(axis=1) <= bars[-1] * (1 + 1e-9)][-1]
    sizes = []
    for axis, bumps in zip(space.axes, residuals.bumps, strict=True):
        cuts = np.clip((bumps / bar) ** (1 / DEGREE), 1, _MOST_CUTS)
        widths, x = np.diff(axis.edges) / cuts, axis.edges
        sizes.append((np.hstack([x[0], (x[1:] + x[:-1]) / 2, x[-1]]), np.pad(widths, 1, "edge")))
    # Keep the old pivots, or the next cross approximation would lose what they found.
    pivots = np.vstack([residuals.worst, space.pivots])[:_MOST_PIVOTS]
    space = dataclasses.replace(space, pivots=pivots, tolerance=float(cut * space.tolerance))
    return scheme.with_mesh(space=_placed(space, sizes, truncation, not scheme.mesh.is_stationary))


def _placed(
    space: Trains,
    sizes: list[tuple[np.ndarray, np.ndarray]],
    truncation: Truncation,
    continues: bool,
) -> Trains:
    """Place the spline nodes over the extent that `truncation` asks for.

    `sizes` has, for each axis, some positions and the cell widths wanted there. With an infinite
    horizon `continues` is False, so a spline is flat past its ends and the iteration contracts.
    """
    box, splines, weights = truncation.box, [], []
    extent = truncation.extent(room=np.ptp(box, axis=0) / _FIRST_CELLS)
    extent = inner(outer(extent, space.extent), truncation.bounds) if space.splines else extent
    extent = np.where(abs(extent - box) > 64 * rounding() * abs(box).max(axis=0), extent, box)
    for i, faces in enumerate(space.box.boundary):
        spans, wraps = (tuple(box[:, i]), tuple(extent[:, i])), "periodic" in faces
        splines.append(Spline.between(place_nodes(*sizes[i], *spans, wraps)[0], wraps, continues))
        weights.append(_weights(truncation, i, np.asarray(splines[-1].axis.nodes)))
    seen = np.zeros((0, 2 + box.shape[1])) if truncation.visits is None else truncation.visits
    visits = floats(seen[seen[:, 1] > _LEAST_WEIGHT**0.5, 2:][:: 1 + len(seen) // _MOST_VISITS])
    return dataclasses.replace(space, splines=tuple(splines), weights=tuple(weights), visits=visits)


def _weights(truncation: Truncation, i: int, x: np.ndarray) -> np.ndarray:
    (low, high), (least, most) = truncation.box[:, i], truncation.farthest[:2, :, i][-1]
    far = np.interp(x, [least, low, high, most], [least < low, 0, 0, high < most])
    return floats(np.maximum(truncation.importance(i, x) * _FAR_WEIGHT**far, _LEAST_WEIGHT))

"""Lay out the truncated domain by pilot paths: Euler paths along which the noise is prescribed.

A path is forced in one direction over one interval, by z standard deviations in all. As in large
deviations theory, it stands for paths of probability about exp(-z^2 / 2). Most paths take an
arbitrary first action, as Q does, and then follow the current policy. The rest explore under
arbitrary actions, and so show what the process can reach at all.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._bellman.viable import ViableSet
from .._problem.errors import THROUGH_AN_OPEN_FACE
from .._problem.sampler import BATCH, SMALL_BATCH, Coefficients, Columns, Sampler
from .._problem.schedule import Schedule
from .._survey.boundaries import Boundary, bounds
from .feasibility import Feasibility
from .prizes import narrow_prizes
from .scope import Scope
from .truncation import GROWTH, NEGLIGIBLE, OUTWARD, Extent, Truncation, inner, outer

# Noise levels z, as fractions of the largest that the grid must hold. The last looks past the grid.
_LEVELS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.3])
_LEVEL_ODDS = np.array([3, 1, 1, 1, 4, 1]) / 11
# The number of paths, and the fewest Euler steps in each.
_FEW, _MANY = (SMALL_BATCH, 32), (BATCH, 64)
# The number of Euler steps in a path, with an infinite horizon.
_STATIONARY_PIECES = 256
_SNAPSHOTS = 3
_CROSSED = 0.01  # The least extension past a face that has noise, in widths of the box.
# A dead end is a state with no feasible action. These are its first penalty, in units of the range
# of V, and the number of levels in a row on which the policy may still reach one.
_PENALTY, _CHANCES = 8, 2


class Approximation(NamedTuple):
    """The current V and policy. Both take a time index, and states as columns."""

    extent: Extent
    value_range: float  # The range of V. With an infinite horizon, only the box counts.
    policy: Callable[[int, np.ndarray], Float[np.ndarray, "m count"]]
    value: Callable[[int, np.ndarray], Float[np.ndarray, " count"]]


class Walk(NamedTuple):
    # Each path's extreme states, until its discount factor falls to the chance of each level.
    visited: Float[np.ndarray, "2 n levels*paths"]
    admissible: np.ndarray  # Whether all of a path's actions were feasible.
    dead_end: Float[np.ndarray, "1+n paths"]  # Where a path had no feasible action, or NaN.
    snapshots: Float[np.ndarray, "1+n snapshots paths"]  # The rarity z so far, and the state.
    gain: Float[np.ndarray, " paths"]  # What each earns off the grid, times its chance, if known.


class PilotPaths:
    def __init__(
        self, sampler: Sampler, schedule: Schedule, boundaries: list[Boundary], scope: Scope
    ) -> None:
        self.is_stationary = schedule.is_stationary
        # With an infinite horizon, discounting makes a late state count like one of large z.
        self.decay = max(float(np.quantile(sampler.rates, 0.1)), 0) * self.is_stationary
        schedule = _finite(sampler, schedule.delta, self.decay) if self.is_stationary else schedule
        self.sampler, self.schedule, self.boundaries = sampler, schedule, boundaries
        self.lifetime = 1 / self.decay if self.decay else schedule.horizon
        self.feasibility = Feasibility(sampler)
        problem, rng = sampler.problem, np.random.default_rng(0)
        self.box = np.stack([problem.states.low, problem.states.high])
        self.bounds = bounds(sampler, boundaries)
        # A noise stage crosses a face, however strong the inward drift.
        crossed = self.box + OUTWARD * _CROSSED * np.ptp(self.box, axis=0)
        self.shortest = np.where(_noisy_faces(sampler), inner(crossed, self.bounds), self.box)
        span = schedule.horizon - schedule.start
        stable = min(math.ceil(4 * max(sampler.stiffness, sampler.jump_rate) * span), 2**14)
        count, fewest = _FEW if self._is_simple else _MANY
        pieces = max(fewest, min(2 * schedule.steps, 1024), stable)
        self.pieces = _STATIONARY_PIECES if self.is_stationary else pieces
        self.dt, self.count = span / self.pieces, count

        def often(odds: float, usual: float | np.ndarray, other: np.ndarray) -> np.ndarray:
            return np.where(rng.random(other.shape) < odds, usual, other)

        self.starts = problem.states._draw(rng, count, on_faces=0.8).T
        # The grid must hold paths that start where eps need not hold, but needs little accuracy.
        self.asked, self.is_aside = self.box, np.zeros(count, bool)
        if scope.corners is not None:
            self.asked = np.stack([scope.corners[0].min(axis=0), scope.corners[1].max(axis=0)])
            self.is_aside = np.arange(count) % 3 == 0
            moved = map(np.interp, self.starts, self.box.T, self.asked.T)
            self.starts = np.where(self.is_aside, self.starts, np.stack([*moved]))
        self.first_step = often(0.6, 0, rng.integers(schedule.steps, size=count))
        self.first_step *= not self.is_stationary
        self.first_action = problem.actions._draw(rng, count, on_faces=0.7).T
        self.explores = np.arange(count) % 4 == 0
        self.turn = often(0.5, 0, rng.integers(schedule.steps, size=count))
        self.later_action = problem.actions._draw(rng, count, on_faces=0.5).T
        self.level = rng.choice(len(_LEVELS), count, p=_LEVEL_ODDS)
        first_piece = np.ceil(self.first_step * schedule.delta / span * self.pieces - 1e-6)
        self.first_piece = np.minimum(first_piece, self.pieces - 1).astype(int)
        left = self.pieces - self.first_piece
        self.force_length = np.ceil(often(0.5, left, left * (8 / left) ** rng.random(count)))
        self.force_length = np.minimum(self.force_length, left)
        delay = often(0.5, 0, rng.random(count)) * (left - self.force_length)
        self.force_start = self.first_piece + np.floor(delay)
        noises = sampler.model.noises
        direction = rng.normal(size=(noises, count)) * often(0.3, 1e-6, np.ones((noises, count)))
        self.direction = direction / np.linalg.norm(direction, axis=0)
        self.seen_at = self.first_piece + np.floor(rng.random((_SNAPSHOTS, count)) * left)
        # Each path samples the functions at its own offset in a step, so some meet a brief event.
        self.phase, self.mark = rng.random(count), rng.integers(2**20, size=count)
        # For each Euler step, the snapshots that are taken after it, as indices into `seen_at`.
        order = np.argsort(self.seen_at.astype(np.int16), axis=None, kind="stable")
        ends = np.searchsorted(self.seen_at.ravel()[order], np.arange(1, self.pieces))
        self.due = np.split(order, ends)

    @property
    def only_lay_out(self) -> bool:
        """Tell whether the paths have no dead end and no undefined state to look out for."""
        return self.sampler.model.feasible is None and not self.boundaries

    @property
    def _is_simple(self) -> bool:
        """A few rough paths can lay out one or two states, as the far field checks their layout."""
        return self.only_lay_out and len(self.sampler.problem.states._moving) <= 2

    def within(self, viable: ViableSet) -> "PilotPaths":
        """Return the same paths, for a solve that knows the viability kernel."""
        pilots = copy.copy(self)
        pilots.feasibility = Feasibility(self.sampler, viable)
        return pilots

    def truncation(
        self,
        tolerance: float,
        approximation: Approximation | None = None,
        last: Truncation | None = None,
    ) -> Truncation:
        """Find a domain outside which paths change the value by at most `tolerance`."""
        plain = Truncation(self.box, self.bounds, np.zeros(1), self.box[None], 0.0, self.lifetime)
        if not np.isinf(self.bounds).any() and not self.boundaries:
            return plain
        last = last or plain
        if approximation is None:
            sample = self.sampler(self.sampler.draw(BATCH))
            payoffs = np.vstack([sample.terminal, sample.stopping, sample.exit_value])
            value_range = float(np.ptp(payoffs) + self.lifetime * np.ptp(sample.reward))
        else:
            value_range = float(approximation.value_range)
        levels = _LEVELS * np.clip(math.sqrt(2 * math.log1p(value_range / tolerance)), 3, 8)
        walk = self._walk(last.scale * levels[self.level], levels, approximation)
        attracted, likely = last.attracted | (walk.gain > tolerance), self.level < len(levels) - 1
        counted = (likely & ~self.explores) | attracted
        self._check_edges(
            walk.visited[..., -2 * self.count : -self.count],
            counted & walk.admissible,
            likely & walk.admissible,
        )
        penalty, trapped = self._penalty(walk, max(value_range, tolerance), approximation, last)

        farthest, prizes, growth = self._farthest(walk, levels, attracted), last.prizes, last.growth
        if approximation is None and any(x.reads_action for x in self.sampler.model.parts):
            prizes = self._narrow_prizes(walk, levels, farthest[0], tolerance)
        farthest = farthest if prizes is None else outer(farthest, prizes)
        of_paths = dataclasses.replace(last, levels=levels, farthest=farthest.copy())
        if self.is_stationary:  # Until the policy is good, paths may run away.
            known = self.box if approximation is None else approximation.extent
            limit = known + OUTWARD * growth * np.ptp(known, axis=0)
            farthest = inner(farthest, limit)
            growth *= GROWTH**2 if (farthest == limit).any() else 1
        farthest[-1] = outer(farthest[-1], self.shortest)
        shortfall = unsettled = 0.0
        if approximation is not None:
            # V levels off toward the end of the grid, and so cannot show what is lost there.
            lost = value_range * of_paths.chance_of_leaving(approximation.extent)
            shortfall = float(max(lost, walk.gain.max() * (walk.gain.max() > tolerance)))
            if trapped or penalty != last.penalty:  # However flat V is, this level must not pass.
                unsettled = value_range + 2 * tolerance / NEGLIGIBLE
        reach = levels, farthest, shortfall, self.lifetime, self._visits(walk, counted)
        carried = attracted, last.scale, growth, penalty, trapped, prizes, unsettled
        return Truncation(*(self.box, self.bounds, *reach, *carried)).holding(last.sides)

    def _penalty(
        self, walk: Walk, size: float, approximation: Approximation | None, last: Truncation
    ) -> tuple[float, int]:
        """Return the penalty for dead ends, and for how many levels the policy has met one."""
        is_likely = (self.level < len(_LEVELS) - 1) & walk.admissible
        if not last.penalty and self.feasibility.dead_end(walk.dead_end[:, is_likely]):
            return _PENALTY * size, 0
        own = walk.dead_end[:, is_likely & ~self.explores]
        if approximation is None or not (fault := self.feasibility.dead_end(own)):
            return last.penalty, 0
        if last.trapped >= _CHANCES:
            raise fault
        return 4 * last.penalty, last.trapped + 1

    def _rarity(self, walk: Walk, levels: np.ndarray) -> Float[np.ndarray, "levels paths"]:
        """Rank each entry of `walk.visited`, in standard deviations.

        The grid must hold the paths of infeasible actions, but needs little accuracy there.
        """
        rank = np.where(walk.admissible & ~self.is_aside, self.level, len(levels) - 1)
        return np.minimum(np.hypot(levels[rank], levels[:, None] * (self.decay > 0)), levels[-1])

    def _farthest(
        self, walk: Walk, levels: np.ndarray, attracted: np.ndarray
    ) -> Float[np.ndarray, "levels 2 n"]:
        """Find the extent of the paths that count, up to each noise level."""
        rarity = self._rarity(walk, levels)
        counted = ((self.level < len(levels) - 1) & ~self.explores) | attracted
        usual = (rarity <= levels[-2]) | ~walk.admissible | self.is_aside | attracted
        return np.stack([self._span(walk, counted & usual & (rarity <= z)) for z in levels])

    def _narrow_prizes(
        self, walk: Walk, levels: np.ndarray, usual: Extent, tolerance: float
    ) -> Extent | None:
        rarity = self._rarity(walk, levels)
        tried = self._span(walk, (self.level < len(levels) - 1) & (rarity <= levels[-2]))
        prizes = narrow_prizes(self.sampler, usual, tried, self.lifetime, tolerance)
        if prizes is None or self.sampler.n == 1:
            return prizes
        return outer(prizes, self._span(walk, rarity == 0))  # The best way there may be a detour.

    def _visits(self, walk: Walk, counted: np.ndarray) -> Float[np.ndarray, "count 2+n"]:
        z, *s = walk.snapshots.compress(counted, axis=-1).reshape(len(walk.snapshots), -1)
        age = (self.seen_at - self.first_piece)[:, counted].ravel() / self.pieces
        span = (self.schedule.horizon - self.schedule.start) * (not self.is_stationary)
        visits = np.column_stack([span * age, np.exp(-(z**2) / 2), *s])
        return visits[(np.clip(s, *self.box[..., None]) != s).any(axis=0)]

    @np.errstate(all="ignore")  # Exploring paths may run away to infinity.
    def _walk(
        self,
        z: np.ndarray,
        levels: np.ndarray,
        approximation: Approximation | None,
        observe: Callable[[int, Columns, Coefficients], None] = lambda *step: None,
    ) -> Walk:
        """Step all the paths by Euler's method, each forced by its own `z` standard deviations.

        `observe` sees each step's number, its points and the functions there, and then the end.
        """
        schedule, n, dt = self.schedule, self.sampler.n, self.dt
        force = self.direction * z * np.sqrt(dt / np.maximum(self.force_length, 8))
        force_end = self.force_start + self.force_length
        s, a, decided = np.ascontiguousarray(self.starts), self.first_action, -1
        visited, previous = np.stack([s, s]), s
        stages: list[np.ndarray] = []
        seen, points = np.zeros((n, self.seen_at.size)), np.empty((1 + n + len(a), self.count))
        admissible, dead_end = np.ones(self.count, bool), np.full((1 + n, self.count), np.nan)
        for piece in range(self.pieces + 1):
            self.sampler.check_time()
            step = min(int((piece + 1e-6) * dt / schedule.delta), schedule.steps - 1)
            if step > decided:
                a, decided = self._actions(step, s, approximation), step
                if self.sampler.model.feasible is not None:
                    now = np.full(self.count, schedule.times[step])
                    legal, has_none = self.feasibility.nearest(now, s, a)
                    # A quarter of the paths keep an infeasible first action. A dead end is recorded
                    # at the previous state, as the last Euler step may have overshot.
                    tries = (step <= self.first_step) & (np.arange(self.count) % 4 == 1)
                    admissible &= ~(tries & (step == self.first_step) & (legal != a).any(axis=0))
                    is_new = has_none & (step > self.first_step) & np.isnan(dead_end[0])
                    dead_end = np.where(is_new, np.vstack([now, previous]), dead_end)
                    a = np.where(tries, a, legal)
                points[1 + n :] = a
            discounting = self.decay * dt * piece
            while len(stages) < len(levels) and discounting > 1 + levels[len(stages)] ** 2 / 2:
                stages.append(visited.copy())
            points[0] = schedule.start + (min(piece, self.pieces - 1) + self.phase) * dt
            points[1 : 1 + n] = s
            observe(piece, points, here := self.sampler(points))
            if piece == self.pieces:
                break
            forced = (self.force_start <= piece) & (piece < force_end)
            move = here.drift * dt + (here.diffusion * (force * forced)).sum(axis=1)
            move = move + self._jumps(here, piece, dt, z) if len(here.jump_rate) else move
            if not (is_finite := np.isfinite(move)).all():
                move[~is_finite] = 0
            move *= (piece >= self.first_piece) & np.isnan(dead_end[0])
            previous, s = s, self._confine(s + move)
            seen[:, self.due[piece]] = s[:, self.due[piece] % self.count]
            np.minimum(visited[0], s, out=visited[0])
            np.maximum(visited[1], s, out=visited[1])
        stages += [visited] * (len(levels) - len(stages))
        spent = np.clip((self.seen_at + 1 - self.force_start) / self.force_length, 0, 1)
        rarity = np.sqrt(z**2 * spent + 2 * self.decay * dt * self.seen_at)
        snapshots = np.stack([rarity, *seen.reshape(n, *rarity.shape)])
        return Walk(
            np.concatenate(stages, axis=-1), admissible, dead_end, snapshots, np.zeros(self.count)
        )

    def _jumps(self, here: Coefficients, piece: int, dt: float, z: np.ndarray) -> np.ndarray:
        """Draw a step's jumps, from the marks that are no rarer than the path itself.

        Each such mark occurs at its own rate, and one is forced when the path's forcing starts.
        """
        rng, rates = np.random.default_rng(piece), np.nan_to_num(here.jump_rate).clip(0)
        is_likely = 2 * rates * dt * self.pieces >= np.exp(-(z**2) / 2)
        is_forced = (piece == self.force_start) & (
            np.arange(len(rates))[:, None] == self.mark % len(rates)
        )
        mark = np.where(is_likely, rng.random(rates.shape) / (rates * dt) * ~is_forced, np.inf)
        move = np.take_along_axis(here.jump_move, mark.argmin(axis=0)[None, None], axis=0)[0]
        return np.where(mark.min(axis=0) < 1, move, 0)

    def _actions(self, step: int, s: np.ndarray, approximation: Approximation | None) -> np.ndarray:
        """Choose each path's first action, or later its exploring action or the policy's."""
        keeps_first = (step <= self.first_step) | (self.explores & (step < self.turn))
        a = np.where(keeps_first, self.first_action, self.later_action)
        follows = np.flatnonzero(~(keeps_first | self.explores))
        if approximation is None:
            a[:, follows] = self._middle_action
        elif follows.size:
            row = 0 if self.is_stationary else step
            a[:, follows] = approximation.policy(row, s.take(follows, axis=1))
        return a

    @functools.cached_property
    def _middle_action(self) -> Float[np.ndarray, "m 1"]:
        """Find the drawn action nearest their median, which stands in for the first policy."""
        middle = np.median(self.later_action, axis=1, keepdims=True)
        return self.later_action[:, [np.abs(self.later_action - middle).sum(0).argmin()]]

    def _confine(self, s: np.ndarray) -> np.ndarray:
        """Wrap the periodic states and clip the bounded ones, in place."""
        for i, faces in enumerate(self.sampler.problem.states.boundary):
            low, high = self.bounds[:, i]
            if "periodic" in faces:  # This is four times as fast as NumPy's remainder.
                s[i] -= (high - low) * np.floor((s[i] - low) / (high - low))
            if low > -np.inf or high < np.inf:
                s[i].clip(low, high, out=s[i])
        return s

    def _span(self, walk: Walk, paths: np.ndarray) -> Extent:
        """Find the extent of the starts and of the `paths`, a mask with a row for each level."""
        low, high = walk.visited.compress(paths.ravel(), axis=-1)
        return outer(np.stack([low.min(axis=1), high.max(axis=1)]), self.asked)

    def _check_edges(self, visited: np.ndarray, counted: np.ndarray, likely: np.ndarray) -> None:
        """Raise if the process can reach states at which a function is undefined."""
        for boundary in self.boundaries:
            farthest = visited[boundary.side, boundary.axis]
            met = OUTWARD[boundary.side] * (farthest - boundary.place) >= 0
            # An exploring path that merely overflows has found a bad policy, not a bad problem.
            undefined = np.isnan(self.sampler(boundary.undefined).rows).any()
            if not boundary.natural and (met & (counted | (likely & undefined))).any():
                self.sampler.checked(boundary.undefined, THROUGH_AN_OPEN_FACE)


def _noisy_faces(sampler: Sampler) -> Bool[np.ndarray, "2 n"]:
    """Mark the open faces of the box that the noise or a jump can cross."""
    box, is_noisy = sampler.problem.states, np.zeros((2, sampler.n), bool)
    for side, i in np.argwhere(np.isinf(box._bounds)).tolist():
        points = sampler.draw(BATCH // 8, on_faces=0.7)
        points[1 + i] = (box.low, box.high)[side][i]
        sample = sampler(points)
        leaves = (sample.jump_rate > 0) & (OUTWARD[side] * sample.jump_move[:, i] > 0)
        is_inside = (sample.domain > 0).all(axis=0)
        is_noisy[side, i] = (np.vstack([sample.diffusion[i] != 0, leaves]) & is_inside).any()
    return is_noisy


def _finite(sampler: Sampler, delta: float, decay: float) -> Schedule:
    """Replace an infinite horizon by the time that the Euler steps of a path can cover.

    The horizon is shorter still if the discount makes later times negligible.
    """
    steering = 1 / max(delta, sampler.crossing_time / 8)
    piece = 1 / max(
        _STATIONARY_PIECES * decay / 16, 4 * sampler.stiffness, sampler.jump_rate, steering
    )
    return Schedule.of(_STATIONARY_PIECES * piece, max(delta, piece))

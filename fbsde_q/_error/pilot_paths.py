"""Find out how far the process goes from the box.

A few thousand pilots follow the most likely paths to rare places. Each gets one burst of noise of
z standard deviations, and so stands for paths of probability about exp(-z^2 / 2). Most take any
first action, as Q allows, and then the current policy. The rest roam under arbitrary actions, in
case there is a prize off the grid that the policy cannot know of.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._problem.sampler import BATCH, Sampler
from .._problem.schedule import Schedule
from .boundaries import Boundary, bounds
from .feasibility import Feasibility
from .truncation import GROWTH, MARGIN, OUTWARD, Extent, Truncation, inner, outer

# The bursts, as shares of the largest that the grid must hold. The last looks past the grid.
_BURSTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.3])
_BURST_ODDS = np.array([3, 1, 1, 1, 4, 1]) / 11
# With an infinite horizon: the pieces of a walk.
_STATIONARY_PIECES = 256
_SIGHTINGS = 3


class Approximation(NamedTuple):
    """What a sweep knows. The functions take a row of its table, and states as columns."""

    extent: Extent
    value_range: float  # The range of its values or, with an infinite horizon, of those in the box.
    policy: Callable[[int, np.ndarray], Float[np.ndarray, "m count"]]
    value: Callable[[int, np.ndarray], Float[np.ndarray, " count"]]


class _Walk(NamedTuple):
    # Each pilot path's extreme states, until it has faded as much as each burst is rare.
    visited: Float[np.ndarray, "bursts 2 n pilots"]
    payoffs: Float[np.ndarray, "2 pilots"]  # Its own, and that of its shadow on the grid.
    admissible: np.ndarray  # Whether all its actions were feasible.
    stranded: Float[np.ndarray, "1+n pilots"]  # When and where it found none, or NaN.
    sightings: Float[np.ndarray, "sightings 1+n pilots"]  # How rare its path was, and its state.


class PilotPaths:
    def __init__(self, sampler: Sampler, schedule: Schedule, boundaries: list[Boundary]) -> None:
        self.is_stationary = schedule.is_stationary
        # With an infinite horizon, discounting makes a late place as rare as a large burst does.
        self.fading = max(float(np.quantile(sampler.rates, 0.1)), 0) * self.is_stationary
        schedule = _finite(sampler, schedule.delta, self.fading) if self.is_stationary else schedule
        self.sampler, self.schedule, self.boundaries = sampler, schedule, boundaries
        self.lifetime = 1 / self.fading if self.fading else schedule.horizon
        self.feasibility = Feasibility(sampler)
        problem, rng = sampler.problem, np.random.default_rng(0)
        self.box = np.stack([problem.states.low, problem.states.high])
        self.bounds = bounds(sampler, boundaries)
        span = schedule.horizon - schedule.start
        stable = min(math.ceil(4 * sampler.stiffness * span), 2**14)
        self.pieces = (
            _STATIONARY_PIECES
            if self.is_stationary
            else max(64, min(2 * schedule.steps, 1024), stable)
        )

        def often(odds: float, usual: float | np.ndarray, other: np.ndarray) -> np.ndarray:
            return np.where(rng.random(other.shape) < odds, usual, other)

        self.starts = problem.states._draw(rng, BATCH, on_faces=0.8).T
        self.first_step = often(0.6, 0, rng.integers(schedule.steps, size=BATCH))
        self.first_step *= not self.is_stationary
        self.first_action = problem.actions._draw(rng, BATCH, on_faces=0.7).T
        self.roams = np.arange(BATCH) % 4 == 0
        self.turn = often(0.5, 0, rng.integers(schedule.steps, size=BATCH))
        self.later_action = problem.actions._draw(rng, BATCH, on_faces=0.5).T
        self.burst = rng.choice(len(_BURSTS), BATCH, p=_BURST_ODDS)
        first_piece = np.ceil(self.first_step * schedule.delta / span * self.pieces - 1e-6)
        self.first_piece = np.minimum(first_piece, self.pieces - 1).astype(int)
        left = self.pieces - self.first_piece
        self.burst_length = np.ceil(often(0.5, left, left * (8 / left) ** rng.random(BATCH)))
        self.burst_length = np.minimum(self.burst_length, left)
        delay = often(0.5, 0, rng.random(BATCH)) * (left - self.burst_length)
        self.burst_start = self.first_piece + np.floor(delay)
        noises = sampler.model.noises
        direction = rng.normal(size=(noises, BATCH)) * often(0.3, 1e-6, np.ones((noises, BATCH)))
        self.direction = direction / np.linalg.norm(direction, axis=0)
        self.seen_at = self.first_piece + np.floor(rng.random((_SIGHTINGS, BATCH)) * left)

    def truncation(
        self,
        tolerance: float,
        approximation: Approximation | None = None,
        last: Truncation | None = None,
    ) -> Truncation:
        """Where the grid must go, for the paths that leave it to matter by `tolerance` at most."""
        if not np.isinf(self.bounds).any() and not self.boundaries:
            return Truncation(
                self.box, self.bounds, np.zeros(1), self.box[None], 0.0, self.lifetime
            )
        attracted, scale, growth = (
            (last.attracted, last.scale, last.growth) if last else (False, 1.0, GROWTH)
        )
        if approximation is None:
            sample = self.sampler(self.sampler.draw(BATCH))
            payoffs = np.vstack([sample.terminal, sample.stopping, sample.exit_value])
            value_range = np.ptp(payoffs) + self.lifetime * np.ptp(sample.reward)
            grid = self.bounds
        else:
            value_range, grid = approximation.value_range, approximation.extent
        bursts = _BURSTS * np.clip(math.sqrt(2 * math.log1p(float(value_range) / tolerance)), 3, 8)
        weight, z = np.exp(-(bursts[self.burst] ** 2) / 2), scale * bursts[self.burst]
        with np.errstate(all="ignore"):  # Roaming pilots may run away to infinity.
            visited, (payoff, payoff_on_grid), admissible, stranded, sightings = self._walk(
                z, bursts, approximation, grid
            )
            prize = np.abs(payoff - payoff_on_grid) * (self.burst == len(bursts) - 1)
            if approximation is not None:
                known = np.maximum(payoff_on_grid, self._values_at_start(approximation))
                prize = np.where(self.roams, payoff - known, prize)
            prize = np.nan_to_num(weight * prize, posinf=0)
        attracted = attracted | (prize > tolerance)
        likely = self.burst < len(bursts) - 1
        counted = (likely & ~self.roams) | attracted
        self._check_boundaries(visited[-2], counted & admissible, likely & admissible)
        self.feasibility.refuse(stranded[:, likely & admissible])

        # Infeasible actions need room on the grid, but little accuracy there.
        rank = np.where(admissible, self.burst, len(bursts) - 1)
        rarity = np.minimum(np.hypot(bursts[rank], bursts[:, None] * (self.fading > 0)), bursts[-1])
        usual = (rarity <= bursts[-2]) | ~admissible | attracted
        farthest = np.stack([self._span(visited, counted & usual & (rarity <= z)) for z in bursts])
        if self.is_stationary:  # Until the policy is good, pilots may run away.
            known = self.box if approximation is None else grid
            limit = known + OUTWARD * growth * np.ptp(known, axis=0)
            farthest = inner(farthest, limit)
            growth *= GROWTH**2 if (farthest == limit).any() else 1
        z, *s = np.hstack(list(sightings[..., counted]))
        age = (self.seen_at - self.first_piece)[:, counted].ravel() / self.pieces
        span = (self.schedule.horizon - self.schedule.start) * (not self.is_stationary)
        visits = np.column_stack([span * age, np.exp(-(z**2) / 2), *s])
        is_out = (visits[:, 2:] != visits[:, 2:].clip(*self.box)).any(axis=1)
        truncation = Truncation(
            self.box,
            self.bounds,
            bursts,
            farthest,
            0.0,
            self.lifetime,
            visits[is_out],
            attracted,
            scale,
            growth,
        )
        if approximation is None:
            return truncation
        # A policy stops short of a flat edge, so a pilot path that comes close is a warning too.
        needed = dataclasses.replace(truncation, farthest=farthest[:1]).extent(MARGIN / 3)
        cramped = (OUTWARD * (needed - grid) > 1e-6 * np.abs(grid)).any()
        shortfall = max(value_range * cramped, prize.max() * (prize.max() > tolerance))
        return dataclasses.replace(truncation, shortfall=float(shortfall))

    def _walk(
        self, z: np.ndarray, bursts: np.ndarray, approximation: Approximation | None, grid: Extent
    ) -> _Walk:
        schedule, discount = self.schedule, float(self.sampler.model.discount)
        dt = (schedule.horizon - schedule.start) / self.pieces
        kick = self.direction * z * np.sqrt(dt / np.maximum(self.burst_length, 8))
        s, a, decided = self.starts, self.first_action, -1
        visited, payoffs, factor = np.stack([s, s]), np.zeros((2, BATCH)), np.ones((2, BATCH))
        stopped, previous = np.full((2, BATCH), -np.inf), s
        stages: list[np.ndarray] = []
        sightings = np.zeros((_SIGHTINGS, 1 + len(s), BATCH))
        admissible, stranded = np.ones(BATCH, bool), np.full((1 + len(s), BATCH), np.nan)
        for piece in range(self.pieces + 1):
            step = min(int((piece + 1e-6) * dt / schedule.delta), schedule.steps - 1)
            if step > decided:
                a, decided = self._actions(step, s, approximation), step
                if self.sampler.model.feasible is not None:
                    now = np.full(BATCH, schedule.times[step])
                    legal, is_stuck = self.feasibility.nearest(now, s, a)
                    # A quarter keep an infeasible first action. The last piece may have overshot.
                    tries = (step <= self.first_step) & (np.arange(BATCH) % 4 == 1)
                    admissible &= ~(tries & (step == self.first_step) & (legal != a).any(axis=0))
                    is_new = is_stuck & (step > self.first_step) & np.isnan(stranded[0])
                    stranded = np.where(is_new, np.vstack([now, previous]), stranded)
                    a = np.where(tries, a, legal)
            while (
                len(stages) < len(bursts)
                and self.fading * dt * piece > 1 + bursts[len(stages)] ** 2 / 2
            ):
                stages.append(visited)
            t = np.full(BATCH, schedule.start + min(piece + 0.5, self.pieces - 0.5) * dt)
            here, shadow = self.sampler(np.vstack([t, s, a])), np.clip(s, *grid[..., None])
            there = self.sampler(np.vstack([t, shadow, a])) if (shadow != s).any() else here
            started = piece >= self.first_piece
            if piece == self.pieces:
                payoffs += factor * np.stack([here.terminal, there.terminal])
                break
            if len(here.stopping):
                offer = payoffs + factor * np.vstack([here.stopping, there.stopping])
                stopped = np.where(piece > self.first_piece, np.fmax(stopped, offer), stopped)
            payoffs += started * factor * dt * np.stack([here.reward, there.reward])
            rates = discount + np.stack([x.discount.sum(axis=0) for x in (here, there)])
            factor = factor * np.exp(-dt * rates * started)
            bursting = (self.burst_start <= piece) & (piece < self.burst_start + self.burst_length)
            move = here.drift * dt + (here.diffusion * (kick * bursting)).sum(axis=1)
            moves = started & np.isfinite(move) & np.isnan(stranded[0])
            previous, s = s, self._confine(s + np.where(moves, move, 0))
            k, seen = np.nonzero(self.seen_at == piece)
            spent = np.clip((piece + 1 - self.burst_start[seen]) / self.burst_length[seen], 0, 1)
            rarity = np.sqrt(z[seen] ** 2 * spent + 2 * self.fading * dt * piece)
            sightings[k, :, seen] = np.vstack([rarity, s[:, seen]]).T
            visited = np.stack([np.minimum(visited[0], s), np.maximum(visited[1], s)])
        stages += [visited] * (len(bursts) - len(stages))
        return _Walk(np.stack(stages), np.fmax(payoffs, stopped), admissible, stranded, sightings)

    def _actions(self, step: int, s: np.ndarray, approximation: Approximation | None) -> np.ndarray:
        if approximation is None:
            middle = np.median(self.later_action, axis=1, keepdims=True)
            policy = self.later_action[:, [np.abs(self.later_action - middle).sum(0).argmin()]]
        else:
            policy = approximation.policy(0 if self.is_stationary else step, s)
        roaming = np.where(step < self.turn, self.first_action, self.later_action)
        later = np.where(self.roams, roaming, policy)
        return np.where(step <= self.first_step, self.first_action, later)

    def _confine(self, s: np.ndarray) -> np.ndarray:
        low, high = self.box[..., None]
        periodic = np.array(self.sampler.problem.states.boundary)[:, :1] == "periodic"
        if periodic.any():
            s = np.where(periodic, low + (s - low) % (high - low), s)
        return np.clip(s, *self.bounds[..., None])

    def _values_at_start(self, approximation: Approximation) -> np.ndarray:
        values = np.empty(BATCH)
        for k in np.unique(self.first_step):
            values[self.first_step == k] = approximation.value(
                k, self.starts[:, self.first_step == k]
            )
        return values

    def _span(self, visited: np.ndarray, pilots: np.ndarray) -> Extent:
        low, high = np.moveaxis(visited, 0, 2)[..., pilots]
        return outer(np.stack([low.min(axis=1), high.max(axis=1)]), self.box)

    def _check_boundaries(
        self, visited: np.ndarray, counted: np.ndarray, likely: np.ndarray
    ) -> None:
        for boundary in self.boundaries:
            met = (
                OUTWARD[boundary.side] * (visited[boundary.side, boundary.axis] - boundary.place)
                >= 0
            )
            # A roamer that merely overflows has found a bad policy, not a bad problem.
            undefined = np.isnan(self.sampler(boundary.undefined).rows).any()
            if not boundary.natural and (met & (counted | (likely & undefined))).any():
                self.sampler.checked(
                    boundary.undefined,
                    "The process can get there from the box, through an open face. Define the "
                    "function there, or give that face another boundary.",
                )


def _finite(sampler: Sampler, delta: float, fading: float) -> Schedule:
    """As much of an infinite horizon as Euler's steps can follow, or as discounting leaves."""
    steering = 1 / max(delta, sampler.crossing_time / 8)
    piece = 1 / max(_STATIONARY_PIECES * fading / 16, 4 * sampler.stiffness, steering)
    return Schedule.of(_STATIONARY_PIECES * piece, max(delta, piece))

"""Pilot paths that also look for rewards off the domain, as a basis or a train has no far field."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from .._error.pilot_paths import Approximation, PilotPaths, Walk
from .._error.truncation import Extent, Truncation
from .._problem.sampler import BATCH, Coefficients, Columns
from .._survey.far_field import is_closed
from .._survey.scales import Scales
from .escape import Beyond

# The domain extends past the pilot paths if it would otherwise leave out this many tolerances.
_FAR = 3
_MOST_WAITING = 64  # The steps whose payoffs may wait for a full batch of projected points.


class ExploringPaths(PilotPaths):
    only_lay_out = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        sampler, scales = self.sampler, Scales.of(self.sampler)
        self.beyond = [
            Beyond.of(sampler, i, side, self.bounds[side, i])
            for side, i in np.argwhere(self.bounds != self.box).tolist()
            if not is_closed(sampler, scales, i, side, self.box[side, i])
        ]

    def truncation(
        self,
        tolerance: float,
        approximation: Approximation | None = None,
        last: Truncation | None = None,
    ) -> Truncation:
        """The paths are too few to measure a rare or slow escape, so a rate function does that."""
        found = super().truncation(tolerance, approximation, last)
        farthest, shortfall = found.farthest.copy(), found.shortfall
        chances = np.append(np.exp(-np.maximum(found.levels[:-1] ** 2, 1) / 2), 0)
        for x in self.beyond:
            ends, further = farthest[:, x.side, x.axis], np.maximum if x.side else np.minimum
            if x.left_out(ends[-1]) > _FAR * tolerance:
                further(ends, x.reach(tolerance, chances), out=ends)
            shortfall += x.left_out(approximation.extent[x.side, x.axis]) if approximation else 0
        return dataclasses.replace(found, farthest=farthest, shortfall=shortfall)

    @np.errstate(all="ignore")
    def _walk(
        self, z: np.ndarray, levels: np.ndarray, approximation: Approximation | None, *_: Any
    ) -> Walk:
        """Compare the return of each path with that of its projection onto the domain."""
        if approximation is None:
            return super()._walk(z, levels, None)
        returns = _Returns(self, approximation.extent)
        walk, (payoff, projected) = (
            super()._walk(z, levels, approximation, returns.add),
            returns.total,
        )
        known = np.maximum(projected, self._values_at_start(approximation))
        gain = np.abs(payoff - projected) * (self.level == len(levels) - 1)
        gain = np.where(self.explores, payoff - known, gain) * np.exp(
            -(levels[self.level] ** 2) / 2
        )
        return walk._replace(gain=np.nan_to_num(gain, posinf=0))

    def _values_at_start(self, approximation: Approximation) -> np.ndarray:
        values = np.empty(BATCH)
        for k in np.unique(self.first_step):
            paths = self.first_step == k
            values[paths] = approximation.value(k, self.starts[:, paths])
        return values


class _Returns:
    """Add up the discounted payoffs of each path, and of its projection onto the grid.

    Few paths are off the grid at any step, so their projections wait until they fill a batch.
    """

    def __init__(self, paths: PilotPaths, grid: Extent) -> None:
        self.sampler, self.grid, self.dt = paths.sampler, grid, paths.dt
        self.first_piece, self.pieces = paths.first_piece, paths.pieces
        self.collected, self.factor = np.zeros((2, BATCH)), np.ones((2, BATCH))
        self.stopped = np.full((2, BATCH), -np.inf)  # The best return from stopping so far.
        # For each step: its number, its payoffs, the paths off the grid, and their projections.
        self.waiting: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = []
        self.room = BATCH

    def add(self, piece: int, points: Columns, here: Coefficients) -> None:
        """Add the payoffs of the step from `points`, where the functions have the values `here`."""
        if piece == self.pieces:
            self.total = self._ended(points, here)
            return
        outside, projected = self._projected(points)
        if len(outside) > self.room or len(self.waiting) == _MOST_WAITING:
            self._settle()
        self.waiting.append((piece, _payoffs(here), outside, projected))
        self.room -= len(outside)

    def _ended(self, points: Columns, here: Coefficients) -> Float[np.ndarray, "2 paths"]:
        """Add the terminal reward at `points`, unless stopping earlier would have paid more."""
        self._settle()
        (outside, projected), terminal = self._projected(points), np.stack([here.terminal] * 2)
        if len(outside):
            terminal[1, outside] = self.sampler(projected).terminal
        return np.fmax(self.collected + self.factor * terminal, self.stopped)

    def _projected(self, points: Columns) -> tuple[np.ndarray, Columns]:
        states, (low, high) = slice(1, 1 + self.sampler.n), self.grid[..., None]
        outside = np.flatnonzero(((points[states] < low) | (points[states] > high)).any(axis=0))
        projected = points.take(outside, axis=1)
        projected[states] = projected[states].clip(low, high)
        return outside, projected

    def _settle(self) -> None:
        model, projected = self.sampler.model, np.hstack([x[3] for x in self.waiting])
        there = _payoffs(self.sampler(projected)) if projected.size else self.waiting[0][1]
        for piece, here, outside, _ in self.waiting:
            both = np.stack([here, here], axis=1)
            both[:, 1, outside], there = there[:, : len(outside)], there[:, len(outside) :]
            if model.stopping is not None:
                offer = self.collected + self.factor * both[-1]
                np.fmax(self.stopped, offer, out=self.stopped, where=piece > self.first_piece)
            duration = self.dt * (piece >= self.first_piece)
            self.collected += duration * self.factor * both[0]
            rate = float(model.discount) if model.varying_discount is None else both[1]
            self.factor *= np.exp(-duration * rate)
        self.waiting, self.room = [], BATCH


def _payoffs(sample: Coefficients) -> np.ndarray:
    """Stack the reward rate and, if the problem has them, the discount rate and stopping payoff."""
    return np.concatenate([sample.reward[None], sample.discount, sample.stopping])

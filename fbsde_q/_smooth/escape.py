"""Estimate what lies beyond an open boundary, and the chance that the process gets there.

The discounted chance that a diffusion gets a distance x is about exp(-I(x)), with the rate function

    I(x) = max_(E >= lambda)  int_0^x (sqrt(h^2 + 2 E sigma^2) - h) / sigma^2  -  (E - lambda) T,

for the outward drift h. The integrand is the p at which h p + sigma^2 p^2 / 2 = E, and each jump
adds rate (exp(p move) - 1) to the left side. The integral is taken along lines through the box,
each under a few fixed actions.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import along
from .._error.explosion import LINES, TRIES, outward_lines
from .._problem.sampler import Sampler
from .._survey.scales import Scales

_PLACES = 2048  # On all the lines together, over eight decades of distance.
_SLOPE_RANGE = 32  # The bisection for p covers |log p| up to this.
_LARGEST = 1e38  # This replaces a value that overflows.


class Outlook(NamedTuple):
    """The user's functions, sampled on lines that run outward from one boundary of the box."""

    rate_function: Float[np.ndarray, "lines tries places"]
    # The terminal reward, the stopping payoff and a lifetime's reward, each under its best action.
    payoffs: Float[np.ndarray, "kinds lines places"]

    @staticmethod
    def of(sampler: Sampler, scales: Scales, axis: int, side: int, places: np.ndarray) -> "Outlook":
        points = outward_lines(sampler, axis, places)
        sample, shape = sampler(points.reshape(len(points), -1)), points.shape[1:]
        variance = (sample.diffusion[axis].astype(float) ** 2).sum(axis=0).reshape(shape)
        drift = (2 * side - 1) * sample.drift[axis].reshape(shape).astype(float)
        is_inside = (sample.domain > 0).all(axis=0)  # The process ends at the edge of `domain`.
        drift, variance = (x * is_inside.reshape(shape) for x in (drift, variance))
        rates, moves = (
            np.nan_to_num(x.astype(float)).reshape(-1, *shape)
            for x in (
                sample.jump_rate.clip(0) * is_inside,
                (2 * side - 1) * sample.jump_move[:, axis],
            )
        )
        rate_function = _rate_function(scales, places, drift, variance, rates, moves)
        payoffs = sample.terminal, sample.stopping, scales.lifetime * sample.reward.astype(float)
        best = np.nan_to_num(np.vstack(payoffs).reshape(-1, *shape)).max(axis=2)
        return Outlook(rate_function, best)

    @property
    def typical(self) -> Float[np.ndarray, "lines places"]:
        """Take the median of the rate function over the actions."""
        return np.sort(self.rate_function, axis=1)[:, (TRIES - 1) // 2]


class Beyond(NamedTuple):
    """The value that truncation would leave out, for each of the `places` where a grid may end."""

    axis: int
    side: int
    places: np.ndarray
    chance: np.ndarray  # The chance of reaching each place.
    stake: np.ndarray  # The changes in the payoffs further out, each times its chance.

    @staticmethod
    def of(sampler: Sampler, axis: int, side: int, bound: float) -> "Beyond":
        box, scales, outward = sampler.problem.states, Scales.of(sampler), 2 * side - 1
        face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
        count = _PLACES // (LINES if sampler.n > 1 or sampler.model.reads_time else 1)
        distances = np.append(0, width * np.geomspace(1e-2, 1e6, count - 1))
        places = face + outward * np.unique(distances.clip(max=outward * (bound - face)))
        outlook = Outlook.of(sampler, scales, axis, side, places)
        # Mean reversion gives the process another try at escaping in each relaxation time.
        tries = math.log(max(scales.lifetime * sampler.stiffness, 1))
        usual, least = (
            np.exp(np.minimum(tries - x, 0))
            for x in (np.median(outlook.typical, axis=0), outlook.rate_function.max(axis=(0, 1)))
        )
        # The policy may keep away from a loss. Pilot paths look for gains that take other actions.
        with np.errstate(all="ignore"):
            changes = np.diff(outlook.payoffs.clip(-_LARGEST, _LARGEST))
        gains, losses = (np.maximum(x, 0).sum(axis=0).max(axis=0) for x in (changes, -changes))
        stakes = np.append(gains * usual[1:] + losses * least[1:], 0)
        return Beyond(axis, side, places, usual, stakes[::-1].cumsum()[::-1])

    def left_out(self, end: float) -> float:
        outward = 2 * self.side - 1
        return float(np.interp(outward * end, outward * self.places, self.stake))

    def reach(self, tolerance: float, chances: np.ndarray) -> np.ndarray:
        """Find the farthest place that is reached with each of the `chances`.

        No result lies past the first place at which `stake` is at most `tolerance`.
        """
        last = np.count_nonzero(self.stake > tolerance)
        counts = (self.chance >= chances[:, None]).sum(axis=1)
        return self.places[np.minimum(counts - 1, last)]


def _rate_function(
    scales: Scales, x: np.ndarray, drift: np.ndarray, variance: np.ndarray, *jumps: np.ndarray
) -> np.ndarray:
    """Integrate I from `x[0]` to each of `x`, which is the last axis of the coefficients.

    `jumps` holds the rates and the outward displacements, with the marks along the first axis.
    """
    if scales.horizon == math.inf:
        rate, spent = max(scales.rate, 1e-3 / scales.lifetime), np.array([0.0])
    else:
        rate, spent = scales.rate, 4.0 ** np.arange(5)
    energies = rate + spent / scales.horizon
    energies, spent = (along(y, 0, 1 + drift.ndim) for y in (energies, spent))
    with np.errstate(all="ignore"):
        root = np.sqrt(drift**2 + 2 * energies * variance)
        slope = np.where(drift > 0, 2 * energies / (root + drift), (root - drift) / variance)
        slope = np.where(np.isnan(slope), np.inf, slope)
        if jumps and (jumps[0] * jumps[1]).any():
            slope = _slope_with_jumps(energies, drift, variance, *jumps)
        # A cell takes the harmonic mean of its two slopes, which is finite if either is.
        cells = abs(np.diff(x)) * 2 / (1 / slope[..., 1:] + 1 / slope[..., :-1])
        cells[..., 1:] = np.where(np.isinf(slope[..., 1:-1]), np.inf, cells[..., 1:])
    total = (np.cumsum(cells, axis=-1) - spent).max(axis=0).clip(0, 1e30)
    return np.concatenate([np.zeros((*total.shape[:-1], 1)), total], axis=-1)


def _slope_with_jumps(
    energy: np.ndarray,
    drift: np.ndarray,
    variance: np.ndarray,
    rates: np.ndarray,
    moves: np.ndarray,
) -> np.ndarray:
    """Solve for the integrand p of the rate function, to 1%, by bisection of its logarithm."""
    power = np.zeros(np.broadcast_shapes(energy.shape, drift.shape))
    for step in _SLOPE_RANGE / 2.0 ** np.arange(1, 13):
        p = np.exp(power)
        jumping = sum(
            x * np.expm1(np.minimum(p * y, 200)) for x, y in zip(rates, moves, strict=True)
        )
        power += np.where(p * (drift + variance * p / 2) + jumping < energy, step, -step)
    return np.where(power > 0.999 * _SLOPE_RANGE, np.inf, np.exp(power))

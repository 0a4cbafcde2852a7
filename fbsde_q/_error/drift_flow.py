"""The flow of the drift on the host, for the few points that the error estimates follow."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._problem.constraint import runge_kutta
from .._problem.sampler import Columns, Sampler
from .truncation import Extent

_MOST_STEPS = 256


class Flowed(NamedTuple):
    points: Columns
    earned: np.ndarray  # The discounted reward so far.
    discount: np.ndarray


def flowed(sampler: Sampler, points: Columns, durations: np.ndarray, extent: Extent) -> Flowed:
    """Follow the drift within an `extent`, by the classical Runge-Kutta rule.

    The actions are held, and a negative duration goes back in time. A drift that is too stiff to
    follow for so long is followed for part of the time.
    """
    box, n = sampler.problem.states, sampler.n
    needed = 2 * sampler.stiffness * abs(durations).max(initial=0)
    steps = min(max(math.ceil(needed), 2), _MOST_STEPS)
    h = durations / max(needed, steps)
    low, high = extent[..., None]
    wraps = np.array(box.boundary)[:, :1] == "periodic"

    def placed(y: np.ndarray) -> Columns:
        s = np.where(wraps, low + (y[1 : 1 + n] - low) % (high - low), y[1 : 1 + n].clip(low, high))
        return np.vstack([y[0].clip(0, sampler.problem.horizon), s, points[1 + n :]])

    def field(_: float, change: Any) -> Any:
        x, discount = sampler(placed(y + change)), np.exp(-(y + change)[-1].clip(0))
        rate = x.discount.sum(axis=0) + float(sampler.model.discount)
        rows = np.ones(len(h)), x.drift, x.reward * discount, rate
        return np.nan_to_num(np.vstack(rows), posinf=0, neginf=0)

    # The time, the states, the reward so far and the integral of the discount rate.
    y: Any = np.vstack([points[: 1 + n], np.zeros((2, len(h)))])
    for _ in range(steps):
        y += runge_kutta(field, h, np.zeros_like(y))
        y[: 1 + n] = placed(y)[: 1 + n]
    return Flowed(placed(y), y[-2], np.exp(-y[-1].clip(0)))


def blur(sampler: Sampler, points: Columns, duration: float) -> np.ndarray:
    """Return, by state, how far the noise of one decision blurs where each path has started.

    Once the drift has drawn two paths apart, further noise counts for less and less.
    """
    duration /= 1 + 2 * duration * sampler.expansion.max(initial=0)
    return np.linalg.norm(sampler(points).diffusion.astype(float), axis=1) * math.sqrt(duration)

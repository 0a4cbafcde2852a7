"""Recognise a drift that carries the state to infinity, on lines that run outward from the box."""

import numpy as np
from jaxtyping import Float
from scipy.stats import qmc

from .._problem.errors import show
from .._problem.sampler import Sampler
from .._problem.sets import Box, Discrete

LINES, TRIES = 8, 8


def explosion(sampler: Sampler) -> str | None:
    """Describe a state from which the drift blows up before T under every action, if any."""
    box = sampler.problem.states
    for side, axis in np.argwhere(np.isinf(box._bounds)).tolist():
        face, width = (box.low, box.high)[side][axis], (box.high - box.low)[axis]
        distances, outward = np.append(0, width * np.geomspace(1e-2, 1e6, 255)), 2 * side - 1
        points = outward_lines(sampler, axis, face + outward * distances)
        sample = sampler(points.reshape(len(points), -1))
        is_inside = (sample.domain > 0).all(axis=0)  # The process ends at the edge of `domain`.
        with np.errstate(all="ignore"):
            drift = outward * (sample.drift[axis] * is_inside).reshape(points.shape[1:])
            pace = np.where(drift > 0, 1 / drift.astype(float), np.inf).max(axis=1)
            times = np.cumsum(np.diff(distances) * (pace[:, 1:] + pace[:, :-1]) / 2, axis=1)
        # Under linear growth, each decade of distance takes equally long. In a blow-up the last
        # decade takes almost no time.
        explodes = (times[:, -1] < sampler.problem.horizon) & (times[:, -32] > 0.99 * times[:, -1])
        for line in np.flatnonzero(explodes)[:1]:
            s = points[1 : 1 + box.dim, line, 0, 0]
            return (
                f"From s={show(s)}, drift carries state {axis} to infinity in a time of about "
                f"{times[line, -1]:.2g}. Shrink the box or the horizon, or close that face."
            )
    return None


def outward_lines(
    sampler: Sampler, axis: int, places: np.ndarray
) -> Float[np.ndarray, "1+n+m lines tries places"]:
    """Move a few points of the box to each of the `places` on an axis, each under a few actions."""
    is_varied = sampler.n > 1 or sampler.model.reads_time
    lines = sampler.draw(LINES if is_varied else 1, on_faces=0.7)
    points = np.tile(lines[:, :, None, None], (1, 1, TRIES, len(places)))
    points[1 + sampler.n :] = _spread(sampler.problem.actions)[:, None, :, None]
    points[1 + axis] = places
    return points


def _spread(choices: Box | Discrete) -> Float[np.ndarray, "m tries"]:
    """Spread actions from end to end of each axis, with as many on either side of its middle."""
    unit = qmc.Sobol(choices.dim, scramble=False).random(TRIES) * TRIES / (TRIES - 1)
    if isinstance(choices, Box):
        return choices._at(unit).T
    return choices.values[np.rint(unit[:, 0] * (len(choices.values) - 1)).astype(int)].T

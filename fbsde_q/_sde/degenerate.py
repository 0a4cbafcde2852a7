"""Handle degenerate boundaries, where the noise vanishes like a square root, as in a CIR process.

There the flow along the noise is not unique, and the splitting is biased however short its steps.
So near such a boundary the state takes Andersen's quadratic-exponential step instead. That step
stays on the correct side of the boundary, and matches the mean and the variance of the noise.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats
from .._batching import map_rows
from .._problem.model import Model
from .._problem.sets import Box, Discrete
from .region import Interval, Region

# A state is near the boundary if the step's variance exceeds this fraction of the squared distance.
# At that ratio, the flow of a square root reaches the boundary at 5 standard deviations.
NEAR = 4 / 5**2
_LINES, _PLACES = 16, 256


class DegenerateBoundary(NamedTuple):
    axis: int
    inward: int  # 1 if the process stays above the boundary, and -1 if below.
    place: float


def roots_of(
    model: Model, region: Region, states: Box, actions: Box | Discrete, horizon: float
) -> tuple[DegenerateBoundary, ...]:
    """Find the degenerate boundaries, one at most on each side of each axis.

    Such a boundary lies where the variance first vanishes, provided that the variance falls more
    slowly than the squared distance to that place.
    """
    rng, roots = np.random.default_rng(0), []
    t = floats(rng.random(_LINES) * (horizon if horizon < np.inf else 0))
    s, a = floats(states._draw(rng, _LINES)), floats(actions._draw(rng, _LINES))

    def variance(i: int, places: np.ndarray) -> np.ndarray:
        times, points, each_action = (np.concatenate([x] * len(places)) for x in (t, s, a))
        points[:, i] = np.repeat(places, _LINES)
        sigma = map_rows(
            Partial(_row, model.diffusion, np.array(i)), times, points, each_action
        ).astype(float)
        return (np.nan_to_num(sigma, posinf=1e38, neginf=1e38) ** 2).reshape(len(places), -1).sum(1)

    for i in sorted({i for part in model.noise_parts for i in {*part.moves} & {*part.reads}}):
        interval, width = region.intervals[i], (states.high - states.low)[i]
        for inward, end in ((1, interval.low), (-1, interval.high)):
            face = (states.low if inward > 0 else states.high)[i]
            distances = np.append(np.linspace(-0.5, 0, 32), np.geomspace(1e-3, 1e3, _PLACES - 32))
            place = _first_dip(functools.partial(variance, i), face - inward * width * distances)
            if place is None or "periodic" in interval.faces:
                continue
            for exact in (0.0, face, *([] if end is None else [float(end)])):
                place = exact if abs(place - exact) < 1e-5 * width else place
            near, far = variance(i, place + inward * width * np.array([1e-4, 1e-2]))
            is_reached = end is None or inward * (place - float(end)) >= 0
            # The variance must grow as the distance to a power between 0.2 and 1.8.
            if is_reached and 100**0.2 * near < far < 100**1.8 * near:
                roots.append(DegenerateBoundary(i, inward, float(floats(place))))
    return tuple(roots)


def _row(diffusion: Callable[..., Array], i: Array, *point: Array) -> Array:
    return diffusion(*point)[i]


def _first_dip(f: Callable[[np.ndarray], np.ndarray], places: np.ndarray) -> float | None:
    """Locate the first local minimum of `f` that is under half of an earlier value."""
    y = f(places)
    (dips,) = np.nonzero((y[1:] >= y[:-1]) & (y[:-1] < np.maximum.accumulate(y)[:-1] / 2))
    if not dips.size:
        return None
    k = dips[0]
    for _ in range(4):
        places = np.linspace(places[max(k - 1, 0)], places[min(k + 1, _PLACES - 1)], _PLACES)
        k = f(places).argmin()
    return float(places[k])


def unreflected(region: Region, roots: tuple[DegenerateBoundary, ...]) -> Region:
    """Make each degenerate reflecting boundary clip the state, as mirroring would add a drift."""
    intervals = list(region.intervals)
    for axis, inward, place in roots:
        old, side = intervals[axis], int(inward < 0)
        if old.faces[side] == "reflect" and (old.low, old.high)[side] == floats(place):
            faces = (old.faces[0], "open") if side else ("open", old.faces[1])
            intervals[axis] = Interval(old.low, old.high, faces)
    return Region(tuple(intervals))


def quadratic_exponential(ratio: Array, normal: Array) -> Array:
    """Map a standard normal, monotonically, to a variable >= 0 of mean 1 and variance `ratio`."""
    low, high = jnp.clip(ratio, NEAR, 1.5), jnp.maximum(ratio, 1.5)
    shift = 2 / low - 1 + jnp.sqrt(2 / low * (2 / low - 1))
    quadratic = (jnp.sqrt(shift) + normal) ** 2 / (1 + shift)
    exponential = (1 + high) / 2 * jnp.maximum(-jnp.log((1 + high) / 2) - log_ndtr(-normal), 0)
    return jnp.where(ratio <= 1.5, quadratic, exponential)

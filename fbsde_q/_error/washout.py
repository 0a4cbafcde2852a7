"""The error of the splitting that doubling the sub-steps cannot show, as the noise washes it out.

A sub-step reads the reward, the drift and the discount after half of its noise, which is the
midpoint rule in time. Noise erases a wave of wavenumber k at the rate kappa = (sigma k)^2 / 2. If
that is fast, neither a sub-step nor its half sees the wave, though it is worth 1 / kappa.
"""

import numpy as np
from jaxtyping import Float
from scipy import fft, special

from .._problem.sampler import Columns, Sampler
from .interpolation import SMOOTH_MARGIN
from .substeps import IF_ROUGH
from .truncation import Extent

# A line has so many points, and goes so many deviations of a sub-step's noise to each side.
_POINTS, _DEVIATIONS = 1024, 6


def washed_out(
    sampler: Sampler,
    centres: Columns,
    weights: Float[np.ndarray, " entries"],
    extent: Extent,
    length: float,
) -> float:
    """Estimate that error on a line along the noise through each of the `centres`.

    A sub-step has this `length`, and a unit of each entry of the functions adds its weight to the
    reward. With the noise frozen, a cosine transform gives both the midpoint rule's error and what
    doubling shows of it.
    """
    z, dz = np.linspace(-_DEVIATIONS, _DEVIATIONS, _POINTS, retstep=True)
    values, is_in_box = _on_lines(sampler, centres, extent, length**0.5 * z)
    waves = fft.dct(values[weights > 0])
    decay = (np.pi * np.arange(_POINTS) / (_POINTS * dz)) ** 2 / 2  # kappa times the length.
    once, twice = np.exp(-decay / 2), (np.exp(-decay / 4) + np.exp(-3 * decay / 4)) / 2
    is_start = is_in_box & (abs(z) < _DEVIATIONS / 2)  # The transform puts kinks at the ends.
    error, change = (
        abs(fft.idct(waves * (once - x))).max(axis=-1, where=is_start, initial=0)
        for x in (special.exprel(-decay), twice)
    )
    unseen = (SMOOTH_MARGIN * error - IF_ROUGH * change).clip(min=0)
    return length * float((weights[weights > 0] @ unseen).max())


def _on_lines(
    sampler: Sampler, centres: Columns, extent: Extent, increments: np.ndarray
) -> tuple[Float[np.ndarray, "entries lines points"], np.ndarray]:
    """Evaluate the functions after those `increments` of the noise. Mark the points in the box."""
    box, states, sigma = sampler.problem.states, slice(1, 1 + sampler.n), sampler(centres).diffusion
    # Along one of these ways, a wave fades about as fast as it does under all the noises together.
    ways = np.random.default_rng(0).normal(size=sigma.shape[1:])
    ways /= np.sqrt((ways**2).mean(axis=0))
    points = np.repeat(centres[..., None], len(increments), axis=2).astype(float)
    s = (points[states] + (sigma * ways).sum(axis=1)[..., None] * increments).T
    wraps = np.array(["periodic" in faces for faces in box.boundary])
    s = np.where(wraps, box.low + (s - box.low) % (box.high - box.low), s)
    points[states] = s.clip(*extent).T
    values = sampler(points.reshape(len(points), -1)).rows.reshape(-1, *points.shape[1:])
    is_in_box = ((box.low <= s) & (s <= box.high)).all(axis=-1).T
    # A frozen noise may go to a pole that the true one avoids, so the values are capped.
    size = 2 * abs(np.nan_to_num(values)).max(axis=-1, where=is_in_box, initial=0, keepdims=True)
    return np.nan_to_num(values).astype(float).clip(-size, size), is_in_box

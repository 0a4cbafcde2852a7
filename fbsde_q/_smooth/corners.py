"""States past the corners of the box, where the noise takes several states outward at once.

Few pilot paths both start in a corner and leave it along its diagonal, and in many states none do.
"""

import dataclasses
import math

import numpy as np

from .._error.truncation import Truncation
from .._problem.sampler import BATCH, Sampler

_COUNT = 2 * BATCH


def with_corners(truncation: Truncation, sampler: Sampler) -> Truncation:
    """Add visits past the corners of the box.

    Each visit follows one fixed direction of the noise, from the boundaries that it points to.
    """
    if truncation.visits is None or not sampler.model.noise_parts:
        return truncation
    rng, points = np.random.default_rng(0), sampler.draw(_COUNT)
    sigma, horizon = sampler(points).diffusion.astype(float), sampler.problem.horizon
    # A direction may combine all the sources of noise, or only a few.
    push = rng.normal(size=sigma.shape[1:]) * (
        rng.random(sigma.shape[1:]) < 1.5 * rng.random(_COUNT)
    )
    sizes = np.linalg.norm(sigma, axis=1) * np.linalg.norm(push, axis=0)
    cosines = np.einsum("ndp,dp->np", sigma, push) / np.where(sizes > 0, sizes, 1)
    z, s = truncation.levels[-2] * rng.random(_COUNT), points[1 : 1 + sampler.n].astype(float)
    age = np.minimum(2 * rng.random(_COUNT), 1) if horizon < math.inf else 1
    for i, cosine in enumerate(cosines):
        for side, is_pushed in enumerate((cosine < 0, cosine > 0)):
            reach = truncation.farthest[:, side, i]
            gone = np.interp(z * abs(cosine), truncation.levels, reach - reach[0]) * age**0.5
            s[i] = np.where(is_pushed, truncation.box[side, i] + gone, s[i])
    earliest = age * horizon if horizon < math.inf else 0 * z
    rows = np.column_stack([earliest * (1 - 1e-6), np.exp(-(z**2) / 2), s.T])
    rows = rows[np.count_nonzero(cosines, axis=0) > 1]
    return dataclasses.replace(truncation, visits=np.vstack([truncation.visits, rows]))

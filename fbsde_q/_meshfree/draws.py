"""Normal draws for the steps of paths: independent, or by randomised quasi-Monte Carlo."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import spatial, special
from scipy.stats import qmc

from .._arrays import floats
from .._problem.model import Model
from .._sde.path_step import normals_needed

_BITS = 30
# With more Brownian increments in a step, a short run of Sobol points is no better than chance.
_MOST_EVEN = 8

Normals = Float[np.ndarray, "count substeps normals"]


def normals(model: Model, rng: np.random.Generator, count: int, substeps: int) -> Normals:
    return rng.standard_normal((count, substeps, normals_needed(model)), jnp.result_type(float))


def is_even(model: Model, substeps: int) -> bool:
    return 0 < substeps * model.noises <= _MOST_EVEN


def in_runs(
    model: Model, rng: np.random.Generator, runs: int, length: int, substeps: int
) -> Normals:
    """Independent runs. The Brownian increments of each are Sobol points with a digital shift."""
    found = normals(model, rng, runs * length, substeps)
    if is_even(model, substeps):
        points = _sobol(substeps * model.noises, (length - 1).bit_length())[:length]
        shifted = points ^ rng.integers(2**_BITS, size=(runs, 1, points.shape[1]))
        even = special.ndtri((shifted + 0.5) / 2**_BITS)
        found[..., : model.noises] = floats(even).reshape(len(found), substeps, -1)
    return found


def among_neighbours(
    model: Model, rng: np.random.Generator, x: np.ndarray, substeps: int
) -> Normals:
    """For the rows of `x`, so that the draws of nearby rows are spread evenly (array-RQMC)."""
    found = in_runs(model, rng, 1, len(x), substeps)
    if is_even(model, substeps):
        spread = x.std(axis=0, dtype=float)
        found[spatial.KDTree(x / np.where(spread, spread, 1), 2).indices] = found.copy()
    return found


@functools.lru_cache(8)
def _sobol(dimension: int, power: int) -> np.ndarray:
    points = qmc.Sobol(dimension, bits=_BITS, seed=0).random_base2(power)
    return (points * 2**_BITS).astype(np.int64)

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
# With more Brownian increments per step, a short Sobol sequence is no better than random draws.
_MOST_EVEN = 8

Normals = Float[np.ndarray, "count substeps normals"]


def normals(model: Model, rng: np.random.Generator, count: int, substeps: int) -> Normals:
    return rng.standard_normal((count, substeps, normals_needed(model)), jnp.result_type(float))


def is_even(model: Model, substeps: int) -> bool:
    """Return whether a step has few enough Brownian increments for quasi-Monte Carlo."""
    return 0 < substeps * model.noises <= _MOST_EVEN


def in_runs(
    model: Model, rng: np.random.Generator, runs: int, length: int, substeps: int
) -> Normals:
    """Draw normals for `runs` independent runs of `length` paths each.

    If `is_even`, the Brownian increments of a run are Sobol points with a random digital shift.
    """
    draws = normals(model, rng, runs * length, substeps)
    if is_even(model, substeps):
        points = _sobol(substeps * model.noises, (length - 1).bit_length())[:length]
        shifted = points ^ rng.integers(2**_BITS, size=(runs, 1, points.shape[1]))
        even = special.ndtri((shifted + 0.5) / 2**_BITS)
        draws[..., : model.noises] = floats(even).reshape(len(draws), substeps, -1)
    return draws


def among_neighbours(
    model: Model, rng: np.random.Generator, x: np.ndarray, substeps: int
) -> Normals:
    """Draw normals for the rows of `x`, spread evenly among nearby rows (array-RQMC)."""
    draws = in_runs(model, rng, 1, len(x), substeps)
    if is_even(model, substeps):
        spread = x.std(axis=0, dtype=float)
        draws[spatial.KDTree(x / np.where(spread, spread, 1), 2).indices] = draws.copy()
    return draws


@functools.lru_cache(8)
def _sobol(dimension: int, power: int) -> np.ndarray:
    points = qmc.Sobol(dimension, bits=_BITS, seed=0).random_base2(power)
    return (points * 2**_BITS).astype(np.int64)

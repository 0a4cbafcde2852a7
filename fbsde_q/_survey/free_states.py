"""Search for states and actions at which going on costs nothing, between the nodes of any grid."""

import functools

import numpy as np
from jaxtyping import Float
from scipy import optimize

from .._problem.product import Product
from .._problem.sampler import BATCH, Columns, Sampler
from .._problem.sets import Box

# A share of the mean gross reward that is worth a closer search, and one that may be rounding.
_LOW, _ZERO = 0.1, 1e-6
_POPULATION, _GENERATIONS = 128, 200
REACH = 4  # How far past an open face the search goes, in widths of the box.


def free_states(sampler: Sampler) -> Float[np.ndarray, "count n"] | None:
    """List some states with small running rewards, if the first of them has none.

    Nor may it have a discount, or noise in all directions, which would carry the process away.
    """
    box, means = sampler.problem.states, None
    past = [box.low, box.high] + REACH * (box.high - box.low) * np.array([[-1], [1]])
    unit = np.random.default_rng(0).random((sampler.n + sampler.problem.actions.dim, BATCH))
    for states in [box, box._padded(*past)][: 1 + np.isinf(box._bounds).any()]:
        obstacles = functools.partial(_obstacles, sampler, states)
        # The least variance is measured against the largest.
        means = np.nanmean(abs(obstacles(unit)), axis=1)[[0, 1, 3]] if means is None else means
        if (found := _zero_of(obstacles, means, unit)) is not None:
            return _points(sampler, states, found)[1 : 1 + sampler.n].T
    return None


def _zero_of(
    obstacles: functools.partial, means: np.ndarray, unit: np.ndarray
) -> np.ndarray | None:
    """Return a point of the unit cube with no obstacle, and then the best of the `unit` points."""

    def height(unit: np.ndarray) -> np.ndarray:
        shares = abs(obstacles(unit)[:3]) / np.where(means > 0, means, 1)[:, None]
        return np.nan_to_num(shares.sum(axis=0), nan=BATCH).clip(max=BATCH)

    lowest = unit[:, height(unit).argsort()[:_POPULATION]]
    if height(lowest)[0] > _LOW:
        return None
    limits = {"maxiter": _GENERATIONS, "atol": _ZERO / 100, "polish": False, "seed": 0}
    best = optimize.differential_evolution(
        height, [(0, 1)] * len(unit), init=lowest.T, vectorized=True, updating="deferred", **limits
    )
    return np.column_stack([best.x, lowest]) if best.fun <= _ZERO else None


@np.errstate(all="ignore")
def _obstacles(sampler: Sampler, states: Box, unit: np.ndarray) -> Float[np.ndarray, "4 count"]:
    """Return the gross reward, the discount, and the covariance's least and largest eigenvalues."""
    x = sampler(points := _points(sampler, states, unit))
    is_open = x.finite & (x.domain > 0).all(axis=0) & sampler.is_feasible(points)
    sigma = np.where(is_open, x.diffusion, 0).astype(float)[list(states._moving) or [0]]
    variances = np.linalg.eigvalsh(np.einsum("ikp,jkp->pij", sigma, sigma))
    rows = [x.gross_reward, x.discount.sum(axis=0), *variances.T[[0, -1]]]
    return np.where(is_open, rows, np.nan)


def _points(sampler: Sampler, states: Box, unit: np.ndarray) -> Columns:
    actions, n = sampler.problem.actions, sampler.n
    actions = actions if isinstance(actions, Box) else Product([actions], "a")
    return np.vstack([0 * unit[0], states._at(unit[:n].T).T, actions._at(unit[n:].T).T])

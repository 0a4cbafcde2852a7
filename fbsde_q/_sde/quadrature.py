"""Quadrature rules for E f(X), with X standard normal."""

import functools
import math

import numpy as np
from numpy.polynomial import hermite_e
from scipy.special import ndtri

# Up to this many nodes, Gauss-Hermite is the better rule even across a kink.
LARGEST_GAUSS_RULE = 7
LARGEST_RULE = 4097


@functools.cache
def normal_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes, and positive weights that sum to 1. With 3 or more, five moments are exact.

    Small rules are Gauss-Hermite, whose error across a kink falls only as 1 / size. Larger rules
    are midpoint rules in the quantiles of a normal twice as wide, whose error falls as 1 / size^2.
    Their nodes are unevenly spaced, so the errors of successive stages do not reinforce each other.
    """
    if size <= LARGEST_GAUSS_RULE:
        nodes, weights = hermite_e.hermegauss(size)
        return nodes, weights / weights.sum()
    nodes = 2 * ndtri((np.arange(size) + 0.5) / size)
    weights = np.exp(-3 / 8 * nodes**2)
    # Tilt the weights by a polynomial, so that the moments up to the seventh are exact.
    powers = nodes ** np.arange(0, 8, 2)[:, None]
    tilt = np.linalg.solve((powers * weights) @ powers.T, [1.0, 1.0, 3.0, 15.0])
    return nodes, weights * (tilt @ powers)


def grown_rule(size: int, excess: float) -> int:
    """Choose the size of a quadrature rule whose error is smaller by the factor `excess`."""
    if excess <= 1:
        return size
    grown = min(math.ceil(size * min(1.2 * excess**0.5, 8)) | 1, LARGEST_RULE)
    # On a smooth V the small Gauss rules converge much faster than that.
    return min(grown, size + 2) if size < LARGEST_GAUSS_RULE else grown

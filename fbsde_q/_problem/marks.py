"""The distribution of a jump's mark, as a quadrature rule.

A continuous distribution is sampled at its quantiles Phi(u), for evenly spaced u, with the normal
density as the weight. This is the trapezoidal rule in u, so it converges geometrically on a smooth
integrand and at order 2 across a kink. Every second node gives the next coarser rule.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float
from scipy import stats
from scipy.special import ndtr

from .._arrays import AnyArray, Record, is_traced
from .errors import ProblemError
from .sets import finite

# The largest |u|. The tails beyond it have a probability of 1e-15.
_FARTHEST = 8
FEW_CELLS, MOST_CELLS = 16, 2**11
_MOST_VALUES, _TAIL = 4096, 1e-12
_SUM_SLACK = 1e-5
_BLOCK = 16  # The quantiles asked of SciPy at a time. One failure loses them all.


class Marks(Record):
    values: Float[AnyArray, "count ..."]
    weights: Float[AnyArray, " count"]
    is_continuous: bool = eqx.field(static=True)

    @staticmethod
    def of(given: Any) -> "Marks":
        law = getattr(given, "dist", None)
        if isinstance(law, stats.rv_continuous | stats.rv_discrete):
            _check_single(given)
        if isinstance(law, stats.rv_continuous):
            u = np.linspace(-_FARTHEST, _FARTHEST, MOST_CELLS + 1)
            below = _quantiles(given.ppf, ndtr(u[u < 0][::-1]))[::-1]
            values = np.append(below, _quantiles(given.isf, ndtr(-u[u >= 0])))
            if not np.isfinite(values[abs(u) < 5]).all():
                raise ProblemError(
                    f"SciPy finds no finite quantiles for marks. Check {law.name}'s parameters, or "
                    "give (values, probabilities)."
                )
            # SciPy fails on the extreme quantiles of some laws. The last finite one replaces them.
            known = np.isfinite(values)
            weights = np.exp(-(u**2) / 2)
            return Marks(np.interp(u, u[known], values[known]), weights / weights.sum(), True)
        if isinstance(law, stats.rv_discrete):
            return _listed(*_support(given))
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise ProblemError(
                "marks must be a frozen scipy.stats law of one variable, such as "
                f"scipy.stats.norm(0, 1), or (values, probabilities); got {given!r}."
            )
        return _listed(*given)

    def thinned(self, cells: int) -> "Marks":
        """Coarsen a continuous rule to `cells` cells, which must divide its present number.

        A discrete distribution is returned unchanged.
        """
        if not self.is_continuous:
            return self
        kept = slice(None, None, max((len(self.values) - 1) // cells, 1))
        return Marks(self.values[kept], self.weights[kept] / self.weights[kept].sum(), True)

    @property
    def few(self) -> "Marks":
        """A few marks that span the range, for uses that need only the rough distribution."""
        if self.is_continuous or len(self.values) <= FEW_CELLS + 1:
            return self.thinned(FEW_CELLS)
        picked = np.linspace(0, len(self.values) - 1, FEW_CELLS + 1).round().astype(int)
        nearest = abs(np.arange(len(self.values)) - picked[:, None]).argmin(axis=0)
        weights = ((nearest == np.arange(len(picked))[:, None]) * self.weights).sum(axis=1)
        return Marks(self.values[picked], weights, False)

    def drawn(self, chance: Array, weights: Array) -> Array:
        """Return the mark at the quantile `chance`. Discrete marks are weighted by `weights`."""
        if self.is_continuous:
            u = jnp.linspace(-_FARTHEST, _FARTHEST, len(self.values))
            return jnp.interp(ndtri(chance), u, self.values)
        total = jnp.cumsum(weights)
        k = jnp.searchsorted(total, chance * total[-1], method="compare_all")
        return jnp.asarray(self.values)[k.clip(max=len(total) - 1)]


NO_MARKS = Marks(np.zeros(1), np.ones(1), False)


def _check_single(law: Any) -> None:
    """Raise unless the parameters of a frozen law are numbers that describe one distribution."""
    try:
        with np.errstate(all="ignore"):
            count = np.size(law.support()[0])
    except (TypeError, ValueError) as error:
        raise ProblemError(f"marks has parameters that SciPy cannot use. {error}") from error
    if count != 1:
        raise ProblemError(
            f"marks must be one law of one variable, but the parameters of {law.dist.name} "
            f"describe {count} laws. For vectors, give (values, probabilities)."
        )


def _quantiles(inverse: Callable[[np.ndarray], np.ndarray], chances: np.ndarray) -> np.ndarray:
    """Evaluate quantiles from the median outwards. From SciPy's first failure on, they are NaN."""
    quantiles = np.full(len(chances), np.nan)
    # Where SciPy has no formula it finds the root of a quadrature, which can raise in a tail.
    with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, RuntimeError, ValueError):
        for k in range(0, len(chances), _BLOCK):
            quantiles[k : k + _BLOCK] = inverse(chances[k : k + _BLOCK])
    return quantiles


def _support(given: Any) -> tuple[np.ndarray, np.ndarray]:
    """List the likely values of a frozen discrete law, and their probabilities."""
    # SciPy subtracts `loc` and compares with whole numbers, which rounding defeats.
    count, keywords = given.dist.numargs, dict(given.kwds)
    shift = np.ravel(given.args[count:] or keywords.pop("loc", 0))[0]
    law = given.dist(*given.args[:count], **keywords)
    if hasattr(law.dist, "xk"):  # The law was built from a list of values.
        return law.dist.xk + shift, law.dist.pk
    low, high = np.append(law.ppf(_TAIL), law.isf(_TAIL))
    if not high - low < _MOST_VALUES:
        raise ProblemError(
            f"marks must have valid parameters, and at most {_MOST_VALUES} likely values. For "
            "more, use a continuous law."
        )
    values = np.arange(low, high + 1)
    return values + shift, np.ravel(law.pmf(values))


def _listed(values: Any, chances: Any) -> Marks:
    values, chances = (
        jnp.asarray(x, float) if is_traced(x) else finite("marks", x) for x in (values, chances)
    )
    if chances.ndim != 1 or values.ndim > 2 or values.shape[:1] != chances.shape:
        raise ProblemError(
            "marks must be (values, probabilities), with a number or a vector for each "
            f"probability; got shapes {values.shape} and {chances.shape}."
        )
    if not is_traced(chances) and (
        chances.min(initial=0) < 0 or abs(chances.sum() - 1) > _SUM_SLACK
    ):
        raise ProblemError(
            f"The probabilities of marks must be 0 or more, and sum to 1; got a sum of "
            f"{chances.sum():.6g}, and a least of {chances.min(initial=np.inf):.6g}."
        )
    if len(chances) > _MOST_VALUES:
        raise ProblemError(f"marks has {len(chances)} values, and the limit is {_MOST_VALUES}.")
    order = values.reshape(len(values), -1)[:, 0].argsort()
    return Marks(values[order], chances[order] / chances.sum(), False)

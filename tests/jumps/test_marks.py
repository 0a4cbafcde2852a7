"""The quadrature rule of a law from SciPy has that law's mean and variance."""

import numpy as np
import pytest
from scipy import special, stats

from fbsde_q._problem.marks import Marks


class Fragile(type(stats.norm)):
    """A normal law whose quantiles raise in the far tails, as SciPy's root finding can."""

    def _ppf(self, chance):
        if np.any(abs(chance - 0.5) > 0.5 - 1e-11):
            raise ValueError("The function value is NaN.")
        return special.ndtri(chance)

    def _isf(self, chance):
        return -self._ppf(chance)


LAWS = {
    "fragile": Fragile()(1, 2),
    "norminvgauss": stats.norminvgauss(2, 0.5),
    "shifted": stats.poisson(3, loc=0.1),
    "shifted by position": stats.binom(40, 0.3, -0.7),
    "by keywords": stats.nbinom(n=3, p=0.4, loc=1 / 3),
    "listed": stats.rv_discrete(values=([-1, 0.5], [0.25, 0.75]))(loc=0.1),
    "lists of one": stats.poisson([3], loc=[0.1]),
}


@pytest.mark.parametrize("name", LAWS)
def test_its_moments(name):
    marks = Marks.of(LAWS[name])
    mean = marks.weights @ marks.values
    found = mean, marks.weights @ (marks.values - mean) ** 2
    np.testing.assert_allclose(found, np.ravel(LAWS[name].stats()), rtol=1e-7)

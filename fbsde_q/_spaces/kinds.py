"""The choices of `solve(representation=)`."""

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from .._problem.errors import ProblemError, names_its_keywords, not_one_of, whole_number
from .._problem.sets import finite

DEGREES = {"cubic": 3, "linear": 1}


class Representation(eqx.Module):
    """A way to represent a function of the state."""


class Grid(Representation):
    """A tensor grid, whose nodes the solver chooses. For up to about four states, and any problem.

    Args:
        decoder: `"cubic"` is of order 4. `"linear"` (multilinear) is of order 2 and needs far more
            nodes, but is monotone: the operator on the grid contracts exactly as in Lemma 3.1 of
            the paper.
    """

    decoder: str = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, decoder: str = "cubic") -> None:
        if decoder not in DEGREES:
            raise ProblemError(not_one_of("decoder", decoder, DEGREES))
        self.decoder = decoder


class Chebyshev(Representation):
    """Chebyshev polynomials, with Fourier modes on periodic axes. For smooth problems only.

    The error then falls geometrically with the degree. Products of polynomials that the value
    function does not need are left out, as in Smolyak's rule.
    """


class SparseGrid(Representation):
    """A locally adaptive hierarchical basis. For smooth problems of up to about six states.

    Args:
        degree: the degree of the piecewise polynomials, from 2 to 7. The order is `degree + 1`.
    """

    degree: int = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, degree: int = 5) -> None:
        self.degree = whole_number("degree", degree, 2, 7)


class TensorTrain(Representation):
    """A low-rank tensor train of splines. For smooth problems of up to about twenty states.

    Its cost grows with a power of the number of states. The ranks stay lowest if coupled states
    are next to each other in `s`.

    Args:
        max_rank: the largest rank allowed. The solve ends as soon as a rank exceeds it or, on the
            first coarse nodes, exceeds both 25 and `max_rank / 2`. The time grows as the fourth
            power of the rank.
    """

    max_rank: int = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, max_rank: int = 50) -> None:
        self.max_rank = whole_number("max_rank", max_rank, 1, 1024)


class MeshFree(Representation):
    """Least-squares Monte Carlo with small networks. For any number of states.

    The networks are fitted backward in time, on paths from one state. eps then applies only to the
    value at that state at time 0.

    Args:
        start: the state at which the paths start. It must lie in the box.
    """

    start: tuple[float, ...] = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, start: ArrayLike) -> None:
        self.start = tuple(np.ravel(finite("start", start)).tolist())

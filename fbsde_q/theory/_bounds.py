"""The formulas of Appendices A and C and of section 5.1."""

import itertools
import math
import sys

import numpy as np
from numpy.typing import ArrayLike

from .._problem.errors import ProblemError, number, whole_number
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from ._constants import Constants, check_diffusion


def contraction(problem: Problem) -> float:
    """exp(-lambda delta), the factor by which B contracts (Lemma 3.1)."""
    return math.exp(-_rate(problem) * _delta(problem))


def value_bound(problem: Problem, constants: Constants) -> float:
    """M_Q, a bound on Q* and on every iterate. Appendix A's is for t = 0; M_g is that for t = T."""
    rate, horizon = _rate(problem), problem.horizon
    at_start = constants.bound_r * _annuity(rate, horizon)
    return max(at_start + constants.bound_g * math.exp(-rate * horizon), constants.bound_g)


def depth(problem: Problem, eps: float, value_bound: float) -> int:
    """L, for a truncation error under eps / 2: Appendix C's, or T / delta if that is smaller."""
    ratio = 2 * number("value_bound", value_bound, zero_ok=True) / number("eps", eps)
    rate = _rate(problem) * _delta(problem)
    steps = _steps(problem) if problem.horizon < math.inf else sys.maxsize
    if ratio <= 1:
        return 1
    if math.log(ratio) >= rate * steps:
        return steps
    return min(steps, math.ceil(math.log(ratio) / rate) + 1)


def layer_budget(problem: Problem, eps: float, depth: int | None = None) -> float:
    """eps_1, the error that each of `depth` layers may make for eps / 2 in all (Appendix C)."""
    if depth is None:
        depth = _steps(problem) if problem.horizon < math.inf else sys.maxsize
    layers, rate = whole_number("depth", depth, 1), _rate(problem) * _delta(problem)
    return number("eps", eps) / 2 * _annuity(rate, 1) / _annuity(rate, layers)


def accumulated_error(problem: Problem, defects: ArrayLike) -> np.ndarray:
    """The bound on e_1, e_2, ... from e_(l+1) <= exp(-lambda delta) e_l + `defects[l]`."""
    return _recursion(np.ravel(defects).tolist(), contraction(problem))[1:]


def lipschitz_recursion(problem: Problem, constants: Constants) -> tuple[float, float]:
    """K_A and K_B of Appendix A: if Q is L-Lipschitz, then B Q is (K_A + K_B L)-Lipschitz.

    The paper leaves K_A and C_S unspecified. These come from Gronwall's inequality, and hold
    between points at one time. In t there is no such constant if g has a kink and there is noise.
    """
    c, step = constants, min(_delta(problem), problem.horizon)
    with np.errstate(over="ignore"):
        # With u = |s - s'| + |a - a'|, the mean of u^2 grows at a rate of at most twice this.
        stability = float(np.exp((c.lipschitz_h + c.lipschitz_sigma**2 / 2) * step))
    k_a = stability * (c.lipschitz_r * _annuity(_rate(problem), step) + c.lipschitz_g)
    return k_a, contraction(problem) * (1 + stability)


def lipschitz_iterates(problem: Problem, constants: Constants) -> np.ndarray:
    """Bounds for the iterates 0 to T / delta from Q = 0. The last is L_unif-Lip of Lemma 3.1."""
    k_a, k_b = lipschitz_recursion(problem, constants)
    return _recursion([k_a] * _steps(problem), k_b)


def lipschitz_layers(problem: Problem, constants: Constants, output_lipschitz: float) -> np.ndarray:
    """Lipschitz bounds for the layers of a network, given its L_F* (step 3 of Appendix C)."""
    k_a, k_b = lipschitz_recursion(problem, constants)
    own = number("output_lipschitz", output_lipschitz, zero_ok=True)
    return _recursion([2 * k_a + own] * _steps(problem), 2 * k_b + 1)


def output_lipschitz(nodes: int, output_bound: float, basis_lipschitz: float) -> float:
    """L_F* = M B_y L_phi of Remark 4.2. For multilinear decoding, L_phi is 1 / the least cell."""
    bound = number("output_bound", output_bound, zero_ok=True)
    return whole_number("nodes", nodes, 1) * bound * number("basis_lipschitz", basis_lipschitz)


def grid_size(problem: Problem, eps: float, smoothness: float = 1, constant: float = 1) -> float:
    """M = (C_1 / eps)^(d_Q / s) of section 5.1, with d_Q = 1 + n + m."""
    dimension = 1 + problem.states.dim + problem.actions.dim
    ratio = np.float64(number("constant", constant) / number("eps", eps))
    with np.errstate(over="ignore"):
        return float(ratio ** (dimension / number("smoothness", smoothness)))


def _rate(problem: Problem) -> float:
    check_diffusion(problem)
    if callable(problem.discount) or (problem.horizon == math.inf and problem.discount == 0):
        raise ProblemError("The paper's bounds need a constant discount, above 0 if horizon=inf.")
    return float(problem.discount)


def _delta(problem: Problem) -> float:
    if problem.delta is None:
        raise ProblemError(
            "The paper's bounds do not support delta=None: they are for piecewise-constant control."
        )
    return problem.delta


def _steps(problem: Problem) -> int:
    if problem.horizon == math.inf:
        raise ProblemError("This bound does not support horizon=inf: it lists every layer.")
    return Schedule.of(problem.horizon, _delta(problem)).steps


def _annuity(rate: float, time: float) -> float:
    return -math.expm1(-rate * time) / rate if rate else time


def _recursion(additions: list[float], factor: float) -> np.ndarray:
    return np.array([*itertools.accumulate(additions, lambda x, y: factor * x + y, initial=0.0)])

"""An infinite horizon: the fixed point V = max_a (r_a + P_a V), by Howard's policy iteration.

Value iteration gains one digit in 2.3 / (lambda delta) steps. Here each round fixes the greedy
policy and solves (I - P_a) V = r_a by GMRES, which needs nothing but Bellman steps. The GMRES is
SciPy's on the host, and JAX's under a transformation.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import linalg

from .._arrays import AnyArray, cond, floats, rounding, while_loop
from .._devices import fetch
from .scheme import Mesh
from .surrogate import Surrogate

Value = Float[AnyArray, "*grid"]
Map = Callable[[Any], Any]
# Maps V to the size of its Bellman residual, in tolerances, and to a function that takes a damping
# and evaluates the greedy policy.
Improve = Callable[[Any], tuple[Any, Map]]

_MOST_ROUNDS = 40
# Rounds in a row that may fail to halve a residual that is down to rounding.
_PATIENCE = 2
# How far GMRES cuts the residual in a round. The next policy would undo a finer answer.
_REDUCTION = 0.02
# GMRES keeps at most this many vectors, and fewer if they would exceed this many numbers.
_MOST_VECTORS, _MOST_NUMBERS = 150, 2 * 10**7
_RESTARTS = 4
_LEAST_DAMPING = 1e-7
# Under a transformation, V is NaN if its relative residual stays above this.
_UNSETTLED = 1e-2


class Greedy(NamedTuple):
    """The result of a Bellman step from some V, and the same step with its policy held fixed."""

    value: np.ndarray
    follow: Map


class _Round(NamedTuple):
    value: Any
    number: Any
    size: Any
    least: Any  # The smallest residual so far.
    idle: Any
    goes_on: Any


def policy_iteration(
    improve: Improve, start: Any, first_round: Any = 0, most_rounds: Any = _MOST_ROUNDS
) -> tuple[Any, Any]:
    """Solve the Bellman equation by Howard's algorithm. Return V and the size of its residual.

    This is Newton's method on that equation. It ends when the residual is within twice the
    tolerance, or has stalled within 100 times the tolerance. The early rounds are damped by an
    extra discount, as their policy may never end the process.
    """

    def step(last: _Round) -> _Round:
        size, evaluate = improve(last.value)
        idle = (last.idle + 1) * ((last.least / 2 < size) & (size < 100))
        goes_on = (size > 2) & (idle < _PATIENCE) & (last.number < most_rounds)
        damping = 0.03 * 0.25**last.number + _LEAST_DAMPING
        value = cond(goes_on, lambda: evaluate(damping), lambda: last.value)
        return _Round(value, last.number + 1, size, size.clip(max=last.least), idle, goes_on)

    first = _Round(start, first_round, floats(math.inf), floats(math.inf), 0, True)
    last = while_loop(lambda x: x.goes_on, step, first)
    return last.value, last.size


def stationary_value(
    greedy: Callable[[np.ndarray], Greedy], mesh: Mesh, guess: Value | None, tolerance: float
) -> np.ndarray:
    """Find the fixed point V of the Bellman step, to a relative residual of `tolerance`."""

    def improve(v: np.ndarray) -> tuple[Any, Map]:
        value, follow = greedy(v)
        residual = value - v

        def evaluate(damping: float) -> Value:
            # A V that is still 0 in the box, far from any reward, must not have all the weight.
            least = rounding() ** 0.5 * abs(residual).max()
            weights = 1 / (fetch(_scale(mesh, abs(v) + abs(residual))) + least)
            transition = linear_part(follow, v)
            chain = Surrogate.of(transition, mesh, damping)
            return v + policy_evaluation(transition, residual, weights, chain, _REDUCTION)[0]

        return (abs(residual) / fetch(_scale(mesh, v))).max() / max(rounding(), tolerance), evaluate

    if guess is None:
        return policy_iteration(improve, floats(np.zeros(mesh.shape)))[0]
    return policy_iteration(improve, guess, first_round=2)[0]


def linear_part(affine: Map, like: Value) -> Map:
    """Return the linear map w -> P w, given the affine map w -> r + P w."""
    offset = fetch(affine(np.zeros_like(like)))
    # Scale w far above the offset, so that subtracting the offset loses no digits.
    large = 100 * float(abs(offset).max()) or 1.0

    def linear(w: np.ndarray) -> np.ndarray:
        if not w.any():
            return np.zeros(offset.shape)
        scale = large / float(abs(w).max())
        return (fetch(affine(floats(scale * w.astype(float)))) - offset) / np.float64(scale)

    return linear


def policy_evaluation(
    transition: Map,
    source: Value,
    weights: Value,
    chain: Surrogate,
    reduction: float,
    floor: float = 0.0,
    restarts: int = _RESTARTS,
) -> tuple[np.ndarray, float]:
    """Solve (1 + `chain.damping`) x = source + P x. Return x and the largest weighted residual.

    GMRES stops once it has cut the weighted residual by the factor `reduction`, or to `floor`.
    """
    shape, weights = source.shape, weights.astype(float)

    def apply(y: np.ndarray) -> np.ndarray:
        x = chain.inverse(y.reshape(shape) / weights)
        return (weights * ((1 + chain.damping) * x - transition(x))).ravel()

    wanted = (weights * source).ravel()
    vectors = int(np.clip(_MOST_NUMBERS // wanted.size, 20, _MOST_VECTORS))
    matrix = linalg.LinearOperator((wanted.size,) * 2, apply, dtype=float)
    y, _ = linalg.gmres(
        matrix, wanted, rtol=reduction, atol=floor, restart=vectors, maxiter=restarts
    )
    return floats(chain.inverse(y.reshape(shape) / weights)), float(abs(wanted - apply(y)).max())


def differentiable_root(residual_of: Map, mesh: Mesh) -> Array:
    """Find V with residual_of(V) = 0, or return NaN if the iteration does not converge.

    The derivative of V comes from the implicit function theorem.
    """

    def gmres(linear: Map, b: Array, reduction: float = 1e-5, restarts: int = 100) -> Array:
        size = abs(b).max() + jnp.finfo(b.dtype).tiny
        options = {"tol": reduction, "restart": 60, "maxiter": restarts}
        with jax.default_matmul_precision("highest"):
            x, _ = jax.scipy.sparse.linalg.gmres(
                linear, b / size, solve_method="incremental", **options
            )
        return size * x

    def improve(residual_of: Map, v: Array) -> tuple[Any, Map]:
        residual, slope = jax.linearize(residual_of, v)
        size = (abs(residual) / _scale(mesh, v)).max() / rounding()

        def evaluate(damping: Array) -> Array:
            return v + gmres(lambda x: damping * x - slope(x), residual, _REDUCTION, 2 * _RESTARTS)

        return size, evaluate

    def root(residual_of: Map, start: Array) -> Array:
        value, size = policy_iteration(functools.partial(improve, residual_of), start)
        # An infinite value would grow until the least damping balances the reward.
        is_finite = _LEAST_DAMPING * abs(value).max() <= abs(residual_of(start)).max() / 2
        return jnp.where((size * rounding() <= _UNSETTLED) & is_finite, value, jnp.nan)

    return jax.lax.custom_root(
        residual_of,
        jnp.zeros(mesh.shape),
        root,
        lambda linear, b: jax.lax.custom_linear_solve(linear, b, gmres, gmres),
    )


def _scale(mesh: Mesh, v: Value) -> Value:
    """Return the scale of a residual at each node, as V can be far larger outside the box."""
    s, box = mesh.space.points, mesh.states
    is_in = ((floats(box.low) <= s) & (s <= floats(box.high))).all(axis=1).reshape(v.shape)
    size: Any = abs(v)  # mypy cannot type `abs` of either kind of array.
    return size + size.mean(where=is_in) / 10 + float(np.finfo(v.dtype).tiny) ** 0.5

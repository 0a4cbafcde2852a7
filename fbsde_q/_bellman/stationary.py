"""An infinite horizon: the fixed point of the Bellman operator, by policy iteration.

Value iteration gains a digit in 2.3 / (lambda delta) steps. Here each round holds the policy fixed,
and GMRES solves the linear equation for its value, using nothing but Bellman steps.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.sparse import linalg

from .._arrays import Array, floats, rounding
from .._devices import fetch
from .._problem.model import Model
from .decision import Decision
from .plan import Plan

Value = Float[Array, "*grid"]
Map = Callable[[Array], Array]

_MOST_ROUNDS = 40
# Rounds in a row that may fail to halve a residual that is down to rounding.
_PATIENCE = 2
# How far GMRES cuts the residual in a round. The next policy would undo a finer answer.
_REDUCTION = 0.02
# GMRES keeps this many vectors, or as many as hold that many numbers.
_MOST_VECTORS, _MOST_NUMBERS = 150, 2 * 10**7
_RESTARTS = 4


def _damping(number: Array) -> Array:
    """A discount added to the early rounds, whose policy may never end the process."""
    return 0.03 * 0.25**number + 1e-7


def _scale(plan: Plan, v: Value) -> Value:
    """What a residual is compared with. Far from the box, V may be a million times as large."""
    s, box = plan._space.points, plan._states
    is_in = ((floats(box.low) <= s) & (s <= floats(box.high))).all(axis=1).reshape(v.shape)
    return abs(v) + abs(v).mean(where=is_in) / 10 + np.finfo(v.dtype).tiny ** 0.5


def _size(residual: Value, scale: Value, tolerance: float = 0.0) -> Array:
    """In units of rounding, or of a larger `tolerance`."""
    return (abs(residual) / scale).max() / max(rounding(), tolerance)


def settle(backup: Map, model: Model, plan: Plan, guess: Value | None, tolerance: float) -> Value:
    """The V that `backup`, which takes V to Q, and then the best choice leave as it is."""

    def held(decision: Decision, v: Value) -> Value:
        return decision.applied(plan, backup(v))

    v, least, idle = floats(np.zeros(plan.shape)) if guess is None else guess, np.inf, 0
    for number in itertools.count(0 if guess is None else 2):
        decision = Decision.of(model, plan, 0.0, backup(v))
        residual = fetch(decision.value(plan)) - v
        size = _size(residual, fetch(_scale(plan, v)), tolerance)
        idle, least = idle + 1 if least / 2 < size < 100 else 0, min(size, least)
        if not size > 2 or idle >= _PATIENCE or number >= _MOST_ROUNDS:
            break
        step = linear_part(functools.partial(held, decision), v)
        weights = 1 / fetch(_scale(plan, abs(v) + abs(residual)))
        v = v + resolve(step, residual, weights, _REDUCTION, _damping(number))[0]
    return v


def linear_part(affine: Map, like: Value) -> Map:
    offset = fetch(affine(np.zeros_like(like)))
    # Far larger than the offset, so that subtracting that loses nothing.
    large = 100 * float(abs(offset).max()) or 1.0

    def linear(w: Value) -> Array:
        if not w.any():
            return np.zeros(offset.shape)
        scale = large / float(abs(w).max())
        return (fetch(affine(floats(scale * w.astype(float)))) - offset) / np.float64(scale)

    return linear


def resolve(
    step: Map,
    source: Value,
    weights: Value,
    reduction: float,
    damping: float = 0.0,
    floor: float = 0.0,
) -> tuple[Value, float]:
    """The x with x = `source` + step(x) - damping x, and the largest weighted residual of that.

    GMRES stops once it has cut the weighted residual by `reduction`, or to `floor`.
    """
    shape, weights = source.shape, weights.astype(float)

    def apply(y: np.ndarray) -> np.ndarray:
        x = y.reshape(shape) / weights
        return (weights * ((1 + damping) * x - step(x))).ravel()

    wanted = (weights * source).ravel()
    vectors = int(np.clip(_MOST_NUMBERS // wanted.size, 20, _MOST_VECTORS))
    operator = linalg.LinearOperator((wanted.size,) * 2, apply, dtype=float)
    y, _ = linalg.gmres(
        operator, wanted, rtol=reduction, atol=floor, restart=vectors, maxiter=_RESTARTS
    )
    return floats(y.reshape(shape) / weights), float(abs(wanted - apply(y)).max())


def settle_traced(backup: Map, model: Model, plan: Plan) -> Value:
    """`settle` as one JAX loop. Its derivative is that of the fixed point, not of the rounds."""

    def gap(v: Value) -> Value:
        return Decision.of(model, plan, 0.0, backup(v)).value(plan) - v

    def gmres(linear: Map, b: Value, reduction: float = 1e-5, restarts: int = 100) -> Value:
        size = abs(b).max() + jnp.finfo(b.dtype).tiny
        with jax.default_matmul_precision("highest"):
            options = {"tol": reduction, "restart": 60, "maxiter": restarts}
            return (
                size
                * jax.scipy.sparse.linalg.gmres(
                    linear, b / size, solve_method="incremental", **options
                )[0]
            )

    def rounds(gap: Map, start: Value) -> Value:
        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            v, number, least, idle = state
            residual, slope = jax.linearize(gap, v)
            size, damping = _size(residual, _scale(plan, v)), _damping(number).astype(v.dtype)
            change = gmres(lambda x: damping * x - slope(x), residual, _REDUCTION, 2 * _RESTARTS)
            idle = jnp.where(size > 2, (idle + 1) * ((least / 2 < size) & (size < 100)), _PATIENCE)
            return v + change, number + 1, jnp.minimum(size, least), idle

        state = start, jnp.array(0), jnp.array(jnp.inf, start.dtype), jnp.array(0)
        return jax.lax.while_loop(
            lambda x: (x[3] < _PATIENCE) & (x[1] < _MOST_ROUNDS), improve, state
        )[0]

    def exactly(linear: Map, b: Value) -> Value:
        return jax.lax.custom_linear_solve(linear, b, gmres, gmres)

    return jax.lax.custom_root(gap, jnp.zeros(plan.shape), rounds, exactly)

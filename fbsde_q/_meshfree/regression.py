"""Least-squares Monte Carlo for the continuation value C of one step.

The weights minimise the mean of (C(y) + grad C(y) . sigma dW - value after the step)^2. The
martingale term takes the first-order noise out of the regression, and fits Z along with C.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._compiling import jit
from .._problem.model import Model
from .._spaces.perceptron import Perceptron
from .continuation import BATCH, Continuation, squashed

_MINIBATCH = 256
_RATE = 6e-3
# An F-test: single entries are kept if they explain this many times the variance that noise would.
_SIGNIFICANT = 3
_RIDGE = 1e-7
_CHUNK = 2**15


class Samples(NamedTuple):
    y: Float[AnyArray, "count n"]  # The end of the drift's flow.
    a: Float[AnyArray, "count m"]
    shock: Float[AnyArray, "count n"]  # sigma dW.
    targets: Float[AnyArray, " count"]  # The value after the step, less `hedge`.
    hedge: Float[AnyArray, " count"]  # Z dW according to an earlier fit.


def regress(
    last: Continuation, model: Model, t: float, samples: Samples, steps: int, seed: int
) -> Continuation:
    """Fit C at time `t`. The network is warm-started from `last`, the fit of a nearby step."""
    y, a, shock, targets, hedge = samples
    pooled = last.continuous(y)
    fit = dataclasses.replace(last, t=floats(t), pooled=floats([pooled.mean(), pooled.std() or 1]))
    features, changes = map_rows(Partial(_linearised, fit, model), y, a, shock, batch=BATCH)
    centre, spread = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    scale = floats(1 / np.where(spread > 1e-5 * abs(centre), spread, np.inf))
    fit = dataclasses.replace(fit, centre=floats(centre), scale=scale)
    is_single = np.arange(len(scale)) >= fit.shared
    kinds = np.digitize(np.arange(len(fit.weights)), np.cumsum([1 + fit.shared, fit.units]))
    is_unit, is_entry = kinds == 1, kinds == 2
    equations = functools.partial(_NormalEquations, features, changes, targets + hedge)
    for singles in (True,) if last.scale[is_single].any() else (False, True):
        fit = dataclasses.replace(fit, scale=scale * (singles | ~is_single))
        # The network fits the residual of the other terms, and then all weights are solved for.
        plain, _ = equations(fit, fit.scale).solve(~is_unit)
        left = targets - map_rows(Partial(_sum, fit, plain), features, batch=BATCH)
        inputs = squashed((features - fit.centre) * fit.scale)
        mlp = _train(fit.mlp, inputs, floats(left / (left.std() or 1)), steps, seed)
        fit = dataclasses.replace(fit, mlp=jax.device_get(mlp))
        normal = equations(fit, scale)
        (weights, fuller), (fewer, square) = normal.solve(kinds >= 0), normal.solve(~is_entry)
        if not singles and square - fuller <= _SIGNIFICANT * is_entry.sum() * fuller / len(y):
            weights = fewer
            break
    ceiling = targets.max() + np.ptp(targets) / 2
    return dataclasses.replace(fit, weights=weights, ceiling=floats(ceiling))


def _linearised(
    fit: Continuation, model: Model, y: Array, a: Array, shock: Array
) -> tuple[Array, Array]:
    """Return the features at (y, a), and their directional derivative in y along `shock`."""
    features, change = jax.jvp(lambda y: fit.features(model, y, a), (y,), (shock,))
    return features, jnp.nan_to_num(change, posinf=0, neginf=0)


def _sum(fit: Continuation, weights: Array, features: Array) -> Array:
    return (fit.terms(features) * weights).sum()


def _row(fit: Continuation, scale: Array, features: Array, change: Array) -> Array:
    """Return one row of the design matrix: each term plus its derivative along sigma dW.

    The linear and quadratic terms of the single entries use `scale`, even where `fit.scale` hides
    those entries from the network.
    """
    first, other = 1 + fit.shared + fit.units, dataclasses.replace(fit, scale=scale)

    def terms(features: Array) -> Array:
        return jnp.append(fit.terms(features)[:first], other.terms(features)[first:])

    return jnp.add(*jax.jvp(terms, (features,), (change,)))


class _NormalEquations:
    """The Gram matrix of the terms and the targets, accumulated in float64."""

    def __init__(
        self,
        features: AnyArray,
        changes: AnyArray,
        values: AnyArray,
        fit: Continuation,
        scale: AnyArray,
    ) -> None:
        row, self.count = Partial(_row, fit, scale), len(values)
        self.mean, self.gram = values.mean(dtype=float), np.zeros((len(fit.weights) + 1,) * 2)
        for k in range(0, self.count, _CHUNK):
            part = slice(k, k + _CHUNK)
            columns = map_rows(row, features[part], changes[part], batch=BATCH)
            rows = np.column_stack([columns.astype(float), values[part] - self.mean])
            self.gram += rows.T @ rows / self.count

    def solve(self, used: np.ndarray) -> tuple[np.ndarray, float]:
        """Solve a ridge regression on the `used` terms, for weights and a mean squared residual."""
        matrix, right = self.gram[:-1, :-1][np.ix_(used, used)], self.gram[:-1, -1][used]
        weights, variance, square = np.zeros(len(used)), self.gram[-1, -1], 0.0
        # The ridge is a prior that weights are no larger than the targets. The first pass estimates
        # the noise of the targets.
        for _ in range(2):
            ridge = _RIDGE + square / (variance or 1) / self.count
            weights[used] = np.linalg.solve(matrix + ridge * np.eye(len(right)), right)
            square = max(variance - weights[used] @ right, 0)
        weights[0] += self.mean
        return floats(weights), float(square)


@jit
def _train(mlp: Perceptron, inputs: AnyArray, targets: Array, steps: Any, seed: Any) -> Perceptron:
    optimiser = optax.adam(lambda k: _RATE * jnp.minimum(k / 20, 1) * (1 - k / steps))

    def loss(mlp: Perceptron, rows: Array) -> Array:
        return jnp.mean((mlp(inputs[rows])[:, 0] - targets[rows]) ** 2)

    def step(k: Array, carry: tuple[Perceptron, Any]) -> tuple[Perceptron, Any]:
        # The samples are independent, so any consecutive slice is a valid minibatch.
        first = jax.random.randint(jax.random.fold_in(jax.random.key(seed), k), (), 0, len(inputs))
        gradient = jax.grad(loss)(carry[0], (first + jnp.arange(_MINIBATCH)) % len(inputs))
        update, state = optimiser.update(gradient, carry[1])
        return eqx.apply_updates(carry[0], update), state

    state = optimiser.init(eqx.filter(mlp, eqx.is_array))
    return jax.lax.fori_loop(0, steps, step, (mlp, state))[0]

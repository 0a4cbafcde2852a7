"""The value of going on, as a function of where the drift alone leads, and its regression.

The noise of a step has already been averaged in it, so Q takes one flow and one evaluation. It is
a sum of features, their products, and the hidden units of a small network.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from .._arrays import Array, Record, floats, jit, namespace
from .._mapping import map_rows
from .._network.perceptron import Perceptron
from .._problem.model import Model
from .._problem.spaces import Box

BATCH = 2**11
_WIDTH = 32
_MINIBATCH = 256
_RATE = 6e-3
# Up to so many entries, all their products are features. Beyond, only their squares.
_MOST_CROSSED = 24
# The soft maximum is taken at so many temperatures, each half the one before.
_TEMPERATURES = 5
# Single entries count if they explain so many times what noise would.
_SIGNIFICANT = 3
_RIDGE = 1e-7
_CHUNK = 2**15


class Fit(Record):
    t: Float[Array, ""]  # The end of the step.
    pooled: Float[Array, " 2"]  # The centre and the spread of all states together.
    turns: Float[Array, " periodic"]  # Radians for a unit of each periodic state.
    centre: Float[Array, " features"]
    # Single entries of the state come last. Where the value is symmetric, theirs is 0.
    scale: Float[Array, " features"]
    mlp: Perceptron
    weights: Float[Array, " terms"]
    # Without it, a search over actions would run off to where there were no samples.
    ceiling: Float[Array, ""]
    wrapping: tuple[int, ...] = eqx.field(static=True)
    shared: int = eqx.field(static=True)  # How many features treat all states alike.

    @staticmethod
    def blank(model: Model, box: Box, a: np.ndarray, rng: np.random.Generator) -> "Fit":
        """It is 0 everywhere."""
        (wrapping,) = np.nonzero(np.array(box.boundary)[:, 0] == "periodic")
        turns, zero = floats(2 * np.pi / (box.high - box.low)[wrapping]), floats(0)
        bare = Fit(
            zero,
            floats([0, 1]),
            turns,
            zero,
            zero,
            Perceptron(rng=rng, silent=False),
            zero,
            zero,
            (*wrapping.tolist(),),
            0,
        )
        shared, single = (x.size for x in jax.eval_shape(bare._parts, model, floats(box.low), a))
        mlp, none = (
            Perceptron(shared + single, _WIDTH, _WIDTH, 1, rng=rng),
            np.zeros(shared + single),
        )
        # A hundred single entries must not drown the shared features.
        mlp.layers[0][0][:shared] *= (len(none) / shared) ** 0.5 / 2
        fit = dataclasses.replace(
            bare, centre=floats(none), scale=floats(none), mlp=mlp, shared=shared
        )
        return dataclasses.replace(
            fit, weights=floats(np.zeros(jax.eval_shape(fit.terms, fit.centre).size))
        )

    def __call__(self, model: Model, y: Array, a: Array) -> Array:
        value = (self.terms(self.features(model, y, a)) * self.weights).sum()
        return jnp.minimum(value, self.ceiling)

    def features(self, model: Model, y: Array, a: Array) -> Float[Array, " features"]:
        return jnp.concatenate(self._parts(model, y, a))

    def terms(self, features: Float[Array, "*b features"]) -> Float[Array, "*b terms"]:
        """1, the shared features, the hidden units, the single entries, and their products."""
        x = (features - self.centre) * self.scale
        hidden = jnp.tanh(self.mlp.without_last()(_squashed(x)))
        shared, single = x[..., : self.shared], x[..., self.shared :]
        size, products = single.shape[-1], single**2
        if size <= _MOST_CROSSED:
            # Each entry times those up to half way round: all pairs, and no gather.
            doubled = jnp.concatenate([single, single], -1)
            shifts = (single * doubled[..., k : k + size] for k in range(size // 2 + 1))
            products = jnp.concatenate(list(shifts), -1)[..., : size * (size + 1) // 2]
        return jnp.concatenate([jnp.ones_like(x[..., :1]), shared, hidden, single, products], -1)

    def _parts(self, model: Model, y: Array, a: Array) -> tuple[Array, Array]:
        p = (y - self.pooled[0]) / self.pooled[1]
        payoffs = [model.terminal(y), *([model.stopping(self.t, y)] if model.stopping else [])]
        shared = [*payoffs, p.mean(), (p * p).mean(), *_soft_maxima(p), *_soft_maxima(-p)]
        single = [y]
        if self.wrapping:
            angles = y[np.array(self.wrapping)] * self.turns
            single = [y.at[np.array(self.wrapping)].set(jnp.cos(angles)), jnp.sin(angles)]
        if any(part.reads_action for part in model.noise_parts):
            shared.append((model.diffusion(self.t, y, a) ** 2).sum())
            single.append(a)
        return jnp.stack(shared), jnp.concatenate(single)


def _soft_maxima(p: Array) -> list[Array]:
    """Between the mean and the maximum. Of many states alike, these are what matters."""
    top = jax.lax.stop_gradient(p.max())
    powers, found = jnp.exp((p - top) / 2), []
    for k in range(_TEMPERATURES):
        found.append(top + jnp.log(powers.sum()) / 2 ** (k - 1))
        powers = powers * powers + jnp.finfo(p.dtype).tiny ** 0.4  # Subnormals are slow.
    return found


def _squashed(x: Array) -> Array:
    return x / namespace(x).sqrt(1 + x * x / 16)


def regress(
    last: Fit,
    model: Model,
    t: float,
    y: Float[np.ndarray, "count n"],
    a: Float[np.ndarray, "count m"],
    targets: Float[np.ndarray, " count"],
    steps: int,
    seed: int,
) -> Fit:
    """Its network starts from that of `last`, the fit of a step nearby."""
    fit = dataclasses.replace(last, t=floats(t), pooled=floats([y.mean(), y.std() or 1]))
    features = map_rows(jax.tree_util.Partial(Fit.features, fit, model), y, a, batch=BATCH)
    centre, spread = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    scale = floats(1 / np.where(spread > 1e-5 * abs(centre), spread, np.inf))
    fit = dataclasses.replace(fit, centre=floats(centre), scale=scale)
    is_single = np.arange(len(scale)) >= fit.shared
    kinds = np.digitize(np.arange(len(fit.weights)), np.cumsum([1 + fit.shared, _WIDTH]))
    is_unit, is_entry = kinds == 1, kinds == 2
    for singles in (True,) if last.scale[is_single].any() else (False, True):
        fit = dataclasses.replace(fit, scale=scale * (singles | ~is_single))
        # The network learns what the plain terms leave, and then all are weighed together.
        plain, _ = _Normal(fit, features, targets).solve(~is_unit)
        left = targets - map_rows(jax.tree_util.Partial(_sum, fit, plain), features, batch=BATCH)
        inputs = _squashed((features - fit.centre) * fit.scale)
        mlp = _train(fit.mlp, inputs, floats(left / (left.std() or 1)), steps, seed)
        fit = dataclasses.replace(fit, mlp=jax.device_get(mlp))
        normal = _Normal(fit, features, targets, scale)
        (weights, fuller), (fewer, square) = normal.solve(kinds >= 0), normal.solve(~is_entry)
        if not singles and square - fuller <= _SIGNIFICANT * is_entry.sum() * fuller / len(y):
            weights = fewer
            break
    ceiling = targets.max() + np.ptp(targets) / 2
    return dataclasses.replace(fit, weights=weights, ceiling=floats(ceiling))


def _sum(fit: Fit, weights: Array, features: Array) -> Array:
    return (fit.terms(features) * weights).sum()


def _terms(fit: Fit, scale: Array, features: Array) -> Array:
    """Those of single entries at `scale`, whether or not the network sees them."""
    first, other = 1 + fit.shared + _WIDTH, dataclasses.replace(fit, scale=scale)
    return jnp.append(fit.terms(features)[:first], other.terms(features)[first:])


class _Normal:
    """The normal equations of least squares."""

    def __init__(
        self, fit: Fit, features: np.ndarray, targets: np.ndarray, scale: np.ndarray | None = None
    ) -> None:
        terms = jax.tree_util.Partial(_terms, fit, fit.scale if scale is None else scale)
        self.mean, self.gram = targets.mean(dtype=float), np.zeros((len(fit.weights) + 1,) * 2)
        for k in range(0, len(targets), _CHUNK):
            found = map_rows(terms, features[k : k + _CHUNK], batch=BATCH)
            rows = np.column_stack([found, targets[k : k + _CHUNK] - self.mean]).astype(
                float, copy=False
            )
            self.gram += rows.T @ rows / len(targets)

    def solve(self, used: np.ndarray) -> tuple[np.ndarray, float]:
        """The weights, and the mean square that they leave."""
        matrix, right = self.gram[:-1, :-1][np.ix_(used, used)], self.gram[:-1, -1][used]
        weights = np.zeros(len(used))
        weights[used] = np.linalg.solve(matrix + _RIDGE * np.eye(len(right)), right)
        square = self.gram[-1, -1] - weights[used] @ right
        weights[0] += self.mean
        return floats(weights), float(square)


@jit
def _train(mlp: Perceptron, inputs: Array, targets: Array, steps: Array, seed: Array) -> Perceptron:
    optimiser = optax.adam(lambda k: _RATE * jnp.minimum(k / 20, 1) * (1 - k / steps))

    def loss(mlp: Perceptron, rows: Array) -> Array:
        return jnp.mean((mlp(inputs[rows])[:, 0] - targets[rows]) ** 2)

    def step(
        k: Array, carry: tuple[Perceptron, optax.OptState]
    ) -> tuple[Perceptron, optax.OptState]:
        # The samples are independent, so any run of them is a fair batch.
        first = jax.random.randint(jax.random.fold_in(jax.random.key(seed), k), (), 0, len(inputs))
        gradient = jax.grad(loss)(carry[0], (first + jnp.arange(_MINIBATCH)) % len(inputs))
        update, state = optimiser.update(gradient, carry[1])
        return eqx.apply_updates(carry[0], update), state

    return jax.lax.fori_loop(0, steps, step, (mlp, optimiser.init(eqx.filter(mlp, eqx.is_array))))[
        0
    ]

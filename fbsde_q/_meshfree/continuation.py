"""The value of going on, as a function of where the drift alone leads.

The noise of a step has already been averaged in it, so Q takes one flow and one evaluation. It is
a sum of features, their products, and the hidden units of a small network. Saved solutions hold
its weights, so a change to the terms takes a new record.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .._network.perceptron import Perceptron
from .._problem.model import Model
from .._problem.sets import Box

BATCH = 2**11
WIDTH = 32
# Up to so many entries, all their products are features. Beyond, only their squares.
_MOST_CROSSED = 24
# The soft maximum is taken at so many temperatures, each half the one before.
_TEMPERATURES = 5


class Continuation(Record):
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
    def blank(model: Model, box: Box, a: np.ndarray, rng: np.random.Generator) -> "Continuation":
        """It is 0 everywhere."""
        (wrapping,) = np.nonzero(np.array(box.boundary)[:, 0] == "periodic")
        turns, zero = floats(2 * np.pi / (box.high - box.low)[wrapping]), floats(0)
        bare = Continuation(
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
            Perceptron(shared + single, WIDTH, WIDTH, 1, rng=rng),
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
        hidden = jnp.tanh(self.mlp.without_last()(squashed(x)))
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
        shared = [*payoffs, p.mean(), (p * p).mean(), _soft_maxima(jnp.stack([p, -p])).ravel()]
        single = [y]
        if self.wrapping:
            angles = y[np.array(self.wrapping)] * self.turns
            single = [y.at[np.array(self.wrapping)].set(jnp.cos(angles)), jnp.sin(angles)]
        if any(part.reads_action for part in model.noise_parts):
            shared.append((model.diffusion(self.t, y, a) ** 2).sum())
            single.append(a)
        return jnp.hstack(shared), jnp.concatenate(single)


def _soft_maxima(p: Float[Array, "rows n"]) -> Float[Array, "rows temperatures"]:
    """Between the mean and the maximum. Of many states alike, these are what matters."""
    top, coldness = (
        jax.lax.stop_gradient(p.max(axis=1, keepdims=True)),
        2.0 ** np.arange(-1, _TEMPERATURES - 1),
    )
    powers = jnp.exp(jnp.maximum((p - top)[:, None] * floats(coldness)[:, None], -30))
    return top + jnp.log(powers.sum(axis=-1)) / floats(coldness)


def squashed(x: AnyArray) -> AnyArray:
    return x / (1 + x * x / 16) ** 0.5

"""The continuation value C(y, a) = E V(y + noise), where y is the end of the drift's flow.

C already averages over the noise of a step, so Q takes one flow and one evaluation of C. C is
linear in its terms: features, their products, and the hidden units of a small network. Saved
solutions hold the weights, so a change to the terms needs a new record in `_io.schema`.

The features are of two kinds. "Shared" features summarise the whole state, such as the payoffs, the
mean and soft maxima. "Single" entries are the individual coordinates of the state, and of the
action if the noise depends on it.
"""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .._problem.model import Model
from .._problem.sets import Box
from .._spaces.perceptron import Perceptron

BATCH = 2**11
WIDTH = 32
# With up to this many single entries, all pairwise products are terms. With more, only squares are.
_MOST_CROSSED = 24
# The soft maximum is taken at this many temperatures, each half the one before.
_TEMPERATURES = 5
_POOLED = 2 + 2 * _TEMPERATURES  # The mean, the mean square, and the soft maxima and minima.
_MOST_REGIMES = 16  # A discrete state with more values is treated as a number, not a category.


class Continuation(Record):
    t: Float[Array, ""]  # The end of the step.
    pooled: Float[Array, " 2"]  # The mean and standard deviation of all states together.
    turns: Float[Array, " periodic"]  # Radians per unit of each periodic state.
    centre: Float[Array, " features"]
    # The single entries come last. Their scale is 0 if the shared features explain the value.
    scale: Float[AnyArray, " features"]
    mlp: Perceptron
    weights: Float[AnyArray, " terms"]
    # An upper bound, which keeps the search over actions from exploiting extrapolation.
    ceiling: Float[Array, ""]
    wrapping: tuple[int, ...] = eqx.field(static=True)
    shared: int = eqx.field(static=True)  # The number of shared features.
    # The values of each discrete state, or None for a continuous one. Empty if none is discrete.
    levels: tuple[tuple[float, ...] | None, ...] = eqx.field(static=True, default=())
    # The weight of the second-order control variate. At a kink, C's Hessian is mostly noise.
    trust: Any = None
    # If the noise depends on the action, the index of the feature that holds its variance. By Ito's
    # formula C is nearly affine in the variance, so each unit of both hidden layers gives two
    # terms: the unit itself, and the unit times the variance.
    variance: int | None = eqx.field(static=True, default=None)

    @staticmethod
    def blank(model: Model, box: Box, a: AnyArray, rng: np.random.Generator) -> "Continuation":
        """Return a fit that is 0 everywhere, with a randomly initialised network."""
        (wrapping,) = np.nonzero(np.array(box.boundary)[:, 0] == "periodic")
        turns, zero = floats(2 * np.pi / (box.high - box.low)[wrapping]), floats(0)
        empty, axes = Perceptron(rng=rng, zero_last=False), tuple(wrapping.tolist())
        blank = Continuation(zero, floats([0, 1]), turns, zero, zero, empty, zero, zero, axes, 0)
        variance = 1 + bool(model.stopping) + _POOLED if _scales_noise(model) else None
        blank = dataclasses.replace(blank, trust=zero, variance=variance)
        if any(x is not None for x in box._levels):
            levels = tuple(None if x is None else tuple(x.tolist()) for x in box._levels)
            blank = dataclasses.replace(blank, levels=levels)
        shared, single = (x.size for x in jax.eval_shape(blank._parts, model, floats(box.low), a))
        mlp = Perceptron(shared + single, WIDTH, WIDTH, 1, rng=rng)
        # A hundred single entries must not outweigh the shared features.
        mlp.layers[0][0][:shared] *= ((shared + single) / shared) ** 0.5 / 2
        centre, scale = (floats(np.zeros(shared + single)) for _ in range(2))
        fit = dataclasses.replace(blank, centre=centre, scale=scale, mlp=mlp, shared=shared)
        terms = jax.eval_shape(fit.terms, fit.centre).size
        return dataclasses.replace(fit, weights=floats(np.zeros(terms)))

    def __call__(self, model: Model, y: Array, a: Array) -> Array:
        value = (self.terms(self.features(model, y, a)) * self.weights).sum()
        return jnp.minimum(value, self.ceiling)

    def features(self, model: Model, y: Array, a: Array) -> Float[Array, " features"]:
        return jnp.concatenate(self._parts(model, y, a))

    def terms(self, features: Float[Array, "*b features"]) -> Float[Array, "*b terms"]:
        """Stack 1, the shared features, the hidden units, the single entries and their products."""
        x = (features - self.centre) * self.scale
        *first, hidden = self.mlp.units(squashed(x))
        if self.variance is not None:
            hidden = jnp.concatenate([*first, hidden], -1)
            hidden = jnp.concatenate([hidden, hidden * x[..., self.variance, None]], -1)
        shared, single = x[..., : self.shared], x[..., self.shared :]
        size, products = single.shape[-1], single**2
        if size <= _MOST_CROSSED:
            # Cyclic shifts by up to half the length give all pairs without a gather.
            doubled = jnp.concatenate([single, single], -1)
            shifts = (single * doubled[..., k : k + size] for k in range(size // 2 + 1))
            products = jnp.concatenate(list(shifts), -1)[..., : size * (size + 1) // 2]
        return jnp.concatenate([jnp.ones_like(x[..., :1]), shared, hidden, single, products], -1)

    @property
    def units(self) -> int:
        """The number of terms that come from hidden units."""
        return WIDTH if self.variance is None else 4 * WIDTH

    def continuous(self, y: Float[AnyArray, "*b n"]) -> Any:
        """Select the states to pool: the continuous ones, or all of them if none is continuous."""
        axes = [i for i, x in enumerate(self.levels) if x is None]
        return y[..., np.array(axes)] if axes else y

    def _parts(self, model: Model, y: Array, a: Array) -> tuple[Array, Array]:
        p = (self.continuous(y) - self.pooled[0]) / self.pooled[1]
        payoffs = [model.terminal(y), *([model.stopping(self.t, y)] if model.stopping else [])]
        shared = [*payoffs, p.mean(), (p * p).mean(), _soft_maxima(jnp.stack([p, -p])).ravel()]
        single = [y]
        if self.wrapping:
            angles = y[np.array(self.wrapping)] * self.turns
            single = [y.at[np.array(self.wrapping)].set(jnp.cos(angles)), jnp.sin(angles)]
        if _scales_noise(model):
            shared.append((model.diffusion(self.t, y, a) ** 2).sum())
        noises: tuple[Any, ...] = (*model.noise_parts, *model.jumps)
        if any(x.reads_action for x in noises):
            single.append(a)
        # A regime is a category, so each has an indicator, alone and times the payoff.
        for x, values in zip(y, self.levels, strict=False) if self.levels else ():
            if values is not None and 1 < len(values) <= _MOST_REGIMES:
                is_in = abs(x - floats(values)).argmin() == np.arange(1, len(values))
                shared += [is_in * 1.0, is_in * payoffs[-1]]
        return jnp.hstack(shared), jnp.concatenate(single)


def _scales_noise(model: Model) -> bool:
    return any(part.reads_action for part in model.noise_parts)


def _soft_maxima(p: Float[Array, "rows n"]) -> Float[Array, "rows temperatures"]:
    """Compute log sum exp(beta p) / beta for several beta, as features between mean and maximum."""
    top = jax.lax.stop_gradient(p.max(axis=1, keepdims=True))
    beta = floats(2.0 ** np.arange(-1, _TEMPERATURES - 1))
    powers = itertools.accumulate(
        beta[1:], lambda x, _: x * x, initial=jnp.exp(beta[0] * (p - top))
    )
    return top + jnp.log(jnp.stack([x.sum(axis=1) for x in powers], axis=1)) / beta


def squashed(x: AnyArray) -> AnyArray:
    return x / (1 + x * x / 16) ** 0.5

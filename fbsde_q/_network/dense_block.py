"""`DenseBlock`: the perceptron from R^M to R^M of section 2.3, and how it is trained."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._bellman.cost import Cost
from .._bellman.scheme import Scheme
from .._bellman.splitting import Splitting
from .._bellman.sweep import Whole, iterate, zeros
from .._compiling import filter_jit
from .._problem.errors import ProblemError, names_its_keywords, whole_number
from .._problem.model import Model
from .._spaces.perceptron import Perceptron
from .block import Block
from .targets import WHOLE_MODES, Targets

MOST_NODES = 2**18
_ROUNDS = (300, 600)
# Inputs that go through the Bellman operator together.
_BATCH = 32
# The forward pass meets only the iterates, so each has the weight of so many perturbed inputs.
_EMPHASIS = 1e3
# Directions of the input that vary less than this, relative to the most, hold only rounding.
_RANK_TOLERANCE = 1e-6


class DenseBlock(Block):
    """A perceptron from the whole table to the whole table, with outputs bounded as in Remark 4.2.

    It has over 100 weights for each of the M nodes, and M may be at most 262,144. The table is its
    only input, so it serves the problem and the plan that it was trained on, and no others.

    Args:
        width: the width of its two hidden layers.
        tied: whether all layers share their weights. None unties them if tied ones miss eps.
    """

    width: int = eqx.field(static=True)
    tied: bool | None = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, *, width: int = 64, tied: bool | None = True) -> None:
        self.width, self.tied = whole_number("width", width, 1, 1024), tied

    def _too_large(self, cost: Cost, depth: int, max_memory: int) -> str | None:
        if (nodes := cost.steps * cost.size) > MOST_NODES:
            return f"M is {nodes:,}, and its limit is {MOST_NODES:,}"
        return super()._too_large(cost, depth, max_memory)

    def _bytes(self, cost: Cost, layers: int) -> float:
        # Inputs and residuals, with their copies in float64; and each layer's outer matrices.
        family = self._family_size(cost.steps if layers == 1 else 1)
        return cost.steps * cost.size * (family * (24 + 8 * layers) + 12 * layers * self.width)

    def _family_size(self, iterates: int) -> int:
        return _BATCH * math.ceil(6 * (self.width + iterates + sum(WHOLE_MODES)) / _BATCH)

    def _rounds(self, targets: Targets, rng: np.random.Generator) -> Iterator["Dense"]:
        count = targets.scheme.mesh.time_grid.depth if targets.layer is None else 1
        inputs, residuals = _family(targets, count, self._family_size(count), rng)
        centre = inputs.mean(axis=0)
        scores, lengths = _principal(inputs - centre, count + sum(WHOLE_MODES))
        # Inputs of unit variance in all, which keeps the hidden layers near their linear range.
        normalisation = (len(inputs) / len(lengths)) ** 0.5
        squeeze = floats((inputs - centre).T @ (scores / lengths) * normalisation)
        x = (inputs - centre) @ squeeze
        emphasis = np.where(np.arange(len(x)) < count, _EMPHASIS, 1)[:, None] ** 0.5
        bound, shape = floats(2 * np.abs(residuals).max()), zeros(targets.scheme.mesh).shape
        del inputs

        # The hidden layers fit the principal components of the residual of a linear regression.
        linear = _with_ones(x)
        left = residuals - linear @ _regress(linear, residuals, emphasis)
        left *= np.broadcast_to(np.sqrt(targets.chance), shape).ravel()
        scores, lengths = _principal(left, self.width)
        examples = _Examples(x, floats(scores * lengths / lengths[:1] * len(x) ** 0.5))
        del left
        mlp = Perceptron(x.shape[1], self.width, self.width, len(lengths), rng=rng)
        for steps in _ROUNDS:
            mlp = targets.fitted(_fit_errors, mlp, examples, steps)
            hidden = mlp.without_last()
            features = _with_ones(np.hstack([x, np.tanh(hidden(x))]))
            # The iterates must come out right, since nothing corrects an error off the family.
            expand = floats(_regress(features, residuals, emphasis**2))
            yield Dense(centre, squeeze, hidden, expand, bound, shape)


class Dense(eqx.Module):
    centre: Float[Array, " M"]
    squeeze: Float[Array, "M rank"]
    hidden: Perceptron
    expand: Float[Array, "rank+width+1 M"]  # The first layer skips to the last.
    bound: Float[Array, ""]  # B_y of Remark 4.2.
    shape: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, q: Whole) -> Whole:
        if q.shape != self.shape:
            raise ProblemError(
                "A DenseBlock fits only the plan that it was trained on. KernelBlock, FourierBlock "
                "and DeepONetBlock transfer to other grids."
            )
        x = jnp.matmul(q.ravel() - self.centre, self.squeeze, precision="highest")
        features = jnp.hstack([x, jnp.tanh(self.hidden(x)), 1])
        y = jnp.matmul(features, self.expand, precision="highest")
        return jnp.clip(y, -self.bound, self.bound).reshape(q.shape)


class _Examples(NamedTuple):
    inputs: Array
    outputs: Array


def _fit_errors(mlp: Perceptron, examples: _Examples) -> Array:
    return mlp(examples.inputs) - examples.outputs


def _family(
    targets: Targets, count: int, size: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "size M"], Float[np.ndarray, "size M"]]:
    """`count` value iterates and then perturbations of them, and J = B - I of each."""
    model, scheme = targets.model, targets.scheme.on_one_device()
    iterates = [zeros(targets.scheme.mesh)]
    for _ in range((targets.layer or 0) + count - 1):
        iterates = [*iterates[-count:], iterate(Splitting(), model, scheme, iterates[-1])]
    inputs = targets.whole_perturbations(rng, size)
    inputs[:count] = 0
    inputs += np.stack(iterates[-count:])[np.arange(size) % count]
    residuals = [_residuals(model, scheme, batch) for batch in np.split(inputs, size // _BATCH)]
    return inputs.reshape(size, -1), np.concatenate(residuals).reshape(size, -1)


@filter_jit
def _residuals(model: Model, scheme: Scheme, batch: AnyArray) -> Array:
    return jax.vmap(lambda q: iterate(Splitting(), model, scheme, q) - q)(batch)


def _principal(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A truncated SVD: the left vectors, set to 0 past the numerical rank, and the values."""
    rows = rows.astype(float)
    squares, vectors = (x[..., : -count - 1 : -1] for x in np.linalg.eigh(rows @ rows.T))
    matters = squares > _RANK_TOLERANCE**2 * squares[0]
    return vectors * matters, np.sqrt(np.where(matters, squares, 1))


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 1)], constant_values=1)


def _regress(features: np.ndarray, outputs: np.ndarray, emphasis: np.ndarray) -> np.ndarray:
    return (np.linalg.pinv(emphasis * features, rcond=1e-8) * emphasis.T) @ outputs

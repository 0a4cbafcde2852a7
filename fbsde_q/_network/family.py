"""The network of a family: a DeepONet from the parameters to the table of Q.

    Q(p; t, s, a) = sum_k b_k(p) phi_k(t, s, a)

The branch b is a residual perceptron. The trunk phi is tabulated on the grid D_M, and decoded as Q
is.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows

_BLOCKS = 4
_BATCH = 2**8


class ResidualBranch(eqx.Module):
    """h <- h + tanh(h W + c), from a first layer on parameters that are scaled to [-1, 1]."""

    layers: tuple[tuple[Array, Array], ...]

    @staticmethod
    def of(inputs: int, width: int, rng: np.random.Generator) -> "ResidualBranch":
        def layer(rows: int, gain: float) -> tuple[Array, Array]:
            matrix = rng.normal(0, gain * rows**-0.5, (rows, width))
            return floats(matrix), floats(rng.normal(0, 0.5, width))

        return ResidualBranch((layer(inputs, 1), *(layer(width, 0.5) for _ in range(_BLOCKS))))

    @property
    def width(self) -> int:
        return len(self.layers[0][1])

    def widened(self, width: int, rng: np.random.Generator) -> "ResidualBranch":
        """With new units, which the old ones do not read yet."""
        layers = ResidualBranch.of(len(self.layers[0][0]), width, rng).layers
        for (matrix, bias), (old, known) in zip(layers, self.layers, strict=True):
            matrix[:, : self.width], bias[: self.width] = 0, known  # type: ignore[index]
            matrix[: len(old), : self.width] = old  # type: ignore[index]
        return ResidualBranch(layers)

    def on_host(self, x: Float[np.ndarray, "count d"]) -> Float[np.ndarray, "count width+1"]:
        return map_rows(self, floats(x), batch=_BATCH)

    def __call__(self, x: Float[AnyArray, "*b d"]) -> Float[Array, "*b width+1"]:
        h = x
        for k, (matrix, bias) in enumerate(self.layers):
            change = jnp.tanh(jnp.matmul(h, matrix, precision="highest") + bias)
            h = h + change if k else change
        return jnp.concatenate([jnp.ones_like(h[..., :1]), h], axis=-1)


class FamilyNetwork(eqx.Module):
    """A DeepONet: a residual branch reads the parameters, and weights the tables of a trunk."""

    _branch: ResidualBranch
    # One for each part of the plan. Its last axis runs over the actions, and within each over k.
    _trunk: tuple[Float[AnyArray, "rows *box actions*width+1"], ...]

    @property
    def weights(self) -> int:
        """How many numbers it holds."""
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    @property
    def width(self) -> int:
        """The units in each layer of the branch."""
        return self._branch.width

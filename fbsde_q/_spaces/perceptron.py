"""The multilayer perceptron that all blocks are made of."""

from itertools import pairwise
from typing import cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats


class Perceptron(eqx.Module):
    """Tanh layers of the given sizes. The last is linear, and starts at zero if `zero_last`.

    Unlike `eqx.nn.MLP` it holds only arrays, compiles nothing to start, and pins its precision.
    """

    layers: tuple[tuple[Array, Array], ...]

    def __init__(self, *sizes: int, rng: np.random.Generator, zero_last: bool = True) -> None:
        layers = [
            (rng.normal(0, inputs**-0.5, (inputs, outputs)), rng.normal(0, 0.3, outputs))
            for inputs, outputs in pairwise(sizes)
        ]
        if zero_last:
            layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
        self.layers = tuple((floats(matrix), floats(bias)) for matrix, bias in layers)

    def without_last(self) -> "Perceptron":
        return eqx.tree_at(lambda mlp: mlp.layers, self, self.layers[:-1])

    def units(self, x: Float[AnyArray, "*b inputs"]) -> list[Array]:
        """Return the output of each hidden layer."""
        outputs = []
        for matrix, bias in self.layers[:-1]:
            outputs.append(x := jnp.tanh(jnp.matmul(x, matrix, precision="highest") + bias))
        return outputs

    def __call__(self, x: Float[AnyArray, "*b inputs"]) -> Float[Array, "*b outputs"]:
        for k, (matrix, bias) in enumerate(self.layers):
            x = jnp.matmul(jnp.tanh(x) if k else x, matrix, precision="highest") + bias
        return cast(Array, x)

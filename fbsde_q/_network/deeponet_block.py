"""`DeepONetBlock`: a branch network maps V at fixed sensors to coefficients of a trunk basis."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats
from .._problem.errors import names_its_keywords, whole_number
from .._spaces.axis import Axis
from .._spaces.grid import resample
from .._spaces.perceptron import Perceptron
from .field_block import FieldBlock, View

_SENSORS = 64


class DeepONetBlock(FieldBlock):
    """A DeepONet (Lu and others, 2021). One time may have at most 65,536 nodes.

    Args:
        width: the width of the hidden layers of the branch and of the trunk.
        channels: how many basis functions the trunk gives, and coefficients the branch.
        tied: whether all layers share their weights. None unties them if tied ones miss eps.
    """

    width: int = eqx.field(static=True)
    channels: int = eqx.field(static=True)
    tied: bool | None = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, *, width: int = 32, channels: int = 16, tied: bool | None = None) -> None:
        self.width = whole_number("width", width, 1, 1024)
        self.channels, self.tied = whole_number("channels", channels, 1, 256), tied

    def _reader(self, axes: tuple[Axis, ...], rng: np.random.Generator) -> "Branch":
        side = math.ceil(_SENSORS ** (1 / len(axes)))
        picks = [np.unique(np.linspace(0, axis.size - 1, side).round()) for axis in axes]
        count = math.prod(map(len, picks))
        return Branch(
            floats(rng.normal(0, count**-0.5, (count, self.channels))),
            Perceptron(count, self.width, self.channels, rng=rng),
            tuple(tuple(pick.astype(int).tolist()) for pick in picks),
        )


class Branch(eqx.Module):
    skip: Float[Array, "sensors channels"]
    mlp: Perceptron
    sensors: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # Nodes of the training grid.

    def __call__(self, x: Float[Array, "*grid"], view: View) -> Float[Array, " channels"]:
        sensed = resample(x, view.axes, view.trained)[np.ix_(*self.sensors)].ravel()
        return jnp.matmul(sensed, self.skip, precision="highest") + self.mlp(sensed)

"""`FourierBlock`: layers that mix the channels of V's lowest Fourier modes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats
from .._problem.errors import names_its_keywords, whole_number
from .._spaces.axis import Axis
from .field_block import FieldBlock, View

_LAYERS = 2


class FourierBlock(FieldBlock):
    """A Fourier neural operator (Li and others, 2021). One time may have at most 65,536 nodes.

    Args:
        width: the width of the hidden layers of the projection.
        channels: how many functions pass through its two Fourier layers.
        modes: the frequencies that it keeps on each axis.
        tied: whether all layers share their weights. None unties them if tied ones miss eps.
    """

    width: int = eqx.field(static=True)
    channels: int = eqx.field(static=True)
    modes: int = eqx.field(static=True)
    tied: bool | None = eqx.field(static=True)

    @names_its_keywords
    def __init__(
        self, *, width: int = 32, channels: int = 8, modes: int = 12, tied: bool | None = None
    ) -> None:
        self.width = whole_number("width", width, 1, 1024)
        self.channels = whole_number("channels", channels, 1, 64)
        self.modes, self.tied = whole_number("modes", modes, 1, 128), tied

    def _reader(self, axes: tuple[Axis, ...], rng: np.random.Generator) -> "FourierLayers":
        def draw(*shape: int) -> Array:
            return floats(rng.normal(0, self.channels**-0.5, (*shape, self.channels)))

        spectral = draw(_LAYERS, len(axes), 2, self.modes, self.channels)
        return FourierLayers(draw(), draw(_LAYERS, self.channels), spectral)


class FourierLayers(eqx.Module):
    """Each axis is filtered apart, so the weights grow with the number of axes, not as a power."""

    lift: Float[Array, " channels"]
    pointwise: Float[Array, "layers channels channels"]
    spectral: Float[Array, "layers axes 2 modes channels channels"]  # Real and imaginary parts.

    def __call__(self, x: Float[Array, "*grid"], view: View) -> Float[Array, "*grid channels"]:
        h = x[..., None] * self.lift
        with jax.default_matmul_precision("highest"):
            for k, (matrix, filters) in enumerate(zip(self.pointwise, self.spectral, strict=True)):
                mixed = h @ matrix
                for i, (angles, axis) in enumerate(zip(view.angles, view.axes, strict=True)):
                    wraps = axis.period is not None
                    lines = _convolve(jnp.moveaxis(h, i, -2), angles, wraps, filters[i])
                    mixed += jnp.moveaxis(lines, -2, i)
                h += mixed if k == _LAYERS - 1 else jax.nn.gelu(mixed)
        return h


def _convolve(h: Float[Array, "... nodes c"], angles: Array, wraps: bool, filters: Array) -> Array:
    """A spectral convolution, transformed by the trapezoidal rule since nodes may be uneven."""
    turn = 2 * np.pi
    before, after = (angles[-1:] - turn, angles[:1] + turn) if wraps else (angles[:1], angles[-1:])
    padded = jnp.concatenate([before, angles, after])
    lengths = (padded[2:] - padded[:-2]) / turn
    cos, sin = (wave(jnp.arange(filters.shape[1])[:, None] * angles) for wave in (jnp.cos, jnp.sin))
    a, b = (cos * lengths) @ h, (sin * lengths) @ h

    def mix(x: Array, part: int) -> Array:
        return jnp.einsum("...kc,kcd->...kd", x, filters[part])

    return cos.T @ (mix(a, 0) + mix(b, 1)) + sin.T @ (mix(b, 0) - mix(a, 1))

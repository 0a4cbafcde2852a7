"""Functions on a tensor grid: the encoder E_M and the decoder D_M of section 2.3."""

import math
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._problem.errors import ProblemError, names_its_keywords, not_one_of
from .axis import Axis, take

DEGREES = {"cubic": 3, "linear": 1}

# Points evaluated at a time. On CPU a batch that stays in cache is 3 to 4 times faster.
_BATCH = {"cpu": 2**13}
_ACCELERATOR_BATCH = 2**20

Located = Mapping[int, tuple[Int[Array, "..."], Float[Array, "width ..."]]]


class Grid(eqx.Module):
    """A tensor grid, whose nodes the solver chooses.

    Args:
        decoder: `"cubic"` is of order 4. `"linear"` (multilinear) is of order 2 and needs far more
            nodes, but is monotone: the operator on the grid contracts exactly as in Lemma 3.1.
    """

    decoder: str = eqx.field(static=True)

    @names_its_keywords
    def __init__(self, decoder: str = "cubic") -> None:
        if decoder not in DEGREES:
            raise ProblemError(not_one_of("decoder", decoder, DEGREES))
        self.decoder = decoder


def map_product(function: Callable[..., Array], factors: Sequence[Array]) -> Array:
    """`function` of each combination of one row from every factor, in batches."""
    shape = tuple(len(factor) for factor in factors)
    count = math.prod(shape)
    batch = min(count, _BATCH.get(jax.default_backend(), _ACCELERATOR_BATCH))

    def run(start: Array) -> Array:
        # Past the end the last point repeats: a short batch would be traced again.
        indices = jnp.unravel_index(jnp.minimum(start + jnp.arange(batch), count - 1), shape)
        return jax.vmap(function)(*map(take, factors, indices))

    results = jax.lax.map(run, jnp.arange(0, count, batch))
    each = results.shape[2:]
    return results.reshape(-1, *each)[:count].reshape(*shape, *each)


@jax.jit
def encode(function: Callable[[Array], Array], axes: Sequence[Axis]) -> Float[Array, "*grid"]:
    return map_product(lambda *s: function(jnp.stack(s)), [axis.nodes for axis in axes])


def decode(
    values: Float[Array, "layers *rest"],
    axes: Sequence[Axis],
    layer: Int[Array, "..."],
    located: Located,
) -> Array:
    """Interpolate `values[layer]`, of shape (*grid, *channels), at the `located` points.

    `located` maps an axis to what its `locate` returned. Along an axis that it leaves out, the
    points are the nodes themselves, and the index arrays must have the shape (layers, *grid).
    """
    n = len(axes)
    channels = values.shape[1 + n :]
    ghosts = [axis.ghosts if i in located else (0, 0) for i, axis in enumerate(axes)]
    values = jnp.pad(values, [(0, 0), *ghosts, *[(0, 0)] * len(channels)], mode="wrap")
    shape = values.shape[1 : 1 + n]
    strides = [math.prod(shape[i + 1 :]) for i in range(n)]
    rows = values.reshape(-1, *channels)

    corner = layer * math.prod(shape)
    for i, stride in enumerate(strides):
        first = located[i][0] if i in located else along(jnp.arange(shape[i]), 1 + i, 1 + n)
        corner = corner + first * stride
    length = len(rows) - sum(axes[i].degree * strides[i] for i in located)

    def weigh(remaining: list[int], offset: int) -> Array:
        if not remaining:
            # One index into shifted views is twice as fast as shifted indices into one array.
            return take(rows[offset : offset + length], corner)
        i, *rest = remaining
        terms = [
            weight.reshape(weight.shape + (1,) * len(channels))
            * weigh(rest, offset + j * strides[i])
            for j, weight in enumerate(located[i][1])
        ]
        return sum(terms[1:], terms[0])

    return weigh(list(located), 0)


def along(vector: Array, axis: int, ndim: int) -> Array:
    """`vector`, shaped to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])

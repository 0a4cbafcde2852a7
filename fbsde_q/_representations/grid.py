"""Functions on a tensor grid: the encoder E_M and the decoder D_M of section 2.3."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from .._arrays import Array, along, namespace, take
from .._problem.errors import ProblemError, names_its_keywords, not_one_of
from .axis import Axis

DEGREES = {"cubic": 3, "linear": 1}

# Points evaluated at a time. On CPU a batch that stays in cache is 3 to 4 times faster.
_HOST_BATCH = 2**12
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
    """`function`, a pytree, of each combination of one row from every factor.

    Factors on the host go in batches of one size, so a new grid does not compile it again.
    """
    if namespace(factors) is jnp:
        return _map_on_device(function, factors)
    shape = tuple(map(len, factors))
    batches = (
        _map_rows(function, _rows(factors, start + np.arange(_HOST_BATCH)))
        for start in range(0, math.prod(shape), _HOST_BATCH)
    )
    results = np.concatenate(list(batches))
    return results[: math.prod(shape)].reshape(*shape, *results.shape[1:])


@jax.jit
def _map_on_device(function: Callable[..., Array], factors: Sequence[Array]) -> Array:
    shape = tuple(map(len, factors))
    count = math.prod(shape)
    batch = min(count, _HOST_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH)
    results = jax.lax.map(
        lambda start: _map_rows(function, _rows(factors, start + jnp.arange(batch))),
        jnp.arange(0, count, batch),
    )
    each = results.shape[2:]
    return results.reshape(-1, *each)[:count].reshape(*shape, *each)


def _rows(factors: Sequence[Array], flat: Int[Array, " batch"]) -> list[Array]:
    xp, shape = namespace(flat), tuple(map(len, factors))
    # Past the end the last point repeats: a short batch would be traced again.
    return list(map(take, factors, xp.unravel_index(xp.minimum(flat, math.prod(shape) - 1), shape)))


@jax.jit
def _map_rows(function: Callable[..., Array], rows: list[Array]) -> Array:
    return jax.vmap(function)(*rows)


def encode(function: Callable[[Array], Array], axes: Sequence[Axis]) -> Float[Array, "*grid"]:
    return map_product(jax.tree_util.Partial(_of_stack, function), [axis.nodes for axis in axes])


def _of_stack(function: Callable[[Array], Array], *s: Array) -> Array:
    return function(jnp.stack(s))


def decode(
    values: Float[Array, "layers *rest"],
    axes: Sequence[Axis],
    layer: Int[Array, "..."],
    located: Located,
) -> Array:
    """Interpolate `values[layer]`, of shape (*grid, *channels), at the `located` points.

    `located` maps an axis to what its `locate` returned. Along an axis that it leaves out, the
    points are the nodes themselves, and the shapes of the index arrays must end as the grid's.
    """
    xp, n = namespace(values, layer, located), len(axes)
    channels = values.shape[1 + n :]
    ghosts = [axis.ghosts if i in located else (0, 0) for i, axis in enumerate(axes)]
    if any(map(sum, ghosts)):
        values = xp.pad(values, [(0, 0), *ghosts, *[(0, 0)] * len(channels)], mode="wrap")
    shape = values.shape[1 : 1 + n]
    strides = [math.prod(shape[i + 1 :]) for i in range(n)]
    rows = values.reshape(-1, *channels)

    firsts = [located[i][0] if i in located else along(xp.arange(shape[i]), i, n) for i in range(n)]
    corner = layer * math.prod(shape) + sum(map(xp.multiply, firsts, strides))
    length = len(rows) - sum(axes[i].degree * strides[i] for i in located)

    def weigh(remaining: list[int], offset: int) -> Array:
        if not remaining:
            # One index into shifted views is twice as fast as shifted indices into one array.
            return take(rows[offset : offset + length], corner)
        i, *rest = remaining
        terms = (
            weight.reshape(weight.shape + (1,) * len(channels))
            * weigh(rest, offset + j * strides[i])
            for j, weight in enumerate(located[i][1])
        )
        return functools.reduce(operator.iadd, terms)

    return weigh(list(located), 0)

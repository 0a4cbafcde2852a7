"""The jumps of one path over a time in which nothing else moves it, by Gillespie's algorithm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._problem.model import Model
from .region import Region, State

# The normal numbers that seed them.
SEEDS = 2
_MOST_JUMPS = 10**4


class Jumped(NamedTuple):
    s: State
    gain: Array  # The rewards, and any exit value.
    has_left: Array


def jumped(
    model: Model,
    region: Region,
    t: Array,
    s: State,
    a: Array,
    duration: Array,
    seeds: Float[Array, " 2"],
) -> Jumped:
    bits = jax.lax.bitcast_convert_type(seeds.astype(jnp.float32), jnp.uint32)

    def jump(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        last, left, count = carry
        key = jax.random.fold_in(jax.random.wrap_key_data(bits, impl="threefry2x32"), count)
        wait, which, chance = jax.random.uniform(key, (3,), s.dtype, jnp.finfo(s.dtype).tiny)
        rates = [x.rates(t, last.s, a) for x in model.jumps]
        totals = jnp.cumsum(jnp.stack([x.sum() for x in rates]))
        marks = [x.marks.drawn(chance, y) for x, y in zip(model.jumps, rates, strict=True)]
        each = [
            (x.to(t, last.s, a, y), x.reward(t, last.s, a, y))
            for x, y in zip(model.jumps, marks, strict=True)
        ]
        k = (totals[:-1] < which * totals[-1]).sum()
        to, reward = (jnp.stack(x)[k] for x in zip(*each, strict=True))
        ends, paid = model.exit_at(t, to)
        after = Jumped(jnp.where(ends, to, region.clip(to)), last.gain + reward + paid, ends)
        left += jnp.log(wait) / totals[-1]
        return jax.tree.map(lambda x, y: jnp.where(left > 0, x, y), after, last), left, count + 1

    def goes_on(carry: tuple[Any, ...]) -> Array:
        return (carry[1] > 0) & ~carry[0].has_left & (carry[2] < _MOST_JUMPS)

    first = Jumped(s, jnp.zeros((), s.dtype), jnp.array(False))
    return jax.lax.while_loop(goes_on, jump, (first, duration, 0))[0]

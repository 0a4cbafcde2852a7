"""Simulate the jumps of one path, with no drift or noise between them, by Gillespie's algorithm.

A jump occurs when the integral of the total rate passes an arrival of a Poisson clock of rate 1.
One clock runs from one decision to the next, so that paths with different sub-steps see nearly the
same jumps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._problem.model import Model
from .region import Region, State

# The number of standard normal draws that seed a clock.
SEEDS = 2
_MOST_JUMPS = 10**4


class Clock(NamedTuple):
    key: Array
    arrivals: Array
    spent: Array  # The integral of the rate since the last arrival.

    @staticmethod
    def of(seeds: Float[Array, " 2"]) -> "Clock":
        bits = jax.lax.bitcast_convert_type(seeds.astype(jnp.float32), jnp.uint32)
        return Clock(bits, jnp.array(0), jnp.zeros((), seeds.dtype))


class Jumped(NamedTuple):
    s: State
    gain: Array  # The rewards, and any exit value.
    has_left: Array
    clock: Clock


def jumped(
    model: Model, region: Region, t: Array, s: State, a: Array, duration: Array, clock: Clock
) -> Jumped:
    def jump(carry: tuple[Jumped, Array]) -> tuple[Jumped, Array]:
        last, left = carry
        bits, count, spent = last.clock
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
        destination, gain = jnp.where(ends, to, region.clip(to)), last.gain + reward + paid
        after = Jumped(destination, gain, ends, Clock(bits, count + 1, 0 * spent))
        waited = last._replace(clock=Clock(bits, count, spent + left * totals[-1]))
        left += (jnp.log(wait) + spent) / totals[-1]
        return jax.tree.map(lambda x, y: jnp.where(left > 0, x, y), after, waited), left

    def goes_on(carry: tuple[Jumped, Array]) -> Array:
        last, left = carry
        return (left > 0) & ~last.has_left & (last.clock.arrivals < clock.arrivals + _MOST_JUMPS)

    first = Jumped(s, jnp.zeros((), s.dtype), jnp.array(False), clock)
    return jax.lax.while_loop(goes_on, jump, (first, duration))[0]

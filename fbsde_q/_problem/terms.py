"""Jumps and interventions in the form that the solvers read: traced, and maximising."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .choices import Choices
from .marks import Marks
from .sets import Discrete
from .tracing import Traced


class JumpTerm(Record):
    """Its functions are of (t, s, a, mark). A `Switching` has a mark for each value of its axis."""

    FUNCTIONS: ClassVar = ("rate", "to", "reward")

    name: str = eqx.field(static=True)
    rate: Traced  # Each mark arrives at this rate times its weight.
    to: Traced
    reward: Traced
    marks: Marks
    reads_action: bool = eqx.field(static=True)
    reads_time: bool = eqx.field(static=True)

    def thinned(self, cells: int) -> "JumpTerm":
        return dataclasses.replace(self, marks=self.marks.thinned(cells))

    def sampled(self, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        """Its functions, at a few marks."""
        return dataclasses.replace(self, marks=self.marks.few)(t, s, a)

    def rates(self, t: Array, s: Array, a: Array) -> Array:
        """That of each listed mark, or of a whole continuous law."""
        if self.marks.is_continuous:
            return jnp.maximum(self.rate(t, s, a, jnp.zeros(())), 0)[None]
        return jnp.maximum(self(t, s, a)[0], 0)

    def __call__(
        self, t: Array, s: Array, a: Array
    ) -> tuple[Float[Array, " marks"], Float[Array, "marks n"], Float[Array, " marks"]]:
        """The rate of each mark, where it leads, and its reward. What cannot happen stays at s."""

        def one(mark: Array, weight: Array) -> tuple[Array, Array, Array]:
            rate, to, reward = (f(t, s, a, mark) for f in (self.rate, self.to, self.reward))
            can = (rate > 0) & (weight > 0)
            return weight * rate, jnp.where(can, to, s), jnp.where(can, reward, 0)

        return jax.vmap(one)(
            *(jnp.asarray(x, float) for x in (self.marks.values, self.marks.weights))
        )


class EventTerm(Record):
    """Its functions are of (t, s)."""

    FUNCTIONS: ClassVar = ("to", "reward")

    name: str = eqx.field(static=True)
    to: Traced
    reward: Traced
    dates: Float[AnyArray, " count"]
    # The most dates that one decision can hold, if that is known. A trace needs a fixed count.
    most_in_a_step: int | None = eqx.field(static=True, default=None)

    def sampled(self, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        """Its functions, on the nearest date."""
        return self.to(self.nearest(t), s), self.reward(self.nearest(t), s)

    def nearest(self, t: Array) -> Array:
        """The date that is nearest to `t`."""
        dates = jnp.asarray(self.dates, float)
        return dates[abs(dates - t).argmin()]


class InterventionTerm(Record):
    """Its functions are of (t, s, choice). For a push, `to` is the direction."""

    FUNCTIONS: ClassVar = ("to", "reward")

    name: str = eqx.field(static=True)
    to: Traced
    reward: Traced
    choices: Choices
    is_push: bool = eqx.field(static=True)

    def __call__(self, t: Array, s: Array, choice: Array) -> tuple[Array, Array]:
        """`to` and the reward. What is not allowed goes nowhere."""
        reward = self.reward(t, s, choice)
        return jnp.where(reward > -jnp.inf, self.to(t, s, choice), s * (not self.is_push)), reward

    def sampled(self, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        """Its functions, at a few choices. The reward of one that is not allowed reads as 0."""
        to, reward = jax.vmap(self, (None, None, 0))(t, s, jnp.asarray(self.examples))
        return to, jnp.where(reward == -jnp.inf, 0, reward)

    @property
    def examples(self) -> Float[AnyArray, "count k"]:
        """List some choices, from end to end."""
        return floats(self.choices.examples)


def switching_functions(generator: Any, part: Discrete, axes: slice) -> dict[str, Any]:
    """Those of a jump whose mark is the number of the value that it leads to."""
    values = floats(part.values)

    def rate(t: Array, s: Array, a: Array, mark: Array) -> Array:
        i, j = abs(s[axes] - values).sum(axis=1).argmin(), mark.astype(int)
        return jnp.where(i == j, 0, generator(t, s, a)[i, j])

    def to(t: Array, s: Array, a: Array, mark: Array) -> Array:
        return s.at[axes].set(jnp.asarray(values)[mark.astype(int)])

    return {"rate": rate, "to": to, "reward": lambda *point: jnp.zeros(())}

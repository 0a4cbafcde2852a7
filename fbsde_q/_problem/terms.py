"""Jumps and interventions as the solvers use them: traced, and posed as a maximisation."""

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
    """A traced `Jump` or `Switching`, whose functions take (t, s, a, mark).

    A `Switching` has one mark for each value of its axis.
    """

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
        """Evaluate the rates, destinations and rewards at a few marks."""
        return dataclasses.replace(self, marks=self.marks.few)(t, s, a)

    def rates(self, t: Array, s: Array, a: Array) -> Array:
        """Return the rate of each discrete mark, or the one total rate of continuous marks."""
        if self.marks.is_continuous:
            return jnp.maximum(self.rate(t, s, a, jnp.zeros(())), 0)[None]
        return jnp.maximum(self(t, s, a)[0], 0)

    def __call__(
        self, t: Array, s: Array, a: Array
    ) -> tuple[Float[Array, " marks"], Float[Array, "marks n"], Float[Array, " marks"]]:
        """Return the rate, the destination and the reward of each mark.

        A mark that cannot occur gets the destination `s` and the reward 0.
        """

        def one(mark: Array, weight: Array) -> tuple[Array, Array, Array]:
            rate, to, reward = (f(t, s, a, mark) for f in (self.rate, self.to, self.reward))
            can = (rate > 0) & (weight > 0)
            return weight * rate, jnp.where(can, to, s), jnp.where(can, reward, 0)

        return jax.vmap(one)(
            *(jnp.asarray(x, float) for x in (self.marks.values, self.marks.weights))
        )


class EventTerm(Record):
    """A traced `Event`, whose functions take (t, s)."""

    FUNCTIONS: ClassVar = ("to", "reward")

    name: str = eqx.field(static=True)
    to: Traced
    reward: Traced
    dates: Float[AnyArray, " count"]
    # The most dates between two decisions, if that is known. Traced code needs a fixed count.
    # It only shortens a loop, so a file leaves it out.
    most_in_a_step: int | None = eqx.field(static=True, default=None, metadata={"stored": False})

    def sampled(self, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        """Evaluate the destination and the reward on the date nearest to `t`."""
        return self.to(self.nearest(t), s), self.reward(self.nearest(t), s)

    def nearest(self, t: Array) -> Array:
        """Return the date that is nearest to `t`."""
        dates = jnp.asarray(self.dates, float)
        return dates[abs(dates - t).argmin()]


class InterventionTerm(Record):
    """A traced `Impulse` or `Push`, whose functions take (t, s, choice).

    For a push, `to` is the direction.
    """

    FUNCTIONS: ClassVar = ("to", "reward")

    name: str = eqx.field(static=True)
    to: Traced
    reward: Traced
    choices: Choices
    is_push: bool = eqx.field(static=True)

    def __call__(self, t: Array, s: Array, choice: Array) -> tuple[Array, Array]:
        """Return `to` and the reward. A forbidden choice leaves the state unchanged."""
        reward = self.reward(t, s, choice)
        return jnp.where(reward > -jnp.inf, self.to(t, s, choice), s * (not self.is_push)), reward

    def sampled(self, t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        """Evaluate `to` and the reward at a few choices. A forbidden choice gets the reward 0."""
        to, reward = jax.vmap(self, (None, None, 0))(t, s, jnp.asarray(self.examples))
        return to, jnp.where(reward == -jnp.inf, 0, reward)

    @property
    def examples(self) -> Float[AnyArray, "count k"]:
        """A few choices that span the set."""
        return floats(self.choices.examples)


def switching_functions(generator: Any, part: Discrete, axes: slice) -> dict[str, Any]:
    """Express a `Switching` as the functions of a jump whose mark indexes the next value."""
    values = floats(part.values)

    def rate(t: Array, s: Array, a: Array, mark: Array) -> Array:
        i, j = abs(s[axes] - values).sum(axis=1).argmin(), mark.astype(int)
        return jnp.where(i == j, 0, generator(t, s, a)[i, j])

    def to(t: Array, s: Array, a: Array, mark: Array) -> Array:
        return s.at[axes].set(jnp.asarray(values)[mark.astype(int)])

    return {"rate": rate, "to": to, "reward": lambda *point: jnp.zeros(())}

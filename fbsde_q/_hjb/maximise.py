"""Maximisation over the actions at many points at once, with no first-order condition.

A scan of the whole set finds the highest peak. In a box, a trust-region method then climbs it.
A box that the survey has cut into pieces is scanned and climbed in each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray
from .._bellman.climb import Actions, Climb, Incumbent, Objective, Retract, best_of, central
from .._problem.choices import Choices

_ANCHOR_TRIES = 256


class Search(NamedTuple):
    choices: Choices
    objective: Objective
    is_feasible: Objective | None
    shape: tuple[int, ...]
    precision: float  # The machine epsilon of the user's functions and of their arguments.
    retract: Retract | None = None

    def scan(self, first: Any, count: Any, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
        """Improve `best`, a value and its action, by scanning `count` blocks from block `first`."""

        def block(k: Array, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
            return best_of(self.objective, self._spread(self.choices.block(k)), best)[:2]

        return jax.lax.fori_loop(first, first + count, block, best)

    def anchor(self) -> Actions | None:
        """Find an action well inside the feasible part of a box, or None if no anchor is needed."""
        if self.is_feasible is None or not self.choices.is_box:
            return None
        blocks = self.choices.blocks[: _ANCHOR_TRIES // 8].swapaxes(0, 1)
        tries = self._spread(blocks.reshape(len(blocks), -1)[:, :_ANCHOR_TRIES])
        return central(tries, self.is_feasible(tries))

    def start(self) -> Incumbent:
        a = jnp.broadcast_to(
            self._spread(self.choices.block(0)[:, :1])[:, 0],
            (self.choices.dim, *self.shape),
        )
        return Incumbent(a, jnp.full(a.shape, jnp.inf))

    def __call__(
        self,
        last: Incumbent,
        blocks: Any,
        anchor: Actions | None,
        tolerance: Callable[[Array], Array],
        lead: Array | float = 0.0,
    ) -> Incumbent:
        """Find the best actions, starting from the `last` and from a scan of `blocks` blocks.

        In a box, another action must beat the last one by more than `lead`. `tolerance` maps a
        value of the objective to the gain that is too small to pursue.
        """
        none = jnp.full(self.shape, -jnp.inf), last.actions
        if self.choices.is_single:
            return last
        if not self.choices.moving:
            members = self._spread(self.choices.block(0))
            return last._replace(actions=best_of(self.objective, members, none)[1])
        if not self.choices.is_box or self.choices.pieces is not None:
            return self._by_branches(last, blocks, tolerance, lead)
        known = (
            last.actions[:, None] if anchor is None else jnp.stack([last.actions, anchor], axis=1)
        )
        value, a, heights = best_of(self.objective, known, none)
        leads = heights[0] + lead > value
        first = jnp.where(leads, heights[0] + lead, value), jnp.where(leads, last.actions, a)
        value, a = self.scan(0, blocks, first)
        radius = jnp.where((a == last.actions).all(axis=0), last.radius, jnp.inf)
        box = self.choices.ends, self.choices.units
        climb = Climb(*box, self.objective, self.is_feasible, self.precision, self.retract)
        return climb(value, a, radius, anchor, tolerance)

    def _by_branches(self, last: Incumbent, blocks: Any, tolerance: Any, lead: Any) -> Incumbent:
        """Search each piece of the box for each value of the discrete axes, and keep the best."""
        choices = self.choices
        members, moving = jnp.asarray(choices.members, float), np.array(choices.moving)
        pieces = jnp.asarray(
            choices.ends[None] if choices.pieces is None else choices.pieces, float
        )

        def branch(k: Array, best: tuple[Array, Incumbent]) -> tuple[Array, Incumbent]:
            member, ends = members[k // len(pieces)], pieces[k % len(pieces)]

            def whole(function: Any) -> Any:
                return function and (lambda a: function(choices.joined(a, member)))

            def retract(*ends: Array) -> Array:
                return self.retract(*(choices.joined(x, member) for x in ends))[moving]  # type: ignore[misc]

            functions = whole(self.objective), whole(self.is_feasible)
            inner = Search(
                choices.within(ends),
                *functions,
                self.shape,
                self.precision,
                self.retract and retract,
            )
            start = last.actions[moving].clip(*self._spread(ends))
            is_last = (choices.joined(start, member) == last.actions).all(axis=0)
            known = Incumbent(start, jnp.where(is_last, last.radius[moving], jnp.inf))
            incumbent = inner(known, blocks, inner.anchor(), tolerance, lead)
            value = inner.objective(incumbent.actions) + lead * is_last
            new = value, Incumbent(*(choices.joined(x, member) for x in incumbent))
            return jax.tree.map(lambda x, y: jnp.where(value > best[0], x, y), new, best)

        none = jnp.full(self.shape, -jnp.inf), last
        return jax.lax.fori_loop(0, len(members) * len(pieces), branch, none)[1]

    def _spread(self, tries: Float[AnyArray, "m tries"]) -> Array:
        return jnp.asarray(tries, float).reshape(*tries.shape, *[1] * len(self.shape))

"""The best action at many points at once, with no first-order condition.

A scan of the whole set finds the highest peak. In a box, a trust-region method then climbs it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.stats import qmc

from .._arrays import floats
from .._bellman.climb import Actions, Climb, Incumbent, Objective, Retract, best_of, central
from .._problem.product import Product
from .._problem.sets import Box, Discrete

MOST_BLOCKS = 256
# An infinite end of a box stands for this.
LARGEST_ACTION = 1e8
# The points on each axis of the first block of a scan, by the number of axes.
_FIRST_BLOCK = {1: 9, 2: 5, 3: 3}
_ANCHOR_TRIES = 256


class Search(NamedTuple):
    choices: Box | Discrete
    objective: Objective
    is_feasible: Objective | None
    shape: tuple[int, ...]
    precision: float  # The rounding of the user's functions, and of the actions that they see.
    retract: Retract | None = None

    def scan(self, first: Any, count: Any, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
        """The better of `best` and the actions in `count` blocks from the `first` on."""
        blocks = jnp.asarray(scan_blocks(self.choices), float)

        def block(k: Array, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
            return best_of(self.objective, self._spread(blocks[k % len(blocks)]), best)[:2]

        return jax.lax.fori_loop(first, first + count, block, best)

    def anchor(self) -> Actions | None:
        """A point well inside the feasible part of a box: its centre, if that is feasible."""
        if self.is_feasible is None or isinstance(self.choices, Discrete | Product):
            return None
        blocks = scan_blocks(self.choices)
        tries = self._spread(
            jnp.asarray(np.hstack([*blocks[: _ANCHOR_TRIES // 8]])[:, :_ANCHOR_TRIES], float)
        )
        return central(tries, self.is_feasible(tries))

    def start(self) -> Incumbent:
        a = jnp.broadcast_to(
            self._spread(floats(scan_blocks(self.choices)[0, :, :1]))[:, 0],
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
        """From a scan of so many `blocks`, and from the `last`, which has a `lead` in a box.

        `tolerance` is the gain to forgo, for a given value.
        """
        none = jnp.full(self.shape, -jnp.inf), last.actions
        if isinstance(self.choices, Discrete):
            return (
                last._replace(actions=self.scan(0, 1, none)[1])
                if len(self.choices.values) > 1
                else last
            )
        if isinstance(self.choices, Product):
            return self._by_members(self.choices, last, blocks, tolerance, lead)
        known = (
            last.actions[:, None] if anchor is None else jnp.stack([last.actions, anchor], axis=1)
        )
        value, a, heights = best_of(self.objective, known, none)
        leads = heights[0] + lead > value
        first = jnp.where(leads, heights[0] + lead, value), jnp.where(leads, last.actions, a)
        value, a = self.scan(0, blocks, first)
        radius = jnp.where((a == last.actions).all(axis=0), last.radius, jnp.inf)
        ends = np.clip([self.choices.low, self.choices.high], -LARGEST_ACTION, LARGEST_ACTION)
        climb = Climb(ends, self.objective, self.is_feasible, self.precision, self.retract)
        return climb(value, a, radius, anchor, tolerance)

    def _by_members(
        self, choices: Product, last: Incumbent, blocks: Any, tolerance: Any, lead: Any
    ) -> Incumbent:
        """The best of a search over the continuous axes for each value of the discrete ones."""
        members, moving = jnp.asarray(choices._members, float), np.array(choices._moving)

        def branch(k: Array, best: tuple[Array, Incumbent]) -> tuple[Array, Incumbent]:
            def whole(function: Any) -> Any:
                return function and (lambda a: function(choices._with(a, members[k])))

            def retract(*ends: Array) -> Array:
                return self.retract(*(choices._with(x, members[k]) for x in ends))[moving]  # type: ignore[misc]

            functions = whole(self.objective), whole(self.is_feasible)
            inner = Search(
                choices._box, *functions, self.shape, self.precision, self.retract and retract
            )
            start = last.actions[moving]
            is_last = (choices._with(start, members[k]) == last.actions).all(axis=0)
            known = Incumbent(start, jnp.where(is_last, last.radius[moving], jnp.inf))
            found = inner(known, blocks, inner.anchor(), tolerance, lead)
            value = inner.objective(found.actions) + lead * is_last
            new = value, Incumbent(*(choices._with(x, members[k]) for x in found))
            return jax.tree.map(lambda x, y: jnp.where(value > best[0], x, y), new, best)

        return jax.lax.fori_loop(0, len(members), branch, (jnp.full(self.shape, -jnp.inf), last))[1]

    def _spread(self, tries: Float[Array, "m tries"]) -> Array:
        return tries.reshape(*tries.shape, *[1] * len(self.shape))


@functools.lru_cache(maxsize=64)
def scan_blocks(choices: Box | Discrete) -> Float[np.ndarray, "blocks m tries"]:
    """A finite set is one block. A box has an even grid with its corners, then Sobol points."""
    if isinstance(choices, Discrete):
        return choices.values.T[None]
    if isinstance(choices, Product):
        blocks, members = scan_blocks(choices._box), choices._members
        found = np.empty((MOST_BLOCKS, choices.dim, len(members), blocks.shape[-1]))
        is_moving = np.isin(np.arange(choices.dim), choices._moving)
        found[:, is_moving], found[:, ~is_moving] = blocks[:, :, None], members.T[..., None]
        return found.reshape(MOST_BLOCKS, choices.dim, -1)
    m, side = choices.dim, _FIRST_BLOCK[choices.dim]
    even = np.indices((side,) * m).reshape(m, -1).T / (side - 1)
    unit = np.vstack([even, _sobol(m)])[: MOST_BLOCKS * len(even)]
    return choices._at(unit, LARGEST_ACTION).reshape(MOST_BLOCKS, -1, m).swapaxes(1, 2)


@functools.cache
def _sobol(m: int) -> np.ndarray:
    return qmc.Sobol(m, seed=0).random(2**13)

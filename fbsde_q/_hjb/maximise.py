"""The best action at many points at once, with no first-order condition.

A scan of the whole set finds the highest peak. In a box, a derivative-free trust-region method then
climbs it: each round fits a quadratic to a stencil and tries its Newton step, so a smooth peak or a
ridge takes a few rounds, and a kink or a jump leaves a pattern search. A trial action that is not
feasible is drawn back to the edge of the feasible set, along the line to a point inside.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.stats import qmc

from .._arrays import along, floats
from .._bellman.constraints import feasible_end
from .._problem.sets import Box, Discrete

# The values at actions of shape (m, *points), or at several tries, (m, tries, *points).
Objective = Callable[[Array], Array]
Actions = Float[Array, "m *points"]

MOST_BLOCKS = 256
# An infinite end of a box stands for this.
LARGEST_ACTION = 1e8
# The points on each axis of the first block of a scan, by the number of axes.
_FIRST_BLOCK = {1: 9, 2: 5, 3: 3}
_MOST_ROUNDS = 30
_LENGTHS = (1, 1 / 4, 1 / 16)  # Of the Newton step.
_LONGEST_STEP = 64  # In radii.
_SHRINK, _GROW = 16, 4  # The most by which a round changes a radius.
_ANCHOR_TRIES = 256


class Incumbent(NamedTuple):
    """The best actions so far, and the radii of the stencils that last tested them."""

    actions: Actions
    radius: Actions


class Search(NamedTuple):
    choices: Box | Discrete
    objective: Objective
    is_feasible: Objective | None
    shape: tuple[int, ...]
    precision: float  # The rounding of the user's functions, and of the actions that they see.

    def scan(self, first: Any, count: Any, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
        """The better of `best` and the actions in `count` blocks from the `first` on."""
        blocks = jnp.asarray(scan_blocks(self.choices), float)

        def block(k: Array, best: tuple[Array, Actions]) -> tuple[Array, Actions]:
            return self._best_of(self._spread(blocks[k % len(blocks)]), best)[:2]

        return jax.lax.fori_loop(first, first + count, block, best)

    def anchor(self) -> Actions | None:
        """A point well inside the feasible part of a box: its centre, if that is feasible."""
        if self.is_feasible is None or isinstance(self.choices, Discrete):
            return None
        blocks = scan_blocks(self.choices)
        tries = self._spread(
            jnp.asarray(np.hstack([*blocks[: _ANCHOR_TRIES // 8]])[:, :_ANCHOR_TRIES], float)
        )
        allowed = self.is_feasible(tries)
        centre = (tries * allowed).sum(axis=1) / jnp.maximum(allowed.sum(axis=0), 1)
        distance = jnp.where(allowed, abs(tries - centre[:, None]).sum(axis=0), jnp.inf)
        return _picked(tries, distance.argmin(axis=0))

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
    ) -> Incumbent:
        """From a scan of so many `blocks` and from the `last`. `tolerance` is for a given value."""
        none = jnp.full(self.shape, -jnp.inf), last.actions
        if isinstance(self.choices, Discrete):
            return (
                last._replace(actions=self.scan(0, 1, none)[1])
                if len(self.choices.values) > 1
                else last
            )
        known = (
            last.actions[:, None] if anchor is None else jnp.stack([last.actions, anchor], axis=1)
        )
        value, a = self.scan(0, blocks, self._best_of(known, none)[:2])
        radius = jnp.where((a == last.actions).all(axis=0), last.radius, jnp.inf)
        return self._climb(value, a, radius, anchor, tolerance)

    def _climb(
        self,
        value: Array,
        a: Actions,
        radius: Actions,
        anchor: Actions | None,
        tolerance: Callable[[Array], Array],
    ) -> Incumbent:
        assert isinstance(self.choices, Box)
        m, ndim = self.choices.dim, len(self.shape)
        ends = np.clip([self.choices.low, self.choices.high], -LARGEST_ACTION, LARGEST_ACTION)
        low, high = (along(floats(x), 0, 1 + ndim) for x in ends)
        offsets = self._spread(jnp.asarray(_stencil(m), float))
        lengths = along(floats(_LENGTHS), 1, 2 + ndim)

        first = jnp.clip(abs(a) / 8, jnp.minimum(high - low, 1) / 256, (high - low) / 64)

        def admitted(tries: Array) -> Array:
            tries = jnp.clip(tries, low[:, None], high[:, None])
            if anchor is None or self.is_feasible is None:
                return tries
            inside = jnp.broadcast_to(anchor[:, None], tries.shape)
            edge = feasible_end(self.is_feasible, inside, tries, halvings=30)
            return jnp.where(self.is_feasible(tries), tries, edge)

        def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
            old, a, radius, _, number = state
            base, inward = a, a[:, None][:, :0]
            if anchor is not None and self.is_feasible is not None:
                # Past the edge of the feasible set, the objective of retracted actions is smooth.
                ray = jnp.nan_to_num((a - anchor) / abs((a - anchor) / radius).max(axis=0))
                is_on_edge = ~self.is_feasible(jnp.clip(a + ray / 512, low, high))
                base = jnp.clip(a + 4 * ray * is_on_edge, low, high)
                inward = a[:, None] - lengths**2 * ray[:, None]
            centre = jnp.clip(base, low + radius, high - radius)
            tries = admitted(centre[:, None] + radius[:, None] * offsets)
            value, near, heights = self._best_of(tries, (old, a))
            slope, curvature = _quadratic(heights, (base - centre) / radius)
            is_held = [
                ((x <= lowest) & (rise < 0)) | ((x >= highest) & (rise > 0))
                for x, lowest, highest, rise in zip(base, low, high, slope, strict=True)
            ]
            step = _newton_step(slope, curvature, is_held)
            tries = base[:, None] + lengths * (radius * step)[:, None]
            tries = admitted(jnp.concatenate([tries, inward], axis=1))
            value, new, _ = self._best_of(tries, (value, near))
            # For a concave function, the second differences bound what a smaller stencil can gain.
            bends, allowed = [abs(curvature[i][i]) for i in range(m)], tolerance(value)
            allowed += 4 * self.precision * sum(map(jnp.multiply, map(abs, slope), abs(a) / radius))
            drop = functools.reduce(
                jnp.maximum, jnp.where(heights > -jnp.inf, abs(heights - old), 0)
            )
            bend = functools.reduce(jnp.maximum, bends)
            is_short = jnp.maximum(value - old, jnp.where(bend < jnp.inf, bend / 4, drop)) > allowed
            # The stencil is just wide enough for its second differences to show above rounding.
            fitting = jnp.where(
                jnp.isfinite(jnp.stack(bends)), jnp.sqrt(allowed / jnp.stack(bends)), 1 / 4
            )
            factor = jnp.where(
                abs(new - a) > _LONGEST_STEP / 2 * radius,
                _GROW,
                jnp.fmin(jnp.fmax(fitting, 1 / _SHRINK), _GROW),
            )
            factor = jnp.where(is_short & (value == old), jnp.minimum(factor, 1), factor)
            smallest = 8 * self.precision * abs(new) + jnp.finfo(a.dtype).tiny ** 0.25
            radius = jnp.clip(
                radius * factor, smallest, jnp.minimum((high - low) / 4, abs(new) + first)
            )
            return value, new, radius, is_short.any(), number + 1

        state = value, a, jnp.minimum(radius, first), jnp.array(True), 0
        found = jax.lax.while_loop(lambda x: x[3] & (x[4] < _MOST_ROUNDS), improve, state)
        return Incumbent(*found[1:3])

    def _spread(self, tries: Float[Array, "m tries"]) -> Array:
        return tries.reshape(*tries.shape, *[1] * len(self.shape))

    def _best_of(self, tries: Array, best: tuple[Array, Actions]) -> tuple[Array, Actions, Array]:
        """The better of `best` and the `tries`, and the heights of those."""
        # A loop, or XLA would compute the heights anew for each use.
        heights, (value, a) = jax.lax.map(self.objective, tries.swapaxes(0, 1)), best
        for k, height in enumerate(heights):
            value, a = jnp.maximum(value, height), jnp.where(height > value, tries[:, k], a)
        return value, a, heights


@functools.lru_cache(maxsize=64)
def scan_blocks(choices: Box | Discrete) -> Float[np.ndarray, "blocks m tries"]:
    """A finite set is one block. A box has an even grid with its corners, then Sobol points."""
    if isinstance(choices, Discrete):
        return choices.values.T[None]
    m, side = choices.dim, _FIRST_BLOCK[choices.dim]
    even = np.indices((side,) * m).reshape(m, -1).T / (side - 1)
    unit = np.vstack([even, _sobol(m)])[: MOST_BLOCKS * len(even)]
    return choices._at(unit, LARGEST_ACTION).reshape(MOST_BLOCKS, -1, m).swapaxes(1, 2)


@functools.cache
def _sobol(m: int) -> np.ndarray:
    return qmc.Sobol(m, seed=0).random(2**13)


def _picked(tries: Array, index: Int[Array, "*points"]) -> Actions:
    whole = jnp.broadcast_to(tries, (*tries.shape[:2], *index.shape))
    return jnp.take_along_axis(whole, index[None, None], axis=1)[:, 0]


def _stencil(m: int) -> Float[np.ndarray, "m tries"]:
    """The centre; both ways along each axis; and both ways along a diagonal of each pair."""
    axes = list(np.eye(m))
    ways = [*axes, *(x + y for x, y in itertools.combinations(axes, 2))]
    return np.transpose([np.zeros(m), *(sign * way for way in ways for sign in (1, -1))])


def _quadratic(heights: Array, at: Actions) -> tuple[list[Array], list[list[Array]]]:
    """The gradient `at` a point and the Hessian, in radii, of the quadratic through the stencil."""
    m, ahead, behind = len(at), heights[1::2], heights[2::2]
    bends = ahead + behind - 2 * heights[0]
    curvature = [[bends[i]] * m for i in range(m)]
    for k, (i, j) in enumerate(itertools.combinations(range(m), 2), m):
        curvature[i][j] = curvature[j][i] = (bends[k] - bends[i] - bends[j]) / 2
    slopes = [
        (ahead[i] - behind[i]) / 2 + sum(map(jnp.multiply, curvature[i], at)) for i in range(m)
    ]
    return slopes, curvature


def _newton_step(slope: list[Array], curvature: list[list[Array]], is_held: list[Array]) -> Actions:
    """By Gaussian elimination. Pivots are raised so that the step climbs, and is not too long."""
    m, b = len(slope), [jnp.where(held, 0, x) for held, x in zip(is_held, slope, strict=True)]
    free = [[-curvature[i][j] * ~(is_held[i] | is_held[j]) for j in range(m)] for i in range(m)]
    for i in range(m):
        least = abs(b[i]) / _LONGEST_STEP + jnp.finfo(b[i].dtype).tiny ** 0.5
        free[i][i] = jnp.maximum(abs(free[i][i]), least)
        for j in range(i + 1, m):
            share = free[j][i] / free[i][i]
            free[j] = [x - share * y for x, y in zip(free[j], free[i], strict=True)]
            b[j] = b[j] - share * b[i]
    for i in reversed(range(m)):
        b[i] = (b[i] - sum(free[i][j] * b[j] for j in range(i + 1, m))) / free[i][i]
    return jnp.stack([jnp.where(jnp.isfinite(x), x, 0) for x in b])

"""Derivative-free local maximisation over a box of actions, at many points at once.

This is a trust-region method. Each round fits a quadratic on a stencil and tries its Newton step,
so a smooth peak or a ridge takes a few rounds. At a kink or a discontinuity it becomes a pattern
search. An infeasible trial action is drawn back to the edge of the feasible set, along the line to
a feasible point, the anchor.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, along, floats

# Maps actions of shape (m, *points), or trials of shape (m, tries, *points), to their values.
Objective = Callable[[Array], Array]
# Given anchors and trials, replaces each infeasible trial by the last feasible point toward it.
Retract = Callable[[Array, Array], Array]
Actions = Float[Array, "m *points"]

_MOST_ROUNDS = 30
HALVINGS = 30
_LENGTHS = (1, 1 / 4, 1 / 16)  # The fractions of the Newton step that are tried.
LONGEST_STEP = 64  # In units of the stencil's radius.
_SHRINK, _GROW = 16, 4  # The most by which a round changes a radius.


class Incumbent(NamedTuple):
    """The best actions so far, and the radii of the stencils that last tested them."""

    actions: Actions
    radius: Actions


class Climb(NamedTuple):
    ends: Float[AnyArray, "2 m"]  # The low and high corners of the box.
    units: Float[AnyArray, " m"]  # The typical size of each action.
    objective: Objective  # It is -inf where an action is not feasible.
    is_feasible: Objective | None
    precision: float  # The relative rounding error of the objective and of its actions.
    retract: Retract | None = None  # The default bisects at every point.

    def __call__(
        self,
        value: Array,
        a: Actions,
        radius: Actions | float,
        anchor: Actions | None,
        tolerance: Callable[[Array], Array],
    ) -> Incumbent:
        """Maximise locally from the actions `a`, at which the objective is `value`.

        `tolerance` maps a value to the gain that is too small to pursue.
        """
        m, ndim = len(a), value.ndim
        low, high, unit = (along(floats(x), 0, 1 + ndim) for x in (*self.ends, self.units))
        offsets = floats(_stencil(m)).reshape(m, -1, *[1] * ndim)
        lengths = along(floats(_LENGTHS), 1, 2 + ndim)

        # A piece of a box may be one point wide, and a radius is a divisor.
        tiny = unit * jnp.finfo(a.dtype).tiny ** 0.25
        width = jnp.maximum(high - low, tiny)
        first = jnp.clip(abs(a) / 8, jnp.minimum(width, unit) / 256, width / 64)

        def admitted(tries: Array) -> Array:
            tries = jnp.clip(tries, low[:, None], high[:, None])
            if anchor is None or self.is_feasible is None:
                return tries
            inside = jnp.broadcast_to(anchor[:, None], tries.shape)
            if self.retract is not None:
                return self.retract(inside, tries)
            edge = feasible_end(self.is_feasible, inside, tries, HALVINGS)
            return jnp.where(self.is_feasible(tries), tries, edge)

        def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
            old, a, radius, _, number = state
            base, on_ray = a, a[:, None][:, :0]
            if anchor is not None and self.is_feasible is not None:
                # Past the edge of the feasible set, the objective of retracted actions is smooth.
                ray = jnp.nan_to_num((a - anchor) / abs((a - anchor) / radius).max(axis=0))
                far = a + _onward(a - anchor, low + radius - a, high - radius - a, least=4 * ray)
                is_on_edge, is_clear = (
                    ~self.is_feasible(jnp.clip(x, low, high)) for x in (a + ray / 512, far)
                )
                outside = jnp.where(is_clear, far, a + 4 * ray)  # The set may not be convex.
                base = jnp.where(is_on_edge, jnp.clip(outside, low, high), a)
                on_ray = jnp.hstack([a[:, None] - lengths**2 * ray[:, None], far[:, None]])
            centre = jnp.clip(base, low + radius, high - radius)
            tries = admitted(centre[:, None] + radius[:, None] * offsets)
            value, near, heights = best_of(self.objective, tries, (old, a))
            slope, curvature = _quadratic(heights, (base - centre) / radius)
            step = step_in_box(slope, curvature, (low - base) / radius, (high - base) / radius)
            tries = base[:, None] + lengths * (radius * step)[:, None]
            tries = admitted(jnp.concatenate([tries, on_ray], axis=1))
            value, new, _ = best_of(self.objective, tries, (value, near))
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
                abs(new - a) > LONGEST_STEP / 2 * radius,
                _GROW,
                jnp.fmin(jnp.fmax(fitting, 1 / _SHRINK), _GROW),
            )
            factor = jnp.where(is_short & (value == old), jnp.minimum(factor, 1), factor)
            smallest = 8 * self.precision * abs(new) + tiny
            radius = jnp.clip(radius * factor, smallest, jnp.minimum(width / 4, abs(new) + first))
            return value, new, radius, is_short.any(), number + 1

        state = value, a, jnp.minimum(radius, first), jnp.array(True), 0
        last = jax.lax.while_loop(lambda x: x[3] & (x[4] < _MOST_ROUNDS), improve, state)
        return Incumbent(*last[1:3])


def _onward(move: Actions, low: Actions, high: Actions, least: Actions) -> Actions:
    """Shorten `move` to fit in [low, high], but not below `least`, which is parallel to it.

    In a thin set a ray from the anchor grazes the edge, so a short move would not get clear of it.
    """
    share = jnp.where(move == 0, 1, jnp.maximum(low / move, high / move)).min(axis=0).clip(0, 1)
    return jnp.where(abs(share * move) > abs(least), share * move, least)


def best_of(
    objective: Objective, tries: Array, best: tuple[Array, Actions]
) -> tuple[Array, Actions, Array]:
    """Return the best value and action among `best` and `tries`, and the values of `tries`."""

    def compared(best: tuple[Array, Actions], a: Actions) -> tuple[tuple[Array, Actions], Array]:
        height = jax.lax.optimization_barrier(objective(a))  # Or XLA computes it for each use.
        return (jnp.maximum(best[0], height), jnp.where(height > best[0], a, best[1])), height

    # A loop, so that the program holds the objective once, however many tries there are.
    (value, a), heights = jax.lax.scan(compared, best, tries.swapaxes(0, 1))
    return value, a, heights


def central(
    tries: Float[Array, "m tries *points"], allowed: Bool[Array, "tries *points"]
) -> Actions:
    """Choose an anchor: among the `allowed` trial actions, the one nearest to their mean."""
    centre = (tries * allowed).sum(axis=1) / jnp.maximum(allowed.sum(axis=0), 1)

    def compared(best: tuple[Array, Actions], each: Any) -> tuple[tuple[Array, Actions], None]:
        a, is_allowed = each
        distance = jnp.where(is_allowed, abs(a - centre).sum(axis=0), jnp.inf)
        return (jnp.minimum(distance, best[0]), jnp.where(distance < best[0], a, best[1])), None

    # On a CPU, this loop is many times faster than an argmin over the first axis.
    first = jnp.full_like(centre[0], jnp.inf), jnp.broadcast_to(tries[:, 0], centre.shape)
    return jax.lax.scan(compared, first, (tries.swapaxes(0, 1), allowed), unroll=8)[0][1]


def feasible_end(allowed: Objective, good: Array, bad: Array, halvings: int) -> Array:
    """Bisect between allowed points and forbidden ones, and return the last allowed points."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_good = allowed(middle)
        return jnp.where(is_good, middle, ends[0]), jnp.where(is_good, ends[1], middle)

    return jax.lax.fori_loop(0, halvings, halve, (good, bad))[0]


def _stencil(m: int) -> Float[np.ndarray, "m tries"]:
    """List the offsets: 0, +-e_i for each axis, and +-(e_i + e_j) for each pair of axes."""
    axes = list(np.eye(m))
    ways = [*axes, *(x + y for x, y in itertools.combinations(axes, 2))]
    return np.transpose([np.zeros(m), *(sign * way for way in ways for sign in (1, -1))])


def _quadratic(heights: Array, at: Actions) -> tuple[list[Array], list[list[Array]]]:
    """Fit a quadratic on the stencil. Return its gradient at `at` and its Hessian, in radii."""
    m, ahead, behind = len(at), heights[1::2], heights[2::2]
    bends = ahead + behind - 2 * heights[0]
    curvature = [[bends[i]] * m for i in range(m)]
    for k, (i, j) in enumerate(itertools.combinations(range(m), 2), m):
        curvature[i][j] = curvature[j][i] = (bends[k] - bends[i] - bends[j]) / 2
    slopes = [
        (ahead[i] - behind[i]) / 2 + sum(map(jnp.multiply, curvature[i], at)) for i in range(m)
    ]
    return slopes, curvature


def step_in_box(
    slope: list[Array], curvature: list[list[Array]], low: Actions, high: Actions
) -> Actions:
    """Take a Newton step within [low, high] by the active-set method.

    The step stops at the first bound that it meets, and the next step follows that bound.
    """
    step, rise = jnp.zeros_like(low), jnp.stack(slope)
    is_held = ((low >= 0) & (rise < 0)) | ((high <= 0) & (rise > 0))
    for _ in slope:
        here = [
            x + sum(map(jnp.multiply, row, step)) for x, row in zip(slope, curvature, strict=True)
        ]
        way = _newton_step(here, curvature, list(is_held))
        room = jnp.where(way == 0, jnp.inf, (jnp.where(way > 0, high, low) - step) / way)
        length = jnp.minimum(room.min(axis=0), 1)
        step, is_held = step + length * way, is_held | (room <= length)
    return step


def _newton_step(slope: list[Array], curvature: list[list[Array]], is_held: list[Array]) -> Actions:
    """Solve for the Newton step by Gaussian elimination, with the `is_held` entries fixed.

    The pivots are modified so that the step goes uphill and is not too long.
    """
    m, b = len(slope), [jnp.where(held, 0, x) for held, x in zip(is_held, slope, strict=True)]
    free = [[-curvature[i][j] * ~(is_held[i] | is_held[j]) for j in range(m)] for i in range(m)]
    for i in range(m):
        least = abs(b[i]) / LONGEST_STEP + jnp.finfo(b[i].dtype).tiny ** 0.5
        free[i][i] = jnp.maximum(abs(free[i][i]), least)
        for j in range(i + 1, m):
            share = free[j][i] / free[i][i]
            free[j] = [x - share * y for x, y in zip(free[j], free[i], strict=True)]
            b[j] = b[j] - share * b[i]
    for i in reversed(range(m)):
        b[i] = (b[i] - sum(free[i][j] * b[j] for j in range(i + 1, m))) / free[i][i]
    return jnp.stack([jnp.where(jnp.isfinite(x), x, 0) for x in b])

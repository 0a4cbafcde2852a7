"""Bound the errors that comparing two quadrature rules for a jump's marks would not reveal.

Both rules end at the same quantiles, and their errors at two discontinuities in the mark may cancel
in the difference. So the user's functions are searched, on the finest rule, for discontinuities and
for heavy tails.
"""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from .._arrays import floats, rounding
from .._batching import map_rows
from .._problem.marks import MOST_CELLS
from .._problem.sampler import Sampler
from .._problem.terms import JumpTerm
from .._survey.scales import Scales

_POINTS = 128
# Differences of this order sum to 2^(order - 1) times the height of a discontinuity, and almost
# vanish on a smooth integrand. A rule errs by up to half that height, and the whole is counted.
_ORDER = 8
# The outermost sixteenth at each end holds at least half as much as all that lies beyond it, for
# tails down to those of a Pareto law of index 1.05.
_TAIL = MOST_CELLS // 16


def unseen_by_marks(sampler: Sampler, cells: int) -> float:
    """Estimate the error in V from discontinuities and heavy tails, for a rule of `cells` cells."""
    laws = [x for x in sampler.model.jumps if x.marks.is_continuous]
    if not laws:
        return 0.0
    box, scales, points = sampler.problem.states, Scales.of(sampler), sampler.draw(_POINTS, 0.2)
    t, s, a = np.split(floats(points[:, sampler.is_feasible(points)].T), [1, 1 + sampler.n], axis=1)
    sizes = floats(np.maximum(box.high - box.low, rounding())), floats(scales.value)
    unseen = (map_rows(Partial(_unseen, x, *sizes), t[:, 0], s, a, batch=_POINTS) for x in laws)
    steps, tails = np.nan_to_num(sum(unseen)).max(axis=0, initial=0)
    return float(scales.lifetime * (steps * max(MOST_CELLS / cells, 1) + tails))


def _unseen(term: JumpTerm, widths: Array, value: Array, t: Array, s: Array, a: Array) -> Array:
    """Return the errors per unit time from discontinuities and from heavy tails.

    A jump across the whole box is taken to change V by `value`.
    """
    rate, to, reward = term(t, s, a)
    moves = jnp.tanh((to - s) / widths)  # The "padding" term covers jumps far outside the box.
    terms = rate[:, None] * jnp.column_stack([reward, value * moves])
    noise = abs(terms) + rate[:, None] * jnp.append(0, value * abs(s) / widths)
    rough = abs(jnp.diff(terms, _ORDER, axis=0)) / 2 ** (_ORDER - 1)
    steps = jnp.maximum(rough - 8 * rounding() * noise[_ORDER // 2 : -_ORDER // 2], 0).sum()
    return jnp.stack([steps, 2 * (abs(terms[:_TAIL, 0].sum()) + abs(terms[-_TAIL:, 0].sum()))])

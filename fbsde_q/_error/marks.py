"""Bound the errors that comparing two quadrature rules for a jump's marks would not reveal.

Both end at the same quantiles, and the errors at two steps in the mark may cancel in their
difference. So the user's functions are searched for steps, on the finest rule, and for heavy tails.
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
from .escape import Scales

_POINTS = 128
# The differences of this order add up to 2^(order - 1) times a step, and leave nothing of a smooth
# integrand. A step costs a rule up to half its height, and the whole height is counted.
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
    found = (map_rows(Partial(_unseen, x, *sizes), t[:, 0], s, a, batch=_POINTS) for x in laws)
    steps, tails = np.nan_to_num(sum(found)).max(axis=0, initial=0)
    return float(scales.lifetime * (steps * max(MOST_CELLS / cells, 1) + tails))


def _unseen(term: JumpTerm, widths: Array, value: Array, t: Array, s: Array, a: Array) -> Array:
    """Return the error rates from steps and from tails. A move across the box is worth `value`."""
    rate, to, reward = term(t, s, a)
    moves = jnp.tanh((to - s) / widths)  # Far out, the padding counts instead.
    terms = rate[:, None] * jnp.column_stack([reward, value * moves])
    noise = abs(terms) + rate[:, None] * jnp.append(0, value * abs(s) / widths)
    rough = abs(jnp.diff(terms, _ORDER, axis=0)) / 2 ** (_ORDER - 1)
    steps = jnp.maximum(rough - 8 * rounding() * noise[_ORDER // 2 : -_ORDER // 2], 0).sum()
    return jnp.stack([steps, 2 * (abs(terms[:_TAIL, 0].sum()) + abs(terms[-_TAIL:, 0].sum()))])

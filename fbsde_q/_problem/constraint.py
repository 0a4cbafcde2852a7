"""State constraints, expressed as a constraint on the action: it must keep the process inside."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._arrays import AnyArray, floats
from .marks import FEW_CELLS
from .terms import JumpTerm

Function = Callable[..., Array]

_FLOW_STEPS = 4  # The number of Runge-Kutta steps between two decisions.


def runge_kutta(field: Callable[[float, Any], Any], h: AnyArray, zero: AnyArray) -> Any:
    """Return the change over one classical step. `field` takes a share of it, and a change so far.

    A constraint is called at many places in a search, where diffrax's step would compile slowly.
    """
    total, slope = zero, zero
    for node, weight in zip((0, 0.5, 0.5, 1), (1, 2, 2, 1), strict=True):
        slope = field(node, node * h * slope)
        total = total + weight * h / 6 * slope
    return total


def keeping_inside(
    problem: Any, given: Mapping[str, Function], jumps: Sequence[JumpTerm], is_held: bool
) -> Function:
    """Combine the user's `feasible`, if `given` has one, with the `"constrain"` boundaries.

    On such a boundary, a feasible action has no noise across it and no outward drift. No jump may
    land beyond it. If the action `is_held` until the next decision, the flow of the drift must
    also stay inside until then, and the action's noise across the boundary must vanish there.
    """
    box, drift = problem.states, given["drift"]
    is_closed = np.transpose(box.boundary) == "constrain"
    low, high = floats(np.where(is_closed, [box.low, box.high], [[-np.inf], [np.inf]]))

    def flows_inside(t: Array, s: Array, a: Array) -> Bool[Array, ""]:
        length = (
            jnp.minimum(problem.delta, problem.horizon - t)
            if problem.horizon < np.inf
            else problem.delta
        )
        h = length / _FLOW_STEPS

        def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def field(u: float, change: Array) -> Array:
                return drift(t + (k + u) * h, jnp.clip(s + carry[0] + change, low, high), a)

            move = carry[0] + runge_kutta(field, h, 0 * s)
            return move, carry[1] & ((low - s <= move) & (move <= high - s)).all()

        return jax.lax.fori_loop(0, _FLOW_STEPS, step, (jnp.zeros_like(s), jnp.array(True)))[1]

    def feasible(t: Array, s: Array, a: Array) -> Array:
        allowed = given["feasible"](t, s, a) > 0 if "feasible" in given else jnp.array(True)
        speed, is_noisy = drift(t, s, a), (given["diffusion"](t, s, a) != 0).any(axis=1)
        leaves = ((s <= low) & (is_noisy | (speed < 0))) | ((s >= high) & (is_noisy | (speed > 0)))
        allowed &= ~leaves.any()
        for jump in jumps:
            allowed &= box._keeps(jump.thinned(FEW_CELLS)(t, s, a)[1]).all()
        if is_held:
            allowed &= flows_inside(t, s, a)
            # Between two decisions, the noise can carry the state to a boundary at any distance.
            for side, i in np.argwhere(is_closed).tolist():
                on_face = s.at[i].set((low, high)[side][i])
                allowed &= (given["diffusion"](t, on_face, a)[i] == 0).all()
        return allowed.astype(float)

    return feasible

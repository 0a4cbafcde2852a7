"""Euler-Maruyama paths of the SDE (the paper's equation 1), for fixed actions and increments."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import AnyArray
from .._compiling import jit
from .._problem.model import Model
from .flows import Scalar
from .region import Region, State


@jit
def follow(
    model: Model,
    region: Region,
    times: Float[Array, " steps+1"],
    starts: Float[Array, "paths n"],
    actions: Float[AnyArray, "paths m"],
    increments: Float[Array, "paths steps d"],
) -> tuple[Float[Array, "paths steps n"], Float[Array, "paths steps 2"]]:
    """Return the state after each Euler step, and the reward and discount rates at its start.

    Euler's method is the only solver in diffrax that converges to Ito's solution for any noise.
    """
    solver, sigma = diffrax.Euler(), model.diffusion

    def path(s: State, a: Any, increments: Array) -> tuple[Array, Array]:
        def step(s: State, inputs: tuple[Scalar, Scalar, Array]) -> tuple[State, Any]:
            t, end, dw = inputs
            brownian = diffrax.LinearInterpolation(jnp.stack([t, end]), jnp.stack([0 * dw, dw]))
            drift: Any = diffrax.ODETerm(lambda t, s, a: model.drift(jnp.asarray(t), s, a))
            noise: Any = diffrax.ControlTerm(lambda t, s, a: sigma(jnp.asarray(t), s, a), brownian)
            terms: Any = diffrax.MultiTerm(drift, noise)
            moved = region.fold(solver.step(terms, t, end, s, a, None, False)[0])
            return moved, (moved, jnp.stack([model.reward(t, s, a), model.rate(t, s, a)]))

        return jax.lax.scan(step, s, (times[:-1], times[1:], increments))[1]

    with jax.default_matmul_precision("highest"):  # For the product inside diffrax's term.
        return jax.vmap(path)(starts, actions, increments)

"""Sample paths of the SDE of equation 1, under held actions and given Brownian increments."""

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import jit
from .._problem.model import Model
from .flows import Action, Scalar
from .region import Region, State


@jit
def follow(
    model: Model,
    region: Region,
    times: Float[Array, " steps+1"],
    starts: Float[Array, "paths n"],
    actions: Float[Array, "paths m"],
    increments: Float[Array, "paths steps d"],
) -> tuple[Float[Array, "paths steps n"], Float[Array, "paths steps 2"]]:
    """The state after each Euler step, and the rates of reward and of discount at its start.

    Euler's is the one solver of diffrax that converges to Ito's solution for any noise.
    """
    solver = diffrax.Euler()

    def path(s: State, a: Action, increments: Array) -> tuple[Array, Array]:
        def step(s: State, inputs: tuple[Scalar, Scalar, Array]) -> tuple[State, tuple[Array, ...]]:
            t, end, dw = inputs
            brownian = diffrax.LinearInterpolation(jnp.stack([t, end]), jnp.stack([0 * dw, dw]))
            terms: diffrax.MultiTerm = diffrax.MultiTerm(
                diffrax.ODETerm(lambda t, s, a: model.drift(jnp.asarray(t), s, a)),
                diffrax.ControlTerm(
                    lambda t, s, a: model.diffusion(jnp.asarray(t), s, a), brownian
                ),
            )
            moved = region.fold(solver.step(terms, t, end, s, a, None, False)[0])
            return moved, (moved, jnp.stack([model.reward(t, s, a), model.rate(t, s, a)]))

        return jax.lax.scan(step, s, (times[:-1], times[1:], increments))[1]

    return jax.vmap(path)(starts, actions, increments)

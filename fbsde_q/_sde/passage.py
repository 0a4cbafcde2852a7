"""The first-passage time of a Brownian motion with constant drift (Bachelier's law)."""

import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array

# Below this ratio of drift to noise the general formula suffers cancellation, so the formula for
# zero drift is used instead.
_WEAK_DRIFT = 0.03


def first_passage(distance: Array, drift: Array, variance: Array) -> tuple[Array, Array]:
    """Return the probability of hitting a boundary within a step, and the mean time left after.

    The time left is E[max(1 - tau, 0)], for the hitting time tau as a fraction of the step.
    `drift`, which is positive inward, and `variance` are totals over the step.
    """
    tiny = jnp.finfo(distance.dtype).tiny ** 0.4
    spread = jnp.sqrt(jnp.maximum(variance, (1e-6 * (distance + abs(drift)) + tiny) ** 2))
    x, b = distance / spread, drift / spread
    beyond = norm.cdf(-x - b)
    # The paths that crossed and came back. Far out, Mills's ratio keeps the product finite.
    far = jnp.maximum(x - b, 5)
    returned = jnp.where(
        x - b > 5,
        norm.pdf(x + b) / far * (1 - far**-2 + 3 * far**-4),
        jnp.exp(jnp.minimum(-2 * x * b, 13)) * norm.cdf(b - x),
    )
    is_weak, near = abs(b) < _WEAK_DRIFT, jnp.minimum(x, 10)
    driftless = 2 * ((1 + near**2) * norm.cdf(-near) - near * norm.pdf(near))
    left = jnp.where(
        is_weak,
        jnp.exp(-near * jnp.clip(b, -1, 1)) * driftless,
        beyond + returned + x / jnp.where(is_weak, 1, b) * (beyond - returned),
    )
    # With no noise, a path that drifts away from the boundary never hits it.
    escapes = (variance == 0) & (drift > 0)
    return jnp.where(escapes, 0, beyond + returned), jnp.where(escapes, 0, left)

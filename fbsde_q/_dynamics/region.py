"""Where the process can be."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

State = Float[Array, " n"]


class Region(eqx.Module):
    """Reflecting and periodic faces, and the walls past which a function is undefined.

    `low` and `high` are infinite where there is neither. The user's functions are only ever
    called inside, so a Runge-Kutta stage cannot take the root of a negative variance.
    """

    low: State
    high: State
    faces: tuple[tuple[str, str], ...] = eqx.field(static=True)

    def clip(self, s: State) -> State:
        """Where the drift leaves a state: it wraps around, or stays on the face that it met."""
        periodic = np.array([low == "periodic" for low, _ in self.faces])
        if periodic.any():
            s = self._wrap(s, periodic, periods=1)
        return jnp.where(s < self.low, self.low, jnp.where(s > self.high, self.high, s))

    def fold(self, s: State) -> State:
        """Where the noise leaves a state: as `clip`, but mirrored in the reflecting faces."""
        low, high = (np.array(self.faces) == "reflect").T
        if (low & high).any():
            s = self._wrap(s, low & high, periods=2)
        for mirrors, face, side in ((low, self.low, -1), (high, self.high, 1)):
            if mirrors.any():
                beyond = side * (s - jnp.where(mirrors, face, s))
                s = s - 2 * side * jnp.maximum(beyond, 0)
        return self.clip(s)

    def _wrap(self, s: State, axes: np.ndarray, periods: int) -> State:
        low, high = jnp.where(axes, self.low, 0), jnp.where(axes, self.high, 1)
        width = periods * (high - low)
        return s - jnp.where(axes, width * jnp.floor((s - low) / width), 0)

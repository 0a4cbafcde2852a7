"""Q at the nodes of the box, and its decoding at any point."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.sweep import kept
from .._representations.axis import Axis
from .._representations.grid import decode


class Table(eqx.Module):
    values: Float[Array, "times *box actions"]
    axes: tuple[Axis, ...]
    actions: ActionGrid

    @staticmethod
    def of(plan: Plan, values: Array | np.ndarray) -> "Table":
        return Table(jax.device_put(values), _cropped(plan), plan._actions)

    def by_action(
        self, step: Int[Array, " b"], s: Float[Array, "b n"]
    ) -> Float[Array, "actions b"]:
        """Q at each action node."""
        located = {i: axis.locate(s[:, i]) for i, axis in enumerate(self.axes)}
        return jnp.transpose(decode(self.values, self.axes, step, located))


@jax.jit
def _cropped(plan: Plan) -> tuple[Axis, ...]:
    pairs = zip(plan._axes, kept(plan), strict=True)
    return tuple(Axis(axis.nodes[part], axis.period, axis.degree) for axis, part in pairs)

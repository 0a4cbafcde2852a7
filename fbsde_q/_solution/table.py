"""Q at the nodes of the box, and its decoding at any point."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
from jaxtyping import Float, Int

from .._arrays import Array, add_up, is_traced, jit, namespace
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.sweep import kept
from .._problem.model import Model
from .._problem.tracing import Traced
from .._representations.axis import Axis
from .._representations.grid import decode


class Points(NamedTuple):
    t: Float[Array, " b"]
    # The rows of the table that make up each time. One past the last stands for T.
    rows: Int[Array, "b w"]
    weights: Float[Array, "b w"]
    s: Float[Array, "b n"]
    a: Float[Array, "b m"]


class Table(eqx.Module):
    """Each answer has a row a point, and is for the problem as the solver maximises it."""

    values: Float[Array, "rows *box actions"]
    axes: tuple[Axis, ...]
    actions: ActionGrid
    model: Model

    @staticmethod
    def of(plan: Plan, values: Array, model: Model) -> "Table":
        pairs = zip(plan._axes, kept(plan), strict=True)
        axes = tuple(Axis(axis.nodes[part], axis.period, axis.degree) for axis, part in pairs)
        return Table(values, axes, plan._actions, model)

    def q(self, at: Points) -> Float[Array, "b 1"]:
        return self.actions.decode(self._by_action(at), at.a.T)[:, None]

    def value(self, at: Points) -> Float[Array, "b 1"]:
        return self.actions.sup(self._by_action(at))[0][:, None]

    def policy(self, at: Points) -> Float[Array, "b m"]:
        # At T every action is as good, so the policy stays that of the last decision.
        rows = namespace(at).where(at.rows < len(self.values), at.rows, at.rows[:, :1])
        return self.actions.sup(self._by_action(at._replace(rows=rows)))[1].T

    def z(self, at: Points) -> Float[Array, "b d"]:
        return self.held_z(at._replace(a=self.policy(at)))

    def held_z(self, at: Points) -> Float[Array, "b d"]:
        """The gradient of Q in the state, times the diffusion."""
        sigma = each(self.model.diffusion, at.t, self._wrapped(at.s), at.a)
        slopes = (self._by_action(at, slope=i) for i in range(len(self.axes)))
        return sum(
            self.actions.decode(slope, at.a.T)[:, None] * sigma[:, i]
            for i, slope in enumerate(slopes)
        )

    def _by_action(self, at: Points, slope: int | None = None) -> Float[Array, "actions b"]:
        """Q at each action node or, given an axis as `slope`, its derivative along that axis."""
        xp, count = namespace(self.values, at), len(self.values)
        located = {
            i: (axis.slope if i == slope else axis.locate)(at.s[:, i, None])
            for i, axis in enumerate(self.axes)
        }
        values = self.values[:, : self.axes[0].size]  # Devices may have evened their shares.
        q = decode(values, self.axes, xp.minimum(at.rows, count - 1), located)
        is_end = at.rows == count
        if is_traced(is_end) or is_end.any():
            g, s = self.model.terminal, self._wrapped(at.s)
            end = each(g, s) if slope is None else each(_Gradient(g), s)[:, slope]
            q = xp.where((is_end & (at.weights != 0))[..., None], end[:, None, None], q)
        return add_up(xp.moveaxis(at.weights[..., None] * q, 0, -1))

    def _wrapped(self, s: Float[Array, "b n"]) -> Float[Array, "b n"]:
        return namespace(s).stack([axis.wrap(s[:, i]) for i, axis in enumerate(self.axes)], axis=1)


class _Gradient(eqx.Module):
    function: Traced

    def __call__(self, s: Array) -> Array:
        return jax.grad(lambda s: self.function(s))(s)


def each(function: Callable[..., Array], *rows: Array) -> Array:
    result = _mapped(function, *rows)
    return result if is_traced(result) else jax.device_get(result)


@jit
def _mapped(function: Callable[..., Array], *rows: Array) -> Array:
    return jax.vmap(lambda *point: function(*point))(*rows)

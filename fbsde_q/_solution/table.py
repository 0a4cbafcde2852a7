"""Q at the nodes of the box, and its decoding at any point."""

import equinox as eqx
import jax
from jaxtyping import Float, Int

from .._arrays import Array, is_traced, namespace
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.sweep import kept
from .._problem.tracing import Traced
from .._representations.axis import Axis
from .._representations.grid import decode


class Table(eqx.Module):
    values: Float[Array, "times *box actions"]
    axes: tuple[Axis, ...]
    actions: ActionGrid
    terminal: Traced

    @staticmethod
    def of(plan: Plan, values: Array, terminal: Traced) -> "Table":
        pairs = zip(plan._axes, kept(plan), strict=True)
        axes = tuple(Axis(axis.nodes[part], axis.period, axis.degree) for axis, part in pairs)
        return Table(values, axes, plan._actions, terminal)

    def answer(
        self, kind: str, row: Float[Array, "b 1"], s: Float[Array, "b n"], a: Float[Array, "b m"]
    ) -> Float[Array, "b size"]:
        """Q, the value or the policy. `row` counts the table's times, and is whole at each."""
        xp, last = namespace(self.values), len(self.values) - 1
        before = xp.clip(xp.floor(row[:, 0]), 0, last)
        share, before = row[:, 0] - before, before.astype(int)
        q = self._by_action(before, s)
        if is_traced(share) or share.any():
            after = self._by_action(xp.minimum(before + 1, last), s)
            # At T every action is as good, so the policy stays that of the last decision.
            end = q if kind == "policy" else self._terminal_at(s)
            q = xp.where(share > 0, q + share * (xp.where(before == last, end, after) - q), q)
        if kind == "q":
            return self.actions.decode(q, a.T)[:, None]
        value, action = self.actions.sup(q)
        return value[:, None] if kind == "value" else action.T

    def _by_action(
        self, row: Int[Array, " b"], s: Float[Array, "b n"]
    ) -> Float[Array, "actions b"]:
        located = {i: axis.locate(s[:, i]) for i, axis in enumerate(self.axes)}
        return decode(self.values, self.axes, row, located).T

    def _terminal_at(self, s: Float[Array, "b n"]) -> Float[Array, " b"]:
        xp = namespace(s)
        wrapped = xp.stack([axis.wrap(s[:, i]) for i, axis in enumerate(self.axes)], axis=1)
        return xp.asarray(jax.vmap(self.terminal)(wrapped))

"""Q at the nodes of the box, and its decoding at any point."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._arrays import Array, add_up, floats, is_traced, namespace, rounding
from .._bellman.decision import Choice, choose
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.timetable import Timetable
from .._dynamics.rollout import Pilot
from .._mapping import map_rows
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._problem.tracing import Traced
from .._representations.space import Space


class Points(NamedTuple):
    t: Float[Array, " b"]
    # The rows of the table that make up each time. One past the last stands for T.
    rows: Int[Array, "b w"]
    weights: Float[Array, "b w"]
    s: Float[Array, "b n"]
    a: Float[Array, "b m"]

    @staticmethod
    def on_row(row: int, t: float, s: np.ndarray, a: np.ndarray) -> "Points":
        ones = np.ones((len(s), 1), s.dtype)
        return Points(floats(t * ones[:, 0]), np.full(ones.shape, row), ones, s, a)


class Table(eqx.Module):
    """Each answer has a row a point, and is for the problem as the solver maximises it."""

    values: Float[Array, "rows *box actions"]
    space: Space
    actions: ActionGrid
    model: Model

    @staticmethod
    def of(plan: Plan, values: Array, model: Model) -> "Table":
        return Table(values, plan._space.cropped(), plan._actions, model)

    def q(self, at: Points) -> Float[Array, "b 1"]:
        return self.actions.decode(self._by_action(at), at.a.T)[:, None]

    def value(self, at: Points) -> Float[Array, "b 1"]:
        return self._choice(at).value[:, None]

    def policy(self, at: Points) -> Float[Array, "b m"]:
        # At T every action is as good, so the policy stays that of the last decision.
        rows = namespace(at).where(at.rows < len(self.values), at.rows, at.rows[:, :1])
        return self._choice(at._replace(rows=rows)).policy.T

    def stop(self, at: Points) -> Float[Array, "b 1"]:
        return self._stops(self._choice(at))[:, None]

    def payoff(self, at: Points) -> Float[Array, "b 1"]:
        return self._choice(at).payoff[:, None]  # type: ignore[index]

    def allowed(self, at: Points) -> Float[Array, "b 1"]:
        return map_rows(self.model.feasible, at.t, self.space.wrapped(at.s), at.a)[:, None]  # type: ignore[arg-type]

    def z(self, at: Points) -> Float[Array, "b d"]:
        z = self.held_z(at._replace(a=self.policy(at)))
        return z if self.model.stopping is None else z * ~self.stop(at)

    def held_z(self, at: Points) -> Float[Array, "b d"]:
        """The gradient of Q in the state, times the diffusion."""
        sigma = map_rows(self.model.diffusion, at.t, self.space.wrapped(at.s), at.a)
        slopes = (self._by_action(at, slope=i) for i in range(at.s.shape[1]))
        return sum(
            self.actions.decode(slope, at.a.T)[:, None] * sigma[:, i]
            for i, slope in enumerate(slopes)
        )

    def pilot(self, timetable: Timetable) -> Pilot:
        """For a table on the host, whose first rows are the decision times."""
        schedule = timetable.decisions

        def at(t: float, s: np.ndarray, a: np.ndarray) -> Points:
            return Points.on_row(min(round(t / schedule.delta), schedule.steps - 1), t, s, a)

        def decide(t: float, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            here = at(t, s, s)
            choice = choose(self.model, self.actions, here.t, s, self._by_action(here))
            for stuck in s[choice.value == -np.inf][:1]:
                raise ProblemError(
                    f"No action is feasible at t={t:.6g}, s={show(stuck)}, on a path."
                )
            return choice.policy.T, self._stops(choice)

        return Pilot(decide, lambda t, s, a: self.held_z(at(t, s, a)))

    def _stops(self, choice: Choice) -> Bool[Array, " b"]:
        """Where both are worth nothing, rounding must not decide. With no horizon, a tie stops."""
        if choice.payoff is None or len(self.values) == 1:
            return choice.stops
        return choice.payoff > choice.best + 16 * rounding() * abs(self.values[0]).max()

    def _choice(self, at: Points) -> Choice:
        q = self._by_action(at)
        choice = choose(self.model, self.actions, at.t, self.space.wrapped(at.s), q)
        if self.model.stopping is None and self.model.feasible is None:
            return choice
        # At T there is no decision: g is paid.
        xp, is_end = namespace(q), ((at.rows == len(self.values)) & (at.weights == 1)).any(axis=1)
        payoff = None if choice.payoff is None else xp.where(is_end, -xp.inf, choice.payoff)
        return Choice(xp.where(is_end, q[0], choice.best), choice.policy, payoff)

    def _by_action(self, at: Points, slope: int | None = None) -> Float[Array, "actions b"]:
        """Q at each action node or, given an axis as `slope`, its derivative along that axis."""
        xp, count = namespace(self.values, at), len(self.values)
        q = self.space.decode(self.values, xp.minimum(at.rows, count - 1), at.s, slope)
        is_end = at.rows == count
        if is_traced(is_end) or is_end.any():
            g, s = self.model.terminal, self.space.wrapped(at.s)
            end = map_rows(g, s) if slope is None else map_rows(_Gradient(g), s)[:, slope]
            q = xp.where((is_end & (at.weights != 0))[..., None], end[:, None, None], q)
        return add_up(xp.moveaxis(at.weights[..., None] * q, 0, -1))


class _Gradient(eqx.Module):
    function: Traced

    def __call__(self, s: Array) -> Array:
        return jax.grad(lambda s: self.function(s))(s)

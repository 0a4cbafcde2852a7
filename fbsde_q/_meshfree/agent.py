"""The greedy policy of a fitted continuation value C: Q(s, a) = reward + discount * C(y, a)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats, take
from .._batching import map_rows
from .._bellman.decision import Choice
from .._devices import Layout
from .._problem.errors import ProblemError, show
from .._problem.model import Model
from .._problem.sets import Box, Discrete
from .._sde.degenerate import DegenerateBoundary
from .._sde.flows import Action, Flows, Scalar
from .._sde.path_step import PathStep
from .._sde.paths import Actions, States, check_finite
from .._sde.region import State
from .ascent import ascend
from .continuation import BATCH, Continuation

_MOST_STEPS = 30
# With at most _MOST_SCANNED action axes, the ascent starts from the best of the centre and _SCAN
# random actions.
_MOST_SCANNED, _SCAN = 4, 12


class ActionSearch(Record):
    """A search for the best action: take the best of `tries`, then ascend within any `box`."""

    tries: Float[Array, "tries m"]
    box: Float[Array, "2 m"] | None
    tolerance: Scalar

    @staticmethod
    def of(choices: Box | Discrete, tolerance: float) -> "ActionSearch":
        if isinstance(choices, Discrete):
            return ActionSearch(floats(choices.values), None, floats(tolerance))
        count, ends = _SCAN * (choices.dim <= _MOST_SCANNED), [choices.low, choices.high]
        drawn = choices._draw(np.random.default_rng(0), count, on_faces=0.3)
        tries = floats([np.mean(ends, axis=0), *drawn])
        return ActionSearch(tries, floats(ends), floats(tolerance))

    @property
    def has_choice(self) -> bool:
        return self.box is not None or len(self.tries) > 1


class Rule(NamedTuple):
    """The time, duration and fit of one decision, or of all decisions stacked on a first axis."""

    t: Scalar
    duration: Scalar
    fit: Continuation

    @staticmethod
    def stacked(rules: Sequence["Rule"]) -> "Rule":
        return jax.tree.map(lambda *x: np.stack(x), *rules)


class Move(NamedTuple):
    """One step of a path. The `drifted` fields describe the same step without noise."""

    s: State
    gain: Scalar  # The reward, less the control variates.
    factor: Scalar
    drifted: State
    drifted_gain: Scalar
    drifted_factor: Scalar
    shock: State  # sigma dW.
    hedge: Scalar  # The control variate Z dW, valued at the end of the step.
    bend: Scalar  # The second-order Ito-Taylor term of C, or 0 if it is not used.
    level: Scalar  # C at `drifted`, about which `bend` expands, or 0 if that is not used.


class Agent(Record):
    flows: Flows
    search: ActionSearch
    rule: Rule
    flow_steps: int = eqx.field(static=True)  # The drift's ODE steps per decision.
    # Only steps with noise need the degenerate boundaries.
    roots: tuple[DegenerateBoundary, ...] = eqx.field(static=True, default=())
    # The paths are split across its devices.
    layout: Layout = eqx.field(static=True, default=Layout())

    @property
    def model(self) -> Model:
        return self.flows.model

    def at(self, row: Any) -> "Agent":
        return self.following(jax.tree.map(lambda x: take(x, row), self.rule))

    def following(self, rule: Rule) -> "Agent":
        return dataclasses.replace(self, rule=rule)

    def q(self, s: State, a: Action) -> Scalar:
        y, gain, factor = self._path_step(1).drifted(self.rule.t, s, a, self.rule.duration)
        return gain + factor * self.rule.fit(self.model, y, a)

    def choice(self, s: State) -> Choice:
        """Maximise Q over the actions at `s`, and evaluate any stopping payoff.

        No derivative passes through the action. By the envelope theorem, the value needs none.
        """
        (agent, state), search = jax.lax.stop_gradient((self, s)), self.search
        a = search.tries[0]
        if len(search.tries) > 1:
            values = jax.vmap(lambda a: agent.q(state, a))(search.tries)
            a = take(search.tries, jnp.nan_to_num(values, nan=-jnp.inf).argmax())
        if search.box is not None:
            limits = search.box, lambda _: search.tolerance, _MOST_STEPS
            a = ascend(lambda a: agent.q(state, a), a, *limits).place
        stopping = self.model.stopping
        return Choice(self.q(s, a), a, None if stopping is None else stopping(self.rule.t, s))

    def move(self, s: State, a: Action, normals: Array) -> Move:
        """Take one step of a path, and subtract the control variate Z dW from its reward.

        If the noise depends on the action, the second-order Ito-Taylor term is subtracted too, with
        the weight `fit.trust`. Otherwise the dual bound's choice in hindsight would exploit that
        term, and its noise would hide the action's effect from the regression. Both terms have mean
        0.
        """
        t, duration, fit = self.rule
        segment = self._path_step(len(normals))(s, a, normals)
        y, gain, factor = self._path_step(1).drifted(t, s, a, duration)

        def slope(y: State) -> State:
            return jnp.nan_to_num(jax.grad(fit, 1)(self.model, y, a), posinf=0, neginf=0)

        middle, dw = t + duration / 2, segment.increment
        shock = self._path_step(1).shock(middle, y, a, dw)
        hedge, bend, level = (slope(y) * shock).sum(), jnp.zeros(()), jnp.zeros(())
        if any(x.reads_action for x in self.model.noise_parts):

            def z(y: State) -> Array:
                return (slope(y)[:, None] * self.model.diffusion(middle, y, a)).sum(axis=0)

            changes = jax.vmap(lambda x: jax.jvp(z, (y,), (x,))[1], 1)(
                self.model.diffusion(middle, y, a)
            )
            squares = jnp.outer(dw, dw) - duration * jnp.eye(len(dw))
            bend = (jnp.nan_to_num(changes) * squares).sum() / 2
            level = fit(self.model, y, a)
        controlled = segment.gain - factor * (hedge + fit.trust * bend)
        return Move(
            segment.s, controlled, segment.factor, y, gain, factor, shock, hedge, bend, level
        )

    def choices(self, s: States) -> Choice:
        """Apply `choice` to each row of the host array `s`. The policy has shape (paths, m)."""
        columns = map_rows(Partial(Agent.choice, self), s, batch=BATCH, layout=self.layout)
        if columns.payoff is not None:
            _check("stopping", s, columns.payoff)
        return columns

    def values(self, s: States) -> AnyArray:
        return self.choices(s).value

    def moves(self, s: States, a: Actions, normals: np.ndarray) -> Move:
        columns = map_rows(
            Partial(Agent.move, self), s, a, normals, batch=BATCH, layout=self.layout
        )
        check_finite(float(self.rule.t), s, a, columns.s, columns.gain)
        return columns

    def terminal(self, s: States) -> np.ndarray:
        return _check("terminal", s, map_rows(self.model.terminal, s, batch=BATCH))

    def payoffs(self, t: float, s: States) -> np.ndarray:
        assert self.model.stopping is not None
        times = floats(np.full(len(s), t))
        return _check("stopping", s, map_rows(self.model.stopping, times, s, batch=BATCH))

    def _path_step(self, substeps: int) -> PathStep:
        steps = -(-self.flow_steps // (1 if substeps == 1 else 2 * substeps))
        return PathStep(self.flows, self.rule.t, self.rule.duration, steps, self.roots)


def _check(name: str, s: States, paid: np.ndarray) -> np.ndarray:
    for place in s[~np.isfinite(paid)][:1]:
        raise ProblemError(f"{name} is NaN or infinite at s={show(place)}, on a path.")
    return paid


class Regression(Record):
    """The fitted continuation value of each decision, and what is needed to evaluate it."""

    rules: Rule
    search: ActionSearch
    # Added to Q and V at each time. At time 0, it makes V at the start the middle of its bounds.
    shifts: Float[AnyArray, " rows"]
    flow_steps: int = eqx.field(static=True)

    @staticmethod
    def of(agent: Agent, start: np.ndarray, value: float | None = None) -> "Regression":
        shifts = floats(np.zeros(len(agent.rule.t)))
        if value is not None:
            shifts[0] = value - agent.at(0).choices(floats(start[None])).value[0]
        return Regression(agent.rule, agent.search, shifts, agent.flow_steps)

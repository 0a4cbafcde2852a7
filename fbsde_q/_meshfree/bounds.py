"""Primal and dual bounds on the value at the start, from paths independent of the fit.

The policy's mean return is a lower bound. The upper bound is by information relaxation: a
controller who sees the whole path, but pays a martingale penalty, does at least as well as the best
policy (Rogers; Brown, Smith and Sun). That holds for any fit, and is tight for the exact one.
"""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._limits import Tick
from .._sde.paths import Actions, States
from .agent import ActionSearch, Agent
from .ascent import ascend
from .draws import among_neighbours, in_runs, normals

# How many state entries are simulated at a time.
_CHUNK = 2**20
_PATHWISE_BATCH, _PATHWISE_STEPS = 64, 100
# With no noise the bound is attained, so an ascent that ends a little short needs a margin.
_ASCENT_MARGIN = 1.1
# An ascent ends when the gain that it foresees is this share of its gain so far. On a ridge it
# foresees too little, by up to the condition number, which is thousands for a path's actions.
_REMAINING_SHARE = 1e-5
# The spacing of the actions in `_regret`, as a fraction of the box. With a smaller spacing, the
# noise of the jumps would swamp the curvature.
_REGRET_STEP = 1 / 4
# The times within the first decision at which to try stopping, as shares of it.
_EARLY_TIMES = np.append(0, np.geomspace(2**-15, 1, 16))

Samples = Float[np.ndarray, " paths"]
Value = Callable[[States], AnyArray]


class Paths(NamedTuple):
    returns: Samples  # With the control variate Z dW subtracted.
    ends: States  # The state at which each path stopped or reached the horizon.


class Simulator(NamedTuple):
    agent: Agent
    start: Float[np.ndarray, " n"]
    substeps: int
    tick: Tick

    @property
    def has_regret(self) -> bool:
        """Whether the policy is judged by its one-step regret instead of by `control_dual`.

        Gradient ascent over a whole path is not possible with discrete actions or with jumps.
        """
        search = self.agent.search
        return search.has_choice and (search.box is None or bool(self.agent.model.jumps))

    @property
    def fitted(self) -> float:
        """The fit's own value at the start."""
        return float(self.agent.at(0).values(self._starts(1))[0])

    def paths(self, count: int, seed: int, drawn: int, taken: int, every: int = 1) -> Paths:
        """Simulate `count` paths, with `taken` sub-steps per step and `every` steps per decision.

        The noise is drawn for `drawn` sub-steps, so calls with the same `seed` and `drawn` follow
        the same Brownian paths.
        """
        rng, size = np.random.default_rng(seed), max(_CHUNK // len(self.start), 2**12)
        sizes = np.diff([*range(0, count, size), count])
        parts = [self._paths(k, rng, drawn, taken, every) for k in sizes]
        return Paths(*map(np.concatenate, zip(*parts, strict=True)))

    def mean_return(self, count: int, seed: int) -> float:
        """Estimate the policy's mean return without bias, from one run of array-RQMC."""
        k, rng = self.substeps, np.random.default_rng(seed)
        return float(self._paths(count, rng, k, k, 1, together=True).returns.mean())

    def _paths(
        self,
        count: int,
        rng: np.random.Generator,
        drawn: int,
        taken: int,
        every: int,
        together: bool = False,
    ) -> Paths:
        s, totals, factors = self._starts(count), np.zeros(count), np.ones(count)
        going, ends = np.arange(count), s.copy()
        for k, agent in enumerate(self._agents):
            if k % every == 0:
                choice = agent.choices(s)
                a, stops = choice.policy, choice.stops()
                if choice.payoff is not None:
                    totals[going[stops]] += (factors * choice.payoff)[stops]
                    going, s, a, factors = going[~stops], s[~stops], a[~stops], factors[~stops]
            if not len(going):
                return Paths(totals, ends)
            noise = (
                among_neighbours(agent.model, rng, np.asarray(s), drawn)
                if together
                else normals(agent.model, rng, count, drawn)[going]
            )
            if taken < drawn:
                grouped = noise.reshape(len(going), taken, -1, noise.shape[-1])
                sums = grouped.sum(2) * (taken / drawn) ** 0.5
                # The normals after the Brownian ones seed the jumps, which must stay the same.
                is_brownian = np.arange(sums.shape[2]) < agent.model.noises
                noise = np.where(is_brownian, sums, grouped[:, :, 0])
            move = agent.moves(s, a, noise)
            totals[going] += factors * move.gain
            s, ends[going], factors = move.s, move.s, factors * move.factor
            self.tick()
        totals[going] += factors * agent.terminal(s)
        return Paths(totals, ends)

    def stopping_dual(self, count: int, inner: int, seed: int) -> Samples:
        """Sample the duality gap of the stopping rule, plus the actions' regret if `has_regret`.

        The martingale is that of the fitted value, by nested simulation with `inner` samples.
        """
        rng, agents, search = np.random.default_rng(seed), self._agents, self.agent.search
        s, factors, kept = self._starts(count), np.ones(count), np.zeros(count)
        best, taken, regret = np.full(count, -np.inf), np.full(count, np.nan), np.zeros(count)
        for agent, later in zip(agents, [*agents[1:], None], strict=True):
            choice = agent.choices(s)
            if choice.payoff is not None:
                penalised = kept + factors * choice.payoff
                best = np.maximum(best, penalised)
                taken = np.where(np.isnan(taken) & choice.stops(), penalised, taken)
            value = agent.terminal if later is None else later.values
            inner_seed = int(rng.integers(2**31))
            nested_q = functools.partial(self._nested_q, agent, value, s, inner, inner_seed)
            mean, lost = (
                _regret(nested_q, search, choice.policy)
                if self.has_regret
                else (nested_q(choice.policy), 0)
            )
            regret += factors * lost * np.isnan(taken)
            move = agent.moves(s, choice.policy, normals(agent.model, rng, count, self.substeps))
            # The reward, less the martingale's increment.
            kept += factors * (mean - move.factor * value(move.s))
            s, factors = move.s, factors * move.factor
        penalised = kept + factors * agent.terminal(s)
        return np.maximum(best, penalised) - np.where(np.isnan(taken), penalised, taken) + regret

    def early_stopping_dual(self, count: int, inner: int, seed: int) -> Samples:
        """Sample the dual bound on stopping before the second decision.

        The penalty is the martingale part of the payoff. This detects a gain that refinement
        misses: if only a short wait pays, as at a kink, the policy stops at once even after delta
        is halved.
        """
        rng, first, s = np.random.default_rng(seed), self.agent.at(0), self._starts(count)
        a, factors, penalised = first.choices(s).policy, np.ones(count), first.payoffs(0, s)
        best = penalised
        for start, end in pairwise(float(first.rule.duration) * _EARLY_TIMES):
            rule = first.rule._replace(t=floats(start), duration=floats(end - start))
            agent = first.following(rule)
            payoff = functools.partial(agent.payoffs, end)
            mean = self._nested_q(agent, payoff, s, inner, int(rng.integers(2**31)), a)
            penalised = penalised + factors * (mean - agent.payoffs(start, s))
            move = agent.moves(s, a, normals(agent.model, rng, count, self.substeps))
            best, s, factors = np.maximum(best, penalised), move.s, factors * move.factor
        return best

    def control_dual(self, count: int, seed: int) -> Samples:
        """Sample the duality gap for a box of actions, by optimising each path in hindsight."""
        rng, s, steps = np.random.default_rng(seed), self._starts(count), []
        for agent in self._agents:
            choice, noise = agent.choices(s), normals(agent.model, rng, count, self.substeps)
            steps.append((choice.policy, choice.stops(), noise))
            s = agent.moves(s, choice.policy, noise).s
        columns = [np.stack(x, axis=1) for x in zip(*steps, strict=True)]
        gain, gains = Partial(_pathwise_gain, self.agent, floats(self.start)), []
        size = _PATHWISE_BATCH * self.agent.layout.count
        for k in range(0, count, size):
            rows = (x[k : k + size] for x in columns)
            gains.append(map_rows(gain, *rows, batch=_PATHWISE_BATCH, layout=self.agent.layout))
            self.tick()
        return np.nan_to_num(np.concatenate(gains), nan=np.inf)

    @property
    def _agents(self) -> list[Agent]:
        return [self.agent.at(k) for k in range(len(self.agent.rule.t))]

    def _starts(self, count: int) -> States:
        return floats(np.tile(self.start, (count, 1)))

    def _nested_q(
        self, agent: Agent, value: Value, s: States, inner: int, seed: int, a: Actions
    ) -> Samples:
        """Estimate Q at each (s, a) from `inner` simulations of one step, in antithetic pairs."""
        rng, size, means = np.random.default_rng(seed), max(_CHUNK // (inner * s.shape[1]), 1), []
        for k in range(0, len(s), size):
            rows = [x[k : k + size].repeat(inner, axis=0) for x in (s, a)]
            noise = in_runs(agent.model, rng, len(rows[0]) // inner, inner // 2, self.substeps)
            noise = noise.repeat(2, axis=0)
            noise[1::2] *= -1
            move = agent.moves(rows[0], rows[1], noise)
            values = move.gain + move.factor * value(move.s)
            means.append(values.reshape(-1, inner).mean(axis=1, dtype=float))
            self.tick()
        return np.concatenate(means)


def _regret(
    q: Callable[[Actions], Samples], search: ActionSearch, policy: Actions
) -> tuple[Samples, Samples]:
    """Return Q at the policy's action, and the regret max_a Q - Q(policy).

    For a box of actions, a parabola is fitted through three actions along each axis, and the gains
    of the parabolas are summed.
    """
    if search.box is None:
        means = np.array([q(np.tile(a, (len(policy), 1))) for a in search.tries])
        own = np.abs(policy - search.tries[:, None]).sum(axis=-1).argmin(axis=0)
        return (mean := means[own, np.arange(len(own))]), means.max(axis=0) - mean
    (low, high), mean, lost = np.asarray(search.box), q(policy), np.zeros(len(policy))
    for j, step in enumerate(_REGRET_STEP * (high - low)):
        x = policy[:, j]
        # Take one step each way or, next to a bound, one and two steps inward.
        moves = [np.where(x - step < low[j], 2, -1), np.where(x + step > high[j], -2, 1)]
        u, v = (
            q(floats(policy + np.outer(k * step, np.arange(len(low)) == j))) - mean for k in moves
        )
        bend = (v / moves[1] - u / moves[0]) / (moves[1] - moves[0])
        tried = (np.linspace(low[j], high[j], 65)[:, None] - x) / step
        # Only a parabola that opens downward is trusted past its three points.
        rise = (bend < 0) * tried * (u / moves[0] + bend * (tried - moves[0]))
        lost += np.max([rise.max(axis=0), u, v, 0 * u], axis=0)
    return mean, lost


def _pathwise_gain(agent: Agent, start: Array, actions: Array, stops: Array, noise: Array) -> Array:
    """Estimate the gain in one path's penalised return from choosing its actions in hindsight."""
    model, search = agent.model, agent.search

    def total(actions: Array) -> Array:
        def step(carry: tuple[Array, ...], inputs: Any) -> tuple[tuple[Array, ...], None]:
            (s, total, factor), (rule, a, stop, normals) = carry, inputs
            if model.stopping is not None:
                total += factor * jnp.where(stop, model.stopping(rule.t, s), 0)
                factor *= ~stop
            move = agent.following(rule).move(s, a, normals)
            return (move.s, total + factor * move.gain, factor * move.factor), None

        zero, inputs = jnp.zeros((), start.dtype), (agent.rule, actions, stops, noise)
        s, total, factor = jax.lax.scan(jax.checkpoint(step), (start, zero, zero + 1), inputs)[0]
        return total + factor * model.terminal(s)

    assert search.box is not None
    limits = search.box, lambda gain: _REMAINING_SHARE * gain, _PATHWISE_STEPS
    top = ascend(total, actions, *limits, nonmonotone=True)
    # At a kink the gradient overestimates the remaining gain.
    return _ASCENT_MARGIN * top.gain + jnp.minimum(top.remaining, top.gain)

"""Regression Monte Carlo from one state, refined where its error terms are largest."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .._adaptive.level import History, Level
from .._adaptive.solver import AbstractSolver
from .._arrays import AnyArray, floats, rounding
from .._batching import map_rows
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.time_grid import TimeGrid
from .._error.substeps import steps_for
from .._limits import MOST_STEPS, Failure, has_stalled, more_precision
from .._plan import Plan
from .._problem.check_terms import check_terms
from .._problem.errors import show
from .._problem.model import Model
from .._problem.problem import Problem
from .._problem.sampler import Sampler
from .._problem.schedule import Schedule
from .._sde.degenerate import roots_of
from .._sde.flows import Flows
from .._sde.region import Region
from .._spaces.path_sample import PathSample
from .agent import ActionSearch, Agent, Regression, Rule
from .bounds import Simulator
from .continuation import Continuation
from .draws import is_even
from .intervals import Goal, fresh_returns, half_width, unseen_change, upper_limit
from .learning import Effort, learn
from .time_features import TimeFeatures

_FIRST_SAMPLES, _MOST_SAMPLES = 2**12, 2**20
_FIRST_TRAINING, _MOST_TRAINING = 300, 8000
_FIRST_DECISIONS, _MOST_DECISIONS = 8, 2**10
_MANY_SUBSTEPS = 64  # The first round takes no more than these for a brief event.
_PATHS, _DUAL_PATHS = 2**12, 2**9
# The most paths for a bound, per path in the fit. Past that, a better fit is cheaper.
_MOST_PATHS_PER_SAMPLE = 64
_RARE = 30 / _PATHS  # The first paths meet a rarer jump too seldom to measure its variance.
_MOST_ROUNDS, _PATIENCE = 10, 2
# At order 1/2, the changes still to come as delta halves are 2.4 times the last. Stopping at a
# discontinuity nears that order from below, so it has a margin of a half.
_TAIL_FACTOR, _WITH_STOPPING = 2.5, 3.6


class RegressionSetup(NamedTuple):
    agent: Agent  # The last policy, under which the new paths are drawn.
    effort: Effort
    stiffness: float
    dates: TimeFeatures
    number: int = 0


@dataclasses.dataclass(frozen=True)
class RegressionSolver(AbstractSolver[RegressionSetup, Agent]):
    origin: np.ndarray  # The state at which the paths start.
    seed: int

    def start(self, eps: float) -> RegressionSetup | Failure:
        problem, search = self.sampler.problem, ActionSearch.of(self.sampler.problem.actions, 0)
        if self.model.jumps:
            check_terms(self.sampler)
        s, a = floats(self.origin), search.tries[0]
        region, stiffness = _probe(problem, self.model, s, a)
        count = max(_FIRST_DECISIONS, 2 * math.ceil(stiffness * problem.horizon))
        schedule = Schedule.of(problem.horizon, problem.delta or problem.horizon / count)
        substeps = max(1, math.ceil(stiffness * min(schedule.delta, problem.horizon)))
        dates = TimeFeatures.of(self.sampler, eps)
        while dates.missed_by_substeps(schedule, substeps) > eps / 4 and substeps < _MANY_SUBSTEPS:
            substeps *= 2
        # With no action to search for, a path costs far less, and a better fit saves many later.
        effort = Effort(
            schedule, substeps, _FIRST_SAMPLES * (1 if search.has_choice else 4), _FIRST_TRAINING
        )
        blank = Continuation.blank(self.model, problem.states, a, self._rng(0, "blank"))
        rule = Rule.stacked([Rule(floats(0), floats(schedule.delta), blank)])
        roots = roots_of(self.model, region, problem.states, problem.actions, problem.horizon)
        agent = Agent(
            Flows(self.model, region), search, rule, 1, roots, self.limits.resources.layout
        )
        return self._too_large(effort) or RegressionSetup(agent, effort, stiffness, dates)

    def solve(self, setup: RegressionSetup, eps: float) -> Agent:
        (agent, effort, stiffness, _, number), schedule = setup, setup.effort.schedule
        steps = steps_for(stiffness * schedule.durations[0], effort.substeps, 0)
        search = dataclasses.replace(agent.search, tolerance=floats(eps / schedule.steps / 100))
        agent = dataclasses.replace(
            agent, search=search, flow_steps=steps.flow_steps * steps.substeps
        )
        # The first fit of a control problem is on paths under random actions, so it is repeated.
        for again in range(1 + (search.has_choice and not number)):
            agent = agent.following(self._learned(agent, effort, number, again))
        return agent

    def estimate(self, setup: RegressionSetup, result: Agent, eps: float) -> Level:
        problem, effort, start = self.sampler.problem, setup.effort, self.origin
        simulator = Simulator(result, start, effort.substeps, self.limits.phase("bounding"))
        inputs, rng = (result.rule, effort, start, eps, self.seed), self._rng(setup.number, "bound")
        mean, width, terms = self.limits.checkpointed(
            inputs, lambda: self._terms(simulator, setup, eps, rng)
        )
        # What the policy loses, and what more frequent decisions gain, can only raise the value.
        value, error = mean + terms["gap"] + terms.get("delta", 0), sum(terms.values())
        sign = problem._sign
        facts = {
            "method": "mesh-free",
            "scope": "the value at the start at time 0 only. Other answers are fits, with no bound",
            "simulated": (sign * mean, width),
            "bounds": (sign * value - error, sign * value + error),
        }
        plan, where = self._plan(result, effort), f"t=0, s={show(start)}"
        values, state = (Regression.of(result, start, value),), setup._replace(agent=result)
        return Level(plan, values, terms, where, state, facts=facts)

    def refine(self, level: Level, history: History, eps: float) -> RegressionSetup | Failure:
        effort, terms, errors = level.state.effort, level.terms, [x.error for x in history]
        if terms["rounding"] > eps:
            return Failure(f"Rounding alone is {terms['rounding']:.2g}. {more_precision()}")
        aim, horizon = max(eps, errors[-1] / 4), self.sampler.problem.horizon
        doublings = sum(terms["substeps"] > x * aim / 3 for x in (1, 4))  # The order is 2.
        finer = effort._replace(substeps=effort.substeps * 2**doublings)
        if (excess := terms.get("delta", 0) / (aim / 2)) > 1:
            count = min(effort.schedule.steps * (2 if excess < 2 else 4), _MOST_DECISIONS)
            finer = effort._replace(schedule=Schedule.of(horizon, horizon / count))
        if finer == effort or terms["gap"] + terms.get("fit", 0) + terms["sampling"] > aim / 2:
            samples = min(4 * effort.samples, _MOST_SAMPLES)
            finer = finer._replace(samples=samples, steps=min(2 * effort.steps, _MOST_TRAINING))
        recent, earlier = errors[-_PATIENCE:], errors[:-_PATIENCE]
        is_stalled = len(earlier) > 1 and has_stalled(recent, earlier)
        if is_stalled or finer == effort or len(errors) >= _MOST_ROUNDS:
            return Failure(
                "More samples have stopped helping. The largest term is "
                f"'{max(terms, key=terms.__getitem__)}'. Raise eps or, with few states, use "
                "another representation."
            )
        return self._too_large(finer) or level.state._replace(effort=finer, number=len(history))

    def sketch(self, eps: float) -> Level | Failure:
        """Fit once, on few paths and with hardly any training, and simulate no bounds."""
        if isinstance(setup := self.start(eps), Failure):
            return setup
        effort = setup.effort._replace(samples=setup.effort.samples // 4, steps=1)
        agent = self.solve(setup._replace(effort=effort, number=1), eps)
        values = (Regression.of(agent, self.origin),)
        return Level.unjudged(self._plan(agent, effort), values, method="mesh-free")

    def _plan(self, agent: Agent, effort: Effort) -> Plan:
        problem = self.sampler.problem
        time_grid = TimeGrid(effort.schedule, (0.0,), is_limit=problem.delta is None)
        paths: Any = PathSample(tuple(self.origin.tolist()), effort.samples)
        domain = problem.states, problem.actions, agent.flows.region
        mesh = Mesh(*domain, paths, ActionGrid(agent.search.tries), time_grid)
        steps = effort.substeps, agent.flow_steps // effort.substeps, 0
        return Plan(mesh, *steps, self.limits.resources.max_memory)

    def _rng(self, number: int, purpose: str) -> np.random.Generator:
        """Return a generator for one stage alone, so that a resumed solve can skip other stages."""
        return np.random.default_rng([self.seed, number, *purpose.encode()])

    def _learned(self, old: Agent, effort: Effort, number: int, again: int) -> Rule:
        tick = self.limits.phase(f"fitting {effort.samples} paths", 2 * effort.schedule.steps)
        rng, box = self._rng(number, f"learn {again}"), self.sampler.problem.states

        def compute() -> list[np.ndarray]:
            return jax.tree.leaves(learn(old, box, self.origin, effort, rng, tick))

        inputs = old.search, old.rule, effort, self.origin, self.seed, number, again
        return jax.tree.unflatten(
            jax.tree.structure(old.rule), self.limits.checkpointed(inputs, compute)
        )

    def _terms(
        self, simulator: Simulator, setup: RegressionSetup, eps: float, rng: np.random.Generator
    ) -> tuple[float, float, dict[str, float]]:
        """Estimate the policy's mean return, its confidence half-width, and the error terms."""
        effort, dates = setup.effort, setup.dates
        missed = dates.missed_by_substeps(effort.schedule, effort.substeps)
        seeds, most = iter(rng.integers(2**31, size=64)), _MOST_PATHS_PER_SAMPLE * effort.samples
        k, search = effort.substeps, simulator.agent.search
        scale = (effort.samples / _FIRST_SAMPLES) ** 0.5
        gap, inner = 0.0, 2 * round(64 * scale)
        if self.model.stopping is not None or simulator.has_regret:
            outer = round(_DUAL_PATHS * scale**0.33)
            # Fewer samples only loosen the bound, and an eighth of the inner ones often suffice.
            is_noisy = simulator.has_regret and not is_even(self.model, k)
            cheap = [] if is_noisy else [(outer // 2, inner // 8 * 2)]
            for counts in (*cheap, (outer, inner)):
                if (gap := upper_limit(simulator.stopping_dual(*counts, next(seeds)))) <= eps:
                    break
        if search.box is not None and not simulator.has_regret:
            gap += upper_limit(simulator.control_dual(_DUAL_PATHS, next(seeds)))
        terms, count = {"gap": gap / 2}, _PATHS
        while True:  # Compare on common Brownian paths, with more until the noise is small.
            seed = next(seeds)
            pair = [simulator.paths(count, seed, 2 * k, taken) for taken in (k, 2 * k)]
            (usual, finer), unseen = (x.returns for x in pair), unseen_change(*pair)
            changes = {"substeps": (2.0, finer - usual)}
            if self.sampler.problem.delta is None:
                coarser = simulator.paths(count, seed, 2 * k, k, every=2).returns
                factor = _TAIL_FACTOR if self.model.stopping is None else _WITH_STOPPING
                changes["delta"] = factor / 2, usual - coarser
            terms |= {key: c * (abs(x.mean()) + half_width(x)) for key, (c, x) in changes.items()}
            terms["substeps"] += unseen + missed
            noise = unseen + sum(c * half_width(x) for c, x in changes.values())
            clean = sum(terms.values()) - noise
            room = max(eps - clean, 0.2 * clean, 0.2 * eps) / 2
            if noise <= room or count >= most // 8:
                break
            count = min(math.ceil(1.3 * count * min(noise / room, 4) ** 2), most // 8)
        if "delta" in terms and self.model.stopping is not None:
            early = upper_limit(simulator.early_stopping_dual(_DUAL_PATHS, inner, next(seeds)))
            # A term is half the width of a range. These few stopping times find about half of the
            # gain or more, so it is not halved.
            terms["delta"] = max(
                terms["delta"], early - usual.mean(), dates.missed_by_decisions(effort.schedule)
            )
        terms["rounding"] = rounding() * float(abs(usual).mean()) * (4 + effort.schedule.steps**0.5)
        rest = sum(terms.values())
        # With regret, the sampling noise counts a second time, in the "fit" term.
        share = 0.3 if simulator.has_regret else 0.9
        wanted = max(share * (eps - rest), eps / 20) if rest < eps else rest / 4
        rare = _rare_variance(self.sampler)
        count = int(
            np.clip(count * (half_width(usual, rare) / max(wanted, 1e-300)) ** 2, _PATHS, most)
        )
        # Regret is measured against the fit, so its distance from the returns counts too.
        fitted = simulator.fitted if simulator.has_regret else None
        goal = Goal(wanted, eps - rest, rare, float(np.ptp(usual)), fitted)
        returns, width = fresh_returns(simulator, count, goal, rng)
        if fitted is not None:
            terms["fit"] = abs(fitted - returns.mean())
        # More sub-steps would not lower the noise of their comparison.
        noise = 2 * half_width(finer - usual)
        terms |= {"substeps": terms["substeps"] - noise, "sampling": width + noise}
        return float(returns.mean()), width, {name: float(x) for name, x in terms.items()}

    def _too_large(self, effort: Effort) -> Failure | None:
        steps, n, m = effort.schedule.steps, self.sampler.n, self.sampler.problem.actions.dim
        each = steps * (n + m) + 8 * (n + m + effort.substeps * self.model.noises) + 100
        needed = floats(0).itemsize * (effort.samples * each + 3000 * steps * (1 + n))
        if lack := self.limits.lacks(needed, slack=steps <= MOST_STEPS):
            return Failure(
                f"{effort.samples:,} paths of {steps:.6g} steps need {lack}. Raise max_memory or "
                "eps, or use a larger delta."
            )
        return None


def _rare_variance(sampler: Sampler) -> float:
    """Estimate the variance that rare jumps add to a return, from their effect on the payoffs."""
    if not sampler.model.jumps:
        return 0.0
    points, horizon, total = sampler.draw(64), sampler.problem.horizon, 0.0
    here = sampler(points)
    for rate, move, reward in zip(here.jump_rate, here.jump_move, here.jump_reward, strict=True):
        there = sampler(
            np.vstack([points[:1], points[1 : 1 + sampler.n] + move, points[1 + sampler.n :]])
        )
        change = abs(there.terminal - here.terminal) + abs(there.stopping - here.stopping).sum(
            axis=0
        )
        change += abs(reward) + horizon * abs(there.reward - here.reward)
        total += np.mean(
            horizon * rate * np.nan_to_num(change, posinf=0) ** 2 * (horizon * rate < _RARE)
        )
    return float(total)


def _probe(problem: Problem, model: Model, s: np.ndarray, a: AnyArray) -> tuple[Region, float]:
    """Return the region, and the spectral radius of the drift's Jacobian at `s`.

    A nonnegative state gets a natural boundary at 0 if a function is undefined below 0.
    """
    box, bounds = problem.states, problem.states._bounds
    width = box.high - box.low
    below = np.where(np.eye(len(s), dtype=bool), -1e-3 * width, s)
    shifted = s + np.diag(np.where(s < box.low + width / 2, 1, -1) * width / 100)
    points = floats(np.vstack([s, shifted, below]))
    drifts, sums = map_rows(Partial(_coefficients, model, a), points, batch=len(points))
    is_edge = ~np.isfinite(sums[-len(s) :]) & (box.low >= 0) & np.isinf(bounds[0])
    bounds[0] = np.where(is_edge, np.minimum(1e-9 * width, box.low), bounds[0])
    jacobian = np.nan_to_num((drifts[1 : 1 + len(s)] - drifts[0]).T / np.diag(shifted - s))
    return Region.of(box, bounds), float(abs(np.linalg.eigvals(jacobian)).max())


def _coefficients(model: Model, a: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
    t = jnp.zeros((), s.dtype)
    drift, *rest = (f(t, s, a) for f in (model.drift, model.diffusion, model.reward))
    return drift, sum((x.sum() for x in (drift, *rest)), model.terminal(s))

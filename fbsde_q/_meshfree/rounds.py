"""Rounds of learning, each with more effort where the bounds are widest."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._accuracy.ladder import MOST_STEPS, Attempt
from .._accuracy.limits import Limits, Progress, Stop, more_precision
from .._accuracy.planner import fewest_substeps, flow_steps
from .._arrays import floats, rounding
from .._bellman.plan import Plan
from .._bellman.sup import ActionGrid
from .._bellman.timetable import Timetable
from .._dynamics.flows import Flows
from .._dynamics.region import Region
from .._mapping import map_rows
from .._problem.model import Model
from .._problem.problem import Problem
from .._problem.schedule import Schedule
from .._representations.cloud import Cloud
from .agent import Agent, Rule, Search
from .bounds import Samples, Trial
from .fit import Fit
from .learning import Course, learn

# The standard errors that each mean is given.
CONFIDENCE = 3
_FIRST_SAMPLES, _MOST_SAMPLES = 2**12, 2**20
_FIRST_TRAINING, _MOST_TRAINING = 300, 8000
_FIRST_DECISIONS, _MOST_DECISIONS = 8, 2**10
_PATHS, _DUAL_PATHS = 2**12, 2**9
# The most paths for a bound, for each one that was fitted. Past that, a better fit is cheaper.
_BOUNDING = 64
_MOST_ROUNDS, _PATIENCE = 10, 2
# At order 1/2, the changes still to come as delta halves are 2.4 times the last.
_STILL_TO_COME = 2.5


class Round(NamedTuple):
    plan: Plan
    agent: Agent
    value: float  # The middle of the bounds.
    terms: dict[str, float]
    simulated: tuple[float, float]  # The policy's mean return, and its interval's half-width.

    @property
    def error(self) -> float:
        return sum(self.terms.values())


class Rounds:
    """`best` and `history` hold what it has found, also after a `Stop`."""

    def __init__(
        self, problem: Problem, model: Model, start: np.ndarray, limits: Limits, seed: int
    ) -> None:
        self.problem, self.model, self.start = problem, model, start
        self.limits, self.seed = limits, seed
        self.best: Round | None = None
        self.history: list[Attempt] = []

    def run(self, eps: float, bar: Progress) -> None:
        problem, search = self.problem, Search.of(self.problem.actions, 0)
        region, stiffness = _survey(problem, self.model, floats(self.start), search.tries[0])
        count = max(_FIRST_DECISIONS, 2 * math.ceil(stiffness * problem.horizon))
        schedule = Schedule.of(problem.horizon, problem.delta or problem.horizon / count)
        substeps = fewest_substeps(stiffness * min(schedule.delta, problem.horizon))
        course = Course(schedule, substeps, _FIRST_SAMPLES, _FIRST_TRAINING)
        blank = Fit.blank(self.model, problem.states, search.tries[0], self._rng("blank"))
        rule = Rule.stacked([Rule(floats(0), floats(schedule.delta), blank)])
        while True:
            self._refuse_size(course)
            began, schedule = self.limits.elapsed, course.schedule
            agent = Agent(
                Flows(self.model, region),
                dataclasses.replace(search, tolerance=floats(eps / schedule.steps / 100)),
                rule,
                flow_steps(stiffness * schedule.durations[0], course.substeps) * course.substeps,
            )
            # The first policy of a control problem has seen only aimless paths.
            for again in range(1 + (search.has_choice and not self.history)):
                agent = agent.following(rule := self._learned(agent, course, again, bar))
            found = self._bounded(agent, course, eps, bar)
            now = self.limits.elapsed
            self.history.append(Attempt(found.plan, found.error, found.terms, now - began, now))
            if self.best is None or found.error < self.best.error:
                self.best = found
            if found.error <= eps:
                return
            course = self._next(course, found.terms, eps)

    def _rng(self, purpose: str) -> np.random.Generator:
        """Each stage has its own, so that it can be skipped on resuming."""
        return np.random.default_rng([self.seed, len(self.history), *purpose.encode()])

    def _learned(self, old: Agent, course: Course, again: int, bar: Progress) -> Rule:
        tick = self.limits.timed(bar(f"fitting {course.samples} paths", 2 * course.schedule.steps))
        rng, leaves = self._rng(f"learn {again}"), jax.tree.leaves((old.search, old.rule))

        def compute() -> list[np.ndarray]:
            return jax.tree.leaves(learn(old, self.problem.states, self.start, course, rng, tick))

        inputs = leaves, course, self.start, self.seed, len(self.history), again
        return jax.tree.unflatten(jax.tree.structure(old.rule), self.limits.recall(inputs, compute))

    def _bounded(self, agent: Agent, course: Course, eps: float, bar: Progress) -> Round:
        trial = Trial(agent, self.start, course.substeps, self.limits.timed(bar("bounding", None)))
        inputs = jax.tree.leaves(agent.rule), course, self.start, eps, self.seed
        mean, width, terms = self.limits.recall(inputs, lambda: self._terms(trial, course, eps))
        timetable = Timetable(course.schedule, (0.0,), is_limit=self.problem.delta is None)
        domain = agent.flows.region, self.problem.states, self.problem.actions, timetable
        counts = course.substeps, agent.flow_steps // course.substeps, 0, self.limits.max_memory
        cloud = Cloud(tuple(self.start.tolist()), course.samples)
        plan = Plan(cloud, ActionGrid(agent.search.tries), *domain, *counts)  # type: ignore[arg-type]
        # What the policy loses, and what more frequent decisions gain, can only raise the value.
        value = mean + terms["gap"] + terms.get("delta", 0)
        return Round(plan, agent, value, terms, (mean, width))

    def _terms(
        self, trial: Trial, course: Course, eps: float
    ) -> tuple[float, float, dict[str, float]]:
        """The policy's mean return, its half-width, and what makes up the error."""
        seeds, most = iter(self._rng("bound").integers(2**31, size=64)), _BOUNDING * course.samples
        k, search = course.substeps, trial.agent.search
        effort = (course.samples / _FIRST_SAMPLES) ** 0.5
        gap, inner = 0.0, 2 * round(64 * effort)
        if self.model.stopping is not None or (search.has_choice and search.box is None):
            gap += _at_most(trial.hindsight(round(_DUAL_PATHS * effort**0.33), inner, next(seeds)))
        if search.box is not None:
            gap += _at_most(trial.foresight(_DUAL_PATHS, next(seeds)))
        terms, count = {"gap": gap / 2}, _PATHS
        while True:  # Differences on the same Brownian paths, until their noise matters little.
            seed = next(seeds)
            usual, finer = (trial.returns(count, seed, 2 * k, taken) for taken in (k, 2 * k))
            changes = {"substeps": (2.0, finer - usual)}
            if self.problem.delta is None:
                lazy = trial.returns(count, seed, 2 * k, k, every=2)
                changes["delta"] = _STILL_TO_COME / 2, usual - lazy
            terms |= {name: c * (abs(x.mean()) + _width(x)) for name, (c, x) in changes.items()}
            noise = sum(c * _width(x) for c, x in changes.values())
            clean = sum(terms.values()) - noise
            room = max(eps - clean, 0.2 * clean, 0.2 * eps) / 2
            if noise <= room or count >= most // 8:
                break
            count = min(math.ceil(1.3 * count * min(noise / room, 4) ** 2), most // 8)
        if "delta" in terms and self.model.stopping is not None:
            hasty = _at_most(trial.haste(_DUAL_PATHS, inner, next(seeds)))
            # A term is half a range, and so few moments get about half of the gain or more.
            terms["delta"] = max(terms["delta"], hasty - usual.mean())
        terms["rounding"] = rounding() * float(abs(usual).mean()) * (4 + course.schedule.steps**0.5)
        rest = sum(terms.values())
        wanted = np.clip(0.9 * (eps - rest), eps / 20, eps / 3) if rest < eps else rest / 4
        count = int(np.clip(count * (_width(usual) / max(wanted, 1e-300)) ** 2, _PATHS, most))
        returns = trial.returns(count, next(seeds), k, k)  # Fresh ones, whose number is settled.
        if search.has_choice and search.box is None:  # Regret is measured against the fit.
            fitted = trial.agent.at(0).choices(floats(self.start[None])).value[0]
            terms["fit"] = abs(fitted - returns.mean())
        # More sub-steps would not lower the noise of their comparison.
        unsure = 2 * _width(finer - usual)
        terms |= {"substeps": terms["substeps"] - unsure, "sampling": _width(returns) + unsure}
        return float(returns.mean()), _width(returns), {name: float(x) for name, x in terms.items()}

    def _next(self, course: Course, terms: dict[str, float], eps: float) -> Course:
        errors, largest = [x.error for x in self.history], max(terms, key=terms.__getitem__)
        if terms["rounding"] > eps:
            raise Stop(f"Rounding alone is {terms['rounding']:.2g}. {more_precision()}")
        aim = max(eps, errors[-1] / 4)
        finer = dataclasses.replace(
            course, substeps=course.substeps * (1 + (terms["substeps"] > aim / 3))
        )
        if (excess := terms.get("delta", 0) / (aim / 2)) > 1:
            count = min(course.schedule.steps * (2 if excess < 2 else 4), _MOST_DECISIONS)
            schedule = Schedule.of(self.problem.horizon, self.problem.horizon / count)
            finer = dataclasses.replace(course, schedule=schedule)  # Sub-steps shrink with it.
        if finer == course or terms["gap"] + terms.get("fit", 0) + terms["sampling"] > aim / 2:
            samples, steps = (
                min(4 * course.samples, _MOST_SAMPLES),
                min(2 * course.steps, _MOST_TRAINING),
            )
            finer = dataclasses.replace(finer, samples=samples, steps=steps)
        is_stalled = len(errors) > _PATIENCE + 1 and min(errors[-_PATIENCE:]) > 0.8 * min(
            errors[:-_PATIENCE]
        )
        if is_stalled or finer == course or len(errors) >= _MOST_ROUNDS:
            raise Stop(
                f"More samples have stopped helping. The largest term is '{largest}'. Raise eps "
                "or, with few states, use another representation."
            )
        return finer

    def _refuse_size(self, course: Course) -> None:
        steps, n, m = course.schedule.steps, self.problem.states.dim, self.problem.actions.dim
        noise = course.substeps * self.model.noises
        each = steps * (n + m) + 8 * (n + m + noise) + 100
        needed = jnp.result_type(float).itemsize * (course.samples * each + 3000 * steps * (1 + n))
        if steps > MOST_STEPS or needed > self.limits.max_memory:
            raise Stop(
                f"{course.samples:,} paths of {steps:.6g} steps need about {needed / 1e9:.3g} GB, "
                f"and max_memory is {self.limits.max_memory / 1e9:.3g} GB. Raise max_memory or "
                "eps, or use a larger delta."
            )


def _width(samples: Samples) -> float:
    """Half that of the confidence interval of the mean."""
    return float(CONFIDENCE * samples.std(ddof=1) / len(samples) ** 0.5)


def _at_most(gains: Samples) -> float:
    return float(gains.mean()) + _width(gains) if np.isfinite(gains).all() else math.inf


def _survey(problem: Problem, model: Model, s: np.ndarray, a: np.ndarray) -> tuple[Region, float]:
    """The region, with a wall at 0 where a function ends there; and the drift's fastest rate."""
    box, bounds = problem.states, problem.states._bounds
    width = box.high - box.low
    below = np.where(np.eye(len(s), dtype=bool), -1e-3 * width, s)
    nudged = s + np.diag(np.where(s < box.low + width / 2, 1, -1) * width / 100)
    points = floats(np.vstack([s, nudged, below]))
    drifts, sums = map_rows(
        jax.tree_util.Partial(_coefficients, model, a), points, batch=len(points)
    )
    is_wall = ~np.isfinite(sums[-len(s) :]) & (box.low >= 0) & np.isinf(bounds[0])
    bounds[0] = np.where(is_wall, np.minimum(1e-9 * width, box.low), bounds[0])
    jacobian = np.nan_to_num((drifts[1 : 1 + len(s)] - drifts[0]).T / np.diag(nudged - s))
    return Region.of(box, bounds), float(abs(np.linalg.eigvals(jacobian)).max())


def _coefficients(model: Model, a: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
    t = jnp.zeros((), s.dtype)
    drift, *rest = (f(t, s, a) for f in (model.drift, model.diffusion, model.reward))
    return drift, sum((x.sum() for x in (drift, *rest)), model.terminal(s))

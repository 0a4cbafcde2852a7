"""Monte Carlo paths under a policy, a decision at a time. Only the current states are stored."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._problem.errors import ProblemError, show, show_point
from .._problem.sets import SLACK, Box
from .._problem.terms import EventTerm
from .degenerate import DegenerateBoundary
from .flows import Flows
from .path_step import PathStep, Segment, normals_needed

States = Float[AnyArray, "paths n"]
Actions = Float[AnyArray, "paths m"]

# The number of paths in one compiled call, and in one draw of random numbers.
BATCH = 2**10
_CHUNK = 2**13
_MOST_AT_ONCE = 16  # The most interventions in a row at one decision.


class Policy(NamedTuple):
    """The functions of the time and the states that control a simulation.

    `decide` returns the actions, and which paths stop. `z` returns Z = sigma' grad V, for a control
    variate. `intervene` returns each state after its intervention, with the reward in an extra last
    column.
    """

    decide: Callable[[float, States], tuple[Actions, Bool[np.ndarray, " paths"]]]
    z: Callable[[float, States, Actions], Float[AnyArray, "paths d"]] | None = None
    intervene: Callable[[float, States], Float[np.ndarray, "paths n+1"]] | None = None


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A driver on the host that applies `PathStep` to many paths, one per row."""

    flows: Flows
    substeps: int
    flow_steps: int
    roots: tuple[DegenerateBoundary, ...]
    is_limit: bool = False  # Whether the decisions approximate continuous control.

    def hold(self, t: float, duration: float) -> PathStep:
        return PathStep(
            self.flows, floats(t), floats(duration), self.flow_steps, self.roots, self.is_limit
        )

    def normals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        shape = count, self.substeps, normals_needed(self.flows.model)
        return rng.standard_normal(shape, jnp.result_type(float))

    def __call__(
        self, t: float, duration: float, s: States, a: Actions, normals: np.ndarray
    ) -> Segment:
        segment = map_rows(self.hold(t, duration), s, a, normals, batch=BATCH)
        check_finite(t, s, a, segment.s, segment.gain)
        return segment


def check_finite(t: float, s: States, a: Actions, ends: States, gains: AnyArray) -> None:
    for k in np.flatnonzero(~(np.isfinite(ends).all(axis=1) & np.isfinite(gains)))[:1]:
        raise ProblemError(
            f"A path is NaN or infinite after {show_point(t, s[k], a[k])}. Is drift, diffusion "
            "or reward undefined where it leads, or does the process explode?"
        )


class PathBatch:
    """A batch of paths, in which path k begins at start k modulo the number of starts.

    A path that has ended keeps its last state and action.
    """

    def __init__(self, stepper: Stepper, box: Box, m: int, starts: np.ndarray, each: int) -> None:
        self.stepper, self.model, self.box = stepper, stepper.flows.model, box
        self.shape, self.s = (
            starts.shape[:-1],
            floats(np.tile(starts.reshape(-1, box.dim), (each, 1))),
        )
        self.a = floats(np.zeros((paths := len(self.s), m)))
        self.returns, self.factors = np.zeros(paths), np.ones(paths)
        self.ends = np.full(paths, np.inf)

    @property
    def going(self) -> np.ndarray:
        return np.flatnonzero(self.ends == np.inf)

    def step(self, policy: Policy, t: float, duration: float, rng: np.random.Generator) -> None:
        """Advance the paths from one decision to the next.

        With `policy.z`, the martingale term Z dW of the paper's equation 4 is subtracted from the
        returns, as a control variate.
        """
        for rows in _chunks(self.going):
            rows, now = self._decided(policy, rows, t), t
            for date, event in self._due(t, t + duration):
                rows, now = self._under_one_action(policy, rows, now, date - now, rng), date
                # Under continuous control, it may be best to act just before an event.
                if self.stepper.is_limit and date > t:
                    rows = self._decided(policy, rows, date)
                rows = self._happened(event, rows, date)
            self._under_one_action(policy, rows, now, duration - (now - t), rng)

    def finish(self, policy: Policy, t: float) -> None:
        for rows in _chunks(self.going):
            rows = self._intervened(policy, rows, t)
            for date, event in self._due(t, math.inf):
                rows = self._happened(event, rows, date)
            self._end(rows, t, map_rows(self.model.terminal, self.s[rows], batch=BATCH), "terminal")

    def _decided(self, policy: Policy, rows: np.ndarray, t: float) -> np.ndarray:
        """Intervene, then stop or choose an action.

        This method and the next four return the rows of the paths that continue.
        """
        rows = self._intervened(policy, rows, t)
        self.a[rows], stops = policy.decide(t, self.s[rows])
        if self.model.stopping is None or not stops.any():
            return rows
        paid = map_rows(
            self.model.stopping, floats(np.full(stops.sum(), t)), self.s[rows[stops]], batch=BATCH
        )
        self._end(rows[stops], t, paid, "stopping")
        return rows[~stops]

    def _under_one_action(
        self, policy: Policy, rows: np.ndarray, t: float, duration: float, rng: np.random.Generator
    ) -> np.ndarray:
        if duration <= 0:
            return rows
        s, a = self.s[rows], self.a[rows]
        segment = self.stepper(t, duration, s, a, self.stepper.normals(rng, len(rows)))
        hedge = 0 if policy.z is None else (policy.z(t, s, a) * segment.increment).sum(axis=1)
        self.returns[rows] += self.factors[rows] * (segment.gain - hedge)
        self.factors[rows] *= segment.factor
        s = self.box._snapped(segment.s)
        self.s[rows] = s if self.model.feasible is None else self._snapped(s)
        self.ends[rows] = np.where(segment.has_left, t + segment.elapsed, np.inf)
        return rows[~segment.has_left]

    def _intervened(self, policy: Policy, rows: np.ndarray, t: float) -> np.ndarray:
        if self.model.domain is not None:  # A path may start outside the domain.
            rows = self._landed(rows, t, self.s[rows], 0)
        moving = rows
        for _ in range(_MOST_AT_ONCE if policy.intervene else 0):
            intervened = policy.intervene(t, self.s[moving])  # type: ignore[misc]
            moves = (intervened[:, :-1] != self.s[moving]).any(axis=1)
            if not len(
                moving := self._landed(
                    moving[moves], t, intervened[moves, :-1], intervened[moves, -1]
                )
            ):
                break
        return rows[self.ends[rows] == np.inf]

    def _happened(self, event: EventTerm, rows: np.ndarray, t: float) -> np.ndarray:
        at = floats(np.full(len(rows), t)), self.s[rows]
        return self._landed(
            rows, t, *(map_rows(f, *at, batch=BATCH) for f in (event.to, event.reward))
        )

    def _landed(self, rows: np.ndarray, t: float, to: States, reward: Any) -> np.ndarray:
        at = floats(np.full(len(rows), t)), to
        s, ends, paid = map_rows(Partial(_destination, self.stepper.flows), *at, batch=BATCH)
        check_finite(t, self.s[rows], self.a[rows], s, reward + paid)
        self.s[rows], self.ends[rows[ends]] = self.box._snapped(s), t
        self.returns[rows] += self.factors[rows] * (reward + paid)
        return rows[~ends]

    def _due(self, start: float, end: float) -> list[tuple[float, EventTerm]]:
        """List the events with dates in [start, end), to within rounding, in order of date."""
        dates = ((t, x) for x in self.model.events for t in x.dates.tolist())
        due = ((max(t, start), x) for t, x in dates if start <= t * (1 + SLACK) < end)
        return sorted(due, key=lambda x: x[0])

    def _end(self, rows: np.ndarray, t: float, paid: np.ndarray, name: str) -> None:
        for k in rows[~np.isfinite(paid)][:1]:
            raise ProblemError(f"{name} is NaN or infinite at s={show(self.s[k])}, on a path.")
        self.returns[rows] += self.factors[rows] * paid
        self.ends[rows] = t

    def _snapped(self, s: States) -> States:
        """Project onto the box the states that are outside it only by rounding."""
        low, high = floats(self.box.low), floats(self.box.high)
        slack = 4 * np.finfo(s.dtype).eps * np.maximum(abs(low), abs(high))
        return s + (s.clip(low, high) - s).clip(-slack, slack)


def _destination(flows: Flows, t: Array, to: Array) -> tuple[Array, Array, Array]:
    ends, paid = flows.model.exit_at(t, to)
    return jnp.where(ends, to, flows.region.clip(to)), ends, paid


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[i : i + _CHUNK] for i in range(0, len(rows), _CHUNK))

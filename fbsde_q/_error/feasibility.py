"""Find feasible actions for the pilot paths, and detect states that have none."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import floats, take
from .._batching import map_rows
from .._bellman.actions import ActionGrid
from .._bellman.climb import feasible_end
from .._bellman.decision import choose
from .._bellman.viable import ViableSet
from .._problem.errors import ProblemError, show
from .._problem.sampler import Sampler
from .._problem.sets import Box
from .._problem.tracing import Traced
from .._spaces.placement import FEWEST_NODES

_CANDIDATES = 48
_HALVINGS = 10
# To allow for Euler's error, a state with no feasible action is moved towards the box by this
# fraction of the box's width.
_SLACK = 2e-3
_MOST_CONFIRMED = 512


class Feasibility:
    def __init__(self, sampler: Sampler, viable: ViableSet | None = None) -> None:
        """A dead end is no fault if the `viable` set allows for it."""
        self.model, self.problem, self.viable = sampler.model, sampler.problem, viable

    def nearest(self, t: np.ndarray, s: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find a feasible action near each column of `a`, and flag where the search finds none."""
        nearest = map_rows(self._nearest, floats(t), floats(s.T), floats(a.T)).T
        return np.where(nearest[1] > 0, a, nearest[2:]), nearest[0] > 0

    def dead_end(self, points: Float[np.ndarray, "1+n count"]) -> ProblemError | None:
        """Return an error if a thorough search finds no action at some point. NaNs are skipped."""
        points, box = points[:, ~np.isnan(points[0])], self.problem.states
        if self.viable is not None and points.size:
            t, s, (low, high) = floats(points[0]), floats(points[1:].T), self.viable.extent
            is_past = ((s < low) | (s > high))[:, self.viable.axes].any(axis=1)
            points = points[:, is_past & map_rows(Partial(ViableSet.holds, self.viable), t, s)]
        if self.model.stopping is not None or not points.size:
            return None
        t, s, slack = points[0], points[1:].T, _SLACK * (box.high - box.low)
        inward = s.clip(box.low, box.high) - s
        deepest = np.argsort(-np.abs(inward / slack).max(axis=1))[:_MOST_CONFIRMED]
        t, s = floats(t[deepest]), floats((s + inward.clip(-slack, slack))[deepest])
        for k in np.flatnonzero(self.has_no_action(t, s))[-1:]:
            where = "in the box"
            if inward[deepest[k]].any():
                where = "which feasible actions can reach from the box. Allow an action there, "
                where += "or give that face another boundary, such as 'constrain'"
            return ProblemError(f"No action is feasible at t={t[k]:.6g}, s={show(s[k])}, {where}.")
        return None

    def has_no_action(self, t: np.ndarray, s: Float[np.ndarray, "count n"]) -> np.ndarray:
        actions = ActionGrid.even(self.problem.actions, FEWEST_NODES)
        q = floats(np.zeros((actions.size, len(t))))
        return np.asarray(choose(self.model, actions, floats(t), floats(s), q).best == -np.inf)

    @functools.cached_property
    def _nearest(self) -> "_Nearest":
        actions = self.problem.actions
        assert self.model.feasible is not None
        if not isinstance(actions, Box):
            return _Nearest(self.model.feasible, floats(actions.values), 0)
        drawn = actions._draw(np.random.default_rng(0), _CANDIDATES, on_faces=0.4)
        return _Nearest(
            self.model.feasible, floats(drawn), _HALVINGS * (len(actions._moving) == actions.dim)
        )


class _Nearest(eqx.Module):
    feasible: Traced
    candidates: Float[Array, "count m"]
    halvings: int = eqx.field(static=True)

    def __call__(self, t: Array, s: Array, a: Array) -> Array:
        """Stack whether no action is feasible, whether `a` is, and the nearest feasible action."""
        allowed = jax.vmap(lambda a: self.feasible(t, s, a) > 0)(self.candidates)
        distances = jnp.where(allowed, abs(self.candidates - a).sum(axis=1), jnp.inf)

        nearest = take(self.candidates, distances.argmin())
        near = feasible_end(lambda a: self.feasible(t, s, a) > 0, nearest, a, self.halvings)
        is_fine = self.feasible(t, s, a) > 0
        return jnp.hstack([~(is_fine | allowed.any()), is_fine, near])

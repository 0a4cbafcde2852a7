"""Where along each axis the interpolation errors of a finished sweep lie.

Only the choice of the next grid needs these profiles, so the host finds them when it asks.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from .._arrays import along, floats, outer_product
from .._bellman.decision import feasible_nodes
from .._error.interpolation import Differences, relative_noise
from .._error.scope import Scope
from .._problem.model import Model
from .channels import OF_ACTIONS
from .estimate import Estimate, rounded_stages, steps_that_count
from .queries import contention

# The maximum over all the other axes, of each of the two fields of an `InterpolationError`.
Profile = Float[np.ndarray, "2 nodes"]

# A profile reads the rows of the sweep that hold about so many numbers, but at least so many rows.
_NUMBERS, _FEWEST_ROWS = 10**5, 4


class StateProfiles(NamedTuple):
    """Where the errors of interpolating along one state lie."""

    passed_on: Profile  # Those of V, summed over the steps.
    # The most that a node passes on. Steps only average an error, so that is what V has there and
    # what one more step adds. It leaves out the kinks that noise smooths before they are read.
    ceiling: Float[np.ndarray, " nodes"]
    queried: Profile  # The largest of a query of Q.


class Sizes(NamedTuple):
    """The most error that a query meets from one state axis, at each of its nodes."""

    nodes: np.ndarray
    errors: np.ndarray


class Profiles:
    def __init__(
        self, model: Model, swept: Estimate, scope: Scope, importance: Sequence[np.ndarray]
    ) -> None:
        self.model, self.swept, self.mesh = model, swept, swept.scheme.mesh
        self.stages, n = rounded_stages(model, swept.scheme), len(importance)
        self.importance = [along(floats(x), i, n) for i, x in enumerate(importance)]
        self.scope, self.has_q = scope, scope.has_q and not self.mesh.time_grid.is_limit
        self.asked = self.mesh.space.kept(outer_product(scope.asked(self.mesh.grid))[..., None])

    @property
    def slopes(self) -> Float[np.ndarray, " n"]:
        """The largest |dV/ds_i|, weighted by importance."""
        slopes, chance = [], np.asarray(math.prod(self.importance))
        values = np.stack([v for v, _ in self._later_values()])
        for i, x in enumerate(self.mesh.space.nodes):
            steps = np.abs(np.diff(values, axis=1 + i)).max(axis=0)
            slope = steps / along(np.diff(x), i, chance.ndim)
            slopes.append((slope * np.delete(chance, -1, axis=i)).max())
        return np.array(slopes)

    @functools.cached_property
    def of_states(self) -> dict[int, StateProfiles]:
        moving = self.mesh.states._moving
        return {i: StateProfiles(*self._of_value(i), self._of_q(i)) for i in moving}

    @property
    def sizes(self) -> dict[int, Sizes]:
        each, nodes = self.of_states.items(), self.mesh.space.nodes
        return {i: Sizes(np.asarray(nodes[i]), x.ceiling + x.queried[0]) for i, x in each}

    def _of_value(self, i: int) -> tuple[Profile, np.ndarray]:
        """Weigh the errors of V along state `i` by the importance across it."""
        noise = relative_noise(self.stages, self.swept.iterates.values.dtype)
        known = Differences.of(self.mesh.axes[i], self.stages)._replace(noise=noise)
        weight = math.prod(x for j, x in enumerate(self.importance) if j != i)
        values, counts = zip(*self._later_values(), strict=True)
        each = _profile(known.error(np.stack(values), 1 + i), weight, 0, 1 + i)
        (carried,) = _profile([self.swept.indicators.carried[i]], weight, i)
        return np.array(counts) @ each, carried + each[1].max(axis=0)

    def _of_q(self, i: int) -> Profile:
        """Find the largest error of a query along state `i`."""
        axis, first = self.mesh.grid.cropped().axes[i], max(self.mesh.box[i][0] - 1, 0)
        known, largest = Differences.of(axis, self.stages), np.zeros((2, self.mesh.shape[i]))
        covered = np.flatnonzero(self.mesh.time_grid.covered)
        worst = covered[np.argsort(-self.swept.indicators.peaks[covered, i])]
        for k in worst[: max(_NUMBERS // self.swept.iterates.table[0].size, _FEWEST_ROWS)]:
            profile = _profile(known.error(self.swept.iterates.table[k], i), self._wanted(k)[0], i)
            part = largest[:, first : first + axis.size]
            np.maximum(part, profile, out=part)
        return largest

    @functools.cached_property
    def of_actions(self) -> list[Profile]:
        """Find the largest error along each action axis.

        A query meets the defect at any action once, but that at the best one at every step.
        """
        axes, n, table = self.mesh.actions.axes, len(self.mesh.shape), self.swept.iterates.table
        profiles = [np.zeros((2, axis.size)) for axis in axes]
        steps = steps_that_count(self.model, self.mesh)
        cube = *table.shape[1:-1], *self.mesh.actions.shape
        known = {j: Differences.of(x, self.stages) for j, x in enumerate(axes) if not x.is_discrete}
        worst = self.swept.indicators.peaks[:, OF_ACTIONS].argmax()
        for k in np.union1d(self._some_rows(table[0].size), [worst]):
            errors = {j: x.error(table[k].reshape(cube), n + j) for j, x in known.items()}
            more = sum((x.largest for x in errors.values()), np.zeros(cube, table.dtype))
            wanted, is_best = self._wanted(k, np.reshape(more, table[k].shape))
            for j, error in errors.items():
                weight = (wanted * (1 + steps * is_best)).reshape(cube)
                profiles[j] = np.maximum(profiles[j], _profile(error, weight, n + j))
        return profiles

    def _wanted(self, row: int, more: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Weigh the kept nodes of Q as a query does, if they have so much `more` error than V.

        Also say which is the best at each state.
        """
        mesh, q = self.mesh, self.swept.iterates.table[row]
        wanted, open_to = np.ones_like(q), q
        if self.model.feasible is not None:
            allowed = mesh.crop(feasible_nodes(self.model, mesh, mesh.times[row]))
            wanted, open_to = wanted * allowed, np.where(allowed, q, -np.inf)
        is_best = open_to == open_to.max(axis=-1, keepdims=True)
        if not self.has_q:
            by_state = self.swept.iterates.values, self.swept.errors
            value, error = (mesh.space.kept(x[row][..., None]) for x in by_state)
            wanted *= contention(value - q, error + more)
        if self.model.feasible is not None or not self.has_q:
            cube = np.maximum(wanted, is_best).reshape(*q.shape[:-1], *mesh.actions.shape)
            axes = range(cube.ndim if mesh.actions.axes else q.ndim - 1)
            wanted = ndimage.maximum_filter(cube, 3, axes=axes).reshape(q.shape)
        return wanted * self.asked, is_best

    def _later_values(self) -> Iterator[tuple[np.ndarray, float]]:
        """Yield the V that some rows are backed up from, and for how many rows each stands."""
        time_grid, rows = self.mesh.time_grid, self._some_rows(math.prod(self.mesh.shape))
        counts = np.bincount(np.searchsorted((rows[1:] + rows[:-1]) / 2, np.arange(time_grid.size)))
        for k, count in zip(rows, counts, strict=True):
            yield self.swept.iterates.later(time_grid.row(k)), count

    def _some_rows(self, size: int) -> np.ndarray:
        """Choose rows of that size to read. They lie closer near T, where V changes fastest."""
        count, last = max(_NUMBERS // size, _FEWEST_ROWS), self.mesh.time_grid.size - 1
        if count > last:
            return np.arange(last + 1)
        return np.unique(last - np.round(last * np.linspace(0, 1, count) ** 1.5).astype(int))


def _profile(errors: Sequence[np.ndarray], weight: np.ndarray | float, *kept: int) -> Profile:
    others = tuple(i for i in range(errors[0].ndim) if i not in kept)
    profile = np.stack([(x * weight).max(axis=others) for x in errors])
    return np.nan_to_num(profile, nan=np.finfo(profile.dtype).max).astype(float)  # V may be vast.

"""The training data: the value iterates of a finished sweep, and perturbations of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import AnyArray, along, floats
from .._bellman.scheme import Scheme
from .._bellman.sweep import Iterates
from .._limits import Checkpointed
from .._problem.model import Model
from .._spaces.space import Space
from .optimise import fitted

_Weights = TypeVar("_Weights")
Sites = tuple[Float[AnyArray, "count n"], Float[AnyArray, " count"], Float[AnyArray, "count n"]]

# The typical size of a perturbation, as a share of the range of V in the box.
AMPLITUDE = 0.2
# The modes that perturb a whole table: those that vary with the action, and the rest.
WHOLE_MODES = (6, 15)


@dataclasses.dataclass(frozen=True)
class Targets:
    model: Model
    scheme: Scheme
    iterates: Iterates
    # Given an axis and places on it, estimates the chance that the process gets to each.
    importance: Callable[[int, Any], np.ndarray]
    checkpointed: Checkpointed  # A checkpoint may know a round's result.
    layer: int | None = None  # With untied weights, the one layer to train.

    def fitted(
        self,
        residuals: Callable[[_Weights, Any], Array],
        weights: _Weights,
        data: Any,
        steps: int,
        is_brief: bool = False,
    ) -> _Weights:
        """Run one round of training, and return the weights."""
        layout = self.scheme.resources.layout
        return fitted(residuals, weights, data, steps, layout, self.checkpointed, is_brief=is_brief)

    @property
    def rows(self) -> Int[np.ndarray, " rows"]:
        """List the time indices that `layer` makes exact or, with tied weights, all of them."""
        depths = self.scheme.mesh.time_grid.rows.depth
        return np.flatnonzero((depths == self.layer) | (self.layer is None))

    def later(self, row: int) -> Float[np.ndarray, "*grid"]:
        """Return V one step after the time index `row`."""
        return self.iterates.later(self.scheme.mesh.time_grid.row(row))

    def sites(self, rows: np.ndarray, rng: np.random.Generator) -> Sites:
        """Draw a state for each time index, with the later V and its gradient at a node nearby."""
        scheme, count, s, cells = self.scheme, len(rows), [], []
        for axis, (first, last) in zip(scheme.mesh.axes, scheme.mesh.box, strict=True):
            anywhere = rng.uniform(0, axis.size - 1, count)
            index = np.where(rng.random(count) < 0.5, rng.uniform(first, last, count), anywhere)
            s.append(np.interp(index, np.arange(axis.size), axis.nodes))
            cells.append(index.round().astype(int))
        heights, slopes = np.zeros(count), np.zeros((count, len(s)))
        for k in np.unique(rows):
            v, here = self.later(k), rows == k
            nearest = tuple(cell[here] for cell in cells)
            heights[here] = v[nearest]
            for i, nodes in enumerate(scheme.mesh.space.nodes):
                slopes[here, i] = np.gradient(v, nodes, axis=i)[nearest]
        return np.stack(s, axis=1), heights, slopes

    def points(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[AnyArray, ...]:
        """Draw a state and an action for each time index, with the weight of their residual."""
        s = self.sites(rows, rng)[0]
        return self.scheme.mesh.states._snapped(s), self.actions(len(rows), rng), self.weight(s)

    def actions(self, count: int, rng: np.random.Generator) -> Float[np.ndarray, "count m"]:
        """Draw actions from the nodes. For a box of actions, half are moved between the nodes."""
        mesh = self.scheme.mesh
        a, other = rng.choice(mesh.actions.nodes, (2, count))
        if not mesh.actions.axes:
            return a
        a = a + (other - a) * np.maximum(rng.uniform(-1, 1, (count, 1)), 0)
        return mesh.choices._snapped(a)  # type: ignore[union-attr]

    def weight(self, s: Float[AnyArray, "count n"]) -> Float[np.ndarray, " count"]:
        """Weigh a residual at `s` by the square root of the chance that the process gets there."""
        return np.sqrt(math.prod(self.importance(i, x) for i, x in enumerate(s.T)))

    def inputs(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Any, AnyArray]:
        """Return a space, and in it V a step after each time index. Every other V is perturbed."""
        later = np.stack([self.later(k) for k in rows])
        later[::2] += self.perturbations(rng, len(later[::2]))
        return self.decodable(floats(later))

    def decodable(self, v: Float[np.ndarray, "count *grid"]) -> tuple[Space, AnyArray]:
        """Return a space that interpolates each `v`, outside the box too, and the table for it."""
        return self.scheme.mesh.grid.uncropped(), v[..., None]

    @functools.cached_property
    def chance(self) -> Float[np.ndarray, "*grid"]:
        nodes = enumerate(self.scheme.mesh.space.nodes)
        factors = (along(self.importance(i, x), i, len(self.scheme.mesh.shape)) for i, x in nodes)
        return np.asarray(math.prod(factors))

    def perturbations(
        self, rng: np.random.Generator, count: int
    ) -> Float[np.ndarray, "count *grid"]:
        """Draw smooth random changes to V."""
        return self._mix(rng, count, self._value_modes)

    def whole_perturbations(
        self, rng: np.random.Generator, count: int
    ) -> Float[np.ndarray, "count rows actions *grid"]:
        """Draw smooth random changes to Q, which vary with the time and the action too."""
        scheme = self.scheme
        t = scheme.mesh.times / scheme.mesh.time_grid.decisions.horizon
        modes = _modes([(t, False), *self._lines], WHOLE_MODES[1])[:, :, None]
        # An action is held for one step, so that is its share of Q.
        tilt = np.linspace(-1, 1, scheme.mesh.actions.size) / scheme.mesh.time_grid.depth
        tilt = along(floats(tilt), 2, modes.ndim)
        modes = np.concatenate([modes + 0 * tilt, modes[: WHOLE_MODES[0]] * tilt])
        return self._mix(rng, count, modes)

    @functools.cached_property
    def _value_modes(self) -> np.ndarray:
        return _modes(self._lines, 8)

    @property
    def _lines(self) -> list[tuple[np.ndarray, bool]]:
        wraps = [axis.period is not None for axis in self.scheme.mesh.axes]
        sizes = zip(self.scheme.mesh.shape, wraps, strict=True)
        return [(np.linspace(0, 1, size, endpoint=not wrap), wrap) for size, wrap in sizes]

    def _mix(self, rng: np.random.Generator, count: int, modes: np.ndarray) -> np.ndarray:
        box, (_, terminal, values) = self.scheme.mesh.grid.in_box, self.iterates
        extremes = [f(v[box]) for v in (terminal, *values) for f in (np.min, np.max)]
        size = AMPLITUDE * (float(np.ptp(extremes)) or 1)
        return np.tensordot(floats(rng.uniform(-size, size, (count, len(modes)))), modes, 1)


class BasisTargets(Targets):
    """The targets of a sweep on a sparse or spectral basis."""

    def sites(self, rows: np.ndarray, rng: np.random.Generator) -> Sites:
        basis, box, count = self.scheme.mesh.space, self.scheme.mesh.states, len(rows)
        nodes = rng.choice(basis.points, (2, count))
        between = nodes[0] + rng.random(nodes[0].shape) * (nodes[1] - nodes[0])
        s = np.where(rng.random(between.shape) < 0.5, box._draw(rng, count, 0.2), between)
        later = basis.kept(np.transpose([self.later(k) for k in range(len(self.iterates.values))]))
        heights, *slopes = (
            basis.decode(later.T[..., None], rows[:, None], s, axis).ravel()
            for axis in (None, *range(box.dim))
        )
        return s, heights, np.transpose(slopes)

    def decodable(self, v: np.ndarray) -> tuple[Space, AnyArray]:
        return self.scheme.mesh.space, self.scheme.mesh.space.kept(v.T).T[..., None]

    def perturbations(self, rng: np.random.Generator, count: int) -> np.ndarray:
        box = self.scheme.mesh.states
        turns = np.where(np.array(box.boundary)[:, 0] == "periodic", 2, 1)
        points = self.scheme.mesh.space.points
        waves = np.cos(np.pi * turns * (points - box.low) / (box.high - box.low))
        size = AMPLITUDE * self.scheme.mesh.space.largest(self.iterates.table[:1]) / box.dim
        return rng.uniform(-size, size, (count, box.dim)) @ waves.T


def _modes(lines: Sequence[tuple[np.ndarray, bool]], count: int) -> np.ndarray:
    """Build the lowest tensor-product Fourier modes.

    Each of the `lines` holds an axis's nodes, scaled to [0, 1], and whether it is periodic.
    """

    def wave(i: int, k: int) -> np.ndarray:
        u, wraps = lines[i]
        angle = 2 * np.pi * ((k + 1) // 2 * u + k % 2 / 4) if wraps else np.pi * k * u
        return along(floats(np.cos(angle)), i, len(lines))

    axes = range(len(lines))
    picks = (itertools.combinations_with_replacement(axes, k) for k in itertools.count())
    smoothest = itertools.islice(itertools.chain.from_iterable(picks), count)
    modes = [math.prod(wave(i, x.count(i)) for i in axes) / (1 + len(x)) for x in smoothest]
    return np.stack(modes)

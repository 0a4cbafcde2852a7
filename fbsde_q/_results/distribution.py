"""The law of the state under the policy."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._batching import map_rows
from .._bellman import forward as piecewise
from .._bellman.scheme import Mesh
from .._hjb import forward as differences
from .._hjb.system import open_faces
from .._plan import Plan, scheme_of
from .._problem import tracing
from .._problem.errors import ProblemError, names_its_keywords, number
from .._problem.model import Model
from .._problem.sets import Box
from .._sde.paths import Policy
from .._spaces.grid import TensorGrid
from .._views import plots
from . import queries

# Warn if more than this probability mass is held back at an end of the extended domain.
_CUT_OFF = 1e-3
_POINTLIKE = 5e-3  # A share of the box's width.

Law = tuple[Mesh, np.ndarray]  # A grid, and the mass at each of its nodes.
Evolve = Callable[[np.ndarray, float], np.ndarray]  # Takes the mass at time 0 to a later time.


@dataclasses.dataclass(frozen=True, repr=False)
class Distribution:
    """A probability distribution of the state, on the nodes of the solver's grid.

    The grid extends past any open boundary of the box. The mass of paths that have stopped or
    exited stays where they ended.

    Attributes:
        points: of shape (count, n): the nodes that have mass.
        weights: of shape (count,). They sum to 1.
    """

    points: Float[np.ndarray, "count n"]
    weights: Float[np.ndarray, " count"]
    _box: Box
    _nodes: tuple[Any, ...]

    def expect(self, f: Callable[..., Any]) -> Any:
        """Return the mean of `f(s)`, a `jax.numpy` function of one state. It may be an array."""
        clean = tracing.guarded("f", tracing.as_function("f", f), lambda name, x: x, "s")
        values = map_rows(tracing.trace(clean, ((self._box.dim,),)), floats(self.points))
        mean = np.tensordot(self.weights, values, 1)
        return mean if mean.ndim else float(mean)

    @names_its_keywords
    def plot(self, state: int | str = 0, *, ax: Any = None) -> Any:
        """Plot the marginal distribution of one state, by index or by name, and return the axes.

        A continuous state gets one density for each value of the discrete states, if there are few.
        """
        return plots.marginal(self, state, ax)

    def __repr__(self) -> str:
        mean = ", ".join(f"{x:.6g}" for x in self.weights @ self.points)
        return f"Distribution(mean=[{mean}], {len(self.weights):,} points)"


def distribution_of(
    model: Model, plan: Plan, t: Any, start: Any, rtol: Any, rule: Callable[[], Policy]
) -> Distribution:
    mesh, rtol = jax.device_get(plan._mesh), number("rtol", rtol)
    if not isinstance(mesh.space, TensorGrid):
        raise ProblemError("distribution is supported only on Grid(). Use simulate.")
    if t is None and not mesh.is_stationary:
        raise ProblemError("With a finite horizon there is no stationary law. Give t and start.")
    t = math.inf if t is None or np.array_equal(t, math.inf) else number("t", t, zero_ok=True)
    queries.times(t, mesh.time_grid, warns=False)
    if start is None and t < math.inf:
        raise ProblemError("The law at a time t needs a start: a state, or a distribution.")
    least = tuple(map(len, start._nodes)) if isinstance(start, Distribution) else ()
    first, grids = _start(mesh, start), _forward_grids(model, plan, rule)
    # A law that was refined stays so.
    coarsest = min(sum(x.shape < least for x, _ in grids), max(len(grids) - 2, 0))
    laws = ((x, evolve(_deposited(x, *first), t)) for x, evolve in grids[coarsest:])
    mesh, mass = _settled(laws, rtol)
    mass = mass.clip(0) / mass.clip(0).sum()  # Extrapolation in time leaves small negative masses.
    _warn_if_cut_off(mesh, mass)
    points = mesh.states._snapped(np.asarray(mesh.grid.points, float))
    kept = np.flatnonzero(mass)
    return Distribution(points[kept], mass.ravel()[kept], mesh.states, mesh.space.nodes)


def _forward_grids(
    model: Model, plan: Plan, rule: Callable[[], Policy]
) -> list[tuple[Mesh, Evolve]]:
    """List ever finer grids. The solver's own was fitted to V, which says little of the law."""
    if plan._differences is not None:
        pairs = differences.halvings(*jax.device_get((plan._mesh, plan._differences)))
        return [(x[0], functools.partial(differences.evolved, model, *x)) for x in pairs]
    schemes, decide = piecewise.halvings(model, jax.device_get(scheme_of(plan))), rule().decide
    return [(x.mesh, functools.partial(piecewise.evolved, model, x, decide)) for x in schemes]


def _settled(laws: Iterator[Law], rtol: float) -> Law:
    """Return the first law whose means and variances are within `rtol`, or else the last."""
    law, change = next(laws), math.inf
    for finer in laws:
        # At order 1, the error is twice the change.
        if (change := _change(law, finer)) <= rtol / 2:
            return law
        law = finer
    if change > rtol:
        doubt = f"still changed by {change:.2%}" if change < math.inf else "are unchecked"
        warnings.warn(
            f"The means and variances of the law {doubt} on the finest grid that is affordable. "
            "Use simulate, or a smaller box.",
            stacklevel=5,
        )
    return law


def _change(*laws: Law) -> float:
    """Find the largest relative change of a mean or a variance, from one law to another."""
    means, variances = [], []
    for mesh, mass in laws:
        points, weights = np.asarray(mesh.grid.points, float), mass.ravel() / mass.sum()
        means.append(weights @ points)
        variances.append(weights @ (points - means[-1]) ** 2)
    # A very narrow law counts as a point, and a mean near 0 is set against the law's spread.
    variance = np.maximum(variances[1], (_POINTLIKE * (mesh.states.high - mesh.states.low)) ** 2)
    sizes = np.array([np.maximum(abs(means[1]), variance**0.5 / 4), variance])
    changes = abs(np.diff([means, variances], axis=1))[:, 0]
    return float(np.divide(changes, sizes, 0 * sizes, where=sizes > 0).max())


def _start(mesh: Mesh, start: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial points and weights. The default is uniform on the nodes of the box."""
    if isinstance(start, Distribution):
        points = start.points
        if (
            start._box.dim != mesh.states.dim
            or not queries.within(points.clip(mesh.states.low, mesh.states.high), mesh.states).all()
        ):
            raise ProblemError(f"start is a law on {start._box!r}, which is not {mesh.states!r}.")
        return points, start.weights
    points = (
        mesh.states._snapped(mesh.grid.inside)
        if start is None
        else queries.point("start", start, mesh.states)[None]
    )
    return points, np.full(len(points), 1 / len(points))


def _deposited(mesh: Mesh, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Spread point masses onto the grid, by the transpose of multilinear interpolation.

    This preserves the total mass and the mean.
    """
    mass, shares = np.zeros(mesh.shape), []
    for axis, x in zip(mesh.axes, points.T, strict=True):
        first, parts = axis.linear.locate(x)
        shares.append([((first + j) % axis.size, part) for j, part in enumerate(parts)])
    for corner in itertools.product(*shares):
        index, parts = zip(*corner, strict=True)
        np.add.at(mass, index, functools.reduce(np.multiply, parts, weights))
    return mass


def _warn_if_cut_off(mesh: Mesh, mass: np.ndarray) -> None:
    for i, side in open_faces(mesh.states):
        interval = mesh.region.intervals[i]
        share, end = mass.take(-side, axis=i).sum(), mesh.space.nodes[i][-side]
        if share > _CUT_OFF and (interval.low, interval.high)[side] is None:
            warnings.warn(
                f"A share {share:.2g} of the mass is held back at {end:.6g}, where the grid of "
                f"state {i} ends. Widen the box. With no t, there may be no stationary law.",
                stacklevel=4,
            )

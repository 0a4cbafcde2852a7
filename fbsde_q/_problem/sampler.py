"""Evaluate the user's functions at arbitrary points, for the checks that run on the host."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._batching import map_rows
from .._compiling import FOR_ELEMENTWISE, jit
from .constraint import keeping_inside
from .errors import ProblemError, show, show_point
from .forms import forms_of
from .model import Model
from .problem import Problem
from .product import Product
from .sets import Face
from .tracing import trace

BATCH = 2**12  # The usual number of random points.
SMALL_BATCH = 2**10  # Every call of the program has this many points, so that it compiles once.
_LINES = 15
_INSIDE = 1e-3  # A short distance from a face, in widths of the box.
_THINNEST_LAYER = 1e-3  # As a share of the box. A thinner one is left for refinement to find.
_OF_TERMS = {
    "jump_rate": "The rate of a jump",
    "jump_move": "`to` of a jump",
    "jump_reward": "The reward of a jump",
    "intervention_move": "`to` or the direction of an intervention",
    "intervention_reward": "The reward of an intervention",
}

# Each column is a point: its time, then its state, then its action.
Columns = Float[np.ndarray, "1+n+m count"]


class Layer(NamedTuple):
    width: float  # The least.
    rate: float  # The fastest at which the drift outruns the noise there, b^2 / sigma^2.


class Coefficients(NamedTuple):
    terminal: Float[np.ndarray, " count"]
    reward: Float[np.ndarray, " count"]
    drift: Float[np.ndarray, "n count"]
    diffusion: Float[np.ndarray, "n d count"]
    # These have no rows if the problem has no such function.
    discount: Float[np.ndarray, "#one count"]
    stopping: Float[np.ndarray, "#one count"]
    # At the nearest point of each absorbing boundary and, with a domain, at the point itself.
    exit_value: Float[np.ndarray, "exits count"]
    domain: Float[np.ndarray, "#one count"]
    # For a few marks of each jump. An event counts as a jump, at the mean rate of its dates.
    jump_rate: Float[np.ndarray, "jumps count"]
    jump_move: Float[np.ndarray, "jumps n count"]
    jump_reward: Float[np.ndarray, "jumps count"]
    # For a few choices of each intervention. The move of a push is recorded as 0.
    intervention_move: Float[np.ndarray, "choices n count"]
    intervention_reward: Float[np.ndarray, "choices count"]

    @property
    def rows(self) -> Float[np.ndarray, "entries count"]:
        return np.concatenate([_rows(entry) for entry in self])

    @property
    def gross_reward(self) -> np.ndarray:
        """Add up the sizes of the running reward and of the jumps' rewards, per unit of time."""
        return abs(self.reward) + abs(self.jump_rate * self.jump_reward).sum(axis=0)

    @property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.rows).all(axis=0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Packing:
    """The shape of each field of `Coefficients` at one point, when all are rows of one array."""

    shapes: tuple[tuple[int, ...], ...]

    def unpacked(self, rows: Float[np.ndarray, "entries count"]) -> Coefficients:
        return Coefficients(*(rows[k].reshape(*shape, rows.shape[1]) for k, shape in self.fields))

    @functools.cached_property
    def fields(self) -> list[tuple[slice, tuple[int, ...]]]:
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        return list(zip(map(slice, ends, ends[1:]), self.shapes, strict=True))


class Sampler:
    def __init__(
        self,
        problem: Problem,
        model: Model,
        allows_forbidden: bool = False,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        """With `allows_forbidden`, the infinities that finite differences allow become finite.

        Those are a reward of -inf, which forbids an action, and noise on an absorbing face.
        """
        self.allows_forbidden, self.check_time = allows_forbidden, check_time
        self.problem, self.model, self.n = problem, model, problem.states.dim
        self._drawn = functools.cache(functools.partial(_drawn, problem))

    def __call__(self, points: Columns) -> Coefficients:
        rows, packing = self._packed(points)
        return packing.unpacked(rows)

    def checked_rows(self, points: Columns, why: str) -> Float[np.ndarray, "entries count"]:
        """Return `checked(points, why).rows`, without taking the rows apart and joining them."""
        rows = self._packed(points)[0]
        return rows if np.isfinite(rows).all() else self.checked(points, why).rows

    def _packed(self, points: Columns) -> tuple[Float[np.ndarray, "entries count"], _Packing]:
        count, points = points.shape[1], floats(self._snapped(points))
        if count % SMALL_BATCH:
            points = np.hstack([points, points[:, -1:].repeat(-count % SMALL_BATCH, axis=1)])
        starts = range(0, count, SMALL_BATCH)
        results = [_evaluate(*self._arguments, points[:, k : k + SMALL_BATCH]) for k in starts]
        rows = np.concatenate([np.asarray(x) for x, _ in results], axis=1)[:, :count]
        if self.allows_forbidden:
            sample = results[0][1].unpacked(rows)
            sample.reward[sample.reward == -np.inf] = 0
            self._limit_on_exits(points[:, :count], sample.diffusion)
        return rows, results[0][1]

    def _limit_on_exits(self, points: Columns, diffusion: np.ndarray) -> None:
        """Replace a noise that is infinite on an absorbing face by its value just inside.

        A path ends there, so finite differences need only know that there is noise.
        """
        is_undefined, box = ~np.isfinite(_rows(diffusion)).all(axis=0), self.problem.states
        inside = points[:, is_undefined]
        for axis, side, place in self.model.exits:
            gap = (1 - 2 * side) * _INSIDE * (box.high - box.low)[axis]
            inside[1 + axis] += gap * (inside[1 + axis] == floats(place))
        if (inside != points[:, is_undefined]).any():
            diffusion[..., is_undefined] = self(inside).diffusion

    @functools.cached_property
    def _arguments(self) -> tuple[Any, list[Array]]:
        """The flattened model on the device, cached as moving it costs more than a batch does."""
        leaves, tree = jax.tree.flatten((self.model, self.problem.horizon))
        return tree, jax.device_put(leaves)

    def draw(self, count: int, on_faces: float = 0.0) -> Columns:
        """Draw random points of the box, which are the same at every call."""
        return self._drawn(count, on_faces).copy()

    def checked(self, points: Columns, why: str = "") -> Coefficients:
        """Evaluate the functions, and raise if one is not finite. `why` ends the message."""
        result = self(points)
        for name, values in result._asdict().items():
            bad = ~np.isfinite(_rows(values)).all(axis=0)
            if bad.any():
                k = bad.argmax()
                t, s, a = np.split(points[:, k].copy(), [1, 1 + self.n])
                if name == "exit_value":
                    for axis, _, place in self.model.exits[np.isfinite(values[:, k]).argmin() :][
                        :1
                    ]:
                        s[axis] = place
                where = f"s={show(s)}" if name in ("terminal", "domain") else show_point(t[0], s, a)
                if self.model.feasible is not None:
                    why += " Functions must be finite for infeasible actions too."
                kind = "NaN" if np.isnan(values[..., k]).any() else "infinite"
                name = _OF_TERMS.get(name, name)
                raise ProblemError(f"{name} is {kind} at {where}. {why}".strip())
        return result

    def is_feasible(self, points: np.ndarray) -> np.ndarray:
        """Test the constraint at points (t, s, a), whose coordinates lie along the first axis."""
        if self.model.feasible is None:
            return np.ones(points[0].size, bool)
        t, s, a = np.split(
            floats(self._snapped(points.reshape(len(points), -1)).T), [1, 1 + self.n], axis=1
        )
        return map_rows(self.model.feasible, t[:, 0], s, a) > 0

    @functools.cached_property
    def surveyed_functions(self) -> dict[str, Any]:
        """Return the model's functions, but let `feasible` not look ahead to a state constraint.

        That edge is as smooth as the drift, and intervals bound its long program only loosely.
        """
        problem, functions = self.problem, self.model.functions
        if problem.delta is None or not problem.states._is_constrained:
            return functions
        given = {name: form.function for name, form in forms_of(problem).items()}
        feasible = keeping_inside(problem, given, self.model.jumps, is_held=False)
        return functions | {"feasible": trace(feasible, ((), (self.n,), (problem.actions.dim,)))}

    def volatility(self, axis: int, x: np.ndarray) -> np.ndarray:
        """Return the median volatility along `axis`, with that state set to each value in `x`."""
        points = np.tile(self.draw(_LINES), len(x))
        points[1 + axis] = np.repeat(x, _LINES)
        size = np.linalg.norm(self(points).diffusion[axis].astype(float), axis=0)
        return np.median(np.nan_to_num(size).reshape(len(x), _LINES), axis=1)

    def spread(self, duration: float) -> Float[np.ndarray, " n"]:
        """Estimate each state's deviation after a time, from its noise and through the drift."""
        noise = np.linalg.norm(self.in_box.diffusion[..., :256].astype(float), axis=1).mean(axis=1)
        couplings = abs(self._jacobians).mean(axis=0) * (1 - np.eye(self.n))
        return (noise + couplings @ noise * duration / math.sqrt(3)) * math.sqrt(duration)

    def layer(self, face: Face) -> Layer:
        """Measure the boundary layer of width sigma^2 / (2 b) at a face of the box.

        Here b is the drift away from an absorbing face, or into a reflecting one. The width is
        infinite if no sample has both b > 0 and noise.
        """
        points = self.draw(BATCH // 8, on_faces=0.3)
        points[1 + face.axis] = face.place
        sample = self(points)
        is_exit = self.problem.states.boundary[face.axis][face.side] == "absorb"
        drift = (1 if face.side != is_exit else -1) * sample.drift[face.axis]
        variance = (sample.diffusion[face.axis].astype(float) ** 2).sum(axis=0)
        resists = (drift > 0) & (variance > 0)
        box, drift = self.problem.states, drift[resists]
        thinnest = _THINNEST_LAYER * (box.high - box.low)[face.axis]
        widths = (variance[resists] / (2 * drift)).clip(thinnest)
        return Layer(float(widths.min(initial=np.inf)), float((drift / widths).max(initial=0)) / 2)

    def _snapped(self, points: Columns) -> Columns:
        """Move each discrete coordinate to the nearest member of its set."""
        states, actions = self.problem.states, self.problem.actions
        if not (isinstance(states, Product) or isinstance(actions, Product)):
            return points
        t, s, a = np.split(points, [1, 1 + self.n])
        return np.vstack(
            [
                t,
                states._snapped(s.T).T,
                actions._snapped(a.T).T if isinstance(actions, Product) else a,
            ]
        )

    @functools.cached_property
    def in_box(self) -> Coefficients:
        """Evaluate the functions at random points of the box, where they must be finite."""
        return self.checked(self.draw(BATCH), "That point is in the box.")

    @functools.cached_property
    def rates(self) -> np.ndarray:
        """Sample the discount rate in the box."""
        varying = self(self.draw(BATCH, on_faces=0.1)).discount.sum(axis=0)
        return varying + float(self.model.discount)

    @functools.cached_property
    def jump_rate(self) -> float:
        """Find the largest total rate of the jumps in the box. Dated events do not count."""
        rates = (
            self(self.draw(BATCH, on_faces=0.1)).jump_rate if self.model.jumps else np.zeros((0, 1))
        )
        return float(rates[: len(rates) - len(self.model.events)].sum(axis=0).max())

    @functools.cached_property
    def crossing_time(self) -> float:
        """Estimate the least time in which the drift or the noise crosses the box."""
        sample, box = self.in_box, self.problem.states
        width = (box.high - box.low)[:, None]
        variance = (sample.diffusion.astype(float) ** 2).sum(axis=1)
        speeds = np.abs(sample.drift) / width + variance / width**2
        return 1 / max(float(speeds.max()), self.jump_rate / 4, 1e-30)

    @functools.cached_property
    def stiffness(self) -> float:
        """Find the fastest rate in the box: of the drift's Jacobian, or of a varying discount."""
        discounting = np.abs(self.rates).max() if self.model.varying_discount else 0
        return float(max(np.abs(np.linalg.eigvals(self._jacobians)).max(), discounting))

    @functools.cached_property
    def expansion(self) -> Float[np.ndarray, " n"]:
        """Find, along each state, the fastest rate at which the drift draws paths apart."""
        return np.diagonal(self._jacobians, axis1=1, axis2=2).max(axis=0, initial=0)

    @functools.cached_property
    def is_steered(self) -> bool:
        """Tell whether the actions change the drift."""
        points = self.draw(BATCH)
        points[1 + self.n :] = points[1 + self.n :, ::-1]
        return bool((self(points).drift != self.in_box.drift).any())

    @functools.cached_property
    def relaxation_rate(self) -> float:
        """Find the drift's fastest rate among the states that noise or a jump can reach."""
        is_reached = np.full(self.n, bool(self.model.jumps))
        is_reached[[i for part in self.model.noise_parts for i in part.moves]] = True
        for _ in range(self.n):
            is_reached |= self._jacobians[..., is_reached].any(axis=(0, 2))
        rates = np.linalg.eigvals(self._jacobians[:, is_reached][..., is_reached])
        return float(np.abs(rates).max(initial=0))

    @functools.cached_property
    def _jacobians(self) -> Float[np.ndarray, "count n n"]:
        box = self.problem.states
        return self.jacobians_over(np.stack([box.low, box.high]), self.draw(BATCH // 8))

    def jacobians_over(self, extent: np.ndarray, points: Columns) -> Float[np.ndarray, "count n n"]:
        """Sample the drift's Jacobian, by differences over an eighth of the `extent`."""
        middle, width = extent.mean(axis=0), np.ptp(extent, axis=0)
        drift, columns = self(points).drift, []
        for i in range(self.n):
            moved = points.copy()
            step = np.where(points[1 + i] < middle[i], 1, -1) * width[i] / 8
            moved[1 + i] += step
            columns.append((self(moved).drift - drift) / step * (i in self.problem.states._moving))
        return np.nan_to_num(np.stack(columns).T)


def _drawn(problem: Problem, count: int, on_faces: float) -> Columns:
    rng = np.random.default_rng(0)
    s, a = (space._draw(rng, count, on_faces).T for space in (problem.states, problem.actions))
    last = problem.horizon if problem.horizon < np.inf else 0
    return np.ascontiguousarray(np.vstack([last * rng.random(count), s, a]))


def _rows(entries: np.ndarray) -> np.ndarray:
    return entries.reshape(math.prod(entries.shape[:-1]), entries.shape[-1])


@functools.partial(jit, static_argnums=0, on_cpu=FOR_ELEMENTWISE)
def _evaluate(tree: Any, leaves: list[Array], points: AnyArray) -> tuple[Array, _Packing]:
    """Evaluate all the functions on a batch. Transfers are slow, so one array goes each way."""
    model, horizon = tree.unflatten(leaves)
    n = model.terminal.inputs[0].shape[0]

    def at(t: Array, s: Array, a: Array) -> tuple[Array, ...]:
        rates = [function(t, s, a) for function in (model.reward, model.drift, model.diffusion)]
        discount = [model.rate(t, s, a)] if model.varying_discount else []
        stopping = [model.stopping(t, s)] if model.stopping else []
        exit_value = model.exit_value
        exits = [exit_value(t, s.at[i].set(place)) for i, _, place in model.exits if exit_value]
        within = [model.terminal(s), *rates, *(jnp.array(x, float) for x in (discount, stopping))]
        terms, level = _terms(model, horizon, t, s, a), []
        if model.domain is not None and exit_value is not None:
            level.append(model.domain(s))
            within, terms = jax.tree.map(lambda x: _unless(level[0] <= 0, x), (within, terms))
            paid = exit_value(t, s)
            exits.append(_unless((level[0] > 0) | jnp.isnan(paid), paid))
        return *within, jnp.array(exits, float), jnp.array(level, float), *terms

    batched: Callable[..., tuple[Array, ...]] = jax.vmap(at, in_axes=-1, out_axes=-1)
    fields = batched(points[0], points[1 : 1 + n], points[1 + n :])
    rows = jnp.concatenate([x.reshape(-1, SMALL_BATCH) for x in fields])
    return rows, _Packing(tuple(x.shape[:-1] for x in fields))


def _unless(is_unused: Array, x: Array) -> Array:
    """Zero the infinities and NaNs on the side of the domain's edge where `x` is not used."""
    return jnp.where(is_unused & ~jnp.isfinite(x), 0, x)


def _terms(model: Model, horizon: float, t: Array, s: Array, a: Array) -> list[Array]:
    """Evaluate the last five fields of `Coefficients` at one point."""
    none, nowhere = jnp.zeros(0), jnp.zeros((0, len(s)))
    jumps: list[tuple[Array, ...]] = [(none, nowhere, none)]
    interventions = [(nowhere, none)]
    jumps += [x.sampled(t, s, a) for x in model.jumps]
    for x in model.events:
        to, reward = x.sampled(t, s, a)
        jumps.append((jnp.full(1, len(x.dates) / horizon), to[None], reward[None]))
    for y in model.interventions:
        to, reward = y.sampled(t, s, a)
        interventions.append((s + 0 * to if y.is_push else to, reward))
    rate, to, reward, moved, cost = (
        jnp.concatenate(x) for rows in (jumps, interventions) for x in zip(*rows, strict=True)
    )
    return [rate, to - s, reward, moved - s, cost]

"""What `FourierBlock` and `DeepONetBlock` share. Both give, for V a step later,

    Q(t, s, a) = V(s) + duration * (r(t, s, a) + sum_c z_c[V](s) m_c(t, s, a) + b(s, a)).

They differ in the reader z. The trunk m sees the coordinates and the coefficient fields, and b is
the bias function of a neural operator's layer. Distances are counted in cells of the training grid,
so that an uneven grid looks even, and any other grid is mapped onto it.
"""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, along, floats, is_traced, on_host
from .._batching import map_product
from .._bellman.cost import Cost
from .._bellman.scheme import Scheme
from .._bellman.splitting import Backup, Splitting
from .._compiling import filter_jit
from .._problem.errors import ProblemError
from .._problem.model import Model
from .._semilagrangian.operators import HostBackups
from .._spaces.axis import Axis
from .._spaces.grid import resample
from .._spaces.perceptron import Perceptron
from .block import Block
from .targets import Targets

MOST_NODES = 2**16
_MOST_ROWS = 24
_HARMONICS = 6
# About how many inputs are trained on, in all.
_FAMILY = 96
_TIED_ROUNDS = (1000, 2000)
_UNTIED_ROUNDS = (200, 400)
# The least weight of a node in the padding: a policy would seek out a large error there.
_LEAST_WEIGHT = 0.03


class View(NamedTuple):
    """The axes of the grid in use, and those of the training grid."""

    axes: tuple[Axis, ...]
    trained: tuple[Axis, ...]

    @property
    def angles(self) -> list[Array]:
        """Where the nodes of each axis lie on a circle. An axis that does not wrap fills half."""
        angles = []
        for axis, known in zip(self.axes, self.trained, strict=True):
            edges, arc = known.extended(0, 1), np.pi if axis.period is None else 2 * np.pi
            angles.append(jnp.interp(axis.nodes, edges, jnp.linspace(0, arc, len(edges))))
        return angles


class Reader(Protocol):
    def __call__(self, x: Float[Array, "*grid"], view: View) -> Float[Array, "*#grid channels"]:
        """Features of the scaled V."""


class FieldBlock(Block):
    width: eqx.AbstractVar[int]
    channels: eqx.AbstractVar[int]

    @abc.abstractmethod
    def _reader(self, axes: tuple[Axis, ...], rng: np.random.Generator) -> Reader: ...

    def _too_large(self, cost: Cost, depth: int, max_memory: int) -> str | None:
        if cost.size > MOST_NODES:
            return f"one time has {cost.size:,} nodes, and its limit is {MOST_NODES:,}"
        return super()._too_large(cost, depth, max_memory)

    def _bytes(self, cost: Cost, layers: int) -> float:
        # A gradient holds several copies of the trunk's activations, and of the reader's.
        trunk = 8 * _MOST_ROWS * self.width * cost.size
        reader = 16 * _FAMILY * self.channels * cost.size // cost.actions
        return 4 * (trunk + reader + layers * (_FAMILY * cost.size + 8 * self.width**2))

    def _rounds(self, targets: Targets, rng: np.random.Generator) -> Iterator["FieldOperator"]:
        frame, batch = _examples(targets, rng)
        sizes = frame.centre.size, self.width, self.width, self.channels + 1
        heads = Heads(self._reader(targets.scheme.mesh.axes, rng), Perceptron(*sizes, rng=rng))
        for steps in _TIED_ROUNDS if targets.layer is None else _UNTIED_ROUNDS:
            heads = targets.fitted(_residuals, heads, batch, steps)
            _, bias = _errors_and_bias(heads, batch)
            yield FieldOperator(heads, frame, frame.gain * np.asarray(bias))


class Heads(eqx.Module):
    reader: Reader
    trunk: Perceptron

    def __call__(self, x: Array, view: View, m: Array) -> Float[Array, "actions *grid"]:
        z = self.reader(x, view)
        z = jnp.concatenate([z, jnp.ones_like(z[..., :1])], axis=-1)
        return jnp.einsum("...c,a...c->a...", z, m, precision="highest")


class Scaling(eqx.Module):
    """How inputs and outputs are scaled."""

    axes: tuple[Axis, ...]
    mean: Float[Array, "*grid"]
    window: Float[Array, "*grid"]
    centre: Float[Array, " inputs"]
    spread: Float[Array, " inputs"]
    gain: Float[Array, ""]

    def squashed(self, points: AnyArray) -> AnyArray:
        x = (points - self.centre) / self.spread
        return x / (1 + x * x / 9) ** 0.5


class FieldOperator(eqx.Module):
    heads: Heads
    frame: Scaling
    bias: Float[Array, "actions *grid"]

    def backup(self, model: Model, scheme: Scheme, duration: float, chunk: int) -> Backup:
        def step(v: Any, t: Any) -> AnyArray:
            q = _forward(self, model, scheme, v[0], floats(t), floats(duration))
            return np.asarray(q) if on_host(v) and not is_traced(q) else q

        return step


@filter_jit
def _forward(
    operator: FieldOperator, model: Model, scheme: Scheme, v: Array, t: Array, duration: Array
) -> Array:
    frame, view = operator.frame, View(scheme.mesh.axes, operator.frame.axes)
    if operator.bias.shape[0] != scheme.mesh.actions.size or operator.bias.ndim != 1 + v.ndim:
        raise ProblemError("network was trained on other states or action nodes than plan has.")
    points = _points(model, scheme, view, t, duration)
    mean, window, bias = (
        resample(x, frame.axes, scheme.mesh.axes) for x in (frame.mean, frame.window, operator.bias)
    )
    m = operator.heads.trunk(frame.squashed(points))
    rate = frame.gain * operator.heads((v - mean) * window, view, m) + bias
    return v + duration * (points[..., -1] + rate)


@filter_jit
def _points(
    model: Model, scheme: Scheme, view: View, t: Array, duration: Array
) -> Float[Array, "actions *grid inputs"]:
    """The inputs of the trunk, in the middle of the step. The reward comes last."""
    middle, shape = t + duration / 2, (scheme.mesh.actions.size, *scheme.mesh.shape)
    clock = middle * any(part.reads_time for part in model.parts)

    def at(a: Array, *nodes: Array) -> Array:
        point = middle, jnp.stack(nodes), a
        variance = (model.diffusion(*point) ** 2).sum(axis=1)
        return jnp.hstack([clock, duration, a, model.drift(*point), variance, model.reward(*point)])

    waves = [
        jnp.broadcast_to(along(wave(k * angle), 1 + i, len(shape)), shape)
        for i, angle in enumerate(view.angles)
        for k in range(1, 1 + _HARMONICS)
        for wave in (jnp.cos, jnp.sin)
    ]
    fields = map_product(at, [scheme.mesh.actions.nodes, *scheme.mesh.space.nodes])
    return jnp.concatenate([jnp.stack(waves, axis=-1), fields], axis=-1)


class _Batch(NamedTuple):
    """For some rows, V a step later (the first variant) and perturbations of it."""

    view: View
    inputs: Float[Array, "rows variants *grid"]
    points: Float[AnyArray, "#rows actions *grid inputs"]
    rates: Float[Array, "rows variants actions *grid"]
    shares: Float[Array, " rows"]  # Each row's duration over the longest.
    weights: Float[Array, "*grid"]


def _examples(targets: Targets, rng: np.random.Generator) -> tuple[Scaling, _Batch]:
    model, scheme = targets.model, targets.scheme.on_one_device()
    # If rows must be left out, keep those near T, where the iterates change fastest.
    by_depth, k = np.argsort(scheme.mesh.time_grid.rows.depth[targets.rows]), np.arange(_MOST_ROWS)
    spare = max(len(by_depth) - _MOST_ROWS, 0)
    picks = by_depth[(k + spare * k**3 // k[-1] ** 3)[: len(by_depth)]]
    rows = [scheme.mesh.time_grid.row(index) for index in targets.rows[picks]]
    iterates = np.stack([targets.later(index) for index in targets.rows[picks]])
    variants = min(_FAMILY // len(rows), _FAMILY // 4)
    perturbations = targets.perturbations(rng, len(rows) * variants)
    perturbations = perturbations.reshape(len(rows), variants, *scheme.mesh.shape)
    perturbations[:, 0] = 0
    inputs, view = iterates[:, None] + perturbations, View(scheme.mesh.axes, scheme.mesh.axes)

    exact, points, rates = HostBackups.of(Splitting(), model, scheme), [], []
    for row, family in zip(rows, inputs, strict=True):
        points.append(np.asarray(_points(model, scheme, view, floats(row.t), floats(row.duration))))
        changes = np.stack([exact(v, row) - v for v in family])
        rates.append(changes / (row.duration or np.inf) - points[-1][..., -1])

    weights = floats(np.maximum(np.sqrt(targets.chance), _LEAST_WEIGHT))
    mean, flat = iterates.mean(axis=0), np.reshape(points, (-1, points[0].shape[-1]))
    window = weights / _rms(weights * (inputs - mean))
    spread = np.where(np.ptp(flat, axis=0) > 0, flat.std(axis=0), np.inf)
    gain = _rms(weights * (np.array(rates) - np.mean(rates, axis=(0, 1))))
    frame = Scaling(scheme.mesh.axes, mean, window, flat.mean(axis=0), floats(spread), gain)
    steady = all(np.array_equal(x, points[0]) for x in points)
    seen = frame.squashed(np.stack(points[:1] if steady else points))
    shares = floats([row.duration for row in rows]) / _rms(scheme.mesh.time_grid.rows.duration)
    scaled = window * (inputs - mean)
    return frame, _Batch(view, scaled, seen, np.array(rates) / gain, shares, weights)


def _rms(x: np.ndarray) -> Array:
    return floats(np.sqrt(np.mean(np.square(x, dtype=float))) or 1)


@filter_jit
def _errors_and_bias(heads: Heads, batch: _Batch) -> tuple[Array, Array]:
    """The errors of the heads after subtracting the bias b, and b: their mean on the iterates."""
    m = heads.trunk(batch.points)
    m = jnp.broadcast_to(m, (len(batch.inputs), *m.shape[1:]))
    variants = jax.vmap(heads, (0, None, None))
    left = batch.rates - jax.vmap(variants, (0, None, 0))(batch.inputs, batch.view, m)
    bias = jnp.average(left[:, 0], axis=0, weights=batch.shares**2 + 1e-9)
    return left - bias, bias


def _residuals(heads: Heads, batch: _Batch) -> Array:
    errors = _errors_and_bias(heads, batch)[0]
    # The forward pass meets only the iterates, so each weighs as much as all its variants.
    emphasis = floats([errors.shape[1] ** 0.5] + [1] * (errors.shape[1] - 1))
    weights = along(batch.shares, 0, errors.ndim) * along(emphasis, 1, errors.ndim)
    return errors * weights * batch.weights

"""The one-step maps that the peers are given, and multilinear interpolation on their grids."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import RegularGridInterpolator

from .problems import axes

# When in a step the noise acts. One kick has weak order 2. Two also match the noise's integral.
_KICKS = {1: [0.5], 2: [0.5 - 12**-0.5, 0.5 + 12**-0.5]}


def accurate(xp, task, t, s, a, normals):
    """Runge-Kutta along the drift, between exact kicks. Gives the state and discounted reward."""
    kicks, delta, reward = len(normals) // task.noises, task.problem.delta, 0

    def field(u, y):
        rate = math.exp(-task.problem.discount * u) * task.reward(xp, t + u, y, a)
        return [*task.drift(xp, t + u, y, a), rate]

    def ahead(h, k):
        return [y + h * dy for y, dy in zip(s, k, strict=False)]

    for j, (u, end) in enumerate(itertools.pairwise(delta * x for x in [0, *_KICKS[kicks], 1])):
        if j:
            shocks = normals[(j - 1) * task.noises : j * task.noises]
            s = task.kick(xp, s, a, [(delta / kicks) ** 0.5 * z for z in shocks])
        h, k1 = end - u, field(u, s)
        k2 = field(u + h / 2, ahead(h / 2, k1))
        k3 = field(u + h / 2, ahead(h / 2, k2))
        k4 = field(end, ahead(h, k3))
        k = [(w + 2 * (x + y) + z) / 6 for w, x, y, z in zip(k1, k2, k3, k4, strict=True)]
        s, reward = ahead(h, k), reward + h * k[-1]
    return wrapped(task, s), reward


def euler(task, t, s, a, normals, steps):
    """Euler steps along the drift, and in their middle one Euler-Maruyama step of the noise."""
    problem, h = task.problem, task.problem.delta / steps

    def drift(k, carry):
        s, reward = carry
        gain = jnp.exp(-problem.discount * k * h) * task.reward(jnp, t + k * h, s, a)
        rates = task.drift(jnp, t + k * h, s, a)
        return [y + h * dy for y, dy in zip(s, rates, strict=True)], reward + h * gain

    def run(first, last, s, reward):
        *s, reward = jnp.broadcast_arrays(*s, reward, a)[:-1]
        return jax.lax.fori_loop(first, last, drift, (s, reward))

    s, reward = run(0, steps // 2, s, 0.0)
    zero = [0 * z for z in normals]

    def along(dw):
        return jax.jvp(lambda w: task.kick(jnp, s, a, w), (zero,), (dw,))[1]

    # The second derivative of a kick turns Stratonovich's drift into Ito's.
    ones = [1 + z for z in zero]
    bend = jax.jvp(
        lambda w: jax.jvp(lambda w: task.kick(jnp, s, a, w), (w,), (ones,))[1], (zero,), (ones,)
    )[1]
    noise = along([problem.delta**0.5 * z for z in normals])
    s = [y + dy + problem.delta / 2 * b for y, dy, b in zip(s, noise, bend, strict=True)]
    s, reward = run(steps // 2, steps, s, reward)
    return wrapped(task, s), reward


def wrapped(task, s):
    box = task.problem.states
    ends = zip(s, box.low.tolist(), box.high.tolist(), box.boundary, strict=True)
    return [
        low + (y - low) % (high - low) if "periodic" in faces else y for y, low, high, faces in ends
    ]


class Mesh:
    """A peer's discretisation. Its arrays have the axes (outcome, action, state)."""

    def __init__(self, task, settings):
        self.task, problem = task, task.problem
        cells = [
            settings[f"cells{i if 'cells1' in settings else 0}"] for i in range(problem.states.dim)
        ]
        self.axes, choices = axes(task, cells, settings["padding"]), problem.actions
        if hasattr(choices, "values"):
            self.actions = choices.values[:, 0]
        else:
            self.actions = np.linspace(choices.low[0], choices.high[0], settings["actions"])
        self.dimensions = task.noises * settings.get("kicks", 1)
        nodes, odds = np.polynomial.hermite_e.hermegauss(settings["quadrature"])
        picks = np.indices([len(nodes)] * self.dimensions).reshape(self.dimensions, -1)
        self.normals, self.odds = nodes[picks], (odds / odds.sum())[picks].prod(axis=0)
        self.times = problem.delta * np.arange(round(problem.horizon / problem.delta))
        self.gamma = math.exp(-problem.discount * problem.delta)
        self.nodes = [x.ravel() for x in np.meshgrid(*self.axes, indexing="ij")]
        self.states = task.from_grid(np, self.nodes)
        self.entries = len(self.odds) * len(self.actions) * len(self.states[0]) * 2 ** len(cells)

    def inputs(self):
        """The state, action and normals of a step, as arrays that broadcast."""
        arrays = self.states, self.actions[:, None], list(self.normals[..., None, None])
        return jax.tree.map(jnp.asarray, arrays)

    def mean(self, x):
        """Over the outcomes."""
        x = jnp.broadcast_to(x, (len(self.odds), len(self.actions), len(self.states[0])))
        return jnp.tensordot(self.odds, x, 1, precision="highest")

    def corners(self, ends, odds):
        """The index and the weight of each corner of the cells in which `ends` lie."""
        corners = [(0, jnp.asarray(odds))]
        for x, y in zip(self.axes, ends, strict=True):
            place = jnp.clip((y - x[0]) / (x[1] - x[0]), 0, len(x) - 1)
            cell = jnp.minimum(place.astype("int32"), len(x) - 2)
            sides = (cell, 1 - (place - cell)), (cell + 1, place - cell)
            corners = [(i * len(x) + j, w * v) for i, w in corners for j, v in sides]
        return corners

    def at_points(self, v):
        values = np.asarray(v, float).reshape([len(x) for x in self.axes])
        decode = RegularGridInterpolator(self.axes, values, bounds_error=False, fill_value=None)
        return (-1 if self.task.problem.minimize else 1) * decode(
            *self.task.to_grid(np, [self.task.points])
        )

"""The suite's problems, written once for all solvers.

Each function takes an array library `xp`, and states and actions as lists of arrays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

from .. import answers, cases


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    problem: fq.Problem
    tolerances: tuple[float, float]
    drift: Callable  # In Stratonovich's sense.
    kick: Callable  # The exact flow of the noise, for given increments.
    noises: int
    reward: Callable
    terminal: Callable  # These two are maximised.
    reference: Callable  # V(0) at rows of states.
    steady: bool = True
    warped: bool = False  # Peers then space their nodes evenly in arcsinh(s), which suits V best.

    def to_grid(self, xp, s):
        return [xp.arcsinh(y) if self.warped else y for y in s]

    def from_grid(self, xp, x):
        return [xp.sinh(y) if self.warped else y for y in x]

    @functools.cached_property
    def points(self):
        """Off the grid, and on the faces."""
        return answers.draw(np.random.default_rng(0), self.problem.states, 20_000)

    @functools.cached_property
    def exact(self):
        return np.asarray(self.reference(self.points))

    def true_error(self, values):
        """Of V(0) at `points`."""
        return float(np.abs(np.asarray(values) - self.exact).max())


def pendulum():
    problem = fq.gallery.pendulum()

    def reference(s):
        """Only five values are known, so the rest come from a far finer grid that meets those."""
        plan = fq.Plan.uniform(problem, [900, 360], padding=120, actions=9, substeps=4)
        sol, known = fq.solve_fixed(problem, plan), cases.PENDULUM
        np.testing.assert_allclose(sol.value(0, list(known)), list(known.values()), atol=4e-4)
        return sol.value(0, s)

    return Task(
        problem,
        (3e-2, 1e-2),
        drift=lambda xp, t, s, a: [s[1], 4 * xp.sin(s[0]) - 0.2 * s[1] + a],
        kick=lambda xp, s, a, dw: [s[0], s[1] + 0.6 * dw[0]],
        noises=1,
        reward=lambda xp, t, s, a: xp.cos(s[0]) - 1 - 0.05 * s[1] ** 2 - 0.05 * a**2,
        terminal=lambda xp, s: xp.cos(s[0]) - 1,
        reference=reference,
    )


def butterfly():
    return Task(
        fq.gallery.uncertain_volatility(),
        (1e-2, 1e-3),
        drift=lambda xp, t, s, a: [(0.1 - a**2 / 2) * s[0]],
        kick=lambda xp, s, a, dw: [s[0] * xp.exp(a * dw[0])],
        noises=1,
        reward=lambda xp, t, s, a: 0 * a,
        terminal=lambda xp, s: -xp.clip(10 - abs(s[0] - 100), 0, None),
        reference=lambda s: cases.uncertain_volatility().answer.value(0, s),
    )


def warped_lq(n, tolerances, swing=0.0):
    """The gallery's. With `swing`, its damping and its reward vary in time."""

    def damping(xp, t):
        return 0.5 + swing * xp.sin(4 * t) if swing else 0.5

    def weight(t):
        return 1 + swing * t if swing else 1

    def drift(xp, t, s, a):
        x = [xp.arcsinh(y) for y in s]
        ahead = zip(s, x, [*x[1:], a], strict=True)
        return [xp.sqrt(1 + y * y) * (push - damping(xp, t) * z) for y, z, push in ahead]

    def terminal(xp, s):
        return -sum(xp.arcsinh(y) ** 2 for y in s)

    def reward(xp, t, s, a):
        return weight(t) * (terminal(xp, s) - a**2)

    given = fq.gallery.warped_lq(n)
    problem = fq.Problem(
        drift=lambda t, s, a: jnp.stack(drift(jnp, t, list(s), a[0])) + 0.3**2 / 2 * s,
        reward=lambda t, s, a: reward(jnp, t, list(s), a[0]),
        **{k: getattr(given, k) for k in ("diffusion", "terminal", "states", "actions")},
        **{k: getattr(given, k) for k in ("horizon", "delta", "discount")},
    )

    def reference(s):
        return answers.riccati(
            problem,
            lambda t: np.eye(n, n + 2, k=1) - damping(np, t) * np.eye(n, n + 2),
            lambda t: [0.3 * np.outer(row, np.eye(n + 2)[-1]) for row in np.eye(n)],
            lambda t: -weight(t) * np.diag([1.0] * (n + 1) + [0.0]),
            -np.eye(n),
            np.arcsinh,
        ).value(0, s)

    def kick(xp, s, a, dw):
        return [xp.sinh(xp.arcsinh(y) + 0.3 * w) for y, w in zip(s, dw, strict=True)]

    return Task(problem, tolerances, drift, kick, n, reward, terminal, reference, not swing, True)


@functools.cache
def named(name):
    return {
        "butterfly": butterfly,
        "pendulum": pendulum,
        "timed-lq-2": lambda: warped_lq(2, (3e-2, 1e-2), swing=0.5),
        "warped-lq-3": lambda: warped_lq(3, (1e-1, 5e-2)),
        "warped-lq-4": lambda: warped_lq(4, (1e-1, 3e-2)),
    }[name]()


def axes(task, cells, padding):
    """A peer's grid. `padding` is a share of the box, and a periodic axis has both its ends."""
    box, result = task.problem.states, []
    for low, high, faces, count in zip(
        *task.to_grid(np, [box.low, box.high]), box.boundary, cells, strict=True
    ):
        extra = 0 if "periodic" in faces else math.ceil(padding * count)
        result.append(low + (high - low) / count * np.arange(-extra, count + extra + 1))
    return result

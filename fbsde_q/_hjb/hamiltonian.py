"""The Hamiltonian H(a) = r - lambda V + h . grad V + trace(sigma sigma' hess V) / 2.

On a grid, each axis gets just enough added variance for its central differences to be monotone.
Unlike a switch to upwind differences, that is continuous in the action, which the search needs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._problem.model import Model
from .lattice import Lattice, Quotients, correlated


class Generator(NamedTuple):
    """The coefficients of the equation under given actions."""

    reward: Array  # -inf where the action is not allowed.
    rate: Array
    drift: list[Array]
    variance: list[Array]
    added: list[Array]  # The numerical variance of each axis.
    covariance: dict[tuple[int, int], Array]

    def __call__(self, value: Array, quotients: Quotients) -> Array:
        total = self.reward - self.rate * value
        for i, (first, second) in enumerate(zip(*quotients[:2], strict=True)):
            total += self.drift[i] * first + (self.variance[i] + self.added[i]) / 2 * second
        for pair, (rising, falling) in quotients.mixed.items():
            total += self.covariance[pair] * jnp.where(self.covariance[pair] > 0, rising, falling)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)


class Site(NamedTuple):
    """Where H is taken: at one time, at the nodes of a lattice or at any points."""

    model: Model
    t: Array
    s: Float[Array, "n *points"]
    lattice: Lattice | None = None
    # For each axis and side, whether the drift may not point out of that face.
    walls: Bool[Array, "n 2"] | None = None
    # For some faces (axis, side), the largest flux through them that an action may cause.
    most_flux: tuple[tuple[int, int, Array], ...] = ()

    def at(self, function: Callable[..., Any], a: Float[Array, "m ..."] | None = None) -> Any:
        """A function of one point (t, s, a), or of (t, s), with the points as its last axes."""
        shape = self.s.shape[1:]
        t, s = jnp.broadcast_to(self.t, shape).ravel(), self.s.reshape(len(self.s), -1)
        mapped = jax.vmap(lambda *point: function(*point), in_axes=-1, out_axes=-1)
        if a is None:
            return mapped(t, s).reshape(shape)
        tries = a.shape[1 : a.ndim - len(shape)]
        flat = jnp.broadcast_to(a, (len(a), *tries, *shape)).reshape(len(a), -1, t.size)
        found = jax.vmap(mapped, (None, None, 1), -2)(t, s, flat)
        return jax.tree.map(lambda x: x.reshape(*tries, *shape), found)

    def is_feasible(self, a: Array) -> Array:
        assert self.model.feasible is not None
        return self.at(self.model.feasible, a) > 0

    def generator(self, a: Array) -> Generator:
        found = Generator(*self.at(functools.partial(_coefficients, self.model), a))
        allowed = True if self.model.feasible is None else self.is_feasible(a)
        if self.lattice is not None and self.walls is not None:
            for i, axis in enumerate(self.lattice.axes):
                drift, (first, last) = found.drift[i], axis.faces
                needed = jnp.maximum(drift * axis.above * ~last, -drift * axis.below * ~first)
                found.added[i] = _added_variance(needed, found.variance[i])
                allowed &= ~(first & self.walls[i, 0] & (drift < 0))
                allowed &= ~(last & self.walls[i, 1] & (drift > 0))
            for i, side, most in self.most_flux:
                allowed &= self.flux(found, i, side) <= most
            allowed &= ~self.exits(found)
        return found._replace(reward=jnp.where(allowed, found.reward, -jnp.inf))

    def flux(self, found: Generator, i: int, side: int) -> Array:
        """The rate of the jumps that a face reflects, times their length. It is 0 off the face."""
        assert self.lattice is not None
        outward = jnp.maximum((2 * side - 1) * found.drift[i], 0)
        noise = found.variance[i] / self.lattice.gap(i, 1 - 2 * side)
        return jnp.where(self.lattice.axes[i].faces[side], outward + noise, 0)

    def exits(self, found: Generator) -> Array:
        """Whether an action ends the process at once. With no noise, a drift inward escapes."""
        assert self.lattice is not None
        ends = jnp.array(False)
        for i, side, _ in self.model.exits:
            escapes = (found.variance[i] == 0) & ((1 - 2 * side) * found.drift[i] > 0)
            ends |= self.lattice.axes[i].faces[side] & ~escapes
        return ends


def _added_variance(needed: Array, variance: Array) -> Array:
    """max(needed - variance, 0), with its corner rounded off from above, so that H stays smooth."""
    over = jnp.maximum(needed - 0.75 * variance, 0)
    is_past = over >= variance / 2
    return jnp.where(is_past, needed - variance, over**2 / jnp.where(is_past, 1, variance))


def _coefficients(model: Model, t: Array, s: Array, a: Array) -> tuple[Any, ...]:
    sigma = model.diffusion(t, s, a)

    def covariance(i: int, j: int) -> Array:
        columns = (x.column for x in model.noise_parts if {i, j} <= {*x.moves})
        return sum((sigma[i, k] * sigma[j, k] for k in columns), jnp.zeros(()))

    variance, none = [covariance(i, i) for i in range(len(s))], [jnp.zeros(())] * len(s)
    mixed = {pair: covariance(*pair) for pair in correlated(model)}
    rate = model.rate(t, s, a).astype(float)
    return model.reward(t, s, a), rate, list(model.drift(t, s, a)), variance, none, mixed

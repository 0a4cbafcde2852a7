"""The Hamiltonian H(a) = r - lambda V + h . grad V + trace(sigma sigma' hess V) / 2 + J V.

J V is the rate of each jump times its mean gain, E[reward + V(to) - V].

On a grid, each axis gets just enough artificial diffusion to make its central differences monotone.
Unlike a switch to upwind differences, artificial diffusion is continuous in the action, which the
search over actions needs.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import add_up
from .._bellman.climb import HALVINGS, feasible_end
from .._problem.model import Model
from .._problem.terms import JumpTerm
from .destinations import Destinations
from .geometry import Quotients, StencilGeometry, correlated

_BATCHES = 64  # The number of batches in `retracted` if every action must be bisected.


class Generator(NamedTuple):
    """The coefficients of the equation under given actions."""

    reward: Array  # -inf where the action is not allowed.
    rate: Array
    drift: list[Array]
    variance: list[Array]
    added: list[Array]  # The variance of the artificial diffusion along each axis.
    covariance: dict[tuple[int, int], Array]
    clock: Array  # The rate at which time passes: 1, or 0 during an intervention.
    # Pairs of a factor on the rates and the destinations. The jumps' rewards and their rates of
    # exit are already in `reward` and `rate`.
    jumps: tuple[tuple[Any, Destinations], ...] = ()

    def __call__(self, value: Array, quotients: Quotients) -> Array:
        total = self.reward - self.rate * value
        for i, first in quotients.first.items():
            variance = self.variance[i] + self.added[i]
            total += self.drift[i] * first + variance / 2 * quotients.second[i]
        for pair, (rising, falling) in quotients.mixed.items():
            total += self.covariance[pair] * jnp.where(self.covariance[pair] > 0, rising, falling)
        for factor, destinations in self.jumps:
            total += factor * destinations.change(value)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def jumping(self, *more: Destinations) -> "Generator":
        return self._replace(
            reward=sum((add_up(x.paid) for x in more), self.reward),
            rate=sum((add_up(x.ends) for x in more), self.rate),
            jumps=(*self.jumps, *((1.0, x) for x in more)),
        )

    def only(self, nodes: Array) -> "Generator":
        """Set all coefficients to 0 outside the mask `nodes`."""
        local = jax.tree.map(lambda x: jnp.where(nodes, x, 0), self._replace(jumps=()))
        return local._replace(jumps=tuple((factor * nodes, x) for factor, x in self.jumps))

    def plus(self, other: "Generator") -> "Generator":
        local = jax.tree.map(jnp.add, self._replace(jumps=()), other._replace(jumps=()))
        return local._replace(jumps=self.jumps + other.jumps)

    def axial_rates(self, geometry: StencilGeometry, i: int) -> tuple[Array, Array]:
        """Return the central differences' rates toward the lower and the upper neighbour."""
        axis, variance = geometry.axes[i], self.variance[i] + self.added[i]
        # Reflection cancels the drift at a boundary.
        drift = self.drift[i] * ~jnp.logical_or(*axis.faces)
        down, up = (
            (variance - drift * axis.above) / axis.below,
            (variance + drift * axis.below) / axis.above,
        )
        return down / (axis.below + axis.above), up / (axis.below + axis.above)


class Site(NamedTuple):
    """The time and the states at which H is evaluated: the nodes of a grid, or any points."""

    model: Model
    t: Array
    s: Float[Array, "n *points"]
    geometry: StencilGeometry | None = None
    # For each axis and side, whether the drift is forbidden to point out of that boundary.
    walls: Bool[Array, "n 2"] | None = None
    # Some boundaries, by axis and side, and a limit on the `outflow` through them.
    most_outflow: tuple[list[tuple[int, int]], Array] | None = None
    # By (axis, step), V where a link crosses the domain's edge, minus V at the node outside.
    offsets: dict[tuple[int, int], Array] | None = None
    is_scout: Any = False
    is_monotone: Any = False

    def at(self, function: Callable[..., Any], a: Float[Array, "m ..."] | None = None) -> Any:
        """Evaluate a function of (t, s, a) or (t, s) at all points, which are the last axes."""
        shape = self.s.shape[1:]
        t, s = jnp.broadcast_to(self.t, shape).ravel(), self.s.reshape(len(self.s), -1)
        mapped = jax.vmap(lambda *point: function(*point), in_axes=-1, out_axes=-1)
        if a is None:
            return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *shape), mapped(t, s))
        tries = a.shape[1 : a.ndim - len(shape)]
        flat = jnp.broadcast_to(a, (len(a), *tries, *shape)).reshape(len(a), -1, t.size)
        results = jax.vmap(mapped, (None, None, 1), -2)(t, s, flat)
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], *tries, *shape), results)

    def is_feasible(self, a: Array) -> Array:
        assert self.model.feasible is not None
        return self.at(self.model.feasible, a) > 0

    def retracted(self, inside: Array, tries: Array) -> Array:
        """Move each infeasible action in `tries` toward `inside`, to the edge of the feasible set.

        Only the infeasible actions are bisected, in batches, and only if `inside` is feasible. At a
        state constraint there are few.
        """
        is_out = (~self.is_feasible(tries) & self.is_feasible(inside)).ravel()
        count = self.s[0].size
        size, s = max(is_out.size // _BATCHES, 1), self.s.reshape(len(self.s), -1)
        order = jnp.nonzero(is_out, size=is_out.size + size, fill_value=is_out.size)[0]
        good, bad = (x.reshape(len(x), -1) for x in (inside, tries))

        def batch(k: Array, drawn_back: Array) -> Array:
            index = jax.lax.dynamic_slice_in_dim(order, k * size, size)
            there = self._replace(s=s[:, index % count])
            start, end = (x.take(index, 1, mode="clip") for x in (good, bad))
            edge = feasible_end(there.is_feasible, start, end, HALVINGS)
            return drawn_back.at[:, index].set(edge, mode="drop")

        return jax.lax.fori_loop(0, -(-is_out.sum() // size), batch, bad).reshape(tries.shape)

    def generator(self, a: Array) -> Generator:
        """Return the generator under the actions `a`, without the jumps."""
        generator = Generator(*self.at(functools.partial(_coefficients, self.model), a))
        allowed = True if self.model.feasible is None else self.is_feasible(a)
        if self.geometry is not None and self.walls is not None:
            generator = self.upwinded(generator)
            for i in self.geometry.moving:
                drift, (first, last) = generator.drift[i], self.geometry.axes[i].faces
                allowed &= ~(first & self.walls[i, 0] & (drift < 0))
                allowed &= ~(last & self.walls[i, 1] & (drift > 0))
            if self.most_outflow is not None:
                allowed &= self.outflow(generator, self.most_outflow[0]) <= self.most_outflow[1]
            allowed &= ~self.exits(generator)
        return generator._replace(reward=jnp.where(allowed, generator.reward, -jnp.inf))

    def upwinded(self, generator: Generator) -> Generator:
        """Add artificial diffusion and the Shortley-Weller boundary terms."""
        assert self.geometry is not None
        added = list(generator.added)
        for i in self.geometry.moving:
            drift, axis, (first, last) = (
                generator.drift[i],
                self.geometry.axes[i],
                self.geometry.axes[i].faces,
            )
            needed = jnp.maximum(drift * axis.above * ~last, -drift * axis.below * ~first)
            added[i] = _added_variance(needed, generator.variance[i], self.is_scout)
        generator = generator._replace(added=added)
        limited = {pair: self._limited(generator, pair) for pair in generator.covariance}
        generator = generator._replace(covariance=limited)
        for (i, step), offset in (self.offsets or {}).items():
            rate = generator.axial_rates(self.geometry, i)[step > 0]
            generator = generator._replace(reward=generator.reward + rate * offset)
        return generator

    def _limited(self, generator: Generator, pair: tuple[int, int]) -> Array:
        """Cut a pair's covariance to what is stable, or if `is_monotone` leaves no rate negative.

        The stencil is that of linear finite elements, with the covariance scaled by the mean of the
        two diagonals' areas over that of its own. On a graded grid that can lift a correlation near
        1 above 1, and V would then blow up.
        """
        assert self.geometry is not None
        geometry, covariance = self.geometry, generator.covariance[pair]
        rising, falling = (geometry.area(*pair, way) for way in (1, -1))
        area = jnp.where(covariance > 0, rising, falling)
        spread = math.prod(jnp.sqrt(generator.variance[i] + generator.added[i]) for i in pair)
        stable = 2 * spread * area / (rising + falling)
        rates = (
            rate / sum(i in x for x in geometry.pairs)
            for i in pair
            for rate in generator.axial_rates(geometry, i)
        )
        most = jnp.where(self.is_monotone, area * functools.reduce(jnp.minimum, rates), stable)
        share = jnp.where(abs(covariance) > most.clip(0), most / abs(covariance), 1)
        return covariance * jax.lax.stop_gradient(share)

    def jumps(self, terms: Iterable[JumpTerm], a: Array) -> list[Destinations]:
        return [self.destinations(functools.partial(self.model.jumped, x), a) for x in terms]

    def destinations(self, landed: Callable[..., Any], a: Array | None = None) -> Destinations:
        """Locate jumps from the nodes. `landed` maps one point to the results of `Model.landed`."""
        assert self.geometry is not None
        return Destinations.of(self.geometry, *self.at(landed, a))

    def flux(self, generator: Generator, i: int, side: int) -> Array:
        """Return the rate of the chain's moves that a boundary reflects, times their length.

        The flux is 0 at the nodes off that boundary.
        """
        assert self.geometry is not None
        outward = jnp.maximum((2 * side - 1) * generator.drift[i], 0)
        noise = generator.variance[i] / self.geometry.gap(i, 1 - 2 * side)
        return jnp.where(self.geometry.axes[i].faces[side], outward + noise, 0)

    def outflow(self, generator: Generator, faces: list[tuple[int, int]]) -> Any:
        """Return the rate of the chain's moves that these boundaries reflect."""
        geometry = self.geometry
        assert geometry is not None
        return sum(self.flux(generator, i, k) / geometry.gap(i, 1 - 2 * k) for i, k in faces)

    def exits(self, generator: Generator) -> Array:
        """Tell where an action ends the process at once. With no noise, inward drift does not."""
        assert self.geometry is not None
        ends = jnp.array(False)
        for i, side, _ in self.model.exits:
            escapes = (generator.variance[i] == 0) & ((1 - 2 * side) * generator.drift[i] > 0)
            ends |= self.geometry.axes[i].faces[side] & ~escapes & self.model.can_flow(i)
        return ends


def _added_variance(needed: Array, variance: Array, is_scout: Any) -> Array:
    """Return max(needed - variance, 0), with its corner smoothed from above to keep H smooth.

    That leaves no chance of a move against a strong drift. A scout adds needed^2 / (needed +
    variance) instead, which leaves more than the true chance.
    """
    over = jnp.maximum(needed - jnp.where(is_scout, 0, 0.75) * variance, 0)
    is_past = jnp.where(is_scout, variance == 0, over >= variance / 2)
    below = variance + jnp.where(is_scout, over, 0)
    return jnp.where(is_past, needed - variance, over**2 / jnp.where(is_past, 1, below))


def _coefficients(model: Model, t: Array, s: Array, a: Array) -> tuple[Any, ...]:
    sigma = model.diffusion(t, s, a)

    def covariance(i: int, j: int) -> Array:
        columns = (x.column for x in model.noise_parts if {i, j} <= {*x.moves})
        return sum((sigma[i, k] * sigma[j, k] for k in columns), jnp.zeros(()))

    variance, none = [covariance(i, i) for i in range(len(s))], [jnp.zeros(())] * len(s)
    mixed = {pair: covariance(*pair) for pair in correlated(model)}
    rate = model.rate(t, s, a).astype(float)
    return (
        model.reward(t, s, a),
        rate,
        list(model.drift(t, s, a)),
        variance,
        none,
        mixed,
        jnp.ones(()),
    )

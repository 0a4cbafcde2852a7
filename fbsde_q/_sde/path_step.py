"""One step of one path under a constant action, by the Ninomiya-Victoir scheme.

A sub-step applies half the drift, the noise, and the other half of the drift, with the flows that
the Bellman operator uses. Every second sub-step takes the noise columns in reverse order, which
gives weak order 2. Near a degenerate boundary, the step in `degenerate` replaces the noise's flow.
Exits within a sub-step, through an absorbing boundary or the edge of the domain, are sampled from
the Brownian bridge. The jumps of each pair of sub-steps are applied between the two, which is
Strang splitting again.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float, Int

from .._arrays import AnyArray, Record
from .._problem.model import Model, Sparsity
from .._problem.tracing import Traced
from .degenerate import NEAR, DegenerateBoundary, quadratic_exponential
from .flows import Action, Flows, Scalar, Start
from .jumps import SEEDS, Clock, jumped
from .region import State

# The number of normal draws that decide whether and when a path hits one boundary.
_EXIT_NORMALS = 3
# The flow of a price stays within this bound until its noise is 2.6 in one sub-step.
_MOST_EULER_STEPS = 4


class Segment(NamedTuple):
    s: State
    gain: Scalar  # The reward and any exit value, discounted to the start of the segment.
    factor: Scalar  # The discount factor.
    increment: Float[Array, " d"]  # Of the Brownian motion.
    elapsed: Scalar
    has_left: Bool[Array, ""]


def normals_needed(model: Model) -> int:
    """Count the normal draws that one sub-step needs. The Brownian increments come first."""
    ways_out = len(model.exits) + (model.domain is not None)
    return model.noises + _EXIT_NORMALS * ways_out + SEEDS * bool(model.jumps)


class PathStep(Record):
    flows: Flows
    t: Scalar
    duration: Scalar
    flow_steps: int = eqx.field(static=True)
    roots: tuple[DegenerateBoundary, ...] = eqx.field(static=True)
    # Under continuous control all jumps come last, so the next action responds to them at once.
    jumps_last: bool = eqx.field(static=True, default=False)

    def __call__(self, s: State, a: Action, normals: Float[Array, "substeps normals"]) -> Segment:
        model, zero = self.flows.model, jnp.zeros((), s.dtype)
        length = self.duration / len(normals)
        normals, seeds = jnp.split(normals, [normals.shape[1] - SEEDS * bool(model.jumps)], axis=1)

        def substep(carry: tuple[Segment, Any], inputs: tuple[Any, Array]) -> tuple[Any, None]:
            (segment, clock), k, (dw, draws) = (
                carry,
                inputs[0],
                jnp.split(inputs[1], [model.noises]),
            )
            start, dw = Start(self.t + k * length, segment.s, a, length), dw * jnp.sqrt(length)
            s, gain, factor = self._split_step(start, dw, k % 2 == 1)
            share, has_left = 1 + zero, segment.has_left
            if model.exit_value is not None:
                share, has_left, s = self._first_exit(start, s, draws.reshape(-1, _EXIT_NORMALS))
                factor, paid = factor**share, model.exit_value(start.t + share * length, s)
                gain = share * gain + jnp.where(has_left, factor * paid, 0)
            if model.jumps:
                count = len(normals)
                steps = (
                    count * (k == count - 1)
                    if self.jumps_last
                    else (k % 2 == 0) * jnp.minimum(count - k, 2)
                )
                time = start.t + length - self.jumps_last * self.duration / 2
                s, more, ends, clock = jumped(
                    model, self.flows.region, time, s, a, steps * length * ~has_left, clock
                )
                gain, has_left = gain + factor * more, has_left | ends
            total, factor = segment.gain + segment.factor * gain, segment.factor * factor
            increment, elapsed = segment.increment + dw, segment.elapsed + share * length
            after = Segment(s, total, factor, increment, elapsed, has_left)
            kept = jax.tree.map(lambda x, y: jnp.where(segment.has_left, x, y), segment, after)
            return (kept, clock), None

        first = Segment(s, zero, 1 + zero, jnp.zeros(model.noises), zero, jnp.array(False))
        clock = Clock.of(seeds[0]) if model.jumps else None
        return jax.lax.scan(substep, (first, clock), (np.arange(len(normals)), normals))[0][0]

    def drifted(self, t: Scalar, s: State, a: Action, length: Scalar) -> tuple[State, Array, Array]:
        """Return the end of the drift's flow, the discounted reward and the discount factor."""
        move, n = self.flows.drift(Start(t, s, a, length), self.flow_steps), s.size
        decay = move[n + 1] if move.size > n + 1 else self.flows.model.discount * length
        return self.flows.region.confine(s + move[:n]), move[n], jnp.exp(-decay)

    def shock(self, t: Scalar, s: State, a: Action, dw: Array) -> State:
        """Compute sigma dW, in n products instead of n d if the columns share no state."""
        model = self.flows.model
        if len(groups := _commuting(model.noise_parts, s.size)) != 1:
            return jnp.matmul(model.diffusion(t, s, a), dw, precision="highest")
        return _Merged(model.diffusion, jnp.asarray(groups[0]))(t, s, a)[:, 0] * dw[groups[0]]

    def _split_step(self, start: Start, dw: Array, reverse: Array) -> tuple[State, Array, Array]:
        """Apply half the drift, the noise and half the drift (Strang), ignoring absorption."""

        def half(carry: tuple[Any, ...], t: Scalar) -> tuple[State, Array, Array]:
            s, gain, factor = self.drifted(t, carry[0], start.a, start.length / 2)
            return s, carry[1] + carry[2] * gain, carry[2] * factor

        middle = start.t + start.length / 2
        s, *integrals = half((start.s, 0, 1), start.t)
        noisy = Start(middle, s, start.a, start.length)
        is_near, matched = self._beside_roots(noisy, dw)
        s = self._tamed(noisy, dw, self._noise_flow(noisy, dw, reverse, is_near))
        return half((jnp.where(is_near, matched, s), *integrals), middle)

    def _tamed(self, start: Start, dw: Array, end: State) -> State:
        """Limit a move to a few Euler steps, on an axis whose noise may have a pole at its exit."""
        model = self.flows.model
        has_pole = {x.axis for x in model.exits} & {i for x in model.noise_parts for i in x.reads}
        for i in sorted(has_pole):
            sigma = model.diffusion(start.t, start.s, start.a)[i]
            most = _MOST_EULER_STEPS * (abs(sigma) * (abs(dw) + jnp.sqrt(start.length))).sum()
            end = end.at[i].set(end[i].clip(start.s[i] - most, start.s[i] + most))
        return end

    def _beside_roots(self, start: Start, dw: Array) -> tuple[Bool[AnyArray, " n"], State]:
        """Find the states near a degenerate boundary, and take their quadratic-exponential step."""
        s, tiny = start.s, jnp.finfo(start.s.dtype).tiny ** 0.4
        is_near: Any = np.zeros(s.size, bool)
        for axis, inward, place in self.roots:
            row = self.flows.model.diffusion(start.t, start.s, start.a)[axis]
            variance = jnp.maximum((row**2).sum() * start.length, tiny**2)
            distance = jnp.maximum(inward * (start.s[axis] - place), 0)
            ratio = jnp.minimum(variance / jnp.maximum(distance, tiny) ** 2, 1 / tiny)
            factor = quadratic_exponential(ratio, inward * (row * dw).sum() / jnp.sqrt(variance))
            # If an axis has two degenerate boundaries, the nearer one applies.
            others = (abs(start.s[axis] - x.place) for x in self.roots if x.axis == axis)
            is_its = (ratio > NEAR) & (abs(start.s[axis] - place) <= jnp.min(jnp.stack([*others])))
            is_its &= (np.arange(s.size) == axis) & (inward * (start.s[axis] - place) >= 0)
            s, is_near = jnp.where(is_its, place + inward * distance * factor, s), is_near | is_its
        return is_near, self.flows.region.confine(s)

    def _noise_flow(self, start: Start, dw: Array, reverse: Array, is_held: AnyArray) -> State:
        model, n = self.flows.model, start.s.size
        if not any(part.reads for part in model.noise_parts):  # Such columns all commute.
            sigma = model.diffusion(start.t, start.s, start.a)
            return self.flows.region.passed(start.s + jnp.matmul(sigma, dw, precision="highest"))
        groups, everywhere = _commuting(model.noise_parts, n), tuple(range(n))
        is_multiplicative = any(part.is_multiplicative for part in model.noise_parts)
        part = Sparsity(0, everywhere, everywhere if is_multiplicative else (), True, True)

        def flow(s: State, columns: Int[Array, " n"]) -> tuple[State, None]:
            columns = jnp.where(is_held, -1, columns)
            merged = dataclasses.replace(model, diffusion=_Merged(model.diffusion, columns))  # type: ignore[arg-type]
            flows = dataclasses.replace(self.flows, model=merged)
            each = Start(start.t, s, start.a, jnp.append(dw[jnp.maximum(columns, 0)], 0))
            return self.flows.region.passed(s + flows.noise(part, each, start.length)), None

        if len(groups) < 2:
            return flow(start.s, groups[0])[0]
        return jax.lax.scan(flow, start.s, jnp.where(reverse, groups[::-1], groups))[0]

    def _first_exit(self, start: Start, end: State, draws: Array) -> tuple[Scalar, Array, State]:
        """Return the fraction of the sub-step before an exit, whether one occurs, and the end."""
        model, region = self.flows.model, self.flows.region
        levels = model.levels

        def normals(s: State) -> Array:
            return jnp.nan_to_num(jax.jacfwd(levels)(s))

        before, after, sigma = (
            levels(start.s),
            levels(end),
            model.diffusion(start.t, start.s, start.a),
        )
        variance = (jnp.matmul(normals(start.s), sigma, precision="highest") ** 2).sum(
            1
        ) * start.length
        # A degenerate boundary needs no bridge, as the quadratic-exponential step can land on it.
        faded = {(x.axis, x.inward < 0) for x in self.roots}
        variance *= np.array([(x.axis, x.side) not in faded for x in model.exits] + [True])[
            : len(before)
        ]
        is_met = np.array([model.can_flow(x.axis) for x in model.exits] + [True])[: len(before)]
        shares = jnp.where(is_met, _bridge_passage(before, after, variance, *draws.T), jnp.inf)
        first, has_left = shares.argmin(), shares.min() <= 1
        share = jnp.minimum(shares.min(), 1)
        wraps = np.array(["periodic" in interval.faces for interval in region.intervals])
        there = jnp.where(wraps, end, start.s + share * (end - start.s))
        # Project onto the boundary by Newton's method. On a flat one, a step is exact to rounding.
        for _ in range(2):
            normal = normals(there)[first]
            there -= jnp.nan_to_num(
                levels(there)[first] * normal / (normal**2).sum(), posinf=0, neginf=0
            )
        return share, has_left, jnp.where(has_left, region.clip(there), end)


class _Merged(eqx.Module):
    """Diffusion columns that share no state, as one column. State i uses column `columns[i]`."""

    diffusion: Traced
    columns: Int[Array, " n"]

    def __call__(self, t: Scalar, s: State, a: Action) -> Float[Array, "n 1"]:
        picked = jnp.maximum(self.columns, 0)[:, None]
        column = jnp.take_along_axis(self.diffusion(t, s, a), picked, 1, mode="promise_in_bounds")
        return jnp.where(self.columns[:, None] < 0, 0, column)


def _commuting(parts: tuple[Sparsity, ...], n: int) -> Int[np.ndarray, "groups n"]:
    """Group the noise columns so that the columns of a group share no state, and so commute.

    Entry (g, i) of the result is the column of group g that changes state i, or -1 if none does.
    """
    groups: list[tuple[set[int], np.ndarray]] = []
    for part in parts:
        fitting = [group for group in groups if group[0].isdisjoint(part.spans)]
        if not fitting:
            groups.append((set(), np.full(n, -1)))
        taken, columns = fitting[0] if fitting else groups[-1]
        taken.update(part.spans)
        columns[list(part.moves)] = part.column
    return np.array([columns for _, columns in groups], int).reshape(-1, n)


def _bridge_passage(before: Array, after: Array, variance: Array, *draws: Array) -> Array:
    """Sample when a Brownian bridge first hits a boundary, as a fraction u of the step, or inf.

    `before` and `after` are the distances from the boundary at the two ends. u / (1 - u) is inverse
    Gaussian, and is drawn by Michael, Schucany and Haas's method.
    """
    tiny = jnp.finfo(before.dtype).tiny ** 0.4
    returns = (variance > 0) & (variance * jnp.log(ndtr(draws[0])) <= -2 * before * after)
    meets = (after <= 0) | returns
    before, after = jnp.maximum(before, tiny), jnp.maximum(abs(after), tiny)
    w = jnp.minimum(variance * draws[1] ** 2 / (2 * before * after), 1 / tiny)
    ratio = 1 + w + jnp.sqrt(w * (w + 2))
    scaled = before * jnp.where(ndtr(draws[2]) < ratio / (1 + ratio), 1 / ratio, ratio)
    return jnp.where(meets, scaled / (scaled + after), jnp.inf)

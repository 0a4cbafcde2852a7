"""What the estimate does at the end of each step: it adds the last defects, and takes the sup."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Array, along, floats, kernel, namespace
from .._bellman.plan import Plan
from .._bellman.stage import Held
from .defects import Gauge, Miss
from .transport import ACTIONS, PADDING, QUADRATURE, ROUNDING, SUBSTEPS, Errors, Tracked, add

# An error is twice its change under doubling at order 1, and less at any higher order.
_RICHARDSON = 2
# At a reflecting face or a wall, the splitting reaches order 1 only from below.
_RICHARDSON_AT_A_FACE = 3


class Marks(NamedTuple):
    """What one step shows. A profile is a `Miss` along one axis, at its worst over the others."""

    error: Array
    node: Array  # The flat index of the (action, state) with that error.
    terms: Array  # The largest error in each channel.
    extremes: Array
    slopes: Array
    value_profiles: list[Array]
    q_profiles: list[Array]
    action_profiles: list[Array]

    def unasked(self) -> "Marks":
        """At a time that eps does not cover, only what is passed on to earlier times counts."""
        q_profiles = [np.zeros_like(profile) for profile in self.q_profiles]
        error, terms = np.zeros_like(self.error), np.zeros_like(self.terms)
        return self._replace(error=error, terms=terms, q_profiles=q_profiles)


class Judge(eqx.Module):
    plan: Plan
    gauges: tuple[Gauge, ...]
    action_gauges: tuple[Gauge, ...]
    importance: list[Array]
    stages: Array  # How many times a step rounds its values.

    @staticmethod
    def of(plan: Plan, importance: Sequence[np.ndarray], stages: int) -> "Judge":
        gauges, action_gauges = (
            tuple(Gauge.of(axis, stages) for axis in axes)
            for axes in (plan._axes, plan._actions.axes)
        )
        weights = [along(floats(x), i, len(importance)) for i, x in enumerate(importance)]
        # Only the nodes are kept, so that a change in the rest compiles nothing.
        rest = dict.fromkeys(("_timetable", "substeps", "flow_steps", "quadrature", "max_memory"))
        bare = dataclasses.replace(plan, **rest)  # type: ignore[arg-type]
        return Judge(bare, gauges, action_gauges, weights, floats(stages))

    @kernel
    def close(
        self, v: Tracked, q: Tracked, finer: Held, fuller: Held | None = None
    ) -> tuple[Errors, list[Array]]:
        """The errors of Q, with the defects of the step as a whole, and the actions' profiles.

        `finer` is Q with twice the sub-steps, and `fuller` with twice the quadrature nodes.
        """
        xp, axes, fuller = namespace(q), self.plan._axes, q.u if fuller is None else fuller
        # Positions are rounded as well as values.
        places = [along(abs(axis.nodes), i, len(axes)) for i, axis in enumerate(axes)]
        size = abs(q.u) + sum(map(xp.multiply, places, self._slopes(v.u)))
        rounding = (self.stages + 2) / 4 * xp.finfo(size.dtype).eps * size
        # Where a flow runs off the grid Q has a kink, for which the padding alone answers.
        edge = 2 * xp.maximum(q.errors[PADDING] - v.errors[PADDING], 0)
        finer, fuller = (xp.maximum(abs(x - q.u) - rounding - edge, 0) for x in (finer, fuller))
        by_action = q.u.reshape(*self.plan._actions.shape, *self.plan.shape)
        misses = [gauge.miss(by_action, j) for j, gauge in enumerate(self.action_gauges)]
        miss = sum(miss.largest.reshape(q.u.shape) for miss in misses)
        miss = xp.maximum(miss - edge.max(axis=0), 0)

        # Rivals and other actions decode at other points, and more sub-steps change the quadrature
        # too. The part of a difference that this explains is charged to its cause.
        decoding = [xp.minimum(x, k * q.fresh) for x, k in ((finer, 1), (fuller, 0.5), (miss, 2))]
        finer, fuller = finer - decoding[0], fuller - decoding[1]
        share = sum(decoding) / q.errors[: len(axes)].sum(axis=0)
        defects = {i: share * q.errors[i] for i in range(len(axes))}
        miss = miss - decoding[2]
        ripple = 8 * fuller.max(axis=0)  # What a gauge makes of an error that changes sign.
        defects[ACTIONS] = xp.maximum(miss - ripple, 0)
        factor = _RICHARDSON_AT_A_FACE if self.plan._region.has_ends else _RICHARDSON
        defects[SUBSTEPS] = factor * xp.maximum(finer - 2 * fuller, 0)
        defects[QUADRATURE] = (
            _RICHARDSON * fuller + xp.minimum(finer, 2 * fuller) + xp.minimum(miss, ripple)
        )
        defects[ROUNDING] = rounding
        profiles = [_profile([self._in_box(x) for x in miss], j) for j, miss in enumerate(misses)]
        return add(q.errors, defects), profiles

    @kernel
    def mark(self, v: Held, q: Held, errors: Errors, action_profiles: list[Array]) -> Marks:
        """What a query in the box would miss, and where the step lost what it passed on."""
        xp = namespace(q)
        misses = [Miss(*map(self._in_box, g.miss(q, 1 + i))) for i, g in enumerate(self.gauges)]
        decoding = {i: miss.largest for i, miss in enumerate(misses)}
        decoding[ROUNDING] = 1.5 * self.gauges[0].noise * abs(self._in_box(q))
        errors = add(self._in_box(errors), decoding).reshape(len(errors), -1)
        total, best = errors.sum(axis=0), q.max(axis=0)

        def weigh(x: Array, leave: int | None = None) -> Array:
            return x * math.prod(w for i, w in enumerate(self.importance) if i != leave)

        return Marks(
            error=total.max(),
            node=total.argmax(),
            terms=errors.max(axis=1),
            extremes=xp.stack([xp.minimum(best, v).min(), xp.maximum(best, v).max()]),
            slopes=xp.stack([weigh(slope).max() for slope in self._slopes(v)]),
            value_profiles=[
                _profile([weigh(x, i) for x in gauge.miss(v, 1 + i)], 1 + i)
                for i, gauge in enumerate(self.gauges)
            ],
            q_profiles=[_profile(miss, 1 + i) for i, miss in enumerate(misses)],
            action_profiles=action_profiles,
        )

    @kernel
    def decide(self, q: Held, errors: Errors, value: Array, policy: Array) -> Tracked:
        """V and its error: that at the chosen action, or more if another might truly be better."""
        xp = namespace(q)
        chosen = xp.maximum(self.plan._actions.decode(xp.moveaxis(errors, 1, 0), policy), 0)
        # Padding is left out: every action that runs off the grid would seem worth a try.
        hope = q + errors[:PADDING].sum(axis=0)
        excess = xp.maximum(hope.max(axis=0) - value - chosen[:PADDING].sum(axis=0), 0)
        rival = xp.take_along_axis(errors[:PADDING], hope.argmax(axis=0)[None, None], axis=1)[:, 0]
        doubts = chosen[:PADDING] + excess * (rival / rival.sum(axis=0))
        errors = xp.concatenate([doubts, chosen[PADDING:]])
        return Tracked(value[None], errors[:, None], xp.zeros_like(value)[None])

    def _in_box(self, x: Array) -> Array:
        return x[..., *(slice(first, last + 1) for first, last in self.plan._box)]

    def _slopes(self, v: Held) -> list[Held]:
        xp, slopes = namespace(v), []
        for i, axis in enumerate(self.plan._axes):
            slope = abs(xp.diff(xp.moveaxis(v, 1 + i, -1))) / xp.diff(axis.nodes)
            slopes.append(xp.moveaxis(xp.concatenate([slope, slope[..., -1:]], -1), -1, 1 + i))
        return slopes


def _profile(fields: Sequence[Array], position: int) -> Array:
    others = tuple(i for i in range(fields[0].ndim) if i != position)
    return namespace(fields).stack([field.max(axis=others) for field in fields])

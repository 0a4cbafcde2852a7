"""What the estimate does at the end of each step: it adds the last defects, and takes the sup."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import AnyArray, Record, along, floats, formula
from .._bellman.decision import Choice
from .._bellman.feet import Held
from .._bellman.scheme import Mesh
from .interpolation import Differences, InterpolationError, namespace
from .propagation import (
    ACTIONS,
    PADDING,
    QUADRATURE,
    ROUNDING,
    SUBSTEPS,
    Errors,
    Tracked,
    add,
    floored,
)

# An error is twice its change under doubling at order 1, and less at any higher order.
_RICHARDSON = 2
# At a face that is not open, or a boundary, the splitting reaches order 1 only from below.
_RICHARDSON_AT_A_FACE = 3
# The user's functions see rounded positions. In all, that costs as much as so many whole steps.
_STEPS_OF_ROUNDED_PLACES = 8


class Indicators(NamedTuple):
    """What one step shows. A profile is a `InterpolationError` along one axis, at its worst over the others."""

    error: AnyArray
    node: AnyArray  # The flat index of the (action, state) with that error.
    terms: AnyArray  # The largest error in each channel.
    extremes: AnyArray
    slopes: AnyArray
    value_profiles: list[AnyArray]
    q_profiles: list[AnyArray]
    action_profiles: list[AnyArray]

    def unasked(self) -> "Indicators":
        """At a time that eps does not cover, only what is passed on to earlier times counts."""
        q_profiles = [np.zeros_like(profile) for profile in self.q_profiles]
        error, terms = np.zeros_like(self.error), np.zeros_like(self.terms)
        return self._replace(error=error, terms=terms, q_profiles=q_profiles)


class LocalError(Record):
    mesh: Mesh
    differences: tuple[Differences, ...]
    action_differences: tuple[Differences, ...]
    importance: list[AnyArray]
    stages: AnyArray  # How many times a step rounds its values.
    places: list[AnyArray]  # By axis, the distance whose rounding each step suffers.

    @staticmethod
    def of(mesh: Mesh, importance: Sequence[np.ndarray], stages: int) -> "LocalError":
        differences, action_differences = (
            tuple(Differences.of(axis, stages) for axis in axes)
            for axes in (mesh.axes, mesh.actions.axes)
        )
        weights = [along(floats(x), i, len(importance)) for i, x in enumerate(importance)]
        depth = math.inf if mesh.is_stationary else mesh.timetable.depth
        share = float(np.clip(_STEPS_OF_ROUNDED_PLACES / depth, 1e-3, 1))
        places = [
            along(share * abs(x) + np.gradient(x), i, len(weights))
            for i, x in enumerate(mesh.space.nodes)
        ]
        # Only the nodes are kept, so that other times compile nothing.
        bare = dataclasses.replace(mesh, timetable=None)  # type: ignore[arg-type]
        return LocalError(bare, differences, action_differences, weights, floats(stages), places)

    @formula
    def close(
        self, v: Tracked, q: Tracked, wanted: Held | None, finer: Held, fuller: Held | None = None
    ) -> tuple[Errors, list[AnyArray]]:
        """The errors of Q, with the defects of the step as a whole, and the actions' profiles.

        `finer` is Q with twice the sub-steps, and `fuller` with twice the quadrature nodes.
        `wanted` indicators the nodes whose error counts, if not all do.
        """
        xp, axes, fuller = namespace(q), self.mesh.axes, q.u if fuller is None else fuller
        size = abs(q.u) + sum(map(xp.multiply, self.places, self._slopes(v.u)))
        rounding = (self.stages + 2) / 4 * xp.finfo(size.dtype).eps * size
        # Where a flow runs off the grid Q has a kink, for which the padding alone answers.
        edge = 2 * xp.maximum(q.errors[PADDING] - v.errors[PADDING], 0)
        finer, fuller = (xp.maximum(abs(x - q.u) - rounding - edge, 0) for x in (finer, fuller))
        by_action = q.u.reshape(*self.mesh.actions.shape, *self.mesh.shape)
        misses = [gauge.miss(by_action, j) for j, gauge in enumerate(self.action_differences)]
        miss = sum(miss.largest.reshape(q.u.shape) for miss in misses)
        miss = xp.maximum(miss - edge.max(axis=0), 0)

        # Rivals and other actions decode at other points, and more sub-steps change the quadrature
        # too. The part of a difference that this explains is charged to its cause.
        decoding = [xp.minimum(x, k * q.fresh) for x, k in ((finer, 1), (fuller, 0.5), (miss, 2))]
        finer, fuller = finer - decoding[0], fuller - decoding[1]
        factor = _RICHARDSON_AT_A_FACE if self.mesh.region.has_ends else _RICHARDSON
        # Sub-steps may be the cause after all. With `fresh` itself, this makes up their factor.
        share = (sum(decoding) + (factor - 2) * decoding[0]) / q.errors[: len(axes)].sum(axis=0)
        defects = {i: share * q.errors[i] for i in range(len(axes))}
        miss = miss - decoding[2]
        ripple = 8 * fuller.max(axis=0)  # What a gauge makes of an error that changes sign.
        defects[ACTIONS] = xp.maximum(miss - ripple, 0)
        defects[SUBSTEPS] = factor * xp.maximum(finer - 2 * fuller, 0)
        defects[QUADRATURE] = (
            _RICHARDSON * fuller + xp.minimum(finer, 2 * fuller) + xp.minimum(miss, ripple)
        )
        defects[ROUNDING] = rounding
        profiles = [
            _profile([self._asked(x, wanted) for x in miss], j) for j, miss in enumerate(misses)
        ]
        return add(q.errors, defects), profiles

    @formula
    def mark(
        self, v: Held, q: Held, errors: Errors, wanted: Held | None, action_profiles: list[AnyArray]
    ) -> Indicators:
        """What a query in the box would miss, and where the step lost what it passed on."""
        xp = namespace(q)
        misses = [
            InterpolationError(*(self._asked(x, wanted) for x in gauge.miss(q, 1 + i)))
            for i, gauge in enumerate(self.differences)
        ]
        decoding = {i: miss.largest for i, miss in enumerate(misses)}
        decoding[ROUNDING] = 1.5 * self.differences[0].noise * abs(self._asked(q, wanted))
        errors = add(self._asked(errors, wanted), decoding).reshape(len(errors), -1)
        total, best = errors.sum(axis=0), q.max(axis=0)

        def weigh(x: AnyArray, leave: int | None = None) -> AnyArray:
            return x * math.prod(w for i, w in enumerate(self.importance) if i != leave)

        return Indicators(
            error=total.max(),
            node=total.argmax(),
            terms=errors.max(axis=1),
            extremes=xp.stack([xp.minimum(best, v).min(), xp.maximum(best, v).max()]),
            slopes=xp.stack([weigh(slope).max() for slope in self._slopes(v)]),
            value_profiles=[
                _profile([weigh(x, i) for x in gauge.miss(v, 1 + i)], 1 + i)
                for i, gauge in enumerate(self.differences)
            ],
            q_profiles=[_profile(miss, 1 + i) for i, miss in enumerate(misses)],
            action_profiles=action_profiles,
        )

    @formula
    def decide(self, q: Held, errors: Errors, choice: Choice, allowed: Held | None) -> Errors:
        """The error of V: that at the chosen action, or more if another might truly be better."""
        xp, (value, policy, payoff), actions = namespace(q), choice, self.mesh.actions
        chosen = xp.maximum(actions.decode_error(xp.moveaxis(errors, 1, 0), policy), 0)
        # Padding is left out: every action that runs off the grid would seem worth a try.
        hope = q + errors[:PADDING].sum(axis=0)
        hope = hope if allowed is None else xp.where(allowed, hope, -xp.inf)
        excess = xp.fmax(hope.max(axis=0) - value - chosen[:PADDING].sum(axis=0), 0)
        reference = xp.take_along_axis(errors[:PADDING], hope.argmax(axis=0)[None, None], axis=1)[
            :, 0
        ]
        doubts = chosen[:PADDING] + excess * (reference / reference.sum(axis=0))
        # But such an action may be in the stencil of the chosen one, even with a negative weight.
        padding = xp.maximum(chosen[PADDING], abs(actions.decode(errors[PADDING], policy)))
        errors = xp.concatenate([doubts, padding[None]])
        if payoff is not None:  # Where stopping wins by more than the error, V is exact.
            lead = xp.maximum(payoff - value, 0)
            errors = floored(errors * xp.maximum(1 - lead / floored(errors.sum(axis=0)), 0))
        return errors

    @formula
    def beside(self, marked: Held, policy: AnyArray) -> Held:
        """The corners of the cells that hold a `marked` node, or the policy."""
        xp, actions = namespace(marked), self.mesh.actions
        nodes = actions.nodes.reshape(*actions.nodes.shape, *[1] * (policy.ndim - 1))
        distance = abs(nodes - policy).sum(axis=1)
        marked = (marked | (distance == distance.min(axis=0))).reshape(
            *actions.shape, *self.mesh.shape
        )
        for i in range(0 if actions.axes else 1, marked.ndim):
            index = np.arange(marked.shape[i])
            before, after = (
                xp.take(marked, (index + k).clip(0, index[-1]), axis=i) for k in (-1, 1)
            )
            marked = marked | before | after
        return marked.reshape(distance.shape)

    def _asked(self, x: AnyArray, wanted: Held | None) -> AnyArray:
        if wanted is not None:
            x = x * wanted.reshape(x.shape if x.size == wanted.size else wanted.shape)
        return x[..., *(slice(first, last + 1) for first, last in self.mesh.box)]

    def _slopes(self, v: Held) -> list[Held]:
        xp, slopes = namespace(v), []
        for i, axis in enumerate(self.mesh.axes):
            slope = abs(xp.diff(xp.moveaxis(v, 1 + i, -1))) / xp.diff(axis.nodes)
            slopes.append(xp.moveaxis(xp.concatenate([slope, slope[..., -1:]], -1), -1, 1 + i))
        return slopes


def _profile(fields: Sequence[AnyArray], position: int) -> AnyArray:
    others = tuple(i for i in range(fields[0].ndim) if i != position)
    return namespace(fields).stack([field.max(axis=others) for field in fields])

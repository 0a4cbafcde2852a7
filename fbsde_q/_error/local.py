"""The local truncation error of a Bellman step, and the error indicators that steer refinement."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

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
from .scope import POINTWISE, Scope

# An error is twice its change under doubling at order 1, and less at any higher order.
_RICHARDSON = 2
# At a face that is not open, or a boundary, the splitting reaches order 1 only from below.
_RICHARDSON_AT_A_FACE = 3
# No noise averages the interpolation error in the action, so its smooth term needs a margin.
_IN_THE_ACTION = 1.25
# The user's functions see rounded positions. In all, that costs as much as so many whole steps.
_STEPS_OF_ROUNDED_PLACES = 8

Profile = Float[AnyArray, "2 nodes"]  # The two fields of an `InterpolationError`.


class Indicators(NamedTuple):
    """One step's indicators. A profile is the maximum of an error over all axes but one."""

    terms: Float[AnyArray, " channels"]  # Where their sum is largest.
    node: AnyArray  # The flat index of that (action, state).
    peaks: Float[AnyArray, " channels"]  # The largest error in each channel.
    extremes: Float[AnyArray, " 2"]  # The least and the largest V.
    slopes: Float[AnyArray, " n"]  # The largest |dV/ds_i|, weighted by importance.
    value_profiles: Sequence[Profile]
    q_profiles: Sequence[Profile]
    action_profiles: Sequence[Profile]
    by_node: Float[AnyArray, "*box"]  # The error, also where eps need not hold.

    @property
    def error(self) -> AnyArray:
        return self.terms.sum(axis=-1)

    def uncovered(self) -> "Indicators":
        """At a time that eps does not cover, only what is passed on to earlier times counts."""
        q_profiles = [np.zeros_like(profile) for profile in self.q_profiles]
        none = np.zeros_like(self.terms)
        return self._replace(terms=none, peaks=none, q_profiles=q_profiles)


class LocalError(Record):
    mesh: Mesh
    differences: tuple[Differences, ...]
    action_differences: tuple[Differences, ...]
    importance: list[AnyArray]
    stages: AnyArray  # How many times a step rounds its values.
    places: list[AnyArray]  # By axis, the distance whose rounding each step suffers.
    depth: AnyArray  # About how many steps count.
    asked: list[AnyArray]  # By axis, the nodes of the box at which eps must hold.
    has_q: bool = eqx.field(static=True)  # Or only the actions that might be best count.

    @staticmethod
    def of(
        mesh: Mesh, scope: Scope, importance: Sequence[np.ndarray], stages: int, steps: float
    ) -> "LocalError":
        differences, action_differences = (
            tuple(Differences.of(axis, stages) for axis in axes)
            for axes in (mesh.axes, mesh.actions.axes)
        )
        weights = [along(floats(x), i, len(importance)) for i, x in enumerate(importance)]
        depth = math.inf if mesh.is_stationary else mesh.timetable.depth
        share = float(np.clip(_STEPS_OF_ROUNDED_PLACES / depth, 1e-3, 1))
        lengths = (share * np.abs(x) + np.gradient(x) for x in mesh.space.nodes)
        places = [
            along(x, i, len(weights)) * (i in mesh.states._moving) for i, x in enumerate(lengths)
        ]
        # Only the nodes are kept, so that other times compile nothing.
        bare = dataclasses.replace(mesh, timetable=None)  # type: ignore[arg-type]
        each = enumerate(zip(mesh.axes, mesh.grid.in_box, strict=True))
        asked = [along(scope.nodes(i, x)[part], i, len(weights)) for i, (x, part) in each]
        parts = (
            bare,
            differences,
            action_differences,
            weights,
            floats(stages),
            places,
            floats(steps),
            asked,
        )
        return LocalError(*parts, has_q=scope.has_q and not mesh.timetable.is_limit)

    @formula
    def add_defects(
        self,
        v: Tracked,
        q: Tracked,
        choice: Choice,
        allowed: Held | None,
        finer: Held,
        fuller: Held | None = None,
    ) -> tuple[Errors, list[AnyArray], Held | None]:
        """The errors of Q with the step's own defects added, and the profile of each action axis.

        Defects come from step doubling: `finer` is Q with twice the sub-steps, and `fuller` with
        twice the quadrature nodes. The last result weighs the nodes, if not all count in full.
        """
        xp, axes, fuller = namespace(q), self.mesh.axes, q.u if fuller is None else fuller
        size = xp.abs(q.u) + sum(map(xp.multiply, self.places, self._slopes(v.u)))
        rounding = (self.stages + 2) / 4 * xp.finfo(size.dtype).eps * size
        # Where a flow runs off the grid Q has a kink, for which the padding alone answers.
        edge = 2 * xp.maximum(q.errors[PADDING] - v.errors[PADDING], 0)
        finer, fuller = (xp.maximum(abs(x - q.u) - rounding - edge, 0) for x in (finer, fuller))
        by_action = q.u.reshape(*self.mesh.actions.shape, *self.mesh.shape)
        by_axis = [axis.error(by_action, j) for j, axis in enumerate(self.action_differences)]
        bounds = (xp.maximum(x.largest, _IN_THE_ACTION * x.smooth) for x in by_axis)
        in_a = sum(x.reshape(q.u.shape) for x in bounds)
        in_a = xp.maximum(in_a - edge.max(axis=0), 0)

        # References and other actions decode at other points, and more sub-steps change the
        # quadrature too. The part of a difference that this explains goes to its cause.
        decoding = [xp.minimum(x, k * q.fresh) for x, k in ((finer, 1), (fuller, 0.5), (in_a, 2))]
        finer, fuller = finer - decoding[0], fuller - decoding[1]
        factor = _RICHARDSON_AT_A_FACE if self.mesh.region.has_ends else _RICHARDSON
        # Sub-steps may be the cause after all. With `fresh` itself, this makes up their factor.
        share = (sum(decoding) + (factor - 2) * decoding[0]) / q.errors[: len(axes)].sum(axis=0)
        defects = {i: share * q.errors[i] for i in range(len(axes))}
        in_a = in_a - decoding[2]
        ripple = 8 * fuller.max(axis=0)  # What differences make of an error that changes sign.
        defects[ACTIONS] = xp.maximum(in_a - ripple, 0)
        defects[SUBSTEPS] = factor * xp.maximum(finer - 2 * fuller, 0)
        quadrature = _RICHARDSON * fuller + xp.minimum(finer, 2 * fuller)
        defects[QUADRATURE] = quadrature + xp.minimum(in_a, ripple)
        defects[ROUNDING] = rounding
        errors, wanted = add(q.errors, defects), allowed
        if not self.has_q:
            # An action's error reaches V only as far as it passes the lead of the best action.
            lead = xp.maximum(choice.best - q.u, 0)
            contends = 1 - xp.minimum(lead, total := errors[:PADDING].sum(axis=0)) / total
            wanted = contends if allowed is None else contends * allowed
        wanted = None if wanted is None else self._dilated(wanted, choice.policy)
        # A query meets the defect at any action once, but that at the best one at every step.
        open_to = q.u if allowed is None else xp.where(allowed, q.u, -xp.inf)
        weight = 1 + self.depth * (open_to == open_to.max(axis=0)).reshape(by_action.shape)
        masked = (
            [self._asked(self._in_box(weight * x, wanted)) for x in error] for error in by_axis
        )
        return errors, [_profile(error, j) for j, error in enumerate(masked)], wanted

    @formula
    def indicate(
        self, v: Held, q: Held, errors: Errors, wanted: Held | None, action_profiles: list[AnyArray]
    ) -> Indicators:
        """The error of a query in the box, and the interpolation errors of V and Q by axis."""
        xp = namespace(q)
        of_q = (axis.error(q, 1 + i) for i, axis in enumerate(self.differences))
        by_axis = [InterpolationError(*(self._in_box(x, wanted) for x in error)) for error in of_q]
        decoding = {i: error.largest for i, error in enumerate(by_axis)}
        decoding[ROUNDING] = 1.5 * self.differences[0].noise * xp.abs(self._in_box(q, wanted))
        everywhere = add(self._in_box(errors, wanted), decoding)
        errors = self._asked(everywhere).reshape(len(errors), -1)
        # The estimate at a few nodes is less sure than its largest in the box, which caps it.
        largest = everywhere.sum(axis=0).max() / floored(errors.sum(axis=0).max())
        errors = errors * largest.clip(1, POINTWISE)
        node, best = errors.sum(axis=0).argmax(), q.max(axis=0)

        def weigh(x: AnyArray, leave: int | None = None) -> AnyArray:
            return x * math.prod(w for i, w in enumerate(self.importance) if i != leave)

        return Indicators(
            terms=errors[:, node],
            node=node,
            peaks=errors.max(axis=1),
            extremes=xp.stack([xp.minimum(best, v).min(), xp.maximum(best, v).max()]),
            slopes=xp.stack([weigh(slope).max() for slope in self._slopes(v)]),
            value_profiles=[
                _profile([weigh(x, i) for x in axis.error(v, 1 + i)], 1 + i)
                for i, axis in enumerate(self.differences)
            ],
            q_profiles=[
                _profile([*map(self._asked, error)], 1 + i) for i, error in enumerate(by_axis)
            ],
            action_profiles=action_profiles,
            by_node=everywhere.sum(axis=0).max(axis=0),
        )

    @formula
    def decide(self, q: Held, errors: Errors, choice: Choice, allowed: Held | None) -> Errors:
        """The error of V: that at the chosen action, or more if another might truly be better."""
        xp, (value, policy, payoff), actions = namespace(q), choice, self.mesh.actions
        chosen = xp.maximum(actions.decode_error(xp.moveaxis(errors, 1, 0), policy), 0)
        # Padding is left out: every action that runs off the grid would seem worth a try.
        upper = q + errors[:PADDING].sum(axis=0)
        upper = upper if allowed is None else xp.where(allowed, upper, -xp.inf)
        excess = xp.fmax(upper.max(axis=0) - value - chosen[:PADDING].sum(axis=0), 0)
        other = xp.take_along_axis(errors[:PADDING], upper.argmax(axis=0)[None, None], axis=1)[:, 0]
        decided = chosen[:PADDING] + excess * (other / other.sum(axis=0))
        # But such an action may be in the stencil of the chosen one, even with a negative weight.
        padding = xp.maximum(chosen[PADDING], abs(actions.decode(errors[PADDING], policy)))
        errors = xp.concatenate([decided, padding[None]])
        if payoff is not None:  # Where stopping wins by more than the error, V is exact.
            lead = xp.maximum(payoff - value, 0)
            errors = floored(errors * xp.maximum(1 - lead / floored(errors.sum(axis=0)), 0))
        return errors

    def _dilated(self, mask: Held, policy: AnyArray) -> Held:
        """Spread the weights `mask`, with 1 at the policy, to the corners of their cells."""
        xp, actions = namespace(mask), self.mesh.actions
        nodes = actions.nodes.reshape(*actions.nodes.shape, *[1] * (policy.ndim - 1))
        distance = xp.abs(nodes - policy).sum(axis=1)
        mask = xp.maximum(mask, distance == distance.min(axis=0))
        mask = mask.reshape(*actions.shape, *self.mesh.shape)
        for i in range(0 if actions.axes else 1, mask.ndim):
            index = np.arange(mask.shape[i])
            before, after = (xp.take(mask, (index + k).clip(0, index[-1]), i) for k in (-1, 1))
            mask = xp.maximum(mask, xp.maximum(before, after))
        return mask.reshape(distance.shape)

    def _in_box(self, x: AnyArray, wanted: Held | None) -> AnyArray:
        if wanted is not None:
            x = x * wanted.reshape(x.shape if x.size == wanted.size else wanted.shape)
        box: tuple[Any, ...] = ..., *self.mesh.grid.in_box
        return x[box]

    def _asked(self, x: AnyArray) -> AnyArray:
        return x * math.prod(self.asked)

    def _slopes(self, v: Held) -> list[Held]:
        xp, slopes = namespace(v), []
        for i, axis in enumerate(self.mesh.axes):
            slope = abs(xp.diff(xp.moveaxis(v, 1 + i, -1))) / xp.diff(axis.nodes)
            slopes.append(xp.moveaxis(xp.concatenate([slope, slope[..., -1:]], -1), -1, 1 + i))
        return slopes


def _profile(fields: Sequence[AnyArray], position: int) -> AnyArray:
    others = tuple(i for i in range(fields[0].ndim) if i != position)
    return namespace(fields).stack([field.max(axis=others) for field in fields])

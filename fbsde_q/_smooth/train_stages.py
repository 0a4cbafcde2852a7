"""The stages of the Strang splitting in `_bellman.splitting`, applied to tensor trains."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from .._arrays import floats
from .._batching import map_elements, map_rows
from .._bellman.feet import Characteristic, centred, confined
from .._bellman.scheme import Scheme
from .._bellman.splitting import stage_length, strang_order
from .._problem.model import Sparsity
from .._sde.flows import Flows
from .._sde.quadrature import normal_rule
from .._spaces.spline import Spline
from .._spaces.train import Train

_BATCH = 2**10

States = Float[np.ndarray, "b n"]
Actions = Int[np.ndarray, " b"]
# A stage at fixed points: it maps a train u to the values of (stage u) at those points.
Reading = Callable[[Train], Float[np.ndarray, " b"]]


class Flow(NamedTuple):
    """The stage u -> reward + discount * E u(foot), for the drift or one column of the noise."""

    characteristic: Characteristic
    scheme: Scheme

    @staticmethod
    def of(flows: Flows, scheme: Scheme, part: Sparsity, start: float, duration: float) -> "Flow":
        length, steps = stage_length(flows.model, scheme.steps, part, duration)
        start = start if part.column is None else start + length
        return Flow(Characteristic(flows, part, floats(start), floats(length), steps), scheme)

    @property
    def part(self) -> Sparsity:
        return self.characteristic.part

    def at(self, s: States, a: Actions) -> Reading:
        if self.part.column is not None:
            weights, feet = self.spread(s, a)
            each = np.tile(a, len(weights))
            return lambda u: (
                weights @ u(feet.reshape(-1, s.shape[1]), each).reshape(len(weights), -1)
            )
        flow, n = self.characteristic, s.shape[1]
        move = self._moves(np.array([flow.duration]), s, a)[0].astype(float)
        rate = float(flow.flows.model.discount)
        factor = np.exp(
            -(move[:, n + 1] if self.part.integrals > 1 else rate * float(flow.duration))
        )
        return lambda u: move[:, n] + factor * u(s + move[:, :n], a)

    def spread(self, s: States, a: Actions) -> tuple[np.ndarray, Float[np.ndarray, "feet b n"]]:
        """Return the noise's quadrature weights, and the feet of its characteristics from `s`."""
        nodes, weights = normal_rule(self.scheme.steps.quadrature)
        moves = self._moves(nodes * self.characteristic.duration**0.5, s, a)
        feet = np.tile(s.astype(float), (len(nodes), 1, 1))
        for i in self.part.moves:
            interval, x = self.scheme.mesh.region.intervals[i], floats(s[:, i])
            move = centred(interval, x, moves[..., i], floats(weights))
            if interval.has_ends:
                move = map_elements(Partial(confined, interval), x, move)[-1]
            feet[..., i] += move
        return weights, feet

    def _moves(self, lengths: np.ndarray, s: States, a: Actions) -> np.ndarray:
        each_action = np.asarray(self.scheme.mesh.actions.nodes)[a]
        rows = lengths.repeat(len(s)), *(np.tile(x, (len(lengths), 1)) for x in (each_action, s))
        feet = map_rows(self.characteristic, *map(floats, rows), batch=_BATCH)
        return feet.reshape(len(lengths), len(s), -1)


class Separable:
    """The stage of all noises that change one state and depend on no other state or action.

    Each acts on one core of a train as a matrix, so this stage needs no cross approximation.
    """

    def __init__(self, flows: Sequence[Flow], splines: Sequence[Spline], inside: States) -> None:
        self.flows = {flow.part.moves[0]: flow for flow in flows}
        self.splines, self.inside = splines, inside

    def at(self, s: States, a: Actions) -> Reading:
        readers = [self._mean(i, x) for i, x in enumerate(s.T)]
        return lambda u: u.read(readers, a)

    def __call__(self, u: Train) -> Train:
        cores = (np.tensordot(x, core, 1) for x, core in zip(self._matrices, u.cores, strict=True))
        return u._replace(cores=list(cores))

    @functools.cached_property
    def _matrices(self) -> list[np.ndarray]:
        each = enumerate(self.splines)
        return [x.coefficients(self._mean(i, np.asarray(x.axis.nodes))) for i, x in each]

    def _mean(self, i: int, x: np.ndarray) -> Float[np.ndarray, "b size"]:
        """Return the expectation of each B-spline of axis `i` after the noise, starting at `x`."""
        x, repeats = np.unique(x, return_inverse=True)
        if i not in self.flows:
            return self.splines[i].reader(x)[repeats]
        s = np.where(np.arange(len(self.splines)) == i, x[:, None], self.inside)
        weights, feet = self.flows[i].spread(s, np.zeros(len(s), int))
        values = self.splines[i].reader(feet[..., i].ravel())
        return np.tensordot(weights, values.reshape(len(weights), len(x), -1), 1)[repeats]


Stage = Flow | Separable


def substep(flows: Flows, scheme: Scheme, start: float, duration: float) -> list[Stage]:
    """List the stages of the sub-step that begins at `start`, in a step of length `duration`."""
    space: Any = scheme.mesh.space
    drift, *noises = (Flow.of(flows, scheme, x, start, duration) for x in flows.model.parts)
    alone = {x.part.moves: x for x in noises if len(x.part.spans) == 1 and not x.part.reads_action}
    rest = [x for x in noises if alone.get(x.part.moves) is not x]
    outer: list[Stage] = [Separable([*alone.values()], space.splines, space.box.low)] * bool(alone)
    return strang_order([*outer, *rest], [drift])

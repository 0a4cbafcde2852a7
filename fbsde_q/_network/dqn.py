"""The residual network of equation 5, and its training against the Bellman targets."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import Array
from .._bellman.cost import check_whole
from .._bellman.operator import Untied
from .._bellman.plan import Plan, plan_for
from .._bellman.sweep import Slice, Whole, crop, empty_table, iterate, stepwise, sweep, zeros
from .._devices import fetch
from .._problem.model import Model, model_of
from .._problem.problem import Problem
from .block import Block
from .dense_block import Dense
from .targets import Targets


class DQN(eqx.Module):
    """Q <- Q + D_M(N(E_M(Q))), once for each decision time. `solve_fixed` runs it."""

    _block: Any  # An `Operator`, which takes a row at a time, or `Dense`; or either, `Untied`.
    _coarser: "DQN | None" = None  # For continuous control, the network of `Plan._coarser`.

    @property
    def weights(self) -> int:
        """How many numbers it holds."""
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(self, eqx.is_array)))

    @property
    def tied(self) -> bool:
        """Whether all layers share one set of weights."""
        return not isinstance(self._block, Untied)

    def layers(self, problem: Problem, plan: Plan) -> Iterator[Float[Array, "times *grid actions"]]:
        """The literal forward pass: Q = 0, and then Q after each layer, shaped as for `Bellman`.

        With an infinite horizon it has no end, and the solution is its limit.
        """
        model, plan = model_of(problem), plan_for(problem, plan)
        check_whole(model, plan)
        return (problem._sign * jnp.moveaxis(q, 1, -1) for q in self._layers(model, plan))

    @property
    def _is_dense(self) -> bool:
        return isinstance(self._block if self.tied else self._block.layers, Dense)

    def _layer(self, model: Model, plan: Plan, q: Whole, number: Array) -> Whole:
        if not self._is_dense:
            return iterate(self._block, model, plan, q, jnp.asarray(number))
        return q + (self._block if self.tied else self._block.layer(number))(q)

    def _layers(self, model: Model, plan: Plan) -> Iterator[Whole]:
        yield (q := zeros(plan))
        for number in itertools.count() if plan._is_stationary else range(plan._timetable.depth):
            yield (q := self._layer(model, plan, q, number))

    def _table(self, model: Model, plan: Plan) -> Float[Array, "rows *box actions"]:
        """The output on the box, as a pure function."""
        if not self._is_dense:
            return sweep(self._block, model, plan)
        q = jax.lax.fori_loop(
            0, plan._timetable.depth, lambda k, q: self._layer(model, plan, q, k), zeros(plan)
        )
        return crop(plan, q)

    def _rows(
        self, model: Model, plan: Plan, guess: Array | None = None
    ) -> Iterator[tuple[int, Slice]]:
        """The output on the whole grid, from the last row to the first."""
        if not self._is_dense:
            return stepwise(self._block, model, plan, guess)
        (q,) = collections.deque(self._layers(model, plan), maxlen=1)
        return reversed(list(enumerate(np.asarray(q))))


@dataclasses.dataclass(frozen=True)
class Fit:
    """A network, the Q of its forward pass, and the largest gap between that and the targets."""

    network: DQN
    table: Float[np.ndarray, "rows *box actions"]
    error: float


def train(
    block: Block,
    targets: Targets,
    rng: np.random.Generator,
    tick: Callable[[], object],
) -> Iterator[Fit]:
    """Train in rounds, and after each run the network forward over the whole grid."""
    plan = targets.plan
    for network in map(DQN, block._course(targets, rng, tick)):
        table = empty_table(plan)
        for index, q in network._rows(targets.model, plan, targets.terminal):
            table[index] = fetch(crop(plan, q))
            tick()
        # In pieces, so that no third table is held.
        pieces = np.array_split(rows := np.flatnonzero(plan._timetable.judged), min(len(rows), 8))
        gap = np.max([plan._space.largest(table[k] - targets.table[k]) for k in pieces])
        yield Fit(network, table, float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf)))

"""The residual network of equation 5."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, fold, is_traced
from .._bellman.cost import check_whole
from .._bellman.scheme import Scheme
from .._bellman.splitting import Untied
from .._bellman.stationary import Value
from .._bellman.sweep import Whole, iterate, zeros
from .._limits import Tick, no_tick
from .._plan import Plan, check_piecewise, plan_for, plan_of, scheme_of
from .._problem.model import Model, model_of
from .._problem.problem import Problem
from .._semilagrangian.operators import HostBackups
from .dense_block import Dense


class DQN(eqx.Module):
    """Q <- Q + D_M(N(E_M(Q))), once for each decision time. `solve_fixed` runs it."""

    _block: Any  # An `Operator`, which takes a row at a time, or `Dense`; or either, `Untied`.
    _coarser: "DQN | None" = None  # For continuous control, the network of `Plan._coarser`.
    _plan: Plan | None = None  # Its own, if that of its solution is of finite differences.

    @property
    def weights(self) -> int:
        """How many numbers it holds."""
        arrays = eqx.filter((self._block, self._coarser), eqx.is_array)
        return sum(leaf.size for leaf in jax.tree.leaves(arrays))

    @property
    def tied(self) -> bool:
        """Whether all layers share one set of weights."""
        return not isinstance(self._block, Untied)

    def layers(self, problem: Problem, plan: Plan) -> Iterator[Float[Array, "times *grid actions"]]:
        """The literal forward pass: Q = 0, and then Q after each layer, shaped as for `Bellman`.

        With an infinite horizon it has no end, and the solution is its limit.
        """
        check_piecewise(problem, "a network")
        model, scheme = model_of(problem), scheme_of(self._piecewise(plan_for(problem, plan)))
        check_whole(model, scheme)
        return (problem._sign * jnp.moveaxis(q, 1, -1) for q in self._layers(model, scheme))

    def _piecewise(self, plan: Plan) -> Plan:
        """The plan to run on, given `plan`. A network holds actions for a time."""
        return plan if plan._differences is None else self._plan or plan_of(scheme_of(plan))

    @property
    def _is_dense(self) -> bool:
        return isinstance(self._block if self.tied else self._block.layers, Dense)

    def _layer(self, model: Model, scheme: Scheme, q: Whole, number: Any) -> Whole:
        if not self._is_dense:
            return iterate(self._block, model, scheme, q, jnp.asarray(number))
        return q + (self._block if self.tied else self._block.layer(number))(q)

    def _layers(self, model: Model, scheme: Scheme) -> Iterator[Whole]:
        yield (q := zeros(scheme.mesh))
        for number, _ in enumerate(scheme.mesh.time_grid.schedules[0].intervals()):
            yield (q := self._layer(model, scheme, q, number))

    def _table(
        self, model: Model, scheme: Scheme, guess: Value | None = None, tick: Tick = no_tick
    ) -> Float[AnyArray, "rows *box actions"]:
        """The output on the box. Unless it is dense, its layers are one backward sweep."""
        if not self._is_dense:
            return HostBackups.of(self._block, model, scheme, tick).table(guess)
        mesh = scheme.mesh
        q = fold(lambda k, q: self._layer(model, scheme, q, k), mesh.time_grid.depth, zeros(mesh))
        return mesh.crop(q if is_traced(q) else np.asarray(q))

"""Value iteration, Q <- B Q: as the paper writes it, and as backward induction.

With a finite horizon, iterate k is exact from T - k delta on. L iterations on the whole of D_M
therefore equal one sweep that backs up each time once, from the last to the first. With an infinite
horizon there is one time, and the sweep starts from the fixed point in place of g.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, cond, floats, is_traced, on_host
from .._compiling import filter_jit
from .._devices import fetch
from .._limits import Tick, no_tick
from .._problem.model import Model
from .._spaces.grid import TensorGrid
from .cost import Cost
from .decision import Decision
from .feet import ByAction
from .scheme import Mesh, Scheme
from .splitting import Backup, Operator, Untied
from .stationary import Greedy, Value, differentiable_root, stationary_value
from .time_grid import Row, TimeGrid

_Carry = TypeVar("_Carry")
Whole = Float[Array, "rows actions *grid"]


class Iterates(NamedTuple):
    """The Q and V that a backward sweep computed, at every time index."""

    table: Float[np.ndarray, "rows *box actions"]
    terminal: Float[np.ndarray, "*grid"]  # g, or the stationary V.
    values: Float[np.ndarray, "rows *grid"]

    def later(self, row: Row) -> Float[np.ndarray, "*grid"]:
        """Return V one step after the time of `row`."""
        return self.values[row.number + 1] if row.depth else self.terminal


def backward(
    step: Callable[[_Carry, Row], tuple[_Carry, Any]],
    terminal: _Carry,
    time_grid: TimeGrid,
    tick: Tick = no_tick,
) -> Any:
    """Run backward induction over the time grid, and stack the outputs by time index.

    `step(carry, row)` returns the next carry and an output. Each schedule starts from `terminal`.
    Under a JAX transformation this is one scan, whose gradient stores only the carries. Otherwise
    it is a loop on the host.
    """
    if is_traced(terminal):

        def restarting(later: _Carry, row: Row) -> tuple[_Carry, Any]:
            carry = jax.tree.map(lambda *x: jnp.where(row.depth == 0, *x), terminal, later)
            return step(carry, row)

        body = jax.checkpoint(restarting, prevent_cse=False)
        return jax.lax.scan(body, terminal, time_grid.rows, reverse=True)[1]
    later = terminal
    stacks: list[np.ndarray] = []
    for row in map(time_grid.row, reversed(range(time_grid.size))):
        later, output = step(later if row.depth else terminal, row)
        leaves, tree = jax.tree.flatten(fetch(output))
        stacks = stacks or [
            np.empty_like(x, shape=(time_grid.size, *np.shape(x)), order="C") for x in leaves
        ]
        for rows, x in zip(stacks, leaves, strict=True):
            rows[row.number] = x
        tick()
    return jax.tree.unflatten(tree, stacks)


class Backups:
    """The map (V one step later, row) -> Q at that row's time.

    The stages for a step of the usual duration are built once.
    """

    def __init__(
        self, operator: Operator | Untied, model: Model, scheme: Scheme, is_alone: bool = False
    ) -> None:
        if isinstance(scheme.mesh.space, TensorGrid) and not is_traced(scheme):
            scheme = jax.device_put(scheme)
        elif not is_traced(scheme):  # Compiled, the matrices of a basis would keep their zeros.
            scheme = jax.device_get(scheme)
        self.operator, self.model, self.scheme = operator, model, scheme
        self.mesh, durations = scheme.mesh, scheme.mesh.time_grid.rows.duration
        self.chunk = Cost.of(model, scheme).chunk(scheme.resources.max_memory, is_alone)
        self.duration, self.all_usual = float(durations[0]), np.ptp(durations) == 0
        chunk = self.chunk

        # A cached method would form a cycle, which keeps the stages until a rare full collection.
        @functools.lru_cache(maxsize=1)
        def built(duration: float) -> Backup:
            assert not isinstance(operator, Untied)
            return operator.backup(model, scheme, duration, chunk)

        self._backup = built
        if is_traced(scheme) and not isinstance(operator, Untied):
            self._backup(self.duration)  # Build it outside the loop that is about to be traced.

    def __call__(self, v: Any, row: Row) -> Any:
        operator = self.operator

        def built_now() -> Any:
            layer = operator.layer(row.depth) if isinstance(operator, Untied) else operator
            return layer.backup(self.model, self.scheme, row.duration, self.chunk)(v, row.t)

        if isinstance(operator, Untied):
            return built_now()
        if not is_traced(row):
            return self._backup(row.duration)(v, row.t)
        is_usual = self.all_usual or row.duration == self.duration
        return cond(is_usual, lambda: self._backup(self.duration)(v, row.t), built_now)

    def placed(self, tree: _Carry) -> _Carry:
        """Put `tree` where the operator runs, on the host or on the device."""
        return jax.device_get(tree) if on_host(self.mesh) else jax.device_put(tree)

    def terminal(self, guess: Value | None = None, tick: Tick = no_tick) -> Value:
        """Return the sweep's starting V: g, or with an infinite horizon the fixed point."""
        if not self.mesh.is_stationary:
            return self.mesh.space.encode(self.model.terminal)

        def backup(v: Value) -> ByAction:
            tick()
            return self(self.placed(v)[None], self.mesh.time_grid.row(0))

        def greedy(v: Value) -> Greedy:
            decision = Decision.of(self.model, self.mesh, 0.0, backup(v))
            value = np.asarray(fetch(decision.value(self.mesh)))
            return Greedy(value, lambda w: decision.applied(self.mesh, backup(w)))

        if is_traced(self.mesh):
            return differentiable_root(lambda v: self.decided(backup(v), 0.0) - v, self.mesh)
        return self.placed(stationary_value(greedy, self.mesh, guess, tolerance=0.0))

    def decided(self, q: ByAction, t: Any) -> Value:
        """Compute V at time `t` from Q at that time."""
        return Decision.of(self.model, self.mesh, t, q).value(self.mesh)


def sweep(
    operator: Operator | Untied,
    model: Model,
    scheme: Scheme,
    guess: Value | None = None,
    tick: Tick = no_tick,
) -> Float[AnyArray, "rows *box actions"]:
    """Compute Q on the user's box at every time index, by backward induction.

    When traced for several devices, the first state axis may be padded to share it evenly.
    """
    backups = Backups(operator, model, scheme, is_alone=is_traced(scheme))

    def step(v: Value, row: Row) -> tuple[Value, AnyArray]:
        q = backups(v[None], row)
        kept = scheme.mesh.crop(q)
        kept = scheme.resources.layout.evened(kept, 0) if is_traced(kept) else floats(kept)
        return backups.decided(q, row.t), kept

    return backward(step, backups.terminal(guess), scheme.mesh.time_grid, tick)


@filter_jit
def iterate(
    operator: Operator | Untied, model: Model, scheme: Scheme, q: Whole, layer: Array | int = 0
) -> Whole:
    """Apply the Bellman operator B to `q` at every time index at once.

    An `Untied` operator uses the weights of `layer`, or of a row's own depth if that is smaller.
    """
    backups, mesh = Backups(operator, model, scheme), scheme.mesh
    g, rows = mesh.space.encode(model.terminal), mesh.time_grid.rows

    def step(inputs: tuple[Array, Array, Row]) -> Array:
        later, t, row = inputs
        v = backups.decided(later, t)
        v = v if mesh.is_stationary else jnp.where(row.depth == 0, g, v)
        return backups(v[None], row._replace(depth=jnp.minimum(row.depth, layer)))

    return jax.lax.map(step, (jnp.roll(q, -1, axis=0), jnp.roll(rows.t, -1), rows))


def zeros(mesh: Mesh) -> Whole:
    return jnp.zeros((mesh.time_grid.size, mesh.actions.size, *mesh.shape))

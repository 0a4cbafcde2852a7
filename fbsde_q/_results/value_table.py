"""V at the nodes of a finite-difference grid, and the queries that it answers at any point."""

import dataclasses
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from .._arrays import (
    AnyArray,
    Record,
    add_up,
    along,
    concatenate,
    floats,
    is_traced,
    moveaxis,
    rounding,
    stack,
)
from .._batching import map_columns, map_rows
from .._bellman.decision import Choice, at_horizon, stopping_payoff
from .._bellman.scheme import Mesh
from .._hjb.geometry import Quotients, correlated
from .._hjb.hamiltonian import Site
from .._hjb.maximise import Search
from .._hjb.system import giving_up
from .._hjb.time_stepping import FiniteDifferences, tabulated
from .._problem.choices import Choices
from .._problem.model import Model
from .._sde.paths import Policy
from .._spaces.axis import Axis
from .derivatives import derivative, where_stopped
from .moves import intervened
from .queries import Points

_SEARCH_BATCH = 2**9
_NEAR = 0.9


class ValueTable(Record):
    """V, interpolated cubically in each state and linearly in time.

    Under continuous control Q equals V, so the table has no axis for the actions.
    """

    values: Float[AnyArray, "rows *box channels"]  # `table_rows` defines the channels.
    times: Float[AnyArray, " rows"]
    blocks: Int[AnyArray, ""]  # The number of blocks in the scan over actions.
    floor: Float[AnyArray, ""] | float  # A value near this stands for minus infinity.
    mesh: Mesh
    model: Model
    marks: int = eqx.field(static=True)  # The quadrature cells for each continuous law of marks.
    # What `values` lose when `jit` rounds them from float64 to float32. None if they lose nothing.
    remainders: Float[AnyArray, "rows *box"] | None = None
    candidates: Float[AnyArray, "blocks continuous tries"] | None = None  # For the scan.
    pieces: Float[AnyArray, "count 2 continuous"] | None = None

    @staticmethod
    def of(model: Model, mesh: Mesh, scheme: FiniteDifferences, values: AnyArray) -> "ValueTable":
        # The nodes must be as precise as the values, or a second derivative would be mostly noise.
        space = jax.tree.map(
            lambda x: x.astype(values.dtype), tabulated(model, mesh.grid).cropped()
        )
        mesh = dataclasses.replace(mesh, space=space)
        floor = giving_up(model, scheme.settings, mesh.is_stationary)
        remainders = None
        with np.errstate(invalid="ignore", over="ignore"):  # V may be infinite in float32.
            if (rounded := floats(values[..., 0])).dtype.itemsize < values.dtype.itemsize:
                remainders = floats(values[..., 0] - rounded)
        rest = scheme.settings.blocks, floor, mesh, model, scheme.marks, remainders
        return ValueTable(values, scheme.times, *rest, scheme.candidates, scheme.pieces)

    def value(self, at: Points) -> Float[AnyArray, "b 1"]:
        values = self._choice(at).value - self.gain
        if self.model.domain is not None or not isinstance(self.floor, float):
            at_once = Partial(_finished, self.model, self.floor)
            values = map_rows(
                at_once, floats(at.t), floats(self.mesh.space.wrapped(at.s)), floats(values)
            )
        return values[:, None]

    q = value

    @property
    def gain(self) -> Any:
        """Return the long-run average reward, which is stored as V at the box's lowest corner."""
        if not self.model.is_average:
            return 0
        # Adding 0 times a node makes the corner a tracer whenever the table is traced.
        corner = floats(self.mesh.states.low[None]) + 0 * self.mesh.axes[0].nodes[0]
        return self._going_on(Points.at(0, corner, corner))[0]

    def kinds(self, at: Points) -> Int[AnyArray, " b"]:
        """Return the index of the best intervention, or -1 where waiting is best."""
        flags = self._decoded(at, skips_last=True)[:, -len(self.model.interventions) :]
        return (flags.sum(axis=1) > 0.5) * (1 + flags.argmax(axis=1)) - 1

    def intervene(self, at: Points) -> Float[AnyArray, "b n"]:
        return self._intervened(at)[:, :-1]

    def at_destinations(self, t: Array, s: Float[Array, "n *b"]) -> Float[Array, "*b"]:
        """Evaluate V at the destinations of jumps, or the exit value where a jump exits."""
        t, rows = jnp.broadcast_to(t, s.shape[1:]).ravel(), s.reshape(len(s), -1).T
        going_on = jnp.asarray(self._going_on(Points(t, rows, rows)))
        return jax.vmap(_unless_ended, (None, 0, 0, 0))(self.model, t, rows, going_on).reshape(
            s.shape[1:]
        )

    def stop(self, at: Points) -> Bool[AnyArray, "b 1"]:
        if self.model.stopping is None:
            return (0 * at.t > 0)[:, None]
        return ((self._decoded(at, skips_last=True)[:, 1] > 0.5) & (at.t < self._horizon))[:, None]

    def policy(self, at: Points) -> Float[AnyArray, "b m"]:
        """Maximise the Hamiltonian over the actions, with the interpolated V's derivatives."""
        choices = Choices.of(self.mesh.choices).including(self.candidates, self.pieces)
        if choices.is_single:
            return self.mesh.actions.nodes + 0 * at.s[:, :1]
        n, s = at.s.shape[1], self.mesh.states._snapped(self.mesh.space.wrapped(at.s))
        orders = [
            (),
            *((i,) for i in range(n)),
            *((i, i) for i in range(n)),
            *correlated(self.model),
        ]
        local = stack([self._decoded(at, axes, skips_last=True)[:, 0] for axes in orders])
        # Each shape of table costs a compilation, so the table is passed only if jumps need it.
        table = self if any(x.reads_action for x in self.model.jumps) else None
        best = Partial(_best_actions, self.model.thinned(self.marks), choices, self.blocks, table)
        return map_columns(best, floats(at.t), floats(s.T), floats(local), batch=_SEARCH_BATCH).T

    def gradient(self, at: Points) -> Float[AnyArray, "b n"]:
        slopes = stack([self._going_on(at, (i,)) for i in range(at.s.shape[1])], axis=1)
        return where_stopped(self, at, slopes, order=1)

    def hessian(self, at: Points) -> Float[AnyArray, "b n*n"]:
        pairs = itertools.product(range(at.s.shape[1]), repeat=2)
        return where_stopped(
            self, at, stack([self._going_on(at, x) for x in pairs], axis=1), order=2
        )

    def z(self, at: Points) -> Float[AnyArray, "b d"]:
        return self.z_under_action(at._replace(a=self.policy(at))) * ~self.stop(at)

    def z_under_action(self, at: Points) -> Float[AnyArray, "b d"]:
        sigma = map_rows(
            self.model.diffusion, floats(at.t), floats(self.mesh.space.wrapped(at.s)), at.a
        )
        return add_up(
            stack([self._going_on(at, (i,))[:, None] * sigma[:, i] for i in range(at.s.shape[1])])
        )

    def rule(self) -> Policy:
        """Build the policy that simulated paths follow. The table must be on the host."""

        def decide(t: float, s: AnyArray) -> tuple[Any, Any]:
            at = Points.at(t, s, s)
            return self.policy(at), self.stop(at)[:, 0]

        def intervene(t: float, s: AnyArray) -> Any:
            return self._intervened(Points.at(t, s, s))

        def z(t: float, s: AnyArray, a: AnyArray) -> Any:
            return self.z_under_action(Points.at(t, s, a))

        return Policy(decide, z, intervene if self.model.interventions else None)

    def _intervened(self, at: Points) -> Float[AnyArray, "b n+1"]:
        t, s = floats(at.t), floats(at.s)
        moves = concatenate([s, 0 * s[:, :1]], axis=1)
        if not self.model.interventions:
            return moves
        if is_traced(self, at):
            return intervened(self, t, s.T).T
        acts = self.kinds(at) >= 0
        moves[acts] = map_columns(
            Partial(intervened, self), t[acts], s[acts].T, batch=_SEARCH_BATCH
        ).T
        return moves

    @property
    def _horizon(self) -> Any:
        return self.times[-1] if len(self.times) > 1 else math.inf

    def _choice(self, at: Points) -> Choice:
        going_on, s = self._going_on(at), floats(self.mesh.space.wrapped(at.s))
        choice = Choice(going_on, at.a.T, stopping_payoff(self.model, floats(at.t), s))
        return at_horizon(self.model, choice, floats(at.t) >= self._horizon, going_on)

    def _stencil(self, t: AnyArray) -> tuple[AnyArray, AnyArray]:
        if len(self.times) == 1:
            return (0 * t[:, None] > 0).astype(int), 1 + 0 * t[:, None]
        first, weights = Axis(self.times, None, 1).locate(floats(t))
        return first[:, None] + np.arange(2), stack(weights, axis=1)

    def _decoded(
        self, at: Points, axes: tuple[int, ...] = (), skips_last: bool = False
    ) -> AnyArray:
        """Interpolate the channels, or a derivative along `axes`, in which only channel 0 counts.

        If `skips_last`, the last row before T stands in for the row at T. Otherwise the row at T is
        left out, for `_going_on` to add.
        """
        (rows, weights), last = self._stencil(at.t), len(self.times) - 1
        read = rows.clip(max=max(last - skips_last, 0))
        if axes and self.remainders is not None and self.remainders.dtype == self.values.dtype:
            decoded = self._compensated(read, at.s, axes)[..., None]
        else:
            decoded = self.mesh.grid.derivative(self.values, read, at.s, axes)
        weights = weights if skips_last or not last else weights * (rows < last)
        return add_up(moveaxis(weights[..., None] * decoded, 1, 0))

    def _compensated(self, rows: AnyArray, s: AnyArray, axes: tuple[int, ...]) -> AnyArray:
        """Differentiate V along `axes` from rounded values and their remainders, as (b, rows).

        On cells of width h, rounding V would add about eps V / h^2 to a second derivative. The
        weights of a derivative sum to 0, so they are applied to differences of nearby values,
        which are exact and small enough to take the remainders back.
        """
        assert self.remainders is not None
        n, index, weight = s.shape[1], [], floats(1)
        for i, axis in enumerate(self.mesh.axes):
            first, weights = axis.derivative(s[:, i, None], axes.count(i))
            steps = along(np.arange(len(weights)), i, n + 2)
            index.append((first + steps - axis.ghosts[0]) % axis.size)
            weight = weight * stack(weights).reshape(*steps.shape[:n], *first.shape)
        high, low = self.values[rows, *index, 0], self.remainders[rows, *index]
        terms = weight * ((high - high[(0,) * n]) + low)
        return add_up(terms.reshape(-1, *rows.shape))

    def _going_on(self, at: Points, axes: tuple[int, ...] = ()) -> AnyArray:
        """Interpolate V, or its derivative along `axes`.

        At T the terminal payoff itself replaces the table, since a cubic would smooth its kinks.
        """
        (rows, weights), decoded = self._stencil(at.t), self._decoded(at, axes)[:, 0]
        final = weights[:, -1] * (rows[:, -1] == len(self.times) - 1)
        if len(self.times) == 1 or not (is_traced(final) or final.any()):
            return decoded
        s = floats(self.mesh.space.wrapped(at.s))
        return decoded + final * map_rows(derivative(self.model.terminal, len(axes)), s)[:, *axes]


def _finished(model: Model, floor: Array, t: Array, s: Array, v: Array) -> Array:
    v = jnp.where(v < _NEAR * floor, -jnp.inf, v)
    return v if model.domain is None else _unless_ended(model, t, s, v)


def _unless_ended(model: Model, t: Array, s: Array, going_on: Array) -> Array:
    ends, paid = model.exit_at(t, s)
    return jnp.where(ends, paid, going_on)


def _best_actions(
    model: Model,
    choices: Choices,
    blocks: Array,
    table: ValueTable | None,
    t: Array,
    s: Array,
    local: Array,
) -> Array:
    """Maximise H at each point. `local` stacks V and its first, second and mixed derivatives."""
    model, table, t, s, local = jax.lax.stop_gradient((model, table, t, s, local))
    n, site, value = len(s), Site(model, t, s), local[0]
    mixed = {pair: (x, x) for pair, x in zip(correlated(model), local[1 + 2 * n :], strict=True)}
    quotients = Quotients(
        dict(enumerate(local[1 : 1 + n])), dict(enumerate(local[1 + n : 1 + 2 * n])), mixed
    )
    # A constant discount's term would only add rounding error.
    value = value if model.varying_discount else 0 * value
    is_feasible = None if model.feasible is None else site.is_feasible

    def objective(a: Array) -> Array:
        """Return H plus its rounding error, which is an upper bound on H.

        Where a singular control acts, all rates tie except for rounding. The bound then picks the
        rate with the largest absolute reward.
        """
        generator = site.generator(a)
        doubt = 4 * rounding() * jnp.nan_to_num(abs(generator.reward), posinf=0)
        total = generator(value, quotients) + doubt
        for rate, to, reward in (site.at(x, a) for x in model.jumps if x.reads_action):
            assert table is not None
            gains = reward + table.at_destinations(t, to.swapaxes(0, 1)) - local[0]
            total += add_up(jnp.where(rate > 0, rate * gains, 0))
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    search = Search(choices, objective, is_feasible, t.shape, rounding())
    return search(
        search.start(), 2 * blocks, search.anchor(), lambda h: 4 * rounding() * abs(h)
    ).actions

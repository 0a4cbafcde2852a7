"""The value-iteration targets of many members, in batches on the device."""

import dataclasses
import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import ndimage

from .._arrays import AnyArray, along, floats
from .._bellman.cost import Cost
from .._bellman.splitting import Splitting
from .._bellman.sweep import sweep
from .._compiling import filter_jit
from .._devices import Layout, fetch
from .._error.scope import Scope
from .._hjb.estimate import asked_nodes
from .._hjb.time_stepping import differences_of, differentiable_solve, tabulated
from .._limits import Limits, Tick
from .._plan import Plan, scheme_of
from .._platform import platform
from .._problem.parametric import ParametricModel
from .._spaces.grid import TensorGrid
from .._threads import map_in_threads
from .tables import covered_rows

# The grid nodes in one batch. On a CPU a larger batch would overflow the cache, and wait longer for
# its slowest member.
_HOST_NODES, _ACCELERATOR_NODES = 2**13, 2**22
_LARGEST_BATCH = 64
_BYTES_A_NODE = 1200  # The working memory per node of one finite-difference step.


@dataclasses.dataclass(frozen=True)
class MemberTargets:
    """The solver of members on the shared plan, whose results are the training targets.

    A member's targets are one flat vector. It holds the table at the covered times, followed by the
    coarser plan's table if the value is extrapolated.
    """

    model: ParametricModel
    plan: Plan
    limits: Limits

    def __call__(self, p: Float[np.ndarray, "count d"], tick: Tick) -> np.ndarray:
        """Solve the members `p`, and return their targets with shape (count, entries).

        The targets are not finite for a member that has no solution on the plan.
        """
        vectors, layout = (
            np.empty((len(p), self.size), floats(0).dtype),
            self.limits.resources.layout,
        )
        given = jax.device_put((self.model, self.plan)), self._rows, layout

        def solved(members: np.ndarray) -> np.ndarray:
            # A last batch is filled with copies, so that it has the compiled shape.
            batches = np.resize(members, (-(-len(members) // self._batch), self._batch, p.shape[1]))
            each = map_in_threads(lambda x: fetch(_targets(*given, x)), batches)
            return np.concatenate(each)[: len(members)]

        for start in range(0, len(p), size := self._batch * self._threads):
            members = floats(p[start : start + size])
            stage = ("targets", self.plan, members), functools.partial(solved, members)
            vectors[start : start + size] = self.limits.checkpointed(*stage)
            tick(len(members))
        return vectors

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        actions = 1 if self.plan._differences else self.plan._mesh.actions.size
        return [(len(x), *self._grid.kept_shape, actions) for x in self._rows]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def work(self) -> int:
        """The number of node updates in solving one member."""
        return self._nodes * len(self.plan.times)

    @property
    def bytes(self) -> float:
        """The memory needed to solve one member."""
        if self.plan._differences is None:
            return Cost.of(self.model.template, scheme_of(self.plan)).pass_memory
        return self._nodes * (_BYTES_A_NODE + 8 * len(self.plan.times))

    def tables(self, vectors: Float[np.ndarray, "k entries"]) -> tuple[np.ndarray, ...]:
        """Reshape flat vectors into the tables of a trunk, with k varying fastest."""
        parts = np.split(vectors.T, np.cumsum([math.prod(x) for x in self.shapes])[:-1])
        return tuple(x.reshape(*y[:-1], -1) for x, y in zip(parts, self.shapes, strict=True))

    def counted(self, scope: Scope) -> Bool[np.ndarray, " entries"]:
        """Mark the entries on which a query within `scope` depends."""
        grid, n = self.plan._mesh.grid, len(self.plan.shape)
        asked = asked_nodes(scope, grid, self.model.template.is_average)
        near = math.prod(along(np.convolve(x, [1, 1, 1])[1:-1], i, n) for i, x in enumerate(asked))
        return self._entries(np.asarray(near) > 0)

    def unread(self, p: Float[np.ndarray, " d"]) -> Bool[np.ndarray, " entries"]:
        """Mark the entries too far outside the member's domain for any stencil inside to use."""
        grid, domain = jax.device_get(self.plan._mesh.grid), self.model.at(floats(p)).domain
        assert domain is not None
        sizes = [1 if x.is_discrete else 5 for x in grid.axes]
        modes = ["nearest" if x.period is None else "wrap" for x in grid.axes]
        return ~self._entries(ndimage.maximum_filter(grid.encode(domain) > 0, sizes, mode=modes))

    def _entries(self, nodes: Bool[np.ndarray, "*grid"]) -> Bool[np.ndarray, " entries"]:
        kept = self._grid.kept(nodes[..., None])
        return np.concatenate([np.broadcast_to(kept, x).ravel() for x in self.shapes])

    @property
    def _grid(self) -> TensorGrid:
        grid = self.plan._mesh.grid
        return tabulated(self.model.template, grid) if self.plan._differences else grid

    @functools.cached_property
    def _rows(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(np.flatnonzero(covered_rows(x)).tolist()) for x in self.plan._parts)

    @property
    def _nodes(self) -> int:
        return math.prod(self.plan.shape) if self.plan._differences else self.plan.size

    @property
    def _threads(self) -> int:
        """The number of batches to run at once, since a CPU cannot parallelise one small member."""
        resources = self.limits.resources
        if platform() != "cpu" or resources.layout.mesh is not None:
            return 1
        fits = resources.max_memory / 2 / self.bytes / self._batch
        return int(np.clip(fits, 1, os.cpu_count() or 1))

    @functools.cached_property
    def _batch(self) -> int:
        resources = self.limits.resources
        nodes = _HOST_NODES if platform() == "cpu" else _ACCELERATOR_NODES
        fits = resources.max_memory / 4 / resources.layout.count / self.bytes
        return resources.layout.count * int(
            np.clip(min(nodes / self._nodes, fits), 1, _LARGEST_BATCH)
        )


@filter_jit
def _targets(
    solved: tuple[ParametricModel, Plan],
    rows: tuple[tuple[int, ...], ...],
    layout: Layout,
    members: Float[AnyArray, "batch d"],
) -> Float[AnyArray, "batch entries"]:
    def one(p: AnyArray) -> Array:
        model, plan = solved[0].at(p), solved[1]
        tables: list[AnyArray]
        if differences := differences_of(plan):
            tables = [differentiable_solve(model, plan._mesh, differences)[..., :1]]
        else:
            tables = [sweep(Splitting(), model, scheme_of(x)) for x in plan._parts]
        return jnp.concatenate([x[np.array(k)].ravel() for x, k in zip(tables, rows, strict=True)])

    def each(members: AnyArray) -> Array:
        # Under vmap a conditional takes both its branches.
        return jax.vmap(one)(members) if len(members) > 1 else one(members[0])[None]

    return layout.share_out(each, members, 0)

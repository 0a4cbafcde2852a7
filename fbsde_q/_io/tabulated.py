"""An interpolation table for a function that no `Program` can hold, such as a callback."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .._batching import map_rows
from .._bellman.scheme import Mesh
from .._problem.sets import Box
from .._problem.structure import ACTION, TIME, dependence, state_bit, union
from .._problem.tracing import Traced
from .._spaces.axis import Axis
from .._spaces.grid import TensorGrid

_SIZES = 2**9, 2**12, 2**15, 2**18  # The numbers of nodes to try, in turn.
_TESTS = 2**13
_OF_ITS_SIZE = 1e-4


class Tabulated(Record):
    """A piecewise cubic interpolant in the entries of (t, s, a) on which the function depends."""

    entries: tuple[int, ...] = eqx.field(static=True)
    grid: TensorGrid
    values: Float[AnyArray, "1 *grid outputs"]
    shape: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def of(
        function: Traced, arguments: str, mesh: Mesh, tolerance: float | None
    ) -> "Tabulated | None":
        """Return the smallest table that is within `tolerance` at random test points, or None.

        `arguments` holds the letters of "tsa" that the function takes. The default tolerance is
        `_OF_ITS_SIZE` times the function's largest magnitude.
        """
        if "a" in arguments and not mesh.choices._is_bounded:
            return None
        states, choices, rng = mesh.states, mesh.choices, np.random.default_rng(0)
        horizon = 1 if mesh.is_stationary else mesh.time_grid.decisions.horizon
        sets = {"t": Box(0, horizon), "s": states, "a": choices}
        bits = {"t": [TIME], "s": map(state_bit, range(states.dim)), "a": [ACTION] * choices.dim}
        tests = floats(np.hstack([sets[x]._draw(rng, _TESTS, on_faces=0.02) for x in arguments]))
        low, high = tests.min(axis=0), tests.max(axis=0)
        mask = union(dependence(function, states.dim))
        is_read = [mask & bit > 0 for x in arguments for bit in bits[x]] & (low < high)
        entries = tuple(np.flatnonzero(is_read).tolist()) or (0,)
        flat = Partial(_of_one_vector, function)
        wanted = map_rows(flat, tests)
        for size in (x for x in _SIZES if x >= 4 ** len(entries)):
            count = math.ceil(size ** (1 / len(entries)))
            lines = np.linspace(low, high, count).T
            axes = tuple(Axis.between(lines[i], False, 3) for i in entries)
            grid = TensorGrid(axes, ((0, count - 1),) * len(axes))
            points = np.tile(tests[0], (count ** len(axes), 1))
            points[:, entries] = grid.points
            values = map_rows(flat, points).reshape(1, *grid.shape, -1)
            decoded = grid.decode(values, np.zeros((_TESTS, 1), int), tests[:, entries])
            allowed = tolerance or _OF_ITS_SIZE * abs(wanted).max()
            if abs(decoded.reshape(wanted.shape) - wanted).max() <= allowed:
                return Tabulated(entries, grid, values, wanted.shape[1:])
        return None

    def __call__(self, *point: Array) -> Array:
        x = jnp.hstack(point)[None, np.array(self.entries)]
        decoded = self.grid.decode(jnp.asarray(self.values), np.zeros((1, 1), int), x)
        return jnp.reshape(decoded, self.shape)


def _of_one_vector(function: Traced, x: Array) -> Array:
    parts = jnp.split(x, np.cumsum([math.prod(y.shape) for y in function.inputs])[:-1])
    return function(
        *(part.reshape(y.shape) for part, y in zip(parts, function.inputs, strict=True))
    )

"""A `Gather` within a sweep that the host drives."""

import functools
import itertools
import math

import jax
import numpy as np
from scipy import sparse

from .._compiling import jit
from .expectation import Gather
from .feet import Held

# Below this many loads, a loop over the quadrature nodes costs more than its work.
_SMALL = 2**16
# Above this many, a few calls repay a compilation. So many in all have taken as long as one.
_LARGE, _BUSY = 2**22, 2**25

_compiled = jit(Gather.__call__)


class HostGather:
    """It runs in NumPy until it has proved large or busy, and is compiled from then on."""

    def __init__(self, gather: Gather) -> None:
        starts = max((math.prod(x.shape[:2]) for x, _ in gather.located.values()), default=0)
        self.loads = (
            starts
            * math.prod(axis.size for axis in gather.axes)
            * 4 ** sum(not gather.axes[i].is_discrete for i in gather.located)
        )
        self.gather, self.calls = gather, 0

    @functools.cached_property
    def _on_device(self) -> Gather:
        return jax.device_put(self.gather)

    def __call__(self, u: Held) -> Held:
        gather, self.calls = self.gather, self.calls + 1
        if not gather.located:
            return u
        if self.loads > _LARGE or (self.loads > _SMALL and self.calls * self.loads > _BUSY):
            return np.asarray(_compiled(self._on_device, u))
        if u.size * len(gather.weights) < _SMALL:
            return gather.at_once(u)
        return functools.reduce(np.add, (gather.term(u, k) for k in range(len(gather.weights))))


class SparseGather:
    """As a sparse matrix for each action, for many feet on every axis, which share few nodes."""

    def __init__(self, gather: Gather) -> None:
        self.shape, corners = tuple(axis.size for axis in gather.axes), []
        for i, axis in enumerate(gather.axes):
            first, weights = gather.located[i]
            corners.append(
                [((first + j - axis.ghosts[0]) % axis.size, x) for j, x in enumerate(weights)]
            )
        size, self.matrices = math.prod(self.shape), []
        rows = np.tile(np.arange(size), len(gather.weights))
        for k in range(gather.weights.shape[1]):
            total = sparse.csr_array((size, size), dtype=gather.weights.dtype)
            for corner in itertools.product(*corners):
                columns = np.ravel_multi_index([index[:, k] for index, _ in corner], self.shape)
                entries = math.prod((x[:, k] for _, x in corner), start=gather.weights[:, k])
                total += sparse.csr_array((entries.ravel(), (rows, columns.ravel())), (size, size))
            self.matrices.append(total)

    def __call__(self, u: Held) -> Held:
        lead, size = u.shape[: -1 - len(self.shape)], math.prod(self.shape)
        lines = u.reshape(math.prod(lead), -1, size)
        if len(self.matrices) == 1:
            return (self.matrices[0] @ lines.reshape(-1, size).T).T.reshape(u.shape)
        found = [(x @ lines[:, k % lines.shape[1]].T).T for k, x in enumerate(self.matrices)]
        return np.stack(found, axis=1).reshape(*lead, -1, *self.shape)

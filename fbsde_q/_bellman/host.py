"""A `Gather` within a sweep that the host drives."""

import functools
import math

import jax
import numpy as np

from .._arrays import jit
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
            starts * math.prod(axis.size for axis in gather.axes) * 4 ** len(gather.located)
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
        if u.size * gather.weights.size < _SMALL:
            return gather.at_once(u)
        return functools.reduce(np.add, (gather.term(u, k) for k in range(len(gather.weights))))

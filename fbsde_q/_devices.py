"""The devices that a solve runs on, how they share its arrays, and its memory limit."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ._arrays import AnyArray
from ._platform import default_device, platform

_Tree = TypeVar("_Tree")
_NAME = "nodes"
_DEFAULT_HOST_MEMORY = 4 * 10**9


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: jax.sharding.Mesh | None = None  # None leaves the placement to JAX.
    # Whether to decode by matrix products where they fit. A TPU is slow at gathers.
    products: bool = False

    @staticmethod
    def of(devices: list[Any] | None = None) -> "Layout":
        if devices is None:
            return Layout(None, platform() == "tpu")
        mesh = jax.sharding.Mesh(np.array(devices), (_NAME,), axis_types=(AxisType.Auto,))
        return Layout(mesh, devices[0].platform == "tpu")

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def platform(self) -> str:
        return platform() if self.mesh is None else self.mesh.devices.flat[0].platform

    def as_default(self) -> AbstractContextManager[Any]:
        """Move unsharded work to this platform too, so that one precision holds for all of it."""
        if self.mesh is None or self.platform == platform():
            return nullcontext()
        return jax.default_device(self.mesh.local_devices[0])

    @property
    def replicated(self) -> NamedSharding | None:
        """The placement that gives each device a whole array."""
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def multiple(self) -> int:
        """A divisor of the nodes on the first state axis, the same for 1, 2 and 4 devices."""
        return math.lcm(4, self.count)

    def split(self, x: AnyArray, axis: int | None) -> AnyArray:
        """Divide `axis` between the devices or, for None, give each all of `x`."""
        if self.mesh is None or (axis is not None and x.shape[axis] < self.count):
            return x
        spec = PartitionSpec() if axis is None else _spec(axis % x.ndim)
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def dealt(self, rows: AnyArray) -> AnyArray:
        """Send `rows` from the host to the devices, in equal shares."""
        return (
            rows if self.mesh is None else jax.device_put(rows, NamedSharding(self.mesh, _spec(0)))
        )

    def evened(self, x: AnyArray, axis: int) -> AnyArray:
        """Split `x` along `axis`, repeating its last entry until the shares are equal."""
        extra = [(0, -size % self.count * (i == axis)) for i, size in enumerate(x.shape)]
        return x if self.mesh is None else self.split(jnp.pad(x, extra, "edge"), axis)

    def share_out(
        self, function: Callable[[AnyArray], AnyArray], rows: AnyArray, axis: int
    ) -> AnyArray:
        """Compute `function(rows)` with a share on each device. Its `axis` follows `rows`."""
        if self.mesh is None or len(rows) < self.count:
            return function(rows)
        shared = jax.shard_map(
            function, mesh=self.mesh, in_specs=_spec(0), out_specs=_spec(axis), check_vma=False
        )
        return jax.lax.slice_in_dim(shared(self.evened(rows, 0)), 0, len(rows), axis=axis)


@dataclasses.dataclass(frozen=True)
class Resources:
    """The bytes and the devices that a sweep may use."""

    max_memory: int
    layout: Layout


def default_memory() -> int:
    """Choose `max_memory`. Each accelerator holds every field, and the host holds the tables."""
    limit = (default_device().memory_stats() or {}).get("bytes_limit")
    return min(int(0.8 * limit), host_memory()) if limit else _DEFAULT_HOST_MEMORY


def host_memory() -> int:
    """Return half of the machine's memory, or the default if that is more."""
    if sys.platform == "win32":
        return _DEFAULT_HOST_MEMORY
    return max(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2, _DEFAULT_HOST_MEMORY)


def _spec(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, _NAME)


def fetch(tree: _Tree) -> _Tree:
    """Copy arrays to the host. If one is spread over several processes, each must call this."""

    def whole(x: Any) -> Any:
        is_spread = isinstance(x, jax.Array) and not x.is_fully_addressable
        return multihost_utils.process_allgather(x, tiled=True) if is_spread else x

    return jax.device_get(jax.tree.map(whole, tree))

"""The starting state and the number of paths, which a mesh-free plan has in place of nodes."""

import equinox as eqx

from .._arrays import AnyArray


class PathSample(eqx.Module):
    start: tuple[float, ...] = eqx.field(static=True)
    samples: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.samples,)

    @property
    def nodes(self) -> tuple[()]:
        return ()

    def wrapped(self, s: AnyArray) -> AnyArray:
        return s

    def __str__(self) -> str:
        return f"{self.samples} paths"

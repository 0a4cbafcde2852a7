"""The base class of the blocks, which are trained in rounds, with tied or untied weights."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from .._bellman.cost import Cost
from .._bellman.splitting import Untied
from .._limits import Failure, Tick
from .._problem.errors import flag
from .targets import Targets


class Block(eqx.Module):
    """An architecture for one layer of the network. It holds no weights."""

    tied: eqx.AbstractVar[bool | None]

    # The share of eps that the targets may use, which leaves the rest for the network.
    _targets_share: ClassVar[float] = 0.5

    def __check_init__(self) -> None:
        flag("tied", self.tied is None or self.tied)

    @abc.abstractmethod
    def _rounds(self, targets: Targets, rng: np.random.Generator) -> Iterator[Any]:
        """The weights after each round of training."""

    @abc.abstractmethod
    def _bytes(self, cost: Cost, layers: int) -> float:
        """About how much memory it takes to train so many sets of weights."""

    def _refusal(self, cost: Cost, depth: int, max_memory: int) -> Failure | None:
        """The failure to report if this block cannot be trained on a grid of that cost."""
        if reason := self._too_large(cost, depth, max_memory):
            return Failure(
                f"The grid of {cost} is too large for {type(self).__name__}: {reason}. Use "
                "KernelBlock() or method='grid', or raise eps."
            )
        return None

    def _too_large(self, cost: Cost, depth: int, max_memory: int) -> str | None:
        """Why a grid of that size is too large for this block, if it is."""
        needed = self._bytes(cost, 1 if self.tied else depth)
        if needed <= max_memory:
            return None
        return f"it needs about {needed / 1e9:.3g} GB, and max_memory is {max_memory / 1e9:.3g} GB"

    def _candidates(self, targets: Targets, rng: np.random.Generator, tick: Tick) -> Iterator[Any]:
        """If `tied` is None, tied weights get one round before untied ones take over."""
        if self.tied is None or self.tied:
            yield from itertools.islice(self._rounds(targets, rng), None if self.tied else 1)
        if not self.tied:
            depth = targets.scheme.mesh.time_grid.depth
            layers = (dataclasses.replace(targets, layer=k) for k in range(depth))
            runs = [_ticking(self._rounds(layer, rng), tick) for layer in layers]
            yield from map(Untied.of, zip(*runs, strict=False))


def _ticking(rounds: Iterator[Any], tick: Tick) -> Iterator[Any]:
    for weights in rounds:
        tick()
        yield weights

"""The index set of a dimension-adaptive sparse grid, and its candidates for refinement."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from .._problem.sets import Box
from .basis import Basis, Ellpack
from .hierarchy import Hierarchy, Part
from .line import BRANCHES
from .products import column_keys

# The number of one group of functions on each axis. The block is all products of those functions.
Block = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A downward-closed set of blocks, as in Smolyak's rule.

    With each block, the set contains that block's parent along every axis.
    """

    axes: Sequence[Hierarchy]
    box: Box
    name: str
    blocks: frozenset[Block] = frozenset()

    @staticmethod
    def first(axes: Sequence[Hierarchy], box: Box, name: str) -> "Selection":
        """Return the initial set: quadratics along each axis, and their products in pairs."""
        pairs = itertools.combinations(range(len(axes)), 2)
        extent = np.array([axis.unwarped(np.array(axis.extent)) for axis in axes]).T
        lines = Selection(axes, box, name).covering(extent)
        return lines.adding(tuple(int(i in pair) for i in range(len(axes))) for pair in pairs)

    @property
    def is_spectral(self) -> bool:
        return self.axes[0].degree is None

    def covering(self, extent: Float[np.ndarray, "2 n"]) -> "Selection":
        """Add the elements that span `extent`. This also sets the `extent` of each axis."""
        for axis, span in zip(self.axes, extent.T, strict=True):
            axis.extent = axis.warped(span)
        origin = (0,) * len(self.axes)
        return self.adding(_with(origin, i, k) for i, axis in self._each for k in axis.frame())

    def adding(self, blocks: Iterable[Block]) -> "Selection":
        return dataclasses.replace(self, blocks=self.blocks | self._closure(blocks))

    def candidates(self) -> list[Block]:
        """List the children of the blocks that are not in the set yet.

        If they are many, or the basis is spectral, only children whose parents are all in the set
        are listed.
        """
        known = [{k: x.children(k) for k in {b[i] for b in self.blocks}} for i, x in self._each]
        candidates = {
            _with(block, i, child)
            for block in self.blocks
            for i, group in enumerate(block)
            for child in known[i][group]
        } - self.blocks
        if len(candidates) > 3 * len(self.blocks) or self.is_spectral:
            candidates = {x for x in candidates if self.blocks.issuperset(self._parents(x))}
        return sorted(candidates)

    def supports(self, blocks: Sequence[Block]) -> Float[np.ndarray, "2 blocks n"]:
        spans = [x.unwarped(np.array([x.support(b[i]) for b in blocks])) for i, x in self._each]
        return np.stack([x.reshape(-1, 2).T for x in spans], axis=-1)

    def nodes(self, blocks: Sequence[Block]) -> tuple[Float[np.ndarray, "nodes n"], np.ndarray]:
        """Return the nodes of the `blocks`, and the index of the block that each belongs to."""
        index, owners = self._functions(blocks)
        places = (x.unwarped(np.array([f.node for f in x.functions])) for x in self.axes)
        return np.stack([x[k] for x, k in zip(places, index.T, strict=True)], axis=1), owners

    def count(self, blocks: Iterable[Block]) -> Int[np.ndarray, " blocks"]:
        """Count the nodes in each block."""
        columns = np.array(list(blocks), int).reshape(-1, len(self.axes)).T
        sizes = (np.array([len(group.functions) for group in x.groups]) for x in self.axes)
        return np.prod([x[k] for x, k in zip(sizes, columns, strict=True)], axis=0)

    def depth(self, block: Block) -> int:
        return sum(axis.groups[k].depth for axis, k in zip(self.axes, block, strict=True))

    def basis(self) -> Basis:
        """Tabulate the basis. Its hierarchisation is one sparse matrix per axis."""
        columns = self._functions(sorted(self.blocks))[0].T
        used, ranks = zip(*(np.unique(x, return_inverse=True) for x in columns), strict=True)
        parts = [axis.part(x.tolist()) for axis, x in zip(self.axes, used, strict=True)]
        index, size, n = np.stack(ranks, axis=1), len(ranks[0]), len(parts)
        children, hierarchise = np.full((size + 1, n, BRANCHES), size, np.int32), []
        for i, (part, own) in enumerate(zip(parts, ranks, strict=True)):
            width = max((abs(part.surpluses) > 1e-13).sum(axis=1))
            sources = np.argsort(-abs(part.surpluses), axis=1)[:, :width]
            ancestors = _along(index, i, np.vstack([part.parents[own], sources[own].T]))
            (young,) = np.nonzero(own)
            children[ancestors[0, young], i, part.branches[own[young]]] = young
            weights = np.take_along_axis(part.surpluses, sources, axis=1)[own].T * (
                ancestors[1:] >= 0
            )
            hierarchise.append(Ellpack(ancestors[1:].clip(0), weights))
        points = np.stack([x.nodes[k] for x, k in zip(parts, ranks, strict=True)], axis=1)
        lines, tables = tuple(x.line for x in parts), (children.ravel(), *_subspaces(parts, index))
        return Basis(lines, points, tuple(hierarchise), *tables, self.box, self.name)

    @property
    def _each(self) -> Iterator[tuple[int, Hierarchy]]:
        return enumerate(self.axes)

    def _parents(self, block: Block) -> Iterator[Block]:
        return (_with(block, i, self.axes[i].groups[k].parent) for i, k in enumerate(block) if k)

    def _closure(self, blocks: Iterable[Block]) -> set[Block]:
        closure: set[Block] = set()
        while blocks := set(blocks) - self.blocks - closure:
            closure |= blocks
            blocks = [parent for block in blocks for parent in self._parents(block)]
        return closure

    def _functions(self, blocks: Sequence[Block]) -> tuple[Int[np.ndarray, "nodes n"], np.ndarray]:
        index, owners = np.array(blocks, int).reshape(-1, len(self.axes)), np.arange(len(blocks))
        for i, axis in self._each:
            # The functions of a group are numbered consecutively.
            firsts, sizes = np.array([(x.functions[0], len(x.functions)) for x in axis.groups]).T
            counts = sizes[index[:, i]]
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            index, owners = index.repeat(counts, axis=0), owners.repeat(counts)
            index[:, i] = firsts[index[:, i]] + within
        return index, owners


def _with(block: Block, axis: int, entry: int) -> Block:
    return (*block[:axis], entry, *block[axis + 1 :])


def _along(index: np.ndarray, axis: int, wanted: Int[np.ndarray, "count nodes"]) -> np.ndarray:
    """Find the nodes that differ from each node only in having `wanted` on `axis`, or else -1."""
    line = np.unique(column_keys(np.delete(index.T, axis, 0)), return_inverse=True)[1]
    table = np.full((line.max() + 1, index[:, axis].max() + 1), -1, np.int32)
    table[line, index[:, axis]] = np.arange(len(index))
    return table[line, wanted]


def _subspaces(parts: list[Part], index: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Compute the `waves` and the `factors` of a `Basis`."""
    slots = np.stack([part.slots[k] for part, k in zip(parts, index.T, strict=True)], axis=1)
    above = [dict(zip(x.slots.tolist(), x.slots[x.parents].tolist(), strict=True)) for x in parts]
    firsts = np.cumsum([0, *map(len, above)])
    # The parent of a subspace is one step up along its last axis that is not constant.
    below: dict[Block, list[tuple[Block, int]]] = {}
    distinct = slots[np.unique(column_keys(slots.T), return_index=True)[1][1:]]
    lasts = len(parts) - 1 - (distinct[:, ::-1] > 0).argmax(axis=1)
    for space, i in zip(map(tuple, distinct.tolist()), lasts.tolist(), strict=True):
        parent = _with(space, i, above[i][space[i]])
        below.setdefault(parent, []).append((space, firsts[i] + space[i]))
    spaces, wave, waves = [], [(0,) * len(parts)], []
    while wave:
        spaces += wave
        children = [(k, *child) for k, space in enumerate(wave) for child in below.get(space, [])]
        waves.append(np.array([(k, slot) for k, _, slot in children], np.int32).T)
        wave = [space for _, space, _ in children]
    table = np.array(spaces)
    factors = np.sort(np.where(table > 0, firsts[:-1] + table, firsts[-1]), axis=1).T
    return tuple(waves[:-1]), factors[: (table > 0).sum(axis=1).max()].astype(np.int32)

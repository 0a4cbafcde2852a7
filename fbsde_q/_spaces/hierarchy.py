"""The hierarchical basis of one axis: a tree of functions that is built on demand.

Each function is 1 at its own node and 0 at the nodes of all earlier functions. The first three span
the quadratics, with nodes at the centre and the ends of the box. Beyond an open boundary, the
extended domain consists of ever wider elements, each of which starts with a linear ramp function.
Their functions vanish in the box, so errors far outside do not affect the interpolant inside. An
element is refined either locally, by piecewise polynomials, or as a whole, by doubling its
Chebyshev or Fourier nodes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._arrays import rounding
from . import host_basis
from .line import Line

# How much wider each element of the extended domain is than the one before.
_WIDENING = 1.5
_MOST_MODES = 512
_MOST_FUNCTIONS = 4096
_EVERYWHERE = (-math.inf, math.inf)

Span = tuple[float, float]


class Function(NamedTuple):
    node: float
    core: Span  # Outside the core, but within its support, the function follows its tangent.
    support: Span
    zeros: tuple[float, ...]  # The roots of its polynomial in the core, unless it has `modes`.
    modes: np.ndarray | None
    parent: int
    branch: int
    slot: int


@dataclasses.dataclass
class Group:
    """A set of functions that are added to a basis together."""

    functions: list[int]
    parent: int
    depth: int
    make_children: Callable[[int], list[int]]
    children: list[int] | None = None


class Part(NamedTuple):
    """A subset of the functions, tabulated. Each array has one entry per function."""

    line: Line
    nodes: np.ndarray
    slots: np.ndarray
    parents: np.ndarray
    branches: np.ndarray
    surpluses: np.ndarray  # The matrix from values at the nodes to coefficients.


class Hierarchy:
    def __init__(
        self, box: Span, bounds: Span, extent: Span, degree: int | None, wraps: bool, is_log: bool
    ) -> None:
        """Start the tree with the constant function. `degree` is None for a spectral basis.

        The process never leaves `bounds`, so all nodes lie there. `extent` is the extended domain.
        """
        self.degree, self.wraps, self.is_log = degree, wraps, is_log
        self.box, self.bounds, self.extent = map(self.warped, (box, bounds, extent))
        self.functions: list[Function] = []
        self.groups: list[Group] = []
        self.slots: dict[tuple[int, int], int] = {}
        root = self._function(sum(self.box) / 2, _EVERYWHERE, _EVERYWHERE, (), -1, 0)
        self._group([root], -1, self._faces)

    def warped(self, x: Span) -> Span:
        low, high = host_basis.logarithm(np.array(x)) if self.is_log else x
        return float(low), float(high)

    def unwarped(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y) if self.is_log else y

    def children(self, number: int) -> list[int]:
        """Return the child groups of a group whose supports meet the extended domain."""
        group, (low, high) = self.groups[number], self.extent
        if group.children is None:
            is_full = len(self.functions) > _MOST_FUNCTIONS
            group.children = [] if is_full else group.make_children(number)
        return [k for k in group.children if low < self.support(k)[1] and self.support(k)[0] < high]

    def support(self, number: int) -> Span:
        return self.functions[self.groups[number].functions[0]].support

    def frame(self) -> list[int]:
        """Return the coarsest groups that span the box and each element outside it."""
        members, layer = [0], self.children(0)
        while layer:
            members += layer
            layer = [k for x in layer if np.isinf(self.support(x)).any() for k in self.children(x)]
        return members

    def part(self, numbers: Collection[int]) -> Part:
        """Tabulate the functions with these increasing `numbers`, which include all ancestors."""
        used, place = [self.functions[k] for k in numbers], {k: i for i, k in enumerate(numbers)}
        places = [x for f in used for x in (*f.core, f.node if self.degree else f.core[0])]
        breaks = np.unique([x for x in places if math.isfinite(x)])
        size, slots = np.ptp(self.box), np.unique([f.slot for f in used], return_inverse=True)[1]
        origins, widths = np.append(breaks[0], breaks), np.hstack([size, np.diff(breaks), size])
        middles = np.append(breaks[0] - size, breaks + widths[1:] / 2)
        owners = np.full((len(origins), slots.max() + 1), -1)
        powers = np.zeros((max(2, *(1 + len(f.zeros) for f in used)), *owners.shape))
        for k, (f, slot) in enumerate(zip(used, slots, strict=True)):
            cells = slice(*np.searchsorted(middles, f.support))
            owners[cells, slot] = k
            if f.modes is None:
                pieces = _pieces(f, origins[cells], widths[cells], middles[cells])
                powers[: len(pieces), cells, slot] = pieces
        branches = np.array([f.branch for f in used], np.int32)
        tables = powers, branches[owners], *_modes(used, owners)
        line = Line(breaks, origins, widths, *tables, self.wraps, self.is_log)

        nodes = np.array([f.node for f in used])
        homes = np.searchsorted(breaks[:-1], nodes, "right")
        values = np.zeros((len(used), len(used) + 1))  # The last column takes the empty slots.
        by_slot = host_basis.slots(line, self.unwarped(nodes))[1]
        np.put_along_axis(values, owners[homes], by_slot.T, axis=1)
        surpluses = linalg.solve_triangular(values[:, :-1], np.eye(len(used)), lower=True)
        parents = np.array([place.get(f.parent, 0) for f in used])
        return Part(line, self.unwarped(nodes), slots, parents, branches, surpluses)

    def _faces(self, root: int) -> list[int]:
        (low, high), centre = self.box, sum(self.box) / 2
        ends = [(low, centre)] if self.wraps else [(low, high), (high, low)]
        modes = np.array([0.5, 0.5]) if self.wraps and self.degree is None else None
        made = [
            self._function(x, self.box, _EVERYWHERE, (centre, other), 0, k, k, modes)
            for k, (x, other) in enumerate(ends)
        ]

        def children(number: int) -> list[int]:
            functions = self._halves(number, made[-1:], self.box, (high, centre, low))
            for side in range(0 if self.wraps else 2):
                room = abs(self.extent[side] - self.box[side])
                width = np.clip(room / 4, (high - low) / 16, (high - low) / 4)
                functions += self._ramp(number, made[-1], side, self.box[side], width)
            return functions

        return [self._group(made, root, children)]

    def _ramp(self, group: int, parent: int, side: int, start: float, width: float) -> list[int]:
        """Add the next element outside the box, and return its group, if there is room for it.

        The element goes at most half way to a bound that the extended domain does not come near.
        """
        outward, room = 2 * side - 1, abs(self.bounds[side] - start)
        if room <= self._finest(start):
            return []
        is_met = abs(self.extent[side] - start) > 0.9 * room
        end = start + outward * min(width, room if is_met else room / 2)
        span, element = _sorted(start, outward * math.inf), _sorted(start, end)
        ramp = self._function(end, span, span, (start,), parent, 2 + side)

        def children(number: int) -> list[int]:
            bubble = self._bubble(number, ramp, 0, element, ())
            return [bubble, *self._ramp(number, ramp, side, end, _WIDENING * width)]

        return [self._group([ramp], group, children)]

    def _bubble(
        self, group: int, parent: int, branch: int, span: Span, earlier: tuple[float, ...]
    ) -> int:
        """Add the bubble function whose node is the middle of `span`, and return its group.

        Its polynomial vanishes at the ends of `span` and, as the degree allows, at the last of the
        `earlier` nodes.
        """
        node, beyond = sum(span) / 2, [x for x in earlier if x not in span]
        zeros = (*span, *beyond[::-1])[: self.degree or 2]
        made = self._function(node, span, span, zeros, parent, branch)
        known = (*(earlier or span), node)
        return self._group([made], group, lambda number: self._halves(number, [made], span, known))

    def _halves(
        self, group: int, parents: list[int], span: Span, earlier: tuple[float, ...]
    ) -> list[int]:
        """Refine `span`: add a function in each half, or double the number of spectral nodes."""
        (low, high), count = span, 4 * len(parents)
        if (high - low) / count <= self._finest(low) or count > _MOST_MODES:
            return []
        if self.degree is not None:
            halves = enumerate([(low, sum(span) / 2), (sum(span) / 2, high)])
            return [self._bubble(group, parents[0], k, half, earlier) for k, half in halves]
        shares, cardinals = _spectral(count, self.wraps)
        made = [
            self._function(low + x * (high - low), span, span, (), parents[k // 2], k % 2, k % 2, y)
            for k, (x, y) in enumerate(zip(shares, cardinals, strict=True))
        ]
        return [self._group(made, group, lambda number: self._halves(number, made, span, ()))]

    def _finest(self, y: float) -> float:
        return 128 * rounding() * max(abs(y), self.is_log, 1e-3 * (self.box[1] - self.box[0]))

    def _function(
        self,
        node: float,
        core: Span,
        support: Span,
        zeros: tuple[float, ...],
        parent: int,
        branch: int,
        layer: int = 0,
        modes: np.ndarray | None = None,
    ) -> int:
        """Add a function and return its number. Siblings that overlap have different layers."""
        key = self.functions[parent].slot if self.functions else -1, layer
        slot = self.slots.setdefault(key, len(self.slots))
        self.functions.append(Function(node, core, support, zeros, modes, parent, branch, slot))
        return len(self.functions) - 1

    def _group(self, functions: list[int], parent: int, make: Callable[[int], list[int]]) -> int:
        depth = self.groups[parent].depth + 1 if self.groups else 0
        self.groups.append(Group(functions, parent, depth, make))
        return len(self.groups) - 1


def _sorted(x: float, y: float) -> Span:
    return min(x, y), max(x, y)


def _pieces(
    f: Function, origins: np.ndarray, widths: np.ndarray, middles: np.ndarray
) -> np.ndarray:
    """Return the coefficients of `f` in each cell, in powers of (x - origin) / width."""
    anchors, coefficients = (
        origins.clip(*f.core),
        np.zeros((max(2, 1 + len(f.zeros)), len(origins))),
    )
    coefficients[0] = 1
    for zero in f.zeros:
        coefficients = (
            (anchors - zero) * coefficients + widths * np.roll(coefficients, 1, axis=0)
        ) / (f.node - zero)
    coefficients[0] += coefficients[1] * (origins - anchors) / widths
    coefficients[2:, middles != middles.clip(*f.core)] = 0
    return coefficients


def _modes(used: list[Function], owners: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    spectral = {k: f.modes for k, f in enumerate(used) if f.modes is not None}
    if not spectral:
        return None, None
    table = np.zeros((1 + len(spectral), max(map(len, spectral.values()))))
    rows = np.zeros(len(used) + 1, np.int32)
    for row, (k, modes) in enumerate(spectral.items(), 1):
        rows[k], table[row, : len(modes)] = row, modes
    return table, rows[owners]


@functools.cache
def _spectral(count: int, wraps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that are new at `count` cells, and their cardinal functions' modes."""
    even = np.arange(count + (not wraps)) / count
    shares = even if wraps else (1 - np.cos(np.pi * even)) / 2
    return shares[1::2], np.linalg.inv(host_basis.modes(shares, len(shares), wraps))[1::2]

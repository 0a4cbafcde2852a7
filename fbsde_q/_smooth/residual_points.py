"""Test points for the residual on a basis, and the greedy, dimension-adaptive refinement.

A block is a group of basis functions that are added together. A candidate is a block that could be
added next.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from .._error.truncation import Truncation
from .._spaces.selection import Block, Selection

# The most nodes of one candidate that are test points.
_MOST_OF_A_BLOCK = 12
# A round adds the candidates within this ratio of the best, and tries to grow by this fraction.
_BAND = 1 / 50
_LEAST_GROWTH = 0.25
# A block that varies along one more axis needs this many times the gain. Its residual includes the
# error of the simpler blocks, times the drift, and they are cheaper to refine. The penalty stops
# growing at three axes, or a true product of many factors would never be refined.
_AXIS_PENALTY, _MOST_PENALISED = 5, 3
# The factor on the chance of a place that no pilot path visited.
_UNSEEN = 0.03
# How many of the worst points may add blocks of their own, and how many bound the gains.
_TOP_FEW, _TOP_MANY = 16, 256
# A candidate's gain is at most this many times the largest residual in its support.
_MOST_GAIN = 4
# A neighbour whose surplus is this many times larger is taken to cause the residual.
_ROUGHER = 8


class TestPoints:
    """The nodes of the candidate blocks, and about `count` random points.

    Each point has the `chance` that the process reaches it from the worst start in the box, and the
    `earliest` time at which that can happen.
    """

    def __init__(self, selection: Selection, truncation: Truncation, count: int) -> None:
        self.selection, self.truncation, self.blocks = selection, truncation, selection.candidates()
        self.groups = np.array(self.blocks).T.copy()
        # New points each time, or the basis would come to fit just these.
        rng = np.random.default_rng([len(selection.blocks), count])
        nodes, owners = selection.nodes(self.blocks)
        order = np.lexsort([rng.random(len(owners)), owners])
        picked = order[np.arange(len(order)) - np.searchsorted(owners, owners) < _MOST_OF_A_BLOCK]
        self.owners, self.supports = owners[picked], selection.supports(self.blocks)
        self.spans = np.ascontiguousarray(self.supports.transpose(0, 2, 1))  # Faster by axis.
        points = np.vstack([nodes[picked], *self._random_points(rng, count // 6)])
        # A product of the chances on each axis would count corners that no path reaches. So past
        # the box, the states that pilot paths visited count, and others only beside one face.
        faces = (~np.isclose(points, points.clip(*truncation.box), rtol=1e-9, atol=0)).sum(axis=1)
        is_beside = (faces == 1) & (points == points.clip(*truncation.extent())).all(axis=1)
        chance = np.where(is_beside, self._unseen(points), faces == 0)
        visits = truncation.visits
        visits = np.zeros((0, 2 + len(points.T))) if visits is None else visits
        self.visits = visits[(visits[:, 2:] == visits[:, 2:].clip(*truncation.extent())).all(1)]
        own = np.column_stack([np.zeros(len(points)), chance, points])
        rows = np.vstack([own, rng.permutation(self.visits)[: count // 3]])
        self.earliest, self.chance, self.points = rows[:, 0], rows[:, 1], rows[:, 2:]

    def wanted(self, scores: Float[np.ndarray, " points"], excess: float) -> list[Block]:
        """Choose the blocks to add, so that the error falls by the factor `excess`."""
        own, count = np.zeros(len(self.blocks)), len(self.owners)
        np.maximum.at(own, self.owners, scores[:count])
        orders = np.array([np.count_nonzero(block) for block in self.blocks])
        # A wide block's surplus may lie where the process never goes, so test points cap its gain.
        seen, unseen = self._worst_in_supports(scores * self.chance)
        gains = own * self._importance()
        gains = gains.clip(np.minimum(own, seen), _MOST_GAIN * np.maximum(seen, unseen))
        gains /= _AXIS_PENALTY ** np.minimum(orders, _MOST_PENALISED)
        sizes, order = self.selection.count(self.blocks), np.argsort(-gains)
        growth = _LEAST_GROWTH * self.selection.count(self.selection.blocks).sum()
        bar = gains.max(initial=0) * max(_BAND, 0.5 / excess)
        is_early = sizes[order].cumsum() <= growth
        wanted = [*order[(gains[order] > bar) | (is_early & (gains[order] > bar / 8))]]
        # A candidate whose surplus is 0 by chance or by symmetry hides the blocks that refine it.
        weighted, depths = (scores * self.chance)[count:], [*map(self.selection.depth, self.blocks)]
        for k in count + np.argsort(-weighted)[:_TOP_FEW]:
            (over,) = np.nonzero(self._contain(self.points[k]))
            if scores[k] > 2 * own[over].sum() and weighted[k - count] > weighted.max() / 4:
                over = over[np.argsort(np.take(depths, over), kind="stable")]
                wanted += [*over[sizes[over].cumsum() - sizes[over] <= growth / 2]]
        causes = set(wanted) if self.selection.is_spectral else set()
        while causes:
            causes = {k for j in causes for k in self._neighbours(j) if own[k] > _ROUGHER * own[j]}
            wanted += causes
        return [self.blocks[k] for k in wanted]

    def _neighbours(self, k: int) -> np.ndarray:
        """Find the candidates that touch block `k` along one axis, and so may share its kink."""
        differs = self.groups != self.groups[:, k, None]
        (near,) = np.nonzero(differs.sum(axis=0) == 1)
        (low, high), own = self.supports[:, near], self.supports[:, k]
        touches = (low <= own[1]) & (own[0] <= high) & np.isfinite(low - high)
        return near[(differs[:, near].T & touches).any(axis=1)]

    def _random_points(self, rng: np.random.Generator, count: int) -> list[np.ndarray]:
        """Draw points in the box, on its boundary and corners, and where the basis is finest."""
        parts = [self.selection.box._draw(rng, count, share) for share in (0, 0.3, 0.8)]
        if self.blocks:
            spans = self.supports[:, rng.integers(len(self.blocks), size=count)]
            low, high = spans.clip(*self.truncation.box)
            parts.append(low + (high - low) * rng.random(low.shape))
        return parts

    def _importance(self) -> Float[np.ndarray, " blocks"]:
        """Estimate the chance that the process enters the support of each candidate."""
        importance = self._unseen(self.truncation.box.mean(axis=0).clip(*self.supports))
        for _, chance, *s in self.visits[:: 1 + len(self.visits) // 2048]:
            importance = np.maximum(importance, chance * self._contain(np.array(s)))
        low, high = self.truncation.box
        meets_box = ((self.supports[0] < high) & (low < self.supports[1])).all(axis=1)
        return np.where(meets_box, 1, importance)

    def _unseen(self, points: Float[np.ndarray, "count n"]) -> Any:
        """Estimate the chance of reaching `points` that no pilot path visited."""
        return _UNSEEN * math.prod(self.truncation.importance(i, x) for i, x in enumerate(points.T))

    def _worst_in_supports(self, weighted: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the largest top residual in each candidate's support, and a bound on the rest."""
        largest, worst = np.zeros(len(self.blocks)), np.argsort(weighted)[-_TOP_MANY:]
        for k in worst:
            largest[self._contain(self.points[k])] = weighted[k]
        return largest, weighted[worst[0]]

    def _contain(self, s: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " blocks"]:
        return ((self.spans[0] <= s[:, None]) & (s[:, None] <= self.spans[1])).all(axis=0)

"""The points that a sweep on a basis watches, and the blocks that their residuals call for."""

import math

import numpy as np
from jaxtyping import Bool, Float

from .._spaces.selection import Block, Selection
from .truncation import Truncation

# The most nodes of one candidate that are watched.
_MOST_OF_A_BLOCK = 12
# A round adds the candidates within this ratio of the best; and at least this share more nodes.
_BAND = 1 / 50
_LEAST_GROWTH = 0.25
# A block that varies along one more axis must promise so many times as much. The error of the
# simpler blocks, times the drift, shows in its residual, and they are the cheaper to mend.
_PRICE_OF_AN_AXIS = 5
# What is left of the chance of a place that no pilot path was seen at.
_UNSEEN = 0.03
_SUSPECTS, _WITNESSES = 16, 256
# How many times more a candidate may promise than any point in its support shows.
_DOUBT = 4
# A neighbour whose surplus is so many times larger is taken for the cause.
_ROUGHER = 8


class TestPoints:
    """The nodes of the candidates, and about `count` probes.

    Attributes:
        chance: that the process gets to each, from the worst start in the box.
        earliest: the time from which it can be there.
    """

    def __init__(self, selection: Selection, truncation: Truncation, count: int) -> None:
        self.selection, self.truncation, self.blocks = selection, truncation, selection.candidates()
        # New probes each time, or the basis would come to fit just these.
        rng = np.random.default_rng([len(selection.blocks), count])
        nodes, owners = selection.nodes(self.blocks)
        order = np.lexsort([rng.random(len(owners)), owners])
        picked = order[np.arange(len(order)) - np.searchsorted(owners, owners) < _MOST_OF_A_BLOCK]
        self.owners, self.supports = owners[picked], selection.supports(self.blocks)
        points = np.vstack([nodes[picked], *self._probes(rng, count // 6)])
        # Outside the box, a product of chances by axis would count corners that no path gets to.
        is_in = np.isclose(points, points.clip(*truncation.box), rtol=1e-9, atol=0).all(axis=1)
        visits = (
            np.zeros((0, 2 + len(points.T))) if truncation.visits is None else truncation.visits
        )
        self.visits = visits[
            (visits[:, 2:] == visits[:, 2:].clip(*truncation.extent())).all(axis=1)
        ]
        own = np.column_stack([np.zeros(len(points)), is_in, points])
        rows = np.vstack([own, rng.permutation(self.visits)[: count // 3]])
        self.earliest, self.chance, self.points = rows[:, 0], rows[:, 1], rows[:, 2:]

    def wanted(self, scores: Float[np.ndarray, " points"], excess: float) -> list[Block]:
        """The blocks to add, so that the error falls by the factor `excess`."""
        own, count = np.zeros(len(self.blocks)), len(self.owners)
        np.maximum.at(own, self.owners, scores[:count])
        orders = np.array([np.count_nonzero(block) for block in self.blocks])
        # A wide block's surplus may be far from where the process goes. The points know better.
        seen, unseen = self._worst_in_supports(scores * self.chance)
        gains = own * self._importance()
        gains = gains.clip(np.minimum(own, seen), _DOUBT * np.maximum(seen, unseen))
        gains /= _PRICE_OF_AN_AXIS**orders
        sizes, order = self.selection.count(self.blocks), np.argsort(-gains)
        growth = _LEAST_GROWTH * self.selection.count(self.selection.blocks).sum()
        bar = gains.max(initial=0) * max(_BAND, 0.5 / excess)
        is_early = sizes[order].cumsum() <= growth
        found = [*order[(gains[order] > bar) | (is_early & (gains[order] > bar / 8))]]
        # A candidate whose surplus is 0 by chance or by symmetry hides those behind it.
        weighted, depths = (scores * self.chance)[count:], [*map(self.selection.depth, self.blocks)]
        for k in count + np.argsort(-weighted)[:_SUSPECTS]:
            (over,) = np.nonzero(self._hold(self.points[k]))
            if scores[k] > 2 * own[over].sum() and weighted[k - count] > weighted.max() / 4:
                over = over[np.argsort(np.take(depths, over), kind="stable")]
                found += [*over[sizes[over].cumsum() - sizes[over] <= growth / 2]]
        causes = set(found) if self.selection.is_spectral else set()
        while causes:
            causes = {k for j in causes for k in self._beside(j) if own[k] > _ROUGHER * own[j]}
            found += causes
        return [self.blocks[k] for k in found]

    def _beside(self, k: int) -> np.ndarray:
        """The candidates that touch it along one axis. A kink at the joint rings through both."""
        touches = (self.supports[0] <= self.supports[1, k]) & (
            self.supports[0, k] <= self.supports[1]
        )
        differs = np.array(self.blocks) != self.blocks[k]
        is_finite = np.isfinite(self.supports[0] - self.supports[1])
        return np.flatnonzero((differs.sum(1) == 1) & (differs & touches & is_finite).any(1))

    def _probes(self, rng: np.random.Generator, count: int) -> list[np.ndarray]:
        """In the box, on its faces and corners, and where the basis is finest."""
        parts = [self.selection.box._draw(rng, count, share) for share in (0, 0.3, 0.8)]
        if self.blocks:
            spans = self.supports[:, rng.integers(len(self.blocks), size=count)]
            low, high = spans.clip(*self.truncation.box)
            parts.append(low + (high - low) * rng.random(low.shape))
        return parts

    def _importance(self) -> Float[np.ndarray, " blocks"]:
        """The chance that the process gets into the support of each candidate."""
        nearest = self.truncation.box.mean(axis=0).clip(*self.supports)
        found = _UNSEEN * math.prod(
            self.truncation.importance(i, x) for i, x in enumerate(nearest.T)
        )
        for _, chance, *s in self.visits[:: 1 + len(self.visits) // 2048]:
            found = np.maximum(found, chance * self._hold(np.array(s)))
        low, high = self.truncation.box
        return np.where(
            ((self.supports[0] < high) & (low < self.supports[1])).all(axis=1), 1, found
        )

    def _worst_in_supports(self, weighted: np.ndarray) -> tuple[np.ndarray, float]:
        """For each candidate, among the worst points; and the most that any other point has."""
        found, worst = np.zeros(len(self.blocks)), np.argsort(weighted)[-_WITNESSES:]
        for k in worst:
            found[self._hold(self.points[k])] = weighted[k]
        return found, weighted[worst[0]]

    def _hold(self, s: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " blocks"]:
        return ((self.supports[0] <= s) & (s <= self.supports[1])).all(axis=1)

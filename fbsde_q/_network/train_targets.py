"""The training data of a sweep on tensor trains, and the measure of a network against it."""

from typing import Any

import numpy as np

from .._bellman.splitting import Splitting
from .._limits import Tick
from .._smooth.cross import NotFinite, RankTooHigh
from .._smooth.peaks import distance, largest
from .._smooth.train_sweep import TrainBackups, sweep
from .._spaces.train import Train, Trains, combination, packed
from .targets import AMPLITUDE, Sites, Targets

_HELD_OUT = 2


class TrainTargets(Targets):
    @property
    def space(self) -> Trains:
        assert isinstance(self.scheme.mesh.space, Trains)
        return self.scheme.mesh.space

    def later(self, row: int) -> np.ndarray:
        return self.iterates.values[row]

    def sites(self, rows: np.ndarray, rng: np.random.Generator) -> Sites:
        """Each coordinate is in the box or, about once a point, anywhere on its axis."""
        space, count = self.space, len(rows)
        anywhere = np.transpose(
            [np.interp(rng.uniform(0, len(x) - 1, count), range(len(x)), x) for x in space.nodes]
        )
        s = np.where(
            rng.random(anywhere.shape) < 1 / space.box.dim,
            anywhere,
            space.box._draw(rng, count, 0.2),
        )
        heights, slopes = np.zeros(count), np.zeros_like(s)
        for k in np.unique(rows):
            v, here = space.unpacked(self.later(k)), rows == k
            heights[here], slopes[here] = v.by_action(s[here])[0], v.gradient(s[here])
        return s, heights, slopes

    def inputs(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Trains, np.ndarray]:
        trains = [self.space.unpacked(self.later(k)) for k in rows]
        trains[::2] = [self._perturbed(v, rng) for v in trains[::2]]
        return self.space, packed(trains)

    def forward(self, block: Any, tick: Tick) -> tuple[np.ndarray, float]:
        covered, wanted = self.scheme.mesh.time_grid.covered, self.iterates.table
        guess = self.space.unpacked(self.iterates.terminal)
        try:
            table = sweep(TrainBackups(block, self.model, self.scheme, tick), guess).table
        except (RankTooHigh, NotFinite):
            return wanted, np.inf
        return table, distance(self.space, table[covered], wanted[covered])

    def _perturbed(self, v: Train, rng: np.random.Generator) -> Train:
        """Times a smooth function of each state, which keeps the ranks."""
        size, cores = AMPLITUDE / len(v.cores) ** 0.5, []
        for core in v.cores:
            wave = np.cos(2 * np.pi * (np.arange(len(core)) / len(core) + rng.random()))
            cores.append(core * (1 + rng.uniform(-size, size) * wave)[:, None, None])
        return v._replace(cores=cores)

    def by_row(
        self, block: Any, table: np.ndarray, rng: np.random.Generator, tick: Tick
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        """The defect and the error at each row, and the two errors on held-out inputs.

        Stages are compared at points, so that what the crosses cut off does not hide the block.
        """
        space, time_grid = self.space, self.scheme.mesh.time_grid
        exact, learned = (
            TrainBackups(x, self.model, self.scheme, tick) for x in (Splitting(), block)
        )
        count, measured = self.scheme.mesh.actions.size, []

        def defect(v: Train, k: int) -> tuple[float, Train]:
            step = learned.step(v, v, row := time_grid.row(k))
            other = step._replace(stages=exact.stages(row))
            return largest(
                lambda s, a: other.backed_up(s, a) - step.backed_up(s, a), space, count
            ), step.q

        tried, held_out = rng.permutation(time_grid.size)[:_HELD_OUT], []
        for k in reversed(range(time_grid.size)):
            own, q = defect(v := space.unpacked(self.later(k)), k)
            measured.append(
                (own, distance(space, table[k : k + 1], self.iterates.table[k : k + 1]))
            )
            if k in tried:
                own, wanted = defect(other := self._perturbed(v, rng), k)
                terms = (q, 1), (other, 1), (v, -1), (wanted, -1)
                held_out.append((own, largest(combination(terms), space, count)))
            tick()
        return *np.transpose(measured[::-1]), *np.max(held_out, axis=0).tolist()

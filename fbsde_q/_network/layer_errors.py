"""Measure a trained network against the Bellman operator, as Lemma 4.3 and Appendix C do."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from .._arrays import AnyArray
from .._bellman.scheme import Mesh
from .._bellman.splitting import Splitting
from .._bellman.sweep import backward, iterate, zeros
from .._bellman.time_grid import Row, TimeGrid
from .._devices import fetch
from .._limits import Tick
from .._semilagrangian.operators import HostBackups
from .._spaces.grid import TensorGrid
from .dqn import DQN
from .targets import Targets
from .train_targets import TrainTargets

_HELD_OUT = 8


@dataclasses.dataclass(frozen=True)
class LayerErrors:
    """Each figure is a sup norm. Only `defects` covers the padding, as the bound requires."""

    defects: np.ndarray  # By layer: the block against the operator, on the layer's own input.
    errors: np.ndarray  # By layer: its output against the exact iterate.
    held_out: float  # The block against the operator, on new inputs around the iterates.
    memorised: float  # The same, for a block that would answer as on the iterate itself.

    def bounds(self, contraction: float, mesh: Mesh) -> list[float]:
        """Appendix C's bound on each error: e_(l+1) <= contraction e_l + defect_l."""
        bounds = list(itertools.accumulate(self.defects, lambda e, x: contraction * e + x))
        if mesh.is_stationary:  # One layer stands for all of them.
            return [bounds[0] / (1 - contraction) if contraction < 1 else math.inf]
        return bounds


class _Trial(NamedTuple):
    learned: AnyArray
    exact: AnyArray
    memorised: AnyArray


def layer_errors(
    network: DQN,
    table: np.ndarray,
    learned: HostBackups | None,
    targets: Targets,
    rng: np.random.Generator,
    tick: Tick,
) -> LayerErrors:
    """`table` is the output of `network`. Unless that is dense, `learned` has its steps."""
    if isinstance(targets, TrainTargets):
        measured = targets.by_row(network._block, table, rng, tick)
        return LayerErrors(*_by_layer(measured[:2], targets.scheme.mesh.time_grid), *measured[2:])
    given = targets, rng, tick
    defects, errors, trials = _by_row(learned, *given) if learned else _whole(network, *given)
    mesh = targets.scheme.mesh
    held_out = [_in_box(mesh, mesh.crop(x.learned - x.exact)) for x in trials]
    memorised = [_in_box(mesh, mesh.crop(x.memorised - x.exact)) for x in trials]
    return LayerErrors(defects, errors, float(np.max(held_out)), float(np.max(memorised)))


def _by_row(
    learned: HostBackups, targets: Targets, rng: np.random.Generator, tick: Tick
) -> tuple[np.ndarray, np.ndarray, list[_Trial]]:
    """Measure each layer on the rows that it makes exact. No others reach the output."""
    model, scheme, time_grid = targets.model, targets.scheme, targets.scheme.mesh.time_grid
    exact, trials = HostBackups.of(Splitting(), model, scheme), []
    tried = rng.choice(time_grid.size, min(_HELD_OUT, time_grid.size), replace=False)

    def step(v: np.ndarray, row: Row) -> tuple[np.ndarray, tuple[float, float]]:
        changes = [0, *targets.perturbations(rng, 1)] if row.number in tried else [0]
        queued = [x.queued(v + change, row) for change in changes for x in (learned, exact)]
        q, wanted, *held_out = (result() for result in queued)
        if held_out:
            trials.append(_Trial(*held_out, wanted + changes[1]))  # type: ignore[call-arg]
        error = _in_box(scheme.mesh, scheme.mesh.crop(q) - targets.iterates.table[row.number])
        return learned.decided(q, row.t), (_sup(q - wanted), error)

    measured = backward(step, learned.terminal(targets.iterates.terminal), time_grid, tick)
    return *_by_layer(measured, time_grid), trials


def _by_layer(measured: Any, time_grid: TimeGrid) -> tuple[np.ndarray, np.ndarray]:
    """The defects and the errors, from those of each row."""
    defects, errors = np.zeros((2, time_grid.depth))
    for by_layer, by_row in zip((defects, errors), measured, strict=True):
        np.maximum.at(by_layer, time_grid.rows.depth, by_row)
    return defects, errors


def _whole(
    network: DQN, targets: Targets, rng: np.random.Generator, tick: Tick
) -> tuple[np.ndarray, np.ndarray, list[_Trial]]:
    model, scheme = targets.model, targets.scheme.on_one_device()
    depth = scheme.mesh.time_grid.depth

    def bellman(q: Array) -> Array:
        return iterate(Splitting(), model, scheme, q)

    (defects, errors), trials, exact = np.zeros((2, depth)), [], zeros(scheme.mesh)
    tried = rng.choice(depth, min(_HELD_OUT, depth), replace=False)
    for number, (q, output) in enumerate(itertools.pairwise(network._layers(model, scheme))):
        wanted, exact = bellman(q), bellman(exact)
        defects[number] = _sup(output - wanted)
        errors[number] = _sup(scheme.mesh.crop(output - exact))
        if number in tried:
            change = targets.whole_perturbations(rng, 1)[0]
            learned = network._layer(model, scheme, q + change, number)
            trials.append(_Trial(learned, bellman(q + change), wanted + change))
        tick()
    return defects, errors, trials


def _in_box(mesh: Mesh, kept: Any) -> float:
    return _sup(kept) if isinstance(mesh.space, TensorGrid) else mesh.space.largest(kept)


def _sup(x: AnyArray) -> float:
    return float(np.abs(fetch(x)).max())

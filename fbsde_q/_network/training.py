"""Train a block on the targets of value iteration, until its forward pass is near enough."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._adaptive.level import Sweep
from .._limits import Checkpointed, Failure, Limits, OutOfTime, Tick
from .._problem.model import Model
from .._semilagrangian.operators import HostBackups
from .._spaces.basis import Basis
from .._spaces.train import Trains
from .block import Block
from .dqn import DQN
from .layer_errors import LayerErrors, layer_errors
from .targets import BasisTargets, Targets
from .train_targets import TrainTargets


class Fit(NamedTuple):
    """A network, the Q of its forward pass, and the largest gap between that and the targets."""

    network: DQN
    table: Float[np.ndarray, "rows *box actions"]
    error: float
    steps: HostBackups | None = None  # Those of that pass, whose tables take long to fill.


class Training(NamedTuple):
    """The best fit, if time allowed one, and its layers' errors, if time allowed those too."""

    fit: Fit | None
    layers: LayerErrors | None
    failure: Failure | None


def targets_of(model: Model, sweep: Sweep, checkpointed: Checkpointed) -> Targets:
    """Return the training data that suit the space of a sweep."""
    kinds: dict[type, type[Targets]] = {Basis: BasisTargets, Trains: TrainTargets}
    return kinds.get(type(sweep.scheme.mesh.space), Targets)(model, *sweep, checkpointed)


def train(
    block: Block, targets: Targets, budget: float, rng: np.random.Generator, limits: Limits
) -> Training:
    """Train in rounds, until the forward pass is within `budget` of the targets in sup norm."""
    best, tick = None, limits.phase("training")
    try:
        for weights in block._candidates(targets, rng, tick):
            fit = _forward(DQN(weights), targets, tick)
            best = fit if best is None or fit.error < best.error else best
            if fit.error <= budget:
                break
    except OutOfTime as late:
        return Training(best and best._replace(steps=None), None, Failure(str(late)))
    assert best is not None
    tick = limits.phase("measuring", len(targets.iterates.values))
    failure = Failure(
        f"The network stays {best.error:.2g} from its targets, and may use {budget:.2g}. Try a "
        "wider block, tied=False, another key, or method='grid'."
    )
    try:
        layers = layer_errors(best.network, best.table, best.steps, targets, rng, tick)
    except OutOfTime:  # The fit's own error is known, and that is all that eps needs.
        layers = None
    return Training(best._replace(steps=None), layers, failure if best.error > budget else None)


def _forward(network: DQN, targets: Targets, tick: Tick) -> Fit:
    if isinstance(targets, TrainTargets):
        return Fit(network, *targets.forward(network._block, tick))
    mesh, (wanted, terminal, _) = targets.scheme.mesh, targets.iterates
    given = targets.model, targets.scheme
    steps = None if network._is_dense else HostBackups.of(network._block, *given, tick)
    table = np.ascontiguousarray(steps.table(terminal) if steps else network._table(*given))
    # In pieces, so that no third table is held.
    pieces = np.array_split(rows := np.flatnonzero(mesh.time_grid.covered), min(len(rows), 8))
    gap = np.max([mesh.space.largest(table[k] - wanted[k]) for k in pieces])
    return Fit(network, table, float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf)), steps)

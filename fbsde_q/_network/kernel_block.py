"""Define `KernelBlock`, and train it.

Each stage's network is initialised by a fit to diffrax's displacements: its skip connection by
least squares, which finds a Runge-Kutta rule, and in later rounds its hidden layers too. Then optax
trains the hidden layers of all stages together, on the Bellman targets of `backups`.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, floats
from .._bellman.cost import Cost
from .._bellman.splitting import Operator, Splitting, stage_length
from .._compiling import jit
from .._problem.errors import names_its_keywords, whole_number
from .._problem.model import Sparsity
from .._problem.sets import Box
from .._sde.flows import Flows, Start
from .._sde.quadrature import normal_rule
from .._spaces.perceptron import Perceptron
from .backups import bellman_residuals, sampled_shares, stage
from .block import Block
from .kernel import MOST_READS, Frame, Inputs, Kernel, move
from .targets import Sites, Targets

_POOL = 2**14
_BATCH = 2**11
_BELLMAN_STEPS = 150
# The L-BFGS steps of each round's fit. After a round, the pool's worst points join the batch.
_ROUNDS = (150, 300, 600, 1200)


class KernelBlock(Block):
    """An integral operator whose kernel is learned. Its size does not grow with the grid.

    Args:
        width: the width of the two hidden layers in the network of each stage.
        reads: at how many places along a flow it is shown the drift, noise and reward, from 0 to
            4. By default it tries 3, and then 4 if that misses eps.
        tied: whether all layers share their weights. None unties them if tied ones miss eps.
    """

    width: int = eqx.field(static=True)
    reads: int | None = eqx.field(static=True)
    tied: bool | None = eqx.field(static=True)
    _targets_share: ClassVar[float] = 0.9

    @names_its_keywords
    def __init__(
        self, *, width: int = 24, reads: int | None = None, tied: bool | None = True
    ) -> None:
        self.width, self.tied = whole_number("width", width, 1, 1024), tied
        self.reads = None if reads is None else whole_number("reads", reads, 0, MOST_READS)

    def _bytes(self, cost: Cost, layers: int) -> float:
        example = (len(cost.shape) + 4) * (len(cost.shape) + 1 + MOST_READS)
        return 4 * layers * len(cost.model.parts) * (_POOL * example + 2 * self.width**2)

    def _rounds(self, targets: Targets, rng: np.random.Generator) -> Iterator[Operator]:
        parts = targets.model.parts
        default = [(3, (0,)), (4, _ROUNDS)]
        attempts = default if self.reads is None else [(self.reads, _ROUNDS)]
        for reads, rounds in attempts:
            rows = rng.choice(targets.rows, _POOL)
            sites = targets.sites(rows, rng)
            pools = [_pool(targets, part, reads, rows, sites, rng) for part in parts]
            frames = tuple(map(_frame, pools))
            # Where the skip connection is exact, as for constant noise, nothing is left to learn.
            inexact = {
                x: frame for x, frame in zip(parts, frames, strict=True) if frame.scales.any()
            }
            shares = sampled_shares(targets, inexact, reads, rng) if inexact else ()
            pairs = zip(pools, frames, strict=True)
            runs = (_initialised(*pair, self.width, rounds, rng, targets) for pair in pairs)
            for fitted in zip(*runs, strict=True):
                mlps = dict(zip(parts, fitted, strict=True))
                if start := tuple(mlps[x] for x in inexact):
                    trained = targets.fitted(
                        bellman_residuals, start, shares, _BELLMAN_STEPS, is_brief=True
                    )
                    mlps.update(zip(inexact, trained, strict=True))
                yield Splitting(Kernel(tuple(mlps.values()), frames, parts))


class _Examples(NamedTuple):
    """Starts of one stage, diffrax's moves from them, and the slopes that weigh a move's error."""

    inputs: Inputs
    planes: Float[Array, "count planes n+1"]
    moves: Float[Array, "count n+1"]


def _initialised(
    pool: _Examples,
    frame: Frame,
    width: int,
    rounds: tuple[int, ...],
    rng: np.random.Generator,
    targets: Targets,
) -> Iterator[Perceptron]:
    """Fit a stage's perceptron to diffrax's displacements, and yield it after each round."""
    chosen = np.arange(_BATCH)
    mlp = Perceptron(frame.centre.size, width, width, frame.scales.size, rng=rng)
    for steps in rounds:
        if steps and frame.scales.any():
            batch = jax.tree.map(lambda x, rows=chosen: x[rows], pool)
            mlp = targets.fitted(_residuals, mlp, (batch, frame), steps)
        yield mlp
        errors = np.abs(jit(_residuals)(mlp, (pool, frame))).max(axis=1)
        chosen = np.append(chosen[_BATCH // 4 :], np.argsort(errors)[-_BATCH // 4 :])


def _frame(pool: _Examples) -> Frame:
    """Fit the skip connection by least squares, and scale the perceptron to what it leaves."""
    x, fields = pool.inputs.coordinates, pool.inputs.fields.astype(float)
    # The fields differ in size by powers of the step, which gradient descent could not bridge.
    design = np.einsum("cpe,cre->cpr", pool.planes, fields).reshape(pool.planes[..., 0].size, -1)
    wanted = np.einsum("cpe,ce->cp", pool.planes, pool.moves.astype(float)).ravel()
    skip = floats(np.linalg.lstsq(design, wanted, rcond=1e-7)[0])
    weights = np.abs(pool.planes).mean(axis=1, dtype=float) + 1e-300  # V may be flat.
    left, last = (
        np.average(np.abs(y), axis=0, weights=weights)
        for y in (pool.moves - skip @ fields, fields[:, -1:].sum(axis=1))
    )
    scales = np.stack([left / np.maximum(last, np.maximum(left, 1e-300)), left])
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
    return Frame(x.mean(axis=0), floats(spread), skip, floats(scales))


def _residuals(mlp: Perceptron, data: tuple[_Examples, Frame]) -> Array:
    """Return the error of each predicted move, as the change that it makes in each plane."""
    examples, frame = data
    moves = jax.vmap(move, (None, None, 0))(mlp, frame, examples.inputs)
    return (examples.planes * (moves - examples.moves)[:, None]).sum(axis=-1)


def _pool(
    targets: Targets,
    part: Sparsity,
    reads: int,
    step: np.ndarray,
    sites: Sites,
    rng: np.random.Generator,
) -> _Examples:
    """Draw examples between the nodes, each weighted by the chance that the process meets it."""
    scheme, time_grid = targets.scheme, targets.scheme.mesh.time_grid
    duration = time_grid.rows.duration[step]
    t = time_grid.rows.t[step] + duration * rng.random(_POOL)
    share, pieces = stage_length(targets.model, scheme.steps, part, 1.0)
    length, weight = duration * share / pieces, np.ones(_POOL)
    if part.column is None:
        t = np.minimum(t, time_grid.decisions.horizon - length)
    else:
        nodes, odds = normal_rule(scheme.steps.quadrature)
        k = rng.integers(len(nodes), size=_POOL)
        length, weight = nodes[k] * np.sqrt(length), np.sqrt(odds[k] / odds.max())

    s, heights, slopes = sites
    weight, a = weight * targets.weight(s), targets.actions(_POOL, rng)

    start = Start(floats(t), floats(scheme.mesh.states._snapped(s)), floats(a), floats(length))
    flows = Flows(targets.model, scheme.mesh.region)
    inputs, moves, _ = stage(flows, part, reads, start, 0 * start.t)
    planes = _planes(scheme.mesh.states, heights, slopes, rng)[..., : moves.shape[1]]
    planes = weight[:, None, None] * planes
    # Residuals are relative, so that the loss reaches its floor where rounding begins.
    planes /= math.sqrt(np.mean((planes * moves[:, None]) ** 2)) or 1
    return _Examples(inputs, floats(planes), moves)


def _planes(
    box: Box, heights: AnyArray, slopes: AnyArray, rng: np.random.Generator
) -> Float[np.ndarray, "count planes n+2"]:
    """Tilt the iterates' tangent planes at random, so that the fit serves other iterates too."""
    typical, widths, n = np.abs(slopes).mean(axis=0), box.high - box.low, box.dim
    # Along an axis that V ignores, another terminal reward may vary as much as V does elsewhere.
    typical = np.maximum(typical, ((typical * widths).max() or 1) / widths / 4)
    tilted = slopes[:, None] + typical * rng.normal(size=(_POOL, n + 1, n))
    # The reward counts as it is, and the integral of a varying discount rate times -V.
    integrals = np.stack([np.ones(_POOL), -heights], axis=1)[:, None].repeat(n + 1, axis=1)
    return np.concatenate([tilted, integrals], axis=-1)

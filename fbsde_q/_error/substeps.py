"""How many sub-steps a decision needs, and the error that doubling them shows.

At order p, an error is 1 / (1 - 2^-p) times its change under doubling (Richardson). Strang
splitting has order 2 only on functions that are smooth over the distance of one sub-step. A rough
payoff also blurs the change itself, as the two steps interpolate it in different cells.
"""

import math

import numpy as np

from .._arrays import rounding
from .._bellman.scheme import Scheme, Steps
from .._bellman.time_grid import TimeGrid
from .._problem.sampler import BATCH, Sampler

# For order 1, which leaves a margin for a smooth problem.
RICHARDSON = 2.0
# For order 1/2. The noise of half a sub-step smears a boundary, a step or a kink by sqrt(h).
_IF_ROUGH = 1 / (1 - 2**-0.5)
# The roundings of a function that its sixth difference may hold: 64 for its weights, times a few.
_ROUNDINGS = 256
# A Runge-Kutta step with this rate times length loses 1e-6 of the state, and decodes nothing.
_RATE_A_STEP = 0.16
_MOST_FLOW_STEPS = 16
# The most work of a quick sweep, and that of a sub-step's calls, in nodes.
_QUICK, _OF_THE_CALLS = 2e5, 1e3


def resolving_substeps(sampler: Sampler, step: float) -> int:
    """Count the sub-steps of a decision below which doubling them may change nothing.

    A stage holds at most two jumps, so more than one must be rare. And noise that outlasts the
    drift's relaxation spreads too far, so that both steps can wash out the same feature.
    """
    return max(1, math.ceil(step * max(sampler.jump_rate, sampler.relaxation_rate)))


def richardson_factor(sampler: Sampler, scheme: Scheme) -> float:
    """Return the factor from the change under twice the sub-steps to the error of the splitting."""
    length = scheme.mesh.time_grid.longest / scheme.steps.substeps
    return _IF_ROUGH if scheme.mesh.region.has_ends or _is_rough(sampler, length) else RICHARDSON


def _is_rough(sampler: Sampler, length: float) -> bool:
    """Tell whether a function's differences over a sub-step's moves grow with their order."""
    points, here, box = sampler.draw(BATCH), sampler.in_box, sampler.problem.states
    signs = np.random.default_rng(0).choice([-1, 1], here.diffusion.shape[1:])
    move = length * here.drift + math.sqrt(length) * (here.diffusion * signs).sum(axis=1)
    wraps = np.array(["periodic" in faces for faces in box.boundary])[:, None]
    low, width = box.low[:, None], (box.high - box.low)[:, None]

    def functions(moves: int) -> np.ndarray:
        moved, s = points.copy(), points[1 : 1 + box.dim] + moves * move
        moved[1 : 1 + box.dim] = np.where(wraps, low + (s - low) % width, s)
        return sampler(moved).rows.astype(float)

    values = np.stack([functions(k) for k in range(-3, 4)])
    values = np.where(np.isfinite(values).all(axis=0), values, 0)
    size, fourth, sixth = (abs(np.diff(values, k, axis=0)).max(axis=(0, 2)) for k in (0, 4, 6))
    return bool((sixth > fourth + _ROUNDINGS * rounding() * size).any())


def fewest_substeps(sampler: Sampler, step: float) -> int:
    """Count the sub-steps that keep Runge-Kutta stable, and the error of the splitting visible."""
    stable = math.ceil(sampler.stiffness * step / 2 / _MOST_FLOW_STEPS)
    return max(stable, resolving_substeps(sampler, step))


def steps_for(step_stiffness: float, substeps: int, quadrature: int) -> Steps:
    """Choose the Runge-Kutta steps. `step_stiffness` is the drift's fastest rate times delta."""
    flow_steps = int(
        np.clip(math.ceil(step_stiffness / substeps / _RATE_A_STEP), 1, _MOST_FLOW_STEPS)
    )
    return Steps(substeps, flow_steps, quadrature)


def is_a_quick_sweep(sampler: Sampler, time_grid: TimeGrid, nodes: int) -> bool:
    """Tell whether a first sweep over so many `nodes` takes about a second at most."""
    if time_grid.decisions.is_stationary:  # Policy iteration may take thousands of steps.
        return False
    substeps = time_grid.size * (1 + sampler.stiffness * time_grid.longest)
    return substeps * (_OF_THE_CALLS + nodes) < _QUICK

"""How many sub-steps a decision needs, and the error that doubling them shows.

At order p, an error is 1 / (1 - 2^-p) times its change under doubling (Richardson). Strang
splitting has order 2 only on functions that are smooth over the distance of one sub-step. A rough
payoff also blurs the change itself, as the two steps interpolate it in different cells.
"""

import functools
import math

import numpy as np

from .._arrays import rounding
from .._bellman.scheme import Scheme, Steps
from .._limits import MOST_STEPS
from .._problem.sampler import BATCH, SMALL_BATCH, Sampler
from .._problem.sets import Face
from .._sde.quadrature import LARGEST_RULE, normal_rule
from .._sde.region import Region
from .._survey.boundaries import Boundary
from .interpolation import KINK_MARGIN

# For order 1, which leaves a margin for a smooth problem.
RICHARDSON = 2.0
# For order 1/2. The noise of half a sub-step smears a boundary, a step or a kink by sqrt(h).
IF_ROUGH = 1 / (1 - 2**-0.5)
# The roundings of a function that its sixth difference may hold: 64 for its weights, times a few.
_ROUNDINGS = 256
_LINES, _BESIDE = 16, 1e-4  # The samples of an end, and their distance in widths of the box.
_LEAST_POWER = 1 / 8
# A Runge-Kutta step with this rate times length loses 1e-6 of the state, and decodes nothing.
_RATE_A_STEP = 0.16
_STABLE = 1.5  # Steps are stable up to 2.8, but a difference understates the largest rate.
_MOST_FLOW_STEPS = 16


def resolving_substeps(sampler: Sampler, step: float) -> int:
    """Count the sub-steps of a decision below which doubling them may change nothing.

    A stage holds at most two jumps, so more than one must be rare. And noise that outlasts the
    drift's relaxation spreads too far, so that both steps can wash out the same feature. So can
    a drift that carries both past the boundary layer at an exit. And the noise empties the layer
    at a reflecting face in both steps, which matters if a function is rough within its reach.
    A strong discount leaves only the reward at the start of a step, which neither step reads.
    """
    layers = [sampler.layer(face).rate for face in sampler.model.exits]
    layers.append(_rough_layer_rate(sampler, step))
    fading = sampler.rates.max() * bool(sampler.in_box.gross_reward.any())
    rate = max(sampler.jump_rate, sampler.relaxation_rate, fading, *layers)
    return max(1, math.ceil(step * rate))


def _rough_layer_rate(sampler: Sampler, step: float) -> float:
    """Return the fastest rate of a layer at a reflecting face, or 0 if all functions are smooth."""
    box, rates = sampler.problem.states, [0.0]
    for axis, side in np.argwhere(np.array(box.boundary) == "reflect").tolist():
        rates.append(sampler.layer(Face(axis, side, (box.low, box.high)[side][axis])).rate)
    return max(rates) if any(rates) and is_rough(sampler, step) else 0.0


def richardson_factor(sampler: Sampler, scheme: Scheme) -> float:
    """Return the factor from the change under twice the sub-steps to the error of the splitting."""
    if (region := scheme.mesh.region).has_ends:
        in_a_layer = _rough_layer_rate(sampler, scheme.mesh.time_grid.longest) > 0
        order = min(_holder_exponent(sampler, region), 1 / 2 if in_a_layer else 1)
        return max(IF_ROUGH, KINK_MARGIN / (1 - 2**-order))
    length = scheme.mesh.time_grid.longest / scheme.steps.substeps
    return IF_ROUGH if is_rough(sampler, length) else RICHARDSON


def slow_decay(factor: float) -> float:
    """Return the share of its error that a doubling leaves, at the order that gave `factor`."""
    return 1 - KINK_MARGIN / factor


@np.errstate(all="ignore")  # An end may be where a function overflows.
def _holder_exponent(sampler: Sampler, region: Region) -> float:
    """Find the least power at which a payoff leaves a degenerate end, on which the process lingers.

    The drift's last half step moves all that mass off the end, so the splitting has that order.
    """
    box, powers = sampler.problem.states, [1.0]
    for i, interval in enumerate(region.intervals):
        for inward, end in ((1, interval.low), (-1, interval.high)):
            if end is None or not sampler.model.noise_parts:
                continue
            points = np.tile(sampler.draw(_LINES), 3)
            width = inward * (box.high - box.low)[i]
            points[1 + i] = float(end) + _BESIDE * width * np.arange(3).repeat(_LINES)
            x = sampler(points)
            drift, noise = (y.reshape(3, -1) for y in (x.drift[i], abs(x.diffusion[i]).sum(axis=0)))
            # The noise fades at such an end, but the drift does not.
            lingers = (2 * noise[0] < noise[1]) & (2 * inward * drift[0] > abs(drift[1]))
            payoffs = np.vstack([x.terminal, x.reward, x.stopping]).reshape(-1, 3, _LINES)
            on, *beside = np.moveaxis(np.where(lingers, payoffs, 0).astype(float), 1, 0)
            near, far = (abs(y - on).max(axis=1) for y in beside)
            is_seen = near > _ROUNDINGS * rounding() * abs(on).max(axis=1)
            powers += np.log2((far[is_seen] / near[is_seen]).clip(2**_LEAST_POWER)).tolist()
    return min(powers)


@functools.lru_cache(maxsize=1)  # Most levels have the sub-steps of the one before.
def is_rough(sampler: Sampler, length: float) -> bool:
    """Tell whether a function's differences over a sub-step's moves grow with their order."""
    points, here, box = sampler.draw(BATCH), sampler.in_box, sampler.problem.states
    rng, shape = np.random.default_rng(0), here.diffusion.shape[1:]
    signs = rng.choice([-1, 1], shape) * rng.uniform(0.5, 1, shape)  # One size could match a wave.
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


def substeps_off_a_pole(sampler: Sampler, edge: Boundary, step: float, quadrature: int) -> int:
    """Count the sub-steps at which no foot of a price's noise lands on the pole past this `edge`.

    Along a noise sigma s, a Runge-Kutta step ends at zero once sigma dW is -2. The true flow never
    gets there, and V may be vast there.
    """
    if edge.short_of is None:
        return 1
    box, points = sampler.problem.states, sampler.draw(SMALL_BATCH, on_faces=0.7)
    points[1 + edge.axis] = place = (box.high, box.low)[edge.side][edge.axis]
    sigma = abs(sampler(points).diffusion[edge.axis]).max() / abs(place - edge.short_of)
    # A stage lasts half a sub-step, and the error estimate has twice the nodes.
    farthest = normal_rule(min(2 * quadrature - 1, LARGEST_RULE))[0].max()
    return math.ceil(step / 2 * (sigma * farthest / 2) ** 2)


@np.errstate(all="ignore")
def flow_stiffness(sampler: Sampler, extent: np.ndarray) -> float:
    """Return the rate that sets the Runge-Kutta steps: accurate in the box, and stable outside it.

    A drift that reverts faster than linearly, as in a double well, is stiffest at the grid's ends.
    """
    box, points = sampler.problem.states, sampler.draw(_LINES * 4, on_faces=0.7)
    for i in box._moving:
        points[1 + i] = np.interp(points[1 + i], [box.low[i], box.high[i]], extent[:, i])
    outside = float(abs(np.linalg.eigvals(sampler.jacobians_over(extent, points))).max())
    return max(sampler.stiffness, min(outside * _RATE_A_STEP / _STABLE, MOST_STEPS))


def steps_for(step_stiffness: float, substeps: int, quadrature: int) -> Steps:
    """Choose the Runge-Kutta steps. `step_stiffness` is the drift's fastest rate times delta."""
    flow_steps = int(
        np.clip(math.ceil(step_stiffness / substeps / _RATE_A_STEP), 1, _MOST_FLOW_STEPS)
    )
    return Steps(substeps, flow_steps, quadrature)

"""The functions that are carried along with V, by linear equations under V's policy.

Artificial diffusion leaves an error of order 1. Its leading term obeys such an equation and is
subtracted from V, which is a deferred correction. The other functions bound errors that a coarser
grid would share, and that a comparison of grids would therefore miss.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._arrays import add_up
from .._bellman.climb import Incumbent
from .chain import Chain
from .destinations import Destinations
from .geometry import Field, StencilGeometry
from .howard import Iterate
from .maximise import Search
from .obstacle import contact_error
from .step import Step
from .system import CONTACT, CORRECTION, PENALTY, open_faces

# The scan over actions is checked against this many times as many actions.
_AUDIT = 16
_REDUCTION = 1e-4  # Of the residual of each linear equation.
# The bounds are carried on cells and steps twice as wide. An error of order 2 falls to a quarter,
# and the rest is a margin.
_WHEN_HALVED = 1 / 3

# The source of a function, and its values at the fixed nodes.
Terms = tuple[ArrayLike, ArrayLike]


def carried(step: Step, solved: Iterate, bounded: Any) -> Array:
    """Compute the `fields` of the next state. The error bounds advance only if `bounded`."""
    fields, geometry, decay = step.state.fields, step.geometry, step.decay(solved.generator)
    chain, clock = Chain.of(geometry, solved.generator, decay, solved.fixed), solved.generator.clock
    solve = step.solver(chain, clock, 1e-12, _REDUCTION)

    def response(source: Field) -> Field:
        """Solve to the full reduction, however small the source is beside the tolerance."""
        scale = _REDUCTION * abs(source / step.tolerance).max() + jnp.finfo(float).tiny
        return scale * solve(jnp.where(solved.fixed, 0, source / scale))

    # Over a very long life, even a residual within the tolerance adds up.
    may_last = step.system.is_stationary and bounded is not None

    def propagate(later: Field, before: Field, source: Field, on_fixed: Field) -> Field:
        u = jnp.where(solved.fixed, on_fixed, step.extrapolated(later, before))
        known = source + clock * (step.weight * later + step.memory * (later - before))
        residual = jnp.where(solved.fixed, 0, known - step.equations.times(chain, clock, u))
        return u + (response if may_last else solve)(residual)

    def full(terms: Any) -> list[Field]:
        return [jnp.full(geometry.shape, x, float) for x in terms(step, solved)]

    if bounded is None:
        later, before = fields[CORRECTION]
        return jnp.stack([propagate(later, before, *full(_correction)), later])[None]
    each = [
        functools.partial(full, x)
        for x in (_correction, _contact, _peaks, _search, _marks, _dead_ends)
    ]

    if step.model.is_average:
        signs = jax.lax.cond(bounded, lambda: _slowest_signs(step, response), lambda: 0 * decay)

    def of_an_average(k: Array, source: Field) -> Field:
        """A source of one sign moves the gain. The relative value moves most if its sign varies."""
        each = jax.lax.map(response, jnp.stack([source, source * signs * (k >= CONTACT)]))
        return jnp.where(k < CONTACT, each[0], abs(each).sum(axis=0))

    def advance(k: Array, fields: Array) -> Array:
        (later, before), (source, on_fixed) = fields[k], jax.lax.switch(k, each)
        is_zero = ~((jnp.where(solved.fixed, on_fixed, source) != 0) | (later != 0)).any()
        moved = (lambda *x: of_an_average(k, x[2])) if step.model.is_average else propagate
        advanced = jax.lax.cond(is_zero, lambda *x: x[0], moved, later, before, source, on_fixed)
        return fields.at[k].set(jnp.stack([advanced, later]))

    return jax.lax.fori_loop(0, jnp.where(bounded, len(fields), CONTACT), advance, fields)


def _slowest_signs(step: Step, response: Callable[[Field], Field]) -> Field:
    """Part the states into two sets between which the process moves most slowly, as 1 and -1.

    That is one step of inverse iteration, from a function that rises across the box.
    """
    (low, high), axes = step.system.states.ends, step.geometry.axes
    shares = [(x.x - low[i]) / (high[i] - low[i]) for i, x in enumerate(axes)]
    rises = (jnp.nan_to_num(x).clip(0, 1) / (1 + i) for i, x in enumerate(shares))
    mode = response(functools.reduce(jnp.add, rises))
    in_box = step.is_live & functools.reduce(jnp.logical_and, (x == x.clip(0, 1) for x in shares))
    ends = mode.max(where=in_box, initial=-jnp.inf), mode.min(where=in_box, initial=jnp.inf)
    return jnp.where(2 * mode > sum(ends), 1.0, -1.0)


def _correction(step: Step, solved: Iterate) -> Terms:
    """Return the source that cancels artificial diffusion and the jumps' interpolation error.

    The minmod limiter turns the correction off at kinks. With no horizon it also cancels the
    residual of policy iteration, whose damping barely moves V if the process lasts long.
    """
    geometry, generator, total = step.geometry, solved.generator, jnp.zeros(())
    quotients = geometry.differences(solved.value)
    if step.system.is_stationary:
        total = generator(solved.value, quotients) + generator.clock * step.slope(solved.value)
        total = jnp.where(step.is_live & jnp.isfinite(total), total, 0)
    for factor, destinations in generator.jumps:
        total -= factor * interpolation_error(geometry, destinations, solved.value)[0]
    for i, own in quotients.second.items():
        on_face = jnp.logical_or(*geometry.axes[i].faces)
        below, above = (geometry.shifted(own, i, way) for way in (-1, 1))
        ahead = jnp.where(generator.drift[i] > 0, above, below)
        own = jnp.where(on_face, ahead, own)
        total -= generator.added[i] / 2 * _minmod(own, ahead)
    return jnp.where(step.settings.is_scout, 0, total), 0


def interpolation_error(
    geometry: StencilGeometry, destinations: Destinations, v: Field
) -> tuple[Field, Field]:
    """Estimate the error of multilinear interpolation in the jump term, and its uncertainty."""
    error, doubt, second = 0.0 * v, 0.0 * v, geometry.differences(v).second
    for i, cell in destinations.cells.items():
        (low, high), size = (
            destinations.bends(i, second[i]),
            destinations.rate * cell.share * (1 - cell.share) / 2,
        )
        error, doubt = (
            error + add_up(size * _minmod(low, high)),
            doubt + add_up(size * abs(high - low)),
        )
    return error, doubt


def _minmod(x: Array, y: Array) -> Array:
    return jnp.where(x * y > 0, jnp.where(abs(x) < abs(y), x, y), 0)


def _contact(step: Step, solved: Iterate) -> Terms:
    """Bound the error from what lies between the nodes.

    A cell may hide a free boundary, a kink on which a jump lands, or a better target of an impulse.
    A jump's error is in doubt only where the cells do not resolve V, so it is given no order.
    """
    geometry, v, moves = step.geometry, solved.value, solved.moves
    source = sum(k * interpolation_error(geometry, x, v)[1] for k, x in solved.generator.jumps)
    if moves is not None:
        quotients, pace = geometry.differences(v), step.interventions.pace
        for k, term in enumerate(step.model.interventions):
            if term.is_push:  # V is twice differentiable where a push begins.
                continue
            generator = step.interventions.generator(term, moves.choices[k].actions)
            gap = jnp.nan_to_num(-generator(v, quotients), posinf=0) * (moves.kind != k)
            hidden = contact_error(geometry, gap)
            for i in geometry.moving if term.choices.moving else ():
                bends = generator.jumps[0][1].bends(i, quotients.second[i])
                hidden += pace * jnp.maximum(-jnp.minimum(*bends)[0], 0) / 8
            source += _WHEN_HALVED * hidden * (moves.kind == k)
    if step.model.stopping is None:
        return source, 0
    gap = jnp.where(solved.fixed, 0, v - step.stopping)
    return source, _WHEN_HALVED * contact_error(geometry, gap) * (step.stopping >= v)


def _peaks(step: Step, solved: Iterate) -> Terms:
    """Bound how far the stopping payoff may peak within the time step, where stopping is best."""
    if step.model.stopping is None or step.system.is_stationary:
        return 0, 0
    t, length = step.site.t, 1 / step.now.inverse_length
    middle, end = (step.site._replace(t=t + k * length).at(step.model.stopping) for k in (0.5, 1))
    sag = jnp.maximum(middle - (step.stopping + end) / 2 - step.rounding(middle), 0)
    sag = jnp.where((solved.fixed | step.state.stops) & ~step.is_instant, _WHEN_HALVED * sag, 0)
    return step.weight * sag, sag


def _search(step: Step, solved: Iterate) -> Terms:
    """Bound the error from the allowed residual, and from better actions in a denser scan."""
    at, blocks = (solved.value, step.geometry.differences(solved.value)), step.settings.blocks
    slack = step.slack(solved.value, solved.generator.reward) + step.jitter(at[1], solved.generator)
    # Each time step checks a different part of the denser scan.
    turns = 1 if step.system.is_stationary else _AUDIT
    first, count = blocks * (1 + step.now.number % turns), blocks * _AUDIT // turns

    def missed(search: Search, policy: Incumbent, least: Any, forgone: Any) -> Any:
        if not search.choices.moving:
            return 0
        h = jnp.maximum(search.objective(policy.actions), least)
        best = search.scan(first, count, (h, policy.actions))[0]
        return jnp.where(solved.fixed | (h == -jnp.inf), 0, jnp.maximum(best - h - 2 * forgone, 0))

    total = solved.generator.clock * missed(step.search(at), solved.policy, -jnp.inf, slack)
    forgone, allowed = step.interventions.cells * step.tolerance, slack
    for k, term in enumerate(step.model.interventions):
        assert solved.moves is not None
        if term.choices.moving:
            search = step.interventions.search(term, at)
            total += missed(search, solved.moves.choices[k], 0.0, forgone + slack)
            allowed += forgone * (solved.moves.kind == k)
    return 2 * allowed + 2 * turns * total, 0


def _marks(step: Step, solved: Iterate) -> Terms:
    """Estimate the error of the quadrature of marks, by comparing with half as many cells."""
    total: Any = 0
    for term, (factor, destinations) in zip(step.jump_terms, solved.generator.jumps, strict=False):
        if term.marks.is_continuous:
            coarser = step.site.jumps(
                [term.thinned(len(term.marks.values) // 2)], solved.policy.actions
            )
            total += factor * abs(destinations.gain(solved.value) - coarser[0].gain(solved.value))
    return total, 0


def _dead_ends(step: Step, solved: Iterate) -> Terms:
    """Charge the penalty at a state with no feasible action, and for the flow into a wall.

    Past a wall a function is undefined. Crossing it by the box's width is taken to lose all of V.
    """
    states, settings, flow = step.system.states, step.settings, jnp.zeros(())
    for i, side in open_faces(states):
        flux = step.site.flux(solved.generator, i, side)
        for k, x in solved.generator.jumps:
            flux += k * add_up(x.rate * jnp.maximum((2 * side - 1) * x.cells[i].beyond, 0))
        flow += jnp.where(settings.walls[i, side], flux, 0) / (
            states.ends[1, i] - states.ends[0, i]
        )
    is_dead = step.is_live & (step.on_fixed == -settings.penalty)
    return flow * settings.penalty / PENALTY, settings.penalty * is_dead

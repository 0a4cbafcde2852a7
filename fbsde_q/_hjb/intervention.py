"""Impulses and pushes, which make the HJB equation a quasi-variational inequality.

Each is a further kind of action, under which no time passes. An impulse is a jump to `to`. A push
(singular control) is an upwind drift along its direction. Both leave a node at the same high rate,
the `pace`.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from .._bellman.climb import Incumbent
from .._problem.sets import Bounds
from .._problem.terms import InterventionTerm
from .geometry import Field, Quotients
from .hamiltonian import Generator, Site
from .maximise import Search


class Moves(NamedTuple):
    """The policy for the interventions."""

    kind: Int[Array, "*grid"]  # The index of the intervention that is taken, or -1 to wait.
    choices: tuple[Incumbent, ...]  # The best choice for each intervention, even if not taken.


class Interventions(NamedTuple):
    site: Site
    states: Bounds
    pace: Array
    cells: Any  # The pace divided by the rough rate at which impulses occur.
    precision: float

    def start(self) -> Moves:
        terms, shape = self.site.model.interventions, self.site.s.shape[1:]
        searches = (Search(x.choices, jnp.negative, None, shape, self.precision) for x in terms)
        return Moves(jnp.full(shape, -1, jnp.int32), tuple(x.start() for x in searches))

    def best(
        self, at: tuple[Field, Quotients], last: Moves, blocks: Any, tolerance: Field
    ) -> tuple[Field, Moves]:
        """Find the intervention with the largest residual. Return that residual and the new moves.

        A tie within `tolerance` keeps the `last` intervention.
        """
        gains, choices = [], []
        for k, term in enumerate(self.site.model.interventions):
            search = self.search(term, at)
            choices.append(
                search(
                    last.choices[k],
                    blocks,
                    search.anchor(),
                    lambda h: self.cells * tolerance,
                    tolerance,
                )
            )
            gains.append(search.objective(choices[-1].actions))
        is_last = jnp.stack([last.kind == k for k in range(len(gains))])
        kind = (jnp.stack(gains) + jnp.where(is_last, tolerance, 0)).argmax(axis=0)
        gain = jnp.take_along_axis(jnp.stack(gains), kind[None], axis=0)[0]
        return gain, Moves(kind.astype(jnp.int32), tuple(choices))

    def search(self, term: InterventionTerm, at: tuple[Field, Quotients]) -> Search:
        def objective(choice: Array) -> Field:
            return self.generator(term, choice)(*at)

        def is_feasible(choice: Array) -> Array:
            return self.site.at(functools.partial(outcome, self.states, term), choice)[1] > -jnp.inf

        has_edge = self.states.is_constrained and bool(term.choices.moving)
        limits = is_feasible if has_edge else None
        return Search(term.choices, objective, limits, at[0].shape, self.precision)

    def taken(self, waiting: Generator, moves: Moves) -> Generator:
        """Replace the generator `waiting` by an intervention's, wherever `moves` takes one."""
        generator = waiting.only(moves.kind < 0)
        for k, term in enumerate(self.site.model.interventions):
            generator = generator.plus(
                self.generator(term, moves.choices[k].actions).only(moves.kind == k)
            )
        return generator

    def generator(self, term: InterventionTerm, choice: Array) -> Generator:
        site, geometry = self.site, self.site.geometry
        assert geometry is not None
        to, reward = site.at(functools.partial(outcome, self.states, term), choice)
        zero = jnp.zeros_like(reward)
        none = [zero] * len(to)
        generator = Generator(
            zero, zero, none, none, none, dict.fromkeys(geometry.pairs, zero), zero
        )
        is_allowed = reward > -jnp.inf
        reward = jnp.where(is_allowed, reward, 0)
        if term.is_push:
            cells = zero
            for i in geometry.moving:
                axis, (first, last) = geometry.axes[i], geometry.axes[i].faces
                cells += abs(to[i]) / jnp.where(to[i] > 0, axis.above, axis.below)
                is_allowed &= ~(first & (to[i] < 0)) & ~(last & (to[i] > 0))
            is_allowed &= cells > 0
            speed = jnp.where(is_allowed, self.pace / jnp.where(is_allowed, cells, 1), 0)
            generator = site.upwinded(
                generator._replace(reward=speed * reward, drift=list(speed * to))
            )
        else:
            # A move that changes nothing would tie with waiting, and leave V undetermined.
            is_allowed &= (to != site.s).any(axis=0)

            def landed(t: Array, s: Array, given: Array) -> tuple[Array, ...]:
                return site.model.landed(t, given[:1], given[None, 2:], given[1:2])

            rows = jnp.concatenate([jnp.stack([self.pace * is_allowed, reward]), to])
            generator = generator.jumping(site.destinations(landed, rows))
        return generator._replace(reward=jnp.where(is_allowed, generator.reward, -jnp.inf))

    def destinations(self, moves: Moves | None) -> Array:
        """Return the destination of the impulse at each node, or the node itself if it has none."""
        places = self.site.s
        for k, term in enumerate(self.site.model.interventions):
            if moves is not None and not term.is_push:
                places = jnp.where(
                    moves.kind == k, self.site.at(term, moves.choices[k].actions)[0], places
                )
        return places


def outcome(
    states: Bounds, term: InterventionTerm, t: Array, s: Array, choice: Array
) -> tuple[Array, Array]:
    """Return an intervention's `to` and reward, which is -inf if an impulse breaks a constraint."""
    to, reward = term(t, s, choice)
    if term.is_push or not states.is_constrained:
        return to, reward
    return to, jnp.where(states.keeps(to), reward, -jnp.inf)

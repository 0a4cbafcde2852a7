"""Events on dates: V(t, s) = reward + V(t + 0, to(t, s)). A date has a node on either side."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._arrays import add_up
from .._problem.terms import EventTerm
from .carried import interpolation_error
from .destinations import Destinations
from .system import CONTACT, CORRECTION, State, System


def before_events(system: System, state: State, due: tuple[Array, ...], t: Array) -> State:
    """Apply the events that are `due`, taking the state from just after them to just before."""
    for k, event in reversed(list(enumerate(system.model.events))):
        state = jax.lax.cond(
            due[k], functools.partial(_before, system, event, t), lambda x: x, state
        )
    return state


def destinations_of(system: System, event: EventTerm, t: Array) -> Destinations:
    """Locate an event's destinations as for a jump of rate 1, on its date nearest to `t`."""
    site = system.site(event.nearest(t))
    return site.destinations(lambda t, s: site.model.moved(t, event.to(t, s), event.reward(t, s)))


def _before(system: System, event: EventTerm, t: Array, state: State) -> State:
    destinations, v = destinations_of(system, event, t), state.values[0]
    error, doubt = interpolation_error(system.geometry, destinations, v)
    fields = jax.vmap(lambda u: add_up(destinations.rate * destinations.values(u)))(
        state.fields[:, 0]
    )
    fields = fields.at[CORRECTION].add(-error)
    if len(fields) > CONTACT:
        fields = fields.at[CONTACT].add(doubt)
    v += destinations.gain(v)
    return state._replace(values=(v, v), fields=jnp.stack([fields, fields], axis=1))

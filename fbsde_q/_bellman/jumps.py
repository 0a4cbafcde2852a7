"""The stage of the jumps: u -> exp(length G) u, for G u = sum rate (reward + u(to) - u).

The exponential is replaced by its Taylor polynomial of degree 3, in Horner's form. That is monotone
while the total rate times the length is at most 1. Faster jumps are slowed to that rate, which the
error estimate counts. An event is one pass, u + G u, of a jump that is certain.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, add_up, along, floats, formula, moveaxis
from .._batching import map_product
from .._problem.model import Model, Sparsity
from .._problem.terms import EventTerm
from .._spaces.axis import Axis
from .expectation import Gather
from .feet import ByAction, Feet
from .scheme import Scheme

# The length of each pass of Horner's rule, as a fraction of the length of the stage.
HORNER_SHARES = (1 / 3, 1 / 2, 1.0)


class JumpTransitions(NamedTuple):
    """The destinations, rates and rewards of the jumps from each node."""

    feet: Feet  # The weights are the rates of the jumps that do not end the process.
    rate: ByAction  # The total rate of all jumps.
    paid: ByAction  # The sum of rate times reward.
    times: tuple[ByAction, ...]  # The length of each pass.


class JumpStage(Record):
    expect: Callable[[ByAction], ByAction]
    rate: ByAction
    paid: ByAction
    times: tuple[ByAction, ...]

    @staticmethod
    def of(transitions: JumpTransitions, axes: tuple[Axis, ...]) -> "JumpStage":
        return JumpStage(_gather(transitions.feet, axes), *transitions[1:])

    def __call__(self, u: ByAction) -> ByAction:
        partial_sum = u
        for time in self.times:
            partial_sum = u + time * (
                self.expect(partial_sum) + self.paid - self.rate * partial_sum
            )
        return partial_sum


_gather = formula(Gather.of)


def cells_for(quadrature: int) -> int:
    """Return the number of cells for continuous marks, which grows with the noise's quadrature."""
    return 8 * 2 ** math.ceil(math.log2(max(quadrature - 1, 2)))


def jump_part(model: Model, n: int) -> Sparsity:
    flags = (any(getattr(x, name) for x in model.jumps) for name in ("reads_action", "reads_time"))
    return Sparsity(None, tuple(range(n)), tuple(range(n)), *flags)


def jump_transitions(
    model: Model, scheme: Scheme, actions: AnyArray, t: Any, length: Any
) -> JumpTransitions:
    model, n = model.thinned(cells_for(scheme.steps.quadrature)), len(scheme.mesh.shape)
    distinct = actions if jump_part(model, n).reads_action else actions[:1]
    feet, rate, paid = _landed(model, scheme, Partial(jump_outcomes, model, floats(t)), distinct)
    return JumpTransitions(feet, rate, paid, tuple(x * slowed(length, rate) for x in HORNER_SHARES))


def slowed(length: Any, rate: Any) -> Any:
    """Shorten the `length` of a stage where more than one jump would be expected in it."""
    return length / (rate * length).clip(min=1)


def event_transitions(model: Model, scheme: Scheme, event: EventTerm, date: Any) -> JumpTransitions:
    outcome = Partial(event_outcome, model, event, floats(date))
    feet, rate, paid = _landed(model, scheme, outcome, scheme.mesh.actions.nodes[:1])
    return JumpTransitions(feet, rate, paid, (rate,))


def _landed(
    model: Model, scheme: Scheme, outcome: Any, distinct: AnyArray
) -> tuple[Feet, ByAction, ByAction]:
    mesh, n = scheme.mesh, len(scheme.mesh.shape)
    outcomes = moveaxis(moveaxis(map_product(outcome, [distinct, *mesh.space.nodes]), -2, 0), -1, 0)
    (going, rate, paid), to = (x.copy() for x in outcomes[:3]), outcomes[3:]
    moves = {i: to[i] - along(x, i, n) for i, x in enumerate(mesh.space.nodes)}
    feet = Feet(jump_part(model, n), going, moves, len(going), None, None, scheme.resources.layout)
    return feet, add_up(rate), add_up(paid)


def jump_outcomes(model: Model, t: Array, a: Array, *s: Array) -> Float[Array, "marks 3+n"]:
    each = zip(*(model.jumped(x, t, jnp.stack(s), a) for x in model.jumps), strict=True)
    return _columns(*map(jnp.concatenate, each))


def event_outcome(
    model: Model, event: EventTerm, t: Array, a: Array, *s: Array
) -> Float[Array, "1 3+n"]:
    return _columns(*model.moved(t, event.to(t, jnp.stack(s)), event.reward(t, jnp.stack(s))))


def _columns(going: Array, ending: Array, paid: Array, to: Array) -> Array:
    largest = np.finfo(to.dtype).max ** 0.5
    return jnp.column_stack([going, going + ending, paid, to.clip(-largest, largest)])

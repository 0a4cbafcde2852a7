"""Each of the user's functions over cells of time and state, in the units of the value."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .._problem.choices import Choices, ends_of
from .._problem.jaxprs import primitives
from .._problem.model import FUNCTIONS
from .._problem.sampler import Columns, Sampler
from .._problem.sets import Box, Discrete
from .._problem.tracing import Traced
from .enclosure import Unbounded, enclosed
from .intervals import POLYNOMIAL, Interval
from .scales import Scales

# The low and the high corner of each cell. Its coordinates are the time, the states, and then the
# function's other arguments: an action, a mark or a choice.
Cells = Float[np.ndarray, "2 coordinates count"]
# Says, from the bits of the coordinates that an operation reads, whether its roughness counts.
IsRelevant = Callable[[Any], Any]

OTHER = np.uint64(2**63)  # The bit of each coordinate that is not an axis of the grid.
_MOST_SLABS = 32


def bit(row: int) -> np.uint64:
    """Return the bit of a coordinate. The rows are the time, the states and then the actions."""
    return np.uint64(2 ** min(row, 62))


def operations(function: Any) -> set[str]:
    """Name the primitives of a function. One from a file may be opaque code instead."""
    return {*primitives(function.code.jaxpr)} if isinstance(function, Traced) else {"exported code"}


class Part(NamedTuple):
    """One function. `weight` is about how far a unit change in each of its entries moves V."""

    name: str
    function: Traced
    weight: Any
    others: Float[np.ndarray, "2 k"]  # The range of the arguments that follow the state.
    examples: Float[np.ndarray, "count k"]  # A few values of those arguments, or all of them.
    is_listed: bool = False  # Whether `examples` has all of them.
    actions: int = 0  # How many of those arguments are the problem's actions, which come first.
    is_dated: bool = False  # Whether the function is used on its own dates only.
    ignores_others: bool = False  # Whether what reads those arguments counts as smooth.

    @property
    def is_polynomial(self) -> bool:
        return self.name != "domain" and operations(self.function) <= POLYNOMIAL

    def bounds(
        self, cells: Cells, bits: np.ndarray, is_relevant: IsRelevant, **options: Any
    ) -> Interval:
        """Bound the function's entries, which are the rows of the result."""
        if not isinstance(self.function, Traced):
            raise Unbounded("exported code")
        start, inputs = int(len(self.function.inputs) == 1), []
        for like in self.function.inputs:
            own = slice(start, start := start + like.size)
            fields = *cells[:, own], bits[own, None]
            inputs.append(Interval(*(x.reshape(*like.shape, -1) for x in fields)))

        def counts(reads: Any) -> Any:
            return is_relevant(reads) & (reads & OTHER == 0)

        relevant = counts if self.ignores_others else is_relevant
        enclosure = enclosed(self.function, inputs, relevant, **options)
        enclosure = Interval(*(x.reshape(-1, cells.shape[-1]) for x in enclosure))
        if self.name != "domain":
            return enclosure
        low, high = 1.0 * (enclosure.low > 0), 1.0 * (enclosure.high > 0)
        return Interval(low, high, enclosure.reads, low < high, 0 * low)

    def effect(self, change: Float[np.ndarray, "entries ..."]) -> np.ndarray:
        """Convert a change in each entry to the largest change in V."""
        with np.errstate(invalid="ignore"):
            return np.fmax.reduce(np.ravel(self.weight) * change.T, axis=-1, initial=0).T

    def slabs(
        self, states: Box, ends: np.ndarray, by_example: bool, searched: Sequence[int] = ()
    ) -> tuple[Cells, np.ndarray]:
        """Cover the region between the `ends` of time and state, with a cell per discrete case.

        Also returns each coordinate's bit, which is 0 for one that has its cases listed. An action
        has a bit of its own only if its row is `searched`. With `by_example`, the other arguments
        that follow the state take only their `examples`.
        """
        n = states.dim
        whole = np.hstack([ends[:, : 1 + n], self.others])
        bits = np.array([bit(k) if k <= n or k in searched else OTHER for k in range(len(whole.T))])
        bits[0] = OTHER if self.is_dated else bits[0]
        cases = [([1 + i], x[:, None]) for i, x in enumerate(states._levels) if x is not None]
        rest = [*range(1 + n, len(bits))]
        cases += [(rest, self.examples)] if self.is_listed and not by_example else []
        while math.prod(len(x) for _, x in cases) > _MOST_SLABS:
            cases.pop()
        for rows, _ in cases:
            bits[rows] = 0
        cases += [(rest, self.examples)] if by_example else []
        slabs = []
        for picked in itertools.product(*(x for _, x in cases)):
            slabs.append(whole.copy())
            for (rows, _), value in zip(cases, picked, strict=True):
                slabs[-1][:, rows] = value
            slabs[-1][:, [*searched]] = whole[:, [*searched]]
        return floats(np.stack(slabs, axis=-1)).astype(float), bits


@functools.lru_cache(maxsize=1)  # Each survey of a solve asks for them.
def parts_of(sampler: Sampler, scales: Scales) -> list[Part]:
    model, life = sampler.model, scales.lifetime
    slope, often = _slopes(sampler, scales), life * sampler.jump_rate
    weights = {"drift": life * slope, "diffusion": life**0.5 * slope.repeat(model.noises)}
    weights |= {"reward": life, "varying_discount": life * scales.value}
    weights |= dict.fromkeys(("feasible", "domain"), scales.value)
    actions = *_arguments(sampler.problem.actions), sampler.problem.actions.dim
    none = np.zeros((2, 0)), np.zeros((1, 0)), True, 0
    parts = [
        Part(name, f, weights.get(name, 1.0), *(actions if "a" in given else none))
        for name, given in FUNCTIONS.items()
        if (f := sampler.surveyed_functions.get(name)) is not None
    ]
    for jump in model.jumps:
        marks = np.reshape(jump.marks.few.values, (len(jump.marks.few.values), -1))
        usual = marks[np.argsort(jump.marks.few.weights)[-1]]
        others = np.hstack([actions[0], [marks.min(axis=0), marks.max(axis=0)]])
        examples = np.hstack([actions[1], np.tile(usual, (len(actions[1]), 1))])
        each = {"rate": life * scales.value, "to": often * slope, "reward": often}
        rest = False, sampler.problem.actions.dim
        parts += [
            Part(f"{jump.name}.{x}", getattr(jump, x), weight, others, examples, *rest)
            for x, weight in each.items()
        ]
    terms: list[tuple[Any, Any]] = [(x, (*none, True)) for x in model.events]
    terms += [(x, _arguments(x.choices.given())) for x in model.interventions]
    for term, given in terms:
        each = {"to": slope, "reward": 1.0}
        parts += [Part(f"{term.name}.{x}", getattr(term, x), y, *given) for x, y in each.items()]
    return parts


def sampled(sampler: Sampler, scales: Scales, points: Columns) -> Float[np.ndarray, "entries ..."]:
    """Evaluate all the entries of the compiled functions, each times its weight."""
    shape, points = points.shape[1:], points.reshape(len(points), -1)
    sample, life, slope = sampler(points), scales.lifetime, _slopes(sampler, scales)[:, None]
    often, s = life * sampler.in_box.jump_rate.mean(axis=1)[:, None], points[1 : 1 + sampler.n]
    with np.errstate(all="ignore"):
        rows = [
            *(sample.terminal, sample.stopping, sample.exit_value, sample.intervention_reward),
            life**0.5 * slope[..., None] * sample.diffusion,
            life * sample.reward.astype(float),
            life * slope * sample.drift,
            life * scales.value * np.vstack([sample.discount, sample.jump_rate], dtype=float),
            often * sample.jump_reward,
            often[..., None] * slope * (s + sample.jump_move),
            slope * (s + sample.intervention_move),
            scales.value * sampler.is_feasible(points),
        ]
    stacked = np.concatenate([x.reshape(-1, points.shape[1]) for x in rows], dtype=float)
    return np.nan_to_num(stacked, posinf=0, neginf=0).reshape(-1, *shape)


def _slopes(sampler: Sampler, scales: Scales) -> np.ndarray:
    width = sampler.problem.states.high - sampler.problem.states.low
    return np.divide(scales.value, width, np.zeros(len(width)), where=width > 0)


def _arguments(given: Box | Discrete) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the range of a set of actions, a few members, and whether those are all."""
    if isinstance(given, Discrete):
        ends = np.array([given.values.min(axis=0), given.values.max(axis=0)])
        if len(given.values) <= _MOST_SLABS:
            return ends, given.values, True
    else:
        ends = ends_of(given)
    return ends, np.asarray(Choices.of(given).examples), False

"""The problem in the form that the solver reads: traced, maximising, its structure known."""

import dataclasses

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._arrays import floats
from .errors import ProblemError
from .problem import Problem, clean_functions
from .structure import ACTION, TIME, dependence, state_bit, union
from .tracing import Traced, trace


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What one part of the SDE, its drift or a column of its noise, moves and reads."""

    column: int | None  # None for the drift, which also collects the reward.
    moves: tuple[int, ...]
    reads: tuple[int, ...]
    reads_action: bool
    reads_time: bool

    @property
    def spans(self) -> tuple[int, ...]:
        """The state axes along which its landing points differ."""
        return tuple(sorted({*self.moves, *self.reads}))

    @property
    def bends(self) -> bool:
        """Whether it reads a state that it moves. Only then do Ito and Stratonovich differ."""
        return bool({*self.moves} & {*self.reads})


class Model(eqx.Module):
    drift: Traced
    diffusion: Traced
    reward: Traced
    terminal: Traced
    discount: Float[Array, ""]
    drift_part: Footprint = eqx.field(static=True)
    noise_parts: tuple[Footprint, ...] = eqx.field(static=True)

    @property
    def parts(self) -> tuple[Footprint, ...]:
        return (self.drift_part, *self.noise_parts)

    @property
    def noises(self) -> int:
        """d, counting the columns that are zero too."""
        return self.diffusion.code.jaxpr.outvars[0].aval.shape[1]


def model_of(problem: Problem) -> Model:
    if not isinstance(problem, Problem):
        raise ProblemError(f"problem must be a Problem; got {problem!r}.")
    n, m = problem.states.dim, problem.actions.dim

    def traced(name: str, negate: bool = False) -> Traced:
        function, inputs = clean_functions(problem)[name]
        return trace((lambda *point: -function(*point)) if negate else function, inputs)

    drift, diffusion = traced("drift"), traced("diffusion")
    reward, terminal = traced("reward", problem.minimize), traced("terminal", problem.minimize)

    def footprint(column: int | None, entries: np.ndarray, also: int = 0) -> Footprint:
        mask = union(entries) | also
        return Footprint(
            column,
            moves=tuple(np.flatnonzero(entries).tolist()),
            reads=tuple(axis for axis in range(n) if mask & state_bit(axis)),
            reads_action=bool(mask & ACTION),
            reads_time=bool(mask & TIME),
        )

    columns = dependence(diffusion, n, m).T
    noise = tuple(footprint(j, column) for j, column in enumerate(columns) if union(column))
    drift_part = footprint(None, dependence(drift, n, m), union(dependence(reward, n, m)))
    discount = floats(problem.discount)
    return Model(drift, diffusion, reward, terminal, discount, drift_part, noise)

"""What is asked of a scheme."""

import dataclasses

from .._bellman.cost import Cost
from .._error.scope import Scope
from .._limits import Failure, Limits
from .._spaces.kinds import Representation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The part of the arguments of `solve` that a scheme reads."""

    eps: float
    representation: Representation
    listed: tuple[float, ...] | None  # The times at which eps must hold, if the user listed them.
    is_all: bool  # Whether eps must hold at all times.
    limits: Limits
    scope: Scope = dataclasses.field(default_factory=Scope)
    breaks: tuple[float, ...] = ()  # The dates of discontinuities, for `Mesh.breaks`.
    lost: tuple[tuple[int, int], ...] = ()  # The faces past which paths are lost, for `Mesh.lost`.
    # Whether V may be minus infinity. A network that is to learn V needs it finite.
    finds_dead_ends: bool = True
    shapes: tuple[tuple[int, ...], ...] = ()  # Padded grid shapes that similar solves compiled.

    def refusal(self, cost: Cost, depth: int) -> Failure | None:
        """Return a failure if the result of a sweep this large would be of no use."""
        return None

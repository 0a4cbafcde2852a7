"""What `Solution`, `Family` and `simulate` read of a solve, whichever scheme made it."""

from typing import Any, Protocol

from jaxtyping import Float

from .._arrays import AnyArray
from .._bellman.scheme import Mesh
from .._problem.model import Model
from .._sde.paths import Policy
from .queries import Points


class ValueFunction(Protocol):
    """A pytree whose queries return one row for each point, signed as for maximisation."""

    @property
    def values(self) -> Any:
        """What a file stores of it."""

    @property
    def mesh(self) -> Mesh: ...

    @property
    def model(self) -> Model: ...

    def value(self, at: Points) -> Float[AnyArray, "b 1"]: ...

    def q(self, at: Points) -> Float[AnyArray, "b 1"]: ...

    def policy(self, at: Points) -> Float[AnyArray, "b m"]: ...

    def stop(self, at: Points) -> Float[AnyArray, "b 1"]: ...

    def gradient(self, at: Points) -> Float[AnyArray, "b n"]: ...

    def hessian(self, at: Points) -> Float[AnyArray, "b n*n"]: ...

    def z(self, at: Points) -> Float[AnyArray, "b d"]: ...

    def rule(self) -> Policy:
        """Return the greedy policy, for simulating paths."""

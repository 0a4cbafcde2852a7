"""The residual network of equation 5, and its training against the Bellman targets."""

import dataclasses
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._bellman.operator import Operator
from .._bellman.sweep import stepwise
from .kernel_block import KernelBlock
from .targets import Targets

# Between the nodes, cubic decoding can enlarge a difference by this much.
_LEBESGUE = 1.25


class DQN(eqx.Module):
    """Q <- Q + D_M(N(E_M(Q))), once for each decision time. `solve_fixed` runs it."""

    _block: Operator

    @property
    def weights(self) -> int:
        """How many numbers it holds."""
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(self, eqx.is_array)))


@dataclasses.dataclass(frozen=True)
class Fit:
    """A network, the Q of its forward pass, and the largest gap between that and the targets."""

    network: DQN
    table: Float[np.ndarray, "times *box actions"]
    error: float


def train(
    block: KernelBlock,
    targets: Targets,
    key: PRNGKeyArray,
    watch: Callable[[], Callable[[], object]],
) -> Iterator[Fit]:
    """Train in rounds, and after each run the network forward over the whole grid."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    for operator in block._lessons(targets, rng):
        table = stepwise(operator, targets.model, targets.plan, targets.schedule, watch())
        gap = np.max([np.abs(x - y).max() for x, y in zip(table, targets.table, strict=True)])
        yield Fit(
            DQN(operator), table, _LEBESGUE * float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf))
        )

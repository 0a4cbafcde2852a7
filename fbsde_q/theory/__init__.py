"""The paper's a-priori bounds, under its own symbols. The solver sizes nothing by them."""

from ._bounds import (
    accumulated_error,
    contraction,
    depth,
    grid_size,
    layer_budget,
    lipschitz_iterates,
    lipschitz_layers,
    lipschitz_recursion,
    output_lipschitz,
    value_bound,
)
from ._constants import Constants, constants

__all__ = [
    "Constants",
    "accumulated_error",
    "constants",
    "contraction",
    "depth",
    "grid_size",
    "layer_budget",
    "lipschitz_iterates",
    "lipschitz_layers",
    "lipschitz_recursion",
    "output_lipschitz",
    "value_bound",
]

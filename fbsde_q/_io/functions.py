"""Store each of the user's functions as a `Program` or, failing that, exported and tabulated."""

from typing import Any, TypeVar

import jax

from .._arrays import rounding
from .._bellman.scheme import Mesh
from .._problem.model import FUNCTIONS, Model
from .._problem.parametric import ParametricModel
from .._problem.tracing import Traced
from . import fingerprint
from .exported import Exported
from .program import Program, Untranslatable
from .tabulated import Tabulated

# The tolerance of a payoff's table, as a fraction of the solution's error. The tables of other
# functions affect only the policy and Z.
_OF_THE_ERROR = 0.05

_Model = TypeVar("_Model", Model, ParametricModel)


def stored(model: Model, mesh: Mesh, error: float, uses_differences: bool) -> Model:
    """Return `model` with each function replaced by the form in which a file stores it."""
    traced = {name: f for name, f in model.functions.items() if isinstance(f, Traced)}
    found: dict[str, Any] = {name: x for name, f in traced.items() if (x := program_of(f))}
    # Check each translation: a later JAX might add a parameter that changes a primitive's meaning.
    domain = mesh.states, mesh.choices, mesh.time_grid.decisions.horizon
    read_back = model.with_functions({name: x.traced() for name, x in found.items()})
    old, new = (fingerprint.samples(x, found, *domain) for x in (model, read_back))
    for name in (x for x in traced if not fingerprint.agree(old.get(x), new.get(x), rounding())):
        is_payoff, table = name in ("terminal", "stopping"), None
        if (
            is_payoff
            or name == "diffusion"
            or (uses_differences and name in FUNCTIONS and name != "feasible")
        ):
            tolerance = _OF_THE_ERROR * error if is_payoff and error > 0 else None
            table = Tabulated.of(traced[name], FUNCTIONS[name], mesh, tolerance)
        found[name] = Exported.of(name, traced[name], table)
    return model.with_functions(found)


def restored(model: _Model) -> _Model:
    each = model.functions.items()
    return model.with_functions({name: x.traced() for name, x in each if isinstance(x, Program)})


def program_of(function: Traced) -> Program | None:
    try:
        return Program.of(function)
    except Untranslatable:
        return None


def require(model: Model) -> None:
    """Raise if a function's code cannot be read, since its table is valid only inside the box."""
    for function in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Exported)):
        if isinstance(function, Exported):
            function.opened()

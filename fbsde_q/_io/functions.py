"""Store each of the user's functions as a `Program` or, failing that, exported and tabulated."""

import contextlib
from typing import Any, TypeVar

import jax

from .._arrays import rounding
from .._bellman.scheme import Mesh
from .._problem.model import FUNCTIONS, Model
from .._problem.parametric import ParametricModel
from .._problem.tracing import Shape, Traced
from . import fingerprint
from .exported import Exported
from .footprint import Refused, refusing
from .program import Program, Untranslatable
from .tabulated import Tabulated

# The tolerance of a payoff's table, as a fraction of the solution's error. The tables of other
# functions affect only the policy and Z.
_OF_THE_ERROR = 0.05

_Model = TypeVar("_Model", Model, ParametricModel)


def stored(model: Model, mesh: Mesh, error: float, uses_differences: bool) -> Model:
    """Return `model` with each function replaced by the form in which a file stores it."""
    traced = {name: f for name, f in model.functions.items() if isinstance(f, Traced)}
    programs, again = translated(model)
    # Check each translation: a later JAX might add a parameter that changes a primitive's meaning.
    domain = mesh.states, mesh.choices, mesh.time_grid.decisions.horizon
    old, new = (fingerprint.samples(x, programs, *domain) for x in (model, again))
    for name in (x for x in traced if not fingerprint.agree(old.get(x), new.get(x), rounding())):
        is_payoff, table = name in ("terminal", "stopping"), None
        if (
            is_payoff
            or name == "diffusion"
            or (uses_differences and name in FUNCTIONS and name != "feasible")
        ):
            tolerance = _OF_THE_ERROR * error if is_payoff and error > 0 else None
            table = Tabulated.of(traced[name], FUNCTIONS[name], mesh, tolerance)
        programs[name] = Exported.of(name, traced[name], table)
    return model.with_functions(programs)


def translated(model: _Model) -> tuple[dict[str, Any], _Model]:
    """Return the programs of those functions that have one, and the model that they give back."""
    programs, again = {}, {}
    for name, function in model.functions.items():
        # A program's own operation may reject operands that JAX's primitive took.
        with contextlib.suppress(Untranslatable, Refused, TypeError, ValueError):
            if isinstance(function, Traced):
                program = Program.of(function)
                again[name], programs[name] = program.traced(), program
    return programs, model.with_functions(again)


def restored(model: _Model, mesh: Mesh) -> _Model:
    """Check the functions of a file, and return `model` with its programs traced."""
    functions = {}
    for name, shapes in _signatures(model, mesh).items():
        function = model.functions[name]
        with refusing(name):
            if isinstance(function, Program) and tuple(x for x, _ in function.inputs) == shapes:
                functions[name] = function.traced()
            elif isinstance(function, Exported):
                function.check(shapes)
            else:
                raise ValueError(f"{name} is not a function of its arguments.")
    return model.with_functions(functions)


def _signatures(model: Model | ParametricModel, mesh: Mesh) -> dict[str, tuple[Shape, ...]]:
    """Return the shapes of each function's arguments. A bound on its memory holds only for them."""
    if isinstance(model, ParametricModel):
        each = _signatures(model.template, mesh) | {"constants": ()}
        return {name: ((model.parameters.dim,), *shapes) for name, shapes in each.items()}
    t, s, a = (), (mesh.states.dim,), (mesh.choices.dim,)
    of_letter = {"t": t, "s": s, "a": a}
    signatures = {name: tuple(of_letter[x] for x in letters) for name, letters in FUNCTIONS.items()}
    terms: list[tuple[Any, tuple[Shape, ...]]] = [
        *((x, (t, s, a, x.marks.values.shape[1:])) for x in model.jumps),
        *((x, (t, s)) for x in model.events),
        *((x, (t, s, x.examples.shape[1:])) for x in model.interventions),
    ]
    signatures |= {f"{x.name}.{name}": shapes for x, shapes in terms for name in x.FUNCTIONS}
    return {name: signatures[name] for name in model.functions}


def require(model: Model) -> None:
    """Raise if a function's code cannot be read, since its table is valid only inside the box."""
    for function in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Exported)):
        if isinstance(function, Exported):
            function.opened()

"""Save and load a family. Its functions are stored with the parameters as their first input."""

import dataclasses
from typing import Any

import numpy as np

from .._arrays import rounding
from .._plan import Plan
from .._problem.parametric import ParametricModel, example, member
from .._problem.problem import Problem
from .._problem.tracing import Traced
from . import fingerprint, functions, schema, solutions
from .exported import Exported
from .schema import SavedFamily
from .solutions import Fingerprint


def identity_of(problem: Problem, model: ParametricModel) -> Fingerprint:
    """Fingerprint a family by one member and the parameter box. `problem` is any member."""
    identity = fingerprint.of_problem(problem, model.at(example(model.parameters)))
    return identity | {"settings": identity["settings"] | {"parameters": model.parameters._shape}}


def dumped(saved: SavedFamily, identity: Fingerprint) -> bytes:
    model = saved.model
    traced = {name: f for name, f in model.functions.items() if isinstance(f, Traced)}
    programs, read_back = functions.translated(model)
    if not _agree(model, read_back, saved.plan):
        programs = {}
    stored = {name: programs.get(name) or Exported.of(name, f, None) for name, f in traced.items()}
    saved = dataclasses.replace(saved, model=model.with_functions(stored))
    return schema.dumped({"problem": identity, "family": saved})


def loaded(stored: dict[str, Any], name: str, make: Any) -> tuple[SavedFamily, Fingerprint]:
    saved, identity = stored["family"], stored["problem"]
    if identity["rounding"] < rounding():
        # Rounding scales with the trunk's terms, which may be far larger than their sum.
        size = max(np.linalg.norm(x, axis=-1).max() for x in saved.network._trunk)
        report = solutions.with_rounding(saved.report, size, saved.plan._mesh.states, name)[1]
        saved = dataclasses.replace(saved, report=report)
    if make is None:
        model = functions.restored(saved.model, saved.plan._mesh)
        return dataclasses.replace(saved, model=model), identity
    model = ParametricModel.of(make, box := saved.model.parameters)
    given = identity_of(member(make, box, example(box)), model)
    fingerprint.check(identity, given, f"{name} is the family of")
    return dataclasses.replace(saved, model=model), identity


def _agree(model: ParametricModel, read_back: ParametricModel, plan: Plan) -> bool:
    """Check that the translated functions give the same values as the originals.

    A later JAX might give a primitive a parameter that changes its meaning.
    """
    mesh, p, names = plan._mesh, example(model.parameters), ["discount", *model.template.functions]
    domain = mesh.states, mesh.choices, mesh.time_grid.decisions.horizon
    old, new = (fingerprint.samples(x.at(p), names, *domain) for x in (model, read_back))
    return all(fingerprint.agree(old[name], new[name], rounding()) for name in names)

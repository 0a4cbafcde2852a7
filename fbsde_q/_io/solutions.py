"""A solution in a file."""

import dataclasses
from typing import Any

from .._arrays import rounding
from .._limits import more_precision
from .._problem.errors import StorageError
from .._problem.model import model_of
from .._problem.problem import Problem
from . import files, fingerprint, schema
from .functions import exported
from .schema import Saved

_KIND = "solution"


def save(path: Any, saved: Saved) -> None:
    path, mesh = files.path_of(path), saved.plan._mesh
    times = mesh.timetable.decisions.horizon, None if mesh.timetable.is_limit else mesh.delta
    identity = fingerprint.of(saved.model, mesh.states, mesh.choices, *times, saved.sign)
    saved = dataclasses.replace(saved, model=exported(saved.model))
    files.replace(path, _KIND, schema.dumped({"problem": identity, "solution": saved}))


def load(path: Any, problem: Problem | None) -> Saved:
    path = files.path_of(path)
    with files.failing_as("read", path), open(path, "rb") as file:
        entry = files.read(file, _KIND)
        if file.read(1):
            raise StorageError(f"{path} has been altered: it goes on past its end.")
    try:
        stored = schema.loaded(*entry)
    except KeyError as unknown:
        raise StorageError(
            f"{path} is from a newer release: this one does not know {unknown}. Upgrade fbsde_q."
        ) from None
    saved, identity = stored["solution"], stored["problem"]
    if identity["rounding"] < rounding():
        raise StorageError(f"{path} is in float64, and would lose its accuracy. {more_precision()}")
    if problem is None:
        return saved
    model = model_of(problem)
    fingerprint.check(
        identity, fingerprint.of_problem(problem, model), f"{path} is the solution of"
    )
    return dataclasses.replace(saved, model=model)

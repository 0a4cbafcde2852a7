"""Save and load a solution, as a file or as bytes."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._arrays import rounding
from .._bellman.viable import MOST_AXES
from .._devices import host_memory
from .._limits import more_precision
from .._problem.errors import StorageError
from .._problem.model import model_of
from .._problem.sets import Box
from .._spaces.grid import TensorGrid
from . import files, fingerprint, functions, schema
from .schema import Saved

_KIND = "solution"
# A query's rounding error, including that of its position, in units of V's rounding error.
_ROUNDINGS = 16

Fingerprint = dict[str, Any]


def dumped(saved: Saved, identity: Fingerprint | None) -> bytes:
    """Serialise a solution. If it was loaded from a file, `identity` is that file's fingerprint."""
    plan, mesh = saved.plan, saved.plan._mesh
    times = mesh.time_grid.decisions.horizon, None if mesh.time_grid.is_limit else mesh.delta
    identity = identity or fingerprint.of(
        saved.model, mesh.states, mesh.choices, *times, saved.sign
    )
    error = np.nan if saved.report is None else saved.report.error
    model = functions.stored(saved.model, mesh, error, plan._differences is not None)
    return schema.dumped({"problem": identity, "solution": dataclasses.replace(saved, model=model)})


def save(path: Any, body: bytes) -> None:
    files.replace(files.path_of(path), _KIND, body)


def read(path: Any) -> tuple[int, bytes]:
    """Read a file of one entry, and return its format number and its body."""
    with files.failing_as("read", path := files.path_of(path)):
        files.is_file(path)
        with open(path, "rb") as file:
            entry = files.read(file, _KIND)
            if file.read(1):
                raise StorageError(f"{path} has been altered: it goes on past its end.")
    return entry


def loaded(stored: dict[str, Any], name: str, problem: Any) -> tuple[Saved, Fingerprint]:
    saved, identity = stored["solution"], stored["problem"]
    _check_tables(saved)
    if identity["rounding"] < rounding():
        saved = _narrowed(saved, name)
    if problem is None:
        model = functions.restored(saved.model, saved.plan._mesh)
    else:
        model = model_of(problem)
        given = fingerprint.of_problem(problem, model)
        fingerprint.check(identity, given, f"{name} is the solution of")
    # The plan may have been made on a far larger machine.
    memory = min(saved.plan.max_memory, host_memory())
    plan = dataclasses.replace(saved.plan, max_memory=memory)
    return dataclasses.replace(saved, model=model, plan=plan), identity


def _check_tables(saved: Saved) -> None:
    """Raise if a grid is larger than its table, since a few short axes can span a vast grid."""
    for plan, values in zip(saved.plan._parts, saved.values, strict=True):
        if (viable := plan._mesh.viable) and viable.depths.ndim > 1 + MOST_AXES:
            raise ValueError("A viable set has too many axes.")
        if isinstance(grid := plan._mesh.space, TensorGrid):
            rows = plan._mesh.time_grid.size if plan._differences is None else 1
            if rows * math.prod(grid.kept_shape) > values.size:
                raise ValueError("A table is smaller than its grid.")


def _narrowed(saved: Saved, name: str) -> Saved:
    """Add float32 rounding to the error estimates of a solution that was saved in float64."""
    if (report := saved.report) is None:
        return saved
    # A mesh-free solution has no table.
    size = np.abs(report.bounds or saved.plan._mesh.space.heights(saved.values[0])).max()
    extra, report = with_rounding(report, size, saved.plan._mesh.states, name)
    errors = saved.errors and dataclasses.replace(saved.errors, values=saved.errors.values + extra)
    return dataclasses.replace(saved, report=report, errors=errors)


def with_rounding(report: Any, size: float, box: Box, name: str) -> tuple[float, Any]:
    """Return the error that float32 adds to values of magnitude `size`, and the updated report.

    Raises `StorageError` if the total exceeds eps or, if eps was missed anyway, twice the error.
    """
    # Far from zero, a position is rounded by a larger share of the box.
    remoteness = np.max(np.maximum(-box.low, box.high) / (box.high - box.low), initial=1)
    extra = float(_ROUNDINGS * rounding() * size * remoteness)
    if report.error + extra > (report.eps if report.cause is None else 2 * report.error):
        raise StorageError(
            f"{name} is in float64, and in float32 rounding would add {extra:.2g} to its error of "
            f"{report.error:.2g}. {more_precision()}"
        )
    terms = report.terms | {"rounding": report.terms.get("rounding", 0) + extra}
    return extra, dataclasses.replace(report, terms=terms)

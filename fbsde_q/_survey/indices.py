"""Refuse a function that reads past the end of a table, where JAX would take the nearest entry."""

import contextlib

import numpy as np

from .._arrays import floats
from .._problem.errors import ProblemError, show_point
from .._problem.sampler import BATCH, Sampler
from .enclosure import Unbounded
from .parts import Part, operations, parts_of
from .scales import Scales


def check_indices(sampler: Sampler) -> None:
    """Raise if an index that is out of range decides a function's value somewhere in the box.

    Only the functions that count all over the box are checked. What a jump pays, for example, may
    be anything where its rate is 0.
    """
    tables = {
        name
        for name, f in sampler.model.functions.items()
        if {"gather", "dynamic_slice"} & operations(f)
        and (name.endswith(".rate") or "." not in name)
        and name != "exit_value"
    }
    for part in parts_of(sampler, Scales.of(sampler)) if tables else ():
        if part.name in tables:
            with contextlib.suppress(Unbounded):
                _check(sampler, part)


def _check(sampler: Sampler, part: Part) -> None:
    drawn, n = floats(sampler.draw(BATCH)).astype(float), sampler.n
    points = np.vstack([drawn[: 1 + n], part.examples[:1].repeat(BATCH, axis=0).T])
    points[: len(drawn)] = drawn[: len(points)]
    bits = np.ones(len(points), np.uint64)
    bounds = part.bounds(np.stack([points, points]), bits, np.zeros_like, is_strict=True)
    if (strays := bounds.switches.any(axis=0)).any():
        strays &= sampler.is_feasible(drawn) & (sampler(drawn).domain > 0).all(axis=0)
    for k in np.flatnonzero(strays)[:1]:
        t, s, a = np.split(drawn[:, k], [1, 1 + n])
        raise ProblemError(
            f"{part.name} uses an index that is out of range at {show_point(t[0], s, a)}. Indices "
            "start at 0, and JAX would take the nearest entry instead. If that is meant, "
            "clip the index with jnp.clip."
        )
